"""Decoded frames with their times, from a video file, a still image or a folder of numbered frames."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorTrc

from sgm.data.discovery import numbered_frames
from sgm.data.pictures import MAX_PIXELS, SIZE_LIMIT, Orientation, check_frame_size, without_colour_profile
from sgm.data.timing import Timed
from sgm.data.truncation import is_cut_short
from sgm.errors import UserError
from sgm.files import check_input

logger = logging.getLogger(__name__)

DEFAULT_FPS = Fraction(25)  # for images, which have none; FFmpeg's choice too
_HDR_TRANSFERS = {int(ColorTrc.SMPTE2084): "PQ", int(ColorTrc.ARIB_STD_B67): "HLG"}
_LONGEST_BROADCAST_GAP = 10.0  # seconds; in MPEG-TS a longer one is a splice, not a pause
_COPY_AGAIN = "Download or copy it again."
# PyAV 18 must be told to accept tags that are not UTF-8. PyAV 19 always does, and has no such argument.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}

Picture = tuple[av.VideoFrame, Orientation]


@dataclass(frozen=True)
class VideoInfo:
    """A video as displayed. `frames` is the header's estimate, which may be wrong or missing."""

    height: int
    width: int
    fps: Fraction
    frames: int | None
    pixel_aspect: Fraction = Fraction(1)
    has_audio: bool = False


class Source(ABC):
    """An open video. Times are seconds from its first frame."""

    info: VideoInfo
    deep: bool  # more than 8 bits a channel
    spliced = False  # its clock was seen to jump, so times after a seek differ from times read in order

    @abstractmethod
    def frames(self, start: float = 0.0) -> Iterator[Timed[Picture]]:
        """Frames to the end, from one at or before `start`. A new call ends the use of the last."""

    @abstractmethod
    def duration(self) -> float:
        """An estimate of the length, made without decoding."""

    @abstractmethod
    def close(self) -> None: ...


def open_source(path: Path, fps: Fraction | None = None) -> Source:
    """`fps` is the rate to assume for a folder of frames."""
    return FrameFolder(path, fps or DEFAULT_FPS) if path.is_dir() else VideoFile(path)


def open_container(path: Path) -> InputContainer:
    # An absolute path is never taken for a URL, and without patterns "%d" is just part of a name.
    options = {"pattern_type": "none", "max_pixels": str(MAX_PIXELS)}
    return av.open(str(path.absolute()), options=options, **_ANY_METADATA)


