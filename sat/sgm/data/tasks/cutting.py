"""Cutting videos into the clips to encode, ahead of the model, and gathering them into batches."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sgm.data.latents.comfy import centre
from sgm.data.latents.file import ClipSpec, SourceInfo, VideoSpec
from sgm.data.latents.formats import LatentFormat
from sgm.data.sources.inputs import InputFile
from sgm.data.sources.options import ReadOptions
from sgm.data.tasks.bars import frame_bar
from sgm.data.video.frames import VideoInfo, white_level
from sgm.data.video.reader import FRAMES_PER_READ
from sgm.errors import UserError, option
from sgm.io.transfers import upload
from sgm.parallel.timeline import Timeline

logger = logging.getLogger(__name__)

MAX_CLIP_FRAMES = 10_000  # a clip is held in memory

_HELD_BYTES = 2**28  # a whole video above this is streamed by itself
_WAITING_BATCHES = 4  # bounds the clips that wait for others of their shape


class Frame(NamedTuple):
    """A picture `[H, W, C]` of integers, its time in seconds, and the video that it is from."""

    pixels: np.ndarray
    time: float
    video: VideoInfo


Frames = Generator[Frame, None, None]


@dataclass(frozen=True)
class Cutting:
    """How videos become clips.

    Attributes:
        frames, stride: The length of a clip and the step to the next. With None, a video is one clip.
        trim_to: Such a clip loses its last frames, down to the length that this gives for its own.
        crop_to: Each frame loses its borders, down to a multiple of this.
        holds_videos: Whether to hold a whole video in memory, where it fits, so that it can join a batch.
        channels: As for `VideoReader`.
    """

    frames: int | None
    stride: int | None
    trim_to: Callable[[int], int]
    crop_to: int
    holds_videos: bool
    channels: int

    @classmethod
    def of(
        cls,
        read: ReadOptions,
        frames: int | None,
        stride: int | None,
        timeline: Timeline,
        layout: LatentFormat,
        channels: int,
    ) -> Self:
        """From the arguments of `encode_videos`, for a model with this `timeline`."""
        if frames and (trimmed := timeline.trimmed(frames)) < frames:
            logger.info("Clips of %d frames are trimmed to %d, which the model takes.", frames, trimmed)
            frames = trimmed
        holds_videos = bool(read.buckets or read.max_frames)
        trim_to = timeline.trimmed if read.buckets else layout.trim_to.kept
        return cls(
            frames,
            stride or frames,
            trim_to=trim_to,
            crop_to=layout.crop_to,
            holds_videos=holds_videos,
            channels=channels,
        )


def check_clip_options(frames: int | None, stride: int | None) -> None:
    """Refuse a clip length or stride that cannot be."""
    if frames is not None and not 1 <= frames <= MAX_CLIP_FRAMES:
        raise UserError(f"{option('clip_frames')} must be from 1 to {MAX_CLIP_FRAMES:,}, not {frames}.")
    if stride is not None and (frames is None or stride < 1):
        raise UserError(
            f"{option('clip_stride')} must be at least 1, and needs {option('clip_frames')}. It is {stride}."
        )


class Clip:
    """The frames of one latent: those `held` in memory, followed by the `rest` if it is streamed.

    Attributes:
        file, source: The video, and its state before it was read.
        place: Where in the video the clip lies.
        conversions: As in `VideoInfo`.
    """

    def __init__(
        self,
        file: InputFile,
        source: SourceInfo,
        held: list[Frame],
        first_frame: int = 0,
        rest: Frames | None = None,
    ) -> None:
        self.file = file
        self.source = source
        self._held = held
        self._rest = rest
        self.place = ClipSpec(round(held[0].time, 6), first_frame)
        self._video = held[0].video
        self._times = [frame.time for frame in held]
        self.conversions = self._video.conversions

    @property
    def batch_key(self) -> object:
        """Equal for clips that can share a batch, and None for one that is streamed."""
        if self._rest:
            return None
        first = self._held[0].pixels
        return len(self._held), first.shape, first.dtype

    @property
    def is_spent(self) -> bool:
        """Whether it has given frames that it cannot give again."""
        return len(self._times) > len(self._held)

    def pictures(self) -> Iterator[np.ndarray]:
        """Yield each frame's `[H, W, C]` integers. A streamed clip gives them only once."""
        yield from (frame.pixels for frame in self._held)
        for frame in self._rest or ():
            self._times.append(frame.time)
            yield frame.pixels

    def spec(self) -> VideoSpec:
        """What the encoder saw, once it has taken all the `pictures`."""
        return VideoSpec.of(self._video, self._times)

    def close(self) -> None:
        """Let go of the frames and the file."""
        self._held = []
        if self._rest:
            self._rest.close()


Clips = Generator[Clip, None, None]


