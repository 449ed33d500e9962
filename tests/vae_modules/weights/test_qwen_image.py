"""Qwen-Image 2.1: Wan 2.2's networks for stills, and the single file that ComfyUI reads."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from tests.helpers.models import BY_CHUNKS, assert_same, noise, scheduled, weighted_sum
from tests.helpers.publishers import in_original_names, published
from tests.helpers.reference import relative_error, tiny_diffusers_model
from tests.helpers.weights import assert_same_result, assert_same_weights, from_scratch
from vae_modules import Plan, accelerate, load_vae


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dim_mult": [1, 4, 2, 16, 8], "temperal_downsample": [True, True, False, True], "base_dim": 2},
        {"is_residual": False, "in_channels": 3, "out_channels": 3},
        {"dim_mult": [1, 1], "temperal_downsample": [True], "patch_size": 2}
        | {"in_channels": 16, "out_channels": 16},
    ],
)
@torch.no_grad()
def test_each_frame_is_a_still_in_diffusers(options):
    reference = tiny_diffusers_model("qwen21", **options)
    vae = load_vae(reference)
    assert_same_result(vae, reference)
    video = noise(1, vae.encoder.in_channels, 3, 16, 32).float()
    z = reference.encode(video.transpose(0, 2)).latent_dist.mean
    assert relative_error(vae.encode(video, sample=False), z.transpose(0, 2)) < 1e-4
    assert relative_error(vae.decode(z.transpose(0, 2)), reference.decode(z).sample.transpose(0, 2)) < 1e-4


def test_widths_that_no_shortcut_joins_are_refused():
    with pytest.raises(UserError, match="cells of 32 values to voxels of 12 channels"):
        from_scratch("qwen21", dim_mult=[1, 1, 3, 3, 3])


def test_the_file_has_wans_names_and_axes_and_loads_with_the_published_scale(tmp_path):
    config, path = published("qwen_image2_1").config, tmp_path / "vae.safetensors"
    statistics = {name: config[name] for name in ("latents_mean", "latents_std")}
    vae = load_vae(tiny_diffusers_model("qwen21", z_dim=64, **statistics))
    vae.save_pretrained(path)
    tensors = load_file(path)

    # ComfyUI builds Wan 2.2's networks, with kernels of one frame.
    wan = in_original_names(from_scratch("wan22", **vae.encoder.params))
    expected = {key: (*each.shape[:2], 1, *each.shape[3:]) for key, each in wan.items() if each.ndim == 5}
    assert tensors.keys() == wan.keys()
    assert {key for key, each in tensors.items() if each.ndim == 5} == expected.keys()
    assert all(tensors[key].shape[2:] == shape[2:] for key, shape in expected.items())

    save_file(tensors, tmp_path / "theirs.safetensors")  # without our header
    loaded = load_vae(tmp_path / "theirs.safetensors")
    assert loaded.architecture == vae.architecture
    assert loaded.latent_scale == LatentScale(mean=tuple(config.latents_mean), std=tuple(config.latents_std))
    assert_same_weights(loaded, vae)
    assert not load_vae(wan).has_latent_scale  # a video VAE with as many channels

    vae.latent_scale = LatentScale(0.5)
    with pytest.raises(UserError, match="applies the published latent statistics"):
        vae.save_pretrained(path)


def test_an_accelerated_decoder_refuses_a_video_as_diffusers_does():
    reference, z = tiny_diffusers_model("qwen21"), torch.zeros(1, 4, 2, 1, 1)
    with pytest.raises(RuntimeError, match="conv2d"):
        reference.decode(z)
    with pytest.raises(UserError, match="is for stills"):
        accelerate(reference).decode(z)


def test_the_idle_weights_do_not_stop_an_accelerated_backward_pass_by_chunks():
    reference, z = tiny_diffusers_model("qwen21"), noise(2, 4, 1, 2, 1).float()
    weight = reference.decoder.conv_in.weight
    (expected,) = torch.autograd.grad(weighted_sum(reference.decode(z).sample), weight)
    with scheduled(**BY_CHUNKS):
        weighted_sum(accelerate(reference, Plan(micro_batch=1)).decode(z).sample).backward()
    assert_same(weight.grad, expected, 1e-4)
