"""load_vae on our own checkpoints."""

import dataclasses
import subprocess
import sys

import pytest
import torch

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.runs.checkpoint import Checkpoint
from sgm.runs.folder import BEST, RUN_MARKER
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.weights import assert_same_weights
from vae_modules import load_vae
from vae_modules.weights import recognition

AVERAGED = "decoder.conv_out.conv.bias"


@pytest.fixture
def vae():
    return load_vae(tiny_diffusers_model("cogvideox", scaling_factor=0.7, invert_scale_latents=True))


def write_run(run, vae, architecture, **more):
    record = {
        "architecture": architecture,
        "latent_scale": dataclasses.asdict(vae.latent_scale),
        "source_config": vae.source_config,
    }
    Checkpoint(run / "10").write(record | more, vae.state_dict(), {AVERAGED: torch.ones(3)}, {})
    (run / RUN_MARKER).write_text("{}")
    (run / BEST).write_text("10")
    return run


@pytest.mark.parametrize("part", ["", "10", BEST])
def test_a_run_gives_its_averaged_weights_and_its_scale(tmp_path, vae, part):
    source = write_run(tmp_path, vae, vae.architecture) / part
    loaded = load_vae(source)
    assert_same_weights(loaded, vae)
    assert loaded.latent_scale == vae.latent_scale
    assert loaded.source_config["invert_scale_latents"] is True
    assert torch.equal(load_vae(source, ema=False).state_dict()[AVERAGED], torch.ones(3))


@pytest.mark.parametrize("is_run", [True, False], ids=["run", "diffusers"])
def test_a_saved_model_keeps_the_norm_groups_that_a_config_leaves_out(tmp_path, is_run):
    reference = tiny_diffusers_model("image", block_out_channels=(32,) * 4, norm_num_groups=8)
    vae = load_vae(reference)
    config = vae.architecture
    source = write_run(tmp_path, vae, config) if is_run else reference
    for network in ("encoder_config", "decoder_config"):
        del config["params"][network]["params"]["norm_groups"]
    x = torch.randn(1, 3, 8, 8)
    assert torch.equal(load_vae(source, config=config).encode(x, sample=False), vae.encode(x, sample=False))


@pytest.mark.parametrize(
    ("model", "is_released", "expected"),
    [
        ({}, True, LatentScale(0.13025)),
        ({}, False, LatentScale.unknown()),
        ({"scale_factor": 0.18215}, True, LatentScale(0.18215)),
        ({"params": {"latent_scale": {"scaling_factor": 0.18215}}}, False, LatentScale(0.18215)),
    ],
)
def test_a_run_of_format_1_loses_a_guessed_scale(tmp_path, monkeypatch, model, is_released, expected):
    reference = tiny_diffusers_model("image")
    if is_released:
        fingerprint = recognition.fingerprint(reference.state_dict())
        monkeypatch.setitem(recognition._SCALE_BY_FINGERPRINT, fingerprint, LatentScale(0.13025))
    vae = load_vae(reference)
    vae.latent_scale, vae.source_config = LatentScale(0.18215), {}
    config = {"args": {"decoder_only": True}, "model": model}
    write_run(tmp_path, vae, vae.architecture, format_version=1, config=config)
    assert load_vae(tmp_path).latent_scale == expected


def test_a_run_of_format_1_with_the_factor_of_sd3_loses_the_shift_of_flux(tmp_path, vae):
    vae.latent_scale, vae.source_config = LatentScale(1.5305, 0.1159), {}
    write_run(tmp_path, vae, vae.architecture, format_version=1, config={"model": {"scale_factor": 1.5305}})
    assert load_vae(tmp_path).latent_scale == LatentScale(1.5305, 0.0609)


@pytest.mark.parametrize("key", ["encoder_config", "regularizer_config", "loss_config", "ckpt_path", None])
def test_a_run_may_name_only_our_classes(tmp_path, vae, key):
    foreign = {"target": "os.mkdir", "params": {"path": str(tmp_path / "ran")}}
    ours = vae.architecture
    run = write_run(tmp_path, vae, ours | {"params": ours["params"] | {key: foreign}} if key else foreign)
    with pytest.raises(UserError, match=r"names os\.mkdir.*only this package's"):
        load_vae(run)
    assert not (tmp_path / "ran").exists()
    assert_same_weights(load_vae(run, config=ours), vae)


@pytest.mark.parametrize("part", ["encoder_config", "decoder_config", "regularizer_config"])
def test_a_run_may_not_nest_a_model_that_opens_a_path(tmp_path, vae, part):
    ours = vae.architecture
    nested = ours | {"params": ours["params"] | {"ckpt_path": str(tmp_path / "private.pt")}}
    run = write_run(tmp_path, vae, ours | {"params": ours["params"] | {part: nested}})
    with pytest.raises(UserError, match=r"names .*VideoAutoencoder as a part"):
        load_vae(run)


def test_loading_and_exporting_import_no_other_model_library(tmp_path, vae):
    script = (
        "import sys, vae_modules\n"
        "vae_modules.load_vae(sys.argv[1]).save_pretrained(sys.argv[2])\n"
        "vae_modules.load_vae(sys.argv[2])\n"
        "assert not {'diffusers', 'deepspeed', 'sat'} & set(sys.modules)"
    )
    run = write_run(tmp_path / "run", vae, vae.architecture)
    subprocess.run([sys.executable, "-c", script, run, tmp_path / "exported"], check=True, timeout=120)
    assert_same_weights(load_vae(tmp_path / "exported"), vae)
