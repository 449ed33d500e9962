"""Share tiles among ranks, and collect what each rank made of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.parallel import distributed
from sgm.parallel.grid import Grid

ParallelGroup = distributed.ProcessGroup | Grid | None

ALONE = Grid()
"""As a `parallel_group`: this process by itself, whatever groups exist."""


def grid_of(parallel_group: ParallelGroup) -> Grid:
    return parallel_group if isinstance(parallel_group, Grid) else Grid.along(0, parallel_group)


class ParallelHelper:
    """MAGI-1's helpers for tiles on several ranks. `parallel_group` is as in `TileProcessor`."""

    @staticmethod
    def split_tile_list(
        tile_numel_dict: Mapping[int, int], parallel_group: ParallelGroup = None
    ) -> tuple[list[int], list[int]]:
        """This rank's tiles, and every rank's in rank order. Loads differ by at most one tile's size."""
        grid = grid_of(parallel_group)
        shares: list[list[int]] = [[] for _ in range(grid.size)]
        loads = [0] * grid.size
        for index in sorted(tile_numel_dict, key=lambda index: (-tile_numel_dict[index], index)):
            lightest = loads.index(min(loads))
            shares[lightest].append(index)
            loads[lightest] += tile_numel_dict[index]
        return sorted(shares[grid.rank]), [index for share in shares for index in sorted(share)]

    @staticmethod
    def gather_frames(
        frames: Sequence[Tensor], global_tile_idxs: Sequence[int], parallel_group: ParallelGroup = None
    ) -> list[Tensor]:
        """Every rank's `frames`, in tile order. Their shapes may differ, and a rank may have none."""
        device = frames[0].device if frames else None
        return gather_tiles(frames, global_tile_idxs, grid_of(parallel_group), device=device)

    @staticmethod
    def index_dot(index: Sequence[int], loop_size: Sequence[int]) -> int:
        """The row-major position of `index` in a grid of shape `loop_size`."""
        flat = 0
        for position, size in zip(index, loop_size, strict=True):
            flat = flat * size + position
        return flat

    @staticmethod
    def index_undot(index: int, loop_size: Sequence[int]) -> list[int]:
        """The inverse of `index_dot`."""
        return [index // math.prod(loop_size[axis + 1 :]) % size for axis, size in enumerate(loop_size)]


def gather_tiles(
    tiles: Sequence[Tensor],
    order: Sequence[int],
    grid: Grid,
    unused: Tensor | None = None,
    device: torch.device | None = None,
) -> list[Tensor]:
    """Every rank's `tiles`, sorted by `order`, which numbers them rank by rank.

    `unused` is not sent, but joins the graph and gets a gradient of zeros. Tiles from devices of
    `device`'s type arrive on it, and others on the current device of their type.
    """
    if grid.size > 1:
        # Shapes go first, so that each tile is sent once, unpadded.
        mine = [(tile.shape, tile.dtype, tile.device.type) for tile in tiles]
        ranks: list[Any] = distributed.all_gather_object(mine, grid.group)
        own = {} if device is None else {device.type: device}
        ranks = [[(shape, dtype, own.get(kind, kind)) for shape, dtype, kind in rank] for rank in ranks]
        tiles = _GatherTiles.apply(grid, ranks, unused, *tiles)
    if len(tiles) != len(order):
        raise UserError(f"The ranks hold {len(tiles)} tiles, but {len(order)} are numbered. Pass one each.")
    return [tile for _, tile in sorted(zip(order, tiles, strict=True), key=lambda pair: pair[0])]


class _GatherTiles(torch.autograd.Function):
    """Every rank backpropagates the same loss, so each already holds its own tiles' whole gradients."""

    @staticmethod
    def forward(
        ctx: Any, grid: Grid, ranks: list[Any], unused: Tensor | None, *mine: Tensor
    ) -> tuple[Tensor, ...]:
        first = sum(map(len, ranks[: grid.rank]))
        ctx.mine = slice(first, first + len(mine))
        ctx.save_for_backward(unused)
        tiles, transfers = [], []
        for rank, descriptions in enumerate(ranks):
            for number, (shape, dtype, device) in enumerate(descriptions):
                wire = grid.wire(torch.device(device))
                if rank == grid.rank:
                    tile = mine[number].detach().to(wire).contiguous()
                else:
                    tile = torch.empty(shape, dtype=dtype, device=wire)
                tiles.append((tile, device))
                transfers.append(distributed.start_broadcast(tile, rank, grid.group))
        for transfer in transfers:
            transfer.wait()
        return tuple(tile.to(device) for tile, device in tiles)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (unused,) = ctx.saved_tensors
        return None, None, None if unused is None else torch.zeros_like(unused), *gradients[ctx.mine]


class SumGradient(torch.autograd.Function):
    """Marks a tensor that is whole on every rank, and of which each rank reads only parts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Grid) -> Tensor:
        ctx.grid = grid
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.grid.sum(gradient), None
