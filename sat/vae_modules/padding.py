"""Growing a video to a size that a model takes, by repeating its last frame, row and column."""

import torch
from torch import Tensor

from sgm.parallel.region import Scale


def pad_sides(x: Tensor, scale: Scale) -> Tensor:
    for dim in (3, 4):
        x = _repeat_end(x, dim, -x.shape[dim] % scale.space)
    return x


def pad_video(x: Tensor, scale: Scale) -> Tensor:
    return pad_sides(_repeat_end(x, 2, -(x.shape[2] - 1) % scale.time), scale)


def _repeat_end(x: Tensor, dim: int, count: int) -> Tensor:
    return torch.cat([x] + [x.narrow(dim, -1, 1)] * count, dim) if count and x.numel() else x
