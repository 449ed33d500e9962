"""A training config's defaults, and its mistakes."""

import pytest
import torch

from sgm.errors import UserError
from sgm.runs.folder import list_checkpoints
from tests.helpers.paths import CONFIGS, VIDEOS
from tests.helpers.training import (
    LOSS,
    train,
)
from vae_modules import load_vae


def test_the_defaults_and_a_stated_scale_hold_in_a_file_that_also_serves_sampling(tmp_path, data):
    shared, run = tmp_path / "shared.yaml", tmp_path / "run"
    shared.write_text("args: {dtype: bfloat16, fps: 8, ema: false}\nmodel: {scale_factor: 0.7}")
    train(run, data, "args.train_iters=1", files=[CONFIGS / "model.yaml", shared])
    assert load_vae(run).latent_scale.scaling_factor == 0.7
    optimizer = list_checkpoints(run)[0].record()["config"]["deepspeed"]["optimizer"]
    assert optimizer == {"target": "torch.optim.AdamW", "params": {"lr": 1e-4}}


def test_a_manifests_columns_are_args_and_another_column_is_other_data(tmp_path):
    table, run = tmp_path / "m.csv", tmp_path / "run"
    table.write_text(f"clip,other,text,prompt\n{VIDEOS / 'clean.mp4'},{VIDEOS / 'wide_pixels.mp4'},x,y\n")
    words = [f"args.train_data={table}", "args.train_iters=0", "args.caption_column=text"]
    train(run, *words, "args.path_column=clip")
    assert list_checkpoints(run)[0].record()["config"]["data"]["params"]["path_column"] == "clip"
    with pytest.raises(UserError, match=r"path_column was .*allow_new_data"):
        train(run, *words, "args.path_column=other")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("args.train_data=[nowhere]", "nowhere"),
        ("args.load=./nowhere", "nowhere"),
        ("args.train_iter=5", "nearest valid key is train_iters"),
        ("args.lr=1e-4", r"deepspeed\.optimizer\.params\.lr"),
        ("deepspeed.optimizer.type=AdamW", r"deepspeed\.optimizer\.target, such as"),
        ("deepspeed=ds.json", "Cannot read the config ds.json"),
        (
            "deepspeed={optimizer: {target: torch.optim.Adafactor}, zero_optimization: {stage: 2}}",
            "Adafactor: it does not treat each weight by itself",
        ),
        ("deepspeed.optimizer.target=torch.optim.LBFGS", "cannot take a plain step.*closure"),
        ("deepspeed.scheduler.target=deepspeed.runtime.lr_schedules.WarmupLR", r"last_epoch.*args\.warmup"),
        ("deepspeed.scheduler.target=torch.optim.lr_scheduler.ReduceLROnPlateau", "need no metric"),
        ("deepspeed.scheduler.type=WarmupLR", r"args\.warmup"),
        ("args.seed=1e30", r"args\.seed is"),
        ("args.timeout=.inf", r"args\.timeout is"),
        ("args.warmup=100", r"args\.warmup is 100"),
        ("args.decoder_only=true", "would freeze a random encoder"),
        ("args.param_groups=[{match: encodr.*, lr: 1}]", r"encodr\.\* matches no parameter"),
        ("args.param_groups=[{match: '*', frozen: true}]", "freezes all"),
        ("args.param_groups=[{match: '*'}]", "does nothing"),
        ("args.param_groups=[{match: '*', rate: 1}]", "Unknown key args.param_groups.rate"),
        ("args.load_discriminator=true", r"needs args\.load to name a run"),
        ("args.teacher=./nowhere", "nowhere"),
        (f"{LOSS}.terms.mine.weight=1", "terms.mine needs a target"),
        (f"{LOSS}.pixel_config.weight=1", r"Unknown key .*pixel_config\.weight"),
        ("args.dry_run=true", r"no use.*\n.*args\.dry_run: it is for sample_video"),
        ("args.variant=fp16", r"args\.variant: it chooses among the weights of args\.load"),
        ("args.batch_size=4", r"args\.batch_size: .*Use deepspeed\.train_batch_size"),
        ("args.student_width=0.5", r"needs args\.teacher"),
        ("model.params.latent_scale.scaling_factor=2", "only a bare weight file takes it"),
        ("data.params.seed=3", r"data\.params\.seed: set args\.seed"),
        ("data.params.buckets=[{frames: 5, size: 16}]", r"num_frames: data\.params\.buckets overrules"),
        ("args={lr_decay_style: linear, lr_decay_ratio: 0.5}", r"lr_decay_ratio: .* overrules"),
        ("model.params.loss_config.target=sgm.training.losses.AutoencoderLoss", "loss_config overrules"),
        ("plan.time=2", "does not divide"),
        ("data.params.num_frame=5", "nearest valid key is num_frames"),
        ("deepspeed.zero_optimization.stage=3", "0, 1 or 2"),
        ("deepspeed.optimizer.params.beta=0.9", "nearest valid key is betas"),
        ("deepspeed.fp16.enabled=true", "needs a CUDA device"),
        ("model.loss_config.target=torch.nn.L1Loss", "goes in its pixel_config"),
        (f"{LOSS}.pixel_config.target=torch.nn.L2Loss", "Unknown target"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(mistake, message, tmp_path, data):
    if "fp16" in mistake and torch.cuda.is_available():
        pytest.skip("float16 is no mistake here")
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", data, mistake)
    assert not (tmp_path / "run").exists()
