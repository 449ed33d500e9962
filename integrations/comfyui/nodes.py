"""The nodes: their inputs, and what they return to ComfyUI."""

import itertools
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management
from torch import Tensor

from sgm.data import VideoWriter
from sgm.errors import UserError

from .exact_vae import ExactVAE
from .origins import FileOrigin, LoadedOrigin

_MEMORY_INPUT = (
    "FLOAT",
    {
        "default": 6.0,
        "min": 0.05,
        "max": 1024.0,
        "step": 0.05,
        "tooltip": "The memory that a call may use above the weights. Less is slower, and as exact.",
    },
)


class HaloVAELoader:
    DESCRIPTION = "Loads a VAE that encodes and decodes without seams, within a memory budget."
    RETURN_TYPES = ("VAE",)
    FUNCTION = "load"
    CATEGORY = "loaders"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "vae_name": (folder_paths.get_filename_list("vae"),),
                "memory_gib": _MEMORY_INPUT,
                "dtype": (["auto", "bfloat16", "float16", "float32"],),
            }
        }

    def load(self, vae_name: str, memory_gib: float, dtype: str = "auto") -> tuple[ExactVAE]:
        origin = FileOrigin(Path(folder_paths.get_full_path_or_raise("vae", vae_name)))
        device = model_management.vae_device()
        if dtype == "auto":
            chosen = model_management.vae_dtype(device, [torch.bfloat16, torch.float32])
        else:
            chosen = getattr(torch, dtype)
        return (ExactVAE(origin, memory_gib, chosen, device),)


class HaloVAEMakeExact:
    DESCRIPTION = "Makes a loaded VAE, such as a checkpoint's, run without seams within a memory budget."
    RETURN_TYPES = ("VAE",)
    FUNCTION = "convert"
    CATEGORY = "latent"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",), "memory_gib": _MEMORY_INPUT}}

    def convert(self, vae: Any, memory_gib: float) -> tuple[ExactVAE]:
        vae.throw_exception_if_invalid()
        origin = vae.origin if isinstance(vae, ExactVAE) else LoadedOrigin(vae)
        return (ExactVAE(origin, memory_gib, vae.vae_dtype, vae.device),)


class HaloVAEDecodeToVideo:
    DESCRIPTION = "Decodes straight to a video file, so that memory does not grow with the video's length."
    RETURN_TYPES = ()
    FUNCTION = "save"
    OUTPUT_NODE = True
    CATEGORY = "image/video"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "samples": ("LATENT",),
                "vae": ("VAE", {"tooltip": "From Load VAE (exact) or Make VAE Exact."}),
                "fps": ("FLOAT", {"default": 16.0, "min": 0.01, "max": 1000.0, "step": 0.01}),
                "filename_prefix": ("STRING", {"default": "video/ComfyUI"}),
                "format": (["mp4", "webm", "mkv", "mov"],),
                "lossless": ("BOOLEAN", {"default": False}),
            }
        }

    def save(
        self,
        samples: dict[str, Tensor],
        vae: Any,
        fps: float,
        filename_prefix: str,
        format: str,
        lossless: bool,
    ) -> dict[str, Any]:
        if not isinstance(vae, ExactVAE):
            raise UserError("This VAE cannot stream. Pass it through Make VAE Exact first.")
        videos = vae.videos_in(samples["samples"])
        height, width = (side * vae.upscale_ratio for side in videos[0].shape[-2:])
        folder, stem, first_number, subfolder, _ = folder_paths.get_save_image_path(
            filename_prefix, folder_paths.get_output_directory(), width, height
        )
        # ComfyUI's number may be taken: it is always 1 for a prefix that ends in a slash.
        names = (f"{stem}_{number:05}_.{format}" for number in itertools.count(first_number))
        free_names = (name for name in names if not Path(folder, name).exists())
        saved = []
        for video, name in zip(videos, free_names, strict=False):
            with VideoWriter(Path(folder, name), fps, lossless=lossless) as writer:
                vae.decode_into(video, writer.write)
            saved.append({"filename": name, "subfolder": subfolder, "type": "output"})
        return {"ui": {"images": saved, "animated": (True,)}}
