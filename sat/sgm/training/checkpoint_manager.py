"""Write in a run's folder: its lock, where to resume, and which checkpoints to keep."""

import json
import shutil
import uuid
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path

from sgm.errors import UserError
from sgm.io.files import PARTIAL_PREFIX, atomic_output, lock_output
from sgm.runs.checkpoint import CHECKPOINT_VERSION, RECORD, Checkpoint
from sgm.runs.folder import (
    BEST,
    CLIPS_FOLDER,
    LAST_GOOD,
    LATEST,
    RUN_MARKER,
    VALIDATION_FOLDER,
    is_checkpoint,
    list_checkpoints,
    newest_whole,
    parse_step,
    read_pointer,
)


class CheckpointManager:
    """Manages the run's folder `path`.

    Only rank 0 calls the methods that read or write: first `find_resume_point`, then `claim`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = ExitStack()
        self._is_locked = False

    def checkpoint(self, step: int) -> Checkpoint:
        """The checkpoint of `step`, which need not exist yet."""
        return Checkpoint(self.path / str(step))

    def find_resume_point(self) -> Checkpoint | None:
        """The checkpoint to resume from, or None for a new run. Locks an existing run; changes nothing."""
        if (self.path / RUN_MARKER).is_file():
            self._take_lock()  # first, or a checkpoint that another job then saves would seem damaged
            return newest_whole(self.path)
        if self.path.is_file() or any(not _is_partial(entry) for entry in self.path.glob("*")):
            raise UserError(
                f"{self.path} exists and is not a training run. Set args.save to a new or empty folder."
            )
        return None

    def claim(self, resume: Checkpoint | None) -> None:
        """Create and lock the folder, delete partial files, and set aside checkpoints after `resume`."""
        is_new = not (self.path / RUN_MARKER).exists()
        if is_new:
            self._write(RUN_MARKER, json.dumps({"format_version": CHECKPOINT_VERSION}))
        if not self._is_locked:
            self._take_lock()
            if list_checkpoints(self.path):
                raise UserError(f"Another job has trained in {self.path} meanwhile. Run again to resume it.")
        self._delete_partial_files(is_new)
        if resume is None:
            return
        for checkpoint in list_checkpoints(self.path):
            if checkpoint == resume:
                break
            _set_aside(checkpoint, "damaged")

    def check_free(self, will_save: Callable[[int], bool]) -> None:
        """Raise a `UserError` if a user's file or folder has the name of a step that will be saved."""
        for path in self.path.iterdir():
            step = parse_step(path.name)
            if step is None or not will_save(step) or is_checkpoint(path):
                continue
            if path.is_file() or any(path.iterdir()):
                raise UserError(f"{path} is in the way of that step's checkpoint. Move it and run again.")

    def close(self) -> None:
        """Release the lock."""
        self._lock.close()

    def publish(self, latest: int | None, best: int | None) -> None:
        """Write the steps to the `latest` and `best` files. None removes the file."""
        for name, step in ((LATEST, latest), (BEST, best)):
            if step is None:
                (self.path / name).unlink(missing_ok=True)
            else:
                self._write(name, str(step))

    def last_good(self) -> int | None:
        """The step that `mark_good` last recorded, or None."""
        return read_pointer(self.path / LAST_GOOD)

    def mark_good(self, step: int, newest: int, kept: Collection[int | None]) -> None:
        """Record that checkpoint `step` has not diverged, and delete all but the `newest` few and `kept`."""
        self._write(LAST_GOOD, str(step))
        for checkpoint in list_checkpoints(self.path)[newest:]:
            if int(checkpoint.folder.name) not in kept:
                checkpoint.delete()

    def roll_back(self, first_bad: int) -> None:
        """Set aside the checkpoints from step `first_bad` on, and point `latest` and `best` before them."""
        for checkpoint in list_checkpoints(self.path):
            if int(checkpoint.folder.name) >= first_bad:
                _set_aside(checkpoint, "diverged")
        good = newest_whole(self.path)
        progress = good.record()["progress"] if good else {}
        self.publish(progress.get("step"), progress.get("best_step"))

    def _delete_partial_files(self, is_new: bool) -> None:
        """Delete what a killed job was writing. Other commands may be writing in the run's folder too."""
        for path in list(self.path.glob(f"{PARTIAL_PREFIX}*")):
            if (path / RECORD).is_file():  # a checkpoint's first file
                shutil.rmtree(path)
            elif path.is_file() and path.suffix == (".json" if is_new else ""):  # the marker, or a pointer
                path.unlink(missing_ok=True)
        for folder in (VALIDATION_FOLDER, f"{CLIPS_FOLDER}/*"):
            for video in list(self.path.glob(f"{folder}/{PARTIAL_PREFIX}*")):
                if video.suffix in (".mp4", ".webm"):
                    video.unlink(missing_ok=True)

    def _write(self, name: str, text: str) -> None:
        with atomic_output(self.path / name) as partial:
            partial.write_text(text)

    def _take_lock(self) -> None:
        try:
            self._lock.enter_context(lock_output(self.path))
        except UserError:
            raise UserError(
                f"Another job is training in {self.path}, or writing there. Stop it, or set args.save to "
                "another folder."
            ) from None
        self._is_locked = True


def _set_aside(checkpoint: Checkpoint, reason: str) -> None:
    folder = checkpoint.folder
    folder.rename(folder.with_name(f"{folder.name}.{reason}-{uuid.uuid4().hex[:6]}"))


def _is_partial(path: Path) -> bool:
    return path.name.startswith(PARTIAL_PREFIX)
