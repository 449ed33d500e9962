"""Stills and animations, read with Pillow. FFmpeg loses frames, tiles or all of the picture in many."""

import errno
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
import imagecodecs
import numpy as np
import pillow_heif
from PIL import ExifTags, GifImagePlugin, Image, TiffImagePlugin

from sgm.data.video.pictures import SIZE_LIMIT, Orientation, Picture, check_frame_size
from sgm.errors import UserError

pillow_heif.register_heif_opener()

_ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # the others' further images are pages or previews
_FORMATS = (*_ANIMATION_FORMATS, "JPEG", "BMP", "TIFF", "HEIF")
_MOTION_JPEG = (".mjpeg", ".mjpg")  # a row of JPEGs, of which Pillow would read the first
_DEFAULT_DELAY = 100  # milliseconds; what browsers give a frame that states none


def open_image(path: Path) -> Image.Image | None:
    """The image with only its header read, or None if the file's content is not an image."""
    if path.suffix.lower() in _MOTION_JPEG:
        return None
    try:
        return Image.open(path, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        return None
    except Image.DecompressionBombError as error:
        raise UserError(f"{path}: its frames are above {SIZE_LIMIT}. Scale them down.") from error


def is_animation(path: Path) -> bool:
    """False also for a file that cannot be read: whoever reads it says why."""
    with suppress(Exception):
        if path.is_file() and (image := open_image(path)):
            with image:
                return _is_animated(image)
    return False


def decode_frames(image: Image.Image, path: Path) -> Iterator[tuple[Picture, float]]:
    """Each frame, and for how many milliseconds an animation shows it."""
    check_frame_size(image.height, image.width, path)
    if not _is_animated(image):
        yield _deep_picture(image, path) or _picture(image), _DEFAULT_DELAY
        return
    # An APNG may start with a still for viewers that cannot play it.
    for index in range(bool(image.info.get("default_image")), getattr(image, "n_frames", 1)):
        image.seek(index)
        yield _picture(image), image.info.get("duration") or _DEFAULT_DELAY


def check_whole(image: Image.Image, path: Path) -> None:
    """Pillow takes the end of a file for a GIF's trailer. In a whole GIF it never reads that far."""
    if image.format == "GIF":
        with _StrictFile(io.FileIO(path)) as file:
            _ = GifImagePlugin.GifImageFile(file).n_frames


class _StrictFile(io.BufferedReader):
    """Reading at its end is an error."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and not self.peek():
            raise OSError(errno.EIO, "it ends before its trailer")
        return super().read(size)


def transfer_function(image: Image.Image, path: Path) -> int | None:
    """By H.273's numbers, if the file states one. Pillow tells only a HEIF's."""
    if image.format in ("PNG", "AVIF"):
        with av.open(
            str(path.absolute()), format="png_pipe" if image.format == "PNG" else "mp4"
        ) as container:
            return container.streams.video[0].codec_context.color_trc
    return image.info.get("nclx_profile", {}).get("transfer_characteristics")


def _is_animated(image: Image.Image) -> bool:
    return image.format in _ANIMATION_FORMATS and getattr(image, "is_animated", False)


def _picture(image: Image.Image) -> Picture:
    return av.VideoFrame.from_ndarray(np.asarray(image.convert("RGBA")), "rgba"), _orientation(image)


def _deep_picture(image: Image.Image, path: Path) -> Picture | None:
    """A still of more than 8 bits a channel, which Pillow would cut to 8."""
    if image.mode in ("I", "F"):
        raise UserError(f"{path} holds 32-bit or signed values, which have no set range. Save it in 16 bits.")
    if (bits := _bit_depth(image, path)) <= 8:
        return None
    pixels = np.atleast_3d(_decode_deep(image, path.read_bytes()))
    if pixels.dtype != np.uint16:  # the depth was that of another image in the file, such as a gain map
        return None
    rgb = pixels[..., [0, 1, 2] if pixels.shape[2] >= 3 else [0, 0, 0]]
    levels = (rgb * np.float32(65535 / (2**bits - 1))).round().astype(np.uint16, order="C")
    return av.VideoFrame.from_ndarray(levels, "rgb48le"), _orientation(image)


def _bit_depth(image: Image.Image, path: Path) -> int:
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode != "CMYK":
        return max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [1]))
    if image.format == "PNG":
        return 16 if ";16" in str(getattr(image, "tile", "")) else 8
    if image.format == "AVIF":  # Pillow does not tell
        with av.open(str(path.absolute()), format="mp4") as container:
            pixel_format = container.streams.video[0].codec_context.format
        return pixel_format.components[0].bits if pixel_format else 8
    return image.info.get("bit_depth", 8)


def _decode_deep(image: Image.Image, data: bytes) -> np.ndarray:
    """`[H, W]` or `[H, W, channels]`, with the values as stored."""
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
