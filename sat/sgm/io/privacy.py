"""Text for reports that people pass on, without the folders of the machine that wrote them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from sgm.io.files import PathLike, is_folder, real_path

_SEPARATOR = re.compile(r"[/\\]")
_BEFORE_PATH = r"(?<![^\s'\"(\[])"  # the start of the text, a space, a quote or a bracket
_OUTSIDE = re.compile(rf"{_BEFORE_PATH}(?=/|\\\\|[A-Za-z]:[/\\]|(\.\.|~)[/\\])")  # absolute, upwards or home


def without_folders(text: str, path: PathLike, name: str) -> str:
    """Rewrite a message about the file `path`, whose name within its data set is `name`.

    That file and those beside it are named as within the data set. Any other path that leads out of the
    working directory keeps only what follows its last folder.
    """
    folder = Path(path).parent
    inner = folder_within(name)
    spellings = {os.path.join(each, "") for each in (folder, folder.absolute(), real_path(folder))}  # noqa: PTH118
    longest_first = "|".join(map(re.escape, sorted(spellings - {os.sep}, key=len, reverse=True)))
    if longest_first:
        text = re.sub(f"{_BEFORE_PATH}(?:{longest_first})", lambda _: inner, text)
    for start in reversed([match.start() for match in _OUTSIDE.finditer(text)]):
        # Only the disk can tell where a path ends, since names may hold spaces.
        ends = (match.end() for match in _SEPARATOR.finditer(text, start))
        end = max((end for end in ends if is_folder(text[start:end])), default=start)
        text = text[:start] + text[end:]
    return text


def folder_within(name: str) -> str:
    """`a/b/` for `a/b/x.mp4`, and "" for `x.mp4`."""
    return name[: name.rfind("/") + 1]


def short_names(names: Sequence[str]) -> list[str]:
    """Cut each path that leads out of the working directory to as few last parts as tell it from the rest."""

    def ending(name: str, parts: int) -> str:
        return "/".join(Path(name).parts[-parts:])

    def shorten(name: str) -> str:
        others = [other for other in names if other != name]
        endings = ((ending(name, parts), parts) for parts in range(1, len(Path(name).parts)))
        return next((each for each, parts in endings if all(each != ending(o, parts) for o in others)), name)

    return [shorten(name) if _OUTSIDE.match(name) else name for name in names]
