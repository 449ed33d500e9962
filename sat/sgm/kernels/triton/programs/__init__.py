"""The Triton kernels. A program works on a block of lanes, and a lane on some channels of one voxel.

A [B, C, T, H, W] tensor arrives as a view: its pointer, then its five strides. Offsets have 64 bits. Sizes
are plain arguments that Triton may not specialise on, so one compiled kernel serves every shard and, unless
it mixes a voxel's channels, every width. Sums run in a fixed order, so results repeat bit for bit.
`WIDE` is the type to compute in.
"""

import triton

from sgm.kernels.triton.programs.cells import average, interleave_backward
from sgm.kernels.triton.programs.convolution import finish, prepare
from sgm.kernels.triton.programs.moments import merge_moments, run_moments
from sgm.kernels.triton.programs.norms import group_affine, norm_backward
from sgm.kernels.triton.programs.notice import announce_compiling
from sgm.kernels.triton.programs.tiles import collect, spread

__all__ = [
    "INTERPRETED",
    "average",
    "collect",
    "finish",
    "group_affine",
    "interleave_backward",
    "merge_moments",
    "norm_backward",
    "prepare",
    "run_moments",
    "spread",
]

INTERPRETED = triton.knobs.runtime.interpret

announce_compiling()
