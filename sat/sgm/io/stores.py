"""Places for bytes that do not fit on the device: host memory, or a file.

A store hands out blocks of one size, so that a freed block fits any later request, and PyTorch's pinned
allocator, which rounds up to a power of two, wastes nothing.
"""

import itertools
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from sgm.io.files import as_user_error
from sgm.io.pinned import pinnable_bytes, pinned_bytes, release_pinned
from sgm.io.transfers import copy_stream

Runs = Iterable[range]
"""Ranges of a buffer's bytes. In the tensor that is copied, they follow each other without gaps."""

_LANDINGS = 8  # enough for the several reads of one slice to be under way together


@dataclass(eq=False)
class Buffer:
    """Bytes in a store, which takes them back when this is dropped."""

    blocks: list[Any]
    written: torch.cuda.Event | None = None  # when the last copy into it will be complete


class Store(ABC):
    """Holds bytes for `device`, in blocks of `block_bytes`. All tensors here are flat and of type uint8."""

    def __init__(self, device: torch.device, block_bytes: int) -> None:
        self.device = device
        self.block_bytes = block_bytes

    @abstractmethod
    def free_bytes(self) -> int:
        """How much more this machine could hold here."""

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """A buffer of at least `size` bytes."""

    @abstractmethod
    def load(self, buffer: Buffer, runs: Runs, size: int) -> Tensor:
        """The `size` bytes of `runs`, on the device."""

    @abstractmethod
    def save(self, buffer: Buffer, runs: Runs, data: Tensor) -> None:
        """Copy `data` from the device into `runs`."""

    def _pieces(self, buffer: Buffer, runs: Runs, data: Any) -> Iterator[tuple[Any, int, Any]]:
        """For each copy to make: a block, the offset in it, and the part of `data` that belongs there."""
        done = 0
        for run in runs:
            position = run.start
            while position < run.stop:
                index, offset = divmod(position, self.block_bytes)
                length = min(self.block_bytes - offset, run.stop - position)
                yield buffer.blocks[index], offset, data[done : done + length]
                position = position + length
                done = done + length


@dataclass
class _Landing:
    """Device memory at which uploads arrive."""

    data: Tensor
    emptied: torch.cuda.Event  # when it may be written again


