"""What a picture's values mean, and their conversion to SDR sRGB.

Little CMS converts profiles and primaries, and FFmpeg's `tonemap` filter compresses highlights. swscale can
do both, but takes seconds to build a table that is over 20 levels off at the edge of the gamut.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

import av
import imagecodecs
import numpy as np
import torch
from av.video.reformatter import ColorPrimaries, ColorTrc

from sgm.data.video.filters import apply_filter
from sgm.data.video.frames import ColorTags, Gamut, Picture, to_tensor
from sgm.errors import UserError

_D65 = (0.3127, 0.3290)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
SRGB_GAMUT: Gamut = (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
_BT2020_GAMUT: Gamut = (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046)
# The gamuts of standard-definition television are not here: they count as sRGB's.
_WIDE_GAMUTS: dict[int, Gamut] = {
    ColorPrimaries.FILM: (0.310, 0.316, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    ColorPrimaries.BT2020: _BT2020_GAMUT,
    ColorPrimaries.SMPTE431: (0.314, 0.351, *_P3),
    ColorPrimaries.SMPTE432: (*_D65, *_P3),
}

LINEAR_SRGB = ColorTags(int(ColorPrimaries.BT709), int(ColorTrc.LINEAR))
TAGGED_CONVERSIONS = frozenset({"hdr", "linear", "gamut"})  # those that `ColorTags` can stand in for

# Matrices, by H.273's numbers.
BT709_MATRIX = 1
UNSPECIFIED_MATRIX = 2
BT2020_MATRIX = 9
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)  # of BT.2020's primaries

_REFERENCE_WHITE = 203  # cd/m², from BT.2408
_HDR_PEAKS: dict[int, int] = {ColorTrc.SMPTE2084: 10_000, ColorTrc.ARIB_STD_B67: 1000}  # cd/m²
_KNEE = 0.5  # of white's light; tone mapping leaves what is darker as it is
_VIDEO_GAMMA = 2.4  # BT.1886
_SRGB_CURVES = (ColorTrc.IEC61966_2_1, ColorTrc.LINEAR)  # the transfers whose results take sRGB's curve
_LOGARITHMIC = (ColorTrc.LOG, ColorTrc.LOG_SQRT)

_SRGB_PROFILE = imagecodecs.cms_profile("srgb")
_PROFILE_SPACES = {b"RGB ": "rgb", b"GRAY": "gray", b"CMYK": "cmyk"}
_SRGB_TOLERANCE = 2  # levels; the sRGB profiles in use differ among themselves by this much


@dataclass(frozen=True)
class Colours:
    """The meaning of RGB values. The default is sRGB, for which ordinary video also passes.

    Attributes:
        transfer: The H.273 number of the transfer function.
        gamut: The chromaticities of white and of the primaries.
        profile: An ICC profile, which replaces both.
    """

    transfer: int = ColorTrc.UNSPECIFIED
    gamut: Gamut = SRGB_GAMUT
    profile: bytes | None = None

    @classmethod
    def of(cls, picture: Picture, label: object) -> "Colours":
        """Read what a picture's file states. `label` names the file in an error."""
        frame = picture.frame
        profile = picture.profile
        transfer = frame.color_trc
        primaries = frame.color_primaries
        if frame.format.name.startswith("xyz"):  # a cinema package, which swscale converts
            return cls()
        if transfer in _LOGARITHMIC or primaries == ColorPrimaries.SMPTE428:
            raise UserError(
                f"{label} has logarithmic or XYZ colours, which cannot be converted. Grade it to BT.709, or "
                "convert it with ffmpeg's zscale filter."
            )
        if is_float(frame) and transfer == ColorTrc.UNSPECIFIED:
            transfer = ColorTrc.LINEAR
        if profile and transfer not in _HDR_PEAKS:
            return cls(profile=profile if _changes_colours(profile) else None)
        suggests_bt2020 = transfer in _HDR_PEAKS or frame.colorspace == BT2020_MATRIX
        if primaries == ColorPrimaries.UNSPECIFIED and suggests_bt2020:
            primaries = ColorPrimaries.BT2020
        return cls(transfer, picture.gamut or _WIDE_GAMUTS.get(primaries, SRGB_GAMUT))

    @classmethod
    def tagged(cls, tags: ColorTags) -> "Colours":
        """The meaning of values that were read with these tags."""
        return cls(tags.transfer, tags.gamut or _WIDE_GAMUTS.get(tags.primaries, SRGB_GAMUT))

    @property
    def conversion(self) -> str | None:
        """The name of what `to_srgb` does, or None if it changes nothing."""
        if self.profile:
            return "profile"
        if self.transfer in _HDR_PEAKS:
            return "hdr"
        if self.transfer == ColorTrc.LINEAR:
            return "linear"
        return None if self.gamut == SRGB_GAMUT else "gamut"

    def to_srgb(self, pixels: np.ndarray) -> np.ndarray:
        """Convert `[H, W, 3]`. Integers keep their type, and floats become uint16."""
        if pixels.dtype.kind == "f":
            if self.transfer == ColorTrc.LINEAR:
                return self._display(pixels, float(pixels.max()), np.dtype(np.uint16))
            pixels = quantise(pixels, np.dtype(np.uint16))
        if self.profile:
            return apply_profile(pixels, self.profile)
        if not self.conversion:
            return pixels
        light = _light_of_levels(self.transfer, np.iinfo(pixels.dtype).max)[pixels]
        if (
            self.transfer == ColorTrc.ARIB_STD_B67
        ):  # HLG holds the scene's light, to which a display adds gamma
            light *= (light @ _LUMINANCE)[..., None] ** 0.2
        peak = _HDR_PEAKS.get(self.transfer, _REFERENCE_WHITE) / _REFERENCE_WHITE
        light *= peak
        return self._display(light, peak, pixels.dtype)

    def _display(self, light: np.ndarray, peak: float, dtype: np.dtype) -> np.ndarray:
        """Return the sRGB levels for float32 `light`, in which white is 1 and nothing exceeds `peak`."""
        if self.gamut != SRGB_GAMUT:
            light = light @ _to_srgb_primaries(self.gamut)
        light = light.clip(min=0)
        if peak > 1:
            frame = av.VideoFrame.from_ndarray(light, "gbrpf32le")
            light = apply_filter(frame, "tonemap", f"mobius:param={_KNEE}:peak={peak}:desat=0").to_ndarray()
        root = light ** (1 / _VIDEO_GAMMA)
        if self.transfer in _SRGB_CURVES:
            return quantise(np.where(light <= 0.0031308, 12.92 * light, 1.055 * root - 0.055), dtype)
        return quantise(root, dtype)


