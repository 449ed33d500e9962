"""What the tiny autoencoders, TAESD and TAEHV, share: plain convolutions and ReLU, with no norms.

Their weights expect pixels in [0, 1] and the diffusion model's latents. The stages at either end convert, so
the networks have the interface of any other. Each layer has the number that it has in its authors' files.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgm.config import instantiate_from_config
from sgm.config.targets import target_of
from sgm.inference.latent_scale import LatentScale
from sgm.inference.regularizers import LOG_VARIANCE_RANGE
from sgm.kernels.deferred import channels_first, channels_last, wide_dtype
from sgm.layers import Conv, Network, Stage
from sgm.layers.network import stages_in
from sgm.layers.resample import upsample_convolve
from sgm.parallel import Region
from sgm.recording import cached_constant

RELU_GAIN = math.sqrt(2)
LAST_GAIN = 0.1  # of a branch's last layer, so that an untrained network is nearly linear

_LATENT_BOUND = 3


def conv(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, bias: bool = True, gain: float = 1
) -> Conv:
    """A convolution of each frame, which multiplies its input's deviation by `gain`."""
    layer = Conv(inputs, outputs, (kernel, kernel), (1, stride, stride), bias=bias)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs * kernel**2))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def resampling_conv(inputs: int, outputs: int, stride: int = 1) -> Conv:
    """One that starts as a blur of each channel, so that a picture passes from level to level."""
    layer = conv(inputs, outputs, stride=stride, bias=False, gain=LAST_GAIN)
    taps = layer.weight.new_tensor([0.25, 0.5, 0.25])
    layer.weight.data.diagonal().add_(taps.outer(taps)[..., None])
    return layer


def relu(x: Tensor) -> Tensor:
    """Without gradients, it overwrites `x`."""
    return F.relu(x, inplace=not torch.is_grad_enabled())


class Rectified(Stage):
    """`layer`, and then ReLU."""

    def __init__(self, layer: Stage) -> None:
        super().__init__()
        self.layer = layer
        self.out_channels = layer.out_channels
        self.zoom = layer.zoom
        self.scratch = layer.scratch

    def forward(self, x: Tensor, region: Region) -> Tensor:
        return relu(self.layer(x, region))


class Enlarging(Stage):
    """Doubles the height and width by repeating pixels, and convolves."""

    spills = True
    zoom = (1, 2)
    scratch = 2.05

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layer = resampling_conv(inputs, outputs)
        self.out_channels = outputs

    def forward(self, x: Tensor, region: Region) -> Any:
        return upsample_convolve(x, self.layer, region)


class Branch(nn.ModuleDict):
    """The three convolutions of a residual block, and the ReLU after its sum."""

    def __init__(self, inputs: int, channels: int) -> None:
        layers = {
            "0": conv(inputs, channels, gain=RELU_GAIN),
            "2": conv(channels, channels, gain=RELU_GAIN),
            "4": conv(channels, channels, gain=LAST_GAIN),
        }
        super().__init__(layers)

    def forward(self, x: Tensor, region: Region, shortcut: Tensor) -> Tensor:
        hidden = relu(self["2"](relu(self["0"](x, region)), region))
        return relu(self["4"](hidden, region, add_to=shortcut))


class Affine(Stage):
    """`gain * x + offset`, between pixels in [-1, 1] and in [0, 1]."""

    def __init__(self, channels: int, gain: float, offset: float) -> None:
        super().__init__()
        self.out_channels = channels
        self.gain = gain
        self.offset = offset

    def forward(self, x: Tensor, region: Region) -> Tensor:
        return (x * self.gain).add_(self.offset)


class ReadLatent(Stage):
    """Applies `scale`, and if it `bounds` them, squeezes the values into (-3, 3)."""

    scratch = 6

    def __init__(self, channels: int, scale: LatentScale, bounds: bool = True) -> None:
        super().__init__()
        self.out_channels = channels
        self.scale = scale
        self.bounds = bounds

    def forward(self, x: Tensor, region: Region) -> Tensor:
        mean, std = _statistics(self.scale, x, region)
        z = (x - mean) / std
        return (_LATENT_BOUND * torch.tanh(z / _LATENT_BOUND) if self.bounds else z).to(x.dtype)


class WriteMoments(Stage):
    """Removes `scale`, and adds the least log-variance: these encoders give no distribution."""

    scratch = 4

    def __init__(self, channels: int, scale: LatentScale) -> None:
        super().__init__()
        self.out_channels = 2 * channels
        self.scale = scale

    def forward(self, x: Tensor, region: Region) -> Tensor:
        mean, std = _statistics(self.scale, x, region)
        z = channels_last((x * std + mean).to(x.dtype))
        return channels_first(torch.cat([z, torch.full_like(z, LOG_VARIANCE_RANGE[0])], dim=4))


def _statistics(scale: LatentScale, z: Tensor, region: Region) -> Sequence[Tensor]:
    """The mean and deviation that `scale` amounts to, for this piece of the latent."""
    patch = _patch(scale, z.shape[1], wide_dtype(z.dtype), z.device)
    if (side := patch.shape[-1]) > 1:
        top, left = (span.start % side for span in region.box[1:])
        rows, columns = z.shape[3:]
        patch = patch.tile(rows // side + 2, columns // side + 2)
        patch = patch[..., top : top + rows, left : left + columns]
    return patch.unbind()


@cached_constant(maxsize=32)
def _patch(scale: LatentScale, channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[2, C, 1, rows, columns]: the means, and the deviations."""
    side = scale.patch_side(channels)
    values = torch.tensor(scale.as_statistics(channels * side**2), dtype=dtype, device=device)
    return values.view(2, channels, 1, side, side)


def scale_param(scale: LatentScale) -> dict[str, Any] | None:
    """A known scale as a network's `latent_scale`."""
    fields = {name: value for name, value in scale.to_record().items() if name != "origin"}
    return None if scale == LatentScale() else fields


class TinyNetwork(Network):
    """Stages that run in the order in which they were added. Each subclass takes a `latent_scale`."""

    @property
    def scale(self) -> LatentScale:
        """From the latents that it takes or gives to those of its weights."""
        block = {"target": target_of(LatentScale()), "params": self.params["latent_scale"] or {}}
        scale: LatentScale = instantiate_from_config(block)
        return scale

    def add(self, name: int | str, stage: Stage) -> None:
        self.register_module(str(name), stage)

    def stages(self) -> list[Stage]:
        return stages_in(*self.children())


class TinyDecoder(TinyNetwork):
    """A decoder whose formats hold an encoder too, which a student therefore trains beside it."""

    encoder_class: type[TinyNetwork]

    def own_encoder(self) -> Network | None:
        """An untrained encoder with the params of `student_encoder`, if that is set."""
        params: Mapping[str, Any] | None = self.params["student_encoder"]
        return None if params is None else self.encoder_class(**params)

    def add_output(self, number: int, width: int, channels: int) -> None:
        """The last convolution, which starts at grey."""
        self.add(number, layer := conv(width, channels, gain=LAST_GAIN))
        nn.init.constant_([*layer.parameters()][1], 0.5)
