"""Where results go. An output replaces no input, no other job's output, and nothing else unless asked to."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sgm.data.latents.file import LATENT_SUFFIXES
from sgm.data.sources.inputs import InputFile
from sgm.data.video.discovery import is_frame_folder, numbered_frames
from sgm.data.video.sequences import existing_frames
from sgm.errors import UserError, option
from sgm.io.archives import on_disk
from sgm.io.files import Inputs, PathLike, is_folder, lock_output, real_path, refuse_existing, user_path

_FILE_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", *LATENT_SUFFIXES)


class VideoOutput(NamedTuple):
    """A video's file, or the pattern of its numbered frames."""

    path: Path
    is_sequence: bool

    def files(self) -> list[Path]:
        """What writing it would replace."""
        return existing_frames(self.path) if self.is_sequence else [self.path]

    @property
    def lock_path(self) -> Path:
        """What to lock. A lock within a new folder of frames would make it appear too soon."""
        return self.path.parent if self.is_sequence and not is_folder(self.path.parent) else self.path

    def refuse_existing(self) -> None:
        for file in self.files():
            refuse_existing(file)

    def state(self) -> list[int]:
        """Its size and latest modification time, which renaming keeps. Nothing if it is missing."""
        try:
            statuses = [file.stat() for file in self.files()]
        except OSError:
            return []
        if not statuses:
            return []
        return [sum(each.st_size for each in statuses), max(each.st_mtime_ns for each in statuses)]


class Reservation(ExitStack):
    """Checks a job's outputs, and holds its locks until it is closed. Only rank 0 uses it.

    Args:
        protect: Files besides the job's inputs that must never be replaced.
    """

    def __init__(self, protect: Iterable[Path], overwrite: bool) -> None:
        super().__init__()
        self._protect = protect
        self._overwrite = overwrite

    def claim(self, path: Path, files: Collection[InputFile] = ()) -> None:
        """Check and lock one output of a job that reads `files`."""
        self.refuse_inputs([path], files)
        self.lock(path)
        if not self._overwrite:
            refuse_existing(path)

    def claim_video(self, output: VideoOutput) -> None:
        """Check and lock the only output of a job that reads no files."""
        self.refuse_inputs(output.files(), ())
        self.lock(output.lock_path)
        if not self._overwrite:
            output.refuse_existing()

    def lock(self, path: Path) -> None:
        """Keep other jobs off `path`, or raise if one is writing it."""
        self.enter_context(lock_output(path))

    def refuse_inputs(self, outputs: Collection[Path], files: Collection[InputFile]) -> None:
        """Raise if an output would replace a protected file, one of `files`, their frames or their list."""
        paths = [on_disk(file.path) for file in files]
        # Only frames beside an output are listed, since a data set may have millions.
        output_folders = {real_path(folder) for folder in {output.parent for output in outputs}}
        at_risk = [path for path in paths if is_frame_folder(path) and real_path(path) in output_folders]
        frames = [folder / name for folder in at_risk for name in numbered_frames(folder)]
        lists = {file.root for file in files} | {file.table for file in files if file.table}
        inputs = Inputs([*paths, *frames, *lists, *self._protected])
        for path in outputs:
            if source := inputs.replaced_by(path):
                raise UserError(f"The output {path} would replace the input {source}. Choose another output.")

    @cached_property
    def _protected(self) -> list[Path]:
        return list(self._protect)  # only when it is needed, since it may take a walk through a folder


def output_path(output: PathLike) -> Path:
    """`output` as a path. `new/../old` is resolved, since it will lead to `old` once `new` has been made."""
    path = user_path(output)
    return real_path(path) if ".." in path.parts and not os.path.lexists(path) else path


def name_outputs(
    files: Sequence[InputFile], output: PathLike, rename: Callable[[InputFile], str], as_folder: bool = False
) -> dict[InputFile, Path]:
    """Put the results in the folder `output`, named by `rename`, or a lone file's at `output` itself."""
    root = output_path(output)
    first = files[0]
    means_folder = os.fspath(output).endswith(("/", os.sep)) or (is_folder(first.path) and not root.suffix)
    if first.alone and not (as_folder or is_folder(root) or means_folder):
        return {first: root}
    if not is_folder(root) and (os.path.lexists(root) or root.suffix.lower() in _FILE_SUFFIXES):
        raise UserError(
            f"{first.root} may give many files, so {option('output')} must be a folder, not {root}."
        )
    paths: dict[InputFile, Path] = {}
    owners: dict[str, InputFile] = {}
    for file in files:
        name = rename(file)
        if (other := owners.setdefault(os.path.normcase(name), file)) is not file:
            raise UserError(
                f"{other.path} and {file.path} would both be written to {root / name}. Rename one."
            )
        paths[file] = root / name
    return paths
