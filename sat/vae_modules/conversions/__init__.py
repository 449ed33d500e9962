"""Make another kind of model from a trained one, and keep its weights."""
