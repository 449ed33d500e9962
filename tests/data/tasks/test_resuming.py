"""A job that was killed goes on to the results of an unbroken one, and reuses nothing that is not its own."""

import json
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from sgm.data import DecodeJob, LatentDataset, decode_latents, list_videos, map_files
from sgm.errors import UserError
from sgm.inference.replica import Replica
from sgm.metrics import evaluate_reconstructions, evaluate_videos
from tests.helpers.killing import kill_after_rows
from tests.helpers.marks import full
from tests.helpers.ranks import launch
from tests.helpers.sampling import files_in, frames_of, make_clip, run
from vae_modules import load_vae

NAMES = "abcdef"


@pytest.fixture(scope="module")
def inputs(model, tmp_path_factory):
    """Six videos in clips/, and their latents in latents/."""
    folder = tmp_path_factory.mktemp("inputs")
    for seed, name in enumerate(NAMES):
        make_clip(folder / f"clips/{name}.mp4", frames=5, height=8, width=8, seed=seed)
    run(task="encode", load=model, input=folder / "clips", output=folder / "latents")
    return folder


def command(task, model, inputs, out, *words, **flags):
    """The task as a function that pickles."""
    flags |= {
        "reconstruct": {"input": inputs / "clips", "output": out, "lossless": True},
        "encode": {"input": inputs / "clips", "output": out, "store": "sample"},
        "decode": {"input": inputs / "latents", "output": out, "lossless": True},
        "evaluate": {"input": inputs / "clips", "output": out / "scores.json", "perceptual": "none"},
    }[task]
    return partial(run, *words, task=task, load=model, **flags)


def model_runs(job):
    """Call `job`, and return how many videos this rank has passed to the model."""
    with patch.object(Replica, "_stream", autospec=True, side_effect=Replica._stream) as stream:
        job()
    return stream.call_count


def contents(folder):
    """Without the speed, and without the hidden files that a kill may leave."""

    def read(path):
        if path.suffix == ".json":
            return json.loads(path.read_text()) | {"frames_per_second": None}
        return load_file(path) if path.suffix == ".safetensors" else frames_of(path)

    return {name: read(folder / name) for name in files_in(folder) if not name.startswith(".partial-")}


def assert_same_outputs(folder, unbroken):
    ours = contents(folder)
    expected = contents(unbroken)
    assert list(ours) == list(expected)
    for name in expected:
        if name.endswith(".json"):
            assert ours[name] == expected[name]
        else:
            torch.testing.assert_close(ours[name], expected[name], rtol=0, atol=0)


