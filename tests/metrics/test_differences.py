"""A comparison's paired differences, and the pictures in its Markdown."""

import csv
import json
import re
from urllib.parse import unquote

import pytest
import scipy
from markdown_it import MarkdownIt
from skimage.metrics import peak_signal_noise_ratio

from sgm.data import write_video
from sgm.metrics import Comparison, evaluate_reconstructions
from tests.helpers.sampling import frames_of, make_clip, run

LENGTHS = {"a": 3, "b": 1, "c": 2, "d": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two codecs that dim the clips. The new one is a little better on each, and lacks the last."""
    folder = tmp_path_factory.mktemp("differences")
    for seed, (name, frames) in enumerate(LENGTHS.items()):
        video = frames_of(make_clip(folder / "clips" / f"{name}.mp4", frames, seed=seed))
        for codec, loss in {"old": 0.05 * 2**seed, "new": 0.04 * 2**seed}.items():
            write_video(folder / codec / f"{name}.mkv", video * (1 - loss), 24, lossless=True)
    (folder / "new/d.mkv").unlink()
    return folder


def compare(folder, *codecs):
    return Comparison({name: evaluate_reconstructions(folder / name, folder / "clips") for name in codecs})


def test_every_format_has_the_paired_t_tests_interval_over_the_shared_clips(folder, tmp_path):
    def psnr(codec, name):
        pair = folder / "clips" / f"{name}.mp4", folder / codec / f"{name}.mkv"
        return peak_signal_noise_ratio(*(frames_of(path).numpy() for path in pair), data_range=2)

    new, old = ([psnr(codec, name) for name in "abc"] for codec in ("new", "old"))
    low, high = scipy.stats.ttest_rel(new, old).confidence_interval(0.95)
    mean, half = (high + low) / 2, (high - low) / 2
    comparison = compare(folder, "old", "new")
    assert 0 < half < mean < comparison.rows["new"].intervals["psnr"]  # only the pairing shows the gain
    for suffix in ("json", "csv", "md"):
        assert comparison.save(tmp_path / f"t.{suffix}") == [tmp_path / f"t.{suffix}"]

    (record,) = json.loads((tmp_path / "t.json").read_text())["differences"]
    assert [record[key] for key in ("model", "baseline", "count", "exact")] == ["new", "old", 3, 0]
    assert (record["mean"]["psnr"], record["intervals"]["psnr"]) == pytest.approx((mean, half), abs=1e-4)
    assert record["mean"]["flicker"] < 0  # which the still lacks
    with (tmp_path / "t.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert first["psnr_diff"] == first["psnr_diff_ci95"] == ""
    assert (float(second["psnr_diff"]), float(second["psnr_diff_ci95"])) == pytest.approx(
        (mean, half), abs=1e-4
    )
    markdown = (tmp_path / "t.md").read_text(encoding="utf-8")
    assert all(f"+{mean:.2f} ± {half:.2f}" in text for text in (comparison.table(), markdown))
    assert "d.mp4: failed for new" in markdown and "![" not in markdown


def test_one_clip_has_a_difference_and_no_interval(folder):
    clip = folder / "clips/a.mp4"
    comparison = Comparison(
        {name: evaluate_reconstructions(folder / name / "a.mkv", clip) for name in ("new", "old")}
    )
    difference = comparison.differences["old"]
    assert difference.mean["psnr"] < 0 and difference.intervals == {}
    assert "±" not in comparison.table() and "needs two clips" in comparison.table()


def test_an_exact_row_gives_finite_figures_and_says_so(folder):
    comparison = compare(folder, "old", "clips")
    difference = comparison.differences["clips"]
    assert difference.mean["psnr"] == pytest.approx(100 - comparison.rows["old"].mean["psnr"])
    assert "In 4 of 4 clips either clips or old is exact" in comparison.table()
    both = Comparison(dict.fromkeys("ab", comparison.rows["clips"])).differences["b"]
    assert (both.mean["psnr"], both.intervals["psnr"], both.exact) == (0, 0, 0)


def test_rows_that_share_no_clip_have_no_difference(folder, tmp_path):
    rows = {
        name: evaluate_reconstructions(folder / "old" / f"{name}.mkv", folder / "clips" / f"{name}.mp4")
        for name in "ab"
    }
    comparison = Comparison(rows)
    assert (comparison.differences["b"].count, comparison.differences["b"].mean) == (0, {})
    comparison.save(tmp_path / "t.csv")
    assert "Difference from a" in comparison.table()


def test_the_commands_markdown_shows_each_rows_picture(folder, tmp_path, capsys):
    output = tmp_path / "my table (é) #1.md"
    flags = {"task": "evaluate", "input": folder / "clips", "perceptual": "none", "output": output}
    run("--reconstructions", folder / "old", reconstructions=folder / "clips", **flags)
    html = MarkdownIt().render(output.read_text(encoding="utf-8"))
    shown = [tmp_path / unquote(source) for source in re.findall(r'<img src="([^"#]+)"', html)]
    assert len(shown) == 2 and shown == sorted(tmp_path.glob("*.png"))
    assert "Frames of a.mp4 by old" in html and "Difference from old" in capsys.readouterr().out
