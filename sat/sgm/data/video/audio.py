"""Copy the audio of one file into another, in step with the frames that are being written."""

import io
import math
import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, closing, suppress
from fractions import Fraction
from typing import NoReturn

import av
from av.container import OutputContainer

from sgm.data.video.containers import VideoFile, open_container
from sgm.data.video.frames import STAMP_ROUNDING
from sgm.data.video.opening import open_frames
from sgm.errors import UserError
from sgm.io.archives import FilePath
from sgm.io.files import as_user_error

_SAMPLE_RATE = 48000
_BITS_PER_CHANNEL = 96000  # per second
_STANDARD_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}
_PRIMING = 0.06  # seconds; encoders start up to this much early, and their decoders need those packets
_TRACK_TAGS = ("language", "title")
_REMOVE_IT = "Remove it with `ffmpeg -i IN -an -c copy OUT`."


def open_audio(
    source: FilePath, start: float, output: OutputContainer, copied: Collection[str], encoder: str
) -> "AudioCopier | None":
    """Add the audio tracks of `source`, from `start` seconds on, to `output`. Return None if it has none."""
    with closing(open_frames(source)) as video:
        if not (isinstance(video, VideoFile) and video.info.has_audio):
            return None
        with _audio_errors(source):
            return AudioCopier(source, video, start, output, copied, encoder)


class AudioCopier:
    """Copies the audio tracks whose codec is in `copied`, and re-encodes the others with `encoder`."""

    def __init__(
        self,
        source: FilePath,
        video: VideoFile,
        start: float,
        output: OutputContainer,
        copied: Collection[str],
        encoder: str,
    ) -> None:
        self._origin = video.start_time + start
        self._is_cut = start > 0
        self._last_frame = video.duration() - float(1 / video.info.fps) - start
        self._source = source
        self._output = output
        self._input = open_container(source)
        # A broadcast may list a track that it never carries. One that starts late has no sample rate either.
        self._tracks = [t for t in self._input.streams.audio if _is_described(t) or _has_packets(source, t)]
        self._copies: dict[int, av.AudioStream] = {}
        self._encoders: dict[int, _TrackEncoder] = {}
        # A copy would lack the codec's headers, which FFmpeg skips.
        if unknown := [track for track in self._tracks if track.codec_context is None]:
            self._refuse(unknown, "FFmpeg cannot decode its codec")
        for track in self._tracks:
            is_listed = _is_described(track) and track.codec_context.codec.canonical_name in copied
            if is_listed and _can_hold(output.format.name, track) and not _changes_midway(source, track):
                stream = self._copies[track.index] = output.add_stream_from_template(track)
            else:
                if (channels := track.codec_context.channels or 2) > max(_STANDARD_LAYOUTS):
                    self._refuse([track], f"its {channels} channels are too many to encode")
                self._encoders[track.index] = _TrackEncoder(output, encoder, channels)
                stream = self._encoders[track.index].stream
            stream.disposition = track.disposition
            stream.metadata.update({tag: track.metadata[tag] for tag in _TRACK_TAGS if tag in track.metadata})
        self._starts: dict[int, float] = {}  # the time of each track's first packet
        self._previous: dict[int, tuple[int, int]] = {}  # each track's last timestamp and its offset
        self._packets = self._read() if self._tracks else iter(())
        self._next = next(self._packets, None)

    def write_until(self, time: float) -> None:
        """Write the packets that start before `time`, in seconds from the first frame."""
        while self._next is not None and self._next[0] < time:
            try:
                self._output.mux(self._next[1])
            except av.FFmpegError as error:
                if isinstance(error, OSError):  # a failed write, which the caller reports
                    raise
                raise UserError(
                    f"The sound of {self._source} cannot be kept ({error.strerror}). {_REMOVE_IT}"
                ) from error
            self._next = next(self._packets, None)

    def finish(self, end: float) -> None:
        """Write the rest of the audio, or only up to `end` seconds if the video was cut there."""
        self.write_until(math.inf if end > self._last_frame else end)

    def close(self) -> None:
        self._input.close()

    def _refuse(self, tracks: list[av.AudioStream], cause: str) -> NoReturn:
        removed = " ".join(f"-map -0:{track.index}" for track in tracks)
        fix = f"Remove it with `ffmpeg -i IN -map 0:v -map 0:a {removed} -c copy OUT`, and use OUT."
        self.close()
        raise UserError(f"A sound track of {self._source} cannot be kept: {cause}. {fix}")

    def _read(self) -> Iterator[tuple[float, av.Packet]]:
        """Yield the output's packets with their times, in seconds from the source's first frame."""
        with _audio_errors(self._source):
            for packet in self._input.demux(self._tracks):
                self._restamp(packet)
                if self._is_cut_out(packet):
                    if packet.stream.index in self._encoders and not self._is_cut:
                        packet.decode()  # or the decoder would skip its delay within the sound that is kept
                    continue
                for converted in self._convert(packet):
                    if converted.pts is not None and converted.time_base:
                        yield float(converted.pts * converted.time_base), converted
            for encoder in self._encoders.values():
                yield from ((self._last_frame, packet) for packet in encoder.finish())

    def _is_cut_out(self, packet: av.Packet) -> bool:
        """Whether a packet is from before the first frame, or after the end that an edit list sets."""
        if packet.pts is None or not packet.time_base:
            return False
        track_start = self._starts.setdefault(packet.stream.index, float(packet.pts * packet.time_base))
        if packet.pts + (packet.duration or 0) <= 0:
            return self._is_cut or track_start < -_PRIMING
        return packet.is_discard and packet.pts > 0

    def _restamp(self, packet: av.Packet) -> None:
        if packet.pts is None or not packet.time_base:
            return
        track = packet.stream.index
        last, shift = self._previous.get(track, (None, -round(self._origin / packet.time_base)))
        # Packets shorter than a tick of the clock, as TrueHD's are in Matroska, can share a timestamp.
        least_step = 1 if packet.duration else 0
        if last is not None and packet.pts + shift < last + least_step:  # a splice: no muxer can go back
            shift = last + (packet.duration or 1) - packet.pts
        packet.pts = packet.dts = pts = packet.pts + shift
        self._previous[track] = pts, shift

    def _convert(self, packet: av.Packet) -> Iterator[av.Packet]:
        track = packet.stream.index
        if track in self._copies:
            packet.stream = self._copies[track]
            yield packet
            return
        for frame in packet.decode():
            assert isinstance(frame, av.AudioFrame)
            yield from self._encoders[track].encode(frame)


