"""Moving between resolutions.

A *cell* is the block of fine voxels that one coarse voxel stands for. Frame 0 is a cell of its own in time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.kernels import backend_of
from sgm.kernels.deferred import Deferred, LocalOp, channels_first, channels_last, evaluate, wide_dtype
from sgm.kernels.refine import Refine, Regroup
from sgm.layers.conv import Conv, convolve_piece
from sgm.layers.network import Stage
from sgm.parallel.boxes import Box, Shape
from sgm.parallel.exchange import Fill
from sgm.parallel.region import Region
from sgm.parallel.spill import Activation
from sgm.parallel.volume import as_volume, pointwise_slices


@dataclass(frozen=True)
class _Coarsen(LocalOp):
    cell: Shape
    lead: int  # frames missing from the first cell
    fill: Fill
    combine: Regroup

    def locate(self, box: Box) -> Sequence[Box]:
        axes = zip(box, self.cell, (self.lead, 0, 0), strict=True)
        return [
            Box(
                *(
                    range(max(0, span.start * cell - lead), span.stop * cell - lead)
                    for span, cell, lead in axes
                )
            )
        ]

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        x = channels_last(parts[0])
        if self.lead and box.time.start == 0:
            filler = x[:, :1] if self.fill == "first" else torch.zeros_like(x[:, :1])
            x = torch.cat([filler] * self.lead + [x], 1)
        for dim in (3, 2, 1):
            x = x.unflatten(dim, (-1, self.cell[dim - 1]))
        return channels_first(self.combine(x.permute(0, 1, 3, 5, 2, 4, 6, 7)))


def coarsen(
    x: Activation,
    region: Region,
    time: int,
    space: int,
    channels: int,
    combine: Regroup,
    fill: Fill = "first",
) -> Deferred:
    """Downsample `x` by `time` and `space`, as pooling and space-to-depth do.

    Args:
        channels: Of the result.
        combine: From cells, [B, T, H, W, frames, rows, columns, C], to voxels, [B, T, H, W, channels].
        fill: What completes frame 0's cell.
    """
    shape = (x.shape[0], channels, *region.zoomed((1 / time, 1 / space)).box.shape)
    return Deferred(_Coarsen((time, space, space), (time - 1) * region.first, fill, combine), shape, x)


def refine(x: Activation, region: Region, time: int, space: int, channels: int, split: Regroup) -> Activation:
    """Upsample `x` by `time` and `space`, as depth-to-space does. Frame 0 keeps the last frame of its cell.

    Args:
        channels: Of the result.
        split: From voxels, [B, T, H, W, C], to cells, [B, T, H, W, frames, rows, columns, channels]. An
            axis of length 1 is repeated.
    """
    op = Refine((time, space, space), ((time - 1) * region.first, 0, 0), split)
    shape = (x.shape[0], channels, *region.zoomed((time, space)).box.shape)
    return evaluate(Deferred(op, shape, x), region.slice_bytes, region.store)


def interleave(
    x: Activation, region: Region, time: int, space: int, phases: Shape, overhang: int = 0
) -> Activation:
    """`refine` for channels that hold `phases` frames, rows and columns of each cell, in that order.

    `overhang` pixels of the first row and column of cells lie outside the piece.
    """
    leads = ((time - 1) * region.first, overhang, overhang)
    op = backend_of(region, x).interleave((time, space, space), leads, phases)
    shape = (x.shape[0], x.shape[1] // math.prod(phases), *region.zoomed((time, space)).box.shape)
    return evaluate(Deferred(op, shape, x), region.slice_bytes, region.store)


def repeat(x: Activation, region: Region, time: int, space: int) -> Activation:
    """Nearest-neighbour upsampling of `x` by `time` and `space`."""
    return x if time == space == 1 else interleave(x, region, time, space, (1, 1, 1))


def upsample_convolve(x: Activation, conv: Conv, region: Region, time: int = 1) -> Activation:
    """Double the height and width, apply a 3x3 `conv` to each frame, and repeat frames `time` times.

    Three neighbours in an enlarged row are two of the original, so each of the four pixels around an
    original corner has a 2x2 kernel of its own: 4 taps instead of 9, and no enlarged input.

        x          a       b              left  = (w0 + w1) a + w2 b
        enlarged   a   a | b   b          right = w0 a + (w1 + w2) b
    """
    backend = backend_of(region, x)
    if not backend.rewrites:
        return conv(repeat(x, region, time, 2), region.zoomed((time, 2)))
    weight = backend.cached((conv, "folded"), lambda: _folded(conv.weight))
    bias = None if conv.bias is None else conv.bias.repeat(4)
    corners = convolve_piece(x, weight, bias, region, conv.reaches, conv.stepping, key=conv)
    return interleave(corners, region, time, 2, (1, 2, 2), overhang=1)


def _folded(weight: Tensor) -> Tensor:
    """[out, in, 3, 3] to [row phase * column phase * out, in, 2, 2]."""

    def fold(taps: Tensor, dim: int) -> Tensor:
        first, middle, last = taps.unbind(dim)
        return torch.stack(
            [torch.stack([first + middle, last], dim), torch.stack([first, middle + last], dim)]
        )

    return fold(fold(weight.to(wide_dtype(weight.dtype)), -1), -2).flatten(0, 2).to(weight.dtype)


class _ZeroFirstFrame(LocalOp):
    def locate(self, box: Box) -> Sequence[Box]:
        return [box]

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        return F.pad(parts[0][:, :, 1:], (0, 0, 0, 0, 1, 0)) if box.time.start == 0 else parts[0]


def without_first_frame(x: Activation, region: Region) -> Activation | Deferred:
    """`x` with zeros for the video's frame 0, if this piece holds it, in a form that `Conv` takes."""
    return Deferred(_ZeroFirstFrame(), x.shape, x) if region.first else x


