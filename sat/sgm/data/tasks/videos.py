"""Jobs that write a video for each input."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sgm.data.latents.file import LATENT_SUFFIXES, read_latent_header
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.journaled import JournaledJob, Receipt, digest
from sgm.data.tasks.outputs import VideoOutput, name_outputs, output_path
from sgm.data.video.alpha import RGBA
from sgm.data.video.discovery import is_still, suffix_of
from sgm.data.video.formats import IMAGES, VIDEO_CODECS, FormatError, Request, choose_encoding
from sgm.data.video.images import is_animation
from sgm.data.video.sequences import is_sequence
from sgm.data.video.writer import VideoWriter
from sgm.errors import UserError, option
from sgm.io.archives import FilePath, on_disk
from sgm.io.files import PathLike, lock_output, real_path
from sgm.io.journal import Journal
from sgm.parallel.world import run_once

T = TypeVar("T")

ALPHA_SUFFIX = ".mov"  # ProRes 4444
EXACT_ALPHA_SUFFIX = ".mkv"  # FFV1, which is lossless and has every depth


@dataclass(eq=False)
class VideoJob(JournaledJob[T]):
    """Writes a video for each file of `source`. Jobs on other inputs may write to the same folder.

    Attributes:
        output: A video file for one input; otherwise a folder, in which the inputs' layout is kept.
            With a pattern, as in out/%05d.png, each of many inputs gets a folder of frames within out.
        lossless, bit_depth, codec: As for `VideoWriter`.
    """

    source: PathLike
    output: PathLike
    lossless: bool = field(default=False, kw_only=True)
    bit_depth: int | None = field(default=None, kw_only=True)
    codec: str | None = field(default=None, kw_only=True)

    @abstractmethod
    def _list(self) -> list[InputFile]:
        """On rank 0: the files of `source`."""

    @abstractmethod
    def _write(self, file: InputFile, writing: ExitStack) -> tuple[VideoWriter, T]:
        """Write all the frames of `self._paths[file]`, to a writer that is left open in `writing`."""

    def _prepare(self) -> None:
        output = output_path(self.output)
        self._writes_sequences = is_sequence(output)
        self._has_alpha = False
        self._locked: Path | None = None
        self._paths = run_once(lambda: self._name_outputs(self._list()))
        self.files = list(self._paths)
        if not self.files[0].alone:
            key = digest([type(self).__name__, run_once(lambda: real_path(self.files[0].root))])
            self._journal = Journal(output.parent if self._writes_sequences else output, f"receipts-{key}")
        self._own = run_once(self._reserve)

    def _resume(self) -> dict[InputFile, T]:
        if self.channels == RGBA:  # the outputs were named before the model was known
            self._has_alpha = True
            self._paths = run_once(lambda: self._name_outputs(self.files))
            self._own = run_once(self._reserve)
        return super()._resume()

    def _video_suffix(self) -> str:
        if self.codec in VIDEO_CODECS:
            return VIDEO_CODECS[self.codec]
        if self.bit_depth and self.bit_depth > 10:  # no other codec has that many
            return VIDEO_CODECS["ffv1"]
        if not self._has_alpha:
            return ".mp4"
        return EXACT_ALPHA_SUFFIX if self.lossless or self.bit_depth == 8 else ALPHA_SUFFIX

    def _name_outputs(self, files: list[InputFile]) -> dict[InputFile, Path]:
        if not self._writes_sequences:
            rename = partial(video_name, suffix=self._video_suffix())
            return name_outputs(files, self.output, rename)
        pattern = output_path(self.output)
        if files[0].alone:
            return {files[0]: pattern}
        return name_outputs(files, pattern.parent, lambda file: f"{_source_name(file)}/{pattern.name}")

    def _output(self, file: InputFile) -> VideoOutput:
        return VideoOutput(self._paths[file], self._writes_sequences)

    def _format_settings(self) -> list[object]:
        """Their part of `_settings`."""
        return [self.lossless, self.bit_depth, self.codec]

    def _request(self, file: InputFile, source_depth: int = 8) -> Request:
        """What is asked of this file's output. A still among videos follows them as far as it can."""
        if not (file.alone or self._writes_sequences) and self._paths[file].suffix.lower() in IMAGES:
            return Request(self.lossless, source_depth=self.bit_depth or source_depth, alpha=self._has_alpha)
        return Request(self.lossless, self.bit_depth, self.codec, source_depth, alpha=self._has_alpha)

    def _writer_options(self, file: InputFile, source_depth: int) -> dict[str, Any]:
        """The arguments of this file's `VideoWriter` that decide its format."""
        request = self._request(file, source_depth)
        return {
            "lossless": request.lossless,
            "bit_depth": request.bit_depth,
            "codec": request.codec,
            "source_depth": request.source_depth,
            "literal_name": not self._writes_sequences,  # an input's name may look like a pattern
        }

    def _reserve(self) -> dict[InputFile, Receipt]:
        """Check the outputs, and return the receipts of those that a killed job has written."""
        first = self.files[0]
        replaced = [path for file in self.files for path in self._output(file).files()]
        self._reservation.refuse_inputs(replaced, self.files)
        source = real_path(first.root)
        for file, path in self._paths.items():
            with _format_advice(file):
                choose_encoding(path, self._request(file))
            if file.path.suffix.lower() not in LATENT_SUFFIXES and source in real_path(path).parents:
                raise UserError(
                    f"The output {path} is inside the input folder {file.root}, where it would count as an "
                    f"input. Choose an {option('output')} outside that folder."
                )
        # One lock stops a second copy of the job at once. One for each output would run out of descriptors.
        if (lock := self._output(first).lock_path) != self._locked:
            self._reservation.lock(lock)
            self._locked = lock

        files = {digest(file.name): file for file in self.files}
        pairs = ((files[each.name], each) for each in self._receipts() if each.name in files)
        own = {file: receipt for file, receipt in pairs if self._is_as_written(file, receipt)}
        for file in self.files:
            if not (self.overwrite or file in own):
                self._output(file).refuse_existing()
        return own

    def _is_as_written(self, file: InputFile, receipt: Receipt) -> bool:
        return receipt.output == self._output(file).state()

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
        output = self._output(file)
        receipt = self._receipt(file)
        with _format_advice(file), ExitStack() as writing:
            if file != self.files[0]:
                writing.enter_context(lock_output(output.lock_path))
            is_own = file in self._own and self._is_as_written(file, self._own[file])
            if not (self.overwrite or is_own):
                output.refuse_existing()  # another job may have written it since the first check
            writer, result = self._write(file, writing)
            # Before the video appears, since one without a receipt would look like somebody else's.
            hidden = output._replace(path=writer.finish())
            self._record(receipt._replace(output=hidden.state()), result)
        return result


