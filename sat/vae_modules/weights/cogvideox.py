"""The weight adapter for CogVideoX. Our state-dict keys are those of SAT's `3d-vae.pt`."""

import logging
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import ClassVar

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import atomic_output
from sgm.io.tensor_files import Tensors, write_torch
from vae_modules.weights.family import Family, Inference, Params
from vae_modules.weights.names import TO_LDM, rename, renamed
from vae_modules.weights.options import (
    KEEP_THE_RUN,
    expressing,
    read_count,
    read_counts,
    read_depth,
    read_number,
    require,
    require_equal,
)
from vae_modules.weights.shapes import infer_size

logger = logging.getLogger(__name__)

# Hard-coded in CogVideoX's SAT code. The weights' shapes do not reveal it.
_SAT_NORM_GROUPS = 32

# Our additions to the architecture, at the values that give the published one.
_NO_ADDITIONS = {"patch_size": (1, 1), "linear_shortcut": False}

# diffusers runs this many frames at a time, whatever the temporal compression, and normalises over them.
_ENCODER_WINDOW_FRAMES = 8
_DECODER_WINDOW_LATENTS = 2
# SAT's code encodes a clip in one piece. No file records the window, so either encoder exports to both.
_SAT_ENCODER_WINDOW = "clip"

_ENCODER_BLOCK = r"encoder\.down\.(\d+)\.block\.(\d+)\."


