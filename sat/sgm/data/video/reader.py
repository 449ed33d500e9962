"""Reading a video, an image or a folder of frames as a stream of tensors."""

import itertools
import math
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Self

import torch

from sgm.data.video.containers import VideoFile
from sgm.data.video.discovery import numbered_frames
from sgm.data.video.frames import (
    DEFAULT_FPS,
    FrameSource,
    OrientedFrame,
    Rate,
    RgbConverter,
    Size,
    Timed,
    as_damaged_file,
    check_frame_size,
    covering_size,
    crop,
    parse_rate,
    parse_size,
    select_frames,
    to_tensor,
)
from sgm.data.video.images import ImageFile, open_image
from sgm.errors import UserError
from sgm.io.files import PathLike, as_user_error, check_input, is_folder

_CHUNKS_AHEAD = 2


class VideoReader:
    """Reads a video in chunks, as it is displayed. A thread decodes two chunks ahead.

    Args:
        path: A video, an image, an animation or a folder of numbered frames.
        size: A short side to resize to, or `(height, width)`, reached by resizing and cropping the centre.
            Either makes the pixels square.
        fps: Resample to this frame rate, by timestamp.
        max_frames: Stop after this many frames.

    Attributes:
        info: The `VideoInfo` of the frames as they are delivered.
        timestamps: The time in seconds of each frame delivered so far.

    Raises:
        UserError: If the file is missing, truncated or not a video. `chunks` raises it for later damage.

    Example:
        >>> with VideoReader("in.mp4", size=(480, 720), fps=8) as reader:
        ...     for frames in reader.chunks(16):
        ...         print(frames.shape)  # [3, 16, 480, 720]
    """

    def __init__(
        self,
        path: PathLike,
        size: int | Size | None = None,
        fps: Rate | None = None,
        max_frames: int | None = None,
    ) -> None:
        min_size = None if size is None else parse_size(size)
        if max_frames is not None and not 1 <= max_frames <= sys.maxsize:
            raise UserError(f"max_frames must be from 1 to {sys.maxsize}, not {max_frames}.")
        self.path = Path(path)
        self.timestamps: list[float] = []
        self._fps = None if fps is None else parse_rate(fps)
        self._max_frames = max_frames
        with as_user_error(f"{self.path} cannot be read"):
            self._source = open_source(self.path, self._fps)
        self._decoder = ThreadPoolExecutor(1, "video-reader")

        info = self._source.info
        self._resized = info.height, info.width
        if min_size:
            self._resized = covering_size(self._resized, info.pixel_aspect, min_size)
            check_frame_size(*self._resized, f"{path} at size {size}")
            height, width = self._resized if isinstance(size, int) else min_size
            info = replace(info, height=height, width=width, pixel_aspect=Fraction(1))
        if self._fps:
            info = replace(
                info, fps=self._fps, frames=info.frames and math.ceil(info.frames * self._fps / info.fps)
            )
        if max_frames and info.frames:
            info = replace(info, frames=min(info.frames, max_frames))
        self.info = info

    def chunks(self, length: int) -> Iterator[torch.Tensor]:
        """Yield the video from its start: float32 `[3, length, H, W]` in [-1, 1]. The last may be shorter."""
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
        """Stop decoding and close the file."""
        self._decoder.shutdown(cancel_futures=True)
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decode(self, length: int) -> Iterator[tuple[list[float], torch.Tensor]]:
        convert = RgbConverter(self._resized, self._source.high_bit_depth, self.path)
        size = self.info.height, self.info.width
        with as_user_error(f"{self.path} cannot be read"):
            chosen = itertools.islice(
                select_frames(self._source.frames(), self._source.info.fps, self._fps), self._max_frames
            )
            while chunk := list(itertools.islice(chosen, length)):
                pictures = [crop(convert(*picture), size) for _, picture in chunk]
                yield [time for time, _ in chunk], to_tensor(pictures)


def read_video(
    path: PathLike, size: int | Size | None = None, fps: Rate | None = None, max_frames: int | None = None
) -> tuple[torch.Tensor, Fraction]:
    """Read a whole video into memory. The arguments are those of `VideoReader`.

    Returns:
        The frames, float32 `[3, T, H, W]` in [-1, 1], and the frame rate.

    Example:
        >>> frames, fps = read_video("in.mp4", size=256, max_frames=17)
        >>> z = vae.encode(frames[None])
    """
    with VideoReader(path, size, fps, max_frames) as reader:
        return torch.cat(list(reader.chunks(16)), dim=1), reader.info.fps


def open_source(path: Path, fps: Fraction | None = None) -> FrameSource:
    """Open a video, an image or a folder of frames. `fps` is the rate to assume for a folder."""
    if is_folder(path):
        return FrameFolder(path, fps or DEFAULT_FPS)
    check_input(path)
    with as_damaged_file(path):
        image = open_image(path)
    return VideoFile(path) if image is None else ImageFile(path, image)


class FrameFolder(FrameSource):
    """A folder of numbered images, read as one video at `fps`."""

    def __init__(self, folder: Path, fps: Fraction) -> None:
        self._folder, self._names = folder, numbered_frames(folder)
        if not self._names:
            raise UserError(
                f"{folder} is not a folder of numbered frames (images whose names differ only in a number). "
                "Name one video."
            )
        with closing(open_source(folder / self._names[0])) as first:
            self.info = replace(first.info, fps=fps, frames=len(self._names))
            self.high_bit_depth = first.high_bit_depth

    def frames(self, start: float = 0.0) -> Iterator[Timed[OrientedFrame]]:
        fps = self.info.fps
        for index in range(int(start * fps), len(self._names)):
            file = self._folder / self._names[index]
            with closing(open_source(file)) as image:
                if (image.info.frames or 1) > 1:
                    raise UserError(
                        f"{file} is an animation, not one frame of a video. Pass --no-frame-folders, or set "
                        "frame_folders: false."
                    )
                if (image.info.height, image.info.width) != (self.info.height, self.info.width):
                    raise UserError(
                        f"{file} differs in size from {self._names[0]}, so they are not "
                        "frames of one video. If they are stills, name them in a list file."
                    )
                picture = next(image.frames()).item
            yield Timed(float(index / fps), float((index + 1) / fps), picture)

    def duration(self) -> float:
        return float(len(self._names) / self.info.fps)

    def close(self) -> None:
        """Each image is closed once it is read."""
