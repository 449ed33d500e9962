"""Stable Diffusion's released VAEs on real footage, whose activations have outliers that noise lacks."""

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file

from benchmarks import released_weights
from sgm.data import write_video
from sgm.inference.latent_scale import LatentScale
from sgm.kernels.cost import cpu_rates
from tests.helpers.publishers import as_stability_saves_it
from tests.helpers.reference import relative_error
from tests.helpers.released_weights import (
    decode_frames,
    encode_frames,
    real_video,
    reference,
    released_diffusers_model,
    released_folder,
)
from tests.helpers.sampling import assert_shows, frames_of, run
from vae_modules import Plan, load_vae
from vae_modules.conversions.inflation import inflate

FULL = pytest.mark.full
CASES = [
    # On one frame this small, diffusers' own 16-bit error varies by a tenth with the batch that it is in.
    pytest.param("stable_diffusion", 3, 64, "cpu"),
    *(pytest.param(name, 2, 144, "cpu", marks=FULL) for name in released_weights.REPOSITORIES),
    *(pytest.param(name, 2, 512, "cuda", marks=pytest.mark.gpu) for name in released_weights.REPOSITORIES),
]


@pytest.fixture(autouse=True)
def _exact_float32_without_gradients():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize(("name", "frames", "side", "device"), CASES)
def test_float32_equals_diffusers(name, frames, side, device):
    expected = reference(name, frames, side, device)
    assert relative_error(expected.decoded, expected.video) < 0.3  # so these are trained weights
    vae = load_vae(released_folder(name), device=device)
    assert relative_error(vae.encode(expected.video, unregularized=True)[0], expected.moments) < 1e-4
    assert relative_error(vae.decode(expected.latent), expected.decoded) < 1e-4


@pytest.mark.parametrize(("name", "frames", "side", "device"), CASES)
def test_bfloat16_errs_at_most_a_fifth_more_than_diffusers(name, frames, side, device):
    if device == "cpu" and not cpu_rates(torch.bfloat16):
        pytest.skip("diffusers takes minutes where the CPU only emulates bfloat16")
    expected = reference(name, frames, side, device)
    ours = load_vae(released_folder(name), torch.bfloat16, device)
    theirs = released_diffusers_model(name).bfloat16().to(device)

    # The mean alone: the log variance is several times larger, and would hide its error.
    our_error = relative_error(ours.encode(expected.video, sample=False), expected.latent)
    their_error = relative_error(encode_frames(theirs, expected.video).chunk(2, dim=1)[0], expected.latent)
    assert our_error <= 1.2 * their_error

    our_error = relative_error(ours.decode(expected.latent), expected.decoded)
    their_error = relative_error(decode_frames(theirs, expected.latent), expected.decoded)
    assert our_error <= 1.2 * their_error


@FULL
def test_a_frame_at_a_time_equals_diffusers():
    expected = reference("stable_diffusion", 2, 144, "cpu")
    vae = load_vae(released_folder("stable_diffusion"), plan=Plan(chunk_frames=1))
    assert relative_error(vae.decode(expected.latent), expected.decoded) < 1e-4


@FULL
@pytest.mark.parametrize("time", [1, 4])
def test_an_inflated_model_starts_as_diffusers(time):
    expected = reference("stable_diffusion", 3, 64, "cpu")
    vae = inflate(load_vae(released_folder("stable_diffusion")), time)
    frames = [0, 1, 2] if time == 1 else [0] * 9  # a clip, or a held still
    moments = vae.encode(expected.video[:, :, frames], unregularized=True)[0]
    assert relative_error(moments, expected.moments[:, :, frames[::time]]) < 1e-4
    decoded = vae.decode(expected.latent[:, :, frames[::time]])
    assert relative_error(decoded, expected.decoded[:, :, frames]) < 1e-4


@FULL
def test_the_command_reconstructs_a_real_clip_as_diffusers_does(tmp_path):
    write_video(tmp_path / "clip.mkv", real_video(3, 96)[0], 24, lossless=True)
    flags = {"input": tmp_path / "clip.mkv", "output": tmp_path / "out.mkv", "device": "cpu"}
    run(load=released_folder("stable_diffusion"), lossless=True, **flags)
    model = released_diffusers_model("stable_diffusion")
    latent = encode_frames(model, frames_of(tmp_path / "clip.mkv")[None]).chunk(2, dim=1)[0]
    assert_shows(tmp_path / "out.mkv", decode_frames(model, latent)[0])


def test_offline_and_without_a_cached_copy_these_tests_skip(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("tests.helpers.released_weights.fetch", released_weights.fetch.__wrapped__)
    with pytest.raises(pytest.skip.Exception, match="is not cached"):
        released_folder("sdxl")


@FULL
@pytest.mark.parametrize(
    ("name", "computes_in"), [("sdxl", torch.float32), ("stable_diffusion", torch.float16)]
)
def test_float16_is_close_to_diffusers_in_float32(name, computes_in):
    video, model = real_video(1, 64), released_diffusers_model(name)
    vae = load_vae(released_folder(name), torch.float16)
    z = vae.encode(video, sample=False)
    assert (z.dtype, vae.last_layer.dtype) == (torch.float16, computes_in)
    assert relative_error(z, encode_frames(model, video)[:, :4]) < 1e-2
    assert relative_error(vae.decode(z)[:, :, 0], model.decode(z[:, :, 0].float()).sample) < 1e-2


@FULL
@pytest.mark.parametrize("name", released_weights.REPOSITORIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_bare_file_of_released_weights_has_their_scale(tmp_path, name, dtype):
    reference = released_diffusers_model(name)
    for tensors in (reference.state_dict(), as_stability_saves_it(reference)):
        save_file({key: tensor.to(dtype) for key, tensor in tensors.items()}, tmp_path / "vae.safetensors")
        scale = load_vae(tmp_path / "vae.safetensors", device="meta").latent_scale
        assert scale == LatentScale(reference.config.scaling_factor)
