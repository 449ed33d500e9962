"""The config that Lightricks' safetensors files carry in their header."""

import json
from collections.abc import Mapping
from typing import Any, get_args

from sgm.errors import UserError
from sgm.parallel.exchange import Border
from vae_modules.weights.family import Params
from vae_modules.weights.options import read_number, require

# What our networks always do. Other values may come with weights of the same shapes.
_FIXED = {"dims": 3, "norm_layer": "pixel_norm", "latent_log_var": "uniform"}
# Convolutions with the weights of `compress_all`, but with a stride along only some axes.
_PARTIAL_STRIDES = ("compress_time", "compress_space", "compress_all_x_y")
_FLAGS = {"causal_decoder": "causal", "timestep_conditioning": "timestep_conditioning"}


def vae_config(metadata: Mapping[str, str]) -> Params | None:
    """Return the VAE's part of a header's `config`, or None if it has none."""
    try:
        config = json.loads(metadata.get("config", "{}"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"the `config` in its header is not valid JSON ({error}).") from error
    vae = config.get("vae") if isinstance(config, dict) else None
    return vae if isinstance(vae, dict) else None


def stated_params(config: Params, steps: list[str], default_padding: str) -> tuple[Params, Params]:
    """Return the params that `config` settles, for a decoder with these `steps` and that default."""
    require(_FIXED | config, **_FIXED)
    if partial := [name for name, _ in _blocks(config, "encoder") if name in _PARTIAL_STRIDES]:
        raise UserError(f"its header gives the encoder a `{partial[0]}` block, which is not supported.")

    stated: Params = {ours: bool(config[theirs]) for theirs, ours in _FLAGS.items() if theirs in config}
    if "decode_timestep" in config:
        stated["timestep"] = read_number(config, "decode_timestep", 0.0)
    if blocks := _blocks(config, "decoder"):
        stated["upsample_residual"] = _shortcuts(blocks, steps)
    return _padding(config, "encoder", "zeros"), _padding(config, "decoder", default_padding) | stated


def _padding(config: Params, network: str, default: str) -> Params:
    mode = config.get("spatial_padding_mode", config.get(f"{network}_spatial_padding_mode"))
    if mode is None:
        mode = default
    if mode not in get_args(Border):
        raise UserError(f"its header pads with {mode!r}. Supported: {', '.join(get_args(Border))}.")
    return {"padding_mode": mode}


def _blocks(config: Params, network: str) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and the options of each block, finest first. A bare count has no options."""
    blocks: Any = config.get(f"{network}_blocks", config.get("blocks", []))
    try:
        return [(str(name), options if isinstance(options, dict) else {}) for name, options in blocks]
    except (TypeError, ValueError) as error:
        raise UserError(f"its header does not list the {network}'s blocks as [name, options].") from error


def _shortcuts(blocks: list[tuple[str, dict[str, Any]]], steps: list[str]) -> list[bool]:
    """Return whether each step has a shortcut. Lightricks' code gives one to `compress_all` alone."""
    flags = [
        name == "compress_all" and bool(options.get("residual"))
        for name, options in blocks
        if name.startswith("compress")
    ]
    if len(flags) != (count := sum(step != "none" for step in steps)):
        raise UserError(f"its header lists {len(flags)} upsamplers, and it has the weights of {count}.")
    return [step != "none" and flags.pop(0) for step in steps]
