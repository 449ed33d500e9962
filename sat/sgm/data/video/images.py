"""Stills and animations, read with Pillow. FFmpeg loses frames, tiles or the whole picture in many."""

import errno
import io
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import av
import imagecodecs
import numpy as np
import pillow_heif
from PIL import ExifTags, GifImagePlugin, Image, TiffImagePlugin

from sgm.data.video.frames import (
    DEFAULT_FPS,
    SIZE_LIMIT,
    FrameSource,
    Orientation,
    OrientedFrame,
    Timed,
    VideoInfo,
    as_damaged_file,
    check_frame_size,
    ffmpeg_url,
    has_high_bit_depth,
    parse_rate,
    warn_if_hdr,
)
from sgm.errors import UserError
from sgm.io.archives import FilePath

pillow_heif.register_heif_opener()

_ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # the others' further images are pages or previews
_FORMATS = (*_ANIMATION_FORMATS, "JPEG", "BMP", "TIFF", "HEIF")
_MOTION_JPEG = (".mjpeg", ".mjpg")  # a row of JPEGs, of which Pillow would read the first
_DEFAULT_DELAY = 100  # milliseconds; what browsers give a frame that states none


class ImageFile(FrameSource):
    """A still or an animation. Opening decodes all of it, since only the frames hold their delays."""

    def __init__(self, path: FilePath, image: Image.Image) -> None:
        self._path = path
        with as_damaged_file(path), image:
            _check_gif_trailer(image, path)
            decoded = _decode_frames(image, path)
            self._first, delay = next(decoded)
            delays = [delay, *(delay for _, delay in decoded)]
        fps = parse_rate(1000 * len(delays) / sum(delays)) if len(delays) > 1 else DEFAULT_FPS
        ends = [end / 1000 for end in itertools.accumulate(delays)] if len(delays) > 1 else [float(1 / fps)]
        self._times = [0.0, *ends]
        frame, orientation = self._first
        self.info = VideoInfo(*orientation.size(frame.height, frame.width), fps, len(delays))
        self.high_bit_depth = has_high_bit_depth(frame)
        if self.high_bit_depth:
            warn_if_hdr(path, _transfer_function(image, path))

    def frames(self, start: float = 0.0) -> Iterator[Timed[OrientedFrame]]:
        """Yield all frames, whatever `start` is, since each is drawn over the one before."""
        for (begin, end), picture in zip(itertools.pairwise(self._times), self._pictures(), strict=True):
            yield Timed(begin, end, picture)

    def duration(self) -> float:
        return self._times[-1]

    def close(self) -> None:
        """The file is open only while frames are read."""

    def _pictures(self) -> Iterator[OrientedFrame]:
        if self.info.frames == 1:
            yield self._first
            return
        with as_damaged_file(self._path), Image.open(_for_pillow(self._path)) as image:
            yield from (picture for picture, _ in _decode_frames(image, self._path))


