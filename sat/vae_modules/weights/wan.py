"""The weight adapters for Wan and Qwen-Image, in each version: diffusers' format, and Wan's single files."""

import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import MusubiArchitecture, OtherTools
from sgm.inference.parts import UPSCALE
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
# From diffusers' source code. ComfyUI's has the same.
QWEN_IMAGE_2_1_SCALE = LatentScale(
    mean=(0.5126, 0.7721, -0.0631, 1.3506, -0.7855, -2.1025, -0.3458, 1.3722,
          1.8873, -1.7177, -0.6510, 0.2732, 0.7562, -0.6163, -1.0277, 3.8363,
          2.0210, 0.0472, 0.9320, 2.0087, 2.4954, -0.1391, -1.4249, 1.8464,
          -0.5236, 1.2826, 3.7046, -1.3035, 2.7286, -1.4518, -1.9036, -1.9955,
          -0.0342, -1.0265, -0.7636, 3.0555, 0.0746, -3.0751, -0.1076, 1.7376,
          -1.0914, -1.9435, -0.2784, -1.3680, 0.4809, -0.4433, 0.3764, 0.5729,
          -2.0595, 1.0960, -1.3260, -2.0211, -5.0179, 0.5275, 4.0162, 1.8505,
          0.3026, 1.9373, 1.4937, 0.2632, 0.5547, -1.7121, -0.1562, 0.0304),
    std=(3.2001, 3.2936, 3.4321, 3.0091, 3.1061, 4.0379, 4.0705, 3.7910,
         3.0785, 3.6500, 3.9308, 3.0904, 2.8778, 3.7675, 3.7320, 5.0756,
         3.2864, 4.0397, 3.1317, 4.0443, 2.9249, 3.9454, 3.0988, 4.2489,
         3.4896, 3.8513, 3.9323, 3.4719, 3.7498, 4.2830, 3.5694, 4.2467,
         3.9037, 3.2947, 5.0770, 3.5075, 3.2700, 3.4767, 2.8063, 5.1125,
         3.5327, 4.7833, 3.1286, 4.1819, 3.8527, 3.8312, 3.5605, 4.3875,
         3.9624, 4.0168, 3.5643, 4.0550, 5.5614, 4.2963, 4.4080, 3.4959,
         3.8747, 3.7608, 3.5735, 3.1490, 3.7662, 3.6746, 3.4563, 3.8161),
)
# fmt: on
# By `z_dim`, `is_residual`, and whether it is for stills. Qwen-Image's are Wan 2.1's.
_PUBLISHED_SCALES = {
    (16, False, False): WAN_2_1_SCALE,
    (48, True, False): WAN_2_2_SCALE,
    (64, True, True): QWEN_IMAGE_2_1_SCALE,
}

# A block of the original encoder. Wan 2.2 nests them by level, and Wan 2.1 keeps one list.
_ENCODER_BLOCK = r"encoder((?:\.downsamples\.\d+)+)\.(residual|resample|time_conv)\."
_RESIDUAL_POSITIONS = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}

# The convolutions that are 3-D in a single file, even where they see one frame.
_CAUSAL_WEIGHT = r"(conv[12]|residual\.\d|shortcut|time_conv|head\.2)\.weight$"

_QWEN_OPTIONS = ("base_dim", "z_dim", "dim_mult", "num_res_blocks", "attn_scales", "temperal_downsample")


class Wan(Family):
    name = "Wan 2.1 and 2.2"
    diffusers_class = "AutoencoderKLWan"
    encoder_target = "vae_modules.wan.WanEncoder"
    decoder_target = "vae_modules.wan.WanDecoder"
    published_files: ClassVar[tuple[str, ...]] = ("Wan2.1_VAE.pth", "Wan2.2_VAE.pth")
    file_suffixes = (".safetensors", ".pth", ".pt")
    file_format = "Wan's single file"
    stills: ClassVar[bool] = False  # as its networks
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
        self._check_time("temperal_downsample", halves_time)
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
        self._check_time("temporal_downsample", halves_time)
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
            "scale_factor_temporal": 2 ** sum(halves_time),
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
        if not all(levels) or _is_for_stills(tensors) != self.stills:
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
        return encoder, decoder, self._published_scale(encoder)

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
        published = self._published_scale(vae.encoder.params)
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
                f"Whatever reads {self.file_format} applies the published latent statistics, and this "
                f"model's are {'others' if scale.is_known else 'unknown'}. Export to a diffusers folder "
                "instead."
            )
        write_weights(tensors, path, {MODEL_KEY: self.header(vae)[MODEL_KEY]})

    def _published_scale(self, encoder: Params) -> LatentScale:
        kind = encoder["z_dim"], encoder["is_residual"], self.stills
        return _PUBLISHED_SCALES.get(kind, LatentScale.unknown())

    def _check_time(self, name: str, halves_time: Sequence[bool]) -> None:
        # diffusers feeds its encoder four frames at a time, whatever the config says.
        if not self.stills and sum(map(bool, halves_time)) != 2:
            raise UserError(f"`{name}` is {halves_time}, and must halve time exactly twice.")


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


class QwenImage21(Wan):
    """Wan 2.2's options and names, for stills. Its single file is the one that ComfyUI reads."""

    name = "Qwen-Image 2.1"
    diffusers_class = "AutoencoderKLQwenImage21"
    encoder_target = "vae_modules.wan.QwenImage21Encoder"
    decoder_target = "vae_modules.wan.QwenImage21Decoder"
    published_files = ()
    file_format = "Qwen-Image 2.1's single file"
    stills = True
    other_tools = OtherTools(musubi=MusubiArchitecture("qi21", "qwen_image_21", stills_only=True))
    diffusers_defaults: ClassVar[Params] = Wan.diffusers_defaults | {
        "decoder_base_dim": 144,
        "z_dim": 64,
        "dim_mult": [1, 2, 4, 8, 8],
        "temperal_downsample": [False, True, True, True],
        "latents_mean": QWEN_IMAGE_2_1_SCALE.mean,
        "latents_std": QWEN_IMAGE_2_1_SCALE.std,
        "is_residual": True,
        "in_channels": 4,
        "out_channels": 4,
        "scale_factor_temporal": 8,
        "scale_factor_spatial": 16,
    }

    def check_file(self, encoder: Params, decoder: Params, tensors: Tensors) -> None:
        # ComfyUI knows it by its nested levels, and reads one count of channels for both ends.
        require(encoder, is_residual=True, patch_size=1)
        require_equal(encoder, decoder, *(name for name in encoder if name != "base_dim"))
        self.require_shown(encoder, decoder, self.infer(tensors))

    def write_file(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        causal = {key: each.unsqueeze(2) for key, each in tensors.items() if re.search(_CAUSAL_WEIGHT, key)}
        super().write_file(vae, tensors | causal, path)


def _is_for_stills(tensors: Tensors) -> bool:
    """Whether the 3x3 kernels of the residual blocks span one frame."""
    kernels = (each for key, each in tensors.items() if re.search(r"\.residual\.\w+\.weight$", key))
    return all(each.ndim == 4 or each.shape[2:3] == (1,) for each in kernels)


def _read_image_channels(config: Params, name: str, patch_size: int) -> int:
    channels, rest = divmod(read_count(config, name), patch_size**2)
    if rest:
        raise UserError(f"`{name}` is {config[name]}, not a multiple of `patch_size` squared.")
    return channels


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
