"""Where Winograd's filtering pays: fixed rules of shape and device, so that runs repeat bit for bit."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from sgm.volumes.boxes import Shape, ceil_div

WEIGHT_SLICES = 8
"""A weight that is transformed along all three axes may take this many times the bytes of a slice."""

# Costs in float32 multiply-adds of a batched matrix product, from `python -m benchmarks limits`.
_DIRECT_COST = 0.75  # a multiply-add of the direct convolution
_TRANSFORM_COST = 32  # a transformed activation
_WEIGHT_COST = 48  # a transformed weight
_CALL_COST = 3e7  # launching the transforms
_WIDE, _NARROWEST_BLOCK = 512, 64  # channels

_CLEAR_WIN = 0.85  # of the direct convolution's time: a smaller gain is not worth the rounding

# How much longer than their count the tiles in space take. With it, the rule gives the gains that WinoVAE
# publishes for Hopper: 1.8 at 1,024 channels, 1.45 at 512 and none at 256.
_SPACE_SLOWDOWN = 1.5
_SPACE_PRODUCTS = (4, 6)  # along each axis


@dataclass(frozen=True)
class Rates:
    """What a device takes, in seconds, for each part of a 16-bit convolution."""

    multiply_add: float
    element: float  # passing one value between the convolution and the step before or after it
    weight: float  # laying out one weight, and reading it
    call: float  # starting a convolution


GPU = Rates(multiply_add=2 / 650e12, element=4 / 3.6e12, weight=4 / 3.6e12, call=1e-5)
"""About an H200's: 650 TFLOP/s and 3.6 TB/s. Other GPUs have less arithmetic to a byte, and gain more."""

_AVX512_BF16 = Rates(multiply_add=2 / 380e9, element=1e-9, weight=2e-9, call=1e-4)  # two cores of Zen 4
_AMX_BF16 = replace(_AVX512_BF16, multiply_add=_AVX512_BF16.multiply_add / 4)


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies whole matrices of this type in one instruction."""
    return cpu_rates(dtype) is _AMX_BF16


@functools.cache
def cpu_rates(dtype: torch.dtype) -> Rates | None:
    """This CPU's rates in a 16-bit type, or None if it only emulates the type."""
    features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    if dtype == torch.bfloat16 and features.get("amx_bf16"):
        return _AMX_BF16
    return _AVX512_BF16 if dtype == torch.bfloat16 and features.get("avx512_bf16") else None


class Route(NamedTuple):
    """The frames and the side of Winograd's tiles. None convolves directly along those axes."""

    time: int | None = None
    space: int | None = None


def seconds(route: Route, weight: Shape, batch: int, outputs: Shape, rates: Rates) -> float:
    """What a 16-bit convolution should take by this route, but for what all routes have in common."""
    out_channels, in_channels, taps, *area = weight
    frames, rows, columns = outputs
    pairs = out_channels * in_channels
    if route.time is None:
        products = taps
        multiplied = taps * frames
        moved = (frames + taps - 1) * in_channels + frames * out_channels
    else:
        products = route.time + taps - 1
        multiplied = products * ceil_div(frames, route.time)
        moved = multiplied * (in_channels + out_channels)
    pixels = batch * rows * columns
    traffic = pixels * moved * rates.element
    if route.space is None:
        arithmetic = multiplied * pixels * math.prod(area) * pairs * rates.multiply_add
        weights = products * math.prod(area) * pairs * rates.weight
        return traffic + arithmetic + weights + (products if route.time else 1) * rates.call
    space_products = (route.space + area[0] - 1) ** 2
    vectors = (
        multiplied * space_products * batch * ceil_div(rows, route.space) * ceil_div(columns, route.space)
    )
    one_way = (in_channels + out_channels) * rates.element / 2  # the transforms move it, and the product too
    tiles = _SPACE_SLOWDOWN * vectors * (one_way + max(one_way, pairs * rates.multiply_add))
    return traffic + tiles + products * space_products * pairs * rates.weight + 3 * rates.call


def gpu_routes(weight: Shape, weight_bytes: float) -> list[Route]:
    """The routes other than the direct one that a GPU has, if tiles in space may take `weight_bytes`."""
    out_channels, in_channels, taps, *area = weight
    times: list[int | None] = [2, 4] if taps == 3 else []
    routes = [Route(time) for time in times]
    if taps in (1, 3) and area in ([2, 2], [3, 3]):
        for time, products in itertools.product(times or [None], _SPACE_PRODUCTS):
            planes = products**2 * ((time or 1) + taps - 1)
            if 2 * planes * out_channels * in_channels <= weight_bytes:
                routes.append(Route(time, products - area[0] + 1))
    return routes


@functools.lru_cache(maxsize=1024)
def cheapest_route(
    routes: tuple[Route, ...], weight: Shape, batch: int, outputs: Shape, rates: Rates
) -> Route:
    """The direct route, unless one of `routes` clearly beats it."""
    times = {route: seconds(route, weight, batch, outputs, rates) for route in routes}
    direct = {Route(): _CLEAR_WIN * seconds(Route(), weight, batch, outputs, rates)}
    return min((direct | times).items(), key=lambda item: item[1])[0]


def cheapest_time_tile(weight: Shape, batch: int, outputs: Shape, rates: Rates) -> int | None:
    """The frames in a tile of `TimeWinograd`, or None unless it clearly beats the direct convolution."""
    routes = (Route(2), Route(3), Route(4)) if weight[2] == 3 else ()
    return cheapest_route(routes, weight, batch, outputs, rates).time


def cheapest_tile(weight: Shape, batch: int, outputs: Shape, slice_bytes: int) -> Shape | None:
    """The tile of `Winograd` on the CPU, or None where the direct convolution wins."""
    return _cheapest(weight, batch, outputs, slice_bytes)[1]


def cheapest_block(weight: Shape, batch: int, outputs: Shape, slice_bytes: int) -> int:
    """How many output channels to compute at a time, since a wide layer's transform is too large whole."""
    out_channels, in_channels, *taps = weight
    if out_channels * in_channels <= _WIDE**2:
        return out_channels

    def cost(count: int) -> float:
        return (
            count
            * _cheapest((ceil_div(out_channels, count), in_channels, *taps), batch, outputs, slice_bytes)[0]
        )

    counts = (2**power for power in range(max(1, (out_channels // _NARROWEST_BLOCK).bit_length())))
    return ceil_div(out_channels, min(counts, key=cost))


@functools.lru_cache(maxsize=4096)
def _cheapest(weight: Shape, batch: int, outputs: Shape, slice_bytes: int) -> tuple[float, Shape | None]:
    out_channels, in_channels, *taps = weight
    pairs = in_channels * out_channels
    best, least = None, batch * math.prod(outputs) * math.prod(taps) * pairs * _DIRECT_COST
    if max(taps) > 3:
        return least, None
    for tile in itertools.product(*((1,) if count == 1 else (2, 3, 4) for count in taps)):
        products = math.prod(size + count - 1 for size, count in zip(tile, taps, strict=True))
        tiles = batch * math.prod(map(ceil_div, outputs, tile))
        per_tile = pairs + _TRANSFORM_COST * (in_channels + out_channels)
        cost = products * (tiles * per_tile + _WEIGHT_COST * pairs) + _CALL_COST
        if cost < least and 4 * products * pairs <= WEIGHT_SLICES * slice_bytes:
            best, least = tile, cost
    return least, best
