"""The tasks of `sample_video.py`. Each checks its outputs, loads the model, calls the library and prints."""

import logging
import os
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch

from sgm.data import decode_latents, encode_videos, generate_video
from sgm.data.latents.cache import reserve_latents
from sgm.data.latents.survey import CachedLatent
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.cutting import check_clip_options
from sgm.data.tasks.decoding import DecodedVideo, decoded_spec, open_latent
from sgm.data.tasks.outputs import output_path, reserve_file, reserve_videos
from sgm.data.tasks.sharing import FileResults
from sgm.data.video.frames import check_frame_size
from sgm.errors import UserError
from sgm.io.files import is_folder, real_path
from sgm.metrics import (
    Comparison,
    FrameFeatures,
    I3DFeatures,
    evaluate_reconstructions,
    evaluate_videos,
    reconstruct_videos,
)
from sgm.metrics.comparison import strip_paths
from sgm.parallel import Plan, start_distributed
from sgm.parallel.agreement import check_job_agreement
from sgm.parallel.world import run_once
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sample_context import SampleContext
from vae_modules.weights.export import SINGLE_FILE_SUFFIXES, export_model
from vae_modules.weights.replacing import check_not_pipeline

logger = logging.getLogger(__name__)

_Shape = tuple[int, int, int]  # frames, height and width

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
# What each task asks of the model.
_MODEL_CALLS: dict[str, Literal["encode", "decode", "reconstruct"]] = {
    "reconstruct": "reconstruct",
    "evaluate": "reconstruct",
    "encode": "encode",
    "decode": "decode",
    "generate": "decode",
}


