"""Running out of memory is not the end: other programs can take what was free when a call was planned.

Only a rank that is alone can start again. One of several has left the others waiting for its messages.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from sgm.inference.calls import Call
from sgm.inference.memory import estimate
from sgm.inference.open_calls import OpenCall
from sgm.inference.schedule import OverBudgetError, schedule_of
from sgm.inference.workload import Schedule
from sgm.parallel.plan import format_bytes
from sgm.parallel.region import Scale

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SHRINK = 0.75  # of the estimate that proved too much
_KEPT_LATENTS = 64  # of a decoder's stream, which can start again for as long as it has them all


@dataclass
class _Attempt:
    ceiling: int | None = None  # the most that its calls may plan for
    planned: Callable[[], int] | None = None  # the estimate of the last one


_attempts: ContextVar[tuple[_Attempt, ...]] = ContextVar("attempts", default=())  # the outermost first


def plan_call(call: Call, budget: int | None) -> tuple[Schedule, int | None]:
    """A call's schedule, and the budget that it has after any attempts that ran out."""
    attempts = _attempts.get()
    limits = [limit for limit in (budget, *(attempt.ceiling for attempt in attempts)) if limit is not None]
    budget = min(limits, default=None)
    schedule = schedule_of(call, budget)
    for attempt in attempts:
        attempt.planned = partial(_peak, call, schedule)
    return schedule, budget


def within_less_if_need_be(work: Callable[[], T]) -> T:
    """Call `work`, and again each time that the device runs out, with its calls planned within less.

    Raises:
        torch.OutOfMemoryError: If no schedule needs less.
    """
    attempt = _Attempt()
    while True:
        try:
            with _trying(attempt):
                return work()
        except torch.OutOfMemoryError:
            if attempt.planned is None:
                raise
        # Outside the handler, whose traceback holds the tensors.
        attempt = _smaller(attempt.planned())


class RecoveringStream:
    """An open call's `outputs`, which start again from the first piece if the device runs out.

    Only latents are small enough to keep for that, so an encoder recovers on its first piece alone.

    Args:
        reopen: Opens a call that has been checked.
    """

    def __init__(self, opened: OpenCall, reopen: Callable[[Call], OpenCall]) -> None:
        self.opened = opened
        self._reopen = reopen
        self._fed: list[Tensor] | None = [] if opened.call.grid.size == 1 else None
        self._given = 0  # frames

    def outputs(self, x: Tensor, last: bool) -> Iterator[Tensor]:
        """Those that have frames, and that were not given before."""
        pieces = [x]
        done = self._given
        while True:
            try:
                for piece in pieces:
                    for y in self.opened.outputs(piece, last and piece is x):
                        done += y.shape[2]
                        if (new := done - self._given) > 0:
                            self._given = done
                            yield y if new == y.shape[2] else y[:, :, -new:].contiguous()
                break
            except torch.OutOfMemoryError:
                if self._fed is None or self.opened.has_graph:
                    raise
            self._start_again()
            pieces = [*self._fed, x]
            done = 0
        is_small = self.opened.call.network.in_scale == Scale() and self.opened.position <= _KEPT_LATENTS
        self._fed = [*self._fed, x.detach().clone()] if self._fed is not None and is_small else None

    def _start_again(self) -> None:
        call = self.opened.call
        attempt = _smaller(_peak(call, self.opened.schedule))
        del self.opened  # before the free memory is read
        with _trying(attempt):
            self.opened = self._reopen(call)


@contextmanager
def _trying(attempt: _Attempt) -> Iterator[None]:
    token = _attempts.set((*_attempts.get(), attempt))
    try:
        yield
    except OverBudgetError as refusal:
        if attempt.ceiling is None:
            raise
        raise torch.OutOfMemoryError(f"The device ran out of memory, also within less. {refusal}") from None
    finally:
        _attempts.reset(token)


def _smaller(peak: int) -> _Attempt:
    ceiling = int(_SHRINK * peak)
    logger.info("The device ran out of memory. Starting again within %s.", format_bytes(ceiling))
    return _Attempt(ceiling)


def _peak(call: Call, schedule: Schedule) -> int:
    return estimate(call.own_work, schedule, call.plan).device
