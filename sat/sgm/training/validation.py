"""Measure a model on a fixed set of clips."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from sgm.data.video.zooming import shrink
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.metrics import ClipMeter, ImageDistance, LatentMeter, mean_scores
from sgm.metrics.side_by_side import side_by_side
from sgm.parallel.distributed import all_gather_object
from sgm.training.precision import MixedPrecision
from sgm.training.teacher import teacher_pictures

# Pixels lie in [-1, 1]. A model whose output has a larger mean magnitude than this has diverged.
MAX_MAGNITUDE = 100


@dataclass(frozen=True)
class ValidationResult:
    """What `validate` measured.

    Attributes:
        scores: The mean of each of `ClipMeter`'s metrics, over the clips of all replicas. A student also has
            `teacher_psnr`, and a quantiser `codes_in_use`.
        latents: The latents' statistics, over the same clips.
        has_diverged: Whether any reconstruction was not finite or far out of range.
        frames_per_second: The speed of all replicas together.
        side_by_side: This replica's first clip, left of its reconstruction: `[C, T, H, 2 * W]`. It is None
            without a clip, and on all but the replica's first rank.
    """

    scores: dict[str, float]
    latents: LatentMeter
    has_diverged: bool
    frames_per_second: float
    side_by_side: torch.Tensor | None


class CodeUsage:
    """Counts the different tokens in a quantiser's latents. With any other `regularizer` it does nothing."""

    def __init__(self, regularizer: Any) -> None:
        self._quantizer = regularizer if hasattr(regularizer, "to_tokens") else None
        self._seen = torch.empty(0, dtype=torch.int64)

    def update(self, latent: torch.Tensor) -> None:
        """Note the tokens of a latent `[B, C, t, h, w]`."""
        if self._quantizer is not None:
            tokens = self._quantizer.to_tokens(latent.detach()).flatten()
            self._seen = torch.cat([self._seen.to(tokens.device), tokens]).unique()

    def collect(self) -> dict[str, float]:
        """Return `codes_in_use`, the share of codes that any rank saw since the last call. All must call."""
        if self._quantizer is None:
            return {}
        seen = torch.cat(all_gather_object(self._seen.cpu())).unique()
        self._seen = self._seen[:0]
        return {"codes_in_use": len(seen) / self._quantizer.codebook_size}


def validate(
    model: Autoencoder,
    clips: Iterable[torch.Tensor],
    precision: MixedPrecision,
    perceptual: ImageDistance | None,
    teacher: Autoencoder | None = None,
) -> ValidationResult:
    """Reconstruct clips through the latent without noise, and score them. All ranks must call it.

    Args:
        model: The autoencoder, in eval mode.
        clips: This replica's share of the clips, each `[1, C, T, H, W]` in [-1, 1].
        precision: The autocast to run the model under.
        perceptual: The distance for a `perceptual` score, if one is wanted.
        teacher: A model with the same encoder, whose decoder is scored too.
    """
    scores = []
    latents = LatentMeter()
    codes = CodeUsage(model.regularizer)
    preview = None
    diverged = False
    frames = 0
    start = time.perf_counter()
    for clip in clips:
        length, height, width = clip.shape[2:]
        with precision.autocast():
            latent = model.encode(shrink(clip, model.upscale), sample=False)
            reconstruction = model.decode(latent)[0, :, :length, :height, :width].float()
        taught = None if teacher is None else teacher_pictures(teacher, latent, clip, precision)
        if model.grid.rank > 0:
            continue
        frames += length
        diverged |= not reconstruction.abs().mean() <= MAX_MAGNITUDE  # NaN too
        reconstruction = reconstruction.clamp(-1, 1)
        latents.update(latent)
        codes.update(latent)
        scores.append(_score(ClipMeter(perceptual), clip[0], reconstruction))
        if taught is not None:
            scores[-1]["teacher_psnr"] = _score(ClipMeter(psnr_only=True), clip[0], taught[0])["psnr"]
        if preview is None:
            preview = side_by_side(clip[0], reconstruction).cpu()
    pooled = mean_scores(clip for replica in all_gather_object(scores) for clip in replica) | codes.collect()
    speed = sum(all_gather_object(frames)) / (time.perf_counter() - start)
    return ValidationResult(
        scores=pooled,
        latents=_pooled(latents),
        has_diverged=any(all_gather_object(diverged)),
        frames_per_second=speed,
        side_by_side=preview,
    )


def measure_latents(
    model: Autoencoder, clips: Iterable[torch.Tensor], precision: MixedPrecision
) -> LatentMeter:
    """The `latents` of `validate`, without running the decoder. All ranks must call it."""
    latents = LatentMeter()
    for clip in clips:
        with precision.autocast():
            latent = model.encode(shrink(clip, model.upscale), sample=False)
        if model.grid.rank == 0:
            latents.update(latent)
    return _pooled(latents)


def _score(meter: ClipMeter, clip: torch.Tensor, reconstruction: torch.Tensor) -> dict[str, float]:
    meter.update(clip, reconstruction)
    return meter.result()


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
