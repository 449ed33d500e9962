"""CogVideoX's causal 3-D VAE, with the module names of its SAT checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from torch import Tensor, nn

from sgm.errors import UserError
from sgm.kernels import backend_of
from sgm.kernels.deferred import Deferred
from sgm.layers import Conv, GroupNorm, Head, Network, ResidualBlock, Series, Stage
from sgm.layers.blocks import Downsample, Upsample, announce_group_norms
from sgm.layers.network import stages_in
from sgm.layers.norm import Norm, group_affine, modulated
from sgm.layers.patches import FromPatches, ToPatches
from sgm.layers.resample import repeat
from sgm.parallel import Grid, Region
from sgm.parallel.region import Scale
from sgm.parallel.windows import NormWindow
from sgm.volumes.spill import Activation
from vae_modules.regularizers import INITIAL_LOG_VARIANCE

_DIFFUSERS_WINDOW = 8


class ContextParallelCausalConv3d(Stage):
    """A causal 3-D convolution. It pads time by repeating frame 0, and space with zeros.

    Maps `[B, chan_in, T, H, W]` to `[B, chan_out, T, H, W]` at stride 1. `kernel_size` and `stride` are one
    number, or three for time, height and width. Called without a region, it takes `x` to be this rank's
    frames of a video that is split over the context-parallel group.
    """

    spills = True

    def __init__(
        self, chan_in: int, chan_out: int, kernel_size: int | Sequence[int], stride: int | Sequence[int] = 1
    ) -> None:
        super().__init__()
        self.conv = Conv(chan_in, chan_out, kernel_size, stride, fill="first")
        self.out_channels = chan_out
        self.zoom = self.conv.zoom

    def forward(
        self, x: Activation | Deferred, region: Region | None = None, *, add_to: Activation | None = None
    ) -> Activation:
        if region is None:
            assert isinstance(x, Tensor)
            return self.conv(x, Region.of_shards(x, Grid.for_plan(None))).contiguous()
        return self.conv(x, region, add_to=add_to)


class SpatialNorm(Norm):
    """A group norm, scaled and shifted by projections of the latent.

    A 1x1x1 convolution commutes with nearest-neighbour enlargement, so the projections run at the
    latent's size and fold into the norm's own scale and shift.
    """

    conditioned = True
    spills = True

    def __init__(self, norm: GroupNorm, z_channels: int) -> None:
        super().__init__()
        self.norm_layer = norm
        self.conv_y = ContextParallelCausalConv3d(z_channels, len(norm.weight), 1)
        self.conv_b = ContextParallelCausalConv3d(z_channels, len(norm.weight), 1)
        # Initialise close to the plain group norm.
        for conv, start in ((self.conv_y.conv, 1), (self.conv_b.conv, 0)):
            weight, bias = conv.parameters()
            nn.init.normal_(weight, std=0.05 / z_channels**0.5)
            nn.init.constant_(bias, start)

    def deferred(self, x: Activation, region: Region, *condition: Tensor, silu: bool) -> Deferred:
        time, space = region.scale
        coarse = replace(region, scale=Scale()).with_execution(store=None)
        zoom = (time, 1 if backend_of(region, x).rewrites else space)
        z = repeat(condition[0], coarse, *zoom)
        gain, offset = (conv(z, coarse.zoomed(zoom)) for conv in (self.conv_y, self.conv_b))
        scale, shift = group_affine(x, region, self.norm_layer, self.norm_layer.window, gain, offset)
        return modulated(x, scale, shift, region, silu=silu)


class Block(ResidualBlock):
    """A residual block whose shortcut has SAT's name."""

    shortcut_name = "nin_shortcut"
    spills = True


def _level(blocks: list[Block], resampler: Mapping[str, Stage]) -> nn.ModuleDict:
    """The blocks at one resolution, and the step to the next if there is one."""
    return nn.ModuleDict({"block": nn.ModuleList(blocks), **resampler})


