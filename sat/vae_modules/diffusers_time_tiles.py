"""The overlapping tiles in time that diffusers' HunyuanVideo 1 blends by default.

Each tile is a clip of its own, with its own norms, so the tiles define the result that scripts get.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.tiling import TileProcessor


class _Tiling(NamedTuple):
    """Lengths along time, in frames or in latents."""

    side: int  # a tile has one more, which only the first tile keeps in its result
    stride: int


def in_time_tiles(vae: Any, network: str, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
    """Return what `vae`'s settings make of `run`, its "encoder" or "decoder", on `[B, C, T, H, W]`."""
    factor = vae.temporal_compression_ratio
    frames = _Tiling(vae.tile_sample_min_num_frames, vae.tile_sample_stride_num_frames)
    latents = _Tiling(frames.side // factor, frames.stride // factor)
    encodes = network == "encoder"
    given, made = (frames, latents) if encodes else (latents, frames)
    is_on = vae.use_framewise_encoding if encodes else vae.use_framewise_decoding
    if not is_on or x.ndim != 5 or x.shape[2] <= given.side:
        return run(x)
    if given.stride < 1:
        raise UserError(f"tile_sample_stride_num_frames is {frames.stride}. Give at least {factor}.")

    def length(count: int) -> int:
        return 1 + ((count - 1) // factor if encodes else (count - 1) * factor)

    previous = run(x[:, :, : given.side + 1])
    parts = [previous[:, :, : made.stride + 1]]
    for start in range(given.stride, x.shape[2], given.stride):
        tile = x[:, :, start : start + given.side + 1]
        if length(tile.shape[2]) == 1:
            break
        previous = TileProcessor.blend_t(previous, run(tile)[:, :, 1:], max(0, made.side - made.stride))
        parts.append(previous[:, :, : made.stride])
    return torch.cat(parts, dim=2)[:, :, : length(x.shape[2])]
