"""Resuming a job whose results do not say how they were made. A journal holds a receipt for each."""

import base64
import hashlib
import io
import json
import logging
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import torch

from sgm.data.latents.file import SourceInfo
from sgm.data.sources.inputs import InputFile
from sgm.data.sources.options import ReadOptions
from sgm.data.tasks.job import Job, model_facts
from sgm.errors import UserError
from sgm.inference.conditions import takes_timestep
from sgm.io.archives import on_disk
from sgm.io.files import PathLike, real_path, user_path
from sgm.io.journal import Journal
from sgm.parallel.distributed import world_rank
from sgm.parallel.world import run_once

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Receipt(NamedTuple):
    """One row of the journal: a file's result, and what it was made of."""

    name: str  # a digest, since a list that leads out of its folder has private folders in its names
    source: str | None  # a digest of the file's place and state; None if it could not be read
    settings: str  # a digest of the model and of all else that decides the result
    result: str = ""
    output: list[int] | None = None  # the size and modification time of the file that was written


@dataclass(kw_only=True, eq=False)
class JournaledJob(Job[T]):
    """A job that goes on where it was killed, if its `_prepare` has given it a journal.

    Its `_process` takes a `_receipt` before it reads a file, and passes that to `_record` with the result.
    The journal goes when the block of `prepare` ends well, since only then have the results been used.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._journal: Journal | None = None
        self._settings_digest = ""

    @contextmanager
    def prepare(self, protect: Iterable[Path] = ()) -> Iterator[Self]:
        with super().prepare(protect):
            yield self
            if self._journal and self._has_run:
                run_once(self._journal.clear)

    @abstractmethod
    def _settings(self) -> object:
        """All that decides a result besides the model and the file, as JSON's types."""

    def _pack(self, result: T) -> Any:
        """A result as tensors, numbers, strings and Python's containers of them."""
        return result

    def _unpack(self, file: InputFile, packed: Any) -> T:
        """Undo `_pack`."""
        return packed

    def _sources(self, file: InputFile) -> list[InputFile]:
        """The files that this one's result is made of."""
        return [file]

    def _valid_receipts(self) -> list[Receipt]:
        """On rank 0: those whose results are right, unless their sources have changed."""
        return [receipt for receipt in self._receipts() if receipt.settings == self._settings_digest]

    def _receipts(self) -> list[Receipt]:
        """On rank 0: all that killed jobs have left."""
        return [Receipt(**row) for row in self._journal.rows()] if self._journal else []

    def _keep_journal_in(self, folder: PathLike | None) -> None:
        """On every rank: reserve a folder that the user has named for the journal."""
        if folder is not None:
            self._journal = journal = Journal(user_path(folder), "receipts")
            run_once(lambda: self._reservation.lock(journal.folder / journal.name))

    def _resume(self) -> dict[InputFile, T]:
        if self._journal is None:
            return {}
        self._settings_digest = run_once(lambda: digest([self._model_settings(), self._settings()]))
        return run_once(self._recorded_results)

    def _recorded_results(self) -> dict[InputFile, T]:
        receipts = self._valid_receipts()
        names = {receipt.name for receipt in receipts}
        by_source: dict[str | None, Receipt] = {
            receipt.source: receipt for receipt in receipts if receipt.source
        }
        results = {
            file: self._unpack(file, from_text(receipt.result))
            for file in self.files
            if digest(file.name) in names and (receipt := by_source.get(self._source_digest(file)))
        }
        if results:
            logger.info("Resuming: %d of %d files are done.", len(results), len(self.files))
        return results

    def _receipt(self, file: InputFile) -> Receipt:
        """Taken before the file is read, so that a change meanwhile leaves its result stale."""
        source = self._source_digest(file) if self._journal else None
        return Receipt(digest(file.name), source, self._settings_digest)

    def _record(self, receipt: Receipt, result: T) -> None:
        if self._journal:
            self._journal.append(receipt._replace(result=to_text(self._pack(result)))._asdict(), world_rank())

    def _source_digest(self, file: InputFile) -> str | None:
        try:
            return digest([_state(source) for source in self._sources(file)])
        except UserError:  # processing it reports why
            return None

    def _model_settings(self) -> object:
        if self._replica is None:
            return None
        vae = self.vae
        return {
            **model_facts(vae),
            "architecture": vae.architecture,
            "types": [vae.dtype, *sorted({str(weight.dtype) for weight in vae.parameters()})],
            "tiles": vae.plan.tiles if vae.plan else None,
            "timesteps": [self.timestep, vae.decoder.timestep] if takes_timestep(vae.decoder) else None,
        }


def reading_settings(read: ReadOptions) -> dict[str, Any]:
    """The options that decide which frames are read."""
    return asdict(read) | {"timeout": None}


def digest(value: object) -> str:
    """Stands for a value where it only has to be recognised. What is not JSON counts by its text."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def to_text(value: object) -> str:
    """A value with tensors, to be put in JSON."""
    data = io.BytesIO()
    torch.save(value, data)
    return base64.b64encode(zlib.compress(data.getvalue())).decode()


def from_text(text: str) -> Any:
    """Undo `to_text`. No code in the text runs, so a value that needs some raises `UnpicklingError`."""
    return torch.load(io.BytesIO(zlib.decompress(base64.b64decode(text))), weights_only=True)


def _state(file: InputFile) -> list[object]:
    state = SourceInfo.of(file.path, file.name)
    return [real_path(on_disk(file.path)), file.name, file.span, file.caption, state.bytes, state.modified_ns]
