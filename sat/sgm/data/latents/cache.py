"""A folder of latents: where each video's go, and which of those there are still up to date."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path

from sgm.data.latents.file import ClipSpec, LatentReader, Recipe, VideoSpec, is_own_latent, write_latent
from sgm.data.latents.formats import LatentFormat, latent_format
from sgm.data.latents.manifest import MANIFEST_NAME, Row, latent_row
from sgm.data.latents.names import folder_digest, name_privately
from sgm.data.latents.recipes import gives_same_values
from sgm.data.latents.survey import CachedLatent, Findings, Found, Origin, Survey, refuse_losses
from sgm.data.sources.inputs import InputFile
from sgm.data.sources.options import ReadOptions
from sgm.data.tasks.outputs import Outputs, name_outputs, output_path, reserve
from sgm.data.tasks.sharing import map_on_ranks
from sgm.errors import UserError
from sgm.io.files import PathLike, lock_output, write_errors
from sgm.io.tensor_files import check_safetensors_path
from sgm.parallel.world import run_once

logger = logging.getLogger(__name__)

Latents = dict[InputFile, list[CachedLatent]]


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
    found: Findings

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

    @cached_property
    def source_folder(self) -> str:
        """What each latent records of where the input is."""
        first = self.outputs.first
        return folder_digest(first, self.outputs.paths[first].parent if first.alone else self.outputs.root)

    def path(self, file: InputFile, clip: ClipSpec, video: VideoSpec) -> Path:
        """Where the latent of this clip goes."""
        base = self.outputs.paths[file]
        if not self.names_clips:
            return base
        place = clip.first_frame if self.cuts_clips else None
        return base.with_name(self.layout.file_name(base.name, file.video_name, place, video.shape))

    def row(self, file: InputFile, latent: CachedLatent) -> Row:
        """The manifest's row for one of a video's latents."""
        name = str(latent.path).removeprefix(f"{self.outputs.root}{os.sep}").replace(os.sep, "/")
        return latent_row(file.video_name, name, latent.shape, latent.video, latent.clip, file.caption)

    def up_to_date(self, recipe: Recipe, read: ReadOptions, verify: bool, progress: bool) -> Latents:
        """Each video's latents that need no encoding, in order. Every rank must call it.

        Those that were found under other names, or that hold their source's path, are written anew.
        """
        if self.outputs.overwrite:
            return {file: [] for file in self.found}
        fitting = [
            (file, each) for file, found in self.found.items() for each in found if self._fits(each, recipe)
        ]
        unchecked = list(dict.fromkeys(file for file, each in fitting if not each.knows_conversions))
        converted = _find_converted(unchecked, read, progress)
        damaged = _find_damaged([each.path for _, each in fitting], progress) if verify else set()

        clips: dict[InputFile, dict[int, CachedLatent]] = {file: {} for file in self.found}  # by first frame
        others = []
        for file, each in fitting:
            if not each.latent or each.path in damaged or (not each.knows_conversions and file in converted):
                continue
            # Another program may have added to a file that it saved again, and a copy would lose that.
            is_outdated = not each.knows_conversions and is_own_latent(each.path)
            if (
                each.origin is Origin.UNCHANGED
                and self._is_for_this_architecture(each.path)
                and not is_outdated
            ):
                clips[file][each.latent.clip.first_frame] = each.latent
            else:
                others.append((file, each.latent))
        misplaced = [(file, latent) for file, latent in others if latent.clip.first_frame not in clips[file]]
        copies = map_on_ranks(lambda pair: self._copy(*pair), misplaced, "Updating", progress)
        for (file, _), copy in zip(misplaced, copies, strict=True):
            if copy:
                clips[file][copy.clip.first_frame] = copy
        return {file: [of_file[first] for first in sorted(of_file)] for file, of_file in clips.items()}

    def remove_superseded(self, current: Latents) -> None:
        """Remove these videos' latents that had other names, so that the new ones did not replace them."""
        earlier = [each.path for file in current for each in self.found[file] if self._may_be_removed(each)]
        kept = {str(latent.path) for latents in current.values() for latent in latents} if earlier else set()
        for path in earlier:
            if str(path) not in kept:
                with write_errors(path):
                    path.unlink(missing_ok=True)
                self._remove_empty_folders(path)

    def _fits(self, found: Found, recipe: Recipe) -> bool:
        if found.origin not in (Origin.UNCHANGED, Origin.RENAMED) or not (found.latent and found.recipe):
            return False
        video = found.latent.video
        return self.layout.takes(*video.shape) and gives_same_values(found.recipe, recipe, video.frames)

    def _is_for_this_architecture(self, path: Path) -> bool:
        name = self.layout.parse_name(path.name) if self.layout.architecture else None
        return name is None or name.architecture == self.layout.architecture

    def _may_be_removed(self, found: Found) -> bool:
        is_ours = found.origin not in (Origin.OTHER_VIDEO, Origin.OTHER_PROGRAM)
        may_differ_in_name = self.names_clips or found.origin is Origin.RENAMED
        return is_ours and may_differ_in_name and self._is_for_this_architecture(found.path)

    def _copy(self, file: InputFile, latent: CachedLatent) -> CachedLatent | None:
        """Write an up-to-date latent under its present name, or return None if it has to be encoded."""
        try:
            reader, path = LatentReader(latent.path), self.path(file, latent.clip, latent.video)
            assert reader.info is not None
            source = replace(reader.info.source, name=file.name, folder=self.source_folder, path=None)
            info = replace(reader.info, source=source, conversions=reader.info.conversions or ())
            write_latent(path, reader.chunks(), lambda: info, self.layout)
        except UserError:  # encoding it mends a damaged file, or reports why none can be written
            return None
        return latent._replace(path=path)

    def _remove_empty_folders(self, path: Path) -> None:
        """Those that held only this latent, since their names may be private."""
        with suppress(OSError):  # at the first that holds more
            for folder in path.relative_to(self.outputs.root).parents[:-1]:
                (self.outputs.root / folder).rmdir()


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
        base = _as_utf8(layout.base_name(file.video_name, file.span.suffix))
        return base if names_clips else base + layout.suffix

    def check(output: PathLike, locks: ExitStack) -> Outputs:
        check_safetensors_path(output_path(output))
        outputs = name_outputs(name_privately(list_files()), output, name, overwrite, as_folder=names_clips)
        first = outputs.paths[outputs.first]
        if not names_clips and first.suffix != layout.suffix:
            raise UserError(f"A latent is a safetensors file. End the name {first} in {layout.suffix}.")
        # Any two jobs on a folder would both write its manifest, so that is the one lock they need.
        locks.enter_context(lock_output(LatentCache(outputs, layout, cuts_clips, {}).manifest or first))
        return outputs

    with reserve(output, check) as outputs:
        cache = LatentCache(outputs, layout, cuts_clips, {})
        survey, files = Survey(outputs, layout, cuts_clips, cache.source_folder), list(outputs.paths)
        found = dict(zip(files, map_on_ranks(survey, files, "Checking", progress), strict=True))
        for file, renamed in run_once(lambda: survey.renamed(found) if cache.manifest else {}).items():
            paths = {each.path for each in renamed}
            found[file] = renamed + [each for each in found[file] if each.path not in paths]
        run_once(lambda: refuse_losses(outputs, found, cache.manifest, protect))
        yield replace(cache, found=found)


def _as_utf8(name: str) -> str:
    """Bytes that are not UTF-8 are spelled as in a URL, since safetensors opens no path that has them."""
    if name.isascii():
        return name
    name = os.fsencode(name).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", name)


def _find_converted(files: list[InputFile], read: ReadOptions, progress: bool) -> set[InputFile]:
    """The videos whose frames differ from those that latents without a record of conversions were made of."""

    def is_converted(file: InputFile) -> bool:
        try:
            with read.open(file) as reader:
                return any(reader.conversions())
        except UserError:  # encoding it reports why it cannot be read
            return True

    return set(compress(files, map_on_ranks(is_converted, files, "Opening", progress)))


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
