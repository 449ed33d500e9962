"""An estimate of what a schedule needs of one rank, from the shapes of a network's stages."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sgm.inference.workload import Features, Schedule, SizedStage, Workload
from sgm.kernels.choice import BACKENDS
from sgm.kernels.cost import WEIGHT_SLICES, cpu_rates
from sgm.parallel.plan import Plan
from sgm.parallel.region import Framing, Scale
from sgm.volumes.boxes import balanced_cuts, ceil_div

TILED_LATENTS = 8
"""Tiles run this many new latents at a time."""
TILED_CONTEXT = 2
"""They first run at least this many old ones, which stand in for the history and are discarded."""
TILE_OVERLAP = 0.25
SLICES_AHEAD = 2
"""How many slices' worth of bytes may be on their way to or from a store."""

_SLACK = 1.05  # for the allocator
_RUNTIME_BYTES = 2**27  # kernels' code, their plans and index tables, and the heap's fragments
_CHUNKS_IN_FLIGHT = 8  # of video: queued, converted, gathered and handed on
_LAYOUT_GROWTH = 2.5  # six planes for three taps in time, a seventh for frame 0, and folded upsamplers
_TILED_WEIGHT_BYTES = 16  # for each weight, of a GPU's tiles in space: 216 float16 planes for 27 taps
_CPU_LAYOUT_GROWTH = 10  # for Winograd's filtering along all three axes
_CPU_LAYOUT_BYTES = 2**28  # a cap on those, which for a whole model would outweigh the activations
_BLOCKS_IN_TENSOR = 16  # on average, which bounds the share of a store that last blocks leave unused


class Usage(NamedTuple):
    """A rank's needs, in bytes."""

    device: int  # the peak above the loaded weights and the caller's input
    stored: int  # the peak in host memory or on disk
    block_bytes: int  # of the store
    traffic: float  # to and from the store, for each latent of the video
    computed: float  # activations that the stages write, for each latent


def layout_bytes(weights: int, device: torch.device, dtype: torch.dtype) -> int:
    """The most that a backend may keep of a network of so many `weights`, laid out for its algorithms."""
    if device.type == "cpu" and not cpu_rates(dtype):
        return min(_CPU_LAYOUT_GROWTH * weights * max(4, dtype.itemsize), _CPU_LAYOUT_BYTES)
    return int(_LAYOUT_GROWTH * weights * dtype.itemsize)


