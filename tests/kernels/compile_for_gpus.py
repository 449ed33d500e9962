"""Compile the kernels that small layers launch for a GPU that is not there, and print what came of it.

python -m tests.kernels.compile_for_gpus 90
"""

import json
import re
import sys
from dataclasses import replace

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from sgm.kernels.backend import Method
from sgm.kernels.triton import programs
from sgm.kernels.triton.backend import TritonBackend
from sgm.layers import Conv, GroupNorm, ResidualBlock, RMSNorm
from sgm.layers.blocks import Upsample
from sgm.layers.patches import AverageDown
from sgm.parallel import Grid, Region
from sgm.parallel.execution import Execution
from sgm.parallel.region import Scale
from sgm.volumes.history import History


class AbsentGPU:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class CudnnLayout(TorchDispatchMode):
    """cuDNN's results are channels-last, as our weights are. A CPU's are only where oneDNN has the type."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket not in (torch.ops.aten.convolution, torch.ops.aten.convolution_backward):
            return result
        return tree_map_only(torch.Tensor, lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1), result)


class InTiles(TritonBackend):
    """In time, and in space too where the width changes."""

    def method(self, weight, dtype, batch, outputs, slice_bytes):
        if weight.shape[2] != 3:
            return Method(dtype)
        return Method(torch.float16, 4, space=4 if len(weight) != weight.shape[1] else None)


def run_layers(frames, rows, columns, channels):
    """A later chunk of a stream, forward and backward. No kernel runs, so the values mean nothing."""

    def zeros(*size):
        return torch.zeros(1, *size, channels).bfloat16().permute(0, 4, 1, 2, 3)

    convs = [Conv(channels, channels, 3, border=border) for border in ("zeros", "reflect")]
    widening = Conv(channels, 2 * channels, 3)
    block = ResidualBlock(GroupNorm(2, channels), convs[0], RMSNorm(channels), convs[1], None).bfloat16()
    convs[1].norm_groups = 2
    x = zeros(frames, rows, columns).requires_grad_()
    history = History({conv: x.detach()[:, :, :2] for conv in (*convs, widening)}, {})
    region = Region(Grid(), ((5, 5 + frames), (0, rows), (0, columns)), Execution(2**29, InTiles(), history))
    Upsample(channels).bfloat16()(block(x, region), region).backward(zeros(frames, 2 * rows, 2 * columns))
    with torch.no_grad():
        widening.bfloat16()(block.norm1.activated(x, region), region)
        pairs = replace(region, scale=Scale(time=2))
        AverageDown(channels, 2, 1, "cthw", "first")(zeros(2 * frames, rows, columns), pairs)


def compile_for(capability):
    compiled = {}

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        binary = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
        compiled[binary.hash] = binary

    launch, triton.JITFunction.run = triton.JITFunction.run, compile_only
    triton.runtime.driver.set_active(AbsentGPU(capability))
    with CudnnLayout():
        run_layers(8, 16, 32, channels=32)
        first = dict(compiled)
        run_layers(7, 23, 9, channels=32)
        again = dict(compiled)
        run_layers(4, 8, 8, channels=96)
    triton.JITFunction.run = launch
    return {
        "again": [binary.name for key, binary in again.items() if key not in first],
        "wider": [binary.name for key, binary in compiled.items() if key not in again],
        "kernels": [
            {
                "name": binary.name,
                "bytes": len(binary.asm["cubin"]),
                "shared": binary.metadata.shared,
                "wide_loads": len(re.findall(r"ld\.global\S*\.v4", binary.asm["ptx"])),
                "narrow_loads": len(re.findall(r"ld\.global\S*\.b16", binary.asm["ptx"])),
                "atomics": sorted(
                    set(re.findall(r"(?:atom|red)\.global\S*\.(\w+)\.\w+ ", binary.asm["ptx"]))
                ),
            }
            for binary in first.values()
        ],
    }


if __name__ == "__main__":
    assert not programs.INTERPRETED
    torch.set_num_threads(1)
    print(json.dumps(compile_for(int(sys.argv[1]))))
