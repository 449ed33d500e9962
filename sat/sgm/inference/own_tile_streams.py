"""The stream of a network that has `OwnTiles`. Ranks share out whole tiles, and each blends them all."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sgm.inference.streams import Stream, differentiable, join_in_time
from sgm.inference.tiling import TileProcessor, run_tiles
from sgm.layers.network import may_draw
from sgm.parallel.own_tiles import OwnTiles
from sgm.volumes.boxes import ceil_div


@dataclass
class OwnTileStream(Stream):
    """It takes any number of frames, and holds back those that do not yet fill a clip.

    A chunk is a number of whole clips. With `backward_by_chunks`, that pass runs each tile again.
    """

    _taken: int = 0  # frames of input
    _waiting: Tensor | None = None  # the input from the next clip's start on
    _last: Tensor | None = None  # the latest frame of input, which pads the end
    _fading: Tensor | None = None  # what the last clip gave beyond its own frames

    @functools.cached_property
    def tiles(self) -> OwnTiles:
        return cast(OwnTiles, self.network.tiles)

    @property
    def next_frames(self) -> int | None:
        if self.chunk is None:
            return None
        clips = (self.position + self.chunk) // self.tiles.clip
        return (clips - 1) * self._stride + self._reach - self._taken

    @property
    def owes_frames(self) -> bool:
        return self._taken > 0

    def outputs(self, x: Tensor, last: bool, at_once: bool = False) -> Iterator[Tensor]:
        self._taken += x.shape[2]
        if x.shape[2]:
            self._last = x[:, :, -1:].clone()
        assert self._last is not None
        if self._waiting is not None:
            x = torch.cat([self._waiting.to(x.device), x], dim=2)
        length = x.shape[2] + (self._padding() if last else 0)

        first = self.position // self.tiles.clip
        clips = self._clips_in(length, last)
        self.position += clips * self.tiles.clip
        self._waiting = x[:, :, clips * self._stride :].clone()
        step = max(1, clips) if self.chunk is None else self.chunk // self.tiles.clip
        for start in range(0, max(1, clips), step):
            count = min(step, clips - start)
            frames = range(length)[start * self._stride :][: (count - 1) * self._stride + self._reach]
            y = self._run_clips(self._padded_to(frames, x), count) if count else []
            if last and start + count == clips and self.tiles.looks_ahead:
                y = self._ended(y, first + start)
            yield join_in_time(y) if y else self._last[:, :, :0]

    @property
    def _stride(self) -> int:
        """The frames of input from one clip's start to the next."""
        return self.scale.frames(self.tiles.clip)

    @property
    def _reach(self) -> int:
        """The frames of input that a whole clip takes."""
        return self.scale.frames(self.tiles.reach)

    def _padding(self) -> int:
        """The copies of the last frame that complete the video."""
        tiles = self.tiles
        if not tiles.looks_ahead:
            timeline = self.network.timeline
            return timeline.frames(timeline.latents(self._taken)) - self._taken
        if self._taken == 1:  # a still decodes badly alone, so it gets a clip of copies
            return tiles.clip - 1
        return max(tiles.reach - self._taken, (tiles.tail - self._taken) % tiles.clip)

    def _clips_in(self, frames: int, last: bool) -> int:
        """How many can run. A still and an encoder's tail are short clips."""
        if last and (self._taken == 1 or not self.tiles.looks_ahead):
            return ceil_div(frames, self._stride)
        return max(0, 1 + (frames - self._reach) // self._stride)

    def _padded_to(self, frames: range, x: Tensor) -> Tensor:
        """These frames on the network's device. Any that lie beyond `x` are copies of the last."""
        assert self._last is not None
        like = next(self.network.parameters())
        x, last = (
            part.to(like.device, like.dtype) for part in (x[:, :, frames.start : frames.stop], self._last)
        )
        return join_in_time([x, *[last] * (len(frames) - x.shape[2])])

    def _run_clips(self, x: Tensor, count: int) -> list[Tensor]:
        """The frames of each of the `count` clips in `x`."""
        space = self.scale.space
        rows, columns = (self.tiles.spans(axis, ceil_div(x.shape[3 + axis], space)) for axis in (0, 1))
        times = [slice(clip * self._stride, clip * self._stride + self._reach) for clip in range(count)]
        sides = ([slice(span.start * space, span.stop * space) for span in axis] for axis in (rows, columns))
        tiles = iter(run_tiles(self._run_tile, x, [*itertools.product(times, *sides)], self.grid))
        mosaics = ([[next(tiles) for _ in columns] for _ in rows] for _ in times)
        zoom = self.network.out_scale.space
        return [self._faded_in(_stitched(mosaic, rows, columns, zoom)) for mosaic in mosaics]

    def _run_tile(self, tile: Tensor) -> Tensor:
        run = functools.partial(self.alone, framing=self.framing, schedule=replace(self.schedule, chunk=None))
        if self.schedule.backward_by_chunks and torch.is_grad_enabled():
            return checkpoint(run, tile, use_reentrant=False, preserve_rng_state=may_draw(self.network))
        return run(tile)

    def _faded_in(self, y: Tensor) -> Tensor:
        """A clip's own frames. Those beyond them are kept for the next."""
        if not (self.tiles.looks_ahead and self.tiles.tail):
            return y
        scale = self.network.out_scale
        fading = self._fading
        # The next clip's first latent is one frame, which is the last of those that it gives here.
        self._fading = y[:, :, scale.frames(self.tiles.clip + 1) - 1 :].clone()
        y = y[:, :, : scale.frames(self.tiles.clip)]
        return y if fading is None else TileProcessor.blend_t(differentiable(fading), y, fading.shape[2])

    def _ended(self, clips: list[Tensor], first: int) -> list[Tensor]:
        """A decoder's last clips, from the `first` on: with the tail, and without what padding gave."""
        timeline = self.network.timeline
        length = timeline.frames(self._taken) - timeline.frames(first * self.tiles.clip)
        parts = clips if self._fading is None else [*clips, self._fading]
        return [torch.cat(parts, dim=2)[:, :, :length]] if parts else []


def _stitched(
    tiles: list[list[Tensor]], rows: Sequence[range], columns: Sequence[range], zoom: int
) -> Tensor:
    """Each tile fades in from the one above, and then from the one to its left, as those left the network."""

    def overlap(spans: Sequence[range], index: int) -> int:
        return zoom * (spans[index - 1].stop - spans[index].start)

    def own(spans: Sequence[range], index: int) -> slice:
        return slice(
            None if index + 1 == len(spans) else zoom * (spans[index + 1].start - spans[index].start)
        )

    def blended(row: int, column: int) -> Tensor:
        tile = tiles[row][column]
        if row:
            tile = TileProcessor.blend_v(tiles[row - 1][column], tile, overlap(rows, row))
        if column:
            tile = TileProcessor.blend_h(tiles[row][column - 1], tile, overlap(columns, column))
        return tile[..., own(rows, row), own(columns, column)]

    bands = (torch.cat([blended(i, j) for j in range(len(columns))], dim=4) for i in range(len(rows)))
    return torch.cat([*bands], dim=3)
