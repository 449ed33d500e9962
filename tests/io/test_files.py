import errno
import fcntl
import multiprocessing
import os

import pytest

from sgm.errors import UserError
from sgm.io.files import atomic_output, lock_output, refuse_existing


def test_writing_under_the_rules_of_windows(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:  # true of any folder
            raise OSError(errno.EBADF, "Bad file descriptor")
        synced.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.delattr(os, "O_DIRECTORY")
    with atomic_output(tmp_path / "folder") as partial:
        partial.mkdir()
        (partial / "file").write_text("whole")
    assert synced == [(tmp_path / "folder" / "file").stat().st_ino]


def test_a_folder_that_the_caller_could_not_see_is_not_replaced(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "notes").write_text("precious")
    with pytest.raises(UserError, match="Cannot write"), atomic_output(tmp_path / "new/../old") as partial:
        partial.mkdir()
    assert (tmp_path / "old" / "notes").read_text() == "precious"


def test_a_folder_that_is_written_again_keeps_its_other_files(tmp_path):
    (tmp_path / "step").mkdir()
    for name in ("weights", "notes"):
        (tmp_path / "step" / name).write_text("old")
    with atomic_output(tmp_path / "step") as partial:
        partial.mkdir()
        (partial / "weights").write_text("new")
    found = {path.name: path.read_text() for path in tmp_path.glob("*/*")}
    assert found == {"weights": "new", "notes": "old"}


def test_a_link_that_leads_nowhere_is_not_free_to_replace(tmp_path):
    (tmp_path / "out.mp4").symlink_to("unmounted/out.mp4")
    with pytest.raises(UserError, match="already exists"):
        refuse_existing(tmp_path / "out.mp4")


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_is_no_obstacle(code, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    # The outer one stands for a killed job's, which nothing would release.
    with lock_output(tmp_path / "out.mp4"), lock_output(tmp_path / "out.mp4"):
        (tmp_path / "out.mp4").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["out.mp4"]


def lock_fork_and_die(path, worker_started, worker_may_end):
    with lock_output(path):
        if os.fork() == 0:
            worker_started.set()
            worker_may_end.wait(30)
        os._exit(0)


def test_a_dead_jobs_workers_do_not_keep_its_lock(tmp_path):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    may_end = context.Event()
    job = context.Process(target=lock_fork_and_die, args=(tmp_path, started, may_end))
    job.start()
    try:
        assert started.wait(30)
        job.join()
        with lock_output(tmp_path), pytest.raises(UserError, match="Another job"), lock_output(tmp_path):
            pass
    finally:
        may_end.set()
