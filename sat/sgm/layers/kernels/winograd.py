"""Winograd's minimal filtering along time, height and width.

A tile of m outputs of an r-tap filter takes m + r - 1 products instead of m * r:

    y = Aᵀ [(G w) ⊙ (Bᵀ x)]

With 4x4x4 tiles, a 3x3x3 convolution needs an eighth of the multiplications. They become one batched
matrix product over channels, and the transforms around it are sparse sums of rows of channels.
"""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.layers.deferred import channels_first, channels_last
from sgm.parallel.boxes import Shape
from sgm.parallel.volume import allocate

# The finite interpolation points, by the number of products. Reciprocal pairs near 1 round far
# less than the customary 0, ±1, ±2.
_POINTS = {
    1: (),
    2: (0,),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 1 / 2),
    6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
}
_LONGEST_ROW = 2048
_PAIRS_IN_CACHE = 8192  # of an input and an output channel, while their weights are transformed


def _vandermonde(products: int, width: int) -> Tensor:
    """Evaluates a polynomial of `width` coefficients at the points, the last of which is infinity."""
    finite = [[float(point) ** power for power in range(width)] for point in _POINTS[products]]
    return torch.tensor([*finite, [0.0] * (width - 1) + [1.0]], dtype=torch.float64, device="cpu")


