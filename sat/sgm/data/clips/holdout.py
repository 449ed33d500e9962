"""Choose videos that training never sees, and find them again when the data set has moved or grown."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sgm.data.clips.dataset import MAX_ATTEMPTS, ClipDataset
from sgm.data.sources.entries import Entry
from sgm.errors import UserError
from sgm.io.digests import name_digest

Mark = tuple[str, int]
"""A digest of a video's name, and its size. It fits all spans and copies of the video, and shows no path."""

_ONE_IN = 10  # the most that is held out


def choose_videos(dataset: ClipDataset, most: int, earlier: Sequence[Mark] = ()) -> list[Mark]:
    """Return at most `most` videos that each give a clip, and at most a tenth of the data set.

    An `earlier` choice stands if the data set has any of its videos, and enough besides.
    """
    if (found := find_rows(dataset, earlier)) and _leaves_enough(dataset, found):
        return list(earlier)
    groups = dataset.paths.groups(dataset.validates_on_stills)
    rows = [row for group in groups for row in group[1:].tolist()]  # each source keeps its first
    count = min(most, sum(map(len, groups)) // _ONE_IN)
    marks: list[Mark] = []
    for part in range(count):
        candidates = rows[part * len(rows) // count : (part + 1) * len(rows) // count]
        # The second that gives a clip, so that training is left with as many.
        for row in itertools.islice(_usable(dataset, candidates[:MAX_ATTEMPTS]), 1, 2):
            entry = dataset.paths.entry(row)
            marks.append((_name(entry), _size(entry)))
    while marks and not _leaves_enough(dataset, find_rows(dataset, marks)):  # a few videos of many spans
        marks.pop()
    return marks


def find_rows(dataset: ClipDataset, marks: Sequence[Mark]) -> list[int]:
    """Return the rows of `dataset.paths` that `marks` fit."""
    names = {name for name, _ in marks}
    entries = map(dataset.paths.entry, range(len(dataset.paths))) if marks else ()
    return [
        row
        for row, entry in enumerate(entries)
        if (name := _name(entry)) in names and (name, _size(entry)) in marks
    ]


def _usable(dataset: ClipDataset, rows: list[int]) -> Iterator[int]:
    for row in rows:
        try:
            dataset.validation_clip(row)
        except UserError:
            continue  # training reports it when its turn comes
        yield row


def _leaves_enough(dataset: ClipDataset, rows: list[int]) -> bool:
    groups = dataset.paths.groups(dataset.validates_on_stills)
    held_out = set(rows)
    empties_a_source = any(held_out.issuperset(group) for group in groups)
    return not empties_a_source and len(rows) * _ONE_IN <= 2 * sum(map(len, groups))


def _name(entry: Entry) -> str:
    name = entry.member[0] if entry.member else os.path.basename(entry.file)  # noqa: PTH119 (for speed)
    return name_digest(name)


def _size(entry: Entry) -> int:
    if entry.member:
        return entry.member[2]
    path = Path(entry.file)
    files = path.iterdir() if entry.is_frame_folder else [path]
    return sum(file.stat().st_size for file in files if file.is_file())
