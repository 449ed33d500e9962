"""The weight adapter for HunyuanVideo 1. Tencent's file has diffusers' names, and ComfyUI's has others."""

from typing import ClassVar

from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import MusubiArchitecture, OtherTools
from sgm.io.tensor_files import Tensors
from vae_modules.weights.causal_vae import CausalVae
from vae_modules.weights.family import Inference, Naming, Params
from vae_modules.weights.image_vae import ldm_key
from vae_modules.weights.names import lift_quant_convs, rename, renamed
from vae_modules.weights.options import (
    read_count,
    read_counts,
    read_depth,
    read_factor,
    require,
    require_equal,
    write_factor,
)

_SCALING_FACTOR = 0.476986
_TIME_FACTOR = 4  # the only one that diffusers' decoder takes


class Hunyuan1(CausalVae):
    name = "HunyuanVideo 1"
    diffusers_class = "AutoencoderKLHunyuanVideo"
    encoder_target = "vae_modules.hunyuan1.Hunyuan1Encoder"
    decoder_target = "vae_modules.hunyuan1.Hunyuan1Decoder"
    scaling_factor = _SCALING_FACTOR
    published_files = ("pytorch_model.pt",)
    other_tools = OtherTools(musubi=MusubiArchitecture("hv", "hunyuan_video", scaled=False))
    file_suffixes = (".safetensors", ".pt")
    file_format = "Tencent's single file"
    diffusers_defaults: ClassVar[Params] = {
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": 16,
        "down_block_types": ["HunyuanVideoDownBlock3D"] * 4,
        "up_block_types": ["HunyuanVideoUpBlock3D"] * 4,
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "act_fn": "silu",
        "norm_num_groups": 32,
        "scaling_factor": _SCALING_FACTOR,
        "spatial_compression_ratio": 8,
        "temporal_compression_ratio": _TIME_FACTOR,
        "mid_block_add_attention": True,
    }

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        widths = read_counts(config, "block_out_channels")
        require(config, **_fixed_options(len(widths)))
        shared = {
            "block_out_channels": widths,
            "layers_per_block": read_depth(config, "layers_per_block"),
            "latent_channels": read_count(config, "latent_channels"),
            "temporal_compression": _TIME_FACTOR,
            "norm_groups": read_count(config, "norm_num_groups"),
            "mid_attention": bool(config["mid_block_add_attention"]),
        }
        encoder = {"image_channels": read_count(config, "in_channels")}
        decoder = {"image_channels": read_count(config, "out_channels")}
        return shared | encoder, shared | decoder

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        require_equal(encoder, decoder, *(name for name in encoder if name != "image_channels"))
        require(encoder, temporal_compression=_TIME_FACTOR)
        return {
            **_fixed_options(len(encoder["block_out_channels"])),
            "block_out_channels": list(encoder["block_out_channels"]),
            "layers_per_block": encoder["layers_per_block"],
            "latent_channels": encoder["latent_channels"],
            "norm_num_groups": encoder["norm_groups"],
            "mid_block_add_attention": encoder["mid_attention"],
            "in_channels": encoder["image_channels"],
            "out_channels": decoder["image_channels"],
        }

    def diffusers_key(self, key: str, params: Params) -> str:
        return lift_quant_convs(rename(key, (r"\.(conv(?:_in|_out|_shortcut|1|2)?)\.", r".\1.conv.")))

    def original_key(self, key: str, params: Params) -> str:
        return self.diffusers_key(key, params)

    def namings(self) -> list[Naming]:
        return [self.diffusers_key, self._comfy_key]

    def _comfy_key(self, key: str, params: Params) -> str:
        return ldm_key(self.diffusers_key(key, params), params)

    def infer(self, tensors: Tensors) -> Inference | None:
        if not {"encoder.conv_in.conv.weight", "quant_conv.weight"} <= tensors.keys():
            return None
        return self.infer_levels(renamed(tensors, (r"\.conv\.(?=weight|bias)", ".")))

    def read_scale(self, config: Params) -> LatentScale:
        return read_factor(self.diffusers_defaults | config)

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        return write_factor(scale)


def _fixed_options(levels: int) -> Params:
    return {
        "down_block_types": ["HunyuanVideoDownBlock3D"] * levels,
        "up_block_types": ["HunyuanVideoUpBlock3D"] * levels,
        "act_fn": "silu",
        "spatial_compression_ratio": 2 ** (levels - 1),
        "temporal_compression_ratio": _TIME_FACTOR,
    }
