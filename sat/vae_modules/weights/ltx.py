"""The weight adapters for LTX-Video and LTX-2: diffusers' format, and Lightricks' own files."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import OtherTools
from sgm.io.tensor_files import Tensors
from vae_modules.ltx import CELLS
from vae_modules.weights.family import (
    MAX_DEPTH,
    Family,
    Naming,
    Params,
    count_numbered,
    infer_size,
    read_count,
    read_counts,
    read_factor,
    read_number,
    read_statistics,
    rename,
    require,
    require_equal,
)
from vae_modules.weights.ltx_header import stated_params, vae_config

_STEP_BY_VOXELS = {time * space**2: step for step, (time, space) in CELLS.items()}
# diffusers' config has no option for it, and keeps a key with an underscore without reading it.
_TIMESTEP_KEY = "_decode_timestep"
_ORIGINAL_STATISTICS = ("per_channel_statistics.mean-of-means", "per_channel_statistics.std-of-means")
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
    shortcut_conv: ClassVar[str]  # diffusers' name
    default_padding: ClassVar[str]  # of the decoder, in Lightricks' code for this family

    def read_levels(self, config: Params) -> tuple[Params, Params]:
        """Return the params that the two families' configs state in different ways."""
        raise NotImplementedError

    def write_levels(self, encoder: Params, decoder: Params) -> Params:
        """The inverse of `read_levels`."""
        raise NotImplementedError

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
        widths, factors = decoder["widths"], decoder["upsample_factor"]
        inputs = [width * factor for width, factor in zip(widths, factors, strict=False)]
        for index, (step, factor) in enumerate(zip(decoder["steps"], factors, strict=True)):
            needs_block = inputs[index] != widths[index + 1]
            is_plain = factor == 1 and not (
                decoder["timestep_conditioning"] or decoder["inject_noise"][index]
            )
            if (needs_block and (index == len(factors) - 1 or not is_plain)) or (
                step == "none" and factor > 1
            ):
                raise UserError(
                    f"it cannot go from {widths[index + 1]} to {widths[index]} wide in this decoder."
                )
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
            "decoder_block_out_channels": inputs,
            "decoder_layers_per_block": list(decoder["depths"]),
            "decoder_spatio_temporal_scaling": [step != "none" for step in decoder["steps"]],
            "decoder_inject_noise": list(decoder["inject_noise"]),
            "upsample_residual": list(decoder["upsample_residual"]),
            "upsample_factor": list(factors),
            "timestep_conditioning": decoder["timestep_conditioning"],
            **({_TIMESTEP_KEY: decoder["timestep"]} if decoder["timestep_conditioning"] else {}),
            "decoder_causal": decoder["causal"],
            "spatial_compression_ratio": encoder["patch_size"] * math.prod(space for _, space in cells),
            "temporal_compression_ratio": math.prod(time for time, _ in cells),
            **self.write_levels(encoder, decoder),
        }

    def diffusers_key(self, key: str, params: Params) -> str:
        return rename(
            _layer_key(key),
            (r"conv_shortcut\.norm", "norm3"),
            (r"conv_shortcut\.conv", self.shortcut_conv),
            (r"sampler\.", "samplers.0."),
        )

    def namings(self) -> list[Naming]:
        return [self.diffusers_key, original_key]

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

    def read_header(
        self, metadata: Mapping[str, str], encoder: Params, decoder: Params
    ) -> tuple[Params, Params] | None:
        config = vae_config(metadata)
        if config is None:
            return None
        return stated_params(config, encoder, decoder | {"padding_mode": self.default_padding})

    def assumptions(self, encoder: Params, decoder: Params) -> str | None:
        # A release's upsamplers tell its version, and so its padding and its shortcuts.
        factors, is_uniform = (
            set(decoder["upsample_factor"]),
            set(decoder["steps"]) <= {"spatiotemporal", "none"},
        )
        is_0_9_0 = is_uniform and factors == {1} and not decoder["timestep_conditioning"]
        is_2_3 = not is_uniform and _is_ltx2(encoder, decoder)
        if is_0_9_0 or is_2_3 or all(decoder["upsample_residual"]):
            return None
        return "its upsamplers have no shortcuts, and no release has ones of these shapes"


