"""Calling any regulariser, a user's included. docs/extending.md has their contract."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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


def positional_noise(seeds: Sequence[int], shape: Sequence[int], start: int = 0) -> Tensor:
    """Return standard normal noise `[len(seeds), C, t, h, w]`, for a `shape` of `(C, t, h, w)`.

    Each frame depends only on its clip's seed and on its own index, which counts from `start`.
    """
    channels, frames, *size = shape
    noise = np.empty((len(seeds), frames, channels, *size), dtype=np.float32)
    for clip, seed in zip(noise, seeds, strict=True):
        for index, frame in enumerate(clip, start):
            np.random.default_rng([seed % 2**64, index]).standard_normal(dtype=np.float32, out=frame)
    return torch.from_numpy(noise).transpose(1, 2)