class PinnedStore(Store):
    """Pinned host memory for a GPU. It returns to the system when the store is dropped.

    Copies run on CUDA streams of their own. The host runs ahead of the GPU, so the next slices arrive while
    this one is computed. Each direction takes at most half of `ahead_bytes` of the GPU's memory.

    PyTorch's allocator keeps a pool for each stream, and one pool's free memory is of no use to another. So
    the copying streams allocate nothing: uploads arrive in a few fixed landings, and are moved on from there.
    """

    def __init__(self, device: torch.device, block_bytes: int, ahead_bytes: int) -> None:
        super().__init__(device, block_bytes)
        self._download_bytes = ahead_bytes // 2
        self._downloads: deque[tuple[torch.cuda.Event, int]] = deque()
        self._landing_bytes = max(1, ahead_bytes // 2 // _LANDINGS)
        self._landings: deque[_Landing] = deque()
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        weakref.finalize(self, _unpin, device, self._buffers).atexit = False

    def free_bytes(self) -> int:
        return pinnable_bytes()

    def allocate(self, size: int) -> Buffer:
        buffer = Buffer([pinned_bytes(self.block_bytes) for _ in range(0, size, self.block_bytes)])
        self._buffers.add(buffer)
        return buffer

    def load(self, buffer: Buffer, runs: Runs, size: int) -> Tensor:
        computing = torch.cuda.current_stream(self.device)
        copying = copy_stream(self.device, "up")
        if buffer.written is not None:
            copying.wait_event(buffer.written)
        data = torch.empty(size, dtype=torch.uint8, device=self.device)
        for batch, share in zip(
            _batches(runs, self._landing_bytes), data.split(self._landing_bytes), strict=True
        ):
            landing = self._next_landing()
            copying.wait_event(landing.emptied)
            with torch.cuda.stream(copying):
                for block, offset, part in self._pieces(buffer, batch, landing.data):
                    part.copy_(block[offset : offset + len(part)], non_blocking=True)
            computing.wait_stream(copying)
            share.copy_(landing.data[: len(share)])
            landing.emptied = computing.record_event()
        return data

    def save(self, buffer: Buffer, runs: Runs, data: Tensor) -> None:
        copying = copy_stream(self.device, "down")
        self._make_room(len(data))
        copying.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(copying):
            for block, offset, part in self._pieces(buffer, runs, data):
                block[offset : offset + len(part)].copy_(part, non_blocking=True)
        data.record_stream(copying)
        buffer.written = copying.record_event()
        self._downloads.append((buffer.written, len(data)))

    def _next_landing(self) -> _Landing:
        """The one that was used longest ago."""
        if len(self._landings) < _LANDINGS:
            with torch.inference_mode(False):  # a stream's later chunks may run outside that mode
                data = torch.empty(self._landing_bytes, dtype=torch.uint8, device=self.device)
            # Queued work may still be using the memory that the allocator has just handed out.
            self._landings.append(_Landing(data, torch.cuda.current_stream(self.device).record_event()))
        else:
            self._landings.rotate(-1)
        return self._landings[-1]

    def _make_room(self, size: int) -> None:
        while self._downloads and size + sum(each for _, each in self._downloads) > self._download_bytes:
            self._downloads.popleft()[0].synchronize()


def _batches(runs: Runs, size: int) -> Iterator[list[range]]:
    """`runs` in groups of exactly `size` bytes, but for the last."""
    batch: list[range] = []
    room = size
    for run in runs:
        while run:
            batch.append(run[:room])
            run = run[room:]
            room -= len(batch[-1])
            if not room:
                yield batch
                batch = []
                room = size
    if batch:
        yield batch


def _unpin(device: torch.device, buffers: Iterable[Buffer]) -> None:
    for buffer in buffers:  # the last one may be dropped just after its store
        buffer.blocks.clear()
    torch.cuda.synchronize(device)  # a block stays pinned while a copy of it is queued
    release_pinned()


class FileStore(Store):
    """One file in `folder`. It has no name, so the system frees it however the process ends.

    It is read and written, not mapped: mapped pages count as the process's memory, and a full disk would
    kill it with SIGBUS. The disk sets the pace, so its bytes cross to a GPU in plain copies.
    """

    def __init__(self, device: torch.device, block_bytes: int, folder: Path) -> None:
        super().__init__(device, block_bytes)
        self._folder = folder
        self._freed: list[int] = []  # a block is its offset in the file
        self._unused = itertools.count(0, block_bytes)
        with self._errors():
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def allocate(self, size: int) -> Buffer:
        starts = range(0, size, self.block_bytes)
        buffer = Buffer([self._freed.pop() if self._freed else next(self._unused) for _ in starts])
        weakref.finalize(buffer, self._freed.extend, buffer.blocks[::-1])
        return buffer

    def load(self, buffer: Buffer, runs: Runs, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        with self._errors():
            for block, offset, part in self._pieces(buffer, runs, data.numpy()):
                self._file.seek(block + offset)
                self._file.readinto(part)
        return data.to(self.device)

    def save(self, buffer: Buffer, runs: Runs, data: Tensor) -> None:
        data = data.cpu()
        with self._errors():
            for block, offset, part in self._pieces(buffer, runs, data.numpy()):
                self._file.seek(block + offset)
                self._file.write(part)
            self._file.flush()

    def _errors(self) -> AbstractContextManager[None]:
        return as_user_error(f"Cannot spill to {self._folder}", "Name another folder as plan.offload.")


def _discard(file: BinaryIO) -> None:
    with suppress(OSError):  # on a full disk, closing tries the failed write again
        file.close()


class MetaStore(Store):
    """For meta tensors, which have no bytes to keep."""

    def free_bytes(self) -> int:
        return 2**62

    def allocate(self, size: int) -> Buffer:
        return Buffer([])

    def load(self, buffer: Buffer, runs: Runs, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def save(self, buffer: Buffer, runs: Runs, data: Tensor) -> None:
        pass


def open_store(device: torch.device, folder: Path | None, block_bytes: int, ahead_bytes: int) -> Store:
    """A new store in `folder`, or else in host memory."""
    if device.type == "meta":
        return MetaStore(device, block_bytes)
    return (
        PinnedStore(device, block_bytes, ahead_bytes)
        if folder is None
        else FileStore(device, block_bytes, folder)
    )
