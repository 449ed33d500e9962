"""The videos that training draws from: their sources' weights, and the order of their turns."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from sgm.data.sources.entries import Entry
from sgm.data.sources.listing import Search, Sources, as_list, find_entries
from sgm.data.video.images import is_animation
from sgm.data.video.spans import Span
from sgm.errors import UserError, option
from sgm.io.archives import FilePath
from sgm.io.files import PathLike
from sgm.io.packed import PackedList

logger = logging.getLogger(__name__)

_WEIGHT_MARK = "::"


class RandomStream(IntEnum):
    """Independent random streams under one seed."""

    ORDER, SAMPLE, KIND, BUCKET, SOURCE = range(5)


def draw_index(weights: Sequence[float], random: np.random.Generator) -> int:
    """An index, drawn with a chance in proportion to its weight."""
    return int(random.choice(len(weights), p=np.divide(weights, sum(weights))))


class Catalog(Sequence[FilePath]):
    """The paths of a data set's entries, which take about as much memory as their text.

    Args:
        sources: As for `find_videos`. Either all or none end in a weight, as in "clips.csv::3".
        search: How they are read.
        seed: Fixes the order of the turns.
        find_animations: Open each image, to tell animations from stills. Otherwise all count as stills.

    Attributes:
        videos: The rows that are not stills.
    """

    def __init__(self, sources: Sources, search: Search, seed: int, find_animations: bool) -> None:
        self._seed = seed
        self._entries = PackedList[tuple[Any, ...]]()
        self._pools_with_stills: list[_Pool] = []
        self._video_pools: list[_Pool] = []
        for group, weight in _weighted_groups(as_list(sources)):
            first = len(self)
            is_video = np.fromiter(self._add(find_entries(group, search), find_animations), bool)
            rows = np.arange(first, len(self))
            self._pools_with_stills.append(_Pool(rows, weight, seed))
            if is_video.any():
                self._video_pools.append(_Pool(rows[is_video], weight, seed))
        self.videos = self.rows(stills=False)

    def groups(self, stills: bool) -> list[np.ndarray]:
        """The rows that take turns, for each weighted source. `stills` says whether those are among them."""
        return [pool.rows for pool in self._pools(stills)]

    def rows(self, stills: bool) -> np.ndarray:
        """The rows of all `groups`."""
        return np.concatenate([np.arange(0), *self.groups(stills)])

    def leave_out(self, rows: Sequence[int]) -> None:
        """Give `rows` no more turns. The others take theirs as if those had never been listed."""
        for pools in (self._video_pools, self._pools_with_stills):
            kept = [(pool.rows[~np.isin(pool.rows, rows)], pool.weight) for pool in pools]
            pools[:] = [_Pool(own, weight, self._seed) for own, weight in kept if own.size]
        self.videos = self.rows(stills=False)

    def entry(self, row: int) -> Entry:
        """The entry at `row`, without its caption."""
        file, start, end, member = self._entries[row]
        return Entry(file, "", Span(start, end), member)

    def candidates(self, index: int, stills: bool, limit: int, random: np.random.Generator) -> Iterator[int]:
        """Yield the row whose turn sample `index` is, and then rows to try if that one will not do.

        Args:
            stills: Whether stills are among them.
            limit: The most rows to try from one source.
            random: Draws the rows after the first.
        """
        choice = np.random.default_rng([RandomStream.SOURCE, self._seed, index])
        remaining = [(pool.weight, pool.candidates(index, limit, random)) for pool in self._pools(stills)]
        while remaining:
            place = draw_index([weight for weight, _ in remaining], choice)
            if (row := next(remaining[place][1], None)) is None:
                del remaining[place]
            else:
                yield row

    def _pools(self, stills: bool) -> list["_Pool"]:
        return self._pools_with_stills if stills else self._video_pools

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, row: Any) -> Any:
        return (
            [self[each] for each in range(len(self))[row]] if isinstance(row, slice) else self.entry(row).path
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def _add(self, entries: Iterable[Entry], find_animations: bool) -> Iterator[bool]:
        """Store the entries, and yield whether each is a video."""
        has_told = False
        for entry in entries:
            self._entries.append((entry.file, *entry.span, entry.member))
            if not has_told and entry.is_frame_folder:
                has_told = True
                logger.info(
                    "Numbered images, as in %s, are read as the frames of one video. If they are separate "
                    "photos, set %s.",
                    entry.file,
                    option("frame_folders", False),
                )
            yield not entry.is_still or (find_animations and is_animation(entry.path))


class _Pool:
    """Rows that take turns. Each epoch visits them all, in a new order."""

    def __init__(self, rows: np.ndarray, weight: float, seed: int) -> None:
        self.rows = rows
        self.weight = weight
        self._seed = seed
        self._shuffled = -1, rows  # an epoch and its order

    def candidates(self, index: int, limit: int, random: np.random.Generator) -> Iterator[int]:
        count = len(self.rows)
        known, order = self._shuffled
        epoch, turn = divmod(index, count)
        if epoch != known:
            order = self.rows[
                np.random.default_rng([RandomStream.ORDER, self._seed, epoch]).permutation(count)
            ]
            self._shuffled = epoch, order
        first = int(order[turn])
        yield first
        others = self.rows[random.choice(count, min(count, limit), replace=False)]
        yield from (other for other in others.tolist() if other != first)


def without_weight(source: str) -> str:
    """`clips.csv` for `clips.csv::3`. Any other source stays as it is."""
    name, mark, number = source.rpartition(_WEIGHT_MARK)
    if not mark or os.path.lexists(source):
        return source
    try:
        float(number)
    except ValueError:  # a data set of the user's own may give the mark another meaning
        return source
    return name.strip()


def _weighted_groups(sources: list[PathLike]) -> list[tuple[list[PathLike], float]]:
    """Each source with its weight. Sources without weights form one group."""
    marked = [source for source in sources if _WEIGHT_MARK in str(source) and not os.path.lexists(source)]
    if not marked:
        return [(sources, 1.0)]
    groups: list[tuple[list[PathLike], float]] = []
    for source in sources:
        name, _, number = os.fspath(source).rpartition(_WEIGHT_MARK)
        try:
            weight = float(number) if source in marked else math.nan
        except ValueError:
            weight = math.nan
        if not 0 < weight < 1e18:
            raise UserError(
                f"{source} does not end in a weight above 0, such as {_WEIGHT_MARK}1.5. "
                "Give every source a weight, or none."
            )
        groups.append(([name.strip()], weight))
    return groups
