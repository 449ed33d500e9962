"""Pair a model's weights with a source's, strictly."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch

from sgm.errors import UserError
from sgm.io.files import PathLike
from vae_modules.weights.family import Naming
from vae_modules.weights.registry import family_of_model
from vae_modules.weights.sources import open_source

if TYPE_CHECKING:
    from vae_modules.autoencoder import VideoAutoencoder

# SAT's files also hold the discriminator and the perceptual network that trained them.
_TRAINING_ONLY = "loss."
_NAMES_SHOWN = 5


def load_into(vae: "VideoAutoencoder", path: PathLike, ignore_keys: Iterable[str] = ()) -> None:
    """Copy a saved model into `vae`. Weights that start with one of `ignore_keys` keep their values."""
    source = open_source(path)
    tensors = source.tensors()
    names = match_weights(vae, tensors, source.name, ignore_keys)
    state = vae.state_dict()
    with torch.no_grad():
        for ours, theirs in names.items():
            state[ours].copy_(tensors[theirs])
    vae.latent_scale, vae.source_config = source.latent_scale, source.diffusers_config


def match_weights(
    vae: "VideoAutoencoder", tensors: Mapping[str, torch.Tensor], origin: str, ignore_keys: Iterable[str] = ()
) -> dict[str, str]:
    """The name in `tensors` of each of the model's weights. Errors give the names that the source uses."""
    state = vae.state_dict()
    family = family_of_model(vae)
    candidates = [{key: key for key in state}]
    candidates += [name_weights(vae, naming) for naming in (family.namings() if family else ())]
    names = max(candidates, key=lambda names: sum(name in tensors for name in names.values()))

    ignored, known = (_TRAINING_ONLY, *ignore_keys), set(names.values())
    names = {
        ours: theirs
        for ours, theirs in names.items()
        if not (ours.startswith(ignored) or theirs.startswith(ignored))
    }
    present = [(theirs, tensors[theirs], state[ours]) for ours, theirs in names.items() if theirs in tensors]
    faults = {
        "missing": [theirs for theirs in names.values() if theirs not in tensors],
        "unexpected": [name for name in tensors if name not in known and not name.startswith(ignored)],
        "of another shape": [
            f"{name} is {list(found.shape)}, not {list(wanted.shape)}"
            for name, found, wanted in present
            if found.shape != wanted.shape
        ],
        "quantised": [
            f"{name} is {found.dtype}"
            for name, found, wanted in present
            if wanted.is_floating_point() and not found.is_floating_point()
        ],
    }
    if lines := [_summarise(fault, items) for fault, items in faults.items() if items]:
        fix = "Check that the config and the weights are of the same model."
        raise UserError("\n".join([f"The weights of {origin} do not fit the model.", *lines, fix]))
    return names


def name_weights(vae: "VideoAutoencoder", naming: Naming) -> dict[str, str]:
    """Each of the model's keys, and its name under `naming`."""
    networks = {"encoder": vae.encoder, "decoder": vae.decoder}
    return {
        key: naming(key, network.params)
        if (network := networks.get(key.partition(".")[0])) is not None
        else key
        for key in vae.state_dict()
    }


def _summarise(fault: str, items: list[str]) -> str:
    more = "; ..." if len(items) > _NAMES_SHOWN else ""
    return f"  {len(items)} {fault}: {'; '.join(items[:_NAMES_SHOWN])}{more}"