class CogVideoX(Family):
    name = "CogVideoX"
    diffusers_class = "AutoencoderKLCogVideoX"
    encoder_target = "vae_modules.cp_enc_dec.ContextParallelEncoder3D"
    decoder_target = "vae_modules.cp_enc_dec.ContextParallelDecoder3D"
    published_files = ("3d-vae.pt",)
    file_suffixes = (".safetensors", ".pt", ".pth")
    file_format = "CogVideoX's single file"
    diffusers_defaults: ClassVar[Params] = {
        "in_channels": 3,
        "out_channels": 3,
        "down_block_types": ["CogVideoXDownBlock3D"] * 4,
        "up_block_types": ["CogVideoXUpBlock3D"] * 4,
        "block_out_channels": [128, 256, 256, 512],
        "latent_channels": 16,
        "layers_per_block": 3,
        "act_fn": "silu",
        "norm_eps": 1e-6,
        "norm_num_groups": 32,
        "temporal_compression_ratio": 4,
        "sample_height": 480,
        "sample_width": 720,
        "scaling_factor": 1.15258426,
        "shift_factor": None,
        "latents_mean": None,
        "latents_std": None,
        "force_upcast": True,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
        "invert_scale_latents": False,
    }

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        widths = read_counts(config, "block_out_channels")
        require(config, **_fixed_options(len(widths)))
        if any(width % widths[0] for width in widths):
            raise UserError(f"`block_out_channels` is {widths}, and each must be a multiple of the first.")
        time_factor = read_count(config, "temporal_compression_ratio")
        params = {
            "ch": widths[0],
            "ch_mult": [width // widths[0] for width in widths],
            "num_res_blocks": read_depth(config, "layers_per_block"),
            "z_channels": read_count(config, "latent_channels"),
            "in_channels": read_count(config, "in_channels"),
            "out_ch": read_count(config, "out_channels"),
            "temporal_compress_times": time_factor,
            "norm_groups": read_count(config, "norm_num_groups"),
            "norm_eps": read_number(config, "norm_eps", 1e-6),
            "norm_window": _ENCODER_WINDOW_FRAMES,
        }
        return params, params | {"norm_window": _DECODER_WINDOW_LATENTS * time_factor}

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        _require_published_encoder(encoder)
        require(
            decoder, **_NO_ADDITIONS, norm_window=_DECODER_WINDOW_LATENTS * decoder["temporal_compress_times"]
        )
        shared = ("ch", "ch_mult", "num_res_blocks", "z_channels", "temporal_compress_times", "norm_groups")
        require_equal(encoder, decoder, *shared)
        if encoder["ch_mult"][0] != 1:
            raise UserError(f"`ch_mult` is {encoder['ch_mult']}, and must start with 1.")
        return {
            **_fixed_options(len(encoder["ch_mult"])),
            "block_out_channels": [encoder["ch"] * factor for factor in encoder["ch_mult"]],
            "layers_per_block": encoder["num_res_blocks"],
            "latent_channels": encoder["z_channels"],
            "in_channels": encoder["in_channels"],
            "out_channels": decoder["out_ch"],
            "temporal_compression_ratio": encoder["temporal_compress_times"],
            "norm_num_groups": encoder["norm_groups"],
            "norm_eps": encoder["norm_eps"],
        }

    def diffusers_key(self, key: str, params: Params) -> str:
        # SAT numbers the decoder's levels from the finest, diffusers from the coarsest.
        last_level = len(params["ch_mult"]) - 1
        return rename(
            key,
            (r"\.down\.", ".down_blocks."),
            (r"\.up\.(\d+)", lambda match: f".up_blocks.{last_level - int(match[1])}"),
            (r"\.block\.", ".resnets."),
            (r"\.mid\.block_(\d)", lambda match: f".mid_block.resnets.{int(match[1]) - 1}"),
            (r"\.(down|up)sample\.", r".\1samplers.0."),
            (r"\.nin_shortcut\.", ".conv_shortcut."),
        )

    def infer(self, tensors: Tensors) -> Inference | None:
        if not any(re.match(r"decoder\.up\.\d+\.block\.\d+\.norm1\.conv_y\.", key) for key in tensors):
            return None
        ch = infer_size(tensors, r"encoder\.(conv_in|down\.0\.block\.0\.norm1)\.")
        blocks = {match.groups() for key in tensors if (match := re.match(_ENCODER_BLOCK, key))}
        blocks_at_level = Counter(level for level, _ in blocks)
        widths = [infer_size(tensors, rf"encoder\.down\.{level}\.") for level in range(len(blocks_at_level))]
        params = {
            "ch": ch,
            "ch_mult": [width // ch for width in widths],
            "num_res_blocks": statistics.mode(blocks_at_level.values()),
            "z_channels": infer_size(tensors, r"decoder\..*\.conv_y\.", axis=1),
            "in_channels": infer_size(tensors, r"encoder\.conv_in\.conv\.weight", axis=1),
            "out_ch": infer_size(tensors, r"decoder\.conv_out\."),
        }
        return params | {"norm_window": _SAT_ENCODER_WINDOW}, params, LatentScale.unknown()

    def infer_from_diffusers(self, tensors: Tensors) -> Inference | None:
        is_video = any(
            tensor.ndim == 5 for tensor in tensors.values()
        )  # an image VAE may have SpatialNorm too
        inferred = self.infer(renamed(tensors, *TO_LDM)) if is_video else None
        if inferred is None:
            return None
        _, params, scale = inferred  # without SAT's window, since the default is diffusers'
        return params, params, scale

    def assumptions(self, encoder: Params, decoder: Params) -> str | None:
        if encoder["ch"] % _SAT_NORM_GROUPS:
            return f"it has {_SAT_NORM_GROUPS} norm groups, which do not divide its {encoder['ch']} channels"
        return None

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        _require_factor_alone(scale)
        return super().write_scale(scale, channels)

    def warn_of_folder(self, encoder: Params, decoder: Params, folder: Path) -> None:
        _warn_of_window(encoder, folder, "diffusers", _ENCODER_WINDOW_FRAMES)

    def check_file(self, encoder: Params, decoder: Params, tensors: Tensors) -> None:
        _require_published_encoder(encoder)
        require(encoder, norm_eps=1e-6)
        require(decoder, **_NO_ADDITIONS, norm_window=8, norm_eps=1e-6)
        # No reader can take a file of any other width for the published model.
        if encoder["ch"] % _SAT_NORM_GROUPS == 0:
            for params in (encoder, decoder):
                require(params, norm_groups=_SAT_NORM_GROUPS, temporal_compress_times=4)

    def write_file(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        """SAT reads a PyTorch file in its own names, and ComfyUI a safetensors file in diffusers'."""
        _require_factor_alone(vae.latent_scale)
        if path.suffix.lower() == ".safetensors":
            self._write_for_comfyui(vae, tensors, path)
        else:
            self._write_for_sat(vae, tensors, path)

    def _write_for_comfyui(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        encoder = vae.encoder.params
        with expressing("ComfyUI's file of CogVideoX", f"SAT's .pt file may. {KEEP_THE_RUN}"):
            self.to_diffusers(encoder, vae.decoder.params)
            require(encoder, temporal_compress_times=4)
        _warn_of_window(encoder, path, "ComfyUI", _ENCODER_WINDOW_FRAMES)
        super().write_file(vae, {self.diffusers_key(key, encoder): w for key, w in tensors.items()}, path)

    def _write_for_sat(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        scale = vae.latent_scale
        if scale.is_known and scale.scaling_factor != 1:
            logger.info(
                "%s holds no latent scale. Its config needs `scale_factor: %s`.", path, scale.scaling_factor
            )
        _warn_of_window(vae.encoder.params, path, "SAT", _SAT_ENCODER_WINDOW)
        with atomic_output(path) as partial:
            write_torch({"state_dict": tensors}, partial)


def _require_factor_alone(scale: LatentScale) -> None:
    if not scale.is_factor_alone:
        raise UserError(
            "CogVideoX's pipelines apply a scaling factor alone, and this model's latent scale also has a "
            "shift or statistics. Remove those from its config's `latent_scale`, or set "
            "`vae.latent_scale = LatentScale(factor)` in Python."
        )


def _warn_of_window(encoder: Params, path: Path, reader: str, readers_window: int | str) -> None:
    """Say so if what reads an export will share the encoder's statistics over other frames."""
    if encoder["norm_window"] != readers_window:
        logger.warning(
            "%s gives other tools no norm window, so its reader's applies: the encoder's `norm_window` is %s "
            "here, and %s in %s. Clips of more than 9 frames encode to other latents there.",
            path,
            encoder["norm_window"],
            readers_window,
            reader,
        )


def _require_published_encoder(encoder: Params) -> None:
    require(encoder, **_NO_ADDITIONS)
    if (window := encoder["norm_window"]) not in (_ENCODER_WINDOW_FRAMES, _SAT_ENCODER_WINDOW):
        raise UserError(f"`norm_window` is {window!r}, and only 8 and 'clip' are supported.")


def _fixed_options(levels: int) -> Params:
    return {
        "down_block_types": ["CogVideoXDownBlock3D"] * levels,
        "up_block_types": ["CogVideoXUpBlock3D"] * levels,
        "act_fn": "silu",
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    }