def estimate(work: Workload, schedule: Schedule, plan: Plan) -> Usage:
    """What the rank that needs the most will use."""
    steps = [*itertools.chain(*work.steps)]
    itemsize = work.dtype.itemsize
    video = max((steps[0].input, steps[-1].output), key=lambda x: x.scale.space)
    result = steps[-1].output if not work.gradients else video

    def whole(x: Features, latents: int) -> int:
        frames = work.framing.frames(x.scale, latents)
        return work.batch * x.channels * frames * work.rows * work.columns * x.scale.space**2

    # The result exists twice while its chunks are joined or clamped, and so does its gradient.
    kept = (4 if schedule.backward_by_chunks else 2) * whole(result, work.latents or 0) * itemsize
    if plan.tile_side is None:
        piece = _Piece(
            work, schedule, plan.time, ceil_div(work.rows, plan.height), ceil_div(work.columns, plan.width)
        )
        in_flight = piece.chunk_latents
        graphs = 1.0
    else:
        side = max(1, plan.tile_side // video.scale.space)
        piece = _Piece(work, schedule, 1, min(side, work.rows), min(side, work.columns))
        in_flight = min(1 + TILED_CONTEXT + TILED_LATENTS, work.latents or 2**31)
        stride = side - int(side * TILE_OVERLAP)
        tiles = math.prod(1 + ceil_div(max(0, length - side), stride) for length in (work.rows, work.columns))
        # All the tiles' graphs are kept for the backward pass.
        graphs = ceil_div(tiles, plan.ranks) * max(1, in_flight / TILED_LATENTS)
    kept += _CHUNKS_IN_FLIGHT * whole(video, in_flight) * max(4, itemsize)

    weights = [*map(sum, work.weights)]
    if schedule.keep_layouts:
        kept += sum(layout_bytes(count, work.device, work.dtype) for count in weights)
    if work.gradients:
        kept += sum(weights) * itemsize
    if schedule.backward_by_chunks:
        kept += max(weights) * (itemsize + max(4, itemsize))  # a chunk's gradients, and their total
    if schedule.backward_by_chunks:
        activations = piece.rerun_bytes()
    else:
        activations = graphs * piece.training_bytes(steps) if work.gradients else piece.sampling_bytes(steps)
    if not BACKENDS[plan.kernels].rewrites:
        # An activation and its modulation, or an enlarged input, kept whole.
        activations += 4 * piece.largest_bytes(steps)
    tensors = int(_SLACK * (kept + activations + piece.workspace_bytes(steps)))
    holes = int(_hole_share(work, schedule) * tensors)
    device = tensors + min(_RUNTIME_BYTES, 4 * sum(weights) + holes)  # small models use few kernels

    for_each_latent = work.batch / schedule.micro_batch / (schedule.chunk or piece.chunk_latents)
    computed = for_each_latent * sum(piece.bytes(step.output) for step in steps)
    if not schedule.spills:
        return Usage(device, 0, 0, 0, computed)
    stored, count = piece.stored(steps)
    block_bytes = 2 ** min(max(10, (stored // (_BLOCKS_IN_TENSOR * count)).bit_length() - 1), 24)
    traffic = for_each_latent * piece.traffic(steps)
    return Usage(device, stored + count * block_bytes, block_bytes, traffic, computed)


def history_within(spare: int, work: Workload, schedule: Schedule, plan: Plan) -> int:
    """The most `resident_history` that adds no more than `spare` bytes to a schedule that has none."""
    rows, columns = ceil_div(work.rows, plan.height), ceil_div(work.columns, plan.width)
    piece = _Piece(work, schedule, plan.time, rows, columns)
    histories = len(work.networks) * (piece.micro_batches if work.latents is None else 1)
    halo = max((size for step in itertools.chain(*work.steps) for size in piece.halos(step)), default=0)
    # One layer's old history is alive while its new one is made.
    room = max(0, spare / _SLACK / (1 + _hole_share(work, schedule)) - 2)
    return int(max(room / (histories + 1), (room - halo) / histories))


def _hole_share(work: Workload, schedule: Schedule) -> float:
    """The holes that a graph, or spilling, can leave in the CPU's heap, as a share of the tensors."""
    if work.device.type != "cpu":
        return 0.0
    if work.gradients:
        return 1.0
    return 0.5 if schedule.spills else 0.0


@dataclass(frozen=True)
class _Piece:
    """The largest piece that any rank gets."""

    work: Workload
    schedule: Schedule
    time_ranks: int
    rows: int
    columns: int

    @functools.cached_property
    def chunk_latents(self) -> int:
        limits = (self.work.latents, self.schedule.chunk and self.schedule.chunk + self.work.leading)
        return min(limit for limit in limits if limit)

    @functools.cached_property
    def chunks(self) -> float:
        if self.work.latents is None:
            return math.inf
        length = self.schedule.chunk or self.work.latents
        count = max(1, ceil_div(self.work.latents - self.work.leading, length))
        flushes = ceil_div(self.work.lag, length) if count > 1 else 0
        return count + flushes

    @property
    def micro_batches(self) -> int:
        return ceil_div(self.work.batch, self.schedule.micro_batch)

    @property
    def head_input_bytes(self) -> int:
        return sum(map(self.bytes, self.work.head_inputs)) if self.schedule.backward_by_chunks else 0

    def frame_bytes(self, x: Features) -> int:
        """Of one frame of one micro-batch."""
        pixels = self.rows * self.columns * x.scale.space**2
        return self.schedule.micro_batch * x.channels * pixels * self.work.dtype.itemsize

    def bytes(self, x: Features) -> int:
        """Of one chunk of one micro-batch."""
        later = self.work.leading if self.chunks > 1 else None
        frames = _most_frames(self.work.framing, x.scale, self.chunk_latents, later, self.time_ranks)
        return frames * self.frame_bytes(x)

    def is_spilled(self, x: Features) -> bool:
        return x.spill_size >= self.schedule.min_stage_size

    def resident_bytes(self, *activations: Features) -> int:
        return sum(self.bytes(x) for x in activations if not self.is_spilled(x))

    def largest_bytes(self, steps: Sequence[SizedStage]) -> int:
        return max(self.bytes(steps[0].input), *(self.bytes(step.output) for step in steps))

    def history_bytes(self, steps: Sequence[SizedStage]) -> int:
        """What one chunk of one micro-batch leaves for the next."""
        return sum(sum(self.halos(step)) for step in steps) if self.chunks > 1 else 0

    def halos(self, step: SizedStage) -> list[int]:
        """The bytes of each of a stage's histories, at their largest."""
        return [size for size in (*map(self.frame_bytes, step.halos), self.grown_bytes(step)) if size]

    def grown_bytes(self, step: SizedStage) -> int:
        """A stage's keys and values, for all frames of this rank's pixels."""
        return self.frame_bytes(step.growing) * step.growing.scale.frames(
            self.work.latents or self.work.horizon
        )

    def gathered_bytes(self, step: SizedStage) -> float:
        """The same for whole frames, which attention needs on the device."""
        return self.grown_bytes(step) * self.work.rows * self.work.columns / (self.rows * self.columns)

    def resident(self, history: int) -> int:
        """How much of so much history is on the device."""
        limit = self.schedule.resident_history
        return history if limit is None else min(history, limit)

    def sampling_bytes(self, steps: Sequence[SizedStage]) -> float:
        def working(step: SizedStage) -> float:
            halo = max(self.halos(step), default=0)
            halos = 2 * self.gathered_bytes(step)  # as messages, and joined
            if self.chunks > 1:
                halos += self.resident(halo)  # the next history, beside the last
            if self.time_ranks > 1:
                halos += 2 * halo  # a message each way
            if not self.is_spilled(step.output):
                own = self.bytes(step.input) + step.stage.scratch * self.bytes(step.output)
                return halos + self.resident_bytes(*step.held) + own
            # A modulation by the latent stays on the device, in several tensors.
            coarse = Features(max(step.input.channels, step.output.channels), Scale(step.input.scale.time))
            modulation = 8 * self.bytes(coarse) if step.stage.conditioned else 0
            return halos + self.resident_bytes(*step.held, step.input) + modulation

        # A stream carries the history of all its clips; a whole clip is finished before the next begins.
        streams = self.micro_batches if self.work.latents is None else 1
        history = sum(self.resident(self.history_bytes(network)) for network in self.work.steps)
        return streams * history + max(map(working, steps))

    def saved_bytes(self, step: SizedStage) -> float:
        """What a stage's graph keeps for one chunk."""
        return 2.2 * (self.bytes(step.input) + self.bytes(step.output)) + 2 * (
            sum(self.halos(step)) + self.gathered_bytes(step)
        )

    def graph_bytes(self, steps: Sequence[SizedStage], graphs: float, history: int) -> float:
        """So many chunks' graphs and one backward pass. With checkpointing, each also keeps `history`."""
        saved = [*map(self.saved_bytes, steps)]
        if not self.schedule.checkpoint:
            return graphs * sum(saved) + max(saved)
        # A shortcut is not checkpointed, and saves its input itself.
        inputs = (step.input for step in steps if step.is_shortcut or not self.is_spilled(step.output))
        return graphs * (sum(map(self.bytes, inputs)) + history) + 2 * max(saved)

    def training_bytes(self, steps: Sequence[SizedStage]) -> float:
        return self.graph_bytes(steps, self.chunks * self.micro_batches, 2 * self.history_bytes(steps))

    def rerun_bytes(self) -> float:
        histories = [*map(self.history_bytes, self.work.steps)]
        starts = (self.chunks - 1) * sum(histories) + self.chunks * self.head_input_bytes
        # One network's backward pass at a time, with the gradient of its history.
        graphs = (self.graph_bytes(steps, 1, 0) for steps in self.work.steps)
        kept = 0 if self.schedule.spills else self.micro_batches * starts
        return kept + max(graphs) + self.resident(max(histories))

    def workspace_bytes(self, steps: Sequence[SizedStage]) -> int:
        """What one convolution needs besides its input and output."""
        itemsize = self.work.dtype.itemsize
        largest_weight = max(map(max, self.work.weights))
        slice_bytes = self.schedule.slice_bytes
        if not self.work.grows:  # or a block of attention's scores may outweigh every activation
            slice_bytes = min(slice_bytes, 4 * self.largest_bytes(steps) * max(1, 4 // itemsize))
        common = 3 * largest_weight * max(4, itemsize)  # the weight converted, transposed and reordered
        if self.schedule.spills:
            common += (2 + SLICES_AHEAD) * slice_bytes
        if self.work.device.type != "cpu":
            # One layer's at a time. A layer gives them up if they would outgrow a slice.
            tiled = min(_TILED_WEIGHT_BYTES * largest_weight, self.schedule.slice_bytes)
            return 3 * slice_bytes + common + tiled
        if self.work.dtype == torch.float64:
            return 28 * slice_bytes + common  # the CPU unfolds its input, 27 taps a voxel
        transformed = min(WEIGHT_SLICES * self.schedule.slice_bytes, 32 * largest_weight)
        return 6 * slice_bytes + common + transformed * (2 if self.work.gradients else 1)

    def stored(self, steps: Sequence[SizedStage]) -> tuple[int, int]:
        """The most that is in the store at once: its bytes, and how many tensors."""
        history = self.history_bytes(steps)
        spilled = [s for s in steps if self.is_spilled(s.output)]
        halos = [size for step in steps for size in self.halos(step) if history]
        if self.work.gradients:
            passes = int(self.chunks) * self.micro_batches
            graphs = 1 if self.schedule.backward_by_chunks else passes
            inputs = graphs * sum(self.bytes(step.input) for step in spilled)
            # Each chunk's start but the first, and a gradient of the same size.
            size = passes * (history + self.head_input_bytes) + max(halos, default=0) + inputs
            return size, passes * (len(halos) + len(self.work.head_inputs)) + graphs * len(spilled) + 1

        def working(step: SizedStage) -> float:
            # Nothing in a store is overwritten, so a residual block makes one tensor more.
            alive = (x for x in (*step.held, step.input) if self.is_spilled(x))
            return sum(map(self.bytes, alive)) + (step.stage.scratch + 1) * self.bytes(step.output)

        streams = self.micro_batches if self.work.latents is None else 1
        activations = int(max(map(working, spilled), default=0))
        # What stays on the device may fall short of its limit by one layer's history.
        history = streams * min(history, history - self.resident(history) + max(halos, default=0))
        return history + max(halos, default=0) + activations, streams * len(halos) + 8

    def traffic(self, steps: Sequence[SizedStage]) -> float:
        """The bytes that move for one chunk of one micro-batch."""
        history = self.history_bytes(steps)
        spilled = [s for s in steps if self.is_spilled(s.output)]
        there_and_back = 2 * (history - self.resident(history)) * (1 - 1 / self.chunks)
        if self.work.gradients:
            # A start is written once, and read in each forward pass.
            starts = (4 if self.schedule.checkpoint else 3) * history * (1 - 1 / self.chunks)
            return (
                starts
                + there_and_back
                + self.head_input_bytes
                + 2 * sum(self.bytes(s.input) for s in spilled)
            )
        passes = (2 * self.bytes(s.input) + (2 + 2 * s.stage.scratch) * self.bytes(s.output) for s in spilled)
        return there_and_back + sum(passes)


@functools.cache
def _most_frames(framing: Framing, scale: Scale, latents: int, later_start: int | None, ranks: int) -> int:
    """The longest piece of the first chunk, and of later ones, which are `later_start` latents shorter."""
    spans = [(0, latents), *([] if later_start is None else [(1, 1 + latents - later_start)])]
    cuts = ([framing.frames(scale, cut) for cut in balanced_cuts(*span, ranks)] for span in spans)
    return max(stop - start for edges in cuts for start, stop in itertools.pairwise(edges))
