"""An unpadded convolution and its adjoint, computed in slices of the output."""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sgm.kernels.algorithms import Algorithm, Differentiable, Stepping
from sgm.kernels.backend import Backend, Method
from sgm.kernels.deferred import wide_dtype
from sgm.kernels.output import Cells, Output, RunMoments
from sgm.parallel.exchange import Fill, zero_padded
from sgm.volumes.boxes import Box, ReceptiveField, Shape, ceil_div, slices
from sgm.volumes.pages import reusing_pages
from sgm.volumes.spill import Activation, filling
from sgm.volumes.volume import Volume, allocate, as_volume

_OVERLAP_BYTES = 2**25  # of input, below which extra slices for the borders cost more than waiting for them


@dataclass(frozen=True)
class Convolution:
    """What a convolution is to produce, and by what means."""

    outputs: Shape  # [T, H, W]; stated, since the input of an empty shard does not tell
    dtype: torch.dtype  # of the result
    stepping: Stepping
    backend: Backend
    slice_bytes: int
    spills: bool = False  # whether any of what it reads or writes may be in a store
    first_frame_fill: Fill | None = None  # set if output frame 0 reads only one frame and this padding
    key: Hashable = None  # names the weight, so that the backend can keep its layout
    norm_groups: int | None = None  # of a group norm that is expected to read the result next
    is_adjoint: bool = False  # whether the result is another convolution's input gradient

    def forward(
        self,
        x: Volume,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Activation | None = None,
        out: Activation | None = None,
    ) -> Any:
        """The convolution plus `residual`, in `out` if that is given. The two may be one tensor."""
        if out is None:
            out = allocate((x.shape[0], len(weight), *self.outputs), self.dtype, x.device)

        with self._measuring(out) as moments:

            def run(algorithm: Algorithm, inputs: Box, box: Box, channels: slice) -> None:
                offset = None if bias is None else bias[channels]
                added = None if residual is None else as_volume(residual).read(box)[:, channels]
                with filling(out, box) as target:
                    output = Output(target[:, channels], box, residual=added, moments=moments)
                    self.backend.convolve_to(algorithm, x, inputs, offset, output)

            self._for_each_slice(run, x, weight, may_divide=isinstance(out, Tensor))
        return out

    def forward_to_cells(self, x: Volume, weight: Tensor, bias: Tensor | None, cells: Cells) -> Tensor:
        """The convolution spread over `cells`, plus their shortcut. The coarse result never exists whole."""
        out = allocate(cells.shape, self.dtype, x.device)
        with self._measuring(out) as moments:

            def run(algorithm: Algorithm, inputs: Box, box: Box, channels: slice) -> None:
                fine = cells.op.cells_of(box) & Box.of(out.shape)
                output = Output(fine.crop(out), fine, cells=cells, moments=moments)
                self.backend.convolve_to(algorithm, x, inputs, bias, output)

            self._for_each_slice(run, x, weight, may_divide=False)
        return out

    def _measuring(self, out: Activation) -> AbstractContextManager[RunMoments | None]:
        if self.norm_groups is None or not isinstance(out, Tensor):
            return nullcontext()
        return self.backend.measuring(out, self.norm_groups)

    def _for_each_slice(
        self, run: Callable[[Algorithm, Box, Box, slice], None], x: Volume, weight: Tensor, may_divide: bool
    ) -> None:
        """Call `run` with each slice's algorithm, its input and output boxes, and its output channels."""

        def cover(algorithm: Algorithm, taps: Shape, outputs: Box, channels: slice, skipped: int = 0) -> None:
            kernel = (channels.stop - channels.start, *taps)
            for inputs, box in self._slices(x, algorithm, kernel, outputs, skipped):
                run(algorithm, inputs, box, channels)

        outputs = Box.of(self.outputs)
        taps = tuple(weight.shape[2:])
        with _no_autocast(x.device), reusing_pages():
            if (
                self.first_frame_fill is not None
                and self.backend.rewrites
                and taps[0] > 1
                and not outputs.is_empty
            ):
                first = outputs._replace(time=range(1))
                method = self._forward_method(weight[:, :, -1:], x.shape[0], first)
                method = replace(method, first_frame=self.first_frame_fill)
                skipped = (taps[0] - 1) * self.stepping.dilation[0]
                every = slice(0, len(weight))
                cover(self._algorithm("first frame", method, weight), (1, *taps[1:]), first, every, skipped)
                outputs = outputs._replace(time=outputs.time[1:])
            for channels in self._blocks(weight, x.shape[0], outputs, may_divide):
                method = self._forward_method(weight[channels], x.shape[0], outputs)
                role = f"channels {channels.start} to {channels.stop}"
                cover(self._algorithm(role, method, weight[channels]), taps, outputs, channels)

    def _blocks(self, weight: Tensor, batch: int, outputs: Box, may_divide: bool) -> list[slice]:
        """The output channels that are computed together. A store takes all of a voxel's at once."""
        if outputs.is_empty:
            return []
        size = len(weight)
        if may_divide and self.stepping == Stepping():
            size = self.backend.block(weight, self.dtype, batch, outputs.shape, self.slice_bytes)
        return [slice(start, min(start + size, len(weight))) for start in range(0, len(weight), size)]

    def backward(
        self, x: Volume, weight: Tensor, gradient: Tensor, for_x: bool, for_weight: bool, for_bias: bool
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of `x`, the weight and the bias, as asked. The first is the caller's to overwrite."""
        outputs, x_total = Box.of(self.outputs), None
        method = self._method(self.backend.backward_method, weight, len(gradient), outputs)
        if for_x and method != self._method(self.backend.adjoint_method, weight, len(gradient), outputs):
            # The forward pass has a faster method, with no adjoint of its own.
            x_total, for_x = self._transposed(x, weight, gradient), False
        bias_total = weight.new_zeros(len(weight), dtype=wide_dtype(self.dtype)) if for_bias else None
        if not (for_x or for_weight or for_bias):
            return x_total, None, None

        with _no_autocast(x.device):
            algorithm = self._algorithm(f"channels 0 to {len(weight)}", method, weight)
            assert isinstance(algorithm, Differentiable)
            total = algorithm.zero_total() if for_weight else None
            parts = self._slices(x, algorithm, (len(weight), *weight.shape[2:]), outputs)
            at_once = [inputs for inputs, _ in parts] == [Box.of(x.shape)]
            if for_x and not at_once:
                x_total = allocate(x.shape, x.dtype, x.device).zero_()
            for inputs, box in parts:
                part, part_gradient = (
                    tensor.to(algorithm.dtype).contiguous(memory_format=torch.channels_last_3d)
                    for tensor in (
                        self.backend.prepare(x, inputs, algorithm.dtype).values,
                        box.crop(gradient),
                    )
                )
                share = algorithm.backward(part, part_gradient, for_x, total)
                if for_x and share is not None:
                    if x_total is None:
                        x_total = share.to(x.dtype)
                    else:
                        inputs.crop(x_total).add_(share)
                if bias_total is not None:
                    bias_total += part_gradient.sum((0, 2, 3, 4), dtype=bias_total.dtype)
            if total is not None:
                total = algorithm.weight_gradient(total).to(
                    weight.dtype, memory_format=torch.contiguous_format
                )
        return x_total, None if total is None else total.contiguous(), bias_total

    def _transposed(self, x: Volume, weight: Tensor, gradient: Tensor) -> Tensor:
        """The gradient of `x` at stride 1: the padded gradient, convolved with the mirrored weight."""
        padded = zero_padded(gradient, [taps - 1 for taps in weight.shape[2:]], self.slice_bytes)
        outputs = tuple(x.shape[2:])
        adjoint = replace(
            self, outputs=outputs, first_frame_fill=None, key=None, norm_groups=None, is_adjoint=True
        )
        return adjoint.forward(
            padded, weight.transpose(0, 1).flip(2, 3, 4), out=allocate(x.shape, x.dtype, x.device)
        )

    def _forward_method(self, weight: Tensor, batch: int, outputs: Box) -> Method:
        if self.stepping != Stepping() and batch:
            return self.backend.strided_method(weight, self.dtype)
        rule = self.backend.adjoint_method if self.is_adjoint else self.backend.method
        return self._method(rule, weight, batch, outputs)

    def _method(self, rule: Callable[..., Method], weight: Tensor, batch: int, outputs: Box) -> Method:
        if self.stepping != Stepping() or outputs.is_empty or batch == 0:
            return self.backend.direct(weight, self.dtype)
        return rule(weight, self.dtype, batch, outputs.shape, self.slice_bytes)

    def _algorithm(self, role: str, method: Method, weight: Tensor) -> Algorithm:
        def lay_out() -> Algorithm:
            return self.backend.lay_out(weight, self.stepping, method)

        kept = lay_out() if self.key is None else self.backend.cached((self.key, role, method), lay_out)
        return self.backend.load(kept)

    def _slices(
        self, x: Volume, algorithm: Algorithm, kernel: Shape, outputs: Box, skipped_frames: int = 0
    ) -> list[tuple[Box, Box]]:
        """The input and output box of each slice. `kernel` is the output's channels, and the taps."""
        (batch, in_channels), (out_channels, *taps) = x.shape[:2], kernel
        axes = zip(taps, self.stepping.dilation, self.stepping.stride, (-skipped_frames, 0, 0), strict=True)
        reaches = [
            ReceptiveField((count - 1) * dilation + 1, stride, before)
            for count, dilation, stride, before in axes
        ]

        def inputs_of(box: Box) -> Box:
            return Box(*map(ReceptiveField.inputs_of, reaches, box))

        def fits(size: Shape) -> bool:
            elements = in_channels * math.prod(inputs_of(Box.of(size)).shape) + out_channels * math.prod(size)
            return batch * elements * algorithm.dtype.itemsize <= algorithm.slices * self.slice_bytes

        areas = [outputs]
        if x.nbytes >= _OVERLAP_BYTES and not self.spills:  # the borders beside the interior would cut rows
            inner = Box(*map(_inner_outputs, outputs, x.interior, reaches, algorithm.tile))
            areas = areas if inner.is_empty else [inner, *outputs.around(inner)]
        boxes = [
            box.placed_in(area)
            for area in areas
            for box in slices(
                area.shape, fits, algorithm.tile, whole_frames=taps[0] == 1, whole_rows=self.spills
            )
        ]
        # The interior goes first, while the borders are still on their way.
        return sorted(((inputs_of(box), box) for box in boxes), key=lambda part: not x.is_ready(part[0]))


def _inner_outputs(outputs: range, inputs: range, reach: ReceptiveField, tile: int) -> range:
    """The whole tiles of `outputs` that read only `inputs`, along one axis."""
    start = max(0, ceil_div(inputs.start + reach.before, reach.stride) - outputs.start)
    stop = max(0, (inputs.stop + reach.before - reach.size) // reach.stride + 1 - outputs.start)
    return outputs[ceil_div(start, tile) * tile : stop if stop >= len(outputs) else stop - stop % tile]


def _no_autocast(device: torch.device) -> torch.autocast:
    """Each algorithm picks its own type."""
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False)
