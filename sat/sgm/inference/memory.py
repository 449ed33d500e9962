"""An estimate of what a schedule needs of one rank, from the shapes of a network's stages."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from sgm.inference.pieces import Piece
from sgm.inference.stripe_memory import striped_activations
from sgm.inference.workload import Schedule, Workload
from sgm.kernels.choice import BACKENDS
from sgm.kernels.cost import cpu_rates
from sgm.parallel.plan import Plan
from sgm.volumes.boxes import ceil_div

TILED_LATENTS = 8
"""Tiles run this many new latents at a time."""
TILED_CONTEXT = 2
"""They first run at least this many old ones, which stand in for the history and are discarded."""
TILE_OVERLAP = 0.25

_SLACK = 1.05  # for the allocator
_RUNTIME_BYTES = 2**27  # kernels' code, their plans and index tables, and the heap's fragments
_CHUNKS_IN_FLIGHT = 8  # of video: queued, converted, gathered and handed on
_LAYOUT_GROWTH = 2.5  # six planes for three taps in time, a seventh for frame 0, and folded upsamplers
_CPU_LAYOUT_GROWTH = 10  # for Winograd's filtering along all three axes
_CPU_LAYOUT_BYTES = 2**28  # a cap on those, which for a whole model would outweigh the activations
_BLOCKS_IN_TENSOR = 16  # on average, which bounds the share of a store that last blocks leave unused


class Usage(NamedTuple):
    """A rank's needs, in bytes."""

    device: int  # the peak above the loaded weights and the caller's input
    stored: int = 0  # the peak in host memory or on disk
    block_bytes: int = 0  # of the store
    traffic: float = 0  # to and from the store, for each latent of the video
    computed: float = 0  # if it spills: activations that the stages write, for each latent


def layout_bytes(weights: int, device: torch.device, dtype: torch.dtype) -> int:
    """The most that a backend may keep of a network of so many `weights`, laid out for its algorithms."""
    if device.type == "cpu" and not cpu_rates(dtype):
        return min(_CPU_LAYOUT_GROWTH * weights * max(4, dtype.itemsize), _CPU_LAYOUT_BYTES)
    return int(_LAYOUT_GROWTH * weights * dtype.itemsize)


def estimate(work: Workload, schedule: Schedule, plan: Plan) -> Usage:
    """What the rank that needs the most will use."""
    steps = [*itertools.chain(*work.steps)]
    itemsize = work.dtype.itemsize
    if work.tiles:
        piece = Piece(work.tile, replace(schedule, chunk=None), 1, work.tile.rows, work.tile.columns)
        clips = ceil_div(work.latents or 2**31, work.tiles.clip)
        at_once = min(clips, (schedule.chunk or 2**31) // work.tiles.clip)
        in_flight = (at_once - 1) * work.tiles.clip + piece.chunk_latents
        # A rank with no tile in a chunk runs one all the same.
        graphs: float = ceil_div(clips, at_once) * ceil_div(at_once * work.tiles_in_clip, plan.ranks)
    elif plan.tile_side is None:
        piece = Piece(
            work, schedule, plan.time, ceil_div(work.rows, plan.height), ceil_div(work.columns, plan.width)
        )
        in_flight = piece.chunk_latents
        graphs = 1.0
    else:
        side = max(1, plan.tile_side // work.video.scale.space)
        piece = Piece(work, schedule, 1, min(side, work.rows), min(side, work.columns))
        in_flight = min(1 + TILED_CONTEXT + TILED_LATENTS, work.latents or 2**31)
        stride = side - int(side * TILE_OVERLAP)
        tiles = math.prod(1 + ceil_div(max(0, length - side), stride) for length in (work.rows, work.columns))
        # All the tiles' graphs are kept for the backward pass.
        graphs = ceil_div(tiles, plan.ranks) * max(1, in_flight / TILED_LATENTS)
    kept = 0
    if schedule.stripes is None or work.latents is None:
        kept += _CHUNKS_IN_FLIGHT * work.values(work.video, in_flight) * max(4, itemsize)
    if schedule.stripes is None:
        # The result exists twice while its chunks are joined, and so does its gradient.
        result = work.values(work.video if work.gradients else steps[-1].output, work.latents or 0)
        kept += (4 if schedule.backward_by_chunks else 2) * result * itemsize

    weights = work.weight_counts
    if schedule.keep_layouts:
        kept += sum(layout_bytes(sum(counts), work.device, work.dtype) for counts in work.laid_out)
    if work.gradients:
        kept += sum(weights) * itemsize
    if schedule.backward_by_chunks and not work.tiles:
        kept += max(weights) * (itemsize + max(4, itemsize))  # a chunk's gradients, and their total
    if schedule.stripes is not None:
        activations, largest = striped_activations(piece, plan)
    else:
        largest = piece.largest_bytes(steps)
        if schedule.backward_by_chunks:
            activations = piece.rerun_bytes()
        elif work.gradients:
            activations = graphs * piece.training_bytes(steps)
        else:
            activations = piece.sampling_bytes(steps)
    if not BACKENDS[plan.kernels].rewrites:
        # An activation and its modulation, or an enlarged input, kept whole.
        activations += 4 * largest
    tensors = int(_SLACK * (kept + activations + piece.workspace_bytes(largest)))
    holes = int(_hole_share(work, schedule) * tensors)
    device = tensors + min(_RUNTIME_BYTES, 4 * sum(weights) + holes)  # small models use few kernels

    if not schedule.spills:
        return Usage(device)
    for_each_latent = work.batch / schedule.micro_batch / (schedule.chunk or piece.chunk_latents)
    computed = for_each_latent * sum(piece.bytes(step.output) for step in steps)
    stored, count = piece.stored(steps)
    block_bytes = 2 ** min(max(10, (stored // (_BLOCKS_IN_TENSOR * count)).bit_length() - 1), 24)
    traffic = for_each_latent * piece.traffic(steps)
    return Usage(device, stored + count * block_bytes, block_bytes, traffic, computed)


def history_within(spare: int, work: Workload, schedule: Schedule, plan: Plan) -> int:
    """The most `resident_history` that adds no more than `spare` bytes to a schedule that has none."""
    rows, columns = ceil_div(work.rows, plan.height), ceil_div(work.columns, plan.width)
    piece = Piece(work, schedule, plan.time, rows, columns)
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