def copy_first_frame(source: Activation, target: Activation, region: Region) -> None:
    """Overwrite the video's frame 0 in `target`, if this piece holds it."""
    if isinstance(target, Tensor):
        first = Box.of((region.first, *target.shape[3:]))
        first.crop(target).copy_(as_volume(source).read(first))
    else:
        for box in pointwise_slices((*target.shape[:2], region.first, *target.shape[3:]), region.slice_bytes):
            target.put(box, as_volume(source).read(box))


_AXES = "thwc"


class ToPatches(Stage):
    """Space-to-depth: each cell of `time` frames and `space` x `space` pixels becomes one voxel.

    Args:
        order: How a cell's frames (t), rows (h), columns (w) and channels (c) are laid out in the new
            channels, slowest first. The default is the order in memory, which copies fastest.
    """

    spills = True

    def __init__(self, channels: int, time: int, space: int, order: str = _AXES) -> None:
        super().__init__()
        self.cell, self.zoom, self.order = (time, space), (1 / time, 1 / space), order
        self.out_channels = channels * time * space**2

    def forward(self, x: Activation, region: Region) -> Activation:
        if self.cell == (1, 1):
            return x

        def flatten(cells: Tensor) -> Tensor:
            return _reordered(cells, _AXES, self.order).flatten(4)

        return evaluate(
            coarsen(x, region, *self.cell, self.out_channels, flatten), region.slice_bytes, region.store
        )


class FromPatches(Stage):
    """Depth-to-space: the inverse of `ToPatches` with the same arguments."""

    spills = True

    def __init__(self, channels: int, time: int, space: int, order: str = _AXES) -> None:
        super().__init__()
        self.cell, self.zoom, self.order = (time, space), (time, space), order
        self.in_channels, self.out_channels = channels * time * space**2, channels

    def forward(self, x: Activation, region: Region) -> Activation:
        if self.cell == (1, 1):
            return x
        time, space = self.cell
        sizes = {"t": time, "h": space, "w": space, "c": self.out_channels}

        def split(voxels: Tensor) -> Tensor:
            return _reordered(voxels.unflatten(4, [sizes[axis] for axis in self.order]), self.order, _AXES)

        return refine(x, region, time, space, self.out_channels, split)


def _reordered(cells: Tensor, old: str, new: str) -> Tensor:
    return cells.permute(0, 1, 2, 3, *(4 + old.index(axis) for axis in new))
