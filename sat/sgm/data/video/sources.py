"""Decoded frames with their times, from a video file, an image file or a folder of numbered frames."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorTrc
from PIL import Image

from sgm.data.discovery import numbered_frames
from sgm.data.video.images import check_whole, decode_frames, open_image, transfer_function
from sgm.data.video.pictures import (
    MAX_PIXELS,
    SIZE_LIMIT,
    Orientation,
    Picture,
    check_frame_size,
    without_colour_profile,
)
from sgm.data.video.timing import Timed, parse_rate
from sgm.data.video.truncation import is_cut_short
from sgm.errors import UserError
from sgm.io.files import blame, check_input, is_folder

logger = logging.getLogger(__name__)

DEFAULT_FPS = Fraction(25)  # for images, which have none; FFmpeg's choice too
_HDR_TRANSFERS = {int(ColorTrc.SMPTE2084): "PQ", int(ColorTrc.ARIB_STD_B67): "HLG"}
_LONGEST_BROADCAST_GAP = 10.0  # seconds; in MPEG-TS a longer one is a splice, not a pause
# Started without a key frame, these decoders paint on a grey picture and report nothing.
_LENIENT_DECODERS = ("mpeg", "msmpeg4", "wmv", "h263", "flv")  # how their names begin
_COPY_AGAIN = "Download or copy it again."
# PyAV 18 must be told to accept tags that are not UTF-8. PyAV 19 always does, and has no such argument.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}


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
    if is_folder(path):
        return FrameFolder(path, fps or DEFAULT_FPS)
    check_input(path)
    with _damage_explained(path):
        image = open_image(path)
    return VideoFile(path) if image is None else ImageFile(path, image)


def open_container(path: Path) -> InputContainer:
    # An absolute path is never taken for a URL, and without patterns "%d" is just part of a name.
    options = {"pattern_type": "none", "max_pixels": str(MAX_PIXELS)}
    return av.open(str(path.absolute()), options=options, **_ANY_METADATA)


class VideoFile(Source):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._open()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            decoded = self._decode(self._container.demux(self._stream))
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
            if frames := self._seek(target, latest=start):
                return frames
            target, margin = start - margin, 2 * margin
        if from_start is None:
            self.close()
            self._open()
            from_start = self._decode(self._container.demux(self._stream))
        return self._timed(from_start)

    def duration(self) -> float:
        if self.info.frames and (stated := self._stated_duration()):
            return stated
        count, rate = self._measured
        return float(count / (rate or self.info.fps))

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
                end = f"the {count} frames that its header promises" if count else "its last frame"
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
        self._seekable = stamp is not None
        self.deep = _is_deep(first)
        # Where a header has no rate, FFmpeg may offer the clock's instead.
        length = first.duration * _fraction(stream.time_base)
        rates = _fraction(stream.average_rate), _fraction(stream.guessed_rate), length and 1 / length
        fps = next((rate for rate in rates if rate and rate < 1000), None) or self._measured[1] or DEFAULT_FPS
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

    @cached_property
    def _measured(self) -> tuple[int, Fraction | None]:
        """The frame count and mean rate, from all the packets, for a header that states neither."""
        with _damage_explained(self._path), open_container(self._path) as container:
            packets = container.demux(container.streams[self._stream.index])
            stamps = [packet.pts for packet in packets if packet.size]
        known = [stamp for stamp in stamps if stamp is not None]
        span = (max(known, default=0) - min(known, default=0)) * _fraction(self._stream.time_base)
        return len(stamps), parse_rate(round(float((len(stamps) - 1) / span), 3)) if span else None

    def _seek(self, time: float, latest: float) -> Iterator[Timed[Picture]] | None:
        """Frames from near `time`, if the first decodes, has a stamp and is no later than `latest`."""
        with suppress(av.FFmpegError, UserError):  # true damage shows again when it is reached in order
            ticks = int((self._origin + time) / (self._stream.time_base or 1))
            self._container.seek(ticks, stream=self._stream)
            packets = self._container.demux(self._stream)
            # MPEG-PS lands within a frame, and guesses wrong stamps until a later frame has its own.
            if self._container.format.name == "mpeg":
                packets = itertools.dropwhile(lambda p: p.pos is None, itertools.islice(packets, 1, None))
            decoded = self._decode(packets)
            first = next(decoded, None)
            if first and (stamp := self._stamp(first)) is not None and stamp - self._origin <= latest:
                return self._timed(itertools.chain([first], decoded))
        return None

    def _decode(self, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
        """Frames from the next key frame on. Those ahead of it refer to pictures that we do not have."""
        with _damage_explained(self._path):
            packets = itertools.dropwhile(lambda p: not p.is_keyframe, packets)
            # An empty packet with a stamp is a dropped frame, and would end the decoder.
            frames: Iterator[av.VideoFrame] = (
                frame for p in packets if p.size or p.dts is None for frame in self._stream.decode(p)
            )
            # A packet's flag can be false, as on Xvid's placeholders. The decoder's is not.
            if self._stream.codec_context.name.startswith(_LENIENT_DECODERS):
                frames = itertools.dropwhile(lambda frame: not frame.key_frame, frames)
            for frame in frames:
                if frame.is_corrupt:
                    raise UserError(f"{self._path} is damaged or cut short: a frame has holes. {_COPY_AGAIN}")
                yield frame

    def _stamp(self, frame: av.VideoFrame) -> float | None:
        # AVI stores no presentation times, and the guessed ones are out of order around B-frames. So are
        # those of Xvid that was copied out of an AVI.
        decoder = self._stream.codec_context
        is_guessed = self._container.format.name == "avi" or (
            decoder.name == "mpeg4" and decoder.has_b_frames
        )
        ticks = frame.dts if is_guessed else frame.pts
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


class ImageFile(Source):
    """A still or an animation. Opening decodes all of it, since only the frames hold their delays."""

    def __init__(self, path: Path, image: Image.Image) -> None:
        self._path = path
        with _damage_explained(path), image:
            check_whole(image, path)
            decoded = decode_frames(image, path)
            self._first, delay = next(decoded)
            delays = [delay, *(delay for _, delay in decoded)]
        fps = parse_rate(1000 * len(delays) / sum(delays)) if len(delays) > 1 else DEFAULT_FPS
        ends = [end / 1000 for end in itertools.accumulate(delays)] if len(delays) > 1 else [float(1 / fps)]
        self._times = [0.0, *ends]
        frame, orientation = self._first
        self.info = VideoInfo(*orientation.size(frame.height, frame.width), fps, len(delays))
        self.deep = _is_deep(frame)
        if self.deep and (transfer := transfer_function(image, path)) in _HDR_TRANSFERS:
            _warn_of_hdr(path, _HDR_TRANSFERS[transfer])

    def frames(self, start: float = 0.0) -> Iterator[Timed[Picture]]:
        """Always from the first, since each frame is painted over the last."""
        for (begin, end), picture in zip(itertools.pairwise(self._times), self._pictures(), strict=True):
            yield Timed(begin, end, picture)

    def duration(self) -> float:
        return self._times[-1]

    def close(self) -> None:
        """The file is open only while frames are read."""

    def _pictures(self) -> Iterator[Picture]:
        if self.info.frames == 1:
            yield self._first
            return
        with _damage_explained(self._path), Image.open(self._path) as image:
            yield from (picture for picture, _ in decode_frames(image, self._path))


class FrameFolder(Source):
    def __init__(self, folder: Path, fps: Fraction) -> None:
        self._folder, self._names = folder, numbered_frames(folder)
        if not self._names:
            raise UserError(
                f"{folder} is not a folder of numbered frames (images whose names differ only in a number). "
                "Name one video."
            )
        with closing(open_source(folder / self._names[0])) as first:
            self.info = replace(first.info, fps=fps, frames=len(self._names))
            self.deep = first.deep

    def frames(self, start: float = 0.0) -> Iterator[Timed[Picture]]:
        fps = self.info.fps
        for index in range(int(start * fps), len(self._names)):
            file = self._folder / self._names[index]
            with closing(open_source(file)) as image:
                if (image.info.frames or 1) > 1:
                    raise UserError(
                        f"{file} is an animation, not one frame of a video. Pass --no-frame-folders, or set "
                        "frame_folders: false."
                    )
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


def _damage_explained(path: Path) -> AbstractContextManager[None]:
    return blame(f"{path} is damaged or cut short", _COPY_AGAIN)


def _is_deep(frame: av.VideoFrame) -> bool:
    return any(component.bits > 8 for component in frame.format.components)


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