@contextmanager
def _format_advice(file: InputFile) -> Iterator[None]:
    """Among many files, the user names no suffix. Say what picks it."""
    try:
        yield
    except FormatError as error:
        if file.alone:
            raise
        raise UserError(
            f"{error} For many files, the suffix follows {option('codec')}, or an {option('output')} such as "
            "out/%05d.png or out/%05d.exr."
        ) from None


def video_name(file: InputFile, suffix: str = ".mp4") -> str:
    """x.mp4 stays; x.mov becomes x.mov.mp4, since an x.mp4 may lie beside it.

    A still becomes a PNG, unless it is OpenEXR.
    """
    name = _source_name(file)
    if is_still(Path(name)) and not _is_animated(file.path):
        suffix = ".exr" if suffix_of(name) == ".exr" else ".png"
    return name if name.lower().endswith(suffix) else name + suffix


def _source_name(file: InputFile) -> str:
    """The name of a video, or of the one that a latent was made from."""
    return file.name.rpartition(".")[0] if file.name.lower().endswith(LATENT_SUFFIXES) else file.name


def _is_animated(path: FilePath) -> bool:
    """Whether an image, or the one that a latent was made from, has several frames."""
    if path.suffix.lower() not in LATENT_SUFFIXES:
        return is_animation(path)
    header = read_latent_header(on_disk(path))
    return header is not None and header.info.video.frames > 1
