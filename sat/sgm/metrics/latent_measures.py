"""Measuring a model's latents on video files, in memory that does not grow with their length."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sgm.data.video.reader import VideoReader
from sgm.data.video.zooming import shrink
from sgm.errors import UserError
from sgm.inference.regularizers import positional_noise
from sgm.inference.replica import Chunks, Replica
from sgm.io.files import write_errors
from sgm.io.transfers import upload
from sgm.metrics.latent_structure import (
    BANDS,
    MIN_CORRELATED_CHANNELS,
    WINDOW,
    effective_rank,
    local_correlation,
    power_by_frequency,
    shrunk,
    spectrum,
    variance_shares,
)
from sgm.metrics.reconstruction import ClipMeter, LatentMeter, mean_scores
from sgm.volumes.boxes import Box

NOISE_LEVELS = {"psnr_loss_25": 0.25, "psnr_loss_50": 0.5}
"""The deviations of the noise, as shares of the latent's own, by the key of the PSNR that is lost."""

# Each measure's heading and decimal places.
LATENT_METRICS = {
    "effective_rank": ("Effective rank", 2),
    "high_frequency_share": ("High frequencies", 3),
    "local_correlation": ("Local correlation", 3),
    "equivariance_error": ("Equivariance error", 4),
    **{key: (f"dB lost at {level:.0%} noise", 2) for key, level in NOISE_LEVELS.items()},
}

_SHRINK = 2
_HIGH_FREQUENCY = 0.25  # cycles for each position: what a latent of half the size cannot hold
_NOISE_SEED = 0

_FramePairs = Iterator[tuple[Tensor, Tensor]]


class ClipLatent(NamedTuple):
    """What was measured on one clip's latent."""

    scores: dict[str, float]  # without those that the latent is too small for
    spectrum: Tensor  # `[BANDS]`
    covariance: Tensor  # of the channels, `[C, C]`


@dataclass(frozen=True)
class LatentMeasures:
    """The measures of a model's latents over a set of clips. docs/diffusability.md defines them.

    Attributes:
        scores: The `effective_rank` of all the latents, and each other measure's mean over the clips.
        spectrum: The mean power in the band around each of `frequencies`, or None if the latents are too
            small to have any there. White noise has 1 in all.
        variance_shares: The share of the variance along each principal axis of the channels, largest first.
    """

    scores: dict[str, float]
    spectrum: list[float | None]
    variance_shares: list[float]

    @classmethod
    def of(cls, clips: Sequence[tuple[ClipLatent, LatentMeter]], pooled: LatentMeter) -> Self:
        """From each clip's measures and statistics, and the statistics of them all."""
        covariance = torch.zeros((), dtype=torch.float64)
        for clip, meter in clips:  # within the clips, and between them
            shift = meter.mean - pooled.mean
            covariance = covariance + (clip.covariance + shift.outer(shift)) * (meter.count / pooled.count)
        shares = variance_shares(covariance)
        bands = torch.stack([clip.spectrum for clip, _ in clips]).nanmean(0)
        return cls(
            {"effective_rank": effective_rank(shares), **mean_scores(clip.scores for clip, _ in clips)},
            [None if power.isnan() else power.item() for power in bands],
            shares.tolist(),
        )

    @property
    def frequencies(self) -> list[float]:
        """The middle of each band of `spectrum`, in cycles for each latent position."""
        return [(band + 0.5) / (2 * BANDS) for band in range(BANDS)]

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        curves = {name: getattr(self, name) for name in ("frequencies", "spectrum", "variance_shares")}
        return self.scores | curves


