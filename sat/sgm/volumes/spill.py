"""Activations and history that live in a store, and come to the device a box at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sgm.io.stores import Store
from sgm.volumes.boxes import Box
from sgm.volumes.volume import Volume, allocate, pointwise_slices


@dataclass(frozen=True)
class Spill:
    """What one call or stream keeps off the device, and where.

    Attributes:
        resident_history: The bytes of history that may stay on the device.
        min_stage_size: Stages of at least this `spill_size` keep their activations in the store.
    """

    store: Store
    resident_history: int = 0
    min_stage_size: float = math.inf


class Spilled(Volume):
    """A [B, C, T, H, W] tensor in a store, channels-last. It is filled once, and then only read."""

    def __init__(self, store: Store, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self.device = store.device
        self._store = store
        self._buffer = store.allocate(math.prod(shape) * dtype.itemsize)

    @classmethod
    def of(cls, x: Volume, store: Store, slice_bytes: int) -> Self:
        """The values of `x`, computed and moved in slices."""
        spilled = cls(store, x.shape, x.dtype)
        for box in pointwise_slices(x.shape, slice_bytes):
            spilled.put(box, x.read(box))
        return spilled

    def put(self, box: Box, values: Tensor) -> None:
        """Fill `box` from a tensor on the device."""
        flat = values.detach().to(self.dtype).permute(0, 2, 3, 4, 1).contiguous().view(-1)
        self._store.save(self._buffer, self._runs(box), flat.view(torch.uint8))

    def read(self, box: Box, dtype: torch.dtype | None = None) -> Tensor:
        shape = (self.shape[0], *box.shape, self.shape[1])
        if 0 in shape:
            return allocate((*self.shape[:2], *box.shape), dtype or self.dtype, self.device)
        data = self._store.load(self._buffer, self._runs(box), math.prod(shape) * self.dtype.itemsize)
        return data.view(self.dtype).view(shape).permute(0, 4, 1, 2, 3).to(dtype or self.dtype)

    def write(self, box: Box, out: Tensor) -> None:
        out.copy_(self.read(box))

    def _runs(self, box: Box) -> Iterator[range]:
        """The bytes of `box`: a run for each frame if it has whole rows, and otherwise for each row."""
        batch, channels, frames, height, width = self.shape
        voxel_bytes = channels * self.dtype.itemsize
        together = len(box.rows) if len(box.columns) == width else 1
        for clip, frame, row in itertools.product(range(batch), box.time, box.rows[::together]):
            start = (((clip * frames + frame) * height + row) * width + box.columns.start) * voxel_bytes
            yield range(start, start + together * len(box.columns) * voxel_bytes)


Activation = Tensor | Spilled
"""What passes between the layers that take spilled input."""


def on_device(x: Activation) -> Tensor:
    """All of `x`, as a tensor."""
    return x if isinstance(x, Tensor) else x.read(Box.of(x.shape))


@contextmanager
def filling(out: Activation, box: Box) -> Iterator[Tensor]:
    """Yield a tensor to write `box` of `out` into."""
    if isinstance(out, Tensor):
        yield box.crop(out)
    else:
        yield (part := allocate((*out.shape[:2], *box.shape), out.dtype, out.device))
        out.put(box, part)