class _CogVideoXNetwork(Network):
    """The arguments and layers that the encoder and the decoder share. The defaults are CogVideoX's.

    Args:
        ch: The base number of channels.
        ch_mult: Each level's width in units of `ch`, finest first. Each step halves the height and width.
        num_res_blocks: Residual blocks in each level. The decoder has one more.
        z_channels: The latent's channels.
        in_channels, out_ch: The channels of the encoder's input, and of the decoder's output.
        double_z: Whether the encoder gives a log-variance after the mean. A quantiser needs none.
        attn_resolutions, dropout: Accepted from SAT's configs, at their defaults only.
        resolution, gather_norm: Either marks a config as SAT's. Their values change nothing.
        temporal_compress_times: Video frames for each latent frame after the first.
        norm_groups: The groups of every group norm.
        norm_eps: The epsilon of the norms in the encoder's blocks. As in diffusers, the others use 1e-6.
        norm_window: Which frames share norm statistics: "frame", "clip", or a number of frames. The default
            is diffusers' 8, or in the encoder of a SAT config "clip", as in SAT's code.
        patch_size: `(frames, pixels)` that are folded into the channels before the first convolution.
        linear_shortcut: Add a learnt linear map between each latent and the pixels that it covers.
    """

    sat_window: ClassVar[int | str]
    """The frames that SAT's code gives this network at once."""

    def __init__(
        self,
        *,
        ch: int = 128,
        ch_mult: Sequence[int] = (1, 2, 2, 4),
        num_res_blocks: int = 3,
        z_channels: int = 16,
        in_channels: int = 3,
        out_ch: int = 3,
        double_z: bool = True,
        resolution: int | None = None,
        attn_resolutions: Sequence[int] = (),
        dropout: float = 0.0,
        gather_norm: bool | None = None,
        temporal_compress_times: int = 4,
        norm_groups: int = 32,
        norm_eps: float = 1e-6,
        norm_window: int | str | None = None,
        patch_size: Sequence[int] = (1, 1),
        linear_shortcut: bool = False,
    ) -> None:
        super().__init__()
        if norm_window is None:
            norm_window = _DIFFUSERS_WINDOW if resolution is None and gather_norm is None else self.sat_window
        # As checkpoints record them.
        self.params.update(
            norm_window=norm_window, resolution=resolution or 256, gather_norm=bool(gather_norm)
        )
        if attn_resolutions or dropout:
            raise UserError("CogVideoX's VAE runs as published: attn_resolutions: [] and dropout: 0.")
        if (
            len(patch_size) != 2
            or not ch_mult
            or min(ch, num_res_blocks, z_channels, *ch_mult, *patch_size) < 1
        ):
            raise UserError(
                "ch, ch_mult, num_res_blocks, z_channels and patch_size ([frames, pixels]) must be positive."
            )
        halvings = range(len(ch_mult))
        if temporal_compress_times not in (factors := [patch_size[0] * 2**count for count in halvings]):
            raise UserError(
                f"temporal_compress_times is {temporal_compress_times}, but with {len(ch_mult)} levels in "
                f"ch_mult and a patch of {patch_size[0]} frames it can only be one of {factors}."
            )
        self.window = NormWindow.parse(norm_window, temporal_compress_times)
        self.widths = [ch * multiple for multiple in ch_mult]
        # Each network resamples time in its first steps: the encoder's finest, the decoder's coarsest.
        self.time_steps = [
            2 if count < factors.index(temporal_compress_times) else 1 for count in halvings[:-1]
        ]
        self.patch = (patch_size[0], patch_size[1])
        self.cell = (temporal_compress_times, patch_size[1] * 2 ** (len(ch_mult) - 1))
        self.build()
        announce_group_norms(self.stages())

    def build(self) -> None:
        raise NotImplementedError

    def norm(self, channels: int) -> Norm:
        raise NotImplementedError

    def group_norm(self, channels: int, eps: float = 1e-6) -> GroupNorm:
        return GroupNorm(self.params["norm_groups"], channels, eps, self.window)

    def blocks(self, in_channels: int, channels: int, count: int) -> list[Block]:
        return [
            Block(
                self.norm(width),
                ContextParallelCausalConv3d(width, channels, 3),
                self.norm(channels),
                ContextParallelCausalConv3d(channels, channels, 3),
                None if width == channels else Conv(width, channels, 1),
            )
            for width in [in_channels] + [channels] * (count - 1)
        ]

    def middle(self) -> nn.ModuleDict:
        first, second = self.blocks(self.widths[-1], self.widths[-1], 2)
        return nn.ModuleDict({"block_1": first, "block_2": second})

    def silence_body(self) -> Tensor:
        """Zero the last convolution, so that the shortcut alone acts at first. Return its bias."""
        _, bias = map(nn.init.zeros_, self.get_submodule("conv_out").parameters())
        return bias

    def outer_conv(self, in_channels: int, out_channels: int) -> ContextParallelCausalConv3d:
        """Return the convolution next to the pixels: 3x3x3, or 1x1x1 if patches already mix neighbours."""
        return ContextParallelCausalConv3d(in_channels, out_channels, 3 if self.patch == (1, 1) else 1)


