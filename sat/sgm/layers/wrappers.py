"""PyTorch's own layers, run in slices or over bands of rows, for users' own networks."""

import itertools
import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sgm.errors import UserError
from sgm.layers.conv import convolve_piece
from sgm.layers.deferred import evaluate
from sgm.layers.kernels.direct import Stepping
from sgm.layers.norm import group_affine, modulated
from sgm.parallel.bands import BandLayer
from sgm.parallel.boxes import NOWHERE, Reach
from sgm.parallel.exchange import fetch
from sgm.parallel.grid import Grid
from sgm.parallel.region import Region
from sgm.parallel.windows import CLIP


class SafeConv3d(nn.Conv3d):
    """`nn.Conv3d`, computed in slices where its input and output together exceed `max_bytes`."""

    max_bytes: int = 2**30

    def forward(self, input: Tensor) -> Tensor:
        lengths = map(Reach.output_length, _reaches(self), input.shape[-3:])
        outputs = math.prod(input.shape[:-4]) * self.out_channels * math.prod(lengths)
        if outputs == 0 or (input.numel() + outputs) * input.element_size() <= self.max_bytes:
            return super().forward(input)
        x = input if input.ndim == 5 else input[None]
        region = replace(Region.of_shards(x, Grid()), slice_bytes=self.max_bytes, kernels="plain")
        y = _convolve(self, x, region)
        return _in_layout_of(input, y if input.ndim == 5 else y[0])


class PatchConv(BandLayer):
    """An `nn.Conv2d` or `nn.Conv3d` over bands of rows, with the halo exchanged."""

    def __init__(self, module: nn.Conv2d | nn.Conv3d, group: ProcessGroup | None = None) -> None:
        super().__init__(group)
        if not isinstance(module, nn.Conv2d | nn.Conv3d):
            raise UserError(f"PatchConv wraps an nn.Conv2d or nn.Conv3d, not {type(module).__name__}.")
        self.module = module

    def forward(self, band: Tensor) -> Tensor:
        grid = self.grid_for(band)
        x = band if band.ndim == 5 else band[:, :, None]
        y = _convolve(self.module, x, Region.of_shards(x, grid))
        return _in_layout_of(band, y if band.ndim == 5 else y[:, :, 0])


class DistriGroupNorm(BandLayer):
    """An `nn.GroupNorm` over a tensor that is spread across ranks, along any axis after the channels."""

    def __init__(self, module: nn.GroupNorm, group: ProcessGroup | None = None) -> None:
        super().__init__(group)
        if not isinstance(module, nn.GroupNorm):
            raise UserError(f"DistriGroupNorm wraps an nn.GroupNorm, not {type(module).__name__}.")
        self.module = module

    def forward(self, part: Tensor) -> Tensor:
        x = part.flatten(2)[:, :, None, :, None]  # only the count of voxels matters: one column
        region = Region.of_shards(x, self.grid_for(part))
        y = modulated(x, *group_affine(x, region, self.module, CLIP), region, silu=False)
        return _in_layout_of(part, evaluate(y, region.slice_bytes).reshape(part.shape))


def _reaches(conv: nn.Conv2d | nn.Conv3d) -> list[Reach]:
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
        reaches.append(Reach(size, stride, *pads))
    return [Reach(), *reaches][-3:]


def _convolve(conv: nn.Conv2d | nn.Conv3d, x: Tensor, region: Region) -> Tensor:
    reaches = _reaches(conv)
    if conv.padding_mode != "zeros":
        x = _pad_bands(x, region, reaches, conv.padding_mode)
        region = replace(region, cuts=Region.of_shards(x, region.grid).cuts)
        reaches = [Reach(reach.size, reach.stride) for reach in reaches]
    stepping = Stepping((1, *conv.stride)[-3:], (1, *conv.dilation)[-3:], conv.groups)
    return convolve_piece(x, conv.weight, conv.bias, region, reaches, stepping)


def _pad_bands(x: Tensor, region: Region, reaches: list[Reach], mode: str) -> Tensor:
    """Pad the whole tensor as `F.pad` would. The first and last rank take the new rows."""
    time, rows, columns = reaches
    height, last = len(region.chunk.rows), region.grid.size - 1
    index = torch.arange(height, dtype=torch.float64, device="cpu")[None]
    sources = F.pad(index, (rows.before, rows.after), mode)[0].long().tolist()
    top, bottom = sources[: rows.before], sources[rows.before + height :]
    if top or bottom:
        owners = itertools.chain([0] * len(top), [last] * len(bottom))
        needs = list(zip(owners, top + bottom, strict=True))
        wanted = [
            [
                region.chunk._replace(rows=range(row, row + 1)) if owner == rank else NOWHERE
                for owner, row in needs
            ]
            for rank in range(region.grid.size)
        ]
        # The band comes back through the exchange too, so that every rank's backward pass joins in.
        wanted = [
            [*boxes[: len(top)], own, *boxes[len(top) :]]
            for boxes, own in zip(wanted, region.boxes, strict=True)
        ]
        x = torch.cat([part for part in fetch(region.routes(wanted), x) if part.shape[2]], dim=3)
    pads = (columns.before, columns.after, 0, 0, time.before, time.after)
    return F.pad(x, pads, mode if x.numel() else "constant")


def _in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    """Callers who pass a contiguous tensor expect to `view` the result."""
    return y.contiguous() if x.is_contiguous() else y
