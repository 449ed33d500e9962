"""A paper's table: several models and codecs, intervals, Fréchet distances and strips."""

import csv
import json
import shutil
import warnings

import numpy as np
import pytest
import scipy
import torch
import torch.nn.functional as F
from markdown_it import MarkdownIt
from safetensors.torch import save_file
from skimage.metrics import peak_signal_noise_ratio

from sgm.data import ReadOptions, decode_latents, encode_videos, write_video
from sgm.errors import UserError
from sgm.metrics import (
    Comparison,
    I3DFeatures,
    evaluate_reconstructions,
    frechet_distance,
    reconstruct_videos,
)
from sgm.metrics.perceptual import ResNet18
from tests.helpers.ranks import launch
from tests.helpers.sampling import ONE_LEVEL, files_in, frames_of, make_clip, run
from vae_modules import load_vae

LENGTHS = {"a.mp4": 19, "b.mp4": 17, "sub/c.mp4": 18, "short.mp4": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Clips in clips/, and in codec/ what a codec that dims them made of all but the short one."""
    folder = tmp_path_factory.mktemp("comparison")
    for seed, (name, frames) in enumerate(LENGTHS.items()):
        video = frames_of(make_clip(folder / "clips" / name, frames, seed=seed))
        if frames > 3:
            write_video(
                (folder / "codec" / name).with_suffix(".mkv"), video * (0.9 - seed / 9), 24, lossless=True
            )
    return folder


def scipy_frechet(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    first, second = np.cov(a.T), np.cov(b.T)
    root = scipy.linalg.sqrtm(first @ second).real
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second - 2 * root)


class StandInI3D(torch.nn.Module):
    """Has the call of StyleGAN-V's file. Its features are the mean colour of two corners."""

    def forward(self, x, rescale: bool = True, resize: bool = True, return_features: bool = False):
        assert not rescale and not resize and return_features and x.shape[3:] == (224, 224)
        return torch.cat([x[:, :1, :, :50, :50], x[:, 1:2, :, -50:, -50:]], 1).mean((2, 3, 4)) * 100


@pytest.fixture(scope="module")
def i3d(tmp_path_factory):
    path = tmp_path_factory.mktemp("i3d") / "i3d_torchscript.pt"
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.jit.script(StandInI3D()).save(path)
    return path


@pytest.mark.parametrize(("samples", "width"), [(200, 12), (9, 8), (6, 20)])
def test_the_frechet_distance_is_scipys(samples, width):
    random = np.random.default_rng(0)
    a = random.normal(size=(samples, width)) @ random.normal(size=(width, width))
    b = 2 * random.normal(size=(samples + 3, width)) + 1
    tolerance = 1e-9 if samples > width else 1e-6  # sqrtm loses half its digits on a singular matrix
    a, b = torch.from_numpy(a), torch.from_numpy(b)
    assert frechet_distance(a, b) == pytest.approx(scipy_frechet(a, b), rel=tolerance)
    assert frechet_distance(a, a) == pytest.approx(0, abs=1e-9)


def compare(model, folder, i3d, output, *plan):
    flags = {
        "frames": 17,
        "strict": True,
        "perceptual": "none",
        "i3d": i3d,
        "reconstructions": folder / "codec",
    }
    run(*plan, task="evaluate", load=model, input=folder / "clips", output=output, **flags)


def assert_rows_are_right(output, reference, folder):
    videos = [frames_of(folder / "clips" / name)[:, :17] for name in ("a.mp4", "b.mp4", "sub/c.mp4")]
    results = [
        [reference(video[None]).sample[0].clamp(-1, 1) for video in videos],
        [frames_of(folder / "codec" / name)[:, :17] for name in ("a.mkv", "b.mkv", "sub/c.mkv")],
    ]

    def features(clips):
        resized = F.interpolate(torch.stack(clips), (17, 224, 224), mode="trilinear")
        return StandInI3D()(resized, False, False, True)

    rows = json.loads(output.read_text())["rows"]
    for row, made in zip(rows, results, strict=True):
        psnr = [
            peak_signal_noise_ratio(a.numpy(), b.numpy(), data_range=2)
            for a, b in zip(videos, made, strict=True)
        ]
        low, high = scipy.stats.ttest_1samp(psnr, 0).confidence_interval(0.95)
        assert (row["mean"]["psnr"], row["intervals"]["psnr"]) == pytest.approx(
            (np.mean(psnr), (high - low) / 2), abs=1e-4
        )
        assert row["distances"]["rFVD"] == pytest.approx(
            scipy_frechet(features(videos), features(made)), rel=1e-3
        )
        assert row["left_out"] == [{"source": "short.mp4", "reason": "too short: 3 of 17 frames"}]
        assert not row["failed"]
    assert [row["compression"] for row in rows] == [3 * 17 * 16 * 24 / (4 * 5 * 2 * 3), None]
    assert rows[0]["frames_per_second"] > 0 and rows[1]["bits_per_pixel"] is None  # only part was compared

    for path, made in zip(sorted(output.parent.glob("*.png")), results, strict=True):
        original, result, heat = frames_of(path)[:, 0].chunk(3, dim=1)
        for panel, video in ((original, videos[0]), (result, made[0])):
            torch.testing.assert_close(
                panel, torch.cat(video[:, [0, 4, 6, 10, 12, 16]].unbind(1), -1), rtol=0, atol=ONE_LEVEL
            )
        error = ((original - result).abs().mean(0) / 2).clamp(max=0.25)
        torch.testing.assert_close((heat.mean(0) + 1) / 8, error, rtol=0, atol=ONE_LEVEL)


def test_a_model_beside_a_codec_under_the_strict_protocol(model, reference, folder, i3d, tmp_path, capsys):
    compare(model, folder, i3d, tmp_path / "table.json")
    assert_rows_are_right(tmp_path / "table.json", reference, folder)
    assert "short.mp4: too short: 3 of 17 frames" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ranks", "plan"),
    [(2, ()), *(pytest.param(*case, marks=pytest.mark.full) for case in [(3, ()), (4, ("plan.height=2",))])],
)
def test_any_number_of_ranks_gives_that_table(ranks, plan, model, reference, folder, i3d, tmp_path):
    launch(compare, ranks, model, folder, i3d, tmp_path / "table.json", *plan, timeout=120)
    assert_rows_are_right(tmp_path / "table.json", reference, folder)


