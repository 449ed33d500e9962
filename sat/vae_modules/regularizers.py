"""Regularisers, which turn the encoder's moments into a latent.

A regulariser is a module that is called as `(moments, seeds, start=0)`, and returns the latent and a dict of
loss terms. One that adds noise has a `sample` attribute, and adds none while that is false. One that does not
take two encoder channels for each latent channel says so in `input_channels`. docs/extending.md has the rest.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.inference.regularizers import LOG_VARIANCE_RANGE, draw_seeds, positional_noise
from sgm.kernels.deferred import wide_dtype

INITIAL_LOG_VARIANCE = -10.0  # noise of variance 1 would drown an untrained encoder's latents
_MAX_LEVELS = 256  # bfloat16 tells no more values in [-1, 1] apart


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


class FSQRegularizer(nn.Module):
    """Finite scalar quantisation (Mentzer et al., 2023): rounds each latent channel to a few values.

    The values lie in [-1, 1], and gradients pass straight through the rounding. It has no weights, adds no
    noise and needs no loss term.

    Args:
        levels: How many values each latent channel takes, from 2 to 256.

    Attributes:
        codebook_size: The number of different tokens, which is the product of `levels`.

    Example:
        >>> fsq = FSQRegularizer([8, 5, 5, 5])
        >>> z, _ = fsq(torch.randn(1, 4, 3, 8, 8))
        >>> tokens = fsq.to_tokens(z)  # [1, 3, 8, 8], each below 1000
        >>> assert torch.equal(fsq.from_tokens(tokens), z)
    """

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__()
        is_list = isinstance(levels, Sequence) and len(levels) > 0
        if not (is_list and all(isinstance(count, int) and 2 <= count <= _MAX_LEVELS for count in levels)):
            raise UserError(
                f"FSQ's levels are {levels!r}. Give a whole number from 2 to {_MAX_LEVELS} for each latent "
                "channel, such as [8, 5, 5, 5]."
            )
        self.levels = tuple(levels)
        self.codebook_size = math.prod(levels)
        if self.codebook_size > torch.iinfo(torch.int64).max:
            raise UserError("FSQ's levels give more codes than a 64-bit token can number. Use fewer levels.")

    def input_channels(self, latent_channels: int) -> tuple[int, ...]:
        """Return the encoder widths that it takes. Of a Gaussian encoder's moments, it quantises the mean."""
        if latent_channels != len(self.levels):
            raise UserError(
                f"FSQ has {len(self.levels)} levels, but the decoder takes {latent_channels} latent "
                "channels. Give one level count for each channel."
            )
        return latent_channels, 2 * latent_channels

    def forward(
        self, moments: Tensor, seeds: Sequence[int] | None = None, start: int = 0
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Quantise the first `C` channels of `moments`. Return the latent `[B, C, t, h, w]`, and no terms."""
        x = moments[:, : len(self.levels)].to(wide_dtype(moments.dtype))
        levels = _by_channel(self.levels, x.device).to(x.dtype)
        # An even count has one more value below zero than above. The shift keeps an input of 0 on a value.
        radius = (levels - 1) / 2
        offset = (1 - levels % 2) / 2
        shift = torch.where(levels > 2, offset / radius, 0).atanh()
        bounded = radius * (x + shift).tanh() - offset
        rounded = bounded.detach().round() + (bounded - bounded.detach())
        return (rounded / (levels // 2)).to(moments.dtype), {}

    def to_tokens(self, z: Tensor) -> Tensor:
        """Return the index of each code in a latent `[B, C, t, h, w]`, as int64 `[B, t, h, w]`.

        The channels are the index's digits, least significant first. `z` has no latent scale applied.
        """
        if z.ndim != 5 or z.shape[1] != len(self.levels):
            raise UserError(f"The latent is {list(z.shape)}, and must be [B, {len(self.levels)}, t, h, w].")
        levels = _by_channel(self.levels, z.device)
        digits = (z.detach().float() * (levels // 2)).round().long() + levels // 2
        return (digits.clamp(min=0).minimum(levels - 1) * _place_values(levels)).sum(1)

    def from_tokens(self, tokens: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the latent `[B, C, t, h, w]` in `dtype` for integer tokens `[B, t, h, w]`."""
        if tokens.ndim != 4 or tokens.is_floating_point():
            raise UserError(
                f"The tokens are {tokens.dtype} {list(tokens.shape)}, and must be integers [B, t, h, w]."
            )
        tokens = tokens.long()
        if len(outside := tokens[(tokens < 0) | (tokens >= self.codebook_size)]):
            raise UserError(
                f"There is a token {int(outside[0])}, but this model's run from 0 to "
                f"{self.codebook_size - 1}. Decode with the model that wrote them."
            )
        levels = _by_channel(self.levels, tokens.device)
        digits = tokens[:, None] // _place_values(levels) % levels
        return ((digits - levels // 2).to(wide_dtype(dtype)) / (levels // 2)).to(dtype)

    def extra_repr(self) -> str:
        return f"levels={list(self.levels)}"


def _by_channel(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device).view(-1, 1, 1, 1)


def _place_values(levels: Tensor) -> Tensor:
    return levels.cumprod(0) // levels