def open_image(path: FilePath) -> Image.Image | None:
    """Read an image's header. Return None if the file's content is not an image."""
    if path.suffix.lower() in _MOTION_JPEG:
        return None
    try:
        return Image.open(_for_pillow(path), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        return None
    except Image.DecompressionBombError as error:
        raise UserError(f"{path}: its frames are above {SIZE_LIMIT}. Scale them down.") from error


def is_animation(path: FilePath) -> bool:
    """Return whether `path` is an animated image. An unreadable file gives False, and fails when read."""
    with suppress(Exception):
        if path.is_file() and (image := open_image(path)):
            with image:
                return _is_animated(image)
    return False


def _for_pillow(path: FilePath) -> Path | BinaryIO:
    return path if isinstance(path, Path) else path.open()


def _decode_frames(image: Image.Image, path: FilePath) -> Iterator[tuple[OrientedFrame, float]]:
    """Yield each frame with the number of milliseconds for which it is shown."""
    check_frame_size(image.height, image.width, path)
    if not _is_animated(image):
        yield _high_bit_depth_frame(image, path) or _frame(image), _DEFAULT_DELAY
        return
    # An APNG may start with a still for viewers that cannot play it.
    for index in range(bool(image.info.get("default_image")), getattr(image, "n_frames", 1)):
        image.seek(index)
        yield _frame(image), image.info.get("duration") or _DEFAULT_DELAY


def _check_gif_trailer(image: Image.Image, path: FilePath) -> None:
    """Raise on a truncated GIF. Pillow would take the end of the file for the trailer."""
    if image.format == "GIF":
        with _StrictFile(io.BytesIO(path.read_bytes())) as file:
            _ = GifImagePlugin.GifImageFile(file).n_frames


class _StrictFile(io.BufferedReader):
    """A file that raises when it is read at its end."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and not self.peek():
            raise OSError(errno.EIO, "it ends before its trailer")
        return super().read(size)


def _transfer_function(image: Image.Image, path: FilePath) -> int | None:
    """Return the H.273 number of the file's transfer function. Pillow gives it only for HEIF."""
    if image.format in ("PNG", "AVIF"):
        with av.open(ffmpeg_url(path), format="png_pipe" if image.format == "PNG" else "mp4") as container:
            return container.streams.video[0].codec_context.color_trc
    return image.info.get("nclx_profile", {}).get("transfer_characteristics")


def _is_animated(image: Image.Image) -> bool:
    return image.format in _ANIMATION_FORMATS and getattr(image, "is_animated", False)


def _frame(image: Image.Image) -> OrientedFrame:
    return av.VideoFrame.from_ndarray(np.asarray(image.convert("RGBA")), "rgba"), _orientation(image)


def _high_bit_depth_frame(image: Image.Image, path: FilePath) -> OrientedFrame | None:
    """Decode a still of over 8 bits a channel, which Pillow would reduce to 8. Otherwise return None."""
    if image.mode in ("I", "F"):
        raise UserError(f"{path} holds 32-bit or signed values, which have no set range. Save it in 16 bits.")
    if (bits := _bit_depth(image, path)) <= 8:
        return None
    pixels = np.atleast_3d(_decode_high_bit_depth(image, path.read_bytes()))
    if pixels.dtype != np.uint16:  # the depth was that of another image in the file, such as a gain map
        return None
    rgb = pixels[..., [0, 1, 2] if pixels.shape[2] >= 3 else [0, 0, 0]]
    levels = (rgb * np.float32(65535 / (2**bits - 1))).round().astype(np.uint16, order="C")
    return av.VideoFrame.from_ndarray(levels, "rgb48le"), _orientation(image)


def _bit_depth(image: Image.Image, path: FilePath) -> int:
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode != "CMYK":
        return max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [1]))
    if image.format == "PNG":
        return 16 if ";16" in str(getattr(image, "tile", "")) else 8
    if image.format == "AVIF":  # Pillow does not tell
        with av.open(ffmpeg_url(path), format="mp4") as container:
            pixel_format = container.streams.video[0].codec_context.format
        return pixel_format.components[0].bits if pixel_format else 8
    return image.info.get("bit_depth", 8)


def _decode_high_bit_depth(image: Image.Image, data: bytes) -> np.ndarray:
    """Return the stored values, `[H, W]` or `[H, W, channels]`."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        pixels = imagecodecs.tiff_decode(data)
        if image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
            return ~pixels
        is_planar = image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2 and pixels.ndim == 3
        return np.moveaxis(pixels, 0, -1) if is_planar else pixels
    if image.format == "HEIF":
        return np.array(pillow_heif.open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False))
    return imagecodecs.png_decode(data) if image.format == "PNG" else imagecodecs.avif_decode(data)


def _orientation(image: Image.Image) -> Orientation:
    code = image.getexif().get(ExifTags.Base.Orientation)
    return Orientation(code in (5, 6, 7, 8), code in (3, 4, 7, 8), code in (2, 3, 6, 7))
