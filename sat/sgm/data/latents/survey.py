"""What lies where a job's latents go, whose it is, and whether the job may replace it."""

import os
import posixpath
from collections import Counter, defaultdict
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from sgm.data.latents.file import LatentHeader, Recipe, SourceInfo, is_damaged_latent, read_latent_header
from sgm.data.latents.folder import CachedLatent, LatentFolder
from sgm.data.latents.manifest import MANIFEST_FORMAT, Manifest, read_latent_manifest
from sgm.data.latents.names import relative_path
from sgm.data.sources.inputs import InputFile
from sgm.errors import UserError, option
from sgm.io.archives import on_disk
from sgm.io.files import is_folder, refuse_existing, write_errors
from sgm.io.reports import is_report
from sgm.parallel.world import map_on_ranks, run_once


class Provenance(Enum):
    """Where a file came from, that lies where a video's latent goes."""

    UNCHANGED = auto()  # that video, as it is now
    RENAMED = auto()  # the same, but the video or the latent had another name
    CHANGED = auto()  # that video, as it was
    DAMAGED = auto()  # some video; a crash has left no description
    ELSEWHERE = auto()  # a video of that name in another folder: this one before a move and a change, or not
    OTHER_VIDEO = auto()
    OTHER_PROGRAM = auto()


_RECOGNISED = (Provenance.UNCHANGED, Provenance.RENAMED, Provenance.CHANGED)


class Found(NamedTuple):
    """A file that was there before the job. Only one with a description has more than a provenance."""

    path: Path
    provenance: Provenance
    recipe: Recipe | None = None
    latent: CachedLatent | None = None
    folder: str | None = None  # as in `SourceInfo`
    knows_conversions: bool = False


Findings = dict[InputFile, list[Found]]


