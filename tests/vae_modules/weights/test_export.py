import json
import resource
import signal
from contextlib import contextmanager

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.tensor_files import read_tensors
from tests.helpers.reference import MORE_TINY, TINY, WITH_ALPHA, tiny_diffusers_model
from tests.helpers.weights import Quantiser, assert_same_result, assert_same_weights, from_scratch
from vae_modules import load_vae
from vae_modules.weights.export import export_model, export_obstacle, save_diffusers, save_sat
from vae_modules.weights.wan import WAN_2_1_SCALE


def options(model):
    return json.loads(json.dumps({key: value for key, value in model.config.items() if key[0] != "_"}))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("cogvideox", {"scaling_factor": 0.7, "invert_scale_latents": True, "sample_height": 768}),
        ("cogvideox", {"temporal_compression_ratio": 2, "norm_eps": 1e-2}),
        ("wan21", {}),
        ("wan21", {"z_dim": 2}),
        ("wan22", {}),
        ("image", {"shift_factor": 0.1, "force_upcast": False, "use_quant_conv": False}),
        ("image", {"latents_mean": [0.5] * 4, "latents_std": [3.0] * 4}),
    ],
)
def test_a_round_trip_changes_nothing(tmp_path, family, overrides):
    reference = tiny_diffusers_model(family, **overrides)
    load_vae(reference).save_pretrained(tmp_path / "exported")
    exported = diffusers.AutoModel.from_pretrained(str(tmp_path / "exported"))
    assert type(exported) is type(reference)
    assert options(exported) == options(reference)
    assert_same_weights(exported, reference)


@pytest.mark.parametrize("family", [name for name in TINY if name != "cogvideox"])
def test_a_model_of_our_own_exports_with_its_scale(tmp_path, family):
    vae = from_scratch(family)
    vae.latent_scale = LatentScale(0.5, 0.25, mean=(1.0, 2.0, 3.0, 4.0), std=(2.0, 4.0, 0.5, 1.0))
    vae.save_pretrained(tmp_path / "exported")
    exported = getattr(diffusers, TINY[family][0]).from_pretrained(tmp_path / "exported")
    assert_same_result(vae, exported, frames=9)

    config, z = exported.config, torch.randn(1, 4, 1, 2, 2)
    mean, std = torch.tensor([config.latents_mean, config.latents_std]).view(2, 4, 1, 1, 1)
    scaled = ((z - mean) / std - config.get("shift_factor", 0)) * config.get("scaling_factor", 1)
    torch.testing.assert_close(vae.latent_scale.apply(z), scaled)
    torch.testing.assert_close(load_vae(tmp_path / "exported").latent_scale.apply(z), scaled)


@pytest.mark.parametrize("name", ["folder", "3d-vae.pt"])
def test_cogvideox_exports_only_with_a_scale_that_its_pipelines_apply_whole(tmp_path, name):
    vae = from_scratch("cogvideox")
    for scale in (LatentScale(0.5, 0.25), LatentScale(mean=(1.0,) * 4, std=(2.0,) * 4)):
        vae.latent_scale = scale
        with pytest.raises(UserError, match="scaling factor alone"):
            vae.save_pretrained(tmp_path / name)
    assert not list(tmp_path.iterdir())
    vae.latent_scale = LatentScale(0.5)
    vae.save_pretrained(tmp_path / name)
    if name == "folder":
        exported = diffusers.AutoencoderKLCogVideoX.from_pretrained(tmp_path / name)
        assert exported.config.scaling_factor == 0.5
        assert_same_result(vae, exported, frames=9)


def test_a_new_scale_replaces_the_sources(tmp_path):
    vae = load_vae(tiny_diffusers_model("image", latents_mean=[0.5] * 4, latents_std=[3.0] * 4))
    vae.latent_scale = LatentScale(2.0)
    vae.save_pretrained(tmp_path)
    assert load_vae(tmp_path).latent_scale == LatentScale(2.0)


@pytest.mark.parametrize(
    ("networks", "option", "value"),
    [
        (("encoder", "decoder"), "norm_window", "frame"),
        (("encoder", "decoder"), "linear_shortcut", True),
        (("encoder", "decoder"), "patch_size", (1, 2)),
        (("encoder", "decoder"), "ch_mult", [2, 2, 2, 2]),
        (("decoder",), "num_res_blocks", 2),
    ],
)
def test_what_diffusers_cannot_express_is_refused(tmp_path, networks, option, value):
    with pytest.raises(UserError, match=f"diffusers cannot express this model: `{option}`"):
        from_scratch("cogvideox", networks, **{option: value}).save_pretrained(tmp_path / "exported")
    assert not list(tmp_path.iterdir())


