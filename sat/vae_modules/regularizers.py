"""Regularisers, which turn the encoder's moments into a latent.

A regulariser is a module that is called as `(moments, seeds, start=0)`, and returns the latent and a dict of
loss terms. One that adds noise has a `sample` attribute, and adds none while that is false.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sgm.kernels.deferred import wide_dtype

LOG_VARIANCE_RANGE = (-30.0, 20.0)


class DiagonalGaussianRegularizer(nn.Module):
    """The VAE's Gaussian posterior. It gives a sample, or the mean if `sample` is false."""

    def __init__(self, sample: bool = True) -> None:
        super().__init__()
        self.sample = sample

    def forward(
        self, moments: Tensor, seeds: Sequence[int] | None = None, start: int = 0
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Draw a latent, and measure the KL divergence from the standard normal.

        Args:
            moments: `[B, 2C, t, h, w]`: the mean, then the log-variance.
            seeds: One seed for each clip. By default they come from PyTorch's global generator.
            start: The index of the first latent frame, so that chunks get the noise of the whole clip.

        Returns:
            The latent `[B, C, t, h, w]`, and `{"kl_loss": scalar}`, summed over a clip and averaged over `B`.
        """
        mean, log_variance = moments.to(wide_dtype(moments.dtype)).chunk(2, dim=1)
        log_variance = log_variance.clamp(*LOG_VARIANCE_RANGE)
        kl_loss = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / (2 * len(moments))
        z = mean
        if self.sample:
            noise = positional_noise(draw_seeds(len(mean)) if seeds is None else seeds, mean.shape[1:], start)
            z = mean + (log_variance / 2).exp() * noise.to(mean, non_blocking=True)
        return z.to(moments.dtype), {"kl_loss": kl_loss}


@contextmanager
def without_sampling(regularizer: Any) -> Iterator[None]:
    """Turn off `sample` in a regulariser and in any that it wraps."""
    parts = regularizer.modules() if isinstance(regularizer, nn.Module) else [regularizer]
    samplers: list[Any] = [part for part in parts if getattr(part, "sample", None) is True]
    for sampler in samplers:
        sampler.sample = False
    try:
        yield
    finally:
        for sampler in samplers:
            sampler.sample = True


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
