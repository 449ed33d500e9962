"""Latent files: a safetensors file with one `[1, C, t, h, w]` tensor, which describes itself."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from torch import Tensor

from sgm.config.schema import convert
from sgm.data.latent_tensors import StoredTensor, TensorSpool
from sgm.data.video.frames import STAMP_ROUNDING, VideoInfo
from sgm.errors import UserError
from sgm.io.files import PathLike, as_user_error, atomic_output, matches_signature, real_path

FORMAT_VERSION = 1

_METADATA_KEY = "halo_vae_latent"
_HEADER_START = f'{{"__metadata__": {{"{_METADATA_KEY}"'.encode()


@dataclass(frozen=True)
class Origin:
    """The file that was encoded. If its name, size or time changes, the latent is stale; it may move."""

    name: str
    bytes: int
    modified_ns: int
    path: str | None = field(default=None, compare=False)  # from the latent's folder

    @classmethod
    def of(cls, path: Path, name: str, latent: Path) -> "Origin":
        try:
            stats = [file.stat() for file in ([path, *path.iterdir()] if path.is_dir() else [path])]
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        size, modified = sum(stat.st_size for stat in stats), max(stat.st_mtime_ns for stat in stats)
        return cls(name, size, modified, path_from(latent, path))


def path_from(file: Path, source: Path) -> str:
    """How `file` records where `source` is: relative to its folder, so that the two can move together."""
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
class Footage:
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
    def of(cls, video: VideoInfo, timestamps: Sequence[float]) -> "Footage":
        times = [time - timestamps[0] for time in timestamps]
        regular = all(abs(time - index / video.fps) <= STAMP_ROUNDING for index, time in enumerate(times))
        rate, aspect = str(video.fps), str(video.pixel_aspect)
        return cls(len(times), video.height, video.width, rate, aspect, None if regular else times)


@dataclass(frozen=True)
class LatentInfo:
    source: Origin
    recipe: Recipe
    video: Footage


def write_latent(path: PathLike, chunks: Iterable[Tensor], describe: Callable[[], LatentInfo]) -> None:
    """Write `[1, C, t, h, w]` chunks, whole or not at all. `describe` is called after the last of them."""
    with atomic_output(path) as partial, closing(TensorSpool(partial.parent)) as spool:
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


class LatentReader:
    """One of our latent files, or a bare tensor from another tool, in which case `info` is None.

    `axes` is a bare tensor's axis order, such as "BTCHW". Without it, the place of `channels` tells.
    """

    def __init__(self, path: PathLike, channels: int | None = None, axes: str | None = None) -> None:
        self.path = Path(path)
        self._tensor = StoredTensor.open(self.path)
        description = self._tensor.metadata.get(_METADATA_KEY)
        self.info = None if description is None else _parse(description, self.path)
        self._axes = self._find_axes(channels, axes) if self.info is None else "BCTHW"
        sizes = dict(zip(self._axes, self._tensor.shape, strict=False))
        self.shape = tuple(sizes.get(axis, 1) for axis in "BCTHW")
        if len(self._axes) != len(self._tensor.shape) or 0 in self.shape:
            raise UserError(f"{self._described} is empty or is not a latent. Encode it again.")
        if self.shape[0] > 1:
            raise UserError(f"{self._described} holds {self.shape[0]} clips. Save each in a file of its own.")

    def chunks(self, length: int) -> Iterator[Tensor]:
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
        """Bare tensors have none, nor have the latents of 0.1.0."""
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
