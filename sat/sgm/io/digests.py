"""Digests that tell whether two names, two files, or the weights of two models are the same."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor


def name_digest(name: str) -> str:
    """Twelve hex digits that stand for a private name or path. Runs store them, so they must never change."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


def file_digest(path: Path) -> str:
    """The file's SHA-256, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_digest(
    weights: Mapping[str, Tensor], precision: torch.dtype = torch.float32, *, by_name: bool = False
) -> str:
    """Sixteen hex digits of the values' SHA-256. Runs and latents store them, so they must never change.

    Args:
        precision: The type to which the values are rounded first.
        by_name: Take the weights in the order of their names, and include those and their shapes.
    """
    digest = hashlib.sha256()
    for name in sorted(weights) if by_name else weights:
        weight = weights[name]
        if by_name:
            digest.update(f"{name}{list(weight.shape)}".encode())
        digest.update(weight.to("cpu", precision).float().flatten().numpy().data)
    return digest.hexdigest()[:16]
