"""Attention within each frame."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.kernels.deferred import channels_first, channels_last
from sgm.parallel.region import Region

_MAX_SCORES = 2**29  # in one call, in case PyTorch falls back on the kernel that stores them


def attend_frames(query: Tensor, key_value: Tensor, region: Region) -> Tensor:
    """Single-head attention within each frame, for the queries of this rank's pixels.

    Args:
        query: [B, C, T, H, W].
        key_value: [B, 2C, T, H, W]: the keys, then the values. They are gathered into whole frames.

    Returns:
        [B, C, T, H, W].
    """
    key_value = region.whole_frames(key_value)
    if query.numel() == 0:
        return query + key_value.sum()  # empty, but its backward pass must reach the exchange

    def tokens(x: Tensor) -> Tensor:
        return channels_last(x).flatten(2, 3).contiguous()  # [B, T, pixels, C]: frames stand as heads

    key, value = map(tokens, key_value.chunk(2, dim=1))
    parts = tokens(query).split(max(1, _MAX_SCORES // key.shape[:3].numel()), dim=2)
    answer = torch.cat([F.scaled_dot_product_attention(part, key, value) for part in parts], dim=2)
    return channels_first(answer.unflatten(2, query.shape[3:]))
