"""Between a cell of fine voxels and the channels of a coarse one.

A `PACKING` is a pair: the frames, rows, columns and channels of a cell, and how far apart neighbours along
each of those lie once the cell is flattened.
"""

import triton
import triton.language as tl

from sgm.kernels.triton.programs.blocks import kernel, lanes, load, store, unravel


@triton.jit
def load_repeated(
    coarse, b, t, h, w, c, mask, PACKING: tl.constexpr, TIMES: tl.constexpr, WIDE: tl.constexpr
):
    """Fine voxels, from coarse ones whose channels fill a cell if each is repeated `TIMES` times."""
    CELL: tl.constexpr = PACKING[0]
    STRIDES: tl.constexpr = PACKING[1]
    place = t % CELL[0] * STRIDES[0] + h % CELL[1] * STRIDES[1] + w % CELL[2] * STRIDES[2]
    channel = (place[:, None] + c * STRIDES[3]) // TIMES
    return load(coarse, b, t // CELL[0], h // CELL[1], w // CELL[2], channel, mask, WIDE)


@kernel
def average(
    fine,
    coarse,
    channels,  # of `coarse`
    batch: int,
    frames: int,
    rows: int,
    columns: int,
    lead_frames: int,  # missing from the first cell
    copies: int,  # whether those are copies of the first frame, and not zeros
    PACKING: tl.constexpr,
    TERMS: tl.constexpr,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """coarse[c] = mean(cell[c * TERMS : (c + 1) * TERMS]), of each flattened cell."""
    CELL: tl.constexpr = PACKING[0]
    STRIDES: tl.constexpr = PACKING[1]
    index, c, live = lanes(tl.program_id(0), batch * frames * rows * columns, channels, VOXELS, CHANNELS)
    b, t, h, w = unravel(index, frames, rows, columns)
    corner = fine[0] + (b.to(tl.int64) * fine[1])[:, None]
    total = tl.zeros((VOXELS, CHANNELS), WIDE)
    for term in tl.static_range(TERMS):
        if STRIDES[3] == TERMS and CELL[0] * CELL[1] * CELL[2] == TERMS:
            # Plain pooling. Spelt out, since Triton then sees that the channels are neighbours.
            place = tl.full((1, 1), term, tl.int32)
            channel = c
        else:
            place = c * TERMS + term
            channel = place // STRIDES[3] % CELL[3]
        at_t = (t * CELL[0] - lead_frames)[:, None] + place // STRIDES[0] % CELL[0]
        at_h = (h * CELL[1])[:, None] + place // STRIDES[1] % CELL[1]
        at_w = (w * CELL[2])[:, None] + place // STRIDES[2] % CELL[2]
        voxel = tl.maximum(at_t, 0).to(tl.int64) * fine[3]
        voxel += at_h.to(tl.int64) * fine[4] + at_w.to(tl.int64) * fine[5]
        present = live & ((at_t >= 0) | (copies != 0))
        total += tl.load(corner + voxel + channel.to(tl.int64) * fine[2], present, other=0.0).to(WIDE)
    store(coarse, b, t, h, w, c, live, total / TERMS)


@kernel
def interleave_backward(
    fine,
    coarse,
    channels,  # of `fine`
    batch: int,
    frames: int,
    rows: int,
    columns: int,
    lead_frames: int,
    lead_rows: int,
    lead_columns: int,
    coarse_frames: int,
    coarse_rows: int,
    coarse_columns: int,
    CELL: tl.constexpr,
    PHASES: tl.constexpr,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """The adjoint of `finish`'s cells: each phase of a coarse voxel adds up the fine ones that repeat it."""
    phases: tl.constexpr = PHASES[0] * PHASES[1] * PHASES[2]
    repeat_rows: tl.constexpr = CELL[1] // PHASES[1]
    repeat_columns: tl.constexpr = CELL[2] // PHASES[2]
    voxels = batch * coarse_frames * coarse_rows * coarse_columns * phases
    index, c, live = lanes(tl.program_id(0), voxels, channels, VOXELS, CHANNELS)
    phase = index % phases
    b, t, h, w = unravel(index // phases, coarse_frames, coarse_rows, coarse_columns)
    total = tl.zeros((VOXELS, CHANNELS), WIDE)
    for repeat in range(CELL[0] * CELL[1] * CELL[2] // phases):
        at_t = t * CELL[0] + phase // (PHASES[1] * PHASES[2]) + repeat // (repeat_rows * repeat_columns)
        at_h = h * CELL[1] + phase // PHASES[2] % PHASES[1] + repeat // repeat_columns % repeat_rows
        at_w = w * CELL[2] + phase % PHASES[2] + repeat % repeat_columns
        at_t -= lead_frames
        at_h -= lead_rows
        at_w -= lead_columns
        inside = (at_t >= 0) & (at_t < frames) & (at_h >= 0) & (at_h < rows) & (at_w >= 0) & (at_w < columns)
        total += load(fine, b, at_t, at_h, at_w, c, live & inside[:, None], WIDE)
    store(coarse, b, t, h, w, c + (phase * channels)[:, None], live, total)
