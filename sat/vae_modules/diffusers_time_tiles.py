"""The overlapping tiles in time that diffusers' HunyuanVideo 1 blends by default.

Each tile is a clip of its own, with its own norms, so the tiles define the result that scripts get.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.calls import tracks_gradients
from sgm.inference.runner import Runner
from sgm.inference.schedule import OverBudgetError
from sgm.inference.tiling import TileProcessor
from sgm.layers import Network
from sgm.parallel.plan import format_bytes
from sgm.volumes.boxes import ceil_div
from vae_modules.diffusers_framing import output_size


class _Tiling(NamedTuple):
    """Lengths along time, in frames or in latents."""

    side: int  # a tile has one more, which only the first tile keeps in its result
    stride: int


def in_time_tiles(vae: Any, network: str, x: Tensor, run: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Return what `vae`'s settings make of `run`, its "encoder" or "decoder", on `[B, C, T, H, W]`.

    `run` takes a tile, and how many there are at most.
    """
    factor = vae.temporal_compression_ratio
    frames = _Tiling(vae.tile_sample_min_num_frames, vae.tile_sample_stride_num_frames)
    latents = _Tiling(frames.side // factor, frames.stride // factor)
    encodes = network == "encoder"
    given, made = (frames, latents) if encodes else (latents, frames)
    is_on = vae.use_framewise_encoding if encodes else vae.use_framewise_decoding
    if not is_on or x.ndim != 5 or x.shape[2] <= given.side:
        return run(x, 1)
    if given.stride < 1:
        raise UserError(f"tile_sample_stride_num_frames is {frames.stride}. Give at least {factor}.")

    def length(count: int) -> int:
        return 1 + ((count - 1) // factor if encodes else (count - 1) * factor)

    tiles = ceil_div(x.shape[2], given.stride)
    previous = run(x[:, :, : given.side + 1], tiles)
    parts = [previous[:, :, : made.stride + 1]]
    for start in range(given.stride, x.shape[2], given.stride):
        tile = x[:, :, start : start + given.side + 1]
        if length(tile.shape[2]) == 1:
            break
        previous = TileProcessor.blend_t(
            previous, run(tile, tiles)[:, :, 1:], max(0, made.side - made.stride)
        )
        parts.append(previous[:, :, : made.stride])
    return torch.cat(parts, dim=2)[:, :, : length(x.shape[2])]


def run_as_one_of(tiles: int, runner: Runner, network: Network, x: Tensor, **settings: Any) -> Tensor:
    """Run one of so many tiles, within its share of `plan.memory`. Free memory is read anew for each."""
    plan = runner.effective_plan
    if tiles == 1 or plan.memory_bytes is None:
        return runner(network, x, **settings)
    graphs = tiles if tracks_gradients(network, x) else 1
    values = len(x) * network.out_channels * math.prod(output_size(network, x.shape[2:]))
    held = 2 * tiles * values * network.last_layer.itemsize  # the tiles' results, and those joined
    share = max(1, (plan.memory_bytes - held) // graphs)
    try:
        return Runner(replace(plan, memory=share))(network, x, **settings)
    except OverBudgetError as refusal:
        least = graphs * refusal.least + held
        raise OverBudgetError.of(
            f"These {tiles} tiles in time do not fit in {format_bytes(plan.memory_bytes)} a rank: the least "
            f"that would do is {format_bytes(least)}. Raise plan.memory, or split the frames among ranks.",
            least,
        ) from None
