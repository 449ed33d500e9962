"""The per-voxel halves of the norms, fused with SiLU."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.kernels.deferred import LocalOp, channels_first, channels_last, wide_dtype
from sgm.parallel.boxes import Box, Shape

_IN_CACHE = 2**18  # values


@dataclass(frozen=True)
class Modulate(LocalOp):
    """`x * scale + shift`, where one value of `scale` and `shift` serves a cell of pixels."""

    cell: Shape  # rows and columns
    silu: bool
    compiled: bool = False

    def locate(self, box: Box) -> Sequence[Box]:
        rows, columns = (
            range(span.start // cell, -(-span.stop // cell))
            for span, cell in zip(box[1:], self.cell, strict=True)
        )
        cells = Box(box.time, rows, columns)
        return box, cells, cells

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        function = _compiled(_modulate) if self.compiled else _modulate
        return channels_first(function(*self._aligned(box, *parts), self.silu).flatten(4, 5).flatten(2, 3))

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        if self.compiled:
            return super().write(out, box, *parts)
        x, scale, shift = self._aligned(box, *parts)
        for frames, source, target in _in_one_type(x, channels_last(out).view(x.shape)):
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
class UnitLength(LocalOp):
    """Each voxel's channels scaled to length 1, times a [1, C, 1, 1, 1] gain."""

    silu: bool
    compiled: bool = False

    def locate(self, box: Box) -> Sequence[Box]:
        return box, Box.of((1, 1, 1))

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        x, gain = map(channels_last, parts)
        return channels_first(
            (_compiled(_unit_length) if self.compiled else _unit_length)(x, gain, self.silu)
        )

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        if self.compiled:
            return super().write(out, box, *parts)
        x, gain = map(channels_last, parts)
        for _, source, target in _in_one_type(x, channels_last(out)):
            torch.div(source, _length(source), out=target).mul_(gain)
            if self.silu:
                F.silu(target, inplace=True)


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


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide_dtype(x.dtype)).clamp_min(1e-12)


def _unit_length(x: Tensor, gain: Tensor, silu: bool) -> Tensor:
    y = x / _length(x) * gain
    return F.silu(y) if silu else y


@functools.cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=True)
