"""What ComfyUI's stock nodes pass between them as a latent. Its file format and our node both follow this."""

from dataclasses import dataclass, replace
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale


@dataclass(frozen=True)
class ComfyLatents:
    """A model's latents as VAE Encode gives them. Most are as the encoder gives them, since samplers scale.

    Attributes:
        scale: What ComfyUI applies within the VAE, or None.
        patch: The side of the patches that it then folds into the channels.
    """

    scale: LatentScale | None = None
    patch: int = 1

    @classmethod
    def of(cls, vae: Autoencoder) -> Self:
        """Raises `UserError` if ComfyUI normalises this model's latents, and its scale is unknown."""
        tools = vae.other_tools
        if tools.comfy_scale == "unknown" and vae.latent_scale == LatentScale():
            raise UserError(
                "This model has its diffusion model's scaled latents. ComfyUI's are without that scale, "
                "which the model's file does not state. Use the full-size VAE, or its student's run."
            )
        if tools.comfy_scale in ("none", "unknown"):
            return cls(patch=tools.comfy_patch)
        scale = vae.latent_scale
        scale.require_known("ComfyUI normalises this model's latents, and that")
        if tools.comfy_scale == "statistics":
            scale = replace(scale, scaling_factor=1.0)
        return cls(scale, tools.comfy_patch)

    def apply(self, z: Tensor) -> Tensor:
        """From the encoder's latent, `[B, C, t, h, w]`, to ComfyUI's."""
        return fold(self.scale.apply(z) if self.scale else z, self.patch)

    def remove(self, z: Tensor) -> Tensor:
        """Undo `apply`."""
        z = unfold(z, self.patch)
        return self.scale.remove(z) if self.scale else z


def fold(z: Tensor, patch: int) -> Tensor:
    """`[B, C, t, h, w]` to `[B, C * patch**2, t, h / patch, w / patch]`."""
    return F.pixel_unshuffle(z.transpose(1, 2), patch).transpose(1, 2) if patch > 1 else z


def unfold(z: Tensor, patch: int) -> Tensor:
    """Undo `fold`."""
    return F.pixel_shuffle(z.transpose(1, 2), patch).transpose(1, 2) if patch > 1 else z


def centre(length: int, multiple: int) -> slice:
    """The part of a side that VAE Encode keeps: the longest whole multiple, from its middle."""
    spare = length % multiple
    return slice(spare // 2, spare // 2 + length - spare)
