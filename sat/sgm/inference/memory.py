"""An estimate of a rank's peak memory, from the shapes of a network's stages."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sgm.kernels.choice import BACKENDS
from sgm.kernels.cost import WEIGHT_SLICES, cpu_rates
from sgm.layers.conv import Conv
from sgm.layers.network import Chain, Network, Stage
from sgm.parallel.boxes import balanced_cuts, ceil_div
from sgm.parallel.plan import Plan
from sgm.parallel.region import Scale

TILED_LATENTS = 8
"""Tiles run this many new latents at a time."""
TILED_CONTEXT = 2
"""They first run at least this many old ones, which stand in for the history and are discarded."""
TILE_OVERLAP = 0.25

_SLACK = 1.05  # for the allocator
_RUNTIME_BYTES = 2**27  # kernels' code, their plans and index tables, and the heap's fragments
_CHUNKS_IN_FLIGHT = 8  # of video: queued, converted, gathered and handed on
_LAYOUT_GROWTH = 2.5  # six planes for three taps in time, a seventh for frame 0, and folded upsamplers
_CPU_LAYOUT_GROWTH = 10  # the same for Winograd's filtering along all three axes
_CPU_LAYOUT_BYTES = 2**28  # a cap on those, which for a whole model would outweigh the activations


@dataclass(frozen=True)
class Workload:
    """A video, and the networks that run on it in turn, such as an encoder and then a decoder."""

    networks: Sequence[Network]
    batch: int
    latents: int | None  # None for a stream, which has no known end and keeps no result
    rows: int  # in latents
    columns: int
    dtype: torch.dtype
    device: torch.device
    gradients: bool = False


@dataclass(frozen=True)
class Schedule:
    """The choices that a plan leaves open."""

    chunk: int | None  # latents at a time, the first chunk having one more; None for the whole clip
    micro_batch: int
    slice_bytes: int
    checkpoint: bool = False
    keep_layouts: bool = False  # of the weights, from one chunk, micro-batch or tile to the next


class _Activation(NamedTuple):
    channels: int
    scale: Scale


class _Step(NamedTuple):
    """A stage with the shapes round it."""

    stage: Stage
    input: _Activation
    output: _Activation
    held: tuple[_Activation, ...]  # kept alive by the enclosing chains


def _steps(chain: Chain, x: _Activation, held: tuple[_Activation, ...] = ()) -> Iterator[_Step]:
    held, origin = (*held, x) if chain.bypass is None else (*held, x, x), x
    for stage in chain.stages():
        y = _Activation(stage.out_channels, x.scale.zoomed(stage.zoom))
        yield from _steps(stage, x, held) if isinstance(stage, Chain) else [_Step(stage, x, y, held)]
        x = y
    if chain.bypass is not None:
        yield _Step(chain.bypass, origin, x, (*held, x))


def layout_bytes(network: Network, device: torch.device, dtype: torch.dtype) -> int:
    """The most that a backend may keep of a network's weights, laid out for its algorithms."""
    count = sum(weight.numel() for weight in network.parameters())
    if device.type == "cpu" and not cpu_rates(dtype):
        return min(_CPU_LAYOUT_GROWTH * count * max(4, dtype.itemsize), _CPU_LAYOUT_BYTES)
    return int(_LAYOUT_GROWTH * count * dtype.itemsize)