class Survey:
    """Finds what lies where each video's latents go. It reads only headers. Every rank must make it.

    Attributes:
        findings: The files that were there, for each video in turn.
    """

    def __init__(self, folder: LatentFolder, progress: bool) -> None:
        self._folder = folder
        self._listings: dict[str, dict[str, list[tuple[str, int]]]] = {}
        self._shared: dict[str | None, str | None] = {}
        self._recipe: Recipe | None = None
        files = list(folder.paths)
        found = map_on_ranks(self._look_for, files, "Checking", progress)
        self.findings: Findings = dict(zip(files, found, strict=True))
        for file, renamed in (run_once(self._find_renamed) if folder.manifest else {}).items():
            paths = {each.path for each in renamed}
            self.findings[file] = renamed + [each for each in self.findings[file] if each.path not in paths]

    def unknown_files(self) -> list[Path]:
        """Those in the way that are not clearly latents or a manifest, and so could be inputs."""
        return self._foreign_files() + [each.path for _, each in self._with(Provenance.DAMAGED)]

    def refuse_losses(self) -> None:
        """Raise if the job would replace anything but its own stale results."""
        manifest = self._folder.manifest
        earlier = read_latent_manifest(self._folder.root) if manifest else None
        for path in self._foreign_files():
            if not (earlier and path == manifest):  # another program may have laid ours out anew
                refuse_existing(path)
        for _, each in self._with(Provenance.OTHER_VIDEO):
            raise _another_source(each.path)

        recognised = self._with(*_RECOGNISED)
        is_same_input = earlier is not None and earlier.input_digest == self._folder.input_digest
        if elsewhere := self._with(Provenance.ELSEWHERE):
            # A video has both moved and changed if a run since the move has listed it, or if at least half of
            # those from its folder came unchanged. Two data sets may well have a few files in common.
            listed = _sources(earlier) if is_same_input else set()
            doubtful = [(file, each) for file, each in elsewhere if file.video_name not in listed]
            known = _videos_by_folder(recognised)
            unknown = _videos_by_folder(doubtful)
            for _, each in doubtful:
                if unknown[each.folder] > known[each.folder]:
                    raise _another_source(each.path)
        if manifest and not (is_same_input or self._with(Provenance.RENAMED)):
            listed = _sources(earlier)
            if listed and listed.isdisjoint(file.video_name for file, _ in recognised):
                raise _another_source(manifest)

    def _with(self, *provenances: Provenance) -> list[tuple[InputFile, Found]]:
        pairs = ((file, each) for file, found in self.findings.items() for each in found)
        return [(file, each) for file, each in pairs if each.provenance in provenances]

    def _foreign_files(self) -> list[Path]:
        foreign = [each.path for _, each in self._with(Provenance.OTHER_PROGRAM)]
        manifest = self._folder.manifest
        if manifest and os.path.lexists(manifest) and not is_report(manifest, [MANIFEST_FORMAT]):
            foreign.append(manifest)
        return foreign

    def _look_for(self, file: InputFile) -> list[Found]:
        found = []
        for path, first_frame in self._candidates(self._folder.paths[file]):
            if header := read_latent_header(path):
                if first_frame in (None, header.info.clip.first_frame):  # or it is a copy that the user named
                    found.append(
                        self._describe(path, header, self._provenance(header.info.source, file, path))
                    )
            elif os.path.lexists(path):
                found.append(
                    Found(path, Provenance.DAMAGED if is_damaged_latent(path) else Provenance.OTHER_PROGRAM)
                )
        return found

    def _find_renamed(self) -> Findings:
        """For the videos that have no latents where they go, those that the manifest lists under other names.

        A list's names change when it or its videos move. Manifests of versions 1 and 2 have other names too.
        """
        found = self.findings
        lost = [file for file in found if not any(each.provenance in _RECOGNISED for each in found[file])]
        if not (lost and (manifest := read_latent_manifest(self._folder.root))):
            return {}
        first = self._folder.first
        short = str if first.alone or is_folder(first.root) else posixpath.basename

        videos = defaultdict(list)
        for file in lost:
            if state := _state(file):
                videos[short(file.name), state.bytes, state.modified_ns].append(file)
        names = {short(file.video_name) for file in lost}
        namesakes = (each for file in found if short(file.video_name) in names for each in found[file])
        claimed = {each.path for each in namesakes if each.provenance in _RECOGNISED}
        owners = {each.path: file for file in lost for each in found[file]}  # about to write those paths
        listed = (Path(row["latent"]) for row in manifest.latents if short(row["source"]) in names)
        paths = (self._folder.root / name for name in listed if not name.anchor and ".." not in name.parts)
        latents: dict[tuple[str, int, int], dict[str, list[Found]]] = defaultdict(lambda: defaultdict(list))
        for path in paths:
            if path not in claimed and (header := self._alike(path)):
                source = header.info.source
                key = short(source.name), source.bytes, source.modified_ns
                if path not in owners or owners[path] in videos.get(key, ()):
                    latents[key][source.name].append(self._describe(path, header, Provenance.RENAMED))
        return {
            files[0]: next(iter(latents[key].values()))
            for key, files in videos.items()
            if len(files) == len(latents[key]) == 1  # or it is not clear which is whose
        }

    def _alike(self, path: Path) -> LatentHeader | None:
        """The header of a latent that is laid out as this job's are."""
        header = read_latent_header(path)
        if header is None or header.info.recipe.format.name != self._folder.layout.name:
            return None
        return header if ("clip_frames" in header.info.recipe.options) == self._folder.cuts_clips else None

    def _candidates(self, base: Path) -> list[tuple[Path, int | None]]:
        """The paths that this video's latents may have, each with the first frame that its name states."""
        if not self._folder.names_clips:
            return [(base, None)]
        folder, name = os.path.split(base)
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            with write_errors(base.parent):
                for each in os.listdir(folder or os.curdir) if is_folder(base.parent) else ():  # noqa: PTH208
                    if parsed := self._folder.layout.parse_name(each):
                        self._listings[folder][parsed.base].append((each, parsed.first_frame))
        return [(base.with_name(each), first) for each, first in self._listings[folder].get(name, ())]

    def _describe(self, path: Path, header: LatentHeader, provenance: Provenance) -> Found:
        info = header.info
        if info.recipe != self._recipe:  # a million latents share one object
            self._recipe = info.recipe
        folder = self._shared.setdefault(info.source.folder, info.source.folder)
        latent = CachedLatent(path, header.shape, info.video, was_encoded=False, clip=info.clip)
        return Found(path, provenance, self._recipe, latent, folder, info.conversions is not None)

    def _provenance(self, recorded: SourceInfo, file: InputFile, latent: Path) -> Provenance:
        if recorded.name != file.name:
            return Provenance.OTHER_VIDEO
        if recorded == _state(file):
            return Provenance.UNCHANGED
        if recorded.path is None:
            return (
                Provenance.CHANGED if recorded.folder == self._folder.source_digest else Provenance.ELSEWHERE
            )
        if recorded.path == relative_path(on_disk(file.path), latent.parent):
            return Provenance.CHANGED
        return (
            Provenance.OTHER_VIDEO if os.path.lexists(latent.parent / recorded.path) else Provenance.ELSEWHERE
        )


def _state(file: InputFile) -> SourceInfo | None:
    try:
        return SourceInfo.of(file.path, file.name)
    except UserError:  # encoding it reports why it cannot be read
        return None


def _videos_by_folder(pairs: list[tuple[InputFile, Found]]) -> Counter[str | None]:
    return Counter(folder for folder, _ in {(each.folder, file.video_name) for file, each in pairs})


def _sources(manifest: Manifest | None) -> set[str]:
    return {row["source"] for row in manifest.latents} if manifest else set()


def _another_source(path: Path) -> UserError:
    return UserError(
        f"{path} was made from another source. Choose another output, delete that file, or pass "
        f"{option('overwrite', True)} to encode everything anew."
    )
