"""Tensors that are read a box at a time, so that the whole need never exist."""

import contextlib
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sgm.recording import call
from sgm.volumes.boxes import Box, Shape, slices
from sgm.volumes.pages import own_pages

_CPU_SLICE_BYTES = 2**24


def default_slice_bytes(device: torch.device) -> int:
    """What one kernel call may read and write: cache-sized on the CPU, far below 2**31 elements elsewhere."""
    return _CPU_SLICE_BYTES if device.type == "cpu" else 2**29


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor, channels-last if it has five axes."""
    layout = torch.channels_last_3d if len(shape) == 5 else torch.contiguous_format
    size = math.prod(shape) * dtype.itemsize
    if sys.platform == "linux" and device.type == "cpu" and size > _CPU_SLICE_BYTES:
        return call(_allocate_mapped, tuple(shape), dtype, layout)
    return torch.empty(tuple(shape), dtype=dtype, device=device, memory_format=layout)


def _allocate_mapped(shape: Shape, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    like = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
    with contextlib.suppress(OSError):  # no huge pages, or no memory, which PyTorch reports below
        return torch.empty(0, dtype=dtype, device="cpu").set_(own_pages(like.nbytes), 0, shape, like.stride())
    return torch.empty_like(like, device="cpu")


def pointwise_slices(shape: Sequence[int], slice_bytes: int) -> list[Box]:
    """Slices of a [B, C, T, H, W] shape for work that makes a few float32 temporaries."""
    voxel_bytes = 8 * shape[0] * shape[1]
    return slices(shape[2:], lambda size: math.prod(size) * voxel_bytes <= slice_bytes)


class Parts(NamedTuple):
    """A box of a volume, as one kernel can read it in place. What neither part covers is padding."""

    source: "Volume"
    box: Box  # of the source
    corner: Shape = (0, 0, 0)  # where that lies in the box that was asked for
    earlier: Tensor | None = None  # the same pixels of the frames before it
    border: str = "zeros"  # the padding beside them. That before and after them is zeros


class Volume(ABC):
    """A [B, C, T, H, W] tensor that is read a box at a time, and may be computed on demand. No gradients."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    @abstractmethod
    def write(self, box: Box, out: Tensor) -> None:
        """Put the values in `box` into `out`."""

    def read(self, box: Box, dtype: torch.dtype | None = None) -> Tensor:
        """The values in `box`. The result may be a view, so do not write to it."""
        out = allocate((*self.shape[:2], *box.shape), dtype or self.dtype, self.device)
        self.write(box, out)
        return out

    def parts(self, box: Box) -> Parts:
        """`box` in a form that a fused kernel can read without a copy."""
        return Parts(self, box)

    def is_ready(self, box: Box) -> bool:
        """Whether `box` can be read without waiting for another rank."""
        return True

    @property
    def nbytes(self) -> int:
        """What all the values would take."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def interior(self) -> Box:
        """All but the sides that come from other ranks."""
        return Box.of(self.shape)

    def whole(self, slice_bytes: int) -> Tensor:
        """All the values, computed in slices."""
        out = allocate(self.shape, self.dtype, self.device)
        for box in pointwise_slices(self.shape, slice_bytes):
            self.write(box, box.crop(out))
        return out


class TensorVolume(Volume):
    """A volume that is an ordinary tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self.device = tensor.device

    def write(self, box: Box, out: Tensor) -> None:
        out.copy_(box.crop(self.tensor))

    def read(self, box: Box, dtype: torch.dtype | None = None) -> Tensor:
        return box.crop(self.tensor).to(dtype or self.dtype)


def as_volume(x: Tensor | Volume) -> Volume:
    """`x`, wrapped if it is a tensor."""
    return TensorVolume(x) if isinstance(x, Tensor) else x
