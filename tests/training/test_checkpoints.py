"""Nothing lost: saving, resuming, damage and full disks."""

import errno
import itertools
import os
import resource
import shutil
import threading
from argparse import Namespace
from contextlib import closing

import pytest
import torch

from sgm.errors import UserError
from sgm.runs.checkpoint import Checkpoint
from sgm.runs.folder import is_run, list_checkpoints, read_model
from sgm.training.checkpoint_manager import CheckpointManager
from tests.helpers.training import (
    DISCRIMINATOR,
    ENCODER,
    GAN,
    LOSS,
    assert_identical,
    everything_saved,
    train,
)
from vae_modules import load_vae

# A random loss, images, a discriminator and a falling rate: every kind of state there is to resume.
RUN = [*GAN, "args.train_iters=4", "args.save_interval=1", "args.keep_checkpoints=2", "args.eval_interval=0"]
RUN += ["data.params.image_share=0.3", f"{LOSS}.pixel_config.target=tests.helpers.training.noisy_l1"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, data):
    """A finished run, and copies of its folder as a kill would leave it at each point of its third save."""
    root, copies, fsync = tmp_path_factory.mktemp("finished"), {}, os.fsync

    def copy_then_sync(descriptor):
        if threading.current_thread() is threading.main_thread():  # a validation's video
            return fsync(descriptor)
        names = sorted(path.name.partition("-")[0] for path in (root / "run").iterdir())
        latest = (root / "run/latest").read_text() if "latest" in names else None
        if "2" in names and "4" not in names and (latest, *names) not in copies:
            videos = shutil.ignore_patterns("*.mp4")  # which the main thread may be writing
            copies[latest, *names] = shutil.copytree(
                root / "run", root / f"killed{len(copies)}", ignore=videos
            )
        return fsync(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", copy_then_sync)
        train(root / "run", data, *RUN)
    return root / "run", list(copies.values())


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.full
def test_a_kill_at_any_point_of_a_save_loses_nothing(finished, data):
    run, killed = finished
    assert len(killed) >= 5
    for folder in killed:
        train(folder, data, *RUN)
        assert_identical(everything_saved(folder), everything_saved(run))
        assert sorted(os.listdir(folder)) == sorted(os.listdir(run))  # noqa: PTH208


def test_a_finished_run_is_left_as_it_is(run, data, caplog):
    before = contents(run / "4")
    with caplog.at_level("INFO", "sgm"), caplog.at_level("INFO", "vae_modules"):
        train(run, data, *RUN)
    assert "Resuming from step 4" in caplog.text
    assert "Nothing was left to train" in caplog.text and "other settings" not in caplog.text
    assert contents(run / "4") == before


@pytest.mark.parametrize(
    "change",
    [f"{LOSS}.kl_weight=0.1", "deepspeed.optimizer.params.lr=0.1", "args.seed=1", "args.train_iters=3"],
)
def test_a_finished_run_refuses_settings_that_no_step_would_apply(change, run, data):
    before = contents(run)
    with pytest.raises(UserError, match=f"already trained 4 steps.*{change.partition('=')[0]}"):
        train(run, data, *RUN, change)
    assert contents(run) == before


def test_the_resume_point_is_chosen_under_the_lock(run, tmp_path):
    with closing(CheckpointManager(tmp_path / "new")) as late:
        assert late.find_resume_point() is None
        shutil.copytree(run, late.path)
        with pytest.raises(UserError, match="Another job has trained"):
            late.claim(None)

    with closing(CheckpointManager(run)) as first, closing(CheckpointManager(run)) as second:
        first.find_resume_point()
        with pytest.raises(UserError, match="Another job is training"):
            second.find_resume_point()


@pytest.mark.parametrize("name", ["training.safetensors", "mp_rank_00_model_states.pt", "checkpoint.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(name, run, finished, data, caplog):
    flip_a_bit(run / "4" / name)
    with caplog.at_level("INFO", "sgm"):
        train(run, data, *RUN)
    assert f"{name} does not match its checksum" in caplog.text
    assert "Resuming from step 3" in caplog.text
    assert_identical(everything_saved(run), everything_saved(finished[0]))


def test_sampling_passes_over_a_damaged_checkpoint_but_never_starts_afresh(run, data):
    (run / "4/raw_weights.safetensors").unlink()
    assert_identical(read_model(run).state_dict, read_model(run / "3").state_dict)
    with pytest.raises(UserError, match=r"raw_weights\.safetensors is missing"):
        read_model(run / "4")
    flip_a_bit(run / "3/training.safetensors")
    with pytest.raises(UserError, match="No whole checkpoint is left"):
        train(run, data, *RUN)


@pytest.mark.parametrize("filling", ["mp_rank_00_model_states.pt", "training.safetensors"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(filling, run, data):
    before, limits = contents(run / "4"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((run / "4" / filling).stat().st_size - 1000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*5: .*File too large"):
            train(run, data, *RUN, "args.train_iters=6")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(run / "4") == before and (run / "latest").read_text() == "4"
    assert not list(run.glob(".partial*")) and not (run / "5").exists()


def test_the_last_few_the_best_and_each_finished_one_are_kept(tmp_path, data, monkeypatch):
    scores = iter([0.0, 10.0, 30.0, 20.0, float("nan"), 25.0, 15.0])
    monkeypatch.setattr("sgm.training.validation.mean_scores", lambda _: {"psnr": next(scores)})
    every_step = ["args.save_interval=1", "args.eval_interval=1", "args.keep_checkpoints=2"]
    train(tmp_path, data, "args.train_iters=4", *every_step)
    train(tmp_path, data, "args.train_iters=6", *every_step)
    assert [checkpoint.folder.name for checkpoint in list_checkpoints(tmp_path)] == ["6", "5", "4", "2"]
    assert is_run(tmp_path / "best")
    assert_identical(read_model(tmp_path / "best").state_dict, read_model(tmp_path / "2").state_dict)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (f"{ENCODER}.norm_groups=4", "encoder_config.params.norm_groups was 2 and is now 4"),
        (f"{DISCRIMINATOR}.ch=8", "discriminator_config.params.ch was 4 and is now 8"),
        ("args.decoder_only=true", "args.decoder_only was False"),
        ("args.load=elsewhere", "args.load was not set"),
        ("deepspeed.optimizer.target=torch.optim.SGD", "deepspeed.optimizer.target was"),
    ],
)
def test_a_config_that_changes_the_model_is_refused(change, named, run, data):
    before = contents(run)
    with pytest.raises(UserError, match=named):
        train(run, data, *RUN, change)
    assert contents(run) == before


def test_a_newer_format_is_refused(tmp_path, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sgm.runs.checkpoint.CHECKPOINT_VERSION", 3)
        train(tmp_path, data, "args.train_iters=0")
    with pytest.raises(UserError, match="has checkpoint format 3"):
        read_model(tmp_path)


def test_sat_reads_the_weights_that_sampling_uses(run):
    from sat.training.model_io import load_checkpoint

    from sat import mpu
    from sgm.training.engine import process_group

    averaged, model = load_vae(run), load_vae(run, ema=False)
    assert not torch.equal(model.last_layer, averaged.last_layer)
    with process_group(torch.device("cpu")):
        mpu.initialize_model_parallel(1)
        try:
            assert load_checkpoint(model, Namespace(load=str(run), mode="inference")) == 4
        finally:
            mpu.destroy_model_parallel()
    assert_identical(model.state_dict(), averaged.state_dict())


@pytest.mark.parametrize(
    ("factor", "steps", "symptom"),
    [
        (1e32, 20, "3 steps in a row were not finite"),
        (1e3, 20, "3 steps in a row were out of range"),
        (1e32, 4, "reconstructions"),
    ],
)
def test_a_run_that_diverges_resumes_from_its_last_good_checkpoint(
    factor, steps, symptom, tmp_path, data, caplog
):
    """Step 3 is finite, and ruins the weights. The run ends by bad steps, or at its last step."""
    run = [data, "args.save_interval=1", "args.eval_interval=2", "args.keep_checkpoints=1"]
    leap = ["deepspeed.scheduler.target=torch.optim.lr_scheduler.StepLR"]
    leap += [f"deepspeed.scheduler.params={{step_size: 2, gamma: {factor}}}"]
    with pytest.raises(UserError, match=f"{symptom}.*from step 3 on are set aside"):
        train(tmp_path, *run, *leap, "args.max_skipped_steps=3", f"args.train_iters={steps}")
    assert [checkpoint.folder.name for checkpoint in list_checkpoints(tmp_path)] == ["2"]
    assert (tmp_path / "latest").read_text() == (tmp_path / "best").read_text() == "2"
    with caplog.at_level("INFO", "sgm"):
        train(tmp_path, *run, "args.train_iters=3")
    assert "Resuming from step 2" in caplog.text


def fatal_l1():
    """Fails as a killed job does, once the weights have diverged."""

    def loss(a, b):
        if not a.isfinite().all():
            raise KeyboardInterrupt
        return (a - b).abs().mean()

    return loss


@pytest.mark.full
def test_a_job_killed_as_it_diverges_goes_back_one_checkpoint_and_no_further(run, data):
    longer = [
        data,
        *RUN,
        "deepspeed.optimizer.params.lr=1e30",
        "args.max_skipped_steps=2",
        "args.train_iters=20",
    ]
    with pytest.raises(KeyboardInterrupt):
        train(run, *longer, f"{LOSS}.pixel_config.target=tests.training.test_checkpoints.fatal_l1")
    assert (run / "latest").read_text() == "5"
    for never_finite in ([], [f"{LOSS}.kl_weight=.inf"]):
        with pytest.raises(UserError, match="2 steps in a row"):
            train(run, *longer, *never_finite)
        assert [checkpoint.folder.name for checkpoint in list_checkpoints(run)] == ["4", "3"]


def test_a_run_without_a_last_good_file_resumes(run, data):
    """A run of format 1 may have none."""
    (run / "last_good").unlink()
    train(run, data, *RUN, "args.train_iters=5")
    assert [checkpoint.folder.name for checkpoint in list_checkpoints(run)] == ["5", "4"]


def test_a_users_numbered_folders_are_left_alone(run, data, caplog):
    for name in ("1", "2024"):
        (run / name).mkdir()
        (run / name / "notes.txt").write_text(name)
    train(run, data, *RUN, "args.train_iters=5")
    with pytest.raises(UserError, match="2024 is in the way"):
        train(run, data, *RUN, "args.train_iters=3000")
    assert [(run / name / "notes.txt").read_text() for name in ("1", "2024")] == ["1", "2024"]
    assert (run / "latest").read_text() == "5" and "damaged" not in caplog.text


def steps(run):
    return [int(checkpoint.folder.name) for checkpoint in list_checkpoints(run)]


@pytest.mark.parametrize("iterations", [4, 6])
@pytest.mark.parametrize("has_data", [True, False])
def test_other_training_data_is_refused(iterations, has_data, run, clips):
    before = contents(run)
    other = [f"args.train_data=[{next(clips.iterdir())}]"] if has_data else []
    with pytest.raises(UserError, match=r"args\.train_data was .*args\.save.*args\.allow_new_data=true"):
        train(run, *RUN, *other, f"args.train_iters={iterations}")
    assert contents(run) == before


def test_going_on_with_other_data_keeps_the_old_models_and_starts_best_again(
    tmp_path, data, clips, monkeypatch, caplog
):
    scores = iter([0.0, 30.0, 20.0, 20.0, 5.0, 4.0, 3.0])
    monkeypatch.setattr("sgm.training.validation.mean_scores", lambda _: {"psnr": next(scores)})
    every_step = ["args.save_interval=1", "args.eval_interval=1"]
    train(tmp_path, data, *every_step, "args.train_iters=3")
    shutil.rmtree(tmp_path / "3")  # so the first job never finished
    other = [f"args.train_data=[{next(clips.iterdir())}]", *every_step, "args.keep_checkpoints=1"]
    train(tmp_path, *other, "args.allow_new_data=true", "args.train_iters=5")
    assert "step 2 is kept: args.train_data was" in caplog.text
    assert steps(tmp_path) == [5, 3, 2, 1] and (tmp_path / "best").read_text() == "3"
    train(tmp_path, *other, "args.train_iters=5")  # the new data is now the run's own


def test_data_is_known_by_where_it_is_and_not_by_its_spelling(tmp_path, clips, monkeypatch):
    for project in ("first", "second"):
        shutil.copytree(clips, tmp_path / project / "clips")
    monkeypatch.chdir(tmp_path / "first")
    train("run", "args.train_data=clips", "args.train_iters=0")
    monkeypatch.chdir(tmp_path / "second")
    with pytest.raises(UserError, match="in another working directory"):
        train("../first/run", "args.train_data=clips", "args.train_iters=0")
    train("../first/run", f"args.train_data=[{tmp_path}/first/clips/]", "args.train_iters=0")
    (tmp_path / "first/run").rename("run")  # beside a copy of its clips
    train("run", "args.train_data=[./clips]", "args.train_iters=0")


@pytest.mark.parametrize("source", ["clips::2", "clips/{a,b}.mp4"])
def test_data_with_a_weight_or_a_pattern_is_known_by_where_it_is(source, tmp_path, clips, monkeypatch):
    for project, name in itertools.product(("first", "second"), "ab"):
        (tmp_path / project / "clips").mkdir(parents=True, exist_ok=True)
        shutil.copy(next(clips.glob("*.mp4")), tmp_path / project / "clips" / f"{name}.mp4")
    monkeypatch.chdir(tmp_path / "first")
    train("run", f"args.train_data={source}", "args.train_iters=0")
    monkeypatch.chdir(tmp_path / "second")
    with pytest.raises(UserError, match="in another working directory"):
        train("../first/run", f"args.train_data={source}", "args.train_iters=0")
    reweighted = source.replace("::2", "::3")
    train("../first/run", f"args.train_data=../first/{reweighted}", "args.train_iters=0")


def test_only_the_runs_own_files_are_deleted(run, data, tmp_path):
    theirs = ["3/notes.txt", "3/diffusers/config.json", "1/mp_rank_00_model_states.pt"]
    theirs += [".partial-0a/config.json", ".partial-0b.mp4", "latents/.partial-0c.safetensors"]  # other jobs'
    theirs += [".partial-0d.json"]
    ours = [".partial-1a/checkpoint.json", ".partial-1b", "validation/.partial-1c.mp4"]
    for name in theirs + ours:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(name)
    archived = shutil.copytree(run / "4", tmp_path / "archive")
    (run / "2").symlink_to(archived)
    before = contents(archived)

    train(run, data, *RUN, "args.train_iters=5")
    assert [(run / name).read_text() for name in theirs] == theirs
    assert not any((run / name).exists() for name in ours)
    assert {path.name for path in (run / "3").iterdir()} == {"notes.txt", "diffusers"}
    assert contents(archived) == before


@pytest.mark.parametrize("text", [b"", b"\n", b"../4", b"\xff\0"])
def test_a_best_file_that_names_no_checkpoint_is_refused(text, run):
    (run / "best").write_bytes(text)
    with pytest.raises(UserError, match="best does not hold a checkpoint's name"):
        load_vae(run / "best")


def test_steps_go_on_while_a_checkpoint_is_written_and_it_holds_its_own_step(
    finished, tmp_path, data, monkeypatch
):
    from sgm.training.state import TrainState

    write, step, moved_on, seen = Checkpoint.write, TrainState.step, threading.Event(), []

    def slow_write(checkpoint, *contents):
        if checkpoint.folder.name == "3":
            assert moved_on.wait(60)
        write(checkpoint, *contents)

    def watched_step(state, batches, done):
        result = step(state, batches, done)
        if done == 3:
            seen.extend([(tmp_path / "3").exists(), (tmp_path / "latest").read_text()])
            moved_on.set()
        return result

    monkeypatch.setattr(Checkpoint, "write", slow_write)
    monkeypatch.setattr(TrainState, "step", watched_step)
    train(tmp_path, data, *RUN)
    assert seen == [False, "2"]
    ours, expected = (Checkpoint(run / "3") for run in (tmp_path, finished[0]))
    assert_identical(ours.weights(ema=False), expected.weights(ema=False))
    assert_identical(ours.training_state(), expected.training_state())
    assert not ours.weights(ema=False)["decoder.conv_out.conv.weight"].equal(
        load_vae(tmp_path, ema=False).last_layer
    )


def test_a_failed_write_stops_the_run_and_deletes_nothing(run, data, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("sgm.runs.checkpoint.write_safetensors", fail)
    with pytest.raises(UserError, match="Free some space"):
        train(run, data, *RUN, "args.train_iters=9", "args.save_interval=5", "args.keep_checkpoints=1")
    assert [checkpoint.folder.name for checkpoint in list_checkpoints(run)] == ["4", "3"]
    assert (run / "latest").read_text() == (run / "last_good").read_text() == "4"
