"""The image VAE as a causal video VAE: its own layers on each frame, with convolutions along time between.

The kernels are factorised, (2+1)D, so the image VAE's weights keep their names and shapes, and the new ones,
all under `temporal`, can have a rate of their own. Time is resampled with the height and the width, by
averaging and by repeating frames, as in CogVideoX.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.kernels import backend_of
from sgm.kernels.deferred import Deferred
from sgm.layers import Conv, ResidualBlock, Stage
from sgm.layers.conv import convolve_piece
from sgm.layers.network import stages_in
from sgm.parallel import Region
from sgm.volumes.spill import Activation
from vae_modules.image_vae import ImageDecoder, ImageEncoder, ImageNetwork

_EARLIER_FRAMES = 2


class TemporalConv(Conv):
    """A causal 3x1x1 convolution that adds to each frame a linear map of how the two before differ from it.

        y[t] = x[t] + sum over k of (weight[k] + blend[k] I) (x[t - 2 + k] - x[t])

    It starts as the identity, and never changes a still. Differences also leave out the few channels of huge,
    constant values in an image VAE, which would swamp the gradient. `blend` adds nothing that `weight` cannot
    express, but its gradient is a sum over all channels, so it learns to interpolate within a few steps.
    """

    spills = True

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, (_EARLIER_FRAMES + 1, 1, 1), fill="first", bias=False)
        self.weight = nn.Parameter(torch.zeros(channels, channels, _EARLIER_FRAMES))
        self.blend = nn.Parameter(torch.zeros(_EARLIER_FRAMES))

    def kernel(self) -> Tensor:
        """The same map as an ordinary convolution's weight, `[C, C, 3, 1, 1]`."""
        identity = torch.eye(self.out_channels, dtype=self.weight.dtype, device=self.weight.device)[..., None]
        earlier = self.weight + self.blend * identity
        current = identity - earlier.sum(2, keepdim=True, dtype=earlier.dtype)
        return torch.cat([earlier, current], dim=2)[..., None, None]

    def forward(
        self, x: Activation | Deferred, region: Region, *, add_to: Activation | None = None
    ) -> Activation:
        kernel = backend_of(region, self.weight).cached((self, "kernel"), self.kernel)
        return convolve_piece(
            x,
            kernel,
            None,
            region,
            self.reaches,
            self.stepping,
            self.fill,
            self,
            add_to,
            norm_groups=self.norm_groups,
        )

    def extra_repr(self) -> str:
        return str(self.out_channels)


class _InflatedNetwork(ImageNetwork):
    """The arguments that the encoder and the decoder share. All but the first are `ImageNetwork`'s.

    Args:
        time_strides: The compression in time at each step between two levels, finest first.
    """

    def __init__(
        self,
        *,
        time_strides: Sequence[int] = (2, 2, 1),
        block_out_channels: Sequence[int] = (128, 256, 512, 512),
        layers_per_block: int = 2,
        latent_channels: int = 4,
        norm_groups: int = 32,
        image_channels: int = 3,
        quant_conv: bool = True,
        mid_attention: bool = True,
    ) -> None:
        steps = len(block_out_channels) - 1
        if len(time_strides) != steps or not set(time_strides) <= {1, 2, 4}:
            raise UserError(
                f"time_strides is {list(time_strides)}. Give 1, 2 or 4 for each of the {steps} steps between "
                "the levels of block_out_channels."
            )
        self.time_strides = tuple(time_strides)
        params = self.params
        super().__init__(**{name: value for name, value in params.items() if name != "time_strides"})
        self.params = params

    def time_stride(self, step: int) -> int:
        return self.time_strides[step]


class InflatedEncoder(_InflatedNetwork, ImageEncoder):
    """The encoder: videos `[B, 3, T, H, W]` to moments `[B, 2 * latent_channels, t, h, w]`.

    A `TemporalConv` follows each residual block, so one sees the frames just before they are averaged.
    """

    def build(self, widths: list[int]) -> None:
        super().build(widths)
        blocks = (stage for stage in super().stages() if isinstance(stage, ResidualBlock))
        self.temporal = nn.ModuleList(TemporalConv(block.out_channels) for block in blocks)

    def stages(self) -> list[Stage]:
        temporal = iter(stages_in(self.temporal))
        stages = []
        for stage in super().stages():
            stages += [stage, next(temporal)] if isinstance(stage, ResidualBlock) else [stage]
        return stages


class InflatedFlux2Encoder(InflatedEncoder):
    """The same encoder, made from Flux.2's. The class only tells which family a model is of."""


class InflatedDecoder(_InflatedNetwork, ImageDecoder):
    """The decoder: latents `[B, latent_channels, t, h, w]` to videos `[B, 3, T, H, W]`.

    A `TemporalConv` precedes each residual block, so one sees the frames just after they are repeated.
    """

    def build(self, widths: list[int]) -> None:
        super().build(widths)
        inputs = (before for before, stage in pairwise(super().stages()) if isinstance(stage, ResidualBlock))
        self.temporal = nn.ModuleList(TemporalConv(before.out_channels) for before in inputs)

    def stages(self) -> list[Stage]:
        temporal = iter(stages_in(self.temporal))
        stages = []
        for stage in super().stages():
            stages += [next(temporal), stage] if isinstance(stage, ResidualBlock) else [stage]
        return stages
