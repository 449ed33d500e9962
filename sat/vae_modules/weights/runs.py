"""What a saved model keeps when a config, or a teacher's file, describes it."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from sgm.config.schema import plain
from sgm.errors import UserError
from vae_modules.weights.family import Params

# The weights fit any value of these, so a default in place of the trained one would go unnoticed.
_TRAINED_WITH = ("norm_window", "norm_groups", "timestep", "padding_mode", "causal", "upsample_residual")


def as_trained(config: Mapping[str, Any], architecture: Params) -> Params:
    """Return an autoencoder's `config`, with a run's value for each of those params that it leaves out."""
    parts = dict(config.get("params") or {})
    for name in parts.keys() & {"encoder_config", "decoder_config"}:
        given: Any = parts[name] or {}
        given = OmegaConf.to_container(given, resolve=True) if isinstance(given, DictConfig) else given
        kept = _trained_params(given, architecture.get("params", {}).get(name, {}))
        parts[name] = {**given, "params": {**kept, **(given.get("params") or {})}} if kept else parts[name]
    return {**config, "params": parts}


def as_stated(config: Mapping[str, Any], header: Params) -> Params:
    """The same for the architecture that a file's `header` states, which `config` may not contradict."""
    config = as_trained(config, header)
    for name in config["params"].keys() & {"encoder_config", "decoder_config"}:
        given = config["params"][name] or {}
        for key, value in _trained_params(given, header["params"][name]).items():
            if key != "timestep" and plain(given["params"][key]) != plain(value):  # a timestep is a choice
                raise UserError(
                    f"its header says that the {name.removesuffix('_config')}'s `{key}` is {value!r}, and "
                    f"the config says {given['params'][key]!r}. Leave that key, or the config, out."
                )
    return config


def as_taught(teacher: Params, record: Params) -> Params:
    """Return a teacher's architecture, set as it was for the student whose checkpoint has this `record`."""
    parts = teacher["params"]
    # Format 1 has only the encoder, which the student shares. Its teachers decoded at timestep 0.
    decoder = parts["decoder_config"]
    untimed = decoder | {"params": {"timestep": 0.0} if "timestep" in decoder["params"] else {}}
    first_format = record["architecture"]["params"] | {"decoder_config": untimed}
    taught = record["teacher_architecture"]["params"] if "teacher_architecture" in record else first_format
    networks = {
        name: parts[name] | {"params": parts[name]["params"] | _trained_params(parts[name], taught[name])}
        for name in ("encoder_config", "decoder_config")
    }
    return teacher | {"params": parts | networks}


def _trained_params(given: Mapping[str, Any], trained: Params) -> Params:
    if given.get("target") != trained.get("target"):
        return {}
    return {key: value for key, value in trained.get("params", {}).items() if key in _TRAINED_WITH}
