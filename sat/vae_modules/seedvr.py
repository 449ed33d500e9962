"""The VAE of SeedVR2, with its publisher's module names. Each frame has norms of its own, so it streams."""

from torch import Tensor, nn

from sgm.kernels.deferred import evaluate
from sgm.kernels.refine import to_cells
from sgm.layers import Conv, Stage
from sgm.layers.resample import interleave, refine
from sgm.parallel import Region
from sgm.volumes.spill import Activation
from vae_modules.causal_vae import CausalNetwork
from vae_modules.image_vae import ImageDecoder, ImageEncoder


class Shuffle(Stage):
    """Depth-to-space that doubles the height and width. Frame 0 keeps the first frame of its cell."""

    spills = True

    def __init__(self, channels: int, time: int) -> None:
        super().__init__()
        self.out_channels = channels
        self.time = time
        self.zoom = (time, 2)

    def forward(self, x: Activation, region: Region) -> Activation:
        if self.time == 1:
            return interleave(x, region, 1, 2, (1, 2, 2))

        def split(voxels: Tensor) -> Tensor:
            return to_cells(voxels, self.time, 2, "hwtc")

        def split_first(voxels: Tensor) -> Tensor:
            return split(voxels)[:, :, :, :, :1]

        shuffled = refine(x, region, self.time, 2, self.out_channels, split, split_first)
        return evaluate(shuffled, region.execution)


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
                "shuffle": Shuffle(channels, time),
                "conv": self.conv(channels, channels, 3),
            }
        )
