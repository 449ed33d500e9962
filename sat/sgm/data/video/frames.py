"""Decoded frames: their rates and times, their sizes and orientation, and their conversion to tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar

import av
import numpy as np
import torch
from av.video.reformatter import ColorTrc

from sgm.errors import UserError
from sgm.io.archives import FilePath, Member
from sgm.io.files import as_user_error

T = TypeVar("T")
Size = tuple[int, int]  # height, width
Gamut = tuple[float, ...]  # x and y of white, red, green and blue
Rate = Fraction | float | str  # frames a second

MAX_SIDE = 32768
MAX_PIXELS = 2**27  # 16K video fits
SIZE_LIMIT = f"the limit of {MAX_SIDE} pixels a side and {MAX_PIXELS:,} a frame"

STAMP_ROUNDING = 0.001  # seconds; the precision of Matroska's timestamps
ASSUMED_FPS = Fraction(25)  # for a file that states no rate, such as an image; FFmpeg's choice too
COLOR_MODES = ("sdr", "keep")
COPY_AGAIN = "Download or copy it again."

_HDR_NAMES: dict[int, str] = {ColorTrc.SMPTE2084: "PQ", ColorTrc.ARIB_STD_B67: "HLG"}


@dataclass(frozen=True)
class ColorTags:
    """What RGB values mean where they are not SDR sRGB.

    Attributes:
        primaries, transfer: By H.273's numbers. HDR10 is 9 and 16, HLG 9 and 18, and linear sRGB 1 and 8.
        gamut: The x and y of white, red, green and blue, where OpenEXR states them in place of `primaries`.
    """

    primaries: int
    transfer: int
    gamut: Gamut | None = None

    @property
    def is_linear(self) -> bool:
        return self.transfer == ColorTrc.LINEAR

    @property
    def is_hdr(self) -> bool:
        return self.transfer in _HDR_NAMES

    @property
    def name(self) -> str:
        """A word for these values, in a message."""
        return "linear" if self.is_linear else _HDR_NAMES.get(self.transfer, "wide-gamut")


@dataclass(frozen=True)
class VideoInfo:
    """The properties of a video as it is displayed, after any rotation.

    Attributes:
        height, width: The size of a frame, in pixels.
        fps: The frame rate, or its average if it varies.
        frames: The header's frame count, which may be wrong, or None if it has none.
        pixel_aspect: A pixel's width over its height.
        has_audio: Whether the file has an audio track.
        conversions: The sorted names of what reading does to the file's first frame beyond plain decoding,
            such as "alpha" or "hdr". Most files have none. `VideoReader` fills them in.
        bit_depth: The bits a channel that the file stores, and at least 8.
        color_tags: What the values mean, if they are read with `color="keep"` and are not SDR sRGB.
    """

    height: int
    width: int
    fps: Fraction
    frames: int | None
    pixel_aspect: Fraction = Fraction(1)
    has_audio: bool = False
    conversions: tuple[str, ...] = ()
    bit_depth: int = 8
    color_tags: ColorTags | None = None

    @property
    def displayed_width(self) -> Fraction:
        """The width in square pixels."""
        return self.width * self.pixel_aspect


class TimedFrame(NamedTuple, Generic[T]):
    """A frame, `item`, that is displayed from `start` until `end`, in seconds."""

    start: float
    end: float
    item: T


@dataclass(frozen=True)
class Orientation:
    """How stored pixels become the displayed picture: transpose, then flip."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def of(cls, frame: av.VideoFrame, label: object) -> "Orientation":
        """Read the frame's display matrix. `label` names the file in an error."""
        side_data = frame.side_data.get("DISPLAYMATRIX")
        if side_data is None:
            return cls()
        # (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
        straight, turned = abs(a) + abs(d), abs(b) + abs(c)
        if min(straight, turned) > 0.02 * max(straight, turned):
            raise UserError(
                f"{label} is shown rotated by {frame.rotation} degrees, and only quarter turns can be read. "
                "Encode it again with ffmpeg, which applies the rotation."
            )
        return cls(True, b < 0, c < 0) if turned > straight else cls(False, d < 0, a < 0)

    def size(self, height: int, width: int) -> Size:
        """Convert a stored size to the displayed size, or back."""
        return (width, height) if self.transpose else (height, width)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Return an upright view of stored pixels, `[H, W, channels]`."""
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


class Margins(NamedTuple):
    """The rows and columns of a stored frame that are not displayed."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def size(self, height: int, width: int) -> Size:
        """Return the size that remains of a stored size."""
        return height - self.top - self.bottom, width - self.left - self.right

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of what remains of stored pixels, `[H, W, channels]`."""
        height, width = self.size(*pixels.shape[:2])
        return pixels[self.top : self.top + height, self.left : self.left + width]


class Picture(NamedTuple):
    """A frame as it is stored, with what its file says about how to display it.

    Attributes:
        frame: The pixels, with their colour tags.
        orientation: The turn or flip, which follows the crop.
        profile: An ICC profile.
        margins: The container's crop.
        ignore_alpha: Whether the frame's fourth channel is only padding.
        gamut: The primaries, where the file states them as chromaticities.
        has_assumed_matrix: Whether the frame's matrix is our choice, and not FFmpeg's default or the file's.
    """

    frame: av.VideoFrame
    orientation: Orientation = Orientation()
    profile: bytes | None = None
    margins: Margins = Margins()
    ignore_alpha: bool = False
    gamut: Gamut | None = None
    has_assumed_matrix: bool = False

    @property
    def size(self) -> Size:
        """The displayed size."""
        return self.orientation.size(*self.margins.size(self.frame.height, self.frame.width))


class FrameSource(ABC):
    """An open video file, image file or folder of frames. Times are seconds from its first frame."""

    info: VideoInfo
    origin = 0.0  # the time of its first frame in the whole video, of which it may be a span
    spliced = False  # its timestamps jump, so times after a seek differ from times read in order

    @property
    def high_bit_depth(self) -> bool:
        return self.info.bit_depth > 8

    @property
    def whole(self) -> "FrameSource":
        """The video of which this is a span, or else itself."""
        return self

    @abstractmethod
    def frames(self, start: float = 0.0) -> Iterator[TimedFrame[Picture]]:
        """Yield frames to the end, from one at or before `start`. A new call invalidates the last."""

    @abstractmethod
    def duration(self) -> float:
        """Estimate the length in seconds, without decoding."""

    @abstractmethod
    def conversions(self, start: float = 0.0, end: float = math.inf) -> Iterator[set[str]]:
        """Yield names as in `VideoInfo.conversions`, for each frame between two times.

        A frame that can only have those of the one before may be left out.
        """

    @abstractmethod
    def close(self) -> None: ...


def ffmpeg_url(path: FilePath) -> str:
    """Return the name by which FFmpeg opens a local file. An absolute path is never taken for an address."""
    if isinstance(path, Member):
        return f"subfile,,start,{path.offset},end,{path.offset + path.size},,:file:{path.archive.absolute()}"
    return str(path.absolute())


def as_damaged_file(path: FilePath) -> AbstractContextManager[None]:
    """Return a context manager that reports any exception as damage to the file."""
    return as_user_error(f"{path} is damaged or cut short", COPY_AGAIN)


def bit_depth_of(frame: av.VideoFrame) -> int:
    return max(8, *(component.bits for component in frame.format.components))


def has_high_bit_depth(frame: av.VideoFrame) -> bool:
    return bit_depth_of(frame) > 8


def white_level(dtype: np.dtype) -> int:
    """The value of white in a picture of this type. Floats may exceed it."""
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def keeps_color(color: str) -> bool:
    """Whether the argument `color` asks for values as they are stored."""
    if color not in COLOR_MODES:
        raise UserError(f"color must be {' or '.join(COLOR_MODES)}, not {color!r}.")
    return color == "keep"


def parse_rate(fps: Rate) -> Fraction:
    """Return an exact frame rate from a value such as 24, 29.97 or "30000/1001"."""
    try:
        rate = Fraction(fps).limit_denominator(100_000)
    except (ValueError, TypeError, ArithmeticError):
        rate = Fraction(0)
    if rate <= 0:
        raise UserError(f"fps must be a positive number or a ratio such as 30000/1001, not {fps!r}.")
    return rate


def select_frames(
    frames: Iterable[TimedFrame[T]], source_fps: Fraction, fps: Fraction | None, start: float = 0.0
) -> Iterator[tuple[float, T]]:
    """Resample frames by timestamp, from `start` seconds on.

    Yields:
        `(time, item)` for the frame on screen at each tick of `fps`, or for every frame if `fps` is None.
    """
    # Look just under half a frame past each tick, so that jitter in the stamps drops or repeats no frame.
    lead = 0.499 / float(max(source_fps, fps or 0))
    step = float(1 / fps) if fps else math.inf
    ticks = 0
    for frame in frames:
        if fps is None:
            if frame.end > start + lead or frame.start >= start:
                yield frame.start, frame.item
            continue
        while (time := start + ticks * step) + lead < frame.end:
            yield time, frame.item
            ticks += 1


def check_frame_size(height: int, width: int, label: object) -> None:
    """Refuse a frame above the size limits. `label` names the file or option in the error."""
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise UserError(f"{label}: frames of {width}x{height} are above {SIZE_LIMIT}. Scale them down.")


def parse_size(size: int | Size) -> Size:
    """Return `(height, width)` from such a pair, or from one number for both."""
    match size:
        case int(side) if side > 0:
            return parse_size((side, side))
        case [int(height), int(width)] if height > 0 and width > 0:
            check_frame_size(height, width, "size")
            return height, width
    raise UserError(f"size must be a positive whole number or [height, width], not {size!r}.")


def covering_size(video: VideoInfo, min_size: Size, label: object) -> Size:
    """Return the smallest size in square pixels that has the video's displayed aspect and covers `min_size`.

    `label` names the file in an error.
    """
    scale = max(Fraction(min_size[0], video.height), min_size[1] / video.displayed_width)
    height, width = round(video.height * scale), round(video.displayed_width * scale)
    check_frame_size(height, width, f"{label}, resized to cover {list(min_size)}")
    return height, width


def nearest_bucket(video: VideoInfo, buckets: Sequence[Size]) -> Size:
    """Return the size nearest in aspect to the video as displayed, and among those the nearest in area."""
    height, width = video.height, video.displayed_width

    def distance(size: Size) -> tuple[Fraction, Fraction]:
        aspect, area = width * size[0] / (height * size[1]), width * height / (size[0] * size[1])
        return max(aspect, 1 / aspect), max(area, 1 / area)

    return min(buckets, key=distance)


def crop(pixels: np.ndarray, size: Size, top: float = 0.5, left: float = 0.5) -> np.ndarray:
    """Crop `[..., H, W, C]` to `size`, as a view. `top` and `left` are in [0, 1), and 0.5 is the centre."""
    row = int(top * (pixels.shape[-3] - size[0] + 1))
    column = int(left * (pixels.shape[-2] - size[1] + 1))
    return pixels[..., row : row + size[0], column : column + size[1], :]


def to_tensor(pictures: list[np.ndarray]) -> torch.Tensor:
    """Convert `T` pictures `[H, W, C]` to float32 `[C, T, H, W]` in [-1, 1]."""
    height, width, channels = pictures[0].shape
    video = np.empty((channels, len(pictures), height, width), np.float32)
    for index, picture in enumerate(pictures):
        video[:, index] = picture.transpose(2, 0, 1)
    video /= white_level(pictures[0].dtype) / 2
    video -= 1
    return torch.from_numpy(video)


def to_pixels(frames: torch.Tensor) -> torch.Tensor:
    """Convert `[3, T, H, W]` in [-1, 1] to uint8 `[T, H, W, 3]`. Values outside that range are clipped."""
    levels = (frames.detach().float() + 1).mul_(127.5).round_().clamp_(0, 255).to(torch.uint8)
    return levels.permute(1, 2, 3, 0).contiguous()
