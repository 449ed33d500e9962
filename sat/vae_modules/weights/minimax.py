"""The weight adapter for MiniMax-H3: diffusers' format, and the single file of MiniMax and ComfyUI."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import OtherTools
from sgm.io.tensor_files import Tensors
from vae_modules.weights.family import Family, Inference, Params, scale_to_store, write_weights
from vae_modules.weights.names import TO_LDM, lift_quant_convs, rename, renamed
from vae_modules.weights.options import (
    channel_statistics,
    read_count,
    read_counts,
    read_depth,
    read_number,
    require,
    require_equal,
)
from vae_modules.weights.shapes import count_numbered, infer_size, read_statistics

# fmt: off
PUBLISHED_SCALE = LatentScale(
    mean=(
        0.858090341091156, -0.9606591463088989, 1.0661640167236328, -0.5090325474739075,
        -0.2727581858634949, -1.3675414323806763, -0.2553254961967468, -0.26907554268836975,
        -0.5376840829849243, -0.0464097298681736, 0.6657370328903198, 0.19690127670764923,
        -0.5460608005523682, -0.4035342037677765, -0.23683024942874908, 0.25928452610969543,
        -0.30133944749832153, 0.211341992020607, -1.1206848621368408, 0.3581933379173279,
        -0.04225143790245056, 0.2604829967021942, 0.22864092886447906, 0.7056031823158264,
    ),
    std=(
        1.2223774194717407, 1.2767263650894165, 1.6831774711608887, 1.7549455165863037,
        1.5636216402053833, 2.194143533706665, 0.9653137922286987, 1.0569885969161987,
        0.841948926448822, 0.7729952931404114, 1.8955937623977661, 0.946841835975647,
        0.7996809482574463, 0.44988900423049927, 0.7197399735450745, 0.6936293244361877,
        2.961095094680786, 2.7694199085235596, 3.0496184825897217, 2.1088054180145264,
        3.276226282119751, 3.1627357006073, 2.2816812992095947, 2.6127843856811523,
    ),
)
# fmt: on

_STATISTICS = ("latents_mean", "latents_std")
_MASK_TOKEN = "decoder.mask_token"  # from pre-training. Nothing reads it, but readers expect it
_HEAD_DIM = 64
_TILES = {"tile_size": 256, "tile_overlap": 64}

# Our params, and diffusers' options for them.
_SHARED = {"latent_channels": "latent_channels", "clip_frames": "clip_length", "token_drop": "token_drop"}
_ENCODER = _SHARED | {
    "image_channels": "in_channels",
    "block_out_channels": "block_out_channels",
    "layers_per_block": "layers_per_block",
    "space_strides": "spatial_downsample_factors",
    "time_strides": "temporal_downsample_factors",
    "norm_groups": "norm_num_groups",
    "norm_eps": "norm_eps",
    "padding_mode": "spatial_padding_mode",
}
_DECODER = _SHARED | {
    "image_channels": "out_channels",
    "num_layers": "decoder_num_layers",
    "num_heads": "decoder_num_attention_heads",
    "head_dim": "decoder_attention_head_dim",
    "num_registers": "decoder_num_register_tokens",
    "ffn_mult": "decoder_ffn_mult",
    "rope_theta": "decoder_rope_theta",
    "rope_ratio": "decoder_rope_dim_ratio",
    "norm_eps": "decoder_norm_eps",
}


class MiniMaxH3(Family):
    name = "MiniMax-H3"
    diffusers_class = "AutoencoderKLMiniMaxH3"
    encoder_target = "vae_modules.minimax.MiniMaxEncoder"
    decoder_target = "vae_modules.minimax.MiniMaxDecoder"
    other_tensors = (*_STATISTICS, _MASK_TOKEN)
    other_tools = OtherTools(comfy_scale="whole")
    file_suffixes = (".safetensors",)
    file_format = "MiniMax's single file"
    diffusers_defaults: ClassVar[Params] = {
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": 24,
        "block_out_channels": [128, 256, 256, 512, 512, 1024],
        "layers_per_block": 2,
        "spatial_downsample_factors": [2, 2, 2, 2, 1, 1],
        "temporal_downsample_factors": [1, 2, 2, 1, 1, 1],
        "norm_num_groups": 32,
        "norm_eps": 1e-6,
        "spatial_padding_mode": "reflect",
        "decoder_num_layers": 36,
        "decoder_num_attention_heads": 32,
        "decoder_attention_head_dim": _HEAD_DIM,
        "decoder_num_register_tokens": 4,
        "decoder_ffn_mult": 4,
        "decoder_rope_theta": 100.0,
        "decoder_rope_dim_ratio": 0.75,
        "decoder_norm_eps": 1e-5,
        "clip_length": 17,
        "token_drop": 3,
        "latents_mean": [0.0] * 24,
        "latents_std": [1.0] * 24,
    }

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        encoder, decoder = (
            {ours: self._option(config, theirs) for ours, theirs in names.items()}
            for names in (_ENCODER, _DECODER)
        )
        if encoder["padding_mode"] == "constant":
            encoder["padding_mode"] = "zeros"
        return encoder, decoder | {"patch_size": _patch_size(encoder)}

    def _option(self, config: Params, name: str) -> Any:
        default = self.diffusers_defaults[name]
        if isinstance(default, list):
            return read_counts(config, name)
        if isinstance(default, float):
            return read_number(config, name, default)
        if isinstance(default, str) or (name.endswith(("_drop", "_tokens")) and config[name] == 0):
            return config[name]
        return read_depth(config, name) if "layers" in name else read_count(config, name)

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        require_equal(encoder, decoder, *_SHARED)
        require(encoder, **_TILES)
        require(decoder, **_TILES)
        config = {theirs: encoder[ours] for ours, theirs in _ENCODER.items()}
        if encoder["padding_mode"] == "zeros":
            config["spatial_padding_mode"] = "constant"
        return config | {theirs: decoder[ours] for ours, theirs in _DECODER.items()}

    def diffusers_key(self, key: str, params: Params) -> str:
        return rename(
            lift_quant_convs(key),
            (r"\.downsampler\.", ".downsamplers.0.conv."),
            (r"projection\.norm_", "norm_out."),
            (r"\.(embedding|projection)\.", "."),
            (r"\.norm[12]$", r"\g<0>.weight"),
            (r"\.to_", ".attn.to_"),
            (r"\.to_out\.", ".to_out.0."),
            (r"\.w1\.", ".ff.net.0.proj."),
            (r"\.w2\.", ".ff.net.2."),
        )

    def original_key(self, key: str, params: Params) -> str:
        """Return its name in the single file, once that is `unpacked`."""
        return rename(self.diffusers_key(key, params), *_TO_ORIGINAL)

    def unpacked(self, tensors: Tensors, decoder: Params) -> Tensors:
        """The single file has the query, key and value of each head in turn, and the gate first."""
        parts = {}
        for key, tensor in tensors.items():
            if ".to_qkv." in key and len(tensor) == 3 * decoder["num_heads"] * decoder["head_dim"]:
                thirds = tensor.unflatten(0, (decoder["num_heads"], 3, -1)).unbind(1)
                for name, third in zip("qkv", thirds, strict=True):
                    parts[key.replace("to_qkv", f"to_{name}")] = third.flatten(0, 1)
            else:
                parts[key] = _with_halves_swapped(key, tensor)
        return parts

    def write_file(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        packed = {}
        for key in list(tensors):
            if ".to_q." in key:
                thirds = (tensors.pop(key.replace("to_q", f"to_{name}")) for name in "qkv")
                heads = [third.unflatten(0, (-1, _HEAD_DIM)) for third in thirds]
                packed[key.replace("to_q", "to_qkv")] = torch.stack(heads, dim=1).flatten(0, 2)
            elif ".to_k." not in key and ".to_v." not in key:
                packed[key] = _with_halves_swapped(key, tensors.pop(key))
        statistics = scale_to_store(vae, self.file_format).as_statistics(vae.latent_channels)
        packed |= dict(zip(_STATISTICS, map(torch.tensor, statistics), strict=True))
        packed[_MASK_TOKEN] = torch.zeros_like(packed["decoder.norm_out.bias"])[None, None]
        write_weights(packed, path, self.header(vae))

    def infer(self, tensors: Tensors) -> Inference | None:
        if not {"decoder.x_embedder.weight", "decoder.transformer_blocks.0.scale1"} <= tensors.keys():
            return None
        levels = [f"encoder.down.{level}." for level in range(count_numbered(tensors, "encoder.down."))]
        channels = infer_size(tensors, r"decoder\.x_embedder\.", axis=1)
        encoder: Params = {
            "block_out_channels": [infer_size(tensors, rf"{level}block\.0\.conv") for level in levels],
            "layers_per_block": count_numbered(tensors, "encoder.down.0.block."),
            "space_strides": [1 + (f"{level}downsample.conv.weight" in tensors) for level in levels],
            "time_strides": [1 + (level in (1, 2)) for level in range(len(levels))],
            "latent_channels": channels,
            "image_channels": infer_size(tensors, r"encoder\.conv_in\.", axis=1),
        }
        time, space = _patch_size(encoder)
        width = infer_size(tensors, r"decoder\.x_embedder\.")
        decoder = {
            "num_layers": count_numbered(tensors, "decoder.transformer_blocks."),
            "num_heads": max(1, width // _HEAD_DIM),
            "num_registers": infer_size(tensors, r"decoder\.register_tokens", axis=1),
            "ffn_mult": infer_size(tensors, r"decoder\..*\.ff\.w2\.", axis=1) // width,
            "patch_size": [time, space],
            "latent_channels": channels,
            "image_channels": infer_size(tensors, r"decoder\.proj_out\.") // (time * space**2),
        }
        scale = PUBLISHED_SCALE if channels == len(PUBLISHED_SCALE.mean or ()) else LatentScale.unknown()
        if _STATISTICS[0] in tensors:
            mean, std = read_statistics(tensors, _STATISTICS, channels)
            scale = LatentScale(mean=mean, std=std)
        return encoder, decoder, scale

    def infer_from_diffusers(self, tensors: Tensors) -> Inference | None:
        return self.infer(renamed(tensors, *_TO_ORIGINAL))

    def assumptions(self, encoder: Params, decoder: Params) -> str | None:
        if encoder["space_strides"] != self.diffusers_defaults["spatial_downsample_factors"]:
            return "its second and third levels halve time, as in the published model, which has other levels"
        if decoder["patch_size"] != [4, 16] or decoder["image_channels"] not in (3, 4, 12, 16):
            return "its decoder gives four frames for a latent"
        return None

    def read_scale(self, config: Params) -> LatentScale:
        config = self.diffusers_defaults | config
        mean, std = channel_statistics(config)
        fits = len(mean or ()) == len(std or ()) == config["latent_channels"]
        return LatentScale(mean=mean, std=std) if fits else LatentScale.unknown()

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        return dict(zip(_STATISTICS, scale.as_statistics(channels), strict=True))

    def follow(self, model: Autoencoder, vae: Any) -> None:
        """diffusers' class leaves ImageNet's normalisation to its caller, and its tiles can be changed."""
        sizes = [vae.tile_sample_min_height, vae.tile_sample_min_width]
        sizes += [vae.tile_sample_min_overlap_height, vae.tile_sample_min_overlap_width]
        if vae.use_tiling and any(size % model.space_factor for size in sizes):
            raise UserError(f"The tiles' sizes and overlaps must be multiples of {model.space_factor}.")
        rows, columns, *overlaps = (size // model.space_factor for size in sizes)
        for network in (model.encoder, model.decoder):
            assert network.tiles is not None
            sides = (rows, columns) if vae.use_tiling else None
            tiles = replace(network.tiles, sides=sides, overlaps=(overlaps[0], overlaps[1]))
            if tiles != network.tiles:  # setting even an equal value would discard the recordings
                network.tiles = tiles
            network.register_module("pixels", None)


_TO_ORIGINAL = (
    *TO_LDM,
    ("proj_in", "x_embedder"),
    (r"to_out\.0", "to_out"),
    (r"net\.0\.proj", "w1"),
    (r"net\.2", "w2"),
)


def _patch_size(encoder: Params) -> list[int]:
    return [math.prod(encoder["time_strides"]), math.prod(encoder["space_strides"])]


def _with_halves_swapped(key: str, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.roll(len(tensor) // 2, dims=0) if ".ff.w1." in key else tensor