class VideoFile(Source):
    def __init__(self, path: Path) -> None:
        check_input(path)
        self._path = path
        self._open()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            decoded = self._decode()
            first = next(decoded, None)
            if first is None:
                raise UserError(f"{path} has no frame that can be decoded. {_COPY_AGAIN}")
            self._describe(first)
            on_failure.pop_all()
        self._from_start: Iterator[av.VideoFrame] | None = itertools.chain([first], decoded)

    def frames(self, start: float = 0.0) -> Iterator[Timed[Picture]]:
        from_start, self._from_start = self._from_start, None
        # Without an index, or in an open group of pictures, a seek can land late: then aim earlier.
        target, margin = start, 1.0
        while target > 0 and self._seekable:
            from_start = None
            frames = self._seek(target)
            first = next(frames, None)
            if first is not None and first.start <= start:
                return itertools.chain([first], frames)
            target, margin = start - margin, 2 * margin
        if from_start is None:
            self.close()
            self._open()
            from_start = self._decode()
        return self._timed(from_start)

    def duration(self) -> float:
        if self.info.frames and (stated := self._stated_duration()):
            return stated
        with self._explained(), open_container(self._path) as container:
            packets = sum(
                packet.size > 0 for packet in container.demux(container.streams[self._stream.index])
            )
        return float(packets / self.info.fps)

    def close(self) -> None:
        self._container.close()

    def _open(self) -> None:
        cut_short = is_cut_short(self._path)
        try:
            self._container = open_container(self._path)
        except av.FFmpegError as error:
            if cut_short:
                raise UserError(f"{self._path} is cut short and has no index. {_COPY_AGAIN}") from error
            raise UserError(
                f"{self._path} is not a video, or its header or index is missing or damaged "
                f"({error.strerror}). {_COPY_AGAIN}"
            ) from error
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if cut_short:
                count = max((stream.frames for stream in self._container.streams.video), default=0)
                promise = f"the {count} frames that its header promises"
                end = promise if count and self._container.format.name != "gif" else "its last frame"
                raise UserError(f"{self._path} is cut short: it ends before {end}. {_COPY_AGAIN}")
            self._stream = self._choose_stream()
            self._prepare_decoder()
            on_failure.pop_all()

    def _choose_stream(self) -> av.VideoStream:
        streams = [s for s in self._container.streams.video if not s.disposition & Disposition.attached_pic]
        if not streams:
            content = ", only sound" if self._container.streams.audio else ""
            raise UserError(f"{self._path} has no video stream{content}. Choose a file with a picture.")
        best = self._container.streams.best("video")
        return next((stream for stream in streams if stream is best), streams[0])

    def _prepare_decoder(self) -> None:
        decoder = self._stream.codec_context
        if decoder is None:
            raise UserError(f"{self._path} uses a codec that FFmpeg cannot decode. Convert it to H.264.")
        if not decoder.width:  # FFmpeg forgets a size that is above max_pixels
            raise UserError(
                f"{self._path} is damaged or cut short, of a kind that FFmpeg cannot decode, or its frames "
                f"are above {SIZE_LIMIT}. Copy it again, convert it, or scale it down."
            )
        check_frame_size(decoder.height, decoder.width, self._path)
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        if decoder.name == "mjpeg":  # it would fill in the missing part of a picture without a word
            decoder.options["err_detect"] = "explode"
        decoder.thread_count = 1  # threaded decoders do not report all damage

    def _describe(self, first: av.VideoFrame) -> None:
        stream, container = self._stream, self._container
        check_frame_size(first.height, first.width, self._path)
        is_png = stream.codec_context.name in ("png", "apng")
        self._orientation = Orientation.of(without_colour_profile(first) if is_png else first, self._path)
        stamp = self._stamp(first)
        self._origin = stamp or 0.0
        # When the first frame is shown, on the sound's clock. AVI's stamps run late by the decoder's delay.
        self.start_time = 0.0 if container.format.name == "avi" else self._origin
        # A GIF frame is painted over the ones before it.
        self._seekable = stamp is not None and container.format.name != "gif"
        self.deep = any(component.bits > 8 for component in first.format.components)
        # Where a header has no rate, FFmpeg may offer the clock's instead.
        length = first.duration * _fraction(stream.time_base)
        rates = _fraction(stream.average_rate), _fraction(stream.guessed_rate), length and 1 / length
        fps = next((rate for rate in rates if rate and rate < 1000), DEFAULT_FPS)
        aspect = _fraction(stream.sample_aspect_ratio) or Fraction(1)
        frames = stream.frames or round(self._stated_duration() * fps)
        self.info = VideoInfo(
            *self._orientation.size(first.height, first.width),
            fps=fps,
            # A header written to a pipe can hold any number, but no frame takes less than a byte.
            frames=frames if 0 < frames < self._path.stat().st_size else None,
            pixel_aspect=1 / aspect if self._orientation.transpose else aspect,
            has_audio=bool(container.streams.audio),
        )
        if first.color_trc in _HDR_TRANSFERS:
            _warn_of_hdr(self._path, _HDR_TRANSFERS[first.color_trc])

    def _stated_duration(self) -> float:
        if self._stream.duration and self._stream.time_base:
            return float(self._stream.duration * self._stream.time_base)
        return (self._container.duration or 0) / av.time_base

    def _seek(self, time: float) -> Iterator[Timed[Picture]]:
        try:
            self._container.seek(
                int((self._origin + time) / (self._stream.time_base or 1)), stream=self._stream
            )
        except av.FFmpegError:
            return iter(())
        return self._timed(self._decode())

    def _decode(self) -> Iterator[av.VideoFrame]:
        with self._explained():
            # Packets ahead of the first key frame refer to pictures that we do not have.
            packets = itertools.dropwhile(lambda p: not p.is_keyframe, self._container.demux(self._stream))
            for packet in packets:
                if packet.size == 0 and packet.dts is not None:  # a dropped frame; it would end the decoder
                    continue
                for frame in self._stream.decode(packet):
                    if frame.is_corrupt:
                        raise UserError(
                            f"{self._path} is damaged or cut short: a frame has holes. {_COPY_AGAIN}"
                        )
                    yield frame

    def _stamp(self, frame: av.VideoFrame) -> float | None:
        # AVI stores no presentation times, and the guessed ones are out of order around B-frames.
        ticks = frame.dts if self._container.format.name == "avi" else frame.pts
        return None if ticks is None or not self._stream.time_base else float(ticks * self._stream.time_base)

    def _timed(self, frames: Iterator[av.VideoFrame]) -> Iterator[Timed[Picture]]:
        """Give the frames rising times, whatever their stamps say. Each lasts until the next."""
        step, origin = float(1 / self.info.fps), self._origin
        longest = _LONGEST_BROADCAST_GAP if self._container.format.name == "mpegts" else float("inf")
        previous = None
        for frame in frames:
            stamp, expected = self._stamp(frame), previous.end if previous else 0.0
            time = expected if stamp is None else stamp - origin
            if previous and not 0 < time - previous.start <= longest:
                origin, time, self.spliced = origin + time - expected, expected, True
            if previous:
                yield previous._replace(end=time)
            length = float(frame.duration * (self._stream.time_base or 0)) or step
            previous = Timed(time, time + length, (frame, self._orientation))
        if previous:
            yield previous

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise UserError(
                f"{self._path} is damaged or cut short ({error.strerror}). {_COPY_AGAIN}"
            ) from error


