"""Frame rates, and choosing frames by their timestamps."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar

from sgm.errors import UserError

T = TypeVar("T")

Rate = Fraction | float | str

STAMP_ROUNDING = 0.001  # seconds; Matroska keeps no finer time


class Timed(NamedTuple, Generic[T]):
    """Something on screen from `start` until `end`, in seconds."""

    start: float
    end: float
    item: T


def parse_rate(fps: Rate) -> Fraction:
    """A frame rate from 24, 29.97 or "30000/1001"."""
    try:
        rate = Fraction(fps).limit_denominator(100_000)
    except (ValueError, TypeError, ArithmeticError):
        rate = Fraction(0)
    if rate <= 0:
        raise UserError(f"fps must be a positive number or a ratio such as 30000/1001, not {fps!r}.")
    return rate


def select(
    frames: Iterable[Timed[T]], source_fps: Fraction, fps: Fraction | None, start: float = 0.0
) -> Iterator[tuple[float, T]]:
    """Times and items from `start` on: the one on screen at each tick of `fps`, or all without it."""
    # Look just under half a frame past each tick, so that jitter in the stamps drops or repeats no frame.
    lead = 0.499 / float(max(source_fps, fps or 0))
    step = float(1 / fps) if fps else math.inf
    ticks = 0
    for frame in frames:
        if fps is None:
            if frame.end > start + lead or frame.start >= start:
                yield frame.start, frame.item
            continue
        while (time := start + ticks * step) + lead < frame.end:
            yield time, frame.item
            ticks += 1
