"""The VAEs of Wan 2.1, Wan 2.2, Qwen-Image and Qwen-Image 2.1, with diffusers' module names."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.kernels.deferred import Deferred, evaluate
from sgm.layers import Chain, Conv, Head, Network, ResidualBlock, RMSNorm, Stage
from sgm.layers.attention import attend_frames
from sgm.layers.blocks import Middle
from sgm.layers.network import stages_in
from sgm.layers.patches import AverageDown, FromPatches, RepeatUp, StillAverageDown, StillRepeatUp, ToPatches
from sgm.layers.resample import (
    cells_for,
    convolve_to_cells,
    copy_first_frame,
    upsample_convolve,
    without_first_frame,
)
from sgm.parallel import Region
from sgm.volumes.spill import Activation
from sgm.volumes.volume import as_volume

_PATCH_ORDER = "ctwh"  # columns before rows
_SHORTCUT_ORDER = "cthw"


def _conv(in_channels: int, channels: int, size: int, stills: bool) -> Conv:
    return Conv(in_channels, channels, (size, size) if stills else size)


def _blocks(in_channels: int, channels: int, count: int, stills: bool) -> list[ResidualBlock]:
    return [
        ResidualBlock(
            RMSNorm(width),
            _conv(width, channels, 3, stills),
            RMSNorm(channels),
            _conv(channels, channels, 3, stills),
            None if width == channels else _conv(width, channels, 1, stills),
        )
        for width in [in_channels] + [channels] * (count - 1)
    ]


class Attention(Stage):
    """Single-head self-attention within each frame, added to its input."""

    scratch = 10

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.out_channels = channels
        self.norm = RMSNorm(channels, axes=2)
        self.to_qkv = Conv(channels, 3 * channels, (1, 1))
        self.proj = Conv(channels, channels, (1, 1))

    def forward(self, x: Tensor, region: Region) -> Tensor:
        projected = self.to_qkv(self.norm.deferred(x, region, silu=False), region)
        query, key_value = projected.split([self.out_channels, 2 * self.out_channels], dim=1)
        return self.proj(attend_frames(query, key_value, region), region, add_to=x)


def _middle(channels: int, stills: bool) -> Middle:
    return Middle(_blocks(channels, channels, 2, stills), Attention(channels))


class IdleConv(nn.Module):
    """A convolution in time that no still reaches. Files must have it, so it is kept, in buffers."""

    spills = True

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(channels, in_channels, 1, 1))
        self.register_buffer("bias", torch.zeros(channels))


class Downsample(Stage):
    """Halves the height and width, and then time if asked. Frame 0 bypasses the convolution in time."""

    scratch = 3
    spills = True
    adds_shortcut = True

    def __init__(self, channels: int, time: int, stills: bool = False) -> None:
        super().__init__()
        self.out_channels = channels
        self.zoom = (1 if stills else 1 / time, 1 / 2)
        self.resample = nn.ModuleDict(
            {"1": Conv(channels, channels, (3, 3), stride=(1, 2, 2), padding=(0, 1))}
        )
        self.time_conv: Conv | IdleConv | None = None
        if time == 2 and stills:
            self.time_conv = IdleConv(channels, channels)
        elif time == 2:
            self.time_conv = Conv(channels, channels, (3, 1, 1), stride=(2, 1, 1))

    def forward(self, x: Activation, region: Region, shortcut: Tensor | Deferred | None = None) -> Activation:
        added = None if shortcut is None else evaluate(shortcut, region.execution)
        if not isinstance(self.time_conv, Conv):
            return self.resample["1"](x, region, add_to=added)
        halved = self.resample["1"](x, region)
        first = halved
        if added is not None and region.first:  # before the sum overwrites it
            first = halved[:, :, :1] + added[:, :, :1]
        y = self.time_conv(halved, region.zoomed((1, 1 / 2)), add_to=added)
        copy_first_frame(first, y, region)
        return y


class Upsample(Stage):
    """Doubles time if asked, then the height and width. The convolution in time never sees frame 0."""

    spills = True
    adds_shortcut = True

    def __init__(self, in_channels: int, channels: int, time: int, stills: bool = False) -> None:
        super().__init__()
        self.out_channels = channels
        self.zoom = (1 if stills else time, 2)
        self.scratch = 2.05 + in_channels / channels / 4
        self.resample = nn.ModuleDict({"1": Conv(in_channels, channels, (3, 3))})
        self.time_conv: Conv | IdleConv | None = None
        if time == 2 and stills:
            self.time_conv = IdleConv(in_channels, 2 * in_channels)
        elif time == 2:
            self.time_conv = Conv(in_channels, 2 * in_channels, (3, 1, 1))

    def forward(self, x: Activation, region: Region, shortcut: Tensor | Deferred | None = None) -> Activation:
        if isinstance(self.time_conv, Conv):
            x = self._double_time(x, self.time_conv, region)
            region = region.zoomed((2, 1))
        added = None if shortcut is None else as_volume(shortcut)
        return upsample_convolve(x, cast(Conv, self.resample["1"]), region, shortcut=added)

    @staticmethod
    def _double_time(x: Activation, conv: Conv, region: Region) -> Activation:
        pairs = cells_for(x, conv.out_channels, region, 2, 1, (2, 1, 1))
        y = convolve_to_cells(without_first_frame(x, region), conv, conv.weight, conv.bias, region, pairs)
        copy_first_frame(x, y, region)
        return y


class Level(Chain):
    """Residual blocks at one resolution. `parts` adds a resampler and a shortcut under diffusers' names."""

    def __init__(self, blocks: list[ResidualBlock], **parts: nn.Module | None) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(blocks)
        for name, part in parts.items():
            self.register_module(name, part)
        self.out_channels = self.stages()[-1].out_channels

    def stages(self) -> list[Stage]:
        return stages_in(*(child for child in self.children() if child is not self.bypass))


