"""What a run shows while it trains: a progress bar, log lines, TensorBoard events and videos."""

import io
import logging
import os
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from sgm.data import write_video
from sgm.errors import UserError
from sgm.training.validation import ValidationResult

logger = logging.getLogger(__name__)

_VIDEO_FPS = 12


class MetricsProcessor:
    """Collects a run's metrics, and writes them to the terminal and to TensorBoard. Only rank 0 has one.

    Args:
        run: The run's folder.
        step: The number of steps already done.
        total_steps: The step at which the run ends.
        device: The device whose peak memory is reported.
    """

    def __init__(self, run: Path, step: int, total_steps: int, device: torch.device) -> None:
        self._run, self._device = run, device
        self._tensorboard = TensorBoardLogger(run / "tensorboard", first_step=step + 1 if step else 0)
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

    def log_steps(self, step: int) -> None:
        """Log the mean of each metric over the steps since the last call."""
        means = {name: fmean(values) for name, values in self._window.items()}
        means["frames_per_second"] = self._frames / (time.perf_counter() - self._start)
        self._tensorboard.add_scalars("train", means, step)
        if "loss" in means and not sys.stderr.isatty():
            logger.info("Step %d: loss %.4g, %.1f frames/s", step, means["loss"], means["frames_per_second"])
        self._restart_window()

    def log_validation(self, validation: ValidationResult, step: int) -> None:
        """Log the scores and the latent statistics, and write the side-by-side video."""
        scores = ", ".join(f"{name} {value:.4g}" for name, value in validation.scores.items())
        logger.info("Validation at step %d: %s", step, scores)
        speed = {
            "frames_per_second": validation.frames_per_second,
            "peak_memory_gib": self._peak_memory() / 2**30,
        }
        self._tensorboard.add_scalars("validation", validation.scores | speed, step)
        for name, values in (
            ("latent_mean", validation.latents.mean),
            ("latent_std", validation.latents.std),
        ):
            self._tensorboard.add_scalars(
                name, {f"{channel:02}": v for channel, v in enumerate(values.tolist())}, step
            )
        video = validation.side_by_side
        if video is not None and video.isfinite().all():
            write_video(self._run / "validation" / f"{step}.mp4", video, _VIDEO_FPS)
            self._tensorboard.add_video("validation/side_by_side", video, _VIDEO_FPS, step)

    def close(self) -> None:
        """Close the progress bar."""
        self._bar.close()

    def _restart_window(self) -> None:
        self._window: dict[str, list[float]] = defaultdict(list)
        self._frames, self._start = 0, time.perf_counter()

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class TensorBoardLogger:
    """Writes a new event file in `folder`. TensorBoard discards earlier events from `first_step` on.

    PyTorch's `SummaryWriter` is not used: it needs MoviePy for videos, and its thread dies on a full disk.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        self._write(Event(file_version="brain.Event:2"))
        # Hides what a killed job logged after its last checkpoint.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add_scalars(self, group: str, scalars: Mapping[str, float], step: int) -> None:
        """Write each of `scalars` under the tag `group/name`."""
        values = [Summary.Value(tag=f"{group}/{name}", simple_value=value) for name, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))

    def add_video(self, tag: str, video: torch.Tensor, fps: int, step: int) -> None:
        """Write a `[3, T, H, W]` video in [-1, 1] as a GIF, which the Images tab plays."""
        pixels = ((video.permute(1, 2, 3, 0) + 1) * 127.5).round().to(torch.uint8).numpy()
        first, *rest = map(Image.fromarray, pixels)
        gif = io.BytesIO()
        first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 // fps, loop=0)
        image = Summary.Image(height=first.height, width=first.width, encoded_image_string=gif.getvalue())
        self._write(Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)])))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise UserError(
                f"Cannot write {self._path}: {error.strerror}. Fix that and run the same command to resume."
            ) from error
