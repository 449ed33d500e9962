"""The weight adapter for the image VAE of Stable Diffusion, SDXL and Flux."""

from typing import ClassVar

from vae_modules.weights.family import (
    MAX_DEPTH,
    Family,
    Naming,
    Params,
    lift_quant_convs,
    read_count,
    read_counts,
    rename,
    require,
    require_equal,
)

_LEGACY_PROJECTIONS = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


class ImageVae(Family):
    name = "Stable Diffusion, SDXL and Flux"
    diffusers_class = "AutoencoderKL"
    encoder_target = "vae_modules.image_vae.ImageEncoder"
    decoder_target = "vae_modules.image_vae.ImageDecoder"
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
            "layers_per_block": read_count(config, "layers_per_block", MAX_DEPTH),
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

    def namings(self) -> list[Naming]:
        return [self.diffusers_key, _legacy_key]


def _legacy_key(key: str, params: Params) -> str:
    """Folders saved by early diffusers, Stable Diffusion 1's among them, name attention differently."""
    return rename(lift_quant_convs(key), (r"to_[qkv]|to_out\.0", lambda match: _LEGACY_PROJECTIONS[match[0]]))


def _fixed_options(levels: int) -> Params:
    return {
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "act_fn": "silu",
    }
