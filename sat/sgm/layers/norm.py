"""Norms. Each has `forward`, and `activated`: the norm and SiLU, deferred for the next convolution."""

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.layers.deferred import Deferred, evaluate, wide_dtype
from sgm.layers.kernels.moments import frame_moments
from sgm.layers.kernels.pointwise import Modulate, UnitLength
from sgm.parallel.region import Region
from sgm.parallel.windows import FRAME, NormWindow, pool_moments


class Norm(nn.Module):
    conditioned: bool = False
    """Whether it takes the network's input as `condition`."""

    def deferred(self, x: Tensor, region: Region, *condition: Tensor, silu: bool) -> Deferred:
        raise NotImplementedError

    def forward(self, x: Tensor, region: Region, *condition: Tensor) -> Tensor:
        return evaluate(self.deferred(x, region, *condition, silu=False), region.slice_bytes)

    def activated(self, x: Tensor, region: Region, *condition: Tensor) -> Deferred:
        return self.deferred(x, region, *condition, silu=True)


class GroupNorm(Norm):
    """`nn.GroupNorm` over each norm window of the whole video."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-6, window: NormWindow = FRAME
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise UserError(
                f"{num_channels} channels do not divide into {num_groups} norm groups. "
                "Change the model's widths or its norm_groups."
            )
        self.num_groups, self.eps, self.window = num_groups, eps, window
        self.weight = nn.Parameter(torch.ones(num_channels))
        self.bias = nn.Parameter(torch.zeros(num_channels))

    def deferred(self, x: Tensor, region: Region, *condition: Tensor, silu: bool) -> Deferred:
        return modulated(x, *group_affine(x, region, self, self.window), region, silu=silu)


def group_affine(
    x: Tensor, region: Region, norm: GroupNorm | nn.GroupNorm, window: NormWindow
) -> tuple[Tensor, Tensor]:
    """The [B, C, T, 1, 1] scale and shift that a group norm amounts to, in at least float32."""
    mean, variance = pool_moments(*frame_moments(x, norm.num_groups, region.slice_bytes), region, window)
    by_group = (norm.num_groups, x.shape[1] // norm.num_groups)
    scale = (variance + norm.eps).rsqrt()[..., None].expand(-1, -1, *by_group)
    if norm.weight is not None:
        scale = scale * norm.weight.view(by_group)
    shift = -mean[..., None] * scale
    if norm.bias is not None:
        shift = shift + norm.bias.view(by_group)
    return scale.flatten(2).mT[..., None, None], shift.flatten(2).mT[..., None, None]


def modulated(x: Tensor, scale: Tensor, shift: Tensor, region: Region, *, silu: bool) -> Deferred:
    """`x * scale + shift`, with a value for each frame and for each cell of a coarser grid of pixels."""
    cell = tuple(fine // max(1, coarse) for fine, coarse in zip(x.shape[3:], scale.shape[3:], strict=True))
    return Deferred(Modulate(cell, silu, region.kernels == "compiled"), x.shape, x, scale, shift)


class RMSNorm(Norm):
    """Each voxel's channels over their root mean square. `axes` only shapes the gain as checkpoints do."""

    def __init__(self, channels: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, *[1] * axes))

    def deferred(self, x: Tensor, region: Region, *condition: Tensor, silu: bool) -> Deferred:
        gain = self.gamma.to(wide_dtype(self.gamma.dtype)).view(1, -1, 1, 1, 1) * len(self.gamma) ** 0.5
        return Deferred(UnitLength(silu, region.kernels == "compiled"), x.shape, x, gain)
