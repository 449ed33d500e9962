"""The latent file: one `[1, C, t, h, w]` tensor in a safetensors file that describes itself.

Files are written and read a few frames at a time. Other tools' files and bare tensors are read too.
"""

import json
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import pydantic
from torch import Tensor

from sgm.data.latents.comfy import fold, unfold
from sgm.data.latents.formats import FORMATS, LatentFormat
from sgm.data.video.frames import STAMP_ROUNDING, ColorTags, VideoInfo
from sgm.errors import UserError, option
from sgm.inference.latent_scale import LatentScale
from sgm.io.archives import FilePath, Member, on_disk
from sgm.io.files import PathLike, as_user_error, atomic_output, matches_signature, write_errors
from sgm.io.tensor_files import TORCH_SUFFIXES, TensorFile, read_safetensors_index
from sgm.io.tensor_streams import TensorSpool, has_checksum, is_intact
from sgm.volumes.boxes import Shape

LATENT_VERSION = 3

LATENT_SUFFIXES = (*dict.fromkeys(each.suffix for each in FORMATS.values()), *TORCH_SUFFIXES)
LATENTS_PER_READ = 2

_AXES = "BCTHW"
_METADATA_KEY = "halo_vae_latent"
_HEADER_START = f'{{"__metadata__": {{"{_METADATA_KEY}"'.encode()
_LIKELY_NAMES = ("latent", "latents", "latent_tensor", "samples", "encoded_video", "tokens")


@dataclass(frozen=True)
class SourceInfo:
    """The file that was encoded. The latent is stale if its name, size or time changes, but not its place.

    Attributes:
        folder: A digest of where its data set is. The path itself may be private.
        path: Versions 1 and 2 have this instead: the path from the latent's folder.
    """

    name: str
    bytes: int
    modified_ns: int
    path: str | None = field(default=None, compare=False)
    folder: str | None = field(default=None, compare=False)

    @classmethod
    def of(cls, path: FilePath, name: str) -> Self:
        """Describe the video at `path`, known in its data set as `name`."""
        place = on_disk(path)
        try:
            status = place.stat()
            frames = [frame.stat() for frame in place.iterdir()] if stat.S_ISDIR(status.st_mode) else []
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        own_size = path.size if isinstance(path, Member) else status.st_size
        return cls(
            name,
            bytes=own_size + sum(frame.st_size for frame in frames),
            modified_ns=max(each.st_mtime_ns for each in (status, *frames)),
        )


@dataclass(frozen=True)
class Recipe:
    """How a latent was made. It is stale unless today's recipe `gives_same_values`."""

    kind: str  # "moments" (mean, then log-variance, along C), "sample", "mean" or "tokens"
    fingerprint: list[str]  # of the encoder
    norm_window: int | str
    scale: dict[str, Any]
    scaled: bool
    options: dict[str, Any]

    @property
    def format(self) -> LatentFormat:
        return FORMATS[self.options.get("format", "halo")]

    @property
    def applied_scale(self) -> LatentScale:
        """The scale that the stored values have."""
        return LatentScale.from_record(self.scale, is_stated=True) if self.scaled else LatentScale()


@dataclass(frozen=True)
class VideoSpec:
    """The video that the encoder saw, before padding: what decoding restores."""

    frames: int
    height: int
    width: int
    fps: str  # a ratio, such as 30000/1001
    pixel_aspect: str = "1"
    timestamps: list[float] | None = None  # seconds; only where they do not follow from the rate
    bit_depth: int = 8  # this and the tags are as in `VideoInfo`
    color_tags: ColorTags | None = None

    def __post_init__(self) -> None:
        if min(self.frames, self.height, self.width, _ratio(self.fps), _ratio(self.pixel_aspect)) <= 0:
            raise ValueError("sizes and rates must be positive")

    @classmethod
    def of(cls, video: VideoInfo, timestamps: Sequence[float]) -> Self:
        """From a `VideoReader`'s `info` and `timestamps`, once all its frames have been read."""
        times = [time - timestamps[0] for time in timestamps]
        regular = all(abs(time - index / video.fps) <= STAMP_ROUNDING for index, time in enumerate(times))
        return cls(
            frames=len(times),
            height=video.height,
            width=video.width,
            fps=str(video.fps),
            pixel_aspect=str(video.pixel_aspect),
            timestamps=None if regular else times,
            bit_depth=video.bit_depth,
            color_tags=video.color_tags,
        )

    @property
    def shape(self) -> Shape:
        return self.frames, self.height, self.width

    @property
    def duration(self) -> float:
        """The seconds from the start of its first frame to the end of its last."""
        step = 1 / _ratio(self.fps)
        return self.timestamps[-1] + step if self.timestamps else self.frames * step


