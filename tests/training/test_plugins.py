"""What a user plugs into training: losses, regularisers and optimizers."""

from typing import ClassVar

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sgm.config import load_config
from sgm.data import ClipDataset
from sgm.errors import UserError
from sgm.runs.checkpoint import under
from sgm.runs.folder import list_checkpoints
from sgm.training.optimizer import check_optimizer
from sgm.training.settings import DeepSpeedSettings, Zero
from tests.helpers.training import (
    DISCRIMINATOR,
    GAN,
    LOSS,
    QUICK,
    TINY,
    LearnedLoss,
    LearnedRegularizer,
    assert_identical,
    curves,
    everything_saved,
    train,
)
from vae_modules import load_vae

HERE = "tests.training.test_plugins"
LEARNED = f"{LOSS}.pixel_config.target={HERE}.StatefulLoss"


class StatefulLoss(LearnedLoss):
    def __init__(self, channels=3):
        super().__init__(channels)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, a, b):
        self.calls += 1
        return super().forward(a, b) * self.calls.item()


class NumberOptimizer(torch.optim.Optimizer):
    """Keeps Python numbers for each parameter, as DeepSpeed's FusedAdam does, and for the group, as Apex."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["step"] = group.get("step", 0) + 1
        for parameter in group["params"]:
            state = self.state[parameter]
            if not state:
                state.update(step=0, decay=1.0, total=torch.zeros_like(parameter))
            assert (type(state["step"]), type(state["decay"])) == (int, float)
            state["step"] += 1
            state["decay"] *= 0.9
            state["total"] += parameter.grad
            parameter -= group["lr"] * state["decay"] * state["total"] / (state["step"] + group["step"])


class Quantiser(torch.nn.Module):
    def forward(self, moments, seeds=None, start=0):
        mean = moments.chunk(2, dim=1)[0]
        commitment = (mean - mean.round()).square().mean()
        return mean + (mean.round() - mean).detach(), {"commitment": commitment, "spread": mean.std()}


@pytest.mark.parametrize("zero", [0, 1])
def test_a_loss_and_an_optimizer_with_state_of_their_own_resume(zero, tmp_path, data):
    run = [data, LEARNED, f"deepspeed.optimizer.target={HERE}.NumberOptimizer", "args.lr_decay_iters=4"]
    run += [f"deepspeed.zero_optimization={{stage: {zero}, reduce_bucket_size: 100000}}"]
    train(tmp_path / "unbroken", *run, "args.train_iters=4")
    for steps in (2, 4):
        train(tmp_path / "resumed", *run, f"args.train_iters={steps}")
    state = everything_saved(tmp_path / "resumed")
    assert_identical(state, everything_saved(tmp_path / "unbroken"))
    assert state["loss/pixel.calls"] == 4 and state["loss/pixel.log_variance"] != 0


@pytest.mark.full
def test_a_resumed_run_may_gain_and_drop_a_loss_with_parameters_but_not_reshape_it(tmp_path, data):
    train(tmp_path, data, "args.train_iters=1")
    train(tmp_path, data, LEARNED, "args.train_iters=2")
    assert everything_saved(tmp_path)["model_optimizer/loss/pixel.log_variance/step"] == 1
    with pytest.raises(UserError, match=r"pixel.log_weights was \[3, 1, 1, 1\]"):
        train(tmp_path, data, LEARNED, f"{LOSS}.pixel_config.params.channels=1")
    train(tmp_path, data, "args.train_iters=3")
    assert not [name for name in everything_saved(tmp_path) if "loss" in name]


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "AdamW", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adafactor"]
)
def test_only_an_optimizer_that_zero_would_change_is_refused_and_only_under_zero(name):
    def check(stage):
        settings = DeepSpeedSettings(
            zero_optimization=Zero(stage), optimizer={"target": f"torch.optim.{name}"}
        )
        check_optimizer(settings, torch.device("cpu"))

    check(0)
    if name == "Adafactor":
        with pytest.raises(UserError, match="stage=0"):
            check(1)
    else:
        check(1)


def test_a_quantiser_is_trained_validated_and_scaled_as_it_will_be_used(tmp_path, data, training_clips):
    quantising = f"model.params.regularizer_config.target={HERE}.Quantiser"
    words = [data, quantising, f"{LOSS}.regularization_weights.commitment=0.25", "args.train_iters=2"]
    with pytest.raises(UserError, match=r"regularization_weights\.spread"):
        train(tmp_path, *words)
    train(tmp_path, *words, f"{LOSS}.regularization_weights.spread=0")

    vae = load_vae(tmp_path, config=load_config(QUICK, [*TINY, quantising]).target("model", ["loss_config"]))
    x = torch.stack(list(ClipDataset([training_clips], num_frames=5, size=16).validation_clips(2)))
    with torch.no_grad():
        latents = vae.encode(x, unregularized=True)[0].chunk(2, dim=1)[0].round()
        errors = (vae.decode(latents).clamp(-1, 1) - x).square().mean((1, 2, 3, 4))
    best_psnr = list_checkpoints(tmp_path)[0].record()["progress"]["best_psnr"]
    assert best_psnr == pytest.approx((10 * (4 / errors).log10()).mean().item(), 1e-5)
    assert vae.latent_scale.apply(latents).std(correction=0).item() == pytest.approx(1, 1e-5)

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    loss, pixel, commitment = (
        board.Scalars(f"train/{name}")[-1].value for name in ("loss", "pixel", "regularizer/commitment")
    )
    assert loss == pytest.approx(pixel + 0.25 * commitment)


class CountingRegularizer(LearnedRegularizer):
    """Has a buffer that moves in training mode, as a codebook's running means do."""

    modes: ClassVar[list[tuple[bool, bool]]] = []

    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, moments, seeds=None, start=0):
        self.modes.append((torch.is_grad_enabled(), self.training))
        self.passes += self.training
        return super().forward(moments, seeds, start)


