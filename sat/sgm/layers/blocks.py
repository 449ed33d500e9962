"""The stages that the families share."""

import itertools
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from sgm.kernels.refine import Averages
from sgm.layers.conv import Conv, Delay
from sgm.layers.network import Chain, Stage, stages_in
from sgm.layers.norm import GroupNorm, Norm
from sgm.layers.resample import average, upsample_convolve
from sgm.parallel.region import Region
from sgm.volumes.spill import Activation


class ResidualBlock(Stage):
    """`x + conv2(silu(norm2(conv1(silu(norm1(x))))))`, with `shortcut(x)` for `x` if there is one."""

    shortcut_name = "conv_shortcut"
    spills = True

    def __init__(self, norm1: Norm, conv1: Stage, norm2: Norm, conv2: Stage, shortcut: Stage | None) -> None:
        super().__init__()
        self.norm1 = norm1
        self.conv1 = conv1
        self.norm2 = norm2
        self.conv2 = conv2
        self.register_module(self.shortcut_name, shortcut)
        self.out_channels = conv2.out_channels
        self.conditioned = norm1.conditioned
        self.lag = conv1.lag + conv2.lag
        self.delay = Delay(self.out_channels, self.lag) if self.lag else None
        self.scratch = 1 + len(stages_in(shortcut, self.delay))
        self.keeps_input = shortcut is not None and shortcut.keeps_input

    def forward(self, x: Activation, region: Region, *condition: Tensor) -> Activation:
        hidden = self.conv1(self.norm1.activated(x, region, *condition), region)
        skip = self.skip(x, region)
        region = self.conv1.output_region(region)
        return self.conv2(self.norm2.activated(hidden, region, *condition), region, add_to=skip)

    def skip(self, x: Activation, region: Region) -> Activation:
        """What is added to the second convolution."""
        for layer in (getattr(self, self.shortcut_name), self.delay):
            x = x if layer is None else layer(x, region)
        return x


class Head(Stage):
    """`conv(silu(norm(x)))`, as at the end of a network."""

    spills = True

    def __init__(self, norm: Norm, conv: Stage) -> None:
        super().__init__()
        self.norm = norm
        self.conv = conv
        self.conditioned = norm.conditioned
        self.out_channels = conv.out_channels
        self.zoom = conv.zoom
        self.lag = conv.lag

    def forward(self, x: Activation, region: Region, *condition: Tensor) -> Activation:
        return self.conv(self.norm.activated(x, region, *condition), region)


class Downsample(Stage):
    """Averages `time` frames, then halves the height and width."""

    spills = True

    def __init__(self, channels: int, time: int = 1) -> None:
        super().__init__()
        self.conv = Conv(channels, channels, (3, 3), stride=(1, 2, 2), padding=(0, 1))
        self.out_channels = channels
        self.time = time
        self.zoom = (1 / time, 1 / 2)

    def forward(self, x: Activation, region: Region) -> Activation:
        if self.time == 1:
            return self.conv(x, region)
        pooled = average(x, region, self.time, 1, Averages(self.out_channels, "cthw"))
        return self.conv(pooled, region.zoomed((1 / self.time, 1)))


class Upsample(Stage):
    """Doubles the height and width, and repeats every frame but the first `time` times."""

    spills = True

    def __init__(self, channels: int, time: int = 1) -> None:
        super().__init__()
        self.conv = Conv(channels, channels, (3, 3))
        self.out_channels = channels
        self.time = time
        self.zoom = (time, 2)
        self.scratch = 1.05 + 1 / time

    def forward(self, x: Activation, region: Region) -> Activation:
        return upsample_convolve(x, self.conv, region, self.time)


class Middle(Chain):
    """Two blocks, with attention between them if there is any."""

    def __init__(self, blocks: Iterable[nn.Module], attention: Stage | None) -> None:
        super().__init__()
        self.attentions = nn.ModuleList(stages_in(attention))
        self.resnets = nn.ModuleList(blocks)
        self.out_channels = self.stages()[-1].out_channels

    def stages(self) -> list[Stage]:
        return stages_in(self.resnets[0], self.attentions, self.resnets[1])


def announce_group_norms(stages: Sequence[Stage]) -> None:
    """Set the `norm_groups` of each convolution that a group norm follows. It only saves time."""
    neighbours: list[tuple[nn.Module, nn.Module]] = [*itertools.pairwise(stages)]
    neighbours += [(stage.conv1, stage.norm2) for stage in stages if isinstance(stage, ResidualBlock)]
    for writer, reader in neighbours:
        last = writer.conv2 if isinstance(writer, ResidualBlock) else writer
        convs = [layer for layer in last.modules() if isinstance(layer, Conv)]
        norms = [layer for layer in reader.modules() if isinstance(layer, GroupNorm)]
        if convs and norms:
            convs[-1].norm_groups = norms[0].num_groups
