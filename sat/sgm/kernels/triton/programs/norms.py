"""The norms' arithmetic, but for what `prepare` applies as it reads."""

import triton
import triton.language as tl

from sgm.kernels.triton.programs.blocks import kernel, lanes, load, load_channels, store, unravel

_SHORTEST = tl.constexpr(1e-12)  # a voxel's length counts as at least this


@triton.jit
def sigmoid(x):
    """`exp2` and `rsqrt` are one instruction each. `exp` and a division take about three."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def length_of(x, EPS: tl.constexpr):
    return tl.sqrt(tl.sum(x * x, axis=1) + EPS)[:, None]


@triton.jit
def inverse_of(length):
    return 1 / tl.where(length < _SHORTEST, _SHORTEST, length)  # `tl.maximum` would hide a NaN


@kernel
def group_affine(
    means,  # [B, G, frames of the windows, 1, 1], as is the next
    variances,
    weight,  # None, or one for each channel, as is the next
    bias,
    gain,  # None, or shaped like `scale`, as is the next
    offset,
    scale,  # [B, C, T, H, W], as is the next
    shift,
    channels,
    group: int,  # its channels
    batch: int,
    frames: int,
    rows: int,
    columns: int,
    run: int,  # the pixels that a lane walks
    first_frame: int,  # where the result's frames begin among the windows'
    first_window: int,  # its frames
    window: int,  # those of the later ones, but the last ends at `window_frames`
    window_frames: int,
    EPS: tl.constexpr,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """With the mean and variance of each frame's window,

    scale = gain * weight / sqrt(variance + eps)
    shift = gain * (bias - mean * weight / sqrt(variance + eps)) + offset
    """
    runs = tl.cdiv(columns, run)
    index, c, live = lanes(tl.program_id(0), batch * frames * rows * runs, channels, VOXELS, CHANNELS)
    b, t, h, nth = unravel(index, frames, rows, runs)
    own = t + first_frame
    is_first = own < first_window
    start = tl.where(is_first, 0, own - (own - first_window) % window)
    count = tl.minimum(tl.where(is_first, first_window, window), window_frames - start)

    # By the law of total variance, about the frame's own mean.
    zero = tl.zeros_like(b)
    g = c // group
    centre = load(means, b, own, zero, zero, g, live, WIDE)
    sums = tl.zeros((VOXELS, CHANNELS), WIDE)
    squares = tl.zeros((VOXELS, CHANNELS), WIDE)
    for frame in range(tl.maximum(first_window, window)):
        within = live & (frame < count)[:, None]
        distance = tl.where(within, load(means, b, start + frame, zero, zero, g, within, WIDE) - centre, 0.0)
        sums += distance
        squares += distance * distance + load(variances, b, start + frame, zero, zero, g, within, WIDE)
    apart = sums / count[:, None]
    slope = 1 / tl.sqrt(squares / count[:, None] - apart * apart + tl.full((1, 1), EPS, WIDE))
    if weight is not None:
        slope *= load_channels(weight, c, live, WIDE)
    intercept = -(centre + apart) * slope
    if bias is not None:
        intercept += load_channels(bias, c, live, WIDE)

    for step in range(run):
        w = nth * run + step
        inside = live & (w < columns)[:, None]
        if gain is None:
            store(scale, b, t, h, w, c, inside, slope)
            store(shift, b, t, h, w, c, inside, intercept)
        else:
            factor = load(gain, b, t, h, w, c, inside, WIDE)
            added = load(offset, b, t, h, w, c, inside, WIDE)
            store(scale, b, t, h, w, c, inside, factor * slope)
            store(shift, b, t, h, w, c, inside, factor * intercept + added)


@kernel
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
    silu: int,
    EPS: tl.constexpr,
    VOXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """The adjoint of `prepare`'s norm and SiLU. Each lane walks one patch of pixels, and sums over it."""
    down = tl.cdiv(rows, patch_rows)
    across = tl.cdiv(columns, patch_columns)
    index, c, live = lanes(tl.program_id(0), batch * frames * down * across, channels, VOXELS, CHANNELS)
    b, t, patch_h, patch_w = unravel(index, frames, down, across)
    if shift is not None:
        gain = load(scale, b, t, patch_h, patch_w, c, live, WIDE)
        offset = load(shift, b, t, patch_h, patch_w, c, live, WIDE)
    else:
        gain = load_channels(scale, c, live, WIDE)
        offset = 0.0

    gain_total = tl.zeros((VOXELS, CHANNELS), WIDE)
    offset_total = tl.zeros((VOXELS, CHANNELS), WIDE)
    for pixel in range(patch_rows * patch_columns):
        h = patch_h * patch_rows + pixel // patch_columns
        w = patch_w * patch_columns + pixel % patch_columns
        inside = live & ((h < rows) & (w < columns))[:, None]
        value = load(x, b, t, h, w, c, inside, WIDE)
        slope = load(gradient, b, t, h, w, c, inside, WIDE)
        if EPS is not None:
            length = length_of(value, EPS)
            inverse = inverse_of(length)
            value *= inverse
        if silu != 0:
            y = value * gain + offset
            gate = sigmoid(y)
            slope *= gate * (1 + y * (1 - gate))
        gain_total += slope * value
        offset_total += slope
        slope *= gain
        if EPS is not None:
            along = tl.where(length < _SHORTEST, 0.0, tl.sum(slope * value, axis=1)[:, None])
            slope = (slope - value * along) * inverse
        store(x_gradient, b, t, h, w, c, inside, slope)
    store(scale_gradient, b, t, patch_h, patch_w, c, live, gain_total)
    if shift is not None:
        store(shift_gradient, b, t, patch_h, patch_w, c, live, offset_total)
