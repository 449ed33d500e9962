"""What became of each file of a job."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tqdm import tqdm

from sgm.data.latents.names import private_name
from sgm.data.sources.inputs import InputFile
from sgm.errors import UserError
from sgm.io.privacy import folder_within, without_folders
from sgm.parallel.world import gather_from_all

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class FileResults(Generic[T]):
    """What became of each file, in the order of the input."""

    done: dict[InputFile, T]
    failed: dict[InputFile, str]  # the reason

    def failure_records(self) -> list[dict[str, str]]:
        """The failures as manifests and evaluations list them, with files named only as within the input."""
        return [_failure_record(file, reason) for file, reason in self.failed.items()]


def _failure_record(file: InputFile, reason: str) -> dict[str, str]:
    name = private_name(file)
    reason = without_folders(reason, file.path, file.name)
    if folder := folder_within(file.name):
        reason = reason.replace(folder, folder_within(name))
    return {"source": name, "reason": reason}


class Tally(Generic[T]):
    """Collects what becomes of one rank's files, and counts them on a progress bar."""

    def __init__(self, bar: tqdm) -> None:
        self._bar = bar
        self._results = FileResults[T]({}, {})

    def finish(self, file: InputFile, result: T) -> None:
        """Count a file's result, which must pickle."""
        self._results.done[file] = result
        self._bar.update()

    def fail(self, file: InputFile, error: UserError) -> None:
        """Count a file as failed. Its first reason stays."""
        if not self.has_failed(file):
            self._results.failed[file] = str(error)  # only the text, since a traceback's frames hold tensors
            self._bar.update()
            if not file.alone:
                logger.warning("Skipped %s: %s", file.name, error)

    def has_failed(self, file: InputFile) -> bool:
        return file in self._results.failed

    def gather(self, files: Sequence[InputFile], kept: Mapping[InputFile, T]) -> FileResults[T]:
        """Join all ranks' results to those `kept`. The failure of a file that was named alone is raised."""
        self._bar.close()
        done = dict(kept)
        failed: dict[InputFile, str] = {}
        for results in gather_from_all(self._results):
            done |= results.done
            failed |= results.failed
        for file, reason in failed.items():
            if file.alone:
                raise UserError(reason)
        return FileResults(
            done={file: done[file] for file in files if file not in failed},
            failed={file: failed[file] for file in files if file in failed},
        )
