"""How an image file states its colours: as H.273's numbers, an ICC profile, or PNG's gamma and primaries."""

import struct
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc
from PIL import Image

from sgm.data.video.colours import SRGB_GAMUT, make_profile, profile_space
from sgm.data.video.frames import ffmpeg_url
from sgm.io.archives import FilePath

# FFmpeg writes values this far from sRGB's into the PNGs that it takes from ordinary video.
_ORDINARY_GAMMAS = (1.9, 2.9)
_ORDINARY_GAMUT = 0.02
_PNG_SIGNATURE = 8  # bytes


class StatedColours(NamedTuple):
    """H.273's numbers for the primaries and the transfer function, and an ICC profile."""

    primaries: int = ColorPrimaries.UNSPECIFIED
    transfer: int = ColorTrc.UNSPECIFIED
    profile: bytes | None = None


def stated_colours(image: Image.Image, path: FilePath) -> StatedColours:
    """Read them from the header. Pillow gives H.273's numbers only for HEIF."""
    profile = image.info.get("icc_profile") or None
    if profile and profile_space(profile) not in _spaces_for(image):
        profile = None
    if image.format == "PNG":
        return _png_code_points(path) or StatedColours(profile=profile or _png_profile(image))
    if image.format == "AVIF":
        with av.open(ffmpeg_url(path), format="mp4") as container:
            decoder = container.streams.video[0].codec_context
            return StatedColours(decoder.color_primaries, decoder.color_trc, profile)
    if numbers := image.info.get("nclx_profile"):
        return StatedColours(numbers["color_primaries"], numbers["transfer_characteristics"], profile)
    return StatedColours(profile=profile)


def _spaces_for(image: Image.Image) -> tuple[str, ...]:
    """The kinds of profile that can describe the image. Editors leave others behind when they convert one."""
    if image.mode == "CMYK":
        return ("cmyk",)
    if image.mode == "LAB":
        return ()
    return ("gray", "rgb") if Image.getmodebase(image.mode) == "L" else ("rgb",)


def _png_code_points(path: FilePath) -> StatedColours | None:
    """Read the cICP chunk, which overrides all others."""
    with path.open("rb") as file:
        file.seek(_PNG_SIGNATURE)
        while True:
            length, kind = struct.unpack(">I4s", file.read(8))
            if kind == b"cICP":
                return StatedColours(file.read(1)[0], file.read(1)[0])
            if kind in (b"IDAT", b"IEND"):
                return None
            file.seek(file.tell() + length + 4)  # past its checksum


def _png_profile(image: Image.Image) -> bytes | None:
    """Return the profile that the gAMA and cHRM chunks amount to, unless it is about sRGB."""
    gamma = 1 / (image.info.get("gamma") or 1 / 2.2)
    gamut = image.info.get("chromaticity", SRGB_GAMUT)
    if len(gamut) != len(SRGB_GAMUT) or min(gamut) <= 0:
        gamut = SRGB_GAMUT
    has_ordinary_gamma = _ORDINARY_GAMMAS[0] <= gamma <= _ORDINARY_GAMMAS[1]
    has_ordinary_gamut = np.allclose(gamut, SRGB_GAMUT, atol=_ORDINARY_GAMUT)
    if "srgb" in image.info or (has_ordinary_gamma and has_ordinary_gamut):
        return None
    return make_profile(gamut, gamma)
