"""Translate the names of weights, for the adapters."""

import re
from collections.abc import Callable

from sgm.io.tensor_files import Tensors

Rule = tuple[str, str | Callable[[re.Match[str]], str]]

# Latent Diffusion's code began the names that most publishers' files still have.
TO_LDM: tuple[Rule, ...] = (
    (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
    (r"(down|up)_blocks", r"\1"),
    (r"samplers\.0", "sample"),
    ("resnets", "block"),
    ("conv_shortcut", "nin_shortcut"),
)
"""From diffusers' names for the levels and their blocks. The levels keep their numbers."""


def rename(key: str, *rules: Rule) -> str:
    """Apply each `(pattern, replacement)` to `key` in turn."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def lift_quant_convs(key: str) -> str:
    """Move the 1x1 latent convolutions out of the encoder and decoder, where diffusers has them."""
    return re.sub(r"^(?:encoder|decoder)\.(?=(?:post_)?quant_conv\.)", "", key)


def renamed(tensors: Tensors, *rules: Rule) -> Tensors:
    """Return `tensors` with each name put through `rename`."""
    return {rename(key, *rules): tensor for key, tensor in tensors.items()}
