"""The weight adapters for the tiny autoencoders: their authors' files, ComfyUI's, and diffusers' format."""

import copy
import logging
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NoReturn

import torch

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import OtherTools
from sgm.io.tensor_files import Tensors, read_tensors
from vae_modules.regularizers import DiagonalGaussianRegularizer
from vae_modules.tiny import TinyDecoder, TinyNetwork, scale_param
from vae_modules.weights.family import SCALE_KEY, Family, Inference, Naming, Params, write_weights
from vae_modules.weights.names import rename, renamed
from vae_modules.weights.options import (
    KEEP_THE_RUN,
    expressing,
    read_count,
    read_counts,
    read_factor,
    read_number,
    require,
    require_equal,
)
from vae_modules.weights.shapes import infer_size, read_statistics

logger = logging.getLogger(__name__)

_HALVES = ("encoder", "decoder")
_HALF_IN_NAME = re.compile(r"(?<![Aa]uto)(?<![Aa]uto[-_ ])(?:encoder|decoder)")  # an autoencoder is both
_COMFY_PREFIX = "taesd_"
_COMFY_SCALE = ("vae_scale", "vae_shift")
_ABSENT = "encoder.absent.weight"
_NOT_IN_SHAPES = ("latent_scale", "student_encoder")
_MEAN = {"target": "vae_modules.regularizers.DiagonalGaussianRegularizer", "params": {"sample": False}}
_H3_CHANNELS = 24
_LEAKY_IN_COMFYUI = 32


def as_exported(vae: Autoencoder) -> Autoencoder:
    """A tiny model as its formats hold it, sharing the weights. Any other model is returned as it is.

    A student has its own encoder in its teacher's place, and its readers give it scaled latents.
    """
    decoder = vae.decoder
    encoder = vae.encoder if vae.student_encoder is None else vae.student_encoder
    if not (isinstance(decoder, TinyDecoder) and isinstance(encoder, TinyNetwork)):
        return vae
    twin = copy.copy(vae)
    twin._modules = {"encoder": encoder, "decoder": decoder, "regularizer": vae.regularizer}
    if vae.student_encoder is not None:
        twin.student_encoder = None
        twin.regularizer = DiagonalGaussianRegularizer(sample=False)
        twin.source_config = {}
    if encoder.scale != LatentScale() or decoder.scale != LatentScale():
        if not encoder.scale == decoder.scale == vae.latent_scale:
            raise UserError(
                f"Its networks were trained under the latent scale {decoder.scale}, and the model's is now "
                f"{vae.latent_scale}, so readers would give them other latents. Restore the scale."
            )
        twin.latent_scale = LatentScale()
    return twin


def with_other_half(path: Path, tensors: Tensors) -> Tensors:
    """The whole TAESD, if `tensors` are its encoder's or its decoder's file. Otherwise `tensors`.

    The other file is beside `path`, with the other word in its name. A decoder can do without it.
    """
    if not (tensors and all(re.match(r"\d+\.", key) for key in tensors)):
        return tensors
    own, other = _HALVES if "0.weight" in tensors else reversed(_HALVES)
    whole = renamed(tensors, ("^", f"{own}."))
    if (word := _half_named(path)) and word[0] == own:
        sibling = path.with_name(path.name[: word.start()] + other + path.name[word.end() :])
        if sibling.is_file():
            return whole | renamed(read_tensors(sibling), ("^", f"{other}."))
    if own == "encoder":
        raise UserError(
            f"{path} is a TAESD's encoder alone. Put the decoder's file beside it, under the same name with "
            "`decoder` for `encoder`."
        )
    return whole | {_ABSENT: torch.zeros(1)}


def _half_named(path: Path) -> re.Match[str] | None:
    """The last `encoder` or `decoder` in the file's name."""
    return next(reversed([*_HALF_IN_NAME.finditer(path.stem)]), None)


def _authors_key(key: str, params: Params) -> str:
    return key.replace(".layer", "")


class _Tiny(Family):
    other_tools = OtherTools(comfy_scale="unknown")
    file_suffixes = (".safetensors", ".pth", ".pt")

    def architecture(self, encoder: Params, decoder: Params) -> Params:
        config = super().architecture(encoder, decoder)
        config["params"]["regularizer_config"] = copy.deepcopy(_MEAN)
        return config

    def check_file(self, encoder: Params, decoder: Params, tensors: Tensors) -> None:
        self.require_shown(encoder, decoder, self.infer(tensors), stated=_NOT_IN_SHAPES)


