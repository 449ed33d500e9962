import errno
import fcntl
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


def test_a_file_system_without_locks_is_no_obstacle(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with lock_output(tmp_path / "out.mp4"):
        (tmp_path / "out.mp4").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["out.mp4"]
