"""The videos or latents that a path names, and how the videos are read."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from sgm.data.clips import within_timeout
from sgm.data.latents import LATENT_SUFFIXES
from sgm.data.video.discovery import find_videos, is_frame_folder
from sgm.data.video.frames import Rate
from sgm.data.video.reader import VideoReader
from sgm.errors import UserError
from sgm.io.files import PathLike, is_folder, user_path

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FRAMES_PER_READ = 8  # The model regroups the chunks as its plan says.


@dataclass(frozen=True)
class ReadOptions:
    """How input videos are read.

    Attributes:
        size: Resize to this short side, or resize and crop the centre to `(height, width)`.
        fps: Resample to this frame rate.
        max_frames: Read at most this many frames of each video.
        frame_folders: Whether a folder of numbered images is one video, rather than many stills.
        timeout: Seconds without frames after which a video counts as failed.
    """

    size: int | tuple[int, int] | None = None
    fps: Rate | None = None
    max_frames: int | None = None
    frame_folders: bool = True
    timeout: float = 120.0


AS_RECORDED = ReadOptions()


@dataclass(frozen=True)
class InputFile:
    """One video or latent to process."""

    path: Path
    name: str  # its path within `root`, so that a/x.mp4 and b/x.mp4 stay apart
    root: Path  # the file, folder or list file that the user named
    alone: bool  # whether the user named just this file


def list_videos(source: PathLike, frame_folders: bool = True) -> list[InputFile]:
    """The videos in `source`, which is a video, a folder or a list file. See `find_videos`."""
    root = user_path(source)
    if root.suffix.lower() in LATENT_SUFFIXES and not is_folder(root):
        raise UserError(f"{root} is a latent, and this task reads videos. Pass --task decode.")
    videos = find_videos(source, frame_folders)
    if folder := next(filter(is_frame_folder, videos), None):
        logger.info("Numbered images, as in %s, are one video. --no-frame-folders keeps them stills.", folder)
    return _name_files(root, videos)


def list_latents(source: PathLike) -> list[InputFile]:
    """The latent file `source`, or those at any depth of that folder. Hidden files are left out."""
    root = user_path(source)
    if not os.path.lexists(root):
        raise UserError(f"{root} does not exist. Name a latent file, or a folder of them.")
    if not is_folder(root):
        return _name_files(root, [root])
    paths = [
        path
        for path in sorted(root.rglob("*"))
        if path.suffix.lower() in LATENT_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
    ]
    if not paths:
        raise UserError(f"{root} holds no latents. Looked for {' '.join(LATENT_SUFFIXES)}.")
    return _name_files(root, paths)


def _name_files(root: Path, paths: list[Path]) -> list[InputFile]:
    if paths == [root]:
        return [InputFile(root, _absolute(root).name, root, alone=True)]
    places = {path: _absolute(path) for path in paths}
    # A list file may name videos outside its own folder.
    top = Path(os.path.commonpath([_absolute(root if is_folder(root) else root.parent), *places.values()]))
    return [
        InputFile(path, place.name if place == top else place.relative_to(top).as_posix(), root, alone=False)
        for path, place in places.items()
    ]


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve() would follow links out of the folder)


class TimedVideoReader(VideoReader):
    """A `VideoReader` that raises `UserError` if the file hangs, so that the next can be taken."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._timeout, self._hangs = path, options.timeout, False
        self._wait_for(partial(super().__init__, path, options.size, options.fps, options.max_frames))

    def chunks(self, length: int = _FRAMES_PER_READ) -> Iterator[Tensor]:
        chunks = super().chunks(length)
        while (chunk := self._wait_for(lambda: next(chunks, None))) is not None:
            yield chunk

    def close(self) -> None:
        if not self._hangs:  # closing would wait for the blocked read
            super().close()

    def _wait_for(self, work: Callable[[], T]) -> T:
        try:
            return within_timeout(self._timeout, work)
        except TimeoutError:
            self._hangs = True
            raise UserError(
                f"{self.path} gave no frames for {self._timeout:g} s. Check it, or raise --read-timeout."
            ) from None
