"""Tensors that are read a box at a time, so that the whole need never exist."""

import ctypes
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from sgm.parallel.boxes import Box, slices

_HUGE_PAGE = 2**21
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = None if _MADV_HUGEPAGE is None else ctypes.CDLL(None)


def default_slice_bytes(device: torch.device) -> int:
    """What one kernel call may read and write: cache-sized on the CPU, far below 2**31 elements elsewhere."""
    return 2**25 if device.type == "cpu" else 2**29


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor, channels-last if it has five axes."""
    layout = torch.channels_last_3d if len(shape) == 5 else torch.contiguous_format
    x = torch.empty(tuple(shape), dtype=dtype, device=device, memory_format=layout)
    if _libc is not None and x.is_cpu and x.nbytes >= 16 * _HUGE_PAGE:
        # Blocks this large are mapped afresh each time, and faulting them in by 4 KiB costs more
        # than a norm and its activation together.
        skip = -x.data_ptr() % _HUGE_PAGE
        _libc.madvise(ctypes.c_void_p(x.data_ptr() + skip), ctypes.c_size_t(x.nbytes - skip), _MADV_HUGEPAGE)
    return x


def pointwise_slices(shape: Sequence[int], slice_bytes: int) -> list[Box]:
    """Slices of a [B, C, T, H, W] shape for work that makes a few float32 temporaries."""
    voxel_bytes = 8 * shape[0] * shape[1]
    return slices(shape[2:], lambda size: math.prod(size) * voxel_bytes <= slice_bytes)


class Volume(ABC):
    """The values of a [B, C, T, H, W] tensor. Reading records no gradients."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    @abstractmethod
    def write(self, box: Box, out: Tensor) -> None:
        """Put the values in `box` into `out`."""

    def read(self, box: Box, dtype: torch.dtype | None = None) -> Tensor:
        out = allocate((*self.shape[:2], *box.shape), dtype or self.dtype, self.device)
        self.write(box, out)
        return out

    def is_ready(self, box: Box) -> bool:
        """Whether `box` can be read without waiting for another rank."""
        return True

    def whole(self, slice_bytes: int) -> Tensor:
        out = allocate(self.shape, self.dtype, self.device)
        for box in pointwise_slices(self.shape, slice_bytes):
            self.write(box, box.crop(out))
        return out


class Stored(Volume):
    """A tensor that exists."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device

    def write(self, box: Box, out: Tensor) -> None:
        out.copy_(box.crop(self.tensor))

    def read(self, box: Box, dtype: torch.dtype | None = None) -> Tensor:
        return box.crop(self.tensor).to(dtype or self.dtype)


def as_volume(x: Tensor | Volume) -> Volume:
    return Stored(x) if isinstance(x, Tensor) else x
