"""List the videos in whatever a user names: files, folders, list files, manifests and shards."""

import hashlib
import logging
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import bracex

from sgm.data.entries import Entry, read_caption
from sgm.data.manifests import MANIFEST_SUFFIXES, read_manifest
from sgm.data.shards import SHARD_SUFFIX, read_shard
from sgm.data.video.discovery import CAPTION_SUFFIX, MEDIA_SUFFIXES, join_path, locate, suffix_of, walk
from sgm.errors import UserError
from sgm.io.archives import FilePath
from sgm.io.files import PathLike, check_input, decode_text, is_folder, user_path

logger = logging.getLogger(__name__)

Sources = PathLike | Iterable[PathLike]

LIST_SUFFIXES = frozenset({".txt", ".list", ".lst"})
MAX_EXPANSION = 10**6  # names from one brace pattern

_KINDS = "a video, a folder of videos, a list file, a manifest or a shard"
_OTHER_TABLES = (".json", ".xlsx", ".xls", ".ods", ".arrow", ".feather")
_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip")


def find_videos(sources: Sources, frame_folders: bool = True) -> list[FilePath]:
    """List the videos, still images and folders of numbered frames in `sources`.

    Args:
        sources: One or more videos, folders (searched to any depth), list files (one path a line), manifests
            or WebDataset shards. Each may be a brace pattern, such as `shard-{000..099}.tar`.
        frame_folders: Whether a folder of numbered images is one video. If false, they are separate stills.

    Returns:
        Their paths, once each, in an order that is the same on every machine. A video within a shard is a
        `sgm.io.archives.Member`, which `VideoReader` takes like a path.

    Raises:
        UserError: If a source does not exist, cannot be read or holds no videos.
    """
    return list(dict.fromkeys(entry.path for entry in find_entries(sources, frame_folders)))


def find_entries(sources: Sources, frame_folders: bool = True, captions: bool = False) -> Iterator[Entry]:
    """As `find_videos`, but yield each video or span of one. `captions` also reads those in files."""
    seen: set[bytes] = set()
    here, has_warned = str(Path.cwd()), not captions
    for source in as_list(sources):
        entry = None
        for entry in _read_pattern(user_path(source), frame_folders, captions):
            if (key := _identity(entry, here)) not in seen:
                seen.add(key)
                yield entry
            elif entry.caption and not has_warned:
                has_warned = True
                logger.warning("%s is named twice. Such a video keeps only its first caption.", entry.label)
        if entry is None:
            raise UserError(f"{source} holds no videos. Looked for {' '.join(sorted(MEDIA_SUFFIXES))}.")
    if not seen:
        raise UserError(f"No videos were named. Give {_KINDS}.")


def _identity(entry: Entry, here: str) -> bytes:
    """A digest of the file and the span, since a million of these would take hundreds of megabytes."""
    place = join_path(here, f"{entry.file}/{entry.member[0]}" if entry.member else entry.file)
    key = place.encode(errors="surrogatepass") + struct.pack("2d", *entry.span)
    return hashlib.blake2b(key, digest_size=15).digest()


def as_list(sources: Sources) -> list[PathLike]:
    """One source or several, as a list."""
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


def _read_pattern(pattern: Path, frame_folders: bool, captions: bool) -> Iterator[Entry]:
    paths = expand_pattern(pattern)
    for path in paths:  # all of them first, since reading the others may take long
        if not os.path.lexists(path):
            raise UserError(f"{path} does not exist. Name {_KINDS}.")
    for path in paths:
        is_list = path.suffix.lower() in LIST_SUFFIXES and not is_folder(path)
        yield from (_read_list if is_list else _read_source)(path, frame_folders, captions)


def expand_pattern(pattern: Path) -> list[Path]:
    """The paths that a brace pattern stands for, whether or not they exist."""
    if os.path.lexists(pattern):
        return [pattern]
    try:
        return [Path(name) for name in bracex.iexpand(pattern.as_posix(), True, MAX_EXPANSION)]
    except (bracex.ExpansionLimitException, ValueError, RecursionError):
        raise UserError(f"{pattern} stands for more than {MAX_EXPANSION:,} names. Check it.") from None


def _read_source(path: Path, frame_folders: bool, captions: bool) -> Iterator[Entry]:
    suffix = path.suffix.lower()
    if is_folder(path):
        yield from _read_folder(path, frame_folders, captions)
    elif suffix in MANIFEST_SUFFIXES:
        yield from read_manifest(path)
    elif suffix == SHARD_SUFFIX:
        yield from read_shard(path, captions)
    elif suffix in _OTHER_TABLES:
        raise UserError(f"{path} is not a kind of manifest that is read. Save it as CSV, JSONL or parquet.")
    elif suffix in _COMPRESSED:
        raise UserError(f"{path} is compressed, so it cannot be read in place. Decompress it first.")
    else:
        yield _loose_file(str(path), captions)


def _read_folder(folder: Path, frame_folders: bool, captions: bool) -> Iterator[Entry]:
    file = None
    for file in walk(folder, frame_folders):
        yield _loose_file(file, captions)
    if file is None:  # an archive beside loose videos is more likely a copy of them
        for shard in walk(folder, frame_folders=False, suffixes={SHARD_SUFFIX}):
            yield from read_shard(Path(shard), captions)


def _loose_file(file: str, captions: bool) -> Entry:
    if captions:
        suffix = suffix_of(file)
        beside = (file[: -len(suffix)] if suffix in MEDIA_SUFFIXES else file) + CAPTION_SUFFIX
        if os.path.isfile(beside):  # noqa: PTH113
            return Entry(file, read_caption(beside))
    return Entry(file)


def _read_list(path: Path, frame_folders: bool, captions: bool) -> Iterator[Entry]:
    check_input(path)
    text, folder = decode_text(path.read_bytes(), path), str(path.parent)
    for line_number, line in enumerate(text.splitlines(), start=1):
        line = line.strip()
        if not line or (line.startswith("#") and not os.path.lexists(path.parent / line)):
            continue
        file = locate(line, folder)
        if suffix_of(file) in MEDIA_SUFFIXES:
            yield _loose_file(file, captions)  # if it is missing, whoever reads it says so
            continue
        for each in expand_pattern(Path(file)):
            if not os.path.lexists(each):
                raise UserError(
                    f"{path}, line {line_number}: {line[:200]!r} does not exist. "
                    "Write one path a line, absolute or relative to the list."
                )
            yield from _read_source(each, frame_folders, captions)
