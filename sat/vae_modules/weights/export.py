"""Write a model as a diffusers folder, as SAT's 3d-vae.pt or as Wan's single file."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import PathLike, atomic_output, is_folder
from sgm.io.tensor_files import Tensors, with_metadata, write_safetensors, write_torch
from vae_modules.regularizers import DiagonalGaussianRegularizer
from vae_modules.weights.cogvideox import (
    SAT_NORM_GROUPS,
    CogVideoX,
    report_readers_window,
    require_factor_alone,
    require_sat,
)
from vae_modules.weights.family import Family, Params, require
from vae_modules.weights.folders import CONFIG_NAME, WEIGHTS_STEM
from vae_modules.weights.matching import name_weights
from vae_modules.weights.registry import family_of_model, supported
from vae_modules.weights.replacing import (
    check_file,
    check_folder,
    earlier_options,
    earlier_scale,
    remove_shards,
)
from vae_modules.weights.single_files import SCALE_KEY, infer_model
from vae_modules.weights.wan import Wan, original_key

logger = logging.getLogger(__name__)

SINGLE_FILE_SUFFIXES = (".safetensors", ".pth", ".pt")

_KEEP_THE_RUN = "`load_vae` and `--load` read such a model from its run's folder."


def export_model(vae: Autoencoder, path: PathLike) -> None:
    """Write a model in the format that `path` names.

    Args:
        vae: A `VideoAutoencoder`.
        path: A .safetensors, .pth or .pt file for Wan's single file; a .pth or .pt file for CogVideoX's
            3d-vae.pt; anything else for a diffusers folder.

    Raises:
        UserError: If the format cannot express the model, or a weight is not finite.
    """
    path = Path(path)
    family, suffix = family_of_model(vae), path.suffix.lower()
    if suffix not in SINGLE_FILE_SUFFIXES or is_folder(path):
        save_diffusers(vae, path)
    elif isinstance(family, Wan):
        save_wan(vae, path)
    elif isinstance(family, CogVideoX) and suffix != ".safetensors":
        save_sat(vae, path)
    else:
        raise UserError(
            f"{path} names a file. Only CogVideoX (.pt) and Wan (.safetensors or .pth) export to a single "
            "file. Give a folder for diffusers."
        )


def export_obstacle(vae: Autoencoder) -> str | None:
    """Return why no format can express the model's architecture, or None if one can. Reads no weights."""
    with suppress(UserError):
        _check_sat(vae)
        return None
    try:
        _diffusers_architecture(vae)  # Wan's file expresses no more than this
    except UserError as error:
        return str(error)
    return None


