"""The single files of Stable Diffusion, Flux and Flux.2."""

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

from tests.helpers.publishers import (
    NO_QUANT_CONVS,
    TWO_LEVELS,
    as_stability_saves_it,
)
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.weights import assert_same_weights
from vae_modules import load_vae


@pytest.mark.parametrize(("options", "prefix"), [({}, ""), ({}, "first_stage_model."), (NO_QUANT_CONVS, "")])
def test_an_image_vae_loads_from_its_single_file(options, prefix, tmp_path, caplog):
    reference = tiny_diffusers_model("image", **TWO_LEVELS, **options)
    tensors = {prefix + key: tensor for key, tensor in as_stability_saves_it(reference).items()}
    torch.testing.assert_close(
        converters.convert_ldm_vae_checkpoint(tensors, reference.config), dict(reference.state_dict())
    )
    others = (
        {"model.diffusion_model.out.0.bias": torch.ones(2)} if prefix else {"model_ema.decay": torch.ones(())}
    )
    save_file(tensors | others, tmp_path / "ae.safetensors")
    vae = load_vae(tmp_path / "ae.safetensors")
    assert_same_weights(vae, load_vae(reference))
    assert not vae.has_latent_scale and not caplog.records


@pytest.mark.parametrize("in_diffusers_names", [False, True])
def test_flux2s_file_loads_with_its_statistics(in_diffusers_names, tmp_path):
    reference = tiny_diffusers_model("flux2", **TWO_LEVELS, decoder_block_out_channels=(32, 96))
    statistics = reference.bn.state_dict(prefix="bn.")
    tensors = (
        reference.state_dict() if in_diffusers_names else as_stability_saves_it(reference, 3) | statistics
    )
    save_file(tensors, tmp_path / "ae.safetensors")
    vae, expected = load_vae(tmp_path / "ae.safetensors"), load_vae(reference)
    assert_same_weights(vae, expected)
    assert (vae.architecture, vae.latent_scale) == (expected.architecture, expected.latent_scale)
