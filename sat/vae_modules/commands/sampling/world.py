"""Messages between all the ranks of a job, replicas included."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from sgm.errors import UserError
from sgm.parallel.groups import world_rank, world_size
from sgm.parallel.world import on_first_rank

T = TypeVar("T")

# A replica with short files waits for one with long files, for as long as that takes. A rank that dies
# closes its connections, which ends the wait with an error.
_PATIENCE = timedelta(days=365)


class World:
    def __init__(self) -> None:
        self.size, self.rank = world_size(), world_rank()
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None

    def once(self, action: Callable[[], T]) -> T:
        return on_first_rank(action, self._group)

    def require_same(self, values: Mapping[str, object]) -> None:
        """Raise on every rank unless all pass equal values."""
        if self._group is None:
            return
        of_ranks: list[Any] = [None] * self.size
        dist.all_gather_object(of_ranks, values, group=self._group)
        for rank, theirs in enumerate(of_ranks):
            for name, value in of_ranks[0].items():
                if theirs[name] != value:
                    raise UserError(
                        f"The ranks differ in {name}: {value} on rank 0, and {theirs[name]} on rank {rank}. "
                        "Run the same command, with the same model, on every machine."
                    )

    def collect(self, items: list[T]) -> list[T]:
        """The items of all ranks on rank 0, and none on the others."""
        if self._group is None:
            return items
        lists: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(items, lists, dst=0, group=self._group)
        return [item for of_rank in lists or [] for item in of_rank]
