"""Paths as a checkpoint records them: enough to tell that one is the same, and nothing of its names."""

import os
from pathlib import Path
from typing import Any

from sgm.data.clips.catalog import without_weight
from sgm.data.sources.listing import expand_pattern
from sgm.io.digests import name_digest
from sgm.io.files import real_path, user_path

Place = list[str]
"""Digests of where a name leads, of the way there from the run's folder, and of the name itself."""


def place_of(name: str, run: Path) -> Place:
    """The place of a source of data or of weights."""
    name = without_weight(name)
    path = real_path(user_path(name))
    return [name_digest(str(path)), name_digest(os.path.relpath(path, real_path(run))), name_digest(name)]


def is_at(name: str, place: Place, run: Path) -> bool:
    """Whether `name` is the source that was at `place`. Either stayed there, or it moved with the run.

    The same relative name is another source in another working directory. So the name alone decides only
    where it is not on the disk, as with a Hugging Face id.
    """
    same_path, same_way, same_name = (old == new for old, new in zip(place, place_of(name, run), strict=True))
    exists = any(map(os.path.lexists, expand_pattern(user_path(without_weight(name)))))
    return same_path or same_way or (same_name and not exists)


def without_paths(value: Any) -> Any:
    """A copy of JSON data, with a digest for each path that leads out of the working directory."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    if isinstance(value, str) and value.startswith(("/", "~", "../", "file:")):
        return f"<path {name_digest(value)}>"
    return value
