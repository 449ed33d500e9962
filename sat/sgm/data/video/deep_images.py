"""Images of over 8 bits a channel, which Pillow would reduce to 8."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import av
import imagecodecs
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, TiffImagePlugin

from sgm.data.video.frames import ffmpeg_url
from sgm.errors import UserError
from sgm.io.archives import FilePath

PREVIEW_AREA = 1 / 3  # of the largest page's; a smaller page is a preview even if it does not say so
# TIFF's kinds of extra sample that are alpha.
_PREMULTIPLIED = 1
_STRAIGHT = 2


def deep_frames(image: Image.Image, path: FilePath, indices: list[int]) -> Iterator[np.ndarray]:
    """Yield the frames at `indices` as uint16 `[H, W, 3 or 4]`, or nothing if the file has only 8 bits."""
    if image.mode in ("I", "F"):
        raise UserError(f"{path} holds 32-bit or signed values, which have no set range. Save it in 16 bits.")
    if (bits := _bit_depth(image, path)) <= 8:
        return
    for stored in _stored_frames(image, path.read_bytes(), indices):
        if stored.dtype != np.uint16:  # the depth was that of another image in the file, such as a gain map
            return
        yield _to_sixteen_bits(np.atleast_3d(stored), bits, _alpha_kind(image))


def check_single_page(path: FilePath) -> None:
    """Refuse a TIFF that Pillow cannot read if it has a second page, which FFmpeg would leave out."""
    data = path.read_bytes()
    with suppress(IndexError, imagecodecs.TiffError):
        second, first = (imagecodecs.tiff_decode(data, index=index) for index in (1, 0))
        if second.size > PREVIEW_AREA * first.size:
            raise UserError(f"{path} has several pages of {first.dtype}. Save them as 8- or 16-bit RGB.")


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


def _stored_frames(image: Image.Image, data: bytes, indices: list[int]) -> Iterable[np.ndarray]:
    """Return the stored values of each frame, `[H, W]` or `[H, W, channels]`."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return (_tiff_page(image, data, index) for index in indices)
    if image.format == "HEIF":
        return [np.array(pillow_heif.open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False))]
    is_animated = getattr(image, "is_animated", False)
    if image.format == "PNG":
        return (
            imagecodecs.apng_decode(data)[-len(indices) :] if is_animated else [imagecodecs.png_decode(data)]
        )
    return imagecodecs.avif_decode(data) if is_animated else [imagecodecs.avif_decode(data)]


def _tiff_page(image: TiffImagePlugin.TiffImageFile, data: bytes, index: int) -> np.ndarray:
    pixels = imagecodecs.tiff_decode(data, index=index)
    if image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        return ~pixels
    is_planar = image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2 and pixels.ndim == 3
    return np.moveaxis(pixels, 0, -1) if is_planar else pixels


def _alpha_kind(image: Image.Image) -> int:
    """What a channel after the colours would be, as TIFF numbers it."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2.get(ExifTags.Base.ExtraSamples, [_STRAIGHT])[0]
    return _PREMULTIPLIED if image.mode == "RGBa" else _STRAIGHT


def _to_sixteen_bits(stored: np.ndarray, bits: int, alpha_kind: int) -> np.ndarray:
    channels = [0, 1, 2] if stored.shape[2] >= 3 else [0, 0, 0]
    if stored.shape[2] > channels[-1] + 1 and alpha_kind in (_PREMULTIPLIED, _STRAIGHT):
        channels.append(channels[-1] + 1)
    levels = stored[..., channels] * np.float32(65535 / (2**bits - 1))
    if len(channels) == 4 and alpha_kind == _PREMULTIPLIED:
        levels[..., :3] *= 65535 / levels[..., 3:].clip(min=1)
    return levels.round().clip(max=65535).astype(np.uint16, order="C")
