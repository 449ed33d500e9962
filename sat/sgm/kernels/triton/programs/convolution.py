"""The steps before and after a convolution's multiplications."""

import triton
import triton.language as tl

from sgm.kernels.triton.programs.blocks import (
    address,
    combine,
    divide,
    kernel,
    lanes,
    load_channels,
    offsets,
    unravel,
)
from sgm.kernels.triton.programs.cells import load_repeated
from sgm.kernels.triton.programs.moments import add_value, store_run
from sgm.kernels.triton.programs.norms import inverse_of, length_of, sigmoid


@triton.jit
def _bordered(line, length, copies, reflects):
    """The line that `line` repeats, if it lies outside and the border is not zeros."""
    mirrored = tl.where(line < length, tl.abs(line), 2 * (length - 1) - line)
    line = tl.where(reflects != 0, mirrored, line)
    return tl.where(copies != 0, tl.minimum(tl.maximum(line, 0), length - 1), line)


@kernel
def prepare(
    x,
    earlier,  # the frames before x, already normalised
    scale,  # None for no norm. With a shift, one for each cell; without, one for all voxels
    shift,
    out,  # [products * B, C, tiles, H, W]
    state,  # None, or two float32 values: the largest magnitude of the result, and its scale
    low,
    high,
    channels,
    batch: int,
    tiles: int,
    rows: int,
    columns: int,
    x_frames: int,
    x_rows: int,
    x_columns: int,
    first_frame: int,  # where x lies in the untransformed result
    first_row: int,
    first_column: int,
    cell_rows: int,
    cell_columns: int,
    lead_rows: int,  # of the first cell, before x begins
    lead_columns: int,
    has_earlier: int,  # if not, those frames are zeros
    copies: int,  # whether the border repeats the picture's own lines
    reflects: int,
    rescale: int,  # the second pass, which does nothing if the first stayed within [low, high]
    EPS: tl.constexpr,  # None, or a norm to unit length comes first, with this added to the squared length
    SILU: tl.constexpr,
    MATRIX: tl.constexpr,  # [products, window]
    STEP: tl.constexpr,
    EARLIER: tl.constexpr,  # at least the frames of `earlier`
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """out = M [earlier, silu(x * scale + shift)], for each window of frames, within a border."""
    voxels = batch * tiles * rows * columns
    blocks = tl.cdiv(voxels * tl.cdiv(channels, CHANNELS), VOXELS)
    if state is not None:
        peak = tl.maximum(tl.load(state, rescale != 0, other=0.0), 1e-30)
        outside = (rescale != 0) & ((peak < low) | (peak > high))
        tl.store(state + 1, tl.where(outside, peak / high, 1.0), (rescale != 0) & (tl.program_id(0) == 0))
        blocks = tl.where(outside | (rescale == 0), blocks, 0)
        factor = tl.where(outside, high / peak, 1.0)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        index, c, live = lanes(block, voxels, channels, VOXELS, CHANNELS)
        b, tile, row, column = unravel(index, tiles, rows, columns)
        h = _bordered(row - first_row, x_rows, copies, reflects)
        w = _bordered(column - first_column, x_columns, copies, reflects)
        on_x = live & ((h >= 0) & (h < x_rows) & (w >= 0) & (w < x_columns))[:, None]
        t = tile * STEP - first_frame
        source = address(x, b, t, h, w, c)
        past = address(earlier, b, tile * STEP, h, w, c)
        if shift is not None:
            cell_h = divide(h + lead_rows, cell_rows)[0]  # negative only where nothing is read
            cell_w = divide(w + lead_columns, cell_columns)[0]
            scales = address(scale, b, t, cell_h, cell_w, c)
            shifts = address(shift, b, t, cell_h, cell_w, c)
        elif scale is not None:
            gain = load_channels(scale, c, live, WIDE)

        window = ()
        for offset in tl.static_range(len(MATRIX[0])):
            frame = (t + offset)[:, None]
            inside = on_x & (frame >= 0) & (frame < x_frames)
            y = tl.load(source, inside, other=0.0).to(WIDE)  # the zeros outside stay zeros below
            source += x[3]
            if EPS is not None:
                y *= inverse_of(length_of(y, EPS))
            if shift is not None:
                y *= tl.load(scales, inside, other=0.0).to(WIDE)
                y += tl.load(shifts, inside, other=0.0).to(WIDE)
                scales += scale[3]
                shifts += shift[3]
            elif scale is not None:
                y *= gain
            if SILU:
                y *= sigmoid(y)
            if offset < EARLIER:
                y += tl.load(past, on_x & (frame < 0) & (has_earlier != 0), other=0.0).to(WIDE)
                past += earlier[3]
            window += (y,)

        target = address(out, b, tile, row, column, c)
        largest = tl.zeros((VOXELS, CHANNELS), WIDE)
        for product in tl.static_range(len(MATRIX)):
            y = combine(window, MATRIX, product)
            if state is not None:
                largest = tl.maximum(largest, tl.abs(y))
                y *= factor
            tl.store(target, y.to(out[0].dtype.element_ty), live)
            target += batch.to(tl.int64) * out[1]
        if state is not None:
            # A maximum does not depend on the order. The look beforehand spares most programs the atomic.
            found = tl.max(tl.where(largest < float("inf"), largest, 0.0)).to(tl.float32)
            tl.atomic_max(state, found, found > tl.load(state, volatile=True), sem="relaxed")


@kernel
def finish(
    products,  # pointers to a [B, phases * C, tiles, H', W'] for each
    layout,  # a view whose strides they share
    scales,  # pointers to scalars
    bias,
    residual,
    shortcut,  # None, or coarse voxels whose repeated channels are added
    out,
    table,  # None, or where the moments of the result's runs go
    channels,
    batch: int,
    tiles: int,
    frames: int,
    rows: int,
    columns: int,
    run: int,  # the pixels that a lane walks
    has_residual: int,
    lead_frames: int,  # of the first cell, before `out` begins
    lead_rows: int,
    lead_columns: int,
    shortcut_frames: int,  # the same for the shortcut's cells
    shortcut_rows: int,
    shortcut_columns: int,
    MATRIX: tl.constexpr,  # [frames of a tile, products]
    CELL: tl.constexpr,  # the voxels of `out` to each of the convolution's
    PHASES: tl.constexpr,  # along each axis, the cell's length, or 1 where it repeats one value
    PACKING: tl.constexpr,  # of the shortcut, as is the next
    TIMES: tl.constexpr,
    BUNDLE: tl.constexpr,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """out = depth_to_space(scales * M products + bias) + residual + shortcut, and the moments of that."""
    runs = tl.cdiv(columns, run)
    slots = tiles * CELL[0]
    index, c, live = lanes(tl.program_id(0), batch * slots * rows * runs, channels, VOXELS, CHANNELS)
    b, slot, h, nth = unravel(index, slots, rows, runs)
    tile = slot // CELL[0]
    t = tile * (len(MATRIX) * CELL[0]) + slot % CELL[0] - lead_frames  # the next ones are a cell apart
    length = tl.minimum(run, columns - nth * run)
    apart = tl.full((1, 1), CELL[0], tl.int64)
    at_h = h + lead_rows
    scale = 1.0
    for factor in tl.static_range(len(scales)):
        scale *= tl.load(scales[factor])
    in_time = ()
    means = ()
    for offset in tl.static_range(len(MATRIX)):
        frame = (t + offset * CELL[0])[:, None]
        in_time += ((frame >= 0) & (frame < frames),)
        means += (tl.zeros((VOXELS, CHANNELS), WIDE),)
    squares = means

    for step in range(run):
        w = nth * run + step
        at_w = w + lead_columns
        inside = live & (step < length)[:, None]
        phase = (slot % PHASES[0] * PHASES[1] + at_h % PHASES[1]) * PHASES[2] + at_w % PHASES[2]
        channel = c + (phase * channels)[:, None]
        source = offsets(layout, b, tile, at_h // CELL[1], at_w // CELL[2], channel)
        blocks = ()
        for product in tl.static_range(len(products)):
            blocks += (tl.load(products[product] + source, inside, other=0.0).to(WIDE),)
        if bias is not None:
            constant = load_channels(bias, channel, inside, WIDE)

        # All loads come before any store: `residual` may be `out`, so the compiler could not reorder them.
        added = address(residual, b, t, h, w, c)
        results = ()
        for offset in tl.static_range(len(MATRIX)):
            mask = inside & in_time[offset]
            y = combine(blocks, MATRIX, offset) * scale
            if bias is not None:
                y += constant
            y += tl.load(added, mask & (has_residual != 0), other=0.0).to(WIDE)
            added += apart * residual[3]
            if shortcut is not None:
                at_t = t + offset * CELL[0] + shortcut_frames
                y += load_repeated(
                    shortcut, b, at_t, h + shortcut_rows, w + shortcut_columns, c, mask, PACKING, TIMES, WIDE
                )
            results += (y.to(out[0].dtype.element_ty),)
        target = address(out, b, t, h, w, c)
        for offset in tl.static_range(len(MATRIX)):
            tl.store(target, results[offset], inside & in_time[offset])
            target += apart * out[3]

        if table is not None:
            new_means = ()
            new_squares = ()
            for offset in tl.static_range(len(MATRIX)):
                mean, total = add_value(
                    means[offset], squares[offset], results[offset].to(WIDE), inside, step
                )
                new_means += (mean,)
                new_squares += (total,)
            means = new_means
            squares = new_squares

    if table is not None:
        for offset in tl.static_range(len(MATRIX)):
            own = t + offset * CELL[0]
            stored = live & in_time[offset]
            store_run(table, b, own, h, nth, c, stored, means[offset], squares[offset], length, BUNDLE)
