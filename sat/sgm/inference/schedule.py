"""Choosing chunks, micro-batches and slices that fit a memory budget. None of them changes the result."""

import math
from collections.abc import Iterator
from dataclasses import replace

from sgm.errors import UserError
from sgm.inference.footprint import Schedule, Work, estimate_peak
from sgm.parallel.plan import Plan, format_bytes
from sgm.parallel.volume import default_slice_bytes

_LATENTS_PER_RANK = 2  # longer chunks cost memory and gain little speed
_NARROW_PIECE = 32 * 32  # latents of a frame, below which preparing the weights rivals using them
_SLICE_HALVINGS = 5


class OverBudgetError(UserError):
    """No exact schedule fits."""

    least: int  # the bytes that would do


def choose_schedule(work: Work, plan: Plan, budget: int | None, checkpoint: bool = False) -> Schedule:
    """The fastest schedule that fits. It follows from its arguments, so ranks agree without talking."""
    peaks = []
    for schedule in _fastest_first(work, plan, checkpoint):
        if budget is None:
            return schedule
        peaks.append(estimate_peak(work, schedule, plan))
        if peaks[-1] <= budget:
            return schedule
    assert budget is not None
    tiles = (
        "smaller tiles (plan.tiles=128)" if plan.tiles else "tiles (plan.tiles=true), which are approximate"
    )
    pinned = [f"plan.{name}" for name in ("chunk_frames", "micro_batch") if getattr(plan, name)]
    refusal = OverBudgetError(
        f"This does not fit in {format_bytes(budget)} a rank: the least that would do is "
        f"{format_bytes(min(peaks))}. Raise plan.memory, share each frame among more ranks "
        f"(plan.height, plan.width), {''.join(f'unset {name}, ' for name in pinned)}or use {tiles}."
    )
    refusal.least = min(peaks)
    raise refusal


def _fastest_first(work: Work, plan: Plan, checkpoint: bool) -> Iterator[Schedule]:
    """Each schedule gives up a little more speed for memory."""
    for schedule in _divisions(work, plan, checkpoint):
        one_chunk = work.latents is not None and (schedule.chunk or work.latents) + 1 >= work.latents
        if plan.tiles or schedule.micro_batch < work.batch or not one_chunk:
            yield replace(schedule, keep_layouts=True)
        yield schedule


def _divisions(work: Work, plan: Plan, checkpoint: bool) -> Iterator[Schedule]:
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
        chunks.append(None)  # a short clip in one piece needs no history
    for halvings in range(_SLICE_HALVINGS + 1):
        for chunk in chunks:
            yield replace(schedule, chunk=chunk, slice_bytes=schedule.slice_bytes >> halvings)


def _chunk_lengths(work: Work, plan: Plan) -> list[int | None]:
    """In latents, longest first. Chunks end where the norm windows of all the networks do."""
    step = chunk_step(work, plan)
    if step is None:
        return [None]
    if plan.chunk_frames is not None:
        network = work.networks[0]
        frames = max(network.in_scale.time, network.out_scale.time)
        return [-(-plan.chunk_frames // (frames * step)) * step]
    narrow = work.rows * work.columns < _NARROW_PIECE * plan.height * plan.width
    ranks = 1 if plan.tiles else plan.ranks if narrow else plan.time
    return list(range(-(-_LATENTS_PER_RANK * ranks // step) * step, 0, -step))


def chunk_step(work: Work, plan: Plan) -> int | None:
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


def describe(work: Work, plan: Plan, budget: int | None) -> str:
    """The schedule that would run, for people."""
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
