"""A group norm's moments, in two steps.

First each lane walks a run of pixels along a row. The result is a table, [B, bundles, T, H, 2 * runs], of
each run's mean and its sum of squares about that mean. A bundle is a few neighbouring channels of one group.
Then the table is merged into each group's moments.
"""

import triton
import triton.language as tl

from sgm.kernels.triton.programs.blocks import address, kernel, lanes, load, unravel


@triton.jit
def add_value(mean, squares, value, mask, step):
    """Welford's update with a run's value number `step`. It stays exact if the mean dwarfs the deviation."""
    distance = tl.where(mask, value - mean, 0.0)
    share = 1 / tl.full((1, 1), step + 1, mean.dtype)
    return mean + distance * share, squares + distance * distance * (1 - share)


@triton.jit
def store_run(table, b, t, h, nth, c, mask, mean, squares, length, BUNDLE: tl.constexpr):
    """Merge the channels of each bundle, and put the result in the table. `length` is the run's."""
    shape: tl.constexpr = (mean.shape[0], mean.shape[1] // BUNDLE, BUNDLE)
    means = tl.reshape(mean, shape)
    centre = tl.sum(means, axis=2) / BUNDLE
    distance = means - centre[:, :, None]
    total = tl.sum(tl.reshape(squares, shape) + distance * distance * length[:, None, None], axis=2)
    bundle = tl.min(tl.reshape(c, shape), axis=2) // BUNDLE
    stored = tl.min(tl.reshape(mask.to(tl.int32), shape), axis=2) > 0
    target = address(table, b, t, h, 2 * nth, bundle)
    tl.store(target, centre, stored)
    tl.store(target + 1, total, stored)


@kernel
def run_moments(
    x,
    table,
    channels,
    batch: int,
    frames: int,
    rows: int,
    columns: int,
    run: int,
    BUNDLE: tl.constexpr,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """The table of a tensor that `finish` did not measure as it wrote it."""
    runs = tl.cdiv(columns, run)
    index, c, live = lanes(tl.program_id(0), batch * frames * rows * runs, channels, VOXELS, CHANNELS)
    b, t, h, nth = unravel(index, frames, rows, runs)
    length = tl.minimum(run, columns - nth * run)
    mean = tl.zeros((VOXELS, CHANNELS), WIDE)
    squares = tl.zeros((VOXELS, CHANNELS), WIDE)
    for step in range(run):
        inside = live & (step < length)[:, None]
        value = load(x, b, t, h, nth * run + step, c, inside, WIDE)
        mean, squares = add_value(mean, squares, value, inside, step)
    store_run(table, b, t, h, nth, c, live, mean, squares, length, BUNDLE)


@triton.jit
def _load_runs(first, table, line, nth, lines, rows, columns, run, WIDE: tl.constexpr):
    """The length, mean and sum of squares of [lines, runs]. A line is one row of one bundle."""
    length = tl.minimum(run, columns - nth * run)[None, :]
    inside = (line < lines)[:, None] & (length > 0)
    start = (line // rows).to(tl.int64) * table[2] + (line % rows).to(tl.int64) * table[4]
    source = first + start[:, None] + 2 * nth[None, :]
    mean = tl.load(source, inside, other=0.0)
    return tl.where(inside, length, 0).to(WIDE), mean, tl.load(source + 1, inside, other=0.0)


@kernel
def merge_moments(
    table,
    means,  # contiguous [B, T, G], as is the next
    variances,
    groups: int,
    bundles: int,  # of a group
    bundle: int,  # its channels
    frames: int,
    rows: int,
    columns: int,
    run: int,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """One program for each group of each frame. variance = E[(x - centre)²] - (mean - centre)²."""
    program = tl.program_id(0)
    frame = (program // groups).to(tl.int64)
    first = table[0] + frame // frames * table[1] + frame % frames * table[3]
    first += (program % groups * bundles).to(tl.int64) * table[2]
    lines = bundles * rows
    line = tl.arange(0, VOXELS)
    nth = tl.arange(0, CHANNELS)

    # The first block's mean is near enough to the whole's that the difference above loses little.
    length, mean, _ = _load_runs(first, table, line, nth, lines, rows, columns, run, WIDE)
    centre = tl.sum(length * mean) / tl.sum(length)
    sums = tl.zeros((VOXELS, CHANNELS), WIDE)
    totals = tl.zeros((VOXELS, CHANNELS), WIDE)
    for top in range(0, lines, VOXELS):
        for left in range(0, tl.cdiv(columns, run), CHANNELS):
            length, mean, squares = _load_runs(
                first, table, top + line, left + nth, lines, rows, columns, run, WIDE
            )
            distance = mean - centre
            sums += length * distance
            totals += squares / bundle + length * distance * distance
    size = lines.to(WIDE) * columns
    offset = tl.sum(sums) / size
    variance = tl.sum(totals) / size - offset * offset
    tl.store(means + program, centre + offset)
    tl.store(variances + program, tl.where(variance < 0, 0.0, variance))  # `tl.maximum` would hide a NaN
