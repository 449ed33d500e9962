"""Sharing files among the ranks of a job, and collecting what became of each."""

import logging
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, TypeVar

import torch
from tqdm import tqdm

from sgm.data.inputs import InputFile
from sgm.errors import UserError
from sgm.inference.replica import Replica, StreamingVAE
from sgm.parallel import distributed
from sgm.parallel.distributed import ProcessGroup

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A replica with short files waits for one with long files, however long that takes. A rank that dies closes
# its connections, which ends the wait with an error.
_NO_TIMEOUT = timedelta(days=365)
_groups: weakref.WeakKeyDictionary[ProcessGroup, ProcessGroup | None] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class FileResults(Generic[T]):
    """What became of each file, in the order of the input."""

    done: dict[InputFile, T]
    failed: dict[InputFile, str]  # the reason

    def failure_records(self) -> list[dict[str, str]]:
        """The failures as manifests and evaluations list them."""
        return [{"source": file.name, "reason": reason} for file, reason in self.failed.items()]


@torch.no_grad()
def map_files(
    vae: StreamingVAE,
    files: Sequence[InputFile],
    work: Callable[[Replica, InputFile], T],
    progress: bool = False,
) -> FileResults[T]:
    """Call `work` once for each file, sharing the files among the job's replicas. Every rank must call it.

    Args:
        vae: The model, which must be the same on every rank. Its plan says which ranks form a replica.
        files: From `list_videos` or `list_latents`. Every rank passes the same ones.
        work: Runs on a replica's leader, without gradients. It runs the model through the `Replica` that it
            is given, and returns something that pickles.
        progress: Show a progress bar.

    Returns:
        The results of all files, on every rank. A file fails if `work` raises `UserError` or runs out of GPU
        memory. The failure of a file that the user named alone is raised instead.

    Example:
        >>> def peak(replica, file):
        ...     with replica.encode([read_video(file.path)[0][None]]) as moments:
        ...         return max(chunk.abs().max().item() for chunk in moments)
        >>> map_files(vae, list_videos("clips"), peak).done
    """
    _require_same_model(vae)
    replica = Replica(vae)
    grid = replica.grid
    if len(files) == 1 and grid.replicas > 1:
        ranks = distributed.world_size()
        logger.warning(
            "There is one video, so %d of %d ranks are idle replicas. To share it, use a plan that covers "
            "them all, such as plan.time=%d.",
            *(ranks - grid.size, ranks, ranks),
        )
    # Dealt out largest first, the replicas' shares take about as long as each other.
    mine = run_once(lambda: sorted(files, key=_size, reverse=True))[grid.replica :: grid.replicas]
    outcomes: dict[InputFile, T | UserError] = {}
    if replica.is_leader:
        shown = progress and grid.replica == 0 and mine and not mine[0].alone
        label = "Files" if grid.replicas == 1 else f"Files of replica 1/{grid.replicas}"
        for file in tqdm(mine, label, unit="file", disable=not shown):
            outcomes[file] = _attempt(work, replica, file)
        replica.release()
    else:
        replica.follow()
    for of_rank in _gather(outcomes):
        outcomes |= of_rank

    results = FileResults[T]({}, {})
    for file in files:
        if not isinstance(outcome := outcomes[file], UserError):
            results.done[file] = outcome
        elif file.alone:
            raise outcome
        else:
            results.failed[file] = str(outcome)
    return results


def frame_bar(file: InputFile, total: int | None, progress: bool) -> tqdm:
    """Progress through one video. For one of many, it shows only on a terminal, and is cleared afterwards."""
    hidden = True if not (progress and distributed.is_first_rank()) else (False if file.alone else None)
    return tqdm(desc=file.name, total=total, unit="frame", leave=file.alone, disable=hidden)


def run_once(function: Callable[[], T]) -> T:
    """Call `function` on rank 0. Every rank waits without a time limit for its result or `UserError`."""
    return distributed.on_first_rank(function, _group_without_timeout())


def require_same(values: Mapping[str, object]) -> None:
    """Raise `UserError` on every rank unless all pass equal values. The message names the key."""
    first, *others = _gather(values)
    for rank, theirs in enumerate(others, start=1):
        for name, value in first.items():
            if theirs[name] != value:
                raise UserError(
                    f"The ranks differ in {name}: {value} on rank 0, and {theirs[name]} on rank {rank}. "
                    "Run the same command, with the same model, on every machine."
                )


def weights_checksum(state_dict: Mapping[str, Any]) -> str:
    """The CRC-32 of the tensors' bytes, as eight hex digits."""
    checksum = 0
    for weight in state_dict.values():
        checksum = zlib.crc32(weight.cpu().flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _require_same_model(vae: StreamingVAE) -> None:
    """One machine may hold a stale copy of the model."""
    if distributed.world_size() > 1:
        require_same(
            {
                "the checksum of the model's weights": weights_checksum(vae.state_dict()),
                "the model's norm window": vae.norm_window,
                "the model's latent scale": vae.latent_scale,
            }
        )


def _attempt(work: Callable[[Replica, InputFile], T], replica: Replica, file: InputFile) -> T | UserError:
    try:
        return work(replica, file)
    except UserError as error:
        reason = str(error)
    except torch.OutOfMemoryError:
        if replica.grid.size > 1:  # the other ranks are in the middle of a collective
            raise
        reason = f"The device ran out of memory on {file.path}. Set plan.memory."
    if not file.alone:
        logger.warning("Skipped %s: %s", file.name, reason)
    return UserError(reason)  # a new one, since the traceback's frames hold tensors


def _size(file: InputFile) -> int:
    try:
        return file.path.stat().st_size
    except OSError:  # reading it reports why
        return 0


def _gather(value: T) -> list[T]:
    group = _group_without_timeout()
    return [value] if group is None else distributed.all_gather_object(value, group)


def _group_without_timeout() -> ProcessGroup | None:
    """All the job's ranks, or None if there is only one. The group is made on first use."""
    if (world := distributed.world_state().group) is None:
        return None
    if world not in _groups:
        _groups[world] = distributed.new_host_group(_NO_TIMEOUT)
    return _groups[world]