def test_saving_over_a_model_replaces_its_shards_and_nothing_else(saved):
    _, folder = saved(options={"max_shard_size": "50KB"})
    kept = {"README.md", "diffusion_pytorch_model-00001-of-00099.safetensors"}  # no index names it
    for name in kept:
        (folder / name).write_text("The user's.")
    vae = from_scratch("cogvideox")
    vae.save_pretrained(folder)
    names = {file.name for file in folder.iterdir()}
    assert names == {*kept, "config.json", "diffusion_pytorch_model.safetensors"}
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    assert_same_weights(load_vae(folder), vae)


@pytest.mark.parametrize(
    "options",
    [{"variant": "fp16"}, {"variant": "fp16", "max_shard_size": "100KB"}, {"safe_serialization": False}],
)
def test_weights_that_would_go_stale_are_named(saved, options):
    _, folder = saved(options=options)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(UserError, match="would go on reading the old VAE") as refusal:
        from_scratch("cogvideox").save_pretrained(folder)
    assert all(name in str(refusal.value) for name in before.keys() - {"config.json"})
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


def test_options_that_the_model_does_not_state_are_kept(saved):
    reference, folder = saved(scaling_factor=0.7, invert_scale_latents=True, sample_height=768)
    vae = from_scratch("cogvideox")  # like a 3d-vae.pt, it has no options and no scale
    vae.save_pretrained(folder)
    assert options(type(reference).from_pretrained(folder)) == options(reference)

    vae.latent_scale = LatentScale(2.0)
    vae.save_pretrained(folder)
    config = type(reference).load_config(folder)
    assert (config["scaling_factor"], config["invert_scale_latents"]) == (2.0, True)

    load_vae(tiny_diffusers_model("cogvideox")).save_pretrained(folder)
    assert options(type(reference).from_pretrained(folder)) == options(tiny_diffusers_model("cogvideox"))


@pytest.mark.parametrize("save", [save_diffusers, save_sat])
def test_spoilt_weights_and_other_regularisers_are_refused(tmp_path, save):
    vae = from_scratch("cogvideox")
    for value, dtype in ((torch.nan, torch.float32), (1e5, torch.float16)):
        vae.last_layer.data[0] = value
        with pytest.raises(UserError, match=rf"NaN or infinity in {dtype}, first decoder\.conv_out"):
            save(vae.to(dtype), tmp_path / "exported")
    vae = from_scratch("cogvideox")
    vae.regularizer = Quantiser()
    with pytest.raises(UserError, match="no place for the regulariser, Quantiser"):
        save(vae, tmp_path / "exported")
    assert not list(tmp_path.iterdir())


