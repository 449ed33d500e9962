"""List the videos in whatever a user names: files, folders, list files, manifests and shards."""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import bracex

from sgm.data.sources.columns import Columns
from sgm.data.sources.entries import Entry, read_caption
from sgm.data.sources.folder_tables import FolderTables
from sgm.data.sources.lines import Lines, at_row
from sgm.data.sources.manifests import MANIFEST_SUFFIXES, read_manifest
from sgm.data.sources.shards import SHARD_SUFFIX, read_shard
from sgm.data.video.discovery import (
    CAPTION_SUFFIX,
    MEDIA_SUFFIXES,
    join_path,
    numbered_frames,
    resolve_listed_path,
    suffix_of,
    walk,
)
from sgm.data.video.spans import WHOLE
from sgm.errors import UserError, option
from sgm.io.archives import FilePath, file_size
from sgm.io.files import PathLike, as_user_error, check_readable, is_folder, open_text, user_path

Sources = PathLike | Iterable[PathLike]

LIST_SUFFIXES = frozenset({".txt", ".list", ".lst"})
MAX_EXPANSION = 10**6  # names from one brace pattern

_MAX_LINE = 2**15  # characters of a list's line; no system has longer paths
_KINDS = "a video, a folder of videos, a list file, a manifest or a shard"
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".arrow", ".feather")
_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip")


@dataclass(frozen=True)
class Search:
    """How sources are read. `captions` also reads those in files; `find_videos` describes the others."""

    frame_folders: bool = True
    path_column: str | None = None
    caption_column: str | None = None
    captions: bool = False

    def new_columns(self) -> Columns:
        return Columns(self.path_column, self.caption_column)


def find_videos(
    sources: Sources,
    frame_folders: bool = True,
    *,
    path_column: str | None = None,
    caption_column: str | None = None,
) -> list[FilePath]:
    """List the videos, still images and folders of numbered frames in `sources`.

    Args:
        sources: One or more videos, folders (searched to any depth), list files (one path a line), manifests
            or WebDataset shards. Each may be a brace pattern, such as `shard-{000..099}.tar`.
        frame_folders: Whether a folder of numbered images is one video. If false, they are separate stills.
        path_column, caption_column: Those columns' headings, in a manifest that has others than the usual.

    Returns:
        Their paths, once each, in an order that is the same on every machine. A video within a shard is a
        `sgm.io.archives.Member`, which `VideoReader` takes like a path.

    Raises:
        UserError: If a source does not exist, cannot be read or holds no videos.
    """
    search = Search(frame_folders, path_column, caption_column)
    return list(dict.fromkeys(entry.path for entry in find_entries(sources, search)))


def find_entries(sources: Sources, search: Search) -> Iterator[Entry]:
    """As `find_videos`, but yield each video or span of one, and keep none in memory."""
    seen: set[bytes] = set()
    for key, entry in _identified_entries(sources, search):
        if key not in seen:
            seen.add(key)
            yield entry


def find_captioned_entries(sources: Sources, search: Search) -> list[Entry]:
    """As `find_entries`, but a video that is named twice gets the caption that either place gives it."""
    entries: dict[bytes, Entry] = {}
    for key, entry in _identified_entries(sources, search):
        first = entries.setdefault(key, entry)
        if first.caption and entry.caption not in ("", first.caption):
            places = " and ".join(dict.fromkeys(each.table or "its .txt file" for each in (first, entry)))
            raise UserError(
                f"{entry.label} is named twice, with different captions, in {places}. "
                f"Keep one of them, or pass {option('captions', False)}."
            )
        if first is not entry:
            caption = first.caption or entry.caption
            problem = first.problem or entry.problem
            entries[key] = first._replace(caption=caption, problem=problem)
    if search.caption_column and not any(entry.caption for entry in entries.values()):
        raise UserError(
            f"No video has a caption under {search.caption_column!r}. Check {option('caption_column')}."
        )
    return list(entries.values())


def _identified_entries(sources: Sources, search: Search) -> Iterator[tuple[bytes, Entry]]:
    here = str(Path.cwd())
    if not (sources := as_list(sources)):
        raise UserError(f"No videos were named. Give {_KINDS}.")
    for source in sources:
        entry = None
        for entry in _read_pattern(user_path(source), search):
            yield _identity(entry, here), entry
        if entry is None:
            raise UserError(f"{source} holds no videos. Looked for {' '.join(sorted(MEDIA_SUFFIXES))}.")


def _identity(entry: Entry, here: str) -> bytes:
    """A digest of the file and the span, since a million of these would take hundreds of megabytes."""
    place = join_path(here, f"{entry.file}/{entry.member[0]}" if entry.member else entry.file)
    key = place.encode(errors="surrogatepass") + struct.pack("2d", *entry.span)
    return hashlib.blake2b(key, digest_size=15).digest()


def as_list(sources: Sources) -> list[PathLike]:
    """One source or several, as a list."""
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


