"""Choosing the quickest way to run that fits a memory budget. None of them changes the result."""

import itertools
import math
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from sgm.errors import UserError
from sgm.inference.calls import Call
from sgm.inference.duration import repeated_share, seconds
from sgm.inference.memory import estimate, history_within
from sgm.inference.stripes import Stripes
from sgm.inference.workload import Schedule, Workload
from sgm.layers.network import Network
from sgm.parallel.plan import Plan, format_bytes
from sgm.volumes.boxes import ceil_div
from sgm.volumes.volume import default_slice_bytes

_LATENTS_PER_RANK = 2  # longer chunks cost memory and gain little speed
_NARROW_PIECE = 32 * 32  # latents of a frame, below which preparing the weights rivals using them
_WIDE_LAYER = 1024  # channels, from which a narrow piece needs four times the chunk to repay them
_SLICE_HALVINGS = 5
_CHUNK_MULTIPLES = (32, 24, 16, 12, 8, 6, 4, 3, 2, 1)  # of the shortest chunk, where long ones may pay
_STRIPE_COUNTS = (2, 3, 4, 5, 6, 8, 11, 15, 22, 32, 48, 64)
_STRIPED_CHUNKS = (1, 2, 4)  # of the shortest chunk: a narrow stripe repays its weights only over many frames
_SEGMENTS = (32, 24, 16, 12, 8, 4)  # latents: longer ones repeat less, and hold more frames back
_KEPT_SEARCHES = 64
_IDLE_SHARE = 0.1  # of the ranks' time, that a chunk's last tiles may waste

_searches: weakref.WeakKeyDictionary[Network, dict[Hashable, Schedule]] = weakref.WeakKeyDictionary()


class OverBudgetError(UserError):
    """No exact schedule fits."""

    least: int  # the bytes that would do

    @classmethod
    def of(cls, message: str, least: int) -> Self:
        refusal = cls(message)
        refusal.least = least
        return refusal


def schedule_of(call: Call, budget: int | None) -> Schedule:
    """The schedule of a call. Where its networks run one at a time, an error covers them all."""
    work = call.work
    plan = call.plan
    if not work.one_at_a_time or len(work.networks) == 1:
        return choose_schedule(work, plan, budget, call.checkpoint and not work.one_at_a_time)
    works = [replace(work, networks=[network]) for network in work.networks]
    schedules = [schedule for each in works if (schedule := _quickest(each, plan, budget, False))]
    if len(schedules) < len(works):
        raise _over_budget(works, plan, budget, False)
    return schedules[call.place]


def choose_schedule(work: Workload, plan: Plan, budget: int | None, checkpoint: bool = False) -> Schedule:
    """The quickest schedule within `budget` bytes, or `OverBudgetError`.

    It depends on its arguments alone, so all ranks choose the same one without communicating.
    """
    schedule = _quickest(work, plan, budget, checkpoint)
    if schedule is None:
        raise _over_budget([work], plan, budget, checkpoint)
    return schedule


def _quickest(work: Workload, plan: Plan, budget: int | None, checkpoint: bool) -> Schedule | None:
    if work.tiles and plan.tiles:
        raise UserError("This model has tiles of its own, which define its result. Unset plan.tiles.")
    default = next(_resident(work, plan, checkpoint))
    if budget is None or (not work.striped and estimate(work, default, plan).device <= budget):
        return default
    # A search takes tenths of a second, and a data set has few shapes.
    facts = (work.tiles, *work.weight_counts, *work.head_inputs, *itertools.chain(*work.striped_runs))
    key = (replace(work, networks=()), facts, chunk_step(work, plan), plan, budget, checkpoint)
    searches = _searches.setdefault(work.networks[0], {})
    if (found := searches.get(key)) is None and (found := _search(work, plan, budget, checkpoint)):
        if len(searches) >= _KEPT_SEARCHES:
            searches.clear()
        searches[key] = found
    return found


def _search(work: Workload, plan: Plan, budget: int, checkpoint: bool) -> Schedule | None:
    best = None
    least_seconds = math.inf
    # A cost without spilling or warm-up is a floor, so most schedules need no estimate of their memory.
    floors = ((seconds(work, each, plan), each) for each in _candidates(work, plan, checkpoint))
    for floor, candidate in sorted(floors, key=lambda pair: pair[0]):
        if floor >= least_seconds:
            break
        if (schedule := _fitted(work, candidate, plan, budget)) is not None:
            duration = seconds(work, schedule, plan, estimate(work, schedule, plan))
            if duration < least_seconds:
                best = schedule
                least_seconds = duration
    return best


