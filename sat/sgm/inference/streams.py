"""One micro-batch on its way through a network, chunk after chunk."""

import copy
import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from sgm.inference.memory import TILE_OVERLAP, TILED_CONTEXT, TILED_LATENTS, layout_bytes
from sgm.inference.recordings import run_chunk
from sgm.inference.tiling import ALONE, TileProcessor
from sgm.inference.workload import Schedule, leading_latents
from sgm.kernels import Backend, choose_backend
from sgm.kernels.deferred import working_dtype
from sgm.layers.network import Network
from sgm.parallel.execution import Conditions, Execution
from sgm.parallel.grid import Grid
from sgm.parallel.plan import Plan
from sgm.parallel.region import Framing, Region, Scale
from sgm.parallel.sharding import first_ranks, join, take
from sgm.volumes.boxes import Box, ceil_div
from sgm.volumes.history import History
from sgm.volumes.pages import reusing_pages
from sgm.volumes.spill import Activation, Spill, on_device

Kept = TypeVar("Kept", bound=Activation)


class Chunk(NamedTuple):
    """One step of a stream."""

    frames: slice  # of the input that the stream was fed
    latents: range  # of the whole video
    is_last: bool


@dataclass
class Stream:
    """The state of clips in progress. Networks hold none, so streams can be interleaved or dropped."""

    network: Network
    grid: Grid
    plan: Plan
    schedule: Schedule
    backend: Backend
    spill: Spill | None = None
    conditions: Conditions = field(default_factory=Conditions)
    framing: Framing = field(default_factory=Framing)
    position: int = 0  # latents done
    end: int | None = None  # the video's length in latents, once its last frames have come
    _past: dict[Hashable, Activation] = field(default_factory=dict, init=False)

    @property
    def chunk(self) -> int | None:
        """The latents in a chunk, or None for the whole clip."""
        return self.schedule.chunk

    @functools.cached_property
    def lag(self) -> int:
        """The latents by which the output is late."""
        return self.network.lag_latents

    @functools.cached_property
    def scale(self) -> Scale:
        """The input's frames and pixels to a latent."""
        return self.network.in_scale

    @property
    def next_frames(self) -> int | None:
        """How many frames of input the next chunk takes."""
        stop = self.chunk_stop(self.position)
        return None if stop is None else self._frames_of(range(self.position, stop))

    @property
    def owes_frames(self) -> bool:
        """Whether its output is behind its input, as that of a network which looks ahead is."""
        return self.position > 0 and self.lag > 0

    def chunk_stop(self, start: int) -> int | None:
        """Where the chunk that begins at this latent ends. None for the clip's end."""
        if self.chunk is None:
            return None
        return (start or leading_latents(self.network, self.framing)) + self.chunk

    def fork(self, backend: Backend) -> Self:
        """An independent stream in the same state. A history is only ever read, so they share its tensors."""
        twin = copy.copy(self)
        twin.backend = backend
        twin._past = dict(self._past)
        return twin

    def reschedule(self, schedule: Schedule, spill: Spill | None) -> None:
        """Run the chunks to come by another schedule."""
        self.schedule = schedule
        self.spill = spill

    def feed(self, x: Tensor, last: bool) -> Tensor:
        """The output for the next frames, `x`. Unless they are the `last`, they must end a norm window.

        A height, width or last latent that falls short is padded by repeating the edge.
        """
        return join_in_time(list(self.outputs(x, last)))

    def outputs(self, x: Tensor, last: bool, at_once: bool = False) -> Iterator[Tensor]:
        """The same, a chunk at a time. The output of a chunk that is late may have no frames.

        Args:
            at_once: Hold back no frame that is determined, as stripes otherwise do until a segment is full.
        """
        chunks = self.cut(x.shape[2], last)
        lengths = [chunk.frames.stop - chunk.frames.start for chunk in chunks]
        return map(self._step, x.split(lengths, dim=2) if chunks else (), chunks)

    def cut(self, frames: int, last: bool) -> list[Chunk]:
        """Divide the next `frames` frames into chunks, and move the stream's position past them.

        After the `last` frames come chunks with none, until the layers that look ahead have given all theirs.
        """
        done = self._frames_of(range(self.position))
        start = 0
        chunks = []
        while start < frames:
            stop = min(frames, start + (self.next_frames or frames))
            latents = range(self.position, self.framing.latents(self.scale, done + stop))
            chunks.append(Chunk(slice(start, stop), latents, False))
            start = stop
            self.position = latents.stop
        if not last:
            return chunks
        self.end = self.position
        if not (chunks and chunks[-1].latents.start == 0):  # a video in one chunk is never late
            length = self.chunk or 1
            for first in range(self.end, self.end + self.lag, length):
                chunks.append(Chunk(slice(frames, frames), range(first, first + length), False))
        return [chunk._replace(is_last=chunk is chunks[-1]) for chunk in chunks]

    def run(self, x: Tensor, chunk: Chunk, history: History) -> Tensor:
        """The whole output of one chunk, from its whole input `x`."""
        like = next(self.network.parameters())
        x = self._padded(x, chunk)
        is_late = self.lag and not (chunk.is_last and chunk.latents.start == 0)
        region = Region.balanced(
            self.grid,
            Box(chunk.latents, *(range(side // self.scale.space) for side in self._whole_sides(x))),
            Execution(
                self.schedule.slice_bytes, self.backend, history, self.conditions, self.schedule.checkpoint
            ),
            scale=self.scale,
            lag=0 if is_late else None,
            end=self.end if is_late else None,
            framing=self.framing,
        )
        piece = take(first_ranks(x.to(like.device, like.dtype), self.grid), region)
        piece = piece.to(like.dtype, memory_format=torch.channels_last_3d)
        if piece.storage_offset():  # a view of the caller's clip, which would make each chunk a new kind
            piece = piece.clone()
        with torch.cuda.device_of(piece), reusing_pages(), self.network.safe_autocast():
            return self.network.rounded(self.run_piece(piece, region))

    def run_piece(self, piece: Tensor, region: Region) -> Tensor:
        """`through_layers`, or a replay of it."""
        start, *_, stop = region.cuts[0]
        to_come = math.inf if self.end is None else (self.end - stop) / (stop - start)
        return run_chunk(self.network, self.through_layers, piece, region, to_come)

    def through_layers(self, piece: Tensor, region: Region) -> Tensor:
        """The whole output of a chunk, from this rank's piece of its input."""
        return join(on_device(self.network(piece, region)), self.network.output_region(region)).contiguous()

    def alone(self, tile: Tensor, framing: Framing, schedule: Schedule) -> Tensor:
        """The output for a tile, as a video of its own on this rank."""
        # Only the last tile along each side holds the excess.
        rows, columns = (
            excess if side % self.scale.space else 0
            for excess, side in zip(framing.excess, tile.shape[3:], strict=True)
        )
        own = replace(framing, excess=(rows, columns))
        stream = Stream(self.network, Grid(), self.plan, schedule, self.backend, None, self.conditions, own)
        return stream.feed(tile, last=True)

    def history(self, is_last: bool) -> History:
        """The next chunk's."""
        return History(self._past, None if is_last else {}, self.spill)

    def _step(self, x: Tensor, chunk: Chunk) -> Tensor:
        if torch.is_grad_enabled():
            self._past = {key: differentiable(frames) for key, frames in self._past.items()}
        history = self.history(chunk.is_last)
        self._past = {} if history.future is None else history.future
        return self.run(x, chunk, history)

    def _padded(self, x: Tensor, chunk: Chunk) -> Tensor:
        """`x` with its last frame, row and column repeated until it fills its latents."""
        frames = x.shape[2] and self._frames_of(chunk.latents) - x.shape[2]
        sides = (-side % self.scale.space for side in self._whole_sides(x))
        for dim, missing in enumerate((frames, *sides), start=2):
            if missing:
                x = torch.cat([x] + [x.narrow(dim, -1, 1)] * missing, dim)
        return x

    def _frames_of(self, latents: range) -> int:
        """How many frames of input these latents stand for."""
        return self.framing.frames(self.scale, latents.stop) - self.framing.frames(self.scale, latents.start)

    def _whole_sides(self, x: Tensor) -> list[int]:
        """The height and width of `x` without the framing's excess."""
        excess = self.framing.excess_pixels(self.scale)
        return [side - pixels for side, pixels in zip(x.shape[3:], excess, strict=True)]


@dataclass
class TiledStream(Stream):
    """The approximate stream: each tile runs alone, and a few earlier latents stand in for the history."""

    _context: Tensor | None = None

    @functools.cached_property
    def lag(self) -> int:
        return 0

    @property
    def chunk(self) -> int | None:
        return None if self.network.window.latents is None else self._whole_windows(TILED_LATENTS)

    def _whole_windows(self, latents: int) -> int:
        window = self.network.window.latents or 1
        return ceil_div(latents, window) * window

    def _step(self, x: Tensor, chunk: Chunk) -> Tensor:
        in_scale = self.scale
        out_scale = self.network.out_scale
        x = self._padded(x, chunk)
        old = 0
        framing = self.framing
        if self._context is not None:
            framing = Framing(excess=framing.excess)  # the context begins as an ordinary video does
            old = in_scale.latents(self._context.shape[2])
            x = torch.cat([self._context, x], dim=2)
        self._context = x[:, :, -in_scale.frames(1 + self._whole_windows(TILED_CONTEXT)) :].clone()

        run_tile = functools.partial(self.alone, framing=framing, schedule=self.schedule)
        factors = max(in_scale, out_scale)
        side = max(self.plan.tile_side or 0, factors.space)
        tiles = TileProcessor(
            run_tile,
            run_tile,
            tile_sample_min_height=side,
            tile_sample_min_width=side,
            tile_sample_min_length=factors.time * x.shape[2],
            spatial_downsample_factor=factors.space,
            temporal_downsample_factor=factors.time,
            spatial_tile_overlap_factor=TILE_OVERLAP,
            first_frame_as_image=True,
            parallel_group=self.grid.group or ALONE,
        )
        run = tiles.tiled_encode if in_scale > out_scale else tiles.tiled_decode
        return run(x.to(next(self.network.parameters()).device))[:, :, out_scale.frames(old) :]


def backend_for(network: Network, plan: Plan, schedule: Schedule) -> Backend:
    """A new backend for one call or stream. The weights that it lays out go when it does."""
    like = next(network.parameters())
    weights = sum(weight.numel() for weight in network.parameters())
    cache_bytes = layout_bytes(weights, like.device, like.dtype) if schedule.keep_layouts else 0
    with network.safe_autocast():
        return choose_backend(plan.kernels, like.device, working_dtype(like), cache_bytes)


def differentiable(x: Kept) -> Kept | Tensor:
    """`x`, or with gradients on, a copy if an earlier chunk left it in inference mode."""
    return x.clone() if torch.is_grad_enabled() and isinstance(x, Tensor) and x.is_inference() else x


def join_in_time(parts: list[Tensor]) -> Tensor:
    """Contiguous, as callers expect, and without a copy of a part that already is."""
    return parts[0].contiguous() if len(parts) == 1 else torch.cat([part.contiguous() for part in parts], 2)
