"""The tasks of `sample_video.py`. Each checks its outputs, loads the model, calls the library and prints."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch

from sgm.data import ReadOptions, decode_latents, encode_videos, generate_video, list_latents, list_videos
from sgm.data.cutting import check_clip_options
from sgm.data.decoding import DecodedVideo, decoded_spec
from sgm.data.inputs import InputFile, TimedVideoReader
from sgm.data.latent_cache import CachedLatent, reserve_latents
from sgm.data.latents import LatentReader, is_own_latent
from sgm.data.outputs import is_own_report, output_path, reserve_file, reserve_videos
from sgm.data.recipes import encoder_fingerprint
from sgm.data.sharing import FileResults, require_same, run_once
from sgm.data.video.discovery import MEDIA_SUFFIXES
from sgm.data.video.frames import check_frame_size
from sgm.errors import UserError
from sgm.io.files import is_folder, real_path, user_path
from sgm.io.tensor_streams import TORCH_SUFFIXES
from sgm.metrics import evaluate_videos, reconstruct_videos
from sgm.metrics.perceptual import PerceptualDistance
from sgm.parallel import Plan, start_distributed
from sgm.training.checkpoint import is_run
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.settings import Settings
from vae_modules.loading import load_vae, model_files
from vae_modules.weights.export import check_not_pipeline, save_diffusers, save_sat
from vae_modules.weights.sources import is_weight_file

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
)
# What each task asks of the model.
_MODEL_CALLS: dict[str, Literal["encode", "decode", "reconstruct"]] = {
    "reconstruct": "reconstruct",
    "evaluate": "reconstruct",
    "encode": "encode",
    "decode": "decode",
    "generate": "decode",
}


class SampleCommand:
    """One run of `sample_video.py`. Each task is the method of its name."""

    def __init__(self, settings: Settings[SampleArgs], config_files: Sequence[str]) -> None:
        self.args = args = settings.args
        self.model, self.plan, self.config_files = settings.model, settings.plan or Plan(), config_files
        self.source = args.load or self.model.params.get("ckpt_path")
        self.read = ReadOptions(
            args.frame_size, args.fps, args.frames, args.frame_folders, args.read_timeout, args.bucket_sizes
        )
        self.dtype: torch.dtype = getattr(torch, args.dtype)
        on_cuda = args.device == "cuda" or (args.device == "auto" and torch.cuda.is_available())
        self.device = torch.device("cuda" if on_cuda else "cpu")

    def run(self) -> None:
        """Join the other ranks and run the task, or only describe it under `--dry-run`."""
        if self.args.dry_run:
            return self._dry_run()
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise UserError("--device cuda finds no CUDA device. Check the driver, or pass --device cpu.")
        start_distributed()  # makes this rank's GPU the current one
        shared = {name: value for name, value in asdict(self.args).items() if name not in _LOCAL_ARGS}
        flags = {f"--{name.replace('_', '-')}": value for name, value in shared.items()}
        plan = {f"plan.{name}": getattr(self.plan, name) for name in ("time", "height", "width", "tiles")}
        require_same(flags | plan)
        getattr(self, self.args.task)()

    def reconstruct(self) -> None:
        args, source, output = self.args, self.args.require("input"), self.args.require("output")
        protected = self._protected()
        with reserve_videos(self._list, output, args.lossless, args.overwrite, protected, True) as outputs:
            vae, options = self._load(), self._flags("side_by_side", "lossless")
            results = reconstruct_videos(vae, source, outputs, self.read, progress=True, **options)
        lines = [f"Wrote {video.path}: PSNR {video.psnr:.2f} dB" for video in results.done.values()]
        if len(lines) > 1:
            mean = fmean(video.psnr for video in results.done.values())
            lines.append(f"Mean PSNR of {len(lines)}: {mean:.2f} dB")
        self._report(lines, results)

    def encode(self) -> None:
        args, source, output = self.args, self.args.require("input"), self.args.require("output")
        check_clip_options(args.clip_frames, args.clip_stride)
        layout = args.format, bool(args.clip_frames)
        with reserve_latents(self._list, output, args.overwrite, self._protected(), *layout, True) as cache:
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
            options = self._flags("axes", "scaled", "fps", "lossless")
            results = decode_latents(vae, source, outputs, fingerprint=fingerprint, progress=True, **options)
        self._report([_wrote(video) for video in results.done.values()], results)

    def generate(self) -> None:
        args, options = self.args, self._flags("fps", "seed", "lossless")
        with reserve_file(args.require("output"), args.overwrite, self._protected()) as output:
            video = generate_video(self._load(), output, args.stated_shape, progress=True, **options)
        run_once(lambda: print(_wrote(video)))

    def evaluate(self) -> None:
        args, files = self.args, run_once(self._list)
        if not args.output:
            return self._evaluate(files, None)
        output = output_path(args.output)
        if run_once(lambda: is_folder(output)) or not output.suffix:
            output /= "evaluation.json"
        with reserve_file(output, args.overwrite, self._protected(), files):
            self._evaluate(files, output)

    def export(self) -> None:
        output = output_path(self.args.require("output"))
        is_sat = output.suffix.lower() in TORCH_SUFFIXES

        def check() -> None:
            is_file = os.path.lexists(output) and not is_folder(output)
            if not is_sat and (is_file or output.suffix.lower() == ".safetensors"):
                raise UserError(f"{output} names a file. Give a folder for diffusers, or a .pt file for SAT.")
            check_not_pipeline(output)

        def save() -> None:
            (save_sat if is_sat else save_diffusers)(self._load_as(self.dtype, "cpu", Plan()), output)
            print(f"Wrote {output}")

        run_once(check)
        with reserve_file(output, self.args.overwrite, self._protected()):
            run_once(save)

    def _evaluate(self, files: list[InputFile], output: Path | None) -> None:
        vae, perceptual = self._load(), self._load_perceptual()
        if perceptual is not None and vae.grid.rank == 0:  # only a replica's leader measures
            perceptual.to(self.device)
        evaluation = evaluate_videos(vae, files, self.read, perceptual=perceptual, progress=True)
        lines = []
        if evaluation.done:
            run_once(lambda: print(evaluation.table()))
            if output is not None:
                options = self._flags("dtype", "ema", "size", "fps", "frames", "perceptual")
                run_once(lambda: evaluation.save(output, model=self.source, options=options))
                lines.append(f"Wrote {output}")
        self._report(lines, evaluation)

    def _dry_run(self) -> None:
        """Print the plan and its estimated peak. This needs neither the weights nor the plan's ranks."""
        args = self.args
        if args.task == "export":
            raise UserError("--task export runs no video, so it has no plan to show. Leave out --dry-run.")
        vae = self._load_as(self.dtype, "meta", Plan())
        if args.input and args.task != "generate":
            frames, height, width = self._largest_input(vae)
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

    def _largest_input(self, vae: VideoAutoencoder) -> tuple[int, int, int]:
        """Frames, height and width of the video with the largest frames."""
        args, shapes = self.args, {}
        for file in self._list():
            try:
                if args.task == "decode":
                    latent = LatentReader(file.path, vae.latent_channels, args.axes)
                    video = decoded_spec(vae, latent, args.fps)
                    shapes[file] = video.frames, video.height, video.width
                else:
                    with TimedVideoReader(file, self.read) as reader:
                        frames = reader.info.frames or sum(chunk.shape[1] for chunk in reader.chunks())
                        frames = args.clip_frames if args.task == "encode" and args.clip_frames else frames
                        shapes[file] = frames, reader.info.height, reader.info.width
            except UserError as error:
                if file.alone:
                    raise
                logger.warning("Skipped %s: %s", file.name, error)
        if not shapes:
            raise UserError(f"No file in {args.input} can be read. See the warnings above.")
        largest = max(shapes, key=lambda file: (shapes[file][1] * shapes[file][2], shapes[file][0]))
        if not largest.alone:
            logger.info("For %s, which has the largest frames of the %d files:", largest.name, len(shapes))
        return shapes[largest]

    def _list(self) -> list[InputFile]:
        args, source = self.args, self.args.require("input")
        if args.task == "decode":
            return list_latents(source)
        return list_videos(source, args.frame_folders, captions=args.task == "encode" and args.captions)

    def _flags(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.args, name) for name in names}

    def _protected(self) -> Iterator[Path]:
        """The files that the command line names. Earlier results kept among a model's may be replaced."""
        args = self.args
        yield from map(user_path, filter(None, [args.input, *self.config_files]))
        subfolder = args.subfolder and f"{self.source}/{args.subfolder}"
        models = [args.load, self.model.params.get("ckpt_path"), subfolder, args.perceptual_weights]
        for model in filter(None, models):
            yield real_path(user_path(model))
            for file in model_files(model):
                if not (file.suffix.lower() in MEDIA_SUFFIXES or is_own_latent(file) or is_own_report(file)):
                    yield file

    def _load(self) -> VideoAutoencoder:
        return self._load_as(self.dtype, self.device, self.plan)

    def _load_with_fingerprint(self) -> tuple[VideoAutoencoder, list[str]]:
        """The model, and the fingerprint of its weights before `--dtype` has rounded them."""
        vae = self._load_as(torch.promote_types(self.dtype, torch.float32), "cpu", self.plan)
        fingerprint = run_once(lambda: encoder_fingerprint(vae))
        return vae.to(self.device, self.dtype), fingerprint

    def _load_as(self, dtype: torch.dtype, device: torch.device | str, plan: Plan) -> VideoAutoencoder:
        args, config = self.args, self.model.autoencoder
        source = None  # A dry run can do with a config alone.
        if device != "meta" or config is None or args.load:
            source = self.source or args.require("load")
            from_run = is_run(user_path(source) / (args.subfolder or ""))
            if not args.ema and not from_run:
                logger.warning("--no-ema is ignored: %s is not a run, and has one set of weights.", source)
            if args.variant and (from_run or is_weight_file(source)):
                logger.warning("--variant is ignored: %s is not a diffusers folder.", source)
        torch.manual_seed(args.seed)  # ranks must agree on the weights that `ignore_keys` leaves out
        choices = {name: getattr(args, name) or None for name in ("variant", "revision", "subfolder")}
        vae = load_vae(source, dtype, device, plan, config=config, ema=args.ema, **choices)
        if self.model.scale_factor is not None:
            vae.set_scaling_factor(self.model.scale_factor)
        return vae.requires_grad_(False)

    def _load_perceptual(self) -> PerceptualDistance | None:
        backbone = self.args.perceptual
        try:
            return None if backbone == "none" else PerceptualDistance(backbone, self.args.perceptual_weights)
        except UserError as error:
            other = "vgg" if backbone == "resnet18" else "resnet18"
            raise UserError(
                f"{error}\nName the weights with --perceptual-weights, choose another backbone with "
                f"--perceptual {other}, or leave the distance out with --perceptual none."
            ) from error

    def _report(self, lines: list[str], results: FileResults[Any]) -> None:
        """Print `lines` and the failures on rank 0, and raise on every rank if there are too many."""
        failed = len(results.failed)
        total = failed + sum(not file.first_frame for file in results.done)  # videos, not their clips
        if failed:
            lines = [*lines, f"{failed} of {total} files failed:"]
            lines += [f"  {file.name}: {reason}" for file, reason in results.failed.items()]
        if lines:
            run_once(lambda: print("\n".join(lines), flush=True))
        if failed > (share := self.args.max_failure_share) * total:
            raise UserError(
                f"{failed} of {total} files failed, more than --max-failure-share {share:g} allows. "
                "Fix or remove the files listed above."
            )


def _wrote(result: DecodedVideo | CachedLatent) -> str:
    video = result.video
    frames = f"{video.frames} frame{'s' * (video.frames != 1)}"
    return f"Wrote {result.path}: {frames}, {video.height} high, {video.width} wide"