@lru_cache(maxsize=256)
def _ratio(text: str) -> float:
    return float(Fraction(text))


@dataclass(frozen=True)
class ClipSpec:
    """Where in its video a clip lies."""

    start: float = 0.0  # seconds
    first_frame: int = 0  # counted from the start of the span, after any resampling
    is_last: bool = True  # whether the video gives no later clip


@dataclass(frozen=True)
class LatentInfo:
    """The description that a latent file holds."""

    source: SourceInfo
    recipe: Recipe
    video: VideoSpec
    clip: ClipSpec = ClipSpec()
    axes: str = _AXES  # of the stored tensor
    patch: int = 1  # the side of the patches that are folded into its channels
    conversions: tuple[str, ...] | None = None  # as in `VideoInfo`; versions 1 and 2 do not record them


_LATENT_INFO = pydantic.TypeAdapter(LatentInfo)


def _describe(info: LatentInfo) -> str:
    values = asdict(info)
    del values["source"]["path"]
    return json.dumps({"version": LATENT_VERSION} | values)


def _parse(description: str, path: Path) -> LatentInfo:
    try:
        values = json.loads(description)
        if (version := values.pop("version")) in range(1, LATENT_VERSION + 1):
            return _LATENT_INFO.validate_python(values)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise UserError(f"The description in {path} is damaged. Encode it again.") from error
    raise UserError(
        f"{path} has latent format {version}, and this version reads formats 1 to {LATENT_VERSION}. "
        "Upgrade halo-vae, or encode it again."
    )


def _full_shape(shape: Sequence[int], axes: str, patch: int) -> tuple[int, ...]:
    sizes = dict(zip(axes, shape, strict=False))
    batch, channels, length, height, width = [sizes.get(axis, 1) for axis in _AXES]
    return batch, channels // patch**2, length, height * patch, width * patch


