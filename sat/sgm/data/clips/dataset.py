"""An endless, reproducible stream of random clips from a set of videos."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from sgm.config.schema import convert
from sgm.data.clips.catalog import Catalog, RandomStream, draw_index
from sgm.data.clips.reading import ClipReader, ClipRequest, MisfitError
from sgm.data.dataset import Sample
from sgm.data.sources.listing import Search, Sources
from sgm.data.video.alpha import RGB, check_channels
from sgm.data.video.frames import Rate, Size, crop, parse_rate, parse_size, to_tensor
from sgm.errors import UserError, option

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 100  # unusable files tried for one sample
MAX_MISFITS = 10_000  # videos of one source tried for one sample of a bucket
_MAX_AUTO_SHARE = 0.5  # so that a few videos among many photos still teach motion


@dataclass(frozen=True)
class Bucket:
    """A shape of clip to train on. Its share of the steps is in proportion to `weight`."""

    frames: int
    size: int | Size
    weight: float = 1.0

    def __post_init__(self) -> None:
        _check_number("A bucket's frames", self.frames, 1, whole=True)
        _check_number("A bucket's weight", self.weight, 1e-9, 1e18)
        parse_size(self.size)

    def __str__(self) -> str:
        return "{}x{}x{}".format(self.frames, *parse_size(self.size))


@dataclass(frozen=True)
class Augmentation:
    """Random changes to a clip, the same for all its frames. `ClipDataset` describes the fields."""

    horizontal_flip: bool
    vertical_flip: bool
    reverse_time: bool
    shuffle_channels: bool
    jitter: float

    def __call__(self, pictures: list[np.ndarray], random: np.random.Generator) -> torch.Tensor:
        """Convert integer pictures `[H, W, C]` to an augmented clip `[C, T, H, W]` in [-1, 1]."""
        columns, rows, time = (
            -1 if enabled and random.random() < 0.5 else 1
            for enabled in (self.horizontal_flip, self.vertical_flip, self.reverse_time)
        )
        clip = to_tensor([picture[::rows, ::columns] for picture in pictures[::time]])
        if self.shuffle_channels:
            clip[:RGB] = clip[random.permutation(RGB).tolist()]
        if self.jitter:
            contrast, brightness = random.uniform(-self.jitter, self.jitter, 2)
            clip[:RGB].mul_(1 + contrast).add_(brightness).clamp_(-1, 1)
        return clip


class ClipDataset:
    """An endless sequence of random clips, each float32 `[channels, num_frames, *size]` in [-1, 1].

    Sample `i` depends only on the files, `seed` and `i`. Each epoch visits every video once, in a new order.
    A file that is broken, too short or too slow is replaced by another.

    Args:
        sources: Videos, folders, list files, manifests and shards, as for `find_videos`. If each ends in a
            weight, as in "clips.csv::3", its share of the samples is in proportion to that.
        seed: Fixes the order, the crops and the augmentation.
        num_frames: The frames in a clip, which starts at a random time.
        size: The height and width of the random crop.
        fps: Pick frames by timestamp at this rate. By default they are consecutive.
        image_share: The share of training steps that take single frames, from stills and videos alike.
            "auto" is the stills' share of the files, up to a half.
        short_sides: Resize to one of these before cropping. By default, resize just enough to cover `size`.
        horizontal_flip, vertical_flip, reverse_time: Each applies to half of the clips.
        shuffle_channels: Put red, green and blue in a random order.
        jitter: The largest random change of contrast and of brightness.
        frame_folders: Read a folder of numbered images as one video.
        cache_bytes: How much decoded video each loading process may keep. It never changes the samples.
        timeout: The seconds to wait for one clip.
        max_failure_share: `load_batches` stops when more than this share of the files tried are unusable.
        buckets: In place of `num_frames` and `size`, several `Bucket`s or dicts of their fields. Each step
            draws one, and takes clips from the videos that are long and large enough for it.
        path_column, caption_column: As for `find_videos`.
        channels: 3, or 4 to keep alpha, as for `VideoReader`. Training passes the model's.

    Attributes:
        paths: The file of each video, or of each span of one.

    Example:
        >>> dataset = ClipDataset("clips/", num_frames=5, size=16)
        >>> dataset.sample(0).clip.shape
        torch.Size([3, 5, 16, 16])
        >>> clips, indices = next(load_batches(dataset, start_sample=0, batch_size=4))
        >>> clips.shape, indices
        (torch.Size([4, 3, 5, 16, 16]), [0, 1, 2, 3])
    """

    def __init__(
        self,
        sources: Sources,
        seed: int = 0,
        num_frames: int = 17,
        size: int | Size = (256, 256),
        fps: Rate | None = None,
        image_share: float | Literal["auto"] = 0.0,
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
        buckets: Sequence[Bucket] = (),
        path_column: str | None = None,
        caption_column: str | None = None,
        channels: int = RGB,
    ) -> None:
        check_channels(channels)
        _check_number("seed", seed, 0, whole=True)
        _check_number("num_frames", num_frames, 1, whole=True)
        stated_share = 0.0 if image_share == "auto" else image_share
        _check_number("image_share", stated_share, 0, 1)
        _check_number("jitter", jitter, 0, 1)
        _check_number("cache_bytes", cache_bytes, 0)
        _check_number("timeout", timeout, 0.001, 86400)
        _check_number("max_failure_share", max_failure_share, 0, 1)
        self.buckets: list[Bucket] = convert(buckets, list[Bucket], ("buckets",))
        if self.buckets:  # the first is the shape of validation clips
            num_frames = self.buckets[0].frames
            size = self.buckets[0].size
        self.seed = seed
        self.num_frames = num_frames
        self.size = parse_size(size)
        self.fps = None if fps is None else parse_rate(fps)
        self.image_share = stated_share
        self.max_failure_share = max_failure_share
        self._short_sides = _check_short_sides(short_sides, (1, 1) if self.buckets else self.size)
        self._augment = Augmentation(
            horizontal_flip=horizontal_flip,
            vertical_flip=vertical_flip,
            reverse_time=reverse_time,
            shuffle_channels=shuffle_channels,
            jitter=jitter,
        )
        self._reader = ClipReader(timeout, int(cache_bytes), channels)

        lengths = {bucket.frames for bucket in self.buckets} or {num_frames}
        uses_stills = stated_share > 0 or 1 in lengths
        # Open images to find the animations only if stills are unused: there may be millions of photos.
        search = Search(frame_folders, path_column=path_column, caption_column=caption_column)
        self.paths = Catalog(sources, search, seed, find_animations=not uses_stills)
        self._misfits: dict[tuple[int, Size], set[int]] = defaultdict(set)  # rows, so that none opens twice
        if not self.paths.videos.size and stated_share < 1 and max(lengths) > 1:
            raise UserError(
                f"The data holds only still images, such as {self.paths[0]}, and a clip needs {max(lengths)} "
                f"frames. Add videos, or set {option('num_frames', 1)}."
            )
        self._held_out: Sequence[int] = ()
        stills = 0 if uses_stills else len(self.paths) - self.paths.videos.size
        if stills and image_share == "auto":
            self.image_share = min(stills / len(self.paths), _MAX_AUTO_SHARE)
            logger.info("There are %d stills, so image_share is %.3g.", stills, self.image_share)
        elif stills:
            logger.warning("%d still images are left out, since image_share is 0.", stills)

    def sample(self, index: int, image: bool = False, bucket: Bucket | None = None) -> Sample:
        """Return sample `index`.

        Args:
            image: Whether its clip is a single frame, `[channels, 1, H, W]`.
            bucket: The clip's shape, in place of `num_frames` and `size`. Videos that do not fit it are
                passed over, and are not failures.
        """
        random = np.random.default_rng([RandomStream.SAMPLE, self.seed, index])
        shape = bucket or Bucket(self.num_frames, self.size)
        frames = 1 if image else shape.frames
        size = parse_size(shape.size)
        limit = MAX_MISFITS if bucket else MAX_ATTEMPTS
        least_size = size if bucket else (0, 0)
        min_sizes = self._min_sizes(size)
        misfits = self._misfits[frames, least_size]
        failures: dict[Path, str] = {}
        takes_stills = frames == 1 or not self.paths.videos.size
        for row in self.paths.candidates(index, takes_stills, limit, random):
            min_size = min_sizes[random.integers(len(min_sizes))]
            position, top, left = random.random(3).tolist()
            if row in misfits:  # after the draws, so that what is remembered changes no sample
                continue
            entry = self.paths.entry(row)
            try:
                pictures = self._reader.read(
                    entry, min_size, ClipRequest(frames, self.fps, position, least_size)
                )
            except UserError as error:
                if bucket and isinstance(error, MisfitError):
                    misfits.add(row)
                else:
                    failures[entry.label] = str(error)
                if len(failures) > MAX_ATTEMPTS:
                    break
            else:
                cropped = [crop(picture, size, top, left) for picture in pictures]
                return Sample(self._augment(cropped, random), entry.label, failures)
        return Sample(None, None, failures)

    def step_bucket(self, first_index: int) -> Bucket | None:
        """Return the bucket of the step that starts at sample `first_index`, or None if there are none."""
        if not self.buckets:
            return None
        random = np.random.default_rng([RandomStream.BUCKET, self.seed, first_index])
        return self.buckets[draw_index([bucket.weight for bucket in self.buckets], random)]

    def is_image_step(self, first_index: int) -> bool:
        """Return whether the step that starts at sample `first_index` trains on single frames."""
        return np.random.default_rng([RandomStream.KIND, self.seed, first_index]).random() < self.image_share

    def hold_out(self, rows: Sequence[int]) -> None:
        """Keep these rows of `paths` out of every sample, and take `validation_clips` from them alone."""
        self._held_out = rows
        self.paths.leave_out(rows)

    @property
    def validates_on_stills(self) -> bool:
        """Whether validation clips are single frames, which a still can give."""
        return self.num_frames == 1 or not self.paths.videos.size

    def validation_clips(
        self, count: int | None = None, replica: int = 0, replicas: int = 1
    ) -> Iterator[torch.Tensor]:
        """Yield fixed clips `[channels, num_frames, *size]`: a video's first frames, cropped at the centre.

        Args:
            count: How many videos to take, spread evenly over the set. By default, all.
            replica, replicas: Take only this data-parallel replica's share of them. An unusable video is
                logged and left out, so shares may differ in length.
        """
        rows = self._held_out or self.paths.rows(self.validates_on_stills)
        count = len(rows) if count is None else min(count, len(rows))
        for index in range(replica, count, replicas):
            try:
                clip = self.validation_clip(rows[index * len(rows) // count])
            except UserError as error:
                logger.warning("Left out of the scores: %s", error)
            else:
                yield clip

    def validation_clip(self, row: int) -> torch.Tensor:
        """Return the fixed clip of one row of `paths`, or raise `UserError` if it gives none."""
        frames = 1 if self.validates_on_stills else self.num_frames
        request = ClipRequest(frames, self.fps, position=0.0)
        pictures = self._reader.read(self.paths.entry(row), self._min_sizes(self.size)[0], request)
        return to_tensor([crop(picture, self.size) for picture in pictures])

    def _min_sizes(self, size: Size) -> list[Size]:
        """Return the size that a resized video must cover, for each of `short_sides`."""
        return [(max(side, size[0]), max(side, size[1])) for side in self._short_sides] or [size]


def _check_short_sides(short_sides: Sequence[int], size: Size) -> Sequence[int]:
    if not isinstance(short_sides, Sequence):
        raise UserError(f"short_sides must be a list such as [{short_sides}], not {short_sides!r}.")
    for side in short_sides:
        _check_number(f"With a size of {list(size)}, each of short_sides", side, min(size), whole=True)
    return short_sides


def _check_number(
    name: str, value: object, least: float, most: float | None = None, whole: bool = False
) -> None:
    if isinstance(value, int | float) and not isinstance(value, bool):
        in_range = least <= value and (value < float("inf") if most is None else value <= most)
        if in_range and (isinstance(value, int) or not whole):
            return
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise UserError(f"{name} must be a {'whole ' if whole else ''}number {bounds}, not {value!r}.")
