"""The config that Lightricks' safetensors files carry in their header. Their readers build from it."""

import json
from collections.abc import Iterator, Mapping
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
_BLOCK_OF_STEP = {"spatial": "compress_space", "temporal": "compress_time", "spatiotemporal": "compress_all"}

_Block = tuple[str, dict[str, Any]]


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


def write_config(encoder: Params, decoder: Params, default_padding: str) -> Params:
    """Return the VAE's config for these networks, or raise `UserError` if it cannot describe them."""
    return {
        "_class_name": "CausalVideoAutoencoder",
        **_FIXED,
        "use_quant_conv": False,
        "scaling_factor": 1.0,
        "in_channels": encoder["image_channels"],
        "out_channels": decoder["image_channels"],
        "latent_channels": encoder["latent_channels"],
        "patch_size": encoder["patch_size"],
        "encoder_base_channels": encoder["widths"][0],
        "decoder_base_channels": decoder["widths"][0],
        "encoder_blocks": list(_encoder_blocks(encoder)),
        "decoder_blocks": list(_decoder_blocks(decoder)),
        **{theirs: decoder[ours] for theirs, ours in _FLAGS.items()},
        **({"decode_timestep": decoder["timestep"]} if decoder["timestep_conditioning"] else {}),
        **_write_padding(encoder["padding_mode"], decoder["padding_mode"], default_padding),
    }


def _write_padding(encoder: str, decoder: str, default: str) -> Params:
    """Readers take one mode for both networks. Without it they differ in the decoder's."""
    if encoder == decoder:
        return {"spatial_padding_mode": encoder}
    if (encoder, decoder) != ("zeros", default):
        raise UserError(
            f"`padding_mode` is {encoder!r} in the encoder and {decoder!r} in the decoder, and the header "
            "has one value for both."
        )
    return {"encoder_spatial_padding_mode": encoder, "decoder_spatial_padding_mode": decoder}


def _encoder_blocks(params: Params) -> Iterator[_Block]:
    widths = params["widths"]
    for level, step in enumerate(params["steps"]):
        yield "res_x", {"num_layers": params["depths"][level]}
        widening = _multiplier(widths[level], widths[level + 1])
        if step in _BLOCK_OF_STEP:
            yield f"{_BLOCK_OF_STEP[step]}_res", {"multiplier": widening}
            continue
        if step == "conv":
            yield "compress_all", {}
        if widening > 1:
            yield "res_x_y", {"multiplier": widening}
    yield "res_x", {"num_layers": params["depths"][-1]}


def _decoder_blocks(params: Params) -> Iterator[_Block]:
    """Finest first, which is the reverse of the order in which they run."""

    def run(level: int) -> _Block:
        return "res_x", {"num_layers": params["depths"][level], "inject_noise": params["inject_noise"][level]}

    widths = params["widths"]
    for level, step in enumerate(params["steps"]):
        yield run(level)
        width = widths[level]
        if step != "none":
            factor = params["upsample_factor"][level]
            has_shortcut = params["upsample_residual"][level]
            if has_shortcut and step != "spatiotemporal":
                raise UserError(f"its {step} upsampler has a shortcut, and only a spatiotemporal one may.")
            yield _BLOCK_OF_STEP[step], {"multiplier": factor, "residual": has_shortcut}
            width *= factor
        if width != widths[level + 1]:
            yield "res_x_y", {"multiplier": _multiplier(width, widths[level + 1])}
    yield run(-1)


def _multiplier(finer: int, coarser: int) -> int:
    if coarser % finer:
        raise UserError(f"its `widths` go from {finer} to {coarser}, and the header has only multiples.")
    return coarser // finer


def _padding(config: Params, network: str, default: str) -> Params:
    mode = config.get("spatial_padding_mode", config.get(f"{network}_spatial_padding_mode"))
    if mode is None:
        mode = default
    if mode not in get_args(Border):
        raise UserError(f"its header pads with {mode!r}. Supported: {', '.join(get_args(Border))}.")
    return {"padding_mode": mode}


def _blocks(config: Params, network: str) -> list[_Block]:
    """Return the name and the options of each block, finest first. A bare count has no options."""
    blocks: Any = config.get(f"{network}_blocks", config.get("blocks", []))
    try:
        return [(str(name), options if isinstance(options, dict) else {}) for name, options in blocks]
    except (TypeError, ValueError) as error:
        raise UserError(f"its header does not list the {network}'s blocks as [name, options].") from error


def _shortcuts(blocks: list[_Block], steps: list[str]) -> list[bool]:
    """Return whether each step has a shortcut. Lightricks' code gives one to `compress_all` alone."""
    flags = [
        name == "compress_all" and bool(options.get("residual"))
        for name, options in blocks
        if name.startswith("compress")
    ]
    if len(flags) != (count := sum(step != "none" for step in steps)):
        raise UserError(f"its header lists {len(flags)} upsamplers, and it has the weights of {count}.")
    return [step != "none" and flags.pop(0) for step in steps]
