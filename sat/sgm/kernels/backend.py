"""Backends: everything that the layers ask of a device. The plain one defines the results."""

import copy
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from sgm.kernels import cost, norms
from sgm.kernels.algorithms import (
    Algorithm,
    Direct,
    Limits,
    Planes,
    Scaled,
    SpaceWinograd,
    Stepping,
    TimeWinograd,
    Winograd,
)
from sgm.kernels.deferred import LocalOp, channels_first, channels_last, wide_dtype
from sgm.kernels.norms import Affine, Modulate, UnitLength
from sgm.kernels.output import Output, RunMoments
from sgm.kernels.refine import Averages, Coarsen, FirstCell, Phases, Refine, fold_enlargement
from sgm.kernels.transforms import IDENTITY, Filtering, Transform, minimal_filtering, space_filtering
from sgm.parallel.exchange import Fill
from sgm.parallel.windows import Moments
from sgm.volumes.boxes import Box, Shape
from sgm.volumes.volume import TensorVolume, Volume, allocate

Layout = TypeVar("Layout", Tensor, Algorithm)

# Inputs outside this range take a second pass. Those of a norm seldom do.
_FLOAT16_INPUTS = (0.5, 128.0)
_FLOAT16_PRODUCTS = 60000.0  # the type's largest value, less room for rounding


@dataclass(frozen=True)
class Method:
    """How to multiply: directly, in tiles of frames (an int), or in tiles along all three axes."""

    dtype: torch.dtype
    tile: int | Shape | None = None
    first_frame: Fill | None = None  # set to compute frame 0 alone, which has this before it
    space: int | None = None  # the side of `SpaceWinograd`'s tiles, with or without tiles of frames
    scaled: bool = False  # without tiles: whether `dtype` is too narrow to hold the values as they are

    def taps_of(self, weight: Tensor) -> Tensor:
        """The kernel to apply. Frame 0's taps see one picture or zeros, so a 2-D one does for them all."""
        if self.first_frame is None:
            return weight
        return weight.sum(2, keepdim=True) if self.first_frame == "first" else weight[:, :, -1:]


