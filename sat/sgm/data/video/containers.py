"""Video files, demuxed and decoded with PyAV."""

import io
import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from fractions import Fraction
from functools import cached_property
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorTrc
from PIL import Image

from sgm.data.video.colours import UNSPECIFIED_MATRIX, assumed_matrix
from sgm.data.video.deep_images import check_single_page
from sgm.data.video.filters import apply_filter
from sgm.data.video.frames import (
    ASSUMED_FPS,
    COPY_AGAIN,
    MAX_PIXELS,
    SIZE_LIMIT,
    STAMP_ROUNDING,
    FrameSource,
    Orientation,
    Picture,
    TimedFrame,
    VideoInfo,
    as_damaged_file,
    bit_depth_of,
    check_frame_size,
    ffmpeg_url,
    parse_rate,
)
from sgm.data.video.headers import exr_gamut, is_truncated, stated_margins
from sgm.data.video.rgb import conversions_of, has_alpha
from sgm.data.video.stream_tags import LEAKING_DECODERS, StreamTags, TagKeeper
from sgm.errors import UserError
from sgm.io.archives import FilePath, file_size

_MAX_TRANSPORT_GAP = 10.0  # seconds; in MPEG-TS a longer one is a splice, not a pause
# Prefixes of the decoders that start without a key frame, giving grey frames and no error.
_LENIENT_DECODERS = ("mpeg", "msmpeg4", "wmv", "h263", "flv")
# FFmpeg's own decoders of these leave out the alpha that WebM stores beside the picture.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_FORMATS_WITH_END_TIME = ("matroska,webm", "nut", "asf")  # they state it in place of a duration
# Their average rate can be too high: AVI's counts empty chunks, and ASF's comes from rounded times.
_FORMATS_WITH_HIGH_RATE = ("avi", "asf")
_FORMATS_WITHOUT_TAGS = ("mpegts", "mpeg", "h264", "mpegvideo", "avi", "asf", "flv", "nut")  # of colour
_HEADER_ONLY = {"codec_whitelist": "none", "probesize": "32"}  # no decoder adds to what the container states
# PyAV 18 must be told to accept tags that are not UTF-8. PyAV 19 always does, and has no such argument.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}