class LTXVideo(_Lightricks):
    name = "LTX-Video"
    diffusers_class = "AutoencoderKLLTXVideo"
    encoder_target = "vae_modules.ltx.LTXEncoder"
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
        widths, kinds = read_counts(config, "block_out_channels"), set(_names(config, "down_block_types"))
        if kinds == {"LTXVideoDownBlock3D"}:  # before version 0.9.5
            widths, steps = [*widths, widths[-1]], ["conv"] * len(widths)
        elif kinds == {"LTXVideo095DownBlock3D"}:
            steps = _names(config, "downsample_type")
        else:
            raise UserError(
                f"`down_block_types` is {config['down_block_types']}, and must be of one known kind."
            )
        decoder = {"steps": ["spatiotemporal"] * MAX_DEPTH, "padding_mode": "zeros"}
        return {"widths": widths, "steps": _encoder_steps(config, steps[: len(widths) - 1])}, decoder

    def write_levels(self, encoder: Params, decoder: Params) -> Params:
        for params in (encoder, decoder):
            require(params, padding_mode="zeros")
        if set(decoder["steps"]) - {"spatiotemporal", "none"}:
            raise UserError("each step of its decoder doubles both time and space, or neither.")
        widths, levels = list(encoder["widths"]), len(encoder["steps"])
        if set(encoder["steps"]).isdisjoint(CELLS) and widths[-1] == widths[-2]:
            return {"block_out_channels": widths[:-1], "down_block_types": ["LTXVideoDownBlock3D"] * levels}
        _require_no_transitions(encoder)
        return {"block_out_channels": widths, "down_block_types": ["LTXVideo095DownBlock3D"] * levels}

    def infer(self, tensors: Tensors) -> tuple[Params, Params, LatentScale] | None:
        inferred = _infer(tensors)
        return None if inferred is None or _is_ltx2(*inferred[:2]) else inferred


class LTX2(_Lightricks):
    name = "LTX-2"
    diffusers_class = "AutoencoderKLLTX2Video"
    encoder_target = "vae_modules.ltx.LTX2Encoder"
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

    def infer(self, tensors: Tensors) -> tuple[Params, Params, LatentScale] | None:
        inferred = _infer(tensors)
        return inferred if inferred is not None and _is_ltx2(*inferred[:2]) else None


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
    return [read_count({name: depth}, name, MAX_DEPTH) for depth in read_counts(config, name)]


def _encoder_steps(config: Params, steps: list[str]) -> list[str]:
    scaled = _flags(config, "spatio_temporal_scaling", len(steps))
    return [step if on else "none" for step, on in zip(steps, scaled, strict=False)]


def _require_no_transitions(encoder: Params) -> None:
    if any(part.endswith("conv_out") for part in _parts(encoder)):
        raise UserError("only a step that folds voxels into the channels can change its encoder's width.")


def _layer_key(key: str) -> str:
    """Return `key` with the names that both formats give the layers within a block."""
    return rename(
        key,
        (r"noise\.(\d)\.weight", lambda match: f"per_channel_scale{int(match[1]) + 1}"),
        (r"(scale_shift_table|timestep_scale_multiplier)\.weight", r"\1"),
        (r"time_embedder\.", "time_embedder.timestep_embedder."),
        (r"(conv_in|conv_out|conv1|conv2|downsampler)\.(weight|bias)", r"\1.conv.\2"),
        (r"sampler\.0\.", "sampler.conv.conv."),
    )


def _parts(params: Params) -> Iterator[str]:
    """Yield our names for the parts that Lightricks' files number in one list, in its order."""
    widths, steps = params["widths"], params["steps"]
    if "upsample_factor" not in params:
        for level, step in enumerate(steps):
            changes = step not in CELLS and widths[level] != widths[level + 1]
            names = ["", *[".downsampler"] * (step != "none"), *[".conv_out"] * changes]
            yield from (f"down_blocks.{level}{name}" for name in names)
        yield "mid_block"
        return
    yield "mid_block"
    for level, index in enumerate(reversed(range(len(steps)))):
        is_step = steps[index] != "none"
        changes = widths[index] * (params["upsample_factor"][index] if is_step else 1) != widths[index + 1]
        names = [*[".conv_in"] * changes, *[".upsampler"] * is_step, ""]
        yield from (f"up_blocks.{level}{name}" for name in names)


