"""What the weight adapters of HunyuanVideo 1 and SeedVR2 share."""

from typing import ClassVar

from sgm.inference.latent_scale import LatentScale
from sgm.io.tensor_files import Tensors
from vae_modules.weights.family import Family, Inference, Params
from vae_modules.weights.image_vae import doubt_of_groups, infer_networks
from vae_modules.weights.options import require

_LATENT_CHANNELS = 16


class CausalVae(Family):
    scaling_factor: ClassVar[float]  # of the published model

    def infer_levels(self, tensors: Tensors, **shown: int) -> Inference | None:
        """Infer from tensors named as the image VAE's, with the params that are `shown` otherwise."""
        if (networks := infer_networks(tensors, ndim=5)) is None:
            return None
        encoder, decoder = ({k: v for k, v in each.items() if k != "quant_conv"} | shown for each in networks)
        is_published = encoder["latent_channels"] == _LATENT_CHANNELS
        return encoder, decoder, LatentScale(self.scaling_factor) if is_published else LatentScale.unknown()

    def assumptions(self, encoder: Params, decoder: Params) -> str | None:
        return doubt_of_groups(encoder, decoder)

    def check_file(self, encoder: Params, decoder: Params, tensors: Tensors) -> None:
        require(encoder, mid_attention=True)  # ComfyUI would build it, whatever the file holds
        stated = ["norm_groups"] if self.assumptions(encoder, decoder) else []
        self.require_shown(encoder, decoder, self.infer(tensors), stated)
