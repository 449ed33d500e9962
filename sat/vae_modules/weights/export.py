"""Write a model in diffusers' format, or in SAT's."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from sgm.errors import UserError
from sgm.files import PathLike, atomic_output
from sgm.tensor_files import write_safetensors, write_torch
from vae_modules.latent_scale import LatentScale
from vae_modules.weights.cogvideox import PUBLISHED, SAT_NORM_GROUPS, CogVideoX
from vae_modules.weights.family import Family, Params, require
from vae_modules.weights.files import Tensors
from vae_modules.weights.folders import CONFIG_NAME, WEIGHTS_STEM
from vae_modules.weights.matching import name_weights
from vae_modules.weights.registry import SUPPORTED, family_of_model

if TYPE_CHECKING:
    from vae_modules.autoencoder import VideoAutoencoder

logger = logging.getLogger(__name__)

_KEEP_THE_RUN = "`load_vae` and `--load` read such a model from its run's folder."


def save_diffusers(vae: "VideoAutoencoder", folder: PathLike) -> None:
    """Write a folder that diffusers loads. As with diffusers' own, other files in it stay."""
    check_not_pipeline(Path(folder))
    family = family_of_model(vae)
    if family is None:
        raise UserError(f"diffusers has no class for this encoder and decoder. Supported: {SUPPORTED}.")
    config = _diffusers_config(vae, family)
    names = name_weights(vae, family.diffusers_key)
    tensors = {names[key]: tensor for key, tensor in _weights(vae).items()}
    folder = Path(folder)
    if folder.is_dir():
        _replace_model(folder, config, tensors)
    else:
        with atomic_output(folder) as partial:
            partial.mkdir()
            _write_model(partial / CONFIG_NAME, config, partial / f"{WEIGHTS_STEM}.safetensors", tensors)


def check_not_pipeline(folder: Path) -> None:
    if (folder / "vae" / CONFIG_NAME).is_file():
        raise UserError(
            f"{folder} is a pipeline's folder, and loaders would go on reading the VAE in {folder / 'vae'}. "
            "Export to that folder to replace it."
        )


def save_sat(vae: "VideoAutoencoder", path: PathLike) -> None:
    """Write CogVideoX's 3d-vae.pt. The format holds weights alone: no config and no latent scale."""
    if not isinstance(family_of_model(vae), CogVideoX):
        raise UserError("Only CogVideoX exports to SAT's 3d-vae.pt. Export to a diffusers folder instead.")
    for params in (vae.encoder.params, vae.decoder.params):
        try:
            require(params, **PUBLISHED)
        except UserError as error:
            raise UserError(f"SAT's 3d-vae.pt cannot express this model: {error} {_KEEP_THE_RUN}") from None
    for name, assumed in (("norm_groups", SAT_NORM_GROUPS), ("temporal_compress_times", 4)):
        if (value := vae.decoder.params[name]) != assumed:
            logger.warning("%s does not record `%s: %s`. Load it with the model's config.", path, name, value)
    if (factor := vae.latent_scale.scaling_factor) != 1:
        logger.info("%s holds no latent scale. Its config needs `scale_factor: %s`.", path, factor)
    with atomic_output(path) as partial:
        write_torch({"state_dict": _weights(vae)}, partial)


def _diffusers_config(vae: "VideoAutoencoder", family: Family) -> Params:
    try:
        architecture = family.to_diffusers(vae.encoder.params, vae.decoder.params)
    except UserError as error:
        raise UserError(f"diffusers cannot express this model: {error} {_KEEP_THE_RUN}") from None
    # Options that mean nothing to us, such as force_upcast, still steer diffusers' pipelines.
    config = family.diffusers_defaults | vae.source_config | architecture
    if not vae.source_config and vae.latent_scale == LatentScale():
        logger.warning(
            "The model records no latent scale, so the folder states a factor of 1. If its diffusion model "
            "expects another, set `model.scale_factor`, or `vae.latent_scale` in Python."
        )
    if not vae.source_config or family.read_scale(config) != vae.latent_scale:
        config |= family.write_scale(vae.latent_scale, vae.latent_channels)
    return config | {"_class_name": family.diffusers_class}


def _weights(vae: "VideoAutoencoder") -> Tensors:
    # Copies, because under ZeRO the parameters are views of one buffer.
    return {
        key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in vae.state_dict().items()
    }


def _replace_model(folder: Path, config: Params, tensors: Tensors) -> None:
    with (
        atomic_output(folder / CONFIG_NAME) as config_path,
        atomic_output(folder / f"{WEIGHTS_STEM}.safetensors") as weights_path,
    ):
        _write_model(config_path, config, weights_path, tensors)
    # Loaders prefer an index to the single file, and would go on reading the old shards.
    (folder / f"{WEIGHTS_STEM}.safetensors.index.json").unlink(missing_ok=True)
    for shard in folder.glob(f"{WEIGHTS_STEM}-?????-of-?????.safetensors"):
        shard.unlink(missing_ok=True)


def _write_model(config_path: Path, config: Params, weights_path: Path, tensors: Tensors) -> None:
    config_path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    write_safetensors(tensors, weights_path)
