"""The mean and variance of each frame's groups of channels, in PyTorch operations."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sgm.kernels.deferred import channels_last, wide_dtype
from sgm.parallel.boxes import Box
from sgm.parallel.volume import allocate, pointwise_slices


def frame_moments(x: Tensor, groups: int, slice_bytes: int) -> tuple[Tensor, Tensor]:
    """[B, T, G] means and biased variances, in at least float32. Those of an empty band are zeros."""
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
    centre = group_mean.repeat_interleave(by_group[1], dim=2)
    for time, share, part_mean, part_variance in parts:
        variance[:, time].add_(part_variance + (part_mean - centre[:, time]).square_(), alpha=share)
    return group_mean, variance.unflatten(2, by_group).mean(3)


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


def frame_moments_backward(
    x: Tensor, mean: Tensor, mean_gradient: Tensor, variance_gradient: Tensor, slice_bytes: int
) -> Tensor:
    """The gradient of `x`, from those of its [B, T, G] moments."""
    count = group_size(x, mean.shape[2])
    centre, offset, slope = (
        per_channel(values, x) for values in (mean, mean_gradient / count, variance_gradient * (2 / count))
    )
    gradient = allocate(x.shape, x.dtype, x.device)
    for box in pointwise_slices(x.shape, slice_bytes):
        time = slice(box.time.start, box.time.stop)
        centred = box.crop(x) - centre[:, :, time]
        torch.addcmul(offset[:, :, time], centred, slope[:, :, time], out=box.crop(gradient))
    return gradient


def group_size(x: Tensor, groups: int) -> int:
    """How many values of one frame a group holds, and at least 1."""
    return max(1, x.shape[1] // groups * x.shape[3] * x.shape[4])


def per_channel(by_group: Tensor, x: Tensor) -> Tensor:
    """[B, T, G] as the [B, C, T, 1, 1] that broadcasts over `x`."""
    return by_group.repeat_interleave(x.shape[1] // by_group.shape[2], dim=2).mT[..., None, None]
