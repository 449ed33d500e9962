"""Writing a stream of tensors as a video or an image, in the format that its suffix names."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self

import av
import numpy as np
import torch
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import Image

from sgm.data.video.audio import open_audio
from sgm.data.video.colours import BT709_MATRIX
from sgm.data.video.frames import (
    STAMP_ROUNDING,
    Rate,
    Size,
    check_frame_size,
    parse_rate,
    to_pixels,
)
from sgm.data.video.rgb import EXACT_BICUBIC
from sgm.errors import UserError
from sgm.io.archives import FilePath, as_file_path
from sgm.io.files import PathLike, atomic_output
from sgm.io.transfers import download
from sgm.io.write_queue import WriteQueue

_CHUNKS_BEHIND = 2


@dataclass(frozen=True)
class Container:
    """A video file format: FFmpeg's muxer for it, and how it stores audio."""

    muxer: str
    copied_audio: tuple[str, ...]  # audio codecs that are copied without re-encoding
    audio_encoder: str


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

_RGB_MATRIX = 0  # by H.273's numbers


class VideoWriter:
    """Writes a video in chunks. Use it in a `with` block: the file appears only if that ends without error.

    Args:
        path: The output. Its suffix picks the format, and an image's suffix takes one frame.
        fps: The frame rate.
        timestamps: Each frame's time in seconds, for a variable rate. The sequence may grow during the
            writing, and frames beyond its end follow at `fps`.
        pixel_aspect: A pixel's width over its height.
        audio_from: A video whose audio tracks are kept.
        lossless: Store the 8-bit RGB values exactly.
        audio_start: The time in `audio_from`, in seconds, that goes with the first frame.

    Example:
        >>> z = torch.randn(1, 4, 3, 2, 3)
        >>> with VideoWriter("out.mp4", fps=24) as writer, torch.no_grad():
        ...     for frames in vae.decode_stream(z.split(2, dim=2)):
        ...         writer.write(frames[0])
        >>> read_video("out.mp4")[0].shape
        torch.Size([3, 9, 16, 24])
    """

    def __init__(
        self,
        path: PathLike,
        fps: Rate,
        timestamps: Sequence[float] | None = None,
        pixel_aspect: Fraction | int = 1,
        audio_from: PathLike | None = None,
        lossless: bool = False,
        audio_start: float = 0.0,
    ) -> None:
        self.path = Path(path)
        self._is_image = self.path.suffix.lower() in IMAGE_OPTIONS
        self._fps = parse_rate(fps)
        self._timestamps = () if timestamps is None else timestamps
        self._pixel_aspect = Fraction(pixel_aspect).limit_denominator(65535)
        check_format(self.path, lossless, self._pixel_aspect)
        self._audio_from = None if audio_from is None else (as_file_path(audio_from), audio_start)
        self._lossless = lossless
        self._count = 0
        self._is_finished = False
        self._size: tuple[int, ...] | None = None
        self._encoder: VideoEncoder | None = None

    def write(self, frames: torch.Tensor) -> None:
        """Append frames, `[3, t, H, W]` in [-1, 1], of any float type and on any device.

        A thread encodes them, so an error such as a NaN is raised by a later call or at the block's end.
        """
        self._check(frames)
        times = [self._time(self._count + offset) for offset in range(frames.shape[1])]
        wait_for_frames = download(to_pixels(frames), frames.isfinite().all(dim=(0, 2, 3)))
        self._submit(partial(self._encode, wait_for_frames, self._count, times))
        self._count += len(times)

    def finish(self) -> Path:
        """End the video, and return the hidden file that becomes `path` when the block ends."""
        if not self._count:
            raise UserError(f"There are no frames to write to {self.path}. Check the input.")
        if not self._is_finished:
            self._is_finished = True
            self._submit(self._finish)
        self._queue.wait()
        return self._partial

    def __enter__(self) -> Self:
        self._session = self._writing()
        self._session.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._session.__exit__(kind, error, traceback)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with atomic_output(self.path) as self._partial:
            self._partial.touch()  # a folder that cannot be written fails now, not after the model has run
            self._queue = WriteQueue("video-writer", _CHUNKS_BEHIND)
            try:
                yield
                self.finish()
            finally:
                self._queue.close(cancel=True)
                if self._encoder:
                    with suppress(av.FFmpegError):  # the first error is the one to report
                        self._encoder.close()

    def _check(self, frames: torch.Tensor) -> None:
        assert not self._is_finished, "frames after `finish`"
        if (
            frames.ndim != 4
            or frames.shape[0] != 3
            or 0 in frames.shape[2:]
            or not frames.is_floating_point()
        ):
            raise UserError(
                f"Frames for {self.path} must be floats of shape [3, T, H, W], "
                f"not {frames.dtype} of shape {list(frames.shape)}."
            )
        size = tuple(frames.shape[2:])
        check_frame_size(size[0], size[1], self.path)
        self._size = self._size or size
        if size != self._size:
            raise UserError(
                f"Frames for {self.path} changed size from {self._size} to {size}. Keep one size."
            )
        if self._is_image and self._count + frames.shape[1] > 1:
            raise UserError(f"{self.path} is an image and holds only one frame. Name it .mp4 for a video.")

    def _time(self, index: int) -> float | None:
        if not (known := len(self._timestamps)):
            return None
        nearest = min(index, known - 1)
        return float(self._timestamps[nearest] - self._timestamps[0] + (index - nearest) / self._fps)

    def _submit(self, step: Callable[[], None]) -> None:
        def explained() -> None:
            try:
                step()
            except (UserError, OSError):  # atomic_output explains the disk's errors
                raise
            except Exception as error:
                cause = getattr(error, "strerror", error)
                raise UserError(
                    f"Cannot encode {self.path} at size {self._size}: {cause}. Try another suffix."
                ) from error

        self._queue.submit(explained)

    def _encode(
        self, wait_for_frames: Callable[[], list[torch.Tensor]], first: int, times: list[float | None]
    ) -> None:
        pixels, finite = wait_for_frames()
        if not finite.all():
            raise UserError(
                f"Frame {first + finite.tolist().index(False)} for {self.path} holds non-finite values (NaN "
                "or infinity), so nothing was written. Check the latents and weights; if float16 overflowed, "
                "use bfloat16 or float32."
            )
        for picture, time in zip(pixels.numpy(), times, strict=True):
            if self._is_image:
                _save_image(self._partial, picture)
                continue
            self._encoder = self._encoder or VideoEncoder(
                self._partial,
                picture.shape[:2],
                self._fps,
                self._pixel_aspect,
                self._audio_from,
                self._lossless,
            )
            self._encoder.encode(picture, time)

    def _finish(self) -> None:
        if self._encoder:
            self._encoder.finish()
            self._encoder.close()


