"""The VAE of HunyuanVideo 1, which FramePack and Kandinsky 5 use too.

Its group norms span the whole clip, so it cannot run in chunks.
"""

from torch import Tensor, nn

from sgm.layers import Conv, Stage
from sgm.layers.attention import CausalAttention
from sgm.layers.resample import upsample_convolve_causal
from sgm.parallel import Region
from sgm.parallel.windows import CLIP
from sgm.volumes.spill import Activation
from vae_modules.causal_vae import CausalNetwork
from vae_modules.image_vae import Attention, ImageDecoder, ImageEncoder


class ClipAttention(Attention):
    """Attention over a pixel's own frame and all earlier ones."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__(channels, groups, CLIP)
        self.causal = CausalAttention(channels)

    def attend(self, query: Tensor, key_value: Tensor, region: Region) -> Tensor:
        return self.causal(query, key_value, region)


class Upsample(Stage):
    """Doubles the height and width, repeats every frame but the first `time` times, and then convolves."""

    spills = True
    scratch = 2.05

    def __init__(self, conv: Conv, time: int) -> None:
        super().__init__()
        self.conv = conv
        self.out_channels = conv.out_channels
        self.time = time
        self.zoom = (time, 2)

    def forward(self, x: Activation, region: Region) -> Activation:
        return upsample_convolve_causal(x, self.conv, region, self.time)


class _Hunyuan1Network(CausalNetwork):
    border = "replicate"
    has_quant_convs = True
    norm_window = CLIP

    def attention(self, channels: int) -> Stage:
        return ClipAttention(channels, self.groups)


class Hunyuan1Encoder(_Hunyuan1Network, ImageEncoder):
    """The encoder: videos `[B, 3, T, H, W]` to moments `[B, 2 * latent_channels, t, h, w]`."""

    def downsampler(self, channels: int, time: int) -> nn.Module:
        conv = Conv(channels, channels, 3, (time, 2, 2), fill="first", border=self.border)
        return nn.ModuleDict({"conv": conv})


class Hunyuan1Decoder(_Hunyuan1Network, ImageDecoder):
    """The decoder: latents `[B, latent_channels, t, h, w]` to videos `[B, 3, T, H, W]`."""

    def time_stride(self, step: int) -> int:
        # The finest steps double time, where the encoder's coarsest halve it.
        return self.time_strides[-1 - step]

    def upsampler(self, channels: int, time: int) -> nn.Module:
        return Upsample(self.conv(channels, channels, 3), time)
