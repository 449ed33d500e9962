"""Latent tensors in files, written and read a few frames at a time."""

import json
import math
import struct
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
}
_LIKELY_NAMES = ("latent", "latents", "latent_tensor", "samples", "encoded_video")
_CHECKSUM_KEY = "halo_vae_crc32"
_BLOCK_BYTES = 2**20
_MAPPED_VALUES = 2**21  # read from one mapping of a file


class TensorSpool:
    """Collects `[1, C, t, h, w]` chunks on disk, then saves them joined in time as a safetensors file.

    The safetensors library writes only whole tensors, and the header needs the length, which comes last.
    """

    def __init__(self, folder: Path) -> None:
        self.frames = 0
        self._file = tempfile.TemporaryFile(dir=folder, buffering=-1)  # noqa: SIM115 (closed by close)
        self._frame = torch.empty(0, device="meta")

    def append(self, chunk: Tensor) -> None:
        frames = chunk.detach()[0].transpose(0, 1).cpu()  # [t, C, h, w]
        self._frame = torch.empty(frames.shape[1:], dtype=frames.dtype, device="meta")
        self._file.write(frames.flatten().contiguous().view(torch.uint8).numpy().data)
        self.frames += len(frames)

    def save(self, path: Path, name: str, key: str, description: str) -> None:
        """The metadata holds `description` at `key`, and a CRC-32 of it followed by the tensor's bytes."""
        channels, height, width = self._frame.shape
        entry = {
            "dtype": _SAFETENSORS_TYPES[self._frame.dtype],
            "shape": [1, channels, self.frames, height, width],
            "data_offsets": [0, self.frames * self._frame.nbytes],
        }

        def header(checksum: int) -> bytes:
            metadata = {key: description, _CHECKSUM_KEY: f"{checksum:08x}"}
            text = json.dumps({"__metadata__": metadata, name: entry}).encode()
            text += b" " * (-len(text) % 8)  # aligns the data
            return struct.pack("<Q", len(text)) + text

        plane, checksum = self._frame.nbytes // channels, zlib.crc32(description.encode())
        with path.open("wb") as file:
            file.seek(len(header(0)))
            for channel in range(channels):
                for frame in range(self.frames):
                    self._file.seek((frame * channels + channel) * plane)
                    data = self._file.read(plane)
                    file.write(data)
                    checksum = zlib.crc32(data, checksum)
            file.seek(0)
            file.write(header(checksum))

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class StoredTensor:
    """The latent tensor of a .safetensors or .pt file. Opening it runs no pickled code."""

    path: Path
    name: str
    shape: tuple[int, ...]
    metadata: dict[str, str]

    @classmethod
    def open(cls, path: Path) -> "StoredTensor":
        check_input(path)
        metadata: dict[str, str] = {}
        if path.suffix.lower() in TORCH_SUFFIXES:
            shapes = {name: tuple(tensor.shape) for name, tensor in _load_torch(path).items()}
        else:
            with _open_safetensors(path) as file:
                shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
                metadata = file.metadata() or {}
        names = list(shapes) if len(shapes) == 1 else [name for name in _LIKELY_NAMES if name in shapes]
        if len(names) != 1:
            raise UserError(
                f"{path} holds {len(shapes)} tensors, and which is the latent is not clear. "
                "Save it alone, or name it 'latent'."
            )
        return cls(path, names[0], shapes[names[0]], metadata)

    @property
    def has_checksum(self) -> bool:
        return _CHECKSUM_KEY in self.metadata

    def is_intact(self, description: str) -> bool:
        """Whether the checksum that `TensorSpool` wrote still holds."""
        checksum = zlib.crc32(description.encode())
        with self.path.open("rb") as file:
            file.seek(8 + int.from_bytes(file.read(8), "little"))
            while block := file.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
        return self.metadata[_CHECKSUM_KEY] == f"{checksum:08x}"

    def slices(self, dim: int, length: int) -> Iterator[Tensor]:
        # Pages of a mapped file stay resident, so it is mapped anew after some megabytes. That parses the
        # header again, which is too slow to do for each slice.
        total = self.shape[dim]
        step = length * max(1, _MAPPED_VALUES * total // (length * math.prod(self.shape)))
        if self._is_torch and not can_map(self.path):
            step = total
        for start in range(0, total, step):
            block = self._read((*[slice(None)] * dim, slice(start, min(start + step, total))))
            yield from (part.clone() for part in block.split(length, dim))

    @property
    def _is_torch(self) -> bool:
        return self.path.suffix.lower() in TORCH_SUFFIXES

    def _read(self, index: tuple[slice, ...]) -> Tensor:
        if self._is_torch:
            return _load_torch(self.path)[self.name][index].detach()
        with _open_safetensors(self.path) as file:
            return file.get_slice(self.name)[index]


def _open_safetensors(path: Path) -> Any:
    check_safetensors_path(path)
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is cut short, or is not a .safetensors or .pt latent ({error}). "
            "Copy it again, or make it with --task encode."
        ) from error


def _load_torch(path: Path) -> dict[str, Tensor]:
    content = read_torch(path)
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    named = content if isinstance(content, dict) else {"latent": content}
    return {str(name): value for name, value in named.items() if isinstance(value, Tensor)}
