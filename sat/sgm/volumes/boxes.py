"""The geometry of a video's parts: boxes, cuts, and what a kernel reads."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


class Box(NamedTuple):
    """Ranges along the last three axes of a [B, C, T, H, W] tensor."""

    time: range
    rows: range
    columns: range

    @staticmethod
    def of(shape: Sequence[int]) -> "Box":
        """The box that covers a tensor of this shape."""
        return Box(*map(range, shape[-3:]))

    @property
    def shape(self) -> Shape:
        return len(self.time), len(self.rows), len(self.columns)

    @property
    def is_empty(self) -> bool:
        return not (self.time and self.rows and self.columns)

    def __and__(self, other: "Box") -> "Box":
        return Box(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in self._beside(other)))

    def along(self, axis: int, span: range) -> "Box":
        """This box with another range along one axis."""
        return self._replace(**{self._fields[axis]: span})

    def covers(self, other: "Box") -> bool:
        """Whether `other` is a non-empty part of this box."""
        return not other.is_empty and self & other == other

    def around(self, inner: "Box") -> list["Box"]:
        """Up to six boxes that make up this one without `inner`."""
        rest = list(self)
        boxes = []
        for axis, (span, kept) in enumerate(self._beside(inner)):
            for side in (range(span.start, kept.start), range(kept.stop, span.stop)):
                rest[axis] = side
                boxes.append(Box(*rest))
            rest[axis] = kept
        return [box for box in boxes if not box.is_empty]

    def within(self, outer: "Box") -> "Box":
        """This box, in coordinates that start at the corner of `outer`."""
        return Box(*(range(a.start - b.start, a.stop - b.start) for a, b in self._beside(outer)))

    def placed_in(self, outer: "Box") -> "Box":
        """The inverse of `within`."""
        return Box(*(range(a.start + b.start, a.stop + b.start) for a, b in self._beside(outer)))

    def crop(self, x: Tensor) -> Tensor:
        """A view of this box of `x`."""
        time, rows, columns = self
        return x[:, :, time.start : time.stop, rows.start : rows.stop, columns.start : columns.stop]

    def _beside(self, other: "Box") -> Iterable[tuple[range, range]]:
        return zip(self, other, strict=True)


NOWHERE = Box.of((0, 0, 0))


class ReceptiveField(NamedTuple):
    """What a kernel reads along one axis: its dilated size, its stride, and the padding at either end."""

    size: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0

    def output_length(self, length: int) -> int:
        """How many outputs `length` inputs give."""
        return max(0, (length + self.before + self.after - self.size) // self.stride + 1)

    def outputs_of(self, held: range, length: int) -> range:
        """The outputs that the rank holding the inputs `held` computes, out of `length` inputs in all."""
        total = self.output_length(length)
        start, stop = (
            total if edge == length else min(ceil_div(edge, self.stride), total)
            for edge in (held.start, held.stop)
        )
        return range(start, stop)

    def inputs_of(self, outputs: range) -> range:
        """The inputs that `outputs` read. Those in the padding lie outside the tensor."""
        start = outputs.start * self.stride - self.before
        return range(start, start + (len(outputs) - 1) * self.stride + self.size if outputs else start)


def balanced_cuts(start: int, stop: int, parts: int) -> tuple[int, ...]:
    """Boundaries of `parts` runs whose lengths differ by at most one, the longer first."""
    length, longer = divmod(stop - start, parts)
    return tuple(start + part * length + min(part, longer) for part in range(parts + 1))


def boxes_between(cuts: Sequence[Sequence[int]]) -> list[Box]:
    """The boxes that cuts along the three axes make, in rank order."""
    runs = ([range(*edges) for edges in itertools.pairwise(axis)] for axis in cuts)
    return [Box(*ranges) for ranges in itertools.product(*runs)]


# Each axis shrinks to its floor before the next is touched: thick slices re-read less of their
# halo, and whole rows stay contiguous.
_FLOORS = ((8, 16, 32), (4, 4, 4), (1, 1, 1))


def slices(
    shape: Sequence[int],
    fits: Callable[[Shape], bool],
    multiples: Shape = (1, 1, 1),
    whole_frames: bool = False,
    whole_rows: bool = True,
) -> list[Box]:
    """Cover `shape` with boxes of even size that `fits` accepts, or as small as `multiples` allows.

    `whole_frames` is for work with no halo in time: a frame is then cut only if it does not fit alone.
    `whole_rows` says the same of a row, since a store moves each part of a cut row in a copy of its own.
    Without it the boxes are nearer to cubes, which suits work with a halo.
    """
    if 0 in shape:
        return []
    rounds: list[Shape] = [(1, *shape[1:])] if whole_frames else []
    if whole_rows:
        rounds += [(frames, rows, shape[2]) for frames, rows, _ in _FLOORS]
    size = list(shape)
    for floors in (*rounds, *_FLOORS):
        for axis, (length, floor, multiple) in enumerate(zip(shape, floors, multiples, strict=True)):
            steps = ceil_div(length, multiple)
            while size[axis] > max(floor, multiple) and not fits(tuple(size)):
                # The fewest parts that are each a step shorter, evened out.
                parts = ceil_div(steps, ceil_div(size[axis], multiple) - 1)
                size[axis] = ceil_div(steps, parts) * multiple
    return boxes_between(
        [(*range(0, length, step), length) for length, step in zip(shape, size, strict=True)]
    )
