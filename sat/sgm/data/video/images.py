"""Stills and animations, read with Pillow. FFmpeg loses frames, tiles or the whole picture in many."""

import bisect
import errno
import io
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
import imagecodecs
import numpy as np
import pillow_heif
from PIL import ExifTags, GifImagePlugin, Image, PngImagePlugin, TiffImagePlugin

from sgm.data.video.colours import Colours, apply_profile
from sgm.data.video.deep_images import PREVIEW_AREA, deep_frames
from sgm.data.video.frames import (
    ASSUMED_FPS,
    SIZE_LIMIT,
    FrameSource,
    Orientation,
    Picture,
    TimedFrame,
    VideoInfo,
    as_damaged_file,
    bit_depth_of,
    check_frame_size,
    parse_rate,
)
from sgm.data.video.image_colours import StatedColours, stated_colours
from sgm.data.video.rgb import conversions_of
from sgm.data.video.spool import Spool
from sgm.errors import UserError
from sgm.io.archives import FilePath, on_disk
from sgm.io.files import as_user_error

pillow_heif.register_heif_opener()
# A workflow can exceed Pillow's limit on one chunk of text. Its limit on all of them, 64 MiB, still holds.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

_ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")  # the others name their one main image
_FORMATS = (*_ANIMATION_FORMATS, "JPEG", "BMP", "HEIF")
_MOTION_JPEG = (".mjpeg", ".mjpg")  # a row of JPEGs, of which Pillow would read the first
_DEFAULT_DELAY = 100  # milliseconds; what browsers give a frame that states none
_REDUCED_OR_MASK = 0b101  # bits of a TIFF page's NewSubfileType
_SHARED_BY_PAGES = (
    ExifTags.Base.ImageWidth,
    ExifTags.Base.ImageLength,
    ExifTags.Base.BitsPerSample,
    ExifTags.Base.Orientation,
    ExifTags.Base.InterColorProfile,
)


class _Decoded(NamedTuple):
    """A picture, its delay in milliseconds unless it is a page, and the names of its conversions."""

    picture: Picture
    delay: float | None
    conversions: set[str]


class _Sequence(NamedTuple):
    """All of a file's pictures. In an animation, `times` are when each starts and the last ends."""

    pictures: Spool | list[Picture]
    times: list[float] | None
    conversions: list[set[str]]


class ImageFile(FrameSource):
    """A still, an animation, or pages at `fps`. Opening decodes it all: only frames hold their delays."""

    def __init__(self, path: FilePath, image: Image.Image, fps: Fraction) -> None:
        with as_damaged_file(path), image:
            if _has_several_images(image):
                status = on_disk(path).stat()
                version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                sequence = _decode_sequence(path, version)
            else:
                (still,) = _decode(image, path)
                sequence = _Sequence([still.picture], None, [still.conversions])
        self._pictures = sequence.pictures
        self._conversions = sequence.conversions
        count = len(self._conversions)
        if sequence.times:
            fps = parse_rate(count / sequence.times[-1])
        elif count == 1:
            fps = ASSUMED_FPS
        self._times = sequence.times or [float(index / fps) for index in range(count + 1)]
        first = self._pictures[0]
        self.info = VideoInfo(*first.size, fps, count, bit_depth=bit_depth_of(first.frame))

    def frames(self, start: float = 0.0) -> Iterator[TimedFrame[Picture]]:
        for index in self._indices(start, math.inf):
            yield TimedFrame(self._times[index], self._times[index + 1], self._pictures[index])

    def duration(self) -> float:
        return self._times[-1]

    def conversions(self, start: float = 0.0, end: float = math.inf) -> Iterator[set[str]]:
        return (self._conversions[index] for index in self._indices(start, end))

    def close(self) -> None:
        """The file is open only while it is decoded."""

    def _indices(self, start: float, end: float) -> range:
        """The frames that are on screen between two times, or the last one."""
        count = len(self._conversions)
        first = bisect.bisect_right(self._times, start, 1, count) - 1
        return range(first, bisect.bisect_left(self._times, end, first + 1, count))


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
    """Return whether an image has several frames. An unreadable file gives False, and fails when read."""
    with suppress(Exception):
        if path.is_file() and (image := open_image(path)):
            with image:
                return _has_several_images(image) and (image.format != "TIFF" or len(_pages(image)) > 1)
    return False


def is_plain_still(path: FilePath) -> bool:
    """Return whether the header shows that an image needs no conversion."""
    with as_damaged_file(path):
        if (image := open_image(path)) is None:
            return False
        with image:
            if image.has_transparency_data or image.mode == "CMYK" or _has_several_images(image):
                return False
            sample = _picture(np.zeros((1, 1, 3), np.uint8), Orientation(), stated_colours(image, path))
    return not Colours.of(sample, path).conversion


