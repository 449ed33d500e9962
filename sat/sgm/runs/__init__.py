"""What a training run stores, and how to read it. Loading a model needs this, and not the trainer."""