def original_key(key: str, params: Params) -> str:
    """Return the name of our `key` in Lightricks' files."""
    half, _, key = _layer_key(key).partition(".")
    owners = [(part, index) for index, part in enumerate(_parts(params)) if key.startswith(f"{part}.")]
    if owners:
        part, index = max(owners, key=lambda owner: len(owner[0]))
        key = f"{'down' if half == 'encoder' else 'up'}_blocks.{index}{key.removeprefix(part)}"
    return f"{half}." + rename(
        key,
        ("resnets", "res_blocks"),
        (r"conv_shortcut\.norm", "norm3.norm"),
        (r"conv_shortcut\.conv", "conv_shortcut"),
        (r"^(time_embedder|scale_shift_table)", r"last_\1"),
    )


class _Run(NamedTuple):
    """A run of residual blocks in one of Lightricks' files, and what leads on to the next."""

    width: int
    depth: int
    is_noisy: bool
    convs: Tensors  # the weights of a "conv" of stride 2, or of a "fold" of voxels


def _runs(tensors: Tensors, blocks: str) -> list[_Run]:
    runs: list[_Run] = []
    for part in (f"{blocks}{index}." for index in range(count_numbered(tensors, blocks))):
        if depth := count_numbered(tensors, f"{part}res_blocks."):
            width = infer_size(tensors, re.escape(f"{part}res_blocks.0.conv"))
            runs.append(_Run(width, depth, f"{part}res_blocks.0.per_channel_scale1" in tensors, {}))
        elif runs:
            names = {"conv": f"{part}conv.weight", "fold": f"{part}conv.conv.weight"}
            runs[-1].convs.update({kind: tensors[name] for kind, name in names.items() if name in tensors})
    return runs


def _step_that_folds(voxels: int) -> str:
    if voxels not in _STEP_BY_VOXELS:
        raise UserError(f"it has LTX's names, and a step that folds {voxels} voxels, which LTX has not.")
    return _STEP_BY_VOXELS[voxels]


def _infer(tensors: Tensors) -> tuple[Params, Params, LatentScale] | None:
    down, up = _runs(tensors, "encoder.down_blocks."), _runs(tensors, "decoder.up_blocks.")[::-1]
    if not (down and up):
        return None
    channels = infer_size(tensors, r"decoder\.conv_in\.", axis=1)
    shared = {
        "latent_channels": channels,
        "patch_size": math.isqrt(infer_size(tensors, r"decoder\.conv_out\.") // 3),
    }
    encoder: Params = {
        "widths": [run.width for run in down],
        "depths": [run.depth for run in down],
        "steps": [],
    }
    for run, following in itertools.pairwise(down):
        fold = run.convs.get("fold")
        plain = "conv" if run.convs else "none"
        encoder["steps"].append(plain if fold is None else _step_that_folds(following.width // len(fold)))
    folds = [(run.width, coarser.convs.get("fold")) for run, coarser in itertools.pairwise(up)]
    steps = ["none" if fold is None else _step_that_folds(len(fold) // width) for width, fold in folds]
    factors = [1 if fold is None else fold.shape[1] // width for width, fold in folds]
    decoder: Params = {
        "widths": [run.width for run in up],
        "depths": [run.depth for run in up],
        "steps": steps,
        "upsample_factor": factors,
        "inject_noise": [run.is_noisy for run in up],
        "timestep_conditioning": "decoder.last_scale_shift_table" in tensors,
    }
    # Shapes do not tell these. From LTX-Video 0.9.1 to LTX-2.0, upsamplers halve the width, with shortcuts.
    has_shortcuts = set(steps) == {"spatiotemporal"} and set(factors) == {2}
    decoder["upsample_residual"] = [has_shortcuts] * len(steps)
    decoder["padding_mode"] = "reflect" if has_shortcuts and _is_ltx2(encoder, decoder) else "zeros"
    scale = LatentScale.unknown()
    if _ORIGINAL_STATISTICS[1] in tensors:
        mean, std = read_statistics(tensors, _ORIGINAL_STATISTICS, channels)
        scale = LatentScale(mean=mean, std=std)
    return shared | encoder, shared | decoder, scale


def _is_ltx2(encoder: Params, decoder: Params) -> bool:
    """LTX-Video has this encoder from version 0.9.5, but its decoder then takes a timestep."""
    return set(encoder["steps"]) <= CELLS.keys() and not decoder["timestep_conditioning"]
