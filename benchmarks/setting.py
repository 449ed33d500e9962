"""What is measured: a full-size model with seeded random weights, and its inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vae_modules import Plan, load_vae
from vae_modules.autoencoder import VideoAutoencoder

FAMILIES = {"cogvideox": "AutoencoderKLCogVideoX", "wan": "AutoencoderKLWan"}
GPU_SIZES = {  # frames, height, width
    "cogvideox": {"decode": (49, 480, 720), "encode": (49, 480, 720), "train": (17, 256, 256)},
    "wan": {"decode": (81, 480, 832), "encode": (81, 480, 832), "train": (17, 256, 256)},
}


def parse_size(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x"))) if text else ()


@dataclass(frozen=True)
class Setting:
    family: str
    size: tuple[int, ...]  # frames, height, width
    device: str
    dtype: torch.dtype
    repeats: int
    kernels: str = "auto"

    def __str__(self) -> str:
        return f"{self.family} {'x'.join(map(str, self.size))} {str(self.dtype).removeprefix('torch.')}"

    def peer(self) -> Any:
        """diffusers' model, at its default and published size."""
        import diffusers

        torch.manual_seed(0)
        with torch.device(self.device):
            model = getattr(diffusers, FAMILIES[self.family])().eval()
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if "norm" in name and "conv" not in name:
                    parameter.add_(0.2 * torch.randn_like(parameter))
        return torch.nn.Module.to(model, self.dtype)

    def ours(self, peer: Any = None, **plan: Any) -> VideoAutoencoder:
        return load_vae(peer or self.peer(), self.dtype, self.device, Plan(kernels=self.kernels, **plan))

    def video(self) -> Tensor:
        return self._noise(3, *self.size).clamp(-1, 1)

    def latent(self) -> Tensor:
        frames, height, width = self.size
        return self._noise(16, 1 + (frames - 1) // 4, height // 8, width // 8)

    def _noise(self, *shape: int) -> Tensor:
        if self.device == "meta":
            return torch.empty(1, *shape, device="meta", dtype=self.dtype)
        # Values that bfloat16 holds exactly, so that every type gets the same input.
        noise = torch.randn(1, *shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        return noise.to(self.device, self.dtype)
