"""An endless, reproducible stream of random clips from a set of videos."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from sgm.data.clips import ClipReader, ClipRequest
from sgm.data.video.discovery import Sources, find_videos, is_frame_folder, is_still
from sgm.data.video.frames import Rate, Size, crop, parse_rate, parse_size, to_tensor
from sgm.data.video.images import is_animation
from sgm.errors import UserError

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 100  # files tried for one sample


class _RandomStream(IntEnum):
    """Independent random streams under one seed."""

    ORDER, SAMPLE, KIND = range(3)


@dataclass(frozen=True)
class Sample:
    """One draw from a `ClipDataset`.

    Attributes:
        clip: `[3, T, H, W]` in [-1, 1], or None if no file gave a clip.
        path: The clip's file, or None likewise.
        failures: The error message of each file that was tried and skipped.
    """

    clip: torch.Tensor | None
    path: Path | None
    failures: dict[Path, str]


@dataclass(frozen=True)
class Augmentation:
    """Random changes to a clip, the same for all its frames. `ClipDataset` describes the fields."""

    horizontal_flip: bool
    vertical_flip: bool
    reverse_time: bool
    shuffle_channels: bool
    jitter: float

    def __call__(self, pictures: list[np.ndarray], random: np.random.Generator) -> torch.Tensor:
        """Convert integer pictures `[H, W, 3]` to an augmented clip `[3, T, H, W]` in [-1, 1]."""
        columns, rows, time = (
            -1 if enabled and random.random() < 0.5 else 1
            for enabled in (self.horizontal_flip, self.vertical_flip, self.reverse_time)
        )
        clip = to_tensor([picture[::rows, ::columns] for picture in pictures[::time]])
        if self.shuffle_channels:
            clip = clip[random.permutation(3).tolist()]
        if self.jitter:
            contrast, brightness = random.uniform(-self.jitter, self.jitter, 2)
            clip.mul_(1 + contrast).add_(brightness).clamp_(-1, 1)
        return clip


class ClipDataset:
    """An endless sequence of random clips, each float32 `[3, num_frames, *size]` in [-1, 1].

    Sample `i` depends only on the files, `seed` and `i`. Each epoch visits every video once, in a new order.
    A file that is broken, too short or too slow is replaced by another.

    Args:
        sources: Videos, folders and list files, as for `find_videos`.
        seed: Fixes the order, the crops and the augmentation.
        num_frames: The frames in a clip, which starts at a random time.
        size: The height and width of the random crop.
        fps: Pick frames by timestamp at this rate. By default they are consecutive.
        image_share: The share of training steps that take single frames, from stills and videos alike.
        short_sides: Resize to one of these before cropping. By default, resize just enough to cover `size`.
        horizontal_flip, vertical_flip, reverse_time: Each applies to half of the clips.
        shuffle_channels: Put red, green and blue in a random order.
        jitter: The largest random change of contrast and of brightness.
        frame_folders: Read a folder of numbered images as one video.
        cache_bytes: How much decoded video each loading process may keep. It never changes the samples.
        timeout: The seconds to wait for one clip.
        max_failure_share: `load_batches` stops when more than this share of the files tried are unusable.

    Example:
        >>> dataset = ClipDataset("videos/", num_frames=17, size=128)
        >>> clip = dataset.sample(0).clip  # [3, 17, 128, 128]
        >>> clips, indices = next(load_batches(dataset, start_sample=0, batch_size=4))
    """

    def __init__(
        self,
        sources: Sources,
        seed: int = 0,
        num_frames: int = 17,
        size: int | Size = (256, 256),
        fps: Rate | None = None,
        image_share: float = 0.0,
        short_sides: Sequence[int] = (),
        horizontal_flip: bool = False,
        vertical_flip: bool = False,
        reverse_time: bool = False,
        shuffle_channels: bool = False,
        jitter: float = 0.0,
        frame_folders: bool = True,
        cache_bytes: int = 0,
        timeout: float = 60.0,
        max_failure_share: float = 0.5,
    ) -> None:
        _check_number("seed", seed, 0, whole=True)
        _check_number("num_frames", num_frames, 1, whole=True)
        _check_number("image_share", image_share, 0, 1)
        _check_number("jitter", jitter, 0, 1)
        _check_number("cache_bytes", cache_bytes, 0)
        _check_number("timeout", timeout, 0.001, 86400)
        _check_number("max_failure_share", max_failure_share, 0, 1)
        self.seed, self.num_frames, self.size = seed, num_frames, parse_size(size)
        self.fps = None if fps is None else parse_rate(fps)
        self.image_share, self.max_failure_share = image_share, max_failure_share
        self._min_sizes = _min_sizes(self.size, short_sides)
        self._augment = Augmentation(horizontal_flip, vertical_flip, reverse_time, shuffle_channels, jitter)
        self._reader = ClipReader(timeout, int(cache_bytes))

        self.paths = find_videos(sources, frame_folders)
        if folder := next(filter(is_frame_folder, self.paths), None):
            logger.info(
                "Numbered images, as in %s, are read as the frames of one video. If they are separate "
                "photos, set data.params.frame_folders=false.",
                folder,
            )
        # Open images to find the animations only if stills are unused: there may be millions of photos.
        self._videos = [
            path
            for path in self.paths
            if num_frames == 1 or not is_still(path) or (not image_share and is_animation(path))
        ]
        if not self._videos and image_share < 1:
            raise UserError(
                f"The data holds only still images, such as {self.paths[0]}, and a clip needs {num_frames} "
                "frames. Add videos, or set num_frames=1."
            )
        if (stills := len(self.paths) - len(self._videos)) and not image_share:
            logger.warning("%d still images are left out. Set image_share above 0 to use them.", stills)

    def sample(self, index: int, image: bool = False) -> Sample:
        """Return sample `index`. Its clip is a single frame, `[3, 1, H, W]`, if `image` is true."""
        random = np.random.default_rng([_RandomStream.SAMPLE, self.seed, index])
        failures = {}
        for path in self._candidates(
            self.paths if image or not self._videos else self._videos, index, random
        ):
            min_size = self._min_sizes[random.integers(len(self._min_sizes))]
            position, top, left = random.random(3).tolist()
            try:
                pictures = self._reader.read(
                    path, min_size, ClipRequest(1 if image else self.num_frames, self.fps, position)
                )
            except UserError as error:
                failures[path] = str(error)
                continue
            cropped = [crop(picture, self.size, top, left) for picture in pictures]
            return Sample(self._augment(cropped, random), path, failures)
        return Sample(None, None, failures)

    def is_image_step(self, first_index: int) -> bool:
        """Return whether the step that starts at sample `first_index` trains on single frames."""
        return np.random.default_rng([_RandomStream.KIND, self.seed, first_index]).random() < self.image_share

    def validation_clips(
        self, count: int | None = None, replica: int = 0, replicas: int = 1
    ) -> Iterator[torch.Tensor]:
        """Yield fixed clips `[3, num_frames, *size]`: a video's first frames, cropped at the centre.

        Args:
            count: How many videos to take, spread evenly over the set. By default, all.
            replica, replicas: Take only this data-parallel replica's share of them. An unusable video is
                logged and left out, so shares may differ in length.
        """
        paths = self._videos or self.paths
        count = len(paths) if count is None else min(count, len(paths))
        request = ClipRequest(self.num_frames if self._videos else 1, self.fps, position=0.0)
        for index in range(replica, count, replicas):
            try:
                pictures = self._reader.read(paths[index * len(paths) // count], self._min_sizes[0], request)
            except UserError as error:
                logger.warning("Left out of validation: %s", error)
            else:
                yield to_tensor([crop(picture, self.size) for picture in pictures])

    def _candidates(self, paths: list[Path], index: int, random: np.random.Generator) -> Iterator[Path]:
        """Yield the sample's own file, and then the files to try if that one is unusable."""
        epoch, turn = divmod(index, len(paths))
        first = _order(self.seed, epoch, len(paths))[turn]
        yield paths[first]
        others = random.choice(len(paths), min(len(paths), MAX_ATTEMPTS), replace=False)
        yield from (paths[other] for other in others if other != first)


@lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([_RandomStream.ORDER, seed, epoch]).permutation(count)


def _min_sizes(size: Size, short_sides: Sequence[int]) -> list[Size]:
    """Return the size that a resized video must cover, for each of `short_sides`."""
    if not isinstance(short_sides, Sequence):
        raise UserError(f"short_sides must be a list such as [{short_sides}], not {short_sides!r}.")
    for side in short_sides:
        _check_number(f"With a size of {list(size)}, each of short_sides", side, min(size), whole=True)
    return [(max(side, size[0]), max(side, size[1])) for side in short_sides] or [size]


def _check_number(
    name: str, value: object, least: float, most: float | None = None, whole: bool = False
) -> None:
    if isinstance(value, int | float) and not isinstance(value, bool):
        in_range = least <= value and (value < float("inf") if most is None else value <= most)
        if in_range and (isinstance(value, int) or not whole):
            return
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise UserError(f"{name} must be a {'whole ' if whole else ''}number {bounds}, not {value!r}.")
