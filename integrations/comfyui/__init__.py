"""A ComfyUI node that loads a VAE whose Encode and Decode are exact at any size, within a memory budget.

Install halo-vae into ComfyUI's Python, and copy this folder into its `custom_nodes`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import folder_paths
import torch
from comfy import model_management
from torch import Tensor

from sgm.data.latents.comfy import ComfyLatents, centre
from vae_modules import Plan, load_vae
from vae_modules.autoencoder import VideoAutoencoder

_FRAMES_AT_ONCE = 16  # that go to the GPU together


class ExactVAE:
    """What ComfyUI's nodes call on a VAE. Pictures are [frames, H, W, 3] in [0, 1], and stay on the host.

    Latents are as `ComfyLatents` defines them.
    """

    def __init__(self, vae: VideoAutoencoder) -> None:
        self.vae = vae
        self._latents = ComfyLatents.of(vae)
        patch = self._latents.patch
        self._is_video = vae.time_factor > 1
        # Nodes that make empty latents and masks read these.
        self.latent_channels = vae.latent_channels * patch**2
        self.latent_dim = 3 if self._is_video else 2
        self.downscale_ratio = self.upscale_ratio = vae.space_factor * patch
        self.downscale_index_formula = (vae.time_factor, self.downscale_ratio, self.downscale_ratio)

    def decode(self, samples: Tensor, *_: Any, **__: Any) -> Tensor:
        """[B, C, t, h, w] to [B, T, H, W, 3], or for an image VAE [B, C, h, w] to [B, H, W, 3]."""
        z = samples[:, :, 0] if samples.ndim == 5 and not self._is_video else samples
        z = self._latents.remove((z[:, :, None] if z.ndim == 4 else z).float())
        with self._on_gpu():
            video = torch.cat([frames.float().cpu() for frames in self.vae.decode_stream([z])], dim=2)
        pictures = video.add_(1).div_(2).clamp_(0, 1).movedim(1, -1)
        return pictures if self._is_video else pictures[:, 0]

    def encode(self, pixels: Tensor, *_: Any, **__: Any) -> Tensor:
        """[frames, H, W, 3] to the posterior's mean: [1, C, t, h, w], or for an image VAE [frames, C, h, w].

        As in ComfyUI, the centre is cropped to a whole number of latents, and spare last frames are dropped.
        """
        x = pixels[..., :3].movedim(-1, 1)
        if x.ndim == 4:
            x = x.transpose(0, 1)[None] if self._is_video else x[:, :, None]
        x = x[:, :, : self.vae.encoder.in_scale.trimmed(x.shape[2])]
        rows, columns = (centre(side, self.downscale_ratio) for side in x.shape[3:])
        x = x[..., rows, columns]
        with self._on_gpu():
            chunks = (2 * frames - 1 for frames in x.split(_FRAMES_AT_ONCE, dim=2))
            z = torch.cat(
                [part.float().cpu() for part in self.vae.encode_stream(chunks, sample=False)], dim=2
            )
        z = self._latents.apply(z)
        return z if self._is_video else z[:, :, 0]

    # The tiles' sizes are ignored: the budget decides, and the result is exact.
    decode_tiled = decode
    encode_tiled = encode

    def spacial_compression_decode(self) -> int:
        return self.downscale_ratio

    spacial_compression_encode = spacial_compression_decode

    def temporal_compression_decode(self) -> int | None:
        return self.vae.time_factor if self._is_video else None

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        """Have ComfyUI make room, and give it back afterwards."""
        device = model_management.get_torch_device()
        plan = self.vae.plan or Plan()
        weights = sum(weight.nbytes for weight in self.vae.parameters())
        model_management.free_memory(weights + (plan.memory_bytes or 0), device)
        try:
            self.vae.to(device)
            with torch.no_grad():
                yield
        finally:
            self.vae.cpu()


class HaloVAELoader:
    """Load VAE (exact): a file of `models/vae`, and the GPU memory that it may use above its weights."""

    RETURN_TYPES = ("VAE",)
    FUNCTION = "load"
    CATEGORY = "loaders"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "vae_name": (folder_paths.get_filename_list("vae"),),
                "memory_gib": ("FLOAT", {"default": 6.0, "min": 0.5, "max": 1024.0, "step": 0.5}),
                "dtype": (["bfloat16", "float16", "float32"],),
            }
        }

    def load(self, vae_name: str, memory_gib: float, dtype: str = "bfloat16") -> tuple[ExactVAE]:
        path = folder_paths.get_full_path("vae", vae_name)
        if path is None:
            raise FileNotFoundError(f"{vae_name} is not in ComfyUI's models/vae folder.")
        plan = Plan(memory=int(memory_gib * 2**30))
        return (ExactVAE(load_vae(path, getattr(torch, dtype), plan=plan).requires_grad_(False)),)


NODE_CLASS_MAPPINGS = {"HaloVAELoader": HaloVAELoader}
NODE_DISPLAY_NAME_MAPPINGS = {"HaloVAELoader": "Load VAE (exact)"}
