"""Winograd's minimal filtering along time, height and width, for float32 on the CPU.

With 4x4x4 tiles, a 3x3x3 convolution needs an eighth of the multiplications. They become one batched
matrix product over channels, and the transforms around it are sparse sums of rows of channels.
"""

import torch
from torch import Tensor

from sgm.kernels.algorithms import Differentiable
from sgm.kernels.deferred import channels_first, channels_last
from sgm.kernels.transforms import Transform, minimal_filtering
from sgm.parallel.boxes import Shape
from sgm.parallel.volume import allocate

_PAIRS_IN_CACHE = 8192  # of an input and an output channel, while their weights are transformed


class Winograd(Differentiable):
    """For stride 1. Each product in time is a 2-D problem small enough to stay in cache."""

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
        for plane, weight, result in zip(planes, self.weight, results, strict=True):
            _mix_and_collect(_spread_plane(plane, self.inputs), weight.mT, self.outputs, result)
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
