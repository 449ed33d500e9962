"""Between a tensor that is whole on every rank and each rank's shard of it.

A whole tensor's gradient is whole on every rank too, so sharding and joining are each other's adjoint.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.parallel.agreement import check_agreement, tensor_facts
from sgm.parallel.distributed import ProcessGroup
from sgm.parallel.exchange import fetch
from sgm.parallel.execution import Execution
from sgm.parallel.grid import Grid
from sgm.parallel.region import Region
from sgm.volumes.boxes import Box
from sgm.volumes.volume import default_slice_bytes


def first_ranks(whole: Tensor, grid: Grid) -> Tensor:
    """Rank 0's values of a tensor that every rank holds, so that no result mixes copies which differ.

    The copies have one shape and type. Each gets the gradient.
    """
    return whole if grid.group is None or whole.is_meta else _FirstRanks.apply(whole, grid)


def take(whole: Tensor, region: Region) -> Tensor:
    """This rank's piece of `whole`, the [B, C, T, H, W] chunk that `region` divides."""
    return whole if region.grid.size == 1 else _Take.apply(whole, region)


def join(piece: Tensor, region: Region) -> Tensor:
    """The inverse of `take`: all the ranks' pieces as one tensor, on every rank."""
    return piece if region.grid.size == 1 else _Join.apply(piece, region)


class _FirstRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, grid: Grid) -> Tensor:
        return grid.broadcast(whole, whole.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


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
    """This rank's part of `x` along `dim`, with gradients.

    The parts' lengths differ by at most one, and the last ranks' parts are empty if `x` is too short.
    """
    if grid.size == 1:
        return x
    line = _as_frames(x, dim)
    region = Region.balanced(_in_line(grid), Box.of(line.shape), Execution(default_slice_bytes(x.device)))
    return _from_frames(take(line, region), x, dim)


def unshard(part: Tensor, dim: int, grid: Grid) -> Tensor:
    """The inverse of `shard`: every rank's `part`, of any length, joined along `dim` on every rank."""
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


class BandLayer(nn.Module):
    """A layer over bands of rows. `group=None` is the context group, else the world, else this process."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        super().__init__()
        self.group = group

    def grid_for(self, x: Tensor) -> Grid:
        """The ranks, along the height. Refuses an `x` that is neither 4-D nor 5-D."""
        if x.ndim not in (4, 5):
            raise UserError(
                f"{type(self).__name__} takes [B, C, H, W] or [B, C, T, H, W], not {list(x.shape)}."
            )
        return Grid.along(1, self.group)


class Patchify(BandLayer):
    """Takes a [B, C, H, W] or [B, C, T, H, W] tensor that every rank holds, and returns this rank's rows.

    Args:
        group: The ranks that share the rows. None is the context group, else the world.

    Example:
        >>> from sgm.layers import PatchConv
        >>> network = nn.Sequential(Patchify(), PatchConv(nn.Conv2d(3, 8, 3, padding=1)), DePatchify())
        >>> network(torch.zeros(1, 3, 9, 9)).shape
        torch.Size([1, 8, 9, 9])
    """

    def forward(self, x: Tensor) -> Tensor:
        grid = self.grid_for(x)
        check_agreement(grid, x.device, {"the call": "Patchify", **tensor_facts(x)}, x)
        return shard(first_ranks(x, grid), -2, grid)


class DePatchify(BandLayer):
    """The inverse of `Patchify`: takes this rank's rows, and returns the whole tensor on every rank."""

    def forward(self, band: Tensor) -> Tensor:
        grid = self.grid_for(band)
        check_agreement(grid, band.device, {"the call": "DePatchify", **tensor_facts(band, [band.ndim - 2])})
        return unshard(band, -2, grid)
