"""Find the videos, stills and folders of frames on a disk, without opening any.

Paths are strings here, since making a `Path` for each of a million files takes longer than finding them.
"""

import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from sgm.errors import UserError
from sgm.io.archives import FilePath
from sgm.io.files import is_folder, real_path, user_path

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".gif", ".apng"}
    | {".mpg", ".mpeg", ".flv", ".wmv", ".3gp", ".ogv", ".mxf", ".y4m"}
)
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif", ".bmp", ".tif", ".tiff", ".exr"}
)
MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES
CAPTION_SUFFIX = ".txt"

_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN")  # at the top of a disk
_NUMBERS = re.compile(r"(\d+)")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_CAMERA_NAME = re.compile(r"(img_|_mg_|_?dsc[_fn]?|dji_|gopr|imgp|pict|p)\d{4,}\.", re.IGNORECASE)


def suffix_of(name: str) -> str:
    """Return the text from the last dot on, in lower case, to compare with known suffixes."""
    return name[name.rfind(".") :].lower()


def is_still(path: FilePath) -> bool:
    """Return whether `path` has an image's suffix. It may still be an animation."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_frame_folder(video: FilePath) -> bool:
    """Return whether a path from `find_videos` is a folder. A media suffix saves the disk access."""
    return video.suffix.lower() not in MEDIA_SUFFIXES and is_folder(video)


def numbered_frames(folder: Path) -> tuple[str, ...]:
    """Return the names of the folder's images in order, or `()` if they are not one video's frames."""
    return _frame_names(folder.absolute(), folder.stat().st_mtime_ns)


def walk(root: Path, frame_folders: bool, suffixes: Collection[str] = MEDIA_SUFFIXES) -> Iterator[str]:
    """Yield the files with these suffixes at any depth, in natural order, or a folder for its frames."""
    pending = [root]
    visited = set()
    while pending:
        folder = pending.pop()
        if (target := real_path(folder)) in visited:  # links can form a loop
            continue
        visited.add(target)
        try:
            listing = _scan(folder, suffixes)
        except UserError as error:
            if folder == root or folder.name not in _SYSTEM_FOLDERS:
                raise
            logger.warning("Left out a folder of the system's: %s", error)
            continue
        if frame_folders and listing.frames:
            yield str(folder)
        else:
            yield from (join_path(str(folder), name) for name in listing.files)
        pending += [folder / name for name in reversed(listing.folders)]


def resolve_listed_path(name: str, folder: str) -> str:
    """Resolve a path from a list in `folder`, allowing for quotes, backslashes and macOS's Unicode form."""
    is_plain = name.isascii() and name[0] not in "\"'~." and name[-1] != "/"
    if is_plain and "\\" not in name and "//" not in name and "/." not in name:
        return join_path(folder, name)
    unquoted = name[1:-1] if name[0] == name[-1] and name[0] in "\"'" else name
    portable = unquoted.replace("\\", "/")
    spellings = [name, unquoted, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]
    # Names on disk are UTF-8 even where the locale is not.
    names = [os.fsdecode(each.encode(errors="surrogateescape")) for each in dict.fromkeys(spellings)]
    paths = [user_path(each) if each.startswith("~/") else Path(folder, each) for each in names]
    return str(paths[0] if len(paths) == 1 else next(filter(os.path.lexists, paths), paths[0]))


def join_path(folder: str, name: str) -> str:
    """Return `str(Path(folder, name))` for a name in normal form, in a twentieth of the time."""
    if os.name == "nt":
        return str(Path(folder, name))
    return name if folder == "." or name[0] == "/" else f"{folder.rstrip('/')}/{name}"


class _Listing(NamedTuple):
    """The names in a folder that are not hidden."""

    folders: list[str]
    files: list[str]
    captions: set[str]

    @property
    def frames(self) -> list[str]:
        """The files that are one video's frames, if any. OpenEXR beside them is data, such as depth."""
        if self._are_frames:
            return self.files
        others = self._replace(files=[name for name in self.files if suffix_of(name) != ".exr"])
        return others.files if len(others.files) < len(self.files) and others._are_frames else []

    @property
    def _are_frames(self) -> bool:
        """Whether the files are uncaptioned images, two or more, whose names differ only in a count."""
        if len(self.files) < 2 or not all(suffix_of(name) in IMAGE_SUFFIXES for name in self.files):
            return False
        if any(name.rpartition(".")[0] + CAPTION_SUFFIX in self.captions for name in self.files):
            return False
        patterns = {_LAST_NUMBER.sub("/", name.lower()) for name in self.files}
        return len(patterns) == 1 and "/" in patterns.pop() and _count_evenly(self.files)


def _count_evenly(names: list[str]) -> bool:
    """Whether the last numbers of sorted names rise as frames' do, and not as chosen photos' do."""
    numbers = [int(_NUMBERS.findall(name)[-1]) for name in names]
    gaps = [after - before for before, after in itertools.pairwise(numbers)]
    if _CAMERA_NAME.match(names[0]):  # a time lapse has no gaps
        return set(gaps) == {1}
    is_regular = max(gaps) - min(gaps) <= min(gaps) // 10  # the numbers may be rounded times
    lacks_a_few = 2 * gaps.count(1) >= len(gaps)
    return min(gaps) > 0 and (is_regular or lacks_a_few)


@lru_cache(maxsize=64)  # listing a long video's frames takes longer than reading a clip of them
def _frame_names(folder: Path, modified_ns: int) -> tuple[str, ...]:
    return tuple(_scan(folder, MEDIA_SUFFIXES).frames)


def _natural_order(name: str) -> tuple[list[str | int], str]:
    parts: list = _NUMBERS.split(name.casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def _scan(folder: Path, suffixes: Collection[str]) -> _Listing:
    listing = _Listing([], [], set())
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                # Links take the slow test, since `is_dir` raises on one that loops.
                if is_folder(entry) if entry.is_symlink() else entry.is_dir():
                    listing.folders.append(entry.name)
                elif (suffix := suffix_of(entry.name)) in suffixes:
                    listing.files.append(entry.name)
                elif suffix == CAPTION_SUFFIX:
                    listing.captions.add(entry.name[: -len(suffix)] + suffix)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    listing.folders.sort(key=_natural_order)
    listing.files.sort(key=_natural_order)
    return listing
