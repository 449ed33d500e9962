"""All the ranks of a job, whatever their replicas. They wait for each other here without a time limit."""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from tqdm import tqdm

from sgm.errors import UserError
from sgm.parallel import distributed
from sgm.parallel.distributed import ProcessGroup

T = TypeVar("T")
Item = TypeVar("Item")

QUIET_SECONDS = 2  # before a progress bar shows for work that is usually quick

# A replica with short files waits for one with long files, however long that takes. A rank that dies closes
# its connections, which ends the wait with an error.
_NO_TIMEOUT = timedelta(days=365)
_groups: weakref.WeakKeyDictionary[ProcessGroup, ProcessGroup | None] = weakref.WeakKeyDictionary()


def run_once(function: Callable[[], T]) -> T:
    """Call `function` on rank 0. Every rank gets its result, or its `UserError`."""
    return distributed.on_first_rank(function, _group())


def gather_from_all(value: T) -> list[T]:
    """Every rank's value, in rank order."""
    group = _group()
    return [value] if group is None else distributed.all_gather_object(value, group)


def map_on_ranks(work: Callable[[Item], T], items: Sequence[Item], label: str, progress: bool) -> list[T]:
    """Share work that needs no model among all ranks. Each gets every result, or the first `UserError`."""
    rank = distributed.world_rank()
    ranks = distributed.world_size()
    mine = tqdm(items[rank::ranks], label, unit="file", delay=QUIET_SECONDS, disable=rank > 0 or not progress)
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


def _group() -> ProcessGroup | None:
    """None if there is only one rank. The group is made on first use."""
    if (world := distributed.world_state().group) is None:
        return None
    if world not in _groups:
        _groups[world] = distributed.new_host_group(_NO_TIMEOUT)
    return _groups[world]