def _candidates(work: Workload, plan: Plan, checkpoint: bool) -> Iterator[Schedule]:
    if work.striped and not plan.tiles:
        return _striped(work, plan)
    return itertools.chain(
        _resident(work, plan, checkpoint), _striped(work, plan), _spilling(work, plan, checkpoint)
    )


def _fitted(work: Workload, schedule: Schedule, plan: Plan, budget: int) -> Schedule | None:
    """The schedule with the longest segments or the most history on the device that fit, if any do."""
    for each in _segmented(work, schedule):
        if (spare := budget - estimate(work, each, plan).device) >= 0:
            return (
                replace(each, resident_history=history_within(spare, work, each, plan))
                if each.spills
                else each
            )
    return None


def _segmented(work: Workload, schedule: Schedule) -> list[Schedule]:
    """The schedule with each length of segment, the longest first."""
    if schedule.stripes is None or schedule.chunk is None:
        return [schedule]
    whole_chunks = dict.fromkeys(ceil_div(length, schedule.chunk) * schedule.chunk for length in _SEGMENTS)
    lengths: list[int | None] = [length for length in whole_chunks if not is_one_chunk(work, length)]
    if work.latents is not None:
        lengths.insert(0, None)
    return [replace(schedule, stripes=replace(schedule.stripes, segment=length)) for length in lengths]


