"""A folder of latents: where each video's go, and which of those there are still up to date."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from sgm.data.inputs import InputFile
from sgm.data.latent_formats import LatentFormat, Shape, latent_format
from sgm.data.latent_manifest import MANIFEST_FORMAT, MANIFEST_NAME, Row, latent_row, read_latent_manifest
from sgm.data.latents import (
    ClipSpec,
    LatentHeader,
    LatentReader,
    Recipe,
    SourceInfo,
    VideoSpec,
    is_own_latent,
    read_latent_header,
    relative_path,
)
from sgm.data.outputs import Outputs, is_own_report, name_outputs, output_path, refuse_inputs, reserve
from sgm.data.sharing import map_on_ranks, run_once
from sgm.errors import UserError
from sgm.io.archives import on_disk
from sgm.io.files import PathLike, lock_output, real_path, refuse_existing, write_errors
from sgm.io.tensor_files import check_safetensors_path

logger = logging.getLogger(__name__)


class CachedLatent(NamedTuple):
    """A latent file that is up to date."""

    path: Path
    shape: tuple[int, ...]  # (1, C, t, h, w)
    video: VideoSpec  # what the encoder saw
    was_encoded: bool  # by this call
    clip: ClipSpec


class _Origin(Enum):
    """Where a file came from, that lies where a video's latent goes."""

    UNCHANGED = auto()  # that video, as it is now
    CHANGED = auto()  # that video, as it was
    DAMAGED = auto()  # some video; a crash has left no description
    MOVED = auto()  # a video of that name, which is no longer where it was
    OTHER_VIDEO = auto()
    OTHER_PROGRAM = auto()


class _Found(NamedTuple):
    path: Path
    origin: _Origin
    recipe: Recipe | None = None
    latent: CachedLatent | None = None


@dataclass(frozen=True)
class LatentCache:
    """The outputs of `encode_videos`, as `reserve_latents` has checked them.

    Attributes:
        outputs: Each video's latent. If `names_clips`, only the start of its latents' names.
        layout: The files' format.
        cuts_clips: Whether a video may give several latents.
        found: The files that were there already, for each video in turn.
    """

    outputs: Outputs
    layout: LatentFormat
    cuts_clips: bool
    found: dict[InputFile, list[_Found]]

    @property
    def names_clips(self) -> bool:
        """Whether a latent's name is known only once its video has been read."""
        return self.cuts_clips or self.layout.names_shape

    @property
    def manifest(self) -> Path | None:
        """The manifest's path, or None for one video with one latent."""
        return (
            None if self.outputs.first.alone and not self.names_clips else self.outputs.root / MANIFEST_NAME
        )

    def path(self, file: InputFile, first_frame: int, shape: Shape) -> Path:
        """Where the latent goes of a clip that the model sees with this shape."""
        base = self.outputs.paths[file]
        if not self.names_clips:
            return base
        place = first_frame if self.cuts_clips else None
        return base.with_name(self.layout.file_name(base.name, file.video_name, place, shape))

    def row(self, file: InputFile, latent: CachedLatent) -> Row:
        """The manifest's row for one of a video's latents."""
        name = str(latent.path).removeprefix(f"{self.outputs.root}{os.sep}").replace(os.sep, "/")
        return latent_row(file.video_name, name, latent.shape, latent.video, latent.clip, file.caption)

    def up_to_date(self, recipe: Recipe, verify: bool, progress: bool) -> dict[InputFile, list[CachedLatent]]:
        """Each video's latents that need no encoding, in order. With `verify`, every rank must call it."""
        current = {
            file: [
                each.latent
                for each in found
                if each.latent and each.origin is _Origin.UNCHANGED and each.recipe == recipe
            ]
            for file, found in self.found.items()
        }
        if self.outputs.overwrite:
            return {file: [] for file in current}
        if verify:
            damaged = _find_damaged([each.path for latents in current.values() for each in latents], progress)
            return {file: [each for each in current[file] if each.path not in damaged] for file in current}
        return current

    def remove_superseded(self, current: dict[InputFile, list[CachedLatent]]) -> None:
        """Remove these videos' stale latents that had other names, so that the new did not replace them."""
        for file, latents in current.items() if self.names_clips else ():
            kept = {str(latent.path) for latent in latents}
            for path, origin, *_ in self.found[file]:
                if str(path) not in kept and origin not in (_Origin.OTHER_VIDEO, _Origin.OTHER_PROGRAM):
                    with write_errors(path):
                        path.unlink(missing_ok=True)