def _read_pattern(pattern: Path, search: Search) -> Iterator[Entry]:
    paths = expand_pattern(pattern)
    for path in paths:  # all of them first, since reading the others may take long
        if not os.path.lexists(path):
            raise UserError(f"{path} does not exist. Name {_KINDS}.")
    for path in paths:
        is_list = path.suffix.lower() in LIST_SUFFIXES and not is_folder(path)
        yield from (_read_list if is_list else _read_source)(path, search)


def expand_pattern(pattern: Path) -> list[Path]:
    """The paths that a brace pattern stands for, whether or not they exist."""
    if "{" not in str(pattern) or os.path.lexists(pattern):
        return [pattern]
    try:
        return [Path(name) for name in bracex.iexpand(pattern.as_posix(), True, MAX_EXPANSION)]
    except (bracex.ExpansionLimitException, ValueError, RecursionError):
        raise UserError(f"{pattern} stands for more than {MAX_EXPANSION:,} names. Check it.") from None


def _read_source(path: Path, search: Search) -> Iterator[Entry]:
    suffix = path.suffix.lower()
    if is_folder(path):
        yield from _read_folder(path, search)
    elif suffix in MANIFEST_SUFFIXES:
        yield from read_manifest(path, search.new_columns())
    elif suffix == SHARD_SUFFIX:
        yield from read_shard(path, search.captions, search.caption_column)
    elif suffix in _OTHER_TABLES:
        raise UserError(f"{path} is not a kind of manifest that is read. Save it as CSV, JSON or parquet.")
    elif suffix in _COMPRESSED:
        raise UserError(f"{path} is compressed, so it cannot be read in place. Decompress it first.")
    else:
        yield _loose_file(str(path), search)


def _read_folder(folder: Path, search: Search) -> Iterator[Entry]:
    has_loose_files = False
    for entry in _read_loose_files(folder, search):
        has_loose_files = True
        yield entry
    shards = list(map(Path, walk(folder, frame_folders=False, suffixes={SHARD_SUFFIX})))
    if not has_loose_files:
        for shard in shards:
            yield from _read_source(shard, search)
    elif shards:
        _require_copies(shards, folder)


def _read_loose_files(folder: Path, search: Search) -> Iterator[Entry]:
    tables = FolderTables(folder, search.new_columns, search.captions)
    for found in walk(folder, search.frame_folders):
        files = [found]
        if Entry(found).is_frame_folder and tables.has_captions_in(found):  # so they are stills
            files = [join_path(found, name) for name in numbered_frames(Path(found))]
        for file in files:
            rows = tables.rows_of(file)
            yield from rows
            # A caption beside the file is that of the whole video.
            if not rows or any(row.span == WHOLE for row in rows):
                yield _loose_file(file, search)
    tables.check_used()


def _require_copies(shards: list[Path], folder: Path) -> None:
    """Archives beside loose files are left out, which is right only if those were extracted from them."""
    files = map(Path, walk(folder, frame_folders=False))
    loose = {(file.name, file.stat().st_size) for file in files if file.is_file()}
    for shard in shards:
        try:
            members = [entry.path for entry in read_shard(shard, captions=False)]
        except UserError:  # not a shard, such as PyTorch's checkpoint.pth.tar
            continue
        if packed := next(
            (each for each in members if (Path(each).name, file_size(each)) not in loose), None
        ):
            raise UserError(
                f"{folder} holds both loose files and others in shards, such as {packed}. "
                "Name the shards themselves, or move the kind that you do not mean."
            )


def _loose_file(file: str, search: Search) -> Entry:
    if search.captions and not search.caption_column:
        suffix = suffix_of(file)
        stem = file[: -len(suffix)] if suffix in MEDIA_SUFFIXES else file
        for beside in (stem + CAPTION_SUFFIX, stem + CAPTION_SUFFIX.upper()):
            if os.path.isfile(beside):  # noqa: PTH113
                return Entry(file).with_caption(partial(read_caption, beside))
    return Entry(file)


def _read_list(path: Path, search: Search) -> Iterator[Entry]:
    folder = str(path.parent)
    for number, line in _listed_names(path):
        file = resolve_listed_path(line, folder)
        if suffix_of(file) in MEDIA_SUFFIXES:
            yield _loose_file(file, search)  # if it is missing, whoever reads it says so
            continue
        for each in expand_pattern(Path(file)):
            if not os.path.lexists(each):
                fix = "Write one path a line, absolute or relative to the list."
                raise at_row(path, number, f"{line[:200]!r} does not exist. {fix}")
            yield from _read_source(each, search)


def _listed_names(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are neither empty nor comments, with their numbers."""
    check_readable(path)
    with as_user_error(f"{path} is damaged, or is not text", "Save it again."), open_text(path) as file:
        lines = Lines(file, path, _MAX_LINE)
        for line in map(str.strip, lines):
            if line and (not line.startswith("#") or os.path.lexists(path.parent / line)):
                yield lines.number, line
            lines.start_row()
