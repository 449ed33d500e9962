"""Whether a file ends before its container does.

FFmpeg reads most half-downloaded files to their last whole packet and reports a normal end. Frame counts
and durations cannot expose that, being often wrong in sound files. The container's length in bytes can.
"""

import os
from pathlib import Path
from typing import BinaryIO

_TRANSPORT_PACKET = 188
_TRANSPORT_SYNC = b"G"


def is_cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(3 * _TRANSPORT_PACKET)
        if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
            return _mp4_is_cut(file, size)
        if head.startswith(b"\x1a\x45\xdf\xa3"):
            return _matroska_is_cut(file, size)
        if head.startswith(b"RIFF"):
            return _riff_is_cut(file, size)
        return head[::_TRANSPORT_PACKET] == 3 * _TRANSPORT_SYNC and size % _TRANSPORT_PACKET != 0


def _mp4_is_cut(file: BinaryIO, size: int) -> bool:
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


def _matroska_is_cut(file: BinaryIO, size: int) -> bool:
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


def _riff_is_cut(file: BinaryIO, size: int) -> bool:
    position = 0
    while position < size:  # an AVI above 1 GB is a row of RIFF chunks
        file.seek(position)
        kind, length = file.read(4), int.from_bytes(file.read(4), "little")
        if kind != b"RIFF" or length == 0xFFFFFFFF:  # written to a pipe
            return False
        position += 8 + length
    return position > size
