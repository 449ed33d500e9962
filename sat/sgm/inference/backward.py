"""The backward pass by chunks, in device memory that does not grow with the clip's length.

The forward pass builds no graph, and keeps only the history at each chunk's start. The backward pass takes
the chunks from last to first. It runs one again with gradients, feeds it the gradients of its output and of
the history that it left, and hands the gradient of the history that it took to the chunk before.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import get_device_states, set_device_states

from sgm.inference.streams import Chunk, Stream, join_in_time
from sgm.inference.workload import keeps_head_input
from sgm.kernels.deferred import wide_dtype
from sgm.layers.network import Network, may_draw
from sgm.layers.twins import Twins
from sgm.volumes.history import History
from sgm.volumes.spill import Activation, Spilled, on_device
from sgm.volumes.volume import TensorVolume, as_volume


def run_with_backward_by_chunks(stream: Stream, x: Tensor) -> Tensor:
    """The output of a new `stream` for the whole clip `x`, with gradients for `x` and the parameters."""
    # Views, since autograd does not say whether a backward pass needs the gradient of a leaf.
    inputs = (tensor.view_as(tensor) for tensor in (x, *stream.network.parameters()))
    return _BackwardByChunks.apply(stream, *inputs)


@dataclass(frozen=True)
class _Start:
    """What it takes to run a chunk again."""

    chunk: Chunk
    past: dict[Hashable, Activation]
    random_state: Callable[[], AbstractContextManager[None]]
    head_input: Activation | None
    frames: int  # of its output


class _BackwardByChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Stream, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.stream = stream
        ctx.autocast = _current_autocast(weights[0].device)
        ctx.starts = []
        ctx.save_for_backward(x, *weights)
        # Every start is kept, so none may stay on the device.
        spill = stream.spill and replace(stream.spill, resident_history=0)
        past: dict[Hashable, Activation] = {}
        outputs = []
        slice_bytes = stream.schedule.slice_bytes
        draws = may_draw(stream.network)
        for chunk in stream.cut(x.shape[2], last=True):
            random_state = _current_random_state(weights[0]) if draws else nullcontext
            kept: list[Activation] | None = [] if keeps_head_input(stream.network) else None
            history = _FirstRunHistory(
                dict(past), None if chunk.is_last else {}, spill, kept=kept, slice_bytes=slice_bytes
            )
            with ctx.autocast():
                outputs.append(stream.run(x[:, :, chunk.frames], chunk, history))
            ctx.starts.append(
                _Start(chunk, past, random_state, kept[0] if kept else None, outputs[-1].shape[2])
            )
            past = history.future or {}
        return join_in_time(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stream = ctx.stream
        (x, *weights) = ctx.saved_tensors
        # The adaptive GAN weight asks for the last layer's gradient alone, which needs little of this pass.
        for_x, *for_weights = (
            node is not None and torch._C._will_engine_execute_node(node) for node, _ in ctx.next_functions
        )
        starts = list(ctx.starts)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.starts.clear()  # the caller may hold the loss, and so this node, through the next step

        # Stand-ins collect each chunk's gradients, out of sight of the hooks on the real parameters.
        stand_ins = [
            weight.detach().requires_grad_(wanted)
            for weight, wanted in zip(weights, for_weights, strict=True)
        ]
        twins = Twins(stream.network, zip(stream.network.parameters(), stand_ins, strict=True))
        network = twins.of(stream.network)
        conditions = replace(stream.conditions, noise=twins.of(stream.conditions.noise))
        stream = replace(stream, network=network, conditions=conditions)

        x_gradient = torch.empty_like(x) if for_x else None
        totals: list[Tensor | None] = [None] * len(weights)
        constant = frozenset() if for_x else _before_first_trained(network)
        head_only = not for_x and _trains_head_alone(network)
        history = _RerunHistory(
            spill=stream.spill, constant=constant, slice_bytes=stream.schedule.slice_bytes
        )
        while starts:
            start = starts.pop()
            chunk = start.chunk
            history = history.before(replace(start, past=twins.of(start.past)), head_only)
            part = x[:, :, chunk.frames].detach().requires_grad_(for_x)
            with torch.enable_grad(), ctx.autocast(), start.random_state():
                y = stream.run(part, chunk, history)
            history.backward(y, gradient.narrow(2, sum(each.frames for each in starts), start.frames))
            if x_gradient is not None and part.grad is not None:
                x_gradient[:, :, chunk.frames] = part.grad
            _accumulate(totals, stand_ins)
        return None, x_gradient, *totals


@dataclass(frozen=True)
class _FirstRunHistory(History):
    """The history of a chunk's first run. It adds a copy of the head's input to `kept`, if that is a list."""

    kept: list[Activation] | None = None
    slice_bytes: int = 0

    def head_input(self, compute: Callable[[], Activation]) -> Activation:
        x = compute()
        if self.kept is not None and self.spill is None:
            self.kept.append(as_volume(x).whole(self.slice_bytes))
        elif self.kept is not None and self.spill is not None:
            self.kept.append(
                Spilled.of(as_volume(x), self.spill.store, self.slice_bytes) if isinstance(x, Tensor) else x
            )
        return x


@dataclass(frozen=True)
class _RerunHistory(History):
    """The history of a chunk that runs again. Frames and their gradients come to the device as needed.

    `future` gets no frames, only a scalar for each layer, from which the backward pass must start too.
    """

    constant: frozenset[Hashable] = frozenset()  # the layers whose history needs no gradient
    slice_bytes: int = 0
    future_gradients: dict[Hashable, Activation] = field(default_factory=dict)
    past_gradients: dict[Hashable, Activation] = field(default_factory=dict)
    kept: Activation | None = None  # the head's input, if the body need not run

    def before(self, start: _Start, head_only: bool) -> "_RerunHistory":
        """The history of the chunk before this one."""
        future: dict[Hashable, Activation] | None = None if start.chunk.is_last else {}
        return replace(
            self,
            past=start.past,
            future=future,
            future_gradients=self.past_gradients,
            past_gradients={},
            kept=start.head_input if head_only else None,
        )

    def head_input(self, compute: Callable[[], Activation]) -> Activation:
        return compute() if self.kept is None else self.kept

    def recall(self, key: Hashable) -> Tensor | None:
        if key not in self.past or key in self.constant:
            return super().recall(key)
        # The graph must not refer to `future`, which refers to the graph.
        collect = partial(replace(self, future=None)._collect, key)
        return _Source.apply(torch.zeros((), device="cpu", requires_grad=True), self.past[key], collect)

    def keep(self, key: Hashable, frames: Tensor) -> None:
        if self.future is not None and frames.requires_grad and key in self.future_gradients:
            self.future[key] = _Sink.apply(frames, partial(self.future_gradients.pop, key))

    def backward(self, y: Tensor, gradient: Tensor) -> None:
        """Run the chunk's backward pass, from its output `y` and from the history that it left."""
        sinks = [on_device(sink) for sink in (self.future or {}).values()]
        if y.requires_grad:
            torch.autograd.backward([y, *sinks], [gradient, *sinks])

    def _collect(self, key: Hashable, gradient: Tensor) -> None:
        others = (*self.past_gradients.values(), *self.future_gradients.values())
        if self.spill is None or self.has_room(gradient.nbytes, others):
            self.past_gradients[key] = gradient
        else:
            self.past_gradients[key] = Spilled.of(TensorVolume(gradient), self.spill.store, self.slice_bytes)


