"""The manifest of a folder of latents, which a killed job leaves with the rows that it had finished."""

import time
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from sgm.data.latents.file import ClipSpec, VideoSpec
from sgm.data.latents.names import path_digest
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.journal import Journal
from sgm.io.reports import read_report, write_report
from sgm.parallel.distributed import world_rank
from sgm.parallel.region import Scale

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = "halo-vae-latents"

_VERSION = 3
_REST_AFTER_WRITING = 50  # times as long as the writing took

Row = dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    """The content of a manifest.

    Attributes:
        input_digest: Stands for the path of what was encoded, relative to the manifest.
        recipe: The fields of the latents' `Recipe`.
        gaussian: Whether the model's moments are those of a diagonal Gaussian.
        latent_scale: The record of the model's scale. An unscaled latent's own record may be older.
        time_factor, clip_and_tail: The model's `Timeline`: its factor, and its clip and tail.
        latents: A `latent_row` for each file that is up to date.
        failed: The `source` and `reason` of each video that failed.
    """

    input_digest: str
    recipe: dict[str, Any]
    gaussian: bool
    latent_scale: dict[str, Any]
    time_factor: int
    clip_and_tail: list[int]
    latents: list[Row]
    failed: list[dict[str, str]]
    version: int = _VERSION  # of the file that it was read from


def latent_row(
    source: str, latent: str, shape: tuple[int, ...], video: VideoSpec, clip: ClipSpec, caption: str
) -> Row:
    """A manifest's row. `source` and `latent` are names within the input and the output."""
    return {
        "source": source,
        "latent": latent,
        "shape": list(shape),
        "frames": video.frames,
        "height": video.height,
        "width": video.width,
        "fps": video.fps,
        "bucket": f"{video.height}x{video.width}",
        "start": clip.start,
        "end": round(clip.start + video.duration, 6),
        "caption": caption,
    }


def read_latent_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest with the rows of an unfinished job, or None if it is missing or damaged."""
    logged = list(_journal(folder).rows())  # first: a job that ends meanwhile moves them to the manifest
    content = read_report(folder / MANIFEST_NAME, MANIFEST_FORMAT)
    if content is None:
        return None
    if (version := content.get("version", 0)) not in range(1, _VERSION + 1):
        raise UserError(
            f"{folder / MANIFEST_NAME} has version {version}, and this release reads 1 to {_VERSION}. "
            "Upgrade halo-vae."
        )
    try:
        rows = list(map(_upgraded, content["latents"])) if version == 1 else content["latents"]
        if logged:
            rows = list({row["latent"]: row for row in [*rows, *logged]}.values())
        if version < 3:
            content |= _added_in_version_3(content, rows)
        content = {"clip_and_tail": [0, 0]} | content | {"latents": rows}
        return Manifest(**{field.name: content[field.name] for field in fields(Manifest)})
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return None


def save_latent_manifest(folder: Path, manifest: Manifest) -> None:
    """Make `manifest` the folder's, with no other rows. One that would not change is left as it is."""
    journal = _journal(folder)
    was_interrupted = any(journal.rows())
    journal.clear()  # first, since its rows may be of another recipe
    if was_interrupted or manifest != read_latent_manifest(folder):
        _write(folder, manifest)


class ManifestLog:
    """Adds rows to a saved manifest while a job runs.

    Each row goes to this rank's journal at once. Rank 0 also folds the journals into manifest.json, for
    programs that read only that, as often as it can in 2% of the time.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rank = world_rank()
        self._next_fold = 0.0

    def append(self, row: Row) -> None:
        """Record a latent that has been written."""
        _journal(self._folder).append(row, self._rank)
        if self._rank == 0 and (began := time.monotonic()) >= self._next_fold:
            if manifest := read_latent_manifest(self._folder):
                _write(self._folder, manifest)
            self._next_fold = began + _REST_AFTER_WRITING * (time.monotonic() - began)


def _journal(folder: Path) -> Journal:
    return Journal(folder, "manifest")


def _write(folder: Path, manifest: Manifest) -> None:
    content = {key: value for key, value in vars(manifest).items() if key != "version"}
    write_report(folder / MANIFEST_NAME, MANIFEST_FORMAT, content, _VERSION)


def _added_in_version_3(content: dict[str, Any], rows: list[Row]) -> dict[str, Any]:
    recipe = content["recipe"]
    return {
        "input_digest": path_digest(content.get("input", "")),
        "gaussian": content.get("gaussian", True),
        "latent_scale": LatentScale.from_record(recipe["scale"], is_stated=recipe["scaled"]).to_record(),
        "time_factor": _least_time_factor(rows),
    }


def _least_time_factor(rows: list[Row]) -> int:
    """The least power of two that fits each clip into its latents. Any clip of three latents settles it."""
    lengths = {(row["frames"], row["shape"][2]) for row in rows if row["shape"][2] > 1}
    factor = 1
    while any(Scale(factor).latents(frames) > latents for frames, latents in lengths):
        factor *= 2
    return factor


def _upgraded(row: Row) -> Row:
    """A row of version 1, whose latents are of whole videos and have no captions."""
    video = VideoSpec(row["frames"], row["height"], row["width"], row["fps"])
    return latent_row(row["source"], row["latent"], row["shape"], video, ClipSpec(), "")
