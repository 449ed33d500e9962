"""Nothing lost: saving, locking, deleting, damage and full disks."""

import errno
import os
import resource
import shutil
import subprocess
import sys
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
    RESUMABLE,
    assert_identical,
    contents,
    everything_saved,
    train,
)
from vae_modules import load_vae


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.full
def test_a_kill_at_any_point_of_a_save_loses_nothing(finished, data):
    run, killed = finished
    assert len(killed) >= 5
    for folder in killed:
        train(folder, data, *RESUMABLE)
        assert_identical(everything_saved(folder), everything_saved(run))
        assert sorted(os.listdir(folder)) == sorted(os.listdir(run))  # noqa: PTH208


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
        train(run, data, *RESUMABLE)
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
        train(run, data, *RESUMABLE)


@pytest.mark.parametrize("filling", ["mp_rank_00_model_states.pt", "training.safetensors"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(filling, run, data):
    before, limits = contents(run / "4"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((run / "4" / filling).stat().st_size - 1000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*5: .*File too large"):
            train(run, data, *RESUMABLE, "args.train_iters=6")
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


def test_a_users_numbered_folders_are_left_alone(run, data, caplog):
    for name in ("1", "2024"):
        (run / name).mkdir()
        (run / name / "notes.txt").write_text(name)
    train(run, data, *RESUMABLE, "args.train_iters=5")
    with pytest.raises(UserError, match="2024 is in the way"):
        train(run, data, *RESUMABLE, "args.train_iters=3000")
    assert [(run / name / "notes.txt").read_text() for name in ("1", "2024")] == ["1", "2024"]
    assert (run / "latest").read_text() == "5" and "damaged" not in caplog.text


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

    train(run, data, *RESUMABLE, "args.train_iters=5")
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
    train(tmp_path, data, *RESUMABLE)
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
        train(run, data, *RESUMABLE, "args.train_iters=9", "args.save_interval=5", "args.keep_checkpoints=1")
    assert [checkpoint.folder.name for checkpoint in list_checkpoints(run)] == ["4", "3"]
    assert (run / "latest").read_text() == (run / "last_good").read_text() == "4"


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, data):
    (tmp_path / "latest").write_text("100")
    for save in (tmp_path, tmp_path / "latest"):
        with pytest.raises(UserError, match="is not a training run"):
            train(save, data)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("latest", "100")]


def test_a_killed_run_resumes_on_a_file_system_without_locks(run, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with closing(CheckpointManager(run)) as killed, closing(CheckpointManager(run)) as again:
        assert killed.find_resume_point() == again.find_resume_point() == Checkpoint(run / "4")


@pytest.mark.full
def test_a_forked_worker_does_not_keep_the_lock_of_a_killed_job(run):
    program = """
import os, pathlib, sys
from sgm.training.checkpoint_manager import CheckpointManager
job = CheckpointManager(pathlib.Path(sys.argv[1]))
job.find_resume_point()
if os.fork() == 0:
    print(flush=True)
    sys.stdin.read()
os._exit(0)
"""
    with subprocess.Popen(
        [sys.executable, "-c", program, run], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        assert job.stdout.readline() and job.wait(60) == 0
        with closing(CheckpointManager(run)) as again:
            assert again.find_resume_point() == Checkpoint(run / "4")
