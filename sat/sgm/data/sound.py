"""Carrying the sound of one file into another, in step with the frames being written."""

import math
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path

import av
from av.container import OutputContainer

from sgm.data.sources import VideoFile, open_container
from sgm.errors import UserError

_SAMPLE_RATE = 48000
_BITS_PER_CHANNEL = 96000  # a second
_STANDARD_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}


class Sound:
    """Every sound track of `source`, added to `output`: copied if its codec is in `kept`, else encoded."""

    def __init__(self, source: Path, output: OutputContainer, kept: Collection[str], encoder: str) -> None:
        with closing(VideoFile(source)) as video:
            self._origin = video.start_time
            self._last_frame = video.duration() - float(1 / video.info.fps)
        self._source, self._output = source, output
        self._input = open_container(source)
        self._tracks = [track for track in self._input.streams.audio if track.codec_context is not None]
        self._copies: dict[int, av.AudioStream] = {}
        self._encoders: dict[int, av.AudioStream] = {}
        for track in self._tracks:
            if track.codec_context.codec.canonical_name in kept:
                self._copies[track.index] = output.add_stream_from_template(track)
                continue
            stream = output.add_stream(encoder, _SAMPLE_RATE)
            assert isinstance(stream, av.AudioStream)
            context = stream.codec_context
            context.layout = _STANDARD_LAYOUTS.get(track.codec_context.layout.nb_channels, "stereo")
            context.bit_rate = _BITS_PER_CHANNEL * context.layout.nb_channels
            self._encoders[track.index] = stream
        self._previous: dict[int, tuple[int, int]] = {}  # each track's last stamp and its shift
        self._packets = self._read() if self._tracks else iter(())
        self._next = next(self._packets, None)

    def write_until(self, time: float) -> None:
        while self._next is not None and self._next[0] < time:
            self._output.mux(self._next[1])
            self._next = next(self._packets, None)

    def finish(self, end: float) -> None:
        """Stop with a picture that ended early; otherwise keep all of the sound."""
        self.write_until(math.inf if end > self._last_frame else end)

    def close(self) -> None:
        self._input.close()

    def _read(self) -> Iterator[tuple[float, av.Packet]]:
        """Packets for the output with their times, on a clock that starts at the source's first frame."""
        try:
            for packet in self._input.demux(self._tracks):
                self._restamp(packet)
                for converted in self._convert(packet):
                    if converted.pts is not None and converted.time_base:
                        yield float(converted.pts * converted.time_base), converted
            for stream in self._encoders.values():
                yield from ((self._last_frame, packet) for packet in stream.encode(None))
        except av.FFmpegError as error:
            raise UserError(
                f"The sound of {self._source} cannot be read ({error.strerror}). "
                "Remove it with `ffmpeg -i IN -an -c copy OUT`."
            ) from error

    def _restamp(self, packet: av.Packet) -> None:
        if packet.pts is None or not packet.time_base:
            return
        track = packet.stream.index
        last, shift = self._previous.get(track, (None, -round(self._origin / packet.time_base)))
        if last is not None and packet.pts + shift <= last:  # a splice; a muxer's clock cannot go back
            shift = last + (packet.duration or 1) - packet.pts
        packet.pts = packet.dts = stamp = packet.pts + shift
        self._previous[track] = stamp, shift

    def _convert(self, packet: av.Packet) -> Iterator[av.Packet]:
        track = packet.stream.index
        if track in self._copies:
            packet.stream = self._copies[track]
            yield packet
            return
        for frame in packet.decode():
            assert isinstance(frame, av.AudioFrame)
            yield from self._encoders[track].encode(frame)
