"""WebDataset shards: tar archives in which the files of one sample follow each other and share a name."""

import itertools
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from sgm.data.sources.entries import CAPTION_KEYS, Entry, clean_caption, read_caption, read_small_text
from sgm.data.video.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES, suffix_of
from sgm.errors import UserError, option
from sgm.io.archives import Member, list_members

SHARD_SUFFIX = ".tar"

_NO_SAMPLE = re.compile(r"^__[^/]*__(/|$)|(^|/)\.")  # WebDataset's own metadata, and hidden files

_Sample = dict[str, Member]  # by all that follows the key, in lower case, such as ".left.mp4"


def read_shard(path: Path, captions: bool, caption_key: str | None = None) -> Iterator[Entry]:
    """Yield each sample's videos, or its images if it has none. Nothing is extracted.

    Args:
        path: The shard.
        captions: Also read each sample's `.txt` file, or else the caption in its `.json` file.
        caption_key: Take the caption from this key of the `.json` file instead.
    """
    media = [(sample, ending) for sample in _samples(path) for ending in _media_in(sample)]
    names = _distinct([sample[ending].name for sample, ending in media])
    for (sample, ending), name in zip(media, names, strict=True):
        entry = Entry(str(path), member=(name, sample[ending].offset, sample[ending].size))
        yield entry.with_caption(partial(_caption, sample, ending, caption_key)) if captions else entry


def _samples(path: Path) -> list[_Sample]:
    # Outputs are named after members, and must not leave their folder.
    members = (
        replace(member, name=posixpath.normpath("/" + member.name.replace("\\", "/")).lstrip("/"))
        for member in list_members(path)
    )
    files = (each for each in members if each.name != _key(each) and not _NO_SAMPLE.search(each.name))
    samples: list[_Sample] = []
    by_key = defaultdict(list)
    for key, run in itertools.groupby(files, _key):
        sample: _Sample = {}
        for member in run:
            if sample.setdefault(member.name[len(key) :].lower(), member) is not member:
                raise UserError(f"{path} holds {member.name} twice in one sample. Write the shard again.")
        samples.append(sample)
        by_key[key].append(sample)

    # `tar` without --sort=name scatters a sample's files. They are one sample's unless a name comes again.
    for runs in by_key.values():
        if len(runs) > 1 and len(set().union(*runs)) == sum(map(len, runs)):
            strays = {ending: member for run in runs if not _media_in(run) for ending, member in run.items()}
            for owner in filter(_media_in, runs):
                owner.update(strays)
    return samples


def _key(member: Member) -> str:
    folder, slash, base = member.name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _media_in(sample: _Sample) -> list[str]:
    videos = [ending for ending in sample if suffix_of(ending) in VIDEO_SUFFIXES]
    return videos or [ending for ending in sample if suffix_of(ending) in IMAGE_SUFFIXES]


def _distinct(names: list[str]) -> Iterator[str]:
    """Of equal names the last stays, since `tar` would extract that. Before 0.mp4 come 0~1.mp4, 0~2.mp4."""
    last = {name: place for place, name in enumerate(names)}
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    for place, name in enumerate(names):
        stem, suffix = posixpath.splitext(name)
        numbered = (f"{stem}~{number}{suffix}" for number in numbers[name])
        yield name if place == last[name] else next(each for each in numbered if each not in last)


def _caption(sample: _Sample, ending: str, key: str | None) -> str:
    stems = ending.rpartition(".")[0], ""
    for suffix in (".json",) if key else (".txt", ".json"):
        for stem in stems:
            if member := sample.get(stem + suffix):
                return read_caption(member) if suffix == ".txt" else _read_json_caption(member, key)
    return ""


def _read_json_caption(member: Member, key: str | None) -> str:
    text = read_small_text(member)
    keys = (key.lower(),) if key else CAPTION_KEYS
    try:
        values = json.loads(text)
        values = values if isinstance(values, dict) else {}
        captions = {value for name, value in values.items() if name.lower() in keys and _is_text(value)}
        if len(captions) > 1:
            raise UserError(f"It has different texts under {', '.join(keys)}.")
        return clean_caption(captions.pop()) if captions else ""
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{member} gives no caption ({error}). "
            f"Mend it, or pass {option('caption_column')} or {option('captions', False)}."
        ) from None


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
