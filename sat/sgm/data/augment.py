"""Cheap changes to a clip that make a little footage look like more."""

from dataclasses import dataclass

import numpy as np
import torch

from sgm.data.video.pictures import to_tensor


@dataclass(frozen=True)
class Augmentation:
    """Each flip or reversal applies to half of the clips. All frames of a clip get the same change."""

    horizontal_flip: bool
    vertical_flip: bool
    reverse_time: bool
    shuffle_channels: bool
    jitter: float

    def __call__(self, pictures: list[np.ndarray], random: np.random.Generator) -> torch.Tensor:
        """Integer pictures `[H, W, 3]` to a changed clip `[3, T, H, W]` in [-1, 1]."""
        columns, rows, time = (
            -1 if enabled and random.random() < 0.5 else 1
            for enabled in (self.horizontal_flip, self.vertical_flip, self.reverse_time)
        )
        clip = to_tensor([picture[::rows, ::columns] for picture in pictures[::time]])
        if self.shuffle_channels:
            clip = clip[random.permutation(3).tolist()]
        if self.jitter:
            contrast, brightness = random.uniform(-self.jitter, self.jitter, 2)
            clip.mul_(1 + contrast).add_(brightness).clamp_(-1, 1)
        return clip
