"""The Triton kernels. Each program takes a block of [voxels, all channels].

A [B, C, T, H, W] tensor arrives as a view: its pointer, then its five strides. Offsets have 64 bits. Sizes
are plain arguments that Triton may not specialise on, so one compiled kernel serves every shard. Sums run in
a fixed order, so results repeat bit for bit. `WIDE` is the type to compute in.
"""

import inspect

import triton
import triton.language as tl

INTERPRETED = triton.knobs.runtime.interpret

_SHORTEST = tl.constexpr(1e-12)  # a voxel's length counts as at least this


def _kernel(function):
    """Compile for any value of the arguments that are annotated `int`."""
    sizes = [name for name, each in inspect.signature(function).parameters.items() if each.annotation is int]
    return triton.jit(function, do_not_specialize=sizes)


@triton.jit
def _unravel(index, frames, rows, columns):
    """Clip, frame, row and column. Frames vary faster than rows, so overlapping tiles meet in the cache."""
    line = index // columns
    strip = line // frames
    return strip // rows, line % frames, strip % rows, index % columns


@triton.jit
def _offsets(view, b, t, h, w, c):
    voxel = b.to(tl.int64) * view[1] + t.to(tl.int64) * view[3]
    voxel += h.to(tl.int64) * view[4] + w.to(tl.int64) * view[5]
    return voxel[:, None] + c.to(tl.int64)[None, :] * view[2]


@triton.jit
def _address(view, b, t, h, w, c):
    return view[0] + _offsets(view, b, t, h, w, c)


@triton.jit
def _load(view, b, t, h, w, c, voxel_mask, channel_mask, WIDE: tl.constexpr):
    mask = voxel_mask[:, None] & channel_mask[None, :]
    return tl.load(_address(view, b, t, h, w, c), mask, other=0.0).to(WIDE)


@triton.jit
def _store(view, b, t, h, w, c, voxel_mask, channel_mask, value):
    mask = voxel_mask[:, None] & channel_mask[None, :]
    tl.store(_address(view, b, t, h, w, c), value.to(view[0].dtype.element_ty), mask)


@triton.jit
def _load_channels(view, c, channel_mask, WIDE: tl.constexpr):
    """A value for each channel, as [1, channels]."""
    return tl.load(view[0] + c * view[2], channel_mask, other=0.0).to(WIDE)[None, :]


@triton.jit
def _combine(blocks, MATRIX: tl.constexpr, ROW: tl.constexpr):
    """The blocks, weighted by one row of a matrix."""
    total = tl.full(blocks[0].shape, 0.0, blocks[0].dtype)
    for column in tl.static_range(len(blocks)):
        if MATRIX[ROW][column] != 0:
            total += blocks[column] * MATRIX[ROW][column]
    return total


