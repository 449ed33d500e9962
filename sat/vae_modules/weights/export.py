"""Write a model as a diffusers folder, as SAT's 3d-vae.pt or as Wan's single file."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import PathLike, atomic_output, is_folder
from sgm.io.tensor_files import Tensors, write_safetensors, write_torch
from vae_modules.regularizers import DiagonalGaussianRegularizer
from vae_modules.weights.cogvideox import SAT_NORM_GROUPS, CogVideoX, report_readers_window, require_sat
from vae_modules.weights.family import Autoencoder, Family, Params, require
from vae_modules.weights.folders import CONFIG_NAME, WEIGHTS_STEM, read_json
from vae_modules.weights.matching import name_weights
from vae_modules.weights.registry import family_of_model, supported
from vae_modules.weights.wan import Wan, original_key

logger = logging.getLogger(__name__)

SINGLE_FILE_SUFFIXES = (".safetensors", ".pth", ".pt")

_KEEP_THE_RUN = "`load_vae` and `--load` read such a model from its run's folder."

# The weight files that diffusers may load from a folder, and those of them that an export replaces.
_WEIGHT_FILE = re.compile(rf"{WEIGHTS_STEM}.*\.(safetensors|bin)(\.index.*\.json)?")
_REPLACED_FILE = re.compile(rf"{WEIGHTS_STEM}(\.safetensors(\.index\.json)?|-\d+-of-\d+\.safetensors)")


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
    state are kept.
    """
    folder = Path(folder)
    check_not_pipeline(folder)
    _check_no_other_weights(folder)
    family, architecture = _diffusers_architecture(vae)
    config = _diffusers_config(vae, family, architecture, _earlier_options(folder, family))
    names = name_weights(vae, family.diffusers_key)
    tensors = {names[key]: tensor for key, tensor in _weights(vae).items()}
    if isinstance(family, CogVideoX):
        report_readers_window(vae.encoder.params, folder, is_sat=False)
    tensors |= family.write_buffers(vae.latent_scale, config)
    if is_folder(folder):
        _replace_model(folder, config, tensors)
    else:
        with atomic_output(folder) as partial:
            partial.mkdir()
            _write_model(partial / CONFIG_NAME, config, partial / f"{WEIGHTS_STEM}.safetensors", tensors)


def check_not_pipeline(folder: Path) -> None:
    """Refuse a pipeline's top folder as an export's target: loaders read the VAE from `vae/`."""
    if is_folder(folder) and (folder / "vae" / CONFIG_NAME).is_file():
        raise UserError(
            f"{folder} is a pipeline's folder, and loaders would go on reading the VAE in {folder / 'vae'}. "
            "Export to that folder to replace it."
        )


def save_sat(vae: Autoencoder, path: PathLike) -> None:
    """Write a CogVideoX model as SAT's `3d-vae.pt`, which holds no config and no latent scale.

    Args:
        vae: A `VideoAutoencoder` with CogVideoX's published architecture, at any width and depth.
        path: The file to write or replace.

    Raises:
        UserError: If the format cannot express the model, or a weight is not finite.
    """
    _check_sat(vae)
    for name, assumed in (("norm_groups", SAT_NORM_GROUPS), ("temporal_compress_times", 4)):
        if (value := vae.decoder.params[name]) != assumed:
            logger.warning("%s does not record `%s: %s`. Load it with the model's config.", path, name, value)
    if vae.latent_scale.is_known and (factor := vae.latent_scale.scaling_factor) != 1:
        logger.info("%s holds no latent scale. Its config needs `scale_factor: %s`.", path, factor)
    report_readers_window(vae.encoder.params, path, is_sat=True)
    with atomic_output(path) as partial:
        write_torch({"state_dict": _weights(vae)}, partial)


