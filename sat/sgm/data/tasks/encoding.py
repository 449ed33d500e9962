"""Encoding a data set to latent files. Decoding runs ahead of the model, and writing behind it."""

from contextlib import closing
from dataclasses import KW_ONLY, asdict, dataclass
from functools import partial

from sgm.data.latents.cache import LatentCache, Latents, is_complete
from sgm.data.latents.file import Recipe
from sgm.data.latents.folder import CachedLatent, LatentFolder, base_name
from sgm.data.latents.formats import latent_format
from sgm.data.latents.manifest import Manifest, save_latent_manifest
from sgm.data.latents.names import name_privately
from sgm.data.latents.recipes import encoder_fingerprint, make_recipe, noise_seed, stored_values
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
from sgm.data.tasks.job import Job
from sgm.data.tasks.listing import videos_to_read
from sgm.data.tasks.outputs import name_outputs, output_path
from sgm.data.tasks.results import FileResults, Tally
from sgm.data.tasks.saving import LatentSaver
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.io.files import PathLike
from sgm.io.tensor_files import check_safetensors_path
from sgm.parallel.world import run_once

DEFAULT_BATCH = 4  # clips; the model runs fewer at a time if its memory budget requires


def encode_videos(
    vae: Autoencoder,
    source: PathLike,
    output: PathLike,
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
        >>> read = ReadOptions(buckets=[(16, 24), (24, 16)])
        >>> results = encode_videos(vae, "clips", "latents", read, clip_frames=5)
        >>> [latent.path.name for latent in results.done.values()]
        ['a.mp4.00000.safetensors', 'b.mp4.00000.safetensors']
    """
    job = EncodeJob(
        source,
        output,
        read,
        clip_frames=clip_frames,
        clip_stride=clip_stride,
        format=format,
        store=store,
        scaled=scaled,
        seed=seed,
        captions=captions,
        workers=workers,
        verify=verify,
        overwrite=overwrite,
        progress=progress,
    )
    with job.prepare():
        videos = job.run(vae, fingerprint)
    clips = {
        file.at(each.clip.first_frame): each for file, latents in videos.done.items() for each in latents
    }
    return FileResults(clips, videos.failed)


@dataclass(eq=False)
class EncodeJob(Job[list[CachedLatent]]):
    """The job of `encode_videos`, with the same arguments. A video's result is the list of its latents.

    Stale latents of the same sources are replaced without `overwrite`.

    Attributes:
        folder: Where the latents go, once it is prepared.
    """

    source: PathLike
    output: PathLike
    read: ReadOptions = AS_RECORDED
    _: KW_ONLY
    clip_frames: int | None = None
    clip_stride: int | None = None
    format: str = "halo"
    store: str | None = None
    scaled: bool | None = None
    seed: int = 0
    captions: bool = True
    workers: int = 4
    verify: bool = False

    def run(self, vae: Autoencoder, fingerprint: list[str] | None = None) -> FileResults[list[CachedLatent]]:
        self._fingerprint = fingerprint or run_once(lambda: encoder_fingerprint(vae))
        return super().run(vae)

    def _prepare(self) -> None:
        check_clip_options(self.clip_frames, self.clip_stride)
        self.folder = run_once(self._reserve)
        self.files = list(self.folder.paths)
        self._cache = LatentCache(self.folder, self.progress)
        run_once(self._refuse_losses)

    def _reserve(self) -> LatentFolder:
        layout = latent_format(self.format)
        cuts_clips = bool(self.clip_frames)
        names_clips = cuts_clips or layout.names_shape
        root = output_path(self.output)
        check_safetensors_path(root)
        files = name_privately(videos_to_read(self.source, self.read, self.captions))
        rename = partial(base_name, layout=layout, names_clips=names_clips)
        paths = name_outputs(files, self.output, rename, as_folder=names_clips)
        first = paths[files[0]]
        if not names_clips and first.suffix != layout.suffix:
            raise UserError(f"A latent is a safetensors file. End the name {first} in {layout.suffix}.")
        folder = LatentFolder(root, paths, layout, cuts_clips)
        # Any two jobs on a folder would both write its manifest, so that is the one lock they need.
        self._reservation.lock(folder.manifest or first)
        return folder

    def _refuse_losses(self) -> None:
        if unknown := self._cache.survey.unknown_files():
            self._reservation.refuse_inputs(unknown, self.files)
        if not self.overwrite:
            self._cache.survey.refuse_losses()

    def _resume(self) -> Latents:
        layout = self.folder.layout = self.folder.layout.for_model(self.vae)
        for file in self.files:
            layout.check_input(file.video_name)
        self._cutting = Cutting.of(
            self.read, self.clip_frames, self.clip_stride, self.vae.timeline, layout, self.channels
        )
        self._recipe = run_once(self._make_recipe)
        self._kept: Latents = {file: [] for file in self.files}  # which may be only some of a video's
        if not self.overwrite:
            self._kept = self._cache.up_to_date(self._recipe, self.read, self.verify)
        complete = {
            file: kept for file, kept in self._kept.items() if is_complete(kept, self._cutting.stride)
        }
        if len(complete) < len(self.files):
            run_once(lambda: self._save_manifest(FileResults(self._kept, {})))
            # Now, since after a kill no manifest would lead to the files that have just been renamed.
            run_once(lambda: self._cache.remove_superseded(complete))
        return complete

    def _process_share(self, files: list[InputFile], tally: Tally[list[CachedLatent]]) -> None:
        plan = self.vae.plan
        cut = partial(cut_video, read=self.read, cutting=self._cutting, progress=self.progress)
        axes = self.folder.layout.axes(self._recipe.kind, self.vae)
        with (
            closing(LatentSaver(self.folder, self._recipe, axes, self._cutting.stride, tally)) as saver,
            closing(decode_ahead(files, cut, self.workers, saver.fail)) as clips,
        ):
            missing = saver.without_kept(clips, self._kept)
            for batch in batch_clips(missing, (plan and plan.micro_batch) or DEFAULT_BATCH):
                self._encode_or_split(batch, saver)
            saver.wait()

    def _conclude(self, results: FileResults[list[CachedLatent]]) -> None:
        run_once(lambda: self._save_manifest(results))
        run_once(lambda: self._cache.remove_superseded(results.done))

    def _encode_or_split(self, batch: list[Clip], saver: LatentSaver) -> None:
        """A batch that fails is tried clip by clip, so that only the clips at fault fail."""

        def encode() -> None:
            if batch[0].is_spent:  # by a try that ran out of memory
                batch[0].close()
                batch[0] = next(cut_video(batch[0].file, self.read, self._cutting, self.progress))
            self._encode(batch, saver)

        try:
            self._within_memory(encode, batch[0].file)
        except UserError as error:
            reason = str(error)  # the traceback's frames hold tensors, so the next try is outside this block
        else:
            return
        if len(batch) == 1:
            batch[0].close()
            saver.fail(batch[0].file, UserError(reason))
        else:
            for clip in batch:
                self._encode_or_split([clip], saver)

    def _encode(self, batch: list[Clip], saver: LatentSaver) -> None:
        seeds = [noise_seed(self._recipe, clip.file.name, clip.place.first_frame) for clip in batch]
        start = 0
        saver.begin(batch)
        with self.replica.encode(batch_chunks(batch, self.vae.device)) as moments:
            for chunk in moments:
                saver.append(stored_values(self.vae, self._recipe, chunk, start, seeds))
                start += chunk.shape[2]
        saver.save()

    def _make_recipe(self) -> Recipe:
        return make_recipe(
            self.vae,
            self.read,
            self.folder.layout,
            clip_frames=self._cutting.frames,
            clip_stride=self._cutting.stride,
            store=self.store,
            scaled=self.scaled,
            seed=self.seed,
            fingerprint=self._fingerprint,
        )

    def _save_manifest(self, results: FileResults[list[CachedLatent]]) -> None:
        if self.folder.manifest is None:
            return
        manifest = Manifest(
            input_digest=self.folder.input_digest,
            recipe=asdict(self._recipe),
            gaussian=self.vae.samples_gaussian,
            latent_scale=self.vae.latent_scale.to_record(),
            time_factor=self.vae.time_factor,
            clip_and_tail=[self.vae.timeline.clip, self.vae.timeline.tail],
            latents=[
                self.folder.row(file, each) for file, latents in results.done.items() for each in latents
            ],
            failed=results.failure_records(),
        )
        save_latent_manifest(self.folder.root, manifest)
