"""The backend for GPUs: one kernel before each convolution's multiplications, and one after."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sgm.kernels import cost
from sgm.kernels.algorithms import Limits, Planes
from sgm.kernels.backend import Backend, Method
from sgm.kernels.deferred import Deferred, LocalOp, wide_dtype
from sgm.kernels.norms import Modulate, UnitLength, group_size, per_channel
from sgm.kernels.refine import Phases, Refine
from sgm.kernels.transforms import IDENTITY, Transform
from sgm.kernels.triton import operators
from sgm.parallel.boxes import Box, Shape, ceil_div, slices
from sgm.parallel.volume import Parts, Volume, allocate

_STRIP_PIXELS = 512  # the least that a program of the moments sums over, in whole rows
_BUSY_PATCHES = 2**19  # times channels: enough sums in progress to keep a GPU busy


class TritonBackend(Backend):
    """Runs everything between two convolutions in our Triton kernels, and Winograd's filtering along time."""

    rewrites = True

    def frame_moments(self, x: Tensor, groups: int, slice_bytes: int) -> tuple[Tensor, Tensor]:
        batch, channels, frames, rows, columns = x.shape
        make = x.new_empty if x.numel() else x.new_zeros
        mean, variance = (make(batch, frames, groups, dtype=wide_dtype(x.dtype)) for _ in range(2))
        if x.numel():
            strip = ceil_div(_STRIP_PIXELS, columns)
            parts = allocate((batch, channels, frames, ceil_div(rows, strip), 2), mean.dtype, x.device)
            for box in _slices(x.shape, slice_bytes, (1, strip, columns)):
                strips = _coarser(box, (strip, columns))._replace(columns=range(2))
                operators.strip_moments(box.crop(x), strips.crop(parts), strip)
            operators.merge_moments(parts, mean, variance, rows, strip, columns)
        return mean, variance

    def frame_moments_backward(
        self, x: Tensor, mean: Tensor, mean_gradient: Tensor, variance_gradient: Tensor, slice_bytes: int
    ) -> Tensor:
        # The gradient is a straight line in x, which is what a modulation computes.
        count = group_size(x, mean.shape[2])
        slope = variance_gradient * (2 / count)
        offset = torch.addcmul(mean_gradient / count, slope, mean, value=-1)
        line = _Modulate(tuple(x.shape[3:]), silu=False)
        return Deferred(line, x.shape, x, per_channel(slope, x), per_channel(offset, x)).whole(slice_bytes)

    def modulate(self, cell: Shape, silu: bool) -> LocalOp:
        return _Modulate(cell, silu)

    def unit_length(self, silu: bool, eps: float = 0.0) -> LocalOp:
        return _UnitLength(silu, eps)

    def interleave(self, cell: Shape, leads: Shape, phases: Shape) -> LocalOp:
        return _Interleave(cell, leads, Phases(phases))

    def method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        # The transforms need float16's three bits more than the model's own type has.
        if dtype == torch.bfloat16 and (
            tile := cost.cheapest_time_tile(tuple(weight.shape), batch, outputs, cost.GPU)
        ):
            return Method(torch.float16, tile)
        return self.direct(weight, dtype)

    def prepare(
        self,
        x: Volume,
        box: Box,
        dtype: torch.dtype,
        transform: Transform = IDENTITY,
        limits: Limits | None = None,
    ) -> Planes:
        parts = x.parts(box)
        source = parts.source
        if isinstance(source, Deferred) and isinstance(source.op, _Norm):
            inputs = source.op.inputs(parts.box, *source.read_inputs(parts.box))
        else:
            inputs = _Inputs(source.read(parts.box))
            if transform == IDENTITY and limits is None and parts.box.shape == box.shape:
                return Planes(inputs.x.to(dtype))
        frames, *size = box.shape
        shape = (transform.products * x.shape[0], x.shape[1], transform.tiles(frames), *size)
        out = allocate(shape, dtype, x.device)
        state = None if limits is None else torch.zeros(2, dtype=torch.float32, device=x.device)
        inputs.prepare(out, parts, transform, state, limits)
        return Planes(out, None if state is None else state[1])

    def finish(
        self,
        products: Sequence[Tensor],
        transform: Transform,
        scales: Sequence[Tensor],
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        bias = None if bias is None else bias.view(1, -1, 1, 1, 1)
        operators.finish(products, scales, bias, residual, out, _flat(transform))
        if residual is not None:  # it may have been overwritten, which a graph that saved it must notice
            torch.autograd.graph.increment_version(out)


class _Inputs(NamedTuple):
    """What the `prepare` operator reads: a tensor, and any norm of it."""

    x: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    silu: bool = False
    cell: Shape = (1, 1)
    leads: Shape = (0, 0)
    eps: float | None = None  # set for a norm to unit length

    def prepare(
        self,
        out: Tensor,
        parts: Parts | None = None,
        transform: Transform = IDENTITY,
        state: Tensor | None = None,
        limits: Limits | None = None,
    ) -> None:
        corner, earlier, border = ((0, 0, 0), None, "zeros") if parts is None else parts[2:]
        operators.prepare(
            *(self.x, earlier, self.scale, self.shift, out, state),
            *(corner, border, self.cell, self.leads, self.eps, self.silu),
            *(_flat(transform), transform.step, limits or (0.0, 0.0)),
        )


class _Norm(LocalOp):
    """A norm that `prepare` applies as it reads. Its inputs are the activation, a scale and maybe a shift."""

    silu: bool

    def inputs(self, box: Box, *parts: Tensor) -> _Inputs:
        raise NotImplementedError

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        self.inputs(box, *parts).prepare(out)

    def slices(self, shape: Sequence[int], slice_bytes: int) -> list[Box]:
        return _slices(shape, slice_bytes)

    def backward(self, gradient: Tensor, inputs: Sequence[Tensor], slice_bytes: int) -> list[Tensor]:
        x, *affine = inputs
        if x.numel() == 0:
            return [torch.zeros_like(tensor) for tensor in inputs]
        if affine[0].shape[3:] == (1, 1):  # one value serves the frame, so any patch will do
            side = min(8, max(1, math.isqrt(x.numel() // _BUSY_PATCHES)))
            patch = tuple(min(side, length) for length in x.shape[3:])
        else:
            patch = tuple(map(ceil_div, x.shape[3:], affine[0].shape[3:]))
        patches = _coarser(Box.of(x.shape), patch).shape
        x_gradient = allocate(x.shape, x.dtype, x.device)
        sums = [allocate((*x.shape[:2], *patches), wide_dtype(x.dtype), x.device) for _ in affine]
        for box in _slices(x.shape, slice_bytes, (1, *patch)):
            part = self.inputs(box, *map(Box.crop, self.locate(box), inputs))
            scale_sums, shift_sums, *_ = (*map(_coarser(box, patch).crop, sums), None)
            operators.norm_backward(
                *(box.crop(gradient), part.x, part.scale, part.shift),
                *(box.crop(x_gradient), scale_sums, shift_sums, patch, part.eps, self.silu),
            )
        return [
            x_gradient,
            *(total.sum_to_size(like.shape) for total, like in zip(sums, affine, strict=True)),
        ]


class _Modulate(_Norm, Modulate):
    def inputs(self, box: Box, *parts: Tensor) -> _Inputs:
        x, scale, shift = parts
        leads = tuple(span.start % cell for span, cell in zip(box[1:], self.cell, strict=True))
        return _Inputs(x, scale, shift, self.silu, self.cell, leads)


class _UnitLength(_Norm, UnitLength):
    def inputs(self, box: Box, *parts: Tensor) -> _Inputs:
        x, gain, *shift = parts
        return _Inputs(x, gain, shift[0] if shift else None, self.silu, eps=self.eps)


class _Interleave(Refine):
    split: Phases

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        axes = zip(box, self.leads, self.cell, strict=True)
        leads = [(span.start + lead) % cell for span, lead, cell in axes]
        operators.interleave(parts[0], out, self.cell, self.split, leads)

    def slices(self, shape: Sequence[int], slice_bytes: int) -> list[Box]:
        return _slices(shape, slice_bytes)

    def backward(self, gradient: Tensor, inputs: Sequence[Tensor], slice_bytes: int) -> list[Tensor]:
        (x,) = inputs
        total = allocate(x.shape, x.dtype, x.device)
        repeats = math.prod(self.cell) // math.prod(self.split)
        for box in _slices(x.shape, slice_bytes // repeats):
            axes = zip(box, self.cell, self.leads, strict=True)
            cells = Box(*(range(span.start * n - lead, span.stop * n - lead) for span, n, lead in axes))
            fine = cells & Box.of(gradient.shape)
            leads = [span.start for span in fine.within(cells)]
            operators.interleave_backward(fine.crop(gradient), box.crop(total), self.cell, self.split, leads)
        return [total]


def _slices(shape: Sequence[int], slice_bytes: int, multiples: Shape = (1, 1, 1)) -> list[Box]:
    """Our kernels make no temporaries, so a slice may hold as many values as others hold bytes."""
    channels = shape[0] * shape[1]
    return slices(shape[2:], lambda size: channels * math.prod(size) <= slice_bytes, multiples)


def _coarser(box: Box, patch: Shape) -> Box:
    """The patches of pixels that a box touches."""
    spans = (range(span.start // n, ceil_div(span.stop, n)) for span, n in zip(box[1:], patch, strict=True))
    return Box(box.time, *spans)


def _flat(transform: Transform) -> list[float]:
    return list(itertools.chain.from_iterable(transform.matrix))
