"""The VAEs of LTX-Video and LTX-2, with diffusers' module names."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.layers import Conv, Head, Network, ResidualBlock, Series, Stage
from sgm.layers.conditioning import NoiseInjection, TimestepEmbedding
from sgm.layers.network import stages_in
from sgm.layers.norm import LayerNorm, PixelNorm
from sgm.layers.patches import AverageDown, FromPatches, RepeatUp, ToPatches
from sgm.parallel import Region
from sgm.parallel.exchange import Border
from sgm.volumes.spill import Activation

CELLS = {"spatial": (1, 2), "temporal": (2, 1), "spatiotemporal": (2, 2)}
"""The frames and pixels that each kind of step between levels folds into the channels."""

_PATCH_ORDER = "ctwh"  # columns before rows
_STEP_ORDER = "cthw"


class Weight(nn.Module):
    """A parameter that several stages can share."""

    spills = True

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(value)


def _table(rows: int, channels: int) -> Weight:
    return Weight(torch.randn(rows, channels) / channels**0.5)


class Projection(Stage):
    """The shortcut of a block that changes the width: a layer norm, then a linear map."""

    spills = True

    def __init__(self, in_channels: int, channels: int, eps: float) -> None:
        super().__init__()
        self.out_channels = channels
        self.norm = LayerNorm(in_channels, eps)
        self.conv = Conv(in_channels, channels, 1)

    def forward(self, x: Activation, region: Region) -> Activation:
        return self.conv(self.norm.deferred(x, region, silu=False), region)


class Block(ResidualBlock):
    """A residual block that may add noise after each convolution, and take each norm's shift and scale."""

    spills = True

    def __init__(self, conv1: Conv, conv2: Conv, eps: float, *, noisy: bool, timed: bool) -> None:
        width, channels = conv1.in_channels, conv2.out_channels
        shortcut = None if width == channels else Projection(width, channels, eps)
        super().__init__(PixelNorm(width), conv1, PixelNorm(channels), conv2, shortcut)
        self.noise = nn.ModuleList([NoiseInjection(channels), NoiseInjection(channels)] if noisy else [])
        self.scale_shift_table = _table(4, channels) if timed else None
        if noisy:
            self.scratch += 1

    def forward(self, x: Activation, region: Region, *condition: Tensor) -> Activation:
        middle = self.conv1.output_region(region)
        y = self.conv1(self.norm1.activated(x, region, *condition[:2]), region)
        y = self.noise[0](y, middle) if self.noise else y
        y = self.conv2(self.norm2.activated(y, middle, *condition[2:]), middle, add_to=self.skip(x, region))
        return self.noise[1](y, self.output_region(region)) if self.noise else y


class TimestepModulation(Stage):
    """Gives `stage` the rows of `table`, plus the timestep's embedding, as its norms' shifts and scales."""

    spills = True

    def __init__(self, stage: Stage, table: Weight, embedder: nn.Module, multiplier: Weight) -> None:
        super().__init__()
        self.stage = stage
        self.table = table
        self.embedder = embedder
        self.multiplier = multiplier
        self.out_channels = stage.out_channels
        self.lag = stage.lag
        self.scratch = stage.scratch

    def forward(self, x: Activation, region: Region) -> Activation:
        rows = self.embedder(region, self.multiplier.weight).unflatten(1, self.table.weight.shape)
        return self.stage(x, region, *(rows + self.table.weight).unbind(1))


class SharedVariance(Stage):
    """Repeats the last channel, which is the log-variance of every latent channel."""

    def __init__(self, latent_channels: int) -> None:
        super().__init__()
        self.out_channels = 2 * latent_channels

    def forward(self, x: Tensor, region: Region) -> Tensor:
        return torch.cat([x[:, :-1], x[:, -1:].expand_as(x[:, :-1])], dim=1)


