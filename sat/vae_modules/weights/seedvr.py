"""The weight adapter for SeedVR2. Its publisher's file and ComfyUI's have the same names as our networks."""

import re
from typing import ClassVar, NoReturn

from sgm.errors import UserError
from sgm.inference.other_tools import OtherTools
from sgm.io.tensor_files import Tensors
from vae_modules.weights.causal_vae import CausalVae
from vae_modules.weights.family import Inference, Params

_DOWNSAMPLER = r"encoder\.down_blocks\.\d+\.downsamplers\.0\.conv\.weight"


class SeedVR2(CausalVae):
    name = "SeedVR2"
    diffusers_class = "VideoAutoencoderKLWrapper"  # its publisher's class: diffusers has none
    diffusers_defaults: ClassVar[Params] = {}
    encoder_target = "vae_modules.seedvr.SeedVREncoder"
    decoder_target = "vae_modules.seedvr.SeedVRDecoder"
    scaling_factor = 0.9152
    published_files = ("ema_vae.pth",)
    other_tools = OtherTools(comfy_scale="whole")
    file_suffixes = (".safetensors", ".pth", ".pt")
    file_format = "SeedVR2's file"

    def from_diffusers(self, config: Params) -> NoReturn:
        raise UserError("SeedVR2 has no diffusers folder. Give its .pth or .safetensors file.")

    def to_diffusers(self, encoder: Params, decoder: Params) -> NoReturn:
        raise UserError("it has no class for SeedVR2. Export to a .safetensors or .pth file.")

    def diffusers_key(self, key: str, params: Params) -> str:
        return key

    def infer(self, tensors: Tensors) -> Inference | None:
        if "decoder.up_blocks.0.upsamplers.0.upscale_conv.weight" not in tensors:
            return None
        # Only a step that halves time has taps along it.
        kernels = [tuple(each.shape[2:]) for key, each in tensors.items() if re.fullmatch(_DOWNSAMPLER, key)]
        return self.infer_levels(tensors, temporal_compression=2 ** kernels.count((3, 3, 3)))