def test_several_loads_give_a_row_each_and_a_wrong_one_is_found_first(model, changed_model, folder, tmp_path):
    flags = {
        "task": "evaluate",
        "input": folder / "clips",
        "frames": 1,
        "perceptual": "none",
        "strips": False,
    }
    worse, output = changed_model("decoder", by=0.5), tmp_path / "out/table.csv"
    with pytest.raises(UserError, match="nowhere does not exist"):
        run("--load", model, load="nowhere", output=output, **flags)
    run("--load", model, load=worse, output=output, **flags)
    with output.open(newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["model"], second["model"], first["clips"]) == (model.name, "decoder", "4")
    assert first["psnr"] != second["psnr"] and float(first["psnr_ci95"]) > 0
    assert files_in(output.parent) == ["table.csv"]


def test_rows_share_their_clips_and_names_stay_text(folder, tmp_path):
    itself, codec = (evaluate_reconstructions(folder / name, folder / "clips") for name in ("clips", "codec"))
    names = ["=cmd|' /C calc'!A0", "<b>my_model_v2</b>\n*new*"]
    comparison = Comparison(dict(zip(names, (itself, codec), strict=True)))
    for suffix in ("md", "csv"):
        comparison.save(tmp_path / f"table.{suffix}")

    with (tmp_path / "table.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["model"], row["clips"]) for row in rows] == [(f"'{names[0]}", "3"), (names[1], "3")]
    size = sum(path.stat().st_size for path in (folder / "codec").rglob("*.mkv"))
    assert float(rows[1]["bits_per_pixel"]) == pytest.approx(8 * size / (54 * 16 * 24))

    html = MarkdownIt().enable("table").render((tmp_path / "table.md").read_text(encoding="utf-8"))
    assert html.count("<tr>") == 5 and ">100.00 ± 0.00<" in html and "short.mp4: failed for" in html
    assert f">{names[0]}<" in html and ">&lt;b&gt;my_model_v2&lt;/b&gt; *new*<" in html


def test_a_reconstruction_that_does_not_line_up_fails_with_the_cause(folder, tmp_path):
    make_clip(tmp_path / "a.mp4", 12)
    make_clip(tmp_path / "b.mp4", 11, height=8)
    for name in ("sub/c.mov", "sub/c.mkv"):
        make_clip(tmp_path / name, 12)
    failed = evaluate_reconstructions(tmp_path, folder / "clips").failed
    causes = ["fewer frames", "is 8x24, and its original is 16x24", "has no short.mp4", "could each be"]
    assert all(cause in reason for cause, reason in zip(causes, failed.values(), strict=True))


@pytest.mark.parametrize(("made", "scored"), [("a.mp4", ["a.mp4"]), ("a.mov.mp4", ["a.mov"]), ("a.mkv", [])])
def test_one_reconstruction_never_stands_for_two_videos(made, scored, tmp_path):
    for name in ("in/a.mp4", "in/a.mov", f"made/{made}"):
        make_clip(tmp_path / name, 1)
    result = evaluate_reconstructions(tmp_path / "made", tmp_path / "in")
    assert [file.name for file in result.done] == scored
    assert sum(f"has no {file.name}" in reason for file, reason in result.failed.items()) == 2 - len(scored)


def test_a_reconstruction_is_not_also_that_of_a_video_with_a_longer_name(tmp_path):
    for name in ("in/a.mov", "in/a.mov.mkv", "made/a.mov.mp4"):
        make_clip(tmp_path / name, 1)
    assert [file.name for file in evaluate_reconstructions(tmp_path / "made", tmp_path / "in").done] == [
        "a.mov"
    ]


def test_what_was_decoded_or_reconstructed_from_a_list_is_found(model, tmp_path):
    # The list's own near/x.mp4 has, as a latent, the name that the other has as a reconstruction.
    for frames, name in enumerate(["near/x.mp4", "lists/near/x.mp4", "far/x.mov"], start=1):
        make_clip(tmp_path / name, frames, 8, 8)
    vae, listed = load_vae(model), tmp_path / "lists/all.txt"
    listed.write_text("../near/x.mp4\nnear/x.mp4\n../far/x.mov")
    encode_videos(vae, listed, tmp_path / "latents")
    decode_latents(vae, tmp_path / "latents", tmp_path / "decoded", lossless=True)
    made = reconstruct_videos(vae, listed, tmp_path / "reconstructed", lossless=True)
    for folder in ("decoded", "reconstructed"):
        found = evaluate_reconstructions(tmp_path / folder, listed).done
        scores = {file: clip.scores["psnr"] for file, clip in found.items()}
        assert scores == pytest.approx({file: video.psnr for file, video in made.done.items()}, abs=0.05)


def test_a_picture_where_a_strip_goes_is_kept(folder, tmp_path):
    (tmp_path / "t.1-codec.png").write_text("precious")
    flags = {"input": folder / "clips", "reconstructions": folder / "codec", "perceptual": "none"}
    with pytest.raises(UserError, match=r"t\.1-codec\.png already exists"):
        run(task="evaluate", output=tmp_path / "t.md", **flags)
    assert (tmp_path / "t.1-codec.png").read_text() == "precious"


@pytest.mark.full
def test_a_strip_is_never_a_sequence(folder, tmp_path):
    (tmp_path / "t1.1-codec.png").write_text("precious")
    flags = {"input": folder / "clips", "reconstructions": folder / "codec", "perceptual": "none"}
    run(task="evaluate", output=tmp_path / "t%d.md", max_failure_share=0.5, **flags)
    assert (tmp_path / "t1.1-codec.png").read_bytes() == b"precious"
    assert (tmp_path / "t%d.1-codec.png").is_file()


def test_the_distance_between_frames_is_named_for_its_backbone(folder, tmp_path, capsys):
    save_file(ResNet18().state_dict(), tmp_path / "model.safetensors")
    flags = {"frames": 2, "perceptual": "none", "frechet": "resnet18", "frechet_weights": tmp_path}
    made = shutil.copy(folder / "clips/b.mp4", tmp_path)
    run(
        task="evaluate",
        input=folder / "clips/a.mp4",
        reconstructions=made,
        output=tmp_path / "t.json",
        **flags,
    )
    assert json.loads((tmp_path / "t.json").read_text())["distances"]["rFD-ResNet18"] > 0
    assert "rFD-ResNet18" in capsys.readouterr().out


def test_i3d_needs_its_file_and_ten_frames(folder, i3d):
    with pytest.raises(UserError, match=r"a\.mp4 does not work as I3D"):
        I3DFeatures(folder / "clips/a.mp4")
    clips, read = folder / "clips", ReadOptions(max_frames=9)
    assert evaluate_reconstructions(clips, clips, read, features=[I3DFeatures(i3d)]).distances == {}
    with pytest.raises(UserError, match="--i3d needs two clips of 10 frames"):
        run(task="evaluate", input=clips, reconstructions=clips, frames=1, i3d=i3d, perceptual="none")


def test_no_strip_lands_among_the_inputs_and_an_empty_table_is_an_error(model, tmp_path, caplog):
    make_clip(tmp_path / "x.mp4", 1)
    flags = {"task": "evaluate", "load": model, "input": tmp_path, "perceptual": "none"}
    run(output=tmp_path / "t.md", **flags)
    assert files_in(tmp_path) == ["t.md", "x.mp4"] and "No strips" in caplog.text
    with pytest.raises(UserError, match="No clip is left"):
        run(strict=True, frames=5, **flags)