@triton.jit
def _sigmoid(x):
    """`exp2` and `rsqrt` are one instruction each. `exp` and a division take about three."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _length(x, EPS: tl.constexpr):
    return tl.sqrt(tl.sum(x * x, axis=1) + EPS)[:, None]


@triton.jit
def _bordered(line, length, BORDER: tl.constexpr):
    """The line that `line` repeats, if it lies outside and the border is not zeros."""
    if BORDER == "reflect":
        line = tl.where(line < length, tl.abs(line), 2 * (length - 1) - line)
    if BORDER != "zeros":
        line = tl.minimum(tl.maximum(line, 0), length - 1)
    return line


@triton.jit
def _inverse(length):
    return 1 / tl.where(length < _SHORTEST, _SHORTEST, length)  # `tl.maximum` would hide a NaN


@_kernel
def prepare(
    x,
    earlier,  # None, or the frames before x, already normalised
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
    BORDER: tl.constexpr,
    EPS: tl.constexpr,  # None, or a norm to unit length comes first, with this added to the squared length
    SILU: tl.constexpr,
    MATRIX: tl.constexpr,
    STEP: tl.constexpr,
    EARLIER: tl.constexpr,  # at least the frames of `earlier`; 0 without it
    RESCALE: tl.constexpr,  # the second pass, which does nothing if the first stayed within [low, high]
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """Norm, SiLU, history, borders and a transform along time, in one pass over the activation."""
    voxels = batch * tiles * rows * columns
    blocks = tl.cdiv(voxels, VOXELS)
    if RESCALE:
        peak = tl.maximum(tl.load(state), 1e-30)
        outside = (peak < low) | (peak > high)
        tl.store(state + 1, tl.where(outside, peak / high, 1.0), tl.program_id(0) == 0)
        blocks = tl.where(outside, blocks, 0)
    c = tl.arange(0, CHANNELS)
    real = c < channels
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        index = block * VOXELS + tl.arange(0, VOXELS)
        live = index < voxels
        b, tile, row, column = _unravel(index, tiles, rows, columns)
        h, w = _bordered(row - first_row, x_rows, BORDER), _bordered(column - first_column, x_columns, BORDER)
        on_x = live & (h >= 0) & (h < x_rows) & (w >= 0) & (w < x_columns)
        t = tile * STEP - first_frame
        source = _address(x, b, t, h, w, c)
        if shift is not None:
            cell_h, cell_w = (h + lead_rows) // cell_rows, (w + lead_columns) // cell_columns
            scales = _address(scale, b, t, cell_h, cell_w, c)
            shifts = _address(shift, b, t, cell_h, cell_w, c)
        elif scale is not None:
            gain = _load_channels(scale, c, real, WIDE)
        if earlier is not None:
            past = _address(earlier, b, tile * STEP, h, w, c)

        window = ()
        on_x, t = on_x[:, None] & real[None, :], t[:, None]
        for offset in tl.static_range(len(MATRIX[0])):
            inside = on_x & (t >= 0) & (t < x_frames)
            y = tl.load(source, inside, other=0.0).to(WIDE)  # the zeros outside stay zeros below
            if EPS is not None:
                y *= _inverse(_length(y, EPS))
            if shift is not None:
                y *= tl.load(scales, inside, other=0.0).to(WIDE)
                y += tl.load(shifts, inside, other=0.0).to(WIDE)
                scales, shifts = scales + scale[3], shifts + shift[3]
            elif scale is not None:
                y *= gain
            if SILU:
                y *= _sigmoid(y)
            if offset < EARLIER:
                y += tl.load(past, on_x & (t < 0), other=0.0).to(WIDE)
                past += earlier[3]
            window += (y,)
            source, t = source + x[3], t + 1

        target, stored = _address(out, b, tile, row, column, c), live[:, None] & real[None, :]
        largest = tl.zeros((VOXELS, CHANNELS), WIDE)
        for product in tl.static_range(len(MATRIX)):
            y = _combine(window, MATRIX, product)
            if RESCALE:
                y *= high / peak
            elif state is not None:
                largest = tl.maximum(largest, tl.abs(y))
            tl.store(target, y.to(out[0].dtype.element_ty), stored)
            target += batch.to(tl.int64) * out[1]
        if state is not None and not RESCALE:
            # A maximum does not depend on the order. The look beforehand spares most programs the atomic.
            found = tl.max(largest).to(tl.float32)
            larger = (found > tl.load(state, volatile=True)) & (found < float("inf"))
            tl.atomic_max(state, found, larger, sem="relaxed")


@_kernel
def finish(
    products,  # pointers to a [B, C, tiles, H, W] for each
    layout,  # a view whose strides they share
    scales,  # pointers to scalars
    bias,
    residual,
    out,
    channels,
    batch: int,
    tiles: int,
    frames: int,
    rows: int,
    columns: int,
    MATRIX: tl.constexpr,  # [frames of a tile, products]
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """A transform back to frames, the scales, the bias and the residual, in one pass over the products."""
    index = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)
    live = index < batch * tiles * rows * columns
    b, tile, h, w = _unravel(index, tiles, rows, columns)
    c = tl.arange(0, CHANNELS)
    real = c < channels
    offsets, live = _offsets(layout, b, tile, h, w, c), live[:, None] & real[None, :]
    blocks = ()
    for product in tl.static_range(len(products)):
        blocks += (tl.load(products[product] + offsets, live).to(WIDE),)

    # All loads come before any store: `residual` may be `out`, so the compiler could not reorder them.
    t = tile * len(MATRIX)
    left = (frames - t)[:, None]
    if bias is not None:
        constant = _load_channels(bias, c, real, WIDE)
    if residual is not None:
        added = _address(residual, b, t, h, w, c)
    results = ()
    for offset in tl.static_range(len(MATRIX)):
        y = _combine(blocks, MATRIX, offset)
        for factor in tl.static_range(len(scales)):
            y *= tl.load(scales[factor])
        if bias is not None:
            y += constant
        if residual is not None:
            y += tl.load(added, live & (offset < left)).to(WIDE)
            added += residual[3]
        results += (y,)
    target = _address(out, b, t, h, w, c)
    for offset in tl.static_range(len(MATRIX)):
        tl.store(target, results[offset].to(out[0].dtype.element_ty), live & (offset < left))
        target += out[3]


@_kernel
def norm_backward(
    gradient,
    x,
    scale,  # as in `prepare`, but with a value for each patch
    shift,
    x_gradient,
    scale_gradient,  # [B, C, T, patches, patches], as is the next
    shift_gradient,
    channels,
    batch: int,
    frames: int,
    rows: int,
    columns: int,
    patch_rows: int,
    patch_columns: int,
    EPS: tl.constexpr,
    SILU: tl.constexpr,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """The adjoint of `prepare`'s norm and SiLU. Each lane walks one patch of pixels, and sums over it."""
    down, across = tl.cdiv(rows, patch_rows), tl.cdiv(columns, patch_columns)
    index = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)
    live = index < batch * frames * down * across
    b, t, patch_h, patch_w = _unravel(index, frames, down, across)
    c = tl.arange(0, CHANNELS)
    real = c < channels
    if shift is not None:
        gain = _load(scale, b, t, patch_h, patch_w, c, live, real, WIDE)
        offset = _load(shift, b, t, patch_h, patch_w, c, live, real, WIDE)
    else:
        gain = _load_channels(scale, c, real, WIDE)
        offset = 0.0

    gain_total = tl.zeros((VOXELS, CHANNELS), WIDE)
    offset_total = tl.zeros((VOXELS, CHANNELS), WIDE)
    for pixel in range(patch_rows * patch_columns):
        h = patch_h * patch_rows + pixel // patch_columns
        w = patch_w * patch_columns + pixel % patch_columns
        inside = live & (h < rows) & (w < columns)
        value = _load(x, b, t, h, w, c, inside, real, WIDE)
        slope = _load(gradient, b, t, h, w, c, inside, real, WIDE)
        if EPS is not None:
            length = _length(value, EPS)
            inverse = _inverse(length)
            value *= inverse
        if SILU:
            y = value * gain + offset
            sigmoid = _sigmoid(y)
            slope *= sigmoid * (1 + y * (1 - sigmoid))
        gain_total += slope * value
        offset_total += slope
        slope *= gain
        if EPS is not None:
            along = tl.where(length < _SHORTEST, 0.0, tl.sum(slope * value, axis=1)[:, None])
            slope = (slope - value * along) * inverse
        _store(x_gradient, b, t, h, w, c, inside, real, slope)
    _store(scale_gradient, b, t, patch_h, patch_w, c, live, real, gain_total)
    if shift is not None:
        _store(shift_gradient, b, t, patch_h, patch_w, c, live, real, offset_total)


