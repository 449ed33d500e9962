"""The compiled kernels as `torch.library` operators, named `halo::cpu_*`.

Each writes into tensors that its caller allocates. Tensors are [B, C, T, H, W] with any strides.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sgm.kernels.cpu.library import (
    BORDERS,
    CCells,
    CSource,
    CTarget,
    CTimeFiltering,
    CTransform,
    CView,
    Launch,
)
from sgm.kernels.registration import operator
from sgm.kernels.transforms import minimal_filtering
from sgm.volumes.boxes import ceil_div
from sgm.volumes.volume import allocate

_FIRST_FRAME_TAPS = {"first": (1.0, 1.0, 1.0), "zeros": (0.0, 0.0, 1.0)}


@operator("out")
def cpu_prepare(
    x: Tensor,
    earlier: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    corner: Sequence[int],
    border: str,
    cell: Sequence[int],
    leads: Sequence[int],
    eps: float | None,
    silu: bool,
    matrix: Sequence[float],
    step: int,
    out: Tensor,
) -> None:
    """Normalise `x`, put it at `corner` within a `border`, behind `earlier`, and transform that along time.

        y = silu(x * scale + shift)

    With `eps`, each voxel is first scaled to unit length. `out` is [products * B, C, tiles, H, W].
    """
    if out.numel() == 0:
        return
    launch = Launch()
    source = _source(launch, x, earlier, scale, shift, corner, border, cell, leads, eps, silu)
    launch.run("prepare", source, CTransform.of(matrix, len(out) // len(x), step), launch.view(out))


@operator("out")
def cpu_finish(
    products: Sequence[Tensor],
    matrix: Sequence[float],
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    """Combine the products into frames by `matrix`, [products, frames of a tile], and add the other two."""
    launch = Launch()
    views = (CView * len(products))(*map(launch.view, products))
    time = CTransform.of(matrix, len(products), step=len(matrix) // len(products))
    launch.run("finish", views, time, _target(launch, bias, residual, out))


@operator("out", "scratch")
def cpu_convolve(
    x: Tensor,
    earlier: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    corner: Sequence[int],
    border: str,
    cell: Sequence[int],
    leads: Sequence[int],
    eps: float | None,
    silu: bool,
    weight: Tensor,
    tile: Sequence[int],
    first_frame: str | None,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    scratch: Tensor,
) -> None:
    """`cpu_prepare`, Winograd's filtering in tiles of [frames, side, side], and `cpu_finish`.

    `weight` is contiguous. With `first_frame`, its taps in time are merged as in `Method.taps_of`.
    `scratch` comes from `scratch_for`.
    """
    if (len(x), x.shape[1], len(weight)) != (len(out), weight.shape[1], out.shape[1]):
        raise RuntimeError(f"A weight of {list(weight.shape)} cannot convolve an input of {list(x.shape)}.")
    if out.numel() == 0:
        return
    launch = Launch()
    source = _source(launch, x, earlier, scale, shift, corner, border, cell, leads, eps, silu)
    time = _time_filtering(tile[0], weight.shape[2], first_frame)
    target = _target(launch, bias, residual, out)
    launch.run("convolve", source, launch.view(weight), time, tile[1], target, launch.view(scratch))


def scratch_for(weight: Tensor, tile: Sequence[int], first_frame: str | None, out: Tensor) -> Tensor:
    """The memory that `cpu_convolve` works in."""
    launch = Launch()
    time = _time_filtering(tile[0], weight.shape[2], first_frame)
    size = launch.scratch_size(launch.view(weight), time, tile[1], launch.view(out)) if out.numel() else 0
    return allocate((1, size, 1, 1, 1), torch.float32, out.device)


@operator("mean", "variance")
def cpu_frame_moments(x: Tensor, mean: Tensor, variance: Tensor) -> None:
    """The mean and biased variance of each group in each frame: contiguous float32 [B, T, groups]."""
    launch = Launch()
    launch.run("frame_moments", launch.view(x), mean.shape[2], launch.slot(mean), launch.slot(variance))


@operator("fine")
def cpu_interleave(
    coarse: Tensor, cell: Sequence[int], phases: Sequence[int], leads: Sequence[int], fine: Tensor
) -> None:
    """Spread each coarse voxel's channels over its cell. `fine` begins `leads` into the first cell."""
    launch = Launch()
    cells = (CCells * 3)(*map(CCells, cell, phases, leads))
    launch.run("interleave", launch.view(coarse), cells, launch.view(fine))


@operator("out")
def cpu_fold_enlargement(weight: Tensor, out: Tensor) -> None:
    """`refine.fold_enlargement`, of and into contiguous tensors."""
    launch = Launch()
    launch.run(
        "fold_enlargement", launch.view(weight.view(1, -1, 1, 1, 1)), launch.view(out.view(4, -1, 1, 1, 1))
    )


def _source(
    launch: Launch,
    x: Tensor,
    earlier: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    corner: Sequence[int],
    border: str,
    cell: Sequence[int],
    leads: Sequence[int],
    eps: float | None,
    silu: bool,
) -> CSource:
    # The kernels check no bounds. A tensor that is too small fails to expand.
    cells = (
        ceil_div(lead + length, size) for lead, length, size in zip(leads, x.shape[3:], cell, strict=True)
    )
    coarse = (*x.shape[:3], *cells) if eps is None else (*x.shape[:3], 1, 1)
    scale, shift = (None if each is None else each.expand(coarse) for each in (scale, shift))
    if earlier is not None:
        earlier = earlier.expand(*x.shape[:2], corner[0], *x.shape[3:])
    views = map(launch.view, (x, earlier, scale, shift))
    return CSource(
        *views,
        *corner,
        BORDERS.index(border),
        *cell,
        *leads,
        unit_length=eps is not None,
        silu=silu,
        eps=eps or 0,
    )


def _target(launch: Launch, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> CTarget:
    bias, residual = (None if each is None else each.expand_as(out) for each in (bias, residual))
    return CTarget(bias=launch.view(bias), residual=launch.view(residual), out=launch.view(out))


@functools.cache
def _time_filtering(tile: int, taps: int, first_frame: str | None) -> CTimeFiltering:
    if first_frame is not None:
        identity = CTransform.of([1.0], products=1, step=1)
        merged = CTransform.of(_FIRST_FRAME_TAPS[first_frame][-taps:], products=1, step=1)
        return CTimeFiltering(inputs=identity, weights=merged, outputs=identity)
    transforms = minimal_filtering(tile, taps)
    return CTimeFiltering(*(CTransform.of(each.flat, each.products, each.step) for each in transforms))
