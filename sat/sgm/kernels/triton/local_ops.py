"""The norms and the resampling of the Triton backend, as operations that a `Deferred` can hold."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sgm.kernels.algorithms import Limits
from sgm.kernels.deferred import wide_dtype
from sgm.kernels.norms import Modulate, UnitLength
from sgm.kernels.refine import AXES, Averages, Coarsen, Phases, Refine
from sgm.kernels.source import FusableNorm, Source
from sgm.kernels.transforms import IDENTITY, Transform
from sgm.kernels.triton import operators
from sgm.volumes.boxes import Box, Shape, ceil_div, slices
from sgm.volumes.volume import allocate

_BUSY_PATCHES = 2**19  # times channels: enough sums in progress to keep a GPU busy


def prepare(
    source: Source,
    out: Tensor,
    transform: Transform = IDENTITY,
    state: Tensor | None = None,
    limits: Limits | None = None,
) -> None:
    """Launch the operator of this name."""
    operators.prepare(
        **source._asdict(),
        out=out,
        state=state,
        matrix=transform.flat,
        step=transform.step,
        limits=limits or (0.0, 0.0),
    )


class FusedNorm(FusableNorm):
    """A norm that is computed, and differentiated, by our kernels."""

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        prepare(self.source(box, *parts), out)

    def slices(self, shape: Sequence[int], slice_bytes: int) -> list[Box]:
        return kernel_slices(shape, slice_bytes)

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
        for box in kernel_slices(x.shape, slice_bytes, (1, *patch)):
            part = self.source(box, *map(Box.crop, self.locate(box), inputs))
            scale_sums, *shift_sums = map(_coarser(box, patch).crop, sums)
            operators.norm_backward(
                gradient=box.crop(gradient),
                x=part.x,
                scale=part.scale,
                shift=part.shift,
                x_gradient=box.crop(x_gradient),
                scale_gradient=scale_sums,
                shift_gradient=shift_sums[0] if shift_sums else None,
                patch=patch,
                eps=part.eps,
                silu=self.silu,
            )
        return [
            x_gradient,
            *(total.sum_to_size(like.shape) for total, like in zip(sums, affine, strict=True)),
        ]


class FusedModulate(FusedNorm, Modulate):
    pass


class FusedUnitLength(FusedNorm, UnitLength):
    pass


class Interleave(Refine):
    split: Phases

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        operators.finish(
            products=parts,
            out=out,
            matrix=IDENTITY.flat,
            scales=[],
            cell=self.cell,
            phases=self.split,
            leads=self.leads_of(box),
        )

    def slices(self, shape: Sequence[int], slice_bytes: int) -> list[Box]:
        return kernel_slices(shape, slice_bytes)

    def backward(self, gradient: Tensor, inputs: Sequence[Tensor], slice_bytes: int) -> list[Tensor]:
        (x,) = inputs
        total = allocate(x.shape, x.dtype, x.device)
        repeats = math.prod(self.cell) // math.prod(self.split)
        for box in kernel_slices(x.shape, slice_bytes // repeats):
            cells = self.cells_of(box)
            fine = cells & Box.of(gradient.shape)
            leads = [span.start for span in fine.within(cells)]
            operators.interleave_backward(fine.crop(gradient), box.crop(total), self.cell, self.split, leads)
        return [total]


class Average(Coarsen):
    combine: Averages

    def write(self, out: Tensor, box: Box, *parts: Tensor) -> None:
        lead = self.lead if box.time.start == 0 else 0
        if lead and self.fill == "alone":  # frame 0 has a cell of another shape
            return super().write(out, box, *parts)
        operators.average(
            fine=parts[0],
            coarse=out,
            packing=packing(self.cell, parts[0].shape[1], self.combine.order),
            lead=lead,
            copies=self.fill == "first",
        )


def kernel_slices(shape: Sequence[int], slice_bytes: int, multiples: Shape = (1, 1, 1)) -> list[Box]:
    """Our kernels make no temporaries, so a slice may hold as many values as others hold bytes."""
    channels = shape[0] * shape[1]
    return slices(shape[2:], lambda size: channels * math.prod(size) <= slice_bytes, multiples)


def _coarser(box: Box, patch: Shape) -> Box:
    """The patches of pixels that a box touches."""
    spans = (range(span.start // n, ceil_div(span.stop, n)) for span, n in zip(box[1:], patch, strict=True))
    return Box(box.time, *spans)


def packing(cell: Shape, channels: int, order: str) -> list[int]:
    """The frames, rows, columns and channels of a cell, and then their strides when it is flat in `order`."""
    sizes = dict(zip(AXES, (*cell, channels), strict=True))
    strides = (math.prod(sizes[faster] for faster in order[order.index(axis) + 1 :]) for axis in AXES)
    return [*sizes.values(), *strides]
