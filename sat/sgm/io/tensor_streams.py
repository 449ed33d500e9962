"""One long tensor, written to a safetensors file a few frames at a time, with a checksum."""

import json
import math
import struct
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from sgm.io.tensor_files import TensorFile, TensorIndex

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
        self.shape = (1, 0, 0, 0, 0)
        self.dtype = torch.float32
        self._file = tempfile.TemporaryFile(dir=folder, buffering=-1)  # noqa: SIM115 (closed by close)

    def append(self, chunk: Tensor) -> None:
        """Add the next frames, `[1, C, t, h, w]`."""
        frames = chunk.detach()[0].transpose(0, 1).cpu()  # [t, C, h, w]
        length, channels, height, width = frames.shape
        self.shape = (1, channels, self.shape[2] + length, height, width)
        self.dtype = frames.dtype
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


def has_checksum(index: TensorIndex) -> bool:
    """Whether a `TensorSpool` wrote a checksum in the file."""
    return _CHECKSUM_KEY in index.metadata


def is_intact(file: TensorFile, key: str) -> bool:
    """Whether the checksum still holds, in a file that `TensorSpool.save` wrote with this `key`."""
    metadata = file.index.metadata
    checksum = zlib.crc32(metadata[key].encode())
    with file.path.open("rb") as data:
        data.seek(8 + int.from_bytes(data.read(8), "little"))  # past the header
        while block := data.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return metadata[_CHECKSUM_KEY] == f"{checksum:08x}"