class ContextParallelEncoder3D(_CogVideoXNetwork):
    """CogVideoX's encoder: videos `[B, 3, T, H, W]` to moments `[B, 2 * z_channels, t, h, w]`."""

    sat_window = "clip"

    def build(self) -> None:
        params = self.params
        widths = self.widths
        self.in_channels = params["in_channels"]
        self.out_channels = params["z_channels"] * (2 if params["double_z"] else 1)
        self.to_patches = ToPatches(self.in_channels, *self.patch)
        self.conv_in = self.outer_conv(self.to_patches.out_channels, params["ch"])
        self.down = nn.ModuleList()
        inputs = [params["ch"], *widths[:-1]]
        for before, width, time in zip(inputs, widths, [*self.time_steps, None], strict=True):
            step = {"downsample": Downsample(width, time)} if time else {}
            self.down.append(_level(self.blocks(before, width, params["num_res_blocks"]), step))
        self.mid = self.middle()
        self.norm_out = self.group_norm(widths[-1])
        self.conv_out = ContextParallelCausalConv3d(widths[-1], self.out_channels, 3)
        if params["linear_shortcut"]:
            cells = ToPatches(self.in_channels, *self.cell)
            linear = Conv(cells.out_channels, self.out_channels, 1)
            self.shortcut = Series(cells, linear)
            log_variance = slice(params["z_channels"], None)
            nn.init.zeros_(linear.weight[log_variance])
            nn.init.constant_(self.silence_body()[log_variance], INITIAL_LOG_VARIANCE)

    def norm(self, channels: int) -> Norm:
        return self.group_norm(channels, self.params["norm_eps"])

    def stages(self) -> list[Stage]:
        body = stages_in(self.down, self.mid)
        return [self.to_patches, self.conv_in, *body, Head(self.norm_out, self.conv_out)]


class ContextParallelDecoder3D(_CogVideoXNetwork):
    """CogVideoX's decoder: latents `[B, z_channels, t, h, w]` to videos `[B, 3, T, H, W]`."""

    sat_window = _DIFFUSERS_WINDOW  # its sampling script decodes three latents, and then two at a time

    def build(self) -> None:
        params = self.params
        widths = self.widths
        self.in_channels, self.out_channels = params["z_channels"], params["out_ch"]
        self.from_patches = FromPatches(self.out_channels, *self.patch)
        self.conv_in = ContextParallelCausalConv3d(self.in_channels, widths[-1], 3)
        self.mid = self.middle()
        self.up = nn.ModuleList()  # finest first, as in the checkpoints; it runs from the end
        coarsest_first = widths[::-1]
        inputs = [widths[-1], *coarsest_first[:-1]]
        for before, width, time in zip(inputs, coarsest_first, [*self.time_steps, None], strict=True):
            step = {"upsample": Upsample(width, time)} if time else {}
            self.up.insert(0, _level(self.blocks(before, width, params["num_res_blocks"] + 1), step))
        self.norm_out = self.norm(widths[0])
        self.conv_out = self.outer_conv(widths[0], self.from_patches.in_channels)
        if params["linear_shortcut"]:
            cells = FromPatches(self.out_channels, *self.cell)
            linear = Conv(self.in_channels, cells.in_channels, 1, bias=False)
            self.shortcut = Series(linear, cells)
            nn.init.normal_(linear.weight, std=0.05 / self.in_channels**0.5)
            self.silence_body()

    def norm(self, channels: int) -> Norm:
        return SpatialNorm(self.group_norm(channels), self.in_channels)

    def stages(self) -> list[Stage]:
        body = stages_in(self.mid, *reversed(self.up))
        return [self.conv_in, *body, Head(self.norm_out, self.conv_out), self.from_patches]