def _over_budget(
    works: Sequence[Workload], plan: Plan, budget: int | None, checkpoint: bool
) -> OverBudgetError:
    def least_of(work: Workload, plan: Plan) -> int:
        schedules = (
            each for schedule in _candidates(work, plan, checkpoint) for each in _segmented(work, schedule)
        )
        return min(estimate(work, schedule, plan).device for schedule in schedules)

    def least_under(**changes: Any) -> int:
        return max(least_of(work, replace(plan, **changes)) for work in works)

    assert budget is not None
    least = least_under()
    side = max(1, plan.tile_side // 2) if plan.tile_side else True
    pinned = "".join(
        f"unset plan.{name}, " for name in ("chunk_frames", "micro_batch") if getattr(plan, name)
    )
    facts = (
        f"This does not fit in {format_bytes(budget)} a rank: the least that would do is "
        f"{format_bytes(least)}."
    )
    if works[0].tiles:
        return OverBudgetError.of(f"{facts} Raise plan.memory, {pinned}or use a smaller type or size.", least)
    message = (
        f"{facts} Raise plan.memory, {pinned}or share each frame among more ranks (plan.height, plan.width). "
    )
    if not plan.may_spill(works[0].device) and (spilled := least_under(offload=".")) < least:
        message += f"With a folder to spill to (plan.offload), {format_bytes(spilled)} would do. "
    message += f"With smaller tiles (plan.tiles={side})" if plan.tiles else "With tiles (plan.tiles=true)"
    tiled = least_under(tiles=side)
    message += (
        f", which are approximate, {format_bytes(tiled)} would do." if tiled < least else " it needs no less."
    )
    return OverBudgetError.of(message, least)


def _resident(work: Workload, plan: Plan, checkpoint: bool) -> Iterator[Schedule]:
    """The schedules that keep whole frames on the device. The first is the default."""
    for schedule in _ever_smaller(work, plan, checkpoint):
        repeats = plan.tiles or schedule.micro_batch < work.batch or not is_one_chunk(work, schedule.chunk)
        if work.tiles:
            repeats = not work.gradients and (repeats or work.tiles_in_clip > 1)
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


def _striped(work: Workload, plan: Plan) -> Iterator[Schedule]:
    """The schedules with stripes, each as one segment."""
    if plan.tiles or not any(work.striped_runs):
        return
    counts = sorted({ceil_div(count, plan.ranks) * plan.ranks for count in _STRIPE_COUNTS})
    # A stream's whole stages cannot change later, so one whose history grows keeps them to the fewest.
    levels = 1 if work.grows and work.latents is None else max(map(len, work.striped_runs))
    step = chunk_step(work, plan)
    chunks = _chunk_lengths(work, plan)
    if step is not None and plan.chunk_frames is None:
        chunks = [
            *{min(step * count, work.latents or math.inf): step * count for count in _STRIPED_CHUNKS}.values()
        ]
    micro_batch = min(plan.micro_batch or 1, work.batch)
    choices = itertools.product(counts, range(levels), chunks, range(_SLICE_HALVINGS + 1), (True, False))
    for count, level, chunk, halvings, keep_layouts in choices:
        if count <= work.rows:
            slice_bytes = default_slice_bytes(work.device) >> halvings
            yield Schedule(
                chunk,
                micro_batch,
                slice_bytes,
                keep_layouts=keep_layouts,
                stripes=Stripes(count, None, level),
            )


def _spilling(work: Workload, plan: Plan, checkpoint: bool) -> Iterator[Schedule]:
    """The schedules that spill all the history, and the activations of ever smaller stages."""
    if work.tiles or not plan.may_spill(work.device):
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
    if work.tiles:
        return [*range(_clips_in_chunk(work, plan) * step, 0, -step)][: 1 if plan.chunk_frames else None]
    if plan.chunk_frames is not None:
        return [ceil_div(plan.chunk_frames, work.time_factor * step) * step]
    narrow = work.rows * work.columns < _NARROW_PIECE * plan.height * plan.width
    ranks = 1 if plan.tiles else plan.ranks if narrow else plan.time
    is_wide = any(step.output.channels >= _WIDE_LAYER for steps in work.steps for step in steps)
    longest = _LATENTS_PER_RANK * ranks * (4 if narrow and is_wide else 1)
    return list(range(ceil_div(longest, step) * step, 0, -step))


def _clips_in_chunk(work: Workload, plan: Plan) -> int:
    """For a model with tiles of its own. By default the fewest whose tiles keep the ranks busy."""
    if plan.chunk_frames is not None:
        timeline = work.networks[0].timeline
        return ceil_div(plan.chunk_frames, timeline.frames(timeline.clip))
    counts = (clips * work.tiles_in_clip for clips in itertools.count(1))
    return next(count for count in counts if -count % plan.ranks <= _IDLE_SHARE * count) // work.tiles_in_clip


def chunk_step(work: Workload, plan: Plan) -> int | None:
    """The shortest possible chunk in latents, or None if the clip cannot be cut."""
    if work.tiles:
        return work.tiles.clip
    lengths = [network.window.latents for network in work.networks]
    if None not in lengths:
        return math.lcm(*(length or 1 for length in lengths))
    if work.latents is None or plan.chunk_frames is not None:
        message = (
            "This model's norm window is 'clip': every frame depends on the whole clip, so it cannot stream "
            "or run in chunks. Call encode or decode on the whole clip without plan.chunk_frames."
        )
        if any("norm_window" in network.params for network in work.networks):
            message += (
                " Or give the network a norm_window of 'frame' or a count of frames. For a 3d-vae.pt, the "
                "config configs/models/cogvideox.yaml does that, and gives diffusers' latents in place of "
                "SAT's."
            )
        raise UserError(message)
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
    if work.tiles:
        rows["Tiles"] = f"{work.tiles_in_clip} in each clip, the model's own"
        if schedule.chunk is not None:
            rows["Chunks"] = f"{work.networks[0].timeline.frames(schedule.chunk)} frames"
    if schedule.stripes is not None:
        rows["Stripes"] = _describe_stripes(work, schedule, plan)
    if work.lag and not plan.tiles and not is_one_chunk(work, schedule.chunk):
        rows["Lag"] = f"{work.lag} latents, since the model looks ahead"
    if work.gradients:
        unit = "each tile" if work.tiles else "each chunk"
        again = _those({unit: schedule.backward_by_chunks, "each stage": schedule.checkpoint})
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
    if schedule != (default := choose_schedule(work, plan, None, checkpoint)):
        slowdown = max(1, seconds(work, schedule, plan, usage) / seconds(work, default, plan))
        rows["Slowdown"] = f"about {slowdown:.2f} times the time with no budget"
    rows["Budget"] = "none" if budget is None else format_bytes(budget)
    return "\n".join(f"{name + ':':<16}{text}" for name, text in rows.items())


def _describe_stripes(work: Workload, schedule: Schedule, plan: Plan) -> str:
    assert schedule.stripes is not None
    count = schedule.stripes.count
    segment = schedule.stripes.segment
    space = max(work.networks[0].in_scale.space, work.networks[0].out_scale.space)
    length = "the whole clip" if segment is None else f"{segment * work.time_factor} frames"
    return (
        f"{count} of up to {ceil_div(work.rows, count) * space} rows, each through {length} at a time; "
        f"{repeated_share(work, schedule, plan):.0%} more arithmetic"
    )


def _those(that_hold: Mapping[str, bool]) -> str:
    return " and ".join(name for name, holds in that_hold.items() if holds)
