"""A compact VAE for small budgets, and a fast decoder to distil from any other.

Pixels are folded into patches, and every layer runs at the latent's resolution, mostly as matrix products.
There are no norms: with ReLU alone, what a network learns of an edge holds at every contrast.
"""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.layers import Conv, Network, Stage
from sgm.layers.network import stages_in
from sgm.layers.patches import FromPatches, ToPatches
from sgm.parallel import Region
from vae_modules.regularizers import INITIAL_LOG_VARIANCE

_LAST_GAIN = 0.1  # of a branch's last layer, so that an untrained network is nearly linear


def _conv(in_channels: int, out_channels: int, kernel: int | Sequence[int] = 1, gain: float = 1.0) -> Conv:
    conv = Conv(in_channels, out_channels, kernel, fill="first")
    weight, bias = conv.parameters()
    nn.init.normal_(weight, std=gain / math.sqrt(weight[0].numel()))
    nn.init.zeros_(bias)
    return conv


class Block(Stage):
    """Two residual branches: a narrow 3x3 convolution among neighbours, then an MLP at each position."""

    scratch = 5

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.out_channels = channels
        narrow = math.ceil(channels / 4)
        wide = 3 * channels // 2
        self.squeeze = _conv(channels, narrow)
        self.mix = _conv(narrow, 2 * narrow, (3, 3))
        self.expand = _conv(2 * narrow, channels, gain=_LAST_GAIN)
        self.fc1 = _conv(channels, wide)
        self.fc2 = _conv(wide, channels, gain=_LAST_GAIN)

    def forward(self, x: Tensor, region: Region) -> Tensor:
        x = x + self.expand(F.relu(self.mix(self.squeeze(x, region), region)), region)
        return x + self.fc2(F.relu(self.fc1(x, region)), region)


class _CompactNetwork(Network):
    """The arguments that the encoder and the decoder share.

    Args:
        ch: The channels at each latent position.
        num_res_blocks: The number of blocks.
        z_channels: The latent's channels.
        patch_size: The `(frames, pixels)` that one latent position stands for.
        image_channels: The video's channels.
    """

    def __init__(
        self,
        *,
        ch: int = 128,
        num_res_blocks: int = 3,
        z_channels: int = 16,
        patch_size: Sequence[int] = (4, 8),
        image_channels: int = 3,
    ) -> None:
        super().__init__()
        if len(patch_size) != 2 or min(ch, num_res_blocks, z_channels, image_channels, *patch_size) < 1:
            raise UserError(
                "ch, num_res_blocks, z_channels, image_channels and patch_size ([frames, pixels]) must be "
                "positive."
            )
        self.blocks = nn.ModuleList(Block(ch) for _ in range(num_res_blocks))
        self.build(ch, z_channels, image_channels, (patch_size[0], patch_size[1]))

    def build(self, ch: int, z_channels: int, image_channels: int, patch: tuple[int, int]) -> None:
        raise NotImplementedError


class CompactEncoder(_CompactNetwork):
    """The encoder: videos `[B, 3, T, H, W]` to moments `[B, 2 * z_channels, t, h, w]`."""

    def build(self, ch: int, z_channels: int, image_channels: int, patch: tuple[int, int]) -> None:
        self.in_channels, self.out_channels = image_channels, 2 * z_channels
        self.to_patches = ToPatches(image_channels, *patch)
        self.conv_in = _conv(self.to_patches.out_channels, ch)
        self.conv_out = _conv(ch, self.out_channels)
        weight, bias = self.conv_out.parameters()
        nn.init.zeros_(weight[z_channels:])
        nn.init.constant_(bias[z_channels:], INITIAL_LOG_VARIANCE)

    def stages(self) -> list[Stage]:
        return stages_in(self.to_patches, self.conv_in, self.blocks, self.conv_out)


class CompactDecoder(_CompactNetwork):
    """The decoder: latents `[B, z_channels, t, h, w]` to videos `[B, 3, T, H, W]`."""

    def build(self, ch: int, z_channels: int, image_channels: int, patch: tuple[int, int]) -> None:
        self.in_channels, self.out_channels = z_channels, image_channels
        self.from_patches = FromPatches(image_channels, *patch)
        # It also sees the latent before, unless each frame has a latent of its own.
        self.conv_in = _conv(z_channels, ch, (min(patch[0], 2), 3, 3))
        self.conv_out = _conv(ch, self.from_patches.in_channels, gain=_LAST_GAIN)

    def stages(self) -> list[Stage]:
        return stages_in(self.conv_in, self.blocks, self.conv_out, self.from_patches)
