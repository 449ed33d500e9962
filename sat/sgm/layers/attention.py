"""Single-head attention: within each frame, or over all frames up to each."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_efficient_attention
from torch.utils.checkpoint import checkpoint

from sgm.kernels.deferred import channels_first, channels_last
from sgm.parallel.region import Region


def attend_frames(query: Tensor, key_value: Tensor, region: Region) -> Tensor:
    """Attention within each frame, for the queries of this rank's pixels.

    Args:
        query: [B, C, T, H, W].
        key_value: [B, 2C, T, H, W]: the keys, then the values. They are gathered into whole frames.

    Returns:
        [B, C, T, H, W].
    """
    key_value = region.whole_frames(key_value)
    if query.numel() == 0:
        return _nothing(query, key_value)
    # Frames stand as heads.
    queries, key, value = (_tokens(x).contiguous() for x in (query, *key_value.chunk(2, dim=1)))
    return channels_first(
        attend(queries, key, value, region.execution.slice_bytes).unflatten(2, query.shape[3:])
    )


class CausalAttention(nn.Module):
    """Attention in which a pixel sees its own frame and all earlier ones. It is called as `attend_frames` is.

    The keys and values are history, which grows with the video's length.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.growing_channels = 2 * channels

    def forward(self, query: Tensor, key_value: Tensor, region: Region) -> Tensor:
        seen = [
            region.chunk._replace(time=range(0 if box.is_empty else box.time.stop)) for box in region.boxes
        ]
        with region.exchanged(key_value, self, region.history_routes(seen, kept=None)) as frames:
            key_value = frames if isinstance(frames, Tensor) else frames.whole(region.execution.slice_bytes)
        if query.numel() == 0:
            return _nothing(query, key_value)
        earlier = _tokens(key_value)
        answers = []
        for frame, queries in zip(region.box.time, _tokens(query).contiguous().split(1, dim=1), strict=True):
            key, value = earlier[:, : frame + 1].flatten(1, 2)[:, None].chunk(2, dim=3)
            answers.append(attend(queries, key, value, region.execution.slice_bytes))
        return channels_first(torch.cat(answers, dim=1).unflatten(2, query.shape[3:]))


def _tokens(x: Tensor) -> Tensor:
    """[B, C, T, H, W] as [B, T, pixels, C]."""
    return channels_last(x).flatten(2, 3)


def _nothing(query: Tensor, key_value: Tensor) -> Tensor:
    """The answer to no queries. Its backward pass must still reach the exchange."""
    return query + key_value.sum()


def attend(queries: Tensor, key: Tensor, value: Tensor, slice_bytes: int) -> Tensor:
    """Attention on [B, heads, tokens, C], a few heads or a block of queries at a time."""
    stores_scores = _stores_scores(queries, key, value)
    run = F.scaled_dot_product_attention
    if stores_scores and torch.is_grad_enabled():  # the graph would keep every block's
        run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    # The bytes for each query: its scores in float32, before and after the softmax, or else its answer.
    width = 8 * key.shape[2] if stores_scores else queries.shape[3] * queries.itemsize
    if heads := slice_bytes // (width * len(key) * queries.shape[2]):  # which reads no key twice
        groups = zip(*(x.split(heads, dim=1) for x in (queries, key, value)), strict=True)
        answers = [run(*group) for group in groups]
        return answers[0] if len(answers) == 1 else torch.cat(answers, dim=1)
    blocks = queries.split(max(1, slice_bytes // (width * key.shape[:2].numel())), dim=2)
    return torch.cat([run(block, key, value) for block in blocks], dim=2)


def _stores_scores(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether PyTorch lacks a fused kernel for these, and so writes out the score of every pair."""
    if not query.is_cuda:
        return not query.is_cpu
    return not can_use_efficient_attention(SDPAParams(query, key, value, None, 0.0, False, False))
