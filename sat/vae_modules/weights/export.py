"""Write a model as a diffusers folder, or as its publisher's single file."""

import json
from contextlib import suppress
from pathlib import Path

import torch

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import PathLike, atomic_output, is_folder
from sgm.io.tensor_files import Tensors, write_safetensors
from vae_modules.regularizers import DiagonalGaussianRegularizer
from vae_modules.weights.cogvideox import CogVideoX
from vae_modules.weights.family import Family, Naming, Params
from vae_modules.weights.folders import CONFIG_NAME, WEIGHTS_STEM
from vae_modules.weights.matching import name_weights
from vae_modules.weights.options import KEEP_THE_RUN, expressing
from vae_modules.weights.registry import family_of_model, supported
from vae_modules.weights.replacing import (
    check_folder,
    check_not_checkpoint,
    check_not_diffusers_weights,
    earlier_options,
    earlier_scale,
    remove_shards,
)
from vae_modules.weights.tiny import as_exported
from vae_modules.weights.wan import Wan

SINGLE_FILE_SUFFIXES = (".safetensors", ".pth", ".pt")


def export_model(vae: Autoencoder, path: PathLike) -> None:
    """Write a model in the format that `path` names.

    Args:
        vae: A `VideoAutoencoder`.
        path: A file with one of its family's `file_suffixes`, or else a diffusers folder.

    Raises:
        UserError: If the format cannot express the model, or a weight is not finite.
    """
    path = Path(path)
    exported = as_exported(vae)
    family = family_of_model(exported)
    own_suffixes = family.file_suffixes if family else ()
    suffix = path.suffix.lower()
    if suffix not in (*SINGLE_FILE_SUFFIXES, *own_suffixes) or is_folder(path):
        save_diffusers(vae, path)
    elif family and suffix in own_suffixes:
        _save_single_file(exported, family, path)
    elif family and own_suffixes:
        raise UserError(
            f"{path} names a file of a kind that readers of {family.name} do not expect. End it with "
            f"{' or '.join(own_suffixes)}, or give a folder for diffusers."
        )
    elif family:
        raise UserError(f"{path} names a file, and {family.name} has no single file. Give a folder.")
    else:
        raise UserError(
            f"{path} names a file, and no family has this encoder and decoder. Supported: {supported()}. "
            f"{KEEP_THE_RUN}"
        )


def export_obstacle(vae: Autoencoder) -> str | None:
    """Return why no format can express the model's architecture, or None if one can. Reads no weights."""
    try:
        vae = as_exported(vae)
        if (family := family_of_model(vae)) and family.file_suffixes:
            with suppress(UserError):
                _check_single_file(vae, family)
                return None
        _diffusers_architecture(vae)
    except UserError as error:
        return str(error)
    return None


def save_diffusers(vae: Autoencoder, folder: PathLike) -> None:
    """Write `config.json` and the weights to `folder`, as diffusers' `save_pretrained` does.

    Other files in the folder stay. If it holds a VAE of the same class, config options that `vae` does not
    state are kept, and so is its latent scale if that of `vae` is unknown.
    """
    folder = Path(folder)
    vae = as_exported(vae)
    family, architecture = _diffusers_architecture(vae)
    check_folder(folder, family)
    tensors = _in_names(vae, _weights(vae), family.diffusers_key)
    scale = vae.latent_scale if vae.latent_scale.is_known else earlier_scale(folder, family, architecture)
    # Options that mean nothing to us, such as force_upcast, still steer diffusers' pipelines.
    config = family.diffusers_defaults | earlier_options(folder, family) | vae.source_config | architecture
    config |= _scale_options(vae, family, scale, config) | {"_class_name": family.diffusers_class}
    family.warn_of_folder(vae.encoder.params, vae.decoder.params, folder)
    tensors |= family.write_buffers(scale, config)
    if is_folder(folder):
        _replace_model(folder, config, tensors)
    else:
        with atomic_output(folder) as partial:
            partial.mkdir()
            _write_model(partial / CONFIG_NAME, config, partial / f"{WEIGHTS_STEM}.safetensors", tensors)


