"""What every task starts from: the settings, the device, the other ranks and the model."""

import logging
from dataclasses import replace
from functools import cached_property

import torch

from sgm.config import Config, instantiate_from_config
from sgm.errors import UserError
from sgm.parallel import Plan, start_distributed
from sgm.training.settings import TrainArgs
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.sampling.world import World
from vae_modules.commands.settings import read_settings
from vae_modules.latent_scale import LatentScale
from vae_modules.loading import load_vae

logger = logging.getLogger(__name__)


class Context:
    def __init__(self, config: Config) -> None:
        settings = read_settings(config, SampleArgs, TrainArgs)
        self.args, self._model = settings.args, settings.model
        self.plan = settings.plan or Plan()
        self.dtype: torch.dtype = getattr(torch, self.args.dtype)
        if not self.args.dry_run and (unused := self.args.unused_flags()):
            logger.warning("--task %s makes no use of %s.", self.args.task, ", ".join(unused))

    @cached_property
    def device(self) -> torch.device:
        """This rank's device. Asking for it joins the other ranks."""
        if self.args.device == "cuda" and not torch.cuda.is_available():
            raise UserError("--device cuda finds no CUDA device. Check the driver, or pass --device cpu.")
        device = start_distributed()
        return torch.device("cpu") if self.args.device == "cpu" else device

    @cached_property
    def world(self) -> World:
        _ = self.device
        return World()

    @property
    def model_source(self) -> str | None:
        """`--load`, or else the `ckpt_path` of a model in the config."""
        return self.args.load or self._model.params.get("ckpt_path")

    def knows_scale(self, vae: VideoAutoencoder) -> bool:
        """Whether the model or the user states a latent scale, be it 1. SAT's 3d-vae.pt has none."""
        is_stated = self._model.scale_factor is not None or bool(vae.source_config)
        return is_stated or vae.latent_scale != LatentScale()

    def load_model(self) -> VideoAutoencoder:
        """The model as the user chose it. Every rank must call this."""
        return self.load_as(self.dtype, self.device, self.plan)

    def load_as(self, dtype: torch.dtype, device: torch.device | str, plan: Plan) -> VideoAutoencoder:
        config = self._model.autoencoder
        if device == "meta" and config is not None and not self.args.load:
            with torch.device("meta"):
                vae = instantiate_from_config(config, ckpt_path=None, plan=plan).to(dtype)
        else:
            source = self.model_source or self.args.require("load")
            torch.manual_seed(self.args.seed)  # ranks must agree on weights that `ignore_keys` leaves out
            vae = load_vae(
                source, dtype, device, plan, config=config, variant=self.args.variant, ema=self.args.ema
            )
        if self._model.scale_factor is not None:
            vae.latent_scale = replace(vae.latent_scale, scaling_factor=self._model.scale_factor)
        return vae.requires_grad_(False)
