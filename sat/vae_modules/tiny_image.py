"""TAESD, the tiny autoencoder for images, which is diffusers' `AutoencoderTiny`.

It takes videos, and handles each frame independently.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.layers import GroupNorm, Stage
from sgm.parallel import Region
from vae_modules.tiny import (
    LAST_GAIN,
    RELU_GAIN,
    Affine,
    Branch,
    Enlarging,
    ReadLatent,
    Rectified,
    TinyDecoder,
    TinyNetwork,
    WriteMoments,
    conv,
    relu,
    resampling_conv,
)

_POOL_GROUPS = 4
_POOL_EXPANSION = 4


class Block(Stage):
    """A residual block. One that `pools` first adds a branch with a group norm, which sees whole frames."""

    def __init__(self, channels: int, pools: bool) -> None:
        super().__init__()
        self.out_channels = channels
        self.scratch = 2 * _POOL_EXPANSION + 1 if pools else 2
        self.conv = Branch(channels, channels)
        self.pool = None
        if pools:
            wide = _POOL_EXPANSION * channels
            layers = {
                "0": conv(channels, wide, 1, bias=False),
                "1": GroupNorm(_POOL_GROUPS, wide, eps=1e-5),
                "3": conv(wide, channels, 1, bias=False, gain=LAST_GAIN),
            }
            self.pool = nn.ModuleDict(layers)

    def forward(self, x: Tensor, region: Region) -> Tensor:
        if self.pool is not None:
            widen, norm, narrow = self.pool.values()
            x = narrow(relu(norm(widen(x, region), region)), region, add_to=x)
        return self.conv(x, region, x)


class _Absent(Stage):
    """Stands for an encoder that a decoder's file came without."""

    def __init__(self, channels: int, space: int) -> None:
        super().__init__()
        self.out_channels = channels
        self.zoom = (1, 1 / space)
        self.weight = nn.Parameter(torch.zeros(1))  # which tells the network's device and type

    def forward(self, x: Tensor, region: Region) -> NoReturn:
        raise UserError(
            "This TAESD was loaded from its decoder's file alone, so it cannot encode. Put the encoder's "
            "file beside that one, under the same name with `encoder` for `decoder`."
        )


def _check_levels(widths: Sequence[int], depths: Sequence[int], *channels: int) -> None:
    if not widths or len(widths) != len(depths) or min(*widths, *depths, *channels) < 1:
        raise UserError("widths and depths must be equally long, and they and the channels must be positive.")


class TaesdEncoder(TinyNetwork):
    """The encoder: frames `[B, 3, T, H, W]` to moments `[B, 2 * latent_channels, T, h, w]`.

    Args:
        widths, depths: Each level's channels and blocks, finest first. Each step halves the height and width.
        latent_channels, image_channels: The latent's channels, and the image's.
        pools: The coarsest level's blocks have a group norm, as in TAEF2.
        stem: The channels between two more steps before the first level, as in TAESANA. 0 for none.
        latent_scale: The fields of a `LatentScale`, from our latents to those of the weights.
        is_absent: It has no layers, and refuses to run.
    """

    def __init__(
        self,
        *,
        widths: Sequence[int] = (64, 64, 64, 64),
        depths: Sequence[int] = (1, 3, 3, 3),
        latent_channels: int = 4,
        image_channels: int = 3,
        pools: bool = False,
        stem: int = 0,
        latent_scale: Mapping[str, Any] | None = None,
        is_absent: bool = False,
    ) -> None:
        super().__init__()
        _check_levels(widths, depths, latent_channels, image_channels)
        self.in_channels = image_channels
        self.out_channels = 2 * latent_channels
        if is_absent:
            self.add("absent", _Absent(self.out_channels, 2 ** (len(widths) - 1)))
            return
        self.add("pixels", Affine(image_channels, 0.5, 0.5))
        if stem:
            self.add(0, Rectified(conv(image_channels, stem, stride=2, gain=RELU_GAIN)))
            self.add(2, Rectified(conv(stem, widths[0], stride=2, gain=RELU_GAIN)))
        else:
            self.add(0, conv(image_channels, widths[0], gain=RELU_GAIN))
        number = 4 if stem else 1
        for level, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            if level:
                self.add(number, resampling_conv(widths[level - 1], width, stride=2))
                number += 1
            for _ in range(depth):
                self.add(number, Block(width, pools and level == len(widths) - 1))
                number += 1
        self.add(number, conv(widths[-1], latent_channels))
        self.add("latent", WriteMoments(latent_channels, self.scale))


class TaesdDecoder(TinyDecoder):
    """The decoder: latents `[B, latent_channels, T, h, w]` to frames `[B, 3, T, H, W]`.

    Args:
        student_encoder: The params of a `TaesdEncoder` that learns beside it, for a student's export.
            The other arguments are that class's.
    """

    encoder_class = TaesdEncoder

    def __init__(
        self,
        *,
        widths: Sequence[int] = (64, 64, 64, 64),
        depths: Sequence[int] = (1, 3, 3, 3),
        latent_channels: int = 4,
        image_channels: int = 3,
        pools: bool = False,
        latent_scale: Mapping[str, Any] | None = None,
        student_encoder: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        _check_levels(widths, depths, latent_channels, image_channels)
        self.in_channels = latent_channels
        self.out_channels = image_channels
        self.add("latent", ReadLatent(latent_channels, self.scale))
        self.add(1, Rectified(conv(latent_channels, widths[-1], gain=RELU_GAIN)))
        number = 3
        for level in reversed(range(len(widths))):
            for _ in range(depths[level]):
                self.add(number, Block(widths[level], pools and level == len(widths) - 1))
                number += 1
            if level:
                self.add(number + 1, Enlarging(widths[level], widths[level - 1]))
                number += 2
        self.add_output(number, widths[0], image_channels)
        self.add("pixels", Affine(image_channels, 2, -1))
