"""Calling any regulariser, a user's included. docs/extending.md has their contract."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from sgm.layers.twins import Twins

LOG_VARIANCE_RANGE = (-30.0, 20.0)
"""To which a Gaussian posterior is clamped, in the model and when stored moments are sampled."""


def input_channels(regularizer: Any, latent_channels: int) -> Sequence[int]:
    """Return the encoder widths from which `regularizer` can make a latent of `latent_channels`."""
    stated = getattr(regularizer, "input_channels", None)
    return (2 * latent_channels,) if stated is None else stated(latent_channels)


def without_sampling(regularizer: Any) -> Any:
    """Return a regulariser that adds no noise. One that does is copied, as threads may share it."""
    if not _samplers(regularizer):
        return regularizer
    is_module = isinstance(regularizer, nn.Module)
    quiet = Twins(regularizer).of(regularizer) if is_module else copy.copy(regularizer)
    for sampler in _samplers(quiet):
        sampler.sample = False
    return quiet


def _samplers(regularizer: Any) -> list[Any]:
    """Return those that add noise, of a regulariser and any that it wraps."""
    parts = regularizer.modules() if isinstance(regularizer, nn.Module) else [regularizer]
    return [part for part in parts if getattr(part, "sample", None) is True]


def draw_seeds(count: int) -> list[int]:
    """Return `count` seeds from PyTorch's global generator, which `torch.manual_seed` fixes."""
    return torch.randint(2**62, (count,), device="cpu").tolist()
