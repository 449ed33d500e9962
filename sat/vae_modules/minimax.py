"""The VAE of MiniMax-H3: a causal convolutional encoder and a transformer decoder, run in blended tiles."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.kernels.deferred import channels_first, channels_last, wide_dtype, working_dtype
from sgm.layers import Conv, GroupNorm, Head, Network, ResidualBlock, Stage
from sgm.layers.attention import attend
from sgm.layers.blocks import announce_group_norms
from sgm.layers.network import stages_in
from sgm.layers.patches import FromPatches
from sgm.parallel import Region
from sgm.parallel.exchange import Border
from sgm.parallel.own_tiles import OwnTiles
from sgm.recording import cached_constant
from sgm.volumes.boxes import Shape

# ImageNet's, on [0, 1]. The fourth leaves alpha as it is.
_MEAN = (0.485, 0.456, 0.406, 0.5)
_STD = (0.229, 0.224, 0.225, 0.5)


class ImageNetPixels(Stage):
    """From [-1, 1] to ImageNet's normalisation, or `back`. An upscaler has each channel 4 times."""

    keeps_input = True

    def __init__(self, channels: int, back: bool = False) -> None:
        super().__init__()
        if channels not in (3, 4, 12, 16):
            raise UserError(f"image_channels is {channels}, and MiniMax-H3's pixels are RGB or RGBA.")
        self.out_channels = channels
        self.back = back

    def forward(self, x: Tensor, region: Region) -> Tensor:
        gain, offset = _pixel_map(self.out_channels, self.back, wide_dtype(x.dtype), x.device)
        return torch.addcmul(offset, x, gain).to(x.dtype)


