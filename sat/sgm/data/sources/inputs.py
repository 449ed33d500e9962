"""The videos or latents that a path names."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from sgm.data.latents.file import LATENT_SUFFIXES
from sgm.data.latents.formats import TEXT_CACHE
from sgm.data.sources.entries import Entry
from sgm.data.sources.listing import Search, find_captioned_entries, find_entries
from sgm.data.video.discovery import join_path, walk
from sgm.data.video.spans import WHOLE, Span
from sgm.errors import UserError
from sgm.io.archives import FilePath
from sgm.io.files import PathLike, is_folder, user_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputFile:
    """One video or latent to process.

    Attributes:
        path: The file, or the folder of frames.
        name: Its path within `root`, so that a/x.mp4 and b/x.mp4 stay apart, followed by its span.
        root: The file, folder, list, manifest or pattern that the user named.
        alone: Whether the user named just this file.
        caption: Its caption, or "".
        span: The part of the video to read.
        first_frame: Tells apart the clips that `encode_videos` has cut from it.
        table: The manifest whose row it is.
        problem: Why its caption cannot be read, or "". A job lists such a file as failed.
    """

    path: FilePath
    name: str
    root: Path
    alone: bool
    caption: str = ""
    span: Span = WHOLE
    first_frame: int = 0
    table: str | None = None
    problem: str = ""

    def __hash__(self) -> int:
        return hash(self.name) + self.first_frame  # paths are slow to hash

    @property
    def video_name(self) -> str:
        """`name` without the span."""
        return self.name.removesuffix(self.span.suffix)

    def at(self, first_frame: int) -> Self:
        """The clip of this video that starts at that frame."""
        return replace(self, first_frame=first_frame) if first_frame else self


def list_videos(
    source: PathLike,
    frame_folders: bool = True,
    captions: bool = False,
    *,
    path_column: str | None = None,
    caption_column: str | None = None,
) -> list[InputFile]:
    """The videos in `source`, as for `find_videos`, with their spans and, if asked, their captions."""
    root = user_path(source)
    if root.suffix.lower() in LATENT_SUFFIXES and not is_folder(root):
        raise UserError(f"{root} is a latent, and this task reads videos. Pass --task decode.")
    search = Search(frame_folders, path_column, caption_column, captions)
    entries = list((find_captioned_entries if captions else find_entries)(source, search))
    if folder := next((entry.file for entry in entries if entry.is_frame_folder), None):
        logger.info("Numbered images, as in %s, are one video. --no-frame-folders keeps them stills.", folder)
    return _name_files(root, entries)


def list_latents(source: PathLike) -> list[InputFile]:
    """The latent file `source`, or those at any depth of that folder. Hidden files are left out."""
    root = user_path(source)
    if not os.path.lexists(root):
        raise UserError(f"{root} does not exist. Name a latent file, or a folder of them.")
    if not is_folder(root):
        return _name_files(root, [Entry(str(root))])
    found = walk(root, frame_folders=False, suffixes=LATENT_SUFFIXES)
    paths = [path for path in found if not TEXT_CACHE.fullmatch(Path(path).name)]
    if not paths:
        raise UserError(f"{root} holds no latents. Looked for {' '.join(LATENT_SUFFIXES)}.")
    return _name_files(root, [Entry(path) for path in paths])


def _name_files(root: Path, entries: list[Entry]) -> list[InputFile]:
    # Not resolved, since links may lead out of the folder.
    here = str(Path.cwd())
    places = [os.path.normpath(join_path(here, entry.file)) for entry in entries]
    if entries[0].path == root and entries[0].span == WHOLE and len(entries) == 1:
        return [_input_file(entries[0], Path(places[0]).name, root, alone=True)]
    # A list may name videos outside its own folder. The first and last in order have the least in common.
    folder = os.path.abspath(root if is_folder(root) else root.parent)  # noqa: PTH100
    ends = [extreme(place + os.sep for place in places) for extreme in (min, max)]
    try:
        top = os.path.commonpath([folder, *ends]).rstrip(os.sep) + os.sep
    except ValueError:
        raise UserError(f"{root} names videos on another drive. Keep it on the same one.") from None
    files = []
    for entry, place in zip(entries, places, strict=True):
        name = place[len(top) :].replace(os.sep, "/") or Path(place).name
        name = f"{name}/{entry.member[0]}" if entry.member else name
        files.append(_input_file(entry, name + entry.span.suffix, root, alone=False))
    return files


def _input_file(entry: Entry, name: str, root: Path, alone: bool) -> InputFile:
    return InputFile(entry.path, name, root, alone, entry.caption, entry.span, 0, entry.table, entry.problem)
