"""How a Triton kernel is launched."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sgm.recording import call, call_with_addresses, is_recording
from sgm.volumes.boxes import ceil_div

# The values in a program's block. Each of 128 threads then moves 16 bytes at a time, of a 16-bit type.
BLOCK = 1024
INTERPRETED_BLOCK = 2**16  # the interpreter's time goes by programs, not by values
_THREADS = 128
_SIZES = ((2, 2 * BLOCK), (8, BLOCK), (16, BLOCK // 2), (64, BLOCK // 4))  # by loads, to fit the registers


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """A kernel's work, which its programs take in blocks of [voxels, all channels].

    Attributes:
        like: Gives the device and the precision.
        loads: How many blocks a program has in flight at once.
        programs: How many programs run. By default, one for each block.
    """

    like: Tensor
    channels: int
    voxels: int
    loads: int = 1
    programs: int | None = None


def launch(name: str, blocks: Blocks, /, **arguments: Any) -> None:
    """Run the kernel `name` of `programs`. Its `VOXELS`, `CHANNELS` and `WIDE` follow from `blocks`."""
    if blocks.voxels == 0 or blocks.programs == 0 or not has_memory(blocks.like):
        return
    import triton.language as tl

    from sgm.kernels.triton import programs

    width = _power_of_two(blocks.channels)
    size = next(size for loads, size in _SIZES if blocks.loads <= loads)
    voxels = min(max(1, size // width), _THREADS)  # more voxels than threads would only take registers
    if programs.INTERPRETED:
        voxels = min(max(1, INTERPRETED_BLOCK // width), _power_of_two(blocks.voxels))
    arguments["VOXELS"] = voxels
    arguments["CHANNELS"] = width
    arguments["WIDE"] = tl.float64 if blocks.like.dtype == torch.float64 else tl.float32
    warps = min(16, 4 * ceil_div(width, size))
    kernel = getattr(programs, name)
    grid = (blocks.programs or ceil_div(blocks.voxels, voxels), 1, 1)
    with torch.cuda.device_of(blocks.like):
        if programs.INTERPRETED or not is_recording():
            call(kernel[grid], **arguments, num_warps=warps)
            return
        # Finding the variant for these arguments is most of a launch, and a replay's have the same one.
        compiled = kernel.warmup(grid=grid, **arguments, num_warps=warps)
        in_order = (arguments.get(each.name, each.default) for each in kernel.params)
        call_with_addresses(compiled[grid], *in_order)


def has_memory(x: Tensor) -> bool:
    """Whether there is anything for a kernel to run on."""
    return not x.is_meta


def view(x: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor as a kernel takes it: itself, then its strides.

    An axis of length 1 broadcasts, which also hides its arbitrary stride from Triton's specialisation.
    """
    if x is None:
        return None
    return x, *(stride if length > 1 else 0 for length, stride in zip(x.shape, x.stride(), strict=True))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
