"""Where results go. An output replaces no input, no other job's output, and nothing else unless asked to."""

import json
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from sgm.data.latents.file import LATENT_SUFFIXES, read_latent_header
from sgm.data.sources.inputs import InputFile
from sgm.data.video.discovery import is_frame_folder, is_still, numbered_frames
from sgm.data.video.images import is_animation
from sgm.data.video.writer import check_format
from sgm.errors import UserError
from sgm.io.archives import FilePath, on_disk
from sgm.io.files import (
    Inputs,
    PathLike,
    atomic_output,
    is_folder,
    lock_output,
    matches_signature,
    real_path,
    refuse_existing,
    user_path,
)
from sgm.io.journal import Journal
from sgm.parallel.distributed import world_rank
from sgm.parallel.world import run_once


@dataclass(frozen=True)
class Outputs:
    """Input files and the path of each one's result, checked by one of the `reserve_` functions.

    The functions that run a model on files reserve their outputs themselves. To find mistakes before a large
    model is loaded, reserve them first, and pass this as their `output`.
    """

    paths: dict[InputFile, Path]
    root: Path  # the file or folder that the user named
    overwrite: bool
    finished: dict[InputFile, dict[str, Any]] = field(default_factory=dict)  # the records of a killed job

    @property
    def first(self) -> InputFile:
        return next(iter(self.paths))

    @contextmanager
    def lock_video(self, file: InputFile) -> Iterator[Path]:
        """Yield the path of one video, and keep other jobs off it meanwhile. They may share its folder."""
        with nullcontext() if file == self.first else lock_output(self.paths[file]):
            if not (self.overwrite or file in self.finished):
                refuse_existing(self.paths[file])  # another job may have written it since the first check
            yield self.paths[file]

    def record(self, file: InputFile, details: dict[str, Any]) -> None:
        """Note that a video is about to appear, so that a later job finds these `details` in `finished`.

        The note comes first, since a video without one would look like somebody else's.
        """
        if not file.alone:
            row = {"name": file.name, "replaces": _modified(self.paths[file]), **details}
            self._journal.append(row, world_rank())

    def with_records(self) -> "Outputs":
        """A copy with `finished` filled in."""
        files = {file.name: file for file in self.paths}
        rows = ((files[row["name"]], row) for row in self._journal.rows() if row["name"] in files)
        finished = {
            file: row for file, row in rows if _modified(self.paths[file]) not in (None, row["replaces"])
        }
        return replace(self, finished=finished)

    def clear_records(self) -> None:
        """End the job: from now on, its videos are replaced only with `overwrite`."""
        if not self.first.alone:
            self._journal.clear()

    @property
    def _journal(self) -> Journal:
        # Jobs on other inputs may share the folder.
        return Journal(self.root, f"progress-{zlib.crc32(os.fsencode(real_path(self.first.root))):08x}")


