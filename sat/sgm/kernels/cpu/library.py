"""The build of csrc/ that suits this CPU, and the C structures that its functions take."""

import ctypes
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from sgm.recording import call_with_addresses

TYPES = (torch.float32, torch.bfloat16, torch.float16)
"""What the kernels read and write. They compute in float32."""

BORDERS = ("zeros", "replicate", "reflect")
MOST_PRODUCTS = 6
MOST_TIME_TAPS = 3

_BUILDS = {"AVX512": "sgm.kernels.cpu._avx512", "AVX2": "sgm.kernels.cpu._avx2"}
_INTERFACE = 1  # as in kernels.h
_OUT_OF_MEMORY = 1


def build_for_this_cpu() -> str | None:
    """The module that holds the kernels, if there are any for this CPU. `ATEN_CPU_CAPABILITY` counts."""
    return _BUILDS.get(torch.backends.cpu.get_cpu_capability())


@functools.cache
def library() -> ctypes.CDLL:
    """Raises `OSError` unless the kernels for this CPU were built, and load."""
    build = build_for_this_cpu()
    spec = importlib.util.find_spec(build) if build else None
    if spec is None:
        raise OSError("they were not built when the package was installed")
    loaded = ctypes.CDLL(spec.origin)
    if loaded.halo_interface() != _INTERFACE:
        raise OSError("they were built from another version of the package")
    loaded.halo_scratch_size.restype = ctypes.c_int64
    return loaded


def _indices(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names]


class CView(ctypes.Structure):
    """A [B, C, T, H, W] tensor. See views.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *_indices("slot", "type", "batch", "channels", "frames", "rows", "columns"),
        *_indices("batch_step", "channel_step", "frame_step", "row_step", "column_step"),
    )


class CTransform(ctypes.Structure):
    """`transforms.Transform`."""

    _fields_ = (
        *_indices("products", "window", "step"),
        ("matrix", ctypes.c_float * MOST_PRODUCTS * MOST_PRODUCTS),
    )

    @classmethod
    def of(cls, values: Sequence[float], products: int, step: int) -> Self:
        """From a flat [products, window] matrix."""
        window = len(values) // products
        rows = (tuple(values[start : start + window]) for start in range(0, len(values), window))
        return cls(products, window, step, tuple(rows))


class CTimeFiltering(ctypes.Structure):
    """`transforms.Filtering`."""

    _fields_ = (("inputs", CTransform), ("weights", CTransform), ("outputs", CTransform))


class CSource(ctypes.Structure):
    """What a convolution reads. See prepare.h."""

    _fields_ = (
        *((name, CView) for name in ("x", "earlier", "scale", "shift")),
        *_indices("first_frame", "first_row", "first_column", "border"),
        *_indices("cell_rows", "cell_columns", "lead_rows", "lead_columns", "unit_length", "silu"),
        ("eps", ctypes.c_float),
    )


class CTarget(ctypes.Structure):
    """Where a convolution's result goes. See finish.h."""

    _fields_ = (("bias", CView), ("residual", CView), ("out", CView))


class CCells(ctypes.Structure):
    """One axis of depth to space. See interleave.h."""

    _fields_ = _indices("size", "phases", "lead")


class Launch:
    """One call of a kernel. Its structures name tensors by slot, so a replay changes only the addresses."""

    def __init__(self) -> None:
        self._tensors: list[Tensor | None] = [None]
        self._threads = torch.get_num_threads()

    def slot(self, x: Tensor) -> int:
        self._tensors.append(x)
        return len(self._tensors) - 1

    def view(self, x: Tensor | None) -> CView:
        if x is None:
            return CView()
        if x.dtype not in TYPES:
            raise RuntimeError(f"A layer that runs on the CPU in float32 got {x.dtype}.")
        size = x.element_size()
        steps = [step * size if length > 1 else 0 for length, step in zip(x.shape, x.stride(), strict=True)]
        return CView(None, self.slot(x), TYPES.index(x.dtype), *x.shape, *steps)

    def scratch_size(self, weight: CView, time: CTimeFiltering, tile: int, out: CView) -> int:
        """The floats that the `convolve` kernel needs."""
        return library().halo_scratch_size(self._threads, *map(_passed, (weight, time, tile, out)))

    def run(self, name: str, *arguments: Any) -> None:
        """Run a kernel of kernels.h on PyTorch's threads. Fake tensors, which come as meta, need none."""
        devices = {x.device.type for x in self._tensors if x is not None}
        if devices == {"meta"}:
            return
        if devices != {"cpu"}:
            raise RuntimeError(
                f"A layer that runs on the CPU got tensors on {' and '.join(sorted(devices))}."
            )
        kernel = functools.partial(_call, name, self._threads, tuple(map(_passed, arguments)))
        call_with_addresses(kernel, *self._tensors)


def _passed(argument: Any) -> Any:
    return argument if isinstance(argument, int) else ctypes.byref(argument)


def _call(name: str, threads: int, arguments: Sequence[Any], *addresses: int | None) -> None:
    table = (ctypes.c_void_p * len(addresses))(*addresses)
    status = getattr(library(), f"halo_{name}")(table, threads, *arguments)
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"There is no memory left for the CPU's {name} kernel.")
    if status:
        raise ValueError(f"The CPU's {name} kernel does not take these shapes.")
