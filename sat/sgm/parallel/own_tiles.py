"""The tiles and clips of a model that was released with them, so that they define its result."""

import itertools
from dataclasses import dataclass

from sgm.errors import UserError
from sgm.volumes.boxes import ceil_div


@dataclass(frozen=True, kw_only=True)
class OwnTiles:
    """A network runs on each tile of each clip alone, and the results are blended. Sizes are in latents.

    Attributes:
        sides: A tile's rows and columns, or None for whole frames.
        overlaps: The least rows and columns that two neighbours share.
        clip, tail: As in `Timeline`.
        looks_ahead: Whether a clip also takes the next `tail` latents, whose frames fade into the next clip.
    """

    sides: tuple[int, int] | None
    overlaps: tuple[int, int]
    clip: int
    tail: int
    looks_ahead: bool = False

    def __post_init__(self) -> None:
        if self.sides and not all(0 < b < a for a, b in zip(self.sides, self.overlaps, strict=True)):
            raise UserError("A tile's overlap must be at least one latent, and less than its side.")

    @property
    def reach(self) -> int:
        """The latents that a whole clip takes."""
        return self.clip + self.tail if self.looks_ahead else self.clip

    def spans(self, axis: int, length: int) -> list[range]:
        """The fewest tiles that cover the rows (axis 0) or the columns. The first overlaps are the widest."""
        if self.sides is None or length <= self.sides[axis]:
            return [range(length)]
        side = self.sides[axis]
        steps = ceil_div(length - side, side - self.overlaps[axis])
        strides = ((length - side + step) // steps for step in range(steps))
        return [range(start, start + side) for start in itertools.accumulate(strides, initial=0)]
