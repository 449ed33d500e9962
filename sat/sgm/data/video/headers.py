"""What containers state and PyAV does not expose: their length in bytes, a crop and chromaticities."""

import math
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import av

from sgm.data.video.frames import Gamut, Margins
from sgm.io.archives import FilePath, file_size

_TRANSPORT_PACKET = 188
_TRANSPORT_SYNC = b"G"

_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_TRACKS = b"\x16\x54\xae\x6b"
_TRACK_ENTRY = b"\xae"
_VIDEO = b"\xe0"
_PIXEL_CROPS = (b"\x54\xbb", b"\x54\xaa", b"\x54\xcc", b"\x54\xdd")  # in the order of `Margins`

_BEFORE_CLAP = 8 + 8 + 78  # bytes in `stsd` of its own fields, and of its first entry's header and fields

_EXR_START = 8  # bytes of signature and version
_EXR_HEADER = 2**16  # bytes that are searched
_EXR_GAMUT = 2 * b"chromaticities\0" + struct.pack("<i", 32)  # the attribute's name, type and length


class _Part(NamedTuple):
    """An MP4 box or a Matroska element, whose content lies from byte `start` to `end`."""

    kind: bytes
    start: int
    end: int


_Parser = Callable[[BinaryIO, int, int], Iterator[_Part]]


def is_truncated(path: FilePath) -> bool:
    """Return whether the file ends before the length in bytes that its container states.

    PyAV reads most truncated files to their last whole packet and reports a normal end, and frame counts and
    durations are too often wrong in intact files to tell.
    """
    with path.open("rb") as file:
        size = file_size(path)
        head = file.read(3 * _TRANSPORT_PACKET)
        if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
            # Some cameras append data that is not a box.
            return any(b.end > size and b.kind in (b"mdat", b"moov", b"moof") for b in _boxes(file, 0, size))
        if head.startswith(_EBML):
            segment = next(_find(file, _elements, _Part(b"", 0, size), _SEGMENT), None)
            return segment is None or segment.end > size
        if head.startswith(b"RIFF"):
            return _riff_is_truncated(file, size)
        return head[::_TRANSPORT_PACKET] == 3 * _TRANSPORT_SYNC and size % _TRANSPORT_PACKET != 0


def stated_margins(path: FilePath, stream: av.VideoStream, frame: av.VideoFrame) -> Margins:
    """Return the crop that the container asks for. One that does not fit the frame is ignored."""
    whole = _Part(b"", 0, file_size(path))
    with path.open("rb") as file:
        match stream.container.format.name.partition(",")[0]:
            case "mov":
                margins = _clean_aperture(file, whole, stream, frame)
            case "matroska":
                margins = _pixel_crop(file, whole, stream)
            case _:
                return Margins()
    fits = min(margins) >= 0 and min(margins.size(frame.height, frame.width)) > 0
    return margins if fits else Margins()


def exr_gamut(path: FilePath) -> Gamut | None:
    """Return the chromaticities of an OpenEXR file that states them, as one in ACES does."""
    with path.open("rb") as file:
        _, found, rest = file.read(_EXR_HEADER).partition(_EXR_GAMUT)
    if not found:
        return None
    *primaries, white_x, white_y = struct.unpack_from("<8f", rest)
    return white_x, white_y, *primaries


def with_exr_gamut(data: bytes, gamut: Gamut) -> bytes:
    """Add chromaticities to an OpenEXR file of FFmpeg's, whose encoder writes none."""
    attribute = _EXR_GAMUT + struct.pack("<8f", *gamut[2:], *gamut[:2])
    end = _EXR_START
    while data[end]:  # an attribute is a name, a type, a length and a value
        length_at = data.index(0, data.index(0, end) + 1) + 1
        end = length_at + 4 + struct.unpack_from("<i", data, length_at)[0]
    # After the header's closing zero, a table says where each block starts. The first follows the table.
    (blocks,) = struct.unpack_from("<Q", data, end + 1)
    table = [
        struct.pack("<Q", at + len(attribute)) for (at,) in struct.iter_unpack("<Q", data[end + 1 : blocks])
    ]
    return b"".join([data[:end], attribute, b"\0", *table, data[blocks:]])


def _clean_aperture(file: BinaryIO, whole: _Part, stream: av.VideoStream, frame: av.VideoFrame) -> Margins:
    tracks = list(_find(file, _boxes, whole, b"moov", b"trak"))
    for track in tracks[stream.index : stream.index + 1]:
        for table in _find(file, _boxes, track, b"mdia", b"minf", b"stbl", b"stsd"):
            for box in _find(file, _boxes, table._replace(start=table.start + _BEFORE_CLAP), b"clap"):
                file.seek(box.start)
                fields = struct.unpack(">8i", file.read(32))
                if 0 in fields[1::2]:
                    continue
                # Four ratios: the size, and the offset of the centre.
                width, height, x, y = (a / b for a, b in zip(fields[::2], fields[1::2], strict=True))
                top = math.floor((frame.height - height) / 2 + y)
                left = math.floor((frame.width - width) / 2 + x)
                return Margins(
                    top, frame.height - top - round(height), left, frame.width - left - round(width)
                )
    return Margins()


def _pixel_crop(file: BinaryIO, whole: _Part, stream: av.VideoStream) -> Margins:
    tracks = next(_find(file, _elements, whole, _SEGMENT, _TRACKS), None)
    videos = list(_find(file, _elements, tracks, _TRACK_ENTRY, _VIDEO)) if tracks else []
    place = stream.container.streams.video.index(stream)
    crops = dict.fromkeys(_PIXEL_CROPS, 0)
    for video in videos[place : place + 1]:
        for kind, start, end in _elements(file, video.start, video.end):
            if kind in crops:
                file.seek(start)
                crops[kind] = int.from_bytes(file.read(min(8, end - start)))
    return Margins(*crops.values())


def _find(file: BinaryIO, parse: _Parser, parent: _Part, kind: bytes, *deeper: bytes) -> Iterator[_Part]:
    """Yield the parts that a path of kinds leads to from `parent`."""
    for part in parse(file, parent.start, parent.end):
        if part.kind == kind:
            yield from _find(file, parse, part, *deeper) if deeper else [part]


def _boxes(file: BinaryIO, position: int, end: int) -> Iterator[_Part]:
    while position + 8 <= end:
        file.seek(position)
        length = int.from_bytes(file.read(4))
        kind = file.read(4)
        if length == 1:
            length = int.from_bytes(file.read(8))
        position = position + length if length >= 8 else end  # else the box runs to the end of the file
        yield _Part(kind, file.tell(), position)


def _elements(file: BinaryIO, position: int, end: int) -> Iterator[_Part]:
    while position < end:
        file.seek(position)
        kind = _variable_field(file)
        field = _variable_field(file)
        if not field:
            return
        unknown = (1 << 7 * len(field)) - 1  # the length of a live recording
        length = int.from_bytes(field) & unknown
        position = end if length == unknown else file.tell() + length
        yield _Part(kind, file.tell(), position)


def _variable_field(file: BinaryIO) -> bytes:
    first = file.read(1)
    return first and first + file.read(min(7, 8 - first[0].bit_length()))  # leading zeros count the others


def _riff_is_truncated(file: BinaryIO, size: int) -> bool:
    position = 0
    while position < size:  # an AVI above 1 GB is a row of RIFF chunks
        file.seek(position)
        kind = file.read(4)
        length = int.from_bytes(file.read(4), "little")
        if kind != b"RIFF" or length == 0xFFFFFFFF:  # written to a pipe
            return False
        position += 8 + length
    return position > size
