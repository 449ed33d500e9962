"""The shapes of the videos that a job would run, so that its plan can be described without running it."""

from collections.abc import Callable

from sgm.data.sources.inputs import InputFile
from sgm.data.sources.options import ReadOptions
from sgm.data.tasks.decoding import decoded_spec, open_latent
from sgm.data.tasks.listing import list_latents, videos_to_read
from sgm.data.tasks.results import FileResults
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.io.files import PathLike

Shapes = FileResults[tuple[int, int, int]]
"""Each file's frames, height and width."""


def video_shapes(source: PathLike, read: ReadOptions, clip_frames: int | None = None) -> Shapes:
    """Of the videos as they are read, or of their clips of `clip_frames`."""

    def measure(file: InputFile) -> tuple[int, int, int]:
        with read.open(file) as reader:
            frames = clip_frames or reader.info.frames or sum(map(len, reader.pictures()))
            return frames, reader.info.height, reader.info.width

    return _measure_each(videos_to_read(source, read), measure)


def decoded_shapes(vae: Autoencoder, source: PathLike, axes: str | None = None) -> Shapes:
    """Of the videos that latents decode to. The model needs no weights."""

    def measure(file: InputFile) -> tuple[int, int, int]:
        video = decoded_spec(vae, open_latent(vae, file.path, axes))
        return video.frames, video.height, video.width

    return _measure_each(list_latents(source), measure)


def with_largest_frames(shapes: Shapes) -> InputFile:
    """The file that needs the most memory. Among frames of one area, it is the longest."""

    def size(file: InputFile) -> tuple[int, int]:
        frames, height, width = shapes.done[file]
        return height * width, frames

    return max(shapes.done, key=size)


def _measure_each(files: list[InputFile], measure: Callable[[InputFile], tuple[int, int, int]]) -> Shapes:
    shapes = Shapes({}, {})
    for file in files:
        try:
            shapes.done[file] = measure(file)
        except UserError as error:
            if file.alone:
                raise
            shapes.failed[file] = str(error)
    if not shapes.done:
        raise UserError(f"No file in {files[0].root} can be read. The first: {shapes.failed[files[0]]}")
    return shapes