def measure_latent(replica: Replica, open_video: Callable[[], VideoReader], psnr: float) -> ClipLatent:
    """On a replica's leader: measure the noiseless latent of a video whose reconstruction has this `psnr`.

    The measures need the whole clip's statistics, so the latent waits in a temporary file.
    """
    vae = replica.vae
    with write_errors(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        latent = _StoredLatent(file)
        with (
            open_video() as reader,
            replica.encode(shrink(x[None], vae.upscale) for x in reader.chunks()) as moments,
        ):
            size = (reader.info.height, reader.info.width)
            for chunk in moments:
                latent.extend(vae.regularize(chunk, latent.length))

        power, frequency = power_by_frequency(latent.standardised())
        scores = {}
        if power.sum() > 0:
            scores["high_frequency_share"] = float(power[frequency >= _HIGH_FREQUENCY].sum() / power.sum())
        if min(power.shape) >= WINDOW and vae.latent_channels >= MIN_CORRELATED_CHANNELS:
            across_time = not vae.encoder.is_for_images
            scores["local_correlation"] = local_correlation(latent.standardised(), across_time).item()
        rows, columns = (side // (_SHRINK * vae.decoder.out_scale.space) for side in size)
        if rows and columns:
            small = (shrunk(z, _SHRINK, rows, columns) for z in latent)
            with _decoded(replica, small, open_video) as pairs:
                scores["equivariance_error"] = _equivariance_error(pairs)
        for key, level in NOISE_LEVELS.items():
            with _decoded(replica, latent.under_noise(level), open_video) as pairs:
                scores[key] = psnr - _psnr(pairs)
        if not all(map(math.isfinite, scores.values())):
            raise UserError(
                f"What the noisy or halved latent of {reader.path} decodes to is not finite. If float16 "
                "overflowed, use bfloat16 or float32."
            )
        return ClipLatent(scores, spectrum(power, frequency), latent.covariance())


class _StoredLatent:
    """A latent in a file. Its frames come back as `[1, C, 1, h, w]` in float64, for one reader at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self.length = 0
        self._file = file
        self._meter = LatentMeter()

    def __iter__(self) -> Chunks:
        self._file.seek(0)
        for _ in range(self.length):
            yield torch.from_numpy(np.load(self._file)).double()

    def extend(self, latent: Tensor) -> None:
        for frame in latent.to("cpu", torch.promote_types(latent.dtype, torch.float32)).unbind(2):
            np.save(self._file, frame[:, :, None].numpy())
            self._meter.update(frame[:, :, None])
            self.length += 1

    def standardised(self) -> Chunks:
        deviation = self._deviation.where(self._deviation > 0, 1)
        return (z / deviation for z in self._centred())

    def under_noise(self, level: float) -> Chunks:
        for index, z in enumerate(self):
            yield z + level * self._deviation * positional_noise([_NOISE_SEED], z.shape[1:], index)

    def covariance(self) -> Tensor:
        positions = (z[0].flatten(1) for z in self._centred())
        return sum((z @ z.T for z in positions), torch.zeros(())) / self._meter.count

    @property
    def _deviation(self) -> Tensor:
        return self._meter.std.view(-1, 1, 1, 1)

    def _centred(self) -> Chunks:
        return (z - self._meter.mean.view(-1, 1, 1, 1) for z in self)


@contextmanager
def _decoded(
    replica: Replica, latent: Iterable[Tensor], open_video: Callable[[], VideoReader]
) -> Iterator[_FramePairs]:
    """Each frame of the video, with the clamped one that `latent` decodes to. Both are `[1, C, 1, H, W]`."""
    vae = replica.vae
    with open_video() as reader, replica.decode(z.to(vae.dtype) for z in latent) as chunks:
        originals = (frame for chunk in reader.chunks() for frame in upload(chunk, vae.device).unbind(1))
        results = (frame for (chunk,) in chunks for frame in chunk.unbind(1))
        pairs = zip(originals, results, strict=False)  # the last latent may stand for frames past the end
        yield ((a[None, :, None], b[None, :, None].float().clamp(-1, 1)) for a, b in pairs)


def _equivariance_error(pairs: _FramePairs) -> float:
    total: Tensor | float = 0.0
    count = 0
    for original, result in pairs:
        total = total + (shrunk(original, _SHRINK, *result.shape[3:]) - result).abs().mean().double()
        count += 1
    return float(total) / count / 2  # on [0, 1], as the other metrics are


def _psnr(pairs: _FramePairs) -> float:
    meter = ClipMeter(psnr_only=True)
    for original, result in pairs:
        meter.update(original[0], Box.of(original.shape).crop(result)[0])
    return meter.result()["psnr"]
