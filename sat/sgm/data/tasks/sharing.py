"""Sharing files among the ranks of a job, and collecting what became of each."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from tqdm import tqdm

from sgm.data.latents.names import private_name
from sgm.data.sources.inputs import InputFile
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.replica import Replica
from sgm.io.archives import file_size
from sgm.io.digests import weights_digest
from sgm.io.privacy import folder_within, without_folders
from sgm.parallel import distributed
from sgm.parallel.agreement import check_job_agreement
from sgm.parallel.world import gather_from_all, run_once

logger = logging.getLogger(__name__)

T = TypeVar("T")
Item = TypeVar("Item")

_QUIET_SECONDS = 2  # before a bar shows for work that is usually quick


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


class Outcomes(Generic[T]):
    """Collects what becomes of one rank's files, and counts them on a progress bar."""

    def __init__(self, bar: tqdm) -> None:
        self._bar = bar
        self._results = FileResults[T]({}, {})

    def finish(self, file: InputFile, result: T) -> None:
        """Record a file's result, which must pickle."""
        self._results.done[file] = result
        self._bar.update()

    def fail(self, file: InputFile, error: UserError) -> None:
        """Record why a file failed. Its first reason counts."""
        if not self.has_failed(file):
            self._results.failed[file] = str(error)  # only the text, since a traceback's frames hold tensors
            self._bar.update()
            if not file.alone:
                logger.warning("Skipped %s: %s", file.name, error)

    def has_failed(self, file: InputFile) -> bool:
        return file in self._results.failed

    def attempt(self, file: InputFile, work: Callable[[InputFile], T]) -> None:
        """Record the result of `work`, or its `UserError`."""
        try:
            self.finish(file, work(file))
        except UserError as error:
            self.fail(file, error)

    def gather(self, files: Sequence[InputFile]) -> FileResults[T]:
        """Join all ranks' outcomes. The failure of a file that the user named alone is raised."""
        self._bar.close()
        of_ranks = gather_from_all(self._results)
        done = {file: result for results in of_ranks for file, result in results.done.items()}
        failed = {file: reason for results in of_ranks for file, reason in results.failed.items()}
        for file, reason in failed.items():
            if file.alone:
                raise UserError(reason)
        in_order = {file: failed[file] for file in files if file in failed}
        return FileResults({file: done[file] for file in files if file not in failed}, in_order)


def map_files(
    vae: Autoencoder,
    files: Sequence[InputFile],
    work: Callable[[Replica, InputFile], T],
    progress: bool = False,
    timestep: float | None = None,
) -> FileResults[T]:
    """Call `work` once for each file, sharing the files among the job's replicas. Every rank must call it.

    Args:
        vae: The model, which must be the same on every rank. Its plan says which ranks form a replica.
        files: From `list_videos` or `list_latents`. Every rank passes the same ones.
        work: Runs on a replica's leader, without gradients. It runs the model through the `Replica` that it
            is given, and returns something that pickles.
        progress: Show a progress bar.
        timestep: For a decoder that takes one, in place of its own.

    Returns:
        The results of all files, on every rank. A file fails if `work` raises `UserError` or runs out of GPU
        memory. The failure of a file that the user named alone is raised instead.

    Example:
        >>> def peak(replica, file):
        ...     with replica.encode([read_video(file.path)[0][None]]) as moments:
        ...         return max(chunk.abs().max().item() for chunk in moments)
        >>> map_files(vae, list_videos("clips"), peak).done
    """

    def one_by_one(replica: Replica, mine: list[InputFile], outcomes: Outcomes[T]) -> None:
        def run(file: InputFile) -> T:
            with out_of_memory_as_user_error(replica, file):
                return work(replica, file)

        for file in mine:
            outcomes.attempt(file, run)

    return map_shares(vae, files, one_by_one, progress, timestep)


