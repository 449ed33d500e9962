"""Open a saved model: a run, a diffusers folder or model, a Hub id, or a file of weights."""

import difflib
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sgm.errors import UserError, option
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import PathLike, user_path
from sgm.io.tensor_files import Tensors, read_metadata, read_tensors
from sgm.runs.folder import is_run, read_model
from vae_modules.weights.family import Family, Params
from vae_modules.weights.folders import CONFIG_NAME, WEIGHTS_STEM, Folder, read_json
from vae_modules.weights.matching import match_weights, own_weights
from vae_modules.weights.options import UNSEEN_PARAMS, read_number
from vae_modules.weights.recognition import unguessed_scale
from vae_modules.weights.registry import check_own_classes, family_of_class, family_of_config, family_of_model
from vae_modules.weights.runs import as_stated, as_trained
from vae_modules.weights.single_files import (
    exported_architecture,
    header_architecture,
    infer_model,
    split_checkpoint,
)
from vae_modules.weights.tiny import with_other_half

logger = logging.getLogger(__name__)

_HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".sft")
_CHECKPOINT_WEIGHTS = "mp_rank_"  # how a checkpoint's file of weights begins


@dataclass(frozen=True)
class ModelSource:
    """A saved model, in any format.

    Attributes:
        name: Its path, id or class, for messages.
        architecture: Returns the autoencoder's config. Lazy, since the user's config may replace it.
        tensors: Returns the weights. Lazy, since a dry run never reads them.
        latent_scale: The latent scale that it records.
        diffusers_config: The options of its diffusers config, if it has one.
        is_bare: Whether it is a file of weights with no config.
        buffered_scale: Returns the latent scale with any statistics that are among the tensors.
        complete: Returns a user's config with the settings that it leaves out and that no shape shows.
    """

    name: str
    architecture: Callable[[], Params]
    tensors: Callable[[], Tensors]
    latent_scale: LatentScale = field(default_factory=LatentScale.unknown)
    diffusers_config: Params = field(default_factory=dict)
    is_bare: bool = False
    buffered_scale: Callable[[Tensors], LatentScale] | None = None
    complete: Callable[[Mapping[str, Any]], Params] = dict

    def load_into(
        self, vae: Autoencoder, ignore_keys: Iterable[str] = (), device: torch.device | str | None = None
    ) -> list[str]:
        """Give `vae`, which has this architecture, the weights and all that `describe` gives.

        Args:
            ignore_keys: Prefixes of the weights to leave as they are.
            device: Where to put the weights of a model that was built on the meta device.

        Returns:
            The names of the weights that were left.
        """
        tensors = self.tensors()
        if family := family_of_model(vae):
            tensors = family.unpacked(tensors, vae.decoder.params)
        own = vae.state_dict()
        weights = {}
        for ours, theirs in match_weights(vae, tensors, self.name, ignore_keys).items():
            weight = tensors[theirs].detach().reshape(own[ours].shape)
            if device is not None:
                # A copy, so that the model neither pages in from the file nor changes with it.
                weight = weight.to(device, own[ours].dtype, copy=True, memory_format=torch.contiguous_format)
            weights[ours] = weight
        vae.load_state_dict(weights, strict=False, assign=device is not None)
        self.describe(vae, tensors)
        return [key for key in own if key not in weights]

    def describe(self, vae: Autoencoder, tensors: Tensors | None = None) -> None:
        """Give `vae` what the source says of its weights: their latent scale and diffusers config."""
        recorded = self.recorded_scale(tensors)
        yields_to_config = self.is_bare or not recorded.is_known
        vae.latent_scale = vae.stated_scale if vae.stated_scale and yields_to_config else recorded
        vae.source_config = self.diffusers_config
        vae.is_loaded = True

    def recorded_scale(self, tensors: Tensors | None) -> LatentScale:
        """Return the latent scale, with any statistics that are among its `tensors`."""
        if tensors is None or self.buffered_scale is None:
            return self.latent_scale
        return self.buffered_scale(tensors)


def open_source(
    source: PathLike | nn.Module | Tensors,
    variant: str | None = None,
    ema: bool = True,
    revision: str | None = None,
    subfolder: str | None = None,
) -> ModelSource:
    """Recognise the format of `source` and describe it. The arguments are those of `load_vae`."""
    on_hub = _is_hub_id(source)
    if revision and not on_hub:
        raise UserError(
            f"A revision ({revision}) is for a Hugging Face id, and this model is local. Leave it out."
        )
    if isinstance(source, Mapping):
        return _bare_source("the state dict", source, {})
    if isinstance(source, nn.Module):
        name = type(source).__name__
        family_of_class(name)
        config = {**source.config, "_class_name": name}  # type: ignore[dict-item]
        return _diffusers_source(name, config, lambda: dict(own_weights(source)))
    if on_hub:
        from vae_modules.weights.hub import HubFolder  # slow to import, and a local model never needs it

        return _folder_source(HubFolder(str(source), subfolder or "", revision), variant)
    path = user_path(source) / (subfolder or "")
    if is_run(path):
        return _run_source(path, ema)
    if path.is_file():
        return _file_source(path)
    if not path.is_dir():
        raise _missing(path)
    return _folder_source(Folder(str(path)), variant)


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


