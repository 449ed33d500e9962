"""Encode and decode in overlapping tiles: the approximate last resort, where no exact plan fits."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from sgm.errors import UserError
from sgm.parallel import distributed
from sgm.parallel.agreement import check_agreement, shared_refusal, tensor_facts
from sgm.parallel.grid import Grid
from sgm.parallel.sharding import first_ranks


@dataclass(frozen=True)
class Tile:
    """One tile along one axis."""

    source: slice  # what the codec reads
    discard: int  # leading outputs that are not part of the result
    start: int  # where the rest begins in the result
    length: int  # how long the rest is; the last tile's may be longer, if the codec rounds up


@dataclass(frozen=True)
class Axis:
    """How one axis is tiled. Sizes are in latents, so that cuts fall on the codec's strides.

    With `first_frame_alone`, frame 0 is a latent of its own, and the codec treats every tile's first frame
    that way. So each later tile reads one frame early and discards what that gives. At a factor of 4:

        frames   0 | 1 2 3 4 | 5 6 7 8 | 9 10 11 12
        latents  0 |    1    |    2    |     3
        tile 0   = = = = = = = = = = =
        tile 1             x = = = = = = = = = = = =      (frame 4, or latent 1, is read and discarded)
    """

    tile: int
    overlap: int
    first_frame_alone: bool = False

    def cut(self, size: int, source_factor: int, result_factor: int) -> list[Tile]:
        """Tiles over `size` positions. A latent is `source_factor` of those, and `result_factor` outputs."""
        lead = int(self.first_frame_alone)
        latents = (size - lead) // source_factor
        spans = []
        for begin in range(0, max(1, latents - self.overlap), self.tile - self.overlap):
            end = min(begin + self.tile, latents)
            # The last tile also takes the positions that do not fill a latent.
            source = slice(begin * source_factor, size if end == latents else end * source_factor + lead)
            discard = lead if begin else 0
            length = (end - begin) * result_factor + lead - discard
            spans.append(Tile(source, discard, begin * result_factor + discard, length))
        return spans


def fade_in(extent: int) -> Tensor:
    """The later tile's share at each position of an overlap."""
    return torch.arange(extent, dtype=torch.float64, device="cpu") / extent


def blend_weights(starts: list[int], lengths: list[int]) -> list[Tensor]:
    """A weight for each position of each tile: linear fades that sum to one everywhere."""
    weights = [torch.ones(length, dtype=torch.float64, device="cpu") for length in lengths]
    for index in range(1, len(starts)):
        extent = starts[index - 1] + lengths[index - 1] - starts[index]
        weights[index][:extent] *= fade_in(extent)
        weights[index - 1][lengths[index - 1] - extent :] *= 1 - fade_in(extent)

    # Fades alone sum to one only where at most two tiles meet.
    total = weights[0].new_zeros(starts[-1] + lengths[-1])
    for start, weight in zip(starts, weights, strict=True):
        total[start : start + len(weight)] += weight
    return [
        weight / total[start : start + len(weight)] for start, weight in zip(starts, weights, strict=True)
    ]


ParallelGroup = distributed.ProcessGroup | Grid | None

ALONE = Grid()
"""As a `parallel_group`: this process by itself, whatever groups exist."""


def grid_of(parallel_group: ParallelGroup) -> Grid:
    """The ranks that a `parallel_group` argument stands for."""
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
        tiles = []
        transfers = []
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


Codec = Callable[[Tensor], Tensor]

_AXES = {2: "time", 3: "height", 4: "width"}


def run_tiles(
    codec: Codec, x: Tensor, places: Sequence[Sequence[slice]], grid: Grid, verbose: bool = False
) -> list[Tensor]:
    """`codec` of `x` at each of these frames, rows and columns. The ranks share the work, and get it all."""
    if grid.size > 1:
        x = SumGradient.apply(first_ranks(x, grid), grid)
    pieces = [x[:, :, frames, rows, columns] for frames, rows, columns in places]
    sizes = {index: piece.shape[2:].numel() for index, piece in enumerate(pieces)}
    mine, order = ParallelHelper.split_tile_list(sizes, grid)

    quiet = not verbose or grid.rank > 0
    tiles = [codec(pieces[index]) for index in tqdm(mine, unit="tile", leave=False, disable=quiet)]
    unused = codec(min(pieces, key=torch.numel)) if not mine and torch.is_grad_enabled() else None
    return gather_tiles(tiles, order, grid, unused, x.device)


