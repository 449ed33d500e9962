"""The Triton kernels as `torch.library` operators, named `halo::*`.

Each writes into tensors that its caller allocates, so its meta implementation has nothing to do. Tensors are
[B, C, T, H, W] with any strides. None of them multiplies matrices: that is left to cuDNN and cuBLAS.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from sgm.kernels.registration import operator
from sgm.kernels.triton.launch import BLOCK, Blocks, launch, view
from sgm.volumes.boxes import ceil_div

# Enough to fill a GPU, and few enough to leave at once when there is nothing to do.
_RESCALING_PROGRAMS = 1024
_LANE_CHANNELS = 32  # every published width is a multiple, so no lane idles and one kernel serves them all
_AFFINE_RUN = 16  # pixels that share the pooling of a window
_NO_CELL = (1, 1, 1)


def _blocks(like: Tensor, voxels: int, loads: int = 1, whole_voxels: bool = False) -> Blocks:
    """The lanes for so many voxels with the channels of `like`. A sum over channels needs `whole_voxels`."""
    channels = like.shape[1]
    width = channels if whole_voxels else min(channels, _LANE_CHANNELS)
    return Blocks(like=like, channels=width, voxels=voxels * ceil_div(channels, width), loads=loads)


def _sizes(x: Tensor) -> dict[str, int]:
    return dict(zip(("batch", "channels", "frames", "rows", "columns"), x.shape, strict=True))


def _rows(values: Sequence[float], count: int) -> tuple[tuple[float, ...], ...]:
    width = len(values) // count
    return tuple(tuple(values[row * width : (row + 1) * width]) for row in range(count))


def _columns(values: Sequence[float], rows: int) -> tuple[tuple[float, ...], ...]:
    return tuple(zip(*_rows(values, rows), strict=True))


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
    blocks = _blocks(x, batch * math.prod(out.shape[2:]), loads=len(rows[0]), whole_voxels=eps is not None)
    run = partial(
        launch,
        "prepare",
        x=view(x),
        earlier=view(x if earlier is None else earlier),  # one kernel, with history or without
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
        has_earlier=int(earlier is not None),
        copies=int(border != "zeros"),
        reflects=int(border == "reflect"),
        EPS=eps,
        SILU=silu,
        MATRIX=rows,
        STEP=step,
        EARLIER=2 if earlier is None else max(2, earlier.shape[2]),
    )
    run(blocks, rescale=0)
    if state is not None:
        programs = min(_RESCALING_PROGRAMS, ceil_div(blocks.voxels * blocks.channels, 4 * BLOCK))
        run(replace(blocks, programs=programs), rescale=1)


@operator("tiles")
def spread(planes: Tensor, tiles: Tensor, matrix: Sequence[float], step: int) -> None:
    """Transform each window of pixels by `matrix`, [products, window], along both height and width."""
    if planes.numel() == 0:
        return
    products = math.isqrt(len(tiles) // len(planes))
    launch(
        "spread",
        _blocks(planes, len(planes) * math.prod(tiles.shape[2:]), loads=products**2),
        planes=view(planes),
        tiles=view(tiles),
        **_sizes(planes),
        down=tiles.shape[3],
        across=tiles.shape[4],
        step=step,
        MATRIX=_rows(matrix, products),
    )


@operator("out")
def collect(
    tiles: Tensor,
    out: Tensor,
    time: Sequence[float],
    time_products: int,
    space: Sequence[float],
    scales: Sequence[Tensor],
    bias: Tensor | None,
    residual: Tensor | None,
) -> None:
    """`finish` for tiles in space. `time` and `space` are matrices, [products, length of a tile]."""
    if out.numel() == 0:
        return
    products = math.isqrt(len(tiles) // (time_products * len(out)))
    launch(
        "collect",
        _blocks(out, len(out) * math.prod(tiles.shape[2:]), loads=products**2),
        tiles=view(tiles),
        scales=tuple(scales),
        bias=view(bias),
        residual=view(out if residual is None else residual),
        out=view(out),
        **_sizes(out),
        has_residual=int(residual is not None),
        TIME=_columns(time, time_products),
        SPACE=_columns(space, products),
    )


@operator("out", "table")
def finish(
    products: Sequence[Tensor],
    out: Tensor,
    matrix: Sequence[float],
    scales: Sequence[Tensor],
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    cell: Sequence[int] | None = None,
    phases: Sequence[int] | None = None,
    leads: Sequence[int] | None = None,
    shortcut: Tensor | None = None,
    packing: Sequence[int] | None = None,
    shortcut_leads: Sequence[int] | None = None,
    table: Tensor | None = None,
    run: int = 1,
) -> None:
    """Combine the products into frames by `matrix`, [products, frames of a tile], scale them and add.

    With a `cell`, each voxel's channels are spread over one, and `out` begins `leads` into the first.
    The channels of `shortcut` are repeated until they fill the cells of `packing`.
    With a `table`, the moments of the result go there, as from `run_moments`.
    """
    batch, channels, _, rows, columns = out.shape
    tiles = products[0].shape[2]
    cell = tuple(cell or _NO_CELL)
    leads = leads or (0, 0, 0)
    shortcut_leads = shortcut_leads or (0, 0, 0)
    combinations = _columns(matrix, len(products))
    loads = len(products) + (0 if table is None else 2 * len(combinations))
    assert len({product.stride() for product in products}) == 1
    launch(
        "finish",
        _blocks(out, batch * tiles * cell[0] * rows * ceil_div(columns, run), loads),
        products=tuple(products),
        layout=view(products[0]),
        scales=tuple(scales),
        bias=view(bias),
        residual=view(out if residual is None else residual),  # one kernel, with a residual or without
        shortcut=view(shortcut),
        out=view(out),
        table=view(table),
        **_sizes(out),
        tiles=tiles,
        run=run,
        has_residual=int(residual is not None),
        lead_frames=leads[0],
        lead_rows=leads[1],
        lead_columns=leads[2],
        shortcut_frames=shortcut_leads[0],
        shortcut_rows=shortcut_leads[1],
        shortcut_columns=shortcut_leads[2],
        MATRIX=combinations,
        CELL=cell,
        PHASES=tuple(phases or _NO_CELL),
        PACKING=None if packing is None else _rows(packing, 2),
        TIMES=None if shortcut is None or packing is None else math.prod(packing[:4]) // shortcut.shape[1],
        BUNDLE=None if table is None else channels // table.shape[1],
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
    launch(
        "norm_backward",
        _blocks(x, len(x) * math.prod(scale_gradient.shape[2:]), loads=4, whole_voxels=eps is not None),
        gradient=view(gradient),
        x=view(x),
        scale=view(scale),
        shift=view(shift),
        x_gradient=view(x_gradient),
        scale_gradient=view(scale_gradient),
        shift_gradient=view(shift_gradient),
        **_sizes(x),
        patch_rows=patch[0],
        patch_columns=patch[1],
        silu=int(silu),
        EPS=eps,
    )


@operator("table")
def run_moments(x: Tensor, table: Tensor, run: int) -> None:
    """Of each run of pixels, the mean and the sum of squares about it: [B, bundles, T, H, 2 * runs]."""
    launch(
        "run_moments",
        _blocks(x, len(x) * math.prod(table.shape[2:]) // 2, loads=3),
        x=view(x),
        table=view(table),
        **_sizes(x),
        run=run,
        BUNDLE=x.shape[1] // table.shape[1],
    )


@operator("mean", "variance")
def merge_moments(table: Tensor, mean: Tensor, variance: Tensor, bundle: int, columns: int, run: int) -> None:
    """From the `run_moments` of frames this wide, each group's mean and variance: contiguous [B, T, G]."""
    _, frames, groups = mean.shape
    bundles = table.shape[1] // groups
    launch(
        "merge_moments",
        Blocks(like=table, channels=_LANE_CHANNELS, voxels=bundles * table.shape[3], programs=mean.numel()),
        table=view(table),
        means=mean,
        variances=variance,
        groups=groups,
        bundles=bundles,
        bundle=bundle,
        frames=frames,
        rows=table.shape[3],
        columns=columns,
        run=run,
    )


