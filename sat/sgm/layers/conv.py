"""The convolution layer."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from sgm.layers.deferred import Deferred, evaluate
from sgm.layers.kernels.convolve import Job, convolve
from sgm.layers.kernels.direct import Stepping
from sgm.layers.network import Stage
from sgm.parallel.boxes import Reach, Shape
from sgm.parallel.exchange import Fill
from sgm.parallel.region import Region


class Conv(Stage):
    """A convolution that is causal in time and zero-padded in space.

    Args:
        kernel_size: Three sizes, one for all three, or two for a 2-D weight applied to each frame.
        stride: Along time, height and width, or one for all three.
        fill: What precedes frame 0.
        padding: Pixels before and after each spatial axis. By default the kernel is centred.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        fill: Fill = "zeros",
        padding: tuple[int, int] | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        kernel = _triple(kernel_size)
        self.in_channels, self.out_channels, self.fill = in_channels, out_channels, fill
        self.stepping = Stepping(_triple(stride))
        frames, rows, columns = (1, *kernel)[-3:]
        time_stride, row_stride, column_stride = self.stepping.stride
        self.zoom = (1 / time_stride, 1 / row_stride)
        self.reaches = (
            Reach(frames, time_stride, frames - 1),
            Reach(rows, row_stride, *(padding or ((rows - 1) // 2, rows // 2))),
            Reach(columns, column_stride, *(padding or ((columns - 1) // 2, columns // 2))),
        )
        bound = 1 / math.sqrt(in_channels * math.prod(kernel))  # as in nn.Conv3d
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *kernel).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    def forward(self, x: Tensor | Deferred, region: Region, *, add_to: Tensor | None = None) -> Tensor:
        """`add_to` is added to the result, and holds it afterwards if gradients are off."""
        return convolve_piece(
            x, self.weight, self.bias, region, self.reaches, self.stepping, self.fill, self, add_to
        )

    def extra_repr(self) -> str:
        kernel = tuple(self.weight.shape[2:])
        return f"{self.in_channels}, {self.out_channels}, kernel_size={kernel}, stride={self.stepping.stride}"


def convolve_piece(
    x: Tensor | Deferred,
    weight: Tensor,
    bias: Tensor | None,
    region: Region,
    reaches: Sequence[Reach],
    stepping: Stepping,
    fill: Fill = "zeros",
    key: Hashable = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """This rank's piece of the convolution of the whole video. `key` names its history."""
    dtype = _working_dtype(weight)
    weight = weight.to(dtype) if weight.ndim == 5 else weight.to(dtype)[:, :, None]
    if torch.is_grad_enabled() or region.kernels == "plain":
        x = evaluate(x, region.slice_bytes).to(dtype)

    # A kernel smaller than its reach gives that many more outputs (see `upsample_convolve`).
    outputs = region.output_box(reaches)
    sizes = (
        (taps - 1) * dilation + 1 for taps, dilation in zip(weight.shape[2:], stepping.dilation, strict=True)
    )
    shape = tuple(
        len(span) and len(span) + reach.size - size
        for span, reach, size in zip(outputs, reaches, sizes, strict=True)
    )
    opens = 0 in outputs.time and reaches[0].before == reaches[0].size - 1
    job = Job(shape, stepping, region.kernels, region.slice_bytes, fill if opens else None)
    if all(reach == Reach() for reach in reaches):
        return convolve(x, weight, bias, job, add_to)
    with region.extend(x, key, reaches, fill) as extended:
        return convolve(extended, weight, bias, job, add_to)


def _working_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    if (
        weight.dtype != torch.float64
        and torch.amp.is_autocast_available(kind)
        and torch.is_autocast_enabled(kind)
    ):
        return torch.get_autocast_dtype(kind)
    return weight.dtype


def _triple(value: int | Sequence[int]) -> Shape:
    return (value,) * 3 if isinstance(value, int) else tuple(value)