class SampleCommand(SampleContext):
    """One run of `sample_video.py`. Each task is the method of its name."""

    def run(self) -> None:
        """Join the other ranks and run the task, or only describe it under `--dry-run`."""
        if self.args.dry_run:
            return self._dry_run()
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise UserError("--device cuda finds no CUDA device. Check the driver, or pass --device cpu.")
        start_distributed()  # makes this rank's GPU the current one
        shared = {name: value for name, value in asdict(self.args).items() if name not in _LOCAL_ARGS}
        flags = {f"--{name.replace('_', '-')}": value for name, value in shared.items()}
        check_job_agreement(flags | {"the number of --load": len(self.sources)}, self.plan, self.device)
        getattr(self, self.args.task)()

    def reconstruct(self) -> None:
        args, source, output = self.args, self.args.require("input"), self.args.require("output")
        protect = self._protected()
        with reserve_videos(
            self._list, output, args.lossless, args.overwrite, protect, resume=True
        ) as outputs:
            vae, options = self._load(), self._flags("side_by_side", "lossless", "timestep")
            results = reconstruct_videos(vae, source, outputs, self.read, progress=True, **options)
        lines = [f"Wrote {video.path}: PSNR {video.psnr:.2f} dB" for video in results.done.values()]
        if len(lines) > 1:
            mean = fmean(video.psnr for video in results.done.values())
            lines.append(f"Mean PSNR of {len(lines)}: {mean:.2f} dB")
        self._report(lines, results)

    def encode(self) -> None:
        args, source, output = self.args, self.args.require("input"), self.args.require("output")
        check_clip_options(args.clip_frames, args.clip_stride)
        layout: dict[str, Any] = {
            "format": args.format,
            "cuts_clips": bool(args.clip_frames),
            "progress": True,
        }
        with reserve_latents(self._list, output, args.overwrite, self._protected(), **layout) as cache:
            vae, fingerprint = self._load_with_fingerprint()
            options = self._flags("clip_frames", "clip_stride", "format", "store", "scaled", "seed")
            options |= self._flags("workers", "verify")
            results = encode_videos(
                vae, source, cache, self.read, fingerprint=fingerprint, progress=True, **options
            )
        if cache.manifest:
            encoded = sum(latent.was_encoded for latent in results.done.values())
            lines = [
                f"Encoded {encoded}, {len(results.done) - encoded} up to date, {len(results.failed)} failed.",
                f"The manifest is {cache.manifest}",
            ]
        else:
            (latent,) = results.done.values()
            lines = [_wrote(latent) if latent.was_encoded else f"{latent.path} is up to date."]
        self._report(lines, results)

    def decode(self) -> None:
        args, source, output = self.args, self.args.require("input"), self.args.require("output")
        with reserve_videos(self._list, output, args.lossless, args.overwrite, self._protected()) as outputs:
            vae, fingerprint = self._load_with_fingerprint()
            options = self._flags("axes", "scaled", "fps", "lossless", "timestep")
            results = decode_latents(vae, source, outputs, fingerprint=fingerprint, progress=True, **options)
        self._report([_wrote(video) for video in results.done.values()], results)

    def generate(self) -> None:
        args, options = self.args, self._flags("fps", "seed", "lossless", "timestep")
        with reserve_file(args.require("output"), args.overwrite, self._protected()) as output:
            video = generate_video(self._load(), output, args.stated_shape, progress=True, **options)
        run_once(lambda: print(_wrote(video)))

    def evaluate(self) -> None:
        args, files = self.args, run_once(self._list)
        names = [*self.sources, *args.all_of("reconstructions")] or [args.require("load")]
        output = output_path(args.output) if args.output else None
        if output and (run_once(lambda: is_folder(output)) or not output.suffix):
            output /= "evaluation.json"
        strips = strip_paths(output, names) if output and self._wants_strips(output, files[0].root) else []
        with ExitStack() as reserved:
            for path in filter(None, [output, *strips]):
                reserved.enter_context(reserve_file(path, args.overwrite, self._protected(), files))
            comparison = self._compare(files)
            run_once(lambda: self._publish(comparison, output, bool(strips)))
        self._report_failures({name: row.failed for name, row in comparison.rows.items()}, len(files))
        if not all(row.done for row in comparison.rows.values()):
            raise UserError(
                "No clip is left to score in every row, so there is no table. See the list above."
            )
        asked = bool(args.i3d) + (args.frechet != "none")
        if any(len(row.distances) < asked for row in comparison.rows.values()):
            raise UserError(
                "The table lacks a Frechet distance: --i3d needs two clips of 10 frames or more, and "
                "--frechet two frames. Give more or longer clips, or leave that flag out."
            )

    def export(self) -> None:
        output = output_path(self.args.require("output"))

        def check() -> None:
            is_file = os.path.lexists(output) and not is_folder(output)
            if is_file and output.suffix.lower() not in SINGLE_FILE_SUFFIXES:
                kinds = ", ".join(SINGLE_FILE_SUFFIXES)
                raise UserError(f"{output} names a file. Give a folder for diffusers, or one of: {kinds}.")
            check_not_pipeline(output)

        def save() -> None:
            export_model(self._load_as(self.dtype, "cpu", Plan()), output)
            print(f"Wrote {output}")

        run_once(check)
        with reserve_file(output, self.args.overwrite, self._protected()):
            run_once(save)

    def _wants_strips(self, output: Path, source: Path) -> bool:
        if self.args.strips and run_once(lambda: real_path(source) in real_path(output).parents):
            logger.warning("No strips are written inside %s, where they would count as inputs.", source)
            return False
        return self.args.strips

    def _compare(self, files: list[InputFile]) -> Comparison:
        args, folders = self.args, self.args.all_of("reconstructions")
        for source in self.sources[1:]:  # so that a mistake shows before the first model has run
            self._load_as(self.dtype, "meta", Plan(), source)
        perceptual = self._load_perceptual()
        features: list[torch.nn.Module] = [I3DFeatures(args.i3d)] if args.i3d else []
        features += [FrameFeatures(args.frechet_weights)] if args.frechet != "none" else []
        for network in filter(None, [perceptual, *features]):
            network.to(self.device)
        options: dict[str, Any] = {"perceptual": perceptual, "features": features, "strict": args.strict}
        made = {
            folder: evaluate_reconstructions(
                folder, files, self.read, device=self.device, progress=True, **options
            )
            for folder in folders
        }
        rows = {
            source: evaluate_videos(
                self._load(source), files, self.read, timestep=args.timestep, progress=True, **options
            )
            for source in self.sources
        }
        return Comparison(rows | made, perceptual.name if perceptual else "")

    def _publish(self, comparison: Comparison, output: Path | None, strips: bool) -> None:
        first, *others = comparison.rows.values()
        if left_out := [f"  {name}: {reason}" for name, reason in comparison.left_out.items()]:
            print(f"Left out of the table ({len(left_out)}):", *left_out, sep="\n")
        if not first.done:
            return
        print(comparison.table() if others else f"{first.table()}\n\n{comparison.table()}")
        if output:
            options = self._flags("dtype", "ema", "size", "fps", "frames", "perceptual")
            options |= {} if self.args.timestep is None else self._flags("timestep")
            comparison.save(output, options=options)
            for path in [output, *(comparison.save_strips(output) if strips else [])]:
                print(f"Wrote {path}")

    def _dry_run(self) -> None:
        """Print the plan and its estimated peak. This needs neither the weights nor the plan's ranks."""
        args = self.args
        if args.task == "export":
            raise UserError("--task export runs no video, so it has no plan to show. Leave out --dry-run.")
        vae = self._load_as(self.dtype, "meta", Plan())
        inputs = FileResults[_Shape]({}, {})
        if args.input and args.task != "generate":
            inputs = self._input_shapes(vae)
            frames, height, width = _largest(inputs.done)
        elif args.size is not None:
            frames, height, width = args.stated_shape
            check_frame_size(height, width, "--size")
        else:
            raise UserError("--dry-run needs --input, or a size such as --size 1080x1920 --frames 241.")
        call = _MODEL_CALLS[args.task]
        description = vae.describe_plan(
            call, frames, height, width, 1, self.device, self.plan, args.gradients
        )
        if os.environ.get("RANK", "0") == "0":
            video = f"{frames} frames, {height} high, {width} wide"
            how = f"in {args.dtype} on {self.device}{', with gradients' * args.gradients}"
            print(f"To {args.task} {video}, {how}:\n{description}")
        self._report([], inputs)

    def _input_shapes(self, vae: VideoAutoencoder) -> FileResults[_Shape]:
        args, shapes, failed = self.args, {}, {}
        for file in self._list():
            try:
                if args.task == "decode":
                    latent = open_latent(vae, file.path, args.axes)
                    video = decoded_spec(vae, latent, args.fps)
                    shapes[file] = video.frames, video.height, video.width
                else:
                    with self.read.open(file) as reader:
                        frames = reader.info.frames or sum(chunk.shape[1] for chunk in reader.chunks())
                        frames = args.clip_frames if args.task == "encode" and args.clip_frames else frames
                        shapes[file] = frames, reader.info.height, reader.info.width
            except UserError as error:
                if file.alone:
                    raise
                failed[file] = str(error)
        if not shapes:
            raise UserError(f"No file in {args.input} can be read. The first: {next(iter(failed.values()))}")
        return FileResults(shapes, failed)


def _largest(shapes: dict[InputFile, _Shape]) -> _Shape:
    """The shape of the video with the largest frames."""
    largest = max(shapes, key=lambda file: (shapes[file][1] * shapes[file][2], shapes[file][0]))
    if not largest.alone:
        logger.info("For %s, which has the largest frames of the %d files:", largest.name, len(shapes))
    return shapes[largest]


def _wrote(result: DecodedVideo | CachedLatent) -> str:
    video = result.video
    frames = f"{video.frames} frame{'s' * (video.frames != 1)}"
    return f"Wrote {result.path}: {frames}, {video.height} high, {video.width} wide"
