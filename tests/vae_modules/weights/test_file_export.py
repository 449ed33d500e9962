"""Every family's single file. `make comfyui-check` also gives full-size ones to ComfyUI."""

import json

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ltx2_vae_to_diffusers
from safetensors.torch import load_file, save_file

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.tensor_files import read_metadata
from tests.helpers.publishers import NO_QUANT_CONVS, TWO_LEVELS, published, shipped
from tests.helpers.reference import MORE_TINY, TINY, WITH_ALPHA, tiny_diffusers_model
from tests.helpers.weights import assert_same_weights, from_scratch
from vae_modules import load_vae
from vae_modules.weights.export import export_obstacle
from vae_modules.weights.ltx_header import write_config

# The tiny ones widen by a half, which Lightricks' header cannot say.
WHOLE_MULTIPLES = {name: {"block_out_channels": (4, 8, 8)} for name in ("ltx090", "ltx091")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "vae.safetensors"


def without_our_header(path):
    """The file as other tools see it."""
    theirs = {key: value for key, value in read_metadata(path).items() if not key.startswith("halo_vae.")}
    save_file(load_file(path), copy := path.with_name("theirs.safetensors"), theirs)
    return copy


def assert_same_model(loaded, vae):
    assert (loaded.architecture, loaded.latent_scale) == (vae.architecture, vae.latent_scale)
    assert_same_weights(loaded, vae)


@pytest.mark.parametrize("family", TINY | MORE_TINY | WITH_ALPHA)
def test_every_family_loads_back_equal(family, path):
    vae = load_vae(tiny_diffusers_model(family, **WHOLE_MULTIPLES.get(family, {})))
    vae.save_pretrained(path)
    assert_same_model(load_vae(path), vae)


@pytest.mark.parametrize("options", [{}, NO_QUANT_CONVS])
def test_diffusers_reads_an_image_vae(options, path, tmp_path):
    reference = tiny_diffusers_model("image", **TWO_LEVELS | options)
    reference.save_config(tmp_path / "config")
    load_vae(reference).save_pretrained(path)
    assert load_file(path)["decoder.mid.attn_1.q.weight"].shape == (64, 64, 1, 1)
    read = diffusers.AutoencoderKL.from_single_file(str(path), config=str(tmp_path / "config"))
    assert_same_weights(read, reference)


def test_flux_2s_file_has_its_batch_norm_and_its_own_place_for_the_latents_convolutions(path):
    reference = tiny_diffusers_model("flux2")
    load_vae(reference).save_pretrained(path)
    tensors = load_file(path)
    for key, value in reference.bn.state_dict().items():
        torch.testing.assert_close(tensors[f"bn.{key}"], value)
    assert torch.equal(tensors["encoder.quant_conv.weight"], reference.quant_conv.weight)
    assert torch.equal(tensors["decoder.post_quant_conv.bias"], reference.post_quant_conv.bias)


def test_cogvideoxs_safetensors_has_diffusers_names_and_keeps_the_window_for_us(path, caplog):
    reference = tiny_diffusers_model("cogvideox")
    vae = from_scratch("cogvideox", ["encoder"], norm_window="clip")
    vae.load_state_dict(load_vae(reference).state_dict())
    vae.save_pretrained(path)
    assert "is clip here, and 8 in ComfyUI" in caplog.text
    torch.testing.assert_close(load_file(path), dict(reference.state_dict()), rtol=0, atol=0)
    assert_same_model(load_vae(path), vae)

    config = vae.architecture
    for network in ("encoder_config", "decoder_config"):
        del config["params"][network]["params"]["norm_groups"]
    assert load_vae(path, config=config).encoder.params["norm_groups"] == 2


def test_diffusers_converts_ltx_2s_file_with_the_factor_in_its_statistics(path):
    levels = {"block_out_channels": (8, 8, 16, 16), "layers_per_block": (1,) * 5}
    levels |= {"down_block_types": ("LTX2VideoDownBlock3D",) * 4, "spatio_temporal_scaling": (True,) * 4}
    levels |= {"downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal")}
    levels |= {"decoder_block_out_channels": (8, 16, 32), "decoder_layers_per_block": (1,) * 4}
    levels |= {"decoder_spatio_temporal_scaling": (True,) * 3, "decoder_inject_noise": (False,) * 4}
    levels |= {"upsample_residual": (True,) * 3, "upsample_factor": (2,) * 3}
    reference = tiny_diffusers_model("ltx2", scaling_factor=0.5, **levels)
    load_vae(reference).save_pretrained(path)
    expected = reference.state_dict() | {"latents_std": reference.latents_std / 0.5}
    torch.testing.assert_close(convert_ltx2_vae_to_diffusers(load_file(path)), dict(expected))


