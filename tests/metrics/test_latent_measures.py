"""`evaluate --latents`: the latent's measures, against plain PyTorch on whole clips."""

import json
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from sgm.errors import UserError
from sgm.metrics import EvaluationJob, evaluate_videos, latent_measures, psnr
from sgm.metrics.latent_structure import power_by_frequency, spectrum
from sgm.parallel import Plan
from tests.helpers import models
from tests.helpers.latents import plain_local_correlation
from tests.helpers.ranks import launch
from tests.helpers.sampling import files_in, frames_of, make_clip, run
from vae_modules.regularizers import positional_noise


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No side and no length is a whole number of latents."""
    folder = tmp_path_factory.mktemp("clips")
    make_clip(folder / "a.mp4", frames=10, height=18, width=34)
    make_clip(folder / "b.mp4", frames=1, height=16, width=16, seed=1)
    return folder


def figures(evaluation):
    return evaluation.to_dict()["latent_measures"]


def assert_same_figures(ours, expected):
    assert ours.keys() == expected.keys()
    for key, value in expected.items():
        assert ours[key] == pytest.approx(value, abs=1e-5), key


@pytest.mark.parametrize("name", ["wan21", "image"])
@torch.no_grad()
def test_the_measures_equal_plain_ones_on_whole_clips(name, folder):
    vae = models.model(name)
    evaluation = evaluate_videos(vae, folder, latents=True)
    positions = []
    for file, clip in evaluation.done.items():
        x = frames_of(file.path)[None].double()
        _, _, frames, height, width = x.shape
        z = vae.encode(x, sample=False)
        positions.append(z[0].flatten(1))
        deviation = z.std((2, 3, 4), correction=0, keepdim=True)
        noise = deviation * positional_noise([0], z.shape[1:])
        clean, quarter, half = (
            psnr(x[0], vae.decode(z + level * noise)[0, :, :frames, :height, :width].clamp(-1, 1))
            for level in (0, 0.25, 0.5)
        )
        rows, columns = (side // (2 * vae.space_factor) for side in (height, width))
        small = vae.decode(F.avg_pool3d(z, (1, 2, 2))[..., :rows, :columns])[:, :, :frames].clamp(-1, 1)
        target = F.avg_pool3d(x, (1, 2, 2))[..., : small.shape[3], : small.shape[4]]
        power, frequency = power_by_frequency([(z - z.mean((2, 3, 4), keepdim=True)) / deviation])
        expected = {
            "high_frequency_share": power[frequency >= 0.25].sum().item() / power.numel(),
            "local_correlation": plain_local_correlation(z[0], name != "image").item(),
            "equivariance_error": F.l1_loss(small / 2, target / 2).item(),
            "psnr_loss_25": clean - quarter,
            "psnr_loss_50": clean - half,
        }
        assert_same_figures(clip.latent_measures.scores, expected)
    shares = torch.linalg.svdvals(torch.cat(positions, dim=1).cov())
    shares /= shares.sum()
    measures = evaluation.latent_measures
    assert measures.variance_shares == pytest.approx(shares.tolist())
    assert measures.scores["effective_rank"] == pytest.approx(math.exp(-(shares * shares.log()).sum()))


def test_the_spectrum_is_flat_for_noise_and_finds_a_wave():
    white = torch.randn(500, 32, 16, generator=torch.Generator().manual_seed(0)).double()
    assert spectrum(*power_by_frequency(white.split(100))).tolist() == pytest.approx([1] * 16, abs=0.15)
    wave = torch.cos(2 * math.pi * (11 / 64) * (torch.arange(32).double() + 0.5)).expand(1, 16, 32)
    assert (spectrum(*power_by_frequency([wave])) > 1e-9).nonzero().tolist() == [[5]]


def test_a_stills_spectrum_has_no_ring_of_rounding_errors(folder):
    rings = figures(evaluate_videos(models.cogvideox(), folder / "b.mp4", latents=True))["spectrum"]
    assert rings[0] is None and min(filter(None, rings)) > 1e-6


def test_a_decoder_that_overflows_on_a_changed_latent_fails_its_clip(folder, monkeypatch):
    monkeypatch.setattr(latent_measures, "positional_noise", lambda *_: math.nan)
    with pytest.raises(UserError, match="not finite"):
        evaluate_videos(models.cogvideox(), folder / "b.mp4", latents=True)


def test_a_latent_of_one_position_has_only_the_measures_that_it_can(tmp_path):
    clip = make_clip(tmp_path / "dot.mp4", frames=1, height=4, width=4)
    found = figures(evaluate_videos(models.cogvideox(), clip, latents=True))
    assert not found.keys() & {"high_frequency_share", "local_correlation", "equivariance_error"}
    json.dumps(found, allow_nan=False)


def on_ranks(saved, folder):
    plans = (Plan(), Plan(width=2, chunk_frames=4))
    return [figures(evaluate_videos(models.restore(*saved, plan), folder, latents=True)) for plan in plans]


def test_a_resumed_job_gives_the_same_figures(folder, tmp_path, monkeypatch):
    vae = models.model("wan21")
    with (
        pytest.raises(KeyboardInterrupt),
        EvaluationJob(folder, latents=True, journal=tmp_path).prepare() as job,
    ):
        expected = figures(job.run(vae))
        raise KeyboardInterrupt
    scored = []
    process = EvaluationJob._process
    monkeypatch.setattr(
        EvaluationJob, "_process", lambda job, file: scored.append(file) or process(job, file)
    )
    assert figures(evaluate_videos(vae, folder, latents=True, journal=tmp_path)) == expected
    assert len(scored) == 1


@pytest.mark.full
def test_replicas_and_shards_give_the_same_figures(folder):
    expected = figures(evaluate_videos(models.model("wan21"), folder, latents=True))
    for of_rank in launch(on_ranks, 2, models.saved("wan21"), folder):
        for found in of_rank:
            assert_same_figures(found, expected)


def test_the_command_adds_columns_and_plots_only_when_asked(model, folder, tmp_path, capsys, monkeypatch):
    flags = {"task": "evaluate", "input": folder, "perceptual": "none", "strips": False, "frames": 1}
    run(load=model, reconstructions=folder, output=tmp_path / "with.json", latents=True, **flags)
    assert "Effective rank" in capsys.readouterr().out
    ours, codec = json.loads((tmp_path / "with.json").read_text())["rows"]
    assert len(ours["latent_measures"]["spectrum"]) == 16 and "latent_measures" not in codec
    assert "psnr_loss_25" in ours["clips"][0]
    with Image.open(tmp_path / "with.latents.png") as plot:
        first_rows_blue = (31, 119, 180)
        assert first_rows_blue in {colour for _, colour in plot.convert("RGB").getcolors(2**20)}

    run(load=model, output=tmp_path / "with.md", latents=True, overwrite=True, **flags)
    assert "](with.latents.png)" in (tmp_path / "with.md").read_text()

    (tmp_path / "with.json").unlink()
    for changes, message in [
        ({"load": model, "output": tmp_path / "with.json"}, r"with\.latents\.png"),
        ({"load": model, "output": folder / "inside.json"}, "would count as an input"),
        ({"reconstructions": folder}, "Only a model has latents"),
    ]:
        with pytest.raises(UserError, match=message):
            run(latents=True, **flags, **changes)

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match="pip install matplotlib"):
        run(load=model, output=tmp_path / "no.json", latents=True, **flags)
    run(load=model, output=tmp_path / "without.json", **flags)
    assert "latent_measures" not in json.loads((tmp_path / "without.json").read_text())
    assert files_in(tmp_path) == ["with.latents.png", "with.md", "without.json"]
