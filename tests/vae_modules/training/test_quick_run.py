"""The quick run learns, and what it reports is true of the model that it saves."""

import io

import pytest
import torch
from PIL import Image

from sgm.data import read_video
from tests.helpers.training import (
    validation_clips,
)
from vae_modules import load_vae


@pytest.mark.full
def test_the_quick_run_learns_and_reports(quick):
    run, board = quick
    psnr = {event.step: event.value for event in board.Scalars("validation/psnr")}
    assert list(psnr) == [0, 20, 40] and psnr[40] > psnr[0] + 1
    assert [event.step for event in board.Scalars("train/loss")] == [10, 20, 30, 40]
    names = ("ssim", "flicker", "frames_per_second", "peak_memory_gib")
    for tag in ("latent_std/03", "train/learning_rate", *(f"validation/{name}" for name in names)):
        assert board.Scalars(tag)[-1].value > 0
    gif = Image.open(io.BytesIO(board.Images("validation/side_by_side")[-1].encoded_image_string))
    assert (gif.size, gif.n_frames) == ((32, 16), 5)
    assert read_video(run / "validation/40.mp4")[0].shape == (3, 5, 16, 32)


@torch.no_grad()
def test_validation_and_the_latent_scale_are_those_of_the_model_that_loads(quick):
    run, board = quick
    vae, clips = load_vae(run), validation_clips(run / "clips/valid")
    latents = vae.encode(clips, unregularized=True)[0].chunk(2, dim=1)[0]
    errors = (vae.decode(latents).clamp(-1, 1) - clips).square().mean((1, 2, 3, 4))
    assert board.Scalars("validation/psnr")[-1].value == pytest.approx(
        (10 * (4 / errors).log10()).mean().item(), 1e-4
    )
    assert vae.latent_scale.apply(latents).std(correction=0).item() == pytest.approx(1, 1e-4)
