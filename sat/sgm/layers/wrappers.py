"""PyTorch's own layers, run in slices or over bands of rows, for users' own networks."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.kernels.algorithms import Stepping
from sgm.kernels.deferred import Deferred, LocalOp, evaluate
from sgm.layers.conv import convolve_piece
from sgm.layers.norm import group_affine, modulated
from sgm.parallel.distributed import ProcessGroup
from sgm.parallel.eager import eager
from sgm.parallel.exchange import fetch
from sgm.parallel.grid import Grid
from sgm.parallel.region import Region
from sgm.parallel.sharding import BandLayer
from sgm.parallel.windows import CLIP
from sgm.volumes.boxes import Box, ReceptiveField


class SafeConv3d(nn.Conv3d):
    """`nn.Conv3d`, with the same arguments and result, computed in slices if it is large.

    Attributes:
        max_bytes: The most that one call of PyTorch's convolution may read and write together.
    """

    max_bytes: int = 2**30

    def forward(self, input: Tensor) -> Tensor:
        lengths = map(ReceptiveField.output_length, _reaches(self), input.shape[-3:])
        outputs = math.prod(input.shape[:-4]) * self.out_channels * math.prod(lengths)
        if outputs == 0 or (input.numel() + outputs) * input.element_size() <= self.max_bytes:
            return super().forward(input)
        x = input if input.ndim == 5 else input[None]
        region = Region.of_shards(x, Grid()).with_execution(slice_bytes=self.max_bytes, backend="plain")
        y = _convolve(self, x, region)
        return _in_layout_of(input, y if input.ndim == 5 else y[0])


class PatchConv(BandLayer):
    """Runs a convolution on this rank's rows of [B, C, H, W] or [B, C, T, H, W], and exchanges the halo.

    Returns this rank's rows of what `module` gives for the whole tensor. `Patchify` has an example.

    Args:
        module: An `nn.Conv2d` or `nn.Conv3d` with any stride, dilation and padding. Its weights are shared.
        group: The ranks that share the rows. None is the context group, else the world.
    """

    def __init__(self, module: nn.Conv2d | nn.Conv3d, group: ProcessGroup | None = None) -> None:
        super().__init__(group)
        _check_plain(self, module, nn.Conv2d, nn.Conv3d, SafeConv3d)
        self.module = module

    @eager
    def forward(self, band: Tensor) -> Tensor:
        grid = self.grid_for(band)
        x = band if band.ndim == 5 else band[:, :, None]
        y = _convolve(self.module, x, Region.of_shards(x, grid))
        return _in_layout_of(band, y if band.ndim == 5 else y[:, :, 0])


class DistriGroupNorm(BandLayer):
    """Runs a group norm on this rank's part of [B, C, H, W] or [B, C, T, H, W], with the whole's statistics.

    The tensor may be split along any axis after the channels.

    Args:
        module: An `nn.GroupNorm`. Its weights are shared.
        group: The ranks that share the tensor. None is the context group, else the world.
    """

    def __init__(self, module: nn.GroupNorm, group: ProcessGroup | None = None) -> None:
        super().__init__(group)
        _check_plain(self, module, nn.GroupNorm)
        self.module = module

    @eager
    def forward(self, part: Tensor) -> Tensor:
        x = part.flatten(2)[:, :, None, :, None]  # only the count of voxels matters: one column
        region = Region.of_shards(x, self.grid_for(part))
        y = modulated(x, *group_affine(x, region, self.module, CLIP), region, silu=False)
        return _in_layout_of(part, evaluate(y, region.execution).reshape(part.shape))


def _check_plain(wrapper: nn.Module, module: nn.Module, *kinds: type[nn.Module]) -> None:
    """A wrapper reads the module's weights and never calls it, so it would skip what the module adds."""
    name = type(wrapper).__name__
    wrapped = type(module).__name__
    if not isinstance(module, kinds):
        raise UserError(f"{name} wraps {' or '.join(kind.__name__ for kind in kinds)}, not {wrapped}.")
    own_forward = all(type(module).forward is not kind.forward for kind in kinds)
    if own_forward or module._forward_pre_hooks or module._forward_hooks:
        raise UserError(
            f"This {wrapped} has a forward method or hooks of its own, which {name} would skip. Wrap a "
            "plain layer; for weight or spectral norm, use torch.nn.utils.parametrizations."
        )


