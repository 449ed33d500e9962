"""The middle step of a convolution: the multiplications, done directly or by Winograd's minimal filtering."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.kernels.deferred import channels_first, channels_last, wide_dtype
from sgm.kernels.transforms import Filtering, Transform, minimal_filtering
from sgm.recording import Composite
from sgm.volumes.boxes import Shape, ceil_div
from sgm.volumes.volume import allocate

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


class Algorithm(Composite, ABC):
    """An unpadded convolution with one weight, laid out once and applied to slice after slice."""

    weight: Tensor
    dtype: torch.dtype  # of the slices that it takes
    tile: Shape = (1, 1, 1)  # slices are best cut at multiples of this
    slices: float = 1  # how many slices' worth it takes at once
    time: Filtering = Filtering()  # the transforms that the backend applies before and after
    space: Filtering | None = None  # and those between them, along both height and width
    limits: Limits | None = None  # of the input
    scale: Tensor | None = None  # of the weight, as in `Planes`

    @abstractmethod
    def multiply(self, x: Tensor) -> list[Tensor]:
        """The products, [B, C', tiles, H', W'] each, of the values of `Planes`."""

    @property
    def nbytes(self) -> int:
        """The memory that the laid-out weight takes."""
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
        """The [out, in, frames, rows, columns] gradient, from the `total` that `backward` added to."""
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
        return [_convolve(x, weight, stepping)]

    def multiply_padded(self, x: Tensor, before: Shape, size: Shape) -> list[Tensor]:
        """With one tap in time: `multiply` of `x` among zeros, which make it `size` rows and columns.

        PyTorch pads both ends alike, with no copy. The few outputs that this adds are dropped.
        """
        padding, kept = [], []
        for axis, (lead, length) in enumerate(zip(before, size, strict=True), start=1):
            stride = self.stepping.stride[axis]
            reach = (self.weight.shape[axis + 2] - 1) * self.stepping.dilation[axis] + 1
            trail = length - lead - x.shape[axis + 2]
            extra = ceil_div(max(0, trail - lead), stride)
            padding.append(lead + extra * stride)
            kept.append(slice(extra, extra + (length - reach) // stride + 1))
        return [_convolve_frames(x, self.weight, self.stepping, tuple(padding))[..., kept[0], kept[1]]]

    def backward(self, x: Tensor, gradient: Tensor, for_input: bool, total: Tensor | None) -> Tensor | None:
        stride, dilation, groups = self.stepping.stride, self.stepping.dilation, self.stepping.groups
        none, wanted = [0, 0, 0], [for_input, total is not None, False]
        x_gradient, share, _ = torch.ops.aten.convolution_backward(
            gradient, x, self.weight, None, stride, none, dilation, False, none, groups, wanted
        )
        if total is not None:
            total += share
        return x_gradient


class Scaled(Algorithm):
    """PyTorch's convolution in float16, of wider values that are scaled to fit it."""

    def __init__(self, weight: Planes, stepping: Stepping, limits: Limits | None) -> None:
        self.weight, self.scale = weight
        self.dtype = self.weight.dtype
        self.stepping = stepping
        self.limits = limits

    def multiply(self, x: Tensor) -> list[Tensor]:
        return [_convolve(x, self.weight, self.stepping)]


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


class SpaceWinograd(Algorithm):
    """Winograd's minimal filtering along height and width, and maybe time: one batched matrix product.

    It multiplies tiles, [space products * time products * B, C, frames or tiles, down, across]. Its weight
    is laid out and kept as `TimeWinograd`'s. It multiplies once `Backend.load` has spread that into tiles.
    """

    space: Filtering

    def __init__(self, weight: Planes, time: Filtering, space: Filtering, limits: Limits | None) -> None:
        side = space.outputs.step
        self.weight, self.scale = weight
        self.dtype = self.weight.dtype
        self.tile = (time.outputs.step, side, side)
        self.time = time
        self.space = space
        self.limits = limits
        self.products = time.inputs.products * space.inputs.products**2
        self.slices = min(
            1, 2 * math.prod(self.tile) / self.products
        )  # its tiles then take two slices' bytes

    def multiply(self, x: Tensor) -> list[Tensor]:
        assert self.weight.shape[2:] == (1, 1, 1)
        tiles = channels_last(x)
        matrices = self.weight.flatten(1).unflatten(0, (self.products, -1))  # [products, out, in]
        mixed = torch.bmm(tiles.reshape(self.products, -1, x.shape[1]), matrices.mT)
        return [channels_first(mixed.view(*tiles.shape[:-1], -1))]


def _convolve(x: Tensor, weight: Tensor, stepping: Stepping) -> Tensor:
    if weight.shape[2] == stepping.stride[0] == 1:
        return _convolve_frames(x, weight, stepping)
    return F.conv3d(x, weight, None, stepping.stride, 0, stepping.dilation, stepping.groups)


def _convolve_frames(x: Tensor, weight: Tensor, stepping: Stepping, padding: Shape = (0, 0)) -> Tensor:
    """A convolution with one tap in time, as a 2-D one over a batch of frames."""
    frames = channels_last(x).contiguous().flatten(0, 1).permute(0, 3, 1, 2)
    y = F.conv2d(
        frames, weight[:, :, 0], None, stepping.stride[1:], padding, stepping.dilation[1:], stepping.groups
    )
    return y.unflatten(0, (len(x), x.shape[2])).transpose(1, 2)


_PAIRS_IN_CACHE = 8192  # of an input and an output channel, while their weights are transformed
_STRIP_BYTES = 5 * 2**20  # of a plane. Its tiles then stay in cache, and in the heap's mapped pages


class Winograd(Differentiable):
    """Winograd's minimal filtering along time, height and width, for float32 on the CPU at stride 1.

    With 4x4x4 tiles, a 3x3x3 convolution needs an eighth of the multiplications. They become batched matrix
    products over channels. Each product in time is a 2-D problem small enough to stay in cache.
    """

    def __init__(self, weight: Tensor, tile: Shape, dtype: torch.dtype) -> None:
        self.dtype, self.tile, self.taps = dtype, tile, tuple(weight.shape[2:])
        axes = list(map(minimal_filtering, tile, self.taps))
        self.inputs, self.outputs = [axis.inputs for axis in axes], [axis.outputs for axis in axes]
        self.filters = [torch.tensor(axis.weights.matrix, dtype=dtype, device=weight.device) for axis in axes]
        self.weight = self._transform_weight(weight)  # [time products, space products, out, in]

    def multiply(self, x: Tensor) -> list[Tensor]:
        frames, *size = (length - taps + 1 for length, taps in zip(x.shape[2:], self.taps, strict=True))
        planes = self.inputs[0].spread(channels_last(x), 1)  # [products, B, tiles, H, W, C]
        results = planes.new_empty(*planes.shape[:3], *size, self.weight.shape[2])
        strips = ceil_div(planes[0].nbytes, _STRIP_BYTES)
        rows = ceil_div(size[0], strips * self.tile[1]) * self.tile[1]
        for plane, weight, result in zip(planes, self.weight, results, strict=True):
            for top in range(0, size[0], rows):
                tiles = _spread_plane(plane[:, :, top : top + rows + self.taps[1] - 1], self.inputs)
                _mix_and_collect(tiles, weight.mT, self.outputs, result[:, :, top : top + rows])
        return [channels_first(self.outputs[0].collect(results, 1, frames))]

    def backward(self, x: Tensor, gradient: Tensor, for_input: bool, total: Tensor | None) -> Tensor | None:
        planes = self.inputs[0].spread(channels_last(x), 1)
        results = planes.new_empty(planes.shape)
        for index, plane_gradient in enumerate(self.outputs[0].spread(channels_last(gradient), 1)):
            tiles = _spread_plane(plane_gradient, self.outputs)
            if total is not None:
                x_tiles = _spread_plane(planes[index], self.inputs)
                total[index].baddbmm_(_as_matrices(tiles).mT, _as_matrices(x_tiles))
            if for_input:
                _mix_and_collect(tiles, self.weight[index], self.inputs, results[index])
        return channels_first(self.inputs[0].collect(results, 1, x.shape[2])) if for_input else None

    def weight_gradient(self, total: Tensor) -> Tensor:
        time, rows, columns = self.filters
        total = time.T @ total.flatten(1)
        total = torch.kron(rows, columns).T @ total.view(self.taps[0], self.weight.shape[1], -1)
        return total.view(*self.taps, *self.weight.shape[2:]).permute(3, 4, 0, 1, 2)

    def _transform_weight(self, weight: Tensor) -> Tensor:
        time, rows, columns = self.filters
        space = torch.kron(rows, columns)
        # The product in time also moves the taps to the front.
        time = torch.kron(time, torch.eye(space.shape[1], dtype=self.dtype, device=weight.device))
        taps = weight.flatten(2).flatten(0, 1)  # [out * in, taps]
        planes = allocate((len(self.filters[0]), len(space), len(taps)), self.dtype, weight.device)
        for block, results in zip(taps.split(_PAIRS_IN_CACHE), planes.split(_PAIRS_IN_CACHE, 2), strict=True):
            halfway = (time @ block.to(self.dtype).T).view(len(planes), space.shape[1], -1)
            for plane, result in zip(halfway, results, strict=True):
                torch.mm(space, plane, out=result)
        return planes.unflatten(2, weight.shape[:2])


def _mix_and_collect(tiles: Tensor, weight: Tensor, transforms: list[Transform], out: Tensor) -> None:
    """Multiply each product's tiles by its matrix of channels, and turn the tiles back into pixels."""
    mixed = torch.bmm(_as_matrices(tiles), weight).view(*tiles.shape[:-1], -1)
    out.copy_(transforms[2].collect(transforms[1].collect(mixed, 3, out.shape[2]), 3, out.shape[3]))


def _spread_plane(plane: Tensor, transforms: list[Transform]) -> Tensor:
    """[B, T, H, W, C] to [row products, column products, B, T, row tiles, column tiles, C]."""
    return transforms[1].spread(transforms[2].spread(plane, 3), 3)


def _as_matrices(tiles: Tensor) -> Tensor:
    return tiles.flatten(2, -2).flatten(0, 1)
