"""Training a model of four channels."""

import pytest
import torch

from sgm.data import read_video
from sgm.data.synthetic import draw_clip
from sgm.errors import UserError
from tests.helpers.training import (
    DISCRIMINATOR,
    ENCODER,
    GAN,
    LOSS,
    SMALL_DATA,
    curves,
    train,
    write_random_backbone,
)
from vae_modules import load_vae

pytestmark = pytest.mark.full


def channels(count):
    return f"{ENCODER}.in_channels={count}", f"model.params.decoder_config.params.out_ch={count}"


@pytest.mark.parametrize("judged", [3, 4])
def test_every_loss_trains_and_the_preview_has_alpha(tmp_path, judged):
    weights = write_random_backbone(tmp_path / "weights", "resnet18")
    perceptual = [
        f"{LOSS}.perceptual_config.target=sgm.training.losses.PerceptualLoss",
        f"{LOSS}.perceptual_config.params.backbone=resnet18",
        f"{LOSS}.perceptual_config.params.weights={weights}",
    ]
    run = tmp_path / "run"
    steps = "args.train_iters=3", "args.log_interval=3"
    train(run, *channels(4), *GAN, f"{DISCRIMINATOR}.in_channels={judged}", *perceptual, *steps)
    logged = curves(run)
    assert all(logged[tag][3] > 0 for tag in ("train/perceptual", "train/hinge", "validation/perceptual"))
    original, result = read_video(run / "validation/3.webm", channels=4)[0][3].chunk(2, dim=-1)
    assert original.min() < -0.9 and original.max() > 0.9 and result.std() > 0


@torch.no_grad()
def test_the_quick_run_learns_alpha(tmp_path):
    train(tmp_path, *channels(4), "args.train_iters=60", "data.params.size=32", shrink=SMALL_DATA)
    vae, clip = load_vae(tmp_path, ema=False), draw_clip(0, 5, channels=4)
    alpha = vae.decode(vae.encode(clip[None], sample=False))[0, 3]
    assert (alpha - clip[3]).square().mean() < clip[3].var() / 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (channels(2), "image channels must be 3 .* not 2"),
        (channels(4)[:1], "takes 4 channels, and the decoder gives 3"),
        ([*channels(4), "data.params.channels=3"], "data.params.channels"),
        ([*GAN, f"{DISCRIMINATOR}.in_channels=4"], "discriminator takes 4 channels"),
    ],
)
def test_channels_that_do_not_fit_are_refused(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", *overrides)
