"""The weight adapters for the image VAEs: diffusers' format, and the publishers' single files."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import torch

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import OtherTools
from sgm.io.tensor_files import Tensors
from vae_modules.weights import recognition
from vae_modules.weights.family import Family, Inference, Naming, Params, scale_to_store
from vae_modules.weights.names import TO_LDM, lift_quant_convs, rename, renamed
from vae_modules.weights.options import (
    read_count,
    read_counts,
    read_depth,
    read_number,
    require,
    require_equal,
)
from vae_modules.weights.shapes import count_numbered, infer_size, read_statistics

_LEGACY_PROJECTIONS = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
_ORIGINAL_ATTENTION = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
_BATCH_NORM = ("bn.running_mean", "bn.running_var")

# Hard-coded in each publisher's code, and in every released config. The weights' shapes do not reveal it.
_NORM_GROUPS = 32


class ImageVae(Family):
    name = "Stable Diffusion, SDXL and Flux"
    diffusers_class = "AutoencoderKL"
    encoder_target = "vae_modules.image_vae.ImageEncoder"
    decoder_target = "vae_modules.image_vae.ImageDecoder"
    other_tensors: ClassVar[tuple[str, ...]] = ("model_ema.",)  # counters, in Stability's files
    file_suffixes = (".safetensors",)
    file_format = "The image VAE's single file"
    diffusers_defaults: ClassVar[Params] = {
        "in_channels": 3,
        "out_channels": 3,
        "down_block_types": ["DownEncoderBlock2D"],
        "up_block_types": ["UpDecoderBlock2D"],
        "block_out_channels": [64],
        "layers_per_block": 1,
        "act_fn": "silu",
        "latent_channels": 4,
        "norm_num_groups": 32,
        "sample_size": 32,
        "scaling_factor": 0.18215,
        "shift_factor": None,
        "latents_mean": None,
        "latents_std": None,
        "force_upcast": True,
        "use_quant_conv": True,
        "use_post_quant_conv": True,
        "mid_block_add_attention": True,
    }

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        widths = read_counts(config, "block_out_channels")
        require(config, **_fixed_options(len(widths)))
        shared = {
            "block_out_channels": widths,
            "layers_per_block": read_depth(config, "layers_per_block"),
            "latent_channels": read_count(config, "latent_channels"),
            "norm_groups": read_count(config, "norm_num_groups"),
            "mid_attention": bool(config["mid_block_add_attention"]),
        }
        encoder = {
            "image_channels": read_count(config, "in_channels"),
            "quant_conv": bool(config["use_quant_conv"]),
        }
        decoder = {
            "image_channels": read_count(config, "out_channels"),
            "quant_conv": bool(config["use_post_quant_conv"]),
        }
        return shared | encoder, shared | decoder

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        require_equal(
            encoder, decoder, *(name for name in encoder if name not in ("image_channels", "quant_conv"))
        )
        return {
            **_fixed_options(len(encoder["block_out_channels"])),
            "block_out_channels": list(encoder["block_out_channels"]),
            "layers_per_block": encoder["layers_per_block"],
            "latent_channels": encoder["latent_channels"],
            "norm_num_groups": encoder["norm_groups"],
            "mid_block_add_attention": encoder["mid_attention"],
            "in_channels": encoder["image_channels"],
            "out_channels": decoder["image_channels"],
            "use_quant_conv": encoder["quant_conv"],
            "use_post_quant_conv": decoder["quant_conv"],
        }

    def diffusers_key(self, key: str, params: Params) -> str:
        return lift_quant_convs(key)

    def original_key(self, key: str, params: Params) -> str:
        return lift_quant_convs(ldm_key(key, params))

    def namings(self) -> list[Naming]:
        return [
            self.diffusers_key,
            _legacy_key,
            self.original_key,
            ldm_key,
            self._mixed_key,
        ]

    def _mixed_key(self, key: str, params: Params) -> str:
        """Trainers that convert back from diffusers leave its names on the attention's projections."""
        projections = {theirs: ours for ours, theirs in _ORIGINAL_ATTENTION.items()}
        original = self.original_key(key, params)
        return rename(original, (r"(?<=attn_1\.)([qkv]|proj_out)", lambda match: projections[match[0]]))

    def infer(self, tensors: Tensors) -> Inference | None:
        if (networks := infer_networks(tensors)) is None or _BATCH_NORM[0] in tensors:
            return None
        return *networks, LatentScale.unknown()

    def recognise_scale(
        self, vae: Tensors, others: Tensors, metadata: Mapping[str, str]
    ) -> LatentScale | None:
        return recognition.recognise_scale(vae, others, metadata)

    def assumptions(self, encoder: Params, decoder: Params) -> str | None:
        return doubt_of_groups(encoder, decoder)

    def check_file(self, encoder: Params, decoder: Params, tensors: Tensors) -> None:
        # ComfyUI would build these layers, or leave them out, whatever the file holds.
        require(encoder, mid_attention=True)
        require_equal(encoder, decoder, "quant_conv")
        networks = infer_networks(tensors)
        # No reader can take other groups for 32 where 32 do not divide the widths.
        stated = ["norm_groups"] if self.assumptions(encoder, decoder) else []
        self.require_shown(encoder, decoder, networks and (*networks, LatentScale.unknown()), stated)

    def write_file(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        # The publishers' attention projects with 1x1 convolutions, where ours has linear layers.
        as_convs = {key: weight[..., None, None] for key, weight in tensors.items() if weight.ndim == 2}
        super().write_file(vae, tensors | as_convs, path)


class Flux2(ImageVae):
    """The image VAE with widths of its decoder's own, and latent statistics in a batch norm over patches."""

    name = "Flux.2"
    diffusers_class = "AutoencoderKLFlux2"
    encoder_target = "vae_modules.image_vae.Flux2Encoder"
    other_tensors = ("bn.",)
    file_format = "Flux.2's single file"
    other_tools = OtherTools(comfy_scale="whole", comfy_patch=2)
    diffusers_defaults: ClassVar[Params] = {
        "in_channels": 3,
        "out_channels": 3,
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "block_out_channels": [128, 256, 512, 512],
        "decoder_block_out_channels": None,
        "layers_per_block": 2,
        "act_fn": "silu",
        "latent_channels": 32,
        "norm_num_groups": 32,
        "sample_size": 1024,
        "use_quant_conv": True,
        "use_post_quant_conv": True,
        "mid_block_add_attention": True,
        "batch_norm_eps": 1e-4,
        "batch_norm_momentum": 0.1,
        "patch_size": [2, 2],
    }

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        require(config, patch_size=read_counts(config, "patch_size")[:1] * 2)
        encoder, decoder = super().from_diffusers(config)
        if config["decoder_block_out_channels"]:
            decoder["block_out_channels"] = read_counts(config, "decoder_block_out_channels")
        return encoder, decoder

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        ours, widths = (list(params["block_out_channels"]) for params in (encoder, decoder))
        options = super().to_diffusers(encoder, decoder | {"block_out_channels": ours})
        return options | {"decoder_block_out_channels": None if widths == ours else widths}

    def infer(self, tensors: Tensors) -> Inference | None:
        if (networks := infer_networks(tensors)) is None or _BATCH_NORM[0] not in tensors:
            return None
        config = self.diffusers_defaults | {"latent_channels": networks[0]["latent_channels"]}
        return *networks, self.read_buffers(config, tensors)

    def recognise_scale(
        self, vae: Tensors, others: Tensors, metadata: Mapping[str, str]
    ) -> LatentScale | None:
        return None  # its batch norm states it

    def read_scale(self, config: Params) -> LatentScale:
        return LatentScale()

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        return {}

    def read_buffers(self, config: Params, tensors: Tensors) -> LatentScale:
        mean, variance = read_statistics(tensors, _BATCH_NORM, _patch_channels(config))
        eps = read_number(config, "batch_norm_eps", 0.0)
        return LatentScale(mean=mean, std=tuple(math.sqrt(max(0, value + eps)) for value in variance))

    def write_buffers(self, scale: LatentScale, config: Params) -> Tensors:
        mean, std = scale.as_statistics(_patch_channels(config))
        variance = [value**2 - config["batch_norm_eps"] for value in std]
        buffers = dict(zip(_BATCH_NORM, map(torch.tensor, (mean, variance)), strict=True))
        return buffers | {"bn.num_batches_tracked": torch.tensor(0)}

    def check_file(self, encoder: Params, decoder: Params, tensors: Tensors) -> None:
        require(encoder, quant_conv=True)
        super().check_file(encoder, decoder, tensors)

    def write_file(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        scale = scale_to_store(vae, self.file_format)
        config = self.diffusers_defaults | {"latent_channels": vae.latent_channels}
        if _patch_channels(config) % len(scale.std or [1]):
            raise UserError(
                f"{self.file_format} has latent statistics over 2x2 patches, and this model's are over "
                "others. Export to a diffusers folder instead."
            )
        # Black Forest Labs' code keeps the latent's convolutions inside the two networks.
        tensors = renamed(tensors, ("^(?=quant_conv)", "encoder."), ("^(?=post_quant_conv)", "decoder."))
        super().write_file(vae, tensors | self.write_buffers(scale, config), path)


def _patch_channels(config: Params) -> int:
    return int(config["latent_channels"] * math.prod(config["patch_size"]))


def doubt_of_groups(encoder: Params, decoder: Params) -> str | None:
    """The `assumptions` of a file whose widths rule out the published norm groups."""
    widths = [*encoder["block_out_channels"], *decoder["block_out_channels"]]
    if any(width % _NORM_GROUPS for width in widths):
        return f"it has {_NORM_GROUPS} norm groups, which do not divide its widths"
    return None


def ldm_key(key: str, params: Params) -> str:
    """Return the name of our `key` in Flux.2's file. Every publisher's decoder begins at the finest level."""
    last_level = len(params["block_out_channels"]) - 1
    return rename(
        key,
        (r"mid_block\.attentions\.0\.(.+)\.", lambda match: f"mid.attn_1.{_ORIGINAL_ATTENTION[match[1]]}."),
        (r"up_blocks\.(\d+)", lambda match: f"up.{last_level - int(match[1])}"),
        ("conv_norm_out", "norm_out"),
        *TO_LDM,
    )


def infer_networks(tensors: Tensors, ndim: int = 4) -> tuple[Params, Params] | None:
    """Both networks' params, from tensors under the publishers' names or diffusers', with `ndim` axes."""
    is_original = "encoder.norm_out.weight" in tensors
    down, up, blocks = ("down", "up", "block") if is_original else ("down_blocks", "up_blocks", "resnets")
    first = tensors.get(f"encoder.{down}.0.{blocks}.0.conv1.weight")
    if first is None or first.ndim != ndim or "encoder.norm_out.gamma" in tensors:  # which is Qwen-Image 2.1
        return None

    def widths(levels: str) -> list[int]:
        count = count_numbered(tensors, levels)
        return [infer_size(tensors, re.escape(f"{levels}{level}.{blocks}.0.conv")) for level in range(count)]

    def has(pattern: str) -> bool:
        return any(re.match(pattern, key) for key in tensors)

    shared = {
        "layers_per_block": count_numbered(tensors, f"encoder.{down}.0.{blocks}."),
        "latent_channels": infer_size(tensors, r"decoder\.conv_in\.", axis=1),
        "mid_attention": has(r"encoder\.mid(\.attn|_block\.attentions)"),
    }
    encoder = {
        "block_out_channels": widths(f"encoder.{down}."),
        "image_channels": infer_size(tensors, r"encoder\.conv_in\.", axis=1),
        "quant_conv": has(r"(encoder\.)?quant_conv"),
    }
    decoder = {
        "block_out_channels": widths(f"decoder.{up}.")[:: 1 if is_original else -1],
        "image_channels": infer_size(tensors, r"decoder\.conv_out\."),
        "quant_conv": has(r"(decoder\.)?post_quant_conv"),
    }
    return shared | encoder, shared | decoder


def _legacy_key(key: str, params: Params) -> str:
    """Folders saved by early diffusers, Stable Diffusion 1's among them, name attention differently."""
    return rename(lift_quant_convs(key), (r"to_[qkv]|to_out\.0", lambda match: _LEGACY_PROJECTIONS[match[0]]))


def _fixed_options(levels: int) -> Params:
    return {
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "act_fn": "silu",
    }
