"""Encoding pictures, `[H, W, 3 or 4]`, as a video or as images.

A picture is uint8 for a depth of 8 bits. Otherwise it is float32, in which 0 is black and 1 is white.
"""

import io
import math
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import Image

from sgm.data.video.audio import open_audio
from sgm.data.video.colours import BT709_MATRIX, BT2020_MATRIX, SRGB_GAMUT, Colours, srgb_to_light
from sgm.data.video.formats import CONTAINERS, Encoding
from sgm.data.video.frames import STAMP_ROUNDING, ColorTags, Size
from sgm.data.video.headers import with_exr_gamut
from sgm.data.video.rgb import EXACT_BICUBIC, swscale_white
from sgm.io.archives import FilePath

_RGB_MATRIX = 0  # by H.273's numbers
_SDR_VIDEO = ColorTags(ColorPrimaries.BT709, ColorTrc.BT709)
_LARGEST_HALF = 65504


def encode_image(picture: np.ndarray, encoding: Encoding) -> bytes:
    """Return an image file's content."""
    codec = encoding.codec
    if codec.encoder is None:
        encoded = io.BytesIO()  # when it writes to a file, Pillow does not notice a short write
        Image.fromarray(picture).save(encoded, codec.name, **codec.options)
        return encoded.getvalue()
    if codec.is_linear:
        return _encode_exr(picture, encoding)
    frame = _to_frame(picture, encoding.pixel_format, encoding, VideoReformatter())
    return _encode_alone(frame, codec.encoder, codec.options, encoding.color_tags)


def _encode_exr(picture: np.ndarray, encoding: Encoding) -> bytes:
    colour, alpha = picture[..., :3], picture[..., 3:].clip(0, 1)
    light = colour if encoding.color_tags else srgb_to_light(colour.clip(0, 1))
    if alpha.size:  # OpenEXR's colours are multiplied by their alpha
        light = np.concatenate([light * alpha, alpha], axis=-1)
    is_half = encoding.bit_depth == 16
    if is_half:  # FFmpeg would round down
        light = light.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16)
    frame = av.VideoFrame.from_ndarray(light.astype(np.float32), encoding.pixel_format)
    data = _encode_alone(frame, "exr", encoding.codec.options | {"format": "half" if is_half else "float"})
    gamut = Colours.tagged(encoding.color_tags).gamut if encoding.color_tags else SRGB_GAMUT
    return data if gamut == SRGB_GAMUT else with_exr_gamut(data, gamut)


def _encode_alone(frame: av.VideoFrame, encoder: str, options: dict, tags: ColorTags | None = None) -> bytes:
    context = av.CodecContext.create(encoder, "w")
    assert isinstance(context, av.VideoCodecContext)
    context.height, context.width = frame.height, frame.width
    context.pix_fmt = frame.format.name
    context.sample_aspect_ratio = Fraction(1)
    context.options = dict(options)
    context.thread_count = 1
    if tags:
        _tag(context, tags, is_rgb=True)
        _tag(frame, tags, is_rgb=True)
    return b"".join(bytes(packet) for packet in (*context.encode(frame), *context.encode(None)))


def _to_frame(
    picture: np.ndarray, pixel_format: str, encoding: Encoding, reformatter: VideoReformatter
) -> av.VideoFrame:
    """Round a picture to the levels of an integer pixel format."""
    has_alpha = picture.shape[2] == 4
    is_rgb = av.VideoFormat(pixel_format).is_rgb
    if picture.dtype == np.uint8:
        frame = av.VideoFrame.from_ndarray(picture, "rgba" if has_alpha else "rgb24")
    elif is_rgb:  # not through swscale, which would drop the low bits without rounding
        frame = av.VideoFrame.from_ndarray(_levels(picture, 2**encoding.bit_depth - 1), pixel_format)
    else:  # limited range is 8-bit video's at any depth, and alpha has the full range
        whites = np.array(3 * [swscale_white(8)] + [swscale_white(encoding.bit_depth)], np.float32)
        levels = _levels(picture, whites[: picture.shape[2]])
        frame = av.VideoFrame.from_ndarray(levels, "rgba64le" if has_alpha else "rgb48le")
    is_bt2020 = _matrix(encoding.color_tags or _SDR_VIDEO, is_rgb) == BT2020_MATRIX
    return reformatter.reformat(
        frame,
        format=pixel_format,
        dst_colorspace=None if is_rgb else Colorspace.BT2020 if is_bt2020 else Colorspace.ITU709,
        dst_color_range=ColorRange.JPEG if is_rgb else ColorRange.MPEG,
        interpolation=EXACT_BICUBIC,
        threads=1,
    )


