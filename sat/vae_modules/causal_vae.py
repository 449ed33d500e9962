"""The image VAE's levels with causal 3x3x3 convolutions, which HunyuanVideo 1 and SeedVR2 both are."""

from collections.abc import Sequence
from typing import ClassVar

from sgm.errors import UserError
from sgm.layers import Conv
from sgm.parallel.exchange import Border
from vae_modules.image_vae import ImageNetwork


class CausalNetwork(ImageNetwork):
    """The arguments that the encoders and the decoders share. The defaults are both published models'.

    Args:
        temporal_compression: Video frames for each latent frame. The others are `ImageNetwork`'s.
    """

    overflows_float16 = False
    border: ClassVar[Border]
    has_quant_convs: ClassVar[bool]

    def __init__(
        self,
        *,
        block_out_channels: Sequence[int] = (128, 256, 512, 512),
        layers_per_block: int = 2,
        latent_channels: int = 16,
        temporal_compression: int = 4,
        norm_groups: int = 32,
        image_channels: int = 3,
        mid_attention: bool = True,
    ) -> None:
        levels = len(block_out_channels)
        if temporal_compression not in (factors := [2**count for count in range(levels)]):
            raise UserError(
                f"temporal_compression is {temporal_compression}, but with {levels} levels in "
                f"block_out_channels it can only be one of {factors}."
            )
        halvings = factors.index(temporal_compression)
        self.time_strides = (1,) * (levels - 1 - halvings) + (2,) * halvings
        params = self.params
        shared = {name: value for name, value in params.items() if name != "temporal_compression"}
        super().__init__(**shared, quant_conv=self.has_quant_convs)
        self.params = params

    def time_stride(self, step: int) -> int:
        return self.time_strides[step]

    def conv(self, in_channels: int, channels: int, size: int) -> Conv:
        return Conv(in_channels, channels, size, fill="first", border=self.border)
