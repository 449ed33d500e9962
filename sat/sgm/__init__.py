"""Parallel layers, data and training for video autoencoders. Knows no particular VAE."""
