"""A TensorBoard log.

PyTorch's `SummaryWriter` needs MoviePy for videos, and writes from a thread that dies on a full disk.
"""

import io
import os
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from sgm.errors import UserError


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        self._write(Event(file_version="brain.Event:2"))
        # Hides what a killed job logged after its last checkpoint.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add_scalars(self, group: str, scalars: Mapping[str, float], step: int) -> None:
        values = [Summary.Value(tag=f"{group}/{name}", simple_value=value) for name, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))

    def add_video(self, tag: str, video: torch.Tensor, fps: int, step: int) -> None:
        """`[3, T, H, W]` in [-1, 1], as the GIF that the Images tab plays."""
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
                f"Cannot write {self._path}: {error.strerror}. Mend that and run the same command to resume."
            ) from error
