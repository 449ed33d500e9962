"""Moving between resolutions.

A *cell* is the block of fine voxels that one coarse voxel stands for. Frame 0 is a cell of its own in time.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.kernels import backend_of
from sgm.kernels.deferred import Deferred, LocalOp, evaluate, wide_dtype
from sgm.kernels.output import Cells
from sgm.kernels.refine import Averages, Coarsen, FirstCell, Refine, Regroup, fold_taps
from sgm.layers.conv import Conv, convolve_piece
from sgm.parallel.region import Region
from sgm.volumes.boxes import Box, ReceptiveField, Shape
from sgm.volumes.spill import Activation
from sgm.volumes.volume import Volume, as_volume, pointwise_slices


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
    return Deferred(Coarsen((time, space, space), region.missing_frames(time), fill, combine), shape, x)


def average(
    x: Activation, region: Region, time: int, space: int, averages: Averages, fill: FirstCell = "first"
) -> Deferred:
    """`coarsen` by taking means, for which a backend may have a kernel."""
    op = backend_of(region, x).average((time, space, space), region.missing_frames(time), fill, averages)
    return Deferred(op, (x.shape[0], averages.channels, *region.zoomed((1 / time, 1 / space)).box.shape), x)


def refine(
    x: Activation,
    region: Region,
    time: int,
    space: int,
    channels: int,
    split: Regroup,
    split_first: Regroup | None = None,
) -> Deferred:
    """Upsample `x` by `time` and `space`, as depth-to-space does. Frame 0 keeps the last frame of its cell.

    Args:
        channels: Of the result.
        split: From voxels, [B, T, H, W, C], to cells, [B, T, H, W, frames, rows, columns, channels]. An
            axis of length 1 is repeated.
        split_first: The same for frame 0, if its channels are laid out otherwise.
    """
    fine = region.zoomed((time, space))
    leads = (fine.missing_frames(time), 0, 0)
    op = Refine((time, space, space), leads, split, split_first if region.first else None)
    return Deferred(op, (x.shape[0], channels, *fine.box.shape), x)


def cells_for(
    x: Activation, channels: int, region: Region, time: int, space: int, phases: Shape, overhang: int = 0
) -> Cells:
    """The depth-to-space of so many `channels`, which hold `phases` frames, rows and columns of each cell.

    `overhang` pixels of the first row and column of cells lie outside the piece.
    """
    fine = region.zoomed((time, space))
    leads = (fine.missing_frames(time), overhang, overhang)
    op = backend_of(region, x).interleave((time, space, space), leads, phases)
    return Cells(op, (x.shape[0], channels // math.prod(phases), *fine.box.shape))


def interleave(x: Activation, region: Region, time: int, space: int, phases: Shape) -> Activation:
    """`refine` for channels that hold `phases` frames, rows and columns of each cell, in that order."""
    return _spread(x, cells_for(x, x.shape[1], region, time, space, phases), region)


def _spread(x: Activation, cells: Cells, region: Region) -> Activation:
    return _plus(evaluate(Deferred(cells.op, cells.shape, x), region.execution), cells.shortcut, region)


def _plus(y: Any, shortcut: Volume | None, region: Region) -> Activation:
    return y if shortcut is None else y.add_(shortcut.whole(region.execution.slice_bytes))


def convolve_to_cells(
    x: Activation | Deferred,
    conv: Conv,
    weight: Tensor,
    bias: Tensor | None,
    region: Region,
    cells: Cells,
    reaches: Sequence[ReceptiveField] | None = None,
) -> Activation:
    """`conv` with this weight, bias and reach, spread over `cells`: in one pass, where the backend can."""
    convolve = partial(
        convolve_piece,
        x,
        weight,
        bias,
        region,
        reaches or conv.reaches,
        conv.stepping,
        conv.fill,
        conv,
        border=conv.border,
    )
    if backend_of(region, weight).fuses and not torch.is_grad_enabled() and region.execution.store is None:
        return convolve(norm_groups=conv.norm_groups, cells=cells)
    return _spread(convolve(), cells, region)


def repeat(x: Activation, region: Region, time: int, space: int) -> Activation:
    """Nearest-neighbour upsampling of `x` by `time` and `space`."""
    return x if time == space == 1 else interleave(x, region, time, space, (1, 1, 1))


def upsample_convolve(
    x: Activation, conv: Conv, region: Region, time: int = 1, shortcut: Volume | None = None
) -> Activation:
    """Double the height and width, apply a 3x3 `conv` to each frame, and repeat frames `time` times.

    Three neighbours in an enlarged row are two of the original, so each of the four pixels around an
    original corner has a 2x2 kernel of its own: 4 taps instead of 9, and no enlarged input.

        x          a       b              left  = (w0 + w1) a + w2 b
        enlarged   a   a | b   b          right = w0 a + (w1 + w2) b

    A `shortcut` is added to the result, which must not be spilled.
    """
    backend = backend_of(region, x)
    if not backend.rewrites:
        return _plus(conv(repeat(x, region, time, 2), region.zoomed((time, 2))), shortcut, region)
    weight = backend.cached((conv, "folded"), lambda: backend.fold_enlargement(conv.weight))
    bias = None if conv.bias is None else conv.bias.repeat(4)
    corners = cells_for(x, len(weight), region, time, 2, (1, 2, 2), overhang=1)
    return convolve_to_cells(x, conv, weight, bias, region, corners._replace(shortcut=shortcut))


def upsample_convolve_causal(x: Activation, conv: Conv, region: Region, time: int) -> Activation:
    """Double the height and width, repeat frames `time` (1 or 2) times, and then apply a 3x3x3 `conv`.

    `conv` is causal, and repeats frame 0. Doubled frames fold as `upsample_convolve`'s rows do, so each voxel
    has a 2x2x2 kernel: 8 taps instead of 27.
    """
    backend = backend_of(region, x)
    if not backend.rewrites:
        return conv(repeat(x, region, time, 2), region.zoomed((time, 2)))

    def fold() -> Tensor:
        wide = conv.weight.to(wide_dtype(conv.weight.dtype))
        phases = [wide] if time == 1 else fold_taps(wide, 2).unbind()
        folded = [backend.fold_enlargement(phase.flatten(1, 2)).to(conv.weight.dtype) for phase in phases]
        return torch.cat(folded).unflatten(1, (conv.in_channels, -1))

    weight = backend.cached((conv, "folded"), fold)
    bias = None if conv.bias is None else conv.bias.repeat(4 * time)
    taps = weight.shape[2]
    reaches = (ReceptiveField(taps, 1, taps - 1, 0), *conv.reaches[1:])
    corners = cells_for(x, len(weight), region, time, 2, (time, 2, 2), overhang=1)
    return convolve_to_cells(x, conv, weight, bias, region, corners, reaches)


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
