"""Training with `args.upscale` and `args.alpha`, and the tasks on what that makes."""

import pytest
import torch
import torch.nn.functional as F
import yaml

from sgm.config import load_config
from sgm.data import decode_latents, encode_videos, generate_video, read_video, write_video
from sgm.data.synthetic import draw_clip, write_clips
from sgm.data.video.zooming import shrink
from sgm.errors import UserError
from sgm.metrics import evaluate_videos, reconstruct_videos
from sgm.runs.args import TrainArgs
from tests.helpers.models import noise
from tests.helpers.training import (
    GAN,
    LOSS,
    QUICK,
    SMALL_DATA,
    TINY,
    assert_identical,
    curves,
    everything_saved,
    train,
    validation_clips,
)
from vae_modules import load_vae
from vae_modules.conversions.upscaling import upscale_decoder


def psnr(x, y):
    return float(10 * torch.log10(4 / (x - y).square().mean()))


def halved(video):
    return F.avg_pool3d(video, (1, 2, 2), ceil_mode=True)


def test_shrinking_counts_a_colour_by_its_alpha():
    video = -torch.ones(4, 1, 2, 5)
    video[:3] = noise(3, 1, 2, 5)
    video[:, 0, 0, 0] = torch.tensor([0.5, 0.0, -0.5, 1.0])
    video[3, ..., 4] = 1
    small = shrink(video, 2)[:, 0, 0].T
    assert small[:2].tolist() == [[0.5, 0.0, -0.5, -0.5], [-1.0] * 4]
    torch.testing.assert_close(small[2], video[:, 0, :, 4].mean(1))


@torch.no_grad()
def test_every_task_gives_the_right_size(model, tmp_path):
    vae = upscale_decoder(load_vae(model))
    source = tmp_path / "in.mkv"
    write_video(source, draw_clip(0, 5, 32)[..., :13, :19], 8, lossless=True)
    x = read_video(source)[0][None]
    expected = vae.decode(vae.encode(x, sample=False))[0, :, :, :26, :38]

    (result,) = reconstruct_videos(vae, source, tmp_path / "out.mkv", lossless=True).done.values()
    assert result.psnr == pytest.approx(psnr(x[0], halved(expected)), abs=0.1)
    encode_videos(vae, source, tmp_path / "z.safetensors")
    decode_latents(vae, tmp_path / "z.safetensors", tmp_path / "decoded.mkv", lossless=True)
    reconstruct_videos(vae, source, tmp_path / "both.mkv", lossless=True, side_by_side=True)
    left, right = read_video(tmp_path / "both.mkv")[0].chunk(2, dim=-1)
    torch.testing.assert_close(halved(left), x[0])
    for video in (right, *(read_video(tmp_path / name)[0] for name in ("out.mkv", "decoded.mkv"))):
        torch.testing.assert_close(video, expected, atol=0.02, rtol=0)

    torch.save(torch.zeros(1, 4, 2, 3, 5), tmp_path / "bare.pt")
    decode_latents(vae, tmp_path / "bare.pt", tmp_path / "bare.mkv", scaled=False)
    assert read_video(tmp_path / "bare.mkv")[0].shape == (3, 5, 48, 80)
    generate_video(vae, tmp_path / "noise.mkv", (5, 20, 36), lossless=True)
    assert read_video(tmp_path / "noise.mkv")[0].shape == (3, 5, 20, 36)

    from_half = vae.decode(vae.encode(halved(x), sample=False))[..., :13, :19]
    assert evaluate_videos(vae, source).mean["psnr"] == pytest.approx(psnr(x, from_half), abs=0.1)


