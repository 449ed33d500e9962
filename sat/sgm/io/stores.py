"""Places for bytes that do not fit on the device: host memory, or a file.

A store hands out blocks of one size, so that a freed block fits any later request, and PyTorch's pinned
allocator, which rounds up to a power of two, wastes nothing.
"""

import functools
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
from typing import Any

import psutil
import torch
from torch import Tensor

from sgm.io.files import as_user_error
from sgm.io.transfers import copy_stream, download, upload

Runs = Iterable[range]
"""Ranges of a buffer's bytes. In the tensor that is copied, they follow each other without gaps."""

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(eq=False)
class Buffer:
    """Bytes in a store, which takes them back when this is dropped."""

    blocks: list[Any]
    written: torch.cuda.Event | None = None  # when the last copy into it will be complete


class Store(ABC):
    """Holds bytes for `device`, in blocks of `block_bytes`. All tensors here are flat and of type uint8."""

    def __init__(self, device: torch.device, block_bytes: int) -> None:
        self.device, self.block_bytes = device, block_bytes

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
                position, done = position + length, done + length


class PinnedStore(Store):
    """Pinned host memory for a GPU.

    Copies run on CUDA streams of their own. The host runs ahead of the GPU, so the next slices arrive while
    this one is computed. It pauses once `ahead_bytes` are under way, since those take GPU memory.
    """

    def __init__(self, device: torch.device, block_bytes: int, ahead_bytes: int) -> None:
        super().__init__(device, block_bytes)
        self._ahead_bytes = ahead_bytes
        self._under_way: deque[tuple[torch.cuda.Event, int]] = deque()

    def free_bytes(self) -> int:
        free = psutil.virtual_memory().available
        with suppress(OSError, ValueError):  # no container, or a limit of "max"
            free = min(free, int(_CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
        pinned = torch.cuda.host_memory_stats()  # PyTorch keeps the blocks of earlier calls for reuse
        return free + pinned.get("allocated_bytes.current", 0) - pinned.get("active_bytes.current", 0)

    def allocate(self, size: int) -> Buffer:
        block = functools.partial(torch.empty, self.block_bytes, dtype=torch.uint8, device="cpu")
        return Buffer([block(pin_memory=True) for _ in range(0, size, self.block_bytes)])

    def load(self, buffer: Buffer, runs: Runs, size: int) -> Tensor:
        computing, copying = torch.cuda.current_stream(self.device), copy_stream(self.device, "up")
        self._make_room(size)
        if buffer.written is not None:
            copying.wait_event(buffer.written)
        with torch.cuda.stream(copying):
            data = torch.empty(size, dtype=torch.uint8, device=self.device)
            for block, offset, part in self._pieces(buffer, runs, data):
                part.copy_(block[offset : offset + len(part)], non_blocking=True)
        computing.wait_stream(copying)
        data.record_stream(computing)
        self._under_way.append((computing.record_event(), size))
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
        self._under_way.append((buffer.written, len(data)))

    def _make_room(self, size: int) -> None:
        while self._under_way and size + sum(each for _, each in self._under_way) > self._ahead_bytes:
            self._under_way.popleft()[0].synchronize()


class FileStore(Store):
    """One file in `folder`. It has no name, so the system frees it however the process ends.

    It is read and written, not mapped: mapped pages count as the process's memory, and a full disk would
    kill it with SIGBUS.
    """

    def __init__(self, device: torch.device, block_bytes: int, folder: Path) -> None:
        super().__init__(device, block_bytes)
        self._folder = folder
        self._freed: list[int] = []  # a block is its offset in the file
        self._unused = itertools.count(0, block_bytes)
        with self._errors():
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def allocate(self, size: int) -> Buffer:
        starts = range(0, size, self.block_bytes)
        buffer = Buffer([self._freed.pop() if self._freed else next(self._unused) for _ in starts])
        weakref.finalize(buffer, self._freed.extend, buffer.blocks[::-1])
        return buffer

    def load(self, buffer: Buffer, runs: Runs, size: int) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.device.type == "cuda")
        with self._errors():
            for block, offset, part in self._pieces(buffer, runs, data.numpy()):
                self._file.seek(block + offset)
                self._file.readinto(part)
        return upload(data, self.device)

    def save(self, buffer: Buffer, runs: Runs, data: Tensor) -> None:
        (data,) = download(data)()
        with self._errors():
            for block, offset, part in self._pieces(buffer, runs, data.numpy()):
                self._file.seek(block + offset)
                self._file.write(part)
            self._file.flush()

    def _errors(self) -> AbstractContextManager[None]:
        return as_user_error(f"Cannot spill to {self._folder}", "Name another folder as plan.offload.")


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
