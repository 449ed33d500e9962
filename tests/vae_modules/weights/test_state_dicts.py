"""Files that other tools write: bare state dicts, mixed names, training checkpoints and Tencent's folder."""

import json

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.setting import PUBLISHED
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.runs.checkpoint import Checkpoint
from tests.helpers.marks import full
from tests.helpers.publishers import TWO_LEVELS, as_stability_saves_it, in_original_names, published
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.weights import assert_same_result, assert_same_weights
from vae_modules import load_vae
from vae_modules.weights.single_files import infer_model

WITH_32_GROUPS = {"block_out_channels": (32, 32, 32, 64), "norm_num_groups": 32}


def networks(vae):
    return [vae.architecture["params"][f"{name}_config"]["params"] for name in ("encoder", "decoder")]


@pytest.mark.parametrize(
    "family",
    ["wan21", "wan22", "hunyuan", "cogvideox", "ltx091", "ltx2", "qwen21", *full("qwen", "ltx090", "ltx095")],
)
def test_a_bare_state_dict_is_the_model_that_diffusers_saved(tmp_path, family, caplog):
    reference = tiny_diffusers_model(family, **WITH_32_GROUPS if family == "cogvideox" else {})
    save_file(reference.state_dict(), tmp_path / "vae.safetensors")
    vae, expected = load_vae(tmp_path / "vae.safetensors"), load_vae(reference)
    assert networks(vae) == networks(expected)
    assert_same_weights(vae, expected)
    is_told = family.startswith(("ltx", "hunyuan"))
    assert vae.latent_scale == (expected.latent_scale if is_told else LatentScale.unknown())
    assert not caplog.records


@pytest.mark.full
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_shapes_of_each_published_state_dict_tell_its_architecture(name):
    reference = published(name)
    tensors = {key: torch.ones(()).expand(value.shape) for key, value in reference.state_dict().items()}
    inferred = infer_model(tensors, {}, {})
    config = inferred.family.architecture(inferred.encoder, inferred.decoder)
    assert networks(load_vae(None, device="meta", config=config)) == networks(
        load_vae(reference, device="meta")
    )
    assert inferred.doubt is None


@pytest.mark.parametrize(
    ("family", "options", "doubt"),
    [("image", {}, "32 norm groups"), ("ltx2", {"upsample_factor": (1, 2)}, "shortcuts")],
)
def test_what_no_release_settles_needs_a_config(tmp_path, family, options, doubt):
    reference = tiny_diffusers_model(family, **options)
    save_file(reference.state_dict(), tmp_path / "vae.safetensors")
    with pytest.raises(UserError, match=f"{doubt}.*`config`"):
        load_vae(tmp_path / "vae.safetensors")
    expected = load_vae(reference)
    assert_same_weights(load_vae(tmp_path / "vae.safetensors", config=expected.architecture), expected)


def test_the_weights_of_a_checkpoint_are_not_loaded_without_its_record(tmp_path):
    vae = load_vae(tiny_diffusers_model("cogvideox", **WITH_32_GROUPS | {"norm_num_groups": 8}))
    record = {"architecture": vae.architecture, "latent_scale": {}, "source_config": {}}
    Checkpoint(tmp_path / "1").write(record, vae.state_dict(), {}, {})
    with pytest.raises(UserError, match="Give its folder"):
        load_vae(tmp_path / "1/mp_rank_00_model_states.pt")


class Callback:
    pass


def test_a_lightning_checkpoint_with_diffusers_names_in_its_attention(tmp_path):
    reference = tiny_diffusers_model("image", **TWO_LEVELS)
    tensors = as_stability_saves_it(reference)
    for theirs, mixed in (("q", "to_q"), ("k", "to_k"), ("v", "to_v"), ("proj_out", "to_out.0")):
        tensors = {
            key.replace(f"attn_1.{theirs}.", f"attn_1.{mixed}."): value for key, value in tensors.items()
        }
    assert "decoder.mid.attn_1.to_out.0.weight" in tensors
    torch.save({"state_dict": tensors, "callbacks": {Callback: {}}}, tmp_path / "last.ckpt")
    assert_same_weights(load_vae(tmp_path / "last.ckpt"), load_vae(reference))


def test_tencents_folder_loads_with_the_scale_in_its_config(tmp_path):
    reference, folder = tiny_diffusers_model("hunyuan"), tmp_path / "vae"
    folder.mkdir()
    save_file(in_original_names(load_vae(reference)), folder / "diffusion_pytorch_model.safetensors")
    config = {"_class_name": "AutoencoderKLConv3D", "scaling_factor": 0.5, "shift_factor": 0.25}
    (folder / "config.json").write_text(json.dumps(config | {"ffactor_spatial": 8, "ffactor_temporal": 4}))
    assert_same_result(load_vae(tmp_path), reference)
    for source in (folder, folder / "diffusion_pytorch_model.safetensors"):
        assert load_vae(source).latent_scale == LatentScale(0.5, 0.25)