def test_a_decoder_only_run_calls_the_regulariser_in_training_mode_and_leaves_it_as_it_was(tmp_path, data):
    run = [data, f"model.params.regularizer_config.target={HERE}.CountingRegularizer"]
    train(tmp_path / "whole", *run, "args.train_iters=1")
    CountingRegularizer.modes.clear()
    train(
        tmp_path / "tuned",
        *run,
        f"args.load={tmp_path / 'whole'}",
        "args.decoder_only=true",
        "args.train_iters=1",
    )
    before, after = (list_checkpoints(tmp_path / name)[0].weights(ema=True) for name in ("whole", "tuned"))
    assert after["regularizer.log_gain"] == before["regularizer.log_gain"] != 0
    assert after["regularizer.passes"] == 1
    assert set(CountingRegularizer.modes) == {(True, True), (False, False)}
    assert {name.partition(".")[0] for name in after if not after[name].equal(before[name])} == {"decoder"}


def test_an_fsq_run_logs_its_codes_warns_of_export_and_loads_without_a_config(
    tmp_path, data, training_clips, caplog
):
    fsq = "{target: vae_modules.regularizers.FSQRegularizer, params: {levels: [8, 5, 5, 5]}}"
    train(tmp_path, data, f"model.params.regularizer_config={fsq}", "args.train_iters=2")
    assert "will not export to any format" in caplog.text and "FSQRegularizer" in caplog.text
    vae, logged = load_vae(tmp_path), curves(tmp_path)
    x = torch.stack(list(ClipDataset([training_clips], num_frames=5, size=16).validation_clips(2)))
    tokens = vae.regularizer.to_tokens(vae.encode(x))
    assert logged["training_videos/codes_in_use"][2] == pytest.approx(len(tokens.unique()) / 1000)
    assert 0 < logged["train/codes_in_use"][2] < 1


def test_a_discriminator_carries_over_only_when_asked_and_only_if_it_fits(tmp_path, data):
    train(tmp_path / "first", data, *GAN, "args.train_iters=2")
    following = [data, *GAN, f"args.load={tmp_path / 'first'}", "args.train_iters=0"]
    train(tmp_path / "new", *following)
    train(tmp_path / "carried", *following, "args.load_discriminator=true")
    first, new, carried = (
        under("adversarial", everything_saved(tmp_path / name)) for name in ("first", "new", "carried")
    )
    assert_identical(carried, first)
    assert new["mean_real"] == 0 != first["mean_real"]
    for change, message in (
        (f"{DISCRIMINATOR}.ch=8", "ch was 4"),
        (f"{LOSS}.adversarial_config=null", "has no"),
    ):
        with pytest.raises(UserError, match=message):
            train(tmp_path / "other", *following, "args.load_discriminator=true", change)


def test_what_a_resume_freezes_keeps_its_trained_values(tmp_path, data):
    run = [data, f"{LOSS}.terms.centre.target=tests.helpers.training.LatentTerm"]
    train(tmp_path, *run, "args.train_iters=1")
    before, scale = everything_saved(tmp_path), load_vae(tmp_path).latent_scale
    train(
        tmp_path, *run, "args.param_groups=[{match: [loss.*, encoder.*], frozen: true}]", "args.train_iters=2"
    )
    after = everything_saved(tmp_path)
    for name in ("loss/terms.centre.term.centre", "encoder.conv_in.conv.weight"):
        assert after[name].equal(before[name])
    assert after["loss/terms.centre.term.centre"] != 1
    assert load_vae(tmp_path).latent_scale == scale


def test_soap_resumes_exactly_and_is_refused_under_zero(tmp_path, data):
    run = [data, "deepspeed.optimizer={target: sgm.training.soap.SOAP, params: {max_precondition_dim: 64}}"]
    for name, steps in (("unbroken", 5), ("resumed", 2), ("resumed", 5)):
        train(tmp_path / name, *run, "args.lr_decay_iters=5", f"args.train_iters={steps}")
    assert_identical(everything_saved(tmp_path / "resumed"), everything_saved(tmp_path / "unbroken"))
    with pytest.raises(UserError, match="stage=0"):
        train(tmp_path / "zero", *run, "deepspeed.zero_optimization.stage=1")