@torch.no_grad()
def test_the_latents_measures_are_of_the_shrunken_video(model, tmp_path):
    old = load_vae(model)
    small = draw_clip(0, 1, 32)
    scores = []
    for vae, video in ((old, small), (upscale_decoder(old), F.interpolate(small, scale_factor=2))):
        write_video(path := tmp_path / f"{vae.upscale}.png", video, 1)
        scores.append(evaluate_videos(vae, path, latents=True).latent_measures.scores)
    for name in scores[0].keys() - {"equivariance_error"}:  # that one sees finer detail in the larger video
        assert scores[1][name] == pytest.approx(scores[0][name], abs=1e-3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"upscale": 2}, "Set args.load"),
        ({"alpha": True}, "Set args.load"),
        ({"load": "a", "upscale": 3}, "args.upscale"),
        ({"load": "a", "teacher": "b", "upscale": 2}, "Convert the teacher"),
        ({"load": "a", "alpha": True, "decoder_only": True}, "decoder_only=false"),
    ],
)
def test_args_that_clash_are_refused(args, message):
    with pytest.raises(UserError, match=message):
        TrainArgs(**args)


def test_an_upscaler_trains_on_full_clips_keeps_its_latents_and_resumes(
    model, tmp_path, data, training_clips
):
    def run(*words):
        train(tmp_path, data, f"args.load={model}", *words, shrink=SMALL_DATA)

    old = load_vae(model)
    clips = validation_clips(training_clips)
    results = F.interpolate(
        old.decode(old.encode(halved(clips), sample=False)).detach(), scale_factor=(1, 2, 2)
    )
    expected = sum(map(psnr, clips, results)) / len(clips)
    run("args.upscale=2", "args.train_iters=0")
    assert curves(tmp_path)["training_videos/psnr"][0] == pytest.approx(expected, abs=0.01)
    assert_identical(load_vae(tmp_path).state_dict(), upscale_decoder(old).state_dict())
    with pytest.raises(UserError, match=r"args\.upscale was 2"):
        run("args.train_iters=1")
    run("args.upscale=2", "args.train_iters=1")
    new = load_vae(tmp_path)
    assert_identical(new.encoder.state_dict(), old.encoder.state_dict())
    assert new.latent_scale == old.latent_scale
    assert not torch.equal(new.last_layer[0], new.last_layer[1])
    with pytest.raises(UserError, match=r"already.*set args\.upscale=1 args\.decoder_only=true"):
        train(tmp_path / "again", data, f"args.load={tmp_path}", "args.upscale=2", shrink=SMALL_DATA)


@pytest.mark.full
@pytest.mark.parametrize("own", [False, True], ids=["our encoder", "the user's"])
def test_both_conversions_train_with_every_term_and_resume_exactly(tmp_path, own):
    write_clips(tmp_path / "clips", count=3, frames=9, size=48, channels=4)
    config = load_config(QUICK, TINY).to_dict()
    if own:
        config["model"]["params"]["encoder_config"]["target"] = "tests.helpers.training.OwnEncoder"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    given = {"files": [tmp_path / "config.yaml"], "shrink": []}
    train(tmp_path / "rgb", "args.train_iters=0", **given)
    words = [f"args.load={tmp_path / 'rgb'}", f"args.train_data={tmp_path / 'clips'}", *GAN]
    words += ["args.alpha=true", "args.upscale=2", "data.params.size=[33,35]", "args.lr_decay_iters=3"]
    words += [f"{LOSS}.terms.scale.target=sgm.training.terms.ScaleEquivarianceLoss", "args.warmup=0"]
    words += [f"{LOSS}.terms.scale.params.factors=[2]"]
    train(tmp_path / "whole", *words, "args.train_iters=3", **given)
    train(tmp_path / "parts", *words, "args.train_iters=1", **given)
    train(tmp_path / "parts", *words, "args.train_iters=3", **given)
    saved = everything_saved(tmp_path / "whole")
    assert_identical(everything_saved(tmp_path / "parts"), saved)
    assert saved["encoder.conv_in.conv.weight"][:, 3].any()
    assert saved["decoder.conv_out.conv.weight"][12:].any()
