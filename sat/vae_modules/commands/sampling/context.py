"""What every task starts from: the settings, the device, the other ranks and the model."""

import logging
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property

import torch

from sgm.config import Config, instantiate_from_config
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import user_path
from sgm.parallel import Plan, start_distributed
from sgm.training.checkpoint import is_run
from sgm.training.settings import TrainArgs
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.sampling.world import World
from vae_modules.commands.settings import read_settings
from vae_modules.loading import load_vae
from vae_modules.weights.sources import is_weight_file

logger = logging.getLogger(__name__)

# These may differ between machines. What the model's flags load is compared instead.
_LOCAL_ARGS = ("load", "variant", "revision", "subfolder", "device", "read_timeout", "perceptual_weights")


class Context:
    def __init__(self, config: Config, config_files: Sequence[str] = ()) -> None:
        settings = read_settings(config, SampleArgs, TrainArgs)
        self.args, self._model = settings.args, settings.model
        self.plan = settings.plan or Plan()
        self.dtype: torch.dtype = getattr(torch, self.args.dtype)
        self.config_files = config_files
        self.resources = ExitStack()  # closed when the task ends
        unused = self.args.unused_flags()
        if self.args.task == "export" and config.get("plan"):
            unused.append("plan")
        if unused:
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
        world = World()
        shared = {name: value for name, value in asdict(self.args).items() if name not in _LOCAL_ARGS}
        flags = {f"--{name.replace('_', '-')}": value for name, value in shared.items()}
        plan = {f"plan.{name}": getattr(self.plan, name) for name in ("time", "height", "width", "tiles")}
        world.require_same(flags | plan)
        return world

    @property
    def checkpoint_path(self) -> str | None:
        return self._model.params.get("ckpt_path")

    @property
    def model_source(self) -> str | None:
        """`--load`, or else the `ckpt_path` of a model in the config."""
        return self.args.load or self.checkpoint_path

    def knows_scale(self, vae: VideoAutoencoder) -> bool:
        """Whether the model or the user states a latent scale, be it 1. SAT's 3d-vae.pt has none."""
        is_stated = self._model.scale_factor is not None or bool(vae.source_config)
        return is_stated or vae.latent_scale != LatentScale()

    def load_model(self) -> VideoAutoencoder:
        """The model as the user chose it. Every rank must call this."""
        return self.load_on_all_ranks(self.dtype, self.device)

    def load_on_all_ranks(self, dtype: torch.dtype, device: torch.device | str) -> VideoAutoencoder:
        """Refuses a model that is not the same on all of them, as a stale copy on one machine would be."""
        vae = self.load_as(dtype, device, self.plan)
        if self.world.size > 1:
            self.world.require_same(
                {
                    "the checksum of the model's weights": weights_checksum(vae),
                    "the model's norm window": vae.norm_window,
                    "the model's latent scale": vae.latent_scale,
                }
            )
        return vae

    def load_as(self, dtype: torch.dtype, device: torch.device | str, plan: Plan) -> VideoAutoencoder:
        config = self._model.autoencoder
        if device == "meta" and config is not None and not self.args.load:
            with torch.device("meta"):
                vae = instantiate_from_config(config, ckpt_path=None, plan=plan).to(dtype)
        else:
            source = self.model_source or self.args.require("load")
            torch.manual_seed(self.args.seed)  # ranks must agree on weights that `ignore_keys` leaves out
            self._warn_of_unused_choices(source)
            names = ("variant", "revision", "subfolder")
            choices = {name: value for name in names if (value := getattr(self.args, name))}
            vae = load_vae(source, dtype, device, plan, config=config, ema=self.args.ema, **choices)
        if self._model.scale_factor is not None:
            vae.latent_scale = replace(vae.latent_scale, scaling_factor=self._model.scale_factor)
        return vae.requires_grad_(False)

    def _warn_of_unused_choices(self, source: str) -> None:
        from_run = is_run(user_path(source) / (self.args.subfolder or ""))
        if not self.args.ema and not from_run:
            logger.warning("--no-ema is ignored: %s is not a run, and has one set of weights.", source)
        if self.args.variant and (from_run or is_weight_file(source)):
            logger.warning("--variant is ignored: %s is not a diffusers folder.", source)


def weights_checksum(module: torch.nn.Module) -> str:
    checksum = 0
    for weight in module.state_dict().values():
        checksum = zlib.crc32(weight.cpu().flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
