"""What a run shows: a progress bar, log lines, TensorBoard and videos. Only rank 0 reports."""

import logging
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import torch
from tqdm import tqdm

from sgm.data import write_video
from sgm.training.board import Board
from sgm.training.validation import Validation

logger = logging.getLogger(__name__)

_VIDEO_FPS = 12


class Report:
    def __init__(self, run: Path, step: int, total_steps: int, device: torch.device) -> None:
        self._run, self._device = run, device
        self._board = Board(run / "tensorboard", first_step=step + 1 if step else 0)
        self._bar = tqdm(
            total=max(step, total_steps),
            initial=step,
            desc="Training",
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )
        self._restart_window()

    def add_step(self, figures: Mapping[str, float], frames: int) -> None:
        """Count a step. One that was skipped has no figures."""
        for name, value in figures.items():
            self._window[name].append(value)
        self._frames += frames
        if figures:
            self._bar.set_postfix_str(f"loss {figures['loss']:.4g}", refresh=False)
        self._bar.update()

    def log_steps(self, step: int) -> None:
        """Write the means of the steps since the last time."""
        means = {name: fmean(values) for name, values in self._window.items()}
        means["frames_per_second"] = self._frames / (time.perf_counter() - self._start)
        self._board.add_scalars("train", means, step)
        if "loss" in means and not sys.stderr.isatty():
            logger.info("Step %d: loss %.4g, %.1f frames/s", step, means["loss"], means["frames_per_second"])
        self._restart_window()

    def log_validation(self, validation: Validation, step: int) -> None:
        scores = ", ".join(f"{name} {value:.4g}" for name, value in validation.scores.items())
        logger.info("Validation at step %d: %s", step, scores)
        speed = {
            "frames_per_second": validation.frames_per_second,
            "peak_memory_gib": self._peak_memory() / 2**30,
        }
        self._board.add_scalars("validation", validation.scores | speed, step)
        for name, values in (
            ("latent_mean", validation.latents.mean),
            ("latent_std", validation.latents.std),
        ):
            self._board.add_scalars(
                name, {f"{channel:02}": v for channel, v in enumerate(values.tolist())}, step
            )
        video = validation.side_by_side
        if video is not None and video.isfinite().all():
            write_video(self._run / "validation" / f"{step}.mp4", video, _VIDEO_FPS)
            self._board.add_video("validation/side_by_side", video, _VIDEO_FPS, step)

    def close(self) -> None:
        self._bar.close()

    def _restart_window(self) -> None:
        self._window: dict[str, list[float]] = defaultdict(list)
        self._frames, self._start = 0, time.perf_counter()

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
