"""A GPU that is not there: Triton compiles for it and launches on it, and its tensors are meta tensors."""

import ctypes
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from sgm.kernels.triton import launch

_SHAPE_RULES = torch.library.Library("aten", "IMPL", "Meta")


def install(folder: Path) -> Callable[[], int]:
    """Use the stub for the rest of this process. Returns what counts the launches that reach the driver.

    Args:
        folder: Where to build it.
    """
    path = folder / "libcuda.so.1"
    source = Path(__file__).with_suffix(".c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, source], check=True)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    triton.runtime.driver.set_active(_Driver())
    launch.has_memory = lambda x: True
    _use_quick_shape_rules()
    return lambda: ctypes.c_long.in_dll(library, "stub_launches").value


class _Driver:
    """Triton's own launcher, for a Hopper."""

    def __init__(self) -> None:
        from triton.backends.compiler import GPUTarget
        from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

        self.utils = CudaUtils()
        self.launcher_cls = CudaLauncher
        self._target = GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self._target


def _use_quick_shape_rules() -> None:
    """PyTorch's rules in Python take far longer than a launch, and its convolution's has the wrong layout."""
    from torch import _meta_registrations

    for value in vars(_meta_registrations).values():
        if isinstance(value, torch.library.Library) and value.ns == "aten":
            value._destroy()  # leaves the rules in C++
    _SHAPE_RULES.impl("convolution", _convolution)
    mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention).start()


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """One fused kernel, as on a GPU. Meta tensors would take a dozen operators."""
    return torch.empty_like(query)


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, *_: Any
) -> Tensor:
    """Channels last, as cuDNN's."""
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding * 3, dilation, strict=False)
    size = [(length + 2 * pad - gap * (taps - 1) - 1) // step + 1 for length, taps, step, pad, gap in axes]
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return torch.empty(x.shape[0], weight.shape[0], *size, dtype=x.dtype, device="meta", memory_format=layout)
