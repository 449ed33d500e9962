"""The folder that a run writes to. Only rank 0 calls these methods."""

import errno
import json
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO

from sgm.errors import UserError
from sgm.io.files import PARTIAL_PREFIX, atomic_output
from sgm.training.checkpoint import (
    BEST,
    FORMAT_VERSION,
    LATEST,
    RUN_MARKER,
    Checkpoint,
    is_checkpoint,
    list_checkpoints,
    newest_whole,
    parse_step,
    read_pointer,
)

_LAST_GOOD = "last_good"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: IO[str] | None = None

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / str(step))

    def find_resume_point(self) -> Checkpoint | None:
        """The checkpoint to go on from, or None for a new run. Changes nothing, but locks an earlier run."""
        if (self.path / RUN_MARKER).is_file():
            self._take_lock()  # first, or what another job saves meanwhile would be taken for damaged
            return newest_whole(self.path)
        if self.path.is_file() or any(not _is_partial(entry) for entry in self.path.glob("*")):
            raise UserError(
                f"{self.path} exists and is not a training run. Set args.save to a new or empty folder."
            )
        return None

    def claim(self, resume: Checkpoint | None) -> None:
        """Take the folder for this job, and clear up after one that was killed."""
        if not (self.path / RUN_MARKER).exists():
            self._write(RUN_MARKER, json.dumps({"format_version": FORMAT_VERSION}))
        if self._lock is None:
            self._take_lock()
            if list_checkpoints(self.path):
                raise UserError(f"Another job has trained in {self.path} meanwhile. Run again to resume it.")
        for leftover in list(self.path.rglob(f"{PARTIAL_PREFIX}*")):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink(missing_ok=True)
        if resume is None:
            return
        for checkpoint in list_checkpoints(self.path):
            if checkpoint == resume:
                break
            _set_aside(checkpoint, "damaged")

    def check_free(self, will_save: Callable[[int], bool]) -> None:
        """Refuse if something of the user's has the name of a step that is to be saved."""
        for path in self.path.iterdir():
            step = parse_step(path.name)
            if step is None or not will_save(step) or is_checkpoint(path):
                continue
            if path.is_file() or any(path.iterdir()):
                raise UserError(f"{path} is in the way of that step's checkpoint. Move it and run again.")

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def publish(self, latest: int | None, best: int | None) -> None:
        """Name the latest and the best checkpoints."""
        for name, step in ((LATEST, latest), (BEST, best)):
            if step is None:
                (self.path / name).unlink(missing_ok=True)
            else:
                self._write(name, str(step))

    def last_good(self) -> int | None:
        return read_pointer(self.path / _LAST_GOOD)

    def mark_good(self, step: int, best: int | None, keep: int) -> None:
        """Note that this checkpoint has not diverged; then delete all but the best and the last `keep`."""
        self._write(_LAST_GOOD, str(step))
        for checkpoint in list_checkpoints(self.path)[keep:]:
            if checkpoint.folder.name != str(best):
                # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
                shutil.rmtree(
                    checkpoint.folder.rename(self.path / f"{PARTIAL_PREFIX}{checkpoint.folder.name}")
                )

    def roll_back(self, first_bad: int) -> None:
        """Set aside the checkpoints from step `first_bad` on, and name those before them again."""
        for checkpoint in list_checkpoints(self.path):
            if int(checkpoint.folder.name) >= first_bad:
                _set_aside(checkpoint, "diverged")
        good = newest_whole(self.path)
        progress = good.record()["progress"] if good else {}
        self.publish(progress.get("step"), progress.get("best_step"))

    def _write(self, name: str, text: str) -> None:
        with atomic_output(self.path / name) as partial:
            partial.write_text(text)

    def _take_lock(self) -> None:
        import fcntl  # here, so that the command can say that Windows will not do

        # A POSIX lock dies with its process, and loader workers do not inherit it.
        try:
            self._lock = (self.path / ".lock").open("a")
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if self._lock is None:
                raise UserError(f"Cannot write in {self.path}: {error.strerror}. Check args.save.") from error
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"Another job is training in {self.path}. Stop it, or set args.save to another folder."
                ) from error
            # Anything else is a cluster's file system that has no locks, which is no reason to stop.


def _set_aside(checkpoint: Checkpoint, reason: str) -> None:
    folder = checkpoint.folder
    folder.rename(folder.with_name(f"{folder.name}.{reason}-{uuid.uuid4().hex[:6]}"))


def _is_partial(path: Path) -> bool:
    return path.name.startswith(PARTIAL_PREFIX)
