"""Where a VAE's weights come from, and the model that ComfyUI itself makes of them."""

import json
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from comfy import diffusers_convert, sd

from sgm.data.latents.comfy import ComfyLatents
from sgm.errors import UserError
from sgm.inference.conditions import takes_timestep
from sgm.io.tensor_files import Tensors, read_metadata, read_tensors
from vae_modules import load_vae
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.weights.family import Params
from vae_modules.weights.ltx import LTXVideo
from vae_modules.weights.ltx_header import vae_config
from vae_modules.weights.single_files import infer_model, split_checkpoint

_LTX_NOISE = 0.025  # the share of a latent that ComfyUI replaces, where the decoder takes a timestep
_LTX_PADDING_KEYS = ("spatial_padding_mode", "decoder_spatial_padding_mode")


class Origin(ABC):
    """A VAE as ComfyUI would run it.

    Attributes:
        name: For messages.
        metadata: As in a safetensors header: what the weights' shapes do not tell.
        stock: ComfyUI's own VAE object.
    """

    name: str
    metadata: dict[str, str]
    stock: Any

    @abstractmethod
    def tensors(self) -> Tensors:
        """The VAE's weights."""

    def tensors_to_save(self) -> Tensors:
        """The same, named as ComfyUI saves them: an image VAE's as Stability does, not as diffusers."""
        tensors = self.tensors()
        is_seedvr = "decoder.up_blocks.0.upsamplers.0.upscale_conv.weight" in tensors  # keeps its names
        is_diffusers = "decoder.conv_norm_out.weight" in tensors and not is_seedvr
        return diffusers_convert.convert_vae_state_dict(tensors) if is_diffusers else tensors

    def load(self, dtype: torch.dtype) -> VideoAutoencoder:
        """Our model, with a copy of the weights."""
        tensors = self.tensors()
        try:
            model = infer_model(tensors, {}, self.metadata)
        except UserError as error:
            raise self._refusal(str(error)) from None
        if model.doubt:
            raise self._refusal(f"nothing in it shows that {model.doubt}.")
        decoder = model.decoder
        if isinstance(model.family, LTXVideo) and self._ltx_config.keys().isdisjoint(_LTX_PADDING_KEYS):
            decoder = decoder | {"padding_mode": "reflect"}  # where Lightricks' code pads with zeros
        try:
            vae = load_vae(tensors, dtype, config=model.family.architecture(model.encoder, decoder))
        except UserError as error:
            raise self._refusal(f"its weights are not those of {model.family.name}.") from error
        vae.latent_scale = model.scale
        return vae.requires_grad_(False)

    def latent_noise(self, vae: VideoAutoencoder) -> float:
        """The share of a latent that ComfyUI replaces with noise before it decodes."""
        if not takes_timestep(vae.decoder):
            return 0.0
        return float(self._ltx_config.get("decode_noise_scale", _LTX_NOISE))

    @property
    def _ltx_config(self) -> Params:
        return vae_config(self.metadata) or {}

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"{self.name} cannot be made exact: {reason} Use ComfyUI's own nodes for it.")


class FileOrigin(Origin):
    """A file of `models/vae`. It may be of a family that this version of ComfyUI does not know."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = path.name
        self.metadata = dict(read_metadata(path))

    def tensors(self) -> Tensors:
        tensors, _ = split_checkpoint(read_tensors(self._path))
        return tensors

    @cached_property
    def stock(self) -> Any:
        """Built on first use, since few nodes need it."""
        return sd.VAE(sd=self.tensors(), metadata=self.metadata)


class LoadedOrigin(Origin):
    """A VAE that ComfyUI has loaded."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.name = f"This VAE ({type(stock.first_stage_model).__name__})"
        self.metadata = _ltx_header(stock.first_stage_model)

    def tensors(self) -> Tensors:
        return dict(self.stock.get_sd())

    def load(self, dtype: torch.dtype) -> VideoAutoencoder:
        vae = super().load(dtype)
        # ComfyUI runs some models in another way than the family whose weights they resemble.
        patch = ComfyLatents.of(vae).patch
        takes_video = self.stock.latent_dim == 3 and not self.stock.not_video
        if (
            self.stock.latent_channels != vae.latent_channels * patch**2
            or self.stock.spacial_compression_decode() != vae.space_factor * patch
            or takes_video != (vae.time_factor > 1)
        ):
            raise self._refusal("its latents are not those of the family that its weights suggest.")
        return vae


def _ltx_header(model: Any) -> dict[str, str]:
    """The header that describes ComfyUI's LTX model as it was built. Other families need none."""
    if not type(model).__module__.endswith(".causal_video_autoencoder"):
        return {}
    upsamplers = [block for block in reversed(model.decoder.up_blocks) if hasattr(block, "residual")]
    config = {
        "encoder_spatial_padding_mode": model.encoder.conv_in.conv.padding_mode,
        "decoder_spatial_padding_mode": model.decoder.conv_in.conv.padding_mode,
        "causal_decoder": model.decoder.causal,
        "decoder_blocks": [("compress_all", {"residual": block.residual}) for block in upsamplers],
    }
    for name in ("decode_timestep", "decode_noise_scale"):
        if hasattr(model, name):
            config[name] = getattr(model, name)
    return {"config": json.dumps({"vae": config})}
