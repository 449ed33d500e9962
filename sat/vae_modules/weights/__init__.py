"""Weights in and out: the file formats, and one adapter for each model family.

The autoencoder imports this package, so nothing in it imports the autoencoder at run time.
"""

from vae_modules.weights.matching import load_into

__all__ = ["load_into"]
