"""Where tiles lie along one axis, and how much each counts where they overlap."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Span:
    """One tile along one axis."""

    source: slice  # what the codec reads
    discard: int  # leading outputs that are not part of the result
    start: int  # where the rest begins in the result
    length: int  # how long the rest is; the last tile's may be longer, if the codec rounds up


@dataclass(frozen=True)
class Axis:
    """How one axis is tiled. Sizes are in latents, so that cuts fall on the codec's strides.

    With `lone_first`, position 0 is a latent of its own, and the codec treats every tile's first position
    that way. So each later tile reads one position early and discards what that gives. At a factor of 4:

        frames   0 | 1 2 3 4 | 5 6 7 8 | 9 10 11 12
        latents  0 |    1    |    2    |     3
        tile 0   = = = = = = = = = = =
        tile 1             x = = = = = = = = = = = =      (frame 4, or latent 1, is read and discarded)
    """

    tile: int
    overlap: int
    lone_first: bool = False

    def cut(self, size: int, source_factor: int, result_factor: int) -> list[Span]:
        """Tiles over `size` positions. A latent is `source_factor` of those, and `result_factor` outputs."""
        lead = int(self.lone_first)
        latents = (size - lead) // source_factor
        spans = []
        for begin in range(0, max(1, latents - self.overlap), self.tile - self.overlap):
            end = min(begin + self.tile, latents)
            # The last tile also takes the positions that do not fill a latent.
            source = slice(begin * source_factor, size if end == latents else end * source_factor + lead)
            discard = lead if begin else 0
            length = (end - begin) * result_factor + lead - discard
            spans.append(Span(source, discard, begin * result_factor + discard, length))
        return spans


def fade_in(extent: int) -> Tensor:
    """The later tile's share at each position of an overlap."""
    return torch.arange(extent, dtype=torch.float64, device="cpu") / extent


def blend_weights(starts: list[int], lengths: list[int]) -> list[Tensor]:
    """A weight for each position of each tile: linear fades that sum to one everywhere."""
    weights = [torch.ones(length, dtype=torch.float64, device="cpu") for length in lengths]
    for index in range(1, len(starts)):
        extent = starts[index - 1] + lengths[index - 1] - starts[index]
        weights[index][:extent] *= fade_in(extent)
        weights[index - 1][lengths[index - 1] - extent :] *= 1 - fade_in(extent)

    # Fades alone sum to one only where at most two tiles meet.
    total = weights[0].new_zeros(starts[-1] + lengths[-1])
    for start, weight in zip(starts, weights, strict=True):
        total[start : start + len(weight)] += weight
    return [
        weight / total[start : start + len(weight)] for start, weight in zip(starts, weights, strict=True)
    ]
