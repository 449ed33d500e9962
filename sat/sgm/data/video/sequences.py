"""Numbered image files, named by a pattern such as frames/%05d.png."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path

from sgm.data.video.formats import IMAGES
from sgm.errors import UserError
from sgm.io.files import atomic_files, is_folder, write_errors

FIRST_NUMBER = 1  # as FFmpeg counts

_NUMBER = re.compile(r"%0[1-9]d|%d(?![A-Za-z0-9])")  # not in 100%done.png, or a URL's %20d and %d0%b0


def is_sequence(path: Path) -> bool:
    """Whether the name is an image's, with a place for a number."""
    return path.suffix.lower() in IMAGES and bool(_NUMBER.search(path.name))


def frame_path(pattern: Path, number: int) -> Path:
    """The file of one frame."""
    return pattern.with_name(_NUMBER.sub(lambda place: place[0] % number, pattern.name))


def existing_frames(pattern: Path) -> list[Path]:
    """The frames of an earlier sequence of this name, in order.

    Raises:
        UserError: If other files fit the pattern, which a new sequence would replace or seem to include.
    """
    if not is_folder(pattern.parent):
        return []
    # In any case of letters, since some file systems would take those for the same names.
    shape = re.compile(r"(\d+)".join(map(re.escape, _NUMBER.split(pattern.name))), re.IGNORECASE)
    with write_errors(pattern):
        found = sorted(
            (int(match[1]), path)
            for path in pattern.parent.iterdir()
            if (match := shape.fullmatch(path.name))
        )
    first = 0 if found and found[0][0] == 0 else FIRST_NUMBER
    for number, (_, path) in enumerate(found, first):
        if path.name != frame_path(pattern, number).name or not os.path.isfile(path):  # noqa: PTH113
            raise UserError(
                f"{path} is named like a frame of {pattern.name}, but is not part of a sequence that is "
                "numbered from 0 or 1 without gaps. Move it, or choose another folder or name."
            )
    return [path for _, path in found]


def atomic_sequence(pattern: Path) -> AbstractContextManager[Path]:
    """Yield a hidden folder for the frames. When the block ends well, they replace any earlier sequence."""
    existing_frames(pattern)  # a refusal comes now, not after the model has run
    return atomic_files(pattern.parent, replaced=lambda: existing_frames(pattern))
