"""The files of a job, each with a name that is its own within the input."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from sgm.data.sources.entries import Entry
from sgm.data.video.discovery import join_path
from sgm.data.video.spans import WHOLE, Span
from sgm.errors import UserError
from sgm.io.archives import FilePath
from sgm.io.files import is_folder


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


def name_inputs(root: Path, entries: list[Entry]) -> list[InputFile]:
    """Name the entries that were found in `root`."""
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
    return InputFile(
        entry.path,
        name,
        root=root,
        alone=alone,
        caption=entry.caption,
        span=entry.span,
        table=entry.table,
        problem=entry.problem,
    )
