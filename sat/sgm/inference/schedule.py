"""Choosing chunks, micro-batches and slices that fit a memory budget. None of them changes the result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sgm.errors import UserError
from sgm.inference.memory import Schedule, Workload, estimate_peak
from sgm.parallel.boxes import ceil_div
from sgm.parallel.plan import Plan, format_bytes
from sgm.parallel.volume import default_slice_bytes

_LATENTS_PER_RANK = 2  # longer chunks cost memory and gain little speed
_NARROW_PIECE = 32 * 32  # latents of a frame, below which preparing the weights rivals using them
_SLICE_HALVINGS = 5


class OverBudgetError(UserError):
    """No exact schedule fits."""

    least: int  # the bytes that would do


def choose_schedule(work: Workload, plan: Plan, budget: int | None, checkpoint: bool = False) -> Schedule:
    """The fastest schedule within `budget` bytes, or `OverBudgetError`.

    It depends on its arguments alone, so all ranks choose the same one without communicating.
    """
    schedule = _first_that_fits(work, plan, budget, checkpoint)
    if schedule is None:
        raise _over_budget([work], plan, budget, checkpoint)
    return schedule


def choose_schedules(work: Workload, plan: Plan, budget: int | None) -> list[Schedule]:
    """A schedule for each network, where one finishes before the next begins. An error covers them all."""
    works = [replace(work, networks=[network]) for network in work.networks]
    schedules = [schedule for each in works if (schedule := _first_that_fits(each, plan, budget, False))]
    if len(schedules) < len(works):
        raise _over_budget(works, plan, budget, False)
    return schedules


def _first_that_fits(work: Workload, plan: Plan, budget: int | None, checkpoint: bool) -> Schedule | None:
    schedules = _fastest_first(work, plan, checkpoint)
    return next(
        (each for each in schedules if budget is None or estimate_peak(work, each, plan) <= budget), None
    )


def _over_budget(
    works: Sequence[Workload], plan: Plan, budget: int | None, checkpoint: bool
) -> OverBudgetError:
    def least_under(plan: Plan) -> int:
        return max(
            min(estimate_peak(work, schedule, plan) for schedule in _fastest_first(work, plan, checkpoint))
            for work in works
        )

    assert budget is not None
    least, side = least_under(plan), max(1, plan.tile_side // 2) if plan.tile_side else True
    pinned = "".join(
        f"unset plan.{name}, " for name in ("chunk_frames", "micro_batch") if getattr(plan, name)
    )
    tiles = f"smaller tiles (plan.tiles={side})" if plan.tiles else "tiles (plan.tiles=true)"
    tiled = least_under(replace(plan, tiles=side))
    refusal = OverBudgetError(
        f"This does not fit in {format_bytes(budget)} a rank: the least that would do is "
        f"{format_bytes(least)}. Raise plan.memory, {pinned}or share each frame among more ranks "
        f"(plan.height, plan.width). With {tiles}"
        + (
            f", which are approximate, {format_bytes(tiled)} would do."
            if tiled < least
            else " it needs no less."
        )
    )
    refusal.least = least
    return refusal


def _fastest_first(work: Workload, plan: Plan, checkpoint: bool) -> Iterator[Schedule]:
    """Each schedule gives up a little more speed for memory."""
    for schedule in _ever_smaller(work, plan, checkpoint):
        one_chunk = work.latents is not None and (schedule.chunk or work.latents) + 1 >= work.latents
        if plan.tiles or schedule.micro_batch < work.batch or not one_chunk:
            yield replace(schedule, keep_layouts=True)
        yield schedule


def _ever_smaller(work: Workload, plan: Plan, checkpoint: bool) -> Iterator[Schedule]:
    """Ever smaller pieces of the work."""
    chunks = _chunk_lengths(work, plan)
    schedule = Schedule(
        # With gradients every chunk's activations are kept, so chunks alone would save nothing.
        None if work.gradients and plan.chunk_frames is None else chunks[0],
        max(1, min(plan.micro_batch or work.batch, work.batch)),
        default_slice_bytes(work.device),
        checkpoint,
    )
    yield schedule
    if work.gradients and not checkpoint:
        yield (schedule := replace(schedule, checkpoint=True))
    while plan.micro_batch is None and schedule.micro_batch > 1:
        yield (schedule := replace(schedule, micro_batch=schedule.micro_batch // 2))
    if work.latents is not None and plan.chunk_frames is None:
        if work.gradients and (step := chunks[-1]):
            # Long chunks keep less history and short ones less workspace, so the least may be at any length.
            chunks = [*reversed(range(step, work.latents - 1, step))] or chunks
        chunks.append(None)  # a short clip in one piece needs no history
    for halvings in range(_SLICE_HALVINGS + 1):
        for chunk in chunks:
            yield replace(schedule, chunk=chunk, slice_bytes=schedule.slice_bytes >> halvings)


def _chunk_lengths(work: Workload, plan: Plan) -> list[int | None]:
    """In latents, longest first. Chunks end where the norm windows of all the networks do."""
    step = chunk_step(work, plan)
    if step is None:
        return [None]
    if plan.chunk_frames is not None:
        network = work.networks[0]
        frames = max(network.in_scale.time, network.out_scale.time)
        return [ceil_div(plan.chunk_frames, frames * step) * step]
    narrow = work.rows * work.columns < _NARROW_PIECE * plan.height * plan.width
    ranks = 1 if plan.tiles else plan.ranks if narrow else plan.time
    return list(range(ceil_div(_LATENTS_PER_RANK * ranks, step) * step, 0, -step))


def chunk_step(work: Workload, plan: Plan) -> int | None:
    """The shortest possible chunk in latents, or None if the clip cannot be cut."""
    lengths = [network.window.latents for network in work.networks]
    if None not in lengths:
        return math.lcm(*(length or 1 for length in lengths))
    if work.latents is None or plan.chunk_frames is not None:
        raise UserError(
            "This model's norm_window is 'clip': every frame depends on the whole clip, so it cannot stream "
            "or run in chunks. Call encode or decode on the whole clip without plan.chunk_frames, or use a "
            "model whose norm_window is 'frame' or a count of frames."
        )
    return None


def describe(work: Workload, plan: Plan, budget: int | None) -> str:
    """The schedule that would run and its estimated peak, as lines of text."""
    schedule = choose_schedule(work, plan, budget)
    network = work.networks[0]
    frames = max(network.in_scale.time, network.out_scale.time)
    rows = {
        "Ranks": f"{plan.time} in time x {plan.height} in height x {plan.width} in width",
        "Chunks": "the whole clip" if schedule.chunk is None else f"{schedule.chunk * frames} frames",
        "Micro-batch": f"{schedule.micro_batch} of {work.batch}",
        "Slices": f"at most {format_bytes(schedule.slice_bytes)} a kernel call",
        "Result": f"approximate: tiles of {plan.tile_side} pixels" if plan.tiles else "exact",
        "Estimated peak": f"{format_bytes(estimate_peak(work, schedule, plan))} a rank, above the weights",
        "Budget": "none" if budget is None else format_bytes(budget),
    }
    return "\n".join(f"{name + ':':<16}{text}" for name, text in rows.items())
