"""The noise that the decoder trains under: `args.latent_noise`."""

from collections.abc import Sequence

from torch import Tensor

from sgm.inference.regularizers import positional_noise
from sgm.kernels.deferred import wide_dtype
from sgm.metrics.latent_structure import channel_statistics
from sgm.training.repeatability import derive_seed

_LEVEL, _NOISE = 1, 2  # apart from each other, and from the posterior's noise


def with_noise(latent: Tensor, seeds: Sequence[int], largest: float) -> Tensor:
    """Add Gaussian noise to latents `[B, C, t, h, w]`. Each clip's depends on that clip and its seed alone.

    Its deviation is a share of each channel's own in the clip, drawn evenly from 0 to `largest`. That
    deviation keeps its gradient, or the encoder would inflate the latent in vain to drown the noise.
    """
    z = latent.to(wide_dtype(latent.dtype))
    noise = positional_noise([derive_seed(seed, _NOISE) for seed in seeds], z.shape[1:])
    for clip, seed in zip(noise, seeds, strict=True):
        clip *= largest * derive_seed(seed, _LEVEL) / 2**32
    _, deviation = channel_statistics(z)
    return (z + deviation * noise.to(z, non_blocking=True)).to(latent.dtype)