class _LTXNetwork(Network):
    """What the encoder and the decoder share. Their lists have an entry for each level, finest first."""

    def check_levels(self, kinds: Sequence[str], **lengths: int) -> None:
        """Check that each named list of the params is as long as `steps`, plus so many entries."""
        params = self.params
        if unknown := [kind for kind in params["steps"] if kind not in kinds]:
            raise UserError(f"steps has {unknown[0]!r}. Choose from: {', '.join(kinds)}.")
        for name, more in lengths.items():
            if len(params[name]) != (wanted := len(params["steps"]) + more):
                raise UserError(f"{name} has {len(params[name])} entries, but these steps need {wanted}.")
        if min(params["latent_channels"], params["patch_size"], *params["widths"], *params["depths"]) < 1:
            raise UserError("widths, depths, latent_channels and patch_size must be positive.")

    def conv(self, in_channels: int, channels: int, stride: int = 1) -> Conv:
        border = self.params["padding_mode"]
        causal = self.params.get("causal", True)
        return Conv(in_channels, channels, 3, stride, fill="first", border=border, causal=causal)

    def block(self, in_channels: int, channels: int, *, noisy: bool = False, timed: bool = False) -> Block:
        conv1 = self.conv(in_channels, channels)
        conv2 = self.conv(channels, channels)
        return Block(conv1, conv2, self.params["norm_eps"], noisy=noisy, timed=timed)

    def blocks(self, channels: int, count: int, *, noisy: bool = False, timed: bool = False) -> nn.ModuleList:
        return nn.ModuleList(self.block(channels, channels, noisy=noisy, timed=timed) for _ in range(count))


