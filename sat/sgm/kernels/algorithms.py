"""The middle step of a convolution: the multiplications, which cuDNN and oneDNN do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.kernels.deferred import channels_first, channels_last, wide_dtype
from sgm.kernels.transforms import Filtering
from sgm.parallel.boxes import Shape
from sgm.parallel.volume import allocate

Limits = tuple[float, float]
"""The range in which the largest magnitude of a tensor must lie. Outside it, the tensor is rescaled."""


@dataclass(frozen=True)
class Stepping:
    """A convolution's arguments other than its tensors and padding."""

    stride: Shape = (1, 1, 1)
    dilation: Shape = (1, 1, 1)
    groups: int = 1


class Planes(NamedTuple):
    """A tensor transformed along time, ready to be multiplied."""

    values: Tensor  # [products * B, C, tiles, H, W]
    scale: Tensor | None = None  # if set, the true values are `values` times this scalar


class Algorithm(ABC):
    """An unpadded convolution with one weight, laid out once and applied to slice after slice."""

    weight: Tensor
    dtype: torch.dtype  # of the slices that it takes
    tile: Shape = (1, 1, 1)  # slices are best cut at multiples of this
    time: Filtering = Filtering()  # the transforms that the backend applies before and after
    limits: Limits | None = None  # of the input
    scale: Tensor | None = None  # of the weight, as in `Planes`

    @abstractmethod
    def multiply(self, x: Tensor) -> list[Tensor]:
        """The products, [B, C', tiles, H', W'] each, of the values of `Planes`."""

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes


class Differentiable(Algorithm):
    """An algorithm with an adjoint of its own."""

    def zero_total(self) -> Tensor:
        """Where `backward` adds up the weight's gradient."""
        return allocate(self.weight.shape, wide_dtype(self.dtype), self.weight.device).zero_()

    @abstractmethod
    def backward(self, x: Tensor, gradient: Tensor, for_input: bool, total: Tensor | None) -> Tensor | None:
        """Return the slice's gradient if `for_input`, and add the weight's to `total` if there is one."""

    def weight_gradient(self, total: Tensor) -> Tensor:
        return total


class Direct(Differentiable):
    """The convolution that PyTorch provides."""

    def __init__(self, weight: Tensor, stepping: Stepping, dtype: torch.dtype) -> None:
        layout = torch.channels_last_3d
        self.weight = weight.to(dtype, memory_format=layout).contiguous(memory_format=layout)
        self.stepping, self.dtype = stepping, dtype

    def multiply(self, x: Tensor) -> list[Tensor]:
        weight, stepping = self.weight, self.stepping
        if weight.shape[2:] == (1, 1, 1) and stepping == Stepping():
            return [channels_first(F.linear(channels_last(x).contiguous(), weight.flatten(1)))]
        if weight.shape[2] == stepping.stride[0] == 1:
            return [_convolve_frames(x, weight, stepping)]
        return [F.conv3d(x, weight, None, stepping.stride, 0, stepping.dilation, stepping.groups)]

    def backward(self, x: Tensor, gradient: Tensor, for_input: bool, total: Tensor | None) -> Tensor | None:
        stride, dilation, groups = self.stepping.stride, self.stepping.dilation, self.stepping.groups
        none, wanted = [0, 0, 0], [for_input, total is not None, False]
        x_gradient, share, _ = torch.ops.aten.convolution_backward(
            gradient, x, self.weight, None, stride, none, dilation, False, none, groups, wanted
        )
        if total is not None:
            total += share
        return x_gradient


class TimeWinograd(Algorithm):
    """Winograd's minimal filtering along time alone: one 2-D convolution for each product.

    Four frames take six of them instead of twelve, and the transforms round little enough for 16 bits.
    """

    def __init__(self, weight: Planes, time: Filtering, limits: Limits | None) -> None:
        self.weight, self.scale = weight
        self.dtype, self.tile = self.weight.dtype, (time.outputs.step, 1, 1)
        self.time, self.limits = time, limits

    def multiply(self, x: Tensor) -> list[Tensor]:
        count = self.time.inputs.products
        pairs = zip(x.chunk(count), self.weight.chunk(count), strict=True)
        return [_convolve_frames(plane, weight, Stepping()) for plane, weight in pairs]


def _convolve_frames(x: Tensor, weight: Tensor, stepping: Stepping) -> Tensor:
    """A convolution with one tap in time, as a 2-D one over a batch of frames."""
    frames = channels_last(x).contiguous().flatten(0, 1).permute(0, 3, 1, 2)
    y = F.conv2d(
        frames, weight[:, :, 0], None, stepping.stride[1:], 0, stepping.dilation[1:], stepping.groups
    )
    return y.unflatten(0, (len(x), x.shape[2])).transpose(1, 2)
