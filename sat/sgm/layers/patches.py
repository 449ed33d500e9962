"""Stages that move values between a cell of voxels and the channels of one."""

from functools import partial

from torch import Tensor

from sgm.kernels.deferred import evaluate
from sgm.layers.conv import Delay
from sgm.layers.network import Stage
from sgm.layers.resample import FirstCell, coarsen, refine
from sgm.parallel.region import Region
from sgm.parallel.spill import Activation

_AXES = "thwc"


class ToPatches(Stage):
    """Space-to-depth: each cell of `time` frames and `space` x `space` pixels becomes one voxel.

    Args:
        order: How a cell's frames (t), rows (h), columns (w) and channels (c) are laid out in the new
            channels, slowest first. The default is the order in memory, which copies fastest.
    """

    spills = True

    def __init__(self, channels: int, time: int, space: int, order: str = _AXES) -> None:
        super().__init__()
        self.cell, self.zoom, self.order = (time, space), (1 / time, 1 / space), order
        self.out_channels = channels * time * space**2

    def forward(self, x: Activation, region: Region) -> Activation:
        if self.cell == (1, 1):
            return x

        def flatten(cells: Tensor) -> Tensor:
            return _reordered(cells, _AXES, self.order).flatten(4)

        return evaluate(coarsen(x, region, *self.cell, self.out_channels, flatten), region.execution)


class FromPatches(Stage):
    """Depth-to-space: the inverse of `ToPatches` with the same arguments."""

    spills = True

    def __init__(self, channels: int, time: int, space: int, order: str = _AXES) -> None:
        super().__init__()
        self.cell, self.zoom, self.order = (time, space), (time, space), order
        self.in_channels, self.out_channels = channels * time * space**2, channels

    def forward(self, x: Activation, region: Region) -> Activation:
        if self.cell == (1, 1):
            return x
        time, space = self.cell

        def split(voxels: Tensor) -> Tensor:
            return to_cells(voxels, time, space, self.order)

        return refine(x, region, time, space, self.out_channels, split)


class AverageDown(Stage):
    """A shortcut round a downsampling: space-to-depth, then the mean of consecutive channels.

    Args:
        channels: Of the result.
        order: As in `ToPatches`.
    """

    spills = True

    def __init__(self, channels: int, time: int, space: int, order: str, fill: FirstCell) -> None:
        super().__init__()
        self.out_channels, self.cell, self.zoom = channels, (time, space), (1 / time, 1 / space)
        self.order, self.fill = order, fill

    def forward(self, x: Activation, region: Region) -> Activation:
        def average(cells: Tensor) -> Tensor:
            return (
                _reordered(cells, _AXES, self.order).flatten(4).unflatten(4, (self.out_channels, -1)).mean(5)
            )

        averaged = coarsen(x, region, *self.cell, self.out_channels, average, self.fill)
        return evaluate(averaged, region.execution)


class RepeatUp(Stage):
    """A shortcut round an upsampling: repeat the channels until they fill a cell, then depth-to-space.

    Args:
        order: As in `ToPatches`.
        tiled: Repeat the channels as a whole (a b a b), and not each in turn (a a b b).
        first_alone: Frame 0's channels fill one frame. Otherwise they fill a cell, whose last frame it keeps.
        lag: The input's frames by which the layers that it bypasses look ahead.
    """

    spills = True

    def __init__(
        self,
        in_channels: int,
        channels: int,
        time: int,
        space: int,
        order: str,
        *,
        tiled: bool = False,
        first_alone: bool = False,
        lag: int = 0,
    ) -> None:
        super().__init__()
        self.out_channels, self.cell, self.zoom = channels, (time, space), (time, space)
        self.order, self.tiled, self.first_alone = order, tiled, first_alone
        self.delay, self.lag = Delay(in_channels, lag) if lag else None, lag * time

    def forward(self, x: Activation, region: Region) -> Activation:
        time, space = self.cell

        def spread(voxels: Tensor, frames: int = time) -> Tensor:
            times = self.out_channels * frames * space**2 // voxels.shape[4]
            repeated = voxels.tile(times) if self.tiled else voxels.repeat_interleave(times, dim=4)
            return to_cells(repeated, frames, space, self.order)

        if self.delay is not None:
            x, region = self.delay(x, region), self.delay.output_region(region)
        first = partial(spread, frames=1) if self.first_alone else None
        return refine(x, region, time, space, self.out_channels, spread, first)


def to_cells(voxels: Tensor, time: int, space: int, order: str) -> Tensor:
    """[B, T, H, W, channels in `order`] as [B, T, H, W, frames, rows, columns, C]."""
    sizes = {"t": time, "h": space, "w": space, "c": voxels.shape[4] // (time * space**2)}
    return _reordered(voxels.unflatten(4, [sizes[axis] for axis in order]), order, _AXES)


def _reordered(cells: Tensor, old: str, new: str) -> Tensor:
    return cells.permute(0, 1, 2, 3, *(4 + old.index(axis) for axis in new))