@_kernel
def strip_moments(
    x,
    out,  # [B, C, T, strips, 2]: each strip's mean, and its sum of squares about that
    channels,
    frames: int,
    rows: int,
    columns: int,
    strip_rows: int,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """One program for each strip of rows."""
    strips, zero = tl.cdiv(rows, strip_rows), tl.zeros((1,), tl.int32)
    line = tl.program_id(0) // strips
    b, t, strip = line // frames + zero, line % frames + zero, tl.program_id(0) % strips
    top = strip * strip_rows
    count = tl.minimum(strip_rows, rows - top) * columns
    c = tl.arange(0, CHANNELS)
    real = c < channels

    # Sums about the first block's mean stay small even if the mean dwarfs the deviation.
    pixel = tl.arange(0, VOXELS)
    first = _load(x, b, t, top + pixel // columns, pixel % columns, c, pixel < count, real, WIDE)
    centre = tl.sum(first, axis=0)[None, :] / tl.minimum(count, VOXELS)
    sums = tl.zeros((VOXELS, CHANNELS), WIDE)
    squares = tl.zeros((VOXELS, CHANNELS), WIDE)
    for start in range(0, count, VOXELS):
        at = start + pixel
        value = _load(x, b, t, top + at // columns, at % columns, c, at < count, real, WIDE)
        value = tl.where((at < count)[:, None], value - centre, 0.0)
        sums += value
        squares += value * value
    total = tl.sum(sums, axis=0)[None, :]
    about_mean = tl.sum(squares, axis=0)[None, :] - total * total / count
    _store(out, b, t, strip + zero, zero, c, zero == 0, real, centre + total / count)
    _store(out, b, t, strip + zero, zero + 1, c, zero == 0, real, about_mean)


@_kernel
def merge_moments(
    parts,  # the result of `strip_moments`
    means,  # contiguous [B, T, G], as is the next
    variances,
    channels,  # of a group
    groups: int,
    frames: int,
    rows: int,
    strip_rows: int,
    columns: int,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """One program for each group of each frame. By the law of total variance."""
    strips, zero = tl.cdiv(rows, strip_rows), tl.zeros((1,), tl.int32)
    line = tl.program_id(0) // groups
    b, t = line // frames + zero, line % frames + zero
    real = tl.arange(0, CHANNELS) < channels
    c = tl.program_id(0) % groups * channels + tl.arange(0, CHANNELS)
    size = rows.to(WIDE) * columns * channels

    total = tl.zeros((VOXELS, CHANNELS), WIDE)
    for start in range(0, strips, VOXELS):
        strip = start + tl.arange(0, VOXELS)
        count = tl.minimum(strip_rows, rows - strip * strip_rows)[:, None] * columns
        total += count * _load(parts, b, t, strip, zero, c, strip < strips, real, WIDE)
    mean = tl.sum(total) / size

    total = tl.zeros((VOXELS, CHANNELS), WIDE)
    for start in range(0, strips, VOXELS):
        strip = start + tl.arange(0, VOXELS)
        count = tl.minimum(strip_rows, rows - strip * strip_rows)[:, None] * columns
        distance = _load(parts, b, t, strip, zero, c, strip < strips, real, WIDE) - mean
        total += tl.where((strip < strips)[:, None] & real[None, :], count * distance * distance, 0.0)
        total += _load(parts, b, t, strip, zero + 1, c, strip < strips, real, WIDE)
    tl.store(means + tl.program_id(0), mean)
    tl.store(variances + tl.program_id(0), tl.sum(total) / size)


@_kernel
def interleave(
    coarse,
    fine,
    channels,  # of `fine`
    batch: int,
    frames: int,
    rows: int,
    columns: int,
    lead_frames: int,  # of the first cell, before `fine` begins
    lead_rows: int,
    lead_columns: int,
    CELL: tl.constexpr,
    PHASES: tl.constexpr,  # along each axis, the cell's length, or 1 where it repeats one value
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """Spread each coarse voxel's channels over its cell."""
    index = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)
    live = index < batch * frames * rows * columns
    b, t, h, w = _unravel(index, frames, rows, columns)
    c = tl.arange(0, CHANNELS)
    real = c < channels
    at_t, at_h, at_w = t + lead_frames, h + lead_rows, w + lead_columns
    phase = (at_t % PHASES[0] * PHASES[1] + at_h % PHASES[1]) * PHASES[2] + at_w % PHASES[2]
    source = _address(coarse, b, at_t // CELL[0], at_h // CELL[1], at_w // CELL[2], c)
    source += (phase.to(tl.int64) * channels * coarse[2])[:, None]
    _store(fine, b, t, h, w, c, live, real, tl.load(source, live[:, None] & real[None, :]))


@_kernel
def interleave_backward(
    fine,
    coarse,
    channels,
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
    """The adjoint of `interleave`: each phase of each coarse voxel adds up the fine ones that repeat it."""
    phases: tl.constexpr = PHASES[0] * PHASES[1] * PHASES[2]
    repeat_rows: tl.constexpr = CELL[1] // PHASES[1]
    repeat_columns: tl.constexpr = CELL[2] // PHASES[2]
    index = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)
    live = index < batch * coarse_frames * coarse_rows * coarse_columns * phases
    phase = index % phases
    b, t, h, w = _unravel(index // phases, coarse_frames, coarse_rows, coarse_columns)
    c = tl.arange(0, CHANNELS)
    real = c < channels
    total = tl.zeros((VOXELS, CHANNELS), WIDE)
    for repeat in range(CELL[0] * CELL[1] * CELL[2] // phases):
        at_t = t * CELL[0] + phase // (PHASES[1] * PHASES[2]) + repeat // (repeat_rows * repeat_columns)
        at_h = h * CELL[1] + phase // PHASES[2] % PHASES[1] + repeat // repeat_columns % repeat_rows
        at_w = w * CELL[2] + phase % PHASES[2] + repeat % repeat_columns
        at_t, at_h, at_w = at_t - lead_frames, at_h - lead_rows, at_w - lead_columns
        inside = live & (at_t >= 0) & (at_t < frames) & (at_h >= 0) & (at_h < rows)
        total += _load(fine, b, at_t, at_h, at_w, c, inside & (at_w >= 0) & (at_w < columns), real, WIDE)
    target = _address(coarse, b, t, h, w, c) + (phase.to(tl.int64) * channels * coarse[2])[:, None]
    tl.store(target, total.to(coarse[0].dtype.element_ty), live[:, None] & real[None, :])
