"""Between the two sizes of a model whose decoder upscales. Videos are `[..., C, T, H, W]` in [-1, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.data.video.alpha import RGB, RGBA


def shrink(video: Tensor, factor: int) -> Tensor:
    """The mean of each square of `factor` pixels a side, or of what an edge leaves of it.

    As in reading, a colour counts by its alpha, and one that is wholly hidden becomes black.
    """
    if factor == 1:
        return video

    def means(x: Tensor) -> Tensor:
        return F.avg_pool2d(x.flatten(0, -3), factor, ceil_mode=True).unflatten(0, x.shape[:-2])

    if video.shape[-4] != RGBA:
        return means(video)
    colours, alpha = ((video + 1) / 2).split(RGB, dim=-4)
    coverage = means(alpha)
    visible = means(colours * alpha) / coverage.where(coverage > 0, 1)
    return 2 * torch.cat([visible, coverage], dim=-4) - 1


def enlarge(video: Tensor, factor: int) -> Tensor:
    """Each pixel as a square of `factor` pixels a side."""
    return video if factor == 1 else video.repeat_interleave(factor, -2).repeat_interleave(factor, -1)
