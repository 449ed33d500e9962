"""What lies where a job's latents go, whose it is, and whether the job may replace it."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from sgm.data.latents.file import (
    ClipSpec,
    LatentHeader,
    Recipe,
    SourceInfo,
    VideoSpec,
    is_damaged_latent,
    read_latent_header,
)
from sgm.data.latents.formats import LatentFormat
from sgm.data.latents.manifest import MANIFEST_FORMAT, Manifest, read_latent_manifest
from sgm.data.latents.names import path_digest, relative_path
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.outputs import Outputs, is_own_report, refuse_inputs
from sgm.errors import UserError
from sgm.io.archives import on_disk
from sgm.io.files import is_folder, refuse_existing, write_errors


class CachedLatent(NamedTuple):
    """A latent file that is up to date."""

    path: Path
    shape: tuple[int, ...]  # (1, C, t, h, w)
    video: VideoSpec  # what the encoder saw
    was_encoded: bool  # by this call
    clip: ClipSpec


class Origin(Enum):
    """Where a file came from, that lies where a video's latent goes."""

    UNCHANGED = auto()  # that video, as it is now
    RENAMED = auto()  # the same, but the video or the latent had another name
    CHANGED = auto()  # that video, as it was
    DAMAGED = auto()  # some video; a crash has left no description
    ELSEWHERE = auto()  # a video of that name in another folder: this one before a move and a change, or not
    OTHER_VIDEO = auto()
    OTHER_PROGRAM = auto()


_RECOGNISED = (Origin.UNCHANGED, Origin.RENAMED, Origin.CHANGED)


class Found(NamedTuple):
    """A file that was there before the job. Only one with a description has more than an origin."""

    path: Path
    origin: Origin
    recipe: Recipe | None = None
    latent: CachedLatent | None = None
    folder: str | None = None  # as in `SourceInfo`
    knows_conversions: bool = False


Findings = dict[InputFile, list[Found]]


class Survey:
    """Finds what lies where a video's latents go. It reads only headers.

    Args:
        folder: The `folder_digest` of the input.
    """

    def __init__(self, outputs: Outputs, layout: LatentFormat, cuts_clips: bool, folder: str) -> None:
        self._outputs, self._layout, self._cuts_clips, self._folder = outputs, layout, cuts_clips, folder
        self._listings: dict[str, dict[str, list[tuple[str, int]]]] = {}
        self._shared: dict[str | None, str | None] = {}
        self._recipe: Recipe | None = None

    def __call__(self, file: InputFile) -> list[Found]:
        found = []
        for path, first_frame in self._candidates(self._outputs.paths[file]):
            if header := read_latent_header(path):
                if first_frame in (None, header.info.clip.first_frame):  # or it is a copy that the user named
                    found.append(self._describe(path, header, self._origin(header.info.source, file, path)))
            elif os.path.lexists(path):
                found.append(Found(path, Origin.DAMAGED if is_damaged_latent(path) else Origin.OTHER_PROGRAM))
        return found

    def renamed(self, found: Findings) -> Findings:
        """For the videos that have no latents where they go, those that the manifest lists under other names.

        A list's names change when it or its videos move. Earlier releases had other names too.
        """
        lost = [file for file in found if not any(each.origin in _RECOGNISED for each in found[file])]
        if not (lost and (manifest := read_latent_manifest(self._outputs.root))):
            return {}
        first = self._outputs.first
        short = str if first.alone or is_folder(first.root) else posixpath.basename

        videos = defaultdict(list)
        for file in lost:
            if state := _state(file):
                videos[short(file.name), state.bytes, state.modified_ns].append(file)
        names = {short(file.video_name) for file in lost}
        namesakes = (each for file in found if short(file.video_name) in names for each in found[file])
        claimed = {each.path for each in namesakes if each.origin in _RECOGNISED}
        owners = {each.path: file for file in lost for each in found[file]}  # about to write those paths
        listed = (Path(row["latent"]) for row in manifest.latents if short(row["source"]) in names)
        paths = (self._outputs.root / name for name in listed if not name.anchor and ".." not in name.parts)
        latents: dict[tuple[str, int, int], dict[str, list[Found]]] = defaultdict(lambda: defaultdict(list))
        for path in paths:
            if path not in claimed and (header := self._alike(path)):
                source = header.info.source
                key = short(source.name), source.bytes, source.modified_ns
                if path not in owners or owners[path] in videos.get(key, ()):
                    latents[key][source.name].append(self._describe(path, header, Origin.RENAMED))
        return {
            files[0]: next(iter(latents[key].values()))
            for key, files in videos.items()
            if len(files) == len(latents[key]) == 1  # or it is not clear which is whose
        }

    def _alike(self, path: Path) -> LatentHeader | None:
        """The header of a latent that is laid out as this job's are."""
        header = read_latent_header(path)
        if header is None or header.info.recipe.format.name != self._layout.name:
            return None
        return header if ("clip_frames" in header.info.recipe.options) == self._cuts_clips else None

    def _candidates(self, base: Path) -> list[tuple[Path, int | None]]:
        """The paths that this video's latents may have, each with the first frame that its name states."""
        if not (self._cuts_clips or self._layout.names_shape):
            return [(base, None)]
        folder, name = os.path.split(base)
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            with write_errors(base.parent):
                for each in os.listdir(folder or os.curdir) if is_folder(base.parent) else ():  # noqa: PTH208
                    if parsed := self._layout.parse_name(each):
                        self._listings[folder][parsed.base].append((each, parsed.first_frame))
        return [(base.with_name(each), first) for each, first in self._listings[folder].get(name, ())]

    def _describe(self, path: Path, header: LatentHeader, origin: Origin) -> Found:
        info = header.info
        if info.recipe != self._recipe:  # a million latents share one object
            self._recipe = info.recipe
        folder = self._shared.setdefault(info.source.folder, info.source.folder)
        latent = CachedLatent(path, header.shape, info.video, False, info.clip)
        return Found(path, origin, self._recipe, latent, folder, info.conversions is not None)

    def _origin(self, recorded: SourceInfo, file: InputFile, latent: Path) -> Origin:
        if recorded.name != file.name:
            return Origin.OTHER_VIDEO
        if recorded == _state(file):
            return Origin.UNCHANGED
        if recorded.path is None:
            return Origin.CHANGED if recorded.folder == self._folder else Origin.ELSEWHERE
        if recorded.path == relative_path(on_disk(file.path), latent.parent):
            return Origin.CHANGED
        return Origin.OTHER_VIDEO if os.path.lexists(latent.parent / recorded.path) else Origin.ELSEWHERE


