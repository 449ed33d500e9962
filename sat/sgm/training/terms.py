"""Loss terms for `AutoencoderLoss`'s `terms`, and a pixel loss for its `pixel_config`.

A term is called as `term(clips, reconstruction, context)`, with two videos `[B, C, T, H, W]` in [-1, 1] and a
`LossContext`, and returns a scalar.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sgm.config.checks import check_setting
from sgm.errors import UserError
from sgm.metrics.latent_structure import (
    MIN_CORRELATED_CHANNELS,
    WINDOW,
    channel_statistics,
    local_correlation,
    shrunk,
)
from sgm.training.losses import LossContext

_TIME, _HEIGHT, _WIDTH = 2, 3, 4


class TemporalDifferenceLoss(nn.Module):
    """The L1 error of the changes from frame to frame, which penalises flicker. It is 0 for an image."""

    def forward(self, clips: Tensor, reconstruction: Tensor, context: LossContext) -> Tensor:
        """Return the scalar error between two videos `[B, C, T, H, W]`."""
        errors = (reconstruction - clips).diff(dim=_TIME).abs()
        return errors.sum() / max(errors.numel(), 1)


class WaveletLoss(nn.Module):
    """The L1 error of the detail bands of an orthonormal 3-D Haar transform, averaged over its levels.

    An axis of odd length is padded with its first entry, so that frame 0 stands alone, as in the latent.

    Args:
        levels: How many times the transform is applied, each time to the last one's smooth band.
    """

    def __init__(self, levels: int = 2) -> None:
        super().__init__()
        check_setting(1 <= levels <= 16, "The wavelet loss's levels", levels, "from 1 to 16")
        self.levels = levels

    def forward(self, clips: Tensor, reconstruction: Tensor, context: LossContext) -> Tensor:
        """Return the scalar error between two videos `[B, C, T, H, W]`."""
        smooth = reconstruction - clips  # the transform is linear
        errors = []
        for _ in range(self.levels):
            bands = [smooth]
            for dim in (_TIME, _HEIGHT, _WIDTH):
                bands = [half for band in bands for half in _haar(band, dim)]
            smooth, *details = bands
            errors += [band.abs().mean() for band in details]
        return torch.stack(errors).mean()


def _haar(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if x.shape[dim] % 2:
        x = torch.cat([x.narrow(dim, 0, 1), x], dim)
    even, odd = x.unflatten(dim, (-1, 2)).unbind(dim + 1)
    return (even + odd) / math.sqrt(2), (even - odd) / math.sqrt(2)


class ScaleEquivarianceLoss(nn.Module):
    """The L1 error between the shrunken clips and what the shrunken latent decodes to.

    It keeps fine detail in the latent's high frequencies, which suits diffusion models (Skorokhodov et al.,
    2025). It costs one more decoding, at the smaller size.

    Args:
        factors: What to divide the height and width by. The steps take them in turn.
    """

    def __init__(self, factors: Sequence[int] = (2, 4)) -> None:
        super().__init__()
        check_setting(
            min(factors, default=0) >= 2, "Scale equivariance's factors", factors, "at least 2 each"
        )
        self.factors = tuple(factors)

    def forward(self, clips: Tensor, reconstruction: Tensor, context: LossContext) -> Tensor:
        """Return the scalar error for `clips`, `[B, C, T, H, W]`, and their `context.latent`."""
        assert context.latent is not None
        model = context.model
        size = clips.shape[_HEIGHT:]
        space = model.decoder.out_scale.space
        if min(size) < (least := max(self.factors) * space):
            raise UserError(
                f"Scale equivariance by {max(self.factors)} needs frames of at least {least}x{least}, and "
                f"these are {size[0]}x{size[1]}. Lower its factors, or raise data.params.size."
            )
        factor = self.factors[context.step % len(self.factors)]
        rows, columns = (length // (factor * space) for length in size)
        with context.precision.autocast():
            decoded = model.decode(shrunk(context.latent, factor, rows, columns))
        target = shrunk(clips, factor, *decoded.shape[_HEIGHT:])
        return (decoded[:, :, : clips.shape[_TIME]].to(target) - target).abs().mean()


class LocalCorrelationLoss(nn.Module):
    """SSVAE's local correlation regularisation (Liu et al., 2025), which favours low frequencies.

    It is how far each clip's `local_correlation` falls short of a threshold. Each clip is standardised by its
    own statistics, so the batch's division changes nothing.

    Args:
        threshold: The correlation from which there is no penalty.
    """

    needs_encoder = True

    def __init__(self, threshold: float = 0.75) -> None:
        super().__init__()
        check_setting(0 < threshold <= 1, "The local correlation's threshold", threshold, "in (0, 1]")
        self.threshold = threshold

    def forward(self, clips: Tensor, reconstruction: Tensor, context: LossContext) -> Tensor:
        """Return the scalar penalty on `context.latent`."""
        assert context.latent is not None
        _, channels, _, rows, columns = context.latent.shape
        if channels < MIN_CORRELATED_CHANNELS or min(rows, columns) < WINDOW:
            raise UserError(
                f"Local correlation needs a latent of at least {MIN_CORRELATED_CHANNELS} channels and "
                f"{WINDOW}x{WINDOW} positions, and this has {channels} and {rows}x{columns}. Raise "
                "data.params.size, or drop the term."
            )
        mean, deviation = channel_statistics(context.latent)
        frames = ((context.latent - mean) / deviation).split(1, dim=_TIME)
        correlation = local_correlation(frames, across_time=not context.model.encoder.is_for_images)
        return (self.threshold - correlation).relu().mean()


class RMSELoss(nn.Module):
    """A pixel loss: each clip's root mean squared error, averaged over the batch.

    Unlike the batch's MSE, it does not let a few hard clips decide the gradient.
    """

    def forward(self, reconstruction: Tensor, clips: Tensor) -> Tensor:
        """Return the scalar error between two videos `[B, C, T, H, W]`."""
        errors = (reconstruction - clips).square().flatten(1).mean(1)
        return (errors + 1e-4).sqrt().mean()  # the root is infinitely steep at 0
