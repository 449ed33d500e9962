"""CogVideoX's 3d-vae.pt and Wan's original files."""

import csv
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from safetensors.torch import save_file

from sgm.config import instantiate_from_config
from sgm.errors import UserError
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.sat_files import SMALL, first_stage_config, write_sat_file
from tests.helpers.weights import assert_same_weights, snapshot
from vae_modules import load_vae
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.weights.cogvideox import CogVideoX
from vae_modules.weights.matching import name_weights
from vae_modules.weights.sources import is_weight_file
from vae_modules.weights.wan import Wan


def shapes(model):
    return {key: tuple(value.shape) for key, value in model.state_dict().items()}


@pytest.fixture(scope="module")
def published_shapes():
    with Path(__file__).with_name("cogvideox_sat_keys.tsv").open() as file:
        rows = csv.DictReader(file, delimiter="\t")
        return {row["key"]: tuple(map(int, row["shape"].split("x"))) for row in rows}


@pytest.fixture(scope="module")
def small():
    return instantiate_from_config(first_stage_config(None, **SMALL))


def test_the_published_config_has_the_published_weights(published_shapes):
    with torch.device("meta"):
        vae = instantiate_from_config(first_stage_config(None))
        reference = diffusers.AutoencoderKLCogVideoX()
    assert shapes(vae) == published_shapes
    names = name_weights(vae, CogVideoX().diffusers_key)
    assert {names[key]: shape for key, shape in published_shapes.items()} == shapes(reference)


def test_the_published_shapes_tell_the_published_architecture(tmp_path, published_shapes):
    tensors = {key: torch.zeros(()).expand(shape) for key, shape in published_shapes.items()}
    vae = load_vae(write_sat_file(tmp_path / "3d-vae.pt", tensors), device="meta")
    assert shapes(vae) == published_shapes
    assert (vae.time_factor, vae.space_factor, vae.norm_window) == (4, 8, "clip")


@pytest.mark.full
def test_the_published_config_instantiates_unchanged(tmp_path, published_shapes):
    tensors = {key: torch.randn(()).expand(shape) for key, shape in published_shapes.items()}
    vae = instantiate_from_config(first_stage_config(write_sat_file(tmp_path / "3d-vae.pt", tensors)))
    assert all(torch.equal(value, tensors[key]) for key, value in vae.state_dict().items())


def test_a_sat_file_loads_alone_and_through_ckpt_path(tmp_path, small):
    path = write_sat_file(tmp_path / "3d-vae.pt", small.state_dict())
    assert_same_weights(load_vae(path), small)
    assert_same_weights(instantiate_from_config(first_stage_config(path, **SMALL)), small)


@pytest.mark.parametrize("name", ["vae/3d-vae.pt", "Wan2.1_VAE.pth"])
def test_a_publishers_folder_loads_from_disk_and_from_the_hub(hub_cache, small, name):
    folder = snapshot(hub_cache)
    (folder / name).parent.mkdir(parents=True)
    if name.startswith("Wan"):
        vae = load_vae(tiny_diffusers_model("wan21"))
        names = name_weights(vae, Wan().original_key)
        torch.save({names[key]: value for key, value in vae.state_dict().items()}, folder / name)
        (folder / "config.json").write_text('{"_class_name": "WanModel"}')  # the diffusion model's
    else:
        vae = small
        write_sat_file(folder / name, vae.state_dict())
    for source in (folder, "someone/tiny-vae"):
        assert_same_weights(load_vae(source), vae)
    assert is_weight_file(folder)
    (folder / "Wan2.2_VAE.pth").touch()
    with pytest.raises(UserError, match=r"holds both .* and Wan2\.2_VAE\.pth"):
        load_vae(folder)


def test_ignored_keys_keep_their_initial_values(tmp_path, small):
    tensors = small.state_dict() | {"decoder.conv_out.conv.bias": torch.ones(7), "spare": torch.ones(1)}
    config = first_stage_config(write_sat_file(tmp_path / "3d-vae.pt", tensors), **SMALL)
    config["params"]["ignore_keys"] = ["decoder.conv_out", "spare"]
    state = instantiate_from_config(config).state_dict()
    changed = [key for key in state if not torch.equal(state[key], small.state_dict()[key])]
    assert changed == ["decoder.conv_out.conv.weight", "decoder.conv_out.conv.bias"]


