"""Encoding a data set to latent files. Decoding runs ahead of the model, and writing behind it."""

from bisect import insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial

from torch import Tensor

from sgm.data.latents.cache import LatentCache, Latents, is_complete, reserve_latents
from sgm.data.latents.file import LatentInfo, LatentWriter, Recipe
from sgm.data.latents.manifest import Manifest, ManifestLog, save_latent_manifest
from sgm.data.latents.recipes import make_recipe, noise_seed, stored_values
from sgm.data.latents.survey import CachedLatent, input_digest
from sgm.data.sources.inputs import InputFile
from sgm.data.sources.options import AS_RECORDED, ReadOptions
from sgm.data.tasks.cutting import (
    Clip,
    Cutting,
    batch_chunks,
    batch_clips,
    check_clip_options,
    cut_video,
    decode_ahead,
)
from sgm.data.tasks.sharing import (
    FileResults,
    Outcomes,
    map_shares,
    out_of_memory_as_user_error,
    require_same_model,
)
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.replica import Replica
from sgm.io.files import PathLike
from sgm.io.transfers import download
from sgm.io.write_queue import WriteQueue
from sgm.parallel.world import run_once

DEFAULT_BATCH = 4  # clips; the model runs fewer at a time if its memory budget requires

_TASKS_BEHIND = 8  # chunks or files that may wait to be written


def encode_videos(
    vae: Autoencoder,
    source: PathLike,
    output: PathLike | LatentCache,
    read: ReadOptions = AS_RECORDED,
    *,
    clip_frames: int | None = None,
    clip_stride: int | None = None,
    format: str = "halo",
    store: str | None = None,
    scaled: bool | None = None,
    seed: int = 0,
    captions: bool = True,
    workers: int = 4,
    verify: bool = False,
    overwrite: bool = False,
    fingerprint: list[str] | None = None,
    progress: bool = False,
) -> FileResults[CachedLatent]:
    """Encode the videos whose latent files are missing or stale. Every rank must call it.

    Args:
        source: A video, a folder, a list file, a manifest or shards. See `find_videos`.
        output: A file for one latent; otherwise a folder, which also gets a manifest.json.
        clip_frames: Encode every whole clip of this length, trimmed to one that the model takes.
        clip_stride: The frames from one clip's start to the next. The default is their length.
        format: "halo", "musubi" or "comfyui".
        store: "moments" for the mean and log-variance, `[1, 2C, t, h, w]`; "sample", `[1, C, t, h, w]`;
            or "tokens", `[1, t, h, w]`. The other formats hold the "mean", or a sample.
        scaled: Apply the model's latent scale. By default only where the format requires it.
        seed: With each clip's name, it fixes the noise of a sample.
        captions: Put the videos' captions in the manifest.
        workers: The threads that decode ahead, each in another video.
        verify: Also read the latents that look up to date, and encode the damaged ones again.
        overwrite: Encode everything anew, and replace whatever is in the way.
        fingerprint: The encoder's, if it was taken before the model was cast to half precision.

    Returns:
        On every rank, each clip's latent, and the reason for each video that failed. The keys of one
        video's clips differ in `first_frame`.

    Example:
        >>> read = ReadOptions(buckets=[(480, 832), (832, 480)], fps=16)
        >>> results = encode_videos(vae, "clips.csv", "latents", read, clip_frames=49)
        >>> [latent.path for latent in results.done.values()]
    """
    require_same_model(vae)  # before the manifest changes
    check_clip_options(clip_frames, clip_stride)
    files = partial(read.list_videos, source, captions)
    with reserve_latents(files, output, overwrite, (), format, bool(clip_frames), progress) as reserved:
        cache = replace(reserved, layout=reserved.layout.for_model(vae))
        for file in cache.found:
            cache.layout.check_input(file.video_name)
        cutting = Cutting.of(read, clip_frames, clip_stride, vae.time_factor, cache.layout)
        recipe = run_once(
            lambda: make_recipe(vae, read, cutting, cache.layout, store, scaled, seed, fingerprint)
        )
        kept = cache.up_to_date(recipe, read, verify, progress)
        complete = {file: latents for file, latents in kept.items() if is_complete(latents, cutting.stride)}
        stale = [file for file in kept if file.problem or file not in complete]
        results = FileResults[list[CachedLatent]]({}, {})
        if stale:
            run_once(lambda: _save_manifest(vae, cache, recipe, kept, results))
            # Now, since after a kill no manifest would lead to the files that have just been renamed.
            run_once(lambda: cache.remove_superseded(complete))
            job = _Job(cache, recipe, read, cutting, kept, workers, progress)
            results = map_shares(vae, stale, partial(_encode_share, job), progress)
            kept = {file: results.done.get(file, kept[file]) for file in kept if file not in results.failed}
        run_once(lambda: _save_manifest(vae, cache, recipe, kept, results))
        run_once(lambda: cache.remove_superseded(kept))
    done = {file.at(each.clip.first_frame): each for file, latents in kept.items() for each in latents}
    return FileResults(done, results.failed)


