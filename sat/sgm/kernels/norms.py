"""The norms in PyTorch operations: their statistics, and their per-voxel part fused with SiLU."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.kernels.deferred import LocalOp, channels_first, channels_last, wide_dtype
from sgm.kernels.source import FusableNorm, Source
from sgm.parallel.windows import Moments, pool
from sgm.volumes.boxes import Box, Shape, boxes_between, ceil_div
from sgm.volumes.volume import allocate, pointwise_slices


def frame_moments(x: Tensor, groups: int, slice_bytes: int) -> tuple[Tensor, Tensor]:
    """[B, T, G] means and biased variances, in at least float32. Those of an empty band are zeros."""
    batch, channels, frames, height, width = x.shape
    mean, variance = x.new_zeros(2, batch, frames, channels, dtype=wide_dtype(x.dtype))
    boxes = pointwise_slices(x.shape, slice_bytes)
    parts = [
        (slice(box.time.start, box.time.stop), math.prod(box.shape[1:]) / (height * width), *moments)
        for box, moments in zip(boxes, _channel_moments(x, boxes), strict=True)
    ]
    for time, share, part_mean, _ in parts:
        mean[:, time].add_(part_mean, alpha=share)
    by_group = (groups, channels // groups)
    group_mean = mean.unflatten(2, by_group).mean(3)
    centre = group_mean.repeat_interleave(by_group[1], dim=2)
    for time, share, part_mean, part_variance in parts:
        variance[:, time].add_(part_variance + (part_mean - centre[:, time]).square_(), alpha=share)
    return group_mean, variance.unflatten(2, by_group).mean(3)


def _channel_moments(x: Tensor, boxes: list[Box]) -> Iterator[tuple[Tensor, Tensor]]:
    """The [B, T, C] moments of each box of a [B, C, T, H, W] tensor."""
    # One buffer serves all: in glibc's heap, the small results would pin a hole for every box.
    largest = max((box.crop(x).numel() for box in boxes), default=0)
    buffer = x.new_empty(largest, dtype=wide_dtype(x.dtype))
    for box in boxes:
        part = channels_last(box.crop(x))
        part = buffer[: part.numel()].view(part.shape).copy_(part)
        mean = part.mean((2, 3), keepdim=True)
        yield mean[:, :, 0, 0], part.sub_(mean).square_().mean((2, 3))


def frame_moments_backward(
    x: Tensor, mean: Tensor, mean_gradient: Tensor, variance_gradient: Tensor, slice_bytes: int
) -> Tensor:
    """The gradient of `x`, from those of its [B, T, G] moments."""
    count = group_size(x, mean.shape[2])
    centre, offset, slope = (
        per_channel(values, x) for values in (mean, mean_gradient / count, variance_gradient * (2 / count))
    )
    gradient = allocate(x.shape, x.dtype, x.device)
    for box in pointwise_slices(x.shape, slice_bytes):
        time = slice(box.time.start, box.time.stop)
        centred = box.crop(x) - centre[:, :, time]
        torch.addcmul(offset[:, :, time], centred, slope[:, :, time], out=box.crop(gradient))
    return gradient


class Affine(NamedTuple):
    """A group norm's last step: `(normalised * weight + bias) * gain + offset`."""

    channels: int
    eps: float
    weight: Tensor | None  # [C], as is the next
    bias: Tensor | None
    gain: Tensor | None = None  # [B, C, T, h, w], as is the next. Both are set, or neither
    offset: Tensor | None = None


