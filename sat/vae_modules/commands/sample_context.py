"""What all tasks of `sample_video.py` share: listing inputs, loading models and reporting failures."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from sgm.data import ReadOptions, list_latents
from sgm.data.latents.file import is_own_latent
from sgm.data.latents.recipes import encoder_fingerprint
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.outputs import is_own_report
from sgm.data.tasks.sharing import FileResults
from sgm.data.video.discovery import MEDIA_SUFFIXES, walk
from sgm.errors import UserError
from sgm.io.files import is_folder, real_path, user_path
from sgm.metrics.perceptual import PerceptualDistance
from sgm.parallel import Plan
from sgm.parallel.world import run_once
from sgm.runs.folder import is_run
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.loading import load_vae, model_files
from vae_modules.settings import Settings
from vae_modules.weights.sources import is_weight_file


class SampleContext:
    """The checked command line, and the steps that the tasks have in common."""

    def __init__(
        self, settings: Settings[SampleArgs], config_files: Sequence[str], typed: Collection[str]
    ) -> None:
        """`typed` are the keys of `args` that the command line sets."""
        self.args = args = settings.args
        self.model, self.plan, self.config_files = settings.model, settings.plan or Plan(), config_files
        self.sources = args.all_of("load") or list(filter(None, [self.model.params.get("ckpt_path")]))
        self.read = ReadOptions(
            args.frame_size,
            args.fps,
            args.frames,
            args.frame_folders,
            args.read_timeout,
            args.bucket_sizes,
            args.path_column,
            args.caption_column,
        )
        self.dtype: torch.dtype = getattr(torch, args.dtype)
        on_cuda = args.device == "cuda" or (args.device == "auto" and torch.cuda.is_available())
        self.device = torch.device("cuda" if on_cuda else "cpu")
        self._refuse_missing_weights(typed)

    def _refuse_missing_weights(self, typed: Collection[str]) -> None:
        """Refuse a choice of weights that no model offers. A config's may be meant for another model."""
        args, names = self.args, ", ".join(self.sources)
        runs = [source for source in self.sources if is_run(user_path(source) / (args.subfolder or ""))]
        folders = [source for source in self.sources if source not in runs and not is_weight_file(source)]
        if names and "ema" in typed and not args.ema and not runs:
            raise UserError(f"--no-ema takes a run's raw weights, and {names} is not a run. Leave it out.")
        if names and "variant" in typed and args.variant and not folders:
            raise UserError(f"--variant is for a diffusers folder, and {names} is not one. Leave it out.")

    def _list(self) -> list[InputFile]:
        args, source = self.args, self.args.require("input")
        if args.task == "decode":
            return list_latents(source)
        return self.read.list_videos(source, captions=args.task == "encode" and args.captions)

    def _flags(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.args, name) for name in names}

    def _protected(self) -> Iterator[Path]:
        """The files that the command line names. Earlier results kept among a model's may be replaced."""
        args = self.args
        yield from map(user_path, filter(None, [args.input, *self.config_files]))
        for path in map(user_path, args.all_of("reconstructions")):
            yield from map(Path, walk(path, frame_folders=False)) if is_folder(path) else [path]
        models = [*self.sources, self.model.params.get("ckpt_path")]
        models += [f"{source}/{args.subfolder}" for source in self.sources if args.subfolder]
        models += [args.perceptual_weights, args.frechet_weights, args.i3d]
        for model in filter(None, models):
            yield real_path(user_path(model))
            for file in model_files(model):
                if not (file.suffix.lower() in MEDIA_SUFFIXES or is_own_latent(file) or is_own_report(file)):
                    yield file

    def _load(self, source: str | None = None) -> VideoAutoencoder:
        return self._load_as(self.dtype, self.device, self.plan, source)

    def _load_with_fingerprint(self) -> tuple[VideoAutoencoder, list[str]]:
        """The model, and the fingerprint of its weights before `--dtype` has rounded them."""
        vae = self._load_as(torch.promote_types(self.dtype, torch.float32), "cpu", self.plan)
        fingerprint = run_once(lambda: encoder_fingerprint(vae))
        return vae.to(self.device, self.dtype), fingerprint

    def _load_as(
        self, dtype: torch.dtype, device: torch.device | str, plan: Plan, source: str | None = None
    ) -> VideoAutoencoder:
        """Load `source`, or by default the last that was named."""
        args, config = self.args, self.model.autoencoder
        if device != "meta" or config is None or args.load:  # A dry run can do with a config alone.
            source = source or (self.sources[-1] if self.sources else args.require("load"))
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
        if lines:
            run_once(lambda: print("\n".join(lines), flush=True))
        videos = sum(not file.first_frame for file in results.done)  # not their clips
        self._report_failures({"": results.failed}, videos + len(results.failed))

    def _report_failures(self, rows: Mapping[str, Mapping[InputFile, str]], total: int) -> None:
        """Print which of `total` files failed in each row, and raise on every rank if too many did."""
        share, lines, too_many = self.args.max_failure_share, [], []
        for name, failed in rows.items():
            summary = f"{name + ': ' if len(rows) > 1 else ''}{len(failed)} of {total} files failed"
            if failed:
                lines += [f"{summary}:", *(f"  {file.name}: {reason}" for file, reason in failed.items())]
            if len(failed) > share * total:
                too_many.append(summary)
        if lines:
            run_once(lambda: print("\n".join(lines), flush=True))
        if too_many:
            raise UserError(
                f"{too_many[0]}, more than --max-failure-share {share:g} allows. "
                "Fix or remove the files listed above, or raise that share."
            )
