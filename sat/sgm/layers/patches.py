"""Stages without weights that trade resolution for channels."""

from torch import Tensor

from sgm.layers.deferred import evaluate
from sgm.layers.network import Stage
from sgm.layers.resample import coarsen, refine
from sgm.parallel.region import Region


class ToPatches(Stage):
    """Each cell of frames and pixels becomes one voxel. Its channels are ordered (C, frame, column, row)."""

    def __init__(self, channels: int, time: int, space: int) -> None:
        super().__init__()
        self.cell, self.zoom = (time, space), (1 / time, 1 / space)
        self.out_channels = channels * time * space**2

    def forward(self, x: Tensor, region: Region) -> Tensor:
        if self.cell == (1, 1):
            return x
        patches = coarsen(
            x,
            region,
            *self.cell,
            self.out_channels,
            lambda cells: cells.permute(0, 1, 2, 3, 7, 4, 6, 5).flatten(4),
        )
        return evaluate(patches, region.slice_bytes)


class FromPatches(Stage):
    """The inverse of `ToPatches`."""

    def __init__(self, channels: int, time: int, space: int) -> None:
        super().__init__()
        self.cell = self.zoom = (time, space)
        self.in_channels, self.out_channels = channels * time * space**2, channels

    def forward(self, x: Tensor, region: Region) -> Tensor:
        if self.cell == (1, 1):
            return x
        time, space = self.cell

        def split(voxels: Tensor) -> Tensor:
            return voxels.unflatten(4, (self.out_channels, time, space, space)).permute(
                0, 1, 2, 3, 5, 7, 6, 4
            )

        return refine(x, region, time, space, self.out_channels, split)
