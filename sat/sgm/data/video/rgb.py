"""Turning stored frames into what a viewer shows: cropped, upright and in sRGB."""

import errno
from functools import cache

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from PIL import Image

from sgm.data.video.alpha import RGB, RGBA, resize_rgba
from sgm.data.video.colours import Colours, is_float, quantise
from sgm.data.video.frames import ColorTags, Picture, Size, bit_depth_of, has_high_bit_depth
from sgm.errors import UserError

# Without these flags swscale rounds down and shares one chroma sample between two RGB pixels.
EXACT_BICUBIC = (
    Interpolation.BICUBIC
    | Interpolation.ACCURATE_RND
    | Interpolation.FULL_CHR_H_INT
    | Interpolation.FULL_CHR_H_INP
)
_REPEATED_CHROMA = ("yuv420p", "yuvj420p", "yuva420p", "yuv422p", "yuvj422p")
_RARE_MATRICES = {8: "YCgCo", 10: "BT.2020 with constant luminance", 14: "ICtCp"}  # by H.273's numbers
_OPAQUE = 0.998  # swscale widens an opaque 10-bit alpha to a little under 1


class RgbConverter:
    """Converts pictures to sRGB `[H, W, channels]` arrays of `size`: uint16 if `high_bit_depth`, else uint8.

    A fourth channel is straight alpha. Without one, what is transparent is composited on white.
    Pictures with the tags `kept` are not converted, and are float32 if they are floats of linear light.
    """

    def __init__(
        self,
        size: Size,
        high_bit_depth: bool,
        label: object,
        channels: int = RGB,
        kept: ColorTags | None = None,
    ) -> None:
        self._kept = kept
        self._size = size
        self._channels = channels
        self._high_bit_depth = high_bit_depth
        self._label = label
        self._format = "rgb48le" if high_bit_depth else "rgb24"
        self._reformatter = VideoReformatter()

    def __call__(self, picture: Picture) -> np.ndarray:
        try:
            return picture.orientation.apply(self._convert(picture))
        except av.FFmpegError as error:
            if error.errno != errno.ENOTSUP:
                raise
            frame = picture.frame
            matrix = _RARE_MATRICES.get(frame.colorspace, frame.colorspace)
            raise UserError(
                f"{self._label} has colours that FFmpeg cannot convert to RGB ({frame.format.name}, colour "
                f"matrix {matrix}). Convert it to BT.709, as with ffmpeg's zscale filter."
            ) from error

    def _convert(self, picture: Picture) -> np.ndarray:
        alpha = _alpha(picture)
        if self._kept and self._kept.is_linear and is_float(picture.frame):
            return self._light(picture, alpha)
        if self._channels == RGBA and alpha is not None:
            return self._transparent(picture, alpha)
        pixels = self._opaque(picture, alpha)
        if self._channels == RGB:
            return pixels
        return np.dstack([pixels, np.full_like(pixels[..., 0], np.iinfo(pixels.dtype).max)])

    def _colours(self, picture: Picture) -> Colours:
        return Colours() if self._kept else Colours.of(picture, self._label)

    def _light(self, picture: Picture, alpha: np.ndarray | None) -> np.ndarray:
        light = self._stored_rgb(picture.frame, alpha)
        if alpha is not None and self._channels == RGB:
            light = light * alpha + (1 - alpha)
            alpha = None
        values = np.dstack([light, np.ones_like(light[..., 0]) if alpha is None else alpha])
        size = picture.orientation.size(*self._size)
        # A bicubic filter would overshoot far below black beside a highlight.
        values = resize_rgba(picture.margins.apply(values), size, Image.Resampling.BILINEAR)
        return values[..., : self._channels]

    def _transparent(self, picture: Picture, alpha: np.ndarray) -> np.ndarray:
        frame = picture.frame
        pixels = self._colours(picture).to_srgb(self._stored_rgb(frame, alpha))
        if 8 < frame.format.components[-1].bits < 16:
            alpha = np.where(alpha >= _OPAQUE, np.float32(1), alpha)
        values = np.dstack([pixels / np.float32(np.iinfo(pixels.dtype).max), alpha])
        values = resize_rgba(picture.margins.apply(values), picture.orientation.size(*self._size))
        return quantise(values, np.dtype(np.uint16 if self._high_bit_depth else np.uint8))

    def _opaque(self, picture: Picture, alpha: np.ndarray | None) -> np.ndarray:
        frame = picture.frame
        size = picture.orientation.size(*self._size)
        colours = self._colours(picture)
        if alpha is None and not any(picture.margins) and not is_float(frame):
            return colours.to_srgb(self._to_rgb(frame, *size))  # shrinking first leaves less to convert
        # Resizing comes last here: it would blend hidden pixels into the picture, and clip floats.
        pixels = colours.to_srgb(self._stored_rgb(frame, alpha))
        if alpha is not None:
            pixels = _on_white(pixels, alpha)
        pixels = np.ascontiguousarray(picture.margins.apply(pixels))
        shown = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.dtype == np.uint8 else "rgb48le")
        return self._to_rgb(shown, *size)

    def _stored_rgb(self, frame: av.VideoFrame, alpha: np.ndarray | None) -> np.ndarray:
        if not is_float(frame):
            return self._to_rgb(frame, frame.height, frame.width)
        channels = _float_channels(frame)
        rgb = np.stack(channels[:3] if len(channels) >= 3 else 3 * channels[:1], axis=-1)
        # OpenEXR's colours are multiplied by their alpha.
        return rgb if alpha is None else np.divide(rgb, alpha, out=np.zeros_like(rgb), where=alpha > 0)

    def _to_rgb(self, frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
        flags = EXACT_BICUBIC
        bits = _bits_of_white(frame) if self._high_bit_depth else 16
        grey_range = _grey_range(frame, self._high_bit_depth)
        if (height, width) != (frame.height, frame.width):
            if frame.interlaced_frame:  # swscale would resize each field alone, and keep the combing
                frame = av.VideoFrame.from_ndarray(frame.to_ndarray(format=self._format), self._format)
        elif self._high_bit_depth:
            # ffmpeg's default filter, whose rounding is harmless at 16 bits. Unlike the ffmpeg program,
            # we follow the chroma position that the file states.
            flags = Interpolation.BICUBIC
        elif frame.format.name in _REPEATED_CHROMA and frame.height % 2 == 0:
            frame = _repeat_chroma(frame)
        rgb = self._reformatter.reformat(frame, width, height, self._format, interpolation=flags, threads=1)
        if grey_range:
            return _full_range_levels(*grey_range, self._high_bit_depth).take(np.asarray(rgb.to_ndarray()))
        return rgb.to_ndarray() if bits == 16 else _stretch(rgb.to_ndarray(), bits)


def swscale_white(bits: int) -> int:
    """White in 16-bit RGB on its way to or from YUV. swscale pads a level of `bits` bits with zeros."""
    return (2**bits - 1) << (16 - bits)


def _bits_of_white(frame: av.VideoFrame) -> int:
    """The `bits` of `swscale_white` for a deep frame. Limited range is 8-bit video's at any depth."""
    is_yuv = not (frame.format.is_rgb or frame.format.name.startswith("xyz"))
    if not (is_yuv and len(frame.format.components) >= 3 and has_high_bit_depth(frame)):
        return 16
    return bit_depth_of(frame) if frame.color_range == ColorRange.JPEG else 8


def _grey_range(frame: av.VideoFrame, high_bit_depth: bool) -> tuple[int, int] | None:
    """Black and white in swscale's RGB of a grey frame, unless they are the ends of its type.

    swscale takes all grey for full range, whatever its tag.
    """
    if not frame.format.name.startswith(("gray", "ya")) or is_float(frame):
        return None
    if frame.color_range == ColorRange.MPEG:
        return (16 << 8, 235 << 8) if high_bit_depth else (16, 235)
    bits = bit_depth_of(frame)
    return (0, swscale_white(bits)) if high_bit_depth and 8 < bits < 16 else None


@cache
def _full_range_levels(black: int, white: int, high_bit_depth: bool) -> np.ndarray:
    """The full-range level for each level of a range from `black` to `white`."""
    dtype = np.dtype(np.uint16 if high_bit_depth else np.uint8)
    return quantise((np.arange(256**dtype.itemsize) - black) / (white - black), dtype)


def _stretch(pixels: np.ndarray, bits: int) -> np.ndarray:
    """Take uint16 from `swscale_white` to a white of 65535, by repeating the high bits in the low ones."""
    pixels = np.minimum(pixels, swscale_white(bits))
    pixels += pixels >> bits
    return pixels


def _repeat_chroma(frame: av.VideoFrame) -> av.VideoFrame:
    """Convert the frame to 4:4:4 by repeating each chroma sample.

    FFmpeg does the same, but its fast path also darkens the picture by one or two levels, which adds up each
    time a video is read and written.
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


def conversions_of(picture: Picture, label: object) -> set[str]:
    """Name what `RgbConverter` does to a picture beyond plain decoding. `label` names it in an error."""
    colours = Colours.of(picture, label)
    names = {colours.conversion} if colours.conversion else set()
    if any(picture.margins):
        names.add("crop")
    if picture.has_assumed_matrix:
        names.add("matrix")
    if _bits_of_white(picture.frame) < 16:
        names.add("levels")
    if _grey_range(picture.frame, has_high_bit_depth(picture.frame)):
        names.add("range")
    if (alpha := _alpha(picture)) is not None:
        frame = picture.frame
        convert = RgbConverter((frame.height, frame.width), has_high_bit_depth(frame), label)
        stored = convert(Picture(frame, ignore_alpha=True))
        if not np.array_equal(_on_white(stored, alpha), stored):  # what is hidden may be white already
            names.add("alpha")
    return names


def has_alpha(frame: av.VideoFrame) -> bool:
    """Whether the frame's format can hold transparency."""
    return frame.format.has_palette or len(frame.format.components) in (2, 4)


def _alpha(picture: Picture) -> np.ndarray | None:
    """Return the opacity, float32 `[H, W, 1]` from 0 to 1, or None if the whole picture is opaque."""
    frame = picture.frame
    if picture.ignore_alpha or not has_alpha(frame):
        return None
    if is_float(frame):
        levels = _float_channels(frame)[-1].clip(0, 1)
        top = 1
    else:
        rgba, top = ("rgba64le", 65535) if has_high_bit_depth(frame) else ("rgba", 255)
        levels = frame.to_ndarray(format=rgba, threads=1)[..., 3]
    return None if levels.min() >= _OPAQUE * top else levels[..., None] / np.float32(top)


def _on_white(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    top = np.float32(np.iinfo(pixels.dtype).max)
    return quantise(pixels / top * alpha + (1 - alpha), pixels.dtype)


def _float_channels(frame: av.VideoFrame) -> list[np.ndarray]:
    """Return each channel as finite float32 `[H, W]`. PyAV cannot read most formats of half floats."""
    components = frame.format.components
    dtype = f"{'>' if frame.format.is_big_endian else '<'}f{components[0].bits // 8}"
    planes = [np.frombuffer(bytes(plane), dtype).reshape(frame.height, -1) for plane in frame.planes]
    step = len(components) // len(planes)
    channels = (planes[c.plane][:, i % step :: step][:, : frame.width] for i, c in enumerate(components))
    return [np.nan_to_num(channel.astype(np.float32), posinf=65504, neginf=0) for channel in channels]