def _modified(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def reserve_videos(
    list_files: Callable[[], list[InputFile]],
    output: PathLike | Outputs,
    lossless: bool = False,
    overwrite: bool = False,
    protect: Iterable[Path] = (),
    resume: bool = False,
) -> AbstractContextManager[Outputs]:
    """Name a video for each input, and refuse any that cannot or may not be written. Every rank calls it.

    Args:
        list_files: Returns the inputs, videos or latents. It runs on rank 0.
        output: A file, or a folder in which the inputs' layout is kept.
        lossless: Whether the format must be able to store RGB exactly.
        overwrite: Whether an output may exist.
        protect: Files besides the inputs that must never be replaced, such as the model's.
        resume: Whether the videos that a killed job on the same input has recorded may exist.
    """

    def check(output: PathLike, locks: ExitStack) -> Outputs:
        outputs = name_outputs(list_files(), output, video_name, overwrite)
        refuse_inputs(outputs.paths.values(), outputs.paths, protect)
        source = real_path(outputs.first.root)
        for file, path in outputs.paths.items():
            check_format(path, lossless, pixel_aspect=Fraction(1))
            if file.path.suffix.lower() not in LATENT_SUFFIXES and source in real_path(path).parents:
                raise UserError(
                    f"The output {path} is inside the input folder {file.root}, where it would count as an "
                    "input. Choose an --output outside that folder."
                )
        # One lock stops a second copy of the job at once. One for each output would run out of descriptors.
        locks.enter_context(lock_output(outputs.paths[outputs.first]))
        if not overwrite:
            outputs = outputs.with_records() if resume and not outputs.first.alone else outputs
            for file, path in outputs.paths.items():
                if file not in outputs.finished:
                    refuse_existing(path)
        return outputs

    return reserve(output, check)


def reserve_file(
    output: PathLike | Outputs,
    overwrite: bool = False,
    protect: Iterable[Path] = (),
    inputs: Collection[InputFile] = (),
) -> AbstractContextManager[Outputs]:
    """As `reserve_videos`, for a task with one output, whose path is the result's `root`."""

    def check(output: PathLike, locks: ExitStack) -> Outputs:
        path = output_path(output)
        refuse_inputs([path], inputs, protect)
        locks.enter_context(lock_output(path))
        if not overwrite:
            refuse_existing(path)
        return Outputs({}, path, overwrite)

    return reserve(output, check)


@contextmanager
def reserve(output: PathLike | Outputs, check: Callable[[PathLike, ExitStack], Outputs]) -> Iterator[Outputs]:
    """Run `check` on rank 0, unless `output` is reserved already, and hold the locks that it takes."""
    with ExitStack() as locks:
        yield output if isinstance(output, Outputs) else run_once(lambda: check(output, locks))


def output_path(output: PathLike) -> Path:
    """`output` as a path. `new/../old` is resolved, since it will lead to `old` once `new` has been made."""
    path = user_path(output)
    return real_path(path) if ".." in path.parts and not os.path.lexists(path) else path


def name_outputs(
    files: Sequence[InputFile],
    output: PathLike,
    rename: Callable[[InputFile], str],
    overwrite: bool,
    as_folder: bool = False,
) -> Outputs:
    """Put the results in the folder `output`, named by `rename`, or a lone file's at `output` itself."""
    root, first = output_path(output), files[0]
    means_folder = os.fspath(output).endswith(("/", os.sep)) or (is_folder(first.path) and not root.suffix)
    if first.alone and not (as_folder or is_folder(root) or means_folder):
        return Outputs({first: root}, root, overwrite)
    looks_like_file = root.suffix.lower() in (".mp4", ".mov", ".mkv", ".webm", *LATENT_SUFFIXES)
    if not is_folder(root) and (os.path.lexists(root) or looks_like_file):
        raise UserError(f"{first.root} may give many files, so --output must be a folder, not {root}.")
    paths: dict[InputFile, Path] = {}
    owners: dict[str, InputFile] = {}
    for file in files:
        name = rename(file)
        if (other := owners.setdefault(os.path.normcase(name), file)) is not file:
            raise UserError(
                f"{other.path} and {file.path} would both be written to {root / name}. Rename one."
            )
        paths[file] = root / name
    return Outputs(paths, root, overwrite)


def refuse_inputs(outputs: Collection[Path], files: Collection[InputFile], protect: Iterable[Path]) -> None:
    """Raise if an output would replace one of `files`, one of their frames, their list file or `protect`."""
    paths = [on_disk(file.path) for file in files]
    # Only frames beside an output are listed, since a data set may have millions.
    output_folders = {real_path(folder) for folder in {output.parent for output in outputs}}
    at_risk = [path for path in paths if is_frame_folder(path) and real_path(path) in output_folders]
    frames = [folder / name for folder in at_risk for name in numbered_frames(folder)]
    lists = {file.root for file in files} | {file.table for file in files if file.table}
    inputs = Inputs([*paths, *frames, *lists, *protect])
    for path in outputs:
        if source := inputs.replaced_by(path):
            raise UserError(f"The output {path} would replace the input {source}. Choose another output.")


def video_name(file: InputFile) -> str:
    """x.mp4 stays; x.mov becomes x.mov.mp4, since an x.mp4 may lie beside it. A still becomes a PNG."""
    name = file.name.rpartition(".")[0] if file.name.lower().endswith(LATENT_SUFFIXES) else file.name
    suffix = ".png" if is_still(Path(name)) and not _is_animated(file.path) else ".mp4"
    return name if name.lower().endswith(suffix) else name + suffix


def _is_animated(path: FilePath) -> bool:
    """Whether an image, or the one that a latent was made from, has several frames."""
    if path.suffix.lower() not in LATENT_SUFFIXES:
        return is_animation(path)
    header = read_latent_header(on_disk(path))
    return header is not None and header.info.video.frames > 1


def write_report(path: PathLike, format_name: str, content: dict[str, Any], version: int = 1) -> None:
    """Write a manifest or an evaluation as JSON, headed by its format's name and version.

    A list has an item on each line, which suits `grep`, and is many times faster to write than indented text.
    """
    with atomic_output(path) as partial, partial.open("w", newline="\n") as file:
        file.write(f'{{\n  "format": "{format_name}",\n  "version": {version}')
        for key, value in content.items():
            file.write(f",\n  {json.dumps(key)}: ")
            if isinstance(value, list) and value:
                file.writelines(
                    f"{',' if i else '['}\n    {json.dumps(item)}" for i, item in enumerate(value)
                )
                file.write("\n  ]")
            else:
                file.write(json.dumps(value))
        file.write("\n}\n")


def read_report(path: Path, format_name: str) -> dict[str, Any] | None:
    """The content of a report of that format, or None if the file is not one."""
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.get("format") == format_name:
            return content
    return None


def is_own_report(path: Path, format_name: str = "halo-vae-") -> bool:
    """Whether `write_report` wrote this file, even if it has been cut short or emptied since."""
    return matches_signature(path, f'{{\n  "format": "{format_name}'.encode())
