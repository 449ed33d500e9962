"""The weight adapters for Wan 2.1, Wan 2.2 and Qwen-Image: diffusers' format, and Wan's own single files."""

import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch

from sgm.errors import UserError
from sgm.inference.autoencoder import UPSCALE, Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import MusubiArchitecture, OtherTools
from sgm.io.tensor_files import Tensors
from vae_modules.weights.family import MODEL_KEY, Family, Inference, Params, write_weights
from vae_modules.weights.names import lift_quant_convs, rename, renamed
from vae_modules.weights.options import (
    channel_statistics,
    read_count,
    read_counts,
    read_depth,
    require,
    require_equal,
)
from vae_modules.weights.shapes import count_numbered, infer_size

# Wan's files hold no latent statistics: these are from its source code.
# fmt: off
WAN_2_1_SCALE = LatentScale(
    mean=(-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
          0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921),
    std=(2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
         3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160),
)
WAN_2_2_SCALE = LatentScale(
    mean=(-0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557,
          -0.1382, 0.0542, 0.2813, 0.0891, 0.1570, -0.0098, 0.0375, -0.1825,
          -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
          -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230,
          -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.0520, 0.3748,
          0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667),
    std=(0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013,
         0.8158, 1.0344, 0.5894, 1.0901, 0.6885, 0.6165, 0.8454, 0.4978,
         0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
         0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093,
         0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887,
         0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744),
)
# fmt: on
# By `z_dim` and `is_residual`. Qwen-Image's are Wan 2.1's.
_PUBLISHED_SCALES = {(16, False): WAN_2_1_SCALE, (48, True): WAN_2_2_SCALE}

# A block of the original encoder. Wan 2.2 nests them by level, and Wan 2.1 keeps one list.
_ENCODER_BLOCK = r"encoder((?:\.downsamples\.\d+)+)\.(residual|resample|time_conv)\."
_RESIDUAL_POSITIONS = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}

_QWEN_OPTIONS = ("base_dim", "z_dim", "dim_mult", "num_res_blocks", "attn_scales", "temperal_downsample")


