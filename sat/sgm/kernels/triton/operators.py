"""The Triton kernels as `torch.library` operators, named `halo::*`.

Each writes into tensors that its caller allocates, so its meta implementation has nothing to do. Tensors are
[B, C, T, H, W] with any strides. None of them multiplies matrices: that is left to PyTorch's convolutions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sgm.parallel.boxes import ceil_div

# The values in a program's block. Each of 128 threads then moves 16 bytes at a time, of a 16-bit type.
BLOCK = 1024
_THREADS = 128
INTERPRETED_BLOCK = 2**16  # the interpreter's time goes by programs, not by values
_RESCALING_PROGRAMS = (
    1024  # enough to fill a GPU, and few enough to leave at once when there is nothing to do
)


_LIBRARY = torch.library.Library("halo", "DEF")


def _operator(*written: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """As `torch.library.custom_op`, whose checks in Python take the host longer than a kernel takes a GPU."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        name = function.__name__
        _LIBRARY.define(torch.library.infer_schema(function, mutates_args=written, op_name=name))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, lambda *args: None, "Meta")
        return getattr(torch.ops.halo, name).default

    return register


def _launch(
    name: str,
    like: Tensor,
    channels: int,
    voxels: int,
    *arguments: Any,
    loads: int = 1,
    programs: int | None = None,
    **constants: Any,
) -> None:
    """Run a kernel over `voxels`, by default with a program for each block of them.

    `like` gives the device and the precision. `loads` is how many blocks a program has in flight at once.
    """
    import triton.language as tl

    from sgm.kernels.triton import programs as kernels

    if voxels == 0 or programs == 0:
        return
    width, size = _power_of_two(channels), BLOCK if loads > 2 else 2 * BLOCK
    block = min(max(1, size // width), _THREADS)  # more voxels than threads would only take registers
    if kernels.INTERPRETED:
        block = min(max(1, INTERPRETED_BLOCK // width), _power_of_two(voxels))
    with torch.cuda.device_of(like):
        getattr(kernels, name)[(programs or ceil_div(voxels, block),)](
            *arguments,
            **constants,
            VOXELS=block,
            CHANNELS=width,
            WIDE=tl.float64 if like.dtype == torch.float64 else tl.float32,
            num_warps=min(16, 4 * ceil_div(width, size)),
        )


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _view(x: Tensor | None) -> tuple[Any, ...] | None:
    """An axis of length 1 broadcasts, which also hides its arbitrary stride from Triton's specialisation."""
    if x is None:
        return None
    return x, *(stride if length > 1 else 0 for length, stride in zip(x.shape, x.stride(), strict=True))


def _rows(values: Sequence[float], count: int) -> tuple[tuple[float, ...], ...]:
    width = len(values) // count
    return tuple(tuple(values[row * width : (row + 1) * width]) for row in range(count))


@_operator("out", "state")
def prepare(
    x: Tensor,
    earlier: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    out: Tensor,
    state: Tensor | None,
    corner: Sequence[int],
    border: str,
    cell: Sequence[int],
    leads: Sequence[int],
    eps: float | None,
    silu: bool,
    matrix: Sequence[float],
    step: int,
    limits: Sequence[float],
) -> None:
    """Normalise `x`, put it at `corner` within a `border`, behind `earlier`, and transform that along time.

    With `eps`, each voxel is first scaled to unit length.
    With `state` (two zeros), a result whose largest magnitude lies outside `limits` is written again,
    divided by the scale that `state[1]` then holds. The GPU decides, so the host never waits.
    """
    if out.numel() == 0:
        return
    batch, channels = x.shape[:2]
    rows = _rows(matrix, len(out) // batch)
    views = map(_view, (x, earlier, scale, shift, out))
    arguments = (
        *views,
        state,
        *limits,
        channels,
        batch,
        *out.shape[2:],
        *x.shape[2:],
        *corner,
        *cell,
        *leads,
    )
    voxels = batch * math.prod(out.shape[2:])
    settings: dict[str, Any] = {"loads": len(rows[0]), "SILU": silu, "MATRIX": rows, "STEP": step}
    settings |= {"BORDER": border, "EPS": eps}
    settings["EARLIER"] = (
        0 if earlier is None else max(2, earlier.shape[2])
    )  # one kernel for one frame or two
    _launch("prepare", x, channels, voxels, *arguments, RESCALE=False, **settings)
    if state is not None:
        programs = min(_RESCALING_PROGRAMS, ceil_div(voxels * channels, 4 * BLOCK))
        _launch("prepare", x, channels, voxels, *arguments, programs=programs, RESCALE=True, **settings)


@_operator("out")
def finish(
    products: Sequence[Tensor],
    scales: Sequence[Tensor],
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    matrix: Sequence[float],
) -> None:
    """Combine the products into frames by `matrix`, [products, frames of a tile], scale them and add."""
    (batch, channels), tiles = out.shape[:2], products[0].shape[2]
    assert len({product.stride() for product in products}) == 1
    views = (tuple(products), _view(products[0]), tuple(scales), _view(bias), _view(residual), _view(out))
    _launch(
        "finish",
        out,
        channels,
        batch * tiles * math.prod(out.shape[3:]),
        *views,
        *(channels, batch, tiles, *out.shape[2:]),
        loads=len(products),
        MATRIX=tuple(zip(*_rows(matrix, len(products)), strict=True)),
    )


@_operator("x_gradient", "scale_gradient", "shift_gradient")
def norm_backward(
    gradient: Tensor,
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    x_gradient: Tensor,
    scale_gradient: Tensor,
    shift_gradient: Tensor | None,
    patch: Sequence[int],
    eps: float | None,
    silu: bool,
) -> None:
    """The gradients of `prepare`'s norm. Those of `scale` and `shift` are summed over each patch."""
    batch, channels = x.shape[:2]
    views = map(_view, (gradient, x, scale, shift, x_gradient, scale_gradient, shift_gradient))
    patches = batch * math.prod(scale_gradient.shape[2:])
    sizes = (channels, batch, *x.shape[2:], *patch)
    _launch("norm_backward", x, channels, patches, *views, *sizes, loads=4, EPS=eps, SILU=silu)


@_operator("out")
def strip_moments(x: Tensor, out: Tensor, strip_rows: int) -> None:
    """Each channel's mean and sum of squares about it, over strips of rows: [B, C, T, strips, 2]."""
    batch, channels, frames, rows, columns = x.shape
    arguments = (_view(x), _view(out), channels, frames, rows, columns, strip_rows)
    programs = batch * frames * out.shape[3]
    _launch("strip_moments", x, channels, strip_rows * columns, *arguments, programs=programs)


@_operator("mean", "variance")
def merge_moments(
    parts: Tensor, mean: Tensor, variance: Tensor, rows: int, strip_rows: int, columns: int
) -> None:
    """From `strip_moments` of frames of this size, each group's mean and variance: contiguous [B, T, G]."""
    _, frames, groups = mean.shape
    channels = parts.shape[1] // groups
    arguments = (_view(parts), mean, variance, channels, groups, frames, rows, strip_rows, columns)
    _launch("merge_moments", parts, channels, parts.shape[3], *arguments, programs=mean.numel())


@_operator("fine")
def interleave(
    coarse: Tensor, fine: Tensor, cell: Sequence[int], phases: Sequence[int], leads: Sequence[int]
) -> None:
    """Spread each coarse voxel's channels over its cell. `fine` begins `leads` into the first cell."""
    batch, channels = fine.shape[:2]
    arguments = (_view(coarse), _view(fine), channels, batch, *fine.shape[2:], *leads)
    voxels = fine.numel() // channels
    _launch("interleave", fine, channels, voxels, *arguments, CELL=tuple(cell), PHASES=tuple(phases))


@_operator("coarse")
def interleave_backward(
    fine: Tensor, coarse: Tensor, cell: Sequence[int], phases: Sequence[int], leads: Sequence[int]
) -> None:
    """The adjoint of `interleave`."""
    batch, channels = fine.shape[:2]
    arguments = (_view(fine), _view(coarse), channels, batch, *fine.shape[2:], *leads, *coarse.shape[2:])
    voxels = coarse.numel() // channels
    _launch("interleave_backward", fine, channels, voxels, *arguments, CELL=tuple(cell), PHASES=tuple(phases))
