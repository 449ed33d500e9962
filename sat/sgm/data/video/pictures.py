"""From a decoded frame to upright RGB pixels of the wanted size, and from those to a tensor."""

import errno
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
import torch
from av.video.reformatter import Interpolation, VideoReformatter

from sgm.errors import UserError

MAX_SIDE = 32768
MAX_PIXELS = 2**27  # 16K video fits
SIZE_LIMIT = f"the limit of {MAX_SIDE} pixels a side and {MAX_PIXELS:,} a frame"

# Without these flags swscale rounds down and shares one chroma sample between two RGB pixels.
EXACT_BICUBIC = (
    Interpolation.BICUBIC
    | Interpolation.ACCURATE_RND
    | Interpolation.FULL_CHR_H_INT
    | Interpolation.FULL_CHR_H_INP
)
_REPEATED_CHROMA = ("yuv420p", "yuvj420p", "yuva420p", "yuv422p", "yuvj422p")
_RARE_MATRICES = {8: "YCgCo", 10: "BT.2020 with constant luminance", 14: "ICtCp"}  # by H.273's numbers

Size = tuple[int, int]  # height, width


def check_frame_size(height: int, width: int, owner: object) -> None:
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise UserError(f"{owner}: frames of {width}x{height} are above {SIZE_LIMIT}. Scale them down.")


def parse_size(size: int | Size) -> Size:
    """`(height, width)` from such a pair or from one number for both."""
    match size:
        case int(side) if side > 0:
            return parse_size((side, side))
        case [int(height), int(width)] if height > 0 and width > 0:
            check_frame_size(height, width, "size")
            return height, width
    raise UserError(f"size must be a positive whole number or [height, width], not {size!r}.")


@dataclass(frozen=True)
class Orientation:
    """How stored pixels become the displayed picture: transpose, then flip."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def of(cls, frame: av.VideoFrame, owner: object) -> "Orientation":
        """Read the display matrix."""
        side_data = frame.side_data.get("DISPLAYMATRIX")
        if side_data is None:
            return cls()
        # (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
        straight, turned = abs(a) + abs(d), abs(b) + abs(c)
        if min(straight, turned) > 0.02 * max(straight, turned):
            raise UserError(
                f"{owner} is shown rotated by {frame.rotation} degrees, and only quarter turns can be read. "
                "Encode it again with ffmpeg, which applies the rotation."
            )
        return cls(True, b < 0, c < 0) if turned > straight else cls(False, d < 0, a < 0)

    def size(self, height: int, width: int) -> Size:
        """The displayed size of a stored size, and the other way round."""
        return (width, height) if self.transpose else (height, width)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


Picture = tuple[av.VideoFrame, Orientation]


def without_colour_profile(frame: av.VideoFrame) -> av.VideoFrame:
    """A copy whose `side_data` is safe to read: PyAV 18 frees the name of a PNG's profile twice."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base
    )
    graph.link_nodes(source, graph.add("sidedata", "mode=delete:type=ICC_PROFILE"), graph.add("buffersink"))
    graph.vpush(frame)
    return graph.vpull()


class Converter:
    """Turns frames into upright `[H, W, 3]` arrays of one size: uint8, or uint16 for deeper sources."""

    def __init__(self, size: Size, deep: bool, owner: object) -> None:
        self._size, self._deep, self._owner = size, deep, owner
        self._format = "rgb48le" if deep else "rgb24"
        self._reformatter = VideoReformatter()

    def __call__(self, frame: av.VideoFrame, orientation: Orientation) -> np.ndarray:
        try:
            return orientation.apply(self._to_rgb(frame, *orientation.size(*self._size)))
        except av.FFmpegError as error:
            if error.errno != errno.ENOTSUP:
                raise
            matrix = _RARE_MATRICES.get(frame.colorspace, frame.colorspace)
            raise UserError(
                f"{self._owner} has colours that FFmpeg cannot convert to RGB ({frame.format.name}, colour "
                f"matrix {matrix}). Convert it to BT.709, as with ffmpeg's zscale filter."
            ) from error

    def _to_rgb(self, frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
        flags = EXACT_BICUBIC
        if (height, width) != (frame.height, frame.width):
            if frame.interlaced_frame:  # swscale would resize each field alone, and keep the combing
                frame = av.VideoFrame.from_ndarray(frame.to_ndarray(format=self._format), self._format)
        elif self._deep:
            # The ffmpeg program's filter; at 16 bits its rounding is harmless. Unlike that program,
            # this follows the file's chroma position, which is nearer the original.
            flags = Interpolation.BICUBIC
        elif frame.format.name in _REPEATED_CHROMA and frame.height % 2 == 0:
            frame = _repeat_chroma(frame)
        rgb = self._reformatter.reformat(frame, width, height, self._format, interpolation=flags, threads=1)
        return rgb.to_ndarray()


def _repeat_chroma(frame: av.VideoFrame) -> av.VideoFrame:
    """The frame as 4:4:4, each chroma sample repeated.

    FFmpeg shows these formats that way, but its own short cut also darkens them by one or two levels,
    which adds up each time a video is read and written.
    """
    planes = np.empty((3, frame.height, frame.width), np.uint8)
    for index, plane in enumerate(frame.planes[:3]):
        samples = np.frombuffer(bytes(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
        if index:
            samples = samples.repeat(2, axis=1).repeat(frame.height // plane.height, axis=0)
        planes[index] = samples[:, : frame.width]
    full = av.VideoFrame.from_ndarray(planes, "yuvj444p" if "yuvj" in frame.format.name else "yuv444p")
    full.colorspace, full.color_range = frame.colorspace, frame.color_range
    return full


def covering_size(size: Size, pixel_aspect: Fraction, least: Size) -> Size:
    """The smallest size in square pixels that has the picture's displayed shape and covers `least`."""
    height, width = size[0], size[1] * pixel_aspect
    scale = max(Fraction(least[0], height), least[1] / width)
    return round(height * scale), round(width * scale)


def crop(pixels: np.ndarray, size: Size, top: float = 0.5, left: float = 0.5) -> np.ndarray:
    """A view of `[..., H, W, 3]` at a position from 0 up to 1 along each axis, by default the centre."""
    row = int(top * (pixels.shape[-3] - size[0] + 1))
    column = int(left * (pixels.shape[-2] - size[1] + 1))
    return pixels[..., row : row + size[0], column : column + size[1], :]


def to_tensor(pictures: list[np.ndarray]) -> torch.Tensor:
    """Integer pictures `[H, W, 3]` as float32 `[3, T, H, W]` in [-1, 1]."""
    video = np.empty((3, len(pictures), *pictures[0].shape[:2]), np.float32)
    for index, picture in enumerate(pictures):
        video[:, index] = picture.transpose(2, 0, 1)
    video /= np.iinfo(pictures[0].dtype).max / 2
    video -= 1
    return torch.from_numpy(video)


def to_pixels(frames: torch.Tensor) -> torch.Tensor:
    """`[3, T, H, W]` in [-1, 1] as uint8 `[T, H, W, 3]`; values beyond that range are clipped."""
    levels = (frames.detach().float() + 1).mul_(127.5).round_().clamp_(0, 255).to(torch.uint8)
    return levels.permute(1, 2, 3, 0).contiguous()
