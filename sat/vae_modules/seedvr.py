"""The VAE of SeedVR2, with its publisher's module names. Each frame has norms of its own, so it streams."""

from torch import nn

from sgm.layers import Conv
from sgm.layers.patches import Shuffle
from vae_modules.causal_vae import CausalNetwork
from vae_modules.image_vae import ImageDecoder, ImageEncoder


class _SeedVRNetwork(CausalNetwork):
    border = "zeros"
    has_quant_convs = False


class SeedVREncoder(_SeedVRNetwork, ImageEncoder):
    """The encoder: videos `[B, 3, T, H, W]` to moments `[B, 2 * latent_channels, t, h, w]`."""

    def downsampler(self, channels: int, time: int) -> nn.Module:
        kernel = (1 if time == 1 else 3, 3, 3)
        conv = Conv(channels, channels, kernel, (time, 2, 2), fill="first", padding=(0, 1))
        return nn.ModuleDict({"conv": conv})


class SeedVRDecoder(_SeedVRNetwork, ImageDecoder):
    """The decoder: latents `[B, latent_channels, t, h, w]` to videos `[B, 3, T, H, W]`."""

    def upsampler(self, channels: int, time: int) -> nn.Module:
        return nn.ModuleDict(
            {
                "upscale_conv": self.conv(channels, 4 * time * channels, 1),
                "shuffle": Shuffle(channels, time, "hwtc"),
                "conv": self.conv(channels, channels, 3),
            }
        )
