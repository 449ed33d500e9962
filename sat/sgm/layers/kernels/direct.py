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

    def backward(self, x: Tensor, gradient: Tensor, for_input: bool, for_weight: bool) -> Tensor | None:
        """Return the slice's gradient, and add to the weight's, as asked."""

    def weight_gradient(self) -> Tensor:
        """The sum over the calls to `backward`."""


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

    def backward(self, x: Tensor, gradient: Tensor, for_input: bool, for_weight: bool) -> Tensor | None:
        stride, dilation, groups = self.stepping.stride, self.stepping.dilation, self.stepping.groups
        none, wanted = [0, 0, 0], [for_input, for_weight, False]
        x_gradient, share, _ = torch.ops.aten.convolution_backward(
            gradient, x, self.weight, None, stride, none, dilation, False, none, groups, wanted
        )
        if for_weight:
            self._total = share.to(wide_dtype(self.dtype)) if self._total is None else self._total.add_(share)
        return x_gradient

    def weight_gradient(self) -> Tensor:
        return torch.zeros_like(self.weight) if self._total is None else self._total
