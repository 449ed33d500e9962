"""What is measured: a full-size model with released or seeded random weights, and its inputs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.released_weights import REPOSITORIES, cached
from sgm.config import load_config
from vae_modules import Plan, load_vae
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.weights.matching import match_weights
from vae_modules.weights.minimax import MiniMaxH3

_LTX_1024 = {  # the decoder from LTX-Video 0.9.1 on
    "decoder_block_out_channels": (256, 512, 1024),
    "decoder_spatio_temporal_scaling": (True,) * 3,
    "upsample_residual": (True,) * 3,
    "upsample_factor": (2, 2, 2),
    "timestep_conditioning": True,
}
_STABLE_DIFFUSION = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
PUBLISHED: dict[str, tuple[str, dict[str, Any]]] = {
    "cogvideox": ("AutoencoderKLCogVideoX", {}),
    "wan": ("AutoencoderKLWan", {}),
    "wan2_2": (
        "AutoencoderKLWan",
        {
            "base_dim": 160,
            "decoder_base_dim": 256,
            "z_dim": 48,
            "is_residual": True,
            "patch_size": 2,
            "in_channels": 12,
            "out_channels": 12,
            "scale_factor_spatial": 16,
            "latents_mean": [0.0] * 48,
            "latents_std": [1.0] * 48,
        },
    ),
    "stable_diffusion": ("AutoencoderKL", _STABLE_DIFFUSION),
    "sdxl": ("AutoencoderKL", _STABLE_DIFFUSION),
    "qwen_image": ("AutoencoderKLQwenImage", {}),
    "qwen_image2_1": ("AutoencoderKLQwenImage21", {}),
    "flux2": ("AutoencoderKLFlux2", {}),
    "hunyuan_video": ("AutoencoderKLHunyuanVideo", {}),
    "hunyuan_video1_5": ("AutoencoderKLHunyuanVideo15", {}),
    "minimax_h3": ("AutoencoderKLMiniMaxH3", {}),
    "ltx090": ("AutoencoderKLLTXVideo", {}),
    "ltx091": (
        "AutoencoderKLLTXVideo",
        _LTX_1024
        | {"decoder_layers_per_block": (5, 6, 7, 8), "decoder_inject_noise": (True,) * 3 + (False,)},
    ),
    "ltx_video": (
        "AutoencoderKLLTXVideo",
        {
            **_LTX_1024,
            "block_out_channels": (128, 256, 512, 1024, 2048),
            "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
            "layers_per_block": (4, 6, 6, 2, 2),
            "spatio_temporal_scaling": (True,) * 4,
            "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
            "decoder_layers_per_block": (5, 5, 5, 5),
            "decoder_inject_noise": (False,) * 4,
        },
    ),
    "ltx2": ("AutoencoderKLLTX2Video", {"decoder_causal": False}),
    "ltx2_3": (
        "AutoencoderKLLTX2Video",
        {
            "block_out_channels": (256, 512, 1024, 1024),
            "layers_per_block": (4, 6, 4, 2, 2),
            "decoder_block_out_channels": (256, 512, 512, 1024),
            "decoder_layers_per_block": (4, 6, 4, 2, 2),
            "decoder_spatio_temporal_scaling": (True,) * 4,
            "decoder_inject_noise": (False,) * 5,
            "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
            "upsample_residual": (False,) * 4,
            "upsample_factor": (2, 2, 1, 2),
            "decoder_causal": False,
            "decoder_spatial_padding_mode": "zeros",
        },
    ),
}
"""Each model's diffusers class, and the options in which it differs from that class's defaults."""

WITHOUT_PEER = ("seedvr2",)
"""The files of configs/models for which diffusers has no class. Only our own work is counted."""

GPU_SIZES = {  # frames, height, width
    "cogvideox": {"decode": (49, 480, 720), "encode": (49, 480, 720), "train": (17, 256, 256)},
    "wan": {"decode": (81, 480, 832), "encode": (81, 480, 832), "train": (17, 256, 256)},
    "wan2_2": dict.fromkeys(["decode", "encode"], (121, 704, 1280)),
    **{
        name: dict.fromkeys(["decode", "encode"], (1, 1024, 1024))
        for name in ("qwen_image", "qwen_image2_1", "flux2", *REPOSITORIES)
    },
    "seedvr2": dict.fromkeys(["decode", "encode"], (33, 720, 1280)),
    "hunyuan_video": dict.fromkeys(["decode", "encode"], (33, 480, 832)),
    "hunyuan_video1_5": dict.fromkeys(["decode", "encode"], (33, 480, 832)),
    "minimax_h3": dict.fromkeys(["decode", "encode"], (124, 768, 1344)),
    **{name: dict.fromkeys(["decode", "encode"], (121, 512, 768)) for name in PUBLISHED if "ltx" in name},
}


def shipped_model(name: str, dtype: torch.dtype, device: str, plan: Plan | None = None) -> VideoAutoencoder:
    """The model of a file of configs/models, with random weights."""
    config = load_config([Path(__file__).parents[1] / "configs" / "models" / f"{name}.yaml"])
    return load_vae(None, dtype, device, plan, config=config.get("model"))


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

    @property
    def weights(self) -> str:
        return "released" if self._released_folder() else "random"

    def _released_folder(self) -> Path | None:
        return cached(self.family) if self.family in REPOSITORIES and self.device != "meta" else None

    def peer(self) -> Any:
        """diffusers' model at its published size, with the released weights if they are cached."""
        import diffusers

        if self.family in WITHOUT_PEER:
            raise SystemExit(
                f"diffusers has no {self.family} to compare with. The section roofline counts ours."
            )
        class_name, options = PUBLISHED[self.family]
        if folder := self._released_folder():
            model = getattr(diffusers, class_name).from_pretrained(folder).eval()
            return torch.nn.Module.to(model, self.device, self.dtype)
        torch.manual_seed(0)
        with torch.device(self.device):
            model = getattr(diffusers, class_name)(**options).eval()
        if self.family == "hunyuan_video":  # its tiles in time give another result, and are slower
            model.use_framewise_encoding = model.use_framewise_decoding = False
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if ("norm" in name and "conv" not in name) or name.endswith((".scale1", ".scale2")):
                    parameter.add_(0.2 * torch.randn_like(parameter))
        return torch.nn.Module.to(model, self.dtype)

    def ours(self, peer: Any = None, **plan: Any) -> VideoAutoencoder:
        if self.family in WITHOUT_PEER:
            return shipped_model(self.family, self.dtype, self.device, Plan(kernels=self.kernels, **plan))
        peer = peer or self.peer()
        is_large = self.family == "minimax_h3"
        vae = load_vae(
            peer, self.dtype, "meta" if is_large else self.device, Plan(kernels=self.kernels, **plan)
        )
        if is_large:  # as under `accelerate`: diffusers' pixels, and one copy of the 10 GB of weights
            MiniMaxH3().follow(vae, peer)
            weights = peer.state_dict()
            names = match_weights(vae, weights, self.family)
            vae.load_state_dict({ours: weights[theirs] for ours, theirs in names.items()}, assign=True)
        return vae

    def video(self) -> Tensor:
        channels = replace(self, device="meta").ours().encoder.in_channels
        return self._noise(channels, *self.size).clamp(-1, 1)

    def latent(self) -> Tensor:
        vae, (frames, *sides) = replace(self, device="meta").ours(), self.size
        size = (vae.timeline.latents(frames), *(side // vae.space_factor for side in sides))
        return self._noise(vae.latent_channels, *size)

    def _noise(self, *shape: int) -> Tensor:
        if self.device == "meta":
            return torch.empty(1, *shape, device="meta", dtype=self.dtype)
        # Values that bfloat16 holds exactly, so that every type gets the same input.
        noise = torch.randn(1, *shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        return noise.to(self.device, self.dtype)