@dataclass(frozen=True)
class _Transform:
    """Bᵀ, or with `taps=1` A, applied to every tile along one axis."""

    products: int
    tile: int
    taps: int

    def spread(self, x: Tensor, dim: int) -> Tensor:
        """[..., length, ...] to [products, ..., tiles, ...]. A last tile that is cut short sees zeros."""
        if self.products == 1:
            return x[None]
        shape = (self.products, *x.shape[:dim], self.tiles(x.shape[dim]), *x.shape[dim + 1 :])
        return self._apply(x, x.shape, dim, transposed=False).view(shape)

    def collect(self, x: Tensor, dim: int, length: int) -> Tensor:
        """The transpose of `spread`."""
        if self.products == 1:
            return x[0]
        shape = (*x.shape[1 : dim + 1], length, *x.shape[dim + 2 :])
        return self._apply(x, shape, dim, transposed=True).view(shape)

    def tiles(self, length: int) -> int:
        return -(-(length - self.taps + 1) // self.tile)

    def _apply(self, x: Tensor, shape: Shape, dim: int, transposed: bool) -> Tensor:
        # An embedding bag is a weighted sum of gathered rows, so it cuts the overlapping tiles,
        # transforms them and transposes the result in one pass over memory.
        inner = math.prod(shape[dim + 1 :])
        row = _row_length(inner, shape[-1])
        layout = (math.prod(shape[:dim]), shape[dim], inner // row)
        indices, offsets, weights = _sparse_matrix(self, layout, transposed, x.dtype, x.device)
        rows = x.contiguous().view(-1, row)
        return F.embedding_bag(
            indices, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )


@functools.lru_cache(maxsize=1024)
def _row_length(inner: int, channels: int) -> int:
    """Long rows keep the index tables small."""
    return max(row for row in range(channels, max(channels, _LONGEST_ROW) + 1, channels) if inner % row == 0)


@functools.lru_cache(maxsize=256)
def _sparse_matrix(
    transform: _Transform,
    layout: tuple[int, int, int],
    transposed: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    """The transform of [outer, length, inner] rows, in compressed sparse rows."""
    products, (outer, length, inner) = transform.products, layout
    if transform.taps == 1:
        matrix = _vandermonde(products, transform.tile)
    else:
        matrix = torch.linalg.inv(_vandermonde(products, products)).T
    tiles = transform.tiles(length)
    product, offset = (matrix.abs() > 1e-12).nonzero().T[:, :, None, None, None]
    before, tile, after = torch.meshgrid(
        *(torch.arange(n, device="cpu") for n in (outer, tiles, inner)), indexing="ij"
    )
    position = tile * transform.tile + offset
    inside = position < length
    plain = ((before * length + position) * inner + after)[inside]
    spread = (((product * outer + before) * tiles + tile) * inner + after)[inside]
    weights = matrix[product, offset].expand_as(inside)[inside]

    targets, sources = (plain, spread) if transposed else (spread, plain)
    counts = torch.bincount(targets, minlength=outer * inner * (length if transposed else products * tiles))
    order = targets.argsort(stable=True)
    offsets = F.pad(counts.cumsum(0), (1, 0))
    return (
        sources[order].to(device, torch.int32),
        offsets.to(device, torch.int32),
        weights[order].to(device, dtype),
    )


class Winograd:
    """An `Algorithm` for stride 1. Each product in time is a 2-D problem small enough to stay in cache."""

    def __init__(self, weight: Tensor, tile: Shape, dtype: torch.dtype) -> None:
        self.dtype, self.tile, self.taps = dtype, tile, tuple(weight.shape[2:])
        axes = [(size + taps - 1, size, taps) for size, taps in zip(tile, self.taps, strict=True)]
        self.inputs = [_Transform(*axis) for axis in axes]
        self.outputs = [_Transform(products, size, 1) for products, size, _ in axes]
        self.filters = [_vandermonde(products, taps).to(weight.device, dtype) for products, _, taps in axes]
        self.weight = self._transform_weight(weight)  # [time products, space products, out, in]
        self._total: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        frames, *size = (length - taps + 1 for length, taps in zip(x.shape[2:], self.taps, strict=True))
        planes = self.inputs[0].spread(channels_last(x), 1)  # [products, B, tiles, H, W, C]
        results = planes.new_empty(*planes.shape[:3], *size, self.weight.shape[2])
        for plane, weight, result in zip(planes, self.weight, results, strict=True):
            _mix_and_collect(_spread_plane(plane, self.inputs), weight.mT, self.outputs, result)
        return channels_first(self.outputs[0].collect(results, 1, frames))

    def backward(self, x: Tensor, gradient: Tensor, for_input: bool, for_weight: bool) -> Tensor | None:
        if for_weight and self._total is None:
            self._total = allocate(self.weight.shape, self.dtype, x.device).zero_()
        planes = self.inputs[0].spread(channels_last(x), 1)
        results = planes.new_empty(planes.shape)
        for index, plane_gradient in enumerate(self.outputs[0].spread(channels_last(gradient), 1)):
            tiles = _spread_plane(plane_gradient, self.outputs)
            if self._total is not None:
                x_tiles = _spread_plane(planes[index], self.inputs)
                self._total[index].baddbmm_(_as_matrices(tiles).mT, _as_matrices(x_tiles))
            if for_input:
                _mix_and_collect(tiles, self.weight[index], self.inputs, results[index])
        return channels_first(self.inputs[0].collect(results, 1, x.shape[2])) if for_input else None

    def weight_gradient(self) -> Tensor:
        assert self._total is not None
        time, rows, columns = self.filters
        total = time.T @ self._total.flatten(1)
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


def _mix_and_collect(tiles: Tensor, weight: Tensor, transforms: list[_Transform], out: Tensor) -> None:
    """Multiply each product's tiles by its matrix of channels, and turn the tiles back into pixels."""
    mixed = torch.bmm(_as_matrices(tiles), weight).view(*tiles.shape[:-1], -1)
    out.copy_(transforms[2].collect(transforms[1].collect(mixed, 3, out.shape[2]), 3, out.shape[3]))


def _spread_plane(plane: Tensor, transforms: list[_Transform]) -> Tensor:
    """[B, T, H, W, C] to [row products, column products, B, T, row tiles, column tiles, C]."""
    return transforms[1].spread(transforms[2].spread(plane, 3), 3)


def _as_matrices(tiles: Tensor) -> Tensor:
    return tiles.flatten(2, -2).flatten(0, 1)
