"""The training and sampling commands."""
