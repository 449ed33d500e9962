"""The interface of a family's weight adapter."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from sgm.config import get_obj_from_str
from sgm.config.schema import plain
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import OtherTools
from sgm.io.files import atomic_output
from sgm.io.tensor_files import Tensors, with_metadata, write_safetensors, write_torch
from vae_modules.weights.options import TRAINED_WITH, channel_statistics, read_factor, read_number, require

Params = dict[str, Any]
# Maps one of our state-dict keys, given its network's params, to the key in another format.
Naming = Callable[[str, Params], str]
# The encoder's params, the decoder's, and the latent scale.
Inference = tuple[Params, Params, LatentScale]

AUTOENCODER = "vae_modules.autoencoder.VideoAutoencoder"
# Where an exported single file keeps a scale that no publisher's code supplies.
SCALE_KEY = "halo_vae.latent_scale"
# Where it keeps its family, and the params that no shape shows.
MODEL_KEY = "halo_vae.model"
MODEL_VERSION = 1


class Family(ABC):
    """Translates one family's configs and weight names between other projects' formats and ours.

    "Params" are the constructor arguments of our encoder or decoder. A method raises `UserError` for a model
    that the other side cannot express.
    """

    name: ClassVar[str]
    diffusers_class: ClassVar[str]
    encoder_target: ClassVar[str]
    decoder_target: ClassVar[str]
    # Every option of the diffusers class, at the value that it takes when config.json omits it.
    diffusers_defaults: ClassVar[Params]
    # The names of the original weight files in the publisher's repositories.
    published_files: ClassVar[tuple[str, ...]] = ()
    # The `_class_name` in the publisher's own folders, which are laid out as diffusers' are.
    published_classes: ClassVar[tuple[str, ...]] = ()
    # Prefixes of the tensors in this family's files that are not the networks', such as latent statistics.
    other_tensors: ClassVar[tuple[str, ...]] = ()
    # What ComfyUI and musubi-tuner do with its latents.
    other_tools: ClassVar[OtherTools] = OtherTools()
    # The suffixes with which it exports to its publisher's single file, and what messages call that file.
    file_suffixes: ClassVar[tuple[str, ...]] = ()
    file_format: ClassVar[str] = "The family's single file"
    # For each network's target: what runs that do not record one of its params were trained with.
    unrecorded_params: ClassVar[Mapping[str, Params]] = {}

    @abstractmethod
    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        """Return the encoder's and the decoder's params for a diffusers config with its defaults."""

    @abstractmethod
    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        """Return the options of a diffusers config that describe these networks' architecture."""

    @abstractmethod
    def diffusers_key(self, key: str, params: Params) -> str:
        """Return diffusers' name for our state-dict `key`, which is in a network with `params`."""

    def original_key(self, key: str, params: Params) -> str:
        """Return its name in the publisher's single file."""
        return key

    def namings(self) -> list[Naming]:
        """Return a key mapping for each format in which this family's weights are distributed."""
        return [self.diffusers_key, self.original_key]

    def unpacked(self, tensors: Tensors, decoder: Params) -> Tensors:
        """Return a file's tensors as one for each of our weights, if its format fuses or reorders any."""
        return tensors

    def follow(self, model: Autoencoder, vae: Any) -> None:
        """Give our `model` what an accelerated `vae` has beside its config. Each call does this first."""
        return None

    def infer(self, tensors: Tensors) -> Inference | None:
        """Return both networks' params and the latent scale if `tensors` are in the original format."""
        return None

    def infer_from_diffusers(self, tensors: Tensors) -> Inference | None:
        """The same for diffusers' state dict. It is asked only if no family's `infer` takes the file."""
        return None

    def recognise_scale(
        self, vae: Tensors, others: Tensors, metadata: Mapping[str, str]
    ) -> LatentScale | None:
        """Return a scale in place of `infer`'s, from the file's header or a whole checkpoint's `others`."""
        return None

    def read_header(self, metadata: Mapping[str, str], decoder: Params) -> tuple[Params, Params] | None:
        """Return the params that a config in a file's `metadata` settles, given `infer`'s `decoder`."""
        return None

    def assumptions(self, encoder: Params, decoder: Params) -> str | None:
        """Return what these params assume that neither shapes nor the publisher's releases settle.

        It follows "that" in a sentence. Such a file loads only with a config.
        """
        return None

    def read_scale(self, config: Params) -> LatentScale:
        """Return the latent scale that a diffusers config states."""
        config = self.diffusers_defaults | config
        mean, std = channel_statistics(config)
        if any(len(values) != config["latent_channels"] for values in (mean, std) if values):
            return LatentScale.unknown()  # diffusers builds such a model, but no pipeline can use it
        return replace(
            read_factor(config), shift_factor=read_number(config, "shift_factor", 0.0), mean=mean, std=std
        )

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        """Return the options of a diffusers config that state `scale` for so many latent channels."""
        return {
            "scaling_factor": scale.scaling_factor,
            "shift_factor": scale.shift_factor,
            "latents_mean": scale.mean,
            "latents_std": scale.std,
        }

    def read_buffers(self, config: Params, tensors: Tensors) -> LatentScale:
        """Return the latent scale of a diffusers model, with any statistics that it keeps in buffers."""
        return self.read_scale(config)

    def write_buffers(self, scale: LatentScale, config: Params) -> Tensors:
        """Return those buffers, for a model with this diffusers config."""
        return {}

    def warn_of_folder(self, encoder: Params, decoder: Params, folder: Path) -> None:
        """Log what diffusers will do otherwise with the model that is being exported to `folder`."""
        return None

    def check_file(self, encoder: Params, decoder: Params, tensors: Tensors) -> None:
        """Raise `UserError` unless a single file of `tensors` would be read as these networks."""
        self.require_shown(encoder, decoder, self.infer(tensors))

    def require_shown(
        self, encoder: Params, decoder: Params, inferred: Inference | None, stated: Container[str] = ()
    ) -> None:
        """Raise `UserError` unless each param is `stated`, or as `inferred`, or else its default."""
        if inferred is None:
            raise UserError("its weights' shapes would not tell its architecture.")
        networks = (encoder, self.encoder_target, inferred[0]), (decoder, self.decoder_target, inferred[1])
        for params, target, shown in networks:
            require(params, **{name: value for name, value in shown.items() if name not in stated})
            with torch.device("meta"):
                read = get_obj_from_str(target)(**shown | {n: params[n] for n in params if n in stated})
            require(params, **read.params)

    def write_file(self, vae: Autoencoder, tensors: Tensors, path: Path) -> None:
        """Write the model's `tensors`, which have their `original_key`s, as the single file."""
        write_weights(tensors, path, self.header(vae))

    def header(self, vae: Autoencoder) -> dict[str, str]:
        """Return our entries in a single file's header, with which it loads back as `vae`."""
        model: Params = {"version": MODEL_VERSION, "family": self.diffusers_class}
        for name, network in (("encoder", vae.encoder), ("decoder", vae.decoder)):
            model[name] = {key: plain(value) for key, value in network.params.items() if key in TRAINED_WITH}
        return {MODEL_KEY: json.dumps(model), SCALE_KEY: json.dumps(vae.latent_scale.to_record())}

    def architecture(self, encoder: Params, decoder: Params) -> Params:
        """Return the `target` and `params` of an autoencoder whose networks have these params."""
        return {
            "target": AUTOENCODER,
            "params": {
                "encoder_config": {"target": self.encoder_target, "params": encoder},
                "decoder_config": {"target": self.decoder_target, "params": decoder},
            },
        }


def scale_to_store(vae: Autoencoder, format_name: str) -> LatentScale:
    """Return the scale for a format whose readers apply the statistics in the file."""
    if not (vae.latent_scale.is_known or vae.is_loaded):
        return LatentScale()  # a model that was built from a config has no diffusion model yet
    vae.latent_scale.require_known(format_name)
    return vae.latent_scale


def write_weights(tensors: Tensors, path: Path, metadata: dict[str, str]) -> None:
    """Write a file whole or not at all: safetensors if it has that suffix, and otherwise PyTorch's format."""
    with atomic_output(path) as partial:
        if path.suffix.lower() == ".safetensors":
            write_safetensors(tensors, partial, metadata)
        else:
            write_torch(with_metadata(tensors, metadata), partial)
