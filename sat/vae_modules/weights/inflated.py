"""The weight adapters for inflated image VAEs. No other tool has the networks, so the file is our own."""

from typing import ClassVar, NoReturn

from sgm.errors import UserError
from sgm.io.tensor_files import Tensors
from vae_modules.weights.family import Family, Inference, Params
from vae_modules.weights.image_vae import Flux2, ImageVae
from vae_modules.weights.options import TRAINED_WITH

# Without it, a reader that passes over unknown names would load the image VAE's layers alone.
_PREFIX = "inflated."


class Inflated(Family):
    name = "Inflated image VAE"
    diffusers_class = "InflatedAutoencoderKL"  # only the file's header names it
    diffusers_defaults: ClassVar[Params] = {}
    encoder_target = "vae_modules.inflated.InflatedEncoder"
    decoder_target = "vae_modules.inflated.InflatedDecoder"
    other_tools = ImageVae.other_tools
    file_suffixes = (".safetensors", ".pth", ".pt")
    file_format = "An inflated image VAE's file"

    def from_diffusers(self, config: Params) -> NoReturn:
        raise UserError("An inflated image VAE has no diffusers folder. Give its .safetensors file.")

    def to_diffusers(self, encoder: Params, decoder: Params) -> NoReturn:
        raise UserError("it has no class for an inflated image VAE. Export to a .safetensors file.")

    def diffusers_key(self, key: str, params: Params) -> str:
        return key

    def original_key(self, key: str, params: Params) -> str:
        return _PREFIX + key

    def infer(self, tensors: Tensors) -> Inference | None:
        own = {key.removeprefix(_PREFIX): each for key, each in tensors.items() if key.startswith(_PREFIX)}
        return ImageVae().infer(own)

    def assumptions(self, encoder: Params, decoder: Params) -> str:
        return "it has the default time_strides, which only the header that it has lost would tell"

    def check_file(self, encoder: Params, decoder: Params, tensors: Tensors) -> None:
        self.require_shown(encoder, decoder, self.infer(tensors), stated=TRAINED_WITH)


class InflatedFlux2(Inflated):
    name = "Inflated Flux.2"
    diffusers_class = "InflatedAutoencoderKLFlux2"
    encoder_target = "vae_modules.inflated.InflatedFlux2Encoder"
    other_tools = Flux2.other_tools
