"""WebDataset shards: tar archives in which the files of one sample share a name."""

import json
import posixpath
from collections.abc import Iterator
from pathlib import Path

from sgm.data.entries import CAPTION_KEYS, Entry, clean_caption, read_caption, read_small_text
from sgm.data.video.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES, suffix_of
from sgm.errors import UserError
from sgm.io.archives import Member, list_members

SHARD_SUFFIX = ".tar"


def read_shard(path: Path, captions: bool) -> Iterator[Entry]:
    """Yield each sample's videos, or its images if it has none. Nothing is extracted.

    Args:
        path: The shard.
        captions: Also read each sample's `.txt` file, or else the caption in its `.json` file.
    """
    samples: dict[str, dict[str, Member]] = {}
    for member in list_members(path):
        # Outputs are named after members, and must not leave their folder.
        name = posixpath.normpath("/" + member.name.replace("\\", "/")).lstrip("/")
        folder, slash, base = name.rpartition("/")
        key, _, _ = base.partition(".")
        if key and "/." not in f"/{name}":
            samples.setdefault(folder + slash + key, {})[name] = member
    for key, files in samples.items():
        videos = [name for name in files if suffix_of(name) in VIDEO_SUFFIXES]
        for name in videos or [name for name in files if suffix_of(name) in IMAGE_SUFFIXES]:
            caption = _caption(files, name.rpartition(".")[0], key) if captions else ""
            yield Entry(str(path), caption, member=(name, files[name].offset, files[name].size))


def _caption(files: dict[str, Member], *stems: str) -> str:
    for suffix, read in ((".txt", read_caption), (".json", _read_json_caption)):
        for stem in stems:
            if member := files.get(stem + suffix):
                return read(member)
    return ""


def _read_json_caption(member: Member) -> str:
    text = read_small_text(member)
    try:
        values = json.loads(text)
        values = values if isinstance(values, dict) else {}
        captions = {value for key, value in values.items() if key.lower() in CAPTION_KEYS and _is_text(value)}
        if len(captions) > 1:
            raise UserError(f"It has different texts under {', '.join(CAPTION_KEYS)}.")
        return clean_caption(captions.pop()) if captions else ""
    except (ValueError, RecursionError) as error:
        raise UserError(f"{member} gives no caption ({error}). Mend it, or pass --no-captions.") from None


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
