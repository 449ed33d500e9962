"""Backends: everything that the layers ask of a device. The plain one defines the results."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from sgm.kernels import cost, norms
from sgm.kernels.algorithms import Algorithm, Direct, Limits, Planes, Stepping, TimeWinograd, Winograd
from sgm.kernels.deferred import LocalOp, channels_first, channels_last, wide_dtype
from sgm.kernels.norms import Modulate, UnitLength
from sgm.kernels.refine import Phases, Refine
from sgm.kernels.transforms import IDENTITY, Transform, minimal_filtering
from sgm.parallel.boxes import Box, Shape
from sgm.parallel.exchange import Fill
from sgm.parallel.volume import TensorVolume, Volume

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

    def modulate(self, cell: Shape, silu: bool) -> LocalOp:
        """The operation `x * scale + shift`, with one value to each `cell` of pixels."""
        return Modulate(cell, silu)

    def unit_length(self, silu: bool, eps: float = 0.0) -> LocalOp:
        """The operation of an RMS norm. `eps` is added to each voxel's squared length."""
        return UnitLength(silu, eps)

    def interleave(self, cell: Shape, leads: Shape, phases: Shape) -> LocalOp:
        """The operation of depth-to-space. See `Refine` and `Phases`."""
        return Refine(cell, leads, Phases(phases))

    def method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        """How to multiply in a convolution of stride 1. Only the weight's shape and device count."""
        return self.direct(weight, dtype)

    def backward_method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        """The same for the weight's gradient. It sums over every pixel, which float16 cannot hold."""
        method = self.method(weight, dtype, batch, outputs, slice_bytes)
        return self.direct(weight, dtype) if isinstance(method.tile, int) else method

    def block(self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int) -> int:
        """How many output channels of such a convolution to compute at a time."""
        return len(weight)

    def direct(self, weight: Tensor, dtype: torch.dtype) -> Method:
        """How to convolve directly. A CPU that emulates a 16-bit type is far faster in float32."""
        return Method(wide_dtype(dtype) if weight.is_cpu and not cost.cpu_rates(dtype) else dtype)

    def lay_out(self, weight: Tensor, stepping: Stepping, method: Method) -> Algorithm:
        """The algorithm that `method` names, with `weight` converted and transformed for it."""
        weight = method.taps_of(weight)
        if method.tile is None:
            return Direct(weight, stepping, method.dtype)
        if isinstance(method.tile, tuple):
            return Winograd(weight, method.tile, method.dtype)
        time, limits, weight_limits = minimal_filtering(method.tile, weight.shape[2]), None, None
        if method.dtype == torch.float16:
            # No product can overflow, even if all its terms are as large as they may be.
            terms = weight.shape[1] * math.prod(weight.shape[3:])
            limits = _FLOAT16_INPUTS
            weight_limits = (_FLOAT16_PRODUCTS / (terms * limits[1]),) * 2
        planes = self.prepare(
            TensorVolume(weight), Box.of(weight.shape), method.dtype, time.weights, weight_limits
        )
        return TimeWinograd(planes, time, limits)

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
        planes = self.prepare(x, box, algorithm.dtype, algorithm.time.inputs, algorithm.limits)
        scales = [scale for scale in (planes.scale, algorithm.scale) if scale is not None]
        self.finish(algorithm.multiply(planes.values), algorithm.time.outputs, scales, bias, residual, out)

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
            y = y * scale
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
