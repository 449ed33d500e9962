"""Attention within each frame."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention

from sgm.kernels.deferred import channels_first, channels_last
from sgm.parallel.region import Region


def attend_frames(query: Tensor, key_value: Tensor, region: Region) -> Tensor:
    """Single-head attention within each frame, for the queries of this rank's pixels, a block at a time.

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

    queries, key, value = map(tokens, (query, *key_value.chunk(2, dim=1)))
    # The bytes for each query: its scores in float32, before and after the softmax, or else its answer.
    width = 8 * key.shape[2] if _stores_scores(queries, key, value) else queries.shape[3] * queries.itemsize
    blocks = queries.split(max(1, region.slice_bytes // (width * key.shape[:2].numel())), dim=2)
    answer = torch.cat([F.scaled_dot_product_attention(block, key, value) for block in blocks], dim=2)
    return channels_first(answer.unflatten(2, query.shape[3:]))


def _stores_scores(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether PyTorch lacks a fused kernel for these, and so writes out the score of every pair."""
    if not query.is_cuda:
        return not query.is_cpu
    return not can_use_efficient_attention(SDPAParams(query, key, value, None, 0.0, False, False))
