"""The normalisation that a diffusion model expects of its latents."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from sgm.config.schema import plain
from sgm.errors import UserError, option


@dataclass(frozen=True, eq=False)
class LatentScale:
    """The map `((z - mean) / std - shift_factor) * scaling_factor`, with `mean` and `std` by channel.

    Statistics with 4C entries are by channel and by place in a 2x2 patch.
    `encode` and `decode` never apply it. It is recorded for the code that consumes the latents.

    Attributes:
        is_measured: Whether training measured it, as opposed to a publisher or the user stating it. Scales
            that are the same map are equal, whatever their origin.

    Example:
        >>> scale = LatentScale(0.5, mean=(1.0, 2.0), std=(2.0, 2.0))
        >>> scale.apply(torch.tensor([[5.0, 10.0]]))
        tensor([[1., 2.]])
        >>> scale.remove(_)
        tensor([[ 5., 10.]])
    """

    scaling_factor: float = 1.0
    shift_factor: float = 0.0
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    is_measured: bool = field(default=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("mean", "std"):  # JSON gives lists
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LatentScale) and self._map() == other._map()

    def __hash__(self) -> int:
        return hash(tuple(self._map().values()))

    @classmethod
    def unknown(cls) -> "LatentScale":
        """The scale of a model whose source states none. Every use of it raises `UserError`."""
        return cls(math.nan)  # so that code which reads the factor itself cannot take it for 1

    @classmethod
    def from_record(cls, record: Mapping[str, Any], is_stated: bool = False) -> "LatentScale":
        """Read what `to_record` wrote.

        Args:
            record: Without an `origin`, a scale that changes nothing stands for an unknown one, as it does
                in the first formats of checkpoints and latents.
            is_stated: The file shows in another way that such a scale is meant.
        """
        origin = record.get("origin")
        values = {name: record[name] for name in cls()._map() if name in record}
        scale = cls(**values, is_measured=origin == "measured")
        is_placeholder = origin is None and scale == cls() and not is_stated
        return cls.unknown() if origin == "unknown" or is_placeholder else scale

    def to_record(self) -> dict[str, Any]:
        """The JSON form. It has an `origin` unless its numbers alone tell `from_record` that it is stated."""
        if not self.is_known:
            return {"origin": "unknown"}
        record: dict[str, Any] = plain(self._map())
        if self.is_measured or self == LatentScale():
            record["origin"] = "measured" if self.is_measured else "stated"
        return record

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.scaling_factor)

    @property
    def is_factor_alone(self) -> bool:
        """Whether it has no shift and no statistics."""
        return self == LatentScale(self.scaling_factor)

    def require_known(self, use: str = "Scaling a latent") -> None:
        """Raise `UserError` if the scale is unknown. `use` is what needs it, to begin a sentence."""
        if not self.is_known:
            raise UserError(
                f"{use} needs the model's latent scale, which is unknown: its source does not state one. "
                "Give the one that its diffusion model expects: model.scale_factor=..., or an image VAE's "
                f"config from configs/models/ as {option('config')}, or `vae.set_scaling_factor(...)` in "
                "Python."
            )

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

    def patch_side(self, channels: int) -> int:
        """The side of the patches within which it differs by place, for a latent of so many channels."""
        return math.isqrt(max(channels, len(self.mean or ()), len(self.std or ())) // channels)

    def as_statistics(self, count: int) -> tuple[list[float], list[float]]:
        """The same map as `count` means and deviations alone: by channel, or by place in a patch."""
        self.require_known()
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
            return LatentScale(mean=tuple(mean.tolist()), std=tuple(std.tolist()), is_measured=True)
        variance = std.square().mean() + mean.var(correction=0)  # within the channels, and between them
        shift = mean.mean().item() if self.shift_factor else 0.0
        return LatentScale(variance.rsqrt().item(), shift, is_measured=True)

    def _map(self) -> dict[str, Any]:
        """The fields that define the map, or none if it is unknown."""
        names = [each.name for each in fields(self) if each.compare] if self.is_known else []
        return {name: getattr(self, name) for name in names}

    def _statistics(self, z: Tensor) -> tuple[Tensor, Tensor]:
        self.require_known()
        return _spread(self.mean or (0,), z), _spread(self.std or (1,), z)


def _spread(values: tuple[float, ...], z: Tensor) -> Tensor:
    """Values by channel, or by channel, row and column of a patch, in a shape that broadcasts over `z`."""
    if z.ndim < 4 or (side := math.isqrt(len(values) // z.shape[1])) < 2:
        return z.new_tensor(values).view(-1, *[1] * (z.ndim - 2))
    patch = z.new_tensor(values).view(-1, *[1] * (z.ndim - 4), side, side)
    height, width = z.shape[-2:]
    return patch.tile(height // side + 1, width // side + 1)[..., :height, :width]


def _map_moments(affine: Callable[[Tensor], Tensor], moments: Tensor) -> Tensor:
    mean, log_variance = moments.chunk(2, dim=1)
    gain = affine(torch.ones_like(mean)) - affine(torch.zeros_like(mean))
    return torch.cat([affine(mean), log_variance + gain.square().log()], dim=1)