def test_one_ignored_prefix_is_not_taken_for_its_letters(tmp_path, small):
    params = first_stage_config(write_sat_file(tmp_path / "3d-vae.pt", small.state_dict()), **SMALL)["params"]
    vae = VideoAutoencoder(**params | {"ignore_keys": "decoder.conv_out"})
    torch.testing.assert_close(vae.encoder.state_dict(), small.encoder.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("key", ["encoder.conv_in.conv.bias", "encoder.down.2.block.0.conv2.conv.weight"])
def test_one_faulty_weight_is_named_and_does_not_change_the_architecture(tmp_path, small, key):
    path = write_sat_file(tmp_path / "3d-vae.pt", small.state_dict() | {key: torch.zeros(96)})
    with pytest.raises(UserError, match=f"1 of another shape: {key}"):
        load_vae(path)
    write_sat_file(path, {name: value for name, value in small.state_dict().items() if name != key})
    with pytest.raises(UserError, match=f"1 missing: {key}"):
        load_vae(path)
    with pytest.raises(UserError, match=f"1 missing: {key}"):
        instantiate_from_config(first_stage_config(path, **SMALL))


def test_a_config_is_asked_for_where_shapes_do_not_tell(tmp_path):
    vae = load_vae(tiny_diffusers_model("cogvideox"))
    path = write_sat_file(tmp_path / "3d-vae.pt", vae.state_dict())
    with pytest.raises(UserError, match=r"norm groups.*`config`"):
        load_vae(path)
    network = {"ch": 4, "ch_mult": [1, 2, 2, 2], "num_res_blocks": 1, "z_channels": 4, "norm_groups": 2}
    assert_same_weights(load_vae(path, config=first_stage_config("elsewhere.pt", **network)), vae)


def test_other_single_files_are_refused(tmp_path, saved):
    save_file({"encoder.down.0.block.0.conv1.weight": torch.zeros(4, 4, 3, 3)}, tmp_path / "ae.safetensors")
    with pytest.raises(UserError, match=r"ae\.safetensors.*Supported.*Flux"):
        load_vae(tmp_path / "ae.safetensors")
    _, folder = saved()
    with pytest.raises(UserError, match=f"Give its folder, {folder}"):
        load_vae(folder / "diffusion_pytorch_model.safetensors")


def original_weights(vae):
    names = name_weights(vae, Wan().original_key)
    return {names[key]: value for key, value in vae.state_dict().items()}


def test_wan_2_1_names_are_those_that_diffusers_converts():
    reference = tiny_diffusers_model("wan21", num_res_blocks=2)
    original = original_weights(load_vae(reference))
    # The converter passes on names that it does not know.
    assert original.keys().isdisjoint(reference.state_dict())
    torch.testing.assert_close(convert_wan_vae_to_diffusers(original), reference.state_dict(), rtol=0, atol=0)


def test_wan_2_2_names_follow_its_modules():
    """diffusers has no converter for these. The names are read from Wan2.2's wan/modules/vae2_2.py."""
    reference = tiny_diffusers_model("wan22", num_res_blocks=2)
    original = original_weights(load_vae(reference))
    down, up = "encoder.downsamples.1.downsamples", "decoder.upsamples.2.upsamples"
    for name, diffusers_name in {
        f"{down}.0.shortcut.weight": "encoder.down_blocks.1.resnets.0.conv_shortcut.weight",
        f"{down}.1.residual.3.gamma": "encoder.down_blocks.1.resnets.1.norm2.gamma",
        f"{down}.2.resample.1.bias": "encoder.down_blocks.1.downsampler.resample.1.bias",
        f"{down}.2.time_conv.weight": "encoder.down_blocks.1.downsampler.time_conv.weight",
        f"{up}.0.shortcut.bias": "decoder.up_blocks.2.resnets.0.conv_shortcut.bias",
        f"{up}.2.residual.6.weight": "decoder.up_blocks.2.resnets.2.conv2.weight",
        f"{up}.3.resample.1.weight": "decoder.up_blocks.2.upsampler.resample.1.weight",
        "decoder.upsamples.0.upsamples.3.time_conv.bias": "decoder.up_blocks.0.upsampler.time_conv.bias",
        "decoder.middle.2.residual.2.bias": "decoder.mid_block.resnets.1.conv1.bias",
        "conv1.weight": "quant_conv.weight",
    }.items():
        assert torch.equal(original[name], reference.state_dict()[diffusers_name]), name


@pytest.mark.parametrize(("family", "z_dim", "first_mean"), [("wan21", 16, -0.7571), ("wan22", 48, -0.2289)])
@pytest.mark.parametrize("write", [torch.save, save_file])
def test_wans_files_tell_their_architecture_and_statistics(tmp_path, family, z_dim, first_mean, write):
    expected = load_vae(tiny_diffusers_model(family, z_dim=z_dim, num_res_blocks=2))
    write(original_weights(expected), tmp_path / "Wan_VAE.pth")
    vae = load_vae(tmp_path / "Wan_VAE.pth")
    assert vae.architecture == expected.architecture
    assert_same_weights(vae, expected)
    scale = vae.latent_scale
    assert (len(scale.mean), len(scale.std), scale.mean[0]) == (z_dim, z_dim, first_mean)


def test_load_vae_leaves_out_the_ignored_keys_of_a_file_but_not_of_a_folder(tmp_path, small):
    tensors = small.state_dict() | {"decoder.conv_out.conv.bias": torch.ones(7), "spare": torch.ones(1)}
    path = write_sat_file(tmp_path / "3d-vae.pt", tensors)
    config = first_stage_config(path, **SMALL)
    config["params"]["ignore_keys"] = ["decoder.conv_out", "spare"]
    state = load_vae(path, config=config).state_dict()
    changed = [key for key in state if not torch.equal(state[key], small.state_dict()[key])]
    assert changed == ["decoder.conv_out.conv.weight", "decoder.conv_out.conv.bias"]

    small.save_pretrained(tmp_path / "trained")
    assert_same_weights(load_vae(tmp_path / "trained", config=config), small)