def is_complete(latents: list[CachedLatent], stride: int | None) -> bool:
    """Whether these are the latents, in order, of all a video's clips, which start `stride` frames apart."""
    if not (latents and latents[-1].clip.is_last):
        return False
    return latents[-1].clip.first_frame == (len(latents) - 1) * (stride or 0)


@contextmanager
def reserve_latents(
    list_files: Callable[[], list[InputFile]],
    output: PathLike | LatentCache,
    overwrite: bool = False,
    protect: Iterable[Path] = (),
    format: str = "halo",
    cuts_clips: bool = False,
    progress: bool = False,
) -> Iterator[LatentCache]:
    """As `reserve_videos`, for latents. Those of the same sources may be replaced without `overwrite`.

    Args:
        format: As for `encode_videos`.
        cuts_clips: Whether that will be given `clip_frames`.
    """
    layout = latent_format(format)
    if isinstance(output, LatentCache):
        if (output.layout.name, output.cuts_clips) != (format, cuts_clips):
            raise UserError(
                "The output was reserved for another format or clip_frames. Pass the same to both."
            )
        yield output
        return
    names_clips = cuts_clips or layout.names_shape

    def name(file: InputFile) -> str:
        base = _as_utf8(layout.base_name(file.video_name) + file.span.suffix)
        return base if names_clips else base + layout.suffix

    def check(output: PathLike, locks: ExitStack) -> Outputs:
        check_safetensors_path(output_path(output))
        outputs = name_outputs(list_files(), output, name, overwrite, as_folder=names_clips)
        first = outputs.paths[outputs.first]
        if not names_clips and first.suffix != layout.suffix:
            raise UserError(f"A latent is a safetensors file. End the name {first} in {layout.suffix}.")
        # Any two jobs on a folder would both write its manifest, so that is the one lock they need.
        locks.enter_context(lock_output(LatentCache(outputs, layout, cuts_clips, {}).manifest or first))
        return outputs

    with reserve(output, check) as outputs:
        found = map_on_ranks(_Survey(outputs, layout, names_clips), list(outputs.paths), "Checking", progress)
        cache = LatentCache(outputs, layout, cuts_clips, dict(zip(outputs.paths, found, strict=True)))
        run_once(lambda: _refuse_losses(cache, protect))
        yield cache


def _as_utf8(name: str) -> str:
    """Bytes that are not UTF-8 are spelled as in a URL, since safetensors opens no path that has them."""
    if name.isascii():
        return name
    name = os.fsencode(name).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", name)


class _Survey:
    """Finds what lies where a video's latents go. It reads only headers."""

    def __init__(self, outputs: Outputs, layout: LatentFormat, names_clips: bool) -> None:
        self._outputs, self._layout, self._names_clips = outputs, layout, names_clips
        self._listings: dict[str, dict[str | None, list[str]]] = {}
        self._recipe: Recipe | None = None

    def __call__(self, file: InputFile) -> list[_Found]:
        found = []
        for path in self._candidates(self._outputs.paths[file]):
            if header := read_latent_header(path):
                found.append(self._describe(file, path, header))
            elif os.path.lexists(path):
                found.append(_Found(path, _Origin.DAMAGED if is_own_latent(path) else _Origin.OTHER_PROGRAM))
        return sorted(found, key=lambda each: each.latent.clip.first_frame if each.latent else 0)

    def _candidates(self, base: Path) -> list[Path]:
        if not self._names_clips:
            return [base]
        folder, name = os.path.split(base)
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            with write_errors(base.parent):
                for each in os.listdir(base.parent) if os.path.isdir(base.parent) else ():  # noqa: PTH112, PTH208
                    self._listings[folder][self._layout.base_of(each)].append(each)
        return [base.with_name(each) for each in self._listings[folder].get(name, ())]

    def _describe(self, file: InputFile, path: Path, header: LatentHeader) -> _Found:
        info = header.info
        if info.recipe != self._recipe:  # a million latents share one object
            self._recipe = info.recipe
        latent = CachedLatent(path, header.shape, info.video, False, info.clip)
        return _Found(path, _origin(info.source, file, path), self._recipe, latent)


