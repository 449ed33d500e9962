"""The supported families, and the only classes that a saved model may name."""

from collections.abc import Iterator
from typing import Any

from sgm.errors import UserError
from vae_modules.weights.cogvideox import CogVideoX
from vae_modules.weights.family import AUTOENCODER, Autoencoder, Family, Params
from vae_modules.weights.image_vae import ImageVae
from vae_modules.weights.wan import Wan

FAMILIES: tuple[Family, ...] = (CogVideoX(), Wan(), ImageVae())

SUPPORTED = "; ".join(f"{family.diffusers_class} ({family.name})" for family in FAMILIES)

_OWN_TARGETS = (
    AUTOENCODER,
    "vae_modules.autoencoder.VideoAutoencoderInferenceWrapper",
    "vae_modules.regularizers.DiagonalGaussianRegularizer",
    "vae_modules.regularizers.FSQRegularizer",
    "vae_modules.compact.CompactEncoder",
    "vae_modules.compact.CompactDecoder",
    *(target for family in FAMILIES for target in (family.encoder_target, family.decoder_target)),
)
_ARCHITECTURE_KEYS = ("encoder_config", "decoder_config", "regularizer_config")


class ForeignClassError(UserError):
    """A saved model names a class from outside this package, which only the user's config may do."""


def family_of_class(diffusers_class: object) -> Family:
    """Return the family whose diffusers class has this name, or raise `UserError`."""
    for family in FAMILIES:
        if family.diffusers_class == diffusers_class:
            return family
    raise UserError(f"{diffusers_class} is not a supported model. Supported: {SUPPORTED}.")


def family_of_model(vae: Autoencoder) -> Family | None:
    """Return the family of both networks, or None if they are custom or of different families."""
    targets = [target_of(vae.encoder), target_of(vae.decoder)]
    return next((f for f in FAMILIES if targets == [f.encoder_target, f.decoder_target]), None)


def target_of(instance: object) -> str:
    """Return the dotted name of the instance's class, as a config's `target` spells it."""
    return f"{type(instance).__module__}.{type(instance).__qualname__}"


def check_own_classes(architecture: Params, origin: str) -> None:
    """Refuse a saved architecture with a foreign `target`: importing it could run anyone's code."""
    foreign = [target for target in _targets(architecture) if target not in _OWN_TARGETS]
    foreign += [key for key in architecture.get("params", {}) if key not in _ARCHITECTURE_KEYS]
    if foreign:
        raise ForeignClassError(
            f"{origin} names {foreign[0]}, and a saved model may name only this package's own networks. "
            "If you trust it, give its model config yourself: `--base`, or `config=` in Python."
        )


def _targets(node: Any) -> Iterator[Any]:
    if isinstance(node, dict):
        if "target" in node:
            yield node["target"]
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from _targets(child)
