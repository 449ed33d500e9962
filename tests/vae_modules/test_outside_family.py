"""A registered family loads, exports and accelerates. Its reference is plain PyTorch."""

import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from safetensors.torch import load_file, save_file
from torch import nn

from sgm.data import decode_latents, encode_videos
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import MusubiArchitecture, OtherTools
from tests.helpers.models import assert_same, noise
from tests.helpers.sampling import assert_shows, frames_of, make_clip
from vae_modules import Plan, accelerate, load_vae, register_family
from vae_modules.weights.wan import Wan


@pytest.fixture
def example(families):
    sys.modules.pop("examples.outside_family", None)
    return importlib.import_module("examples.outside_family")


class Half(nn.Module):
    def __init__(self, in_channels, width, out_channels):
        super().__init__()
        self.conv_in = nn.Conv3d(in_channels, width, 1)
        self.gate = nn.ModuleDict({"conv": nn.Conv3d(width, 2 * width, 3)})
        self.head = nn.ModuleDict(
            {"norm": nn.GroupNorm(2, width, 1e-6), "conv": nn.Conv3d(width, out_channels, 1)}
        )

    def forward(self, x):
        x = self.conv_in(x)
        x = x + F.glu(self.gate.conv(F.pad(x, (1, 1, 1, 1, 2, 0), "replicate")), dim=1)
        return self.head.conv(F.silu(torch.cat([self.head.norm(frame) for frame in x.split(1, 2)], 2)))


class AutoencoderKLGated(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, width=8, latent_channels=4):
        super().__init__()
        self.encoder, self.decoder = Half(96, width, 2 * latent_channels), Half(latent_channels, width, 96)

    def _encode(self, x):
        raise NotImplementedError

    def _decode(self, z):
        cells = self.decoder(z).unflatten(1, (2, 4, 4, 3)).permute(0, 4, 5, 1, 6, 2, 7, 3)
        return cells.flatten(6, 7).flatten(4, 5).flatten(2, 3)[:, :, 1:]

    def encode(self, x):
        return AutoencoderKLOutput(DiagonalGaussianDistribution(self._encode(x)))

    def decode(self, z):
        return DecoderOutput(self._decode(z))


@torch.no_grad()
def test_a_registered_family_loads_exports_and_accelerates(example, tmp_path):
    reference, z = AutoencoderKLGated(width=6).double(), noise(1, 4, 5, 2, 3)
    expected = reference.decode(z).sample
    reference.save_pretrained(tmp_path / "theirs")
    vae = load_vae(tmp_path / "theirs", torch.float64)
    assert_same(vae.decode(z), expected)
    assert vae.decoder.params == {"width": 6, "latent_channels": 4}
    assert vae.last_layer is vae.decoder.head.conv.weight
    vae.save_pretrained(tmp_path / "ours")
    assert_same(
        AutoencoderKLGated.from_pretrained(tmp_path / "ours", torch_dtype=torch.float64).decode(z).sample,
        expected,
    )
    assert_same(accelerate(reference, Plan(chunk_frames=2)).decode(z).sample, expected)


@pytest.fixture
def published(example):
    """A model of the example's networks, whose family has a single file and a place in the other tools."""

    def infer(self, tensors):
        if (weight := tensors.get("gated.decoder.conv_in.weight")) is None:
            return None
        params = {"width": weight.shape[0], "latent_channels": weight.shape[1]}
        return params, params, LatentScale.unknown()

    members = {
        "__module__": example.__name__,  # so that it replaces the example's
        "other_tools": OtherTools("whole", 2, MusubiArchitecture("gt", "gated")),
        "file_suffixes": (".ckpt",),
        "original_key": lambda self, key, params: f"gated.{key}",
        "infer": infer,
    }
    family = type("Gated", (example.Gated,), members)()
    register_family(family)
    vae = load_vae(None, config=family.architecture({"width": 6}, {"width": 6})).requires_grad_(False)
    vae.set_scaling_factor(0.5)
    return vae


def test_a_registered_family_exports_to_its_own_single_file(published, tmp_path):
    published.save_pretrained(tmp_path / "vae.ckpt")
    assert "gated.encoder.gate.conv.weight" in torch.load(tmp_path / "vae.ckpt", weights_only=True)
    loaded = load_vae(tmp_path / "vae.ckpt")
    assert (loaded.architecture, loaded.latent_scale) == (published.architecture, LatentScale(0.5))
    torch.testing.assert_close(loaded.state_dict(), published.state_dict(), rtol=0, atol=0)


def test_a_registered_family_states_what_other_tools_do_with_its_latents(published, tmp_path):
    clip = make_clip(tmp_path / "x.mp4", frames=5, height=16, width=24)
    z = published.encode(frames_of(clip)[None], sample=False)
    encode_videos(published, clip, tmp_path / "x.latent", format="comfyui")
    folded = F.pixel_unshuffle(0.5 * z.transpose(1, 2), 2).transpose(1, 2)
    torch.testing.assert_close(load_file(tmp_path / "x.latent")["latent_tensor"], folded)

    encode_videos(published, clip, tmp_path / "cache", format="musubi")
    cached = tmp_path / "cache/x_00000-005_0024x0016_gt.safetensors"
    torch.testing.assert_close(load_file(cached), {"latents_3x4x6_float32": 0.5 * z[0]})
    save_file(
        {"latents_3x4x6_float32": 0.5 * z[0]}, tmp_path / "theirs.safetensors", {"architecture": "gated"}
    )
    decode_latents(published, tmp_path / "theirs.safetensors", tmp_path / "out.mp4", lossless=True)
    assert_shows(tmp_path / "out.mp4", published.decode(z)[0])


def test_an_unregistered_family_is_refused_by_name():
    with pytest.raises(UserError, match="AutoencoderKLGated is not a supported model"):
        load_vae(AutoencoderKLGated())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"diffusers_defaults": None}, "has no `diffusers_defaults`"),
        ({"decoder_target": "torch.nn.Identity"}, "not a subclass of sgm.layers.Network"),
        ({"diffusers_class": Wan.diffusers_class}, "Wan 2.1 and 2.2 already has"),
    ],
)
def test_a_family_that_lacks_a_part_or_takes_anothers_name_is_refused(example, changes, message):
    register_family(example.Gated())  # again, as in a notebook
    with pytest.raises(UserError, match=message):
        register_family(type("Other", (example.Gated,), changes)())
