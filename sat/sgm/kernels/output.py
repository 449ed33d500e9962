"""Where one slice of a convolution goes, and what happens to it on the way."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sgm.kernels.refine import Refine
from sgm.parallel.boxes import Box, Shape
from sgm.parallel.volume import Volume


class Cells(NamedTuple):
    """A depth-to-space that follows a convolution, and a shortcut that is then added."""

    op: Refine  # from `Backend.interleave`
    shape: Shape  # of the result, [B, C, T, H, W]
    shortcut: Volume | None = None


@dataclass
class RunMoments:
    """A tensor's moments over runs of pixels along its rows, taken as its slices are written."""

    table: Tensor  # [B, bundles of channels, T, H, 2 * runs]: each mean, and the sum of squares about it
    run: int
    groups: int
    columns: int
    is_complete: bool = True


class Output(NamedTuple):
    """A box of the result."""

    values: Tensor
    box: Box
    residual: Tensor | None = None  # the same box of what is added, which may be `values`
    cells: Cells | None = None  # in place of a residual
    moments: RunMoments | None = None
