"""Moving between resolutions.

A *cell* is the block of fine voxels that one coarse voxel stands for. Frame 0 is a cell of its own in time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.kernels import backend_of
from sgm.kernels.deferred import Deferred, LocalOp, channels_first, channels_last, evaluate, wide_dtype
from sgm.kernels.refine import Refine, Regroup
from sgm.layers.conv import Conv, convolve_piece
from sgm.parallel.boxes import Box, Shape
from sgm.parallel.region import Region
from sgm.parallel.spill import Activation
from sgm.parallel.volume import as_volume, pointwise_slices

FirstCell = Literal["zeros", "first", "alone"]
"""What completes frame 0's cell in time: zeros, copies of that frame, or nothing."""


@dataclass(frozen=True)
class _Coarsen(LocalOp):
    cell: Shape
    lead: int  # frames missing from the first cell
    fill: FirstCell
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


def coarsen(
    x: Activation,
    region: Region,
    time: int,
    space: int,
    channels: int,
    combine: Regroup,
    fill: FirstCell = "first",
) -> Deferred:
    """Downsample `x` by `time` and `space`, as pooling and space-to-depth do.

    Args:
        channels: Of the result.
        combine: From cells, [B, T, H, W, frames, rows, columns, C], to voxels, [B, T, H, W, channels].
        fill: What completes frame 0's cell.
    """
    shape = (x.shape[0], channels, *region.zoomed((1 / time, 1 / space)).box.shape)
    return Deferred(_Coarsen((time, space, space), (time - 1) * region.first, fill, combine), shape, x)


def refine(
    x: Activation,
    region: Region,
    time: int,
    space: int,
    channels: int,
    split: Regroup,
    split_first: Regroup | None = None,
) -> Activation:
    """Upsample `x` by `time` and `space`, as depth-to-space does. Frame 0 keeps the last frame of its cell.

    Args:
        channels: Of the result.
        split: From voxels, [B, T, H, W, C], to cells, [B, T, H, W, frames, rows, columns, channels]. An
            axis of length 1 is repeated.
        split_first: The same for frame 0, if its channels are laid out otherwise.
    """
    op = Refine(
        (time, space, space), ((time - 1) * region.first, 0, 0), split, split_first if region.first else None
    )
    shape = (x.shape[0], channels, *region.zoomed((time, space)).box.shape)
    return evaluate(Deferred(op, shape, x), region.execution)


def interleave(
    x: Activation, region: Region, time: int, space: int, phases: Shape, overhang: int = 0
) -> Activation:
    """`refine` for channels that hold `phases` frames, rows and columns of each cell, in that order.

    `overhang` pixels of the first row and column of cells lie outside the piece.
    """
    leads = ((time - 1) * region.first, overhang, overhang)
    op = backend_of(region, x).interleave((time, space, space), leads, phases)
    shape = (x.shape[0], x.shape[1] // math.prod(phases), *region.zoomed((time, space)).box.shape)
    return evaluate(Deferred(op, shape, x), region.execution)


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
        for box in pointwise_slices(
            (*target.shape[:2], region.first, *target.shape[3:]), region.execution.slice_bytes
        ):
            target.put(box, as_volume(source).read(box))
