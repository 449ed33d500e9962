"""TAESD and TAEHV: their results, their plans and their files."""

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from sgm.data.latents.comfy import ComfyLatents
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.inference.stripes import Stripes
from sgm.testing import check_network
from tests.helpers.marks import full
from tests.helpers.models import (
    SPILL_ALL,
    assert_same,
    assert_same_gradients,
    gradients,
    noise,
    restore,
    scheduled,
    weighted_sum,
)
from tests.helpers.ranks import launch
from tests.helpers.tiny import diffusers_tiny, plain_taehv_decode, plain_taehv_encode, taehv, taesd
from tests.helpers.training import assert_identical
from vae_modules import Plan, accelerate, load_vae

BY_PLACE = {"mean": [0.1 * i for i in range(8)], "std": [1 + 0.1 * i for i in range(8)]}
MODELS = {
    "taesd": taesd,
    "taef2": lambda: taesd(pools=True, latent_scale=BY_PLACE, depths=[1, 1, 1]),
    "taehv": taehv,
    "super": lambda: taehv(is_super=True, patch_size=2),
    "taeltx": lambda: taehv(time_factor=8),
}


def test_taesd_equals_diffusers_with_gradients():
    reference = diffusers_tiny()
    vae = load_vae(reference, torch.float64)
    ours, theirs = (noise(2, 3, 8, 12).requires_grad_() for _ in range(2))
    z, expected_z = vae.encode(ours), reference.encode(theirs).latents
    decoded, expected = vae.decode(z), reference.decode(expected_z).sample
    weighted_sum(z, decoded, expected_z, expected).backward()
    for pair in ((z, expected_z), (decoded, expected), (ours.grad, theirs.grad)):
        assert_same(*pair)
    for parameter in reference.parameters():
        parameter.data = parameter.grad
    assert_same_gradients(gradients(vae), load_vae(reference, torch.float64).state_dict())
    assert vae.latent_scale == LatentScale()


@pytest.mark.parametrize("name", ["taehv", *full("super", "taeltx")])
def test_taehv_computes_what_its_file_says_with_gradients(name, tmp_path):
    original = MODELS[name]()
    original.save_pretrained(tmp_path / "tae.safetensors")
    vae = load_vae(tmp_path / "tae.safetensors", torch.float64)
    assert_identical(vae.state_dict(), original.state_dict())
    weights = {key: x.requires_grad_() for key, x in load_file(tmp_path / "tae.safetensors").items()}
    sizes = vae.time_factor, vae.space_factor // 8
    for frames in (1, 1 + 2 * vae.time_factor):
        x = noise(1, 3, frames, vae.space_factor, 2 * vae.space_factor)
        z, expected_z = vae.encode(x), plain_taehv_encode(weights, x, *sizes)
        decoded, expected = vae.decode(z), plain_taehv_decode(weights, expected_z, *sizes)
        assert_same(z, expected_z)
        assert_same(decoded, expected)
    weighted_sum(decoded, expected).backward()
    as_ours = load_vae({key: weight.grad for key, weight in weights.items()}, torch.float64)
    assert_same_gradients(gradients(vae), as_ours.state_dict())


@pytest.mark.parametrize(
    ("name", "half"),
    [
        pytest.param(name, half, marks=() if (name, half) == ("taehv", "encoder") else pytest.mark.full)
        for name in MODELS
        for half in ("encoder", "decoder")
    ],
)
def test_chunks_and_splits_are_exact(name, half):
    check_network(getattr(MODELS[name](), half), (3, 2, 2))


@pytest.mark.full
@pytest.mark.parametrize("name", ["taesd", "taehv", "super"])
@torch.no_grad()
def test_streams_replays_stripes_and_spills_are_exact(name, tmp_path):
    vae = MODELS[name]()
    x = noise(1, 3, 11 * vae.time_factor + 2, 4 * vae.space_factor, vae.space_factor)
    z = vae.encode(x, sample=False)
    decoded = vae.decode(z)
    vae.plan = Plan(chunk_frames=vae.time_factor, offload=str(tmp_path))
    for choices in ({}, SPILL_ALL, {"stripes": Stripes(2, 4, 0)}):
        with scheduled(**choices):
            assert_same(torch.cat([*vae.encode_stream(x.split(3, dim=2), sample=False)], dim=2), z)
            assert_same(vae.encode(x, sample=False), z)
            assert_same(vae.decode(z), decoded)


def round_trip(architecture, state, plan):
    vae = restore(architecture, state, plan)
    vae.regularizer.sample = False
    decoded = vae(noise(1, 3, 13, 16, 16))[1]
    weighted_sum(decoded).backward()
    return decoded.detach(), gradients(vae)


