"""Splitting each voxel into a cell of finer ones, in PyTorch operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sgm.kernels.deferred import LocalOp, channels_first, channels_last
from sgm.parallel.boxes import Box, Shape, ceil_div

Regroup = Callable[[Tensor], Tensor]
"""Between coarse voxels [B, T, H, W, C] and their cells [B, T, H, W, frames, rows, columns, C']."""


@dataclass(frozen=True)
class Refine(LocalOp):
    """`split` gives each voxel's cell. Along an axis of length 1, the cell repeats its value."""

    cell: Shape
    leads: Shape  # what is dropped from the first cell along each axis
    split: Regroup
    split_first: Regroup | None = None  # in its place for frame 0, if the piece begins with that

    def locate(self, box: Box) -> Sequence[Box]:
        spans = (
            range((span.start + lead) // cell, ceil_div(span.stop + lead, cell))
            for span, cell, lead in zip(box, self.cell, self.leads, strict=True)
        )
        return [Box(*spans)]

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        voxels, full = channels_last(parts[0]), (-1, -1, -1, -1, *self.cell, -1)
        cells = self.split(voxels).expand(full)
        if self.split_first is not None and box.time.start == 0:
            cells = torch.cat([self.split_first(voxels[:, :1]).expand(full), cells[:, 1:]], 1)
        x = cells.permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4).flatten(1, 2)
        for dim, (span, cell, lead) in enumerate(zip(box, self.cell, self.leads, strict=True), start=1):
            x = x.narrow(dim, (span.start + lead) % cell, len(span))
        return channels_first(x)


class Phases(tuple[int, ...]):
    """The `Regroup` of channels that hold so many frames, rows and columns of a cell, in that order."""

    def __call__(self, voxels: Tensor) -> Tensor:
        return voxels.unflatten(4, (*self, -1))
