"""Whether a run measures its model's latent scale, or keeps the one that it was given."""

import logging

from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.metrics import LatentMeter

logger = logging.getLogger(__name__)


class ScalePolicy:
    """Only a request replaces a published scale, known to us or not: diffusion models depend on it.

    Args:
        model: The model whose `latent_scale` this sets.
        is_asked: `args.refit_scale`.
        is_stated: Whether the config gives `model.scale_factor`.
        is_random: Whether the run started from random weights, which no published scale describes.
        trains_latents: Whether steps will change the encoder or the regulariser.

    Attributes:
        is_fitted: Whether `observe` sets the scale.
    """

    def __init__(
        self, model: Autoencoder, is_asked: bool, is_stated: bool, is_random: bool, trains_latents: bool
    ) -> None:
        self._model = model
        is_ours = model.latent_scale.is_measured
        self.is_fitted = is_asked or (trains_latents if is_ours else is_random and not is_stated)
        self._may_drift = trains_latents or not is_ours

    def observe(self, latents: LatentMeter) -> None:
        """Take the statistics of unscaled latents: fit the scale to them, or log how well it fits."""
        scale = self._model.latent_scale
        if self.is_fitted:
            self._model.latent_scale = scale.fitted(latents.mean, latents.std)
        elif self._may_drift:
            logger.info(
                "The latent scale %s, and the latents' measured deviation %s is %.4g. "
                "args.refit_scale=true measures a new scale.",
                "is kept" if scale.is_known else "stays unknown",
                "under it" if scale.is_known else "without one",
                _deviation(latents, scale if scale.is_known else LatentScale()),
            )


def _deviation(latents: LatentMeter, scale: LatentScale) -> float:
    """The standard deviation of all values of the scaled latents."""
    channels = len(latents.mean)
    count = max(channels, len(scale.mean or ()), len(scale.std or ()))  # more, if it is by place in a patch
    offset, divisor = (
        latents.mean.new_tensor(each).view(channels, -1) for each in scale.as_statistics(count)
    )
    mean = (latents.mean[:, None] - offset) / divisor
    std = latents.std[:, None] / divisor
    return (std.square().mean() + mean.var(correction=0)).sqrt().item()
