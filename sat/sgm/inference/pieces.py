"""The bytes that one piece of a chunk takes at each stage: its activations, history and workspace."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sgm.inference.workload import Features, Schedule, SizedStage, Workload
from sgm.kernels.cost import WEIGHT_SLICES
from sgm.parallel.region import Framing, Scale
from sgm.volumes.boxes import balanced_cuts, ceil_div

SLICES_AHEAD = 2
"""How many slices' worth of bytes may be on their way to or from a store."""

_TILED_WEIGHT_BYTES = 16  # for each weight, of a GPU's tiles in space: 216 float16 planes for 27 taps


@dataclass(frozen=True)
class Piece:
    """The largest piece that any rank gets."""

    work: Workload
    schedule: Schedule
    time_ranks: int
    rows: float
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
        return math.ceil(self.schedule.micro_batch * x.channels * pixels * self.work.dtype.itemsize)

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

    def working_bytes(self, step: SizedStage) -> float:
        """What is alive while a stage runs without gradients, beside the history."""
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

    def sampling_bytes(self, steps: Sequence[SizedStage]) -> float:
        # A stream carries the history of all its clips; a whole clip is finished before the next begins.
        streams = self.micro_batches if self.work.latents is None else 1
        history = sum(self.resident(self.history_bytes(network)) for network in self.work.steps)
        return streams * history + max(map(self.working_bytes, steps))

    def saved_bytes(self, step: SizedStage) -> float:
        """What a stage's graph keeps for one chunk."""
        own = 2.2 * self.bytes(step.input) + (2.2 + step.stage.saves) * self.bytes(step.output)
        return own + 2 * (sum(self.halos(step)) + self.gathered_bytes(step))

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

    def layout_workspace(self, values: int) -> int:
        """A weight of so many `values`, converted, transposed and reordered."""
        return 3 * values * max(4, self.work.dtype.itemsize)

    def running_bytes(self, step: SizedStage) -> float:
        """`working_bytes`, and what laying out the stage's largest weight takes."""
        return self.working_bytes(step) + self.layout_workspace(
            max(map(math.prod, step.convolutions), default=0)
        )

    def workspace_bytes(self, largest: int) -> int:
        """What a convolution needs besides its input and output, of which the `largest` has so many bytes."""
        itemsize = self.work.dtype.itemsize
        largest_weight = self.work.largest_weight
        slice_bytes = self.schedule.slice_bytes
        # Otherwise a block of attention's scores may outweigh every activation.
        if not self.work.grows and self.schedule.stripes is None:
            slice_bytes = min(slice_bytes, 4 * largest * max(1, 4 // itemsize))
        # Stripes count this for each stage, since the largest weight seldom meets the largest activation.
        common = self.layout_workspace(largest_weight) if self.schedule.stripes is None else 0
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
