"""Video files, demuxed and decoded with PyAV."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from functools import cached_property
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

from sgm.data.video.frames import (
    COPY_AGAIN,
    DEFAULT_FPS,
    MAX_PIXELS,
    SIZE_LIMIT,
    FrameSource,
    Orientation,
    OrientedFrame,
    Timed,
    VideoInfo,
    as_damaged_file,
    check_frame_size,
    ffmpeg_url,
    has_high_bit_depth,
    parse_rate,
    warn_if_hdr,
)
from sgm.errors import UserError
from sgm.io.archives import FilePath, file_size

_MAX_TRANSPORT_GAP = 10.0  # seconds; in MPEG-TS a longer one is a splice, not a pause
# Prefixes of the decoders that start without a key frame, giving grey frames and no error.
_LENIENT_DECODERS = ("mpeg", "msmpeg4", "wmv", "h263", "flv")
# PyAV 18 must be told to accept tags that are not UTF-8. PyAV 19 always does, and has no such argument.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}

_TRANSPORT_PACKET = 188
_TRANSPORT_SYNC = b"G"


def open_container(path: FilePath) -> InputContainer:
    """Open a local media file with PyAV, with our limit on the size of a frame."""
    # Without patterns, "%d" is just part of a name.
    options = {"pattern_type": "none", "max_pixels": str(MAX_PIXELS)}
    return av.open(ffmpeg_url(path), options=options, **_ANY_METADATA)


class VideoFile(FrameSource):
    """The main video stream of a file. Opening decodes the first frame, and refuses a truncated file."""

    def __init__(self, path: FilePath) -> None:
        self._path = path
        self._open()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            decoded = self._decode(self._container.demux(self._stream))
            first = next(decoded, None)
            if first is None:
                raise UserError(f"{path} has no frame that can be decoded. {COPY_AGAIN}")
            self._describe(first)
            on_failure.pop_all()
        self._from_start: Iterator[av.VideoFrame] | None = itertools.chain([first], decoded)

    def frames(self, start: float = 0.0) -> Iterator[Timed[OrientedFrame]]:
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
        cut_short = _is_truncated(self._path)
        try:
            self._container = open_container(self._path)
        except av.FFmpegError as error:
            if cut_short:
                raise UserError(f"{self._path} is cut short and has no index. {COPY_AGAIN}") from error
            raise UserError(
                f"{self._path} is not a video, or its header or index is missing or damaged "
                f"({error.strerror}). {COPY_AGAIN}"
            ) from error
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if cut_short:
                count = max((stream.frames for stream in self._container.streams.video), default=0)
                end = f"the {count} frames that its header promises" if count else "its last frame"
                raise UserError(f"{self._path} is cut short: it ends before {end}. {COPY_AGAIN}")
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
        if not decoder.width:  # FFmpeg also reports 0 for a size above max_pixels
            raise UserError(
                f"{self._path} is damaged or cut short, of a kind that FFmpeg cannot decode, or its frames "
                f"are above {SIZE_LIMIT}. Copy it again, convert it, or scale it down."
            )
        check_frame_size(decoder.height, decoder.width, self._path)
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        if decoder.name == "mjpeg":  # by default it silently fills in the missing part of a picture
            decoder.options["err_detect"] = "explode"
        decoder.thread_count = 1  # threaded decoders do not report all damage

    def _describe(self, first: av.VideoFrame) -> None:
        """Set `info` and the timing attributes, from the header and the first decoded frame."""
        stream, container = self._stream, self._container
        check_frame_size(first.height, first.width, self._path)
        is_png = stream.codec_context.name in ("png", "apng")
        self._orientation = Orientation.of(_without_colour_profile(first) if is_png else first, self._path)
        timestamp = self._timestamp(first)
        self._origin = timestamp or 0.0
        # The first frame's time on the audio's clock. AVI's timestamps run late by the decoder's delay.
        self.start_time = 0.0 if container.format.name == "avi" else self._origin
        self._seekable = timestamp is not None
        self.high_bit_depth = has_high_bit_depth(first)
        # If the header has no rate, FFmpeg may report the time base's, which is 1000 or more.
        length = first.duration * _fraction(stream.time_base)
        rates = _fraction(stream.average_rate), _fraction(stream.guessed_rate), length and 1 / length
        fps = next((rate for rate in rates if rate and rate < 1000), None) or self._measured[1] or DEFAULT_FPS
        aspect = _fraction(stream.sample_aspect_ratio) or Fraction(1)
        frames = stream.frames or round(self._stated_duration() * fps)
        self.info = VideoInfo(
            *self._orientation.size(first.height, first.width),
            fps=fps,
            # A header written to a pipe can hold any number, but no frame takes less than a byte.
            frames=frames if 0 < frames < file_size(self._path) else None,
            pixel_aspect=1 / aspect if self._orientation.transpose else aspect,
            has_audio=bool(container.streams.audio),
        )
        warn_if_hdr(self._path, first.color_trc)

    def _stated_duration(self) -> float:
        if self._stream.duration and self._stream.time_base:
            return float(self._stream.duration * self._stream.time_base)
        return (self._container.duration or 0) / av.time_base

    @cached_property
    def _measured(self) -> tuple[int, Fraction | None]:
        """The frame count and mean rate, from all the packets, for a header that states neither."""
        with as_damaged_file(self._path), open_container(self._path) as container:
            packets = container.demux(container.streams[self._stream.index])
            timestamps = [packet.pts for packet in packets if packet.size]
        known = [timestamp for timestamp in timestamps if timestamp is not None]
        span = (max(known, default=0) - min(known, default=0)) * _fraction(self._stream.time_base)
        return len(timestamps), parse_rate(round(float((len(timestamps) - 1) / span), 3)) if span else None

    def _seek(self, time: float, latest: float) -> Iterator[Timed[OrientedFrame]] | None:
        """Seek to `time`. Return None unless the first frame decodes and its time is at most `latest`."""
        with suppress(av.FFmpegError, UserError):  # real damage is reported by the sequential read
            ticks = int((self._origin + time) / (self._stream.time_base or 1))
            self._container.seek(ticks, stream=self._stream)
            packets = self._container.demux(self._stream)
            # MPEG-PS lands within a frame, and guesses wrong timestamps until a later frame has its own.
            if self._container.format.name == "mpeg":
                packets = itertools.dropwhile(lambda p: p.pos is None, itertools.islice(packets, 1, None))
            decoded = self._decode(packets)
            first = next(decoded, None)
            timestamp = self._timestamp(first) if first else None
            if first and timestamp is not None and timestamp - self._origin <= latest:
                return self._timed(itertools.chain([first], decoded))
        return None

    def _decode(self, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
        """Frames from the next key frame on. Those ahead of it refer to pictures that we do not have."""
        with as_damaged_file(self._path):
            packets = itertools.dropwhile(lambda p: not p.is_keyframe, packets)
            # An empty packet with a timestamp is a dropped frame, and would end the decoder.
            frames: Iterator[av.VideoFrame] = (
                frame for p in packets if p.size or p.dts is None for frame in self._stream.decode(p)
            )
            # A packet's key-frame flag can be wrong, as on Xvid's placeholders. Trust the decoder's.
            if self._stream.codec_context.name.startswith(_LENIENT_DECODERS):
                frames = itertools.dropwhile(lambda frame: not frame.key_frame, frames)
            for frame in frames:
                if frame.is_corrupt:
                    raise UserError(f"{self._path} is damaged or cut short: a frame has holes. {COPY_AGAIN}")
                yield frame

    def _timestamp(self, frame: av.VideoFrame) -> float | None:
        # AVI stores no presentation times, and the guessed ones are out of order around B-frames. So are
        # those of Xvid that was copied out of an AVI.
        decoder = self._stream.codec_context
        is_guessed = self._container.format.name == "avi" or (
            decoder.name == "mpeg4" and decoder.has_b_frames
        )
        ticks = frame.dts if is_guessed else frame.pts
        return None if ticks is None or not self._stream.time_base else float(ticks * self._stream.time_base)

    def _timed(self, frames: Iterator[av.VideoFrame]) -> Iterator[Timed[OrientedFrame]]:
        """Give the frames increasing times, even if their timestamps jump. Each lasts until the next."""
        step, origin = float(1 / self.info.fps), self._origin
        longest = _MAX_TRANSPORT_GAP if self._container.format.name == "mpegts" else float("inf")
        previous = None
        for frame in frames:
            timestamp, expected = self._timestamp(frame), previous.end if previous else 0.0
            time = expected if timestamp is None else timestamp - origin
            if previous and not 0 < time - previous.start <= longest:
                origin, time, self.spliced = origin + time - expected, expected, True
            if previous:
                yield previous._replace(end=time)
            length = float(frame.duration * (self._stream.time_base or 0)) or step
            previous = Timed(time, time + length, (frame, self._orientation))
        if previous:
            yield previous


def _fraction(ratio: Any) -> Fraction:
    """Convert PyAV 18's `Fraction` or PyAV 19's `AVRational`. A ratio that is not set gives 0."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)


