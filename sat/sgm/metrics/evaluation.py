"""Scoring a model's reconstructions of video files, or ready-made ones from any other codec."""

import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch

from sgm.data.latents.names import private_name
from sgm.data.sources.inputs import InputFile
from sgm.data.sources.options import AS_RECORDED, ReadOptions
from sgm.data.tasks.outputs import video_name
from sgm.data.tasks.sharing import FileResults, deal_files, frame_bar, map_files, map_on_ranks
from sgm.data.video.discovery import MEDIA_SUFFIXES, suffix_of
from sgm.data.video.reader import VideoReader
from sgm.data.video.spans import WHOLE
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.replica import Replica
from sgm.io.archives import file_size
from sgm.io.files import PathLike, is_folder, user_path
from sgm.io.transfers import upload
from sgm.metrics.frechet import FeatureExtractor
from sgm.metrics.reconstruction import ClipMeter, ImageDistance, LatentMeter
from sgm.metrics.round_trip import Pairs, round_trip
from sgm.metrics.scores import ClipScores, Evaluation
from sgm.metrics.strips import Strip
from sgm.metrics.timing import Stopwatch
from sgm.parallel.distributed import world_rank, world_size
from sgm.parallel.world import gather_from_all, run_once


def evaluate_videos(
    vae: Autoencoder,
    source: PathLike | list[InputFile],
    read: ReadOptions = AS_RECORDED,
    *,
    perceptual: ImageDistance | None = None,
    features: Sequence[FeatureExtractor] = (),
    strict: bool = False,
    timestep: float | None = None,
    progress: bool = False,
) -> Evaluation:
    """Score how well a model reconstructs videos from their noiseless latents. Every rank must call it.

    Args:
        source: A video, a folder, a list file, a manifest, shards, or what `sgm.data.list_videos` returned.
        perceptual: A distance between images, such as a `PerceptualDistance` on the model's device.
        features: The networks for Fréchet distances, such as `I3DFeatures`, on the model's device.
        strict: Leave out the clips that have fewer than `read.max_frames` frames.
        timestep: For a decoder that takes one, in place of its own.

    Returns:
        On every rank, each clip's PSNR, SSIM, flicker and perceptual distance, and their means.

    Example:
        >>> evaluation = evaluate_videos(vae, "clips", ReadOptions(size=256, max_frames=17), strict=True)
        >>> evaluation.mean["psnr"], evaluation.intervals["psnr"]
    """
    scorer = _Scorer(source, read, perceptual, features, strict, progress)

    def score(replica: Replica, file: InputFile) -> ClipScores:
        latents, model, reading = LatentMeter(), Stopwatch(vae.device), Stopwatch(vae.device)
        with (
            read.open(file) as reader,
            round_trip(replica, reading.each(reader.chunks()), latents.update) as pairs,
        ):
            scores = scorer.score(file, model.each(pairs), reader.info.frames)
        # The model pulls its frames, so the wait for them is within its time.
        return scores._replace(latents=latents, seconds=model.seconds - reading.seconds)

    return scorer.evaluation(map_files(vae, scorer.files, score, progress, timestep))


@torch.no_grad()
def evaluate_reconstructions(
    folder: PathLike,
    source: PathLike | list[InputFile],
    read: ReadOptions = AS_RECORDED,
    *,
    device: torch.device | str = "cpu",
    perceptual: ImageDistance | None = None,
    features: Sequence[FeatureExtractor] = (),
    strict: bool = False,
    progress: bool = False,
) -> Evaluation:
    """As `evaluate_videos`, for the videos that another codec has made. Every rank must call it.

    Args:
        folder: Holds each video's reconstruction under the same name, with any suffix, or as a folder of
            frames. For one video it may be the file itself. Both are read with the options `read`, and must
            then have the same size and length.
        device: Where the metrics are computed.
    """
    root, place = user_path(folder), torch.device(device)
    scorer = _Scorer(source, read, perceptual, features, strict, progress)
    is_one_file = any(file.alone for file in scorer.files) and root.suffix.lower() in MEDIA_SUFFIXES
    if not (is_one_file or run_once(lambda: is_folder(root))):
        raise UserError(f"{root} is not a folder. Name the folder that holds the reconstructed videos.")

    counterparts = run_once(lambda: _Counterparts.best(root, scorer.inputs))

    def score(file: InputFile) -> ClipScores:
        other = replace(file, path=root) if is_one_file else counterparts.find(file)
        with read.open(file) as original, read.open(other) as made:
            scores = scorer.score(file, _paired(original, made, place), original.info.frames)
        return scores._replace(file_bytes=_size_if_whole(other, scores.pixels))

    mine, outcomes = deal_files(scorer.files, world_rank(), world_size(), progress)
    for file in mine:
        outcomes.attempt(file, score)
    return scorer.evaluation(outcomes.gather(scorer.files))


