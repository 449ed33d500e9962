"""The model that a training job starts from, and the latent scale that it ends with."""

import dataclasses
import logging
from contextlib import suppress
from functools import partial

import torch

from sgm.config import instantiate_from_config
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import user_path
from sgm.metrics import LatentMeter
from sgm.training.checkpoint import Checkpoint
from sgm.training.settings import TrainArgs
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.settings import Settings
from vae_modules.loading import load_vae
from vae_modules.weights.registry import ForeignClassError
from vae_modules.weights.sources import is_weight_file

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
    if args.load:
        if resume:
            _check_same_source(args, resume)
        vae = _load(settings, resume, device)
    elif config:
        if args.decoder_only and not resume and not settings.model.params.get("ckpt_path"):
            raise UserError(
                "args.decoder_only would freeze a random encoder. Set args.load to a trained model."
            )
        vae = _instantiate(settings, resume).to(device)
    else:
        raise UserError(
            "There is no model to train. Give a config with a `model` section, as in "
            "`--base configs/*.yaml`, or set args.load to a model to fine-tune."
        )

    if resume:
        record = resume.record()
        vae.latent_scale, vae.source_config = LatentScale(**record["latent_scale"]), record["source_config"]
    if settings.model.scale_factor is not None:
        vae.latent_scale = dataclasses.replace(vae.latent_scale, scaling_factor=settings.model.scale_factor)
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


def _load(settings: Settings[TrainArgs], resume: Checkpoint | None, device: torch.device) -> VideoAutoencoder:
    """The `model` section counts for a bare weight file, and for a run of the user's own classes.

    Every other source states its architecture.
    """
    args, config = settings.args, settings.model.autoencoder
    source = resume.folder if resume else str(args.load)
    load = partial(load_vae, source, device=device, plan=settings.plan, variant=args.variant, ema=args.ema)
    if config is None:
        return load()
    if not is_weight_file(str(args.load)):
        with suppress(ForeignClassError):
            vae = load()
            logger.info("The architecture is that of %s, not the one in the `model` section.", source)
            return vae
    return _instantiate(settings, resume).to(device) if resume else load(config=config)


def _instantiate(settings: Settings[TrainArgs], resume: Checkpoint | None) -> VideoAutoencoder:
    """The `model` section's. On a resume, the trainer fills in its weights once the two are known to fit."""
    params = settings.model.params
    params.pop("cp_size", None)  # it is in the plan
    if resume:
        params.pop("ckpt_path", None)
    vae = instantiate_from_config({**(settings.model.autoencoder or {}), "params": params})
    if not isinstance(vae, VideoAutoencoder):
        raise UserError(f"The `model` section builds a {type(vae).__name__}, not a VideoAutoencoder.")
    if settings.plan is not None:
        vae.plan = settings.plan
    return vae


def _check_same_source(args: TrainArgs, resume: Checkpoint) -> None:
    before = resume.record()["config"].get("args", {}).get("load")
    source = user_path(str(args.load)).resolve()
    # SAT's users resume by pointing args.load at the run itself.
    if source not in (user_path(str(before)).resolve(), args.run_folder.resolve()):
        raise UserError(
            f"Cannot resume from {resume.folder}, since the config changes the model:\n"
            f"  args.load was {before} and is now {args.load}\n"
            "Restore this key, or set args.save to a new folder."
        )