class LatentWriter:
    """Takes a latent in chunks, and then writes its file whole or not at all. Close it afterwards.

    Args:
        folder: Where the chunks wait.
        label: Names the latent in an error.
        layout: The format, from its `for_model` unless it is our own.
    """

    def __init__(self, folder: Path, label: PathLike, layout: LatentFormat) -> None:
        self._label = label
        self._layout = layout
        with write_errors(label):
            folder.mkdir(parents=True, exist_ok=True)
            self._spool = TensorSpool(folder)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(1, C, t, h, w)` of the chunks so far."""
        return _full_shape(self._spool.shape, _AXES, self._layout.patch)

    def append(self, chunk: Tensor) -> None:
        """Add the next latent frames, `[1, C, t, h, w]`. Tokens have one channel."""
        check_finite(chunk, self._label)
        with write_errors(self._label):
            self._spool.append(fold(chunk, self._layout.patch))

    def save(self, path: PathLike, info: LatentInfo) -> None:
        """Write the file."""
        header = self._layout.header(info.recipe.kind, self.shape[2:], self._spool.dtype, info.video.shape)
        description = _describe(replace(info, patch=self._layout.patch))
        with atomic_output(path) as partial:
            self._spool.save(partial, info.axes, header, _METADATA_KEY, description)

    def close(self) -> None:
        self._spool.close()


def check_finite(latent: Tensor, label: object) -> None:
    """Refuse a latent that is about to be written, if it holds NaN or infinity."""
    if not latent.isfinite().all():
        raise UserError(
            f"The latent for {label} holds non-finite values (NaN or infinity), so nothing was "
            "written. Check the weights; if float16 overflowed, use bfloat16 or float32."
        )


def write_latent(
    path: PathLike,
    chunks: Iterable[Tensor],
    describe: Callable[[], LatentInfo],
    layout: LatentFormat = FORMATS["halo"],
) -> None:
    """Write `[1, C, t, h, w]` chunks, whole or not at all. `describe` is called after the last of them."""
    with closing(LatentWriter(Path(path).parent, path, layout)) as writer:
        for chunk in chunks:
            writer.append(chunk)
        writer.save(path, describe())


def is_own_latent(path: Path) -> bool:
    """Whether a `LatentWriter` wrote this file, even if it has been cut short or emptied since."""
    return matches_signature(path, _HEADER_START, offset=8)


def is_damaged_latent(path: Path) -> bool:
    """Whether this file, which has no `LatentHeader`, is ours and not of a later version."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads(read_safetensors_index(path).metadata[_METADATA_KEY])["version"] > LATENT_VERSION:
            return False
    return is_own_latent(path)


class LatentHeader(NamedTuple):
    """What can be known of a latent without reading its values. The fields are as in `LatentReader`."""

    info: LatentInfo
    shape: tuple[int, ...]
    has_checksum: bool


def read_latent_header(path: Path) -> LatentHeader | None:
    """The header of a file that a `LatentWriter` wrote, or None if it is missing, damaged or another's."""
    try:
        index = read_safetensors_index(path)
        info = _parse(index.metadata[_METADATA_KEY], path)
        shape = max(index.shapes.values(), key=len)
    except (OSError, ValueError, KeyError):
        return None
    return LatentHeader(info, _full_shape(shape, info.axes, info.patch), has_checksum(index))


class LatentReader:
    """Reads a file of ours, of musubi-tuner or of ComfyUI, or a bare tensor.

    Args:
        path: A .safetensors, .latent or .pt file.
        channels: The model's latent channels. Their place in a bare tensor's shape tells its axis order.
        axes: A bare tensor's axis order, such as "BTCHW", where that does not.
        comfy_patch: The `patch` of the model's `ComfyLatents`, for a file that ComfyUI wrote.

    Attributes:
        info: The file's `LatentInfo`, or None if it is not ours.
        convention: The `Convention` of the tool that wrote it, or None if that is not known.
        holds_tokens: Whether it holds a quantiser's integer codes.
        axes: The order of the axes in the file.
        shape: `(1, C, t, h, w)`, whatever the order and the folding in the file. Moments have twice the
            model's channels, and tokens have one.

    Example:
        >>> _ = encode_videos(vae, "in.mp4", "in.safetensors", store="sample")
        >>> [tuple(chunk.shape) for chunk in LatentReader("in.safetensors").chunks(2)]
        [(1, 4, 2, 2, 3), (1, 4, 1, 2, 3)]
    """

    def __init__(
        self, path: PathLike, channels: int | None = None, axes: str | None = None, comfy_patch: int = 1
    ) -> None:
        self.path = Path(path)
        self._file = TensorFile(self.path)
        shapes, integers, metadata = self._file.index
        description = metadata.get(_METADATA_KEY)
        self.info = None if description is None else _parse(description, self.path)
        conventions = (each.recognise(self.path.name, shapes, metadata) for each in FORMATS.values())
        self.convention = next(filter(None, conventions), None)
        self._name = self.convention.tensor if self.convention else self._find_name()
        self._stored_shape = shapes[self._name]
        self.holds_tokens = self._name in integers and len(self._stored_shape) in (3, 4)
        if self.info is not None:
            self._patch = self.info.patch
            self.axes = self.info.axes
        else:
            self._patch = comfy_patch if self.convention and self.convention.is_comfy else 1
            self.axes = self._find_axes(channels and channels * self._patch**2, axes)
        self.shape = _full_shape(self._stored_shape, self.axes, self._patch)
        if len(self.axes) != len(self._stored_shape) or 0 in self.shape:
            raise UserError(f"{self._described} is empty or is not a latent. Encode it again.")
        if self.shape[0] > 1:
            raise UserError(f"{self._described} holds {self.shape[0]} clips. Save each in a file of its own.")

    def chunks(self, length: int = LATENTS_PER_READ) -> Iterator[Tensor]:
        """The stored values, in chunks of `[1, C, length, h, w]`. The last may be shorter.

        A file that fails its checksum is refused by this call.
        """
        with as_user_error(f"{self.path} cannot be read", "Copy it again."):
            if self.has_checksum and not is_intact(self._file, _METADATA_KEY):
                raise UserError(
                    f"{self.path} is damaged: its checksum does not match. Copy it again, or run the "
                    f"job that encoded it with {option('verify', True)}."
                )
        return self._chunks(length)

    @property
    def has_checksum(self) -> bool:
        """Whether `chunks` can verify the data. Other tools' files have none, and version 1 may have none."""
        return self.info is not None and has_checksum(self._file.index)

    def _chunks(self, length: int) -> Iterator[Tensor]:
        axes = "".join(axis for axis in "BCT" if axis not in self.axes) + self.axes
        if "T" in self.axes:
            parts = self._file.slices(self._name, self.axes.index("T"), length)
        else:
            parts = self._file.slices(self._name, 0, self._stored_shape[0])
        for part in parts:
            if not (part.is_floating_point() or self.holds_tokens):
                raise UserError(f"{self.path} holds {part.dtype}, and latents are floats. Check the file.")
            if not part.isfinite().all():
                raise UserError(
                    f"{self.path} holds non-finite values (NaN or infinity), which would decode to black. "
                    "Make it again; if float16 overflowed, use bfloat16 or float32."
                )
            yield unfold(part[(None,) * (5 - part.ndim)].permute(*map(axes.index, _AXES)), self._patch)

    @property
    def _described(self) -> str:
        return f"{self.path}, of shape {list(self._stored_shape)},"

    def _find_name(self) -> str:
        shapes = self._file.index.shapes
        names = list(shapes) if len(shapes) == 1 else [name for name in _LIKELY_NAMES if name in shapes]
        if len(names) != 1:
            raise UserError(
                f"{self.path} holds {len(shapes)} tensors, and which is the latent is not clear. "
                "Save it alone, or name it 'latent'."
            )
        return names[0]

    def _find_axes(self, channels: int | None, stated: str | None) -> str:
        shape = self._stored_shape
        if self.holds_tokens:
            return "BTHW"[-len(shape) :]
        if stated is not None:
            orders = [stated.upper()]
            letters = set(stated.upper())
            if not (set("CHW") <= letters <= set(_AXES) and len(letters) == len(stated) == len(shape)):
                raise UserError(
                    f"{option('axes', stated)} does not fit {self._described} which needs one letter an "
                    "axis: C, H and W, and B and T if it has them."
                )
        elif self.convention and len(shape) in self.convention.axes:
            orders = [self.convention.axes[len(shape)]]
        else:
            orders = {5: ["BCTHW", "BTCHW"], 4: ["CTHW", "TCHW"], 3: ["CHW"]}.get(len(shape), [])
        fitting = [order for order in orders if channels in (None, shape[order.index("C")])]
        if not fitting:
            raise UserError(
                f"{self._described} lacks the model's {channels} latent channels where they are expected. "
                f"Load the model that made it, or state its axis order with {option('axes')}."
            )
        if len(fitting) > 1 and channels != 1:
            raise UserError(
                f"{self._described} could be {' or '.join(fitting)}. Say which with {option('axes')}. "
                "Some of diffusers' pipelines have time before channels; the VAEs have channels first."
            )
        return fitting[0]
