"""What LTX's weights do not tell: the timestep, and the config in a file's header."""

import itertools
import json

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from safetensors.torch import save_file

from sgm.errors import UserError
from sgm.runs.folder import list_checkpoints
from tests.helpers.paths import ROOT
from tests.helpers.publishers import in_original_names
from tests.helpers.reference import relative_error, tiny_diffusers_model
from tests.helpers.sampling import assert_shows, frames_of, make_clip, run
from tests.helpers.training import SMALL_DATA, train
from tests.helpers.weights import assert_same_result, rewritten_record
from vae_modules import load_vae
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.weights.runs import as_stated
from vae_modules.weights.single_files import header_architecture


def with_header(reference, path, **config):
    save_file(in_original_names(load_vae(reference)), path, metadata={"config": json.dumps({"vae": config})})
    return path


def decoder_blocks(*residual):
    steps = [[["compress_all", {"residual": each, "multiplier": 2}], ["res_x", 1]] for each in residual]
    return [["res_x", {"num_layers": 1}], *itertools.chain(*steps)]


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ({"spatial_padding_mode": "zeros"}, {"decoder_spatial_padding_mode": "zeros"}),
        ({"spatial_padding_mode": "reflect"}, {"encoder_spatial_padding_mode": "reflect"}),
        ({"causal_decoder": True}, {"decoder_causal": True}),
        ({"decoder_blocks": decoder_blocks(True, False)}, {"upsample_residual": (True, False)}),
    ],
)
def test_the_header_is_followed(header, options, tmp_path):
    reference = tiny_diffusers_model("ltx2", **options)
    header = {"decoder_blocks": decoder_blocks(True, True)} | header
    path = with_header(reference, tmp_path / "ltx.safetensors", **header)
    assert_same_result(load_vae(path), reference)

    config = load_vae(tiny_diffusers_model("ltx2")).architecture
    with pytest.raises(UserError, match=r"by its header, the ..coder's `\w+` is .* the config says"):
        load_vae(path, config=config)
    for network in ("encoder_config", "decoder_config"):
        for key in ("padding_mode", "causal", "upsample_residual"):
            config["params"][network]["params"].pop(key, None)
    assert_same_result(load_vae(path, config=config), reference)
    assert_same_result(VideoAutoencoder(**config["params"], ckpt_path=str(path)).eval(), reference)


@pytest.mark.parametrize(("name", "is_timed"), [("ltx_video", True), ("ltx2", False)])
def test_a_shipped_config_agrees_with_the_header_of_its_release(name, is_timed):
    config = OmegaConf.load(ROOT / f"configs/models/{name}.yaml").model
    vae = load_vae(None, device="meta", config=config)
    header = {"causal_decoder": False, "timestep_conditioning": is_timed}
    header["decoder_blocks"] = decoder_blocks(True, True, True)
    stated = header_architecture(in_original_names(vae), {"config": json.dumps({"vae": header})})
    assert load_vae(None, device="meta", config=as_stated(config, stated)).architecture == vae.architecture


def test_a_config_takes_the_header_under_either_encoder_class_and_its_conditioning_too(tmp_path):
    reference = tiny_diffusers_model("ltx095")
    header = {"spatial_padding_mode": "reflect", "timestep_conditioning": True}
    path = with_header(reference, tmp_path / "ltx.safetensors", **header)
    config = load_vae(reference).architecture
    encoder, decoder = (config["params"][name] for name in ("encoder_config", "decoder_config"))
    encoder["target"] = "vae_modules.ltx.LTX2Encoder"
    del encoder["params"]["padding_mode"], decoder["params"]["padding_mode"]
    del decoder["params"]["timestep_conditioning"]
    vae = load_vae(path, config=config)
    assert vae.encoder.params["padding_mode"] == "reflect" and vae.decoder.params["timestep_conditioning"]


def test_a_config_gives_the_shortcuts_that_a_header_does_not_list(tmp_path):
    reference = tiny_diffusers_model("ltx2", upsample_residual=(True, False))
    path = with_header(reference, tmp_path / "ltx.safetensors", causal_decoder=False)
    assert_same_result(load_vae(path, config=load_vae(reference).architecture), reference)


def test_a_config_does_not_excuse_a_header_that_cannot_be_followed(tmp_path):
    reference = tiny_diffusers_model("ltx2")
    path = with_header(reference, tmp_path / "ltx.safetensors", latent_log_var="constant")
    with pytest.raises(UserError, match="`latent_log_var` is 'constant'"):
        load_vae(path, config=load_vae(reference).architecture)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"latent_log_var": "constant"}, "`latent_log_var` is 'constant'"),
        ({"spatial_padding_mode": "circular"}, "pads with 'circular'"),
        ({"encoder_blocks": [["compress_space", 1]]}, "`compress_space` block"),
        ({"decoder_blocks": decoder_blocks(True)}, "lists 1 upsamplers"),
        ({"decoder_blocks": 3}, "does not list the decoder's blocks"),
        ({"timestep_conditioning": True}, "missing: .*time"),
    ],
)
def test_a_header_that_cannot_be_followed_is_refused(header, message, tmp_path):
    with pytest.raises(UserError, match=message) as refusal:
        load_vae(with_header(tiny_diffusers_model("ltx2"), tmp_path / "ltx.safetensors", **header))
    assert "Give the model's config" not in str(refusal.value)


