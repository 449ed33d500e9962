"""The convolution layer."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sgm.errors import UserError
from sgm.kernels import backend_of
from sgm.kernels.algorithms import Stepping
from sgm.kernels.convolve import Convolution
from sgm.kernels.deferred import Deferred, LocalOp, channels_first, channels_last, evaluate, working_dtype
from sgm.kernels.output import Cells
from sgm.layers.network import Stage
from sgm.parallel.exchange import Border, Exchange, Fill, HaloVolume, Routes, return_gradients
from sgm.parallel.region import Region
from sgm.volumes.boxes import ReceptiveField, Shape
from sgm.volumes.spill import Activation, Spilled, on_device
from sgm.volumes.volume import TensorVolume, Volume, as_volume


class Conv(Stage):
    """A padded convolution, by default causal in time and with zeros round the picture.

    [B, in_channels, T, H, W] becomes [B, out_channels, T', H', W']. At stride 1 the sizes stay the same.

    Args:
        kernel_size: Three sizes, one for all three, or two for a 2-D weight applied to each frame.
        stride: Along time, height and width, or one for all three.
        fill: What precedes frame 0, and follows the last: "zeros", or "first" for copies of that frame.
        padding: Pixels before and after each spatial axis. By default the kernel is centred.
        border: What those pixels hold: "zeros", "replicate" or "reflect".
        causal: If false, the kernel is centred in time too. It then looks ahead, and a stream runs late.

    Example:
        >>> from sgm.parallel import Grid
        >>> x = torch.randn(1, 3, 9, 32, 32)
        >>> Conv(3, 8, 3)(x, Region.of_shards(x, Grid())).shape
        torch.Size([1, 8, 9, 32, 32])
    """

    spills = True
    keeps_input = True
    norm_groups: int | None = None
    """Those of a group norm that reads the result next. A backend may then take its moments on the way."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        fill: Fill = "zeros",
        padding: tuple[int, int] | None = None,
        bias: bool = True,
        border: Border = "zeros",
        causal: bool = True,
    ) -> None:
        super().__init__()
        kernel = _triple(kernel_size)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.fill = fill
        self.stepping = Stepping(_triple(stride))
        frames, rows, columns = (1, *kernel)[-3:]
        time_stride, row_stride, column_stride = self.stepping.stride
        self.zoom = (1 / time_stride, 1 / row_stride)
        self.border = border
        self.lag = 0 if causal else (frames - 1) // 2
        if border not in get_args(Border):
            raise UserError(f"The padding mode is {border!r}. Choose one of: {', '.join(get_args(Border))}.")
        if self.lag and time_stride > 1:
            raise UserError("A convolution that looks ahead cannot have a stride in time.")
        self.history_channels = (frames - 1) * in_channels
        self.reaches = (
            ReceptiveField(frames, time_stride, frames - 1 - self.lag, self.lag),
            ReceptiveField(rows, row_stride, *(padding or ((rows - 1) // 2, rows // 2))),
            ReceptiveField(columns, column_stride, *(padding or ((columns - 1) // 2, columns // 2))),
        )
        bound = 1 / math.sqrt(in_channels * math.prod(kernel))  # as in nn.Conv3d
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *kernel).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None

    def forward(
        self, x: Activation | Deferred, region: Region, *, add_to: Activation | None = None
    ) -> Activation:
        """The convolution of `x`, plus `add_to`. Without gradients the sum overwrites `add_to`."""
        return convolve_piece(
            x,
            self.weight,
            self.bias,
            region,
            self.reaches,
            self.stepping,
            self.fill,
            self,
            add_to,
            self.border,
            self.norm_groups,
        )

    def extra_repr(self) -> str:
        kernel = tuple(self.weight.shape[2:])
        return f"{self.in_channels}, {self.out_channels}, kernel_size={kernel}, stride={self.stepping.stride}"


class Delay(Stage):
    """Holds its input back by `lag` frames, so that a shortcut stays level with what looks ahead."""

    spills = True

    def __init__(self, channels: int, lag: int) -> None:
        super().__init__()
        self.out_channels = channels
        self.lag = lag
        self.history_channels = lag * channels

    def forward(self, x: Activation, region: Region) -> Activation:
        if (late := region.delayed(self.lag)) is region:
            return x
        with region.exchanged(x, self, region.history_routes(late.boxes, self.lag)) as frames:
            if isinstance(frames, Tensor):
                return frames
            if region.execution.store is None:
                return frames.whole(region.execution.slice_bytes)
            return Spilled.of(frames, region.execution.store, region.execution.slice_bytes)


def convolve_piece(
    x: Activation | Deferred,
    weight: Tensor,
    bias: Tensor | None,
    region: Region,
    reaches: Sequence[ReceptiveField],
    stepping: Stepping,
    fill: Fill = "zeros",
    key: Hashable = None,
    add_to: Activation | None = None,
    border: Border = "zeros",
    norm_groups: int | None = None,
    cells: Cells | None = None,
) -> Any:
    """This rank's piece of the convolution of the whole video.

    Args:
        x: This rank's piece of the input, [B, C, T, H, W].
        weight: [out, in, frames, rows, columns], or without the frames.
        reaches: What the kernel reads along time, height and width.
        key: Names the layer, in the history and in the backend's cache of weights.
        add_to: A residual, shaped like the result.
        norm_groups: As in `Conv`.
        cells: What to spread the result over. Only without gradients, a store and `add_to`.

    Returns:
        A tensor, or `Spilled` if the region has a store.
    """
    backend = backend_of(region, weight)
    dtype = working_dtype(weight)
    weight = weight if weight.ndim == 5 else weight[:, :, None]
    if not backend.rewrites:
        x = evaluate(x, region.execution)
    pointwise = all(reach == ReceptiveField() for reach in reaches)
    if (
        pointwise
        and add_to is None
        and cells is None
        and isinstance(x, Tensor)
        and stepping.groups == 1
        and not region.execution.store
    ):
        # One call that needs no slices or kernels of ours. CogVideoX has two in each norm.
        size = x.numel() // x.shape[1] * (x.shape[1] + len(weight)) * dtype.itemsize
        if size <= region.execution.slice_bytes and backend.strided_method(weight, dtype).dtype == dtype:
            return channels_first(F.linear(channels_last(x).to(dtype).contiguous(), weight.flatten(1), bias))

    # A folded kernel is smaller than the halo that it gets, so it gives extra outputs (`upsample_convolve`).
    outputs = region.delayed(reaches[0].after).output_box(reaches)
    sizes = (
        (taps - 1) * dilation + 1 for taps, dilation in zip(weight.shape[2:], stepping.dilation, strict=True)
    )
    shape = tuple(
        len(span) and len(span) + reach.size - size
        for span, reach, size in zip(outputs, reaches, sizes, strict=True)
    )
    has_first_frame = 0 in outputs.time and reaches[0].before == reaches[0].size - 1
    convolution = Convolution(
        outputs=shape,
        dtype=dtype,
        stepping=stepping,
        backend=backend,
        slice_bytes=region.execution.slice_bytes,
        spills=region.execution.history.spill is not None,
        first_frame_fill=fill if has_first_frame else None,
        key=key,
        norm_groups=norm_groups,
    )

    def convolve(x: Tensor | Volume, routes: Routes | None = None) -> Activation:
        if cells is not None:
            return convolution.forward_to_cells(as_volume(x), weight, bias, cells)
        if region.execution.store is not None:
            out = Spilled(region.execution.store, (x.shape[0], len(weight), *shape), dtype)
            return convolution.forward(as_volume(x), weight, bias, add_to, out)
        if not torch.is_grad_enabled():
            total = None if add_to is None else on_device(add_to).to(dtype)
            return convolution.forward(as_volume(x), weight, bias, total, total)
        op, inputs = (x.op, x.inputs) if isinstance(x, Deferred) else (None, (x,))
        past = None if routes is None else region.execution.history.recall(key)
        y, tail = _Convolve.apply(convolution, routes, op, x.shape, weight, bias, add_to, past, *inputs)
        if routes is not None:
            region.execution.history.keep(key, tail)
        return y

    if pointwise:
        return convolve(x)
    if torch.is_grad_enabled() and backend.rewrites:
        return convolve(x, region.halo_routes(reaches, fill, border))
    with region.extend(x, key, reaches, fill, border) as extended:
        return convolve(extended)


class _Convolve(torch.autograd.Function):
    """A norm, a halo exchange and a convolution in one, so that none of their results need be saved.

    Its second output is the history for the next chunk. Every rank takes and returns history, even if it is
    empty, so that all build the same graph.
    """

    @staticmethod
    def forward(
        ctx: Any,
        convolution: Convolution,
        routes: Routes | None,
        op: LocalOp | None,
        shape: Sequence[int],
        weight: Tensor,
        bias: Tensor | None,
        add_to: Tensor | None,
        past: Tensor | None,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.convolution = convolution
        ctx.routes = routes
        ctx.op = op
        ctx.shape = shape
        sources = _sources(op, shape, inputs, past)
        tail = None
        borders = {}
        if routes is None:
            y = convolution.forward(sources[0], weight, bias, add_to)
        else:
            exchange = Exchange(routes, sources)
            y = convolution.forward(exchange.volume(0), weight, bias, add_to)
            exchange.wait()
            tail = exchange.tensor(1)
            borders = {overlap: part for overlap, part in exchange.inbox.items() if overlap.wanted == 0}
            if not any(ctx.needs_input_grad[7:]):
                ctx.mark_non_differentiable(tail)
        ctx.borders = list(borders)
        ctx.save_for_backward(weight, past, *borders.values(), *inputs)
        return y, tail

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, tail_gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, past, *saved = ctx.saved_tensors
        borders = dict(zip(ctx.borders, saved, strict=False))
        inputs = saved[len(ctx.borders) :]
        for_weight, for_bias, for_added, *for_sources = ctx.needs_input_grad[4:]
        sources = _sources(ctx.op, ctx.shape, inputs, past)
        x = sources[0] if ctx.routes is None else HaloVolume(ctx.routes, 0, sources, borders)
        x_total, *parameters = ctx.convolution.backward(
            x, weight, gradient, any(for_sources), for_weight, for_bias
        )
        leading = (None, None, None, None, *parameters, gradient if for_added else None)
        if x_total is None:
            return *leading, *[None] * len(for_sources)
        past_total = None
        if ctx.routes is not None:
            shapes = [source.shape for source in sources]
            x_total, *rest = return_gradients(ctx.routes, (x_total, tail_gradient), shapes, in_place=True)
            past_total = rest[0] if rest else None
        if ctx.op is None:
            return *leading, past_total, x_total
        return *leading, past_total, *ctx.op.backward(x_total, inputs, ctx.convolution.slice_bytes)


def _sources(
    op: LocalOp | None, shape: Sequence[int], inputs: Sequence[Tensor], past: Tensor | None
) -> list[Volume]:
    """What a rank holds of a convolution's input: its piece, and any frames from the last chunk."""
    piece = TensorVolume(inputs[0]) if op is None else Deferred(op, shape, *inputs)
    return [piece] if past is None else [piece, TensorVolume(past)]


def _triple(value: int | Sequence[int]) -> Shape:
    return (value,) * 3 if isinstance(value, int) else tuple(value)
