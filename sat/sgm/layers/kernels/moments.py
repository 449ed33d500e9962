"""The mean and variance of each frame's groups of channels."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sgm.layers.deferred import channels_last, wide_dtype
from sgm.parallel.boxes import Box
from sgm.parallel.volume import allocate, pointwise_slices


def frame_moments(x: Tensor, groups: int, slice_bytes: int) -> tuple[Tensor, Tensor]:
    """[B, T, G] means and biased variances, in at least float32. Those of an empty band are zeros."""
    return _FrameMoments.apply(x, groups, slice_bytes)


def _channel_moments(x: Tensor, boxes: list[Box]) -> Iterator[tuple[Tensor, Tensor]]:
    """The [B, T, C] moments of each box of a [B, C, T, H, W] tensor."""
    # One buffer serves all: in glibc's heap, the small results would pin a hole for every box.
    largest = max((box.crop(x).numel() for box in boxes), default=0)
    buffer = x.new_empty(largest, dtype=wide_dtype(x.dtype))
    for box in boxes:
        part = channels_last(box.crop(x))
        part = buffer[: part.numel()].view(part.shape).copy_(part)
        mean = part.mean((2, 3), keepdim=True)
        yield mean[:, :, 0, 0], part.sub_(mean).square_().mean((2, 3))


class _FrameMoments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: int, slice_bytes: int) -> tuple[Tensor, Tensor]:
        batch, channels, frames, height, width = x.shape
        mean, variance = x.new_zeros(2, batch, frames, channels, dtype=wide_dtype(x.dtype))
        boxes = pointwise_slices(x.shape, slice_bytes)
        parts = [
            (slice(box.time.start, box.time.stop), math.prod(box.shape[1:]) / (height * width), *moments)
            for box, moments in zip(boxes, _channel_moments(x, boxes), strict=True)
        ]
        for time, share, part_mean, _ in parts:
            mean[:, time].add_(part_mean, alpha=share)
        by_group = (groups, channels // groups)
        group_mean = mean.unflatten(2, by_group).mean(3)
        centre = _per_channel(group_mean, channels)
        for time, share, part_mean, part_variance in parts:
            variance[:, time].add_(part_variance + (part_mean - centre[:, time]).square_(), alpha=share)
        ctx.slice_bytes = slice_bytes
        ctx.save_for_backward(x, centre)
        return group_mean, variance.unflatten(2, by_group).mean(3)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, mean_gradient: Tensor, variance_gradient: Tensor) -> tuple[Tensor, None, None]:
        x, centre = ctx.saved_tensors
        _, channels, _, height, width = x.shape
        count = max(1, channels // mean_gradient.shape[2] * height * width)
        centre, offset, slope = (
            values.mT[..., None, None]
            for values in (
                centre,
                _per_channel(mean_gradient / count, channels),
                _per_channel(variance_gradient * (2 / count), channels),
            )
        )
        gradient = allocate(x.shape, x.dtype, x.device)
        for box in pointwise_slices(x.shape, ctx.slice_bytes):
            time = slice(box.time.start, box.time.stop)
            centred = box.crop(x) - centre[:, :, time]
            torch.addcmul(offset[:, :, time], centred, slope[:, :, time], out=box.crop(gradient))
        return gradient, None, None


def _per_channel(by_group: Tensor, channels: int) -> Tensor:
    return by_group.repeat_interleave(channels // by_group.shape[2], dim=2)
