"""The weight adapter for HunyuanVideo 1.5: diffusers' format, and Tencent's own file."""

import itertools
from typing import ClassVar

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.tensor_files import Tensors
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
    rename,
    require,
    require_equal,
)

_SCALING_FACTOR = 1.03682


class Hunyuan(Family):
    name = "HunyuanVideo 1.5"
    diffusers_class = "AutoencoderKLHunyuanVideo15"
    encoder_target = "vae_modules.hunyuan.HunyuanEncoder"
    decoder_target = "vae_modules.hunyuan.HunyuanDecoder"
    published_classes = ("AutoencoderKLConv3D",)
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
            "layers_per_block": read_count(config, "layers_per_block", MAX_DEPTH),
            "latent_channels": read_count(config, "latent_channels"),
            "temporal_compression": read_count(config, "temporal_compression_ratio"),
        }
        encoder, decoder = (
            shared | {"image_channels": read_count(config, channels), "match_channels": bool(config[match])}
            for channels, match in (
                ("in_channels", "downsample_match_channel"),
                ("out_channels", "upsample_match_channel"),
            )
        )
        return encoder, decoder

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

    def namings(self) -> list[Naming]:
        return [self.diffusers_key, self.original_key]

    def original_key(self, key: str, params: Params) -> str:
        """Return the name of our `key` in Tencent's file, whose decoder also begins at the coarsest level."""
        return rename(
            self.diffusers_key(key, params),
            (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
            (r"mid_block\.attentions\.0\.(?:to_)?", "mid.attn_1."),
            (r"(down|up)_blocks", r"\1"),
            (r"samplers\.0", "sample"),
            ("resnets", "block"),
            ("conv_shortcut", "nin_shortcut"),
        )

    def infer(self, tensors: Tensors) -> tuple[Params, Params, LatentScale] | None:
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

    def read_scale(self, config: Params) -> LatentScale:
        return read_factor(self.diffusers_defaults | config)

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        if scale != LatentScale(scale.scaling_factor):
            raise UserError("HunyuanVideo's config has a scaling factor alone, and no shift or statistics.")
        return {"scaling_factor": scale.scaling_factor}
