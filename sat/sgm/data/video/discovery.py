"""List the videos in the folders, files and list files that a user names, without opening any."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from sgm.errors import UserError
from sgm.io.files import PathLike, check_input, decode_text, is_folder, real_path, user_path

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".gif", ".apng"}
    | {".mpg", ".mpeg", ".flv", ".wmv", ".3gp", ".ogv", ".mxf", ".y4m"}
)
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif", ".bmp", ".tif", ".tiff"}
)
LIST_SUFFIXES = frozenset({".txt", ".list", ".lst"})
MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES

Sources = PathLike | Iterable[PathLike]


def find_videos(sources: Sources, frame_folders: bool = True) -> list[Path]:
    """List the videos, still images and folders of numbered frames in `sources`.

    Args:
        sources: One or more videos, folders (searched to any depth) or list files (one path a line).
        frame_folders: Whether a folder of numbered images is one video. If false, they are separate stills.

    Returns:
        Their paths, once each, in an order that is the same on every machine.

    Raises:
        UserError: If a source does not exist or holds no videos.
    """
    found: dict[Path, Path] = {}
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        path = user_path(source)
        if is_folder(path):
            videos = list(_walk(path, frame_folders))
        elif not os.path.lexists(path):
            raise UserError(f"{path} does not exist. Name a video, a folder of videos or a list file.")
        elif path.suffix.lower() in LIST_SUFFIXES:
            videos = list(_read_list(path, frame_folders))
        else:
            videos = [path]
        if not videos:
            raise UserError(f"{path} holds no videos. Looked for {' '.join(sorted(MEDIA_SUFFIXES))}.")
        for video in videos:
            found.setdefault(video.absolute(), video)
    if not found:
        raise UserError("No videos were named. Give a video, a folder of videos or a list file.")
    return list(found.values())


def is_still(path: Path) -> bool:
    """Return whether `path` has an image's suffix. It may still be an animation."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_frame_folder(video: Path) -> bool:
    """Return whether a path from `find_videos` is a folder. A media suffix saves the disk access."""
    return video.suffix.lower() not in MEDIA_SUFFIXES and is_folder(video)


def numbered_frames(folder: Path) -> tuple[str, ...]:
    """Return the names of the folder's images in order, or `()` if they are not one video's frames."""
    return _frame_names(folder.absolute(), folder.stat().st_mtime_ns)


@lru_cache(maxsize=64)  # listing a long video's frames takes longer than reading a clip of them
def _frame_names(folder: Path, modified_ns: int) -> tuple[str, ...]:
    _, files = _scan(folder)
    return tuple(file.name for file in files) if _are_frames(files) else ()


def _are_frames(files: list[Path]) -> bool:
    """Whether these are two or more images whose names differ only in their last number."""
    if len(files) < 2 or not all(map(is_still, files)):
        return False
    return len({re.sub(r"\d+(?=\D*$)", "/", file.name.lower()) for file in files}) == 1


def _natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def _scan(folder: Path) -> tuple[list[Path], list[Path]]:
    """The visible sub-folders and media files, in natural order."""
    try:
        with os.scandir(folder) as entries:
            # Links take the slow test, since `is_dir` raises on one that loops.
            is_subfolder = {
                entry.name: is_folder(entry) if entry.is_symlink() else entry.is_dir()
                for entry in entries
                if not entry.name.startswith(".")
            }
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    paths = [folder / name for name in sorted(is_subfolder, key=_natural_order)]
    files = [path for path in paths if not is_subfolder[path.name] and path.suffix.lower() in MEDIA_SUFFIXES]
    return [path for path in paths if is_subfolder[path.name]], files


def _walk(root: Path, frame_folders: bool) -> Iterator[Path]:
    pending, visited = [root], set()
    while pending:
        folder = pending.pop()
        if (target := real_path(folder)) in visited:  # links can form a loop
            continue
        visited.add(target)
        try:
            folders, files = _scan(folder)
        except UserError as error:
            if folder == root:
                raise
            logger.warning("Left out a folder: %s", error)  # such as a disk's lost+found
            continue
        yield from [folder] if frame_folders and _are_frames(files) else files
        pending += reversed(folders)


def _read_list(path: Path, frame_folders: bool) -> Iterator[Path]:
    check_input(path)
    text = decode_text(path.read_bytes(), path)
    for line_number, line in enumerate(text.splitlines(), start=1):
        line = line.strip()
        if not line or (line.startswith("#") and not os.path.lexists(path.parent / line)):
            continue
        entry = _locate(line, path.parent)
        if entry.suffix.lower() in MEDIA_SUFFIXES:
            yield entry  # if it is missing, whoever reads it says so
        elif not os.path.lexists(entry):
            raise UserError(
                f"{path}, line {line_number}: {line[:200]!r} does not exist. "
                "Write one path a line, absolute or relative to the list."
            )
        else:
            yield from _walk(entry, frame_folders) if is_folder(entry) else [entry]


def _locate(line: str, folder: Path) -> Path:
    """Resolve a line of a list file, allowing for quotes, backslashes and macOS's Unicode form."""
    unquoted = line[1:-1] if line[0] == line[-1] and line[0] in "\"'" else line
    portable = unquoted.replace("\\", "/")
    spellings = [line, unquoted, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]
    # Names on disk are UTF-8 even where the locale is not.
    names = [os.fsdecode(spelling.encode()) for spelling in dict.fromkeys(spellings)]
    paths = [user_path(name) if name.startswith("~/") else folder / name for name in names]
    return paths[0] if len(paths) == 1 else next(filter(os.path.lexists, paths), paths[0])
