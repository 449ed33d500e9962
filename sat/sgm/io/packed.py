"""A list of millions of small records that loader workers can share."""

import pickle
from array import array
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class PackedList(Generic[T]):
    """Keeps its items pickled in one buffer, and unpickles one at each access.

    Python objects take several times the memory, and their reference counts make each forked worker copy it.
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._data = bytearray()
        self._ends = array("q", [0])
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        self._data += pickle.dumps(item)
        self._ends.append(len(self._data))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> T:
        index = range(len(self))[index]
        return pickle.loads(self._data[self._ends[index] : self._ends[index + 1]])
