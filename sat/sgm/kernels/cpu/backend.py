"""The backend for CPUs: norm, convolution and residual in one compiled kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sgm.kernels import cost
from sgm.kernels.algorithms import Algorithm, Limits, Planes, Stepping
from sgm.kernels.backend import Method, TorchBackend
from sgm.kernels.cpu import operators
from sgm.kernels.cpu.cost import cheapest_tile
from sgm.kernels.cpu.library import MOST_TIME_TAPS
from sgm.kernels.deferred import LocalOp
from sgm.kernels.norms import Modulate, UnitLength
from sgm.kernels.output import by_channel, note_overwritten
from sgm.kernels.refine import Phases, Refine
from sgm.kernels.source import FusableNorm, Source, source_of
from sgm.kernels.transforms import IDENTITY, Transform
from sgm.volumes.boxes import Box, Shape
from sgm.volumes.volume import Volume, allocate


@dataclass(frozen=True)
class InCache(Method):
    """Winograd's filtering by the compiled kernel, which transforms the weight in the cache."""


class CpuBackend(TorchBackend):
    """Runs convolutions of stride 1, and everything between two convolutions, in our compiled kernels."""

    fuses = True

    def frame_moments(self, x: Tensor, groups: int, slice_bytes: int) -> tuple[Tensor, Tensor]:
        mean, variance = x.new_zeros(2, len(x), x.shape[2], groups, dtype=torch.float32)
        if x.numel():
            operators.cpu_frame_moments(x, mean, variance)
        return mean, variance

    def modulate(self, cell: Shape, silu: bool) -> LocalOp:
        return _Modulate(cell, silu)

    def unit_length(self, silu: bool, eps: float = 0.0) -> LocalOp:
        return _UnitLength(silu, eps)

    def interleave(self, cell: Shape, leads: Shape, phases: Shape) -> Refine:
        return _Interleave(cell, leads, Phases(phases))

    def fold_enlargement(self, weight: Tensor) -> Tensor:
        if torch.is_grad_enabled() and weight.requires_grad:
            return super().fold_enlargement(weight)
        out = allocate((4 * len(weight), weight.shape[1], 2, 2), weight.dtype, weight.device)
        operators.cpu_fold_enlargement(weight.contiguous(), out)
        return out

    def method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        if tile := _tile(weight, dtype, batch, outputs):
            return InCache(torch.float32, tile)
        return super().method(weight, dtype, batch, outputs, slice_bytes)

    def backward_method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        return TorchBackend().backward_method(weight, dtype, batch, outputs, slice_bytes)

    def block(self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int) -> int:
        if _tile(weight, dtype, batch, outputs):
            return len(weight)
        return super().block(weight, dtype, batch, outputs, slice_bytes)

    def lay_out(self, weight: Tensor, stepping: Stepping, method: Method) -> Algorithm:
        if isinstance(method, InCache):
            return _Tiled(weight, method)
        return super().lay_out(weight, stepping, method)

    def convolve(
        self,
        algorithm: Algorithm,
        x: Volume,
        box: Box,
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        if isinstance(algorithm, _Tiled):
            algorithm.convolve(source_of(x.parts(box)), bias, residual, out)
        else:
            super().convolve(algorithm, x, box, bias, residual, out)

    def prepare(
        self,
        x: Volume,
        box: Box,
        dtype: torch.dtype,
        transform: Transform = IDENTITY,
        limits: Limits | None = None,
    ) -> Planes:
        assert limits is None  # only a GPU multiplies in scaled float16
        source = source_of(x.parts(box))
        if transform == IDENTITY and source.scale is None and source.x.shape[2:] == box.shape:
            return Planes(source.x.to(dtype))
        frames, *size = box.shape
        shape = (transform.products * x.shape[0], x.shape[1], transform.tiles(frames), *size)
        out = allocate(shape, dtype, x.device)
        operators.cpu_prepare(*source, transform.flat, transform.step, out)
        return Planes(out)

    def finish(
        self,
        products: Sequence[Tensor],
        transform: Transform,
        scales: Sequence[Tensor],
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        operators.cpu_finish(products, transform.flat, by_channel(bias), residual, out)
        note_overwritten(out, residual)


def _tile(weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape) -> Shape | None:
    """None where oneDNN is to multiply. Matrix units outrun Winograd's filtering in float32."""
    return None if cost.has_matrix_units(dtype) else cheapest_tile(tuple(weight.shape), batch, outputs)


class _Tiled(Algorithm):
    dtype = torch.float32
    slices = 2  # it needs less scratch than PyTorch's operations, and each slice transforms the weight again

    def __init__(self, weight: Tensor, method: InCache) -> None:
        assert isinstance(method.tile, tuple)
        kernel_merges = weight.shape[2] <= MOST_TIME_TAPS  # frame 0's taps, which saves a copy
        self.weight = (weight if kernel_merges else method.taps_of(weight)).contiguous()
        self.is_copy = self.weight is not weight
        self.tile = method.tile
        self.first_frame = method.first_frame if kernel_merges else None

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes if self.is_copy else 0

    def convolve(self, source: Source, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> None:
        filtering = (self.weight, self.tile, self.first_frame)
        scratch = operators.scratch_for(*filtering, out)
        operators.cpu_convolve(*source, *filtering, by_channel(bias), residual, out, scratch)
        note_overwritten(out, residual)

    def multiply(self, x: Tensor) -> list[Tensor]:
        taps = (1 if self.first_frame else self.weight.shape[2], *self.weight.shape[3:])
        size = (length - count + 1 for length, count in zip(x.shape[2:], taps, strict=True))
        out = allocate((len(x), len(self.weight), *size), self.dtype, x.device)
        self.convolve(Source(x), None, None, out)
        return [out]


class _Norm(FusableNorm):
    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        operators.cpu_prepare(*self.source(box, *parts), IDENTITY.flat, IDENTITY.step, out)


class _Modulate(_Norm, Modulate):
    pass


class _UnitLength(_Norm, UnitLength):
    pass


class _Interleave(Refine):
    split: Phases

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        operators.cpu_interleave(parts[0], self.cell, self.split, self.leads_of(box), out)