class Backend:
    """The plain backend: PyTorch's operations, in the order in which the model states them.

    A backend serves one call or one stream. Tensors are [B, C, T, H, W].

    Args:
        cache_bytes: The most that it may keep of weights laid out for its algorithms.
    """

    rewrites = False
    """Whether layers may use exact rewrites, such as folding an enlargement into its convolution."""
    fuses = False
    """Whether a convolution should be handed the depth-to-space and the shortcut that follow it."""

    def __init__(self, cache_bytes: int = 0) -> None:
        self._cache_bytes, self._used = cache_bytes, 0
        self.layouts: dict[Hashable, Any] = {}
        self._stamps: list[tuple[int, int]] = []

    def cached(self, key: Hashable, make: Callable[[], Layout]) -> Layout:
        """`make()`, which must depend on weights alone. Kept under `key` if gradients are off and it fits."""
        if torch.is_grad_enabled():
            return make()
        if (layout := self.layouts.get(key)) is None:
            self.keep(key, layout := make())
        return layout

    def keep(self, key: Hashable, layout: Tensor | Algorithm) -> None:
        """Add to `layouts` if there is room. They are inputs and outputs of a chunk's recording."""
        if self._used + layout.nbytes <= self._cache_bytes:
            self.layouts[key] = layout
            self._used += layout.nbytes

    def drop_stale(self, weights: Iterable[Tensor]) -> None:
        """Empty the cache if the weights were replaced or written to since the last call of this."""
        stamps = [(weight.data_ptr(), 0 if weight.is_inference() else weight._version) for weight in weights]
        if stamps != self._stamps:
            self.layouts, self._used, self._stamps = {}, 0, stamps

    def fork(self) -> Self:
        """A backend for another call, which starts with the layouts that this one has made."""
        twin = copy.copy(self)
        twin.layouts = dict(self.layouts)
        return twin

    def close(self) -> None:
        """Empty the cache for good. A graph keeps its backend alive for as long as anyone holds the loss."""
        self.layouts, self._cache_bytes = {}, 0

    def frame_moments(self, x: Tensor, groups: int, slice_bytes: int) -> tuple[Tensor, Tensor]:
        """The [B, T, groups] mean and variance of each frame of `x`."""
        return norms.frame_moments(x, groups, slice_bytes)

    def frame_moments_backward(
        self, x: Tensor, mean: Tensor, mean_gradient: Tensor, variance_gradient: Tensor, slice_bytes: int
    ) -> Tensor:
        """The gradient of `x`, from those of its moments."""
        return norms.frame_moments_backward(x, mean, mean_gradient, variance_gradient, slice_bytes)

    def measuring(self, out: Tensor, groups: int) -> AbstractContextManager[RunMoments | None]:
        """Round the slices that write `out`, whose `frame_moments` will probably be asked for next."""
        return nullcontext()

    def group_affine(self, moments: Moments, affine: Affine) -> tuple[Tensor, Tensor]:
        """The scale and shift that a group norm amounts to, in at least float32."""
        return norms.group_affine(moments, affine)

    def modulate(self, cell: Shape, silu: bool) -> LocalOp:
        """The operation `x * scale + shift`, with one value to each `cell` of pixels."""
        return Modulate(cell, silu)

    def unit_length(self, silu: bool, eps: float = 0.0) -> LocalOp:
        """The operation of an RMS norm. `eps` is added to each voxel's squared length."""
        return UnitLength(silu, eps)

    def interleave(self, cell: Shape, leads: Shape, phases: Shape) -> Refine:
        """The operation of depth-to-space. See `Refine` and `Phases`."""
        return Refine(cell, leads, Phases(phases))

    def average(self, cell: Shape, lead: int, fill: FirstCell, averages: Averages) -> LocalOp:
        """The operation of pooling, and of a shortcut round a downsampling. See `Coarsen`."""
        return Coarsen(cell, lead, fill, averages)

    def fold_enlargement(self, weight: Tensor) -> Tensor:
        """The four 2x2 kernels that a 3x3 one amounts to on a picture that is enlarged twice."""
        return fold_enlargement(weight)

    def method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        """How to multiply in a convolution of stride 1. Only the weight's shape and device count."""
        return self.direct(weight, dtype)

    def strided_method(self, weight: Tensor, dtype: torch.dtype) -> Method:
        """The same for a convolution with a stride, a dilation or groups."""
        return self.direct(weight, dtype)

    def adjoint_method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        """The same for a convolution that gives another's input gradient."""
        return self.method(weight, dtype, batch, outputs, slice_bytes)

    def backward_method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        """The same for the weight's gradient. It sums over every pixel, which float16 cannot hold."""
        method = self.method(weight, dtype, batch, outputs, slice_bytes)
        has_adjoint = not (isinstance(method.tile, int) or method.space or method.scaled)
        return method if has_adjoint else self.direct(weight, dtype)

    def block(self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int) -> int:
        """How many output channels of such a convolution to compute at a time."""
        return len(weight)

    def direct(self, weight: Tensor, dtype: torch.dtype) -> Method:
        """How to convolve directly. A CPU that emulates a 16-bit type is far faster in float32."""
        return Method(wide_dtype(dtype) if weight.is_cpu and not cost.cpu_rates(dtype) else dtype)

    def lay_out(self, weight: Tensor, stepping: Stepping, method: Method) -> Algorithm:
        """The algorithm that `method` names, with `weight` converted and transformed for it."""
        weight = method.taps_of(weight)
        if isinstance(method.tile, tuple):
            return Winograd(weight, method.tile, method.dtype)
        if not (method.tile or method.space or method.scaled):
            return Direct(weight, stepping, method.dtype)
        time = minimal_filtering(method.tile, weight.shape[2]) if method.tile else Filtering()
        limits = weight_limits = None
        if method.dtype == torch.float16:
            # No product can overflow, even if all its terms are as large as they may be.
            terms = weight.shape[1] * math.prod(weight.shape[3:] if method.tile else weight.shape[2:])
            limits = _FLOAT16_INPUTS
            weight_limits = (_FLOAT16_PRODUCTS / (terms * limits[1]),) * 2
        planes = self.prepare(
            TensorVolume(weight), Box.of(weight.shape), method.dtype, time.weights, weight_limits
        )
        if method.space:
            return SpaceWinograd(planes, time, space_filtering(method.space, weight.shape[3]), limits)
        return TimeWinograd(planes, time, limits) if method.tile else Scaled(planes, stepping, limits)

    def load(self, algorithm: Algorithm) -> Algorithm:
        """A laid-out algorithm, ready to multiply. Tiles in space make its weight too large to keep."""
        if algorithm.space is None:
            return algorithm
        loaded = copy.copy(algorithm)
        loaded.weight = self.spread(algorithm.weight, algorithm.space.weights)
        return loaded

    def convolve_to(
        self, algorithm: Algorithm, x: Volume, box: Box, bias: Tensor | None, output: Output
    ) -> None:
        """`convolve`, and then all that `output` asks for."""
        if output.cells is None:
            self.convolve(algorithm, x, box, bias, output.residual, output.values)
            return
        op, _, shortcut = output.cells
        coarse = self.convolve_coarse(algorithm, x, box, bias, output)
        op.write(output.values, output.box, coarse)
        if shortcut is not None:
            output.values.add_(shortcut.read(output.box))

    def convolve_coarse(
        self, algorithm: Algorithm, x: Volume, box: Box, bias: Tensor | None, output: Output
    ) -> Tensor:
        """`convolve`, into the coarse voxels of the output's cells."""
        assert output.cells is not None
        op, (batch, channels, *_), _ = output.cells
        assert isinstance(op.split, Phases)
        shape = (batch, channels * math.prod(op.split), *op.locate(output.box)[0].shape)
        coarse = allocate(shape, output.values.dtype, x.device)
        self.convolve(algorithm, x, box, bias, None, coarse)
        return coarse

    def convolve(
        self,
        algorithm: Algorithm,
        x: Volume,
        box: Box,
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        """Convolve a box of `x` into `out`, in three steps: prepare, multiply, finish."""
        products, scales = self.products(algorithm, x, box)
        if algorithm.space is None:
            self.finish(products, algorithm.time.outputs, scales, bias, residual, out)
        else:
            transforms = (algorithm.time.outputs, algorithm.space.outputs)
            self.collect(products[0], transforms, scales, bias, residual, out)

    def products(self, algorithm: Algorithm, x: Volume, box: Box) -> tuple[Sequence[Tensor], list[Tensor]]:
        """The first two steps: the products, and the scalars by which they are too small."""
        values, scale = self.prepare(x, box, algorithm.dtype, algorithm.time.inputs, algorithm.limits)
        if algorithm.space is not None:
            values = self.spread(values, algorithm.space.inputs)
        return algorithm.multiply(values), [each for each in (scale, algorithm.scale) if each is not None]

    def spread(self, planes: Tensor, transform: Transform) -> Tensor:
        """[B, C, T, H, W] transformed along height and width: [products² * B, C, T, down, across]."""
        pixels = channels_last(planes).to(wide_dtype(planes.dtype))
        tiles = transform.spread(transform.spread(pixels, 3), 3)
        return channels_first(tiles.flatten(0, 2)).to(planes.dtype)

    def collect(
        self,
        tiles: Tensor,
        transforms: tuple[Transform, Transform],
        scales: Sequence[Tensor],
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        """`finish` for products that are tiles in space. `transforms` are those in time and in space."""
        time, space = transforms
        products = channels_last(tiles).to(wide_dtype(tiles.dtype))
        products = products.unflatten(0, (space.products, space.products, -1))
        planes = channels_first(space.collect(space.collect(products, 3, out.shape[3]), 3, out.shape[4]))
        self.finish(planes.chunk(time.products), time, scales, bias, residual, out)

    def prepare(
        self,
        x: Volume,
        box: Box,
        dtype: torch.dtype,
        transform: Transform = IDENTITY,
        limits: Limits | None = None,
    ) -> Planes:
        """The step before the multiplications: a box of `x`, borders included, transformed along time."""
        working = dtype if limits is None and _is_exact(transform, dtype) else wide_dtype(dtype)
        planes = channels_first(transform.spread(channels_last(x.read(box, working)), 1).flatten(0, 1))
        if limits is None:
            return Planes(planes.to(dtype))
        peak = planes.abs().nan_to_num(0, 0).amax().clamp_min(1e-30)
        scale = torch.where((peak < limits[0]) | (peak > limits[1]), peak / limits[1], 1)
        return Planes((planes / scale).to(dtype), scale)

    def finish(
        self,
        products: Sequence[Tensor],
        transform: Transform,
        scales: Sequence[Tensor],
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        """The step after: products to frames, times `scales`, plus bias and residual (which may be `out`)."""
        y = products[0]
        if transform != IDENTITY:
            planes = torch.stack([channels_last(product) for product in products])
            y = channels_first(transform.collect(planes.float() if scales else planes, 1, out.shape[2]))
        for scale in scales:
            y = y.float() * scale
        offset = y.new_zeros(()) if bias is None else bias.view(-1, 1, 1, 1)
        if residual is None:
            torch.add(y, offset, out=out)
        else:
            torch.add(residual, y.add_(offset), out=out)


class TorchBackend(Backend):
    """PyTorch's operations with the exact rewrites, and Winograd's filtering on the CPU."""

    rewrites = True

    def method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        if not weight.is_cpu or dtype == torch.float64:
            return self.direct(weight, dtype)
        if rates := cost.cpu_rates(dtype):
            return Method(dtype, cost.cheapest_time_tile(tuple(weight.shape), batch, outputs, rates))
        return Method(torch.float32, cost.cheapest_tile(tuple(weight.shape), batch, outputs, slice_bytes))

    def block(self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int) -> int:
        if not weight.is_cpu or dtype == torch.float64 or cost.cpu_rates(dtype):
            return len(weight)
        return cost.cheapest_block(tuple(weight.shape), batch, outputs, slice_bytes)


class CompiledBackend(TorchBackend):
    """The same, with each norm and its SiLU fused by `torch.compile`."""

    def modulate(self, cell: Shape, silu: bool) -> LocalOp:
        return Modulate(cell, silu, compiled=True)

    def unit_length(self, silu: bool, eps: float = 0.0) -> LocalOp:
        return UnitLength(silu, eps, compiled=True)


@functools.cache
def _is_exact(transform: Transform, dtype: torch.dtype) -> bool:
    matrix = torch.tensor(transform.matrix, dtype=torch.float64, device="cpu")
    return torch.equal(matrix.to(dtype).double(), matrix)
