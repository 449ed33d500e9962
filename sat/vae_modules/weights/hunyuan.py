"""The weight adapter for HunyuanVideo 1.5: diffusers' format, and Tencent's own file."""

import itertools
from typing import ClassVar

from sgm.inference.latent_scale import LatentScale
from sgm.io.tensor_files import Tensors
from vae_modules.weights.family import Family, Inference, Params
from vae_modules.weights.names import TO_LDM, rename, renamed
from vae_modules.weights.options import (
    read_count,
    read_counts,
    read_depth,
    read_factor,
    require,
    require_equal,
    write_factor,
)
from vae_modules.weights.shapes import count_numbered, infer_size

_SCALING_FACTOR = 1.03682


class Hunyuan(Family):
    name = "HunyuanVideo 1.5"
    diffusers_class = "AutoencoderKLHunyuanVideo15"
    encoder_target = "vae_modules.hunyuan.HunyuanEncoder"
    decoder_target = "vae_modules.hunyuan.HunyuanDecoder"
    published_classes = ("AutoencoderKLConv3D",)
    file_suffixes = (".safetensors",)
    file_format = "Tencent's single file"
    diffusers_defaults: ClassVar[Params] = {
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": 32,
        "block_out_channels": [128, 256, 512, 1024, 1024],
        "layers_per_block": 2,
        "spatial_compression_ratio": 16,
        "temporal_compression_ratio": 4,
        "downsample_match_channel": True,
        "upsample_match_channel": True,
        "scaling_factor": _SCALING_FACTOR,
    }

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        widths = read_counts(config, "block_out_channels")
        require(config, spatial_compression_ratio=2 ** (len(widths) - 1))
        shared = {
            "block_out_channels": widths,
            "layers_per_block": read_depth(config, "layers_per_block"),
            "latent_channels": read_count(config, "latent_channels"),
            "temporal_compression": read_count(config, "temporal_compression_ratio"),
        }
        encoder = {
            "image_channels": read_count(config, "in_channels"),
            "match_channels": bool(config["downsample_match_channel"]),
        }
        decoder = {
            "image_channels": read_count(config, "out_channels"),
            "match_channels": bool(config["upsample_match_channel"]),
        }
        return shared | encoder, shared | decoder

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        require_equal(encoder, decoder, "block_out_channels", "layers_per_block")
        return {
            "in_channels": encoder["image_channels"],
            "out_channels": decoder["image_channels"],
            "latent_channels": encoder["latent_channels"],
            "block_out_channels": list(encoder["block_out_channels"]),
            "layers_per_block": encoder["layers_per_block"],
            "spatial_compression_ratio": 2 ** (len(encoder["block_out_channels"]) - 1),
            "temporal_compression_ratio": encoder["temporal_compression"],
            "downsample_match_channel": encoder["match_channels"],
            "upsample_match_channel": decoder["match_channels"],
        }

    def diffusers_key(self, key: str, params: Params) -> str:
        return rename(
            key,
            (r"\.(down|up)sampler\.0\.", r".\1samplers.0.conv.conv."),
            (r"\.(conv_in|conv_out|conv1|conv2)\.", r".\1.conv."),
        )

    def original_key(self, key: str, params: Params) -> str:
        """Return the name of our `key` in Tencent's file, whose decoder also begins at the coarsest level."""
        return rename(
            self.diffusers_key(key, params),
            (r"mid_block\.attentions\.0\.(?:to_)?", "mid.attn_1."),
            *TO_LDM,
        )

    def infer(self, tensors: Tensors) -> Inference | None:
        if "encoder.down.0.block.0.norm1.gamma" not in tensors:
            return None
        levels = [rf"encoder\.down\.{level}\." for level in range(count_numbered(tensors, "encoder.down."))]
        factor = 1
        for level, following in itertools.pairwise(levels):
            folded = infer_size(tensors, rf"{following}block\.0\.norm1")
            factor *= max(1, folded // (4 * infer_size(tensors, rf"{level}downsample")))
        shared = {
            "block_out_channels": [infer_size(tensors, rf"{level}block\.0\.conv") for level in levels],
            "layers_per_block": count_numbered(tensors, "encoder.down.0.block."),
            "latent_channels": infer_size(tensors, r"decoder\.conv_in\.", axis=1),
            "temporal_compression": factor,
        }
        encoder, decoder = (
            shared
            | {"match_channels": not any(key.startswith(half) and "shortcut" in key for key in tensors)}
            for half in ("encoder", "decoder")
        )
        return encoder, decoder, LatentScale(_SCALING_FACTOR)

    def infer_from_diffusers(self, tensors: Tensors) -> Inference | None:
        if "encoder.mid_block.attentions.0.to_q.weight" not in tensors:  # Wan's norms have the same names
            return None
        return self.infer(renamed(tensors, *TO_LDM))

    def read_scale(self, config: Params) -> LatentScale:
        return read_factor(self.diffusers_defaults | config)

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        return write_factor(scale)
