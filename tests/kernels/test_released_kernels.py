"""Stable Diffusion's released weights and real footage on the Triton kernels."""

import pytest
import torch

from sgm.kernels.triton import launch
from sgm.kernels.triton.backend import TritonBackend
from tests.helpers.devices import DEVICE, Operators
from tests.helpers.reference import relative_error
from tests.helpers.released_weights import (
    decode_frames,
    encode_frames,
    reference,
    released_diffusers_model,
    released_folder,
)
from vae_modules import Plan, load_vae

pytestmark = [pytest.mark.triton, pytest.mark.full]

FRAMES = 3  # on one frame this small, the ratio of two errors varies by a tenth with any change of rounding
SIDE = 64
ZOOM = 16


@pytest.fixture(autouse=True)
def _routes_of_a_whole_picture(monkeypatch):
    """A crop alone would be too small to repay any tiles."""
    rule = TritonBackend.method

    def method(backend, weight, dtype, batch, outputs, slice_bytes):
        _, rows, columns = outputs
        return rule(backend, weight, dtype, batch, (1, ZOOM * rows, ZOOM * columns), 2**29)

    monkeypatch.setattr(TritonBackend, "method", method)
    monkeypatch.setattr(launch, "INTERPRETED_BLOCK", 2**20)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("task", ["encode", "decode"])
def test_bfloat16_errs_at_most_a_fifth_more_than_diffusers(task):
    exact = reference("stable_diffusion", FRAMES, SIDE, DEVICE.type)
    vae = load_vae(released_folder("stable_diffusion"), torch.bfloat16, DEVICE, Plan(kernels="triton"))
    peer = released_diffusers_model("stable_diffusion").bfloat16().to(DEVICE)
    with Operators() as issued:
        ours = vae.encode(exact.video, sample=False) if task == "encode" else vae.decode(exact.latent)
    if task == "encode":
        theirs, expected = encode_frames(peer, exact.video).chunk(2, dim=1)[0], exact.latent
    else:
        theirs, expected = decode_frames(peer, exact.latent), exact.decoded

    assert {"prepare", "spread", "collect", "finish", "merge_moments", "group_affine"} <= issued.calls.keys()
    ratio = relative_error(ours, expected) / relative_error(theirs, expected)
    print(f"{task}: {ratio:.2f} times diffusers' error, with {issued.calls['collect']} layers in tiles")
    assert ratio <= 1.2
