"""What a run's model keeps when a config, or a teacher's file, describes it."""

from collections.abc import Mapping
from typing import Any

from vae_modules.weights.family import Params

# The weights fit any value of these, so a default in place of the trained one would go unnoticed.
_TRAINED_WITH = ("norm_window", "timestep", "padding_mode")


def as_trained(config: Mapping[str, Any], architecture: Params) -> Params:
    """Return an autoencoder's `config`, with a run's value for each of those params that it leaves out."""
    parts = dict(config.get("params") or {})
    for name in parts.keys() & {"encoder_config", "decoder_config"}:
        given = parts[name] or {}
        kept = _trained_params(given, architecture.get("params", {}).get(name, {}))
        parts[name] = {**given, "params": {**kept, **(given.get("params") or {})}} if kept else parts[name]
    return {**config, "params": parts}


def with_trained_encoder(teacher: Params, student: Params) -> Params:
    """Return a teacher's architecture, with its encoder set as it was when a run's student shared it."""
    encoder = teacher["params"]["encoder_config"]
    params = encoder["params"] | _trained_params(encoder, student["params"]["encoder_config"])
    return teacher | {"params": teacher["params"] | {"encoder_config": encoder | {"params": params}}}


def _trained_params(given: Mapping[str, Any], trained: Params) -> Params:
    if given.get("target") != trained.get("target"):
        return {}
    return {key: value for key, value in trained.get("params", {}).items() if key in _TRAINED_WITH}
