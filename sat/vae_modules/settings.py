"""What training and sampling both read from a config: its `args`, `model` and `plan` sections."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sgm.config import Config
from sgm.errors import UserError
from sgm.parallel import Plan
from sgm.runs.args import TrainArgs

logger = logging.getLogger(__name__)

Args = TypeVar("Args")

SECTIONS = ("args", "model", "data", "deepspeed", "plan")

# The keys of `args` that sampling reads. Training has to know them, since one file may serve both.
SAMPLING_KEYS = (
    "axes",
    "bit_depth",
    "buckets",
    "caption_column",
    "captions",
    "clip_frames",
    "clip_stride",
    "codec",
    "color",
    "device",
    "dry_run",
    "dtype",
    "ema",
    "format",
    "fps",
    "frame_folders",
    "frames",
    "frechet",
    "frechet_weights",
    "gradients",
    "i3d",
    "input",
    "latents",
    "load",
    "lossless",
    "max_failure_share",
    "output",
    "overwrite",
    "path_column",
    "perceptual",
    "perceptual_weights",
    "read_timeout",
    "reconstructions",
    "revision",
    "scaled",
    "seed",
    "side_by_side",
    "size",
    "store",
    "strict",
    "strips",
    "subfolder",
    "task",
    "timestep",
    "variant",
    "verify",
    "workers",
)

# Keys of CogVideoX's published configs that set up its diffusion model or SAT's trainer.
COGVIDEOX_KEYS = {
    "args": (
        "batch_size",
        "bf16",
        "eval_batch_size",
        "force_inference",
        "force_train",
        "fp16",
        "image2video",
        "input_file",
        "input_type",
        "latent_channels",
        "mode",
        "model_parallel_size",
        "no_load_rng",
        "only_log_video_latents",
        "output_dir",
        "sampling_fps",
        "sampling_image_size",
        "sampling_num_frames",
        "split",
    ),
    "model": (
        "conditioner_config",
        "denoiser_config",
        "disable_first_stage_autocast",
        "latent_input",
        "log_keys",
        "loss_fn_config",
        "network_config",
        "noised_image_all_concat",
        "noised_image_dropout",
        "noised_image_input",
        "not_trainable_prefixes",
        "sampler_config",
    ),
    "deepspeed": (
        "activation_checkpointing",
        "hysteresis",
        "loss_scale",
        "loss_scale_window",
        "min_loss_scale",
        "steps_per_print",
        "wall_clock_breakdown",
        "zero_allow_untested_optimizer",
        "zero_optimization.cpu_offload",
        "zero_optimization.load_from_fp32_weights",
    ),
}
OUR_KEYS = {
    "args.batch_size": "deepspeed.train_batch_size to train",
    "args.bf16": "deepspeed.bf16.enabled to train, or --dtype to sample",
    "args.fp16": "deepspeed.fp16.enabled to train, or --dtype to sample",
}


@dataclass(frozen=True)
class ModelSettings:
    """The `model` section. Each block is a checked `target`/`params` dict, or None where none is given."""

    autoencoder: dict[str, Any] | None
    loss_config: dict[str, Any] | None
    scale_factor: float | None

    @property
    def params(self) -> dict[str, Any]:
        """A copy of the autoencoder's `params`."""
        return dict((self.autoencoder or {}).get("params") or {})


@dataclass(frozen=True)
class Settings(Generic[Args]):
    """The checked `args`, `model` and `plan` sections."""

    args: Args
    model: ModelSettings
    plan: Plan | None  # None with neither a `plan` section nor a `cp_size`


@dataclass(frozen=True)
class _ModelSection:
    target: str | None = None
    params: dict[str, Any] | None = None
    first_stage_config: dict[str, Any] | None = None
    loss_config: dict[str, Any] | None = None
    scale_factor: float | None = None


def read_settings(config: Config, args: type[Args]) -> Settings[Args]:
    """Read `config` for training or for sampling, whose `args` section is the dataclass `args`.

    The keys of the other are ignored, so that one file can serve both.
    CogVideoX's keys are removed from `config`.
    """
    _remove_cogvideox_keys(config)
    of_the_other = {*SAMPLING_KEYS, *_field_names(TrainArgs)} - _field_names(args)
    own_args = config.section("args", args, tolerate=of_the_other)
    model = _read_model(config)
    return Settings(own_args, model, _read_plan(config, model))


def _read_plan(config: Config, model: ModelSettings) -> Plan | None:
    """The model's `cp_size` is the default of `plan.time`."""
    plan = config.section("plan", Plan) if config.get("plan") else None
    if (cp_size := model.params.get("cp_size")) and config.get("plan.time") is None:
        return dataclasses.replace(plan or Plan(), time=cp_size)
    return plan


def _remove_cogvideox_keys(config: Config) -> None:
    keys = (f"{section}.{name}" for section, names in COGVIDEOX_KEYS.items() for name in names)
    if removed := [key for key in keys if config.remove(key)]:
        named = (f"{key} (use {OUR_KEYS[key]})" if key in OUR_KEYS else key for key in removed)
        logger.info("Ignoring CogVideoX's keys that mean nothing here: %s.", ", ".join(named))


def _read_model(config: Config) -> ModelSettings:
    section = config.section("model", _ModelSection)
    if section.first_stage_config is None:
        autoencoder = config.target("model", tolerate=_field_names(_ModelSection) - {"target", "params"})
    elif section.target or section.params:
        key = "model.target" if section.target else "model.params"
        raise UserError(
            f"Both {key} (in {config.origin(key)}) and model.first_stage_config (in "
            f"{config.origin('model.first_stage_config')}) describe the autoencoder. Keep one of them."
        )
    else:
        autoencoder = config.target("model.first_stage_config")
    return ModelSettings(autoencoder, config.target("model.loss_config"), section.scale_factor)


def _field_names(cls: type) -> set[str]:
    return {field.name for field in dataclasses.fields(cls)}
