"""Which algorithm runs a convolution: a fixed rule of device, type and shape, so runs repeat bit for bit."""

import functools
import itertools
import math

import torch
from torch import Tensor

from sgm.layers.kernels.direct import Algorithm, Direct, Stepping
from sgm.layers.kernels.winograd import Winograd
from sgm.parallel.boxes import Shape

WEIGHT_SLICES = 8
"""A transformed weight may take this many times the bytes of a slice."""

# Costs in float32 multiply-adds of a batched matrix product, from `python -m benchmarks limits`.
_DIRECT_COST = 0.75  # a multiply-add of the direct convolution
_TRANSFORM_COST = 32  # a transformed activation
_WEIGHT_COST = 48  # a transformed weight
_CALL_COST = 3e7  # launching the transforms


def choose_algorithm(
    weight: Tensor, stepping: Stepping, batch: int, outputs: Shape, kernels: str, slice_bytes: int
) -> Algorithm:
    if not weight.is_cpu or weight.dtype == torch.float64:
        return Direct(weight, stepping, weight.dtype)
    speedup = native_speedup(weight.dtype)
    if kernels != "plain" and stepping == Stepping() and batch * math.prod(outputs) > 0:
        tile = _cheapest_tile(tuple(weight.shape), batch, outputs, speedup or 1, WEIGHT_SLICES * slice_bytes)
        if tile is not None:
            return Winograd(weight, tile, torch.float32)  # its transforms round too much in 16 bits
    return Direct(weight, stepping, weight.dtype if speedup else torch.float32)


@functools.cache
def native_speedup(dtype: torch.dtype) -> int | None:
    """How much faster than float32 this CPU multiplies the type, or None if it only emulates it."""
    features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    if dtype == torch.bfloat16 and features.get("amx_bf16"):
        return 8
    return 2 if dtype == torch.bfloat16 and features.get("avx512_bf16") else None


@functools.lru_cache(maxsize=1024)
def _cheapest_tile(
    weight: Shape, batch: int, outputs: Shape, speedup: int, weight_bytes: int
) -> Shape | None:
    """The best Winograd tile, or None where the direct convolution wins."""
    out_channels, in_channels, *taps = weight
    pairs = in_channels * out_channels
    if max(taps) > 3:
        return None
    best, least = None, batch * math.prod(outputs) * math.prod(taps) * pairs * _DIRECT_COST / speedup
    for tile in itertools.product(*((1,) if count == 1 else (2, 3, 4) for count in taps)):
        products = math.prod(size + count - 1 for size, count in zip(tile, taps, strict=True))
        tiles = batch * math.prod(-(-length // size) for length, size in zip(outputs, tile, strict=True))
        per_tile = pairs + _TRANSFORM_COST * (in_channels + out_channels)
        cost = products * (tiles * per_tile + _WEIGHT_COST * pairs) + _CALL_COST
        if cost < least and 4 * products * pairs <= weight_bytes:
            best, least = tile, cost
    return best