def _state(file: InputFile) -> SourceInfo | None:
    try:
        return SourceInfo.of(file.path, file.name)
    except UserError:  # encoding it reports why it cannot be read
        return None


def input_digest(outputs: Outputs) -> str:
    """What a manifest records of the input."""
    return path_digest(relative_path(outputs.first.root, outputs.root))


def refuse_losses(outputs: Outputs, found: Findings, manifest: Path | None, protect: Iterable[Path]) -> None:
    """Raise if the job would replace an input, or without `overwrite` anything but its own stale results."""
    by_origin = defaultdict(list)
    for file, of_file in found.items():
        for each in of_file:
            by_origin[each.origin].append((file, each))
    foreign = [each.path for _, each in by_origin[Origin.OTHER_PROGRAM]]
    if manifest and os.path.lexists(manifest) and not is_own_report(manifest, MANIFEST_FORMAT):
        foreign.append(manifest)
    if at_risk := foreign + [each.path for _, each in by_origin[Origin.DAMAGED]]:
        refuse_inputs(at_risk, outputs.paths, protect)
    if outputs.overwrite:
        return

    earlier = read_latent_manifest(manifest.parent) if manifest else None
    for path in foreign:
        if not (earlier and path == manifest):  # another program may have laid ours out anew
            refuse_existing(path)
    for _, each in by_origin[Origin.OTHER_VIDEO]:
        raise _another_source(each.path)

    recognised = [pair for origin in _RECOGNISED for pair in by_origin[origin]]
    is_same_input = earlier is not None and earlier.input_digest == input_digest(outputs)
    if by_origin[Origin.ELSEWHERE]:
        # A video has both moved and changed if a run since the move has listed it, or if at least half of
        # those from its folder came unchanged. Two data sets may well have a few files in common.
        listed = _sources(earlier) if is_same_input else set()
        doubtful = [
            (file, each) for file, each in by_origin[Origin.ELSEWHERE] if file.video_name not in listed
        ]
        known, unknown = _videos_by_folder(recognised), _videos_by_folder(doubtful)
        for _, each in doubtful:
            if unknown[each.folder] > known[each.folder]:
                raise _another_source(each.path)
    if manifest and not (is_same_input or by_origin[Origin.RENAMED]):
        listed = _sources(earlier)
        if listed and listed.isdisjoint(file.video_name for file, _ in recognised):
            raise _another_source(manifest)


def _videos_by_folder(pairs: list[tuple[InputFile, Found]]) -> Counter[str | None]:
    return Counter(folder for folder, _ in {(each.folder, file.video_name) for file, each in pairs})


def _sources(manifest: Manifest | None) -> set[str]:
    return {row["source"] for row in manifest.latents} if manifest else set()


def _another_source(path: Path) -> UserError:
    return UserError(
        f"{path} was made from another source. Choose another output, delete that file, or pass --overwrite "
        "to encode everything anew."
    )