def color_tags_of(picture: Picture, label: object) -> ColorTags | None:
    """The tags that describe a picture's stored values, or None if it is SDR sRGB or has an ICC profile."""
    colours = Colours.of(picture, label)
    if colours.conversion not in TAGGED_CONVERSIONS:
        return None
    numbers = (number for number, gamut in _WIDE_GAMUTS.items() if gamut == colours.gamut)
    transfer = ColorTrc.BT709 if colours.transfer == ColorTrc.UNSPECIFIED else colours.transfer
    return ColorTags(int(next(numbers, ColorPrimaries.BT709)), int(transfer), picture.gamut)


def frames_to_srgb(frames: torch.Tensor, tags: ColorTags) -> torch.Tensor:
    """Convert `[3 or 4, T, H, W]` whose values were kept, as reading would have. Alpha stays as it is."""
    frames = frames.float().cpu()
    if not frames.isfinite().all():  # for the writer to report
        return frames
    pictures = ((frames[:3] + 1) / 2).permute(1, 2, 3, 0).contiguous().numpy()
    return torch.cat([to_tensor([Colours.tagged(tags).to_srgb(each) for each in pictures]), frames[3:]])


def is_float(frame: av.VideoFrame) -> bool:
    return "f16" in frame.format.name or "f32" in frame.format.name


