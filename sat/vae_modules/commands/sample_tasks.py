"""The tasks of `sample_video.py`. Each prepares its job, loads the model, runs the job and prints."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch

from sgm.data import DecodeJob, EncodeJob, FileResults, GenerateJob, ReadOptions
from sgm.data.latents.folder import CachedLatent
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.decoding import DecodedVideo
from sgm.data.tasks.shapes import Shapes, decoded_shapes, video_shapes, with_largest_frames
from sgm.data.video.frames import check_frame_size
from sgm.errors import UserError
from sgm.io.files import user_path
from sgm.metrics import Comparison, ComparisonJob, ReconstructJob
from sgm.parallel import Plan, start_distributed
from sgm.parallel.agreement import check_job_agreement
from sgm.parallel.world import run_once
from sgm.volumes.boxes import ceil_div
from vae_modules.commands.sample_args import SampleArgs, as_flag
from vae_modules.commands.sample_models import NamedModels
from vae_modules.jobs import ExportJob
from vae_modules.settings import Settings

logger = logging.getLogger(__name__)

# These may differ between machines. The weights that they load are compared instead.
_LOCAL_ARGS = (
    "load",
    "variant",
    "revision",
    "subfolder",
    "device",
    "read_timeout",
    "workers",
    "perceptual_weights",
    "frechet_weights",
    "i3d",
)
_FORMAT_ARGS = ("lossless", "bit_depth", "codec")
# What each task asks of the model.
_MODEL_CALLS: dict[str, Literal["encode", "decode", "reconstruct"]] = {
    "reconstruct": "reconstruct",
    "evaluate": "reconstruct",
    "encode": "encode",
    "decode": "decode",
    "generate": "decode",
}


class SampleCommand:
    """One run of `sample_video.py`. Each task is the method of its name.

    Args:
        typed: The keys of `args` that the command line sets.
    """

    def __init__(
        self, settings: Settings[SampleArgs], config_files: Sequence[str], typed: Collection[str]
    ) -> None:
        self.args = args = settings.args
        self.config_files = config_files
        self.read = ReadOptions(
            size=args.frame_size,
            fps=args.fps,
            max_frames=args.frames,
            frame_folders=args.frame_folders,
            timeout=args.read_timeout,
            buckets=args.bucket_sizes,
            path_column=args.path_column,
            caption_column=args.caption_column,
            color=args.color or "sdr",
        )
        self.models = NamedModels(settings)
        self.models.refuse_missing_weights(typed)

    def run(self) -> None:
        """Join the other ranks and run the task, or only describe it under `--dry-run`."""
        models = self.models
        if self.args.dry_run:
            return self._dry_run()
        if models.device.type == "cuda" and not torch.cuda.is_available():
            raise UserError("--device cuda finds no CUDA device. Check the driver, or pass --device cpu.")
        start_distributed()  # makes this rank's GPU the current one
        flags = {as_flag(name): value for name, value in asdict(self.args).items() if name not in _LOCAL_ARGS}
        check_job_agreement(flags | {"the number of --load": len(models.sources)}, models.plan, models.device)
        getattr(self, self.args.task)()

    def reconstruct(self) -> None:
        options = self._options("side_by_side", *_FORMAT_ARGS, "timestep")
        job = ReconstructJob(self.args.require("input"), self.args.require("output"), self.read, **options)
        with job.prepare(self._protected()):
            results = job.run(self.models.load_to_run())
        videos = results.done.values()
        _print(*(f"Wrote {video.path}: PSNR {video.psnr:.2f} dB" for video in videos))
        if len(videos) > 1:
            _print(f"Mean PSNR of {len(videos)}: {fmean(video.psnr for video in videos):.2f} dB")
        self._report_failures(results)

    def encode(self) -> None:
        options = self._options(
            "clip_frames", "clip_stride", "format", "store", "scaled", "seed", "captions", "workers", "verify"
        )
        job = EncodeJob(self.args.require("input"), self.args.require("output"), self.read, **options)
        with job.prepare(self._protected()):
            vae, fingerprint = self.models.load_for_latents()
            results = job.run(vae, fingerprint)
        latents = [latent for of_video in results.done.values() for latent in of_video]
        if manifest := job.folder.manifest:
            encoded = len([latent for latent in latents if latent.was_encoded])
            _print(f"Encoded {encoded}, {len(latents) - encoded} up to date, {len(results.failed)} failed.")
            _print(f"The manifest is {manifest}")
        else:
            (latent,) = latents
            _print(_wrote(latent) if latent.was_encoded else f"{latent.path} is up to date.")
        self._report_failures(results)

    def decode(self) -> None:
        options = self._options("axes", "scaled", "fps", "color", *_FORMAT_ARGS, "timestep")
        job = DecodeJob(self.args.require("input"), self.args.require("output"), **options)
        with job.prepare(self._protected()):
            vae, fingerprint = self.models.load_for_latents()
            results = job.run(vae, fingerprint)
        _print(*map(_wrote, results.done.values()))
        self._report_failures(results)

    def generate(self) -> None:
        options = self._options("fps", "seed", "color", *_FORMAT_ARGS, "timestep")
        job = GenerateJob(self.args.require("output"), self.args.stated_shape, **options)
        with job.prepare(self._protected()):
            results = job.run(self.models.load_to_run())
        _print(*map(_wrote, results.done.values()))

    def evaluate(self) -> None:
        models = self.models
        job = ComparisonJob(
            self.args.require("input"),
            self.read,
            models=models.sources,
            reconstructions=self.args.all_of("reconstructions"),
            output=self.args.output or None,
            **self._options("strict", "latents", "strips", "timestep"),
        )
        if not (job.models or job.reconstructions):
            self.args.require("load")
        with job.prepare(self._protected()):
            for source in models.sources[1:]:  # so that a mistake shows before the first model has run
                models.load(device="meta", plan=Plan(), source=source)
            perceptual = models.load_perceptual()
            features = models.load_features()
            comparison = job.compare(models.load_to_run, models.device, perceptual, features)
            self._publish(job, comparison)
        rows = comparison.rows
        self._report_failures_of_rows({name: row.failed for name, row in rows.items()}, len(job.inputs))
        if not all(row.done for row in rows.values()):
            raise UserError(
                "No clip is left to score in every row, so there is no table. See the list above."
            )
        if any(len(row.distances) < len(features) for row in rows.values()):
            raise UserError(
                "The table lacks a Frechet distance: --i3d needs two clips of 10 frames or more, and "
                "--frechet two frames. Give more or longer clips, or leave that flag out."
            )

    def export(self) -> None:
        job = ExportJob(self.args.require("output"), **self._options())
        with job.prepare(self._protected()):
            (path,) = job.run(self.models.load(device="cpu", plan=Plan())).done.values()
        _print(f"Wrote {path}")

    def _dry_run(self) -> None:
        """Print the plan and its estimated peak. This needs neither the weights nor the plan's ranks."""
        args = self.args
        device = self.models.device
        if args.task == "export":
            raise UserError("--task export runs no video, so it has no plan to show. Leave out --dry-run.")
        vae = self.models.load(device="meta", plan=Plan())
        shapes = Shapes({}, {})
        if args.input and args.task == "decode":
            shapes = decoded_shapes(vae, args.input, args.axes)
        elif args.input and args.task != "generate":
            shapes = video_shapes(args.input, self.read, args.clip_frames if args.task == "encode" else None)
        frames, height, width = self._shape_to_describe(shapes)
        if args.task == "evaluate":  # the encoder sees the video shrunk
            height, width = (ceil_div(side, vae.upscale) for side in (height, width))
        call = _MODEL_CALLS[args.task]
        description = vae.describe_plan(
            call, frames, height, width, 1, device, self.models.plan, args.gradients
        )
        if os.environ.get("RANK", "0") == "0":
            video = f"{frames} frames, {height} high, {width} wide"
            how = f"in {args.dtype} on {device}{', with gradients' if args.gradients else ''}"
            print(f"To {args.task} {video}, {how}:\n{description}")
        self._report_failures(shapes)

    def _shape_to_describe(self, shapes: Shapes) -> tuple[int, int, int]:
        if shapes.done:
            file = with_largest_frames(shapes)
            if not file.alone:
                logger.info(
                    "For %s, which has the largest frames of the %d files:", file.name, len(shapes.done)
                )
            return shapes.done[file]
        if self.args.size is None:
            raise UserError("--dry-run needs --input, or a size such as --size 1080x1920 --frames 241.")
        _, height, width = self.args.stated_shape
        check_frame_size(height, width, "--size")
        return self.args.stated_shape

    def _options(self, *names: str) -> dict[str, Any]:
        """A job's keyword arguments: the flags of these names, and those that every job takes."""
        return self._flags("overwrite", *names) | {"progress": True}

    def _flags(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.args, name) for name in names}

    def _protected(self) -> Iterator[Path]:
        """The files that the command line names, whether or not the task reads them."""
        args = self.args
        yield from map(user_path, filter(None, [args.input, *self.config_files]))
        yield from self.models.files()

    def _publish(self, job: ComparisonJob, comparison: Comparison) -> None:
        first, *others = comparison.rows.values()
        if left_out := comparison.left_out:
            _print(
                f"Left out of the table ({len(left_out)}):",
                *(f"  {name}: {why}" for name, why in left_out.items()),
            )
        if not first.done:
            return
        run_once(lambda: print(comparison.table() if others else f"{first.table()}\n\n{comparison.table()}"))
        options = self._flags("dtype", "ema", "size", "fps", "frames", "perceptual")
        if self.args.timestep is not None:
            options |= self._flags("timestep")
        if self.args.color is not None:
            options |= self._flags("color")
        _print(*(f"Wrote {path}" for path in job.save(comparison, options=options)))

    def _report_failures(self, results: FileResults[Any]) -> None:
        self._report_failures_of_rows({"": results.failed}, len(results.done) + len(results.failed))

    def _report_failures_of_rows(self, rows: Mapping[str, Mapping[InputFile, str]], total: int) -> None:
        """Print which of `total` files failed in each row, and raise on every rank if too many did."""
        share = self.args.max_failure_share
        too_many = []
        for name, failed in rows.items():
            summary = f"{name + ': ' if len(rows) > 1 else ''}{len(failed)} of {total} files failed"
            if failed:
                _print(f"{summary}:", *(f"  {file.name}: {reason}" for file, reason in failed.items()))
            if len(failed) > share * total:
                too_many.append(summary)
        if too_many:
            raise UserError(
                f"{too_many[0]}, more than --max-failure-share {share:g} allows. "
                "Fix or remove the files listed above, or raise that share."
            )


def _print(*lines: str) -> None:
    """On rank 0. The others wait for it, since torchrun ends all ranks as soon as one fails."""
    if lines:
        run_once(lambda: print("\n".join(lines), flush=True))


def _wrote(result: DecodedVideo | CachedLatent) -> str:
    video = result.video
    frames = "1 frame" if video.frames == 1 else f"{video.frames} frames"
    return f"Wrote {result.path}: {frames}, {video.height} high, {video.width} wide"
