"""Qwen-Image, Flux.2, HunyuanVideo 1.5 and LTX: export, latent scales, and the publishers' single files."""

import diffusers
import pytest
import torch
import yaml
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load_file, save_file

from benchmarks.setting import PUBLISHED
from sgm.config import load_config
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from tests.helpers.marks import full
from tests.helpers.publishers import (
    CONFIGS,
    NO_QUANT_CONVS,
    TWO_LEVELS,
    as_stability_saves_it,
    in_original_names,
    published,
    shipped,
)
from tests.helpers.reference import MORE_TINY, TINY, tiny_diffusers_model
from tests.helpers.sampling import assert_shows, frames_of, make_clip, run
from tests.helpers.weights import assert_same_result, assert_same_weights
from vae_modules import load_vae
from vae_modules.weights.matching import name_weights
from vae_modules.weights.registry import family_of_model
from vae_modules.weights.wan import WAN_2_1_SCALE


@pytest.mark.parametrize("family", MORE_TINY)
def test_an_export_is_the_same_model_in_diffusers(family, tmp_path):
    reference = tiny_diffusers_model(family)
    vae = load_vae(reference)
    assert sorted(p.shape for p in vae.parameters()) == sorted(p.shape for p in reference.parameters())
    vae.source_config = {}  # so that the config comes from our params alone
    vae.save_pretrained(tmp_path / "exported")
    exported = diffusers.AutoModel.from_pretrained(str(tmp_path / "exported"))
    assert type(exported) is type(reference)
    torch.testing.assert_close(exported.state_dict(), reference.state_dict())
    assert load_vae(tmp_path / "exported").architecture == vae.architecture


@pytest.mark.parametrize("name", [name for name in PUBLISHED if (CONFIGS / f"{name}.yaml").exists()])
def test_a_shipped_config_is_the_published_architecture(name):
    ours, theirs = (
        load_vae(None, device="meta", config=shipped(name)),
        load_vae(published(name), device="meta"),
    )
    assert ours.architecture == theirs.architecture


def test_flux2s_scale_is_its_batch_norm_over_patches():
    reference, z = tiny_diffusers_model("flux2"), torch.randn(2, 4, 1, 6, 4)
    scale = load_vae(reference).latent_scale
    expected = reference.bn(diffusers.Flux2Pipeline._patchify_latents(z[:, :, 0]))
    torch.testing.assert_close(diffusers.Flux2Pipeline._patchify_latents(scale.apply(z)[:, :, 0]), expected)
    torch.testing.assert_close(scale.remove(scale.apply(z[..., :5, :3])), z[..., :5, :3])


def test_ltxs_scale_is_that_of_its_pipeline():
    reference, z = tiny_diffusers_model("ltx090", scaling_factor=0.7), torch.randn(2, 4, 3, 2, 2)
    expected = diffusers.LTXPipeline._normalize_latents(z, reference.latents_mean, reference.latents_std, 0.7)
    torch.testing.assert_close(load_vae(reference).latent_scale.apply(z), expected)


@pytest.mark.parametrize("family", ["flux2", "ltx2"])
def test_a_new_scale_is_exported_and_a_missing_one_is_refused(family, tmp_path):
    vae, z = load_vae(tiny_diffusers_model(family)), torch.randn(1, 4, 1, 2, 2)
    vae.latent_scale = LatentScale(0.5, 0.25, mean=(1.0, 2.0, 3.0, 4.0), std=(2.0, 4.0, 0.5, 1.0))
    vae.save_pretrained(tmp_path / "vae")
    torch.testing.assert_close(load_vae(tmp_path / "vae").latent_scale.apply(z), vae.latent_scale.apply(z))
    path = tmp_path / "vae" / "diffusion_pytorch_model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items() if "mean" not in key}, path)
    with pytest.raises(UserError, match=r"statistic `\S*mean` is missing"):
        load_vae(tmp_path / "vae")