def cut_video(file: InputFile, read: ReadOptions, cutting: Cutting, progress: bool) -> Clips:
    """Yield a video's clips, of which the last says that it is. A video that gives none raises."""
    source = SourceInfo.of(file.path, file.name)  # first, so that a change meanwhile leaves the latent stale
    frames = _read_frames(file, read, cutting, progress)
    if cutting.frames and cutting.stride:
        with closing(frames):
            yield from _windows(file, source, frames, cutting.frames, cutting.stride)
        return
    frames = _trimmed(frames, cutting.trim_to)
    held = [next(frames)]
    room = _HELD_BYTES // held[0].pixels.nbytes if cutting.holds_videos else 1
    held += itertools.islice(frames, room)
    yield Clip(file, source, held, rest=frames if len(held) > room else None)


def _read_frames(file: InputFile, read: ReadOptions, cutting: Cutting, progress: bool) -> Frames:
    crop_to = cutting.crop_to
    with read.open(file, cutting.channels) as reader, frame_bar(file, reader.info.frames, progress) as bar:
        height, width = reader.info.height, reader.info.width
        if min(height, width) < crop_to:
            raise UserError(
                f"{file.path} is {height}x{width}, and a latent needs {crop_to} pixels a side. "
                f"Raise {option('size')}."
            )
        rows, columns = centre(height, crop_to), centre(width, crop_to)
        video = replace(reader.info, height=rows.stop - rows.start, width=columns.stop - columns.start)
        for pictures in reader.pictures():
            times = reader.timestamps[-len(pictures) :]
            yield from map(Frame, pictures[:, rows, columns], times, itertools.repeat(video))
            bar.update(len(pictures))
        if not reader.timestamps:
            raise UserError(f"{file.path} gives no frame at {read.fps} fps. Raise {option('fps')}.")


def _trimmed(frames: Frames, trim_to: Callable[[int], int]) -> Frames:
    group = []
    with closing(frames):
        for count, frame in enumerate(frames, start=1):
            group.append(frame)
            if trim_to(count) == count:
                yield from group
                group.clear()


def _windows(file: InputFile, source: SourceInfo, frames: Frames, length: int, stride: int) -> Clips:
    window: deque[Frame] = deque(maxlen=length)
    clip = None  # kept back until it is known whether another follows
    for first, frame in enumerate(frames, start=1 - length):
        window.append(frame)
        if first >= 0 and first % stride == 0:
            if clip:
                clip.place = replace(clip.place, is_last=False)
                yield clip
            clip = Clip(file, source, list(window), first)
    if clip is None:
        raise UserError(f"{file.path} is too short: it has {len(window)} frames, and a clip needs {length}.")
    yield clip


def decode_ahead(
    files: Iterable[InputFile],
    cut: Callable[[InputFile], Clips],
    workers: int,
    on_failure: Callable[[InputFile, UserError], None],
) -> Clips:
    """Yield the clips of all files, while threads decode the next clip of each of `workers` files.

    Those files take turns, so the order does not depend on which thread is faster.
    """
    waiting = iter(files)
    active: deque[tuple[InputFile, Clips, Future[Clip]]] = deque()
    threads = ThreadPoolExecutor(workers, "clip-cutter")

    def request(file: InputFile, clips: Clips) -> None:
        active.append((file, clips, threads.submit(next, clips)))

    def open_files() -> None:
        for file in itertools.islice(waiting, workers - len(active)):
            request(file, cut(file))

    try:
        open_files()
        while active:
            file, clips, future = active.popleft()
            try:
                clip = future.result()
            except UserError as error:
                on_failure(file, error)
                open_files()
                continue
            if not clip.place.is_last:
                request(file, clips)
            open_files()
            yield clip
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def batch_clips(clips: Iterable[Clip], size: int) -> Iterator[list[Clip]]:
    """Gather clips of one shape into batches of up to `size`. A streamed clip is a batch by itself."""
    waiting: dict[object, list[Clip]] = {}
    for clip in clips:
        key = clip.batch_key
        waiting.setdefault(key, []).append(clip)
        if key is None or len(waiting[key]) == size:
            yield waiting.pop(key)
        elif sum(map(len, waiting.values())) >= _WAITING_BATCHES * size:
            yield waiting.pop(max(waiting, key=lambda each: len(waiting[each])))
    yield from waiting.values()


def batch_chunks(batch: list[Clip], device: torch.device) -> Iterator[Tensor]:
    """Yield a batch in chunks of float32 `[B, C, t, H, W]` in [-1, 1]. It travels to `device` as integers."""
    streams = [clip.pictures() for clip in batch]
    while (pictures := [list(itertools.islice(stream, FRAMES_PER_READ)) for stream in streams])[0]:
        pixels = np.array(pictures)  # [B, t, H, W, C]
        values = upload(torch.from_numpy(pixels), device).permute(0, 4, 1, 2, 3).float()
        yield values.div_(white_level(pixels.dtype) / 2).sub_(1)
