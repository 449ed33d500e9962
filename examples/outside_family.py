"""A model family from outside the package: two networks, and an adapter for their files.

python examples/outside_family.py
"""

import tempfile
from typing import Any, ClassVar

import torch
from torch import Tensor

from sgm.layers import Conv, GroupNorm, Head, Network, Stage
from sgm.layers.patches import FromPatches, ToPatches
from sgm.parallel import Region
from sgm.testing import check_network
from vae_modules import Family, Plan, load_vae, register_family

Params = dict[str, Any]


class Gate(Stage):
    """`x + a * sigmoid(b)`. Only the convolution reads beyond one voxel, and the region serves it."""

    scratch = 5  # outputs' worth of memory: two for the convolution, and one for each later operation

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.out_channels = channels
        self.conv = Conv(channels, 2 * channels, 3, fill="first", border="replicate")

    def forward(self, x: Tensor, region: Region) -> Tensor:
        a, b = self.conv(x, region).chunk(2, dim=1)
        return x + a * b.sigmoid()


class GatedEncoder(Network):
    def __init__(self, width: int = 8, latent_channels: int = 4) -> None:
        super().__init__()
        self.in_channels, self.out_channels = 3, 2 * latent_channels
        self.patches = ToPatches(3, time=2, space=4)
        self.conv_in = Conv(self.patches.out_channels, width, 1)
        self.gate = Gate(width)
        self.head = Head(GroupNorm(2, width), Conv(width, self.out_channels, 1))

    def stages(self) -> list[Stage]:
        return [self.patches, self.conv_in, self.gate, self.head]


class GatedDecoder(Network):
    def __init__(self, width: int = 8, latent_channels: int = 4) -> None:
        super().__init__()
        self.in_channels, self.out_channels = latent_channels, 3
        self.patches = FromPatches(3, time=2, space=4)
        self.conv_in = Conv(latent_channels, width, 1)
        self.gate = Gate(width)
        self.head = Head(GroupNorm(2, width), Conv(width, self.patches.in_channels, 1))

    def stages(self) -> list[Stage]:
        return [self.conv_in, self.gate, self.head, self.patches]


class Gated(Family):
    name = "the gated example"
    diffusers_class = "AutoencoderKLGated"
    encoder_target = f"{__name__}.GatedEncoder"
    decoder_target = f"{__name__}.GatedDecoder"
    diffusers_defaults: ClassVar[Params] = {
        "width": 8,
        "latent_channels": 4,
        "scaling_factor": 1.0,
        **dict.fromkeys(["shift_factor", "latents_mean", "latents_std"]),
    }

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        params = {name: config[name] for name in ("width", "latent_channels")}
        return params, params

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        return dict(encoder)

    def diffusers_key(self, key: str, params: Params) -> str:
        return key


register_family(Gated())

if __name__ == "__main__":
    vae = load_vae(None, config=Gated().architecture({"width": 16}, {"width": 16}))
    check_network(vae.encoder)
    check_network(vae.decoder)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        vae.save_pretrained(folder)
        latent = torch.randn(1, 4, 9, 8, 8)
        torch.testing.assert_close(
            load_vae(folder, plan=Plan(chunk_frames=2)).decode(latent), vae.decode(latent)
        )
    print("Both networks are exact, and the model exports and loads.")
