"""Stages without weights that trade resolution for channels.

`order` spells how a patch's frames (t), rows (h), columns (w) and channels (c) are laid out, slowest
first. The default is the order in memory, which copies fastest.
"""

from torch import Tensor

from sgm.kernels.deferred import evaluate
from sgm.layers.network import Stage
from sgm.layers.resample import coarsen, refine
from sgm.parallel.region import Region

_AXES = "thwc"


class ToPatches(Stage):
    """Each cell of frames and pixels becomes one voxel."""

    def __init__(self, channels: int, time: int, space: int, order: str = _AXES) -> None:
        super().__init__()
        self.cell, self.zoom, self.order = (time, space), (1 / time, 1 / space), order
        self.out_channels = channels * time * space**2

    def forward(self, x: Tensor, region: Region) -> Tensor:
        if self.cell == (1, 1):
            return x

        def flatten(cells: Tensor) -> Tensor:
            return _reordered(cells, _AXES, self.order).flatten(4)

        return evaluate(coarsen(x, region, *self.cell, self.out_channels, flatten), region.slice_bytes)


class FromPatches(Stage):
    """The inverse of `ToPatches`."""

    def __init__(self, channels: int, time: int, space: int, order: str = _AXES) -> None:
        super().__init__()
        self.cell, self.zoom, self.order = (time, space), (time, space), order
        self.in_channels, self.out_channels = channels * time * space**2, channels

    def forward(self, x: Tensor, region: Region) -> Tensor:
        if self.cell == (1, 1):
            return x
        time, space = self.cell
        sizes = {"t": time, "h": space, "w": space, "c": self.out_channels}

        def split(voxels: Tensor) -> Tensor:
            return _reordered(voxels.unflatten(4, [sizes[axis] for axis in self.order]), self.order, _AXES)

        return refine(x, region, time, space, self.out_channels, split)


def _reordered(cells: Tensor, old: str, new: str) -> Tensor:
    return cells.permute(0, 1, 2, 3, *(4 + old.index(axis) for axis in new))
