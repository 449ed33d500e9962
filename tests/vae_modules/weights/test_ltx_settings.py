"""What LTX's weights do not tell: the timestep, and the config in a file's header."""

import hashlib
import itertools
import json

import pytest
import torch
import yaml
from safetensors.torch import save_file

from sgm.errors import UserError
from sgm.runs.folder import list_checkpoints
from tests.helpers.paths import ROOT
from tests.helpers.publishers import in_original_names
from tests.helpers.reference import relative_error, tiny_diffusers_model
from tests.helpers.sampling import assert_shows, frames_of, make_clip, run
from tests.helpers.training import SMALL_DATA, train
from tests.helpers.weights import assert_same_result
from vae_modules import load_vae
from vae_modules.autoencoder import VideoAutoencoder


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
    path = with_header(reference, tmp_path / "ltx.safetensors", **header)
    assert_same_result(load_vae(path), reference)

    config = load_vae(tiny_diffusers_model("ltx2")).architecture
    with pytest.raises(UserError, match=r"its header says that the ..coder's `\w+` is .* the config says"):
        load_vae(path, config=config)
    for network in ("encoder_config", "decoder_config"):
        for key in ("padding_mode", "causal", "upsample_residual"):
            config["params"][network]["params"].pop(key, None)
    assert_same_result(load_vae(path, config=config), reference)
    assert_same_result(VideoAutoencoder(**config["params"], ckpt_path=str(path)).eval(), reference)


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
    with pytest.raises(UserError, match=message):
        load_vae(with_header(tiny_diffusers_model("ltx2"), tmp_path / "ltx.safetensors", **header))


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
    record, path = checkpoint.record(), checkpoint.folder / "checkpoint.json"
    for architecture in (record["architecture"], record["fixed_settings"]["model"]):
        del architecture["params"]["decoder_config"]["params"]["timestep"]
    before = hashlib.sha256(path.read_bytes()).hexdigest()
    path.write_text(json.dumps(record))
    sums = checkpoint.folder / "SHA256SUMS"
    sums.write_text(sums.read_text().replace(before, hashlib.sha256(path.read_bytes()).hexdigest()))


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
