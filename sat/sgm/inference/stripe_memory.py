"""What a schedule with stripes holds at its peak, beside weights and workspace."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sgm.inference.pieces import Piece
from sgm.inference.stripes import StripedRun, Stripes
from sgm.inference.workload import Features, Share, shares_of
from sgm.parallel.plan import Plan
from sgm.volumes.boxes import ceil_div

_COPIES_OF_A_CHUNK = 3  # on its way into or out of the stripes: converted, gathered and copied


class Activations(NamedTuple):
    """In bytes."""

    peak: float
    largest: int


def striped_activations(whole: Piece, plan: Plan) -> Activations:
    """With a whole call's result. `whole` is the piece of the stages that run on whole frames."""
    work, schedule = whole.work, whole.schedule
    if (key := (schedule.stripes, schedule.chunk, schedule.micro_batch, plan.shape)) not in work.memo:
        work.memo[key] = _activations(whole, plan)
    return work.memo[key]


def _activations(whole: Piece, plan: Plan) -> Activations:
    work, stripes = whole.work, whole.schedule.stripes
    assert stripes is not None
    layouts = work.layouts(stripes)
    needs = [
        _network_needs(whole, shares, layout, stripes, plan)
        for shares, layout in zip(shares_of(work, whole.schedule, plan), layouts, strict=True)
    ]
    lasting, passing, largest = zip(*needs, strict=True)
    peak = sum(lasting) + max(passing)
    if work.latents is None:
        peak *= whole.micro_batches  # a stream's are all under way at once
        if len(needs) > 1 and stripes.segment is not None:
            # A round trip's caller keeps each frame until its reconstruction comes.
            waiting = 2 * (stripes.segment + whole.chunk_latents) + work.lag
            peak += work.values(work.video, waiting) * max(4, work.dtype.itemsize)
        return Activations(peak, max(largest))

    ends_in_stripes = layouts[-1] is not None and layouts[-1].places.stop > work.steps[-1][-1].place
    if not (ends_in_stripes and work.segments(stripes) == plan.ranks == whole.micro_batches == 1):
        # Otherwise the segment is the result. These are gathered, and at last joined.
        result = work.values(work.steps[-1][-1].output, work.latents) * work.dtype.itemsize
        peak = result + max(peak, result)
    return Activations(peak, max(largest))


def _network_needs(
    whole: Piece, shares: Sequence[Share], layout: StripedRun | None, stripes: Stripes, plan: Plan
) -> tuple[float, float, int]:
    """What one network keeps throughout, the most that it needs beside that, and its largest activation."""
    work = whole.work
    others = [share.step for share in shares if not share.is_striped]
    largest = max((whole.bytes(x) for step in others for x in (step.input, step.output)), default=0)
    history = whole.history_bytes(others)
    running = max(map(whole.running_bytes, others), default=0)
    if layout is None:
        return history, running, largest

    striped = [share for share in shares if share.is_striped]
    frame = replace(whole, time_ranks=1, rows=work.rows, columns=work.columns)
    source, target = striped[0].step.input, striped[-1].step.output
    length = (stripes.segment or math.inf) + work.leading
    # The input is kept from the warm-up on, in whole chunks, until a chunk beyond the segment has come.
    kept = _bytes_within(frame, source, length + layout.warm_up + work.lag + 2 * whole.chunk_latents)
    if work.latents is not None and layout.places.start == 0 and plan.ranks == 1:
        kept = 0  # it is the caller's own clip
    own_rows = min(work.rows, ceil_div(work.rows, stripes.count) * stripes.count // plan.ranks)
    segment = _bytes_within(replace(frame, rows=own_rows), target, length)
    stripe = _one_stripe(frame, striped, layout)
    between = _COPIES_OF_A_CHUNK * max(frame.bytes(source), frame.bytes(target))
    largest = max(largest, stripe.largest)
    if work.segments(stripes) > 1:
        return history + kept, segment + max(stripe.peak, running + between), largest
    # A lone segment's whole stages run before or after its stripes, and keep no history meanwhile.
    running += history + between
    if layout.places.stop > shares[-1].step.place:
        return kept, max(running, segment + max(stripe.peak, between)), largest
    return kept, segment + max(stripe.peak, running), largest


def _one_stripe(frame: Piece, shares: Sequence[Share], layout: StripedRun) -> Activations:
    pieces = [replace(frame, rows=share.rows) for share in shares]
    maker = pieces[0]
    history = running = 0.0
    largest = 0
    for piece, (step, *_) in zip(pieces, shares, strict=True):
        if layout.is_opened(step.place):  # its shortcut then keeps one copy of the chain's input
            step = step._replace(held=(step.held[0], *step.held[2:]))
        history += piece.history_bytes([step])
        # Trimming only makes a view, so an activation is as wide as it was made.
        trimmed = max(0, maker.bytes(step.input) - piece.bytes(step.input))
        running = max(running, trimmed + piece.running_bytes(step))
        largest = max(largest, piece.bytes(step.input), piece.bytes(step.output))
        if (step.output.channels, step.output.scale) != (step.input.channels, step.input.scale):
            maker = piece
    return Activations(pieces[0].bytes(shares[0].step.input) + history + running, largest)


def _bytes_within(piece: Piece, x: Features, latents: float) -> int:
    """Of so many latents, or of the whole clip if it has fewer."""
    work = piece.work
    return piece.frame_bytes(x) * work.framing.frames(x.scale, int(min(latents, work.latents or math.inf)))