@pytest.mark.parametrize("family", ["flux2", "ltx091", *full("hunyuan")])
def test_scaled_latent_files_decode_to_the_reconstruction(family, saved, tmp_path):
    _, folder = saved(family, **{"decoder_inject_noise": (False,) * 3} if family == "ltx091" else {})
    clip, vae = make_clip(tmp_path / "in.mp4", frames=10), load_vae(folder).requires_grad_(False)
    run(task="encode", load=folder, input=clip, output=tmp_path / "z.safetensors", scaled=True)
    run(
        task="decode",
        load=folder,
        input=tmp_path / "z.safetensors",
        output=tmp_path / "out.mp4",
        lossless=True,
    )
    assert_shows(tmp_path / "out.mp4", vae.decode(vae.encode(frames_of(clip)[None], sample=False))[0, :, :10])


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


def test_tencents_file_loads(tmp_path):
    reference = tiny_diffusers_model("hunyuan")
    tensors = in_original_names(load_vae(reference))
    # Those of diffusers' conversion script.
    assert tensors.keys() > {
        "encoder.down.1.block.0.conv1.conv.weight",
        "encoder.down.0.downsample.conv.conv.bias",
        "encoder.mid.attn_1.q.weight",
        "decoder.mid.attn_1.proj_out.bias",
        "decoder.mid.block_2.norm2.gamma",
        "decoder.up.0.upsample.conv.conv.weight",
        "decoder.norm_out.gamma",
    }
    assert torch.equal(
        tensors["decoder.up.2.block.1.norm1.gamma"], reference.decoder.up_blocks[2].resnets[1].norm1.gamma
    )
    save_file(tensors, tmp_path / "diffusion_pytorch_model.safetensors")
    (tmp_path / "config.json").write_text('{"_class_name": "AutoencoderKLConv3D"}')
    loaded = load_vae(tmp_path / "diffusion_pytorch_model.safetensors")
    assert_same_result(loaded, reference)
    assert loaded.latent_scale == LatentScale(1.03682)


TWO_LEVELS |= {key: TINY["image"][1][key][:2] for key in ("down_block_types", "up_block_types")}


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


def test_the_shipped_config_tells_qwen_image_from_wan(tmp_path):
    reference = tiny_diffusers_model(
        "qwen", z_dim=16, latents_mean=WAN_2_1_SCALE.mean, latents_std=WAN_2_1_SCALE.std
    )
    load_vae(reference).save_pretrained(tmp_path / "qwen.safetensors")
    assert family_of_model(load_vae(tmp_path / "qwen.safetensors")).diffusers_class == "AutoencoderKLWan"
    sizes = [f"model.params.encoder_config.params.{key}" for key in ("base_dim=4", "num_res_blocks=1")]
    vae = load_vae(
        tmp_path / "qwen.safetensors", config=load_config([CONFIGS / "qwen_image.yaml"], sizes).get("model")
    )
    vae.save_pretrained(tmp_path / "exported")
    exported = diffusers.AutoModel.from_pretrained(str(tmp_path / "exported"))
    assert type(exported) is type(reference)
    assert_same_weights(exported, reference)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("ltx090", {"encoder_causal": False}, "`encoder_causal` is False"),
        ("ltx2", {"decoder_spatial_padding_mode": "circular"}, "padding_mode"),
        ("hunyuan", {"spatial_compression_ratio": 4}, "`spatial_compression_ratio` is 4"),
    ],
)
def test_options_that_we_lack_are_refused_by_name(family, options, message):
    with pytest.raises(UserError, match=message):
        load_vae(tiny_diffusers_model(family, **options))


def test_the_commands_run_a_clip_decoder_behind_a_windowed_encoder(saved, tmp_path):
    _, folder = saved("cogvideox")
    config = load_vae(folder).architecture
    config["params"]["decoder_config"]["params"]["norm_window"] = "clip"
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"model": config}))
    clip, vae = (
        make_clip(tmp_path / "in.mp4", frames=17),
        load_vae(folder, config=config).requires_grad_(False),
    )
    flags = {"load": folder, "base": tmp_path / "model.yaml", "overwrite": True}
    run(task="encode", input=clip, output=tmp_path / "z.safetensors", **flags)
    for task, given in (("reconstruct", clip), ("decode", tmp_path / "z.safetensors")):
        run(task=task, input=given, dry_run=True, **flags)
        run(task=task, input=given, output=tmp_path / "out.mp4", lossless=True, **flags)
        assert_shows(tmp_path / "out.mp4", vae.decode(vae.encode(frames_of(clip)[None], sample=False))[0])