class _Source(torch.autograd.Function):
    """Brings frames into a graph, and hands their gradient to `collect`. `anchor` gives it a node."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, frames: Activation, collect: Callable[[Tensor], None]) -> Tensor:
        ctx.collect = collect
        return on_device(frames).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.collect(gradient)
        return None, None, None


class _Sink(torch.autograd.Function):
    """A scalar whose backward pass gives `frames` the gradient that `take` returns.

    Autograd runs the newest node that is ready, so that happens just before the layer needs it.
    """

    @staticmethod
    def forward(ctx: Any, frames: Tensor, take: Callable[[], Activation]) -> Tensor:
        ctx.take = take
        return frames.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return on_device(ctx.take()), None


def _before_first_trained(network: Network) -> frozenset[Hashable]:
    """The layers of the first stages, up to one with a parameter that needs a gradient."""
    stages = itertools.takewhile(
        lambda stage: not any(weight.requires_grad for weight in stage.parameters()), network.stages()
    )
    return frozenset(module for stage in stages for module in stage.modules())


def _trains_head_alone(network: Network) -> bool:
    body, _ = network.body_and_head()
    return not any(weight.requires_grad for stage in body for weight in stage.parameters())


def _accumulate(totals: list[Tensor | None], weights: Sequence[Tensor]) -> None:
    """Move a chunk's gradients into `totals`, which are wide enough to add up any number of chunks."""
    for index, (total, weight) in enumerate(zip(totals, weights, strict=True)):
        if (share := weight.grad) is not None:
            totals[index] = share.to(wide_dtype(share.dtype)) if total is None else total.add_(share)
            weight.grad = None


def _current_autocast(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext
    dtype = torch.get_autocast_dtype(device.type)
    enabled = torch.is_autocast_enabled(device.type)
    # A cast that is cached without gradients would have none when the caller next uses that weight.
    return partial(torch.autocast, device.type, dtype, enabled, cache_enabled=False)


def _current_random_state(like: Tensor) -> Callable[[], AbstractContextManager[None]]:
    """A context in which layers draw again what they are about to draw now."""
    on_cpu = torch.get_rng_state()
    (devices, on_devices) = get_device_states(like)

    @contextmanager
    def restored() -> Iterator[None]:
        with torch.random.fork_rng(devices):
            torch.set_rng_state(on_cpu)
            set_device_states(devices, on_devices)
            yield

    return restored