class Wan(Family):
    name = "Wan 2.1 and 2.2"
    diffusers_class = "AutoencoderKLWan"
    encoder_target = "vae_modules.wan.WanEncoder"
    decoder_target = "vae_modules.wan.WanDecoder"
    published_files: ClassVar[tuple[str, ...]] = ("Wan2.1_VAE.pth", "Wan2.2_VAE.pth")
    file_suffixes = (".safetensors", ".pth", ".pt")
    file_format = "Wan's single file"
    other_tools = OtherTools(musubi=MusubiArchitecture("wan", "wan"))
    diffusers_defaults: ClassVar[Params] = {
        "base_dim": 96,
        "decoder_base_dim": None,
        "z_dim": 16,
        "dim_mult": [1, 2, 4, 4],
        "num_res_blocks": 2,
        "attn_scales": [],
        "temperal_downsample": [False, True, True],
        "dropout": 0.0,
        "latents_mean": WAN_2_1_SCALE.mean,
        "latents_std": WAN_2_1_SCALE.std,
        "is_residual": False,
        "in_channels": 3,
        "out_channels": 3,
        "patch_size": None,
        "scale_factor_temporal": 4,
        "scale_factor_spatial": 8,
    }

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        require(config, attn_scales=[])
        dim_mult = read_counts(config, "dim_mult")
        halves_time = config["temperal_downsample"]
        if not isinstance(halves_time, list | tuple) or len(halves_time) != len(dim_mult) - 1:
            raise UserError(
                f"`temperal_downsample` is {halves_time!r}, and must be one shorter than `dim_mult`."
            )
        _require_fourfold("temperal_downsample", halves_time)
        patch_size = 1 if config["patch_size"] is None else read_count(config, "patch_size")
        image_channels = _read_image_channels(config, "in_channels", patch_size)
        written = _read_image_channels(config, "out_channels", patch_size)
        if written != image_channels * UPSCALE**2:
            require(config, out_channels=config["in_channels"])
        encoder = {
            "base_dim": read_count(config, "base_dim"),
            "z_dim": read_count(config, "z_dim"),
            "dim_mult": dim_mult,
            "num_res_blocks": read_depth(config, "num_res_blocks"),
            "temporal_downsample": [bool(flag) for flag in halves_time],
            "is_residual": bool(config["is_residual"]),
            "patch_size": patch_size,
            "image_channels": image_channels,
        }
        decoder_width = "base_dim" if config["decoder_base_dim"] is None else "decoder_base_dim"
        return encoder, encoder | {"base_dim": read_count(config, decoder_width), "image_channels": written}

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        require_equal(
            encoder, decoder, *(name for name in encoder if name not in ("base_dim", "image_channels"))
        )
        halves_time = list(encoder["temporal_downsample"])
        patch_size = encoder["patch_size"]
        _require_fourfold("temporal_downsample", halves_time)
        return {
            "base_dim": encoder["base_dim"],
            "decoder_base_dim": None if decoder["base_dim"] == encoder["base_dim"] else decoder["base_dim"],
            "z_dim": encoder["z_dim"],
            "dim_mult": list(encoder["dim_mult"]),
            "num_res_blocks": encoder["num_res_blocks"],
            "attn_scales": [],
            "temperal_downsample": halves_time,
            "is_residual": encoder["is_residual"],
            "in_channels": encoder["image_channels"] * patch_size**2,
            "out_channels": decoder["image_channels"] * patch_size**2,
            "patch_size": None if patch_size == 1 else patch_size,
            "scale_factor_temporal": 4,
            "scale_factor_spatial": patch_size * 2 ** len(halves_time),
        }

    def diffusers_key(self, key: str, params: Params) -> str:
        return lift_quant_convs(key)

    def original_key(self, key: str, params: Params) -> str:
        """Return the name of our `key` in Wan's own files, which number most layers by position."""
        depth = params["num_res_blocks"]

        def decoder_block(match: re.Match[str]) -> str:
            # A level is depth + 1 residual blocks and then the upsampler.
            level = int(match[1])
            position = depth + 1 if match[2] is None else int(match[2])
            if params["is_residual"]:
                return f"upsamples.{level}.upsamples.{position}"
            return f"upsamples.{level * (depth + 2) + position}"

        return rename(
            key,
            (r"\.(norm[12]|conv[12])\.", lambda match: f".residual.{_RESIDUAL_POSITIONS[match[1]]}."),
            (r"^encoder\.quant_conv", "conv1"),
            (r"^decoder\.post_quant_conv", "conv2"),
            ("conv_in", "conv1"),
            ("conv_shortcut", "shortcut"),
            ("norm_out", "head.0"),
            ("conv_out", "head.2"),
            (r"mid_block\.resnets\.(\d)", lambda match: f"middle.{2 * int(match[1])}"),
            (r"mid_block\.attentions\.0", "middle.1"),
            (r"up_blocks\.(\d+)\.(?:resnets\.(\d+)|upsamplers\.0|upsampler)", decoder_block),
            ("down_blocks|resnets", "downsamples"),
            ("downsampler", f"downsamples.{depth}"),
        )

    def infer(self, tensors: Tensors) -> Inference | None:
        levels, halves_time = _encoder_levels(tensors)
        if not all(levels):
            return None
        base_dim = infer_size(tensors, r"encoder\.conv1\.")
        read = infer_size(tensors, r"encoder\.conv1\.weight", axis=1)  # 3 or 4 for each pixel of a patch
        patch_size = max(math.isqrt(read // 3), 1)
        encoder: Params = {
            "base_dim": base_dim,
            "z_dim": infer_size(tensors, r"conv2\."),
            "dim_mult": [max(infer_size(tensors, re.escape(level[-1])) // base_dim, 1) for level in levels],
            "num_res_blocks": statistics.mode(map(len, levels)),
            "temporal_downsample": halves_time,
            "is_residual": levels[0][0].count("downsamples") == 2,
            "patch_size": patch_size,
            "image_channels": read // patch_size**2,
        }
        decoder = encoder | {
            "base_dim": infer_size(tensors, r"decoder\.conv1\.") // encoder["dim_mult"][-1],
            "image_channels": infer_size(tensors, r"decoder\.head\.2\.") // patch_size**2,
        }
        return encoder, decoder, _published_scale(encoder)

    def infer_from_diffusers(self, tensors: Tensors) -> Inference | None:
        if "encoder.mid_block.attentions.0.to_qkv.weight" not in tensors:
            return None
        depth = count_numbered(tensors, "encoder.down_blocks.0.resnets.")
        # Only the weights that `infer` looks at need Wan's names.
        rules = (
            (r"\.(conv[12])\.", r".residual.\1."),
            ("^post_quant_conv", "conv2"),
            ("conv_in", "conv1"),
            ("conv_out", "head.2"),
            ("down_blocks|resnets", "downsamples"),
            ("downsampler", f"downsamples.{depth}"),
        )
        return self.infer(renamed(tensors, *rules))

    def read_scale(self, config: Params) -> LatentScale:
        config = self.diffusers_defaults | config
        mean, std = channel_statistics(config)
        fits = len(mean or ()) == len(std or ()) == config["z_dim"]
        return LatentScale(mean=mean, std=std) if fits else LatentScale.unknown()

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        # Wan's config has no factor and no shift, so they fold into the statistics.
        means, stds = scale.as_statistics(channels)
        return {"latents_mean": means, "latents_std": stds}

    def check_file(self, encoder: Params, decoder: Params, tensors: Tensors) -> None:
        # Wan's code builds no more than diffusers'. ComfyUI reads other channels only in Wan 2.1's networks.
        self.to_diffusers(encoder, decoder | {"image_channels": encoder["image_channels"]})
        if encoder["is_residual"] or encoder["image_channels"] != 4:
            require(encoder, image_channels=3)
        if encoder["is_residual"]:
            require(decoder, image_channels=3)
        super().check_file(encoder, decoder, tensors)

    def write_file(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        """Readers apply the published scale whatever a file says. If there is none, it holds ours."""
        scale = vae.latent_scale
        published = _published_scale(vae.encoder.params)
        if not published.is_known:
            super().write_file(vae, tensors, path)
            return
        if scale.is_known:
            ours, theirs = (
                torch.tensor(each.as_statistics(vae.latent_channels)) for each in (scale, published)
            )
            fits = torch.allclose(ours, theirs)
        else:
            fits = not vae.is_loaded  # no diffusion model expects another
        if not fits:
            raise UserError(
                "Whatever reads Wan's single file applies Wan's published latent statistics, and this "
                f"model's are {'others' if scale.is_known else 'unknown'}. Export to a diffusers folder "
                "instead."
            )
        write_weights(tensors, path, {MODEL_KEY: self.header(vae)[MODEL_KEY]})


class QwenImage(Wan):
    """Wan 2.1's networks, names and latent scale, in a class with fewer options."""

    name = "Qwen-Image"
    diffusers_class = "AutoencoderKLQwenImage"
    encoder_target = "vae_modules.wan.QwenImageEncoder"
    published_files = ()
    other_tools = OtherTools(musubi=MusubiArchitecture("qi", "qwen_image", stills_only=True))
    diffusers_defaults: ClassVar[Params] = {
        **{
            name: Wan.diffusers_defaults[name]
            for name in (*_QWEN_OPTIONS, "dropout", "latents_mean", "latents_std")
        },
        "input_channels": 3,
    }

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        channels = read_count(config, "input_channels")
        options = {name: config[name] for name in _QWEN_OPTIONS} | {
            "in_channels": channels,
            "out_channels": channels,
        }
        return super().from_diffusers(Wan.diffusers_defaults | options)

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        require_equal(encoder, decoder, "base_dim", "image_channels")
        require(encoder, is_residual=False, patch_size=1)
        options = super().to_diffusers(encoder, decoder)
        return {name: options[name] for name in _QWEN_OPTIONS} | {"input_channels": encoder["image_channels"]}


def _published_scale(encoder: Params) -> LatentScale:
    return _PUBLISHED_SCALES.get((encoder["z_dim"], encoder["is_residual"]), LatentScale.unknown())


def _read_image_channels(config: Params, name: str, patch_size: int) -> int:
    channels, rest = divmod(read_count(config, name), patch_size**2)
    if rest:
        raise UserError(f"`{name}` is {config[name]}, not a multiple of `patch_size` squared.")
    return channels


def _require_fourfold(name: str, halves_time: Sequence[bool]) -> None:
    # diffusers feeds its encoder four frames at a time, whatever the config says.
    if sum(map(bool, halves_time)) != 2:
        raise UserError(f"`{name}` is {halves_time}, and must halve time exactly twice.")


def _encoder_levels(tensors: Tensors) -> tuple[list[list[str]], list[bool]]:
    """The key prefixes of each level's residual blocks, and whether each downsampler halves time."""
    parts_of_block: dict[str, set[str]] = {}
    for key in tensors:
        if match := re.match(_ENCODER_BLOCK, key):
            parts_of_block.setdefault(f"encoder{match[1]}.", set()).add(match[2])
    levels: list[list[str]] = [[]]
    halves_time = []
    for block in sorted(parts_of_block, key=lambda prefix: [int(n) for n in re.findall(r"\d+", prefix)]):
        if "residual" in parts_of_block[block]:
            levels[-1].append(block)
        else:
            halves_time.append("time_conv" in parts_of_block[block])
            levels.append([])
    return levels, halves_time
