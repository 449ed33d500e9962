"""Pixels into a file, in the format that its suffix names."""

import io
import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import Image

from sgm.data.video.pictures import EXACT_BICUBIC, Size
from sgm.data.video.sound import open_sound
from sgm.data.video.timing import STAMP_ROUNDING
from sgm.errors import UserError


@dataclass(frozen=True)
class Container:
    muxer: str
    kept_sound: tuple[str, ...]  # codecs that are copied as they are
    sound_encoder: str


_MP4 = Container("mp4", ("aac", "mp3"), "aac")
CONTAINERS = {
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": Container("mov", ("aac", "mp3", "alac", "pcm_s16le", "pcm_s24le"), "aac"),
    ".mkv": Container(
        "matroska", ("aac", "mp3", "opus", "vorbis", "flac", "ac3", "pcm_s16le", "pcm_s24le"), "aac"
    ),
    ".webm": Container("webm", ("opus", "vorbis"), "libopus"),
}
_JPEG = {"quality": 95, "subsampling": 0}
IMAGE_OPTIONS: dict[str, dict] = {
    ".png": {},
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": {"lossless": True},
    ".bmp": {},
    ".tif": {},
    ".tiff": {},
}

_BT709_MATRIX, _RGB_MATRIX = 1, 0  # FFmpeg's AVColorSpace


def check_format(path: Path, lossless: bool, pixel_aspect: Fraction) -> None:
    suffix = path.suffix.lower()
    if suffix not in CONTAINERS and suffix not in IMAGE_OPTIONS:
        raise UserError(
            f"Cannot tell a format from the name {path}. End it in one of {' '.join(CONTAINERS)}, "
            f"or for one frame {' '.join(IMAGE_OPTIONS)}."
        )
    if lossless and IMAGE_OPTIONS.get(suffix) is _JPEG:
        raise UserError(f"{path} cannot be lossless, because JPEG is not. Name it .png.")
    if suffix == ".webm" and pixel_aspect != 1:  # only the container could hold it, and PyAV cannot set that
        raise UserError(f"{path} cannot keep the source's pixel aspect of {pixel_aspect}. Name it .mp4.")


def save_image(path: Path, pixels: np.ndarray) -> None:
    # Given a file, Pillow takes a write that the disk cut short for a whole one.
    encoded, suffix = io.BytesIO(), path.suffix.lower()
    Image.fromarray(pixels).save(encoded, Image.registered_extensions()[suffix], **IMAGE_OPTIONS[suffix])
    path.write_bytes(encoded.getvalue())


class VideoEncoder:
    def __init__(
        self,
        path: Path,
        size: Size,
        fps: Fraction,
        pixel_aspect: Fraction,
        audio_from: Path | None,
        lossless: bool,
    ) -> None:
        container = CONTAINERS[path.suffix.lower()]
        height, width = size
        # With its index first, an MP4 plays while it downloads.
        options = {"movflags": "+faststart"} if container.muxer in ("mp4", "mov") else {}
        self._output = av.open(str(path.absolute()), "w", container.muxer, container_options=options)
        self._fps = fps
        # A clock on which this rate and all the usual ones tick exactly, if it is coarse enough for MP4.
        clock = math.lcm(fps.numerator, 90_000)
        self._clock = clock if clock <= 1_000_000 else 90_000
        self._count, self._stamp, self._gap = 0, 0, round(self._clock / fps)
        self._reformatter = VideoReformatter()

        codec, pixel_format, codec_options = _choose_codec(container, height, width, lossless)
        stream = self._output.add_stream(codec, fps, codec_options, time_base=Fraction(1, self._clock))
        assert isinstance(stream, av.VideoStream)
        self._stream, context = stream, stream.codec_context
        context.height, context.width, context.pix_fmt = height, width, pixel_format
        context.sample_aspect_ratio = pixel_aspect
        context.colorspace = _RGB_MATRIX if lossless else _BT709_MATRIX
        context.color_range = ColorRange.JPEG if lossless else ColorRange.MPEG
        context.color_primaries, context.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        context.max_b_frames = 0  # with them, MP4 misstates the length of a variable-rate video
        self._lossless = lossless
        self._sound = audio_from and open_sound(
            audio_from, self._output, container.kept_sound, container.sound_encoder
        )

    def encode(self, pixels: np.ndarray, time: float | None) -> None:
        """Add a uint8 `[H, W, 3]` frame at `time`, or else at the frame rate's next tick."""
        frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            format=self._stream.codec_context.pix_fmt,
            dst_colorspace=None if self._lossless else Colorspace.ITU709,
            dst_color_range=self._stream.codec_context.color_range,
            interpolation=EXACT_BICUBIC,
            threads=1,
        )
        tick = self._count / self._fps
        stamp = round(self._clock * (tick if time is None or abs(time - tick) <= STAMP_ROUNDING else time))
        if self._count:
            self._gap = max(1, stamp - self._stamp)
            stamp = self._stamp + self._gap
        self._count, self._stamp = self._count + 1, stamp
        frame.pts, frame.time_base = stamp, Fraction(1, self._clock)
        self._mux(frame)

    def finish(self) -> None:
        self._mux(None)
        if self._sound:
            self._sound.finish((self._stamp + self._gap) / self._clock)

    def close(self) -> None:
        if self._sound:
            self._sound.close()
        self._output.close()

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            if self._sound:
                self._sound.write_until((packet.pts or 0) / self._clock)
            packet.duration = self._gap  # only the last one counts: the others last until the next
            self._output.mux(packet)


def _choose_codec(
    container: Container, height: int, width: int, lossless: bool
) -> tuple[str, str, dict[str, str]]:
    """The encoder, its pixel format and its options."""
    if container.muxer == "webm":
        speed = {"cpu-used": "4", "row-mt": "1"}
        if lossless:
            return "libvpx-vp9", "gbrp", {"lossless": "1", **speed}
        return "libvpx-vp9", "yuv420p", {"crf": "15", **speed}
    if lossless:
        return "libx264rgb", "rgb24", {"qp": "0", "preset": "veryfast"}
    # Browsers want 4:2:0, which H.264 has only at even sizes.
    return "libx264", "yuv444p" if height % 2 or width % 2 else "yuv420p", {"crf": "14", "preset": "faster"}