class Taesd(_Tiny):
    name = "TAESD"
    diffusers_class = "AutoencoderTiny"
    encoder_target = "vae_modules.tiny_image.TaesdEncoder"
    decoder_target = "vae_modules.tiny_image.TaesdDecoder"
    other_tensors = _COMFY_SCALE
    file_format = "TAESD's single file"
    diffusers_defaults: ClassVar[Params] = {
        "in_channels": 3,
        "out_channels": 3,
        "encoder_block_out_channels": [64, 64, 64, 64],
        "decoder_block_out_channels": [64, 64, 64, 64],
        "act_fn": "relu",
        "upsample_fn": "nearest",
        "latent_channels": 4,
        "upsampling_scaling_factor": 2,
        "num_encoder_blocks": [1, 3, 3, 3],
        "num_decoder_blocks": [3, 3, 3, 1],
        "latent_magnitude": 3,
        "latent_shift": 0.5,
        "force_upcast": False,
        "scaling_factor": 1.0,
        "shift_factor": 0.0,
    }

    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        require(config, act_fn="relu", upsample_fn="nearest", upsampling_scaling_factor=2)

        def network(name: str, channels: str, order: int) -> Params:
            return {
                "widths": read_counts(config, f"{name}_block_out_channels")[::order],
                "depths": read_counts(config, f"num_{name}_blocks")[::order],
                "latent_channels": read_count(config, "latent_channels"),
                "image_channels": read_count(config, channels),
            }

        return network("encoder", "in_channels", 1), network("decoder", "out_channels", -1)

    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        require(encoder, stem=0, is_absent=False)
        for params in (encoder, decoder):
            require(params, pools=False, widths=[params["widths"][0]] * len(params["widths"]))
        require_equal(encoder, decoder, "latent_channels")
        return {
            "in_channels": encoder["image_channels"],
            "out_channels": decoder["image_channels"],
            "latent_channels": encoder["latent_channels"],
            "encoder_block_out_channels": list(encoder["widths"]),
            "decoder_block_out_channels": list(decoder["widths"]),
            "num_encoder_blocks": list(encoder["depths"]),
            "num_decoder_blocks": list(reversed(decoder["depths"])),
        }

    def diffusers_key(self, key: str, params: Params) -> str:
        """Its decoder does not count the layer that bounds the latent."""
        return rename(
            _authors_key(key, params),
            (r"^encoder\.", "encoder.layers."),
            (r"^decoder\.(\d+)", lambda match: f"decoder.layers.{int(match[1]) - 1}"),
        )

    def original_key(self, key: str, params: Params) -> str:
        return _COMFY_PREFIX + _authors_key(key, params)

    def namings(self) -> list[Naming]:
        return [*super().namings(), _authors_key]

    def infer(self, tensors: Tensors) -> Inference | None:
        scale = _comfy_scale(tensors)
        tensors = renamed(tensors, (f"^{_COMFY_PREFIX}", ""))
        first, block = (tensors.get(f"decoder.{name}.weight") for name in ("1", "3.conv.0"))
        if first is None or block is None or block.ndim != 4 or block.shape[0] != block.shape[1]:
            return None
        shared = {
            "latent_channels": infer_size(tensors, r"decoder\.1\.", axis=1),
            "latent_scale": scale_param(scale),
        }
        last = max(int(match[1]) for key in tensors if (match := re.match(r"decoder\.(\d+)\.", key)))
        decoder = shared | _levels(tensors, "decoder", -1)
        decoder["image_channels"] = infer_size(tensors, rf"decoder\.{last}\.")
        if _ABSENT in tensors:
            return decoder | {"is_absent": True}, decoder, scale
        encoder = shared | _levels(tensors, "encoder", 1)
        encoder["image_channels"] = infer_size(tensors, r"encoder\.0\.", axis=1)
        encoder["stem"] = 0 if "encoder.1.conv.0.weight" in tensors else infer_size(tensors, r"encoder\.0\.")
        return encoder, decoder, scale

    def infer_from_diffusers(self, tensors: Tensors) -> Inference | None:
        return self.infer(
            renamed(
                tensors,
                (r"^encoder\.layers", "encoder"),
                (r"^decoder\.layers\.(\d+)", lambda match: f"decoder.{int(match[1]) + 1}"),
            )
        )

    def read_scale(self, config: Params) -> LatentScale:
        config = self.diffusers_defaults | config
        return replace(read_factor(config), shift_factor=read_number(config, "shift_factor", 0.0))

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        with expressing("diffusers"):
            factor, shift = _factor_and_shift(scale)
        return {"scaling_factor": factor, "shift_factor": shift}

    def write_file(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        """One network if the file's name says which, as its authors store them. Otherwise ComfyUI's whole."""
        header = self.header(vae)
        word = _half_named(path)
        if vae.encoder.params["is_absent"] and not (word and word[0] == "decoder"):
            raise UserError("This TAESD has no encoder. Put `decoder` in the file's name, to export that.")
        if word:
            prefix = f"{_COMFY_PREFIX}{word[0]}."
            half = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
            write_weights(half, path, header)
            return
        assert isinstance(vae.decoder, TinyDecoder)
        scale = vae.decoder.scale
        fix = f"Put `decoder` or `encoder` in the file's name, to export that network. {KEEP_THE_RUN}"
        with expressing("ComfyUI's file of a whole TAESD", fix):
            values = torch.tensor(_factor_and_shift(scale), dtype=torch.float64)
        if scale != LatentScale():
            del header[SCALE_KEY]  # the file states it
        elif vae.latent_scale == scale:
            logger.warning(
                "This TAESD does not know its diffusion model's latent scale, which ComfyUI's Load VAE takes "
                "from %s. For ComfyUI, export files named as in its vae_approx, such as taesd_decoder.pth.",
                path,
            )
        stated = {name: value.clone() for name, value in zip(_COMFY_SCALE, values, strict=True)}
        write_weights(tensors | stated, path, header)


def _levels(tensors: Tensors, network: str, order: int) -> Params:
    """A TAESD network's `widths`, `depths` and `pools`. A level's blocks have consecutive numbers."""
    pattern = rf"{network}\.(\d+)\.conv\.0\.weight"
    blocks = sorted(int(match[1]) for key in tensors if (match := re.fullmatch(pattern, key)))
    levels: list[list[int]] = []
    for number in blocks:
        if number - 1 not in blocks:
            levels.append([])
        levels[-1].append(number)
    if not levels:
        raise UserError(f"it has a TAESD's decoder, and no {network} that goes with it.")
    return {
        "widths": [infer_size(tensors, rf"{network}\.{level[0]}\.conv\.") for level in levels[::order]],
        "depths": [len(level) for level in levels[::order]],
        "pools": any(re.match(rf"{network}\.\d+\.pool\.", key) for key in tensors),
    }


def _comfy_scale(tensors: Tensors) -> LatentScale:
    """What ComfyUI's file applies to the latents that it is given. Other files apply nothing."""
    if _COMFY_SCALE[0] not in tensors:
        return LatentScale()
    flat = {name: tensors[name].flatten() for name in _COMFY_SCALE if name in tensors}
    (factor,), (shift,) = read_statistics(flat, _COMFY_SCALE, 1)
    if factor <= 0:
        raise UserError(f"its `{_COMFY_SCALE[0]}` is {factor}, and must be positive.")
    return LatentScale(factor, shift)


def _factor_and_shift(scale: LatentScale) -> tuple[float, float]:
    if scale.mean or scale.std:
        raise UserError("it has no place for latent statistics by channel.")
    return scale.scaling_factor, scale.shift_factor


class Taehv(_Tiny):
    name = "TAEHV"
    diffusers_class = "TAEHV"  # its authors' class: diffusers has none
    diffusers_defaults: ClassVar[Params] = {}
    encoder_target = "vae_modules.tiny_video.TaehvEncoder"
    decoder_target = "vae_modules.tiny_video.TaehvDecoder"
    file_format = "TAEHV's file"

    def from_diffusers(self, config: Params) -> NoReturn:
        raise UserError("TAEHV has no diffusers folder. Give its .safetensors or .pth file.")

    def to_diffusers(self, encoder: Params, decoder: Params) -> NoReturn:
        raise UserError("it has no class for TAEHV. Export to a .safetensors or .pth file.")

    def diffusers_key(self, key: str, params: Params) -> str:
        return _authors_key(key, params)

    def original_key(self, key: str, params: Params) -> str:
        return _authors_key(key, params)

    def infer(self, tensors: Tensors) -> Inference | None:
        if not {"encoder.2.conv.weight", "encoder.4.conv.0.weight", "decoder.22.bias"} <= tensors.keys():
            return None

        def size(name: str, axis: int = 0) -> int:
            return infer_size(tensors, re.escape(f"{name}."), axis)

        def time_factor(network: str, numbers: tuple[int, ...], axis: int) -> int:
            names = (f"{network}.{number}" for number in numbers)
            return math.prod(size(name, axis) // size(name, 1 - axis) for name in names)

        def pixels(values: int) -> Params:
            channels = 4 if values % 3 else 3
            return {"image_channels": channels, "patch_size": math.isqrt(values // channels)}

        is_super = "decoder.0.weight" in tensors
        first = "decoder.0" if is_super else "decoder.1"
        finer = [size(f"decoder.{number}", 1) for number in (22, 18, 11)] if is_super else []
        encoder = {
            "width": size("encoder.0"),
            "latent_channels": size("encoder.17"),
            "time_factor": time_factor("encoder", (2, 7, 12), 1),
        }
        decoder = {
            "widths": [*(finer or (size(f"decoder.{number}") for number in (20, 14, 8))), size(first)],
            "latent_channels": size(first, 1),
            "time_factor": time_factor("decoder", (7, 14, 21) if is_super else (7, 13, 19), 0),
            "is_super": is_super,
        }
        return encoder | pixels(size("encoder.0", 1)), decoder | pixels(size("decoder.22")), LatentScale()

    def assumptions(self, encoder: Params, decoder: Params) -> str | None:
        if (decoder["latent_channels"], decoder["patch_size"]) == (_H3_CHANNELS, 2):
            return "it takes a video whole. With these shapes it is taeh3, which cuts one into 17 frames"
        return None

    def write_file(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        if vae.latent_channels == _LEAKY_IN_COMFYUI:
            logger.warning(
                "ComfyUI runs a TAEHV of %d channels as LightX2V's, with another activation. Read %s with "
                "TAEHV's own code.",
                _LEAKY_IN_COMFYUI,
                path,
            )
        super().write_file(vae, tensors, path)
