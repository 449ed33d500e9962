"""The pixels of one clip: sought in its file, or taken from a cache of whole decoded videos."""

import bisect
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

import numpy as np

from sgm.data.video.frames import (
    FrameSource,
    RgbConverter,
    Size,
    Timed,
    check_frame_size,
    covering_size,
    select_frames,
)
from sgm.data.video.reader import open_source
from sgm.errors import UserError
from sgm.io.files import as_user_error

T = TypeVar("T")


@dataclass(frozen=True)
class ClipRequest:
    """Which frames make a clip. `position` runs from 0, the first clip of a video, up to 1, its last."""

    frames: int
    fps: Fraction | None
    position: float


@dataclass(frozen=True)
class _Decoded:
    frames: list[Timed[np.ndarray]]
    fps: Fraction
    duration: float

    def frames_from(self, start: float) -> Iterator[Timed[np.ndarray]]:
        first = max(0, bisect.bisect_right(self.frames, start, key=lambda frame: frame.start) - 1)
        return (self.frames[index] for index in range(first, len(self.frames)))


class ClipReader:
    """Reads clips within `timeout` seconds, and keeps whole resized videos while they fit in `cache_bytes`.

    Nothing is evicted: all files are drawn equally often, so no video is worth more than another.
    """

    def __init__(self, timeout: float, cache_bytes: int) -> None:
        self._timeout = timeout
        self._free_bytes = cache_bytes
        self._cache: dict[tuple[Path, Size, Fraction | None], _Decoded | None] = {}
        self._hanging: set[Path] = set()

    def read(self, path: Path, least: Size, span: ClipRequest) -> list[np.ndarray]:
        """Pictures `[H, W, 3]` resized to cover `least`."""
        key = path, least, span.fps
        if self._free_bytes and key not in self._cache and path not in self._hanging:
            self._cache[key] = self._admit(*key)
        if video := self._cache.get(key):
            return _choose(path, span, video.frames_from, video.fps, video.duration)
        if path not in self._hanging:
            try:
                return within_timeout(self._timeout, lambda: _seek_clip(path, least, span))
            except TimeoutError:
                self._hanging.add(path)
        raise UserError(
            f"{path} gave no clip within {self._timeout:g} s. Check the file, or raise `timeout`."
        )

    def _admit(self, path: Path, least: Size, fps: Fraction | None) -> _Decoded | None:
        try:
            video = within_timeout(self._timeout, lambda: _decode_whole(path, least, fps, self._free_bytes))
        except (UserError, TimeoutError):  # parts of it may still give clips, as they would without a cache
            return None
        if video:
            self._free_bytes -= sum(frame.item.nbytes for frame in video.frames)
        return video


def _seek_clip(path: Path, least: Size, span: ClipRequest) -> list[np.ndarray]:
    with as_user_error(f"{path} cannot be read"), closing(open_source(path, span.fps)) as source:
        convert = RgbConverter(_resized(path, source, least), source.high_bit_depth, path)
        pictures = _choose(path, span, source.frames, source.info.fps, source.duration())
        return [convert(*picture) for picture in pictures]


def _decode_whole(path: Path, least: Size, fps: Fraction | None, free_bytes: int) -> _Decoded | None:
    with as_user_error(f"{path} cannot be read"), closing(open_source(path, fps)) as source:
        size = _resized(path, source, least)
        room = free_bytes // (size[0] * size[1] * (6 if source.high_bit_depth else 3))
        if (source.info.frames or 1) > room:
            return None
        convert = RgbConverter(size, source.high_bit_depth, path)
        frames = [
            Timed(frame.start, frame.end, convert(*frame.item).copy())  # the copy drops FFmpeg's padding
            for frame in itertools.islice(source.frames(), room + 1)
        ]
        if len(frames) > room or source.spliced:
            return None
        return _Decoded(frames, source.info.fps, source.duration())


def _resized(path: Path, source: FrameSource, least: Size) -> Size:
    size = covering_size((source.info.height, source.info.width), source.info.pixel_aspect, least)
    check_frame_size(*size, f"{path}, resized")
    return size


def _choose(
    path: Path,
    span: ClipRequest,
    frames_from: Callable[[float], Iterator[Timed[T]]],
    fps: Fraction,
    duration: float,
) -> list[T]:
    rate = float(span.fps or fps)
    first = int(span.position * max(1, round(duration * rate) - span.frames + 1))
    while True:
        start = first / rate
        chosen = itertools.islice(select_frames(frames_from(start), fps, span.fps, start), span.frames)
        items = [item for _, item in chosen]
        if len(items) == span.frames:
            return items
        if first == 0:
            at_rate = f" at {span.fps} fps" if span.fps else ""
            raise UserError(
                f"{path} is too short: it has {len(items)} frames{at_rate}, and a clip needs {span.frames}."
            )
        first //= 2  # the header overstated the length


def within_timeout(seconds: float, work: Callable[[], T]) -> T:
    """Raise TimeoutError if `work` takes too long. A blocked read cannot be stopped, so it is left behind."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="clip-reader", daemon=True).start()
    return outcome.result(seconds)
