"""Ranks that run out of memory together, so that all of them can start again.

A rank that fails alone leaves the others waiting for its next message, and a message cannot be taken back.
So before each one the ranks ask whether any has failed, and one that has answers in place of sending.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sgm.errors import UserError
from sgm.parallel import distributed
from sgm.parallel.grid import Grid


class SharedOutOfMemoryError(torch.OutOfMemoryError):
    """Raised on every rank of a grid at the same message, with none in flight."""


@contextmanager
def running_out_together(grid: Grid, device: torch.device) -> Iterator[None]:
    """If any rank runs out of memory inside, all raise `SharedOutOfMemoryError`. Every rank enters it.

    Each of the grid's messages costs one more round between the hosts.
    """
    group = grid.group
    if group is None:
        yield
        return
    host = torch.device("cpu")
    grid.connect(device)
    # Made now, since it may have to be on the device that runs out.
    failures = torch.zeros(1, dtype=torch.int64, device=grid.wire(host))

    def answer(has_failed: bool = False) -> None:
        with distributed.watching(None):
            distributed.all_reduce(failures.fill_(has_failed), group)
        if failures.item():
            watcher.wait()
            raise SharedOutOfMemoryError("A rank that shares this clip ran out of memory.")

    watcher = distributed.Watcher(group, answer)
    try:
        with distributed.watching(watcher):
            yield
    except SharedOutOfMemoryError:
        raise
    except torch.OutOfMemoryError:
        answer(has_failed=True)
    except UserError:  # a rank that ran out before it reached this refusal is waiting for an answer
        answer()
        raise
    answer()