class FrameFolder(Source):
    def __init__(self, folder: Path, fps: Fraction) -> None:
        self._folder, self._names = folder, numbered_frames(folder)
        if not self._names:
            raise UserError(
                f"{folder} is not a folder of numbered frames (images whose names differ only in a number). "
                "Name one video."
            )
        with closing(VideoFile(folder / self._names[0])) as first:
            self.info = replace(first.info, fps=fps, frames=len(self._names))
            self.deep = first.deep

    def frames(self, start: float = 0.0) -> Iterator[Timed[Picture]]:
        fps = self.info.fps
        for index in range(int(start * fps), len(self._names)):
            file = self._folder / self._names[index]
            with closing(VideoFile(file)) as image:
                if (image.info.height, image.info.width) != (self.info.height, self.info.width):
                    raise UserError(
                        f"{file} differs in size from {self._names[0]}, so they are not "
                        "frames of one video. If they are stills, name them in a list file."
                    )
                picture = next(image.frames()).item
            yield Timed(float(index / fps), float((index + 1) / fps), picture)

    def duration(self) -> float:
        return float(len(self._names) / self.info.fps)

    def close(self) -> None:
        """Each image is closed once it is read."""


def _fraction(ratio: Any) -> Fraction:
    """PyAV 18's `Fraction` or None, or PyAV 19's `AVRational`. One that is not set is 0."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)


@cache  # once a file, however many clips are taken from it
def _warn_of_hdr(path: Path, transfer: str) -> None:
    logger.warning(
        "%s is HDR (%s). Its values are read as stored, without tone mapping, and treated as SDR, "
        "so the picture looks washed out. Tone-map it first to avoid that.",
        path,
        transfer,
    )
