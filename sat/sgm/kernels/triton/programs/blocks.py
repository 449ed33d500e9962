"""What the kernels share: finding a block's values, and moving them.

Clips, frames, rows and columns are [lanes]. Channels, masks and values are [lanes, channels].
"""

import inspect

import triton
import triton.language as tl


def kernel(function):
    """Compile for any value of the arguments that are annotated `int`."""
    sizes = [name for name, each in inspect.signature(function).parameters.items() if each.annotation is int]
    return triton.jit(function, do_not_specialize=sizes)


@triton.jit
def divide(a, b):
    """`divmod` of what is not negative. A GPU has no instruction for it, and signs would add several."""
    quotient = (a.to(tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)
    return quotient, a - quotient * b


@triton.jit
def lanes(block, voxels, channels, VOXELS: tl.constexpr, CHANNELS: tl.constexpr):
    """Each lane's voxel and channels, and which of those exist. Neighbouring lanes share a wide voxel."""
    voxel, part = divide(block * VOXELS + tl.arange(0, VOXELS), tl.cdiv(channels, CHANNELS))
    c = (part * CHANNELS)[:, None] + tl.arange(0, CHANNELS)[None, :]
    return voxel, c, (voxel < voxels)[:, None] & (c < channels)


@triton.jit
def unravel(index, frames, rows, columns):
    """Clip, frame, row and column. Frames vary faster than rows, so overlapping tiles meet in the cache."""
    line, column = divide(index, columns)
    strip, frame = divide(line, frames)
    clip, row = divide(strip, rows)
    return clip, frame, row, column


@triton.jit
def offsets(view, b, t, h, w, c):
    voxel = b.to(tl.int64) * view[1] + t.to(tl.int64) * view[3]
    voxel += h.to(tl.int64) * view[4] + w.to(tl.int64) * view[5]
    return voxel[:, None] + c.to(tl.int64) * view[2]


@triton.jit
def address(view, b, t, h, w, c):
    return view[0] + offsets(view, b, t, h, w, c)


@triton.jit
def load(view, b, t, h, w, c, mask, WIDE: tl.constexpr):
    return tl.load(address(view, b, t, h, w, c), mask, other=0.0).to(WIDE)


@triton.jit
def store(view, b, t, h, w, c, mask, value):
    tl.store(address(view, b, t, h, w, c), value.to(view[0].dtype.element_ty), mask)


@triton.jit
def load_channels(view, c, mask, WIDE: tl.constexpr):
    """From a tensor with one value for each channel."""
    return tl.load(view[0] + c * view[2], mask, other=0.0).to(WIDE)


@triton.jit
def combine(blocks, MATRIX: tl.constexpr, ROW: tl.constexpr):
    """The blocks, weighted by one row of a matrix."""
    total = tl.full(blocks[0].shape, 0.0, blocks[0].dtype)
    for column in tl.static_range(len(blocks)):
        if MATRIX[ROW][column] != 0:
            total += blocks[column] * MATRIX[ROW][column]
    return total
