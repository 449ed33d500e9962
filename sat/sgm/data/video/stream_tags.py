"""Keeping the colour tags of one part of a stream off its other parts.

FFmpeg's H.264 and MPEG-2 decoders keep the last tags that they saw where a sequence header states none.
They also start with the last that FFmpeg saw while it probed the file, which may be seconds into it.
In these and in HEVC's, an untagged frame that is held back for reordering gets the tags that hold when
it is released.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import av
from av.video.reformatter import ColorRange

LEAKING_DECODERS = ("h264", "hevc", "mpeg2video")

_UNSPECIFIED = 2  # in H.273, for the matrix, the primaries and the transfer alike
_H264_SPS = 7
_START_CODE = b"\0\0\1"
_MPEG2_SEQUENCE = _START_CODE + b"\xb3"


class StreamTags(NamedTuple):
    """Colour tags by FFmpeg's names. The default states nothing."""

    colorspace: int = _UNSPECIFIED
    color_primaries: int = _UNSPECIFIED
    color_trc: int = _UNSPECIFIED
    color_range: int = ColorRange.UNSPECIFIED

    @classmethod
    def of(cls, holder: av.VideoFrame | av.VideoCodecContext) -> "StreamTags":
        return cls(*(getattr(holder, name) for name in cls._fields))

    def give_to(self, holder: av.VideoFrame | av.VideoCodecContext) -> None:
        for name, value in self._asdict().items():
            setattr(holder, name, value)

    def over(self, earlier: "StreamTags") -> "StreamTags":
        """These tags, with the earlier ones where they state nothing."""
        choices = zip(self, earlier, StreamTags(), strict=True)
        return StreamTags(*(kept if own == nothing else own for own, kept, nothing in choices))


class TagKeeper:
    """Runs one of `LEAKING_DECODERS` so that each sequence starts with the container's `stated` tags."""

    def __init__(self, decoder: av.VideoCodecContext, stated: StreamTags) -> None:
        self._decoder = decoder
        self._is_h264 = decoder.name == "h264"
        # MPEG-2 is always in limited range, which its decoder says only once.
        is_mpeg2 = decoder.name == "mpeg2video"
        self._stated = stated._replace(color_range=ColorRange.MPEG) if is_mpeg2 else stated
        self._header = decoder.extradata or b""
        # MP4 and Matroska put its length before each unit, in place of a start code.
        has_lengths = self._is_h264 and len(self._header) > 4 and self._header[0] == 1
        self._length_bytes = (self._header[4] & 3) + 1 if has_lengths else 0
        self.keeps_tags = decoder.name != "hevc"  # from one sequence header to the next
        if self.keeps_tags:
            self._stated.give_to(decoder)
        decoder.copy_opaque = True

    def decode(self, packet: av.Packet) -> list[av.VideoFrame]:
        """Return the frames that the packet releases, each with the tags of its own sequence."""
        if self.keeps_tags and packet.is_keyframe and self._starts_sequence(bytes(packet)):
            self._stated.give_to(self._decoder)
        note = packet.opaque = SimpleNamespace()  # it comes back on the packet's frame
        frames = self._decoder.decode(packet)
        note.tags = StreamTags.of(self._decoder)
        for frame in frames:
            if (own := getattr(frame.opaque, "tags", note.tags)) != note.tags:  # held back across a change
                own.give_to(frame)
        return frames

    def _starts_sequence(self, data: bytes) -> bool:
        if not self._is_h264:
            return _MPEG2_SEQUENCE in data
        headers = (unit for unit in self._units(data) if unit and unit[0] & 31 == _H264_SPS)
        header = next(headers, b"").rstrip(b"\0")
        # Not a repeated one: a changed matrix makes the decoder drop the pictures that it refers to.
        if is_new := header not in self._header:
            self._header = header
        return is_new

    def _units(self, data: bytes) -> Iterator[bytes]:
        if not self._length_bytes:
            yield from data.split(_START_CODE)
            return
        end = 0
        while (start := end + self._length_bytes) < len(data):
            end = start + int.from_bytes(data[end:start])
            yield data[start:end]
