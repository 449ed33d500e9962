"""Winograd's transforms along height and width. A lane takes one tile."""

import triton
import triton.language as tl

from sgm.kernels.triton.programs.blocks import address, combine, kernel, lanes, load_channels, unravel


@triton.jit
def _transform(blocks, MATRIX: tl.constexpr):
    """M x, for a tuple x."""
    results = ()
    for row in tl.static_range(len(MATRIX)):
        results += (combine(blocks, MATRIX, row),)
    return results


@triton.jit
def _column(lines, INDEX: tl.constexpr):
    blocks = ()
    for line in tl.static_range(len(lines)):
        blocks += (lines[line][INDEX],)
    return blocks


@kernel
def spread(
    planes,
    tiles,  # [products * products * B, C, T, down, across]
    channels,
    batch: int,
    frames: int,
    rows: int,
    columns: int,
    down: int,
    across: int,
    step: int,
    MATRIX: tl.constexpr,  # [products, window]
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """tiles = M d Mᵀ, for each window d of pixels. Windows start `step` apart, and see zeros past the end."""
    index, c, live = lanes(tl.program_id(0), batch * frames * down * across, channels, VOXELS, CHANNELS)
    b, t, tile_h, tile_w = unravel(index, frames, down, across)
    rows_left = (rows - tile_h * step)[:, None]
    columns_left = (columns - tile_w * step)[:, None]

    corner = address(planes, b, t, tile_h * step, tile_w * step, c)
    halfway = ()
    for column in tl.static_range(len(MATRIX[0])):
        source = corner
        pixels = ()
        for row in tl.static_range(len(MATRIX[0])):
            inside = live & (row < rows_left) & (column < columns_left)
            pixels += (tl.load(source, inside, other=0.0).to(WIDE),)
            source += planes[4]
        halfway += (_transform(pixels, MATRIX),)
        corner += planes[5]

    target = address(tiles, b, t, tile_h, tile_w, c)
    for row in tl.static_range(len(MATRIX)):
        results = _transform(_column(halfway, row), MATRIX)
        for column in tl.static_range(len(MATRIX)):
            tl.store(target, results[column].to(tiles[0].dtype.element_ty), live)
            target += batch.to(tl.int64) * tiles[1]


@triton.jit
def _entry(MATRIX: tl.constexpr, ROW: tl.constexpr, column, WIDE: tl.constexpr):
    """One value of a matrix, from a column that is known only when the kernel runs."""
    value = tl.zeros((1, 1), WIDE)
    for candidate in tl.static_range(len(MATRIX[0])):
        value = tl.where(column == candidate, tl.full((1, 1), MATRIX[ROW][candidate], WIDE), value)
    return value


@triton.jit
def _pixels(source, distance, mask, MATRIX: tl.constexpr, WIDE: tl.constexpr):
    """M p Mᵀ, column by column, for products p that lie `distance` apart."""
    halfway = ()
    for _row in tl.static_range(len(MATRIX[0])):
        products = ()
        for _product in tl.static_range(len(MATRIX[0])):
            products += (tl.load(source, mask, other=0.0).to(WIDE),)
            source += distance
        halfway += (_transform(products, MATRIX),)
    pixels = ()
    for column in tl.static_range(len(MATRIX)):
        pixels += _transform(_column(halfway, column), MATRIX)
    return pixels


@triton.jit
def _rotated(blocks, COUNT: tl.constexpr):
    """With the first `COUNT` moved to the end."""
    moved = ()
    for index in tl.static_range(len(blocks)):
        moved += (blocks[(index + COUNT) % len(blocks)],)
    return moved


@kernel
def collect(
    tiles,  # [space products * space products * time products * B, C, tiles in time, down, across]
    scales,  # pointers to scalars
    bias,
    residual,
    out,
    channels,
    batch: int,
    frames: int,
    rows: int,
    columns: int,
    has_residual: int,
    TIME: tl.constexpr,  # [frames of a tile, products]
    SPACE: tl.constexpr,  # [side of a tile, products]
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """out[t] = scales * Σ TIME[t, k] (SPACE p[k] SPACEᵀ) + bias + residual, for each tile's products p."""
    SIDE: tl.constexpr = len(SPACE)
    depth = tl.cdiv(frames, len(TIME))
    down = tl.cdiv(rows, SIDE)
    across = tl.cdiv(columns, SIDE)
    index, c, live = lanes(tl.program_id(0), batch * depth * down * across, channels, VOXELS, CHANNELS)
    b, tile_t, tile_h, tile_w = unravel(index, depth, down, across)
    scale = 1.0
    for factor in tl.static_range(len(scales)):
        scale *= tl.load(scales[factor])
    start = tl.zeros((VOXELS, CHANNELS), WIDE)
    if bias is not None:
        start += load_channels(bias, c, live, WIDE)

    # One product in time after another, so that only the sums stay in registers.
    totals = ()
    for _voxel in tl.static_range(len(TIME) * SIDE * SIDE):
        totals += (start,)
    first = address(tiles, b, tile_t, tile_h, tile_w, c)
    plane = batch.to(tl.int64) * tiles[1]
    for product in range(len(TIME[0])):
        pixels = _pixels(first + product * plane, plane * len(TIME[0]), live, SPACE, WIDE)
        sums = ()
        for offset in tl.static_range(len(TIME)):
            weight = _entry(TIME, offset, product, WIDE) * scale
            for place in tl.static_range(SIDE * SIDE):
                sums += (totals[offset * SIDE * SIDE + place] + weight * pixels[place],)
        totals = sums

    rows_left = (rows - tile_h * SIDE)[:, None]
    columns_left = (columns - tile_w * SIDE)[:, None]
    for frame in range(len(TIME)):  # unrolled, it would take ten times as long to compile
        t = tile_t * len(TIME) + frame
        added = address(residual, b, t, tile_h * SIDE, tile_w * SIDE, c)
        target = address(out, b, t, tile_h * SIDE, tile_w * SIDE, c)
        # The loads come before the stores: `residual` may be `out`, so the compiler could not reorder them.
        masks = ()
        results = ()
        for column in tl.static_range(SIDE):
            source = added
            for row in tl.static_range(SIDE):
                mask = live & (t < frames)[:, None] & (row < rows_left) & (column < columns_left)
                y = tl.load(source, mask & (has_residual != 0), other=0.0).to(WIDE)
                masks += (mask,)
                results += ((totals[column * SIDE + row] + y).to(out[0].dtype.element_ty),)
                source += residual[4]
            added += residual[5]
        for column in tl.static_range(SIDE):
            pixel = target
            for row in tl.static_range(SIDE):
                tl.store(pixel, results[column * SIDE + row], masks[column * SIDE + row])
                pixel += out[4]
            target += out[5]
        totals = _rotated(totals, SIDE * SIDE)
