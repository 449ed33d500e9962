"""Reading a video, an image or a folder of frames as a stream of tensors."""

import itertools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Self, TypeVar

import numpy as np
import torch

from sgm.data.video.alpha import RGB, RGBA, check_channels
from sgm.data.video.colours import TAGGED_CONVERSIONS, color_tags_of
from sgm.data.video.frames import (
    FrameSource,
    Picture,
    Rate,
    Size,
    VideoInfo,
    covering_size,
    crop,
    keeps_color,
    nearest_bucket,
    parse_rate,
    parse_size,
    select_frames,
    to_tensor,
)
from sgm.data.video.opening import as_unreadable_file, open_frames
from sgm.data.video.rgb import RgbConverter
from sgm.data.video.spans import Span, Time, parse_span
from sgm.data.video.worker import Worker
from sgm.errors import UserError, option
from sgm.io.archives import as_file_path
from sgm.io.files import PathLike

T = TypeVar("T")

FRAMES_PER_READ = 8  # a model regroups the chunks as its plan says

_CHUNKS_AHEAD = 2


class VideoReader:
    """Reads a video in chunks, as it is displayed. A thread decodes two chunks ahead.

    Args:
        path: A video, an image, an animation or a folder of numbered frames.
        size: A short side to resize to, or `(height, width)`, reached by resizing and cropping the centre.
            Either makes the pixels square.
        fps: Resample to this frame rate, by timestamp.
        max_frames: Stop after this many frames.
        start, end: Read the frames from `start` up to but not including `end`: seconds from the first frame,
            or text such as "0:01:30.5". The start is reached by seeking.
        buckets: Instead of `size`, several `(height, width)`, of which the nearest in aspect is taken.
        timeout: The seconds without frames after which to raise `UserError`. By default it waits.
        channels: 3 composites what is transparent on white. 4 adds straight alpha, which is 1 where opaque.
        color: "sdr" converts HDR, wide gamuts and linear light to sRGB. "keep" leaves their values as they
            are, and `info.color_tags` says what they mean. Linear light may then lie outside [-1, 1].

    Attributes:
        info: The `VideoInfo` of the frames as they are delivered.
        start: The time in seconds of the first frame, within the whole video.
        timestamps: The time in seconds, within the whole video, of each frame delivered so far.

    Raises:
        UserError: If the file is missing, truncated or not a video. `chunks` raises it for later damage.

    Example:
        >>> with VideoReader("in.mp4", size=(32, 48)) as reader:
        ...     for frames in reader.chunks(5):
        ...         print(frames.shape)
        torch.Size([3, 5, 32, 48])
        torch.Size([3, 4, 32, 48])
    """

    def __init__(
        self,
        path: PathLike,
        size: int | Size | None = None,
        fps: Rate | None = None,
        max_frames: int | None = None,
        start: Time | None = None,
        end: Time | None = None,
        buckets: Sequence[Size] = (),
        timeout: float | None = None,
        channels: int = RGB,
        color: str = "sdr",
    ) -> None:
        check_channels(channels)
        if buckets and size is not None:
            raise UserError("size and buckets both set the size of the frames. Give only one of them.")
        sizes = [parse_size(each) for each in (buckets if size is None else [size])]
        span = parse_span(start, end)
        if max_frames is not None and not 1 <= max_frames <= sys.maxsize:
            raise UserError(f"max_frames must be from 1 to {sys.maxsize}, not {max_frames}.")
        self.path = as_file_path(path)
        self.timestamps: list[float] = []
        self._fps = None if fps is None else parse_rate(fps)
        self._max_frames = max_frames
        self._channels = channels
        self._keeps_color = keeps_color(color)
        self._worker = Worker(timeout)
        self._source, info = self._result(self._worker.submit(lambda: self._open(span)))
        self.start = self._source.origin
        self._resized = info.height, info.width
        if sizes:
            min_size = nearest_bucket(info, sizes)
            self._resized = covering_size(info, min_size, self.path)
            height, width = self._resized if isinstance(size, int) else min_size
            info = replace(info, height=height, width=width, pixel_aspect=Fraction(1))
        if self._fps:
            info = replace(
                info, fps=self._fps, frames=info.frames and math.ceil(info.frames * self._fps / info.fps)
            )
        if max_frames and info.frames:
            info = replace(info, frames=min(info.frames, max_frames))
        self.info = info

    def chunks(self, length: int = FRAMES_PER_READ) -> Iterator[torch.Tensor]:
        """Yield the video from its start: float32 `[C, length, H, W]` in [-1, 1]. The last may be shorter."""
        return self._read(length, to_tensor)

    def pictures(self, length: int = FRAMES_PER_READ) -> Iterator[np.ndarray]:
        """As `chunks`, in a quarter of the memory: uint8 `[length, H, W, C]`, or uint16 above 8 bits.

        Linear light that is kept is float32.
        """
        return self._read(length, np.stack)

    def conversions(self) -> Iterator[set[str]]:
        """Yield names as in `info.conversions`, for each frame to be read at which they can change.

        It decodes a video's key frames, or all its frames if it has an alpha channel.
        """
        end = float(self._max_frames / self._fps) if self._max_frames and self._fps else math.inf
        limit = None if self._fps else self._max_frames
        names = map(self._applied, self._source.conversions(end=end))
        return self._in_background(itertools.islice(names, limit))

    def close(self) -> None:
        """Stop decoding and close the file."""
        if self._worker.stop():  # a file cannot be closed under a read that hangs
            self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, span: Span) -> tuple[FrameSource, VideoInfo]:
        with ExitStack() as on_failure:
            source = on_failure.enter_context(closing(open_frames(self.path, self._fps, span)))
            conversions = tuple(sorted(self._applied(next(source.whole.conversions()))))
            tags = color_tags_of(next(source.frames()).item, self.path) if self._keeps_color else None
            on_failure.pop_all()
        return source, replace(source.info, conversions=conversions, color_tags=tags)

    def _applied(self, conversions: set[str]) -> set[str]:
        if self._keeps_color:
            conversions = conversions - TAGGED_CONVERSIONS
        return conversions - {"alpha"} if self._channels == RGBA else conversions

    def _checked(self, picture: Picture) -> Picture:
        if self._keeps_color and color_tags_of(picture, self.path) != self.info.color_tags:
            raise UserError(
                f"{self.path} changes its colour tags midway, so no one set describes its values. Cut it "
                f"there, or convert it with {option('color', 'sdr')}."
            )
        return picture

    def _read(self, length: int, join: Callable[[list[np.ndarray]], T]) -> Iterator[T]:
        if length < 1:
            raise UserError(f"A chunk must hold at least 1 frame, not {length}.")
        self.timestamps.clear()
        for times, frames in self._in_background(self._decode(length, join)):
            self.timestamps += times
            yield frames

    def _decode(self, length: int, join: Callable[[list[np.ndarray]], T]) -> Iterator[tuple[list[float], T]]:
        size = self.info.height, self.info.width
        convert = RgbConverter(
            self._resized, self._source.high_bit_depth, self.path, self._channels, self.info.color_tags
        )
        frames = select_frames(self._source.frames(), self._source.info.fps, self._fps)
        chosen = itertools.islice(frames, self._max_frames)
        while chunk := list(itertools.islice(chosen, length)):
            pictures = [crop(convert(self._checked(picture)), size) for _, picture in chunk]
            yield [self.start + time for time, _ in chunk], join(pictures)

    def _in_background(self, items: Iterator[T]) -> Iterator[T]:
        advance = partial(next, items, None)
        ahead = deque(self._worker.submit(advance) for _ in range(_CHUNKS_AHEAD))
        while (item := self._result(ahead.popleft())) is not None:
            ahead.append(self._worker.submit(advance))
            yield item

    def _result(self, outcome: Future[T]) -> T:
        with as_unreadable_file(self.path):
            try:
                return self._worker.result(outcome)
            except TimeoutError:
                if outcome.done():  # the file system's own
                    raise
                raise UserError(
                    f"{self.path} gave no frames for {self._worker.timeout:g} s. "
                    f"Check it, or raise {option('timeout')}."
                ) from None


def read_video(
    path: PathLike,
    size: int | Size | None = None,
    fps: Rate | None = None,
    max_frames: int | None = None,
    start: Time | None = None,
    end: Time | None = None,
    channels: int = RGB,
    color: str = "sdr",
) -> tuple[torch.Tensor, Fraction]:
    """Read a whole video into memory. The arguments are those of `VideoReader`.

    Returns:
        The frames, float32 `[channels, T, H, W]` in [-1, 1], and the frame rate.

    Example:
        >>> frames, fps = read_video("in.mp4", size=32, max_frames=5)
        >>> frames.shape
        torch.Size([3, 5, 32, 48])
    """
    with VideoReader(path, size, fps, max_frames, start, end, channels=channels, color=color) as reader:
        return torch.cat(list(reader.chunks(16)), dim=1), reader.info.fps
