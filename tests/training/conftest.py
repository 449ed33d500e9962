"""A run to resume."""

import os
import shutil
import threading

import pytest

from tests.helpers.training import (
    RESUMABLE,
    train,
)


@pytest.fixture(scope="session")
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
        train(root / "run", data, *RESUMABLE)
    return root / "run", list(copies.values())


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")
