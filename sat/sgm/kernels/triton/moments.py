"""A tensor's moments by way of a table of runs, which `finish` can fill as it writes the tensor."""

import math

from torch import Tensor

from sgm.kernels.deferred import wide_dtype
from sgm.kernels.output import RunMoments
from sgm.kernels.triton import operators
from sgm.kernels.triton.local_ops import kernel_slices
from sgm.volumes.boxes import Box, ceil_div

# Long runs make the table small, and short ones leave enough lanes to keep a GPU busy.
_SHORTEST_RUN = 4
_LONGEST_RUN = 32
_BUSY_VALUES = 2**22
_WIDEST_BUNDLE = 4  # channels. Every published group has a multiple, so one kernel serves them all
_ALIGNMENT = 16  # of the table's strides, on which Triton specialises


def empty_table(x: Tensor, groups: int) -> RunMoments:
    """Room for the moments of `x`."""
    batch, channels, frames, rows, columns = x.shape
    run = min(max(x.numel() // _BUSY_VALUES, _SHORTEST_RUN), _LONGEST_RUN)
    bundles = channels // math.gcd(channels // groups, _WIDEST_BUNDLE)
    width = 2 * ceil_div(columns, run)
    padded = ceil_div(width, _ALIGNMENT) * _ALIGNMENT
    table = x.new_empty(batch, bundles, frames, rows, padded, dtype=wide_dtype(x.dtype))
    return RunMoments(table[..., :width], run, groups, columns)


def rows_of(moments: RunMoments, box: Box) -> Tensor:
    """The part of the table for a box of whole rows."""
    return box._replace(columns=range(moments.table.shape[4])).crop(moments.table)


def measure(x: Tensor, groups: int, slice_bytes: int) -> RunMoments:
    """The table of `x`, by reading it."""
    if x.shape[4] < min(x.shape[3], _SHORTEST_RUN):  # runs need long rows
        x = x.transpose(3, 4)
    moments = empty_table(x, groups)
    for box in kernel_slices(x.shape, slice_bytes, (1, 1, moments.columns)):
        operators.run_moments(x=box.crop(x), table=rows_of(moments, box), run=moments.run)
    return moments


def merge(moments: RunMoments, channels: int) -> tuple[Tensor, Tensor]:
    """The [B, T, groups] mean and variance of each frame."""
    table = moments.table
    mean = table.new_empty(len(table), table.shape[2], moments.groups)
    variance = table.new_empty(mean.shape)
    operators.merge_moments(
        table=table,
        mean=mean,
        variance=variance,
        bundle=channels // table.shape[1],
        columns=moments.columns,
        run=moments.run,
    )
    return mean, variance