def _levels(picture: np.ndarray, white: int | np.ndarray) -> np.ndarray:
    return (picture.clip(0, 1) * white).round().astype(np.uint16)


def _matrix(tags: ColorTags, is_rgb: bool) -> int:
    if is_rgb:
        return _RGB_MATRIX
    return BT2020_MATRIX if tags.primaries == ColorPrimaries.BT2020 else BT709_MATRIX


def _tag(target: av.VideoCodecContext | av.VideoFrame, tags: ColorTags, is_rgb: bool) -> None:
    target.colorspace = _matrix(tags, is_rgb)
    target.color_range = ColorRange.JPEG if is_rgb else ColorRange.MPEG
    target.color_primaries = tags.primaries
    target.color_trc = tags.transfer


class VideoEncoder:
    """Encodes frames of `size` into one file, and interleaves the audio of a file from a time on."""

    def __init__(
        self,
        path: Path,
        size: Size,
        fps: Fraction,
        pixel_aspect: Fraction,
        audio_from: tuple[FilePath, float] | None,
        encoding: Encoding,
    ) -> None:
        container = CONTAINERS[path.suffix.lower()]
        height, width = size
        # With its index first, an MP4 plays while it downloads.
        options = {"movflags": "+faststart"} if container.muxer in ("mp4", "mov") else {}
        self._output = av.open(str(path.absolute()), "w", container.muxer, container_options=options)
        self._fps = fps
        # A time base in which this rate and all the usual ones are exact, unless that is too fine for MP4.
        clock = math.lcm(fps.numerator, 90_000)
        self._clock = clock if clock <= 1_000_000 else 90_000
        self._count = 0
        self._pts = 0
        self._duration = round(self._clock / fps)
        self._reformatter = VideoReformatter()

        codec = encoding.codec
        assert codec.encoder is not None
        stream = self._output.add_stream(
            codec.encoder, fps, dict(codec.options), time_base=Fraction(1, self._clock)
        )
        assert isinstance(stream, av.VideoStream)
        self._stream = stream
        context = stream.codec_context
        context.height, context.width = height, width
        self._encoding = encoding
        self._pixel_format = encoding.pixel_format
        if height % 2 or width % 2:
            self._pixel_format = encoding.pixel_format.replace("420", codec.at_odd_sizes)
        context.pix_fmt = self._pixel_format
        context.sample_aspect_ratio = pixel_aspect
        self._tags = encoding.color_tags or _SDR_VIDEO
        _tag(context, self._tags, codec.is_lossless)
        if codec.name == "hevc" and container.muxer != "matroska":
            context.codec_tag = "hvc1"  # Apple's players take no other
        context.max_b_frames = 0  # with them, MP4 misstates the length of a variable-rate video
        self._audio = audio_from and open_audio(
            *audio_from, self._output, container.copied_audio, container.audio_encoder
        )

    def encode(self, picture: np.ndarray, time: float | None) -> None:
        """Add a picture at `time`, or else at the frame rate's next tick."""
        frame = _to_frame(picture, self._pixel_format, self._encoding, self._reformatter)
        _tag(frame, self._tags, self._encoding.codec.is_lossless)  # ProRes takes them from each frame
        tick = self._count / self._fps
        pts = round(self._clock * (tick if time is None or abs(time - tick) <= STAMP_ROUNDING else time))
        if self._count:
            self._duration = max(1, pts - self._pts)
            pts = self._pts + self._duration
        self._count += 1
        self._pts = pts
        frame.pts = pts
        frame.time_base = Fraction(1, self._clock)
        self._mux(frame)

    def finish(self) -> None:
        """Flush the encoder and write the remaining audio."""
        self._mux(None)
        if self._audio:
            self._audio.finish((self._pts + self._duration) / self._clock)

    def close(self) -> None:
        if self._audio:
            self._audio.close()
        self._output.close()

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            if self._audio:
                self._audio.write_until((packet.pts or 0) / self._clock)
            packet.duration = self._duration  # only the last one counts: the others last until the next
            self._output.mux(packet)
