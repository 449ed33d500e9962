"""Tiny models in their publishers' names and settings."""

import diffusers
import torch

from benchmarks.setting import PUBLISHED
from sgm.config import load_config
from tests.helpers.paths import ROOT
from vae_modules import load_vae
from vae_modules.weights.matching import name_weights
from vae_modules.weights.registry import family_of_model

CONFIGS = ROOT / "configs" / "models"


def shipped(name):
    return load_config([CONFIGS / f"{name}.yaml"]).get("model")


def published(name):
    class_name, config = PUBLISHED[name]
    with torch.device("meta"):
        return getattr(diffusers, class_name)(**config)


def in_original_names(vae, naming=-1):
    names = name_weights(vae, family_of_model(vae).namings()[naming])
    return {names[key]: tensor for key, tensor in vae.state_dict().items()}


# A single file does not record its norm groups, so these have the published 32.
TWO_LEVELS = {
    "block_out_channels": (32, 64),
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    "norm_num_groups": 32,
}


NO_QUANT_CONVS = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}


def as_stability_saves_it(reference, naming=2):
    """Its attention's projections are convolutions."""
    tensors = in_original_names(load_vae(reference), naming)
    return {key: value[..., None, None] if value.ndim == 2 else value for key, value in tensors.items()}
