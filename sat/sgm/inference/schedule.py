"""Choosing the fastest way to run that fits a memory budget. None of them changes the result."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sgm.errors import UserError
from sgm.inference.calls import Call
from sgm.inference.memory import estimate, history_within
from sgm.inference.workload import Schedule, Workload
from sgm.parallel.plan import Plan, format_bytes
from sgm.volumes.boxes import ceil_div
from sgm.volumes.volume import default_slice_bytes

_LATENTS_PER_RANK = 2  # longer chunks cost memory and gain little speed
_NARROW_PIECE = 32 * 32  # latents of a frame, below which preparing the weights rivals using them
_WIDE_LAYER = 1024  # channels, from which a narrow piece needs four times the chunk to repay them
_SLICE_HALVINGS = 5
_CHUNK_MULTIPLES = (32, 24, 16, 12, 8, 6, 4, 3, 2, 1)  # of the shortest chunk, where long ones may pay
_SLICE_TRAFFIC = 2**25  # what a store could move while the host starts the slices for one slice of output


class OverBudgetError(UserError):
    """No exact schedule fits."""

    least: int  # the bytes that would do


def schedule_of(call: Call, budget: int | None) -> Schedule:
    """The schedule of a call. Where its networks run one at a time, an error covers them all."""
    work = call.work
    plan = call.plan
    if not work.one_at_a_time or len(work.networks) == 1:
        return choose_schedule(work, plan, budget, call.checkpoint and not work.one_at_a_time)
    works = [replace(work, networks=[network]) for network in work.networks]
    schedules = [schedule for each in works if (schedule := _first_that_fits(each, plan, budget, False))]
    if len(schedules) < len(works):
        raise _over_budget(works, plan, budget, False)
    return schedules[call.place]


def choose_schedule(work: Workload, plan: Plan, budget: int | None, checkpoint: bool = False) -> Schedule:
    """The fastest schedule within `budget` bytes, or `OverBudgetError`.

    It depends on its arguments alone, so all ranks choose the same one without communicating.
    """
    schedule = _first_that_fits(work, plan, budget, checkpoint)
    if schedule is None:
        raise _over_budget([work], plan, budget, checkpoint)
    return schedule


def _first_that_fits(work: Workload, plan: Plan, budget: int | None, checkpoint: bool) -> Schedule | None:
    for schedule in _fastest_first(work, plan, checkpoint):
        if budget is None or estimate(work, schedule, plan).device <= budget:
            return schedule
    assert budget is not None

    def overhead(schedule: Schedule) -> float:
        usage = estimate(work, schedule, plan)
        return usage.traffic + usage.computed / schedule.slice_bytes * _SLICE_TRAFFIC

    fitting = (
        replace(schedule, resident_history=history_within(spare, work, schedule, plan))
        for schedule in _spilling(work, plan, checkpoint)
        if (spare := budget - estimate(work, schedule, plan).device) >= 0
    )
    return min(fitting, key=overhead, default=None)


def _over_budget(
    works: Sequence[Workload], plan: Plan, budget: int | None, checkpoint: bool
) -> OverBudgetError:
    def least_of(work: Workload, plan: Plan) -> int:
        schedules = itertools.chain(_fastest_first(work, plan, checkpoint), _spilling(work, plan, checkpoint))
        return min(estimate(work, schedule, plan).device for schedule in schedules)

    def least_under(**changes: Any) -> int:
        return max(least_of(work, replace(plan, **changes)) for work in works)

    assert budget is not None
    least = least_under()
    side = max(1, plan.tile_side // 2) if plan.tile_side else True
    pinned = "".join(
        f"unset plan.{name}, " for name in ("chunk_frames", "micro_batch") if getattr(plan, name)
    )
    message = (
        f"This does not fit in {format_bytes(budget)} a rank: the least that would do is "
        f"{format_bytes(least)}. Raise plan.memory, {pinned}or share each frame among more ranks "
        "(plan.height, plan.width). "
    )
    if not plan.may_spill(works[0].device) and (spilled := least_under(offload=".")) < least:
        message += f"With a folder to spill to (plan.offload), {format_bytes(spilled)} would do. "
    message += f"With smaller tiles (plan.tiles={side})" if plan.tiles else "With tiles (plan.tiles=true)"
    tiled = least_under(tiles=side)
    message += (
        f", which are approximate, {format_bytes(tiled)} would do." if tiled < least else " it needs no less."
    )
    refusal = OverBudgetError(message)
    refusal.least = least
    return refusal


def _fastest_first(work: Workload, plan: Plan, checkpoint: bool) -> Iterator[Schedule]:
    """The schedules that stay on the device. Each gives up a little more speed for memory."""
    for schedule in _ever_smaller(work, plan, checkpoint):
        repeats = plan.tiles or schedule.micro_batch < work.batch or not is_one_chunk(work, schedule.chunk)
        if repeats and (schedule.backward_by_chunks or not work.gradients):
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

    if work.gradients:
        # Long chunks keep less history and short ones less workspace, so the least may be at any length.
        kept = [replace(schedule, chunk=chunk) for chunk in _any_chunks(work, plan)]
        by_chunks = [] if plan.tiles else [replace(each, backward_by_chunks=True) for each in kept]
        # Going back by chunks adds a forward pass, as does checkpointing. Both together come last.
        one_pass = [] if checkpoint else [replace(each, checkpoint=False) for each in by_chunks]
        by_cost = [[*one_pass, *kept], by_chunks]
    else:
        if work.latents is not None and plan.chunk_frames is None:
            chunks.append(None)  # a short clip in one piece needs no history
        by_cost = [[replace(schedule, chunk=chunk) for chunk in chunks]]
    for schedules, halvings in itertools.product(by_cost, range(_SLICE_HALVINGS + 1)):
        yield from (replace(each, slice_bytes=each.slice_bytes >> halvings) for each in schedules)


def _spilling(work: Workload, plan: Plan, checkpoint: bool) -> Iterator[Schedule]:
    """The schedules that spill all the history, and the activations of ever smaller stages."""
    if not plan.may_spill(work.device):
        return
    sizes = {step.output.spill_size for step in itertools.chain(*work.steps)} - {0}
    micro_batch = min(plan.micro_batch or 1, work.batch)
    choices = itertools.product([math.inf, *sorted(sizes, reverse=True)], _any_chunks(work, plan))
    for (size, chunk), halvings in itertools.product(choices, range(_SLICE_HALVINGS + 1)):
        slice_bytes = default_slice_bytes(work.device) >> halvings
        schedule = Schedule(
            chunk, micro_batch, slice_bytes, checkpoint, resident_history=0, min_stage_size=size
        )
        if not work.gradients:
            yield schedule
            continue
        # With gradients, the activations that spill are the ones that checkpointing saves.
        if size == math.inf and not checkpoint:
            yield replace(schedule, backward_by_chunks=True)
        yield replace(
            schedule,
            checkpoint=True,
            backward_by_chunks=micro_batch < work.batch or not is_one_chunk(work, chunk),
        )


def is_one_chunk(work: Workload, chunk: int | None) -> bool:
    """Whether chunks of this length leave the clip whole."""
    return work.latents is not None and (chunk or work.latents) + work.leading >= work.latents


def _any_chunks(work: Workload, plan: Plan) -> list[int | None]:
    """Chunks from the whole clip down to the shortest, unless the plan or the norms leave no choice."""
    step = chunk_step(work, plan)
    if step is None or plan.chunk_frames is not None:
        return _chunk_lengths(work, plan)
    lengths = [step * count for count in _CHUNK_MULTIPLES if not is_one_chunk(work, step * count)]
    return [*lengths] if work.latents is None else [None, *lengths]


def _chunk_lengths(work: Workload, plan: Plan) -> list[int | None]:
    """In latents, longest first. Chunks end where the norm windows of all the networks do."""
    step = chunk_step(work, plan)
    if step is None:
        return [None]
    if plan.chunk_frames is not None:
        return [ceil_div(plan.chunk_frames, work.time_factor * step) * step]
    narrow = work.rows * work.columns < _NARROW_PIECE * plan.height * plan.width
    ranks = 1 if plan.tiles else plan.ranks if narrow else plan.time
    is_wide = any(step.output.channels >= _WIDE_LAYER for steps in work.steps for step in steps)
    longest = _LATENTS_PER_RANK * ranks * (4 if narrow and is_wide else 1)
    return list(range(ceil_div(longest, step) * step, 0, -step))


def chunk_step(work: Workload, plan: Plan) -> int | None:
    """The shortest possible chunk in latents, or None if the clip cannot be cut."""
    lengths = [network.window.latents for network in work.networks]
    if None not in lengths:
        return math.lcm(*(length or 1 for length in lengths))
    if work.latents is None or plan.chunk_frames is not None:
        raise UserError(
            "This model's norm_window is 'clip': every frame depends on the whole clip, so it cannot stream "
            "or run in chunks. Call encode or decode on the whole clip without plan.chunk_frames, or give "
            "the network a norm_window of 'frame' or a count of frames. For a 3d-vae.pt, the config "
            "configs/models/cogvideox.yaml does that, and gives diffusers' latents in place of SAT's."
        )
    return None


def describe(work: Workload, plan: Plan, budget: int | None, latents: int, checkpoint: bool = False) -> str:
    """The schedule that would run a video of so many `latents`, and what it would need, as lines of text."""
    work = replace(work, horizon=latents)
    schedule = choose_schedule(work, plan, budget, checkpoint)
    usage = estimate(work, schedule, plan)
    rows = {
        "Ranks": f"{plan.time} in time x {plan.height} in height x {plan.width} in width",
        "Chunks": "the whole clip"
        if schedule.chunk is None
        else f"{schedule.chunk * work.time_factor} frames",
        "Micro-batch": f"{schedule.micro_batch} of {work.batch}",
        "Slices": f"at most {format_bytes(schedule.slice_bytes)} a kernel call",
        "Result": f"approximate: tiles of {plan.tile_side} pixels" if plan.tiles else "exact",
    }
    if work.lag and not plan.tiles and not is_one_chunk(work, schedule.chunk):
        rows["Lag"] = f"{work.lag} latents, since the model looks ahead"
    if work.gradients:
        again = _those({"each chunk": schedule.backward_by_chunks, "each stage": schedule.checkpoint})
        rows["Backward"] = f"runs {again} again" if again else "from the whole graph"
    rows["Estimated peak"] = f"{format_bytes(usage.device)} a rank, above the weights"
    if schedule.spills:
        has_history = not is_one_chunk(work, schedule.chunk)
        has_activations = schedule.min_stage_size < math.inf
        rows["Spilled"] = _those({"history": has_history, "the larger activations": has_activations})
        folder = plan.offload_folder
        stored = f"{format_bytes(usage.stored)} a rank"
        rows |= {"Host memory": f"{stored}, pinned"} if folder is None else {"Disk": f"{stored}, in {folder}"}
        rows["Extra traffic"] = (
            f"about {format_bytes(int(usage.traffic * latents))} a rank, both ways together"
        )
    rows["Budget"] = "none" if budget is None else format_bytes(budget)
    return "\n".join(f"{name + ':':<16}{text}" for name, text in rows.items())


def _those(that_hold: Mapping[str, bool]) -> str:
    return " and ".join(name for name, holds in that_hold.items() if holds)
