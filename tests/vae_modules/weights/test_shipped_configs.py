"""The configs in configs/models: each is a published model, and tells it from others of the same shapes."""

import diffusers
import pytest
from safetensors.torch import save_file

from benchmarks.setting import PUBLISHED
from sgm.config import load_config
from sgm.inference.latent_scale import LatentScale
from tests.helpers.publishers import (
    CONFIGS,
    TWO_LEVELS,
    as_stability_saves_it,
    in_original_names,
    published,
    shipped,
)
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.weights import assert_same_weights
from vae_modules import load_vae
from vae_modules.weights.registry import family_of_model
from vae_modules.weights.wan import WAN_2_1_SCALE


@pytest.mark.parametrize("name", [name for name in PUBLISHED if (CONFIGS / f"{name}.yaml").exists()])
def test_a_shipped_config_is_the_published_architecture(name):
    ours, theirs = (
        load_vae(None, device="meta", config=shipped(name)),
        load_vae(published(name), device="meta"),
    )
    assert ours.architecture == theirs.architecture


def test_the_shipped_config_tells_sdxl_from_stable_diffusion_but_leaves_a_folders_scale(tmp_path, saved):
    reference, folder = saved("image", **TWO_LEVELS, scaling_factor=0.5)
    save_file(as_stability_saves_it(reference), tmp_path / "sdxl_vae.safetensors")
    sizes = [
        f"model.params.encoder_config.params.{key}"
        for key in ("block_out_channels=[32,64]", "layers_per_block=1")
    ]
    config = load_config([CONFIGS / "sdxl.yaml"], sizes).get("model")
    assert load_vae(tmp_path / "sdxl_vae.safetensors", config=config).latent_scale == LatentScale(0.13025)
    assert load_vae(folder, config=config).latent_scale == LatentScale(0.5)


def test_the_shipped_config_tells_qwen_image_from_wan(tmp_path):
    reference = tiny_diffusers_model(
        "qwen", z_dim=16, latents_mean=WAN_2_1_SCALE.mean, latents_std=WAN_2_1_SCALE.std
    )
    save_file(in_original_names(load_vae(reference)), tmp_path / "qwen.safetensors")  # with no header of ours
    assert family_of_model(load_vae(tmp_path / "qwen.safetensors")).diffusers_class == "AutoencoderKLWan"
    sizes = [f"model.params.encoder_config.params.{key}" for key in ("base_dim=4", "num_res_blocks=1")]
    vae = load_vae(
        tmp_path / "qwen.safetensors", config=load_config([CONFIGS / "qwen_image.yaml"], sizes).get("model")
    )
    vae.save_pretrained(tmp_path / "exported")
    exported = diffusers.AutoModel.from_pretrained(str(tmp_path / "exported"))
    assert type(exported) is type(reference)
    assert_same_weights(exported, reference)
