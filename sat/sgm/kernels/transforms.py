"""The matrices of Winograd's minimal filtering, and applying them along an axis.

A tile of m outputs of an r-tap filter takes m + r - 1 products instead of m * r:

    y = Aᵀ [(G w) ⊙ (Bᵀ x)]
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.recording import cached_constant
from sgm.volumes.boxes import Shape, ceil_div

# The interpolation points as fractions, by the number of products; (1, 0) is infinity. Reciprocal pairs
# near 1 round far less than the customary 0, ±1, ±2.
_POINTS = {
    1: ((1, 0),),
    2: ((0, 1), (1, 0)),
    3: ((0, 1), (1, 1), (1, 0)),
    4: ((0, 1), (1, 1), (-1, 1), (1, 0)),
    5: ((0, 1), (1, 1), (-1, 1), (1, 2), (1, 0)),
    6: ((0, 1), (2, 3), (-2, 3), (3, 2), (-3, 2), (1, 0)),
}
_LONGEST_ROW = 2048


@dataclass(frozen=True)
class Transform:
    """A [products, window] matrix, applied to windows that start `step` apart along one axis."""

    matrix: tuple[tuple[float, ...], ...]
    step: int

    @property
    def products(self) -> int:
        return len(self.matrix)

    def times(self, factor: float) -> "Transform":
        return Transform(tuple(tuple(factor * value for value in row) for row in self.matrix), self.step)

    @property
    def flat(self) -> tuple[float, ...]:
        """The matrix as an operator takes it."""
        return sum(self.matrix, ())

    def tiles(self, length: int) -> int:
        """How many windows it takes to cover `length` positions."""
        return 1 + ceil_div(length - len(self.matrix[0]), self.step)

    def spread(self, x: Tensor, dim: int) -> Tensor:
        """[..., length, ...] to [products, ..., tiles, ...]. A last tile that is cut short sees zeros."""
        if self == IDENTITY:
            return x[None]
        shape = (self.products, *x.shape[:dim], self.tiles(x.shape[dim]), *x.shape[dim + 1 :])
        return self._apply(x, x.shape, dim, transposed=False).view(shape)

    def collect(self, x: Tensor, dim: int, length: int) -> Tensor:
        """The transpose of `spread`."""
        if self == IDENTITY:
            return x[0]
        shape = (*x.shape[1 : dim + 1], length, *x.shape[dim + 2 :])
        return self._apply(x, shape, dim, transposed=True).view(shape)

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


IDENTITY = Transform(((1.0,),), 1)


class Filtering(NamedTuple):
    """Bᵀ, G and A along one axis."""

    inputs: Transform = IDENTITY
    weights: Transform = IDENTITY
    outputs: Transform = IDENTITY


@functools.cache
def minimal_filtering(tile: int, taps: int) -> Filtering:
    """F(tile, taps). Bᵀ and A are exact in bfloat16, and Bᵀ never raises the largest magnitude."""
    points = _POINTS[tile + taps - 1]
    inputs, weights, outputs = [], [], []
    for point in points:
        # The polynomial that is zero at every other point, in whole numbers.
        basis = functools.reduce(np.convolve, [(-p, q) for p, q in points if (p, q) != point], np.ones(1))
        powers = _powers(point, tile)
        inputs.append(basis / (basis_size := _power_of_two_above(np.abs(basis).sum())))
        outputs.append(powers / (powers_size := _power_of_two_above(np.abs(powers).max())))
        weights.append(
            _powers(point, taps) * basis_size * powers_size / (basis @ _powers(point, len(points)))
        )

    def transform(rows: Sequence[np.ndarray], step: int) -> Transform:
        return Transform(tuple(tuple(row.tolist()) for row in rows), step)

    return Filtering(transform(inputs, tile), transform(weights, 1), transform(outputs, tile))


@functools.cache
def space_filtering(tile: int, taps: int) -> Filtering:
    """The same, with a power of two moved from G to A, so that no product can exceed a direct sum's bound."""
    inputs, weights, outputs = minimal_filtering(tile, taps)
    factor = _power_of_two_above(np.abs(weights.matrix).sum(1).max() / taps)
    return Filtering(inputs, weights.times(1 / factor), outputs.times(factor))


def _powers(point: tuple[int, int], count: int) -> np.ndarray:
    """1, x, x², ... at x = p / q, times the common denominator."""
    p, q = point
    return np.array([p**power * q ** (count - 1 - power) for power in range(count)], np.float64)


def _power_of_two_above(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value))


@functools.lru_cache(maxsize=1024)
def _row_length(inner: int, channels: int) -> int:
    """Long rows keep the index tables small."""
    return max(row for row in range(channels, max(channels, _LONGEST_ROW) + 1, channels) if inner % row == 0)


@cached_constant(maxsize=256)
def _sparse_matrix(
    transform: Transform,
    layout: tuple[int, int, int],
    transposed: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    """The transform of [outer, length, inner] rows, in compressed sparse rows."""
    products, (outer, length, inner) = transform.products, layout
    matrix = torch.tensor(transform.matrix, dtype=torch.float64, device="cpu")
    tiles = transform.tiles(length)
    product, offset = matrix.nonzero().T[:, :, None, None, None]
    before, tile, after = torch.meshgrid(
        *(torch.arange(n, device="cpu") for n in (outer, tiles, inner)), indexing="ij"
    )
    position = tile * transform.step + offset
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
