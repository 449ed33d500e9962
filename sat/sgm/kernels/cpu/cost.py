"""Which tile the compiled convolution takes: a fixed rule of shapes, so that runs repeat bit for bit."""

import functools
import itertools
import math

from sgm.volumes.boxes import Shape, ceil_div

_TIME_TILES = {1: (1,), 2: (1, 2, 3, 4), 3: (1, 2, 3, 4)}  # by the taps
_SPACE_TILES = {1: (1,), 2: (3, 5), 3: (2, 4)}  # those of csrc/convolve.h

# Costs in multiply-adds of the matrix products.
_ACTIVATION_COST = 16  # a transformed activation
_WEIGHT_COST = 8  # a transformed weight
_TAP_COST = 6  # reading and transposing a weight, which each product in time does again


@functools.lru_cache(maxsize=4096)
def cheapest_tile(weight: Shape, batch: int, outputs: Shape) -> Shape | None:
    """The frames, rows and columns of a tile, or None if the kernels do not take such a weight."""
    out_channels, in_channels, frames, rows, columns = weight
    if frames not in _TIME_TILES or rows not in _SPACE_TILES or rows != columns:
        return None
    pairs = in_channels * out_channels

    def cost(tile: Shape) -> int:
        tiles = batch * math.prod(map(ceil_div, outputs, tile))
        for_tile = pairs + _ACTIVATION_COST * (in_channels + out_channels)
        for_point = tiles * for_tile + _WEIGHT_COST * pairs
        for_plane = (tile[1] + rows - 1) ** 2 * for_point + _TAP_COST * math.prod(weight)
        return (tile[0] + frames - 1) * for_plane

    choices = itertools.product(_TIME_TILES[frames], _SPACE_TILES[rows])
    return min(((length, side, side) for length, side in choices), key=cost)
