"""What a student learns from in a distillation."""

import torch

from sgm.inference.autoencoder import Autoencoder
from sgm.training.precision import MixedPrecision


@torch.no_grad()
def teacher_pictures(
    teacher: Autoencoder, latent: torch.Tensor, clips: torch.Tensor, precision: MixedPrecision
) -> torch.Tensor:
    """What `teacher` decodes the `latent` `[B, C, t, h, w]` of `clips` to, in their shape and type."""
    frames, height, width = clips.shape[2:]
    with precision.autocast():
        return teacher.decode(latent.detach())[:, :, :frames, :height, :width].to(clips.dtype)
