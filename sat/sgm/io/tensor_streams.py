"""One long tensor in a file, written and read a few frames at a time."""

import itertools
import json
import math
import os
import struct
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sgm.errors import UserError
from sgm.io.files import check_input
from sgm.io.tensor_files import can_map, check_safetensors_path, read_torch

TORCH_SUFFIXES = (".pt", ".pth")

_SAFETENSORS_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
}
_CHECKSUM_KEY = "halo_vae_crc32"
_BLOCK_BYTES = 2**20
_MAX_HEADER = 10**8  # bytes; the safetensors library's own limit
_MAPPED_VALUES = 2**21  # read from one mapping of a file


@dataclass(frozen=True)
class TensorHeader:
    """What a safetensors file holds besides the values of its tensor, `name`."""

    name: str
    metadata: Mapping[str, str] = field(default_factory=dict)
    empty_tensors: tuple[str, ...] = ()


class TensorSpool:
    """Collects `[1, C, t, h, w]` chunks in a temporary file, then saves them joined in time.

    The safetensors library writes only whole tensors, and the header needs the length, which comes last.

    Attributes:
        shape, dtype: Those of the chunks so far, joined.
    """

    def __init__(self, folder: Path) -> None:
        self.shape, self.dtype = (1, 0, 0, 0, 0), torch.float32
        self._file = tempfile.TemporaryFile(dir=folder, buffering=-1)  # noqa: SIM115 (closed by close)

    def append(self, chunk: Tensor) -> None:
        """Add the next frames, `[1, C, t, h, w]`."""
        frames = chunk.detach()[0].transpose(0, 1).cpu()  # [t, C, h, w]
        length, channels, height, width = frames.shape
        self.shape, self.dtype = (1, channels, self.shape[2] + length, height, width), frames.dtype
        self._file.write(frames.flatten().contiguous().view(torch.uint8).numpy().data)

    def save(self, path: Path, axes: str, header: TensorHeader, key: str, description: str) -> None:
        """Write a safetensors file.

        Args:
            axes: The order of the tensor's axes, such as "BCTHW". Those that it leaves out have size 1.
            key, description: The first entry of the metadata. The second is a CRC-32 of `description`
                followed by the tensor's bytes.
        """
        sizes = dict(zip("BCTHW", self.shape, strict=True))
        plane = sizes["H"] * sizes["W"] * self.dtype.itemsize
        tensors = {name: _header_entry(torch.float32, [0]) for name in header.empty_tensors}
        tensors[header.name] = _header_entry(self.dtype, [sizes[axis] for axis in axes])

        def encoded_header(checksum: int) -> bytes:
            metadata = {key: description, _CHECKSUM_KEY: f"{checksum:08x}", **header.metadata}
            text = json.dumps({"__metadata__": metadata, **tensors}).encode()
            text += b" " * (-len(text) % 8)  # aligns the data
            return struct.pack("<Q", len(text)) + text

        planes = torch.arange(sizes["T"] * sizes["C"]).view(sizes["T"], sizes["C"])  # as they are spooled
        checksum = zlib.crc32(description.encode())
        with path.open("wb") as file:
            file.seek(len(encoded_header(0)))
            for index in (planes.T if "CT" in axes else planes).flatten().tolist():
                self._file.seek(index * plane)
                file.write(data := self._file.read(plane))
                checksum = zlib.crc32(data, checksum)
            file.seek(0)
            file.write(encoded_header(checksum))

    def close(self) -> None:
        """Remove the temporary file."""
        self._file.close()


def _header_entry(dtype: torch.dtype, shape: list[int]) -> dict[str, object]:
    size = math.prod(shape) * dtype.itemsize
    return {"dtype": _SAFETENSORS_TYPES[dtype], "shape": shape, "data_offsets": [0, size]}


class TensorIndex(NamedTuple):
    """The table of contents of a tensor file."""

    shapes: dict[str, tuple[int, ...]]
    integers: set[str]  # the names of the tensors that are not floats
    metadata: dict[str, str]

    @property
    def has_checksum(self) -> bool:
        """Whether a `TensorSpool` wrote one."""
        return _CHECKSUM_KEY in self.metadata


def read_safetensors_index(path: Path) -> TensorIndex:
    """Parse the header, in a tenth of the time that the library takes to map the file.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If the header is damaged, or the file does not have the length that it states.
    """
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path.open takes twice as long)
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        if not 0 < length <= min(size - 8, _MAX_HEADER):
            raise ValueError("it has no whole header")
        text = file.read(length).decode()
    try:
        tensors = json.loads(text)
        metadata = dict(tensors.pop("__metadata__", None) or {})
        if 8 + length + max((entry["data_offsets"][1] for entry in tensors.values()), default=0) != size:
            raise ValueError("it is not as long as its header says")
        shapes = {name: tuple(entry["shape"]) for name, entry in tensors.items()}
        integers = {name for name, entry in tensors.items() if entry["dtype"].startswith(("I", "U"))}
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError("its header is damaged") from error
    return TensorIndex(shapes, integers, metadata)


class TensorFile:
    """A safetensors or PyTorch file, whose tensors are read in slices. Opening it runs no pickled code.

    Attributes:
        index: Its `TensorIndex`.
    """

    def __init__(self, path: Path) -> None:
        check_input(path)
        self.path, self._is_torch = path, path.suffix.lower() in TORCH_SUFFIXES
        if self._is_torch:
            tensors = self._load_torch()
            shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
            self.index = TensorIndex(shapes, {n for n, x in tensors.items() if not x.is_floating_point()}, {})
            return
        check_safetensors_path(path)
        try:
            self.index = read_safetensors_index(path)
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from error

    def is_intact(self, description: str) -> bool:
        """Whether the checksum that `TensorSpool` wrote still holds."""
        checksum = zlib.crc32(description.encode())
        with self.path.open("rb") as file:
            file.seek(8 + int.from_bytes(file.read(8), "little"))
            while block := file.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
        return self.index.metadata[_CHECKSUM_KEY] == f"{checksum:08x}"

    def slices(self, name: str, dim: int, length: int) -> Iterator[Tensor]:
        """Yield a tensor in pieces of `length` along `dim`."""
        # Pages of a mapped file stay resident, so it is mapped anew after some megabytes. That parses the
        # header again, which is too slow to do for each slice.
        shape = self.index.shapes[name]
        total = shape[dim]
        step = length * max(1, _MAPPED_VALUES * total // (length * math.prod(shape)))
        if self._is_torch and not can_map(self.path):
            step = total
        for start, stop in itertools.pairwise([*range(0, total, step), total]):
            block = self._read(name, (*[slice(None)] * dim, slice(start, stop)))
            yield from (part.clone() for part in block.split(length, dim))

    def _read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        if self._is_torch:
            return self._load_torch()[name][index].detach()
        try:
            with safe_open(self.path, framework="pt") as file:
                return file.get_slice(name)[index]
        except (SafetensorError, OSError) as error:
            raise self._unreadable(error) from error

    def _load_torch(self) -> dict[str, Tensor]:
        content = read_torch(self.path)
        if isinstance(content, list | tuple):
            content = dict(enumerate(content))
        named = content if isinstance(content, dict) else {"tensor": content}
        return {str(name): value for name, value in named.items() if isinstance(value, Tensor)}

    def _unreadable(self, error: Exception) -> UserError:
        return UserError(
            f"{self.path} is cut short, or is not a .safetensors or .pt latent ({error}). "
            "Copy it again, or make it with --task encode."
        )