def test_lightricks_header_alone_gives_what_no_shape_shows(path):
    vae = from_scratch("ltx095", ["decoder"], causal=True, timestep=0.2, upsample_residual=[True, False])
    vae.latent_scale = LatentScale(mean=(0.5,) * 4, std=(2.0,) * 4)
    vae.save_pretrained(path)
    assert_same_model(load_vae(without_our_header(path)), vae)


def test_the_header_lists_the_blocks_of_the_first_release():
    vae = load_vae(published("ltx090"), device="meta")
    config = write_config(vae.encoder.params, vae.decoder.params, "zeros")
    level = ["res_x", "compress_all", "res_x_y"]
    for blocks in (config["encoder_blocks"], config["decoder_blocks"]):
        assert [name for name, _ in blocks] == [*level, *level, "res_x", "compress_all", "res_x", "res_x"]
        assert [options["num_layers"] for name, options in blocks if name == "res_x"] == [4, 3, 3, 3, 4]
    assert config["spatial_padding_mode"] == "zeros"  # without it, ComfyUI's decoder reflects


@pytest.mark.parametrize(
    "name", ["flux2", "qwen_image2_1", "hunyuan_video", "hunyuan_video1_5", "seedvr2", "ltx_video", "ltx2"]
)
def test_a_published_size_has_no_obstacle(name):
    vae = load_vae(None, device="meta", config=shipped(name))
    assert export_obstacle(vae) is None


@pytest.mark.parametrize(
    ("family", "networks", "changes", "cause"),
    [
        ("image", ["encoder", "decoder"], {"block_out_channels": [32] * 4}, "`norm_groups` is 2"),
        ("image", ["decoder"], {"layers_per_block": 2}, "`layers_per_block` is 2"),
        ("image", ["decoder"], {"quant_conv": False}, "`quant_conv` is True in the encoder"),
        ("image", ["encoder", "decoder"], {"mid_attention": False}, "`mid_attention`"),
        ("flux2", ["encoder", "decoder"], {"quant_conv": False}, "`quant_conv` is False"),
        ("qwen21", ["encoder", "decoder"], {"is_residual": False}, "`is_residual` is False"),
        ("qwen21", ["decoder"], {"image_channels": 16}, "`image_channels` is 4 in the encoder"),
        ("hunyuan1", ["encoder", "decoder"], {"temporal_compression": 2}, "`temporal_compression` is 2"),
        ("hunyuan", ["encoder", "decoder"], {"image_channels": 4}, "`image_channels` is 4"),
        ("cogvideox", ["decoder"], {"num_res_blocks": 2}, "`num_res_blocks` is 1 in the encoder"),
        ("ltx090", [], {}, "`widths` go from 4 to 6"),
        ("ltx095", ["decoder"], {"padding_mode": "reflect"}, "`padding_mode` is 'zeros' in the encoder"),
        ("ltx2", ["encoder", "decoder"], {"norm_eps": 1e-3}, "`norm_eps` is 0.001"),
    ],
)
def test_what_readers_would_take_for_another_model_is_refused(family, networks, changes, cause, path):
    with pytest.raises(UserError, match=f"cannot express this model: .*{cause}"):
        from_scratch(family, networks, **changes).save_pretrained(path)
    assert not path.exists()


@pytest.mark.parametrize("family", ["flux2", "ltx2"])
def test_statistics_are_never_guessed_for_a_model_that_was_loaded(family, path):
    from_scratch(family).save_pretrained(path)
    loaded = load_vae(path)
    assert not loaded.has_latent_scale
    with pytest.raises(UserError, match="single file needs the model's latent scale"):
        loaded.save_pretrained(path)


def test_a_diffusers_folder_keeps_its_weights(tmp_path):
    vae = load_vae(tiny_diffusers_model("image"))
    vae.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="Export to the folder"):
        vae.save_pretrained(tmp_path / "diffusion_pytorch_model.safetensors")
    assert_same_weights(load_vae(tmp_path), vae)


@pytest.mark.parametrize(("record", "cause"), [({"version": 2}, "Upgrade"), ({"version": 1}, "damaged")])
def test_a_header_of_ours_that_cannot_be_read_is_refused(record, cause, path):
    from_scratch("wan21").save_pretrained(path)
    save_file(
        {k: v.clone() for k, v in load_file(path).items()}, path, {"halo_vae.model": json.dumps(record)}
    )
    with pytest.raises(UserError, match=cause):
        load_vae(path)
