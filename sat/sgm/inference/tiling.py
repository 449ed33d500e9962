"""Encode and decode in overlapping tiles: the approximate last resort, where no exact plan fits."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from sgm.errors import UserError
from sgm.inference.tile_geometry import Axis, Span, blend_weights, fade_in
from sgm.inference.tile_sharing import (
    ParallelGroup,
    ParallelHelper,
    SumGradient,
    gather_tiles,
    grid_of,
)
from sgm.parallel.agreement import check_agreement, shared_refusal, tensor_facts

Codec = Callable[[Tensor], Tensor]

_AXES = {2: "time", 3: "height", 4: "width"}


class TileProcessor:
    """Runs a codec on overlapping tiles of `[B, C, T, H, W]`, and blends the results linearly.

    Tile sizes are in frames and pixels, and round down to whole latents, as do the overlaps. With
    `first_frame_as_image` a tile is one frame longer. `sr_ratio` is the decoder's extra enlargement.
    `encode_fn` should return moments, to be sampled afterwards: a blend of samples has too little variance.

    `parallel_group` is the ranks that share the tiles: a process group, or a plan's `Grid`. None means the
    context group, or else the world; `ALONE` means this process by itself, whatever groups exist. Each rank
    passes the whole tensor and gets the whole result. After every rank backpropagates the same loss, the
    input's gradient is whole on each, and the parameters' gradients sum to one process's.

    A rank calls the codec on its tiles in row-major order. While gradients are enabled, a rank that has no
    tile runs the smallest and discards it, so that it has a backward pass like the others.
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
    ) -> list[list[Span]]:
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
        if grid.size > 1:
            x = SumGradient.apply(x, grid)
        pieces = [x[:, :, t.source, h.source, w.source] for t, h, w in itertools.product(*spans)]
        sizes = {index: piece.shape[2:].numel() for index, piece in enumerate(pieces)}
        mine, order = ParallelHelper.split_tile_list(sizes, grid)

        quiet = not verbose or grid.rank > 0
        tiles = [codec(pieces[index]) for index in tqdm(mine, unit="tile", leave=False, disable=quiet)]
        unused = codec(min(pieces, key=torch.numel)) if not mine and torch.is_grad_enabled() else None
        return _blend(gather_tiles(tiles, order, grid, unused, x.device), spans)


def _axis(name: str, tile: int, factor: int, overlap: float, lone_first: bool = False) -> Axis:
    if tile < factor:
        raise UserError(f"A tile's {name} of {tile} is less than one latent. Make it at least {factor}.")
    if not 0 <= overlap < 1:
        raise UserError(f"A tile overlap of {overlap} cannot work. Make it at least 0 and less than 1.")
    latents = tile // factor
    return Axis(latents, int(latents * overlap), lone_first)


def _blend(tiles: list[Tensor], spans: list[list[Span]]) -> Tensor:
    """The weighted sum of `tiles`, which lie in row-major order on the grid of `spans`."""
    if len(tiles) == 1:
        return tiles[0]
    # Summing in at least float32 keeps a half-precision result from being rounded once per tile.
    dtype, device = torch.promote_types(tiles[0].dtype, torch.float32), tiles[0].device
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
