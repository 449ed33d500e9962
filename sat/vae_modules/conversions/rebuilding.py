"""Build a converted model round the weights that a conversion has made."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from sgm.config import instantiate_from_config
from sgm.io.tensor_files import Tensors
from vae_modules.autoencoder import VideoAutoencoder


def empty_like(vae: VideoAutoencoder, **parts: Mapping[str, Any]) -> VideoAutoencoder:
    """A model on the meta device, with the plan, type, mode and latent scale of `vae`.

    Args:
        parts: The `encoder_config` or `decoder_config` to have in place of its own.
    """
    with torch.device("meta"):
        model: VideoAutoencoder = instantiate_from_config(vae.architecture, **parts, plan=vae.plan)
    model.latent_scale = vae.latent_scale
    model.source_config = vae.source_config  # before the cast, which its `force_upcast` decides
    model.is_loaded = vae.is_loaded
    return model.to(vae.dtype).train(vae.training)


def fill(model: VideoAutoencoder, vae: VideoAutoencoder, **networks: Tensors) -> None:
    """Give a model from `empty_like` a copy of each part of `vae`.

    Args:
        networks: The weights for the `encoder` or the `decoder`, in place of those of `vae`.
    """
    for name in ("encoder", "decoder"):
        weights = networks.get(name) or vae.get_submodule(name).state_dict()
        copies = {key: each.clone(memory_format=torch.contiguous_format) for key, each in weights.items()}
        model.get_submodule(name).load_state_dict(copies, assign=True)
    model.student_encoder = copy.deepcopy(vae.student_encoder)
    model.regularizer = copy.deepcopy(vae.regularizer)