def _down_shortcut(in_channels: int, channels: int, time: int | None, stills: bool) -> Stage:
    if stills and time == 2:
        return StillAverageDown(in_channels, channels, time, 2)
    return AverageDown(channels, time or 1, 2 if time else 1, _SHORTCUT_ORDER, "zeros")


def _up_shortcut(in_channels: int, channels: int, time: int, stills: bool) -> Stage:
    if stills and time == 2 and channels % in_channels:  # otherwise a cell's frames are alike
        return StillRepeatUp(in_channels, channels, time, 2)
    return RepeatUp(in_channels, channels, 1 if stills else time, 2, _SHORTCUT_ORDER)


class _WanNetwork(Network):
    """The arguments that the encoder and the decoder share. The defaults are Wan 2.1's.

    Args:
        base_dim: The base number of channels.
        z_dim: The latent's channels.
        dim_mult: Each level's width in units of `base_dim`, finest first. Each step halves height and width.
        num_res_blocks: Residual blocks in each level. The decoder has one more.
        temporal_downsample: For each step between levels, finest first, whether it also halves time.
        is_residual: Add Wan 2.2's shortcut around each level.
        patch_size: The side of the pixel squares that are folded into the channels. Wan 2.2 has 2.
        image_channels: The video's channels.
    """

    stills = False
    """Whether its kernels are 2-D, and it treats every frame as Wan treats frame 0."""

    def __init__(
        self,
        *,
        base_dim: int = 96,
        z_dim: int = 16,
        dim_mult: Sequence[int] = (1, 2, 4, 4),
        num_res_blocks: int = 2,
        temporal_downsample: Sequence[bool] = (False, True, True),
        is_residual: bool = False,
        patch_size: int = 1,
        image_channels: int = 3,
    ) -> None:
        super().__init__()
        if len(temporal_downsample) != len(dim_mult) - 1:
            raise UserError(
                f"temporal_downsample has {len(temporal_downsample)} entries, but the {len(dim_mult)} levels "
                f"of dim_mult have {len(dim_mult) - 1} steps between them. Give one for each step."
            )
        if min(base_dim, z_dim, num_res_blocks, patch_size, *dim_mult) < 1:
            raise UserError("base_dim, z_dim, dim_mult, num_res_blocks and patch_size must be positive.")
        self.build(
            widths=[base_dim * multiple for multiple in dim_mult],
            time_steps=[2 if halves else 1 for halves in temporal_downsample],
        )

    def build(self, widths: list[int], time_steps: list[int]) -> None:
        raise NotImplementedError