def _origin(recorded: SourceInfo, file: InputFile, latent: Path) -> _Origin:
    if recorded.name != file.name:
        return _Origin.OTHER_VIDEO
    try:
        if recorded == SourceInfo.of(file.path, file.name):
            return _Origin.UNCHANGED
    except UserError:  # encoding it reports why it cannot be read
        pass
    if recorded.path is None or recorded.path == relative_path(on_disk(file.path), latent):
        return _Origin.CHANGED
    return _Origin.OTHER_VIDEO if os.path.lexists(latent.parent / recorded.path) else _Origin.MOVED


def _refuse_losses(cache: LatentCache, protect: Iterable[Path]) -> None:
    """Raise if the job would replace an input, or without `overwrite` anything but its own stale results."""
    by_origin = defaultdict(list)
    for file, found in cache.found.items():
        for each in found:
            by_origin[each.origin].append((file, each.path))
    foreign = [path for _, path in by_origin[_Origin.OTHER_PROGRAM]]
    manifest = cache.manifest
    if manifest and os.path.lexists(manifest) and not is_own_report(manifest, MANIFEST_FORMAT):
        foreign.append(manifest)
    if at_risk := foreign + [path for _, path in by_origin[_Origin.DAMAGED]]:
        refuse_inputs(at_risk, cache.outputs.paths, protect)
    if cache.outputs.overwrite:
        return

    earlier = read_latent_manifest(manifest.parent) if manifest else None
    for path in foreign:
        if not (earlier and path == manifest):  # another program may have laid ours out anew
            refuse_existing(path)
    ours = {file.video_name for file, _ in by_origin[_Origin.UNCHANGED] + by_origin[_Origin.CHANGED]}
    # A video that has both moved and changed still counts, if others of its data set are recognised.
    for _, path in by_origin[_Origin.OTHER_VIDEO] + ([] if ours else by_origin[_Origin.MOVED]):
        info = LatentReader(path).info
        raise _another_source(path, (info.source.path or info.source.name) if info else "")
    if manifest and earlier and earlier.input != relative_path(cache.outputs.first.root, manifest):
        listed = {row["source"] for row in earlier.latents}
        if listed and not ours & listed:
            raise _another_source(manifest, earlier.input)


def _another_source(path: Path, source: str) -> UserError:
    return UserError(
        f"{path} was made from another source, {real_path(path.parent / source)}. "
        "Choose another output, or pass --overwrite to replace it."
    )


def _find_damaged(paths: list[Path], progress: bool) -> set[Path]:
    def verify(path: Path) -> bool | None:
        """Whether it has a checksum, or None if it is damaged."""
        try:
            latent = LatentReader(path)
            for _ in latent.chunks():
                pass
        except UserError:
            logger.warning("%s is damaged, and is encoded again.", path)
            return None
        return latent.has_checksum

    verdicts = map_on_ranks(verify, paths, "Verifying", progress)
    if unchecked := verdicts.count(False):
        logger.warning(
            "%d latents are from a version that wrote no checksum, so they were checked only for NaN and "
            "infinity. --overwrite encodes all anew.",
            unchecked,
        )
    return {path for path, verdict in zip(paths, verdicts, strict=True) if verdict is None}
