"""One video on its way through a network, chunk after chunk."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.memory import TILE_OVERLAP, TILED_CONTEXT, TILED_LATENTS, layout_bytes
from sgm.inference.microbatch import gather, scatter
from sgm.inference.recordings import run_chunk
from sgm.inference.tiling import ALONE, TileProcessor
from sgm.inference.workload import Schedule, Workload, leading_latents
from sgm.kernels import Backend, choose_backend
from sgm.kernels.deferred import working_dtype
from sgm.layers.network import Network
from sgm.parallel.boxes import Box, ceil_div
from sgm.parallel.execution import Conditions, Execution
from sgm.parallel.grid import Grid
from sgm.parallel.history import History
from sgm.parallel.plan import Plan
from sgm.parallel.region import Region
from sgm.parallel.sharding import join, take
from sgm.parallel.spill import Activation, Spill, on_device


class Chunk(NamedTuple):
    """One step of a stream."""

    frames: slice  # of the input that the stream was fed
    latents: range  # of the whole video
    is_last: bool


@dataclass
class Stream:
    """All the state of a video in progress. Networks hold none, so streams can be interleaved or dropped."""

    network: Network
    grid: Grid
    plan: Plan
    schedule: Schedule
    backend: Backend
    spill: Spill | None = None
    conditions: Conditions = field(default_factory=Conditions)
    work: Workload | None = None  # that the schedule was chosen for
    position: int = 0  # latents done
    end: int | None = None  # the video's length in latents, once its last frames have come
    tracks_gradients: bool = False  # from the first chunk that needs them, since the history passes them on
    _form: tuple[int, ...] | None = None  # of every chunk: [B, C, H, W]
    _pasts: dict[range, dict[Hashable, Activation]] = field(
        default_factory=dict, init=False
    )  # by micro-batch

    @property
    def chunk(self) -> int | None:
        """The latents in a chunk, or None for the whole clip."""
        return self.schedule.chunk

    @functools.cached_property
    def lag(self) -> int:
        """The latents by which the output is late."""
        return self.network.lag_latents

    @property
    def next_frames(self) -> int | None:
        """How many frames of input the next chunk takes."""
        if self.chunk is None:
            return None
        scale = self.network.in_scale
        stop = self.position + self.chunk + (self.position == 0) * leading_latents(self.network)
        return scale.frames(stop) - scale.frames(self.position)

    def check_continues(self, x: Tensor) -> None:
        """Raise `UserError` unless `x` differs from the earlier chunks in length alone."""
        form = (*x.shape[:2], *x.shape[3:])
        self._form = self._form or form
        if form != self._form:
            raise UserError(
                f"A chunk whose [B, C, H, W] is {list(form)} follows one with {list(self._form)}. "
                "The chunks of a video may differ only in length."
            )

    def feed(self, x: Tensor, last: bool) -> Tensor:
        """The output for the next frames, `x`. Unless they are the `last`, they must end a norm window.

        A height, width or last latent that falls short is padded by repeating the edge.
        """
        return join_in_time(list(self.outputs(x, last)))

    def outputs(self, x: Tensor, last: bool) -> Iterator[Tensor]:
        """The same, a chunk at a time. The output of a chunk that is late may have no frames."""
        chunks = self.cut(x.shape[2], last)
        return map(
            self._step, x.split([chunk.frames.stop - chunk.frames.start for chunk in chunks], dim=2), chunks
        )

    def cut(self, frames: int, last: bool) -> list[Chunk]:
        """Divide the next `frames` frames into chunks, and move the stream's position past them.

        After the `last` frames come chunks with none, until the layers that look ahead have given all theirs.
        """
        scale, start, chunks = self.network.in_scale, 0, []
        while start < frames:
            stop = min(frames, start + (self.next_frames or frames))
            latents = range(self.position, scale.latents(scale.frames(self.position) + stop - start))
            chunks.append(Chunk(slice(start, stop), latents, False))
            start, self.position = stop, latents.stop
        if not last:
            return chunks
        self.end = self.position
        if not (chunks and chunks[-1].latents.start == 0):  # a video in one chunk is never late
            length = self.chunk or 1
            for first in range(self.end, self.end + self.lag, length):
                chunks.append(Chunk(slice(frames, frames), range(first, first + length), False))
        return [*chunks[:-1], chunks[-1]._replace(is_last=True)]

    def run(self, x: Tensor, chunk: Chunk, history: History, conditions: Conditions) -> Tensor:
        """The whole output of one chunk of one micro-batch, from its whole input `x`."""
        network, like = self.network, next(self.network.parameters())
        x, is_late = self._padded(x, chunk), self.lag and not (chunk.is_last and chunk.latents.start == 0)
        region = Region.balanced(
            self.grid,
            Box(chunk.latents, *(range(length // network.in_scale.space) for length in x.shape[3:])),
            Execution(self.schedule.slice_bytes, self.backend, history, conditions, self.schedule.checkpoint),
            scale=network.in_scale,
            lag=0 if is_late else None,
            end=self.end if is_late else None,
        )
        piece = take(x.to(like.device), region).to(like.dtype, memory_format=torch.channels_last_3d)
        if piece.storage_offset():  # a view of the caller's clip, which would make each chunk a new kind
            piece = piece.clone()
        with torch.cuda.device_of(piece):
            return run_chunk(network, self._through_layers, piece, region)

    def _through_layers(self, piece: Tensor, region: Region) -> Tensor:
        return join(on_device(self.network(piece, region)), self.network.output_region(region)).contiguous()

    def _step(self, x: Tensor, chunk: Chunk) -> Tensor:
        def run(clips: range, part: Tensor) -> Tensor:
            history = History(self._pasts.pop(clips, {}), None if chunk.is_last else {}, self.spill)
            if history.future is not None:
                self._pasts[clips] = history.future
            return self.run(part, chunk, history, self.conditions.of_clips(clips))

        return in_micro_batches(run, x, self.schedule)

    def _padded(self, x: Tensor, chunk: Chunk) -> Tensor:
        """`x` with its last frame, row and column repeated until it is a whole number of latents."""
        scale = self.network.in_scale
        frames = x.shape[2] and scale.frames(chunk.latents.stop) - scale.frames(chunk.latents.start)
        for dim, length in enumerate(
            (frames, *(side + -side % scale.space for side in x.shape[3:])), start=2
        ):
            if missing := length - x.shape[dim]:
                x = torch.cat([x] + [x.narrow(dim, -1, 1)] * missing, dim)
        return x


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
        in_scale, out_scale = self.network.in_scale, self.network.out_scale
        x, old = self._padded(x, chunk), 0
        if self._context is not None:
            old = in_scale.latents(self._context.shape[2])
            x = torch.cat([self._context, x], dim=2)
        self._context = x[:, :, -in_scale.frames(1 + self._whole_windows(TILED_CONTEXT)) :].clone()

        def run_tile(tile: Tensor) -> Tensor:
            alone = Stream(
                self.network, Grid(), self.plan, self.schedule, self.backend, None, self.conditions
            )
            return alone.feed(tile, last=True)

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
    return choose_backend(plan.kernels, like.device, working_dtype(like), cache_bytes)


def in_micro_batches(run: Callable[[range, Tensor], Tensor], x: Tensor, schedule: Schedule) -> Tensor:
    """`run(clips, part)` for each micro-batch, joined. `clips` says which of the batch they are."""
    batches = scatter(x, chunks=ceil_div(len(x), schedule.micro_batch))
    edges = itertools.pairwise(itertools.accumulate((len(batch.tensor) for batch in batches), initial=0))
    results = [batch.call(partial(run, range(*clips))) for clips, batch in zip(edges, batches, strict=True)]
    return results[0].tensor if len(results) == 1 else gather(results)


def join_in_time(parts: list[Tensor]) -> Tensor:
    """Contiguous, as callers expect, and without a copy of a part that already is."""
    return parts[0].contiguous() if len(parts) == 1 else torch.cat([part.contiguous() for part in parts], 2)