@torch.no_grad()
def map_shares(
    vae: Autoencoder,
    files: Sequence[InputFile],
    work: Callable[[Replica, list[InputFile], Outcomes[T]], None],
    progress: bool = False,
    timestep: float | None = None,
) -> FileResults[T]:
    """As `map_files`, but `work` gets all of a replica's files at once, and records each one's outcome."""
    require_same_model(vae)
    replica = Replica(vae, timestep)
    grid = replica.grid
    if len(files) == 1 and grid.replicas > 1:
        ranks = distributed.world_size()
        logger.warning(
            "There is one video, so %d of %d ranks are idle replicas. To share it, use a plan that covers "
            "them all, such as plan.time=%d.",
            *(ranks - grid.size, ranks, ranks),
        )
    mine, outcomes = deal_files(files, grid.replica, grid.replicas, progress)
    if replica.is_leader:
        work(replica, mine, outcomes)
        replica.release()
    else:
        replica.follow()
    return outcomes.gather(files)


def deal_files(
    files: Sequence[InputFile], share: int, shares: int, progress: bool
) -> tuple[list[InputFile], Outcomes[Any]]:
    """One of several shares of the files, and a record for their outcomes. Every rank must call it."""
    # Dealt out largest first, the shares take about as long as each other.
    order = run_once(lambda: sorted(range(len(files)), key=lambda index: _size(files[index]), reverse=True))
    mine = [files[index] for index in order[share::shares]]
    shown = progress and distributed.is_first_rank() and mine and not mine[0].alone
    label = "Files" if shares == 1 else f"Files of replica 1/{shares}"
    # Batches finish in bursts, so the rate and the time left come from the whole run.
    outcomes = Outcomes[Any](tqdm(desc=label, total=len(mine), unit="file", smoothing=0, disable=not shown))
    for file in mine:
        if file.problem:
            outcomes.fail(file, UserError(file.problem))
    return [file for file in mine if not file.problem], outcomes


def map_on_ranks(work: Callable[[Item], T], items: Sequence[Item], label: str, progress: bool) -> list[T]:
    """Share work that needs no model among all ranks. Each gets every result, or the first `UserError`."""
    rank, ranks = distributed.world_rank(), distributed.world_size()
    mine = tqdm(
        items[rank::ranks], label, unit="file", delay=_QUIET_SECONDS, disable=rank > 0 or not progress
    )
    outcome: list[T] | UserError
    try:
        outcome = [work(item) for item in mine]
    except UserError as error:
        outcome = error
    results: list[Any] = [None] * len(items)
    for other, theirs in enumerate(gather_from_all(outcome)):
        if isinstance(theirs, UserError):
            raise theirs
        results[other::ranks] = theirs
    return results


@contextmanager
def out_of_memory_as_user_error(replica: Replica, file: InputFile) -> Iterator[None]:
    """Make running out of GPU memory a failure of this file, where the job can go on after it."""
    try:
        yield
    except torch.OutOfMemoryError:
        if replica.grid.size > 1:  # the other ranks are in the middle of a collective
            raise
        raise UserError(f"The device ran out of memory on {file.path}. Set plan.memory.") from None


def frame_bar(file: InputFile, total: int | None, progress: bool) -> tqdm:
    """Progress through one video. For one of many, it shows only on a terminal, and only if it takes long."""
    hidden = True if not (progress and distributed.is_first_rank()) else (False if file.alone else None)
    delay = 0 if file.alone else _QUIET_SECONDS
    return tqdm(desc=file.name, total=total, unit="frame", leave=file.alone, delay=delay, disable=hidden)


def require_same_model(vae: Autoencoder) -> None:
    """Raise `UserError` on every rank unless all have the same model. One machine may hold a stale copy."""
    if distributed.world_size() > 1:
        facts = {
            "the checksum of the model's weights": weights_digest(vae.state_dict()),
            "the model's norm window": vae.norm_window,
            "the model's latent scale": vae.latent_scale,
        }
        check_job_agreement(facts, vae.runner.effective_plan, vae.device)


def _size(file: InputFile) -> int:
    try:
        return file_size(file.path)
    except OSError:  # reading it reports why
        return 0