def _without_colour_profile(frame: av.VideoFrame) -> av.VideoFrame:
    """Return a copy whose `side_data` is safe to read: PyAV 18 double-frees a PNG profile's name."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base
    )
    graph.link_nodes(source, graph.add("sidedata", "mode=delete:type=ICC_PROFILE"), graph.add("buffersink"))
    graph.vpush(frame)
    return graph.vpull()


def _is_truncated(path: FilePath) -> bool:
    """Return whether the file ends before the length in bytes that its container states.

    PyAV does not expose that length. It reads most truncated files to their last whole packet and reports a
    normal end, and frame counts and durations are too often wrong in intact files to tell.
    """
    with path.open("rb") as file:
        size = file_size(path)
        head = file.read(3 * _TRANSPORT_PACKET)
        if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
            return _mp4_is_truncated(file, size)
        if head.startswith(b"\x1a\x45\xdf\xa3"):
            return _matroska_is_truncated(file, size)
        if head.startswith(b"RIFF"):
            return _riff_is_truncated(file, size)
        return head[::_TRANSPORT_PACKET] == 3 * _TRANSPORT_SYNC and size % _TRANSPORT_PACKET != 0


def _mp4_is_truncated(file: BinaryIO, size: int) -> bool:
    position = 0
    while position + 8 <= size:
        file.seek(position)
        length, kind = int.from_bytes(file.read(4)), file.read(4)
        if length == 1:
            length = int.from_bytes(file.read(8))
        if length < 8:  # the box runs to the end of the file
            return False
        position += length
        if position > size:
            return kind in (b"mdat", b"moov", b"moof")  # some cameras append data that is not a box
    return False


def _matroska_is_truncated(file: BinaryIO, size: int) -> bool:
    position = 0
    for _element in ("EBML header", "Segment"):
        file.seek(position + 4)
        field = file.read(8)
        if not field:
            return True
        width = min(8, 9 - field[0].bit_length())  # leading zeros count the bytes that follow
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(field[:width]) & unknown
        if length == unknown:  # a live recording
            return False
        position += 4 + width + length
    return position > size


def _riff_is_truncated(file: BinaryIO, size: int) -> bool:
    position = 0
    while position < size:  # an AVI above 1 GB is a row of RIFF chunks
        file.seek(position)
        kind, length = file.read(4), int.from_bytes(file.read(4), "little")
        if kind != b"RIFF" or length == 0xFFFFFFFF:  # written to a pipe
            return False
        position += 8 + length
    return position > size