def _reaches(conv: nn.Conv2d | nn.Conv3d) -> list[ReceptiveField]:
    """Along time, height and width."""
    reaches = []
    for axis, (taps, stride, dilation) in enumerate(
        zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
    ):
        size = (taps - 1) * dilation + 1
        if isinstance(conv.padding, str):
            pads = ((size - 1) // 2, size // 2) if conv.padding == "same" else (0, 0)
        else:
            pads = (conv.padding[axis], conv.padding[axis])
        reaches.append(ReceptiveField(size, stride, *pads))
    return [ReceptiveField(), *reaches][-3:]


def _convolve(conv: nn.Conv2d | nn.Conv3d, x: Tensor, region: Region) -> Tensor:
    reaches = _reaches(conv)
    inputs: Tensor | Deferred = x
    if conv.padding_mode != "zeros":
        inputs = _padded_inputs(x, region, reaches, conv.padding_mode)
        region = replace(region, grid=Grid(), cuts=tuple((0, length) for length in inputs.shape[2:]))
        reaches = [ReceptiveField(reach.size, reach.stride) for reach in reaches]
    stepping = Stepping((1, *conv.stride)[-3:], (1, *conv.dilation)[-3:], conv.groups)
    return convolve_piece(inputs, conv.weight, conv.bias, region, reaches, stepping)


def _in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    """Callers who pass a contiguous tensor expect to `view` the result."""
    return y.contiguous() if x.is_contiguous() else y


@dataclass(frozen=True)
class _Select(LocalOp):
    sources: Sequence[Sequence[int]]  # along each axis, the input position of each output position

    def locate(self, box: Box) -> Sequence[Box]:
        return [Box(*(range(min(axis), max(axis) + 1) for axis in self._sources_of(box)))]

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        (x,) = parts
        time, rows, columns = (
            torch.tensor(axis, device=x.device) - min(axis) for axis in self._sources_of(box)
        )
        return x[:, :, time[:, None, None], rows[:, None], columns]

    def _sources_of(self, box: Box) -> list[Sequence[int]]:
        return [axis[span.start : span.stop] for axis, span in zip(self.sources, box, strict=True)]


def _padded_inputs(x: Tensor, region: Region, reaches: Sequence[ReceptiveField], mode: str) -> Deferred:
    """The inputs that this rank's outputs read, with the whole tensor padded as by `F.pad(mode=mode)`."""

    def sources(box: Box) -> list[list[int]]:
        axes = zip(reaches, region.output_box(reaches, box), region.chunk.shape, strict=True)
        return [_input_positions(reach, outputs, length, mode) for reach, outputs, length in axes]

    time, rows, columns = sources(region.box)
    if region.grid.size > 1:
        needed = [sorted(set(sources(box)[1])) for box in region.boxes]
        wanted = [[region.chunk._replace(rows=run) for run in _runs(each)] for each in needed]
        x = torch.cat(fetch(region.routes(wanted), x), dim=3)
        places = {row: place for place, row in enumerate(needed[region.grid.rank])}
        rows = [places[row] for row in rows]
    return Deferred(_Select((time, rows, columns)), (*x.shape[:2], len(time), len(rows), len(columns)), x)


def _input_positions(reach: ReceptiveField, outputs: range, length: int, mode: str) -> list[int]:
    positions = torch.arange(length, dtype=torch.float64, device="cpu")[None]
    padded = F.pad(positions, (reach.before, reach.after), mode)[0].long().tolist()
    return [padded[position + reach.before] for position in reach.inputs_of(outputs)]


def _runs(numbers: list[int]) -> list[range]:
    """Sorted numbers as ranges. There is always one, so that an empty band joins the exchange too."""
    runs = (list(run) for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [range(run[0][1], run[-1][1] + 1) for run in runs] or [range(0)]
