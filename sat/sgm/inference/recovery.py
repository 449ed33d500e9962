"""Running out of memory is not the end: other programs can take what was free when a call was planned.

Ranks that share a clip start again only if a roll call has stopped them all at the same message.
"""

import copy
import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

import torch
from torch import Tensor

from sgm.inference.calls import Call, Options
from sgm.inference.memory import estimate
from sgm.inference.open_calls import OpenCall
from sgm.inference.schedule import OverBudgetError, schedule_of
from sgm.inference.streams import join_in_time
from sgm.inference.workload import Schedule
from sgm.parallel.agreement import check_agreement
from sgm.parallel.grid import Grid
from sgm.parallel.plan import format_bytes
from sgm.parallel.region import Scale
from sgm.parallel.roll_call import SharedOutOfMemoryError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SHRINK = 0.75  # of the estimate that proved too much
_KEPT_LATENTS = 64  # of a decoder's stream, which can start again for as long as it has them all


@dataclass
class _Attempt:
    too_much: int | None = None  # the estimate with which the attempt before it ran out
    planned: Callable[[], int] | None = None  # the estimate of its last call


_attempts: ContextVar[tuple[_Attempt, ...]] = ContextVar("attempts", default=())  # the outermost first


def ceiling() -> int | None:
    """The least estimate with which an attempt at this thread's work has run out."""
    return min(
        (attempt.too_much for attempt in _attempts.get() if attempt.too_much is not None), default=None
    )


def below(too_much: int | None) -> AbstractContextManager[None]:
    """Plan the calls inside as a rank with this `ceiling` does."""
    return _trying(_Attempt(too_much))


def shared_by(grid: Grid) -> type[torch.OutOfMemoryError]:
    """The kind of running out that every rank of `grid` has raised."""
    return torch.OutOfMemoryError if grid.size == 1 else SharedOutOfMemoryError


def plan_call(call: Call, budget: int | None) -> tuple[Schedule, int | None]:
    """A call's schedule, and the budget that it has after any attempts that ran out."""
    if (too_much := ceiling()) is not None:
        schedule, budget = _plan_below(too_much, call, budget)
    else:
        schedule = schedule_of(call, budget)
    for attempt in _attempts.get():
        attempt.planned = partial(_peak, call, schedule)
    return schedule, budget


def _plan_below(too_much: int, call: Call, budget: int | None) -> tuple[Schedule, int]:
    """Within a good deal less, or failing that, within the least that will do."""
    most = too_much - 1 if budget is None else min(too_much - 1, budget)
    budget = min(most, int(_SHRINK * too_much))
    try:
        return schedule_of(call, budget), budget
    except OverBudgetError as refusal:
        if refusal.least > most:
            raise
        return schedule_of(call, refusal.least), refusal.least


def within_less_if_need_be(work: Callable[[], T], grid: Grid, rewind: Callable[[], None] = lambda: None) -> T:
    """Call `work`, and again each time that the device runs out, with its calls planned within less.

    Args:
        grid: The ranks that take part in its calls.
        rewind: Undoes what a failed attempt has changed.

    Raises:
        torch.OutOfMemoryError: If no schedule needs less.
    """
    attempt = _Attempt()
    while True:
        try:
            with _trying(attempt):
                return work()
        except shared_by(grid):
            if attempt.planned is None:
                raise
        # Outside the handler, whose traceback holds the tensors.
        attempt = _smaller(attempt.planned())
        rewind()


class RecoveringStream:
    """An open call's `outputs`, which start again from the first piece if the device runs out.

    Only latents are small enough to keep for that, so an encoder recovers on its first piece alone.

    Args:
        reopen: Opens a call that has been checked.
    """

    def __init__(self, opened: OpenCall, reopen: Callable[[Call], OpenCall]) -> None:
        self.opened = opened
        self._reopen = reopen
        self._fed: list[Tensor] | None = []
        self._given = 0  # frames
        self._made = 0  # by the latest start, which may hold back frames that an earlier one gave
        self._is_catching_up = False

    @property
    def is_midway(self) -> bool:
        """Whether a piece has begun to run and has not ended. After an error, it then cannot go on."""
        return self._is_catching_up or self.opened.is_midway

    def feed(self, x: Tensor, last: bool, options: Options | None = None) -> Tensor:
        """All the output that the next frames determine. That of a network which looks ahead may be empty."""
        with self.opened.call.grid.turn():
            parts = list(self._outputs(x, last, options, at_once=True))
        return join_in_time([y for y in parts if y.shape[2]] or parts[:1])

    def fork(self) -> Self:
        """An independent stream in the same state."""
        twin = copy.copy(self)
        twin.opened = self.opened.fork()
        return twin

    def outputs(self, x: Tensor, last: bool) -> Iterator[Tensor]:
        """The output's next chunks, of which none is empty."""
        return (y for y in self._outputs(x, last, None, at_once=False) if y.shape[2])

    def _outputs(self, x: Tensor, last: bool, options: Options | None, at_once: bool) -> Iterator[Tensor]:
        """The open call's, without the frames that were given before."""
        pieces = [x]
        while True:
            try:
                for piece in pieces:
                    for y in self.opened.outputs(piece, last and piece is x, options, at_once):
                        old = self._given - self._made
                        self._made += y.shape[2]
                        self._given = max(self._given, self._made)
                        yield y[:, :, old:].contiguous() if old else y
                break
            except shared_by(self.opened.call.grid):
                if self._fed is None or self.opened.has_graph:
                    raise
            self._is_catching_up = True
            self._start_again()
            pieces = [*self._fed, x]
        self._is_catching_up = False
        is_small = self.opened.call.network.in_scale == Scale() and self.opened.position <= _KEPT_LATENTS
        self._fed = [*self._fed, x.detach().clone()] if self._fed is not None and is_small else None

    def _start_again(self) -> None:
        call = self.opened.call
        attempt = _smaller(_peak(call, self.opened.schedule))
        del self.opened  # before the free memory is read
        self._made = 0
        with call.grid.turn(), _trying(attempt):
            check_agreement(call.grid, call.work.device, {"the call": "a stream that starts again"})
            self.opened = self._reopen(call)


@contextmanager
def _trying(attempt: _Attempt) -> Iterator[None]:
    if attempt.too_much is not None:
        gc.collect()  # a traceback in a reference cycle would keep the failed attempt's tensors
    token = _attempts.set((*_attempts.get(), attempt))
    try:
        yield
    except OverBudgetError as refusal:
        if attempt.too_much is None:
            raise
        raise SharedOutOfMemoryError(f"The device ran out of memory, also within less. {refusal}") from None
    finally:
        _attempts.reset(token)


def _smaller(peak: int) -> _Attempt:
    logger.info("The device ran out of memory. Starting again within less than %s.", format_bytes(peak))
    return _Attempt(too_much=peak)


def _peak(call: Call, schedule: Schedule) -> int:
    return estimate(call.own_work, schedule, call.plan).device
