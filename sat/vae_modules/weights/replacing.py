"""What an export finds at its target: what it may replace, what it keeps, and what it must leave alone."""

import re
from contextlib import suppress
from pathlib import Path

from sgm.errors import UserError, option
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import is_folder
from sgm.io.tensor_files import read_tensors
from vae_modules.weights.family import Family, Params
from vae_modules.weights.folders import CONFIG_NAME, WEIGHTS_STEM, read_json, shard_names
from vae_modules.weights.registry import FAMILIES
from vae_modules.weights.single_files import split_checkpoint
from vae_modules.weights.sources import open_source

# The weight files that diffusers may load from a folder, and those of them that an export replaces.
_WEIGHT_FILE = re.compile(rf"{WEIGHTS_STEM}.*\.(safetensors|bin)(\.index.*\.json)?")
_SHARD = rf"{WEIGHTS_STEM}-\d+-of-\d+\.safetensors"
_REPLACED_FILE = re.compile(rf"{WEIGHTS_STEM}\.safetensors(\.index\.json)?|{_SHARD}")


def check_not_pipeline(folder: Path) -> None:
    """Refuse a pipeline's top folder as an export's target: loaders read the VAE from `vae/`."""
    if is_folder(folder) and (folder / "vae" / CONFIG_NAME).is_file():
        raise UserError(
            f"{folder} is a pipeline's folder, and loaders would go on reading the VAE in {folder / 'vae'}. "
            "Export to that folder to replace it."
        )


def check_folder(folder: Path, family: Family) -> None:
    """Refuse a folder where an export would replace anything but a VAE, or leave old weights in use."""
    if not is_folder(folder):
        return
    check_not_pipeline(folder)
    weights = sorted(file.name for file in folder.glob("*") if _WEIGHT_FILE.fullmatch(file.name))
    if others := [name for name in weights if not _REPLACED_FILE.fullmatch(name)]:
        raise UserError(
            f"{folder} also holds {', '.join(others)}, from which loaders would go on reading the old VAE. "
            "Move that out of the folder, or export to another."
        )
    replaced = [CONFIG_NAME, *weights] if (folder / CONFIG_NAME).exists() else weights
    class_name = _config_in(folder).get("_class_name")
    if replaced and not _holds_diffusers_vae(folder):
        raise UserError(
            f"{folder} holds {replaced[0]}, which an export would replace, and no config there says that it "
            "is a diffusers VAE's. Move it, or export to another folder."
        )
    if replaced and class_name != family.diffusers_class and (folder / "../model_index.json").is_file():
        raise UserError(
            f"The pipeline of {folder} loads it as {class_name}, and this model is {family.diffusers_class}. "
            f"Export to another folder. If the weights are that class's, give its config as "
            f"{option('config')}."
        )


def check_not_checkpoint(path: Path) -> None:
    """Refuse a whole checkpoint as an export's target."""
    others = {}
    with suppress(UserError):  # there is none, or it holds no weights
        others = split_checkpoint(read_tensors(path))[1]
    if others:
        raise UserError(
            f"{path} holds more than a VAE, such as {min(others)}, and an export would lose that. "
            "Export to another file."
        )


def check_not_diffusers_weights(path: Path) -> None:
    """Refuse a diffusers folder's own weights as a single file's target: the folder would no longer load."""
    if _WEIGHT_FILE.fullmatch(path.name) and _holds_diffusers_vae(path.parent):
        raise UserError(
            f"diffusers reads {path} as its folder's weights, and a single file has other names. "
            f"Export to the folder, {path.parent}, or to another file."
        )


def earlier_options(folder: Path, family: Family) -> Params:
    """Return the config of the VAE that is being replaced. Its pipeline may rely on those options."""
    config = _config_in(folder)
    if config.get("_class_name") != family.diffusers_class:
        return {}
    for name in ("quantization_config", "force_upcast"):  # these describe the old weights
        config.pop(name, None)
    return {key: value for key, value in config.items() if not key.startswith("_")}


def earlier_scale(folder: Path, family: Family, architecture: Params) -> LatentScale:
    """Return the scale of the VAE that is being replaced, if it has the latents of this diffusers config."""
    earlier = earlier_options(folder, family)
    channels = {name: architecture[name] for name in architecture.keys() & {"latent_channels", "z_dim"}}
    if earlier and channels.items() <= (family.diffusers_defaults | earlier).items():
        with suppress(UserError):  # it is damaged
            source = open_source(folder)
            return source.recorded_scale(source.tensors() if source.buffered_scale else None)
    return LatentScale.unknown()


def remove_shards(folder: Path) -> None:
    """Delete the replaced model's index and the shards that it names. Loaders would prefer them."""
    index = folder / f"{WEIGHTS_STEM}.safetensors.index.json"
    names = []
    with suppress(UserError):  # there is none, or it is damaged
        names = [name for name in shard_names(index) if re.fullmatch(_SHARD, name)]
    for file in (index, *(folder / name for name in names)):
        file.unlink(missing_ok=True)


def _holds_diffusers_vae(folder: Path) -> bool:
    class_name = _config_in(folder).get("_class_name")
    return any(class_name == family.diffusers_class for family in FAMILIES)


def _config_in(folder: Path) -> Params:
    with suppress(UserError):  # there is none, or it is damaged
        return read_json(folder / CONFIG_NAME)
    return {}
