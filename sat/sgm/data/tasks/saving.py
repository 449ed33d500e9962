"""Writing a job's latents behind the model."""

from bisect import insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from sgm.data.latents.cache import Latents, is_complete
from sgm.data.latents.file import LatentInfo, LatentWriter, Recipe
from sgm.data.latents.folder import CachedLatent, LatentFolder
from sgm.data.latents.manifest import ManifestLog
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.cutting import Clip
from sgm.data.tasks.results import Tally
from sgm.errors import UserError
from sgm.io.transfers import download
from sgm.io.write_queue import WriteQueue

_TASKS_BEHIND = 8  # chunks or files that may wait to be written


class LatentSaver:
    """Writes latents in a thread, and reports each video once all its clips are written.

    Its methods queue their work, so only that thread touches its state.

    Args:
        axes: Their order in the files.
        stride: The frames from one clip's start to the next, if videos are cut up.
    """

    def __init__(
        self,
        folder: LatentFolder,
        recipe: Recipe,
        axes: str,
        stride: int | None,
        tally: Tally[list[CachedLatent]],
    ) -> None:
        self._folder = folder
        self._recipe = recipe
        self._axes = axes
        self._stride = stride
        self._tally = tally
        self._queue = WriteQueue("latent-writer", _TASKS_BEHIND)
        self._log = ManifestLog(folder.root) if folder.manifest else None
        self._writers: dict[Clip, LatentWriter | None] = {}  # of the batch in hand; None until a first chunk
        self._written: Latents = {}

    def without_kept(self, clips: Iterable[Clip], kept: Latents) -> Iterator[Clip]:
        """Yield the clips that have no latent yet. A job may have been killed in the middle of a video."""
        for clip in clips:
            if latent := next((each for each in kept[clip.file] if each.clip == clip.place), None):
                self._queue.submit(partial(self._attempt, clip, partial(self._count, clip.file, latent)))
            else:
                yield clip

    def begin(self, batch: list[Clip]) -> None:
        """Start on a batch, and drop what an earlier one left unsaved."""
        self._queue.submit(partial(self._replace_batch, batch))

    def append(self, values: Tensor) -> None:
        """Add the batch's next latent frames, `[B, C, t, h, w]` on any device."""
        arrived = download(values)

        def append_each() -> None:
            for clip, chunk in zip(self._writers, arrived()[0].split(1), strict=True):
                self._attempt(clip, partial(self._append, clip, chunk))

        self._queue.submit(append_each)

    def save(self) -> None:
        """Write the batch's files."""

        def save_each() -> None:
            for clip in self._writers:
                clip.close()
                self._attempt(clip, partial(self._save, clip))

        self._queue.submit(save_each)

    def fail(self, file: InputFile, error: UserError) -> None:
        """Report that a video has failed."""
        self._queue.submit(partial(self._tally.fail, file, error))

    def wait(self) -> None:
        """Wait for all that is queued, and raise what the thread has raised."""
        self._queue.wait()

    def close(self) -> None:
        """Finish what is queued, so that an interrupted job keeps all that the model has done."""
        self._queue.close()
        self._replace_batch([])

    def _attempt(self, clip: Clip, task: Callable[[], None]) -> None:
        try:
            if not self._tally.has_failed(clip.file):
                task()
        except UserError as error:
            self._tally.fail(clip.file, error)

    def _replace_batch(self, batch: list[Clip]) -> None:
        for writer in filter(None, self._writers.values()):
            writer.close()
        self._writers = dict.fromkeys(batch)

    def _append(self, clip: Clip, chunk: Tensor) -> None:
        base = self._folder.paths[clip.file]
        writer = self._writers[clip] or LatentWriter(base.parent, base, self._folder.layout)
        self._writers[clip] = writer
        writer.append(chunk)

    def _save(self, clip: Clip) -> None:
        writer = self._writers[clip]
        assert writer is not None
        video = clip.spec()
        path = self._folder.path(clip.file, clip.place, video)
        source = replace(clip.source, folder=self._folder.source_digest)
        info = LatentInfo(
            source,
            self._recipe,
            video,
            clip.place,
            self._axes,
            conversions=clip.conversions,
        )
        writer.save(path, info)
        latent = CachedLatent(path, writer.shape, video, was_encoded=True, clip=clip.place)
        if self._log:
            self._log.append(self._folder.row(clip.file, latent))
        self._count(clip.file, latent)

    def _count(self, file: InputFile, latent: CachedLatent) -> None:
        latents = self._written.setdefault(file, [])
        insort(latents, latent, key=lambda each: each.clip.first_frame)
        if is_complete(latents, self._stride):
            self._tally.finish(file, self._written.pop(file))
