"""One video on its way through a network, chunk after chunk."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.memory import TILE_OVERLAP, TILED_CONTEXT, TILED_LATENTS, Schedule, layout_bytes
from sgm.inference.microbatch import gather, scatter
from sgm.inference.tiling import ALONE, TileProcessor
from sgm.kernels import Backend, choose_backend
from sgm.kernels.deferred import working_dtype
from sgm.layers.network import Network
from sgm.parallel.boxes import Box, Shape, ceil_div
from sgm.parallel.grid import Grid
from sgm.parallel.plan import Plan
from sgm.parallel.region import History, Region
from sgm.parallel.sharding import join, take


@dataclass
class Stream:
    """All the state of a video in progress. Networks hold none, so streams can be interleaved or dropped."""

    network: Network
    grid: Grid
    plan: Plan
    schedule: Schedule
    backend: Backend
    position: int = 0  # latents done
    tracks_gradients: bool = False  # from the first chunk that needs them, since the history passes them on
    _form: tuple[int, ...] | None = None  # of every chunk: [B, C, H, W]
    _pasts: dict[int, dict[Hashable, Tensor]] = field(default_factory=dict)  # by micro-batch

    @property
    def chunk(self) -> int | None:
        """The latents in a chunk, or None for the whole clip."""
        return self.schedule.chunk

    @property
    def next_frames(self) -> int | None:
        """How many frames of input the next chunk takes."""
        if self.chunk is None:
            return None
        return self.chunk * self.network.in_scale.time + (self.position == 0)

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
        scale, outputs = self.network.in_scale, []
        while x.shape[2]:
            frames = min(self.next_frames or x.shape[2], x.shape[2])
            chunk, x = x.split([frames, x.shape[2] - frames], dim=2)
            done = scale.frames(self.position)
            stop = scale.latents(done + frames)
            size = (scale.frames(stop) - done, *(side + -side % scale.space for side in x.shape[3:]))
            outputs.append(self._step(_pad_by_repeating(chunk, size), stop, last and not x.shape[2]))
            self.position = stop
        return _join_in_time(outputs)

    def _step(self, x: Tensor, stop: int, last: bool) -> Tensor:
        network, schedule, like = self.network, self.schedule, next(self.network.parameters())
        scale = network.in_scale
        latents = Box(range(self.position, stop), *(range(length // scale.space) for length in x.shape[3:]))

        def run(index: int, clips: Tensor) -> Tensor:
            history = History(self._pasts.pop(index, {}), None if last else {})
            region = Region.balanced(
                self.grid,
                latents,
                slice_bytes=schedule.slice_bytes,
                scale=scale,
                history=history,
                kernels=self.plan.kernels,
                checkpoint=schedule.checkpoint,
                backend=self.backend,
            )
            piece = take(clips.to(like.device), region).to(like.dtype, memory_format=torch.channels_last_3d)
            if history.future is not None:
                self._pasts[index] = history.future
            return join(network(piece, region), region.zoomed(network.zoom)).contiguous()

        return in_micro_batches(run, x, schedule)


@dataclass
class TiledStream(Stream):
    """The approximate stream: each tile runs alone, and a few earlier latents stand in for the history."""

    _context: Tensor | None = None

    @property
    def chunk(self) -> int | None:
        return None if self.network.window.latents is None else self._whole_windows(TILED_LATENTS)

    def _whole_windows(self, latents: int) -> int:
        window = self.network.window.latents or 1
        return ceil_div(latents, window) * window

    def _step(self, x: Tensor, stop: int, last: bool) -> Tensor:
        in_scale, out_scale = self.network.in_scale, self.network.out_scale
        old = 0
        if self._context is not None:
            old = in_scale.latents(self._context.shape[2])
            x = torch.cat([self._context, x], dim=2)
        self._context = x[:, :, -in_scale.frames(1 + self._whole_windows(TILED_CONTEXT)) :].clone()

        def run_tile(tile: Tensor) -> Tensor:
            return Stream(self.network, Grid(), self.plan, self.schedule, self.backend).feed(tile, last=True)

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
    cache_bytes = layout_bytes(network, like.device, like.dtype) if schedule.keep_layouts else 0
    return choose_backend(plan.kernels, like.device, working_dtype(like), cache_bytes)


def in_micro_batches(run: Callable[[int, Tensor], Tensor], x: Tensor, schedule: Schedule) -> Tensor:
    """`run(index, clips)` for each micro-batch, joined."""
    batches = scatter(x, chunks=ceil_div(len(x), schedule.micro_batch))
    results = [batch.call(partial(run, index)) for index, batch in enumerate(batches)]
    return results[0].tensor if len(results) == 1 else gather(results)


def _pad_by_repeating(x: Tensor, size: Shape) -> Tensor:
    for dim, length in enumerate(size, start=2):
        if missing := length - x.shape[dim]:
            x = torch.cat([x] + [x.narrow(dim, -1, 1)] * missing, dim)
    return x


def _join_in_time(parts: list[Tensor]) -> Tensor:
    """Contiguous, as callers expect, and without a copy of a part that already is."""
    return parts[0].contiguous() if len(parts) == 1 else torch.cat([part.contiguous() for part in parts], 2)
