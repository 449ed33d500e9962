"""Read a training config: fill in its defaults, and check every section."""

import copy
from dataclasses import dataclass
from typing import Any

from sgm.config import Config
from sgm.errors import UserError
from sgm.runs.args import TrainArgs
from sgm.training.run_data import CLIP_DATASET
from sgm.training.settings import DEFAULT_OPTIMIZER, DEFAULT_RATE, DeepSpeedSettings
from vae_modules.settings import SECTIONS, Settings, read_settings
from vae_modules.training.idle_keys import idle_keys
from vae_modules.training.stated_parts import stated_parts
from vae_modules.weights.family import AUTOENCODER, Params

# The target of a block that gives only params, or is absent.
_DEFAULT_TARGETS = {"data": CLIP_DATASET, "deepspeed.optimizer": DEFAULT_OPTIMIZER}
# Keys of SAT and DeepSpeed, for which the nearest valid key would mislead.
_ELSEWHERE = {
    "args.lr": "Set the rate as deepspeed.optimizer.params.lr.",
    "deepspeed.optimizer.type": f"Give a class as deepspeed.optimizer.target, such as {DEFAULT_OPTIMIZER}.",
    "deepspeed.scheduler.type": "Set args.warmup and args.lr_decay_style, or a PyTorch class as its target.",
}


@dataclass(frozen=True)
class TrainSettings(Settings[TrainArgs]):
    """A checked training config.

    Attributes:
        values: All of it as nested dicts, with the defaults filled in. Checkpoints record this.
        parts: What it says of the networks and the regulariser. See `stated_parts`.
        idle: Its keys that would do nothing, each with the reason.
    """

    deepspeed: DeepSpeedSettings
    values: dict[str, Any]
    parts: Params
    idle: dict[str, str]


def read_train_settings(config: Config) -> TrainSettings:
    """Check `config` as far as that needs no model, run or data. It stays as it is."""
    config = copy.deepcopy(config)
    config.check_sections(SECTIONS)
    for key, fix in _ELSEWHERE.items():
        if config.get(key) is not None:
            raise UserError(f"In {config.origin(key)}: Unknown key {key}. {fix}")
    _fill_defaults(config)
    idle = idle_keys(config)
    shared = read_settings(config, TrainArgs)
    deepspeed = config.section("deepspeed", DeepSpeedSettings)
    for key in ("data", "deepspeed.optimizer", "deepspeed.scheduler"):
        config.target(key)
    return TrainSettings(
        args=shared.args,
        model=shared.model,
        plan=shared.plan,
        deepspeed=deepspeed,
        values=config.to_dict(),
        parts=stated_parts(config),
        idle=idle,
    )


def _fill_defaults(config: Config) -> None:
    if config.get("model.params") and not (
        config.get("model.target") or config.get("model.first_stage_config")
    ):
        _set_default(config, "model.target", AUTOENCODER)
    for key, target in _DEFAULT_TARGETS.items():
        block = config.get(key) or {}
        if isinstance(block, dict) and "target" not in block:
            _set_default(config, f"{key}.target", target)
    for name in ("path_column", "caption_column"):  # flags of both commands
        if config.get("data.target") == _DEFAULT_TARGETS["data"] and (column := config.get(f"args.{name}")):
            _set_default(config, f"data.params.{name}", column)
            config.remove(f"args.{name}")
    params = config.get("deepspeed.optimizer.params") or {}
    is_default = config.get("deepspeed.optimizer.target") == DEFAULT_OPTIMIZER
    if is_default and isinstance(params, dict) and "lr" not in params:
        _set_default(config, "deepspeed.optimizer.params.lr", DEFAULT_RATE)


def _set_default(config: Config, key: str, value: Any) -> None:
    for name in reversed(key.split(".")):
        value = {name: value}
    config.merge(value, config.origin(key) or "the defaults")