def _save_manifest(
    vae: Autoencoder, cache: LatentCache, recipe: Recipe, latents: Latents, results: FileResults
) -> None:
    if path := cache.manifest:
        rows = [cache.row(file, latent) for file, of_file in latents.items() for latent in of_file]
        manifest = Manifest(
            input_digest=input_digest(cache.outputs),
            recipe=asdict(recipe),
            gaussian=vae.samples_gaussian,
            latent_scale=vae.latent_scale.to_record(),
            time_factor=vae.time_factor,
            latents=rows,
            failed=results.failure_records(),
        )
        save_latent_manifest(path.parent, manifest)


@dataclass(frozen=True)
class _Job:
    cache: LatentCache
    recipe: Recipe
    read: ReadOptions
    cutting: Cutting
    kept: Latents  # those that are up to date, which may be some of a video's
    workers: int
    progress: bool


def _encode_share(job: _Job, replica: Replica, files: list[InputFile], outcomes: Outcomes) -> None:
    plan, cut = (
        replica.vae.plan,
        partial(cut_video, read=job.read, cutting=job.cutting, progress=job.progress),
    )
    with (
        closing(_Saver(job, replica.vae, outcomes)) as saver,
        closing(decode_ahead(files, cut, job.workers, saver.fail)) as clips,
    ):
        for batch in batch_clips(saver.without_kept(clips), (plan and plan.micro_batch) or DEFAULT_BATCH):
            _encode_or_split(job.recipe, replica, batch, saver)
        saver.wait()


def _encode_or_split(recipe: Recipe, replica: Replica, batch: list[Clip], saver: "_Saver") -> None:
    """A batch that fails is tried clip by clip, so that only the clips at fault fail."""
    try:
        with out_of_memory_as_user_error(replica, batch[0].file):
            _encode(recipe, replica, batch, saver)
    except UserError as error:
        reason = str(error)  # the traceback's frames hold tensors, so the next try is outside this block
    else:
        return
    if len(batch) == 1:
        batch[0].close()
        saver.fail(batch[0].file, UserError(reason))
    else:
        for clip in batch:
            _encode_or_split(recipe, replica, [clip], saver)


def _encode(recipe: Recipe, replica: Replica, batch: list[Clip], saver: "_Saver") -> None:
    vae, start = replica.vae, 0
    seeds = [noise_seed(recipe, clip.file.name, clip.place.first_frame) for clip in batch]
    saver.begin(batch)
    with replica.encode(batch_chunks(batch, vae.device)) as moments:
        for chunk in moments:
            saver.append(stored_values(vae, recipe, chunk, start, seeds))
            start += chunk.shape[2]
    saver.save()


class _Saver:
    """Writes latents in a thread, and reports each video once all its clips are written.

    Its methods queue their work, so only that thread touches its state.
    """

    def __init__(self, job: _Job, vae: Autoencoder, outcomes: Outcomes[list[CachedLatent]]) -> None:
        self._job, self._vae, self._outcomes = job, vae, outcomes
        self._queue = WriteQueue("latent-writer", _TASKS_BEHIND)
        self._log = ManifestLog(job.cache.manifest.parent) if job.cache.manifest else None
        self._writers: dict[Clip, LatentWriter | None] = {}  # of the batch in hand; None until a first chunk
        self._written: Latents = {}

    def without_kept(self, clips: Iterable[Clip]) -> Iterator[Clip]:
        """Yield the clips that have no latent yet. A job may have been killed in the middle of a video."""
        for clip in clips:
            if latent := next((each for each in self._job.kept[clip.file] if each.clip == clip.place), None):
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
        self._queue.submit(partial(self._outcomes.fail, file, error))

    def wait(self) -> None:
        """Wait for all that is queued, and raise what the thread has raised."""
        self._queue.wait()

    def close(self) -> None:
        """Finish what is queued, so that an interrupted job keeps all that the model has done."""
        self._queue.close()
        self._replace_batch([])

    def _attempt(self, clip: Clip, task: Callable[[], None]) -> None:
        try:
            if not self._outcomes.has_failed(clip.file):
                task()
        except UserError as error:
            self._outcomes.fail(clip.file, error)

    def _replace_batch(self, batch: list[Clip]) -> None:
        for writer in filter(None, self._writers.values()):
            writer.close()
        self._writers = dict.fromkeys(batch)

    def _append(self, clip: Clip, chunk: Tensor) -> None:
        base, layout = self._job.cache.outputs.paths[clip.file], self._job.cache.layout
        writer = self._writers[clip] = self._writers[clip] or LatentWriter(base.parent, base, layout)
        writer.append(chunk)

    def _save(self, clip: Clip) -> None:
        cache, recipe, writer, video = self._job.cache, self._job.recipe, self._writers[clip], clip.spec()
        assert writer is not None
        path = cache.path(clip.file, clip.place, video)
        source = replace(clip.source, folder=cache.source_folder)
        axes = cache.layout.axes(recipe.kind, self._vae)
        writer.save(path, LatentInfo(source, recipe, video, clip.place, axes, conversions=clip.conversions))
        latent = CachedLatent(path, writer.shape, video, True, clip.place)
        if self._log:
            self._log.append(cache.row(clip.file, latent))
        self._count(clip.file, latent)

    def _count(self, file: InputFile, latent: CachedLatent) -> None:
        latents = self._written.setdefault(file, [])
        insort(latents, latent, key=lambda each: each.clip.first_frame)
        if is_complete(latents, self._job.cutting.stride):
            self._outcomes.finish(file, self._written.pop(file))
