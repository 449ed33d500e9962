"""The model that a training job starts from, and the latent scale that it ends with."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from sgm.config import instantiate_from_config
from sgm.errors import UserError
from sgm.metrics import LatentMeter
from sgm.parallel import Plan
from sgm.training.checkpoint import Checkpoint, is_run
from sgm.training.settings import TrainArgs
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.settings import ModelSettings, Settings
from vae_modules.latent_scale import LatentScale
from vae_modules.loading import load_vae

logger = logging.getLogger(__name__)


def autoencoder_params(model: ModelSettings) -> dict[str, Any]:
    return dict((model.autoencoder or {}).get("params") or {})


def build_model(
    settings: Settings[TrainArgs], resume: Checkpoint | None, device: torch.device
) -> VideoAutoencoder:
    """The model of `args.load`, or else of the `model` section. On a resume, the source is not read again."""
    args, config = settings.args, settings.model.autoencoder
    if resume and not resume.folder.is_dir():
        raise UserError(
            f"This machine cannot see {resume.folder}. args.save must be a folder that all share."
        )
    params = autoencoder_params(settings.model)
    cp_size = params.pop("cp_size", None)
    plan = settings.plan or (Plan(time=cp_size) if cp_size else None)
    if args.load and resume:
        _check_same_source(args, resume)
        vae = load_vae(resume.folder, device=device, plan=plan)
    elif args.load:
        vae = load_vae(args.load, device=device, plan=plan, config=_config_for(args.load, config))
    elif config:
        if resume:
            params.pop("ckpt_path", None)
        elif args.decoder_only and not params.get("ckpt_path"):
            raise UserError(
                "args.decoder_only would freeze a random encoder. Set args.load to a trained model."
            )
        vae = _instantiate({**config, "params": params}, plan).to(device)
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


def _config_for(source: str, config: dict[str, Any] | None) -> dict[str, Any] | None:
    """The `model` section counts only for a bare weight file: every other source states its architecture."""
    if config and (is_run(source) or not Path(source).expanduser().is_file()):
        logger.info("The architecture is that of %s, not the one in the `model` section.", source)
        return None
    return config


def _instantiate(config: dict[str, Any], plan: Plan | None) -> VideoAutoencoder:
    vae = instantiate_from_config(config)
    if not isinstance(vae, VideoAutoencoder):
        raise UserError(f"The `model` section builds a {type(vae).__name__}, not a VideoAutoencoder.")
    if plan is not None:
        vae.plan = plan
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
