"""Lightricks' single files and whole checkpoints."""

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

from tests.helpers.publishers import (
    in_original_names,
    published,
)
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.weights import assert_same_result
from vae_modules import load_vae
from vae_modules.weights.matching import name_weights
from vae_modules.weights.registry import family_of_model


@pytest.mark.parametrize("name", ["ltx090", "ltx091", "ltx_video", "ltx2", "ltx2_3"])
def test_lightricks_names_and_shapes_tell_each_published_model(name):
    reference = published(name)
    vae = load_vae(reference, device="meta")
    original = in_original_names(vae)
    inferred = family_of_model(vae).infer(original)
    assert (
        load_vae(None, device="meta", config=family_of_model(vae).architecture(*inferred[:2])).architecture
        == vae.architecture
    )
    if name != "ltx2_3":  # which diffusers cannot read from a single file
        convert = (
            converters.convert_ltx2_vae_to_diffusers
            if name == "ltx2"
            else converters.convert_ltx_vae_checkpoint_to_diffusers
        )
        converted = convert({f"vae.{key}": tensor for key, tensor in original.items()})
        ours = {
            theirs: vae.get_parameter(key)
            for key, theirs in name_weights(vae, family_of_model(vae).diffusers_key).items()
        }
        assert converted.keys() == ours.keys() == dict(reference.named_parameters()).keys()
        assert all(converted[key].untyped_storage() is ours[key].untyped_storage() for key in ours)


def test_a_whole_ltx_checkpoint_gives_its_vae_and_statistics(tmp_path, caplog):
    reference = tiny_diffusers_model("ltx2")
    vae = load_vae(reference)
    tensors = {f"vae.{key}": tensor for key, tensor in in_original_names(vae).items()}
    statistics = {
        "mean-of-means": reference.latents_mean,
        "std-of-means": reference.latents_std,
        "channel": torch.arange(4.0),
    }
    tensors |= {f"vae.per_channel_statistics.{name}": values for name, values in statistics.items()}
    others = {
        "model.diffusion_model.proj.weight": torch.ones(2),
        "audio_vae.decoder.conv.weight": torch.ones(2),
    }
    save_file(tensors | others, tmp_path / "ltx-2.safetensors")
    loaded = load_vae(tmp_path / "ltx-2.safetensors")
    assert_same_result(loaded, reference)
    assert loaded.latent_scale == vae.latent_scale
    assert not caplog.records
