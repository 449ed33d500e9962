"""The VAE of HunyuanVideo 1.5, with diffusers' module names."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.layers import Conv, Head, Network, ResidualBlock, RMSNorm, Series, Stage
from sgm.layers.attention import CausalAttention
from sgm.layers.blocks import Middle
from sgm.layers.network import stages_in
from sgm.layers.patches import AverageDown, RepeatUp, Shuffle, ToPatches
from sgm.parallel import Region

_ORDER = "thwc"


def _conv(in_channels: int, channels: int) -> Conv:
    return Conv(in_channels, channels, 3, fill="first", border="replicate")


def _blocks(in_channels: int, channels: int, count: int) -> nn.ModuleList:
    return nn.ModuleList(
        ResidualBlock(
            RMSNorm(width),
            _conv(width, channels),
            RMSNorm(channels),
            _conv(channels, channels),
            None if width == channels else Conv(width, channels, 1),
        )
        for width in [in_channels] + [channels] * (count - 1)
    )


class Attention(Stage):
    """Single-head self-attention over a pixel's own frame and all earlier ones, added to its input."""

    scratch = 10

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.out_channels = channels
        self.norm = RMSNorm(channels)
        self.attend = CausalAttention(channels)
        self.to_q, self.to_k, self.to_v, self.proj_out = (Conv(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor, region: Region) -> Tensor:
        normed = self.norm(x, region)
        key_value = torch.cat([self.to_k(normed, region), self.to_v(normed, region)], dim=1)
        return self.proj_out(self.attend(self.to_q(normed, region), key_value, region), region, add_to=x)


def _downsampler(in_channels: int, channels: int, time: int) -> Series:
    conv = _conv(in_channels, channels // (4 * time))
    shortcut = AverageDown(channels, time, 2, _ORDER, "alone")
    return Series(conv, ToPatches(conv.out_channels, time, 2), shortcut=shortcut)


def _upsampler(in_channels: int, channels: int, time: int) -> Series:
    shortcut = RepeatUp(in_channels, channels, time, 2, _ORDER, first_alone=True)
    return Series(_conv(in_channels, 4 * time * channels), Shuffle(channels, time, _ORDER), shortcut=shortcut)


class _HunyuanNetwork(Network):
    """The arguments that the encoder and the decoder share. The defaults are HunyuanVideo 1.5's.

    Args:
        block_out_channels: Each level's width, finest first. Each step halves the height and width.
        layers_per_block: Residual blocks in each level. The decoder has one more.
        latent_channels: The latent's channels.
        temporal_compression: Video frames for each latent frame. The coarsest steps halve time.
        match_channels: Change the width in each step between levels, and not in the block after it.
        image_channels: The video's channels.
    """

    def __init__(
        self,
        *,
        block_out_channels: Sequence[int] = (128, 256, 512, 1024, 1024),
        layers_per_block: int = 2,
        latent_channels: int = 32,
        temporal_compression: int = 4,
        match_channels: bool = True,
        image_channels: int = 3,
    ) -> None:
        super().__init__()
        if not block_out_channels or min(layers_per_block, latent_channels, *block_out_channels) < 1:
            raise UserError("block_out_channels, layers_per_block and latent_channels must be positive.")
        steps = len(block_out_channels) - 1
        if temporal_compression not in (factors := [2**count for count in range(steps + 1)]):
            raise UserError(
                f"temporal_compression is {temporal_compression}, but with {steps + 1} levels in "
                f"block_out_channels it can only be one of {factors}."
            )
        halvings = factors.index(temporal_compression)
        self.build(list(block_out_channels), [1] * (steps - halvings) + [2] * halvings)

    def build(self, widths: list[int], time_steps: list[int]) -> None:
        raise NotImplementedError

    def check_multiple(self, larger: int, smaller: int) -> None:
        if larger % smaller:
            raise UserError(
                f"A shortcut cannot join {larger} channels and {smaller}. Give block_out_channels and "
                "latent_channels whose ratios are whole, such as powers of two."
            )


class HunyuanEncoder(_HunyuanNetwork):
    """The encoder: videos `[B, 3, T, H, W]` to moments `[B, 2 * latent_channels, t, h, w]`."""

    def build(self, widths: list[int], time_steps: list[int]) -> None:
        params = self.params
        self.in_channels, self.out_channels = params["image_channels"], 2 * params["latent_channels"]
        self.conv_in = _conv(self.in_channels, widths[0])
        self.down_blocks = nn.ModuleList()
        before = widths[0]
        for width, following, time in zip(widths, [*widths[1:], 0], [*time_steps, 0], strict=True):
            level = nn.ModuleDict({"resnets": _blocks(before, width, params["layers_per_block"])})
            before = following if params["match_channels"] else width
            if time:
                self.check_multiple(4 * width, before)
                self.check_multiple(before, 4 * time)
                level["downsampler"] = _downsampler(width, before, time)
            self.down_blocks.append(level)
        self.mid_block = Middle(_blocks(widths[-1], widths[-1], 2), Attention(widths[-1]))
        self.check_multiple(widths[-1], self.out_channels)
        self.norm_out = RMSNorm(widths[-1])
        self.conv_out = _conv(widths[-1], self.out_channels)
        self.average_out = AverageDown(self.out_channels, 1, 1, _ORDER, "alone")

    def stages(self) -> list[Stage]:
        head = Series(Head(self.norm_out, self.conv_out), shortcut=self.average_out)
        return stages_in(self.conv_in, self.down_blocks, self.mid_block, head)


class HunyuanDecoder(_HunyuanNetwork):
    """The decoder: latents `[B, latent_channels, t, h, w]` to videos `[B, 3, T, H, W]`."""

    def build(self, widths: list[int], time_steps: list[int]) -> None:
        params = self.params
        widths = widths[::-1]
        self.in_channels, self.out_channels = params["latent_channels"], params["image_channels"]
        self.check_multiple(widths[0], self.in_channels)
        self.conv_in = _conv(self.in_channels, widths[0])
        self.repeat_in = RepeatUp(self.in_channels, widths[0], 1, 1, _ORDER)
        self.mid_block = Middle(_blocks(widths[0], widths[0], 2), Attention(widths[0]))
        self.up_blocks = nn.ModuleList()
        before = widths[0]
        for width, following, time in zip(widths, [*widths[1:], 0], [*time_steps[::-1], 0], strict=True):
            level = nn.ModuleDict({"resnets": _blocks(before, width, params["layers_per_block"] + 1)})
            before = following if params["match_channels"] else width
            if time:
                self.check_multiple(4 * before, width)
                level["upsampler"] = _upsampler(width, before, time)
            self.up_blocks.append(level)
        self.norm_out = RMSNorm(widths[-1])
        self.conv_out = _conv(widths[-1], self.out_channels)

    def stages(self) -> list[Stage]:
        start = Series(self.conv_in, shortcut=self.repeat_in)
        return stages_in(start, self.mid_block, self.up_blocks, Head(self.norm_out, self.conv_out))
