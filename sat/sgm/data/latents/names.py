"""How latents and their manifest refer to their sources, without naming any folder outside the input."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from sgm.data.sources.inputs import InputFile
from sgm.io.archives import Member, on_disk
from sgm.io.files import is_folder, real_path


def path_digest(path: str) -> str:
    """Stands for a path where it only has to be recognised."""
    return hashlib.blake2b(os.fsencode(path.replace(os.sep, "/")), digest_size=6).hexdigest()


def relative_path(source: Path, folder: Path) -> str:
    """The path of `source` from `folder`, which stays right if the two are moved together."""
    return _relative(real_path(source.parent) / source.name, real_path(folder))


def input_folder(file: InputFile) -> Path:
    """The folder that the names of this file's input begin in: the input, or the one that holds it."""
    root = Path(os.path.abspath(file.root))  # noqa: PTH100 (not resolved, as the names are not)
    return root.parent if file.alone else next(filter(is_folder, (root, *root.parents)))


def folder_digest(file: InputFile, output_folder: Path) -> str:
    """Tells a data set from another whose videos have the same names."""
    return path_digest(_relative(real_path(input_folder(file)), real_path(output_folder)))


def name_privately(files: list[InputFile]) -> list[InputFile]:
    """Rename the files of a list that leads out of its folder: a digest stands for each folder outside."""
    folder = input_folder(files[0])

    def name(file: InputFile) -> str:
        path = _relative(on_disk(file.path), folder)
        parent, own = os.path.split(path)
        if parent.split(os.sep)[0] == os.pardir:  # noqa: PTH206
            path = f"{path_digest(parent)}/{own}"
        elif path in (os.curdir, os.pardir):  # a folder of frames that holds the list
            path = Path(os.path.abspath(file.path)).name  # noqa: PTH100
        member = f"/{file.path.name}" if isinstance(file.path, Member) else ""
        return path.replace(os.sep, "/") + member + file.span.suffix

    # All names begin in one folder. So if one is right, all are, which saves seconds on a million.
    if files[0].alone or name(files[0]) == files[0].name:
        return files
    return [replace(file, name=name(file)) for file in files]


def private_name(file: InputFile) -> str:
    """The name that `name_privately` gives one file."""
    return name_privately([file])[0].name


def _relative(path: Path, folder: Path) -> str:
    try:
        return os.path.relpath(path, folder)
    except ValueError:  # on Windows, another drive
        return str(path)
