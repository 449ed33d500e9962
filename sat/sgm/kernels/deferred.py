"""Local operations, evaluated a box at a time.

A deferred tensor is computed straight into the slices that the next convolution reads, and never exists
whole. Only its inputs are saved for the backward pass, which recomputes each slice.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sgm.parallel.execution import Execution
from sgm.volumes.boxes import Box
from sgm.volumes.spill import Activation, Spilled
from sgm.volumes.volume import Volume, allocate, as_volume, pointwise_slices


class LocalOp(ABC):
    """A function in which a box of the result depends on a box of each input. It holds no tensors."""

    @abstractmethod
    def locate(self, box: Box) -> Sequence[Box]:
        """The box of each input, optional ones included, that `box` of the result depends on."""

    @abstractmethod
    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        """That box of the result, from those parts of the inputs, in differentiable operations."""

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        """The same as `compute`, into `out` and without gradients."""
        out.copy_(self.compute(box, *parts))

    def slices(self, shape: Sequence[int], slice_bytes: int) -> list[Box]:
        """The boxes in which to compute a whole result of this shape."""
        return pointwise_slices(shape, slice_bytes)

    def backward(self, gradient: Tensor, inputs: Sequence[Tensor], slice_bytes: int) -> list[Tensor]:
        """The inputs' gradients, from that of the whole result."""
        totals = [allocate(x.shape, x.dtype, x.device).zero_() for x in inputs]
        for box in self.slices(gradient.shape, slice_bytes):
            places = self.locate(box)[: len(inputs)]
            parts = [part.detach().requires_grad_() for part in map(Box.crop, places, inputs)]
            with torch.enable_grad():
                result = self.compute(box, *parts)
            shares = torch.autograd.grad(result, parts, box.crop(gradient).to(result.dtype))
            for place, total, share in zip(places, totals, shares, strict=True):
                place.crop(total).add_(share)
        return totals


class Deferred(Volume):
    """`op` applied to 5-D `inputs`. The result has the first input's type."""

    def __init__(self, op: LocalOp, shape: Sequence[int], *inputs: Activation) -> None:
        self.op, self.inputs = op, inputs
        self.shape, self.dtype, self.device = shape, inputs[0].dtype, inputs[0].device

    def write(self, box: Box, out: Tensor) -> None:
        self.op.write(out, box, *self.read_inputs(box))

    def read_inputs(self, box: Box) -> list[Tensor]:
        """The parts of the inputs that `box` depends on."""
        return [as_volume(x).read(part) for x, part in zip(self.inputs, self.op.locate(box), strict=False)]

    def whole(self, slice_bytes: int) -> Tensor:
        out = allocate(self.shape, self.dtype, self.device)
        for box in self.op.slices(self.shape, slice_bytes):
            self.write(box, box.crop(out))
        return out


def evaluate(x: Activation | Deferred, execution: Execution) -> Any:
    """The values of `x`: a tensor with gradients, or `Spilled` if the execution has a store."""
    if not isinstance(x, Deferred):
        return x
    if execution.store is not None:
        return Spilled.of(x, execution.store, execution.slice_bytes)
    return _Evaluate.apply(x.op, x.shape, execution.slice_bytes, *x.inputs)


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: LocalOp, shape: Sequence[int], slice_bytes: int, *inputs: Tensor) -> Tensor:
        ctx.op, ctx.slice_bytes = op, slice_bytes
        ctx.save_for_backward(*inputs)
        return Deferred(op, shape, *inputs).whole(slice_bytes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.op.backward(gradient, ctx.saved_tensors, ctx.slice_bytes)


def channels_last(x: Tensor) -> Tensor:
    """[B, C, T, H, W] viewed as [B, T, H, W, C]."""
    return x.permute(0, 2, 3, 4, 1)


def channels_first(x: Tensor) -> Tensor:
    """[B, T, H, W, C] viewed as [B, C, T, H, W]."""
    return x.permute(0, 4, 1, 2, 3)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which to accumulate values of this one."""
    return torch.promote_types(dtype, torch.float32)


def working_dtype(weight: Tensor | Volume) -> torch.dtype:
    """The type in which a layer with this weight computes: its own, or autocast's."""
    kind = weight.device.type
    if (
        weight.dtype != torch.float64
        and torch.amp.is_autocast_available(kind)
        and torch.is_autocast_enabled(kind)
    ):
        return torch.get_autocast_dtype(kind)
    return weight.dtype