def write_video(path: PathLike, frames: torch.Tensor, fps: Rate, *, lossless: bool = False) -> None:
    """Write a whole video: the inverse of `read_video`. The other arguments are those of `VideoWriter`.

    Args:
        frames: `[3, T, H, W]` in [-1, 1]. Values outside that range are clipped.

    Example:
        >>> frames, fps = read_video("in.mp4")
        >>> write_video("out.mkv", frames, fps, lossless=True)
        >>> torch.equal(read_video("out.mkv")[0], frames)
        True
    """
    with VideoWriter(path, fps, lossless=lossless) as writer:
        writer.write(frames)


def check_format(path: Path, lossless: bool, pixel_aspect: Fraction) -> None:
    """Raise `UserError` unless the suffix of `path` names a format that supports these options."""
    suffix = path.suffix.lower()
    if suffix not in CONTAINERS and suffix not in IMAGE_OPTIONS:
        raise UserError(
            f"Cannot tell a format from the name {path}. End it in one of {' '.join(CONTAINERS)}, "
            f"or for one frame {' '.join(IMAGE_OPTIONS)}."
        )
    if lossless and IMAGE_OPTIONS.get(suffix) is _JPEG:
        raise UserError(f"{path} cannot be lossless, because JPEG is not. Name it .png.")
    # Viewers show an image's pixels square. In WebM only the container holds it, and PyAV cannot set that.
    if pixel_aspect != 1 and (suffix == ".webm" or suffix in IMAGE_OPTIONS):
        raise UserError(
            f"{path} cannot keep the source's pixel aspect of {pixel_aspect}. Name it .mp4, or read the "
            "source at a size, which makes its pixels square."
        )


def _save_image(path: Path, pixels: np.ndarray) -> None:
    # Encode in memory: when it writes to a file, Pillow does not notice a short write.
    encoded = io.BytesIO()
    suffix = path.suffix.lower()
    Image.fromarray(pixels).save(encoded, Image.registered_extensions()[suffix], **IMAGE_OPTIONS[suffix])
    path.write_bytes(encoded.getvalue())


class VideoEncoder:
    """Encodes frames of `size` into one file, and interleaves the audio of a file from a time on."""

    def __init__(
        self,
        path: Path,
        size: Size,
        fps: Fraction,
        pixel_aspect: Fraction,
        audio_from: tuple[FilePath, float] | None,
        lossless: bool,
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

        codec, pixel_format, codec_options = _choose_codec(container, height, width, lossless)
        stream = self._output.add_stream(codec, fps, codec_options, time_base=Fraction(1, self._clock))
        assert isinstance(stream, av.VideoStream)
        self._stream = stream
        context = stream.codec_context
        context.height, context.width = height, width
        context.pix_fmt = pixel_format
        context.sample_aspect_ratio = pixel_aspect
        context.colorspace = _RGB_MATRIX if lossless else BT709_MATRIX
        context.color_range = ColorRange.JPEG if lossless else ColorRange.MPEG
        context.color_primaries, context.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        context.max_b_frames = 0  # with them, MP4 misstates the length of a variable-rate video
        self._lossless = lossless
        self._audio = audio_from and open_audio(
            *audio_from, self._output, container.copied_audio, container.audio_encoder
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


def _choose_codec(
    container: Container, height: int, width: int, lossless: bool
) -> tuple[str, str, dict[str, str]]:
    """Return the encoder's name, its pixel format and its options."""
    if container.muxer == "webm":
        speed = {"cpu-used": "4", "row-mt": "1"}
        if lossless:
            return "libvpx-vp9", "gbrp", {"lossless": "1", **speed}
        return "libvpx-vp9", "yuv420p", {"crf": "15", **speed}
    if lossless:
        return "libx264rgb", "rgb24", {"qp": "0", "preset": "veryfast"}
    # Browsers want 4:2:0, which H.264 has only at even sizes.
    return "libx264", "yuv444p" if height % 2 or width % 2 else "yuv420p", {"crf": "14", "preset": "faster"}
