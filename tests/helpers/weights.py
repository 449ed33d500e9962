"""What the tests of weights share."""

import copy
import hashlib
import json
from contextlib import contextmanager

import torch

from sgm.config import instantiate_from_config
from tests.helpers.reference import relative_error, takes_four_axes, tiny_diffusers_model
from vae_modules import load_vae


def from_scratch(family, networks=("encoder", "decoder"), **changes):
    config = copy.deepcopy(load_vae(tiny_diffusers_model(family), device="meta").architecture)
    for network in networks:
        config["params"][f"{network}_config"]["params"].update(changes)
    return instantiate_from_config(config).eval()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def snapshot(hub_cache, revision="main"):
    """Where the Hugging Face cache keeps that revision of someone/tiny-vae."""
    repository, commit = hub_cache / "models--someone--tiny-vae", hashlib.sha1(revision.encode()).hexdigest()
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    return repository / "snapshots" / commit


def assert_same_weights(model, other):
    state, other_state = model.state_dict(), other.state_dict()
    assert state.keys() == other_state.keys()
    assert all(torch.equal(state[key], other_state[key]) for key in state)


@torch.no_grad()
def assert_same_result(vae, reference, frames=5, size=16):
    """Our model against diffusers', both ways through."""
    is_image = takes_four_axes(reference)
    generator = torch.Generator().manual_seed(1)
    frames = 1 if vae.time_factor == 1 else frames
    video = torch.rand(1, vae.encoder.in_channels, frames, size, 2 * size, generator=generator) * 2 - 1
    posterior = reference.encode(video[:, :, 0] if is_image else video).latent_dist
    timestep = [torch.tensor([0.05])] * reference.config.get("timestep_conditioning", False)
    moments, latent, decoded = (
        posterior.parameters,
        posterior.mean,
        reference.decode(posterior.mean, *timestep).sample,
    )
    if is_image:
        moments, latent, decoded = moments[:, :, None], latent[:, :, None], decoded[:, :, None]
    assert relative_error(vae.encode(video, unregularized=True)[0], moments) < 1e-4
    assert relative_error(vae.decode(latent), decoded) < 1e-4


def quantised(z):
    return (4 * z).round() / 4


class Quantiser(torch.nn.Module):
    def forward(self, moments, seeds=None, start=0):
        return quantised(moments.chunk(2, dim=1)[0]), {}


@contextmanager
def rewritten_record(checkpoint):
    """Yield a checkpoint's record to edit, and store it with its new checksum."""
    record, path = checkpoint.record(), checkpoint.folder / "checkpoint.json"
    yield record
    before = hashlib.sha256(path.read_bytes()).hexdigest()
    path.write_text(json.dumps(record))
    sums = checkpoint.folder / "SHA256SUMS"
    sums.write_text(sums.read_text().replace(before, hashlib.sha256(path.read_bytes()).hexdigest()))
