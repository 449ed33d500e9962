"""The model that a training job starts from, and the latent scale that it ends with."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from sgm.config import instantiate_from_config
from sgm.errors import UserError
from sgm.metrics import LatentMeter
from sgm.training.checkpoint import Checkpoint, is_run
from sgm.training.settings import TrainArgs
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.settings import Settings
from vae_modules.latent_scale import LatentScale
from vae_modules.loading import load_vae

logger = logging.getLogger(__name__)


def build_model(
    settings: Settings[TrainArgs], resume: Checkpoint | None, device: torch.device
) -> VideoAutoencoder:
    """The model of `args.load`, or else of the `model` section. On a resume, the source is not read again."""
    args, config = settings.args, settings.model.autoencoder
    if resume and not resume.folder.is_dir():
        raise UserError(
            f"This machine cannot see {resume.folder}. args.save must be a folder that all share."
        )
    if args.load and resume:
        _check_same_source(args, resume)
        vae = load_vae(resume.folder, device=device, plan=settings.plan)
    elif args.load:
        vae = _load(args.load, settings, device)
    elif config:
        vae = _instantiate(config, settings, is_resumed=resume is not None).to(device)
    else:
        raise UserError(
            "There is no model to train. Give a config with a `model` section, as in "
            "`--base configs/*.yaml`, or set args.load to a model to fine-tune."
        )

    if resume:
        record = resume.record()
        vae.latent_scale, vae.source_config = LatentScale(**record["latent_scale"]), record["source_config"]
    elif settings.model.scale_factor is not None:
        vae.latent_scale = dataclasses.replace(vae.latent_scale, scaling_factor=settings.model.scale_factor)
    vae.grid  # noqa: B018 (refuses a plan that does not divide the ranks)
    return vae


def fit_latent_scale(vae: VideoAutoencoder, latents: LatentMeter) -> None:
    """Record the scale that gives the measured latents a deviation of 1.

    It keeps the form that it had (per channel, a factor and a shift, or a factor), since each family's
    pipelines read only their own.
    """
    mean, std = latents.mean, latents.std
    if not (std.isfinite().all() and std.min() > 0):
        return
    if vae.latent_scale.std is not None:
        vae.latent_scale = LatentScale(mean=tuple(mean.tolist()), std=tuple(std.tolist()))
    else:
        variance = std.square().mean() + mean.var(correction=0)  # within the channels, and between them
        shift = mean.mean().item() if vae.latent_scale.shift_factor else 0.0
        vae.latent_scale = LatentScale(scaling_factor=variance.rsqrt().item(), shift_factor=shift)


def _load(source: str, settings: Settings[TrainArgs], device: torch.device) -> VideoAutoencoder:
    config = settings.model.autoencoder
    # A bare weight file does not state its architecture; every other source does.
    if config and (is_run(source) or not Path(source).expanduser().is_file()):
        logger.info("The architecture is that of %s, not the one in the `model` section.", source)
        config = None
    return load_vae(source, device=device, plan=settings.plan, config=config)


def _instantiate(config: dict[str, Any], settings: Settings[TrainArgs], is_resumed: bool) -> VideoAutoencoder:
    params = dict(config.get("params") or {})
    if is_resumed:
        params.pop("ckpt_path", None)
    elif settings.args.decoder_only and not params.get("ckpt_path"):
        raise UserError("args.decoder_only would freeze a random encoder. Set args.load to a trained model.")
    if settings.plan is not None:
        params.pop("cp_size", None)
    vae = instantiate_from_config({**config, "params": params})
    if not isinstance(vae, VideoAutoencoder):
        raise UserError(
            f"The `model` section builds a {type(vae).__name__}. It must build a VideoAutoencoder."
        )
    if settings.plan is not None:
        vae.plan = settings.plan
    return vae


def _check_same_source(args: TrainArgs, resume: Checkpoint) -> None:
    before = resume.record()["config"].get("args", {}).get("load")
    source = Path(str(args.load)).expanduser().resolve()
    # SAT's users resume by pointing args.load at the run itself.
    if source not in (Path(str(before)).expanduser().resolve(), args.run_folder.resolve()):
        raise UserError(
            f"Cannot resume from {resume.folder}, since the config changes the model:\n"
            f"  args.load was {before} and is now {args.load}\n"
            "Restore this key, or set args.save to a new folder."
        )
