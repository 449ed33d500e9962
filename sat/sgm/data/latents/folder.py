"""Where each video's latents go."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sgm.data.latents.file import ClipSpec, VideoSpec
from sgm.data.latents.formats import LatentFormat
from sgm.data.latents.manifest import MANIFEST_NAME, Row, latent_row
from sgm.data.latents.names import folder_digest, path_digest, relative_path
from sgm.data.sources.inputs import InputFile


class CachedLatent(NamedTuple):
    """A latent file that is up to date."""

    path: Path
    shape: tuple[int, ...]  # (1, C, t, h, w)
    video: VideoSpec  # what the encoder saw
    was_encoded: bool  # by this call
    clip: ClipSpec


@dataclass
class LatentFolder:
    """The places of one input's latents.

    Attributes:
        root: The folder that the user named, or the file for one video with one latent.
        paths: Each video's latent. If `names_clips`, only the start of its latents' names.
        layout: The files' format.
        cuts_clips: Whether a video may give several latents.
    """

    root: Path
    paths: dict[InputFile, Path]
    layout: LatentFormat
    cuts_clips: bool

    @property
    def first(self) -> InputFile:
        return next(iter(self.paths))

    @property
    def names_clips(self) -> bool:
        """Whether a latent's name is known only once its video has been read."""
        return self.cuts_clips or self.layout.names_shape

    @property
    def manifest(self) -> Path | None:
        """The manifest's path, or None for one video with one latent."""
        return None if self.first.alone and not self.names_clips else self.root / MANIFEST_NAME

    @property
    def input_digest(self) -> str:
        """What the manifest records of the input."""
        return path_digest(relative_path(self.first.root, self.root))

    @cached_property
    def source_digest(self) -> str:
        """What each latent records of where the input is."""
        return folder_digest(self.first, self.paths[self.first].parent if self.first.alone else self.root)

    def path(self, file: InputFile, clip: ClipSpec, video: VideoSpec) -> Path:
        """Where the latent of this clip goes."""
        base = self.paths[file]
        if not self.names_clips:
            return base
        place = clip.first_frame if self.cuts_clips else None
        return base.with_name(self.layout.file_name(base.name, file.video_name, place, video.shape))

    def row(self, file: InputFile, latent: CachedLatent) -> Row:
        """The manifest's row for one of a video's latents."""
        name = str(latent.path).removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")
        return latent_row(file.video_name, name, latent.shape, latent.video, latent.clip, file.caption)


def base_name(file: InputFile, layout: LatentFormat, names_clips: bool) -> str:
    """A video's entry in `LatentFolder.paths`, within the folder."""
    base = _as_utf8(layout.base_name(file.video_name, file.span.suffix))
    return base if names_clips else base + layout.suffix


def _as_utf8(name: str) -> str:
    """Bytes that are not UTF-8 are spelled as in a URL, since safetensors opens no path that has them."""
    if name.isascii():
        return name
    name = os.fsencode(name).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", name)
