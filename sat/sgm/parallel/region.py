"""Which part of the whole video a tensor is, and how a layer gets at the rest."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sgm.parallel.exchange import Border, Exchange, Fill, Routes, fetch
from sgm.parallel.execution import Execution
from sgm.parallel.grid import Grid
from sgm.volumes.boxes import NOWHERE, Box, ReceptiveField, balanced_cuts, boxes_between, ceil_div
from sgm.volumes.history import History
from sgm.volumes.volume import Volume, allocate, as_volume, default_slice_bytes


class Scale(NamedTuple):
    """How many frames and pixels one latent stands for. Latent 0 is frame 0 alone at every scale."""

    time: int = 1
    space: int = 1

    @property
    def voxels(self) -> int:
        """Voxels to a latent."""
        return self.time * self.space**2

    def frames(self, latents: int) -> int:
        """How many frames the video's first `latents` latents stand for."""
        return latents and 1 + (latents - 1) * self.time

    def latents(self, frames: int) -> int:
        """How many latents it takes to cover the video's first `frames` frames."""
        return frames and 1 + ceil_div(frames - 1, self.time)

    def complete_latents(self, frames: int) -> int:
        """How many latents the video's first `frames` frames fill."""
        return self.latents(frames + 1) - 1

    def trimmed(self, frames: int) -> int:
        """The most frames, up to `frames`, that fill their last latent."""
        return self.frames(self.complete_latents(frames))

    def zoomed(self, zoom: tuple[float, float]) -> "Scale":
        """The scale after a layer that resamples time and space by these factors."""
        return Scale(round(self.time * zoom[0]), round(self.space * zoom[1]))


@dataclass(frozen=True)
class Framing:
    """How a video lies on its latents, at every depth. By default latent 0 is frame 0, and sides are whole.

    Any other framing reproduces code whose result depends on the input's size, as diffusers' does.

    Attributes:
        first_share: Latent 0's frames, as a share of another latent's. It has at least one.
        leading: The latents by which the first norm window is longer than the others.
        excess: The rows and the columns beyond the last whole latent, in latents. Negative if that latent
            falls short. Each depth has the whole pixels of them.
        length: With `spare` frames, the video's latents.
        spare: The frames beyond the last of them, in latents. Each depth has the whole frames of them. Only
            norms over the whole clip let them change a latent.
    """

    first_share: Fraction | int = 0
    leading: int = 1
    excess: tuple[Fraction | int, Fraction | int] = (0, 0)
    length: int | None = None
    spare: Fraction | int = 0

    def first_frames(self, scale: Scale) -> int:
        """How many frames latent 0 stands for."""
        return max(1, math.ceil(self.first_share * scale.time))

    def frames(self, scale: Scale, latents: int) -> int:
        """`scale.frames`, under this framing."""
        spare = int(self.spare * scale.time) if latents == self.length else 0
        return latents and scale.frames(latents) + self.first_frames(scale) - 1 + spare

    def latents(self, scale: Scale, frames: int) -> int:
        """`scale.latents`, under this framing."""
        latents = frames and scale.latents(max(1, frames - self.first_frames(scale) + 1))
        return latents if self.length is None else min(latents, self.length)

    def excess_pixels(self, scale: Scale) -> list[int]:
        """The rows and the columns of `excess`."""
        return [int(share * scale.space) for share in self.excess]


