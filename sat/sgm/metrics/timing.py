"""Timing one stage of a pipeline of iterators."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


class Stopwatch:
    """Adds up wall time. It waits for a GPU at both ends, so that queued work counts where it was queued.

    Attributes:
        seconds: The time so far.
    """

    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0
        self._device = device

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count the time of a block."""
        began = self._now()
        yield
        self.seconds += self._now() - began

    def each(self, items: Iterable[T]) -> Iterator[T]:
        """Yield the items, none of which may be None, and count the time that it takes to make them."""
        remaining = iter(items)
        while True:
            with self.running():
                item = next(remaining, None)
            if item is None:
                return
            yield item

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
