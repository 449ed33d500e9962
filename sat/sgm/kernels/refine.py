"""Between each voxel and a cell of finer ones, in PyTorch operations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from sgm.kernels.deferred import LocalOp, channels_first, channels_last, wide_dtype
from sgm.volumes.boxes import Box, Shape, ceil_div

Regroup = Callable[[Tensor], Tensor]
"""Between coarse voxels [B, T, H, W, C] and their cells [B, T, H, W, frames, rows, columns, C']."""
FirstCell = Literal["zeros", "first", "alone"]
"""What completes frame 0's cell in time: zeros, copies of that frame, or nothing."""

AXES = "thwc"
"""A cell's frames, rows, columns and channels. An *order* has these letters, the slowest in memory first."""


@dataclass(frozen=True)
class Refine(LocalOp):
    """`split` gives each voxel's cell. Along an axis of length 1, the cell repeats its value."""

    cell: Shape
    leads: Shape  # what is dropped from the first cell along each axis
    split: Regroup
    split_first: Regroup | None = None  # in its place for frame 0, if the piece begins with that

    def locate(self, box: Box) -> Sequence[Box]:
        spans = (
            range((span.start + lead) // cell, ceil_div(span.stop + lead, cell))
            for span, cell, lead in zip(box, self.cell, self.leads, strict=True)
        )
        return [Box(*spans)]

    def cells_of(self, coarse: Box) -> Box:
        """The fine voxels that a box of coarse ones gives. Some may lie outside the result."""
        axes = zip(coarse, self.cell, self.leads, strict=True)
        return Box(*(range(span.start * cell - lead, span.stop * cell - lead) for span, cell, lead in axes))

    def leads_of(self, box: Box) -> Shape:
        """How far into its first cell a box of the result begins."""
        axes = zip(box, self.cell, self.leads, strict=True)
        return tuple((span.start + lead) % cell for span, cell, lead in axes)

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        voxels, full = channels_last(parts[0]), (-1, -1, -1, -1, *self.cell, -1)
        cells = self.split(voxels).expand(full)
        if self.split_first is not None and box.time.start == 0:
            cells = torch.cat([self.split_first(voxels[:, :1]).expand(full), cells[:, 1:]], 1)
        x = cells.permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4).flatten(1, 2)
        for dim, (span, lead) in enumerate(zip(box, self.leads_of(box), strict=True), start=1):
            x = x.narrow(dim, lead, len(span))
        return channels_first(x)


class Phases(tuple[int, ...]):
    """The `Regroup` of channels that hold so many frames, rows and columns of a cell, in that order."""

    def __call__(self, voxels: Tensor) -> Tensor:
        return voxels.unflatten(4, (*self, -1))


@dataclass(frozen=True)
class Repeats:
    """The `Regroup` that repeats a voxel's channels until they fill a cell with `channels` in each voxel."""

    cell: Shape
    channels: int
    order: str
    tiled: bool = False  # repeat the channels as a whole (a b a b), and not each in turn (a a b b)

    def __call__(self, voxels: Tensor) -> Tensor:
        times = self.channels * math.prod(self.cell) // voxels.shape[4]
        repeated = voxels.tile(times) if self.tiled else voxels.repeat_interleave(times, dim=4)
        return to_cells(repeated, self.cell[0], self.cell[1], self.order)


@dataclass(frozen=True)
class Averages:
    """The `Regroup` that flattens a cell, and averages consecutive values until `channels` are left."""

    channels: int
    order: str

    def __call__(self, cells: Tensor) -> Tensor:
        if self.order[0] == "c" and self.channels == cells.shape[7]:  # plain pooling, which needs no copy
            return cells.mean((4, 5, 6))
        return from_cells(cells, self.order).unflatten(4, (self.channels, -1)).mean(5)


@dataclass(frozen=True)
class Coarsen(LocalOp):
    """`combine` gives each cell's voxel."""

    cell: Shape
    lead: int  # frames missing from the first cell
    fill: FirstCell
    combine: Regroup

    def locate(self, box: Box) -> Sequence[Box]:
        axes = zip(box, self.cell, (self.lead, 0, 0), strict=True)
        spans = (
            range(max(0, span.start * cell - lead), span.stop * cell - lead) for span, cell, lead in axes
        )
        return [Box(*spans)]

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        x = channels_last(parts[0])
        has_first = self.lead and box.time.start == 0
        if has_first:
            filler = torch.zeros_like(x[:, :1]) if self.fill == "zeros" else x[:, :1]
            x = torch.cat([filler] * self.lead + [x], 1)
        for dim in (3, 2, 1):
            x = x.unflatten(dim, (-1, self.cell[dim - 1]))
        cells = x.permute(0, 1, 3, 5, 2, 4, 6, 7)
        voxels = self.combine(cells)
        if has_first and self.fill == "alone":
            voxels = torch.cat([self.combine(cells[:, :1, :, :, :1]), voxels[:, 1:]], 1)
        return channels_first(voxels)


def to_cells(voxels: Tensor, time: int, space: int, order: str) -> Tensor:
    """[B, T, H, W, channels in `order`] as [B, T, H, W, frames, rows, columns, C]."""
    sizes = {"t": time, "h": space, "w": space, "c": voxels.shape[4] // (time * space**2)}
    return _reordered(voxels.unflatten(4, [sizes[axis] for axis in order]), order, AXES)


def from_cells(cells: Tensor, order: str) -> Tensor:
    """The inverse of `to_cells`."""
    return _reordered(cells, AXES, order).flatten(4)


def _reordered(cells: Tensor, old: str, new: str) -> Tensor:
    return cells.permute(0, 1, 2, 3, *(4 + old.index(axis) for axis in new))


def fold_enlargement(weight: Tensor) -> Tensor:
    """The weight of `upsample_convolve`: [out, in, 3, 3] to [row phase * column phase * out, in, 2, 2]."""
    return fold_taps(fold_taps(weight.to(wide_dtype(weight.dtype)), -1), -2).flatten(0, 2).to(weight.dtype)


def fold_taps(taps: Tensor, dim: int) -> Tensor:
    """Three taps along a doubled axis, as two taps for each of its two phases. The phases come first."""
    first, middle, last = taps.unbind(dim)
    return torch.stack([torch.stack([first + middle, last], dim), torch.stack([first, middle + last], dim)])
