"""What a run shows while it trains: a progress bar, log lines, curves and videos."""

import logging
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import torch
from tqdm import tqdm

from sgm.data import write_video
from sgm.data.video.alpha import RGBA, on_checkerboard
from sgm.runs.folder import VALIDATION_FOLDER
from sgm.training.loggers import Logger
from sgm.training.validation import ValidationResult

logger = logging.getLogger(__name__)

_VIDEO_FPS = 12


class MetricsProcessor:
    """Collects a run's metrics, and writes them to the terminal and to `loggers`. Only rank 0 has one.

    Args:
        run: The run's folder.
        step: The number of steps already done.
        total_steps: The step at which the run ends.
        device: The device whose peak memory is reported.
        loggers: Where the curves and videos go.
    """

    def __init__(
        self, run: Path, step: int, total_steps: int, device: torch.device, loggers: Sequence[Logger]
    ) -> None:
        self._run = run
        self._device = device
        self._loggers = loggers
        self._bar = tqdm(
            total=max(step, total_steps),
            initial=step,
            desc="Training",
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )
        self._restart_window()

    def add_step(self, metrics: Mapping[str, float], frames: int) -> None:
        """Record a step that took `frames` frames over all replicas. A skipped step has no `metrics`."""
        for name, value in metrics.items():
            self._window[name].append(value)
        self._frames += frames
        if metrics:
            self._bar.set_postfix_str(f"loss {metrics['loss']:.4g}", refresh=False)
        self._bar.update()

    def log_steps(self, step: int, totals: Mapping[str, float]) -> None:
        """Log the mean of each metric over the steps since the last call, and the `totals` of those steps."""
        means = {name: fmean(values) for name, values in self._window.items()}
        means["frames_per_second"] = self._frames / (time.perf_counter() - self._start)
        self._add_scalars("train", {**means, **totals}, step)
        if "loss" in means and not sys.stderr.isatty():
            logger.info("Step %d: loss %.4g, %.1f frames/s", step, means["loss"], means["frames_per_second"])
        self._restart_window()

    def log_validation(self, validation: ValidationResult, step: int, is_unseen: bool) -> None:
        """Log the scores and the latent statistics, and write the side-by-side video.

        `is_unseen` says that training never sees these videos.
        """
        scores = ", ".join(f"{name} {value:.4g}" for name, value in validation.scores.items())
        logger.info(
            "%s at step %d: %s", "Validation" if is_unseen else "Scores on training videos", step, scores
        )
        speed = {
            "frames_per_second": validation.frames_per_second,
            "peak_memory_gib": self._peak_memory() / 2**30,
        }
        group = "validation" if is_unseen else "training_videos"
        self._add_scalars(group, validation.scores | speed, step)
        for name, values in (
            ("latent_mean", validation.latents.mean),
            ("latent_std", validation.latents.std),
        ):
            self._add_scalars(name, {f"{channel:02}": v for channel, v in enumerate(values.tolist())}, step)
        video = validation.side_by_side
        if video is not None and video.isfinite().all():
            suffix = ".webm" if len(video) == RGBA else ".mp4"  # browsers play both
            write_video(self._run / VALIDATION_FOLDER / f"{step}{suffix}", video, _VIDEO_FPS)
            for each in self._loggers:
                each.add_video(f"{group}/side_by_side", on_checkerboard(video), _VIDEO_FPS, step)

    def close(self) -> None:
        """Close the progress bar and the loggers."""
        self._bar.close()
        for each in self._loggers:
            each.close()

    def _add_scalars(self, group: str, scalars: Mapping[str, float], step: int) -> None:
        for each in self._loggers:
            each.add_scalars(group, scalars, step)

    def _restart_window(self) -> None:
        self._window: dict[str, list[float]] = defaultdict(list)
        self._frames = 0
        self._start = time.perf_counter()

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