class TileProcessor:
    """Runs a codec on overlapping tiles of [B, C, T, H, W], and blends the results linearly.

    Each rank passes the whole tensor and gets the whole result. Once all backpropagate the same loss,
    the input's gradient is whole on each, and the parameters' gradients sum to one process's.

    A rank calls the codec on its tiles in row-major order. While gradients are enabled, a rank that has no
    tile runs the smallest and discards it, so that it has a backward pass like the others.

    Args:
        encode_fn: From a tile of video to its latent. It should return moments, to be sampled afterwards: a
            blend of samples has too little variance.
        decode_fn: From a tile of the latent to video.
        tile_sample_min_height, tile_sample_min_width, tile_sample_min_length: A tile's pixels and frames.
            They round down to whole latents, as do the overlaps.
        spatial_downsample_factor, temporal_downsample_factor: Pixels and frames to a latent.
        spatial_tile_overlap_factor, temporal_tile_overlap_factor: The share of a tile that the next repeats.
        sr_ratio: The decoder's extra enlargement in space.
        first_frame_as_image: Frame 0 has a latent of its own, so a tile is one frame longer.
        parallel_group: The ranks that share the tiles: a process group, or a plan's `Grid`. None means the
            context group, or else the world; `ALONE` means this process by itself, whatever groups exist.

    Example:
        >>> tiles = TileProcessor(
        ...     vae.encode, vae.decode, temporal_downsample_factor=4, first_frame_as_image=True
        ... )
        >>> tiles.tiled_decode(torch.zeros(1, 4, 3, 2, 2)).shape
        torch.Size([1, 3, 9, 16, 16])
    """

    def __init__(
        self,
        encode_fn: Codec,
        decode_fn: Codec,
        tile_sample_min_height: int = 256,
        tile_sample_min_width: int = 256,
        tile_sample_min_length: int = 16,
        spatial_downsample_factor: int = 8,
        temporal_downsample_factor: int = 1,
        spatial_tile_overlap_factor: float = 0.25,
        temporal_tile_overlap_factor: float = 0,
        sr_ratio: int = 1,
        first_frame_as_image: bool = False,
        parallel_group: ParallelGroup = None,
    ) -> None:
        self.encode_fn = encode_fn
        self.decode_fn = decode_fn
        self.parallel_group = parallel_group

        time, space = temporal_downsample_factor, spatial_downsample_factor
        if min(time, space) < 1 or space * sr_ratio < 1 or (space * sr_ratio) % 1:
            raise UserError(
                "The downsample factors, and the spatial one times sr_ratio, must be positive whole numbers."
            )
        self._encoded_factors = (time, space, space)
        self._decoded_factors = (time, int(space * sr_ratio), int(space * sr_ratio))
        self._axes = (
            _axis("length", tile_sample_min_length, time, temporal_tile_overlap_factor, first_frame_as_image),
            _axis("height", tile_sample_min_height, space, spatial_tile_overlap_factor),
            _axis("width", tile_sample_min_width, space, spatial_tile_overlap_factor),
        )

    def tiled_encode(self, x: Tensor, verbose: bool = False) -> Tensor:
        """`encode_fn` over tiles of the video `x`. `verbose` shows a progress bar."""
        return self._run(self.encode_fn, x, self._encoded_factors, (1, 1, 1), verbose)

    def tiled_decode(self, z: Tensor, verbose: bool = False) -> Tensor:
        """`decode_fn` over tiles of the latent `z`. `verbose` shows a progress bar."""
        return self._run(self.decode_fn, z, (1, 1, 1), self._decoded_factors, verbose)

    @staticmethod
    def blend_t(a: Tensor, b: Tensor, blend_extent: int) -> Tensor:
        """A copy of `b` whose first frames fade in from the last frames of `a`."""
        return _fade(a, b, blend_extent, -3)

    @staticmethod
    def blend_v(a: Tensor, b: Tensor, blend_extent: int) -> Tensor:
        """A copy of `b` whose top rows fade in from the bottom rows of `a`."""
        return _fade(a, b, blend_extent, -2)

    @staticmethod
    def blend_h(a: Tensor, b: Tensor, blend_extent: int) -> Tensor:
        """A copy of `b` whose left columns fade in from the right columns of `a`."""
        return _fade(a, b, blend_extent, -1)

    def _cut(
        self, x: Tensor, source_factors: Sequence[int], result_factors: Sequence[int]
    ) -> list[list[Tile]]:
        if x.ndim != 5 or 0 in x.shape[2:]:
            raise UserError(f"Tiles need a tensor of shape [B, C, T, H, W], not {list(x.shape)}.")
        return list(map(Axis.cut, self._axes, x.shape[2:], source_factors, result_factors))

    def _run(
        self,
        codec: Codec,
        x: Tensor,
        source_factors: Sequence[int],
        result_factors: Sequence[int],
        verbose: bool,
    ) -> Tensor:
        grid = grid_of(self.parallel_group)
        with shared_refusal(grid, x.device):
            spans = self._cut(x, source_factors, result_factors)
        facts = {"the call": "TileProcessor", **tensor_facts(x), "the tiles": spans}
        check_agreement(grid, x.device, facts, x)
        places = [tuple(tile.source for tile in place) for place in itertools.product(*spans)]
        return _blend(run_tiles(codec, x, places, grid, verbose), spans)


