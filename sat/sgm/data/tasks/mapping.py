"""A job that does the user's own work on each file."""

import json
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.journaled import JournaledJob, from_text, to_text
from sgm.data.tasks.results import FileResults
from sgm.errors import UserError, option
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.replica import Replica
from sgm.io.files import PathLike

T = TypeVar("T")


def map_files(
    vae: Autoencoder,
    files: Sequence[InputFile],
    work: Callable[[Replica, InputFile], T],
    progress: bool = False,
    timestep: float | None = None,
    *,
    journal: PathLike | None = None,
    settings: object = None,
) -> FileResults[T]:
    """Call `work` for each file, sharing the files among the job's replicas. Every rank must call it.

    If the GPU runs out of memory, `work` is called again for that file, with a smaller budget.

    Args:
        vae: The model, which must be the same on every rank. Its plan says which ranks form a replica.
        files: From `list_videos` or `list_latents`. Every rank passes the same ones.
        work: Runs on a replica's leader, without gradients. It runs the model through the `Replica` that it
            is given, and returns something that pickles.
        progress: Show a progress bar.
        timestep: For a decoder that takes one, in place of its own.
        journal: A folder for this call alone, where results wait so that it can go on after a kill. They
            must then be tensors, numbers, strings, or Python's containers of them.
        settings: With `journal`: all that decides the results besides the model and the file, as JSON's
            types. Results of other settings are not reused, so change it whenever `work` changes.

    Returns:
        The results of all files, on every rank. A file fails if `work` raises `UserError` or runs out of GPU
        memory. The failure of a file that the user named alone is raised instead.

    Example:
        >>> def latent_frames(replica, file):
        ...     with replica.encode([read_video(file.path)[0][None]]) as moments:
        ...         return sum(chunk.shape[2] for chunk in moments)
        >>> list(map_files(vae, list_videos("clips"), latent_frames).done.values())
        [3, 3]
    """
    job = _MapJob(files, work, journal=journal, settings=settings, progress=progress, timestep=timestep)
    with job.prepare():
        return job.run(vae)


@dataclass(eq=False)
class _MapJob(JournaledJob[T]):
    inputs: Sequence[InputFile]
    work: Callable[[Replica, InputFile], T]
    journal: PathLike | None
    settings: object

    def _prepare(self) -> None:
        if self.journal is not None and self.settings is None:
            raise UserError(
                f"{option('journal')} needs {option('settings')}, such as a name and a version for the work, "
                "to tell its results from those of other work."
            )
        self._settings_text = json.dumps(self.settings)  # it refuses what only a `repr` would describe
        self.files = list(self.inputs)
        self._keep_journal_in(self.journal)

    def _settings(self) -> object:
        return self._settings_text

    def _process(self, file: InputFile) -> T:
        receipt = self._receipt(file)
        result = self.work(self.replica, file)
        self._record(receipt, result)
        return result

    def _pack(self, result: T) -> Any:
        try:
            return from_text(to_text(result))
        except pickle.UnpicklingError:
            raise UserError(
                f"A journal cannot hold this {type(result).__name__}. Return tensors, numbers, strings, or "
                "plain lists, tuples and dicts of them."
            ) from None
