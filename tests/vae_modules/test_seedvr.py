"""SeedVR2, which diffusers lacks: against plain PyTorch, and its files."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from tests.helpers.models import (
    assert_same,
    assert_same_gradients,
    gradients,
    model,
    noise,
    seedvr,
    weighted_sum,
)
from tests.helpers.publishers import shipped
from tests.helpers.seedvr import PlainSeedVR
from tests.helpers.weights import assert_same_weights
from vae_modules import load_vae


@pytest.mark.parametrize("frames", [1, 9])
def test_outputs_and_gradients_equal_plain_pytorch(frames):
    vae = model("seedvr2")
    weights = {key: weight.clone().requires_grad_() for key, weight in vae.state_dict().items()}
    plain = PlainSeedVR(weights, groups=2)
    ours, theirs = (noise(1, 3, frames, 16, 24).requires_grad_() for _ in range(2))
    moments, expected_moments = vae.encode(ours, unregularized=True)[0], plain.encode(theirs)
    decoded, expected = vae.decode(moments[:, :4]), plain.decode(expected_moments[:, :4])
    weighted_sum(moments, decoded).backward()
    weighted_sum(expected_moments, expected).backward()
    assert_same(moments, expected_moments)
    assert_same(decoded, expected)
    assert_same(ours.grad, theirs.grad)
    assert_same_gradients(gradients(vae), {key: weight.grad for key, weight in weights.items()})


@pytest.mark.full
@torch.no_grad()
def test_the_published_size_equals_plain_pytorch():
    torch.manual_seed(0)
    vae, x = load_vae(None, config=shipped("seedvr2")), torch.rand(1, 3, 5, 32, 48) * 2 - 1
    assert (
        sum(weight.numel() for weight in vae.parameters()) == 250_648_227
    )  # as its publisher's code builds it
    plain = PlainSeedVR(vae.state_dict(), groups=32)
    moments = plain.encode(x)
    assert_same(vae.encode(x, unregularized=True)[0], moments, 1e-4)
    assert_same(vae.decode(moments[:, :16]), plain.decode(moments[:, :16]), 1e-4)


def test_its_publishers_folder_and_comfyuis_file_load(tmp_path):
    vae = seedvr(block_out_channels=[32, 32, 32, 64], norm_groups=32, latent_channels=16).half()
    torch.save(vae.state_dict(), tmp_path / "ema_vae.pth")
    save_file(vae.state_dict(), tmp_path / "ema_vae_fp16.safetensors")
    for source in (tmp_path, tmp_path / "ema_vae_fp16.safetensors"):
        loaded = load_vae(source, torch.float16)
        assert (loaded.encoder.params, loaded.decoder.params) == (vae.encoder.params, vae.decoder.params)
        assert loaded.latent_scale == LatentScale(0.9152)
        assert_same_weights(loaded, vae)


@pytest.mark.parametrize(("suffix", "read", "time"), [("pth", torch.load, 4), ("safetensors", load_file, 2)])
def test_an_export_loads_back_equal(suffix, read, time, tmp_path):
    vae, path = seedvr(temporal_compression=time).float(), tmp_path / f"vae.{suffix}"
    vae.latent_scale = LatentScale(0.5)
    vae.save_pretrained(path)
    torch.testing.assert_close(dict(read(path)), dict(vae.state_dict()), rtol=0, atol=0)
    loaded = load_vae(path)
    assert (loaded.decoder.params, loaded.latent_scale) == (vae.decoder.params, vae.latent_scale)
    assert_same_weights(loaded, vae)
    with pytest.raises(UserError, match="no class for SeedVR2"):
        vae.save_pretrained(tmp_path / "folder")
