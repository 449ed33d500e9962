"""Compile the kernels that small layers launch for a GPU that is not there, and print what came of it.

python -m tests.kernels.compile_for_gpus 90
"""

import json
import re
import sys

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
from sgm.parallel import Grid, Region
from sgm.parallel.execution import Execution
from sgm.parallel.history import History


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


class InTime(TritonBackend):
    def method(self, weight, dtype, *_):
        return Method(torch.float16, 4) if weight.shape[2] == 3 else Method(dtype)


def run_layers(frames, rows, columns, channels=32):
    """A later chunk of a stream, forward and backward. No kernel runs, so the values mean nothing."""
    convs = [Conv(channels, channels, 3, border=border) for border in ("zeros", "reflect")]
    block = ResidualBlock(GroupNorm(2, channels), convs[0], RMSNorm(channels), convs[1], None).bfloat16()
    x = torch.zeros(1, frames, rows, columns, channels).bfloat16().permute(0, 4, 1, 2, 3).requires_grad_()
    history = History({conv: x.detach()[:, :, :2] for conv in convs}, {})
    region = Region(Grid(), ((5, 5 + frames), (0, rows), (0, columns)), Execution(2**29, InTime(), history))
    Upsample(channels).bfloat16()(block(x, region), region).backward(
        torch.zeros(1, frames, 2 * rows, 2 * columns, channels).bfloat16().permute(0, 4, 1, 2, 3)
    )


def compile_for(capability):
    compiled = {}

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        binary = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
        compiled[binary.hash] = binary

    launch, triton.JITFunction.run = triton.JITFunction.run, compile_only
    triton.runtime.driver.set_active(AbsentGPU(capability))
    with CudnnLayout():
        run_layers(8, 16, 32)
        first = dict(compiled)
        run_layers(7, 23, 9)
    triton.JITFunction.run = launch
    return {
        "again": [binary.name for key, binary in compiled.items() if key not in first],
        "kernels": [
            {
                "name": binary.name,
                "bytes": len(binary.asm["cubin"]),
                "shared": binary.metadata.shared,
                "wide_loads": len(re.findall(r"ld\.global\S*\.v4", binary.asm["ptx"])),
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