def _axis(name: str, tile: int, factor: int, overlap: float, first_frame_alone: bool = False) -> Axis:
    if tile < factor:
        raise UserError(f"A tile's {name} of {tile} is less than one latent. Make it at least {factor}.")
    if not 0 <= overlap < 1:
        raise UserError(f"A tile overlap of {overlap} cannot work. Make it at least 0 and less than 1.")
    latents = tile // factor
    return Axis(latents, int(latents * overlap), first_frame_alone)


def _blend(tiles: list[Tensor], spans: list[list[Tile]]) -> Tensor:
    """The weighted sum of `tiles`, which lie in row-major order on the grid of `spans`."""
    if len(tiles) == 1:
        return tiles[0]
    # Summing in at least float32 keeps a half-precision result from being rounded once per tile.
    dtype = torch.promote_types(tiles[0].dtype, torch.float32)
    device = tiles[0].device
    places = []  # for each axis: (span, weights) of each tile
    for dim, axis in zip(_AXES, spans, strict=True):
        last = max(axis[-1].length, tiles[-1].shape[dim] - axis[-1].discard)
        weights = blend_weights([span.start for span in axis], [*(span.length for span in axis[:-1]), last])
        places.append(
            [(span, weight.to(dtype).to(device)) for span, weight in zip(axis, weights, strict=True)]
        )

    shape = [span.start + len(weight) for span, weight in (axis[-1] for axis in places)]
    result = tiles[0].new_zeros(*tiles[0].shape[:2], *shape, dtype=dtype)
    for tile, place in zip(tiles, itertools.product(*places), strict=True):
        window = result
        for (dim, name), (span, weight) in zip(_AXES.items(), place, strict=True):
            if tile.shape[dim] != span.discard + len(weight):
                raise UserError(
                    f"The codec made a tile of {tile.shape[dim]} along {name}, where "
                    f"{span.discard + len(weight)} was expected. Check the downsample factors, sr_ratio and "
                    "first_frame_as_image."
                )
            tile = tile.narrow(dim, span.discard, len(weight))
            window = window.narrow(dim, span.start, len(weight))
        time, height, width = (weight for _, weight in place)
        window.addcmul_(tile, time[:, None, None] * height[:, None] * width)
    return result.to(tiles[0].dtype)


def _fade(a: Tensor, b: Tensor, extent: int, dim: int) -> Tensor:
    extent = min(extent, a.shape[dim], b.shape[dim])
    share = fade_in(extent).to(b).view(-1, *[1] * (-1 - dim))
    head, rest = b.split([extent, b.shape[dim] - extent], dim)
    return torch.cat([a.narrow(dim, a.shape[dim] - extent, extent).lerp(head, share), rest], dim)
