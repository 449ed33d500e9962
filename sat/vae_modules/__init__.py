"""The model families, their weights, the autoencoder and the two commands."""