@pytest.mark.parametrize(("header", "timestep"), [({}, 0.05), ({"decode_timestep": 0.2}, 0.2)])
@torch.no_grad()
def test_the_default_timestep_is_the_publishers_or_the_headers(header, timestep, tmp_path):
    reference, z = tiny_diffusers_model("ltx095"), torch.randn(1, 4, 2, 2, 2)
    vae = load_vae(with_header(reference, tmp_path / "ltx.safetensors", **header))
    assert relative_error(vae.decode(z), reference.decode(z, torch.tensor([timestep])).sample) < 1e-4


@torch.no_grad()
def test_the_flag_sets_the_timestep_of_every_task_that_decodes(saved, tmp_path):
    reference, folder = saved("ltx095")
    clip, flags = make_clip(tmp_path / "in.mp4", frames=5), {"load": folder, "overwrite": True}
    z = reference.encode(frames_of(clip)[None]).latent_dist.mean
    expected = reference.decode(z, torch.tensor([0.3])).sample[0]
    run(task="encode", input=clip, output=tmp_path / "z.safetensors", **flags)
    flags |= {"output": tmp_path / "out.mp4", "lossless": True}
    for task, given in (("reconstruct", clip), ("decode", tmp_path / "z.safetensors")):
        run(task=task, input=given, timestep=0.3, **flags)
        assert_shows(tmp_path / "out.mp4", expected)
    generated = []
    for timestep in (0.05, 0.3):
        run(task="generate", size=16, frames=1, timestep=timestep, **flags)
        generated.append(frames_of(tmp_path / "out.mp4"))
    assert not torch.equal(*generated)
    with pytest.raises(UserError, match="Leave out --timestep"):
        run(task="evaluate", input=clip, load=saved("ltx2", "other")[1], timestep=0.3, perceptual="none")


def forget_the_timestep(checkpoint):
    """Rewrite a checkpoint's record as the releases without that param wrote it."""
    with rewritten_record(checkpoint) as record:
        for architecture in (record["architecture"], record["fixed_settings"]["model"]):
            del architecture["params"]["decoder_config"]["params"]["timestep"]


def test_a_stored_student_resumes_though_it_ignored_its_teachers_header(tmp_path):
    reference, teacher, folder = tiny_diffusers_model("ltx2"), tmp_path / "ltx.safetensors", tmp_path / "run"
    words = [f"args.train_data=[{ROOT / 'tests/videos/clean.mp4'}]", f"args.teacher={teacher}"]
    words += ["args.eval_iters=1", "deepspeed.train_batch_size=1"]
    words += ["model.params.decoder_config={target: vae_modules.compact.CompactDecoder, params: {ch: 4}}"]
    with_header(reference, teacher)
    train(folder, *words, "args.train_iters=1", files=[], shrink=SMALL_DATA)
    with rewritten_record(list_checkpoints(folder)[0]) as record:
        record["format_version"] = 1
        del record["teacher_architecture"]
    with_header(reference, teacher, encoder_spatial_padding_mode="reflect")
    train(folder, *words, "args.train_iters=2", files=[], shrink=SMALL_DATA)
    assert list_checkpoints(folder)[0].folder.name == "2"
    assert load_vae(folder).encoder.params["padding_mode"] == "zeros"


def test_a_run_that_was_stored_without_a_timestep_keeps_zero(tmp_path):
    config, folder = load_vae(tiny_diffusers_model("ltx095")).architecture, tmp_path / "run"
    del config["params"]["decoder_config"]["params"]["timestep"]
    (tmp_path / "ltx.yaml").write_text(yaml.safe_dump({"model": config}))
    words = [f"args.train_data=[{ROOT / 'tests/videos/clean.mp4'}]", "args.eval_iters=1"]
    settings = {"files": [tmp_path / "ltx.yaml"], "shrink": SMALL_DATA}
    train(folder, *words, "args.train_iters=1", **settings)
    assert load_vae(folder).decoder.timestep == 0.05
    forget_the_timestep(list_checkpoints(folder)[0])
    train(folder, *words, "args.train_iters=2", **settings)
    assert list_checkpoints(folder)[0].folder.name == "2"
    assert load_vae(folder).decoder.timestep == load_vae(folder, config=config).decoder.timestep == 0


def test_an_exported_folder_reloads_with_its_timestep_and_diffusers_reads_it(tmp_path):
    reference = tiny_diffusers_model("ltx095")
    vae = load_vae(with_header(reference, tmp_path / "vae.safetensors", decode_timestep=0.0))
    vae.set_scaling_factor(1)
    vae.save_pretrained(tmp_path / "ours")
    type(reference).from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    assert [load_vae(tmp_path / name).decoder.timestep for name in ("ours", "theirs")] == [0, 0]
