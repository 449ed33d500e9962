"""TAEHV, the tiny autoencoder for videos. Each block also sees its input of one frame before.

Its authors give latent 0 as many frames as any other, and drop all but the last of them from the result.
The dropped ones are in the memory of later frames, so here a latent's frames stay side by side in the
channels until no block is left.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.kernels.deferred import channels_first, channels_last
from sgm.layers import Stage
from sgm.layers.folded import EachFrame, Neighbours, frames_to_batch, frames_to_channels
from sgm.layers.patches import FromPatches, ToPatches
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

STEPS = 3
"""How many times it halves the height and width, after folding patches. Each step may halve time too."""

_DEPTH = 3
_LEVEL_LAYERS = 6  # in the authors' numbering: the blocks, and three layers that resample
_SUPER_KERNEL = 7


class _SuperBranch(nn.ModuleDict):
    """A wide convolution of each channel by itself, and then an MLP."""

    def __init__(self, inputs: int, channels: int) -> None:
        depthwise = conv(1, inputs, _SUPER_KERNEL, bias=False)
        depthwise.stepping = replace(depthwise.stepping, groups=inputs)
        layers = {
            "0": depthwise,
            "1": conv(inputs, 2 * inputs, 1, gain=RELU_GAIN),
            "3": conv(2 * inputs, channels, 1, bias=False, gain=LAST_GAIN),
        }
        super().__init__(layers)

    def forward(self, x: Tensor, region: Region, shortcut: Tensor) -> Tensor:
        hidden = relu(self["1"](self["0"](x, region), region))
        return self["3"](hidden, region, add_to=shortcut)


class MemoryBlock(Stage):
    """A residual block on each of the `frames` in the channels, whose branch also gets the frame before."""

    def __init__(self, channels: int, frames: int, is_super: bool = False) -> None:
        super().__init__()
        self.out_channels = frames * channels
        self.frames = frames
        self.scratch = (9 if is_super else 5) + (frames > 1)
        self.last_frame = Neighbours(channels)
        self.conv = (_SuperBranch if is_super else Branch)(2 * channels, channels)

    def forward(self, x: Tensor, region: Region) -> Tensor:
        own = frames_to_batch(x, self.frames)
        return frames_to_channels(self.conv(self._pairs(x, region), region, own), self.frames)

    def _pairs(self, x: Tensor, region: Region) -> Tensor:
        """[B * frames, 2C, T, H, W]: each frame's channels, and then those of the one before it."""
        frames = x.chunk(self.frames, dim=1)
        earlier = self.last_frame(frames[-1], region)[0], *frames[:-1]
        parts = [channels_last(part) for pair in zip(frames, earlier, strict=True) for part in pair]
        return frames_to_batch(channels_first(torch.cat(parts, dim=4)), self.frames)


class StartAtOwnFrame(Stage):
    """Moves each latent's `frames`, so that they begin with the one at which they ended.

    The authors' latent `i` begins at frame `frames * i`, and the last one repeats the video's last frame.
    """

    lag = 1
    scratch = 6

    def __init__(self, channels: int, frames: int) -> None:
        super().__init__()
        self.out_channels = frames * channels
        self.frames = frames
        self.next_latent = Neighbours(self.out_channels + 1, ahead=True)

    def forward(self, x: Tensor, region: Region) -> Tensor:
        width = self.out_channels // self.frames
        marked = channels_first(F.pad(channels_last(x), (0, 1), value=1))  # it is 0 beyond the video's end
        own, later = map(channels_last, self.next_latent(marked, region))
        first = own[..., -width - 1 : -1]
        rest = torch.where(later[..., -1:] > 0, later[..., : -width - 1], first.tile(self.frames - 1))
        return channels_first(torch.cat([first, rest], dim=4))


