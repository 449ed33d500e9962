"""The latent file format: one `[1, C, t, h, w]` tensor in a safetensors file that describes itself.

Files are written and read a few frames at a time. Bare tensors from other tools are read too.
"""

import json
import math
import os
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sgm.config.schema import convert
from sgm.data.video.frames import STAMP_ROUNDING, VideoInfo
from sgm.errors import UserError
from sgm.io.files import PathLike, as_user_error, atomic_output, check_input, matches_signature, real_path
from sgm.io.tensor_files import can_map, check_safetensors_path, read_torch

FORMAT_VERSION = 1

LATENT_SUFFIX = ".safetensors"
TORCH_SUFFIXES = (".pt", ".pth")
LATENT_SUFFIXES = (LATENT_SUFFIX, *TORCH_SUFFIXES)
LATENTS_PER_READ = 2

_METADATA_KEY = "halo_vae_latent"
_HEADER_START = f'{{"__metadata__": {{"{_METADATA_KEY}"'.encode()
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


@dataclass(frozen=True)
class SourceInfo:
    """The file that was encoded. The latent is stale if its name, size or time changes, but not its path."""

    name: str
    bytes: int
    modified_ns: int
    path: str | None = field(default=None, compare=False)  # from the latent's folder

    @classmethod
    def of(cls, path: Path, name: str, latent: Path) -> Self:
        """Describe the video at `path`, known in its data set as `name`, for the file `latent`."""
        try:
            stats = [file.stat() for file in ([path, *path.iterdir()] if path.is_dir() else [path])]
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        size, modified = sum(stat.st_size for stat in stats), max(stat.st_mtime_ns for stat in stats)
        return cls(name, size, modified, relative_path(path, latent))


def relative_path(source: Path, file: Path) -> str:
    """The path of `source` from the folder of `file`, which stays right if the two are moved together."""
    place = real_path(source.parent) / source.name
    try:
        return os.path.relpath(place, real_path(file.parent))
    except ValueError:  # on Windows, another drive
        return str(place)


@dataclass(frozen=True)
class Recipe:
    """How a latent was made. If any of this changes, the latent is stale."""

    kind: str  # "moments" (mean, then log-variance, along C) or "sample"; also the tensor's name
    fingerprint: list[str]  # of the encoder
    norm_window: int | str
    scale: dict[str, Any]
    scaled: bool
    options: dict[str, Any]


@dataclass(frozen=True)
class VideoSpec:
    """The video that the encoder saw, before padding: what decoding restores."""

    frames: int
    height: int
    width: int
    fps: str  # a ratio, such as 30000/1001
    pixel_aspect: str = "1"
    timestamps: list[float] | None = None  # seconds; only where they do not follow from the rate

    def __post_init__(self) -> None:
        sizes = self.frames, self.height, self.width, self.fps, self.pixel_aspect
        if any(Fraction(size) <= 0 for size in sizes):
            raise ValueError("sizes and rates must be positive")

    @classmethod
    def of(cls, video: VideoInfo, timestamps: Sequence[float]) -> Self:
        """From a `VideoReader`'s `info` and `timestamps`, once all its frames have been read."""
        times = [time - timestamps[0] for time in timestamps]
        regular = all(abs(time - index / video.fps) <= STAMP_ROUNDING for index, time in enumerate(times))
        rate, aspect = str(video.fps), str(video.pixel_aspect)
        return cls(len(times), video.height, video.width, rate, aspect, None if regular else times)


@dataclass(frozen=True)
class LatentInfo:
    """The description that a latent file holds."""

    source: SourceInfo
    recipe: Recipe
    video: VideoSpec


def write_latent(path: PathLike, chunks: Iterable[Tensor], describe: Callable[[], LatentInfo]) -> None:
    """Write `[1, C, t, h, w]` chunks, whole or not at all. `describe` is called after the last of them."""
    with atomic_output(path) as partial, closing(_TensorSpool(partial.parent)) as spool:
        for chunk in chunks:
            if not chunk.isfinite().all():
                raise UserError(
                    f"The latent for {path} holds non-finite values (NaN or infinity), so nothing was "
                    "written. Check the weights; if float16 overflowed, use bfloat16 or float32."
                )
            spool.append(chunk)
        info = describe()
        description = json.dumps({"version": FORMAT_VERSION, **asdict(info)})
        spool.save(partial, info.recipe.kind, _METADATA_KEY, description)


def is_own_latent(path: Path) -> bool:
    """Whether `write_latent` wrote this file, even if it has been cut short or emptied since."""
    return matches_signature(path, _HEADER_START, offset=8)


def read_latent_info(path: Path) -> LatentInfo | None:
    """The file's description, or None if it is missing, damaged or a bare tensor."""
    with suppress(UserError):
        return LatentReader(path).info
    return None


