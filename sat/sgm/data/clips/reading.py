"""Read one clip of a video, by seeking in its file or from a cache of decoded videos."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import TypeVar

import numpy as np

from sgm.data.sources.entries import Entry
from sgm.data.video.frames import (
    FrameSource,
    Size,
    TimedFrame,
    VideoInfo,
    covering_size,
    select_frames,
)
from sgm.data.video.opening import as_unreadable_file, open_frames
from sgm.data.video.rgb import RgbConverter
from sgm.data.video.worker import Worker
from sgm.errors import UserError, option

T = TypeVar("T")


class MisfitError(UserError):
    """A video is sound, but too short or too small for the clip."""


@dataclass(frozen=True)
class ClipRequest:
    """A clip of `frames` frames at `fps`.

    Attributes:
        position: Where in the video it starts, in [0, 1).
        least_size: The height and width below which a video is too small.
    """

    frames: int
    fps: Fraction | None
    position: float
    least_size: Size = (0, 0)


@dataclass(frozen=True)
class _CachedVideo:
    frames: list[TimedFrame[np.ndarray]]
    info: VideoInfo
    duration: float

    def frames_from(self, start: float) -> Iterator[TimedFrame[np.ndarray]]:
        first = max(0, bisect.bisect_right(self.frames, start, key=lambda frame: frame.start) - 1)
        return (self.frames[index] for index in range(first, len(self.frames)))


class ClipReader:
    """Reads clips within `timeout` seconds, and caches whole resized videos while they fit in `cache_bytes`.

    Nothing is evicted: all files are drawn equally often, so eviction would not raise the hit rate.
    """

    def __init__(self, timeout: float, cache_bytes: int, channels: int) -> None:
        self._channels = channels
        self._timeout = timeout
        self._free_bytes = cache_bytes
        self._cache: dict[tuple[Entry, Size, Fraction | None], _CachedVideo | None] = {}
        self._timed_out: set[Entry] = set()

    def read(self, entry: Entry, min_size: Size, request: ClipRequest) -> list[np.ndarray]:
        """Return the clip's integer pictures, each `[H, W, channels]` and resized to cover `min_size`."""
        key = entry, min_size, request.fps
        if self._free_bytes and key not in self._cache and entry not in self._timed_out:
            self._cache[key] = self._try_to_cache(*key)
        if video := self._cache.get(key):
            return _select_clip(entry, request, video.frames_from, video.info, video.duration)
        if entry not in self._timed_out:
            try:
                return Worker(self._timeout).run(lambda: _seek_clip(entry, min_size, request, self._channels))
            except TimeoutError:
                self._timed_out.add(entry)
        raise UserError(
            f"{entry.label} gave no clip within {self._timeout:g} s. "
            f"Check the file, or raise {option('timeout')}."
        )

    def _try_to_cache(self, entry: Entry, min_size: Size, fps: Fraction | None) -> _CachedVideo | None:
        decode = partial(_decode_whole, entry, min_size, fps, self._free_bytes, self._channels)
        try:
            video = Worker(self._timeout).run(decode)
        except (UserError, TimeoutError):  # parts of it may still give clips, as they would without a cache
            return None
        if video:
            self._free_bytes -= sum(frame.item.nbytes for frame in video.frames)
        return video


@contextmanager
def _open(entry: Entry, min_size: Size, fps: Fraction | None) -> Iterator[tuple[FrameSource, Size]]:
    """Yield the entry's frames, and the size to which they must be resized to cover `min_size`."""
    with as_unreadable_file(entry.path), closing(open_frames(entry.path, fps, entry.span)) as source:
        yield source, covering_size(source.info, min_size, entry.path)


def _seek_clip(entry: Entry, min_size: Size, request: ClipRequest, channels: int) -> list[np.ndarray]:
    with _open(entry, min_size, request.fps) as (source, size):
        convert = RgbConverter(size, source.high_bit_depth, entry.path, channels)
        pictures = _select_clip(entry, request, source.frames, source.info, source.duration())
        return [convert(picture) for picture in pictures]


def _decode_whole(
    entry: Entry, min_size: Size, fps: Fraction | None, free_bytes: int, channels: int
) -> _CachedVideo | None:
    with _open(entry, min_size, fps) as (source, size):
        max_frames = free_bytes // (size[0] * size[1] * channels * (2 if source.high_bit_depth else 1))
        if (source.info.frames or 1) > max_frames:
            return None
        convert = RgbConverter(size, source.high_bit_depth, entry.path, channels)
        frames = [
            TimedFrame(frame.start, frame.end, convert(frame.item).copy())  # the copy drops FFmpeg's padding
            for frame in itertools.islice(source.frames(), max_frames + 1)
        ]
        if len(frames) > max_frames or source.spliced:
            return None
        return _CachedVideo(frames, source.info, source.duration())


def _select_clip(
    entry: Entry,
    request: ClipRequest,
    frames_from: Callable[[float], Iterator[TimedFrame[T]]],
    video: VideoInfo,
    duration: float,
) -> list[T]:
    if video.height < request.least_size[0] or video.displayed_width < request.least_size[1]:
        raise MisfitError(f"{entry.label} is too small: it is {video.height} high and {video.width} wide.")
    fps = video.fps
    rate = float(request.fps or fps)
    first = int(request.position * max(1, round(duration * rate) - request.frames + 1))
    while True:
        start = first / rate
        chosen = itertools.islice(select_frames(frames_from(start), fps, request.fps, start), request.frames)
        items = [item for _, item in chosen]
        if len(items) == request.frames:
            return items
        if first == 0:
            at_rate = f" at {request.fps} fps" if request.fps else ""
            raise MisfitError(
                f"{entry.label} is too short: it has {len(items)} frames{at_rate}, "
                f"and a clip needs {request.frames}."
            )
        first //= 2  # the header overstated the length
