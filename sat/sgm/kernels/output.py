"""Where one slice of a convolution goes, and what happens to it on the way."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sgm.kernels.refine import Refine
from sgm.volumes.boxes import Box, Shape
from sgm.volumes.volume import Volume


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


def by_channel(values: Tensor | None) -> Tensor | None:
    """[C] as the one voxel that a kernel broadcasts."""
    return None if values is None else values.view(1, -1, 1, 1, 1)


def note_overwritten(out: Tensor, residual: Tensor | None) -> None:
    """After our kernel has written `out`, which may be the residual. Whatever saved that must notice."""
    if residual is not None:
        torch.autograd.graph.increment_version(out)