def _folder_source(folder: Folder, variant: str | None) -> ModelSource:
    if folder.published_file is not None:
        return _file_source(folder.published_file)
    if family := _publishers_family(folder.config):
        source = _bare_source(folder.source, folder.read_weights(variant), {})
        return replace(_with_publishers_scale(source, family, folder.config), is_bare=False)
    return _diffusers_source(folder.source, folder.config, lambda: folder.read_weights(variant))


def _diffusers_source(name: str, config: Params, tensors: Callable[[], Tensors]) -> ModelSource:
    with _loading(name):
        family = family_of_class(config.get("_class_name", f"a {CONFIG_NAME} without `_class_name`"))
        if config.get("quantization_config"):
            raise UserError("`quantization_config` is set, and only unquantised weights are supported.")
        architecture = family.architecture(*family.from_diffusers(family.diffusers_defaults | config))
        latent_scale = family.read_scale(config)
    options = {key: value for key, value in config.items() if key in family.diffusers_defaults}
    if unknown := [key for key in config if key not in options and not key.startswith("_")]:
        logger.info("Ignoring, as diffusers does, these keys of %s: %s.", name, ", ".join(unknown))
    options["_class_name"] = family.diffusers_class

    def buffered_scale(tensors: Tensors) -> LatentScale:
        with _loading(name):
            return family.read_buffers(family.diffusers_defaults | config, tensors)

    has_buffers = type(family).read_buffers is not Family.read_buffers
    return ModelSource(
        name,
        architecture=lambda: architecture,
        tensors=tensors,
        latent_scale=latent_scale,
        diffusers_config=options,
        buffered_scale=buffered_scale if has_buffers else None,
        complete=partial(as_trained, architecture=architecture, keys=UNSEEN_PARAMS),
    )


def _run_source(path: Path, ema: bool) -> ModelSource:
    saved = read_model(path, ema=ema)
    scale = LatentScale.from_record(saved.latent_scale)
    if saved.may_have_guessed_scale:
        scale = unguessed_scale(scale, saved.state_dict, saved.has_stated_factor)

    def architecture() -> Params:
        check_own_classes(saved.architecture, str(path))
        return saved.architecture

    return ModelSource(
        str(path),
        architecture=architecture,
        tensors=lambda: saved.state_dict,
        latent_scale=scale,
        diffusers_config=saved.source_config,
        complete=partial(as_trained, architecture=saved.architecture),
    )


def _file_source(path: Path) -> ModelSource:
    source = _bare_source(str(path), with_other_half(path, read_tensors(path)), read_metadata(path))
    config = _config_beside(path)
    if family := _publishers_family(config):
        return _with_publishers_scale(source, family, config)
    if family_of_config(config):
        described = _diffusers_source(str(path), config, source.tensors)
    elif path.name.startswith(_CHECKPOINT_WEIGHTS) and is_run(path.parent):
        described = _run_source(path.parent, ema=True)
    else:
        return source
    refusal = _refusal(path, "the files beside it describe it.", f"Give its folder, {path.parent}")
    return replace(described, architecture=refusal, is_bare=True)


def _bare_source(name: str, contents: Tensors, metadata: Mapping[str, str]) -> ModelSource:
    tensors, others = split_checkpoint(contents)
    with _loading(name):  # no config would help with a header that cannot be followed
        header = header_architecture(tensors, metadata)
        exported = exported_architecture(metadata)

    def complete(config: Mapping[str, Any]) -> Params:
        with _loading(name):
            completed = as_stated(config, header) if header else dict(config)
        return as_trained(completed, exported) if exported else completed

    source = partial(ModelSource, name, tensors=lambda: tensors, is_bare=True, complete=complete)
    try:
        model = infer_model(tensors, others, metadata)
    except UserError as error:
        return source(_refusal(name, str(error)))
    architecture = partial(model.family.architecture, model.encoder, model.decoder)
    refusal = model.doubt and _refusal(name, f"nothing in it shows that {model.doubt}.")
    return source(refusal or architecture, latent_scale=model.scale)


def _refusal(name: PathLike, reason: str, fix: str | None = None) -> Callable[[], Params]:
    def refuse() -> Params:
        advice = fix or f"Give the model's config, such as one in configs/models/, as {option('config')}"
        raise UserError(f"Cannot tell the architecture of {name}: {reason} {advice}.")

    return refuse


def _config_beside(path: Path) -> Params:
    with suppress(UserError):  # there is none, or it is damaged
        return read_json(path.with_name(CONFIG_NAME)) if path.name.startswith(WEIGHTS_STEM) else {}
    return {}


def _publishers_family(config: Params) -> Family | None:
    """The family of a config that is for its publisher's class. The weights' shapes then tell the rest."""
    family = family_of_config(config)
    return family if family and config["_class_name"] in family.published_classes else None


def _with_publishers_scale(source: ModelSource, family: Family, config: Params) -> ModelSource:
    with _loading(source.name):
        shift = read_number({"shift_factor": None} | config, "shift_factor", 0.0)
        return replace(source, latent_scale=replace(family.read_scale(config), shift_factor=shift))


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Report an adapter's refusal as the reason why the model does not load."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot load {name}: {error}") from None


def _is_hub_id(source: PathLike | nn.Module | Tensors) -> bool:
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
