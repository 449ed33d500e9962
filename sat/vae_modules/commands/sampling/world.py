"""Messages between all the ranks of a job, replicas included."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TypeVar

from sgm.errors import UserError
from sgm.parallel.distributed import (
    all_gather_object,
    gather_object,
    new_host_group,
    on_first_rank,
    world_rank,
    world_size,
)

T = TypeVar("T")

# A replica with short files waits for one with long files, for as long as that takes. A rank that dies
# closes its connections, which ends the wait with an error.
_PATIENCE = timedelta(days=365)


class World:
    def __init__(self) -> None:
        self.size, self.rank = world_size(), world_rank()
        self._group = new_host_group(_PATIENCE)

    def once(self, action: Callable[[], T]) -> T:
        return on_first_rank(action, self._group)

    def require_same(self, values: Mapping[str, object]) -> None:
        """Raise on every rank unless all pass equal values."""
        if self._group is None:
            return
        of_ranks = all_gather_object(values, self._group)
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
        return [item for of_rank in gather_object(items, self._group) for item in of_rank]