class _TrackEncoder:
    """Encodes a track whose channels or sample rate may change, as a broadcast's do between programmes."""

    def __init__(self, output: OutputContainer, codec: str, channels: int) -> None:
        stream = output.add_stream(codec, _SAMPLE_RATE)
        assert isinstance(stream, av.AudioStream)
        self.stream = stream
        context = stream.codec_context
        context.layout = next(name for count, name in _STANDARD_LAYOUTS.items() if count >= channels)
        context.bit_rate = _BITS_PER_CHANNEL * context.channels
        self._resampler = av.AudioResampler()
        self._input_format: tuple[str, str, int] | None = None
        self._end = -sys.maxsize  # of the audio so far, in samples

    def encode(self, frame: av.AudioFrame) -> Iterator[av.Packet]:
        # A resampler takes only frames like its first.
        if (audio_format := _audio_format(frame)) != self._input_format:
            yield from self._resample(None)
            context = self.stream.codec_context
            self._resampler = av.AudioResampler(context.format, context.layout, _SAMPLE_RATE)
            self._input_format = audio_format
        yield from self._resample(frame)

    def finish(self) -> list[av.Packet]:
        return [*self._resample(None), *self.stream.encode(None)]

    def _resample(self, frame: av.AudioFrame | None) -> Iterator[av.Packet]:
        for resampled in self._resampler.resample(frame):
            if resampled is None:
                continue
            # Gaps are kept. Overlaps, as at a splice, are not: a muxer's clock cannot go back.
            stated = round((resampled.time or 0) * _SAMPLE_RATE)
            pts = stated if stated > self._end + STAMP_ROUNDING * _SAMPLE_RATE else self._end
            resampled.pts = pts
            resampled.time_base = Fraction(1, _SAMPLE_RATE)
            self._end = pts + resampled.samples
            yield from self.stream.encode(resampled)


def _is_described(track: av.AudioStream) -> bool:
    return bool(track.codec_context and track.codec_context.sample_rate)


def _has_packets(source: FilePath, track: av.AudioStream) -> bool:
    with open_container(source) as container:
        return any(packet.size for packet in container.demux(container.streams[track.index]))


def _can_hold(muxer: str, track: av.AudioStream) -> bool:
    """Whether the muxer takes the track as it is. MP4, for one, refuses MP3 below 16 kHz."""
    try:
        with av.open(io.BytesIO(), "w", muxer) as trial:
            trial.add_stream_from_template(track)
            trial.start_encoding()
    except av.FFmpegError:
        return False
    return True


def _changes_midway(source: FilePath, track: av.AudioStream) -> bool:
    """AAC in MPEG-TS may change its channels or rate. Other containers state them only once."""
    if (track.container.format.name, track.codec_context.name) != ("mpegts", "aac"):
        return False
    formats = set()
    with open_container(source) as container:
        for packet in container.demux(container.streams[track.index]):
            with suppress(av.FFmpegError):  # a recording's glitches can be copied as they are
                formats |= {_audio_format(f) for f in packet.decode() if isinstance(f, av.AudioFrame)}
    return len(formats) > 1


def _audio_format(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _audio_errors(source: FilePath) -> AbstractContextManager[None]:
    return as_user_error(f"The sound of {source} cannot be read", _REMOVE_IT)