class _Scorer:
    """Chooses the clips, scores one rank's, and joins the ranks' results."""

    def __init__(
        self,
        source: PathLike | list[InputFile],
        read: ReadOptions,
        perceptual: ImageDistance | None,
        features: Sequence[FeatureExtractor],
        strict: bool,
        progress: bool,
    ) -> None:
        self.inputs = files = (
            source if isinstance(source, list) else run_once(lambda: read.list_videos(source))
        )
        self._too_short = _find_too_short(files, read, progress) if strict else {}
        self.files = [file for file in files if file not in self._too_short]
        self._perceptual, self._features, self._progress = perceptual, features, progress
        self._places = {file: place for place, file in enumerate(self.files)}
        self._strip: tuple[int, Strip | None] = len(files), None  # of the earliest clip so far, and its place

    def score(self, file: InputFile, pairs: Pairs, expected_frames: int | None) -> ClipScores:
        meter, pixels = ClipMeter(self._perceptual), 0
        strip = Strip(file.name) if self._places[file] < self._strip[0] else None
        prepared: list[tuple[list, list]] = [([], []) for _ in self._features]
        with frame_bar(file, expected_frames, self._progress) as bar:
            for original, result in pairs:
                if not result.isfinite().all():
                    raise UserError(
                        f"The reconstruction of {file.path} holds non-finite values (NaN or infinity). "
                        "Check the weights; if float16 overflowed, use bfloat16 or float32."
                    )
                for extractor, (of_original, of_result) in zip(self._features, prepared, strict=True):
                    of_original.append(extractor.prepare(original, meter.frames))
                    of_result.append(extractor.prepare(result.clamp(-1, 1), meter.frames))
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
            self._strip = self._places[file], strip
        return ClipScores(meter.frames, meter.result(), LatentMeter(), pixels, features)

    def evaluation(self, results: FileResults[ClipScores]) -> Evaluation:
        _, strip = min(gather_from_all(self._strip), key=lambda each: each[0])
        return Evaluation(results.done, results.failed, self._too_short, strip)


def _find_too_short(files: list[InputFile], read: ReadOptions, progress: bool) -> dict[InputFile, str]:
    if (needed := read.max_frames) is None:
        raise UserError("strict leaves out the clips that are shorter than read.max_frames. Set that too.")

    def count(file: InputFile) -> int:
        try:
            with read.open(file) as reader:  # a header's count may be wrong
                return sum(map(len, reader.pictures()))
        except UserError:  # scoring it reports why
            return needed

    counts = zip(files, map_on_ranks(count, files, "Counting frames", progress), strict=True)
    return {file: f"too short: {frames} of {needed} frames" for file, frames in counts if frames < needed}


class _Counterparts:
    """Finds the inputs' reconstructions in a folder. No file stands for two videos."""

    def __init__(self, folder: Path, names: dict[InputFile, str]) -> None:
        self._folder = folder
        self._named = {file: replace(file, name=name) for file, name in names.items()}
        self._names = {file.video_name for file in self._named.values()}
        self._by_stem: dict[str, set[str]] = defaultdict(set)
        for name in self._names:
            self._by_stem[_stem(name)].add(name)

    @classmethod
    def best(cls, folder: Path, inputs: list[InputFile]) -> Self:
        """By the inputs' names or by their latents', whichever finds more.

        The two differ where a list leads out of its folder. A mixture could give one file to two videos.
        """
        plain, private = {file: file.name for file in inputs}, {file: private_name(file) for file in inputs}
        if plain == private:
            return cls(folder, plain)
        return max(cls(folder, plain), cls(folder, private), key=cls._count)

    def _count(self) -> int:
        found = []
        for file in self._named:
            with suppress(UserError):
                found.append(self.find(file))
        return len(found)

    def find(self, file: InputFile) -> InputFile:
        """The one for `file`: as `reconstruct` names it, of the same name, or with another suffix."""
        file = self._named[file]
        whole, stem = file.video_name, _stem(file.video_name)
        rivals = (self._by_stem[stem] | (self._names & {stem})) - {whole}
        renamed = [] if rivals else [stem + suffix for suffix in ("", *sorted(MEDIA_SUFFIXES))]
        for names, span in (([video_name(file)], WHOLE), ([whole], file.span), (renamed, file.span)):
            free = (self._folder / name for name in names if name == whole or name not in self._names)
            found = list(filter(os.path.lexists, free))
            if len(found) > 1:
                raise UserError(f"{found[0]} and {found[1]} could each be made from {file.name}. Remove one.")
            if found:
                return replace(file, path=found[0], span=span)
        if rivals:
            raise UserError(
                f"{self._folder} has no {whole}, and a file with another suffix could be from {min(rivals)}. "
                f"Name this one's reconstruction {video_name(file)}."
            )
        raise UserError(f"{self._folder} has no {whole}, with that suffix or another.")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if suffix_of(name) in MEDIA_SUFFIXES else name


def _paired(original: VideoReader, made: VideoReader, device: torch.device) -> Pairs:
    if len({(reader.info.height, reader.info.width) for reader in (original, made)}) > 1:
        raise UserError(
            f"{made.path} is {made.info.height}x{made.info.width}, and its original is "
            f"{original.info.height}x{original.info.width}. Pass the --size that it was made at."
        )
    for a, b in itertools.zip_longest(original.chunks(), made.chunks()):
        if a is None or b is None or a.shape != b.shape:
            is_longer = len(made.timestamps) > len(original.timestamps)
            raise UserError(
                f"{made.path} has {'more' if is_longer else 'fewer'} frames than its original. "
                "Pass the --frames and --fps that it was made with."
            )
        yield upload(a, device), upload(b, device)


def _size_if_whole(file: InputFile, pixels: int) -> int | None:
    """The file's size in bytes, if its header says that it holds just the pixels that were compared."""
    with AS_RECORDED.open(replace(file, span=WHOLE)) as reader:
        is_whole = (reader.info.frames or 0) * reader.info.height * reader.info.width == pixels
    return file_size(file.path) if is_whole and not is_folder(file.path) else None
