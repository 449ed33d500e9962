"""Reading a video as a stream of tensors."""

import itertools
import math
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Self

import torch

from sgm.data.video.pictures import (
    Converter,
    Size,
    check_frame_size,
    covering_size,
    crop,
    parse_size,
    to_tensor,
)
from sgm.data.video.sources import open_source
from sgm.data.video.timing import Rate, parse_rate, select
from sgm.errors import UserError
from sgm.io.files import PathLike, blame

_CHUNKS_AHEAD = 2


class VideoReader:
    """The frames of a video, an image, an animation or a folder of numbered frames, as they are displayed.

    `size` is a short side, or `(height, width)` reached by resizing and cropping the centre; both give square
    pixels. `fps` resamples by timestamp. `info` describes the frames as they are delivered, and `timestamps`
    holds the time in seconds of each frame delivered so far.
    """

    def __init__(
        self,
        path: PathLike,
        size: int | Size | None = None,
        fps: Rate | None = None,
        max_frames: int | None = None,
    ) -> None:
        least = None if size is None else parse_size(size)
        if max_frames is not None and not 1 <= max_frames <= sys.maxsize:
            raise UserError(f"max_frames must be from 1 to {sys.maxsize}, not {max_frames}.")
        self.path = Path(path)
        self.timestamps: list[float] = []
        self._fps = None if fps is None else parse_rate(fps)
        self._max_frames = max_frames
        with blame(f"{self.path} cannot be read"):
            self._source = open_source(self.path, self._fps)
        self._decoder = ThreadPoolExecutor(1, "video-reader")

        info = self._source.info
        self._resized = info.height, info.width
        if least:
            self._resized = covering_size(self._resized, info.pixel_aspect, least)
            check_frame_size(*self._resized, f"{path} at size {size}")
            height, width = self._resized if isinstance(size, int) else least
            info = replace(info, height=height, width=width, pixel_aspect=Fraction(1))
        if self._fps:
            info = replace(
                info, fps=self._fps, frames=info.frames and math.ceil(info.frames * self._fps / info.fps)
            )
        if max_frames and info.frames:
            info = replace(info, frames=min(info.frames, max_frames))
        self.info = info

    def chunks(self, length: int) -> Iterator[torch.Tensor]:
        """The video from its start, as float32 `[3, length, H, W]` in [-1, 1]. The last may be shorter."""
        if length < 1:
            raise UserError(f"A chunk must hold at least 1 frame, not {length}.")
        self.timestamps.clear()
        decoded = self._decode(length)
        ahead = deque(self._decoder.submit(next, decoded, None) for _ in range(_CHUNKS_AHEAD))
        while chunk := ahead.popleft().result():
            ahead.append(self._decoder.submit(next, decoded, None))
            times, frames = chunk
            self.timestamps += times
            yield frames

    def close(self) -> None:
        self._decoder.shutdown(cancel_futures=True)
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decode(self, length: int) -> Iterator[tuple[list[float], torch.Tensor]]:
        convert = Converter(self._resized, self._source.deep, self.path)
        size = self.info.height, self.info.width
        with blame(f"{self.path} cannot be read"):
            chosen = itertools.islice(
                select(self._source.frames(), self._source.info.fps, self._fps), self._max_frames
            )
            while chunk := list(itertools.islice(chosen, length)):
                pictures = [crop(convert(*picture), size) for _, picture in chunk]
                yield [time for time, _ in chunk], to_tensor(pictures)


def read_video(
    path: PathLike, size: int | Size | None = None, fps: Rate | None = None, max_frames: int | None = None
) -> tuple[torch.Tensor, Fraction]:
    """A whole video as float32 `[3, T, H, W]` in [-1, 1], and its frame rate. See `VideoReader`."""
    with VideoReader(path, size, fps, max_frames) as reader:
        return torch.cat(list(reader.chunks(16)), dim=1), reader.info.fps