def quantise(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round values from 0 to 1 to the levels of an unsigned type, and clip the others."""
    return (values.clip(0, 1) * np.iinfo(dtype).max).round().astype(dtype, order="C")


def srgb_to_light(signal: np.ndarray) -> np.ndarray:
    """Undo sRGB's curve, on floats from 0 to 1."""
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def assumed_matrix(frame: av.VideoFrame) -> int | None:
    """Return the matrix that players assume for an untagged frame, unless it is FFmpeg's default, BT.601."""
    has_chroma = not frame.format.is_rgb and len(frame.format.components) >= 3
    if frame.colorspace != UNSPECIFIED_MATRIX or not has_chroma or frame.format.name.startswith("xyz"):
        return None
    if frame.color_primaries == ColorPrimaries.BT2020 or frame.color_trc in _HDR_PEAKS:
        return BT2020_MATRIX
    return BT709_MATRIX if frame.width >= 1280 or frame.height > 576 else None


def make_profile(gamut: Gamut, gamma: float) -> bytes:
    """Return the ICC profile of an RGB space whose light is its values to the power of `gamma`."""
    white, *primaries = ((x, y, 1.0) for x, y in zip(gamut[::2], gamut[1::2], strict=True))
    return imagecodecs.cms_profile("rgb", whitepoint=white, primaries=sum(primaries, ()), gamma=gamma)


def profile_space(profile: bytes) -> str | None:
    """Return "rgb", "gray" or "cmyk" for an ICC profile of one of these."""
    return _PROFILE_SPACES.get(profile[16:20])


def apply_profile(pixels: np.ndarray, profile: bytes) -> np.ndarray:
    """Convert integer `[H, W, channels]` from an ICC profile to sRGB, `[H, W, 3]`."""
    space = profile_space(profile)
    return imagecodecs.cms_transform(
        np.ascontiguousarray(pixels[..., 0] if space == "gray" else pixels),
        profile,
        _SRGB_PROFILE,
        colorspace=space,
        outcolorspace="rgb",
        # Little CMS's shortcuts are too coarse for 16 bits, and for dark greys.
        flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE if pixels.dtype == np.uint16 or space == "gray" else 0,
    )


@lru_cache(maxsize=16)
def _changes_colours(profile: bytes) -> bool:
    """Whether a profile differs from sRGB. One that is broken or not for RGB is ignored, as in browsers."""
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    match profile_space(profile):
        case "rgb":
            probe = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
        case "gray":
            probe = np.stack([levels] * 3, axis=-1)[None]
        case _:
            return False
    try:
        return np.abs(apply_profile(probe, profile).astype(int) - probe).max() > _SRGB_TOLERANCE
    except imagecodecs.CmsError:
        return False


@cache
def _to_srgb_primaries(gamut: Gamut) -> np.ndarray:
    """The matrix `[3, 3]` whose rows are the gamut's primaries in linear sRGB."""
    source, target = make_profile(gamut, 1.0), make_profile(SRGB_GAMUT, 1.0)
    primaries = np.eye(3, dtype=np.float32)[None]
    return imagecodecs.cms_transform(primaries, source, target, colorspace="rgb", outcolorspace="rgb")[0]


@cache
def _light_of_levels(transfer: int, top: int) -> np.ndarray:
    """The light of each level from 0 to `top`, as a share of the last one's. PQ and HLG are BT.2100's."""
    signal = np.linspace(0, 1, top + 1)
    match transfer:
        case ColorTrc.SMPTE2084:
            power = signal ** (32 / 2523)
            light = ((power - 107 / 128).clip(min=0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
        case ColorTrc.ARIB_STD_B67:
            a = 0.17883277
            b = 1 - 4 * a
            c = 0.5 - a * math.log(4 * a)
            light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
        case ColorTrc.IEC61966_2_1:
            light = srgb_to_light(signal)
        case ColorTrc.LINEAR:
            light = signal
        case _:
            light = signal**_VIDEO_GAMMA
    return light.astype(np.float32)
