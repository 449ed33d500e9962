"""The weight adapters for LTX-Video and LTX-2: their diffusers configs. `ltx_files` has Lightricks' own."""

import json
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import OtherTools
from sgm.io.tensor_files import Tensors
from vae_modules.ltx import CELLS
from vae_modules.weights import ltx_files
from vae_modules.weights.family import Family, Inference, Params, scale_to_store, write_weights
from vae_modules.weights.ltx_header import stated_params, vae_config, write_config
from vae_modules.weights.names import rename
from vae_modules.weights.options import (
    MAX_BLOCKS,
    read_count,
    read_counts,
    read_depth,
    read_factor,
    read_number,
    require,
    require_equal,
)
from vae_modules.weights.shapes import read_statistics

# diffusers' config has no option for it, and keeps a key with an underscore without reading it.
_TIMESTEP_KEY = "_decode_timestep"
_SHARED_DEFAULTS: Params = {
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 128,
    "timestep_conditioning": False,
    "patch_size": 4,
    "patch_size_t": 1,
    "resnet_norm_eps": 1e-6,
    "scaling_factor": 1.0,
    "encoder_causal": True,
    "spatial_compression_ratio": None,
    "temporal_compression_ratio": None,
}


class _Lightricks(Family):
    """What the two families share. Their configs differ in how they list the levels."""

    decoder_target = "vae_modules.ltx.LTXDecoder"
    other_tensors = ("latents_mean", "latents_std", "per_channel_statistics.")
    other_tools = OtherTools(comfy_scale="statistics")
    unrecorded_params: ClassVar[Mapping[str, Params]] = {decoder_target: {"timestep": 0.0}}
    file_suffixes = (".safetensors",)
    file_format = "Lightricks' single file"
    is_ltx2: ClassVar[bool]
    shortcut_conv: ClassVar[str]  # diffusers' name
    default_padding: ClassVar[str]  # of the decoder, in Lightricks' code for this family

    @abstractmethod
    def read_levels(self, config: Params) -> tuple[Params, Params]:
        """Return the params that the two families' configs state in different ways."""

    @abstractmethod
    def write_levels(self, encoder: Params, decoder: Params) -> Params:
        """The inverse of `read_levels`."""

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        require(config, patch_size_t=1, encoder_causal=True)
        shared: Params = {name: read_count(config, name) for name in ("latent_channels", "patch_size")}
        shared["norm_eps"] = read_number(config, "resnet_norm_eps", 1e-6)
        encoder, decoder = self.read_levels(config)
        levels = len(encoder["widths"]) - 1
        depths = _depths(config, "layers_per_block")
        encoder |= {
            "depths": [*depths[:levels], depths[-1]],
            "image_channels": read_count(config, "in_channels"),
        }

        # diffusers reads the decoder's lists from their ends.
        inputs = read_counts(config, "decoder_block_out_channels")
        levels = len(inputs)
        factors = read_counts(config, "upsample_factor")[-levels:]
        scaled = _flags(config, "decoder_spatio_temporal_scaling", levels)[-levels:]
        decoder |= {
            "widths": [
                *(width // factor for width, factor in zip(inputs, factors, strict=False)),
                inputs[-1],
            ],
            "depths": _depths(config, "decoder_layers_per_block")[-levels - 1 :],
            "steps": [step if on else "none" for step, on in zip(decoder["steps"], scaled, strict=False)],
            "upsample_factor": factors,
            "upsample_residual": _flags(config, "upsample_residual", levels)[-levels:],
            "inject_noise": _flags(config, "decoder_inject_noise", levels + 1)[-levels - 1 :],
            "timestep_conditioning": bool(config["timestep_conditioning"]),
            "causal": bool(config["decoder_causal"]),
            "image_channels": read_count(config, "out_channels"),
        }
        if config.get(_TIMESTEP_KEY) is not None:
            decoder["timestep"] = read_number(config, _TIMESTEP_KEY, 0.0)
        return shared | encoder, shared | decoder

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        require_equal(encoder, decoder, "patch_size", "norm_eps")
        cells = [CELLS.get(step, (2, 2)) for step in encoder["steps"] if step != "none"]
        return {
            "in_channels": encoder["image_channels"],
            "out_channels": decoder["image_channels"],
            "latent_channels": encoder["latent_channels"],
            "patch_size": encoder["patch_size"],
            "resnet_norm_eps": encoder["norm_eps"],
            "layers_per_block": list(encoder["depths"]),
            "spatio_temporal_scaling": [step != "none" for step in encoder["steps"]],
            "downsample_type": ["conv" if step == "none" else step for step in encoder["steps"]],
            "decoder_block_out_channels": _decoder_inputs(decoder),
            "decoder_layers_per_block": list(decoder["depths"]),
            "decoder_spatio_temporal_scaling": [step != "none" for step in decoder["steps"]],
            "decoder_inject_noise": list(decoder["inject_noise"]),
            "upsample_residual": list(decoder["upsample_residual"]),
            "upsample_factor": list(decoder["upsample_factor"]),
            "timestep_conditioning": decoder["timestep_conditioning"],
            **({_TIMESTEP_KEY: decoder["timestep"]} if decoder["timestep_conditioning"] else {}),
            "decoder_causal": decoder["causal"],
            "spatial_compression_ratio": encoder["patch_size"] * math.prod(space for _, space in cells),
            "temporal_compression_ratio": math.prod(time for time, _ in cells),
            **self.write_levels(encoder, decoder),
        }

    def diffusers_key(self, key: str, params: Params) -> str:
        return rename(
            ltx_files.layer_key(key),
            (r"conv_shortcut\.norm", "norm3"),
            (r"conv_shortcut\.conv", self.shortcut_conv),
            (r"sampler\.", "samplers.0."),
        )

    def original_key(self, key: str, params: Params) -> str:
        return ltx_files.original_key(key, params)

    def infer(self, tensors: Tensors) -> Inference | None:
        inferred = ltx_files.infer(tensors)
        if inferred is None or ltx_files.is_ltx2(inferred[0], inferred[1]) != self.is_ltx2:
            return None
        return inferred

    def infer_from_diffusers(self, tensors: Tensors) -> Inference | None:
        has_attention = any(key.startswith("encoder.mid_block.attentions.") for key in tensors)
        if has_attention or "encoder.mid_block.resnets.0.conv1.conv.weight" not in tensors:
            return None
        return self.infer(ltx_files.from_diffusers_names(tensors))

    def read_scale(self, config: Params) -> LatentScale:
        return read_factor(self.diffusers_defaults | config)

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        return {"scaling_factor": scale.scaling_factor}

    def read_buffers(self, config: Params, tensors: Tensors) -> LatentScale:
        mean, std = read_statistics(tensors, ("latents_mean", "latents_std"), config["latent_channels"])
        return replace(self.read_scale(config), mean=mean, std=std)

    def write_buffers(self, scale: LatentScale, config: Params) -> Tensors:
        mean, std = replace(scale, scaling_factor=1).as_statistics(config["latent_channels"])
        return {"latents_mean": torch.tensor(mean), "latents_std": torch.tensor(std)}

    def read_header(self, metadata: Mapping[str, str], decoder: Params) -> tuple[Params, Params] | None:
        config = vae_config(metadata)
        if config is None:
            return None
        return stated_params(config, decoder["steps"], self.default_padding)

    def assumptions(self, encoder: Params, decoder: Params) -> str | None:
        # A release's upsamplers tell its version, and so its padding and its shortcuts.
        factors = set(decoder["upsample_factor"])
        is_uniform = set(decoder["steps"]) <= {"spatiotemporal", "none"}
        is_0_9_0 = is_uniform and factors == {1} and not decoder["timestep_conditioning"]
        is_2_3 = not is_uniform and ltx_files.is_ltx2(encoder, decoder)
        if is_0_9_0 or is_2_3 or all(decoder["upsample_residual"]):
            return None
        return "its upsamplers have no shortcuts, and no release has ones of these shapes"

    def check_file(self, encoder: Params, decoder: Params, tensors: Tensors) -> None:
        require(encoder, image_channels=3)
        write_config(encoder, decoder, self.default_padding)
        in_header = ("timestep", "padding_mode", "causal", "upsample_residual")
        self.require_shown(encoder, decoder, ltx_files.infer(tensors), stated=in_header)

    def write_file(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        statistics = ltx_files.statistics(scale_to_store(vae, self.file_format), vae.latent_channels)
        config = write_config(vae.encoder.params, vae.decoder.params, self.default_padding)
        write_weights(tensors | statistics, path, self.header(vae) | {"config": json.dumps({"vae": config})})


class LTXVideo(_Lightricks):
    name = "LTX-Video"
    diffusers_class = "AutoencoderKLLTXVideo"
    encoder_target = "vae_modules.ltx.LTXEncoder"
    is_ltx2 = False
    shortcut_conv = "conv_shortcut.conv"
    default_padding = "zeros"
    diffusers_defaults: ClassVar[Params] = _SHARED_DEFAULTS | {
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["LTXVideoDownBlock3D"] * 4,
        "decoder_block_out_channels": [128, 256, 512, 512],
        "layers_per_block": [4, 3, 3, 3, 4],
        "decoder_layers_per_block": [4, 3, 3, 3, 4],
        "spatio_temporal_scaling": [True, True, True, False],
        "decoder_spatio_temporal_scaling": [True, True, True, False],
        "decoder_inject_noise": [False] * 5,
        "downsample_type": ["conv"] * 4,
        "upsample_residual": [False] * 4,
        "upsample_factor": [1] * 4,
        "decoder_causal": False,
    }

    def read_levels(self, config: Params) -> tuple[Params, Params]:
        widths = read_counts(config, "block_out_channels")
        kinds = set(_names(config, "down_block_types"))
        if kinds == {"LTXVideoDownBlock3D"}:  # before version 0.9.5
            steps = ["conv"] * len(widths)
            widths.append(widths[-1])
        elif kinds == {"LTXVideo095DownBlock3D"}:
            steps = _names(config, "downsample_type")
        else:
            raise UserError(
                f"`down_block_types` is {config['down_block_types']}, and must be of one known kind."
            )
        decoder = {"steps": ["spatiotemporal"] * MAX_BLOCKS, "padding_mode": "zeros"}
        return {"widths": widths, "steps": _encoder_steps(config, steps[: len(widths) - 1])}, decoder

    def write_levels(self, encoder: Params, decoder: Params) -> Params:
        for params in (encoder, decoder):
            require(params, padding_mode="zeros")
        if set(decoder["steps"]) - {"spatiotemporal", "none"}:
            raise UserError("each step of its decoder doubles both time and space, or neither.")
        widths = list(encoder["widths"])
        levels = len(encoder["steps"])
        if set(encoder["steps"]).isdisjoint(CELLS) and widths[-1] == widths[-2]:
            return {"block_out_channels": widths[:-1], "down_block_types": ["LTXVideoDownBlock3D"] * levels}
        _require_no_transitions(encoder)
        return {"block_out_channels": widths, "down_block_types": ["LTXVideo095DownBlock3D"] * levels}


class LTX2(_Lightricks):
    name = "LTX-2"
    diffusers_class = "AutoencoderKLLTX2Video"
    encoder_target = "vae_modules.ltx.LTX2Encoder"
    is_ltx2 = True
    shortcut_conv = "conv_shortcut"
    default_padding = "reflect"
    diffusers_defaults: ClassVar[Params] = _SHARED_DEFAULTS | {
        "block_out_channels": [256, 512, 1024, 2048],
        "down_block_types": ["LTX2VideoDownBlock3D"] * 4,
        "decoder_block_out_channels": [256, 512, 1024],
        "layers_per_block": [4, 6, 6, 2, 2],
        "decoder_layers_per_block": [5, 5, 5, 5],
        "spatio_temporal_scaling": [True] * 4,
        "decoder_spatio_temporal_scaling": [True] * 3,
        "decoder_inject_noise": [False] * 4,
        "downsample_type": ["spatial", "temporal", "spatiotemporal", "spatiotemporal"],
        "upsample_type": ["spatiotemporal"] * 3,
        "upsample_residual": [True] * 3,
        "upsample_factor": [2] * 3,
        "decoder_causal": True,
        "encoder_spatial_padding_mode": "zeros",
        "decoder_spatial_padding_mode": "reflect",
    }

    def read_levels(self, config: Params) -> tuple[Params, Params]:
        widths = read_counts(config, "block_out_channels")
        encoder = {
            "widths": [read_count(config, "latent_channels"), *widths],
            "steps": _encoder_steps(config, _names(config, "downsample_type")[: len(widths)]),
            "padding_mode": config["encoder_spatial_padding_mode"],
        }
        # This list alone begins at the coarsest level.
        steps = _names(config, "upsample_type")[: len(read_counts(config, "decoder_block_out_channels"))]
        return encoder, {"steps": steps[::-1], "padding_mode": config["decoder_spatial_padding_mode"]}

    def write_levels(self, encoder: Params, decoder: Params) -> Params:
        _require_no_transitions(encoder)
        if encoder["widths"][0] != encoder["latent_channels"]:
            raise UserError("its encoder's first level is as wide as the latent.")
        return {
            "block_out_channels": list(encoder["widths"][1:]),
            "down_block_types": ["LTX2VideoDownBlock3D"] * len(encoder["steps"]),
            "upsample_type": [step if step in CELLS else "spatiotemporal" for step in decoder["steps"][::-1]],
            "encoder_spatial_padding_mode": encoder["padding_mode"],
            "decoder_spatial_padding_mode": decoder["padding_mode"],
        }


def _names(config: Params, name: str) -> list[str]:
    values = config[name]
    if not (isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)):
        raise UserError(f"`{name}` is {values!r}, and must be a list of names.")
    return list(values)


def _flags(config: Params, name: str, count: int) -> list[bool]:
    """A list of flags, or one for all `count` levels."""
    values = [config[name]] * count if isinstance(config[name], bool) else config[name]
    if not isinstance(values, list | tuple) or len(values) < count:
        raise UserError(f"`{name}` is {values!r}, and must have {count} flags.")
    return [bool(value) for value in values]


def _depths(config: Params, name: str) -> list[int]:
    return [read_depth({name: depth}, name) for depth in read_counts(config, name)]


def _encoder_steps(config: Params, steps: list[str]) -> list[str]:
    scaled = _flags(config, "spatio_temporal_scaling", len(steps))
    return [step if on else "none" for step, on in zip(steps, scaled, strict=False)]


def _decoder_inputs(decoder: Params) -> list[int]:
    """The width before each step, as diffusers lists it. Refuses a change of width that diffusers lacks."""
    widths = decoder["widths"]
    factors = decoder["upsample_factor"]
    inputs = [width * factor for width, factor in zip(widths, factors, strict=False)]
    for index, (step, factor) in enumerate(zip(decoder["steps"], factors, strict=True)):
        needs_block = inputs[index] != widths[index + 1]
        is_plain = factor == 1 and not (decoder["timestep_conditioning"] or decoder["inject_noise"][index])
        may_have_block = is_plain and index < len(factors) - 1
        if (needs_block and not may_have_block) or (step == "none" and factor > 1):
            raise UserError(f"it cannot go from {widths[index + 1]} to {widths[index]} wide in this decoder.")
    return inputs


def _require_no_transitions(encoder: Params) -> None:
    if any(part.endswith("conv_out") for part in ltx_files.encoder_parts(encoder)):
        raise UserError("only a step that folds voxels into the channels can change its encoder's width.")
