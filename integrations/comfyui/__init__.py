"""ComfyUI nodes whose VAEs encode and decode exactly at any size, within a memory budget."""

import torch

# Installing leaves ComfyUI's PyTorch as it is, so pip has not checked it.
if torch.__version__ < "2.11":
    raise ImportError(f"Halo VAE needs PyTorch 2.11 or later, and ComfyUI has {torch.__version__}.")

from .nodes import HaloVAEDecodeToVideo, HaloVAELoader, HaloVAEMakeExact

NODE_CLASS_MAPPINGS = {
    "HaloVAELoader": HaloVAELoader,
    "HaloVAEMakeExact": HaloVAEMakeExact,
    "HaloVAEDecodeToVideo": HaloVAEDecodeToVideo,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "HaloVAELoader": "Load VAE (exact)",
    "HaloVAEMakeExact": "Make VAE Exact",
    "HaloVAEDecodeToVideo": "VAE Decode to Video File",
}
