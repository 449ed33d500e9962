"""The one cost model: how long a schedule should take, from its arithmetic, its memory and its bus.

The rates are nominal. They rank schedules and give slowdowns, and are no timings.
"""

import functools
import math
from typing import NamedTuple

from sgm.inference.memory import Usage
from sgm.inference.workload import Schedule, Share, Workload, shares_of
from sgm.kernels import cost
from sgm.parallel.plan import Plan
from sgm.volumes.boxes import Shape, ceil_div

BUS_BYTES = 25e9
"""A second, between a GPU and pinned memory."""

_DISK_BYTES = 1e9  # a second
_SPILLED_SLICE = 1.3e-3  # seconds of the host, to start the copies and kernels for one slice of output
_BACKWARD_PASSES = 2  # the input's gradient and the weight's each take as long as the forward pass


class _Device(NamedTuple):
    rates: cost.Rates
    layout: float  # seconds to lay one weight out again, where layouts are not kept
    tile_bytes: float  # what a weight's tiles in space may take, in slices


# A call is a slice's prepare, product and finish, as the host issues them.
_GPU = _Device(cost.Rates(cost.GPU.multiply_add, 2 * cost.GPU.element, cost.GPU.weight, 2e-5), 3e-12, 1)
# Two cores in float32. Their kernel transforms a weight in the cache for each slice, and keeps nothing.
_CPU = _Device(cost.Rates(multiply_add=2 / 150e9, element=1e-10, weight=1e-10, call=2e-5), 0, math.inf)


def seconds(work: Workload, schedule: Schedule, plan: Plan, usage: Usage | None = None) -> float:
    """What a rank takes for each latent. Without the schedule's `usage`, spilling is left out."""
    device = _CPU if work.device.type == "cpu" else _GPU
    passes = 1
    if work.gradients:
        passes += _BACKWARD_PASSES + [schedule.checkpoint, schedule.backward_by_chunks].count(True)
    shares = (share for network in shares_of(work, schedule, plan) for share in network)
    total = passes * sum(_stage_seconds(share, work, schedule, device) for share in shares)
    if usage is not None and schedule.spills:
        total += usage.traffic / (BUS_BYTES if plan.offload_folder is None else _DISK_BYTES)
        total += usage.computed / schedule.slice_bytes * _SPILLED_SLICE
    return total


def repeated_share(work: Workload, schedule: Schedule, plan: Plan) -> float:
    """The arithmetic of the stripes' margins, as a share of all that whole frames would take."""

    def arithmetic(shares: list[list[Share]]) -> float:
        return sum(
            math.prod(weight)
            * each.step.work_scale.voxels
            * each.mean_rows
            * each.columns
            * each.runs
            / each.time_ranks
            for network in shares
            for each in network
            for weight in each.step.convolutions
        )

    whole = Schedule(schedule.chunk, schedule.micro_batch, schedule.slice_bytes)
    return max(0, arithmetic(shares_of(work, schedule, plan)) / arithmetic(shares_of(work, whole, plan)) - 1)


def _stage_seconds(share: Share, work: Workload, schedule: Schedule, device: _Device) -> float:
    latents = min(filter(None, (schedule.chunk, work.latents)))
    scale = share.step.work_scale
    frames = scale.frames(latents) if latents == work.latents else latents * scale.time
    outputs = (
        ceil_div(frames, share.time_ranks),
        math.ceil(share.mean_rows * scale.space),
        share.columns * scale.space,
    )
    slice_values = schedule.slice_bytes // work.dtype.itemsize
    total = 0.0
    for weight in share.step.convolutions:
        total += _convolution_seconds(weight, schedule.micro_batch, outputs, slice_values, device)
        if not schedule.keep_layouts:
            total += math.prod(weight) * device.layout
    return total * share.runs * ceil_div(work.batch, schedule.micro_batch) / latents


@functools.lru_cache(maxsize=2**14)
def _convolution_seconds(
    weight: Shape, batch: int, outputs: Shape, slice_values: int, device: _Device
) -> float:
    """By its best route. Each slice pays for a call and for the weight."""
    frames, rows, columns = outputs
    slices = ceil_div(batch * (frames + weight[2] - 1) * rows * columns * sum(weight[:2]), slice_values)
    side = math.isqrt(ceil_div(rows * columns, slices) - 1) + 1
    each = (frames, side, ceil_div(rows * columns, slices * side))
    routes = [cost.Route(), *cost.gpu_routes(weight, 2 * slice_values * device.tile_bytes)]
    return slices * min(cost.seconds(route, weight, batch, each, device.rates) for route in routes)
