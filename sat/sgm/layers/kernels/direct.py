"""The convolution that PyTorch provides: the plain form, and the default on GPUs."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.layers.deferred import channels_first, channels_last, wide_dtype
from sgm.parallel.boxes import Shape


@dataclass(frozen=True)
class Stepping:
    """A convolution's arguments other than its tensors and padding."""

    stride: Shape = (1, 1, 1)
    dilation: Shape = (1, 1, 1)
    groups: int = 1


class Algorithm(Protocol):
    """An unpadded convolution with one weight, applied to slice after slice. It lives for one call."""

    dtype: torch.dtype  # of the slices that it takes
    tile: Shape  # slices are best cut at multiples of this

    def forward(self, x: Tensor) -> Tensor: ...

    def input_gradient(self, x: Tensor, gradient: Tensor) -> Tensor: ...

    def add_weight_gradient(self, x: Tensor, gradient: Tensor) -> None: ...

    def weight_gradient(self) -> Tensor:
        """The sum of what `add_weight_gradient` was given."""


class Direct:
    tile: Shape = (1, 1, 1)

    def __init__(self, weight: Tensor, stepping: Stepping, dtype: torch.dtype) -> None:
        self.weight = weight.to(dtype).contiguous(memory_format=torch.channels_last_3d)
        self.stepping, self.dtype = stepping, dtype
        self._total: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        stepping = self.stepping
        if self.weight.shape[2:] == (1, 1, 1) and stepping == Stepping():
            return channels_first(F.linear(channels_last(x).contiguous(), self.weight.flatten(1)))
        return F.conv3d(x, self.weight, None, stepping.stride, 0, stepping.dilation, stepping.groups)

    def input_gradient(self, x: Tensor, gradient: Tensor) -> Tensor:
        return self._backward(x, gradient, [True, False, False])[0]

    def add_weight_gradient(self, x: Tensor, gradient: Tensor) -> None:
        share = self._backward(x, gradient, [False, True, False])[1].to(wide_dtype(self.dtype))
        self._total = share if self._total is None else self._total.add_(share)

    def weight_gradient(self) -> Tensor:
        return torch.zeros_like(self.weight) if self._total is None else self._total

    def _backward(self, x: Tensor, gradient: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
        stride, dilation, groups = self.stepping.stride, self.stepping.dilation, self.stepping.groups
        return torch.ops.aten.convolution_backward(
            gradient, x, self.weight, None, stride, [0] * 3, dilation, False, [0] * 3, groups, wanted
        )
