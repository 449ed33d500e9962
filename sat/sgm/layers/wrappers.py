"""PyTorch's own layers, run in slices or over bands of rows, for users' own networks."""

import math
from dataclasses import replace

from torch import Tensor, nn

from sgm.errors import UserError
from sgm.kernels.algorithms import Stepping
from sgm.kernels.deferred import Deferred, evaluate
from sgm.layers.conv import convolve_piece
from sgm.layers.norm import group_affine, modulated
from sgm.layers.padding import padded_inputs
from sgm.parallel.bands import BandLayer
from sgm.parallel.boxes import ReceptiveField
from sgm.parallel.distributed import ProcessGroup
from sgm.parallel.grid import Grid
from sgm.parallel.region import Region
from sgm.parallel.windows import CLIP


class SafeConv3d(nn.Conv3d):
    """`nn.Conv3d`, computed in slices where its input and output together exceed `max_bytes`."""

    max_bytes: int = 2**30

    def forward(self, input: Tensor) -> Tensor:
        lengths = map(ReceptiveField.output_length, _reaches(self), input.shape[-3:])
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
        _check_plain(self, module, nn.Conv2d, nn.Conv3d, SafeConv3d)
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
        _check_plain(self, module, nn.GroupNorm)
        self.module = module

    def forward(self, part: Tensor) -> Tensor:
        x = part.flatten(2)[:, :, None, :, None]  # only the count of voxels matters: one column
        region = Region.of_shards(x, self.grid_for(part))
        y = modulated(x, *group_affine(x, region, self.module, CLIP), region, silu=False)
        return _in_layout_of(part, evaluate(y, region.slice_bytes).reshape(part.shape))


def _check_plain(wrapper: nn.Module, module: nn.Module, *kinds: type[nn.Module]) -> None:
    """A wrapper reads the module's weights and never calls it, so it would skip what the module adds."""
    name, wrapped = type(wrapper).__name__, type(module).__name__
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
        inputs = padded_inputs(x, region, reaches, conv.padding_mode)
        region = replace(region, grid=Grid(), cuts=tuple((0, length) for length in inputs.shape[2:]))
        reaches = [ReceptiveField(reach.size, reach.stride) for reach in reaches]
    stepping = Stepping((1, *conv.stride)[-3:], (1, *conv.dilation)[-3:], conv.groups)
    return convolve_piece(inputs, conv.weight, conv.bias, region, reaches, stepping)


def _in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    """Callers who pass a contiguous tensor expect to `view` the result."""
    return y.contiguous() if x.is_contiguous() else y
