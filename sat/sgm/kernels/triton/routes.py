"""How a GPU multiplies: the routes that a type's precision allows, and the cheapest of them.

Winograd's transforms magnify the rounding of their float16 operands. Along one axis, the variance of the
error grows 1.7 times with four products and 4.8 times with six. bfloat16 rounds with 64 times float16's
variance, which leaves room for all three axes. float16 and TF32 have none to spare but for the first.
"""

import os
from typing import Any

import torch
from torch import Tensor

from sgm.kernels import cost
from sgm.kernels.backend import Method
from sgm.kernels.cost import Route
from sgm.volumes.boxes import Shape

_GENTLEST = Route(time=2)
_WIDE_POINTWISE = 128  # channels, below which a 1x1x1 convolution costs more in bytes than in arithmetic


def uses_tf32(device: torch.device) -> bool:
    """Whether PyTorch would round a float32 convolution's operands to 10 bits here."""
    cudnn: Any = torch.backends.cudnn
    if not cudnn.enabled or cudnn.conv.fp32_precision != "tf32":
        return False
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # cuDNN obeys it, and PyTorch's flags do not show it
        return False
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "meta"


def direct_method(weight: Tensor, dtype: torch.dtype) -> Method:
    """Without tiles. float16 keeps as many bits as TF32, in half the bytes and half the time."""
    is_light = weight.shape[2:] == (1, 1, 1) and min(weight.shape[:2]) < _WIDE_POINTWISE
    if dtype == torch.float32 and not is_light and uses_tf32(weight.device):
        return Method(torch.float16, scaled=True)
    return Method(dtype)


def allowed_routes(weight: Tensor, dtype: torch.dtype, weight_bytes: int) -> tuple[Route, ...]:
    """Those other than the direct one. Tiles in space may make the weight as large as `weight_bytes`."""
    if torch.backends.cuda.matmul.allow_fp16_accumulation:  # cuBLAS would sum their products in float16
        weight_bytes = 0
    routes = cost.gpu_routes(tuple(weight.shape), weight_bytes)
    if dtype == torch.bfloat16:
        return tuple(routes)
    has_ten_bits = dtype == torch.float16 or (dtype == torch.float32 and uses_tf32(weight.device))
    return (_GENTLEST,) if has_ten_bits and _GENTLEST in routes else ()


def method_of(route: Route, weight: Tensor, dtype: torch.dtype) -> Method:
    """How a model of this type takes the route."""
    if route == Route():
        return direct_method(weight, dtype)
    return Method(torch.float16, route.time, space=route.space)


def cheapest_method(
    weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, weight_bytes: int
) -> Method:
    """By the cost rule."""
    routes = allowed_routes(weight, dtype, weight_bytes)
    return method_of(
        cost.cheapest_route(routes, tuple(weight.shape), batch, outputs, cost.GPU), weight, dtype
    )