class LTXEncoder(_LTXNetwork):
    """LTX-Video's encoder: videos `[B, 3, T, H, W]` to moments `[B, 2 * latent_channels, t, h, w]`.

    The defaults are those of LTX-Video 0.9.5 and later, and of LTX-2.

    Args:
        widths, depths: The channels and the residual blocks of each level, and last of the middle.
        steps: What follows each level: a key of `CELLS`, "conv" for a convolution of stride 2, or "none".
        latent_channels: The latent's channels. One log-variance serves them all.
        patch_size: The side of the pixel squares that are folded into the channels.
        padding_mode: What lies beyond the picture's edges.
        norm_eps: Of the layer norm in a block that changes the width.
        image_channels: The video's channels.
    """

    def __init__(
        self,
        *,
        widths: Sequence[int] = (128, 256, 512, 1024, 2048),
        depths: Sequence[int] = (4, 6, 6, 2, 2),
        steps: Sequence[str] = ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
        latent_channels: int = 128,
        patch_size: int = 4,
        padding_mode: Border = "zeros",
        norm_eps: float = 1e-6,
        image_channels: int = 3,
    ) -> None:
        super().__init__()
        self.check_levels([*CELLS, "conv", "none"], widths=1, depths=1)
        self.in_channels, self.out_channels = image_channels, 2 * latent_channels
        self.to_patches = ToPatches(image_channels, 1, patch_size, _PATCH_ORDER)
        self.conv_in = self.conv(self.to_patches.out_channels, widths[0])
        self.down_blocks = nn.ModuleList()
        for width, following, depth, step in zip(widths, widths[1:], depths, steps, strict=False):
            level = nn.ModuleDict({"resnets": self.blocks(width, depth)})
            if step in CELLS:
                level["downsampler"] = self._downsampler(width, following, *CELLS[step])
            elif step == "conv":
                level["downsampler"] = self.conv(width, width, stride=2)
            if step not in CELLS and width != following:
                level["conv_out"] = self.block(width, following)
            self.down_blocks.append(level)
        self.mid_block = nn.ModuleDict({"resnets": self.blocks(widths[-1], depths[-1])})
        self.norm_out = PixelNorm(widths[-1])
        self.conv_out = self.conv(widths[-1], latent_channels + 1)
        self.shared_variance = SharedVariance(latent_channels)

    def _downsampler(self, in_channels: int, channels: int, time: int, space: int) -> Series:
        voxels = time * space**2
        if channels % voxels or in_channels * voxels % channels:
            raise UserError(
                f"A step that folds {voxels} voxels cannot go from {in_channels} to {channels} wide."
            )
        patches = ToPatches(channels // voxels, time, space, _STEP_ORDER)
        shortcut = AverageDown(channels, time, space, _STEP_ORDER, "first")
        return Series(self.conv(in_channels, channels // voxels), patches, shortcut=shortcut)

    def stages(self) -> list[Stage]:
        body = stages_in(self.down_blocks, self.mid_block)
        return [
            self.to_patches,
            self.conv_in,
            *body,
            Head(self.norm_out, self.conv_out),
            self.shared_variance,
        ]


class LTX2Encoder(LTXEncoder):
    """LTX-2's encoder, which is the same. The class only tells which family a model is of."""


class LTXDecoder(_LTXNetwork):
    """The decoder of both families: latents `[B, latent_channels, t, h, w]` to videos `[B, 3, T, H, W]`.

    The defaults are LTX-2's. Arguments that are not listed are as in `LTXEncoder`.

    Args:
        steps: What precedes each level: a key of `CELLS`, or "none".
        upsample_factor: By how much each step narrows the channels. A block before it does any rest.
        upsample_residual: Whether each step has a shortcut.
        inject_noise: Whether the blocks of each level, and last of the middle, add noise.
        timestep_conditioning: Whether a timestep modulates the norms.
        timestep: The timestep of a call that gives none. The default is that of Lightricks' pipelines.
        causal: If false, every convolution looks one frame ahead, and a stream runs late.
    """

    def __init__(
        self,
        *,
        widths: Sequence[int] = (128, 256, 512, 1024),
        depths: Sequence[int] = (5, 5, 5, 5),
        steps: Sequence[str] = ("spatiotemporal",) * 3,
        upsample_factor: Sequence[int] = (2, 2, 2),
        upsample_residual: Sequence[bool] = (True,) * 3,
        inject_noise: Sequence[bool] = (False,) * 4,
        timestep_conditioning: bool = False,
        timestep: float = 0.05,
        causal: bool = False,
        latent_channels: int = 128,
        patch_size: int = 4,
        padding_mode: Border = "reflect",
        norm_eps: float = 1e-6,
        image_channels: int = 3,
    ) -> None:
        super().__init__()
        self.check_levels(
            [*CELLS, "none"], widths=1, depths=1, upsample_factor=0, upsample_residual=0, inject_noise=1
        )
        self.in_channels, self.out_channels = latent_channels, image_channels
        self.conv_in = self.conv(latent_channels, widths[-1])
        self.mid_block = nn.ModuleDict(self._level_blocks(-1))
        self.up_blocks = nn.ModuleList(
            nn.ModuleDict(self._step(index) | self._level_blocks(index))
            for index in reversed(range(len(steps)))
        )
        self.from_patches = FromPatches(image_channels, 1, patch_size, _PATCH_ORDER)
        self.norm_out = PixelNorm(widths[0])
        self.conv_out = self.conv(widths[0], self.from_patches.in_channels)
        if timestep_conditioning:
            self.timestep = timestep
            self.timestep_scale_multiplier = Weight(torch.tensor(1000.0))
            self.time_embedder = TimestepEmbedding(2 * widths[0])
            self.scale_shift_table = _table(2, widths[0])

    def _level_blocks(self, index: int) -> dict[str, nn.Module]:
        width, depth, noisy = (self.params[name][index] for name in ("widths", "depths", "inject_noise"))
        timed = self.params["timestep_conditioning"]
        embedder = {"time_embedder": TimestepEmbedding(4 * width)} if timed else {}
        return {**embedder, "resnets": self.blocks(width, depth, noisy=noisy, timed=timed)}

    def _step(self, index: int) -> dict[str, nn.Module]:
        params = self.params
        width, before = params["widths"][index : index + 2]
        step = params["steps"][index]
        wide = width * params["upsample_factor"][index] if step in CELLS else width
        parts: dict[str, nn.Module] = {} if before == wide else {"conv_in": self.block(before, wide)}
        if step in CELLS:
            time, space = CELLS[step]
            patches = FromPatches(width, time, space, _STEP_ORDER)
            conv = self.conv(wide, patches.in_channels)
            shortcut = None
            if params["upsample_residual"][index]:
                if wide % (time * space**2) or patches.in_channels % wide:
                    raise UserError(f"A {step} step from {wide} to {width} wide cannot have a shortcut.")
                shortcut = RepeatUp(wide, width, time, space, _STEP_ORDER, tiled=True, lag=conv.lag)
            parts["upsampler"] = Series(conv, patches, shortcut=shortcut)
        return parts

    def stages(self) -> list[Stage]:
        levels = cast(list[Any], [self.mid_block, *self.up_blocks])
        head = Head(self.norm_out, self.conv_out)
        if not self.params["timestep_conditioning"]:
            return stages_in(self.conv_in, *levels, head, self.from_patches)
        timed = partial(TimestepModulation, multiplier=self.timestep_scale_multiplier)
        body = []
        for level in levels:
            body += stages_in(*(level[name] for name in ("conv_in", "upsampler") if name in level))
            body += [timed(block, block.scale_shift_table, level.time_embedder) for block in level.resnets]
        return [
            self.conv_in,
            *body,
            timed(head, self.scale_shift_table, self.time_embedder),
            self.from_patches,
        ]