def group_affine(moments: Moments, affine: Affine) -> tuple[Tensor, Tensor]:
    """The scale and shift that a group norm amounts to: [B, C, T, 1, 1], or shaped like the gain."""
    mean, variance = _of_windows(moments)
    by_group = (mean.shape[2], affine.channels // mean.shape[2])
    scale = (variance + affine.eps).rsqrt()[..., None].expand(-1, -1, *by_group)
    if affine.weight is not None:
        scale = scale * affine.weight.view(by_group)
    if affine.bias is None:
        shift = -mean[..., None] * scale
    else:
        shift = torch.addcmul(affine.bias.view(by_group), mean[..., None], scale, value=-1)
    scale, shift = (values.flatten(2).mT[..., None, None] for values in (scale, shift))
    if affine.gain is None or affine.offset is None:
        return scale, shift
    return affine.gain * scale, torch.addcmul(affine.offset, affine.gain, shift)


def _of_windows(moments: Moments) -> tuple[Tensor, Tensor]:
    """For each of the piece's own frames, the [B, T, G] moments of its window."""
    mean, variance, cuts, own = moments
    if len(cuts) > mean.shape[1] or not own:  # every frame is a window
        return mean[:, own.start : own.stop], variance[:, own.start : own.stop]
    means, variances = [], []
    for start, stop in itertools.pairwise(cuts):
        if (count := min(stop, own.stop) - max(start, own.start)) > 0:
            pooled = pool(mean[:, start:stop], variance[:, start:stop], 1 / (stop - start), dim=1)
            means.append(pooled[0].expand(-1, count, -1))
            variances.append(pooled[1].expand(-1, count, -1))
    return torch.cat(means, 1), torch.cat(variances, 1)


def group_size(x: Tensor, groups: int) -> int:
    """How many values of one frame a group holds, and at least 1."""
    return max(1, x.shape[1] // groups * x.shape[3] * x.shape[4])


def per_channel(by_group: Tensor, x: Tensor) -> Tensor:
    """[B, T, G] as the [B, C, T, 1, 1] that broadcasts over `x`."""
    return by_group.repeat_interleave(x.shape[1] // by_group.shape[2], dim=2).mT[..., None, None]


_IN_CACHE = 2**18  # values
_ONE_VOXEL = Box.of((1, 1, 1))


@dataclass(frozen=True)
class Modulate(FusableNorm):
    """`x * scale + shift`, where one value of `scale` and `shift` serves a cell of pixels."""

    cell: Shape  # rows and columns
    silu: bool
    compiled: bool = False

    def locate(self, box: Box) -> Sequence[Box]:
        rows, columns = (
            range(span.start // cell, ceil_div(span.stop, cell))
            for span, cell in zip(box[1:], self.cell, strict=True)
        )
        cells = Box(box.time, rows, columns)
        return box, cells, cells

    def source(self, box: Box, *parts: Tensor) -> Source:
        x, scale, shift = parts
        leads = tuple(span.start % cell for span, cell in zip(box[1:], self.cell, strict=True))
        return Source(x, scale=scale, shift=shift, cell=self.cell, leads=leads, silu=self.silu)

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        function = _compiled(_modulate) if self.compiled else _modulate
        return channels_first(function(*self._aligned(box, *parts), self.silu).flatten(4, 5).flatten(2, 3))

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        if self.compiled:
            return super().write(out, box, *parts)
        # A halo cuts through cells. Those rows and columns go separately, so that the rest can broadcast.
        origins = self.locate(box)
        for piece in boxes_between([(box.time.start, box.time.stop), *map(_cell_cuts, box[1:], self.cell)]):
            places = map(Box.within, self.locate(piece), origins)
            x, scale, shift = self._aligned(piece, *map(Box.crop, places, parts))
            result = channels_last(piece.within(box).crop(out)).view(x.shape)
            for frames, source, target in _in_one_type(x, result):
                torch.addcmul(shift[:, frames], source, scale[:, frames], out=target)
                if self.silu:
                    F.silu(target, inplace=True)

    def _aligned(self, box: Box, *parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All three as [B, T, cells, rows of a cell, cells, columns of a cell, C], ready to broadcast."""
        x, scale, shift = map(channels_last, parts)
        for dim, span, cell in ((3, box.columns, self.cell[1]), (2, box.rows, self.cell[0])):
            if scale.shape[dim] > 1 and (span.start % cell or span.stop % cell):
                # A halo cuts through cells, so each line gets a copy of its own.
                scale, shift = (
                    values.repeat_interleave(cell, dim).narrow(dim, span.start % cell, len(span))
                    for values in (scale, shift)
                )
            x = x.unflatten(dim, (scale.shape[dim], -1))
            scale, shift = scale.unsqueeze(dim + 1), shift.unsqueeze(dim + 1)
        return x, scale, shift


@dataclass(frozen=True)
class UnitLength(FusableNorm):
    """Each voxel's channels scaled to length 1, times a gain, plus any shift: [B or 1, C, 1, 1, 1]."""

    silu: bool
    eps: float = 0.0  # added to the squared length
    compiled: bool = False

    def locate(self, box: Box) -> Sequence[Box]:
        return box, _ONE_VOXEL, _ONE_VOXEL

    def source(self, box: Box, *parts: Tensor) -> Source:
        x, gain, *shift = parts
        return Source(x, scale=gain, shift=shift[0] if shift else None, eps=self.eps, silu=self.silu)

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        function = _compiled(_unit_length) if self.compiled else _unit_length
        return channels_first(function(self.eps, self.silu, *map(channels_last, parts)))

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        if self.compiled:
            return super().write(out, box, *parts)
        x, gain, *shift = map(channels_last, parts)
        for _, source, target in _in_one_type(x, channels_last(out)):
            torch.div(source, _length(source, self.eps), out=target).mul_(gain)
            if shift:
                target.add_(*shift)
            if self.silu:
                F.silu(target, inplace=True)


@dataclass(frozen=True)
class Standardise(LocalOp):
    """A layer norm of each voxel's channels, with a [1, C, 1, 1, 1] weight and bias."""

    eps: float
    silu: bool

    def locate(self, box: Box) -> Sequence[Box]:
        return box, _ONE_VOXEL, _ONE_VOXEL

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        x, weight, bias = (channels_last(part).to(wide_dtype(parts[0].dtype)) for part in parts)
        y = F.layer_norm(x, x.shape[-1:], weight.flatten(), bias.flatten(), self.eps)
        return channels_first(F.silu(y) if self.silu else y)


def _cell_cuts(span: range, cell: int) -> list[int]:
    """The ends of `span`, and those of the whole cells in it."""
    inner = (ceil_div(span.start, cell) * cell, span.stop // cell * cell)
    return sorted({span.start, span.stop, *(cut for cut in inner if cut in span)})


def _in_one_type(x: Tensor, out: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Frames of `x`, [B, T, ...], and where to compute their results so that they end up in `out`.

    On mixed types, each of the CPU's operations converts whole tensors there and back. So 16-bit values go
    through one float32 buffer instead, a cache's worth at a time.
    """
    if not x.is_cpu or x.dtype == out.dtype == wide_dtype(x.dtype):
        yield slice(None), x, out
        return
    step = max(1, _IN_CACHE // max(1, x[:, :1].numel()))
    buffer = x.new_empty(x[:, :step].shape, dtype=wide_dtype(x.dtype))
    for frames in (slice(start, start + step) for start in range(0, x.shape[1], step)):
        part = buffer[:, : x[:, frames].shape[1]].copy_(x[:, frames])
        yield frames, part, part
        out[:, frames] = part


def _modulate(x: Tensor, scale: Tensor, shift: Tensor, silu: bool) -> Tensor:
    y = torch.addcmul(shift, x, scale)
    return F.silu(y) if silu else y


def _length(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide_dtype(x.dtype))
    return (length.square() + eps).sqrt() if eps else length.clamp_min(1e-12)


def _unit_length(eps: float, silu: bool, x: Tensor, gain: Tensor, shift: Tensor | None = None) -> Tensor:
    y = x / _length(x, eps) * gain
    y = y if shift is None else y + shift
    return F.silu(y) if silu else y


@functools.cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=True)
