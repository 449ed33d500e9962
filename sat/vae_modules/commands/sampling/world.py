"""Messages between all the ranks of a job, replicas included."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from sgm.errors import UserError

T = TypeVar("T")

# A replica with short files waits for one with long files, for as long as that takes. A rank that dies
# closes its connections, which ends the wait with an error.
_PATIENCE = timedelta(days=365)


class World:
    def __init__(self) -> None:
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None

    def once(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or raises its UserError."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except UserError as error:
                outcome = [error]
        if self._group is not None:
            dist.broadcast_object_list(outcome, src=0, group=self._group)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def collect(self, items: list[T]) -> list[T]:
        """The items of all ranks on rank 0, and none on the others."""
        if self._group is None:
            return items
        lists: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(items, lists, dst=0, group=self._group)
        return [item for of_rank in lists or [] for item in of_rank]
