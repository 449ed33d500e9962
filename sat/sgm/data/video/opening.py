"""Opening a video, an image or a folder of frames, whichever a path is."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from sgm.data.video.containers import VideoFile
from sgm.data.video.discovery import numbered_frames
from sgm.data.video.frames import (
    ASSUMED_FPS,
    STAMP_ROUNDING,
    FrameSource,
    Picture,
    TimedFrame,
    as_damaged_file,
)
from sgm.data.video.images import ImageFile, is_plain_still, open_image
from sgm.data.video.spans import WHOLE, Span, within_span
from sgm.errors import UserError, option
from sgm.io.archives import FilePath, on_disk
from sgm.io.files import as_user_error, check_readable, is_folder


def open_frames(path: FilePath, fps: Fraction | None = None, span: Span = WHOLE) -> FrameSource:
    """Open the frames of `path` in `span`. `fps` is the rate to assume for a folder or for pages."""
    with as_unreadable_file(path), ExitStack() as on_failure:
        whole = on_failure.enter_context(closing(_open_whole(path, fps or ASSUMED_FPS)))
        source = within_span(whole, span, path)
        on_failure.pop_all()
    return source


def as_unreadable_file(path: FilePath) -> AbstractContextManager[None]:
    """Return a context manager that reports any exception as a file that cannot be read."""
    return as_user_error(f"{path} cannot be read")


def _open_whole(path: FilePath, fps: Fraction = ASSUMED_FPS) -> FrameSource:
    if isinstance(path, Path) and is_folder(path):
        return FrameFolder(path, fps)
    check_readable(on_disk(path))
    with as_damaged_file(path):
        image = open_image(path)
    return VideoFile(path) if image is None else ImageFile(path, image, fps)


class FrameFolder(FrameSource):
    """A folder of numbered images, read as one video at `fps`."""

    def __init__(self, folder: Path, fps: Fraction) -> None:
        self._folder = folder
        self._names = numbered_frames(folder)
        if not self._names:
            raise UserError(
                f"{folder} is not a folder of numbered frames (uncaptioned images whose names differ only in "
                "an evenly rising number). Name one video, or number the frames without gaps."
            )
        with closing(_open_whole(folder / self._names[0])) as first:
            self.info = replace(first.info, fps=fps, frames=len(self._names))

    def frames(self, start: float = 0.0) -> Iterator[TimedFrame[Picture]]:
        fps = self.info.fps
        for index in range(int(start * fps), len(self._names)):
            file = self._folder / self._names[index]
            with closing(_open_whole(file)) as image:
                if (image.info.frames or 1) > 1:
                    raise UserError(
                        f"{file} is an animation, not one frame of a video. "
                        f"Pass {option('frame_folders', False)}."
                    )
                if (image.info.height, image.info.width) != (self.info.height, self.info.width):
                    raise UserError(
                        f"{file} differs in size from {self._names[0]}, so they are not "
                        "frames of one video. If they are stills, name them in a list file."
                    )
                picture = next(image.frames()).item
            yield TimedFrame(float(index / fps), float((index + 1) / fps), picture)

    def duration(self) -> float:
        return float(len(self._names) / self.info.fps)

    def conversions(self, start: float = 0.0, end: float = math.inf) -> Iterator[set[str]]:
        fps = self.info.fps
        stop = max(1, math.ceil(min(end * fps, len(self._names)) - STAMP_ROUNDING))
        for name in self._names[round(start * fps) : stop]:
            if is_plain_still(self._folder / name):  # which saves decoding it
                yield set()
                continue
            with closing(_open_whole(self._folder / name)) as image:
                names = next(image.conversions())
            yield names

    def close(self) -> None:
        """Each image is closed once it is read."""