def open_container(path: FilePath, **options: str) -> InputContainer:
    """Open a local media file with PyAV, with our limit on the size of a frame."""
    # Without patterns, "%d" is just part of a name.
    options |= {"pattern_type": "none", "max_pixels": str(MAX_PIXELS)}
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

    def frames(self, start: float = 0.0) -> Iterator[TimedFrame[Picture]]:
        from_start, self._from_start = self._from_start, None
        # Without an index, or in an open group of pictures, a seek can land late: then aim earlier.
        target = start
        margin = 1.0
        while target > 0 and self._seekable:
            from_start = None
            if frames := self._seek(target, latest=start):
                return frames
            target = start - margin
            margin *= 2
        if from_start is None:
            self.close()
            self._open()
            from_start = self._decode(self._container.demux(self._stream))
        return self._timed(from_start)

    def duration(self) -> float:
        if self.info.frames and (stated := self._stated_duration):
            return stated
        count, rate = self._measured
        return float(count / (rate or self.info.fps))

    def conversions(self, start: float = 0.0, end: float = math.inf) -> Iterator[set[str]]:
        header = {"rate"} if self._has_guessed_rate else set()
        if self._has_exact_rate:
            header.add("exact_rate")
        kept = self._probed_tags  # what FFmpeg's decoder would hold, if left alone

        def names(picture: Picture) -> set[str]:
            nonlocal kept
            found = header | conversions_of(picture, self._path)
            if self._keeper and self._keeper.keeps_tags:
                own = StreamTags.of(picture.frame)
                if picture.has_assumed_matrix:
                    own = own._replace(colorspace=UNSPECIFIED_MATRIX)
                if (kept := own.over(kept)) != own:
                    found.add("tags")
            return found

        of_first = names(self._first)
        if start <= 0:
            yield of_first
        with closing(VideoFile(self._path)) as video:
            if keys_only := self._first.ignore_alpha or not has_alpha(self._first.frame):
                video._decoder.skip_frame = "NONKEY"  # colour tags change only at key frames
            already_given = 1 if start <= 0 else 0
            for frame in itertools.islice(video.frames(start), already_given, None):
                if frame.start >= end - STAMP_ROUNDING:
                    return
                if keys_only or frame.end > start + STAMP_ROUNDING:
                    yield names(frame.item)

    def close(self) -> None:
        self._container.close()

    def _open(self) -> None:
        cut_short = is_truncated(self._path)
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
        tags = {key.lower(): value for key, value in self._stream.metadata.items()}
        if tags.get("alpha_mode") == "1" and decoder.name in _ALPHA_DECODERS:
            decoder = _alpha_decoder(decoder)
        self._decoder = decoder
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        if decoder.name == "mjpeg":  # by default it silently fills in the missing part of a picture
            decoder.options["err_detect"] = "explode"
        decoder.thread_count = 1  # threaded decoders do not report all damage
        self._probed_tags = StreamTags.of(decoder)
        self._keeper = TagKeeper(decoder, self._container_tags) if decoder.name in LEAKING_DECODERS else None

    @cached_property
    def _container_tags(self) -> StreamTags:
        """The colour tags that the container itself states."""
        if self._container.format.name in _FORMATS_WITHOUT_TAGS or self._probed_tags == StreamTags():
            return StreamTags()
        with as_damaged_file(self._path), open_container(self._path, **_HEADER_ONLY) as container:
            same = (s for s in container.streams.video if s.index == self._stream.index)
            return next((StreamTags.of(stream.codec_context) for stream in same), self._probed_tags)

    def _describe(self, first: av.VideoFrame) -> None:
        """Set `info` and the timing attributes, from the header and the first decoded frame."""
        stream = self._stream
        container = self._container
        check_frame_size(first.height, first.width, self._path)
        if self._decoder.name == "tiff" and container.format.name in ("image2", "tiff_pipe"):
            check_single_page(self._path)
        self._first = self._picture(first)
        timestamp = self._timestamp(first)
        self._origin = timestamp or 0.0
        # The first frame's time on the audio's clock. AVI's timestamps run late by the decoder's delay.
        self.start_time = 0.0 if container.format.name == "avi" else self._origin
        self._seekable = timestamp is not None
        average, guessed = _fraction(stream.average_rate), _fraction(stream.guessed_rate)
        exact = _unrounded(average) if container.format.name == "flv" else average
        self._has_exact_rate = exact != average
        average = exact
        is_lower = 0 < guessed < average and guessed < 1000
        self._has_guessed_rate = is_lower and container.format.name in _FORMATS_WITH_HIGH_RATE
        # If the header has no rate, FFmpeg may report the time base's, which is 1000 or more.
        length = first.duration * _fraction(stream.time_base)
        rates = guessed if self._has_guessed_rate else average, guessed, length and 1 / length
        fps = next((rate for rate in rates if rate and rate < 1000), None) or self._measured[1] or ASSUMED_FPS
        aspect = _fraction(stream.sample_aspect_ratio) or Fraction(1)
        estimate = round(self._stated_duration * fps)
        frames = (0 if self._has_guessed_rate else stream.frames) or estimate
        if container.format.name.startswith("mov") and 0 < estimate < frames:  # an edit list hides the others
            frames = estimate
        self.info = VideoInfo(
            *self._first.size,
            fps=fps,
            # A header written to a pipe can hold any number, but no frame takes less than a byte.
            frames=frames if 0 < frames < file_size(self._path) else None,
            pixel_aspect=1 / aspect if self._first.orientation.transpose else aspect,
            has_audio=bool(container.streams.audio),
            bit_depth=bit_depth_of(first),
        )

    def _picture(self, first: av.VideoFrame) -> Picture:
        """Return the first frame with how to display it, which holds for all frames."""
        margins = stated_margins(self._path, self._stream, first)
        if self._decoder.name in ("png", "apng"):  # PyAV 18 double-frees the name of a PNG's profile
            readable = apply_filter(first, "sidedata", "mode=delete:type=ICC_PROFILE")
            profile = self._png_profile() if self._decoder.name == "png" else None
        else:
            readable = first
            stated = first.side_data.get("ICC_PROFILE")
            profile = None if stated is None else bytes(stated)
        if "DOVI_METADATA" in readable.side_data and first.color_trc == ColorTrc.UNSPECIFIED:
            raise UserError(
                f"{self._path} is Dolby Vision with no HDR10 or HLG picture in it, so its colours cannot be "
                "converted. Convert it with ffmpeg's libplacebo filter."
            )
        orientation = Orientation.of(readable, self._path)
        ignore_alpha = has_alpha(first) and self._is_padded_avi()
        gamut = exr_gamut(self._path) if self._decoder.name == "exr" else None
        is_assumed = bool(self._assumed_matrix(first))
        return Picture(first, orientation, profile, margins, ignore_alpha, gamut, is_assumed)

    def _png_profile(self) -> bytes | None:
        with open_container(self._path) as container:
            packet = next(container.demux(container.streams[self._stream.index]))
            return Image.open(io.BytesIO(bytes(packet))).info.get("icc_profile")

    def _is_padded_avi(self) -> bool:
        """AVI does not say if a fourth byte is alpha. It is padding if it hides all of the first picture."""
        if self._container.format.name != "avi":
            return False
        with as_damaged_file(self._path), open_container(self._path) as container:
            for frame in container.decode(video=self._container.streams.video.index(self._stream)):
                rgba = frame.to_ndarray(format="rgba", threads=1)
                if rgba[..., 3].any() or (rgba != rgba[0, 0]).any():  # a blank frame could be either
                    return not rgba[..., 3].any()
        return True

    def _assumed_matrix(self, frame: av.VideoFrame) -> int | None:
        # VP8 is always BT.601, though libvpx does not say so.
        return None if self._stream.codec_context.name == "vp8" else assumed_matrix(frame)

    @cached_property
    def _stated_duration(self) -> float:
        stream = self._stream
        container = self._container
        if stream.duration and stream.time_base:
            stated = float(stream.duration * stream.time_base)
        else:
            stated = (container.duration or 0) / av.time_base
        if stated and container.format.name == "flv":  # it counts the longest track, and the decoder's delay
            end = self._last_frame_end(stated)
            return end - self._origin if end else stated
        if not stated or container.format.name not in _FORMATS_WITH_END_TIME:
            return stated
        if len(container.streams) > 1:  # the stated end is that of the longest track
            stated = self._last_frame_end(stated) or stated
        return stated - self._origin if stated > self._origin else stated

    def _last_frame_end(self, length: float) -> float | None:
        """When the picture ends, by its packets from the last key frame of a file that is `length` s long."""
        with suppress(av.FFmpegError), open_container(self._path) as container:
            stream = container.streams.video[self._container.streams.video.index(self._stream)]
            tick = _fraction(stream.time_base)
            step = 1 / (_fraction(stream.guessed_rate) or ASSUMED_FPS)
            # H.264 in FLV ends with a key frame that holds no picture: then aim earlier.
            target = self._origin + length
            margin = 1.0
            while True:
                container.seek(int(target / tick), stream=stream)
                packets = container.demux(stream)
                ends = (
                    p.pts * tick + ((p.duration or 0) * tick or step) for p in packets if p.pts is not None
                )
                if (end := float(max(ends, default=0))) > self._origin:
                    return end
                if target <= self._origin:
                    break
                target = max(self._origin, target - margin)
                margin *= 2
        return None

    @cached_property
    def _measured(self) -> tuple[int, Fraction | None]:
        """The frame count and mean rate, from all the packets, for a header that states neither."""
        with as_damaged_file(self._path), open_container(self._path) as container:
            packets = container.demux(container.streams[self._stream.index])
            timestamps = [packet.pts for packet in packets if packet.size]
        known = [timestamp for timestamp in timestamps if timestamp is not None]
        span = (max(known, default=0) - min(known, default=0)) * _fraction(self._stream.time_base)
        return len(timestamps), parse_rate(round(float((len(timestamps) - 1) / span), 3)) if span else None

    def _seek(self, time: float, latest: float) -> Iterator[TimedFrame[Picture]] | None:
        """Seek to `time`. Return None unless the first frame decodes and its time is at most `latest`."""
        with suppress(av.FFmpegError, UserError):  # real damage is reported by the sequential read
            ticks = int((self._origin + time) / (self._stream.time_base or 1))
            self._container.seek(ticks, stream=self._stream)
            self._decoder.flush_buffers()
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
            decode = (self._keeper or self._decoder).decode
            # An empty packet with a timestamp is a dropped frame, and would end the decoder.
            frames: Iterator[av.VideoFrame] = (
                frame for p in packets if p.size or p.dts is None for frame in decode(p)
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

    def _timed(self, frames: Iterator[av.VideoFrame]) -> Iterator[TimedFrame[Picture]]:
        """Give the frames increasing times, even if their timestamps jump. Each lasts until the next."""
        step = float(1 / self.info.fps)
        origin = self._origin
        longest = _MAX_TRANSPORT_GAP if self._container.format.name == "mpegts" else float("inf")
        previous = None
        for frame in frames:
            timestamp = self._timestamp(frame)
            expected = previous.end if previous else 0.0
            time = expected if timestamp is None else timestamp - origin
            if previous and not 0 < time - previous.start <= longest:
                origin = origin + time - expected
                time = expected
                self.spliced = True
            if previous:
                yield previous._replace(end=time)
            if matrix := self._assumed_matrix(frame):
                frame.colorspace = matrix
            picture = self._first._replace(frame=frame, has_assumed_matrix=bool(matrix))
            length = 0 if self._has_guessed_rate else float(frame.duration * (self._stream.time_base or 0))
            previous = TimedFrame(time, time + (length or step), picture)
        if previous:
            yield previous


def _fraction(ratio: Any) -> Fraction:
    """Convert PyAV 18's `Fraction` or PyAV 19's `AVRational`. A ratio that is not set gives 0."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)


def _unrounded(rate: Fraction) -> Fraction:
    """Return the NTSC rate that FFmpeg rounds to this one. It gives FLV's rate terms of at most 1000."""
    if rate < 1 or rate.denominator == 1:
        return rate
    ntsc = Fraction(1000 * round(rate), 1001)
    return ntsc if (1 / ntsc).limit_denominator(1000) == 1 / rate else rate


def _alpha_decoder(native: av.VideoCodecContext) -> av.VideoCodecContext:
    """Return libvpx's decoder in place of FFmpeg's own, with the tags that the container gave that one."""
    decoder = av.CodecContext.create(_ALPHA_DECODERS[native.name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.colorspace, decoder.color_range = native.colorspace, native.color_range
    decoder.color_primaries, decoder.color_trc = native.color_primaries, native.color_trc
    return decoder