class LatentReader:
    """Reads a file of `write_latent`, or a bare tensor from another tool.

    Args:
        path: A .safetensors or .pt file.
        channels: The model's latent channels. Their place in a bare tensor's shape tells its axis order.
        axes: A bare tensor's axis order, such as "BTCHW", where that does not.

    Attributes:
        info: The file's `LatentInfo`, or None for a bare tensor.
        shape: `(1, C, t, h, w)`, whatever the order in the file. Moments have twice the model's channels.

    Example:
        >>> z = torch.cat(list(LatentReader("latents/x.mp4.safetensors").chunks(8)), dim=2)
    """

    def __init__(self, path: PathLike, channels: int | None = None, axes: str | None = None) -> None:
        self.path = Path(path)
        self._tensor = _StoredTensor.open(self.path)
        description = self._tensor.metadata.get(_METADATA_KEY)
        self.info = None if description is None else _parse(description, self.path)
        self._axes = self._find_axes(channels, axes) if self.info is None else "BCTHW"
        sizes = dict(zip(self._axes, self._tensor.shape, strict=False))
        self.shape = tuple(sizes.get(axis, 1) for axis in "BCTHW")
        if len(self._axes) != len(self._tensor.shape) or 0 in self.shape:
            raise UserError(f"{self._described} is empty or is not a latent. Encode it again.")
        if self.shape[0] > 1:
            raise UserError(f"{self._described} holds {self.shape[0]} clips. Save each in a file of its own.")

    def chunks(self, length: int = LATENTS_PER_READ) -> Iterator[Tensor]:
        """The latent as stored, in chunks of `[1, C, length, h, w]`. The last may be shorter.

        A file that fails its checksum is refused by this call.
        """
        with as_user_error(f"{self.path} cannot be read", "Copy it again."):
            if self.has_checksum and not self._tensor.is_intact(self._tensor.metadata[_METADATA_KEY]):
                raise UserError(
                    f"{self.path} is damaged: its checksum does not match. Copy it again, or run the "
                    "command that encoded it with --verify."
                )
        return self._chunks(length)

    @property
    def has_checksum(self) -> bool:
        """Whether `chunks` can verify the data. Bare tensors and the oldest latent files have none."""
        return self.info is not None and self._tensor.has_checksum

    def _chunks(self, length: int) -> Iterator[Tensor]:
        axes = "".join(axis for axis in "BT" if axis not in self._axes) + self._axes
        has_time = "T" in self._axes
        dim, length = (self._axes.index("T"), length) if has_time else (0, self._tensor.shape[0])
        for part in self._tensor.slices(dim, length):
            if not part.is_floating_point():
                raise UserError(f"{self.path} holds {part.dtype}, and latents are floats. Check the file.")
            if not part.isfinite().all():
                raise UserError(
                    f"{self.path} holds non-finite values (NaN or infinity), which would decode to black. "
                    "Make it again; if float16 overflowed, use bfloat16 or float32."
                )
            yield part[(None,) * (5 - part.ndim)].permute(*map(axes.index, "BCTHW"))

    @property
    def _described(self) -> str:
        return f"{self.path}, of shape {list(self._tensor.shape)},"

    def _find_axes(self, channels: int | None, stated: str | None) -> str:
        shape = self._tensor.shape
        if stated is None:
            orders = {5: ["BCTHW", "BTCHW"], 4: ["CTHW", "TCHW"], 3: ["CHW"]}.get(len(shape), [])
        else:
            orders, letters = [stated.upper()], set(stated.upper())
            if not (set("CHW") <= letters <= set("BCTHW") and len(letters) == len(stated) == len(shape)):
                raise UserError(
                    f"--axes {stated} does not fit {self._described} which needs one letter an axis: "
                    "C, H and W, and B and T if it has them."
                )
        fitting = [order for order in orders if channels in (None, shape[order.index("C")])]
        if not fitting:
            raise UserError(
                f"{self._described} lacks the model's {channels} latent channels where they are expected. "
                "Load the model that made it, or state its axis order with --axes."
            )
        if len(fitting) > 1 and channels != 1:
            raise UserError(
                f"{self._described} could be {' or '.join(fitting)}. Say which with --axes. "
                "diffusers' CogVideoX pipelines have time before channels; the VAEs have channels first."
            )
        return fitting[0]


def _parse(description: str, path: Path) -> LatentInfo:
    try:
        values = json.loads(description)
        if (version := values.pop("version")) == FORMAT_VERSION:
            return convert(values, LatentInfo, ())
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise UserError(f"The description in {path} is damaged ({error}). Encode it again.") from error
    raise UserError(
        f"{path} has latent format {version}, and this version reads format {FORMAT_VERSION}. "
        "Upgrade halo-vae, or encode it again."
    )


class _TensorSpool:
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
class _StoredTensor:
    """The latent tensor of a .safetensors or .pt file. Opening it runs no pickled code."""

    path: Path
    name: str
    shape: tuple[int, ...]
    metadata: dict[str, str]

    @classmethod
    def open(cls, path: Path) -> Self:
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
        """Whether the checksum that `_TensorSpool` wrote still holds."""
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