class MixFrames(Stage):
    """A linear map from so many frames to so many, for each of `groups`. It starts as their mean."""

    scratch = 3

    def __init__(self, channels: int, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.out_channels = groups * outputs * channels
        self.groups = groups
        self.conv = conv(inputs * channels, outputs * channels, 1, bias=False, gain=LAST_GAIN)
        mean = torch.eye(channels).tile(outputs, inputs) / inputs
        self.conv.weight.data.add_(mean[..., None, None])

    def forward(self, x: Tensor, region: Region) -> Tensor:
        return frames_to_channels(self.conv(frames_to_batch(x, self.groups), region), self.groups)


def _halvings(time_factor: int, *sizes: int) -> int:
    """How many of the steps resample time."""
    if time_factor not in (factors := [2**steps for steps in range(STEPS + 1)]) or min(sizes) < 1:
        raise UserError(f"time_factor must be one of {factors}, and the other sizes must be positive.")
    return factors.index(time_factor)


class TaehvEncoder(TinyNetwork):
    """The encoder: videos `[B, 3, T, H, W]` to moments `[B, 2 * latent_channels, t, h, w]`.

    It looks one latent ahead, unless time is not compressed.

    Args:
        width: The channels of every level.
        latent_channels, image_channels: The latent's channels, and the video's.
        time_factor: Video frames for each latent frame: 1, 2, 4 or 8. The finest steps halve time.
        patch_size: The side of the pixel squares that are folded into the channels.
        latent_scale: The fields of a `LatentScale`, from our latents to those of the weights.
    """

    def __init__(
        self,
        *,
        width: int = 64,
        latent_channels: int = 16,
        image_channels: int = 3,
        time_factor: int = 4,
        patch_size: int = 1,
        latent_scale: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        halvings = _halvings(time_factor, width, latent_channels, image_channels, patch_size)
        self.in_channels = image_channels
        self.out_channels = 2 * latent_channels
        frames = time_factor
        patch = image_channels * patch_size**2
        self.add("pixels", Affine(image_channels, 0.5, 0.5))
        self.add("patches", ToPatches(image_channels, frames, patch_size, "tchw"))
        if frames > 1:
            self.add("frames", StartAtOwnFrame(patch, frames))
        self.add(0, EachFrame(Rectified(conv(patch, width, gain=RELU_GAIN)), frames))
        number = 2
        for step in range(STEPS):
            stride = 2 if step < halvings else 1
            frames //= stride
            self.add(number, MixFrames(width, stride, 1, frames))
            self.add(number + 1, EachFrame(resampling_conv(width, width, stride=2), frames))
            for block in range(_DEPTH):
                self.add(number + 2 + block, MemoryBlock(width, frames))
            number += 2 + _DEPTH
        self.add(number, conv(width, latent_channels))
        self.add("latent", WriteMoments(latent_channels, self.scale))


class TaehvDecoder(TinyDecoder):
    """The decoder: latents `[B, latent_channels, t, h, w]` to videos `[B, 3, T, H, W]`.

    Args:
        widths: The channels of its four levels, finest first.
        is_super: The larger blocks of the releases named `_super`, whose widths are `[64, 128, 256, 512]`.
        student_encoder: The params of a `TaehvEncoder` that learns beside it, for a student's export.
            The other arguments are that class's.
    """

    encoder_class = TaehvEncoder
    clamps = True

    def __init__(
        self,
        *,
        widths: Sequence[int] = (64, 64, 128, 256),
        latent_channels: int = 16,
        image_channels: int = 3,
        time_factor: int = 4,
        patch_size: int = 1,
        is_super: bool = False,
        latent_scale: Mapping[str, Any] | None = None,
        student_encoder: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        halvings = _halvings(time_factor, *widths, latent_channels, image_channels, patch_size)
        if len(widths) != STEPS + 1:
            raise UserError(f"widths must have {STEPS + 1} entries.")
        self.in_channels = latent_channels
        self.out_channels = image_channels
        self.add("latent", ReadLatent(latent_channels, self.scale, bounds=not is_super))
        strides = [2 if step < halvings else 1 for step in range(STEPS)]
        (self._add_super_levels if is_super else self._add_levels)(widths, strides)
        self.add_output(22, widths[0], image_channels * patch_size**2)
        self.add("patches", FromPatches(image_channels, 1, patch_size, "tchw"))
        self.add("pixels", Affine(image_channels, 2, -1))

    def _add_levels(self, widths: Sequence[int], strides: Sequence[int]) -> None:
        self.add(1, Rectified(conv(self.in_channels, widths[-1], gain=RELU_GAIN)))
        frames = 1
        for step in reversed(range(STEPS)):
            number = 3 + _LEVEL_LAYERS * (STEPS - 1 - step)
            width = widths[step + 1]
            for block in range(_DEPTH):
                self.add(number + block, MemoryBlock(width, frames))
            # The authors enlarge first. It gives the same, at four times the work.
            self.add(number + _DEPTH + 1, MixFrames(width, 1, strides[step], frames))
            frames *= strides[step]
            enlarging = Enlarging(width, widths[step])
            if step == 0:
                self.add("frames", FromPatches(width, frames, 1))
            self.add(number + _DEPTH + 2, EachFrame(enlarging, frames) if step else Rectified(enlarging))

    def _add_super_levels(self, widths: Sequence[int], strides: Sequence[int]) -> None:
        self.add(0, conv(self.in_channels, widths[-1], 1, bias=False))
        frames = 1
        for step in reversed(range(STEPS)):
            number = 1 + (_LEVEL_LAYERS + 1) * (STEPS - 1 - step)
            width = widths[step + 1]
            for block in range(_DEPTH):
                self.add(number + block, MemoryBlock(width, frames, is_super=True))
            number += _DEPTH
            self.add(number, EachFrame(Rectified(conv(width, 4 * widths[step], gain=RELU_GAIN)), frames))
            self.add(number + 2, FromPatches(frames * widths[step], 1, 2, "tchw"))
            self.add(number + 3, MixFrames(widths[step], 1, strides[step], frames))
            frames *= strides[step]
        self.add("frames", FromPatches(widths[0], frames, 1))
