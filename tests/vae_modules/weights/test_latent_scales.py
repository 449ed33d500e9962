"""A latent scale is known or unknown: from its record, from a file, and through an export."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.tensor_files import read_tensors
from sgm.runs.checkpoint import Checkpoint
from tests.helpers.marks import full
from tests.helpers.paths import RELEASED
from tests.helpers.publishers import NO_QUANT_CONVS, TWO_LEVELS, as_stability_saves_it, shipped
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.sampling import assert_shows, frames_of, make_clip, run
from tests.helpers.weights import edit_config
from vae_modules import load_vae
from vae_modules.weights.recognition import fingerprint

RELEASED_RUN = RELEASED / "training/run"
UNKNOWN = LatentScale.unknown()
Z = torch.ones(1, 4, 1, 2, 2)
SD3, FLUX = LatentScale(1.5305, 0.0609), LatentScale(0.3611, 0.1159)


def without_scale(family, **overrides):
    vae = load_vae(tiny_diffusers_model(family, **overrides))
    vae.latent_scale, vae.source_config = UNKNOWN, {}
    return vae


def test_every_use_of_an_unknown_scale_is_refused_until_one_is_given():
    vae = without_scale("image")
    for use in (UNKNOWN.apply, UNKNOWN.remove, UNKNOWN.apply_to_moments, UNKNOWN.remove_from_moments):
        with pytest.raises(UserError, match=r"unknown.*model\.scale_factor"):
            use(Z)
    with pytest.raises(UserError, match="unknown"):
        UNKNOWN.as_statistics(4)
    assert not vae.has_latent_scale
    vae.set_scaling_factor(1)
    assert vae.has_latent_scale and torch.equal(vae.latent_scale.apply(Z), Z)


@pytest.mark.parametrize("factor", [0, -1.0, float("inf"), float("nan")])
def test_a_factor_that_cannot_be_undone_is_refused(factor):
    with pytest.raises(UserError, match="positive"):
        without_scale("image").set_scaling_factor(factor)


@pytest.mark.parametrize(
    "scale", [UNKNOWN, LatentScale(), SD3, UNKNOWN.fitted(torch.zeros(2), torch.full((2,), 4.0))]
)
def test_a_record_keeps_the_scale_and_its_origin(scale):
    read = LatentScale.from_record(json.loads(json.dumps(scale.to_record(), allow_nan=False)))
    assert (read, read.is_measured) == (scale, scale.scaling_factor == 0.25)


@pytest.mark.parametrize(
    ("factor", "source_config", "args", "scale", "is_measured"),
    [
        (1.0, {}, {"decoder_only": True}, UNKNOWN, False),
        (1.0, {"_class_name": "AutoencoderKL"}, {"decoder_only": True}, LatentScale(), False),
        (3.0, {}, {}, LatentScale(3.0), True),
    ],
)
def test_the_scale_of_a_released_checkpoint(tmp_path, factor, source_config, args, scale, is_measured):
    record = json.loads((RELEASED_RUN / "2/checkpoint.json").read_text())
    record["latent_scale"]["scaling_factor"], record["source_config"] = factor, source_config
    record["config"]["args"] |= args
    Checkpoint(tmp_path / "2").write(record, Checkpoint(RELEASED_RUN / "2").weights(ema=True), {}, {})
    loaded = load_vae(tmp_path / "2").latent_scale
    assert (loaded, loaded.is_measured) == (scale, is_measured)


def test_a_released_checkpoint_that_was_given_a_factor_of_one_knows_it(tmp_path):
    record = json.loads((RELEASED_RUN / "2/checkpoint.json").read_text())
    record["latent_scale"]["scaling_factor"] = record["config"]["model"]["scale_factor"] = 1.0
    Checkpoint(tmp_path / "2").write(record, Checkpoint(RELEASED_RUN / "2").weights(ema=True), {}, {})
    assert load_vae(tmp_path / "2").latent_scale == LatentScale()


@pytest.mark.parametrize(
    ("options", "other_key", "scale"),
    [
        ({}, "model.diffusion_model.out.0.bias", UNKNOWN),
        ({}, "cond_stage_model.transformer.text_model.final_layer_norm.bias", LatentScale(0.18215)),
        ({}, "cond_stage_model.model.ln_final.bias low_scale_model.betas", UNKNOWN),
        ({}, "conditioner.embedders.1.model.positional_embedding", LatentScale(0.13025)),
        ({}, "conditioner.embedders.1.model.x edm_mean edm_std", LatentScale(0.5, 0, [2] * 4, [2] * 4)),
        (NO_QUANT_CONVS, "model.diffusion_model.joint_blocks.0.x_block.attn.qkv.bias", SD3),
        (NO_QUANT_CONVS, "model.diffusion_model.double_blocks.0.img_attn.norm.key_norm.scale", FLUX),
    ],
)
def test_a_whole_checkpoint_has_its_diffusion_models_scale(tmp_path, options, other_key, scale):
    weights = as_stability_saves_it(tiny_diffusers_model("image", **TWO_LEVELS, **options))
    tensors = {f"first_stage_model.{key}": tensor for key, tensor in weights.items()}
    others = {key: torch.full((1, 4, 1, 1), 2.0) for key in other_key.split()}
    save_file(tensors | others, tmp_path / "model.safetensors")
    assert load_vae(tmp_path / "model.safetensors", device="meta").latent_scale == scale


def test_flux_is_told_from_sd3_by_its_header_or_by_a_config(tmp_path):
    tensors = as_stability_saves_it(tiny_diffusers_model("image", **TWO_LEVELS, **NO_QUANT_CONVS))
    path = tmp_path / "ae.safetensors"
    save_file(tensors, path, {"modelspec.architecture": "Flux.1-AE"})
    assert load_vae(path).latent_scale == FLUX
    save_file(tensors, path)
    assert load_vae(path).latent_scale == UNKNOWN
    assert load_vae(path, device="meta", config=shipped("sd3")).latent_scale == SD3


def test_a_fingerprint_is_of_the_encoders_values_alone():
    reference = tiny_diffusers_model("image")
    tensors = dict(reference.state_dict())
    expected = fingerprint(tensors)
    assert fingerprint(as_stability_saves_it(reference)) == expected
    assert fingerprint({key: tensor.bfloat16() for key, tensor in tensors.items()}) == expected
    for key, is_same in (
        ("decoder.conv_in.bias", True),
        ("encoder.conv_in.bias", False),
        ("quant_conv.bias", False),
    ):
        assert (fingerprint(tensors | {key: 2 * tensors[key]}) == expected) == is_same


@pytest.mark.parametrize("family", ["wan21", "qwen"])
def test_wans_weights_in_diffusers_names_have_the_published_statistics_or_their_own(saved, tmp_path, family):
    reference, folder = saved(family, z_dim=16, latents_mean=[0.5] * 16, latents_std=[3.0] * 16)
    config, weights = load_vae(folder).architecture, folder / "diffusion_pytorch_model.safetensors"
    assert load_vae(weights, config=config).latent_scale == LatentScale(mean=[0.5] * 16, std=[3.0] * 16)
    with torch.device("meta"):
        published = type(reference)().config
    scale = load_vae(shutil.copy(weights, tmp_path / "vae.safetensors"), config=config).latent_scale
    assert scale == LatentScale(mean=published.latents_mean, std=published.latents_std)


@pytest.mark.parametrize("family", ["image", "wan21"])
def test_statistics_that_do_not_fit_leave_the_scale_unknown(saved, family, caplog):
    _, folder = saved(family)
    edit_config(folder, latents_mean=[0.0] * 3, latents_std=[1.0] * 3)
    vae = load_vae(folder)
    assert vae.latent_scale == UNKNOWN and "Ignoring" not in caplog.text
    config = vae.architecture
    config["params"]["latent_scale"] = {"scaling_factor": 2}
    assert load_vae(folder, config=config).latent_scale == LatentScale(2)


@pytest.mark.parametrize("family", ["cogvideox", "wan21", "flux2", "ltx090"])
def test_an_export_needs_a_scale_or_keeps_that_of_the_vae_that_it_replaces(saved, tmp_path, family):
    vae = without_scale(family)
    with pytest.raises(UserError, match=r"unknown.*model\.scale_factor"):
        vae.save_pretrained(tmp_path / "new")
    assert not list(tmp_path.iterdir())
    _, folder = saved(family, **{"scaling_factor": 0.7} if family in ("cogvideox", "ltx090") else {})
    expected = load_vae(folder).latent_scale.apply(Z)
    vae.save_pretrained(folder)
    torch.testing.assert_close(load_vae(folder).latent_scale.apply(Z), expected)


def test_the_scale_of_a_vae_with_other_latents_is_not_kept(saved):
    _, folder = saved("image", latent_channels=16)
    with pytest.raises(UserError, match="unknown"):
        without_scale("image").save_pretrained(folder)


@pytest.mark.parametrize("family", ["cogvideox", "wan21", "ltx090"])
def test_the_folder_of_a_model_from_a_config_states_no_scale(tmp_path, family):
    load_vae(None, config=without_scale(family).architecture).save_pretrained(tmp_path)
    config = diffusers.AutoModel.from_pretrained(str(tmp_path)).config
    assert config.get("scaling_factor") is None and config.get("latents_std") is None
    assert load_vae(tmp_path).latent_scale == UNKNOWN


@pytest.mark.parametrize("name", ["wan.safetensors", "wan.pth"])
def test_wans_file_reloads_with_its_scale_or_is_refused(tmp_path, name):
    vae = load_vae(tiny_diffusers_model("wan21", z_dim=16, latents_mean=[0.5] * 16, latents_std=[3.0] * 16))
    for scale in (vae.latent_scale, UNKNOWN):
        vae.latent_scale = scale
        with pytest.raises(UserError, match="published latent statistics"):
            vae.save_pretrained(tmp_path / name)
    assert not list(tmp_path.iterdir())

    vae = load_vae(tiny_diffusers_model("wan21"))  # no statistics are published for its 4 channels
    vae.save_pretrained(tmp_path / name)
    assert load_vae(tmp_path / name).latent_scale == vae.latent_scale
    read = load_file if name.endswith("safetensors") else torch.load
    assert read(tmp_path / name).keys() == read_tensors(tmp_path / name).keys()
    assert len(read(tmp_path / name)) == len(vae.state_dict())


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
