"""A call in progress: a stream for each micro-batch, with the backend and the store that they share."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.backward import run_with_backward_by_chunks
from sgm.inference.budgets import store_for
from sgm.inference.calls import HORIZON, Call, Options, check_continues, check_input, tracks_gradients
from sgm.inference.memory import estimate
from sgm.inference.microbatch import Batch, gather, scatter
from sgm.inference.own_tile_streams import OwnTileStream
from sgm.inference.schedule import schedule_of
from sgm.inference.streams import Stream, TiledStream, backend_for
from sgm.inference.striped_streams import StripedStream
from sgm.inference.workload import Schedule
from sgm.parallel.agreement import check_agreement
from sgm.parallel.eager import eager
from sgm.parallel.grid import BackwardClaim
from sgm.parallel.plan import format_bytes
from sgm.parallel.roll_call import running_out_together
from sgm.volumes.boxes import ceil_div
from sgm.volumes.spill import Spill


class OpenCall:
    """Runs a call by a schedule: once on a `whole` clip, or on a stream's pieces. Every rank takes part.

    Args:
        budget: What the schedule was chosen within. A stream whose history grows chooses again.
    """

    def __init__(self, call: Call, schedule: Schedule, budget: int | None = None) -> None:
        self.call = call
        self.is_midway = False  # whether a piece has passed its checks, and has not yet given all its output
        self._budget = budget
        self._backend = backend_for(call.network, call.plan, schedule)
        # From the first piece that needs gradients, since the history passes them on.
        self._claim: BackwardClaim | None = None
        kind: Callable[..., Stream] = TiledStream if call.plan.tiles else Stream
        if call.network.tiles:
            kind = OwnTileStream
        elif (layout := call.work.layouts(schedule.stripes)[call.place]) is not None:
            kind = partial(StripedStream, layout=layout)
        spill = _spill(call, schedule)
        self._streams = [
            kind(
                call.network,
                call.grid,
                call.plan,
                schedule,
                self._backend,
                spill,
                call.conditions.of_clips(clips),
                call.framing,
            )
            for clips in _micro_batches(call.shape[0], schedule.micro_batch)
        ]

    @property
    def schedule(self) -> Schedule:
        """That of its next chunk."""
        return self._streams[0].schedule

    @property
    def has_graph(self) -> bool:
        """Whether any piece has needed gradients."""
        return self._claim is not None

    @property
    def has_store(self) -> bool:
        """Whether it has opened a store to spill to."""
        return self._streams[0].spill is not None

    @property
    def position(self) -> int:
        """The latents that it has been given."""
        return self._streams[0].position

    @property
    def next_frames(self) -> int | None:
        """How many frames of input the next chunk takes. None for all of them."""
        return self._streams[0].next_frames

    @property
    def owes_frames(self) -> bool:
        """Whether its output is behind its input, as that of a network which looks ahead is."""
        return self._streams[0].owes_frames

    def whole(self, x: Tensor) -> Tensor:
        """The output for a whole clip. Each micro-batch is finished before the next begins."""
        outputs = []
        with closing(self._backend), self._roll_call():
            for stream, part in self._split(x):
                if stream.schedule.backward_by_chunks and not self.call.network.tiles:
                    outputs.append(run_with_backward_by_chunks(stream, part))
                else:
                    outputs.append(stream.feed(part, last=True))
            return _joined(*outputs)

    def outputs(
        self, x: Tensor, last: bool, options: Options | None = None, at_once: bool = False
    ) -> Iterator[Tensor]:
        """The output for a stream's next frames. Unless they are the `last`, they must end a norm window.

        It comes a chunk at a time, so that a stream that is late catches up within its budget.

        Args:
            options: The ranks must agree on them.
            at_once: As in `Stream.outputs`.
        """
        grid = self.call.grid
        with grid.turn():
            chunks = self._start(x, last, options, at_once)
            self.is_midway = True
            y = self._next(chunks)
        while y is not None:
            yield y
            with grid.turn():
                if last or self.schedule.stripes:  # only then may a stream's piece give several chunks
                    check_agreement(grid, self.call.work.device, {"the call": "the rest of a stream"})
                y = self._next(chunks)
        self.is_midway = False
        if last:
            self._backend.close()

    def fork(self) -> Self:
        """An independent call in the same state. Neither changes the tensors that they share."""
        twin = copy.copy(self)
        twin._backend = self._backend.fork()
        twin._streams = [stream.fork(twin._backend) for stream in self._streams]
        return twin

    @eager
    def _start(self, x: Tensor, last: bool, options: Options | None, at_once: bool) -> Iterator[Tensor]:
        network = self.call.network
        with self.call.shared_refusal():
            if x.shape[2]:  # the end of a late stream has no frames
                check_input(network, x)
            check_continues(self.call.shape, x)
            if tracks_gradients(network, x):
                self._claim = self.call.grid.claim_backward()
        with self._gradient_mode():
            step = f"{'the last' if last else 'a'} chunk, after {self.position} latents"
            self.call.check_agreement(step, x, options, is_first=False)
            latents = self.position + self._streams[0].scale.latents(x.shape[2])
            self._make_room(latents)
            if torch.is_grad_enabled():
                self._check_graph_fits(latents)
            self._backend.drop_stale(network.parameters())  # the caller has run since the last piece
            return map(_joined, *(stream.outputs(part, last, at_once) for stream, part in self._split(x)))

    @eager
    def _next(self, chunks: Iterator[Tensor]) -> Tensor | None:
        with self._gradient_mode(), self._roll_call():
            y = next(chunks, None)
        return y if y is None or self._claim is None else self._claim.hold_in(y)

    def _roll_call(self) -> AbstractContextManager[None]:
        if self.call.grid.size == 1 or self.call.gradients or self.has_graph or not self._may_run_out:
            return nullcontext()
        return running_out_together(self.call.grid, self.call.work.device)

    @cached_property
    def _may_run_out(self) -> bool:
        """Roll calls would slow down the quick calls, which have memory to spare."""
        call = self.call
        if self._budget is None:
            return False
        return call.work.grows or 2 * estimate(call.own_work, self.schedule, call.plan).device > self._budget

    def _gradient_mode(self) -> AbstractContextManager[None]:
        return torch.set_grad_enabled(torch.is_grad_enabled() and self.has_graph)

    def _split(self, x: Tensor) -> Iterator[tuple[Stream, Tensor]]:
        parts = (batch.tensor for batch in scatter(x, chunks=len(self._streams)))
        return zip(self._streams, parts, strict=True)

    def _check_graph_fits(self, latents: int) -> None:
        """Refuse a piece with which the graph would outgrow the budget. The history keeps it alive."""
        plan = self.call.plan
        if isinstance(self._streams[0], StripedStream):
            raise UserError(
                "This stream began without gradients, and runs in stripes, which have none. To sample, run "
                "all of it under torch.no_grad(). For gradients, pass the whole clip to encode or decode."
            )
        if self._budget is None:
            return
        work = replace(self.call.work, latents=latents, gradients=True)
        if (needed := estimate(work, replace(self.schedule, stripes=None), plan).device) > self._budget:
            limit = "plan.memory" if plan.memory else "the free memory"
            raise UserError(
                f"A stream with gradients keeps all its activations: {format_bytes(needed)} by latent "
                f"{latents}, and {limit} is {format_bytes(self._budget)}. To sample, run it under "
                "torch.no_grad(). For gradients, pass the whole clip to encode or decode."
            )

    def _make_room(self, latents: int) -> None:
        """Choose the schedule again, once the history would outgrow what it was chosen for."""
        call = self.call
        first = self._streams[0]
        if latents <= call.horizon or call.plan.tiles or not call.work.grows:
            return
        call = replace(call, horizon=latents + HORIZON)
        plan = replace(call.plan, micro_batch=self.schedule.micro_batch)
        pinned = replace(call, plan=plan, striped=self.schedule.stripes is not None)
        schedule = schedule_of(pinned, self._budget)
        spill = _spill(call, schedule, first.spill)
        if not schedule.keep_layouts:
            self._backend.close()
        self.call = call
        for stream in self._streams:
            stream.reschedule(schedule, spill)


def _spill(call: Call, schedule: Schedule, earlier: Spill | None = None) -> Spill | None:
    if not schedule.spills:
        return earlier
    store = store_for(call, schedule) if earlier is None else earlier.store
    return Spill(store, schedule.resident_history or 0, schedule.min_stage_size)


def _micro_batches(batch: int, most: int) -> list[range]:
    """The clips of each, as `scatter` cuts them."""
    count = max(1, ceil_div(batch, most))
    size = ceil_div(batch, count)
    return [range(batch)[index * size : (index + 1) * size] for index in range(count)]


def _joined(*parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else gather([*map(Batch, parts)])
