"""Where Winograd's filtering pays: fixed rules of shape and device, so that runs repeat bit for bit."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

import torch

from sgm.parallel.boxes import Shape, ceil_div

WEIGHT_SLICES = 8
"""A weight that is transformed along all three axes may take this many times the bytes of a slice."""

# Costs in float32 multiply-adds of a batched matrix product, from `python -m benchmarks limits`.
_DIRECT_COST = 0.75  # a multiply-add of the direct convolution
_TRANSFORM_COST = 32  # a transformed activation
_WEIGHT_COST = 48  # a transformed weight
_CALL_COST = 3e7  # launching the transforms
_WIDE, _NARROWEST_BLOCK = 512, 64  # channels

_CLEAR_WIN = 0.85  # of the direct convolution's time: a smaller gain is not worth the rounding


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


@functools.lru_cache(maxsize=1024)
def cheapest_time_tile(weight: Shape, batch: int, outputs: Shape, rates: Rates) -> int | None:
    """The frames in a tile of `TimeWinograd`, or None unless it clearly beats the direct convolution."""
    out_channels, in_channels, taps, *area = weight
    if taps != 3:
        return None
    frames, pixels = outputs[0], batch * math.prod(outputs[1:])
    plane_weights = out_channels * in_channels * math.prod(area)

    def seconds(multiplied: int, read: int, written: int, weight_planes: int, calls: int) -> float:
        """From counts of frames."""
        arithmetic = multiplied * pixels * plane_weights * rates.multiply_add
        traffic = pixels * (read * in_channels + written * out_channels) * rates.element
        return arithmetic + traffic + weight_planes * plane_weights * rates.weight + calls * rates.call

    best, least = None, _CLEAR_WIN * seconds(taps * frames, frames + taps - 1, frames, taps, 1)
    for tile in (2, 3, 4):
        products = tile + taps - 1
        planes = products * ceil_div(frames, tile)
        if (cost := seconds(planes, planes, planes, products, products)) < least:
            best, least = tile, cost
    return best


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
