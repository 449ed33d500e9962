"""What each output format can hold, and the choice of a codec and a depth for some frames."""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sgm.data.video.frames import ColorTags
from sgm.errors import UserError, option

_HDR_DEPTH = 10  # with fewer bits, PQ and HLG show bands


@dataclass(frozen=True)
class Codec:
    """One way to store pictures, and what it can hold. Depths are bits a channel, rising.

    Attributes:
        name: What a user calls it. Several ways may share one.
        encoder: FFmpeg's encoder, or else None for Pillow's. `options` are its own.
        opaque, with_alpha: The pixel format for each depth.
        is_lossless: Whether it stores RGB values exactly.
        holds_tags: Whether it can hold HDR and wide gamuts, and say so.
        holds_aspect: Whether it can have pixels that are not square.
        is_linear: Whether it holds floats of linear light.
        at_odd_sizes: What replaces "420" in a pixel format at an odd width or height.
    """

    name: str
    encoder: str | None
    options: dict
    opaque: dict[int, str]
    with_alpha: dict[int, str] = field(default_factory=dict)
    is_lossless: bool = True
    holds_tags: bool = True
    holds_aspect: bool = True
    is_linear: bool = False
    at_odd_sizes: str = "420"

    def pixel_formats(self, alpha: bool) -> dict[int, str]:
        return self.with_alpha if alpha else self.opaque


_YUV = {8: "yuv420p", 10: "yuv420p10le"}
_PLANAR_RGB = {8: "gbrp", 10: "gbrp10le"}
_VP9_SPEED = {"cpu-used": "4", "row-mt": "1"}
_H264 = (
    Codec("h264", "libx264", {"crf": "14", "preset": "faster"}, _YUV, is_lossless=False, at_odd_sizes="444"),
    Codec("h264", "libx264rgb", {"qp": "0", "preset": "veryfast"}, {8: "rgb24"}),
)
_X265 = "log-level=none:cutree=0"  # on narrow frames, its cutree writes past a buffer
_HEVC = (
    Codec(
        "hevc",
        "libx265",
        {"crf": "14", "preset": "faster", "x265-params": _X265},
        _YUV,
        is_lossless=False,
        at_odd_sizes="444",
    ),
    Codec("hevc", "libx265", {"preset": "veryfast", "x265-params": f"{_X265}:lossless=1"}, _PLANAR_RGB),
)
# PyAV's libvpx has only 8 bits. VP9 and FFV1 leave a pixel's shape to Matroska, where PyAV cannot set it.
_vp9 = partial(Codec, "vp9", "libvpx-vp9", holds_tags=False, holds_aspect=False)
_VP9 = (
    _vp9({"crf": "15", **_VP9_SPEED}, {8: "yuv420p"}, {8: "yuva420p"}, is_lossless=False),
    _vp9({"lossless": "1", **_VP9_SPEED}, {8: "gbrp"}),
)
_PRORES = (
    Codec("prores", "prores_ks", {"profile": "hq"}, {10: "yuv422p10le"}, is_lossless=False),
    Codec("prores", "prores_ks", {"profile": "4444"}, {}, {10: "yuva444p10le"}, is_lossless=False),
)
_FFV1 = Codec(
    "ffv1",
    "ffv1",
    {"g": "1"},
    {8: "bgr0", 10: "gbrp10le", 12: "gbrp12le", 16: "gbrp16le"},
    {8: "bgra", 10: "gbrap10le", 12: "gbrap12le", 16: "gbrap16le"},
    holds_aspect=False,
)


@dataclass(frozen=True)
class Container:
    """A video file format: FFmpeg's muxer for it, its codecs in order of preference, and its audio."""

    muxer: str
    codecs: tuple[Codec, ...]
    copied_audio: tuple[str, ...]  # audio codecs that are copied without re-encoding
    audio_encoder: str
    is_for_browsers: bool = False  # many play only 8 bits


_PCM = ("pcm_s16le", "pcm_s24le")
_MP4 = Container("mp4", (*_H264, *_HEVC), ("aac", "mp3"), "aac", is_for_browsers=True)
CONTAINERS = {
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": Container("mov", (*_H264, *_HEVC, *_PRORES), ("aac", "mp3", "alac", *_PCM), "aac"),
    ".mkv": Container(
        "matroska", (*_H264, _FFV1, *_HEVC), ("aac", "mp3", "opus", "vorbis", "flac", "ac3", *_PCM), "aac"
    ),
    ".webm": Container("webm", _VP9, ("opus", "vorbis"), "libopus", is_for_browsers=True),
}