def _for_pillow(path: FilePath) -> Path | BinaryIO:
    return path if isinstance(path, Path) else path.open()


def _has_several_images(image: Image.Image) -> bool:
    return image.format in _ANIMATION_FORMATS and getattr(image, "is_animated", False)


@lru_cache(maxsize=16)  # each frame is drawn over the one before, so every span would decode all before it
def _decode_sequence(path: FilePath, version: tuple[int, ...]) -> _Sequence:
    """Decode a file of several images. `version` changes when the file does."""
    delays: list[float | None] = []
    conversions: list[set[str]] = []

    def pictures() -> Iterator[Picture]:
        with as_damaged_file(path), Image.open(_for_pillow(path)) as image:
            for picture, delay, names in _decode(image, path):
                delays.append(delay)
                conversions.append(names)
                yield picture

    with as_user_error(f"The frames of {path} cannot be stored", "Set TMPDIR to a folder with free space."):
        decoded = pictures()
        spool = Spool(next(decoded), decoded)
    ends = [end / 1000 for end in itertools.accumulate(filter(None, delays))]
    return _Sequence(spool, [0.0, *ends] if len(ends) > 1 else None, conversions)


def _decode(image: Image.Image, path: FilePath) -> Iterator[_Decoded]:
    """Yield the file's frames in order."""
    check_frame_size(image.height, image.width, path)
    _check_gif_trailer(image, path)
    is_sequence = _has_several_images(image)
    is_paged = is_sequence and image.format == "TIFF"
    indices = _frame_indices(image, path) if is_sequence else [image.tell()]
    colours = stated_colours(image, path)
    deep = deep_frames(image, path, indices)
    for index in indices:
        image.seek(index)
        names = {"pages"} if is_paged and indices != [0] else set()
        if (pixels := next(deep, None)) is not None:
            names |= {"depth"} if is_sequence and not is_paged else set()
        elif (pixels := _from_inks(image, colours.profile)) is not None:
            names.add("profile")
        else:
            pixels = np.asarray(image.convert("RGBA"))
        picture = _picture(pixels, _orientation(image), colours)
        delay = None if is_paged else image.info.get("duration") or _DEFAULT_DELAY
        yield _Decoded(picture, delay, names | conversions_of(picture, path))


def _from_inks(image: Image.Image, profile: bytes | None) -> np.ndarray | None:
    """Convert a CMYK image by its profile. Return None for any other image, or if the profile is broken."""
    if image.mode == "CMYK" and profile:
        with suppress(imagecodecs.CmsError):
            return apply_profile(np.asarray(image), profile)
    return None


def _frame_indices(image: Image.Image, path: FilePath) -> list[int]:
    if image.format != "TIFF":
        # An APNG may start with a still for viewers that cannot play it.
        first = 1 if image.info.get("default_image") else 0
        return list(range(first, getattr(image, "n_frames", 1)))
    pages = _pages(image)
    if len(set(pages.values())) > 1:
        raise UserError(
            f"{path} has pages that differ in size or colours, so they are not frames of one video. Save "
            "each page as a file of its own."
        )
    image.seek(min(pages))
    check_frame_size(image.height, image.width, path)
    return list(pages)


def _pages(image: Image.Image) -> dict[int, tuple]:
    """Return the indices of a TIFF's pages that are not previews, each with the tags that frames share."""
    assert isinstance(image, TiffImagePlugin.TiffImageFile)
    areas = {}
    shared = {}
    with suppress(EOFError):
        for index in itertools.count():
            with suppress(SyntaxError):  # Pillow cannot decode a mask, but has read its tags
                image.seek(index)
            tags = image.tag_v2
            shared[index] = tuple(tags.get(tag) for tag in _SHARED_BY_PAGES)
            is_preview = tags.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK
            areas[index] = (
                0 if is_preview else tags[ExifTags.Base.ImageWidth] * tags[ExifTags.Base.ImageLength]
            )
    least = PREVIEW_AREA * max(areas.values())
    return {index: shared[index] for index, area in areas.items() if area > least} or {0: shared[0]}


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


def _picture(pixels: np.ndarray, orientation: Orientation, colours: StatedColours) -> Picture:
    """Wrap uint8 or uint16 `[H, W, 3 or 4]`."""
    formats = ("rgb24", "rgba") if pixels.dtype == np.uint8 else ("rgb48le", "rgba64le")
    frame = av.VideoFrame.from_ndarray(pixels, formats[pixels.shape[2] - 3])
    frame.color_primaries, frame.color_trc = colours.primaries, colours.transfer
    return Picture(frame, orientation, colours.profile)


def _orientation(image: Image.Image) -> Orientation:
    code = image.getexif().get(ExifTags.Base.Orientation)
    return Orientation(
        transpose=code in (5, 6, 7, 8), flip_rows=code in (3, 4, 7, 8), flip_columns=code in (2, 3, 6, 7)
    )
