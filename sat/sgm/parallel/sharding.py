"""Between a tensor that is whole on every rank and its pieces.

A whole tensor's gradient is whole on every rank too, so taking and joining are each other's adjoint.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sgm.parallel.boxes import Box
from sgm.parallel.exchange import fetch
from sgm.parallel.grid import Grid
from sgm.parallel.region import Region
from sgm.parallel.volume import default_slice_bytes


def take(whole: Tensor, region: Region) -> Tensor:
    """This rank's piece of the region's chunk."""
    return whole if region.grid.size == 1 else _Take.apply(whole, region)


def join(piece: Tensor, region: Region) -> Tensor:
    """The region's chunk, on every rank."""
    return piece if region.grid.size == 1 else _Join.apply(piece, region)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, region: Region) -> Tensor:
        ctx.region = region.bare()
        return region.box.within(region.chunk).crop(whole).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return join(gradient, ctx.region), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Tensor, region: Region) -> Tensor:
        ctx.region = region.bare()
        return fetch(region.routes([[region.chunk]] * region.grid.size), piece)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return take(gradient, ctx.region), None


def shard(x: Tensor, dim: int, grid: Grid) -> Tensor:
    """This rank's balanced part of `x` along `dim`. The last ranks' parts are empty if it is too short."""
    if grid.size == 1:
        return x
    line = _as_frames(x, dim)
    region = Region.balanced(_in_line(grid), Box.of(line.shape), slice_bytes=default_slice_bytes(x.device))
    return _from_frames(take(line, region), x, dim)


def unshard(part: Tensor, dim: int, grid: Grid) -> Tensor:
    """Every rank's part, of any length, joined along `dim` in rank order."""
    if grid.size == 1:
        return part
    line = _as_frames(part, dim)
    return _from_frames(join(line, Region.of_shards(line, _in_line(grid))), part, dim)


def _in_line(grid: Grid) -> Grid:
    return Grid((grid.size, 1, 1), grid.group)


def _as_frames(x: Tensor, dim: int) -> Tensor:
    """Any tensor as a video of one pixel, with `dim` as its time."""
    x = x.movedim(dim, 0)
    return x.reshape(len(x), math.prod(x.shape[1:])).T[None, :, :, None, None]


def _from_frames(line: Tensor, like: Tensor, dim: int) -> Tensor:
    rows = line[0, :, :, 0, 0].T
    return rows.reshape(len(rows), *like.movedim(dim, 0).shape[1:]).movedim(0, dim).contiguous()
