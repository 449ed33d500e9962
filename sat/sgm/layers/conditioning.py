"""Layers that read a region's `Conditions`: a timestep, and noise."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgm.kernels.deferred import Deferred, LocalOp, evaluate, wide_dtype
from sgm.parallel.region import Region
from sgm.volumes.boxes import Box
from sgm.volumes.spill import Activation

_FREQUENCIES = 128
_LONGEST_PERIOD = 10000


class TimestepEmbedding(nn.Module):
    """The cosines and sines of the region's timestep, through two linear layers: [B, `channels`].

    A network that has one takes a timestep.
    """

    spills = True

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(2 * _FREQUENCIES, channels)
        self.linear_2 = nn.Linear(channels, channels)

    def forward(self, region: Region, multiplier: Tensor | float = 1) -> Tensor:
        timestep = region.execution.conditions.timestep
        like = self.linear_1.weight
        assert timestep is not None
        steps = torch.arange(_FREQUENCIES, dtype=wide_dtype(like.dtype), device=like.device)
        angles = (timestep.to(steps) * multiplier)[:, None] * _LONGEST_PERIOD ** (-steps / _FREQUENCIES)
        waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(like.dtype)
        return self.linear_2(F.silu(self.linear_1(waves)))


class NoiseInjection(nn.Module):
    """Adds one picture of noise, with a learnt weight for each channel, to every frame of every clip.

    The picture is at the resolution of its stage's output. It is drawn once for a call or a stream.
    """

    spills = True

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, x: Activation, region: Region) -> Activation:
        if (picture := region.execution.conditions.noise.get(self)) is None:
            return x
        own = region.box._replace(time=range(1)).crop(picture[None, None, None])
        noisy = Deferred(_AddNoise(), x.shape, x, own, self.weight[None, :, None])
        return evaluate(noisy, region.execution)


class _AddNoise(LocalOp):
    def locate(self, box: Box) -> Sequence[Box]:
        return box, box._replace(time=range(1)), Box.of((1, 1, 1))

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        x, picture, weight = parts
        return x + (picture * weight).contiguous(memory_format=torch.channels_last_3d)
