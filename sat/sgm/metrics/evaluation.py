"""Running video files through a model and back, to score the result or to write it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from sgm.data.inputs import AS_RECORDED, InputFile, ReadOptions, TimedVideoReader, list_videos
from sgm.data.outputs import write_report
from sgm.data.sharing import FileResults, map_files, run_once
from sgm.errors import UserError
from sgm.inference.replica import Replica, StreamingVAE
from sgm.io.files import PathLike
from sgm.metrics.reconstruction import ClipMeter, ImageDistance, LatentMeter, mean_scores
from sgm.metrics.round_trip import round_trip

# Each metric's heading and decimal places.
_COLUMNS = {
    "psnr": ("PSNR", 2),
    "ssim": ("SSIM", 4),
    "perceptual": ("Perceptual", 4),
    "flicker": ("Flicker", 4),
}


class ClipScores(NamedTuple):
    """One clip's length, its metrics as `ClipMeter.result` names them, and its latent's statistics."""

    frames: int
    scores: dict[str, float]
    latents: LatentMeter


@dataclass(frozen=True)
class Evaluation(FileResults[ClipScores]):
    """The scores of a set of videos: `done` has each clip's, and `failed` the reason for each without."""

    @property
    def mean(self) -> dict[str, float]:
        """Each metric's mean. Every clip counts once, whatever its length."""
        return mean_scores(clip.scores for clip in self.done.values())

    @property
    def latents(self) -> LatentMeter:
        """The `mean` and `std`, each `[C]`, of all clips' noiseless, unscaled latents."""
        pooled = LatentMeter()
        for clip in self.done.values():
            pooled.merge(clip.latents)
        return pooled

    def save(self, path: PathLike, **details: Any) -> None:
        """Write the scores as JSON, after any `details` such as the model's name. Call it on one rank."""
        latents = self.latents
        clips = [
            {"source": file.name, "frames": clip.frames, **clip.scores} for file, clip in self.done.items()
        ]
        content = {
            "count": len(clips),
            "mean": self.mean,
            "latents": {"mean": latents.mean.tolist(), "std": latents.std.tolist()},
            "clips": clips,
            "failed": self.failure_records(),
        }
        write_report(path, "halo-vae-evaluation", details | content)

    def table(self) -> str:
        """The clips' scores and the latent's statistics, as two aligned tables."""
        mean, latents = self.mean, self.latents
        columns = {key: column for key, column in _COLUMNS.items() if key in mean}

        def cells(scores: dict[str, float]) -> list[str]:
            return [
                f"{scores[key]:.{places}f}" if key in scores else "-" for key, (_, places) in columns.items()
            ]

        clips = [["Clip", "Frames", *(heading for heading, _ in columns.values())]]
        clips += [[file.name, str(clip.frames), *cells(clip.scores)] for file, clip in self.done.items()]
        clips.append([f"Mean of {len(self.done)}", "", *cells(mean)])
        channels = [["Latent channel", "Mean", "Deviation"]]
        for index in range(latents.mean.numel() if self.done else 0):
            channels.append([str(index), f"{latents.mean[index]:.4f}", f"{latents.std[index]:.4f}"])
        return f"{_align(clips)}\n\n{_align(channels)}"


def evaluate_videos(
    vae: StreamingVAE,
    source: PathLike | list[InputFile],
    read: ReadOptions = AS_RECORDED,
    *,
    perceptual: ImageDistance | None = None,
    progress: bool = False,
) -> Evaluation:
    """Score how well a model reconstructs videos from their noiseless latents. Every rank must call it.

    Args:
        source: A video, a folder, a list file, or what `sgm.data.list_videos` returned.
        perceptual: A distance between images, such as a `PerceptualDistance` on the model's device.

    Returns:
        On every rank, each clip's PSNR, SSIM, flicker and perceptual distance, and their means.

    Example:
        >>> evaluation = evaluate_videos(vae, "clips", ReadOptions(size=256, max_frames=17))
        >>> evaluation.mean["psnr"]
    """

    def score(replica: Replica, file: InputFile) -> ClipScores:
        meter, latents = ClipMeter(perceptual), LatentMeter()
        with (
            TimedVideoReader(file, read) as reader,
            round_trip(replica, file, reader, progress, latents.update) as pairs,
        ):
            for original, result in pairs:
                if not result.isfinite().all():
                    raise UserError(
                        f"The reconstruction of {file.path} holds non-finite values (NaN or infinity). "
                        "Check the weights; if float16 overflowed, use bfloat16 or float32."
                    )
                meter.update(original, result)
        return ClipScores(meter.frames, meter.result(), latents)

    files = source if isinstance(source, list) else run_once(lambda: list_videos(source, read.frame_folders))
    results = map_files(vae, files, score, progress)
    return Evaluation(results.done, results.failed)


def _align(rows: list[list[str]]) -> str:
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, rest)]) for name, *cells in rows)
