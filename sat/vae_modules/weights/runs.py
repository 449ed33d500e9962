"""What a saved model keeps when a config, or a teacher's file, describes it."""

from collections.abc import Container, Mapping
from typing import Any

from sgm.config.schema import plain
from sgm.errors import UserError
from vae_modules.weights.family import Params
from vae_modules.weights.options import TRAINED_WITH


def as_trained(
    config: Mapping[str, Any], architecture: Params, keys: Container[str] = TRAINED_WITH
) -> Params:
    """Return an autoencoder's `config`, with a saved model's value for each of `keys` that it leaves out."""
    parts = dict(config.get("params") or {})
    for name in parts.keys() & {"encoder_config", "decoder_config"}:
        given = plain(parts[name] or {})
        kept = _trained_params(given, architecture.get("params", {}).get(name, {}), keys)
        parts[name] = {**given, "params": {**kept, **(given.get("params") or {})}} if kept else parts[name]
    return {**config, "params": parts}


def as_stated(config: Mapping[str, Any], header: Params) -> Params:
    """Return `config` with the params that a file's `header` settles. It may not contradict them."""
    completed: Params = plain(config)
    for name, stated in header["params"].items():
        given = (completed.get("params") or {}).get(name)
        # LTX's two encoders are one network. A class from elsewhere may have other params.
        if not isinstance(given, dict) or _module(given) != _module(stated):
            continue
        given["params"] = params = stated["params"] | (given.get("params") or {})
        for key, value in stated["params"].items():
            if key != "timestep" and params[key] != value:  # a timestep is a choice
                raise UserError(
                    f"by its header, the {name.removesuffix('_config')}'s `{key}` is {value!r}, and "
                    f"the config says {params[key]!r}. Leave that key, or the config, out."
                )
    return completed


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


def _module(block: Params) -> str:
    return str(block.get("target")).rpartition(".")[0]


def _trained_params(given: Mapping[str, Any], trained: Params, keys: Container[str] = TRAINED_WITH) -> Params:
    if given.get("target") != trained.get("target"):
        return {}
    return {key: value for key, value in trained.get("params", {}).items() if key in keys}