class WanEncoder(_WanNetwork):
    """Wan's encoder: videos `[B, 3, T, H, W]` to moments `[B, 2 * z_dim, t, h, w]`."""

    def build(self, widths: list[int], time_steps: list[int]) -> None:
        params, stills = self.params, self.stills
        self.in_channels, self.out_channels = params["image_channels"], 2 * params["z_dim"]
        self.to_patches = ToPatches(self.in_channels, 1, params["patch_size"], _PATCH_ORDER)
        self.conv_in = _conv(self.to_patches.out_channels, params["base_dim"], 3, stills)
        self.down_blocks = nn.ModuleList()
        inputs = [params["base_dim"], *widths[:-1]]
        for before, width, time in zip(inputs, widths, [*time_steps, None], strict=True):
            blocks = _blocks(before, width, params["num_res_blocks"], stills)
            step = Downsample(width, time, stills) if time else None
            if params["is_residual"]:
                shortcut = _down_shortcut(before, width, time, stills)
                self.down_blocks.append(Level(blocks, downsampler=step, shortcut=shortcut))
            else:
                self.down_blocks.extend(stages_in(*blocks, step))
        self.mid_block = _middle(widths[-1], stills)
        self.norm_out = RMSNorm(widths[-1])
        self.conv_out = _conv(widths[-1], self.out_channels, 3, stills)
        self.quant_conv = _conv(self.out_channels, self.out_channels, 1, stills)

    def stages(self) -> list[Stage]:
        body = stages_in(self.down_blocks, self.mid_block)
        return [self.to_patches, self.conv_in, *body, Head(self.norm_out, self.conv_out), self.quant_conv]


class QwenImageEncoder(WanEncoder):
    """Qwen-Image's encoder, which is Wan 2.1's. The class only tells which family a model is of."""

    is_for_images = True


class WanDecoder(_WanNetwork):
    """Wan's decoder: latents `[B, z_dim, t, h, w]` to videos `[B, 3, T, H, W]`."""

    clamps = True

    def build(self, widths: list[int], time_steps: list[int]) -> None:
        params, stills = self.params, self.stills
        self.in_channels, self.out_channels = params["z_dim"], params["image_channels"]
        self.post_quant_conv = _conv(self.in_channels, self.in_channels, 1, stills)
        self.conv_in = _conv(self.in_channels, widths[-1], 3, stills)
        self.mid_block = _middle(widths[-1], stills)
        self.up_blocks = nn.ModuleList()
        before = widths[-1]
        for width, time in zip(widths[::-1], [*time_steps[::-1], None], strict=True):
            blocks = _blocks(before, width, params["num_res_blocks"] + 1, stills)
            if not time:
                level = Level(blocks)
            elif params["is_residual"]:
                level = Level(
                    blocks,
                    upsampler=Upsample(width, width, time, stills),
                    shortcut=_up_shortcut(before, width, time, stills),
                )
            else:
                level = Level(blocks, upsamplers=nn.ModuleList([Upsample(width, width // 2, time, stills)]))
            self.up_blocks.append(level)
            before = level.out_channels
        self.from_patches = FromPatches(self.out_channels, 1, params["patch_size"], _PATCH_ORDER)
        self.norm_out = RMSNorm(widths[0])
        self.conv_out = _conv(widths[0], self.from_patches.in_channels, 3, stills)

    def stages(self) -> list[Stage]:
        body = stages_in(self.mid_block, self.up_blocks)
        return [
            self.post_quant_conv,
            self.conv_in,
            *body,
            Head(self.norm_out, self.conv_out),
            self.from_patches,
        ]


class QwenImage21Encoder(WanEncoder):
    """Qwen-Image 2.1's encoder: Wan's for stills. `temporal_downsample` only shapes its shortcuts."""

    stills = True


class QwenImage21Decoder(WanDecoder):
    """Qwen-Image 2.1's decoder: Wan's for stills. `temporal_downsample` only shapes its shortcuts."""

    stills = True