def save_diffusers(vae: Autoencoder, folder: PathLike) -> None:
    """Write `config.json` and the weights to `folder`, as diffusers' `save_pretrained` does.

    Other files in the folder stay. If it holds a VAE of the same class, config options that `vae` does not
    state are kept, and so is its latent scale if that of `vae` is unknown.
    """
    folder = Path(folder)
    family, architecture = _diffusers_architecture(vae)
    check_folder(folder, family)
    names = name_weights(vae, family.diffusers_key)
    tensors = {names[key]: tensor for key, tensor in _weights(vae).items()}
    scale = vae.latent_scale if vae.latent_scale.is_known else earlier_scale(folder, family, architecture)
    # Options that mean nothing to us, such as force_upcast, still steer diffusers' pipelines.
    config = family.diffusers_defaults | earlier_options(folder, family) | vae.source_config | architecture
    config |= _scale_options(vae, family, scale, config) | {"_class_name": family.diffusers_class}
    if isinstance(family, CogVideoX):
        report_readers_window(vae.encoder.params, folder, is_sat=False)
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
        path: The file to write or replace.

    Raises:
        UserError: If the format cannot express the model, or a weight is not finite.
    """
    _check_sat(vae)
    require_factor_alone(vae.latent_scale)
    check_file(Path(path))
    if vae.latent_scale.is_known and (factor := vae.latent_scale.scaling_factor) != 1:
        logger.info("%s holds no latent scale. Its config needs `scale_factor: %s`.", path, factor)
    report_readers_window(vae.encoder.params, path, is_sat=True)
    with atomic_output(path) as partial:
        write_torch({"state_dict": _weights(vae)}, partial)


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
    with _expressing("Wan's single file"):
        _require_gaussian(vae)
        family.to_diffusers(vae.encoder.params, vae.decoder.params)
        require(vae.encoder.params, image_channels=3)
    check_file(Path(path))
    names = name_weights(vae, original_key)
    tensors = {names[key]: tensor for key, tensor in _weights(vae).items()}
    read_back = infer_model(tensors, {}, {})
    with _expressing("Wan's single file"):
        require(vae.encoder.params, **read_back.encoder)
        require(vae.decoder.params, **read_back.decoder)
    metadata = _wans_metadata(vae, read_back.scale)
    with atomic_output(path) as partial:
        if Path(path).suffix.lower() == ".safetensors":
            write_safetensors(tensors, partial, metadata)
        else:
            write_torch(with_metadata(tensors, metadata), partial)


def _wans_metadata(vae: Autoencoder, published: LatentScale) -> dict[str, str]:
    """Wan's code and ComfyUI apply the `published` scale whatever a file says. Without one, it holds ours."""
    scale, channels = vae.latent_scale, vae.decoder.in_channels
    if not published.is_known:
        return {SCALE_KEY: json.dumps(scale.to_record())}
    if scale.is_known:
        ours, theirs = (torch.tensor(each.as_statistics(channels)) for each in (scale, published))
        fits = torch.allclose(ours, theirs)
    else:
        fits = not vae.is_loaded  # no diffusion model expects another
    if not fits:
        raise UserError(
            "Whatever reads Wan's single file applies Wan's published latent statistics, and this model's "
            f"are {'others' if scale.is_known else 'unknown'}. Export to a diffusers folder instead."
        )
    return {}


@contextmanager
def _expressing(format_name: str, fix: str = _KEEP_THE_RUN) -> Iterator[None]:
    """Report a `UserError` as the reason why the format cannot express the model."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{format_name} cannot express this model: {error} {fix}") from None


def _require_gaussian(vae: Autoencoder) -> None:
    if type(vae.regularizer) is not DiagonalGaussianRegularizer:
        raise UserError(
            f"it has no place for the regulariser, {type(vae.regularizer).__name__}, and would sample a "
            "Gaussian instead."
        )


def _check_sat(vae: Autoencoder) -> None:
    if not isinstance(family_of_model(vae), CogVideoX):
        raise UserError("Only CogVideoX exports to SAT's 3d-vae.pt. Export to a diffusers folder instead.")
    with _expressing("SAT's 3d-vae.pt", f"A diffusers folder may. {_KEEP_THE_RUN}"):
        _require_gaussian(vae)
        require_sat(vae.encoder.params, vae.decoder.params)
        # A file of any other width never loads without the model's config.
        if vae.encoder.params["ch"] % SAT_NORM_GROUPS == 0:
            for network in (vae.encoder, vae.decoder):
                require(network.params, norm_groups=SAT_NORM_GROUPS, temporal_compress_times=4)


def _diffusers_architecture(vae: Autoencoder) -> tuple[Family, Params]:
    """Return the model's family, and the options of a diffusers config that describe its networks."""
    with _expressing("diffusers"):
        _require_gaussian(vae)
        family = family_of_model(vae)
        if family is None:
            raise UserError(f"it has no class for this encoder and decoder. Supported: {supported()}.")
        return family, family.to_diffusers(vae.encoder.params, vae.decoder.params)


def _scale_options(vae: Autoencoder, family: Family, scale: LatentScale, config: Params) -> Params:
    """Return the options that `config` needs in order to state `scale`."""
    channels = vae.decoder.in_channels
    if (scale.is_known or vae.source_config) and family.read_scale(config) == scale:
        return {}
    nulls = dict.fromkeys(family.write_scale(LatentScale(), channels))
    if nulls and not (scale.is_known or vae.is_loaded):
        return nulls  # a model that was built from a config has no diffusion model yet
    scale.require_known("A diffusers folder")
    return family.write_scale(scale, channels)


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
