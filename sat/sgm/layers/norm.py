"""Norms, whose statistics are those of the whole video."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sgm.errors import UserError
from sgm.kernels import Backend, backend_of
from sgm.kernels.deferred import Deferred, evaluate, wide_dtype
from sgm.kernels.norms import Affine, Standardise
from sgm.parallel.region import Region
from sgm.parallel.windows import FRAME, NormWindow, pool_moments
from sgm.volumes.spill import Activation
from sgm.volumes.volume import Volume, pointwise_slices


class Norm(nn.Module):
    """A norm of [B, C, T, H, W] that the next convolution can compute as it reads its input."""

    conditioned: bool = False
    """Whether it takes the network's input as `condition`."""

    def deferred(self, x: Activation, region: Region, *condition: Tensor, silu: bool) -> Deferred:
        """The norm of `x`, and then SiLU if asked, not yet computed. Subclasses define this."""
        raise NotImplementedError

    def forward(self, x: Activation, region: Region, *condition: Tensor) -> Activation:
        return evaluate(self.deferred(x, region, *condition, silu=False), region.execution)

    def activated(self, x: Activation, region: Region, *condition: Tensor) -> Deferred:
        """`silu(self(x))`, in the form that `Conv` takes without ever storing it."""
        return self.deferred(x, region, *condition, silu=True)


class GroupNorm(Norm):
    """`nn.GroupNorm` of [B, C, T, H, W], with statistics over each norm window of the whole video.

    Args:
        window: The frames that share statistics. By default each frame has its own.
    """

    spills = True

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-6, window: NormWindow = FRAME
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise UserError(
                f"{num_channels} channels do not divide into {num_groups} norm groups. "
                "Change the model's widths or its norm_groups."
            )
        self.num_groups = num_groups
        self.eps = eps
        self.window = window
        self.weight = nn.Parameter(torch.ones(num_channels))
        self.bias = nn.Parameter(torch.zeros(num_channels))

    def deferred(self, x: Activation, region: Region, *condition: Tensor, silu: bool) -> Deferred:
        return modulated(x, *group_affine(x, region, self, self.window), region, silu=silu)


def group_affine(
    x: Activation,
    region: Region,
    norm: GroupNorm | nn.GroupNorm,
    window: NormWindow,
    gain: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The [B, C, T, 1, 1] scale and shift that a group norm amounts to, in at least float32.

    With a `gain` and an `offset`, [B, C, T, h, w], they are those of `norm(x) * gain + offset`.
    """
    backend = backend_of(region, x)
    measure: Callable[..., Any] = _FrameMoments.apply if isinstance(x, Tensor) else _spilled_moments
    mean, variance = measure(x, norm.num_groups, backend, region.execution.slice_bytes)
    affine = Affine(x.shape[1], norm.eps, norm.weight, norm.bias, gain, offset)
    return backend.group_affine(pool_moments(mean, variance, region, window), affine)


class _FrameMoments(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, groups: int, backend: Backend, slice_bytes: int
    ) -> tuple[Tensor, Tensor]:
        mean, variance = backend.frame_moments(x, groups, slice_bytes)
        ctx.backend = backend
        ctx.slice_bytes = slice_bytes
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = ctx.backend.frame_moments_backward(*ctx.saved_tensors, *gradients, ctx.slice_bytes)
        return gradient, None, None, None


def _spilled_moments(x: Volume, groups: int, backend: Backend, slice_bytes: int) -> tuple[Tensor, Tensor]:
    """Each slice's moments are merged into its frames', by Chan's rule."""
    batch, _, frames, _, width = x.shape
    mean, variance = torch.zeros(2, batch, frames, groups, dtype=wide_dtype(x.dtype), device=x.device)
    for box in pointwise_slices(x.shape, slice_bytes):
        time = slice(box.time.start, box.time.stop)
        earlier = box.rows.start * width + len(box.rows) * box.columns.start  # pixels of these frames
        share = 1 / (1 + earlier / math.prod(box.shape[1:]))
        part_mean, part_variance = backend.frame_moments(x.read(box), groups, slice_bytes)
        between = (1 - share) * (part_mean - mean[:, time]).square()
        variance[:, time].lerp_(part_variance + between, share)
        mean[:, time].lerp_(part_mean, share)
    return mean, variance


def modulated(x: Activation, scale: Tensor, shift: Tensor, region: Region, *, silu: bool) -> Deferred:
    """`x * scale + shift`, with a value for each frame and for each cell of a coarser grid of pixels."""
    cell = tuple(fine // max(1, coarse) for fine, coarse in zip(x.shape[3:], scale.shape[3:], strict=True))
    return Deferred(backend_of(region, x).modulate(cell, silu), x.shape, x, scale, shift)


class RMSNorm(Norm):
    """Divides each voxel of [B, C, T, H, W] by the root mean square of its channels, times a learnt gain.

    Args:
        axes: How many axes of length 1 follow the gain's channels, to match a checkpoint.
    """

    spills = True

    def __init__(self, channels: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, *[1] * axes))

    def deferred(self, x: Activation, region: Region, *condition: Tensor, silu: bool) -> Deferred:
        backend = backend_of(region, x)
        return Deferred(backend.unit_length(silu), x.shape, x, backend.cached(self, self._gain))

    def _gain(self) -> Tensor:
        return self.gamma.to(wide_dtype(self.gamma.dtype)).view(1, -1, 1, 1, 1) * len(self.gamma) ** 0.5


class PixelNorm(Norm):
    """An RMS norm of [B, C, T, H, W] with no weights, and with `eps` added to each voxel's mean square.

    Its `condition` is nothing, or a [B, C] shift and scale for `norm(x) * (1 + scale) + shift`.
    """

    spills = True

    def __init__(self, channels: int, eps: float = 1e-8) -> None:
        super().__init__()
        self.channels = channels
        self.eps = eps

    def deferred(self, x: Activation, region: Region, *condition: Tensor, silu: bool) -> Deferred:
        backend = backend_of(region, x)
        root = self.channels**0.5
        if condition:
            shift, scale = (part.to(wide_dtype(x.dtype))[..., None, None, None] for part in condition)
            affine = [root * (1 + scale), shift]
        else:
            affine = [
                torch.full((1, self.channels, 1, 1, 1), root, dtype=wide_dtype(x.dtype), device=x.device)
            ]
        return Deferred(backend.unit_length(silu, self.eps * self.channels), x.shape, x, *affine)


class LayerNorm(Norm):
    """`nn.LayerNorm` over the channels of each voxel of [B, C, T, H, W]."""

    spills = True

    def __init__(self, channels: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def deferred(self, x: Activation, region: Region, *condition: Tensor, silu: bool) -> Deferred:
        affine = (part.view(1, -1, 1, 1, 1) for part in (self.weight, self.bias))
        return Deferred(Standardise(self.eps, silu), x.shape, x, *affine)
