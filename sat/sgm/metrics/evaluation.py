"""Running video files through a model and back, to score the result or to write it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgm.data.inputs import AS_RECORDED, InputFile, ReadOptions, TimedVideoReader, list_videos
from sgm.data.outputs import Outputs, reserve_videos, write_report
from sgm.data.sharing import FileResults, frame_bar, map_files, run_once
from sgm.data.video.writer import VideoWriter
from sgm.errors import UserError
from sgm.inference.replica import Chunks, Replica, StreamingVAE
from sgm.io.files import PathLike
from sgm.io.transfers import upload
from sgm.metrics.reconstruction import ClipMeter, ImageDistance, LatentMeter, mean_scores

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


class Reconstruction(NamedTuple):
    """A video that was written, and its PSNR in decibels before video compression."""

    path: Path
    psnr: float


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
            TimedVideoReader(file.path, read) as reader,
            _round_trip(replica, file, reader, progress, latents.update) as pairs,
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


def reconstruct_videos(
    vae: StreamingVAE,
    source: PathLike,
    output: PathLike | Outputs,
    read: ReadOptions = AS_RECORDED,
    *,
    side_by_side: bool = False,
    lossless: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> FileResults[Reconstruction]:
    """Write each video's reconstruction, with its size, timing and sound. Every rank must call it.

    Args:
        source: A video, a folder or a list file.
        output: A video file for one video; otherwise a folder.
        side_by_side: Write the input to the left of its reconstruction.
        lossless: Store the 8-bit RGB values exactly.
        overwrite: Replace videos that exist.

    Returns:
        On every rank, each video's reconstruction or the reason why it failed.

    Example:
        >>> reconstruct_videos(vae, "clip.mp4", "out.mp4", side_by_side=True)
    """

    def reconstruct(replica: Replica, file: InputFile) -> Reconstruction:
        meter = ClipMeter(psnr_only=True)
        with outputs.lock_video(file) as path, TimedVideoReader(file.path, read) as reader:
            info = reader.info
            audio = file.path if info.has_audio else None
            with (
                VideoWriter(path, info.fps, reader.timestamps, info.pixel_aspect, audio, lossless) as writer,
                _round_trip(replica, file, reader, progress) as pairs,
            ):
                for original, result in pairs:
                    writer.write(torch.cat([original, result], dim=-1) if side_by_side else result)
                    meter.update(original, result)
        return Reconstruction(path, meter.result()["psnr"])

    with reserve_videos(
        lambda: list_videos(source, read.frame_folders), output, lossless, overwrite
    ) as outputs:
        return map_files(vae, list(outputs.paths), reconstruct, progress)


@contextmanager
def _round_trip(
    replica: Replica,
    file: InputFile,
    reader: TimedVideoReader,
    progress: bool,
    on_latent: Callable[[Tensor], None] | None = None,
) -> Iterator[Iterator[tuple[Tensor, Tensor]]]:
    """Yield chunks of a video, each with its reconstruction, both `[3, t, H, W]` on the model's device."""
    pending: deque[Tensor] = deque()  # frames that the model has taken and not yet returned

    def frames() -> Chunks:
        for chunk in reader.chunks():
            chunk = upload(chunk, replica.vae.device)
            pending.extend(chunk.unbind(1))
            yield chunk[None]

    def pairs(chunks: Chunks) -> Iterator[tuple[Tensor, Tensor]]:
        for (chunk,) in chunks:
            bar.update(chunk.shape[1])
            yield torch.stack([pending.popleft() for _ in range(chunk.shape[1])], dim=1), chunk.float()

    with (
        frame_bar(file, reader.info.frames, progress) as bar,
        replica.reconstruct(frames(), on_latent) as chunks,
    ):
        yield pairs(chunks)


def _align(rows: list[list[str]]) -> str:
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, rest)]) for name, *cells in rows)
