"""What training asks of a data set, whether it is `ClipDataset` or a user's own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from sgm.io.archives import FilePath


@dataclass(frozen=True)
class Sample:
    """One draw from a data set.

    Attributes:
        clip: Float32 `[C, T, H, W]` in [-1, 1] with the model's channels, or None if no file gave a clip.
        path: The clip's file, or None likewise. A span follows the name, as in `x.mp4@1.5-3`.
        failures: The error message of each file that was tried and skipped.
    """

    clip: torch.Tensor | None
    path: Path | None
    failures: dict[Path, str]


class TrainingSet(Protocol):
    """An endless sequence of clips. Worker processes get a copy, so it must pickle."""

    @property
    def paths(self) -> Sequence[FilePath]:
        """Its files."""

    @property
    def max_failure_share(self) -> float:
        """The share of the files that may be unusable."""

    def sample(self, index: int, image: bool, /) -> Sample:
        """Return sample `index`, which has one frame if `image`.

        It depends on nothing but its arguments and the seed, so that a run resumes exactly on any ranks.
        """

    def is_image_step(self, first_index: int, /) -> bool:
        """Return whether the step that starts at sample `first_index` trains on single frames."""

    def validation_clips(self, count: int, replica: int, replicas: int, /) -> Iterable[torch.Tensor]:
        """Yield one data-parallel replica's share of at most `count` fixed clips."""
