"""Jobs that write a video for each input."""

from abc import abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from sgm.data.latents.file import LATENT_SUFFIXES, read_latent_header
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.journaled import JournaledJob, Receipt, digest
from sgm.data.tasks.outputs import name_outputs, output_path
from sgm.data.video.discovery import is_still
from sgm.data.video.formats import Request, choose_encoding
from sgm.data.video.images import is_animation
from sgm.data.video.writer import VideoWriter
from sgm.errors import UserError, option
from sgm.io.archives import FilePath, on_disk
from sgm.io.files import PathLike, lock_output, real_path, refuse_existing
from sgm.io.journal import Journal
from sgm.parallel.world import run_once

T = TypeVar("T")


@dataclass(eq=False)
class VideoJob(JournaledJob[T]):
    """Writes a video for each file of `source`. Jobs on other inputs may write to the same folder.

    Attributes:
        output: A video file for one input; otherwise a folder, in which the inputs' layout is kept.
        lossless: Whether to store the 8-bit RGB values exactly.
    """

    source: PathLike
    output: PathLike
    lossless: bool = field(default=False, kw_only=True)

    @abstractmethod
    def _list(self) -> list[InputFile]:
        """On rank 0: the files of `source`."""

    @abstractmethod
    def _write(self, file: InputFile, writing: ExitStack) -> tuple[VideoWriter, T]:
        """Write all the frames of `self._paths[file]`, to a writer that is left open in `writing`."""

    def _prepare(self) -> None:
        self._paths = run_once(lambda: name_outputs(self._list(), self.output, video_name))
        self.files = list(self._paths)
        if not self.files[0].alone:
            key = digest([type(self).__name__, run_once(lambda: real_path(self.files[0].root))])
            self._journal = Journal(output_path(self.output), f"receipts-{key}")
        self._own = run_once(self._reserve)

    def _reserve(self) -> dict[InputFile, Receipt]:
        """Check the outputs, and return the receipts of those that a killed job has written."""
        first = self.files[0]
        self._reservation.refuse_inputs(self._paths.values(), self.files)
        source = real_path(first.root)
        for file, path in self._paths.items():
            choose_encoding(path, Request(self.lossless))
            if file.path.suffix.lower() not in LATENT_SUFFIXES and source in real_path(path).parents:
                raise UserError(
                    f"The output {path} is inside the input folder {file.root}, where it would count as an "
                    f"input. Choose an {option('output')} outside that folder."
                )
        # One lock stops a second copy of the job at once. One for each output would run out of descriptors.
        self._reservation.lock(self._paths[first])

        files = {digest(file.name): file for file in self.files}
        pairs = ((files[each.name], each) for each in self._receipts() if each.name in files)
        own = {file: receipt for file, receipt in pairs if self._is_as_written(file, receipt)}
        for file, path in self._paths.items():
            if not (self.overwrite or file in own):
                refuse_existing(path)
        return own

    def _is_as_written(self, file: InputFile, receipt: Receipt) -> bool:
        return receipt.output == _file_state(self._paths[file])

    def _valid_receipts(self) -> list[Receipt]:
        for file, receipt in self._own.items():
            if receipt.settings != self._settings_digest and not self.overwrite:
                raise UserError(
                    f"{self._paths[file]} is from an unfinished job with another model or other settings. "
                    f"Run that job again, choose another output, or pass {option('overwrite', True)}."
                )
        intact = (receipt for file, receipt in self._own.items() if self._is_as_written(file, receipt))
        return [receipt for receipt in intact if receipt.settings == self._settings_digest]

    def _process(self, file: InputFile) -> T:
        path = self._paths[file]
        receipt = self._receipt(file)
        with ExitStack() as writing:
            if file != self.files[0]:
                writing.enter_context(lock_output(path))
            is_own = file in self._own and self._is_as_written(file, self._own[file])
            if not (self.overwrite or is_own):
                refuse_existing(path)  # another job may have written it since the first check
            writer, result = self._write(file, writing)
            # Before the video appears, since one without a receipt would look like somebody else's.
            self._record(receipt._replace(output=_file_state(writer.finish())), result)
        return result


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


def _file_state(path: Path) -> list[int]:
    """A file's size and modification time, which renaming it keeps. Nothing if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]
