"""Open a saved model: a run, a diffusers folder or model, a Hub id, or a file of weights."""

import difflib
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import PathLike, user_path
from sgm.io.tensor_files import Tensors, read_tensors
from sgm.training.checkpoint import is_run, read_model
from vae_modules.weights.family import Autoencoder, Params
from vae_modules.weights.folders import CONFIG_NAME, WEIGHTS_STEM, Folder, HubFolder
from vae_modules.weights.matching import match_weights, own_weights
from vae_modules.weights.registry import FAMILIES, SUPPORTED, check_own_classes, family_of_class

logger = logging.getLogger(__name__)

_HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


@dataclass(frozen=True)
class Source:
    """A saved model, in any format.

    Attributes:
        name: Its path, id or class, for messages.
        architecture: Returns the autoencoder's config. Lazy, since the user's config may replace it.
        tensors: Returns the weights. Lazy, since a dry run never reads them.
        latent_scale: The latent scale that it records.
        diffusers_config: The options of its diffusers config, if it has one.
        is_bare: Whether it is a file of weights with no config.
    """

    name: str
    architecture: Callable[[], Params]
    tensors: Callable[[], Tensors]
    latent_scale: LatentScale = field(default_factory=LatentScale)
    diffusers_config: Params = field(default_factory=dict)
    is_bare: bool = False


def open_source(
    source: PathLike | nn.Module,
    variant: str | None = None,
    ema: bool = True,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Source:
    """Recognise the format of `source` and describe it. The arguments are those of `load_vae`."""
    on_hub = _is_hub_id(source)
    if revision and not on_hub:
        raise UserError(
            f"A revision ({revision}) is for a Hugging Face id, and this model is local. Leave it out."
        )
    if isinstance(source, nn.Module):
        name = type(source).__name__
        family_of_class(name)
        config = {**source.config, "_class_name": name}  # type: ignore[dict-item]
        return _diffusers_source(name, config, lambda: dict(own_weights(source)))
    if on_hub:
        return _folder_source(HubFolder(str(source), subfolder or "", revision), variant)
    path = user_path(source) / (subfolder or "")
    if is_run(path):
        return _run_source(path, ema)
    if path.is_file():
        return _file_source(path)
    if not path.is_dir():
        raise _missing(path)
    return _folder_source(Folder(str(path)), variant)


def load_into(vae: Autoencoder, path: PathLike, ignore_keys: Iterable[str] = ()) -> None:
    """Copy a saved model's weights and latent scale into `vae`, in place.

    Args:
        vae: A `VideoAutoencoder` of the saved model's architecture.
        path: Any source on disk or on the Hub that `load_vae` takes.
        ignore_keys: Prefixes of the weights that keep their current values.
    """
    source = open_source(path)
    tensors = source.tensors()
    names = match_weights(vae, tensors, source.name, ignore_keys)
    state = vae.state_dict()
    with torch.no_grad():
        for ours, theirs in names.items():
            state[ours].copy_(tensors[theirs])
    vae.latent_scale, vae.source_config = source.latent_scale, source.diffusers_config


def is_weight_file(source: PathLike) -> bool:
    """Return whether `source` is a file of weights with no config, or a publisher's folder of one.

    A path that does not exist is judged by its suffix.
    """
    path = user_path(source)
    if not path.exists():
        return path.suffix in _WEIGHT_SUFFIXES
    with suppress(UserError):  # a folder with no model, which loading reports
        return not is_run(path) and (path.is_file() or Folder(str(path)).published_file is not None)
    return False


def _folder_source(folder: Folder, variant: str | None) -> Source:
    if folder.published_file is not None:
        return _file_source(folder.published_file)
    return _diffusers_source(folder.source, folder.config, lambda: folder.read_weights(variant))


def _diffusers_source(name: str, config: Params, tensors: Callable[[], Tensors]) -> Source:
    try:
        family = family_of_class(config.get("_class_name", f"a {CONFIG_NAME} without `_class_name`"))
        if config.get("quantization_config"):
            raise UserError("`quantization_config` is set, and only unquantised weights are supported.")
        architecture = family.architecture(*family.from_diffusers(family.diffusers_defaults | config))
        latent_scale = family.read_scale(config)
    except UserError as error:
        raise UserError(f"Cannot load {name}: {error}") from None
    options = {key: value for key, value in config.items() if key in family.diffusers_defaults}
    if unknown := [key for key in config if key not in options and not key.startswith("_")]:
        logger.info("Ignoring, as diffusers does, these keys of %s: %s.", name, ", ".join(unknown))
    options["_class_name"] = family.diffusers_class
    return Source(name, lambda: architecture, tensors, latent_scale, options)


def _run_source(path: Path, ema: bool) -> Source:
    saved = read_model(path, ema=ema)

    def architecture() -> Params:
        check_own_classes(saved.architecture, str(path))
        return saved.architecture

    scale = LatentScale(**saved.latent_scale)
    return Source(str(path), architecture, lambda: saved.state_dict, scale, saved.source_config)


def _file_source(path: Path) -> Source:
    tensors = read_tensors(path)
    try:
        architecture, scale = _infer(tensors)
    except UserError as error:
        fix = "Give the model's config: `--base`, or `config=` in Python"
        if path.name.startswith(WEIGHTS_STEM) and path.with_name(CONFIG_NAME).is_file():
            fix = f"Give its folder, {path.parent}"
        message = f"Cannot tell the architecture of {path}: {error} {fix}."

        def refuse() -> Params:
            raise UserError(message)

        return Source(str(path), refuse, lambda: tensors, is_bare=True)
    return Source(str(path), lambda: architecture, lambda: tensors, scale, is_bare=True)


def _infer(tensors: Tensors) -> tuple[Params, LatentScale]:
    for family in FAMILIES:
        if inferred := family.infer(tensors):
            encoder, decoder, scale = inferred
            return family.architecture(encoder, decoder), scale
    raise UserError(
        f"it is neither CogVideoX's 3d-vae.pt nor Wan's single file. Supported as folders: {SUPPORTED}."
    )


def _is_hub_id(source: PathLike | nn.Module) -> bool:
    """`owner/name` is a Hub id, unless a local folder `owner` exists: then it is a path."""
    return (
        isinstance(source, str)
        and re.fullmatch(_HUB_ID, source) is not None
        and not source.endswith(_WEIGHT_SUFFIXES)
        and not Path(source).parent.is_dir()
    )


def _missing(path: Path) -> UserError:
    if path.is_symlink():
        return UserError(f"{path} is a link that leads nowhere, or to itself. Check its target.")
    siblings = [sibling.name for sibling in path.parent.glob("*")]
    nearest = difflib.get_close_matches(path.name, siblings, n=1)
    fix = f"Did you mean {path.parent / nearest[0]}?" if nearest else "Check the path."
    return UserError(f"{path} does not exist. {fix}")
