"""The videos or latents that a path names, as the inputs of a job."""

import logging
import os
from pathlib import Path

from sgm.data.latents.file import LATENT_SUFFIXES
from sgm.data.latents.formats import TEXT_CACHE
from sgm.data.sources.entries import Entry
from sgm.data.sources.inputs import InputFile, name_inputs
from sgm.data.sources.listing import Search, find_captioned_entries, find_entries
from sgm.data.sources.options import ReadOptions
from sgm.data.video.discovery import walk
from sgm.errors import UserError, option
from sgm.io.files import PathLike, is_folder, user_path

logger = logging.getLogger(__name__)


def list_videos(
    source: PathLike,
    frame_folders: bool = True,
    captions: bool = False,
    *,
    path_column: str | None = None,
    caption_column: str | None = None,
) -> list[InputFile]:
    """The videos in `source`, as for `find_videos`, with their spans and, if asked, their captions."""
    read = ReadOptions(frame_folders=frame_folders, path_column=path_column, caption_column=caption_column)
    return videos_to_read(source, read, captions)


def videos_to_read(source: PathLike, read: ReadOptions, captions: bool = False) -> list[InputFile]:
    """`list_videos` with the options in `read`."""
    root = user_path(source)
    if root.suffix.lower() in LATENT_SUFFIXES and not is_folder(root):
        raise UserError(f"{root} is a latent, and this task reads videos. Use {option('decode_latents')}.")
    search = Search(read.frame_folders, read.path_column, read.caption_column, captions)
    entries = list((find_captioned_entries if captions else find_entries)(source, search))
    if folder := next((entry.file for entry in entries if entry.is_frame_folder), None):
        stills = option("frame_folders", False)
        logger.info("Numbered images, as in %s, are one video. %s keeps them stills.", folder, stills)
    return name_inputs(root, entries)


def list_latents(source: PathLike) -> list[InputFile]:
    """The latent file `source`, or those at any depth of that folder. Hidden files are left out."""
    root = user_path(source)
    if not os.path.lexists(root):
        raise UserError(f"{root} does not exist. Name a latent file, or a folder of them.")
    if not is_folder(root):
        return name_inputs(root, [Entry(str(root))])
    found = walk(root, frame_folders=False, suffixes=LATENT_SUFFIXES)
    paths = [path for path in found if not TEXT_CACHE.fullmatch(Path(path).name)]
    if not paths:
        raise UserError(f"{root} holds no latents. Looked for {' '.join(LATENT_SUFFIXES)}.")
    return name_inputs(root, [Entry(path) for path in paths])
