"""The files within a tar archive, listed once and then read in place."""

import hashlib
import io
import json
import os
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from sgm.errors import UserError
from sgm.io.files import PathLike, as_user_error, atomic_output, check_readable, real_path, user_path

_INDEX_VERSION = 2
_WORTH_AN_INDEX = 256  # files; a smaller archive is listed in milliseconds

_Place = tuple[str, int, int]  # name, offset, size


@dataclass(frozen=True)
class Member:
    """A file within a tar archive, with the parts of `Path` that reading needs.

    Attributes:
        archive: The tar file.
        name: The path within it.
        offset, size: Where its bytes lie in the archive.
    """

    archive: Path
    name: str
    offset: int
    size: int

    def __fspath__(self) -> str:
        return f"{self.archive}/{self.name}"

    __str__ = __fspath__

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix

    def is_file(self) -> bool:
        return True

    def open(self, mode: str = "rb") -> BinaryIO:
        return io.BufferedReader(_Slice(self))

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()


FilePath = Path | Member
"""A file on disk or in an archive."""


def as_file_path(path: PathLike) -> FilePath:
    """`Path(path)`, unless it is a `Member`."""
    return path if isinstance(path, Member) else Path(path)


def on_disk(path: FilePath) -> Path:
    """The file itself, or the archive that holds it."""
    return path.archive if isinstance(path, Member) else path


def file_size(path: FilePath) -> int:
    """The length in bytes."""
    return path.size if isinstance(path, Member) else path.stat().st_size


def list_members(archive: Path) -> list[Member]:
    """List the files of an uncompressed tar archive, in order. A name may come more than once.

    Listing reads every header, so a long archive's list is kept in the user's cache folder for as long as
    the archive's size and time stay the same.

    Raises:
        UserError: If the archive is missing, compressed, cut short or damaged.
    """
    check_readable(archive)
    status = archive.stat()
    key = repr((str(real_path(archive)), status.st_size, status.st_mtime_ns)).encode()
    folder = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "halo-vae" / "archives"
    index = folder / f"{hashlib.sha256(key).hexdigest()[:32]}.v{_INDEX_VERSION}.json"
    try:
        places = json.loads(index.read_bytes())
    except (OSError, ValueError):
        places = _read_headers(archive)
        if len(places) >= _WORTH_AN_INDEX:
            with suppress(UserError), atomic_output(index) as partial:  # the folder may be read-only
                partial.write_text(json.dumps(places))
    return [Member(archive, *place) for place in places]


def _read_headers(archive: Path) -> list[_Place]:
    problem = f"{archive} is not a whole, uncompressed tar archive"
    fix = "Decompress it if it is compressed, or else copy it again."
    with as_user_error(problem, fix), archive.open("rb") as file, tarfile.open(None, "r:", file) as tar:
        places: list[_Place] = []
        extents: dict[str, tuple[int, int]] = {}
        for header in tar:
            if header.isfile() and not header.issparse():
                extents[header.name] = header.offset_data, header.size
            elif header.islnk() and header.linkname in extents:  # tar stores a hard link's data once
                extents[header.name] = extents[header.linkname]
            else:
                continue
            places.append((header.name, *extents[header.name]))
        # tarfile takes a broken header for the end, which is really a block of zeros.
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError(f"it breaks off at byte {tar.offset}")
    return places


class _Slice(io.RawIOBase):
    """A member's bytes, as a file of their own."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._member.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        # Opened for each read, so that a caller such as Pillow, which never closes it, leaks nothing.
        with self._member.archive.open("rb", buffering=0) as file:
            file.seek(self._member.offset + self._position)
            count = file.readinto(memoryview(buffer)[: max(0, self._member.size - self._position)])
        self._position += count
        return count

    def readall(self) -> bytes:
        buffer = bytearray(max(0, self._member.size - self._position))
        return bytes(buffer[: self.readinto(buffer)])
