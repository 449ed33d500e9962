"""Random clips for training."""
