"""What a run's model keeps when a config describes it."""

from collections.abc import Mapping
from typing import Any

from vae_modules.weights.family import Params

# The weights fit any value of these, so a default in place of the trained one would go unnoticed.
_TRAINED_WITH = ("norm_window", "timestep")


def as_trained(config: Mapping[str, Any], architecture: Params) -> Params:
    """Return an autoencoder's `config`, with a run's norm windows and timestep wherever it states none."""
    parts = dict(config.get("params") or {})
    for name in ("encoder_config", "decoder_config"):
        given, trained = parts.get(name) or {}, architecture["params"][name]
        if given.get("target") == trained["target"]:
            kept = {key: trained["params"][key] for key in _TRAINED_WITH if key in trained["params"]}
            parts[name] = {**given, "params": {**kept, **(given.get("params") or {})}}
    return {**config, "params": parts}
