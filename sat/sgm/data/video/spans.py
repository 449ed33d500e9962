"""A stretch of time within a video, and reading only the frames in it."""

import itertools
import math
import re
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from sgm.data.video.frames import STAMP_ROUNDING, FrameSource, Picture, TimedFrame
from sgm.errors import UserError

Time = float | str | timedelta
"""Seconds, as a number or as text such as "90.5" or "0:01:30.5"."""

_CLOCK = re.compile(r"(?:(\d{1,9}):(?=[0-5]?\d:))?(\d{1,9}):([0-5]?\d(?:\.\d*)?)")
_MAX_SECONDS = 10**9


class Span(NamedTuple):
    """From `start` up to but not including `end`, in seconds from a video's first frame."""

    start: float = 0.0
    end: float = math.inf

    @property
    def suffix(self) -> str:
        """What follows the video's name to tell its spans apart: "@1.5-3", "@1.5-", or "" for all of it."""
        if self == WHOLE:
            return ""
        return f"@{self.start:.15g}-{'' if self.end == math.inf else format(self.end, '.15g')}"


WHOLE = Span()


def parse_span(start: Time | None, end: Time | None) -> Span:
    """Check a start and an end, of which None means the video's own."""
    if start is None and end is None:
        return WHOLE
    span = Span(
        0.0 if start is None else _seconds(start, "start"),
        math.inf if end in (None, math.inf) else _seconds(end, "end"),
    )
    if span.end <= span.start:
        raise UserError(f"The end ({span.end:g} s) must be after the start ({span.start:g} s).")
    return span


def _seconds(time: Time, name: str) -> float:
    try:
        if isinstance(time, str) and ":" in time and (clock := _CLOCK.fullmatch(time.strip())):
            seconds = round(3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]), 9)
        else:
            seconds = time.total_seconds() if isinstance(time, timedelta) else float(time)
    except (ValueError, TypeError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds <= _MAX_SECONDS or time is True or time is False:
        raise UserError(f"The {name} {reprlib.repr(time)} is not a time. Give seconds, or H:MM:SS.s.")
    return seconds


def within_span(source: FrameSource, span: Span, label: object) -> FrameSource:
    """The frames of `source` whose times are in `span`. `label` names the file in an error."""
    return source if span == WHOLE else _SpanSource(source, span, label)


class _SpanSource(FrameSource):
    def __init__(self, source: FrameSource, span: Span, label: object) -> None:
        self._source = source
        self._span = span
        frames = self._in_span(span.start)
        if (first := next(frames, None)) is None:
            raise UserError(
                f"{label} has no frame in its span, {span.suffix[1:]} s: it is {source.duration():g} s "
                "long. Check the start and the end, which are not frame numbers."
            )
        self._from_start: Iterator[TimedFrame[Picture]] | None = itertools.chain([first], frames)
        self.origin = first.start
        count = source.info.frames and max(1, math.ceil((self.duration() - STAMP_ROUNDING) * source.info.fps))
        self.info = replace(source.info, frames=count)

    @property
    def whole(self) -> FrameSource:
        return self._source

    def frames(self, start: float = 0.0) -> Iterator[TimedFrame[Picture]]:
        frames, self._from_start = self._from_start, None
        if frames is None or start > 0:
            frames = self._in_span(self.origin + start)
        for frame in frames:
            yield TimedFrame(frame.start - self.origin, frame.end - self.origin, frame.item)
        self.spliced = self._source.spliced

    def duration(self) -> float:
        return max(0.0, min(self._span.end, self._source.duration()) - self.origin)

    def conversions(self, start: float = 0.0, end: float = math.inf) -> Iterator[set[str]]:
        return self._source.conversions(self.origin + start, min(self._span.end, self.origin + end))

    def close(self) -> None:
        self._source.close()

    def _in_span(self, seek_to: float) -> Iterator[TimedFrame[Picture]]:
        # Both bounds move alike, so that spans which touch share out the frames between them.
        start, end = (time - STAMP_ROUNDING for time in self._span)
        frames = itertools.takewhile(lambda frame: frame.start < end, self._source.frames(max(0, seek_to)))
        return (frame for frame in frames if frame.start >= start)