_image = partial(Codec, holds_aspect=False)  # viewers show an image's pixels square
_JPEG = _image(
    "jpeg", None, {"quality": 95, "subsampling": 0}, {8: "rgb24"}, is_lossless=False, holds_tags=False
)
_TIFF = _image(
    "tiff",
    "tiff",
    {"compression_algo": "deflate"},
    {8: "rgb24", 16: "rgb48le"},
    {8: "rgba", 16: "rgba64le"},
    holds_tags=False,
)
IMAGES = {
    ".png": _image("png", "png", {"pred": "paeth"}, {8: "rgb24", 16: "rgb48be"}, {8: "rgba", 16: "rgba64be"}),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": _image(
        "webp", None, {"lossless": True, "exact": True}, {8: "rgb24"}, {8: "rgba"}, holds_tags=False
    ),
    ".bmp": _image("bmp", None, {}, {8: "rgb24"}, holds_tags=False),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".exr": _image(
        "exr",
        "exr",
        {"compression": "zip16"},
        {16: "gbrpf32le", 32: "gbrpf32le"},
        {16: "gbrapf32le", 32: "gbrapf32le"},
        holds_tags=False,
        is_linear=True,
    ),
}
_CODECS = {suffix: container.codecs for suffix, container in CONTAINERS.items()} | {
    suffix: (codec,) for suffix, codec in IMAGES.items()
}
VIDEO_CODECS = {"h264": ".mp4", "hevc": ".mp4", "prores": ".mov", "vp9": ".webm", "ffv1": ".mkv"}
"""Each codec's name, and its usual suffix."""


class FormatError(UserError):
    """An output's format cannot hold what is asked of it."""


class Encoding(NamedTuple):
    """How frames are stored."""

    codec: Codec
    bit_depth: int
    pixel_format: str
    color_tags: ColorTags | None


@dataclass(frozen=True)
class Request:
    """What is asked of an output. The fields are `VideoWriter`'s arguments, and whether there is alpha."""

    lossless: bool = False
    bit_depth: int | None = None
    codec: str | None = None
    source_depth: int = 8
    color_tags: ColorTags | None = None
    pixel_aspect: Fraction = Fraction(1)
    alpha: bool = False

    def allows(self, codec: Codec) -> bool:
        depths = codec.pixel_formats(self.alpha)
        return (
            bool(depths)
            and self.codec in (None, codec.name)
            and self.bit_depth in (None, *depths)
            and (codec.is_lossless or not self.lossless)
            and (codec.holds_aspect or self.pixel_aspect == 1)
            and self._allows_colours(codec)
        )

    def _allows_colours(self, codec: Codec) -> bool:
        if self.color_tags is None:
            return True
        return codec.is_linear if self.color_tags.is_linear else codec.holds_tags


def choose_encoding(path: Path, request: Request) -> Encoding:
    """The first codec for the suffix that gives what is asked, and keeps the most of the source's depth."""
    suffix = path.suffix.lower()
    if suffix not in _CODECS:
        raise UserError(
            f"Cannot tell a format from the name {path}. End it in one of {' '.join(CONTAINERS)}, "
            f"or for one frame or numbered frames {' '.join(IMAGES)}."
        )
    codecs = list(filter(request.allows, _CODECS[suffix]))
    if not codecs:
        raise _refusal(path, request)
    is_for_browsers = suffix in CONTAINERS and CONTAINERS[suffix].is_for_browsers and not request.color_tags
    least = _HDR_DEPTH if request.color_tags and request.color_tags.is_hdr else 8
    wanted = request.bit_depth or (8 if is_for_browsers else max(least, request.source_depth))
    codec = max(codecs, key=lambda each: min(wanted, max(each.pixel_formats(request.alpha))))
    formats = codec.pixel_formats(request.alpha)
    depth = next((depth for depth in formats if depth >= wanted), max(formats))
    return Encoding(codec, depth, formats[depth], request.color_tags)


def _refusal(path: Path, request: Request) -> UserError:
    """Name the needs that the format cannot meet, and the formats that meet them all."""
    if request.codec is not None and all(
        codec.name != request.codec for codecs in _CODECS.values() for codec in codecs
    ):
        return UserError(f"There is no {option('codec', request.codec)}. Choose {', '.join(VIDEO_CODECS)}.")
    tags = request.color_tags
    needs = {
        "be lossless": Request(lossless=request.lossless),
        f"have {option('codec', request.codec)}": Request(codec=request.codec),
        f"have {option('bit_depth', request.bit_depth)}": Request(bit_depth=request.bit_depth),
        f"keep the source's pixel aspect of {request.pixel_aspect}": Request(
            pixel_aspect=request.pixel_aspect
        ),
        "hold alpha": Request(alpha=request.alpha),
        f"keep {tags.name if tags else ''} values": Request(color_tags=tags),
    }
    own = _CODECS[path.suffix.lower()]
    asked = [name for name, need in needs.items() if need != Request()]
    unmet = [name for name in asked if not any(map(needs[name].allows, own))]
    fixes = []
    if others := [suffix for suffix, codecs in _CODECS.items() if any(map(request.allows, codecs))]:
        fixes.append(f"name it {' or '.join(others)}")
    if request.bit_depth is not None or request.codec is not None:
        fixes.append(f"leave out {option('codec' if request.bit_depth is None else 'bit_depth')}")
    if request.pixel_aspect != 1:
        fixes.append("read the source at a size, which makes its pixels square")
    if tags:
        fixes.append(f"convert the values with {option('color', 'sdr')}")
    fix = ", or ".join(fixes) or "ask for less"
    return FormatError(f"{path} cannot {' and '.join(unmet or asked)}. {fix[0].upper()}{fix[1:]}.")
