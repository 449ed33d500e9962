"""Scoring a model's reconstructions of video files, or ready-made ones from any other codec."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import torch

from sgm.data.latents.names import private_name
from sgm.data.sources.inputs import InputFile
from sgm.data.sources.options import AS_RECORDED, ReadOptions
from sgm.data.tasks.bars import frame_bar
from sgm.data.tasks.job import video_channels
from sgm.data.tasks.journaled import JournaledJob, reading_settings
from sgm.data.tasks.listing import videos_to_read
from sgm.data.tasks.results import FileResults
from sgm.data.video.alpha import RGB, check_channels, composite
from sgm.data.video.reader import VideoReader
from sgm.data.video.spans import WHOLE
from sgm.errors import UserError, option
from sgm.inference.autoencoder import Autoencoder
from sgm.io.archives import file_size
from sgm.io.digests import weights_digest
from sgm.io.files import PathLike, is_folder, user_path
from sgm.io.transfers import upload
from sgm.metrics.counterparts import Counterparts, find_counterparts
from sgm.metrics.frechet import FeatureExtractor
from sgm.metrics.latent_measures import ClipLatent, measure_latent
from sgm.metrics.reconstruction import ClipMeter, ImageDistance, LatentMeter
from sgm.metrics.round_trip import Pairs, round_trip
from sgm.metrics.scores import ClipScores, Evaluation
from sgm.metrics.strips import Strip
from sgm.metrics.timing import Stopwatch
from sgm.parallel.world import gather_from_all, map_on_ranks, run_once


def evaluate_videos(
    vae: Autoencoder,
    source: PathLike | list[InputFile],
    read: ReadOptions = AS_RECORDED,
    *,
    perceptual: ImageDistance | None = None,
    features: Sequence[FeatureExtractor] = (),
    strict: bool = False,
    latents: bool = False,
    timestep: float | None = None,
    journal: PathLike | None = None,
    progress: bool = False,
) -> Evaluation:
    """Score how well a model reconstructs videos from their noiseless latents. Every rank must call it.

    If its decoder upscales, the encoder sees the videos shrunk, and the result is scored at their own size.

    Args:
        source: A video, a folder, a list file, a manifest, shards, or what `sgm.data.list_videos` returned.
        perceptual: A distance between images, such as a `PerceptualDistance` on the model's device.
        features: The networks for Fréchet distances, such as `I3DFeatures`, on the model's device.
        strict: Leave out the clips that have fewer than `read.max_frames` frames.
        latents: Also take the `latent_measures`, for which the model runs about twice more.
        timestep: For a decoder that takes one, in place of its own.
        journal: A folder for this call alone, where scores wait so that it can go on after a kill.

    Returns:
        On every rank, each clip's PSNR, SSIM, flicker and perceptual distance, and their means.

    Example:
        >>> evaluation = evaluate_videos(vae, "clips", ReadOptions(size=16, max_frames=5), strict=True)
        >>> len(evaluation.done), list(evaluation.mean)
        (2, ['psnr', 'ssim', 'flicker'])
    """
    job = EvaluationJob(
        source, read, strict=strict, latents=latents, journal=journal, timestep=timestep, progress=progress
    )
    with job.prepare():
        return job.run(vae, perceptual, features)


def evaluate_reconstructions(
    folder: PathLike,
    source: PathLike | list[InputFile],
    read: ReadOptions = AS_RECORDED,
    *,
    device: torch.device | str = "cpu",
    perceptual: ImageDistance | None = None,
    features: Sequence[FeatureExtractor] = (),
    strict: bool = False,
    journal: PathLike | None = None,
    progress: bool = False,
    channels: int = RGB,
) -> Evaluation:
    """As `evaluate_videos`, for the videos that another codec has made. Every rank must call it.

    Args:
        folder: Holds each video's reconstruction under the same name, with any suffix, or as a folder of
            frames. For one video it may be the file itself. Both are read with the options `read`, and must
            then have the same size and length.
        device: Where the metrics are computed.
        channels: 4 scores alpha too, as a model with alpha is scored.
    """
    with EvaluationJob(source, read, strict=strict, journal=journal, progress=progress).prepare() as job:
        return job.run_on_reconstructions(folder, device, perceptual, features, channels)


@dataclass(eq=False)
class EvaluationJob(JournaledJob[ClipScores]):
    """The job of `evaluate_videos` and `evaluate_reconstructions`, with the same arguments.

    Once it is prepared, it scores any number of models and codecs in turn.

    Attributes:
        inputs: All the videos of `source`. `files` loses those that `strict` leaves out.
    """

    source: PathLike | list[InputFile]
    read: ReadOptions = AS_RECORDED
    _: KW_ONLY
    strict: bool = False
    latents: bool = False
    journal: PathLike | None = None

    _runs_once = False

    def run(
        self,
        vae: Autoencoder,
        perceptual: ImageDistance | None = None,
        features: Sequence[FeatureExtractor] = (),
    ) -> Evaluation:
        self._begin(vae.device, perceptual, features, video_channels(vae), counterparts=None)
        return self._evaluation(super().run(vae))

    def run_on_reconstructions(
        self,
        folder: PathLike,
        device: torch.device | str = "cpu",
        perceptual: ImageDistance | None = None,
        features: Sequence[FeatureExtractor] = (),
        channels: int = RGB,
    ) -> Evaluation:
        """As `run`, for the videos that another codec has made."""
        check_channels(channels)
        counterparts = find_counterparts(user_path(folder), self.inputs)
        self._begin(torch.device(device), perceptual, features, channels, counterparts)
        return self._evaluation(self._run(None))

    def _prepare(self) -> None:
        source = self.source
        self.inputs = (
            source if isinstance(source, list) else run_once(lambda: videos_to_read(source, self.read))
        )
        self.files = self.inputs
        self._too_short: dict[InputFile, str] = {}
        self._keep_journal_in(self.journal)

    def _begin(
        self,
        device: torch.device,
        perceptual: ImageDistance | None,
        features: Sequence[FeatureExtractor],
        channels: int,
        counterparts: Counterparts | None,
    ) -> None:
        self._channels = channels
        self._device = device
        self._perceptual = perceptual
        self._features = features
        self._counterparts = counterparts
        if self.strict and not self._has_run:  # not in `prepare`, since it reads every video
            self._too_short = _find_too_short(self.inputs, self.read, self.progress)
        self.files = [file for file in self.inputs if file not in self._too_short]
        self._places = {file: place for place, file in enumerate(self.files)}
        self._strip: Strip | None = None  # of this rank's earliest clip so far
        self._strip_place = len(self.files)

    def _settings(self) -> object:
        networks = [
            _describe(network) for network in (self._perceptual, *self._features) if network is not None
        ]
        ranks = self.replica.grid.size if self._replica else None  # like the device, they decide the speed
        return [reading_settings(self.read), networks, self._device.type, ranks, self._channels, self.latents]

    def _sources(self, file: InputFile) -> list[InputFile]:
        return [file, self._counterparts(file)] if self._counterparts else [file]

    def _resume(self) -> dict[InputFile, ClipScores]:
        """The earliest clip is scored again for its strip, which is too large for the journal."""
        return dict(itertools.islice(super()._resume().items(), 1, None))

    def _process(self, file: InputFile) -> ClipScores:
        receipt = self._receipt(file)
        scores = (
            self._score_codec(file, self._counterparts(file))
            if self._counterparts
            else self._score_model(file)
        )
        self._record(receipt, scores)
        return scores

    def _score_model(self, file: InputFile) -> ClipScores:
        latents = LatentMeter()
        model = Stopwatch(self._device)
        reading = Stopwatch(self._device)
        with (
            self.read.open(file, self._channels) as reader,
            round_trip(self.replica, reading.each(reader.chunks()), latents.update, same_size=True) as pairs,
        ):
            scores = self._score(file, model.each(pairs), reader.info.frames)
        if self.latents:
            open_video = partial(self.read.open, file, self._channels)
            measures = measure_latent(self.replica, open_video, scores.scores["psnr"])
            scores = scores._replace(latent_measures=measures)
        # The model pulls its frames, so the wait for them is within its time.
        return scores._replace(latents=latents, seconds=model.seconds - reading.seconds)

    def _score_codec(self, file: InputFile, other: InputFile) -> ClipScores:
        with self.read.open(file, self._channels) as original, self.read.open(other, self._channels) as made:
            scores = self._score(file, _paired(original, made, self._device), original.info.frames)
        return scores._replace(file_bytes=_size_if_whole(other, scores.pixels))

    def _score(self, file: InputFile, pairs: Pairs, expected_frames: int | None) -> ClipScores:
        meter = ClipMeter(self._perceptual)
        pixels = 0
        strip = Strip(private_name(file)) if self._places[file] < self._strip_place else None
        prepared: list[tuple[list, list]] = [([], []) for _ in self._features]
        with frame_bar(file, expected_frames, self.progress) as bar:
            for original, result in pairs:
                if not result.isfinite().all():
                    raise UserError(
                        f"The reconstruction of {file.path} holds non-finite values (NaN or infinity). "
                        "Check the weights; if float16 overflowed, use bfloat16 or float32."
                    )
                for extractor, (of_original, of_result) in zip(self._features, prepared, strict=True):
                    of_original.append(extractor.prepare(composite(original), meter.frames))
                    of_result.append(extractor.prepare(composite(result.clamp(-1, 1)), meter.frames))
                if strip:
                    strip.update(original, result)
                meter.update(original, result)
                pixels += original[0].numel()
                bar.update(original.shape[1])
        features = {
            extractor.name: (extractor.finish(a).cpu(), extractor.finish(b).cpu())
            for extractor, (a, b) in zip(self._features, prepared, strict=True)
        }
        if strip:
            self._strip = strip
            self._strip_place = self._places[file]
        return ClipScores(
            meter.frames, meter.result(), LatentMeter(), pixels, features, channels=self._channels
        )

    def _evaluation(self, results: FileResults[ClipScores]) -> Evaluation:
        _, strip = min(gather_from_all((self._strip_place, self._strip)), key=lambda each: each[0])
        return Evaluation(results.done, results.failed, self._too_short, strip)

    def _pack(self, result: ClipScores) -> dict[str, Any]:
        measures = tuple(result.latent_measures or ())
        return result._asdict() | {"latents": result.latents.state_dict(), "latent_measures": measures}

    def _unpack(self, file: InputFile, packed: dict[str, Any]) -> ClipScores:
        measures = packed["latent_measures"]
        return ClipScores(**packed)._replace(
            latents=LatentMeter.from_state_dict(packed["latents"]),
            latent_measures=ClipLatent(*measures) if measures else None,
        )


def _describe(network: object) -> list[str]:
    """What tells one learnt distance from another."""
    if not isinstance(network, torch.nn.Module):
        raise UserError(
            f"A journal cannot tell {network!r} from another distance. Make it a `torch.nn.Module`, or leave "
            f"out {option('journal')}."
        )
    return [repr(network), weights_digest(network.state_dict())]


def _find_too_short(files: list[InputFile], read: ReadOptions, progress: bool) -> dict[InputFile, str]:
    if (needed := read.max_frames) is None:
        raise UserError(
            f"{option('strict', True)} leaves out the clips that are shorter than {option('max_frames')}. "
            "Set that too."
        )

    def count(file: InputFile) -> int:
        try:
            with read.open(file) as reader:  # a header's count may be wrong
                return sum(map(len, reader.pictures()))
        except UserError:  # scoring it reports why
            return needed

    counts = zip(files, map_on_ranks(count, files, "Counting frames", progress), strict=True)
    return {file: f"too short: {frames} of {needed} frames" for file, frames in counts if frames < needed}


def _paired(original: VideoReader, made: VideoReader, device: torch.device) -> Pairs:
    if len({(reader.info.height, reader.info.width) for reader in (original, made)}) > 1:
        raise UserError(
            f"{made.path} is {made.info.height}x{made.info.width}, and its original is "
            f"{original.info.height}x{original.info.width}. Pass the {option('size')} that it was made at."
        )
    for a, b in itertools.zip_longest(original.chunks(), made.chunks()):
        if a is None or b is None or a.shape != b.shape:
            is_longer = len(made.timestamps) > len(original.timestamps)
            raise UserError(
                f"{made.path} has {'more' if is_longer else 'fewer'} frames than its original. "
                f"Pass the {option('max_frames')} and {option('fps')} that it was made with."
            )
        yield upload(a, device), upload(b, device)


def _size_if_whole(file: InputFile, pixels: int) -> int | None:
    """The file's size in bytes, if its header says that it holds just the pixels that were compared."""
    with AS_RECORDED.open(replace(file, span=WHOLE)) as reader:
        is_whole = (reader.info.frames or 0) * reader.info.height * reader.info.width == pixels
    return file_size(file.path) if is_whole and not is_folder(file.path) else None