@contextmanager
def files_limited_to(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_failed_write_leaves_what_was_there(saved, tmp_path):
    reference, folder = saved()
    vae = from_scratch("cogvideox")
    before = sorted(tmp_path.rglob("*"))
    for write, name in [
        (type(vae).save_pretrained, "model"),
        (type(vae).save_pretrained, "new"),
        (save_sat, "a.pt"),
    ]:
        with pytest.raises(UserError, match="Cannot write"), files_limited_to(50_000):
            write(vae, tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == before
    assert_same_weights(load_vae(folder), load_vae(reference))


def test_cogvideox_exports_to_sats_file(tmp_path):
    reference = tiny_diffusers_model("cogvideox", block_out_channels=(32,) * 4, norm_num_groups=32)
    save_sat(load_vae(reference), tmp_path / "3d-vae.pt")
    tensors = torch.load(tmp_path / "3d-vae.pt", weights_only=True)["state_dict"]
    expected = reference.decoder.up_blocks[0].upsamplers[0].conv.weight
    assert torch.equal(tensors["decoder.up.3.upsample.conv.weight"], expected)
    assert_same_result(load_vae(tmp_path / "3d-vae.pt"), reference, frames=9)


def test_what_sat_cannot_express_is_refused(tmp_path):
    with pytest.raises(UserError, match="Only CogVideoX"):
        save_sat(from_scratch("wan21"), tmp_path / "3d-vae.pt")
    with pytest.raises(UserError, match="`norm_window` is 'frame'"):
        save_sat(from_scratch("cogvideox", norm_window="frame"), tmp_path / "3d-vae.pt")


@pytest.mark.parametrize("name", ["wan.safetensors", "wan.pth"])
def test_diffusers_reads_our_single_file_of_wan(tmp_path, name):
    # diffusers' converter knows the published depth only.
    reference = tiny_diffusers_model("wan21", dim_mult=[1, 2, 4, 4], num_res_blocks=2)
    load_vae(reference).save_pretrained(tmp_path / name)
    converted = convert_wan_vae_to_diffusers(read_tensors(tmp_path / name))
    torch.testing.assert_close(converted, dict(reference.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["wan21", "wan22"])
def test_wans_single_file_keeps_a_narrow_decoder(tmp_path, family):
    vae = from_scratch(family, ["decoder"], base_dim=2)
    export_model(vae, tmp_path / "wan.pth")
    loaded = load_vae(tmp_path / "wan.pth")
    assert loaded.architecture == vae.architecture
    assert_same_weights(loaded, vae)


def test_wans_file_takes_the_published_scale(tmp_path):
    vae = from_scratch("wan21", z_dim=16)
    vae.latent_scale = WAN_2_1_SCALE
    export_model(vae, tmp_path / "wan.pth")
    assert load_vae(tmp_path / "wan.pth").latent_scale == WAN_2_1_SCALE


@pytest.mark.parametrize("change", [{"norm_groups": 8}, {"temporal_compress_times": 2}])
def test_a_sat_file_that_would_reload_as_another_model_is_refused(tmp_path, change):
    vae = from_scratch("cogvideox", **{"ch": 32, "ch_mult": [1, 1, 1], "norm_groups": 32} | change)
    with pytest.raises(UserError, match=f"cannot express this model: `{min(change)}`"):
        save_sat(vae, tmp_path / "3d-vae.pt")


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": '{"_class_name": "WanTransformer3DModel"}'},
        {"config.json": "my own notes"},
        {"diffusion_pytorch_model.safetensors": "the only copy"},
        {"config.json": '{"_class_name": "AutoencoderKLQwenImage"}', "../model_index.json": "{}"},
    ],
)
def test_a_folder_with_another_model_is_left_alone(tmp_path, files):
    (folder := tmp_path / "vae").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    with pytest.raises(UserError, match="another folder"):
        from_scratch("wan21").save_pretrained(folder)
    assert {name: (folder / name).read_text() for name in files} == files


def test_a_whole_checkpoint_is_not_replaced_by_its_vae(tmp_path):
    torch.save({"vae.decoder.a": torch.ones(1), "model.b": torch.ones(1)}, tmp_path / "all.pth")
    for family in ("wan21", "cogvideox"):
        with pytest.raises(UserError, match=r"more than a VAE, such as model\.b"):
            from_scratch(family).save_pretrained(tmp_path / "all.pth")
    assert "model.b" in read_tensors(tmp_path / "all.pth")


def test_what_no_single_file_can_express_is_refused(tmp_path):
    with pytest.raises(UserError, match="Wan's single file cannot express this model: `num_res_blocks`"):
        export_model(from_scratch("wan21", ["decoder"], num_res_blocks=3), tmp_path / "wan.pth")
    for family, name in (("ltx2", "a.pth"), ("image", "a.pt")):
        with pytest.raises(UserError, match=r"names a file .* End it with \.safetensors"):
            export_model(from_scratch(family), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_the_obstacle_to_every_export_is_known_beforehand():
    assert all(export_obstacle(from_scratch(family)) is None for family in ("cogvideox", "wan22", "image"))
    assert export_obstacle(from_scratch("cogvideox", ["decoder"], num_res_blocks=2)) is None  # as 3d-vae.pt
    assert "`linear_shortcut` is True" in export_obstacle(from_scratch("cogvideox", linear_shortcut=True))


@pytest.mark.parametrize("family", MORE_TINY | WITH_ALPHA)
def test_an_export_is_the_same_model_in_diffusers(family, tmp_path):
    reference = tiny_diffusers_model(family)
    vae = load_vae(reference)
    assert sorted(p.shape for p in vae.state_dict().values()) == sorted(
        p.shape for p in reference.parameters()
    )
    vae.source_config = {}  # so that the config comes from our params alone
    vae.save_pretrained(tmp_path / "exported")
    exported = diffusers.AutoModel.from_pretrained(str(tmp_path / "exported"))
    assert type(exported) is type(reference)
    torch.testing.assert_close(exported.state_dict(), reference.state_dict())
    assert load_vae(tmp_path / "exported").architecture == vae.architecture