def on_each_plan(architecture, state):
    return [
        round_trip(architecture, state, Plan(**split, chunk_frames=8))
        for split in ({"time": 2}, {"width": 2})
    ]


@pytest.mark.full
@pytest.mark.parametrize("name", ["taef2", "taehv"])
def test_real_ranks_are_exact(name):
    vae = MODELS[name]()
    expected, expected_gradients = round_trip(vae.architecture, vae.state_dict(), None)
    for (decoded, share), (_, other) in zip(
        *launch(on_each_plan, 2, vae.architecture, vae.state_dict()), strict=True
    ):
        assert_same(decoded, expected)
        assert_same_gradients({key: share[key] + other[key] for key in share}, expected_gradients)


def test_accelerate_gives_diffusers_results_at_any_size():
    reference = diffusers_tiny()
    fast = accelerate(reference)
    assert isinstance(fast, diffusers.AutoencoderTiny)
    x = noise(2, 3, 9, 14)
    expected_z = reference.encode(x).latents
    expected = reference.decode(expected_z).sample
    (expected_gradient,) = torch.autograd.grad(expected.sum(), reference.decoder.layers[0].weight)
    for network in (reference.encoder, reference.decoder):  # so that diffusers' own cannot run
        network.__class__ = type(type(network).__name__, (torch.nn.Module,), {})
    for switch in (fast.disable_slicing, fast.enable_slicing, fast.enable_tiling):
        switch()
        assert_same(fast.encode(x).latents, expected_z)
        assert_same(fast.decode(expected_z.detach(), return_dict=False)[0], expected)
    fast.decode(expected_z.detach()).sample.sum().backward()
    assert_same(reference.decoder.layers[0].weight.grad, expected_gradient)


@torch.no_grad()
def test_taesd_loads_from_every_kind_of_file_and_exports_to_them(tmp_path):
    reference = diffusers_tiny()
    vae = load_vae(reference, torch.float64)
    halves = {
        "encoder": reference.encoder.layers.state_dict(),
        "decoder": torch.nn.Sequential(torch.nn.Identity(), *reference.decoder.layers).state_dict(),
    }
    save_file(halves["encoder"], tmp_path / "taef1_encoder.safetensors")
    with pytest.raises(UserError, match="encoder alone"):
        load_vae(tmp_path / "taef1_encoder.safetensors")
    save_file(halves["decoder"], tmp_path / "taef1_decoder.safetensors")
    save_file(reference.state_dict(), tmp_path / "diffusers.safetensors")
    vae.save_pretrained(tmp_path / "whole.safetensors")
    vae.save_pretrained(tmp_path / "folder")
    for path in [*tmp_path.iterdir()]:
        assert_identical(load_vae(path, torch.float64).state_dict(), vae.state_dict())
    exported = diffusers.AutoencoderTiny.from_pretrained(tmp_path / "folder", torch_dtype=torch.float64)
    assert_identical(exported.state_dict(), reference.state_dict())

    vae.save_pretrained(tmp_path / "taesd_decoder.pth")
    assert_identical(dict(torch.load(tmp_path / "taesd_decoder.pth")), dict(halves["decoder"]))
    alone = load_vae(tmp_path / "taesd_decoder.pth", torch.float64)
    z = noise(1, 4, 2, 2)
    assert_same(alone.decode(z), reference.decode(z).sample)
    with pytest.raises(UserError, match="cannot encode"):
        alone.encode(noise(1, 3, 8, 8))
    with pytest.raises(UserError, match="has no encoder"):
        alone.save_pretrained(tmp_path / "taesd_encoder.pth")
    with pytest.raises(UserError, match="ComfyUI's are without that scale"):
        ComfyLatents.of(vae)


@pytest.mark.parametrize(
    "names",
    [["tiny_autoencoder"], ["Auto-encoder"], ["encoder_of_autoencoder", "decoder_of_autoencoder"]],
    ids=str,
)
def test_an_autoencoder_in_a_files_name_is_no_encoder(names, tmp_path):
    vae = taesd()
    paths = [tmp_path / f"{name}.safetensors" for name in names]
    for path in paths:
        vae.save_pretrained(path)
    for path in paths:
        assert_identical(load_vae(path, torch.float64).state_dict(), vae.state_dict())


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    with pytest.raises(UserError, match="`pools` is True"):
        taesd(pools=True).save_pretrained(tmp_path / "folder")
    with pytest.raises(UserError, match="no class for TAEHV"):
        taehv().save_pretrained(tmp_path / "folder")
    with pytest.raises(UserError, match="`act_fn` is 'silu'"):
        load_vae(diffusers_tiny(act_fn="silu"))
    assert not [*tmp_path.iterdir()]
