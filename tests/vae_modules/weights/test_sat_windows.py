"""CogVideoX from SAT's config or file normalises as SAT's code does, and a run keeps its own window."""

import diffusers
import pytest
import torch
import yaml
from omegaconf import OmegaConf

from sgm.config import instantiate_from_config
from sgm.runs.folder import list_checkpoints
from tests.helpers.paths import ROOT
from tests.helpers.reference import relative_error, tiny_diffusers_model
from tests.helpers.sat_files import SMALL, first_stage_config, write_sat_file
from tests.helpers.training import SMALL_DATA, train
from tests.helpers.weights import assert_same_weights
from vae_modules import load_vae
from vae_modules.autoencoder import VideoAutoencoder


@pytest.fixture(scope="module")
def reference():
    levels = {
        key: [f"CogVideoX{key.partition('_')[0].title()}Block3D"] * 3
        for key in ("down_block_types", "up_block_types")
    }
    return tiny_diffusers_model("cogvideox", block_out_channels=(32, 32, 64), norm_num_groups=32, **levels)


@pytest.fixture
def sat_file(reference, tmp_path):
    return write_sat_file(tmp_path / "3d-vae.pt", load_vae(reference).state_dict())


@torch.no_grad()
def test_sats_config_and_file_encode_the_clip_at_once_and_decode_in_windows(reference, sat_file):
    x = torch.randn(1, 3, 17, 4, 8)
    moments, _ = reference.encoder(x)  # one call, as in SAT
    video = reference.decode(moments[:, :4]).sample
    assert relative_error(reference.encode(x).latent_dist.parameters, moments) > 0.1
    for vae in (load_vae(sat_file), instantiate_from_config(first_stage_config(sat_file, **SMALL))):
        assert relative_error(vae.encode(x, unregularized=True)[0], moments) < 1e-4
        assert relative_error(vae.decode(moments[:, :4]), video) < 1e-4
    assert load_vae(sat_file, config=first_stage_config(None, **SMALL, norm_window=8)).norm_window == 8


def test_it_exports_both_ways_and_says_whose_window_applies(reference, sat_file, tmp_path, caplog):
    vae = load_vae(sat_file)
    vae.set_scaling_factor(0.7)
    vae.save_pretrained(tmp_path / "same.pt")
    assert "window" not in caplog.text
    vae.save_pretrained(tmp_path / "folder")
    assert "`norm_window` is clip here, and 8 in diffusers" in caplog.text
    assert_same_weights(diffusers.AutoencoderKLCogVideoX.from_pretrained(tmp_path / "folder"), reference)
    load_vae(tmp_path / "folder").save_pretrained(tmp_path / "back.pt")
    assert "`norm_window` is 8 here, and clip in SAT" in caplog.text


@pytest.mark.parametrize("source", ["config", pytest.param("teacher", marks=pytest.mark.full)])
def test_a_run_keeps_the_window_that_it_trained_with(source, sat_file, tmp_path, monkeypatch):
    config, run = first_stage_config(sat_file, **SMALL), tmp_path / "run"
    (tmp_path / "sat.yaml").write_text(
        yaml.safe_dump({"model": config} if source == "config" else {"args": {"teacher": str(sat_file)}})
    )
    words = [f"args.train_data=[{ROOT / 'tests/videos/clean.mp4'}]", "args.eval_iters=1"]
    settings = {"files": [tmp_path / "sat.yaml"], "shrink": SMALL_DATA}
    with monkeypatch.context() as released:
        released.setattr("vae_modules.cp_enc_dec.ContextParallelEncoder3D.sat_window", 8)
        released.setattr("vae_modules.weights.cogvideox._SAT_ENCODER_WINDOW", 8)
        train(run, *words, "args.train_iters=1", **settings)
    train(run, *words, "args.train_iters=2", **settings)
    assert list_checkpoints(run)[0].folder.name == "2"
    assert load_vae(run).norm_window == 8
    if source == "config":
        assert load_vae(run, config=OmegaConf.create(config)).norm_window == 8
        for weights in (run, run / "2/mp_rank_00_model_states.pt"):
            params = OmegaConf.create(first_stage_config(weights, **SMALL)).params
            assert VideoAutoencoder(**params).norm_window == 8
