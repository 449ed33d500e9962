"""The normalisation that a diffusion model expects of its latents."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LatentScale:
    """The map `((z - mean) / std - shift_factor) * scaling_factor`, with `mean` and `std` by channel.

    Statistics with 4C entries are by channel and by place in a 2x2 patch, as Flux.2's are.
    `encode` and `decode` never apply it. It is recorded for the code that consumes the latents.

    Example:
        >>> scaled = vae.latent_scale.apply(vae.encode(video))
        >>> video = vae.decode(vae.latent_scale.remove(scaled))
    """

    scaling_factor: float = 1.0
    shift_factor: float = 0.0
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("mean", "std"):  # JSON gives lists
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(values))

    def apply(self, z: Tensor) -> Tensor:
        """Scale latents `[B, C, ...]` for the diffusion model."""
        mean, std = self._statistics(z)
        return ((z - mean) / std - self.shift_factor) * self.scaling_factor

    def remove(self, z: Tensor) -> Tensor:
        """Undo `apply`."""
        mean, std = self._statistics(z)
        return (z / self.scaling_factor + self.shift_factor) * std + mean

    def apply_to_moments(self, moments: Tensor) -> Tensor:
        """Scale means and log-variances, `[B, 2C, ...]`, so that samples of them come out scaled."""
        return _map_moments(self.apply, moments)

    def remove_from_moments(self, moments: Tensor) -> Tensor:
        """Undo `apply_to_moments`."""
        return _map_moments(self.remove, moments)

    def as_statistics(self, count: int) -> tuple[list[float], list[float]]:
        """The same map as `count` means and deviations alone: by channel, or by place in a patch."""
        means, stds = (
            [value for value in values for _ in range(count // len(values))]
            for values in (self.mean or (0.0,), self.std or (1.0,))
        )
        shifted = [mean + self.shift_factor * std for mean, std in zip(means, stds, strict=True)]
        return shifted, [std / self.scaling_factor for std in stds]

    def fitted(self, mean: Tensor, std: Tensor) -> "LatentScale":
        """The scale that gives latents with this `[C]` mean and deviation a deviation of 1.

        It has this scale's form (by channel, a factor and a shift, or a factor), since each family's
        pipelines read only their own. Statistics that are zero or not finite leave the scale as it is.
        """
        if not (std.isfinite().all() and std.min() > 0):
            return self
        if self.std is not None:
            return LatentScale(mean=tuple(mean.tolist()), std=tuple(std.tolist()))
        variance = std.square().mean() + mean.var(correction=0)  # within the channels, and between them
        return LatentScale(variance.rsqrt().item(), mean.mean().item() if self.shift_factor else 0.0)

    def _statistics(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return _spread(self.mean or (0,), z), _spread(self.std or (1,), z)


def _spread(values: tuple[float, ...], z: Tensor) -> Tensor:
    """Values by channel, or by channel, row and column of a patch, in a shape that broadcasts over `z`."""
    if z.ndim < 4 or (side := math.isqrt(len(values) // z.shape[1])) < 2:
        return z.new_tensor(values).view(-1, *[1] * (z.ndim - 2))
    patch, (height, width) = z.new_tensor(values).view(-1, *[1] * (z.ndim - 4), side, side), z.shape[-2:]
    return patch.tile(height // side + 1, width // side + 1)[..., :height, :width]


def _map_moments(affine: Callable[[Tensor], Tensor], moments: Tensor) -> Tensor:
    mean, log_variance = moments.chunk(2, dim=1)
    gain = affine(torch.ones_like(mean)) - affine(torch.zeros_like(mean))
    return torch.cat([affine(mean), log_variance + gain.square().log()], dim=1)
