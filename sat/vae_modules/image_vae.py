"""The image VAE of Stable Diffusion, SDXL, Flux and Flux.2, with diffusers' module names.

It takes videos, and handles each frame independently.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.kernels.deferred import channels_first, channels_last
from sgm.layers import Conv, GroupNorm, Head, Network, ResidualBlock, Stage
from sgm.layers.attention import attend_frames
from sgm.layers.blocks import Downsample, Middle, Upsample, announce_group_norms
from sgm.layers.network import stages_in
from sgm.parallel import Region
from sgm.parallel.windows import FRAME, NormWindow

STABLE_DIFFUSION_FACTOR = 0.18215


def asks_for_float32(config: Mapping[str, Any]) -> bool:
    """Whether an image VAE with this diffusers config, which may be empty, must not compute in float16.

    Stable Diffusion's configs and SDXL's are older than `force_upcast`, and only SDXL's pipelines apply its
    default. The scale tells the two apart.
    """
    scale = config.get("scaling_factor", STABLE_DIFFUSION_FACTOR)
    is_stable_diffusion = config.get("_class_name") == "AutoencoderKL" and scale == STABLE_DIFFUSION_FACTOR
    return bool(config.get("force_upcast", not is_stable_diffusion))


class Attention(Stage):
    """Single-head self-attention within each frame, added to its input."""

    scratch = 10

    def __init__(self, channels: int, groups: int, window: NormWindow = FRAME) -> None:
        super().__init__()
        self.out_channels = channels
        self.group_norm = GroupNorm(groups, channels, window=window)
        self.to_q, self.to_k, self.to_v = (nn.Linear(channels, channels) for _ in range(3))
        self.to_out = nn.ModuleList([nn.Linear(channels, channels)])

    def forward(self, x: Tensor, region: Region) -> Tensor:
        tokens = channels_last(self.group_norm(x, region))
        key_value = torch.cat([self.to_k(tokens), self.to_v(tokens)], dim=-1)
        attended = self.attend(channels_first(self.to_q(tokens)), channels_first(key_value), region)
        return x + channels_first(self.to_out[0](channels_last(attended)))

    def attend(self, query: Tensor, key_value: Tensor, region: Region) -> Tensor:
        return attend_frames(query, key_value, region)


class ImageNetwork(Network):
    """The arguments and layers that the encoder and the decoder share. The defaults are Stable Diffusion's.

    Args:
        block_out_channels: Each level's width, finest first. Each step halves the height and width.
        layers_per_block: Residual blocks in each level. The decoder has one more.
        latent_channels: The latent's channels.
        norm_groups: The groups of every group norm.
        image_channels: The image's channels.
        quant_conv: Add a 1x1 convolution next to the latent. Flux has none.
        mid_attention: Add self-attention to the middle block.
    """

    overflows_float16 = True  # SDXL's weights do, and only a source's config can say that these do not
    norm_window: ClassVar[NormWindow] = FRAME

    def __init__(
        self,
        *,
        block_out_channels: Sequence[int] = (128, 256, 512, 512),
        layers_per_block: int = 2,
        latent_channels: int = 4,
        norm_groups: int = 32,
        image_channels: int = 3,
        quant_conv: bool = True,
        mid_attention: bool = True,
    ) -> None:
        super().__init__()
        if not block_out_channels or min(layers_per_block, latent_channels, *block_out_channels) < 1:
            raise UserError("block_out_channels, layers_per_block and latent_channels must be positive.")
        self.groups = norm_groups
        self.build(list(block_out_channels))
        announce_group_norms(self.stages())

    def build(self, widths: list[int]) -> None:
        raise NotImplementedError

    def time_stride(self, step: int) -> int:
        """The compression in time between the levels `step` and `step + 1`, counted from the finest."""
        return 1

    def conv(self, in_channels: int, channels: int, size: int) -> Conv:
        return Conv(in_channels, channels, (size, size))

    def norm(self, channels: int) -> GroupNorm:
        return GroupNorm(self.groups, channels, window=self.norm_window)

    def attention(self, channels: int) -> Stage:
        return Attention(channels, self.groups)

    def blocks(self, in_channels: int, channels: int, count: int) -> nn.ModuleList:
        return nn.ModuleList(
            ResidualBlock(
                self.norm(width),
                self.conv(width, channels, 3),
                self.norm(channels),
                self.conv(channels, channels, 3),
                None if width == channels else self.conv(width, channels, 1),
            )
            for width in [in_channels] + [channels] * (count - 1)
        )

    def middle(self, channels: int) -> Middle:
        attention = self.attention(channels) if self.params["mid_attention"] else None
        return Middle(self.blocks(channels, channels, 2), attention)


class ImageEncoder(ImageNetwork):
    """The encoder: frames `[B, 3, T, H, W]` to moments `[B, 2 * latent_channels, T, h, w]`."""

    def build(self, widths: list[int]) -> None:
        params = self.params
        self.in_channels, self.out_channels = params["image_channels"], 2 * params["latent_channels"]
        self.conv_in = self.conv(self.in_channels, widths[0], 3)
        self.down_blocks = nn.ModuleList()
        for index, (before, width) in enumerate(pairwise([widths[0], *widths]), start=1):
            level = {"resnets": self.blocks(before, width, params["layers_per_block"])}
            if index < len(widths):
                level["downsamplers"] = nn.ModuleList([self.downsampler(width, self.time_stride(index - 1))])
            self.down_blocks.append(nn.ModuleDict(level))
        self.mid_block = self.middle(widths[-1])
        self.conv_norm_out = self.norm(widths[-1])
        self.conv_out = self.conv(widths[-1], self.out_channels, 3)
        self.quant_conv = self.conv(self.out_channels, self.out_channels, 1) if params["quant_conv"] else None

    def downsampler(self, channels: int, time: int) -> nn.Module:
        return Downsample(channels, time)

    def stages(self) -> list[Stage]:
        head = Head(self.conv_norm_out, self.conv_out)
        return stages_in(self.conv_in, self.down_blocks, self.mid_block, head, self.quant_conv)


class Flux2Encoder(ImageEncoder):
    """Flux.2's encoder, which is the same. The class only tells which family a model is of."""


class ImageDecoder(ImageNetwork):
    """The decoder: latents `[B, latent_channels, T, h, w]` to frames `[B, 3, T, H, W]`."""

    def build(self, widths: list[int]) -> None:
        params = self.params
        self.in_channels, self.out_channels = params["latent_channels"], params["image_channels"]
        self.post_quant_conv = (
            self.conv(self.in_channels, self.in_channels, 1) if params["quant_conv"] else None
        )
        self.conv_in = self.conv(self.in_channels, widths[-1], 3)
        self.mid_block = self.middle(widths[-1])
        self.up_blocks = nn.ModuleList()
        for index, (before, width) in enumerate(pairwise([widths[-1], *widths[::-1]]), start=1):
            level = {"resnets": self.blocks(before, width, params["layers_per_block"] + 1)}
            if index < len(widths):
                time = self.time_stride(len(widths) - 1 - index)
                level["upsamplers"] = nn.ModuleList([self.upsampler(width, time)])
            self.up_blocks.append(nn.ModuleDict(level))
        self.conv_norm_out = self.norm(widths[0])
        self.conv_out = self.conv(widths[0], self.out_channels, 3)

    def upsampler(self, channels: int, time: int) -> nn.Module:
        return Upsample(channels, time)

    def stages(self) -> list[Stage]:
        head = Head(self.conv_norm_out, self.conv_out)
        return stages_in(self.post_quant_conv, self.conv_in, self.mid_block, self.up_blocks, head)
