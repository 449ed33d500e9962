"""Which of the latents in a folder are still up to date."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

from sgm.data.latents.file import LatentReader, Recipe, is_own_latent, write_latent
from sgm.data.latents.folder import CachedLatent, LatentFolder
from sgm.data.latents.recipes import gives_same_values
from sgm.data.latents.survey import Found, Provenance, Survey
from sgm.data.sources.inputs import InputFile
from sgm.data.sources.options import ReadOptions
from sgm.errors import UserError, option
from sgm.io.files import write_errors
from sgm.parallel.world import map_on_ranks

logger = logging.getLogger(__name__)

Latents = dict[InputFile, list[CachedLatent]]


class LatentCache:
    """The latents that earlier runs have left in a folder. Every rank must make it.

    Attributes:
        survey: What it found there.
    """

    def __init__(self, folder: LatentFolder, progress: bool) -> None:
        self._folder = folder
        self._progress = progress
        self.survey = Survey(folder, progress)

    def up_to_date(self, recipe: Recipe, read: ReadOptions, verify: bool) -> Latents:
        """Each video's latents that need no encoding, in order. Every rank must call it.

        Those that were found under other names, or that hold their source's path, are written anew.
        """
        findings = self.survey.findings
        fitting = [(file, each) for file in findings for each in findings[file] if self._fits(each, recipe)]
        misread = self._find_misread(fitting, read)
        damaged = _find_damaged([each.path for _, each in fitting], self._progress) if verify else set()

        clips: dict[InputFile, dict[int, CachedLatent]] = {file: {} for file in findings}  # by first frame
        others = []
        for file, each in fitting:
            if not each.latent or each.path in damaged or each.path in misread:
                continue
            if self._may_stay(each):
                clips[file][each.latent.clip.first_frame] = each.latent
            else:
                others.append((file, each.latent))
        misplaced = [(file, latent) for file, latent in others if latent.clip.first_frame not in clips[file]]
        copies = map_on_ranks(lambda pair: self._copy(*pair), misplaced, "Updating", self._progress)
        for (file, _), copy in zip(misplaced, copies, strict=True):
            if copy:
                clips[file][copy.clip.first_frame] = copy
        return {file: [of_file[first] for first in sorted(of_file)] for file, of_file in clips.items()}

    def remove_superseded(self, current: Latents) -> None:
        """Remove these videos' latents that had other names, so that the new ones did not replace them."""
        earlier = [
            each.path for file in current for each in self.survey.findings[file] if self._may_be_removed(each)
        ]
        kept = {str(latent.path) for latents in current.values() for latent in latents} if earlier else set()
        for path in earlier:
            if str(path) not in kept:
                with write_errors(path):
                    path.unlink(missing_ok=True)
                self._remove_empty_folders(path)

    def _fits(self, found: Found, recipe: Recipe) -> bool:
        if found.provenance not in (Provenance.UNCHANGED, Provenance.RENAMED) or not (
            found.latent and found.recipe
        ):
            return False
        video = found.latent.video
        return self._folder.layout.takes(*video.shape) and gives_same_values(
            found.recipe, recipe, video.frames
        )

    def _find_misread(self, latents: list[tuple[InputFile, Found]], read: ReadOptions) -> set[Path]:
        """The latents that were made before a conversion that their source needs."""
        unrecorded = [(file, each) for file, each in latents if not each.knows_conversions]

        def needs_any(file: InputFile) -> bool:
            try:
                with read.open(file) as reader:
                    return any(reader.conversions())
            except UserError:  # encoding it reports why it cannot be read
                return True

        files = list(dict.fromkeys(file for file, _ in unrecorded))
        converted = set(compress(files, map_on_ranks(needs_any, files, "Opening", self._progress)))
        return {each.path for file, each in unrecorded if file in converted}

    def _may_stay(self, found: Found) -> bool:
        """Whether a latent whose values are right needs no copy under another name or in another version."""
        # Another program may have added to a file that it saved again, and a copy would lose that.
        is_outdated = not found.knows_conversions and is_own_latent(found.path)
        is_in_place = found.provenance is Provenance.UNCHANGED and self._is_for_this_architecture(found.path)
        return is_in_place and not is_outdated

    def _is_for_this_architecture(self, path: Path) -> bool:
        name = self._folder.layout.parse_name(path.name) if self._folder.layout.architecture else None
        return name is None or name.architecture == self._folder.layout.architecture

    def _may_be_removed(self, found: Found) -> bool:
        is_ours = found.provenance not in (Provenance.OTHER_VIDEO, Provenance.OTHER_PROGRAM)
        may_differ_in_name = self._folder.names_clips or found.provenance is Provenance.RENAMED
        return is_ours and may_differ_in_name and self._is_for_this_architecture(found.path)

    def _copy(self, file: InputFile, latent: CachedLatent) -> CachedLatent | None:
        """Write an up-to-date latent under its present name, or return None if it has to be encoded."""
        try:
            path = self._folder.path(file, latent.clip, latent.video)
            reader = LatentReader(latent.path)
            assert reader.info is not None
            source = replace(reader.info.source, name=file.name, folder=self._folder.source_digest, path=None)
            info = replace(reader.info, source=source, conversions=reader.info.conversions or ())
            write_latent(path, reader.chunks(), lambda: info, self._folder.layout)
        except UserError:  # encoding it mends a damaged file, or reports why none can be written
            return None
        return latent._replace(path=path)

    def _remove_empty_folders(self, path: Path) -> None:
        """Those that held only this latent, since their names may be private."""
        with suppress(OSError):  # at the first that holds more
            for folder in path.relative_to(self._folder.root).parents[:-1]:
                (self._folder.root / folder).rmdir()


def is_complete(latents: list[CachedLatent], stride: int | None) -> bool:
    """Whether these are the latents, in order, of all a video's clips, which start `stride` frames apart."""
    if not (latents and latents[-1].clip.is_last):
        return False
    return latents[-1].clip.first_frame == (len(latents) - 1) * (stride or 0)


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
            "infinity. %s encodes all anew.",
            unchecked,
            option("overwrite", True),
        )
    return {path for path, verdict in zip(paths, verdicts, strict=True) if verdict is None}
