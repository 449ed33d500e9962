"""Load and export weights: the file formats, and one adapter for each model family.

The autoencoder imports this package, which therefore knows it only as `family.Autoencoder`.
"""

from vae_modules.weights.sources import load_into

__all__ = ["load_into"]
