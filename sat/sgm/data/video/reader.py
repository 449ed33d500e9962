"""Reading a video, an image or a folder of frames as a stream of tensors."""

import itertools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch

from sgm.data.video.containers import VideoFile
from sgm.data.video.discovery import numbered_frames
from sgm.data.video.frames import (
    DEFAULT_FPS,
    STAMP_ROUNDING,
    FrameSource,
    Picture,
    Rate,
    Size,
    Timed,
    as_damaged_file,
    check_frame_size,
    covering_size,
    crop,
    nearest_bucket,
    parse_rate,
    parse_size,
    select_frames,
    to_tensor,
)
from sgm.data.video.images import ImageFile, is_plain_still, open_image
from sgm.data.video.rgb import RgbConverter
from sgm.data.video.spans import Time, parse_span, within_span
from sgm.errors import UserError
from sgm.io.archives import FilePath, as_file_path, on_disk
from sgm.io.files import PathLike, as_user_error, check_input, is_folder

T = TypeVar("T")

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

    Attributes:
        info: The `VideoInfo` of the frames as they are delivered.
        start: The time in seconds of the first frame, within the whole video.
        timestamps: The time in seconds, within the whole video, of each frame delivered so far.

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
        start: Time | None = None,
        end: Time | None = None,
        buckets: Sequence[Size] = (),
    ) -> None:
        if buckets and size is not None:
            raise UserError("size and buckets both set the size of the frames. Give only one of them.")
        sizes, span = (
            [parse_size(each) for each in (buckets if size is None else [size])],
            parse_span(start, end),
        )
        if max_frames is not None and not 1 <= max_frames <= sys.maxsize:
            raise UserError(f"max_frames must be from 1 to {sys.maxsize}, not {max_frames}.")
        self.path = as_file_path(path)
        self.timestamps: list[float] = []
        self._fps = None if fps is None else parse_rate(fps)
        self._max_frames = max_frames
        with as_user_error(f"{self.path} cannot be read"), ExitStack() as on_failure:
            whole = on_failure.enter_context(closing(open_source(self.path, self._fps)))
            self._source = within_span(whole, span, self.path)
            conversions = tuple(sorted(next(whole.conversions())))
            on_failure.pop_all()
        self._decoder = ThreadPoolExecutor(1, "video-reader")

        info, self.start = replace(self._source.info, conversions=conversions), self._source.origin
        self._resized = info.height, info.width
        if sizes:
            min_size = nearest_bucket(info, sizes)
            self._resized = covering_size(self._resized, info.pixel_aspect, min_size)
            check_frame_size(*self._resized, f"{path} at size {size or min_size}")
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
        return self._read(length, to_tensor)

    def pictures(self, length: int) -> Iterator[np.ndarray]:
        """As `chunks`, in a quarter of the memory: uint8 `[length, H, W, 3]`, or uint16 above 8 bits."""
        return self._read(length, np.stack)

    def conversions(self) -> Iterator[set[str]]:
        """Yield names as in `info.conversions`, for each frame to be read at which they can change.

        It decodes a video's key frames, or all its frames if it has an alpha channel.
        """
        end = float(self._max_frames / self._fps) if self._max_frames and self._fps else math.inf
        with as_user_error(f"{self.path} cannot be read"):
            yield from itertools.islice(
                self._source.conversions(end=end), None if self._fps else self._max_frames
            )

    def close(self) -> None:
        """Stop decoding and close the file."""
        self._decoder.shutdown(cancel_futures=True)
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, length: int, join: Callable[[list[np.ndarray]], T]) -> Iterator[T]:
        if length < 1:
            raise UserError(f"A chunk must hold at least 1 frame, not {length}.")
        self.timestamps.clear()
        decoded = self._decode(length, join)
        ahead = deque(self._decoder.submit(next, decoded, None) for _ in range(_CHUNKS_AHEAD))
        while chunk := ahead.popleft().result():
            ahead.append(self._decoder.submit(next, decoded, None))
            times, frames = chunk
            self.timestamps += times
            yield frames

    def _decode(self, length: int, join: Callable[[list[np.ndarray]], T]) -> Iterator[tuple[list[float], T]]:
        source, size = self._source, (self.info.height, self.info.width)
        convert = RgbConverter(self._resized, source.high_bit_depth, self.path)
        with as_user_error(f"{self.path} cannot be read"):
            frames = select_frames(source.frames(), source.info.fps, self._fps)
            chosen = itertools.islice(frames, self._max_frames)
            while chunk := list(itertools.islice(chosen, length)):
                pictures = [crop(convert(picture), size) for _, picture in chunk]
                yield [self.start + time for time, _ in chunk], join(pictures)


def read_video(
    path: PathLike,
    size: int | Size | None = None,
    fps: Rate | None = None,
    max_frames: int | None = None,
    start: Time | None = None,
    end: Time | None = None,
) -> tuple[torch.Tensor, Fraction]:
    """Read a whole video into memory. The arguments are those of `VideoReader`.

    Returns:
        The frames, float32 `[3, T, H, W]` in [-1, 1], and the frame rate.

    Example:
        >>> frames, fps = read_video("in.mp4", size=256, max_frames=17)
        >>> z = vae.encode(frames[None])
    """
    with VideoReader(path, size, fps, max_frames, start, end) as reader:
        return torch.cat(list(reader.chunks(16)), dim=1), reader.info.fps


def open_source(path: FilePath, fps: Fraction | None = None) -> FrameSource:
    """Open a video, an image or a folder of frames. `fps` is the rate to assume for a folder or for pages."""
    if isinstance(path, Path) and is_folder(path):
        return FrameFolder(path, fps or DEFAULT_FPS)
    check_input(on_disk(path))
    with as_damaged_file(path):
        image = open_image(path)
    return VideoFile(path) if image is None else ImageFile(path, image, fps or DEFAULT_FPS)


class FrameFolder(FrameSource):
    """A folder of numbered images, read as one video at `fps`."""

    def __init__(self, folder: Path, fps: Fraction) -> None:
        self._folder, self._names = folder, numbered_frames(folder)
        if not self._names:
            raise UserError(
                f"{folder} is not a folder of numbered frames (uncaptioned images whose names differ only in "
                "an evenly rising number). Name one video, or number the frames without gaps."
            )
        with closing(open_source(folder / self._names[0])) as first:
            self.info = replace(first.info, fps=fps, frames=len(self._names))
            self.high_bit_depth = first.high_bit_depth

    def frames(self, start: float = 0.0) -> Iterator[Timed[Picture]]:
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

    def conversions(self, start: float = 0.0, end: float = math.inf) -> Iterator[set[str]]:
        fps = self.info.fps
        stop = max(1, math.ceil(min(end * fps, len(self._names)) - STAMP_ROUNDING))
        for name in self._names[round(start * fps) : stop]:
            if is_plain_still(self._folder / name):  # which saves decoding it
                yield set()
                continue
            with closing(open_source(self._folder / name)) as image:
                names = next(image.conversions())
            yield names

    def close(self) -> None:
        """Each image is closed once it is read."""