@cached_constant(maxsize=16)
def _pixel_map(channels: int, back: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    table = torch.tensor([_MEAN, _STD], dtype=torch.float64, device="cpu")
    mean, std = table.repeat_interleave(4 if channels > 4 else 1, dim=1)[:, :channels]
    affine = (2 * std, 2 * mean - 1) if back else (0.5 / std, (0.5 - mean) / std)
    return torch.stack(affine)[..., None, None, None].to(device, dtype)


class Embedding(Stage):
    """A tile's voxels as tokens `[B, N, C]`, followed by the registers and a token of zeros.

    The tokens stay in at least float32 from here to the `Projection`, as in the publisher's code.
    """

    scratch = 6

    def __init__(self, in_channels: int, width: int, registers: int) -> None:
        super().__init__()
        self.out_channels = width
        self.proj_in = nn.Linear(in_channels, width)
        self.register_tokens = nn.Parameter(torch.zeros(1, registers, width))

    def forward(self, x: Tensor, region: Region) -> Tensor:
        tokens = _linear(self.proj_in, channels_last(x).flatten(1, 3))
        extras = F.pad(self.register_tokens, (0, 0, 0, 1)).expand(len(x), -1, -1)
        return torch.cat([part.to(wide_dtype(tokens.dtype)) for part in (tokens, extras)], dim=1)


class TransformerBlock(Stage):
    """Attention over all of a tile's tokens, and then a gated feed-forward layer. Each has a learnt scale."""

    def __init__(self, heads: int, head_dim: int, ffn_mult: int, rope: tuple[int, float], eps: float) -> None:
        super().__init__()
        self.out_channels = width = heads * head_dim
        self.heads = heads
        self.rope = rope
        self.eps = eps
        self.scratch = 8 + 4 * ffn_mult
        self.saves = 20 + 4 * ffn_mult
        self.norm1, self.norm2 = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.scale1, self.scale2 = (nn.Parameter(torch.zeros(width)) for _ in range(2))
        self.to_q, self.to_k, self.to_v, self.to_out = (nn.Linear(width, width) for _ in range(4))
        self.w1 = nn.Linear(width, 2 * ffn_mult * width)
        self.w2 = nn.Linear(ffn_mult * width, width)

    def forward(self, x: Tensor, region: Region) -> Tensor:
        x = torch.addcmul(x, self._attend(self._normed(x, self.norm1), region), self.scale1)
        value, gate = self.w1(self._normed(x, self.norm2)).chunk(2, dim=2)
        return torch.addcmul(x, self.w2(value * F.silu(gate)), self.scale2)

    def _normed(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, gain.shape, gain.to(x.dtype), self.eps).to(working_dtype(self.to_q.weight))

    def _attend(self, x: Tensor, region: Region) -> Tensor:
        query, key, value = (
            layer(x).unflatten(2, (self.heads, -1)) for layer in (self.to_q, self.to_k, self.to_v)
        )
        cos, sin = _rotations(region.box.shape, x.shape[1], *self.rope, query.dtype, x.device)
        query, key = (
            _rotated(F.rms_norm(each, each.shape[3:], eps=self.eps).to(value.dtype), cos, sin)
            for each in (query, key)
        )
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        answer = attend(query, key, value, region.execution.slice_bytes)
        return self.to_out(answer.transpose(1, 2).flatten(2))


@cached_constant(maxsize=16)
def _rotations(
    size: Shape, tokens: int, frequencies: int, theta: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The cosines and sines, `[2, N, 1, 3 * frequencies]`. Each axis of a tile runs from -1 to 1."""
    with torch.device("cpu"):
        axes = [(2 * torch.arange(length, dtype=torch.float64) + 1) / length - 1 for length in size]
        rates = theta ** -(torch.arange(frequencies, dtype=torch.float64) / frequencies)
    angles = (2 * math.pi * torch.cartesian_prod(*axes)[..., None] * rates).flatten(1)
    angles = F.pad(angles, (0, 0, 0, tokens - len(angles)))[:, None]  # the extra tokens lie at the centre
    return torch.stack([angles.cos(), angles.sin()]).to(device, dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[-1]
    a, b, rest = x.split([pairs, pairs, x.shape[3] - 2 * pairs], dim=3)
    return torch.cat([torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin), rest], dim=3)


class Projection(Stage):
    """From tokens back to voxels, each with the channels of a patch."""

    def __init__(self, width: int, channels: int, eps: float) -> None:
        super().__init__()
        self.out_channels = channels
        self.eps = eps
        self.scratch = self.saves = 1 + 4 * width / channels
        self.norm_weight = nn.Parameter(torch.ones(width))
        self.norm_bias = nn.Parameter(torch.zeros(width))
        self.proj_out = nn.Linear(width, channels)

    def forward(self, x: Tensor, region: Region) -> Tensor:
        size = region.box.shape
        weight, bias = (part.to(x.dtype) for part in (self.norm_weight, self.norm_bias))
        x = F.layer_norm(x[:, : math.prod(size)], x.shape[2:], weight, bias, self.eps)
        return channels_first(_linear(self.proj_out, x).unflatten(1, size))


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return layer(x.to(working_dtype(layer.weight)))


class _MiniMaxNetwork(Network):
    """What the encoder and the decoder share: their tiles, and the stage at the pixels' end."""

    pixels: Stage | None

    def set_tiles(self, time: int, space: int, looks_ahead: bool) -> None:
        names = ("clip_frames", "token_drop", "tile_size", "tile_overlap")
        frames, drop, side, overlap = (self.params[name] for name in names)
        clip, spare = divmod(frames + time - 1, time)
        if spare or not 0 <= drop < clip:
            raise UserError(
                f"clip_frames is {frames} and token_drop {drop}. Give 1 more than a multiple of {time}, and "
                "drop fewer latents than that makes."
            )
        if (side or 0) % space or overlap % space:
            raise UserError(f"tile_size and tile_overlap must be multiples of {space}.")
        self.tiles = OwnTiles(
            sides=(side // space,) * 2 if side else None,
            overlaps=(overlap // space,) * 2,
            clip=clip,
            tail=-drop % clip,
            looks_ahead=looks_ahead,
        )


class MiniMaxEncoder(_MiniMaxNetwork):
    """The encoder: videos `[B, 3, T, H, W]` to moments `[B, 2 * latent_channels, t, h, w]`.

    docs/models.md has its parameters. The defaults are the published model's.
    """

    overflows_float16 = True  # diffusers keeps it in float32

    def __init__(
        self,
        *,
        block_out_channels: Sequence[int] = (128, 256, 256, 512, 512, 1024),
        layers_per_block: int = 2,
        space_strides: Sequence[int] = (2, 2, 2, 2, 1, 1),
        time_strides: Sequence[int] = (1, 2, 2, 1, 1, 1),
        norm_groups: int = 32,
        norm_eps: float = 1e-6,
        padding_mode: Border = "reflect",
        latent_channels: int = 24,
        image_channels: int = 3,
        clip_frames: int = 17,
        token_drop: int = 3,
        tile_size: int | None = 256,
        tile_overlap: int = 64,
    ) -> None:
        super().__init__()
        steps = [*zip(time_strides, space_strides, strict=False)]
        lengths = {*map(len, (block_out_channels, time_strides, space_strides))}
        if lengths != {len(steps)} or not steps or not {*steps} <= {(1, 1), (1, 2), (2, 2)}:
            raise UserError(
                "Give space_strides and time_strides a 1 or a 2 for each level of block_out_channels. "
                "A level that halves time must halve the picture too."
            )

        def norm(channels: int) -> GroupNorm:
            return GroupNorm(norm_groups, channels, norm_eps)

        def conv(in_channels: int, channels: int) -> Conv:
            return Conv(in_channels, channels, 3, border=padding_mode)

        self.in_channels, self.out_channels = image_channels, 2 * latent_channels
        self.pixels = ImageNetPixels(image_channels)
        before = block_out_channels[0]
        self.conv_in = conv(image_channels, before)
        self.down_blocks = nn.ModuleList()
        for width, (time, space) in zip(block_out_channels, steps, strict=True):
            blocks = nn.ModuleList()
            for _ in range(layers_per_block):
                shortcut = None if before == width else Conv(before, width, 1)
                blocks.append(
                    ResidualBlock(
                        norm(before), conv(before, width), norm(width), conv(width, width), shortcut
                    )
                )
                before = width
            level = nn.ModuleDict({"resnets": blocks})
            if space > 1:
                level["downsampler"] = Conv(
                    width, width, 3, (time, 2, 2), padding=(0, 1), border=padding_mode
                )
            self.down_blocks.append(level)
        self.norm_out = norm(before)
        self.conv_out = conv(before, self.out_channels)
        self.quant_conv = Conv(self.out_channels, self.out_channels, 1)
        self.set_tiles(math.prod(time_strides), math.prod(space_strides), looks_ahead=False)
        announce_group_norms(self.stages())

    def stages(self) -> list[Stage]:
        head = Head(self.norm_out, self.conv_out)
        return stages_in(self.pixels, self.conv_in, self.down_blocks, head, self.quant_conv)


class MiniMaxDecoder(_MiniMaxNetwork):
    """The decoder: latents `[B, latent_channels, t, h, w]` to videos `[B, 3, T, H, W]`.

    docs/models.md has its parameters. The defaults are the published model's.
    """

    def __init__(
        self,
        *,
        num_layers: int = 36,
        num_heads: int = 32,
        head_dim: int = 64,
        num_registers: int = 4,
        ffn_mult: int = 4,
        rope_theta: float = 100.0,
        rope_ratio: float = 0.75,
        norm_eps: float = 1e-5,
        patch_size: Sequence[int] = (4, 16),
        latent_channels: int = 24,
        image_channels: int = 3,
        clip_frames: int = 17,
        token_drop: int = 3,
        tile_size: int | None = 256,
        tile_overlap: int = 64,
    ) -> None:
        super().__init__()
        frequencies, spare = divmod(int(head_dim * rope_ratio), 6)
        if spare or not frequencies or not 0 < rope_ratio <= 1:
            raise UserError(
                f"rope_ratio is {rope_ratio} of a head_dim of {head_dim}. Rotate a multiple of 6 channels."
            )
        time, space = patch_size
        width = num_heads * head_dim
        self.in_channels, self.out_channels = latent_channels, image_channels
        self.post_quant_conv = Conv(latent_channels, latent_channels, 1)
        self.embedding = Embedding(latent_channels, width, num_registers)
        self.transformer_blocks = nn.ModuleList(
            TransformerBlock(num_heads, head_dim, ffn_mult, (frequencies, rope_theta), norm_eps)
            for _ in range(num_layers)
        )
        self.projection = Projection(width, image_channels * time * space**2, norm_eps)
        self.patches = FromPatches(image_channels, time, space, "cthw")
        self.pixels = ImageNetPixels(image_channels, back=True)
        self.set_tiles(time, space, looks_ahead=True)

    def stages(self) -> list[Stage]:
        tokens = self.embedding, self.transformer_blocks, self.projection
        return stages_in(self.post_quant_conv, *tokens, self.patches, self.pixels)
