"""Boxes, and tensors that are read a box at a time. Nothing here knows a rank."""
