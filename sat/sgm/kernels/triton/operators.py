"""The Triton kernels as `torch.library` operators, named `halo::*`.

Each writes into tensors that its caller allocates, so its meta implementation has nothing to do. Tensors are
[B, C, T, H, W] with any strides. None of them multiplies matrices: that is left to PyTorch's convolutions.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from sgm.kernels.triton.launch import BLOCK, Blocks, launch, operator, view
from sgm.parallel.boxes import ceil_div

# Enough to fill a GPU, and few enough to leave at once when there is nothing to do.
_RESCALING_PROGRAMS = 1024


def _rows(values: Sequence[float], count: int) -> tuple[tuple[float, ...], ...]:
    width = len(values) // count
    return tuple(tuple(values[row * width : (row + 1) * width]) for row in range(count))


@operator("out", "state")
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
    blocks = Blocks(like=x, channels=channels, voxels=batch * math.prod(out.shape[2:]), loads=len(rows[0]))
    run = partial(
        launch,
        "prepare",
        x=view(x),
        earlier=view(earlier),
        scale=view(scale),
        shift=view(shift),
        out=view(out),
        state=state,
        low=limits[0],
        high=limits[1],
        channels=channels,
        batch=batch,
        tiles=out.shape[2],
        rows=out.shape[3],
        columns=out.shape[4],
        x_frames=x.shape[2],
        x_rows=x.shape[3],
        x_columns=x.shape[4],
        first_frame=corner[0],
        first_row=corner[1],
        first_column=corner[2],
        cell_rows=cell[0],
        cell_columns=cell[1],
        lead_rows=leads[0],
        lead_columns=leads[1],
        BORDER=border,
        EPS=eps,
        SILU=silu,
        MATRIX=rows,
        STEP=step,
        EARLIER=0 if earlier is None else max(2, earlier.shape[2]),  # one kernel for one frame or two
    )
    run(blocks, RESCALE=False)
    if state is not None:
        programs = min(_RESCALING_PROGRAMS, ceil_div(blocks.voxels * channels, 4 * BLOCK))
        run(replace(blocks, programs=programs), RESCALE=True)


@operator("out")
def finish(
    products: Sequence[Tensor],
    scales: Sequence[Tensor],
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    matrix: Sequence[float],
) -> None:
    """Combine the products into frames by `matrix`, [products, frames of a tile], scale them and add."""
    batch, channels, frames, rows, columns = out.shape
    tiles = products[0].shape[2]
    assert len({product.stride() for product in products}) == 1
    launch(
        "finish",
        Blocks(like=out, channels=channels, voxels=batch * tiles * rows * columns, loads=len(products)),
        products=tuple(products),
        layout=view(products[0]),
        scales=tuple(scales),
        bias=view(bias),
        residual=view(residual),
        out=view(out),
        channels=channels,
        batch=batch,
        tiles=tiles,
        frames=frames,
        rows=rows,
        columns=columns,
        MATRIX=tuple(zip(*_rows(matrix, len(products)), strict=True)),
    )


@operator("x_gradient", "scale_gradient", "shift_gradient")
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
    batch, channels, frames, rows, columns = x.shape
    launch(
        "norm_backward",
        Blocks(like=x, channels=channels, voxels=batch * math.prod(scale_gradient.shape[2:]), loads=4),
        gradient=view(gradient),
        x=view(x),
        scale=view(scale),
        shift=view(shift),
        x_gradient=view(x_gradient),
        scale_gradient=view(scale_gradient),
        shift_gradient=view(shift_gradient),
        channels=channels,
        batch=batch,
        frames=frames,
        rows=rows,
        columns=columns,
        patch_rows=patch[0],
        patch_columns=patch[1],
        EPS=eps,
        SILU=silu,
    )


@operator("out")
def strip_moments(x: Tensor, out: Tensor, strip_rows: int) -> None:
    """Each channel's mean and sum of squares about it, over strips of rows: [B, C, T, strips, 2]."""
    batch, channels, frames, rows, columns = x.shape
    launch(
        "strip_moments",
        Blocks(
            like=x, channels=channels, voxels=strip_rows * columns, programs=batch * frames * out.shape[3]
        ),
        x=view(x),
        out=view(out),
        channels=channels,
        frames=frames,
        rows=rows,
        columns=columns,
        strip_rows=strip_rows,
    )


@operator("mean", "variance")
def merge_moments(
    parts: Tensor, mean: Tensor, variance: Tensor, rows: int, strip_rows: int, columns: int
) -> None:
    """From `strip_moments` of frames of this size, each group's mean and variance: contiguous [B, T, G]."""
    _, frames, groups = mean.shape
    channels = parts.shape[1] // groups
    launch(
        "merge_moments",
        Blocks(like=parts, channels=channels, voxels=parts.shape[3], programs=mean.numel()),
        parts=view(parts),
        means=mean,
        variances=variance,
        channels=channels,
        groups=groups,
        frames=frames,
        rows=rows,
        strip_rows=strip_rows,
        columns=columns,
    )


@operator("fine")
def interleave(
    coarse: Tensor, fine: Tensor, cell: Sequence[int], phases: Sequence[int], leads: Sequence[int]
) -> None:
    """Spread each coarse voxel's channels over its cell. `fine` begins `leads` into the first cell."""
    batch, channels, frames, rows, columns = fine.shape
    launch(
        "interleave",
        Blocks(like=fine, channels=channels, voxels=fine.numel() // channels),
        coarse=view(coarse),
        fine=view(fine),
        channels=channels,
        batch=batch,
        frames=frames,
        rows=rows,
        columns=columns,
        lead_frames=leads[0],
        lead_rows=leads[1],
        lead_columns=leads[2],
        CELL=tuple(cell),
        PHASES=tuple(phases),
    )


@operator("coarse")
def interleave_backward(
    fine: Tensor, coarse: Tensor, cell: Sequence[int], phases: Sequence[int], leads: Sequence[int]
) -> None:
    """The adjoint of `interleave`."""
    batch, channels, frames, rows, columns = fine.shape
    launch(
        "interleave_backward",
        Blocks(like=fine, channels=channels, voxels=coarse.numel() // channels),
        coarse=view(coarse),
        fine=view(fine),
        channels=channels,
        batch=batch,
        frames=frames,
        rows=rows,
        columns=columns,
        lead_frames=leads[0],
        lead_rows=leads[1],
        lead_columns=leads[2],
        coarse_frames=coarse.shape[2],
        coarse_rows=coarse.shape[3],
        coarse_columns=coarse.shape[4],
        CELL=tuple(cell),
        PHASES=tuple(phases),
    )