@dataclass(frozen=True)
class Region:
    """Which part of the whole video a tensor is: one rank's piece of one chunk, at one depth of a network.

    Every layer is called as `forward(x, region)`, and asks the region for what lies outside `x`.

    Attributes:
        grid: The ranks that share the chunk.
        cuts: The boundaries between ranks along time, height and width, in latents. Only a stripe's may
            be fractions.
        execution: How to compute the piece. All the other attributes are geometry.
        scale: The resolution at this depth.
        lag: The frames by which this depth is behind the cuts, since layers before it look ahead into chunks
            that are yet to come. None if the chunk is the whole video, or no layer looks ahead.
        end: With a lag, the video's length in latents once it is known. Cuts beyond it flush the layers.
        framing: How the video lies on its latents.

    Example:
        >>> region = Region.of_shards(torch.zeros(1, 3, 5, 4, 6), Grid())  # for a layer on its own
        >>> region.zoomed((4, 8)).box.shape
        (17, 32, 48)
    """

    grid: Grid
    cuts: tuple[tuple[Any, ...], ...]
    execution: Execution
    scale: Scale = field(default_factory=Scale)
    lag: int | None = None
    end: int | None = None
    framing: Framing = field(default_factory=Framing)

    @classmethod
    def balanced(cls, grid: Grid, latents: Box, execution: Execution, **settings: Any) -> Self:
        """The box `latents`, divided evenly over `grid`. `settings` are the other attributes."""
        axes = zip(latents, grid.shape, strict=True)
        cuts = tuple(balanced_cuts(span.start, span.stop, parts) for span, parts in axes)
        return cls(grid, cuts, execution, **settings)

    @classmethod
    def of_shards(cls, x: Tensor, grid: Grid) -> Self:
        """The region of a tensor that is already spread over the ranks, in shards of any size."""
        cuts = []
        for axis, (length, parts) in enumerate(zip(x.shape[2:], grid.shape, strict=True)):
            lengths = [length] if parts == 1 else grid.gather_counts(length, x.device)
            stride = math.prod(grid.shape[axis + 1 :])  # between neighbours along this axis
            cuts.append((0, *itertools.accumulate(lengths[::stride][:parts])))
        return cls(grid, tuple(cuts), Execution(default_slice_bytes(x.device)))

    def zoomed(self, zoom: tuple[float, float]) -> Self:
        """The same piece after a layer that resamples time and space by these factors."""
        if zoom == (1, 1):
            return self
        return replace(self, scale=self.scale.zoomed(zoom), lag=self.lag and round(self.lag * zoom[0]))

    def delayed(self, frames: int) -> Self:
        """This rank's piece after a layer that looks so many frames ahead."""
        return self if self.lag is None or frames == 0 else replace(self, lag=self.lag + frames)

    def with_rows(self, start: Fraction | int, stop: Fraction | int) -> Self:
        """A band of these frames and columns, on one rank. Layers pad its edges as they do a frame's."""
        time, _, columns = self.cuts
        return replace(self, cuts=(time, (start, stop), columns))

    def with_execution(self, **changes: Any) -> Self:
        """The same piece, with these attributes of its `Execution` changed."""
        return replace(self, execution=replace(self.execution, **changes))

    def bare(self) -> Self:
        """The geometry alone, for a graph node to keep without keeping the history alive."""
        return self.with_execution(history=History())

    @functools.cached_property
    def boxes(self) -> list[Box]:
        """Every rank's frames and pixels at this depth."""
        time, *space = self.cuts
        pixels = (
            [int(cut * self.scale.space) + (excess if cut == axis[-1] else 0) for cut in axis]
            for axis, excess in zip(space, self.framing.excess_pixels(self.scale), strict=True)
        )
        return boxes_between([[*map(self.frame_at, time)], *pixels])

    def frame_at(self, cut: int) -> int:
        """The frame at this depth with which the latent `cut` begins."""
        frame = max(0, self.framing.frames(self.scale, cut) - (self.lag or 0))
        return frame if self.end is None else min(frame, self.framing.frames(self.scale, self.end))

    @property
    def box(self) -> Box:
        """This rank's frames and pixels at this depth."""
        return self.boxes[self.grid.rank]

    @functools.cached_property
    def chunk(self) -> Box:
        """All the ranks' boxes together."""
        return Box(*(range(a.start, b.stop) for a, b in zip(self.boxes[0], self.boxes[-1], strict=True)))

    @property
    def first(self) -> int:
        """1 if this piece holds frame 0, else 0."""
        return int(0 in self.box.time)

    def missing_frames(self, time: int) -> int:
        """What this piece lacks of a whole first cell, when its frames are grouped in cells of `time`."""
        return self.first and -self.framing.first_frames(self.scale) % time

    def routes(self, wanted: Sequence[Sequence[Box]]) -> Routes:
        """Routes from the ranks' own boxes to `wanted`, which lists the boxes that each rank is to get."""
        return Routes(
            self.grid, [[box] for box in self.boxes], wanted, self.chunk, self.execution.slice_bytes
        )

    def output_box(self, reaches: Sequence[ReceptiveField], box: Box | None = None) -> Box:
        """The outputs of a kernel that this rank computes, or that the rank holding `box` does."""
        axes = zip(reaches, self.box if box is None else box, self.chunk, strict=True)
        return Box(*(reach.outputs_of(held, whole.stop) for reach, held, whole in axes))

    def extend(
        self,
        x: Tensor | Volume,
        key: Hashable,
        reaches: Sequence[ReceptiveField],
        fill: Fill = "zeros",
        border: Border = "zeros",
    ) -> AbstractContextManager[Tensor | Volume]:
        """Yield `x` with the halo that a kernel needs: from other ranks, the last chunk, or padding.

        Without gradients nothing is copied: the result is a volume, and the halo travels while the caller
        works on the interior.

        Args:
            x: This rank's piece, [B, C, T, H, W].
            key: Names the layer in the history.
            reaches: What the kernel reads along time, height and width.
            fill, border: The padding in time, and in space.
        """
        return self.exchanged(x, key, self.halo_routes(reaches, fill, border))

    @contextmanager
    def exchanged(self, x: Tensor | Volume, key: Hashable, routes: Routes) -> Iterator[Tensor | Volume]:
        """Yield what the `routes` of `history_routes` bring this rank, and leave the next history."""
        history = self.execution.history
        if torch.is_grad_enabled():
            assert isinstance(x, Tensor)
            past = history.recall(key)
            extended, tail = fetch(routes, x, *([] if past is None else [past]))
            history.keep(key, tail)
            yield extended
        else:
            past_box = routes.held[self.grid.rank][1]
            if history.starts_blank and key not in history.past and not past_box.is_empty:
                history.past[key] = allocate((*x.shape[:2], *past_box.shape), x.dtype, x.device).zero_()
            held = [x, history.past.pop(key)] if key in history.past else [x]
            exchange = Exchange(routes, [*map(as_volume, held)])
            yield exchange.volume(0)
            exchange.wait()
            history.store(key, exchange.volume(1), self.execution.slice_bytes)

    def halo_routes(self, reaches: Sequence[ReceptiveField], fill: Fill, border: Border = "zeros") -> Routes:
        """The `history_routes` that bring each rank a kernel's inputs."""
        time = reaches[0]
        late = self.delayed(reaches[0].after)
        outputs = (late.output_box(reaches, box) for box in late.boxes)
        inputs = [Box(*map(ReceptiveField.inputs_of, reaches, box)) for box in outputs]
        return self.history_routes(
            inputs, time.before + (0 if self.lag is None else time.after), fill, border
        )

    def history_routes(
        self, wanted: Sequence[Box], kept: int | None, fill: Fill = "zeros", border: Border = "zeros"
    ) -> Routes:
        """Routes that bring each rank its `wanted` box (box 0) and the next chunk's history (box 1).

        The history is the last `kept` frames, or all of them for None.
        """
        frames = self.chunk.time
        past, future = (
            range(0 if kept is None else max(0, edge - kept), edge) for edge in (frames.start, frames.stop)
        )
        holds = []
        wants = []
        for rank, (box, inputs) in enumerate(zip(self.boxes, wanted, strict=True)):
            keeps_history = rank < self.grid.size // self.grid.shape[0]
            keeps_future = keeps_history and self.execution.history.future is not None
            holds.append((box, box._replace(time=past) if keeps_history else NOWHERE))
            wants.append((inputs, box._replace(time=future) if keeps_future else NOWHERE))
        bounds = self.chunk._replace(time=range(frames.stop))
        return Routes(self.grid, holds, wants, bounds, self.execution.slice_bytes, fill, border)

    def whole_frames(self, x: Tensor) -> Tensor:
        """This rank's frames of `x` at full height and width. The backward pass is a reduce-scatter."""
        if self.grid.shape[1:] == (1, 1):
            return x
        return fetch(self.routes([[self.chunk._replace(time=box.time)] for box in self.boxes]), x)[0]
