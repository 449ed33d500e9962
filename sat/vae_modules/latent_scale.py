"""How a diffusion model wants its latents scaled."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LatentScale:
    """`encode` and `decode` never apply it: it is recorded for whoever consumes the latents."""

    scaling_factor: float = 1.0
    shift_factor: float = 0.0
    mean: tuple[float, ...] | None = None  # by channel
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("mean", "std"):  # JSON gives lists
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(values))

    def apply(self, z: Tensor) -> Tensor:
        mean, std = self._statistics(z)
        return ((z - mean) / std - self.shift_factor) * self.scaling_factor

    def remove(self, z: Tensor) -> Tensor:
        mean, std = self._statistics(z)
        return (z / self.scaling_factor + self.shift_factor) * std + mean

    def _statistics(self, z: Tensor) -> tuple[Tensor, Tensor]:
        shape = (-1, *[1] * (z.ndim - 2))
        return z.new_tensor(self.mean or [0]).view(shape), z.new_tensor(self.std or [1]).view(shape)
