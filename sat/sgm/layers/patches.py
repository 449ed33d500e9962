"""Stages that move values between a cell of voxels and the channels of one."""

import math
from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from sgm.errors import UserError
from sgm.kernels.deferred import Deferred, evaluate
from sgm.kernels.refine import AXES, Averages, FirstCell, Repeats, from_cells, to_cells
from sgm.layers.conv import Delay
from sgm.layers.network import Stage
from sgm.layers.resample import average, coarsen, interleave, refine
from sgm.parallel.region import Region
from sgm.volumes.spill import Activation


class ToPatches(Stage):
    """Space-to-depth: each cell of `time` frames and `space` x `space` pixels becomes one voxel.

    Args:
        order: How a cell's frames (t), rows (h), columns (w) and channels (c) are laid out in the new
            channels, slowest first. The default is the order in memory, which copies fastest.
    """

    spills = True

    def __init__(self, channels: int, time: int, space: int, order: str = AXES) -> None:
        super().__init__()
        self.cell = (time, space)
        self.zoom = (1 / time, 1 / space)
        self.order = order
        self.out_channels = channels * time * space**2

    def forward(self, x: Activation, region: Region) -> Activation:
        if self.cell == (1, 1):
            return x
        flatten = partial(from_cells, order=self.order)
        return evaluate(coarsen(x, region, *self.cell, self.out_channels, flatten), region.execution)


class FromPatches(Stage):
    """Depth-to-space: the inverse of `ToPatches` with the same arguments."""

    spills = True

    def __init__(self, channels: int, time: int, space: int, order: str = AXES) -> None:
        super().__init__()
        self.cell = (time, space)
        self.zoom = (time, space)
        self.order = order
        self.in_channels = channels * time * space**2
        self.out_channels = channels

    def forward(self, x: Activation, region: Region) -> Activation:
        if self.cell == (1, 1):
            return x
        time, space = self.cell
        split = partial(to_cells, time=time, space=space, order=self.order)
        return evaluate(refine(x, region, time, space, self.out_channels, split), region.execution)


class Shuffle(Stage):
    """Depth-to-space that doubles the height and width. Frame 0 keeps the first frame of its cell.

    Args:
        order: As in `ToPatches`. Frame 0 is read as "hwtc" whatever the others are.
    """

    spills = True

    def __init__(self, channels: int, time: int, order: str) -> None:
        super().__init__()
        self.out_channels = channels
        self.time = time
        self.zoom = (time, 2)
        self.order = order

    def forward(self, x: Activation, region: Region) -> Activation:
        if self.time == 1 or (self.order == AXES and not region.first):
            return interleave(x, region, self.time, 2, (self.time, 2, 2))
        shuffled = refine(
            x,
            region,
            self.time,
            2,
            self.out_channels,
            split=partial(to_cells, time=self.time, space=2, order=self.order),
            split_first=lambda voxels: to_cells(voxels, self.time, 2, "hwtc")[:, :, :, :, :1],
        )
        return evaluate(shuffled, region.execution)


class AverageDown(Stage):
    """A shortcut round a downsampling: space-to-depth, then the mean of consecutive channels.

    Args:
        channels: Of the result.
        order: As in `ToPatches`.
    """

    spills = True
    keeps_input = True

    def __init__(self, channels: int, time: int, space: int, order: str, fill: FirstCell) -> None:
        super().__init__()
        self.out_channels = channels
        self.cell = (time, space)
        self.zoom = (1 / time, 1 / space)
        self.order = order
        self.fill = fill

    def forward(self, x: Activation, region: Region) -> Activation:
        averaged = average(x, region, *self.cell, Averages(self.out_channels, self.order), self.fill)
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
        self.out_channels = channels
        self.cell = (time, space)
        self.zoom = (time, space)
        self.order = order
        self.tiled = tiled
        self.first_alone = first_alone
        self.delay = Delay(in_channels, lag) if lag else None
        self.lag = lag * time

    def forward(self, x: Activation, region: Region) -> Activation:
        return evaluate(self.addend(x, region), region.execution)

    def addend(self, x: Activation, region: Region) -> Deferred:
        if self.delay is not None:
            x = self.delay(x, region)
            region = self.delay.output_region(region)
        time, space = self.cell
        repeats = Repeats((time, space, space), self.out_channels, self.order, self.tiled)
        first = replace(repeats, cell=(1, space, space)) if self.first_alone else None
        return refine(x, region, time, space, self.out_channels, repeats, first)


class StillAverageDown(AverageDown):
    """What `AverageDown(channels, time, space, "cthw", "zeros")` makes of frame 0, for every frame.

    It first averages the pixels that no mean separates, so the zeros are added to a smaller tensor.
    """

    spills = True

    def __init__(self, in_channels: int, channels: int, time: int, space: int) -> None:
        super().__init__(channels, 1, space, "cthw", "zeros")
        group = _whole_ratio(in_channels * time * space**2, channels)
        self.pooled = in_channels * space**2 // math.gcd(group, space**2)
        self.combine = partial(_mean_after_zeros, in_channels=in_channels, channels=channels, time=time)
        self.scratch = 1 + self.pooled / channels

    def forward(self, x: Activation, region: Region) -> Activation:
        pooled = evaluate(average(x, region, *self.cell, Averages(self.pooled, self.order)), region.execution)
        region = self.output_region(region)
        return evaluate(coarsen(pooled, region, 1, 1, self.out_channels, self.combine), region.execution)


class StillRepeatUp(RepeatUp):
    """What `RepeatUp(in_channels, channels, time, space, "cthw")` makes of frame 0, for every frame.

    It picks the channels that fill a cell's last frame. A backend may then repeat those as it adds them.
    """

    spills = True

    def __init__(self, in_channels: int, channels: int, time: int, space: int) -> None:
        repeats = _whole_ratio(channels * time * space**2, in_channels)
        later = math.gcd(repeats, space**2)  # the repeats that stay within one frame
        picked = channels * space**2 // later
        super().__init__(picked, channels, 1, space, "cthw")
        self.picked = picked
        self.pick = partial(_last_frame, repeats=repeats // later, channels=channels, time=time)
        self.scratch = 1 + 1 / later

    def addend(self, x: Activation, region: Region) -> Deferred:
        picked = evaluate(coarsen(x, region, 1, 1, self.picked, self.pick), region.execution)
        return super().addend(picked, region)


def _mean_after_zeros(cells: Tensor, in_channels: int, channels: int, time: int) -> Tensor:
    frames = F.pad(cells.flatten(4).unflatten(4, (in_channels, 1, -1)), (0, 0, time - 1, 0))
    return frames.flatten(4).unflatten(4, (channels, -1)).mean(5)


def _last_frame(cells: Tensor, repeats: int, channels: int, time: int) -> Tensor:
    voxels = cells.flatten(4) if repeats == 1 else cells.flatten(4).repeat_interleave(repeats, dim=4)
    return voxels.unflatten(4, (channels, time, -1))[..., -1, :].flatten(4)


def _whole_ratio(in_cell: int, in_voxel: int) -> int:
    if in_cell % in_voxel:
        raise UserError(
            f"A shortcut joins cells of {in_cell} values to voxels of {in_voxel} channels, which must divide "
            "them. Change the widths of the levels."
        )
    return in_cell // in_voxel