@pytest.fixture(autouse=True)
def one_thread():
    """As on the ranks, so that the results are equal to the last bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


# The last video with a row never appeared, and an evaluation scores one clip again for its strip.
@pytest.mark.parametrize(
    ("task", "left"),
    [
        ("reconstruct", 3),
        ("evaluate", 3),
        pytest.param("decode", 3, marks=pytest.mark.full),
        pytest.param("encode", 2, marks=pytest.mark.full),
    ],
)
def test_a_task_goes_on_where_it_was_killed(task, left, model, inputs, tmp_path):
    command(task, model, inputs, tmp_path / "unbroken")()
    job = command(task, model, inputs, tmp_path / "out")
    kill_after_rows(4, job)
    assert model_runs(job) == left
    assert_same_outputs(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("task", "left"),
    [
        ("decode", 4),
        pytest.param("reconstruct", 4, marks=pytest.mark.full),
        pytest.param("encode", 2, marks=pytest.mark.full),
        pytest.param("evaluate", 3, marks=pytest.mark.full),
    ],
)
def test_two_ranks_go_on_where_they_were_killed(task, left, model, inputs, tmp_path):
    command(task, model, inputs, tmp_path / "unbroken")()
    job = command(task, model, inputs, tmp_path / "out")
    kill_after_rows(2, job, ranks=2)
    assert sum(launch(model_runs, 2, job)) == left
    assert_same_outputs(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.full
def test_ranks_that_share_each_video_go_on_with_the_work_of_one(model, inputs, tmp_path):
    kill_after_rows(4, command("decode", model, inputs, tmp_path))
    assert launch(model_runs, 2, command("decode", model, inputs, tmp_path, "plan.time=2")) == [3, 0]
    assert list(contents(tmp_path)) == [f"{name}.mp4" for name in NAMES]


def interrupt(job, after):
    """Stop `job` as Ctrl-C would, when it starts on the next video."""
    stream = Replica._stream
    allowed = iter(range(after))

    def stream_or_stop(*args):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return stream(*args)

    with patch.object(Replica, "_stream", stream_or_stop), pytest.raises(KeyboardInterrupt):
        job()


@pytest.mark.parametrize("task", ["reconstruct", "decode"])
def test_videos_of_another_model_or_other_settings_are_not_kept(task, model, changed_model, inputs, tmp_path):
    out = tmp_path / "out"
    interrupt(command(task, model, inputs, out), after=2)
    other_model = changed_model("decoder")
    others = [
        command(task, other_model, inputs, out),
        command(task, model, inputs, out, dtype="float64"),
        command(task, model, inputs, out, fps=12),
    ]
    for other in others:
        with pytest.raises(
            UserError, match=r"unfinished job with another model or other settings.*--overwrite"
        ):
            other()
    assert model_runs(command(task, other_model, inputs, out, overwrite=True)) == 6
    with pytest.raises(UserError, match="already exists"):  # a job that has ended leaves nothing to resume
        command(task, other_model, inputs, out)()


def test_a_job_with_overwrite_resumes_too(model, inputs, tmp_path):
    job = command("decode", model, inputs, tmp_path, overwrite=True)
    job()
    interrupt(job, after=4)
    assert model_runs(job) == 2


@pytest.mark.parametrize(("task", "left"), [("reconstruct", 2), ("evaluate", 3)])
def test_a_source_that_has_changed_is_done_again(task, left, model, inputs, tmp_path):
    inputs = shutil.copytree(inputs, tmp_path / "inputs")
    job = command(task, model, inputs, tmp_path / "out")
    interrupt(job, after=5)
    by_size = sorted((inputs / "clips").iterdir(), key=lambda path: -path.stat().st_size)  # as they were done
    make_clip(max(by_size[:5]), frames=9, height=8, width=8)
    assert model_runs(job) == left
    command(task, model, inputs, tmp_path / "unbroken")()
    assert_same_outputs(tmp_path / "out", tmp_path / "unbroken")


def test_a_video_that_was_replaced_since_is_somebody_elses(model, inputs, tmp_path):
    job = command("decode", model, inputs, tmp_path)
    interrupt(job, after=1)
    (video,) = tmp_path.glob("*.mp4")
    video.write_text("precious")
    with pytest.raises(UserError, match="already exists"):
        job()
    video.unlink()
    assert model_runs(job) == 6


def test_a_resumed_call_returns_what_an_unbroken_one_does(model, inputs, tmp_path):
    decode = partial(decode_latents, load_vae(model), inputs / "latents", tmp_path)
    interrupt(decode, after=3)
    assert decode() == decode(overwrite=True)


def test_a_comparison_keeps_finished_rows_and_no_other_models_scores(model, changed_model, inputs, tmp_path):
    worse = changed_model("decoder", by=0.5)
    out = tmp_path / "out"
    both = command("evaluate", worse, inputs, out, "--load", model)
    interrupt(both, after=9)
    assert model_runs(both) == 1 + 4
    rows = json.loads((out / "scores.json").read_text())["rows"]
    for row, name in zip(rows, (model, worse), strict=True):
        assert row["mean"] == evaluate_videos(load_vae(name), inputs / "clips").mean
    assert not list(out.glob(".*"))


def test_a_journal_names_no_folder_outside_the_list(model, tmp_path):
    names = ["private/a.mp4", "secret/b.mp4"]
    for name in names:
        make_clip(tmp_path / name, frames=5, height=8, width=8)
    listing = tmp_path / "lists/videos.txt"
    listing.parent.mkdir()
    listing.write_text("\n".join(str(tmp_path / name) for name in names))
    interrupt(partial(evaluate_videos, load_vae(model), listing, journal=tmp_path / "out"), after=1)
    (journal,) = (tmp_path / "out").iterdir()
    assert "private" not in journal.read_text() and "secret" not in journal.read_text()


class Distance(torch.nn.Module):
    """Stops as Ctrl-C would after so many frames."""

    def __init__(self, weight, frames=1000):
        super().__init__()
        self.register_buffer("weight", torch.tensor(weight))
        self.frames_left = frames

    def forward(self, a, b):
        if not self.frames_left:
            raise KeyboardInterrupt
        self.frames_left -= 1
        return self.weight + (a - b).abs().mean((1, 2, 3))


@pytest.mark.parametrize(("change", "scored"), [(None, 3), ("distance", 6), ("reconstructions", 6)])
def test_a_codecs_scores_are_kept_for_the_same_files_and_distance(change, scored, inputs, tmp_path):
    codec = shutil.copytree(inputs / "clips", tmp_path / "codec")
    evaluate = partial(evaluate_reconstructions, codec, inputs / "clips")
    with pytest.raises(KeyboardInterrupt):
        evaluate(perceptual=Distance(1.0, frames=4 * 5), journal=tmp_path / "journal")
    if change == "reconstructions":
        for name in NAMES:
            make_clip(codec / f"{name}.mp4", frames=5, height=8, width=8, seed=99)
    distance = Distance(2.0 if change == "distance" else 1.0)
    resumed = evaluate(perceptual=distance, journal=tmp_path / "journal")
    assert distance.frames_left == 1000 - 5 * scored
    assert resumed.to_dict() == evaluate(perceptual=distance).to_dict()


def moments_of(replica, file):
    with replica.encode([frames_of(file.path)[None]]) as chunks:
        return {"moments": torch.cat(list(chunks), dim=2), 1: (len(file.name), 0.5)}


def map_moments(model, clips, **options):
    return list(map_files(load_vae(model), list_videos(clips), moments_of, **options).done.values())


@pytest.mark.parametrize("ranks", [1, *full(2)])
def test_work_of_ones_own_resumes_from_its_journal(ranks, model, inputs, tmp_path):
    job = partial(map_moments, model, inputs / "clips", journal=tmp_path, settings="moments")
    kill_after_rows(4 // ranks, job, ranks)
    results = []
    assert model_runs(lambda: results.extend(job())) == 2
    expected = map_moments(model, inputs / "clips")
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert files_in(tmp_path) == []


def test_work_with_other_settings_starts_anew(model, inputs, tmp_path):
    job = partial(map_moments, model, inputs / "clips", journal=tmp_path)
    interrupt(partial(job, settings={"version": 1}), after=4)
    assert model_runs(partial(job, settings={"version": 2})) == 6


def test_what_a_journal_could_not_tell_apart_or_hold_is_refused(model, inputs, tmp_path):
    vae = load_vae(model)
    files = list_videos(inputs / "clips/a.mp4")
    with pytest.raises(UserError, match="`journal` needs `settings`"):
        map_files(vae, files, moments_of, journal=tmp_path)
    with pytest.raises(UserError, match="cannot hold this InputFile"):
        map_files(vae, files, lambda _, file: file, journal=tmp_path, settings=1)
    with pytest.raises(UserError, match=r"Make it a `torch\.nn\.Module`"):
        evaluate_videos(vae, files, perceptual=lambda a, b: torch.ones(len(a)), journal=tmp_path)


def test_a_job_runs_once_and_only_while_it_holds_its_outputs(model, inputs, tmp_path):
    vae = load_vae(model)
    job = DecodeJob(inputs / "latents/a.mp4.safetensors", tmp_path / "a.mp4")
    with pytest.raises(RuntimeError, match="prepare"):
        job.run(vae)
    with job.prepare():
        job.run(vae)
        with pytest.raises(RuntimeError, match="once"):
            job.run(vae)


def test_a_killed_encode_keeps_its_finished_rows(model, tmp_path, capsys):
    make_clip(tmp_path / "in/x.mp4", 25)
    out = tmp_path / "out"
    job = partial(run, task="encode", load=model, input=tmp_path / "in", output=out, clip_frames=5)
    kill_after_rows(3, job)
    assert len(LatentDataset(out)) == 3 and json.loads((out / "manifest.json").read_text())["latents"]
    job()
    assert "Encoded 2, 3 up to date" in capsys.readouterr().out
    assert len(contents(out)["manifest.json"]["latents"]) == 5 and not list(out.glob("*.jsonl"))
