"""Measure a model on a fixed set of clips."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from sgm.errors import UserError
from sgm.metrics import ClipMeter, ImageDistance, LatentMeter, mean_scores
from sgm.parallel.distributed import all_gather_object
from sgm.training.precision import Precision
from sgm.training.protocol import Autoencoder

# Pixels lie in [-1, 1]. A model whose output has a larger mean magnitude than this has diverged.
MAX_MAGNITUDE = 100


@dataclass(frozen=True)
class Validation:
    scores: dict[str, float]
    latents: LatentMeter
    has_diverged: bool
    frames_per_second: float
    side_by_side: torch.Tensor | None  # this replica's first clip, left of its reconstruction


def validate(
    model: Autoencoder, clips: Iterable[torch.Tensor], precision: Precision, perceptual: ImageDistance | None
) -> Validation:
    """Reconstruct this replica's `clips` through the noiseless latent, and pool all replicas' figures."""
    scores, latents, side_by_side = [], LatentMeter(), None
    diverged, frames, start = False, 0, time.perf_counter()
    for clip in clips:
        length, height, width = clip.shape[2:]
        with precision.autocast():
            latent = model.encode(clip, sample=False)
            reconstruction = model.decode(latent)[0, :, :length, :height, :width].float()
        if model.grid.rank > 0:
            continue
        frames += length
        diverged |= not reconstruction.abs().mean() <= MAX_MAGNITUDE  # NaN too
        reconstruction = reconstruction.clamp(-1, 1)
        latents.update(latent)
        meter = ClipMeter(perceptual)
        meter.update(clip[0], reconstruction)
        scores.append(meter.result())
        if side_by_side is None:
            side_by_side = torch.cat([clip[0], reconstruction], dim=-1).cpu()
    pooled = mean_scores(clip for replica in all_gather_object(scores) for clip in replica)
    speed = sum(all_gather_object(frames)) / (time.perf_counter() - start)
    return Validation(pooled, _pooled(latents), any(all_gather_object(diverged)), speed, side_by_side)


def measure_latents(model: Autoencoder, clips: Iterable[torch.Tensor], precision: Precision) -> LatentMeter:
    """The latents' statistics alone, which spares the decoder."""
    latents = LatentMeter()
    for clip in clips:
        with precision.autocast():
            latent = model.encode(clip, sample=False)
        if model.grid.rank == 0:
            latents.update(latent)
    return _pooled(latents)


def _pooled(latents: LatentMeter) -> LatentMeter:
    total = LatentMeter()
    for part in all_gather_object(latents):
        total.merge(part)
    if not total.count:
        raise UserError(
            "None of the videos for validation gives a clip; the warnings above say why. Check "
            "args.valid_data (or args.train_data, without it) and data.params.num_frames."
        )
    return total
