"""Finding the reconstructions that another codec has made of a job's videos."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sgm.data.latents.names import private_name
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.videos import ALPHA_SUFFIX, EXACT_ALPHA_SUFFIX, video_name
from sgm.data.video.discovery import MEDIA_SUFFIXES, suffix_of
from sgm.data.video.spans import WHOLE
from sgm.errors import UserError
from sgm.io.files import is_folder
from sgm.parallel.world import run_once

Counterparts = Callable[[InputFile], InputFile]
"""Gives a video's reconstruction, or raises `UserError` if it has none."""


def find_counterparts(root: Path, inputs: list[InputFile]) -> Counterparts:
    """Those in the folder `root`, which for one video may be the file itself. Every rank must call it."""
    if any(file.alone for file in inputs) and root.suffix.lower() in MEDIA_SUFFIXES:
        return lambda file: replace(file, path=root)
    return run_once(lambda: _best_naming(root, inputs)).find


def _best_naming(folder: Path, inputs: list[InputFile]) -> "_Naming":
    """By the inputs' names or by their latents', whichever finds more.

    The two differ where a list leads out of its folder. A mixture could give one file to two videos.
    """
    if not is_folder(folder):
        raise UserError(f"{folder} is not a folder. Name the folder that holds the reconstructed videos.")
    plain = {file: file.name for file in inputs}
    private = {file: private_name(file) for file in inputs}
    if plain == private:
        return _Naming(folder, plain)
    return max(_Naming(folder, plain), _Naming(folder, private), key=_Naming.count)


class _Naming:
    """Finds the inputs' reconstructions in a folder, by these names. No file stands for two videos."""

    def __init__(self, folder: Path, names: dict[InputFile, str]) -> None:
        self._folder = folder
        self._named = {file: replace(file, name=name) for file, name in names.items()}
        self._names = {file.video_name for file in self._named.values()}
        self._by_stem: dict[str, set[str]] = defaultdict(set)
        for name in self._names:
            self._by_stem[_stem(name)].add(name)

    def count(self) -> int:
        """How many of the inputs have one."""
        found = []
        for file in self._named:
            with suppress(UserError):
                found.append(self.find(file))
        return len(found)

    def find(self, file: InputFile) -> InputFile:
        """The one for `file`: as `reconstruct` names it, of the same name, or with another suffix."""
        file = self._named[file]
        whole = file.video_name
        stem = _stem(whole)
        rivals = (self._by_stem[stem] | (self._names & {stem})) - {whole}
        renamed = [] if rivals else [stem + suffix for suffix in ("", *sorted(MEDIA_SUFFIXES))]
        with_alpha = sorted({video_name(file, each) for each in (ALPHA_SUFFIX, EXACT_ALPHA_SUFFIX)} - {whole})
        choices = ([video_name(file)], WHOLE), ([whole], file.span), (with_alpha, WHOLE), (renamed, file.span)
        for names, span in choices:
            free = (self._folder / name for name in names if name == whole or name not in self._names)
            found = list(filter(os.path.lexists, free))
            if len(found) > 1:
                raise UserError(f"{found[0]} and {found[1]} could each be made from {file.name}. Remove one.")
            if found:
                return replace(file, path=found[0], span=span)
        if rivals:
            raise UserError(
                f"{self._folder} has no {whole}, and a file with another suffix could be from {min(rivals)}. "
                f"Name this one's reconstruction {video_name(file)}."
            )
        raise UserError(f"{self._folder} has no {whole}, with that suffix or another.")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if suffix_of(name) in MEDIA_SUFFIXES else name