def estimate_peak(work: Workload, schedule: Schedule, plan: Plan) -> int:
    """Bytes above the loaded weights and the caller's input, on the rank that needs the most."""
    steps = [
        step for net in work.networks for step in _steps(net, _Activation(net.in_channels, net.in_scale))
    ]
    video = max((steps[0].input, steps[-1].output), key=lambda x: x.scale.space)
    result = steps[-1].output if not work.gradients else video

    def whole(x: _Activation, latents: int) -> int:
        return work.batch * x.channels * x.scale.frames(latents) * work.rows * work.columns * x.scale.space**2

    # The result exists twice while its chunks are joined.
    kept = 2 * whole(result, work.latents or 0) * work.dtype.itemsize
    if plan.tile_side is None:
        piece = _Piece(
            work, schedule, plan.time, ceil_div(work.rows, plan.height), ceil_div(work.columns, plan.width)
        )
        in_flight, graphs = piece.chunk_latents, 1.0
    else:
        side = max(1, plan.tile_side // video.scale.space)
        piece = _Piece(work, schedule, 1, min(side, work.rows), min(side, work.columns))
        in_flight = min(1 + TILED_CONTEXT + TILED_LATENTS, work.latents or 2**31)
        stride = side - int(side * TILE_OVERLAP)
        tiles = math.prod(1 + ceil_div(max(0, length - side), stride) for length in (work.rows, work.columns))
        graphs = ceil_div(tiles, plan.ranks) * max(
            1, in_flight / TILED_LATENTS
        )  # all kept for the backward pass
    kept += _CHUNKS_IN_FLIGHT * whole(video, in_flight) * max(4, work.dtype.itemsize)

    activations = graphs * piece.training_bytes(steps) if work.gradients else piece.sampling_bytes(steps)
    if not BACKENDS[plan.kernels].rewrites:
        activations += piece.unfused_bytes(steps)
    if schedule.keep_layouts:
        kept += sum(layout_bytes(network, work.device, work.dtype) for network in work.networks)
    weights = [weight.numel() for net in work.networks for weight in net.parameters()]
    gradients = sum(weights) * work.dtype.itemsize if work.gradients else 0
    tensors = int(_SLACK * (kept + activations + gradients + piece.workspace_bytes(steps, max(weights))))
    # Small models use few kernels. A graph's tensors can leave as much again in holes in the CPU's heap.
    holes = tensors if work.gradients and work.device.type == "cpu" else 0
    return tensors + min(_RUNTIME_BYTES, 4 * sum(weights) + holes)


@dataclass(frozen=True)
class _Piece:
    """The largest piece that any rank gets."""

    work: Workload
    schedule: Schedule
    time_ranks: int
    rows: int
    columns: int

    @property
    def chunk_latents(self) -> int:
        limits = (self.work.latents, self.schedule.chunk and self.schedule.chunk + 1)
        return min(limit for limit in limits if limit)

    @property
    def chunks(self) -> float:
        if self.work.latents is None:
            return float("inf")
        return max(1, ceil_div(self.work.latents - 1, self.schedule.chunk or self.work.latents))

    def frame_bytes(self, x: _Activation) -> int:
        """Of one frame of one clip."""
        return x.channels * self.rows * self.columns * x.scale.space**2 * self.work.dtype.itemsize

    def bytes(self, x: _Activation) -> int:
        """Of one chunk of one micro-batch."""
        spans = [(0, self.chunk_latents), *([(1, self.chunk_latents)] if self.chunks > 1 else [])]
        cuts = (map(x.scale.frames, balanced_cuts(*span, self.time_ranks)) for span in spans)
        frames = max(stop - start for edges in cuts for start, stop in itertools.pairwise(edges))
        return self.schedule.micro_batch * frames * self.frame_bytes(x)

    def halos(self, step: _Step) -> list[int]:
        """The bytes of each convolution's history for one clip. A resampler convolves on its coarser side."""
        scale = min(step.input.scale, step.output.scale, key=lambda scale: scale.space)
        convs = (module for module in step.stage.modules() if isinstance(module, Conv))
        return [
            conv.reaches[0].before * self.frame_bytes(_Activation(conv.in_channels, scale)) for conv in convs
        ]

    def sampling_bytes(self, steps: Sequence[_Step]) -> float:
        halos = [halo for step in steps for halo in self.halos(step)]
        # A stream carries the history of all its clips; a whole clip is finished before the next begins.
        clips = self.work.batch if self.work.latents is None else self.schedule.micro_batch
        history = clips * sum(halos) if self.chunks > 1 else 0
        # Beside the history: the next one, and between ranks a message each way.
        extra_halos = (self.chunks > 1) + 2 * (self.time_ranks > 1)
        working = max(
            sum(map(self.bytes, (*step.held, step.input)))
            + step.stage.scratch * self.bytes(step.output)
            + extra_halos * self.schedule.micro_batch * max(self.halos(step), default=0)
            for step in steps
        )
        return history + working

    def unfused_bytes(self, steps: Sequence[_Step]) -> int:
        """What the plain kernels add: an activation and its modulation, or an enlarged input, kept whole."""
        return 4 * max(self.bytes(x) for step in steps for x in (step.input, step.output))

    def training_bytes(self, steps: Sequence[_Step]) -> float:
        halos = [self.schedule.micro_batch * sum(self.halos(step)) for step in steps]
        saved = [
            2.2 * (self.bytes(step.input) + self.bytes(step.output)) + 2 * halo
            for step, halo in zip(steps, halos, strict=True)
        ]
        passes = self.chunks * ceil_div(self.work.batch, self.schedule.micro_batch)
        if not self.schedule.checkpoint:
            return passes * sum(saved) + max(saved)
        inputs = sum(self.bytes(step.input) for step in steps) + (2 * sum(halos) if self.chunks > 1 else 0)
        return passes * inputs + 2 * max(saved)

    def workspace_bytes(self, steps: Sequence[_Step], largest_weight: int) -> int:
        """What one convolution needs besides its input and output."""
        itemsize = self.work.dtype.itemsize
        layer = (
            4
            * max(self.bytes(x) for step in steps for x in (step.input, step.output))
            * max(1, 4 // itemsize)
        )
        slice_bytes = min(self.schedule.slice_bytes, layer)
        weight_bytes = 3 * largest_weight * max(4, itemsize)  # converted, transposed and reordered
        if self.work.device.type != "cpu":
            return 3 * slice_bytes + weight_bytes
        if self.work.dtype == torch.float64:
            return 28 * slice_bytes + weight_bytes  # the CPU unfolds its input, 27 taps a voxel
        transformed = min(WEIGHT_SLICES * self.schedule.slice_bytes, 32 * largest_weight)
        return 6 * slice_bytes + weight_bytes + transformed * (1 + self.work.gradients)
