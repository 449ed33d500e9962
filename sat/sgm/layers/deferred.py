"""Local operations, evaluated a box at a time.

Without gradients, a deferred tensor is computed straight into the slices that the next convolution
reads, and never exists whole. With them, only its inputs are saved: the backward pass recomputes
each slice.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sgm.parallel.boxes import Box
from sgm.parallel.volume import Volume, allocate, pointwise_slices


class LocalOp(ABC):
    """A function in which a box of the result depends on a box of each input. It holds no tensors."""

    @abstractmethod
    def locate(self, box: Box) -> Sequence[Box]:
        """The box of each input that `box` of the result depends on."""

    @abstractmethod
    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        """That box of the result, from those parts of the inputs, in differentiable operations."""

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        out.copy_(self.compute(box, *parts))


class Deferred(Volume):
    """`op` applied to 5-D `inputs`. The result has the first input's type."""

    def __init__(self, op: LocalOp, shape: Sequence[int], *inputs: Tensor) -> None:
        self.op, self.inputs = op, inputs
        self.shape, self.dtype, self.device = shape, inputs[0].dtype, inputs[0].device

    def write(self, box: Box, out: Tensor) -> None:
        self.op.write(out, box, *map(Box.crop, self.op.locate(box), self.inputs))


def evaluate(x: Tensor | Deferred, slice_bytes: int) -> Tensor:
    """`x` as a tensor, with gradients."""
    return x if isinstance(x, Tensor) else _Evaluate.apply(x.op, x.shape, slice_bytes, *x.inputs)


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: LocalOp, shape: Sequence[int], slice_bytes: int, *inputs: Tensor) -> Tensor:
        ctx.op, ctx.slice_bytes = op, slice_bytes
        ctx.save_for_backward(*inputs)
        return Deferred(op, shape, *inputs).whole(slice_bytes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = [allocate(x.shape, x.dtype, x.device).zero_() for x in inputs]
        for box in pointwise_slices(gradient.shape, ctx.slice_bytes):
            places = ctx.op.locate(box)
            parts = [part.detach().requires_grad_() for part in map(Box.crop, places, inputs)]
            with torch.enable_grad():
                result = ctx.op.compute(box, *parts)
            shares = torch.autograd.grad(result, parts, box.crop(gradient).to(result.dtype))
            for place, total, share in zip(places, totals, shares, strict=True):
                place.crop(total).add_(share)
        return None, None, None, *totals


def channels_last(x: Tensor) -> Tensor:
    """[B, C, T, H, W] viewed as [B, T, H, W, C]."""
    return x.permute(0, 2, 3, 4, 1)


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 4, 1, 2, 3)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which to accumulate values of this one."""
    return torch.promote_types(dtype, torch.float32)
