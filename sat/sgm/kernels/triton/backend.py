"""The backend for GPUs: one kernel before each convolution's multiplications, and one after."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgm.kernels.algorithms import Algorithm, Direct, Limits, Planes, Stepping
from sgm.kernels.backend import Backend, Method
from sgm.kernels.deferred import Deferred, LocalOp, channels_last
from sgm.kernels.norms import Affine, group_size, per_channel
from sgm.kernels.output import Cells, Output, RunMoments, by_channel, note_overwritten
from sgm.kernels.refine import Averages, FirstCell, Phases, Refine, Repeats
from sgm.kernels.source import is_fusable, source_of
from sgm.kernels.transforms import IDENTITY, Transform
from sgm.kernels.triton import operators, routes
from sgm.kernels.triton.local_ops import (
    Average,
    FusedModulate,
    FusedUnitLength,
    Interleave,
    packing,
    prepare,
)
from sgm.kernels.triton.moments import empty_table, measure, merge, rows_of
from sgm.parallel.windows import Moments
from sgm.volumes.boxes import Box, Shape
from sgm.volumes.volume import TensorVolume, Volume, allocate


class _Measured(NamedTuple):
    """The moments that a convolution took of its result. They hold until something writes to that."""

    tensor: weakref.ref[Tensor]
    version: int
    moments: RunMoments

    def describes(self, x: Tensor, groups: int) -> bool:
        return self.tensor() is x and x._version == self.version and self.moments.groups == groups


class TritonBackend(Backend):
    """Runs everything between two convolutions' multiplications in our Triton kernels."""

    rewrites = True
    fuses = True

    _measured: _Measured | None = None

    @contextmanager
    def measuring(self, out: Tensor, groups: int) -> Iterator[RunMoments | None]:
        self._measured = None
        if out.is_inference() or out.numel() == 0:  # an inference tensor does not count the writes to it
            yield None
            return
        moments = empty_table(out, groups)
        yield moments
        if moments.is_complete:
            self._measured = _Measured(weakref.ref(out), out._version, moments)

    def frame_moments(self, x: Tensor, groups: int, slice_bytes: int) -> tuple[Tensor, Tensor]:
        measured = self._measured
        self._measured = None
        if x.numel() == 0:
            return super().frame_moments(x, groups, slice_bytes)
        if measured is not None and measured.describes(x, groups):
            return merge(measured.moments, x.shape[1])
        return merge(measure(x, groups, slice_bytes), x.shape[1])

    def frame_moments_backward(
        self, x: Tensor, mean: Tensor, mean_gradient: Tensor, variance_gradient: Tensor, slice_bytes: int
    ) -> Tensor:
        # The gradient is a straight line in x, which is what a modulation computes.
        count = group_size(x, mean.shape[2])
        slope = variance_gradient * (2 / count)
        offset = torch.addcmul(mean_gradient / count, slope, mean, value=-1)
        line = FusedModulate(tuple(x.shape[3:]), silu=False)
        return Deferred(line, x.shape, x, per_channel(slope, x), per_channel(offset, x)).whole(slice_bytes)

    def group_affine(self, moments: Moments, affine: Affine) -> tuple[Tensor, Tensor]:
        mean, variance, cuts, own = moments
        size = (1, 1) if affine.gain is None else affine.gain.shape[3:]
        shape = (len(mean), affine.channels, len(own), *size)
        if torch.is_grad_enabled() or 0 in shape:
            return super().group_affine(moments, affine)
        scale = allocate(shape, mean.dtype, mean.device)
        shift = allocate(shape, mean.dtype, mean.device)
        operators.group_affine(
            mean=mean.mT[..., None, None],
            variance=variance.mT[..., None, None],
            weight=by_channel(affine.weight),
            bias=by_channel(affine.bias),
            gain=affine.gain,
            offset=affine.offset,
            scale=scale,
            shift=shift,
            cuts=list(cuts),
            first_frame=own.start,
            eps=affine.eps,
        )
        return scale, shift

    def modulate(self, cell: Shape, silu: bool) -> LocalOp:
        return FusedModulate(cell, silu)

    def unit_length(self, silu: bool, eps: float = 0.0) -> LocalOp:
        return FusedUnitLength(silu, eps)

    def interleave(self, cell: Shape, leads: Shape, phases: Shape) -> Refine:
        return Interleave(cell, leads, Phases(phases))

    def average(self, cell: Shape, lead: int, fill: FirstCell, averages: Averages) -> LocalOp:
        return Average(cell, lead, fill, averages)

    def method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        # A tight budget cuts the slices, and so gives up the tiles in space, widest layers first.
        return routes.cheapest_method(weight, dtype, batch, outputs, weight_bytes=slice_bytes)

    def strided_method(self, weight: Tensor, dtype: torch.dtype) -> Method:
        return routes.direct_method(weight, dtype)

    def adjoint_method(
        self, weight: Tensor, dtype: torch.dtype, batch: int, outputs: Shape, slice_bytes: int
    ) -> Method:
        # No tiles in space: a gradient's size varies so much that a pixel would drown its neighbours.
        return self.method(weight, dtype, batch, outputs, 0)

    def convolve_to(
        self, algorithm: Algorithm, x: Volume, box: Box, bias: Tensor | None, output: Output
    ) -> None:
        if bias is not None and _is_one_product(algorithm, output):
            voxels = channels_last(self.prepare(x, box, algorithm.dtype).values).flatten(0, 3)
            results = channels_last(output.values).flatten(0, 3)
            torch.addmm(bias.to(algorithm.dtype), voxels, algorithm.weight.flatten(1).T, out=results)
        elif algorithm.space is None:
            products, scales = self.products(algorithm, x, box)
            _finish(products, algorithm.time.outputs, scales, bias, output)
        elif output.cells is not None:
            _finish([self.convolve_coarse(algorithm, x, box, bias, output)], IDENTITY, [], None, output)
        else:
            self.convolve(algorithm, x, box, bias, output.residual, output.values)
            if output.moments is not None:  # `collect` has no registers left to take them
                output.moments.is_complete = False

    def products(self, algorithm: Algorithm, x: Volume, box: Box) -> tuple[Sequence[Tensor], list[Tensor]]:
        if isinstance(algorithm, Direct) and _is_per_frame(algorithm):
            source, inside, corner, _, border = x.parts(box)
            if isinstance(source, TensorVolume) and border == "zeros" and inside.shape[0] == box.shape[0]:
                frames = source.read(inside)
                if frames.dtype == algorithm.dtype and channels_last(frames).is_contiguous():
                    return algorithm.multiply_padded(frames, corner[1:], box.shape[1:]), []
        return super().products(algorithm, x, box)

    def prepare(
        self,
        x: Volume,
        box: Box,
        dtype: torch.dtype,
        transform: Transform = IDENTITY,
        limits: Limits | None = None,
    ) -> Planes:
        parts = x.parts(box)
        only_copies = transform == IDENTITY and limits is None and not is_fusable(parts)
        if only_copies and (isinstance(parts.source, Deferred) or parts.box.shape == box.shape):
            return Planes(x.read(box, dtype))  # a view, or computed in place among its borders
        source = source_of(parts)
        frames, *size = box.shape
        shape = (transform.products * x.shape[0], x.shape[1], transform.tiles(frames), *size)
        out = allocate(shape, dtype, x.device)
        state = None if limits is None else torch.zeros(2, dtype=torch.float32, device=x.device)
        prepare(source, out, transform, state, limits)
        return Planes(out, None if state is None else state[1])

    def spread(self, planes: Tensor, transform: Transform) -> Tensor:
        batch, channels, frames, *size = planes.shape
        shape = (transform.products**2 * batch, channels, frames, *map(transform.tiles, size))
        tiles = allocate(shape, planes.dtype, planes.device)
        operators.spread(planes=planes, tiles=tiles, matrix=transform.flat, step=transform.step)
        return tiles

    def collect(
        self,
        tiles: Tensor,
        transforms: tuple[Transform, Transform],
        scales: Sequence[Tensor],
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        time, space = transforms
        operators.collect(
            tiles=tiles,
            out=out,
            time=time.flat,
            time_products=time.products,
            space=space.flat,
            scales=scales,
            bias=by_channel(bias),
            residual=residual,
        )
        note_overwritten(out, residual)

    def finish(
        self,
        products: Sequence[Tensor],
        transform: Transform,
        scales: Sequence[Tensor],
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> None:
        _finish(products, transform, scales, bias, Output(out, Box.of(out.shape), residual))


def _is_per_frame(algorithm: Direct) -> bool:
    """Whether it is a 2-D convolution, and more than a matrix product."""
    frames, *area = algorithm.weight.shape[2:]
    return frames == algorithm.stepping.stride[0] == 1 and area != [1, 1]


def _is_one_product(algorithm: Algorithm, output: Output) -> bool:
    """Whether a matrix product can write the output itself, so that nothing is left to finish."""
    return (
        isinstance(algorithm, Direct)
        and algorithm.weight.shape[2:] == (1, 1, 1)
        and algorithm.stepping == Stepping()
        and all(extra is None for extra in (output.residual, output.cells, output.moments))
        and output.values.dtype == algorithm.dtype
        and channels_last(output.values).is_contiguous()
    )


def _finish(
    products: Sequence[Tensor],
    transform: Transform,
    scales: Sequence[Tensor],
    bias: Tensor | None,
    output: Output,
) -> None:
    out, box, residual, cells, moments = output
    extras: dict[str, Any] = {"residual": residual} if cells is None else _cell_arguments(cells, box)
    if moments is not None:
        moments.is_complete &= len(box.columns) == moments.columns
        if moments.is_complete:
            extras |= {"table": rows_of(moments, box), "run": moments.run}
    operators.finish(
        products=products, out=out, matrix=transform.flat, scales=scales, bias=by_channel(bias), **extras
    )
    note_overwritten(out, residual)


def _cell_arguments(cells: Cells, box: Box) -> dict[str, Any]:
    """Those of `operators.finish`, for a box of the result."""
    op, shape, shortcut = cells
    arguments = {"cell": op.cell, "phases": op.split, "leads": op.leads_of(box)}
    if shortcut is None:
        return arguments
    if (
        isinstance(shortcut, Deferred)
        and isinstance(repeat := shortcut.op, Refine)
        and isinstance(repeat.split, Repeats)
        and not (repeat.split.tiled or repeat.split_first)
    ):
        return arguments | {
            "shortcut": shortcut.read_inputs(box)[0],
            "packing": packing(repeat.cell, shape[1], repeat.split.order),
            "shortcut_leads": repeat.leads_of(box),
        }
    return arguments | {"residual": shortcut.read(box)}