@operator("scale", "shift")
def group_affine(
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gain: Tensor | None,
    offset: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    cuts: Sequence[int],
    first_frame: int,
    eps: float,
) -> None:
    """A group norm's scale and shift, from its frames' moments, [B, G, frames, 1, 1].

    `cuts` are the edges of the windows. All but the first and the last are equally long.
    """
    batch, channels, frames, rows, columns = scale.shape
    lengths = [stop - start for start, stop in itertools.pairwise(cuts)]
    assert len(set(lengths[1:-1])) <= 1
    run = min(columns, _AFFINE_RUN)
    launch(
        "group_affine",
        _blocks(scale, batch * frames * rows * ceil_div(columns, run), loads=4),
        means=view(mean),
        variances=view(variance),
        weight=view(weight),
        bias=view(bias),
        gain=view(gain),
        offset=view(offset),
        scale=view(scale),
        shift=view(shift),
        **_sizes(scale),
        group=channels // mean.shape[1],
        run=run,
        first_frame=first_frame,
        first_window=lengths[0],
        window=max(lengths[1:], default=1),
        window_frames=cuts[-1],
        EPS=eps,
    )


@operator("coarse")
def average(fine: Tensor, coarse: Tensor, packing: Sequence[int], lead: int, copies: bool) -> None:
    """The means of consecutive values of each flattened cell. The first lacks `lead` frames."""
    launch(
        "average",
        _blocks(coarse, coarse.numel() // coarse.shape[1], loads=4),
        fine=view(fine),
        coarse=view(coarse),
        **_sizes(coarse),
        lead_frames=lead,
        copies=int(copies),
        PACKING=_rows(packing, 2),
        TERMS=math.prod(packing[:4]) // coarse.shape[1],
    )


@operator("coarse")
def interleave_backward(
    fine: Tensor, coarse: Tensor, cell: Sequence[int], phases: Sequence[int], leads: Sequence[int]
) -> None:
    """The adjoint of spreading channels over cells, as `finish` does."""
    launch(
        "interleave_backward",
        _blocks(fine, coarse.numel() // fine.shape[1]),
        fine=view(fine),
        coarse=view(coarse),
        **_sizes(fine),
        lead_frames=leads[0],
        lead_rows=leads[1],
        lead_columns=leads[2],
        coarse_frames=coarse.shape[2],
        coarse_rows=coarse.shape[3],
        coarse_columns=coarse.shape[4],
        CELL=tuple(cell),
        PHASES=tuple(phases),
    )
