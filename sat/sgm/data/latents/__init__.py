"""The latent file, a folder of them, and training on it."""

from sgm.data.latents.file import LatentReader

__all__ = ["LatentReader"]