def save_wan(vae: Autoencoder, path: PathLike) -> None:
    """Write a Wan model as the single file that Wan's code and ComfyUI read. It holds weights alone.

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
        options = family.to_diffusers(vae.encoder.params, vae.decoder.params)
        require(vae.encoder.params, image_channels=3)
    names = name_weights(vae, original_key)
    tensors = {names[key]: tensor for key, tensor in _weights(vae).items()}
    inferred = family.infer(tensors)
    assert inferred is not None
    scales = (scale if scale.is_known else LatentScale() for scale in (vae.latent_scale, inferred[2]))
    ours, assumed = (family.write_scale(scale, options["z_dim"]) for scale in scales)
    if not torch.allclose(torch.tensor([*ours.values()]), torch.tensor([*assumed.values()])):
        logger.warning(
            "%s holds no latent scale, and its readers will apply Wan's published one, which is not this "
            "model's. A diffusers folder keeps the scale.",
            path,
        )
    write = write_safetensors if Path(path).suffix.lower() == ".safetensors" else write_torch
    with atomic_output(path) as partial:
        write(tensors, partial)


def _check_no_other_weights(folder: Path) -> None:
    """Refuse old weights that the export would not replace. They may be the only copy, so they stay."""
    files = folder.glob("*") if is_folder(folder) else ()
    names = sorted(file.name for file in files if _WEIGHT_FILE.fullmatch(file.name))
    if others := [name for name in names if not _REPLACED_FILE.fullmatch(name)]:
        raise UserError(
            f"{folder} also holds {', '.join(others)}, from which loaders would go on reading the old VAE. "
            "Move that out of the folder, or export to another."
        )


@contextmanager
def _expressing(format_name: str) -> Iterator[None]:
    """Report a `UserError` as the reason why the format cannot express the model."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{format_name} cannot express this model: {error} {_KEEP_THE_RUN}") from None


def _require_gaussian(vae: Autoencoder) -> None:
    if type(vae.regularizer) is not DiagonalGaussianRegularizer:
        raise UserError(
            f"it has no place for the regulariser, {type(vae.regularizer).__name__}, and would sample a "
            "Gaussian instead."
        )


def _check_sat(vae: Autoencoder) -> None:
    if not isinstance(family_of_model(vae), CogVideoX):
        raise UserError("Only CogVideoX exports to SAT's 3d-vae.pt. Export to a diffusers folder instead.")
    with _expressing("SAT's 3d-vae.pt"):
        _require_gaussian(vae)
        require_sat(vae.encoder.params, vae.decoder.params)


def _diffusers_architecture(vae: Autoencoder) -> tuple[Family, Params]:
    """Return the model's family, and the options of a diffusers config that describe its networks."""
    with _expressing("diffusers"):
        _require_gaussian(vae)
        family = family_of_model(vae)
        if family is None:
            raise UserError(f"it has no class for this encoder and decoder. Supported: {supported()}.")
        return family, family.to_diffusers(vae.encoder.params, vae.decoder.params)


def _earlier_options(folder: Path, family: Family) -> Params:
    """Return the config of the VAE that is being replaced. Its pipeline may rely on those options."""
    with suppress(UserError):  # there is none, or it is damaged
        config = read_json(folder / CONFIG_NAME)
        if config.get("_class_name") == family.diffusers_class:
            config.pop("quantization_config", None)
            return {key: value for key, value in config.items() if not key.startswith("_")}
    return {}


def _diffusers_config(vae: Autoencoder, family: Family, architecture: Params, earlier: Params) -> Params:
    # Options that mean nothing to us, such as force_upcast, still steer diffusers' pipelines.
    config = family.diffusers_defaults | earlier | vae.source_config | architecture
    scale = vae.latent_scale
    if not scale.is_known and earlier:
        scale = family.read_scale(config)
    if family.read_scale(config) != scale:
        config |= _scale_options(vae, family, scale)
    return config | {"_class_name": family.diffusers_class}


def _scale_options(vae: Autoencoder, family: Family, scale: LatentScale) -> Params:
    """A model that was built from a config has no diffusion model yet, so its folder may state no scale."""
    channels = vae.decoder.in_channels
    nulls = dict.fromkeys(family.write_scale(LatentScale(), channels))
    if not (scale.is_known or vae.is_loaded) and nulls:
        return nulls
    scale.require_known("A diffusers folder")
    return family.write_scale(scale, channels)


def _weights(vae: Autoencoder) -> Tensors:
    # Copies, because under ZeRO the parameters are views of one buffer.
    weights = {
        key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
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
    # Loaders prefer an index to the single file, and would go on reading the old shards.
    (folder / f"{WEIGHTS_STEM}.safetensors.index.json").unlink(missing_ok=True)
    for shard in folder.glob(f"{WEIGHTS_STEM}-?????-of-?????.safetensors"):
        shard.unlink(missing_ok=True)


def _write_model(config_path: Path, config: Params, weights_path: Path, tensors: Tensors) -> None:
    config_path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    write_safetensors(tensors, weights_path)
