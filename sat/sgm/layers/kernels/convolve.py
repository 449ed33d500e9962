"""An unpadded convolution, computed in slices of its output."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sgm.layers.deferred import wide_dtype
from sgm.layers.kernels.choice import choose_algorithm
from sgm.layers.kernels.direct import Algorithm, Stepping
from sgm.parallel.boxes import Box, Reach, Shape, slices
from sgm.parallel.exchange import Fill
from sgm.parallel.volume import Volume, allocate, as_volume


@dataclass(frozen=True)
class Job:
    """What a convolution is to produce, and under what limits."""

    outputs: Shape  # [T, H, W]; stated, since the input of an empty shard does not tell
    stepping: Stepping
    kernels: str
    slice_bytes: int
    opening: Fill | None = None  # set if output frame 0 sees only one frame and this padding


def convolve(
    x: Tensor | Volume, weight: Tensor, bias: Tensor | None, job: Job, add_to: Tensor | None = None
) -> Tensor:
    """The convolution in the weight's type, plus `add_to`, which is overwritten if gradients are off."""
    if torch.is_grad_enabled():
        return _Convolve.apply(x, weight, bias, add_to, job)
    return _forward(as_volume(x), weight, bias, job, None if add_to is None else add_to.to(weight.dtype))


def _forward(x: Volume, weight: Tensor, bias: Tensor | None, job: Job, total: Tensor | None) -> Tensor:
    shape = (x.shape[0], len(weight), *job.outputs)
    out = allocate(shape, weight.dtype, x.device) if total is None else total
    offset = weight.new_zeros(()) if bias is None else bias.view(-1, 1, 1, 1)

    def run(kernel: Tensor, outputs: Box, skipped_frames: int = 0) -> None:
        algorithm, parts = _prepare(x, kernel, outputs, job, skipped_frames)
        # The interior goes first, while the borders are still on their way.
        for inputs, box in sorted(parts, key=lambda part: not x.is_ready(part[0])):
            y, target = algorithm.forward(x.read(inputs, algorithm.dtype)), box.crop(out)
            if total is None:
                torch.add(y, offset, out=target)
            else:
                target.add_(y.add_(offset))

    outputs, taps = Box.of(job.outputs), weight.shape[2]
    with _no_autocast(x.device):
        if job.opening is not None and job.kernels != "plain" and taps > 1 and not outputs.is_empty:
            # Frame 0's taps see the same picture or zeros, so one 2-D kernel does for them all.
            flat = weight.sum(2, keepdim=True) if job.opening == "first" else weight[:, :, -1:]
            run(flat, outputs._replace(time=range(1)), (taps - 1) * job.stepping.dilation[0])
            outputs = outputs._replace(time=outputs.time[1:])
        if not outputs.is_empty:
            run(weight, outputs)
    return out


def _prepare(
    x: Volume, weight: Tensor, outputs: Box, job: Job, skipped_frames: int = 0
) -> tuple[Algorithm, list[tuple[Box, Box]]]:
    """The algorithm, and the input and output box of each slice."""
    batch, in_channels = x.shape[:2]
    algorithm = choose_algorithm(weight, job.stepping, batch, outputs.shape, job.kernels, job.slice_bytes)
    axes = zip(
        weight.shape[2:], job.stepping.dilation, job.stepping.stride, (-skipped_frames, 0, 0), strict=True
    )
    reaches = [Reach((taps - 1) * dilation + 1, stride, before) for taps, dilation, stride, before in axes]

    def inputs_of(box: Box) -> Box:
        return Box(*map(Reach.inputs_of, reaches, box))

    def fits(size: Shape) -> bool:
        elements = in_channels * math.prod(inputs_of(Box.of(size)).shape) + len(weight) * math.prod(size)
        return batch * elements * algorithm.dtype.itemsize <= job.slice_bytes

    boxes = [box.placed_in(outputs) for box in slices(outputs.shape, fits, algorithm.tile)]
    return algorithm, [(inputs_of(box), box) for box in boxes]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, add_to: Tensor | None, job: Job
    ) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(x, weight)
        total = None if add_to is None else allocate(add_to.shape, weight.dtype, x.device).copy_(add_to)
        return _forward(as_volume(x), weight, bias, job, total)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias, for_added, _ = ctx.needs_input_grad
        x_total = allocate(x.shape, x.dtype, x.device).zero_() if for_x else None
        bias_total = weight.new_zeros(len(weight), dtype=wide_dtype(weight.dtype)) if for_bias else None
        with _no_autocast(x.device):
            algorithm, parts = _prepare(as_volume(x), weight, Box.of(ctx.job.outputs), ctx.job)
            for inputs, box in parts:
                part, part_gradient = (
                    tensor.to(algorithm.dtype).contiguous(memory_format=torch.channels_last_3d)
                    for tensor in (inputs.crop(x), box.crop(gradient))
                )
                share = algorithm.backward(part, part_gradient, for_x, for_weight)
                if x_total is not None and share is not None:
                    inputs.crop(x_total).add_(share)
                if bias_total is not None:
                    bias_total += part_gradient.sum((0, 2, 3, 4), dtype=bias_total.dtype)
            weight_total = algorithm.weight_gradient().contiguous() if for_weight else None
        return x_total, weight_total, bias_total, gradient if for_added else None, None


def _no_autocast(device: torch.device) -> torch.autocast:
    """Each algorithm picks its own type."""
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False)
