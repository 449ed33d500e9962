"""The scores of one model on a set of clips, and what follows from them."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from statistics import median, stdev
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sgm.data.latents.names import private_name
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.results import FileResults
from sgm.data.video.alpha import RGB
from sgm.io.files import PathLike
from sgm.io.reports import write_report
from sgm.metrics.frechet import frechet_distance
from sgm.metrics.latent_measures import ClipLatent, LatentMeasures
from sgm.metrics.reconstruction import LatentMeter, mean_scores
from sgm.metrics.strips import Strip

EVALUATION_FORMAT = "halo-vae-evaluation"

# Each metric's heading and decimal places.
METRICS = {
    "psnr": ("PSNR", 2),
    "ssim": ("SSIM", 4),
    "perceptual": ("Perceptual", 4),
    "flicker": ("Flicker", 4),
}


class ClipScores(NamedTuple):
    """What was measured on one clip."""

    frames: int
    scores: dict[str, float]  # as `ClipMeter.result` names them
    latents: LatentMeter  # empty for a ready-made reconstruction
    pixels: int  # of all its frames
    features: dict[str, tuple[Tensor, Tensor]]  # `[N, D]` of the clip and its reconstruction, by distance
    seconds: float | None = None  # in the model
    file_bytes: int | None = None  # of a ready-made reconstruction
    channels: int = RGB
    latent_measures: ClipLatent | None = None  # if they were asked for


@dataclass(frozen=True)
class Evaluation(FileResults[ClipScores]):
    """The scores of a set of videos.

    Attributes:
        done, failed: Each clip's scores, and the reason for each that could not be scored.
        left_out: The reason for each clip that the protocol excludes.
        strip: Frames of the first clip that was scored.
    """

    left_out: dict[InputFile, str] = field(default_factory=dict)
    strip: Strip | None = None

    @property
    def mean(self) -> dict[str, float]:
        """Each metric's mean. Every clip counts once, whatever its length."""
        return mean_scores(clip.scores for clip in self.done.values())

    @property
    def intervals(self) -> dict[str, float]:
        """Half the width of each mean's 95% confidence interval, by Student's t. It needs two clips."""
        return mean_intervals([clip.scores for clip in self.done.values()])

    @functools.cached_property
    def distances(self) -> dict[str, float]:
        """The Fréchet distance for each kind of features, where there are two samples or more."""
        clips = list(self.done.values())
        distances = {}
        for name in clips[0].features if clips else ():
            a, b = (torch.cat([clip.features[name][side] for clip in clips]) for side in (0, 1))
            if len(a) > 1:
                distances[name] = frechet_distance(a, b)
        return distances

    @property
    def latents(self) -> LatentMeter:
        """The `mean` and `std`, each `[C]`, of all clips' noiseless, unscaled latents."""
        pooled = LatentMeter()
        for clip in self.done.values():
            pooled.merge(clip.latents)
        return pooled

    @property
    def latent_measures(self) -> LatentMeasures | None:
        """The latents' spectrum, effective rank and the rest, if they were measured."""
        clips = [(c.latent_measures, c.latents) for c in self.done.values() if c.latent_measures]
        return LatentMeasures.of(clips, self.latents) if clips else None

    @property
    def compression(self) -> float | None:
        """The clips' values for each value of their latents."""
        values = sum(clip.latents.count * clip.latents.mean.numel() for clip in self.done.values())
        return sum(clip.channels * clip.pixels for clip in self.done.values()) / values if values else None

    @property
    def bits_per_pixel(self) -> float | None:
        """The size of ready-made reconstructions' files, where each was compared from end to end."""
        sizes = [clip.file_bytes for clip in self.done.values()]
        if not sizes or None in sizes:
            return None
        return 8 * sum(filter(None, sizes)) / sum(clip.pixels for clip in self.done.values())

    @property
    def frames_per_second(self) -> float | None:
        """One replica's speed through encoder and decoder: the clips' median, which ignores the warm-up."""
        rates = [clip.frames / clip.seconds for clip in self.done.values() if clip.seconds]
        return median(rates) if rates else None

    def restricted_to(self, files: Collection[InputFile], reason: str) -> Self:
        """A copy in which the other clips are left out, for that reason."""
        others = {file: reason for file in self.done if file not in files}
        done = {file: clip for file, clip in self.done.items() if file in files}
        return replace(self, done=done, left_out=self.left_out | others)

    def to_dict(self) -> dict[str, Any]:
        """All the figures, as `save` writes them."""
        latents = self.latents
        measures = self.latent_measures
        return {
            "count": len(self.done),
            "mean": self.mean,
            "latents": {"mean": latents.mean.tolist(), "std": latents.std.tolist()}
            if latents.count
            else None,
            "clips": [
                {"source": private_name(file), "frames": c.frames, **c.scores}
                | (c.latent_measures.scores if c.latent_measures else {})
                for file, c in self.done.items()
            ],
            "failed": self.failure_records(),
            "left_out": [
                {"source": private_name(file), "reason": reason} for file, reason in self.left_out.items()
            ],
            "intervals": self.intervals,
            "distances": self.distances,
            "compression": self.compression,
            "bits_per_pixel": self.bits_per_pixel,
            "frames_per_second": self.frames_per_second,
            **({"latent_measures": measures.to_dict()} if measures else {}),
        }

    def save(self, path: PathLike, **details: Any) -> None:
        """Write the scores as JSON, after any `details` such as the model's name. Call it on one rank."""
        write_report(path, EVALUATION_FORMAT, details | self.to_dict())

    def table(self) -> str:
        """The clips' scores and the latent's statistics, as two aligned tables."""
        mean = self.mean
        latents = self.latents
        columns = {key: column for key, column in METRICS.items() if key in mean}

        def cells(scores: dict[str, float]) -> list[str]:
            return [
                f"{scores[key]:.{places}f}" if key in scores else "-" for key, (_, places) in columns.items()
            ]

        clips = [["Clip", "Frames", *(heading for heading, _ in columns.values())]]
        clips += [[file.name, str(clip.frames), *cells(clip.scores)] for file, clip in self.done.items()]
        clips.append([f"Mean of {len(self.done)}", "", *cells(mean)])
        if not latents.count:
            return align(clips)
        channels = [["Latent channel", "Mean", "Deviation"]]
        for index, values in enumerate(zip(latents.mean, latents.std, strict=True)):
            channels.append([str(index), *(f"{value:.4f}" for value in values)])
        return f"{align(clips)}\n\n{align(channels)}"


def mean_intervals(clips: Sequence[dict[str, float]]) -> dict[str, float]:
    """Half the width of the 95% interval of each of `mean_scores` that has two clips, by Student's t."""
    from scipy.special import stdtrit  # here, since it takes a third of a second to import

    samples = {name: [clip[name] for clip in clips if name in clip] for name in mean_scores(clips)}
    return {
        name: float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
        for name, values in samples.items()
        if len(values) > 1
    }


def align(rows: list[list[str]], separator: str = "  ") -> str:
    """Lines whose first cells are flush left, and whose others are flush right."""
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        separator.join([name.ljust(first), *map(str.rjust, cells, rest)]) for name, *cells in rows
    )