def save_sat(vae: Autoencoder, path: PathLike) -> None:
    """Write a CogVideoX model as SAT's `3d-vae.pt`, which holds no config and no latent scale.

    Args:
        vae: A `VideoAutoencoder` with CogVideoX's published architecture, at any width and depth.
        path: The file to write or replace. With the suffix .safetensors it is ComfyUI's file instead.

    Raises:
        UserError: If the format cannot express the model, or a weight is not finite.
    """
    family = family_of_model(vae)
    if not isinstance(family, CogVideoX):
        raise UserError("Only CogVideoX exports to SAT's 3d-vae.pt. Export to a diffusers folder instead.")
    _save_single_file(vae, family, Path(path))


def save_wan(vae: Autoencoder, path: PathLike) -> None:
    """Write a Wan model as the single file that Wan's code and ComfyUI read.

    Args:
        vae: A `VideoAutoencoder` with Wan's encoder and decoder, at any width and depth.
        path: The file to write or replace: safetensors if it has that suffix, and otherwise PyTorch's format.

    Raises:
        UserError: If the format cannot express the model, or a weight is not finite.
    """
    family = family_of_model(vae)
    if not isinstance(family, Wan):
        raise UserError("Only Wan exports to Wan's single file. Export to a diffusers folder instead.")
    _save_single_file(vae, family, Path(path))


def _save_single_file(vae: Autoencoder, family: Family, path: Path) -> None:
    _check_single_file(vae, family)
    check_not_checkpoint(path)
    check_not_diffusers_weights(path)
    family.write_file(vae, _in_names(vae, _weights(vae), family.original_key), path)


def _check_single_file(vae: Autoencoder, family: Family) -> None:
    fix = f"A diffusers folder may. {KEEP_THE_RUN}" if family.diffusers_defaults else KEEP_THE_RUN
    with expressing(family.file_format, fix):
        _require_gaussian(vae)
        tensors = _in_names(vae, vae.state_dict(), family.original_key)
        family.check_file(vae.encoder.params, vae.decoder.params, tensors)


def _require_gaussian(vae: Autoencoder) -> None:
    if type(vae.regularizer) is not DiagonalGaussianRegularizer:
        raise UserError(
            f"it has no place for the regulariser, {type(vae.regularizer).__name__}, and would sample a "
            "Gaussian instead."
        )


def _diffusers_architecture(vae: Autoencoder) -> tuple[Family, Params]:
    """Return the model's family, and the options of a diffusers config that describe its networks."""
    with expressing("diffusers"):
        _require_gaussian(vae)
        family = family_of_model(vae)
        if family is None:
            raise UserError(f"it has no class for this encoder and decoder. Supported: {supported()}.")
        return family, family.to_diffusers(vae.encoder.params, vae.decoder.params)


def _scale_options(vae: Autoencoder, family: Family, scale: LatentScale, config: Params) -> Params:
    """Return the options that `config` needs in order to state `scale`."""
    channels = vae.latent_channels
    if (scale.is_known or vae.source_config) and family.read_scale(config) == scale:
        return {}
    nulls = dict.fromkeys(family.write_scale(LatentScale(), channels))
    if nulls and not (scale.is_known or vae.is_loaded):
        return nulls  # a model that was built from a config has no diffusion model yet
    scale.require_known("A diffusers folder")
    return family.write_scale(scale, channels)


def _in_names(vae: Autoencoder, weights: Tensors, naming: Naming) -> Tensors:
    names = name_weights(vae, naming)
    return {names[key]: tensor for key, tensor in weights.items()}


def _weights(vae: Autoencoder) -> Tensors:
    # Copies, because under ZeRO the parameters are views of one buffer.
    weights = {
        key: tensor.to(
            "cpu",
            vae.dtype if tensor.is_floating_point() else None,
            memory_format=torch.contiguous_format,
            copy=True,
        )
        for key, tensor in vae.state_dict().items()
    }
    if non_finite := [key for key, tensor in weights.items() if not tensor.isfinite().all()]:
        raise UserError(
            f"{len(non_finite)} of the model's weights hold NaN or infinity in {vae.dtype}, "
            f"first {non_finite[0]}. "
            "Export a checkpoint from before the run diverged, or in a wider type if they overflow this one."
        )
    return weights


def _replace_model(folder: Path, config: Params, tensors: Tensors) -> None:
    with (
        atomic_output(folder / CONFIG_NAME) as config_path,
        atomic_output(folder / f"{WEIGHTS_STEM}.safetensors") as weights_path,
    ):
        _write_model(config_path, config, weights_path, tensors)
    remove_shards(folder)


def _write_model(config_path: Path, config: Params, weights_path: Path, tensors: Tensors) -> None:
    config_path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    write_safetensors(tensors, weights_path)
