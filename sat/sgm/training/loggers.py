"""Where a run's curves and videos go: TensorBoard, and Weights & Biases."""

import io
import logging
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from sgm.data.video.frames import to_pixels
from sgm.errors import UserError
from sgm.io.files import atomic_output

logger = logging.getLogger(__name__)


class Logger(Protocol):
    """A destination for metrics."""

    def add_scalars(self, group: str, scalars: Mapping[str, float], step: int) -> None:
        """Write each of `scalars` under the tag `group/name`."""

    def add_video(self, tag: str, video: torch.Tensor, fps: int, step: int) -> None:
        """Write a `[3, T, H, W]` video in [-1, 1]."""

    def close(self) -> None:
        """Finish writing."""


class TensorBoardLogger:
    """A `Logger` to a new event file in `folder`. TensorBoard discards earlier events from `first_step` on.

    PyTorch's `SummaryWriter` is not used: it needs MoviePy for videos, and its thread dies on a full disk.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        self._write(Event(file_version="brain.Event:2"))
        # Hides what a killed job logged after its last checkpoint.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add_scalars(self, group: str, scalars: Mapping[str, float], step: int) -> None:
        values = [Summary.Value(tag=f"{group}/{name}", simple_value=value) for name, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))

    def add_video(self, tag: str, video: torch.Tensor, fps: int, step: int) -> None:
        gif = _as_gif(video, fps).getvalue()  # which the Images tab plays
        image = Summary.Image(height=video.shape[2], width=video.shape[3], encoded_image_string=gif)
        self._write(Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)])))

    def close(self) -> None:
        pass  # the file is open only while an event is written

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


class WandbLogger:
    """A `Logger` to Weights & Biases. Its `WANDB_*` environment variables win over the arguments.

    Args:
        run: The run's folder. It keeps the W&B id, so that a resumed job continues the same curves.
        name: The run's display name.
        config: The merged config.
    """

    def __init__(self, run: Path, name: str, config: dict[str, Any]) -> None:
        import wandb  # slow to import

        id_file = run / "wandb_id"
        run_id = id_file.read_text().strip() if id_file.is_file() else uuid.uuid4().hex[:12]
        defaults: dict[str, tuple[str, Any]] = {
            "id": ("WANDB_RUN_ID", run_id),
            "resume": ("WANDB_RESUME", "allow"),
            "name": ("WANDB_NAME", name),
            "dir": ("WANDB_DIR", run),
        }
        options = {key: value for key, (variable, value) in defaults.items() if not os.environ.get(variable)}
        try:
            self._run = wandb.init(config=config, allow_val_change=True, **options)
        except (wandb.Error, ValueError, OSError) as error:
            raise UserError(
                f"Weights & Biases did not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline or "
                "args.wandb=false."
            ) from error
        with atomic_output(id_file) as partial:
            partial.write_text(self._run.id)
        # W&B drops a row whose own step does not rise, as after a resume from an older checkpoint.
        self._run.define_metric("*", step_metric="step")
        self._video = wandb.Video
        self._has_failed = False

    def add_scalars(self, group: str, scalars: Mapping[str, float], step: int) -> None:
        with self._surviving():
            self._run.log({"step": step} | {f"{group}/{name}": value for name, value in scalars.items()})

    def add_video(self, tag: str, video: torch.Tensor, fps: int, step: int) -> None:
        with self._surviving():
            self._run.log({"step": step, tag: self._video(_as_gif(video, fps), format="gif")})

    def close(self) -> None:
        with self._surviving():
            self._run.finish()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A scheduler's SIGTERM also ends W&B's process, and that must not cost the run its checkpoint."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                logger.warning("Weights & Biases failed (%s). TensorBoard still has every curve.", error)
            self._has_failed = True


def _as_gif(video: torch.Tensor, fps: int) -> io.BytesIO:
    first, *rest = map(Image.fromarray, to_pixels(video).numpy())
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 // fps, loop=0)
    gif.seek(0)
    return gif
