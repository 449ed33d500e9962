"""The supported families, and the only classes that a saved model may name."""

from collections.abc import Iterator
from typing import Any

from sgm.config import get_obj_from_str
from sgm.config.targets import target_of
from sgm.errors import UserError, option
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.other_tools import MUSUBI_ARCHITECTURES
from sgm.layers import Network
from sgm.runs.checkpoint import UNRECORDED_PARAMS
from vae_modules.weights.cogvideox import CogVideoX
from vae_modules.weights.family import AUTOENCODER, Family, Params
from vae_modules.weights.hunyuan import Hunyuan
from vae_modules.weights.hunyuan1 import Hunyuan1
from vae_modules.weights.image_vae import Flux2, ImageVae
from vae_modules.weights.inflated import Inflated, InflatedFlux2
from vae_modules.weights.ltx import LTX2, LTXVideo
from vae_modules.weights.minimax import MiniMaxH3
from vae_modules.weights.seedvr import SeedVR2
from vae_modules.weights.tiny import Taehv, Taesd
from vae_modules.weights.wan import QwenImage, QwenImage21, Wan

# A single file is taken for the first family that can infer it.
FAMILIES: list[Family] = []

_AUTOENCODERS = (AUTOENCODER, "vae_modules.autoencoder.VideoAutoencoderInferenceWrapper")
_OWN_PARTS = (
    "vae_modules.regularizers.DiagonalGaussianRegularizer",
    "vae_modules.regularizers.FSQRegularizer",
    "vae_modules.compact.CompactEncoder",
    "vae_modules.compact.CompactDecoder",
)
_REQUIRED = {
    "name": str,
    "diffusers_class": str,
    "encoder_target": str,
    "decoder_target": str,
    "diffusers_defaults": dict,
}
_ARCHITECTURE_KEYS = ("encoder_config", "decoder_config", "regularizer_config")


class ForeignClassError(UserError):
    """A saved model names a class from outside this package, which only the user's config may do.

    Attributes:
        own_parts: Those of its networks' and its regulariser's blocks that name no such class.
    """

    own_parts: Params


def register_family(family: Family) -> None:
    """Make a family known to `load_vae`, `accelerate` and export.

    Saved models may then name its networks. Registering a family of the same class name again replaces it.

    Args:
        family: An instance of a `Family` subclass.

    Raises:
        UserError: If it lacks a part, a target is not a `Network`, or another family has its names.
    """
    if not isinstance(family, Family):
        raise UserError(f"register_family takes an instance of a Family subclass, not {family!r}.")
    for name, kind in _REQUIRED.items():
        if not isinstance(getattr(family, name, None), kind):
            raise UserError(f"{type(family).__name__} has no `{name}`, which must be a {kind.__name__}.")
    for target in _targets_of(family):
        network = get_obj_from_str(target)
        if not (isinstance(network, type) and issubclass(network, Network)):
            raise UserError(f"{target} is not a subclass of sgm.layers.Network.")
        if (defined := f"{network.__module__}.{network.__qualname__}") != target:
            raise UserError(f"{target} is defined as {defined}, which checkpoints record. Give that name.")
    others = [other for other in FAMILIES if target_of(other) != target_of(family)]
    for other in others:
        if other.diffusers_class == family.diffusers_class or _targets_of(other) == _targets_of(family):
            raise UserError(
                f"{other.name} already has this diffusers class, or these two networks. To reuse networks, "
                "give the new family a subclass of the encoder."
            )
    FAMILIES[:] = [*others, family]
    UNRECORDED_PARAMS.update(family.unrecorded_params)
    if musubi := family.other_tools.musubi:
        MUSUBI_ARCHITECTURES[musubi.short_name] = musubi


def supported() -> str:
    """Return the families as text, for a message."""
    return "; ".join(f"{family.diffusers_class} ({family.name})" for family in FAMILIES)


def family_of_class(diffusers_class: object) -> Family:
    """Return the family whose diffusers class has this name, or raise `UserError`."""
    for family in FAMILIES:
        if family.diffusers_class == diffusers_class:
            return family
    raise UserError(f"{diffusers_class} is not a supported model. Supported: {supported()}.")


def family_of_config(config: Params) -> Family | None:
    """Return the family whose class, diffusers' or its publisher's own, a `config.json` names."""
    name = config.get("_class_name")
    return next((f for f in FAMILIES if name == f.diffusers_class or name in f.published_classes), None)


def family_of_model(vae: Autoencoder) -> Family | None:
    """Return the family of both networks, or None if they are custom or of different families."""
    targets = [target_of(vae.encoder), target_of(vae.decoder)]
    return next((f for f in FAMILIES if targets == _targets_of(f)), None)


def family_of_encoder(encoder: Network) -> Family | None:
    """Return the family of the encoder's class, or else of its nearest base class that has one."""
    targets = (f"{base.__module__}.{base.__qualname__}" for base in type(encoder).__mro__)
    return next((f for target in targets for f in FAMILIES if f.encoder_target == target), None)


def check_own_classes(architecture: Params, origin: str) -> None:
    """Refuse a saved architecture with a foreign `target`: importing it could run anyone's code."""
    parts = architecture.get("params", {})
    foreign = _foreign_targets(architecture, also_known=_AUTOENCODERS)
    foreign += [key for key in parts if key not in _ARCHITECTURE_KEYS]
    # An autoencoder in a part's place would open its own `ckpt_path`.
    foreign += [f"{target} as a part" for target in _foreign_targets(parts)]
    if foreign:
        error = ForeignClassError(
            f"{origin} names {foreign[0]}, and a saved model may name only this package's own networks. "
            f"If you trust it, give its model config yourself, as {option('config')}."
        )
        error.own_parts = {key: block for key, block in parts.items() if not _foreign_targets(block)}
        raise error


def _foreign_targets(node: Any, also_known: tuple[str, ...] = ()) -> list[Any]:
    known = [*also_known, *_OWN_PARTS, *(target for family in FAMILIES for target in _targets_of(family))]
    return [target for target in _targets(node) if target not in known]


def _targets_of(family: Family) -> list[str]:
    return [family.encoder_target, family.decoder_target]


def _targets(node: Any) -> Iterator[Any]:
    if isinstance(node, dict):
        if "target" in node:
            yield node["target"]
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from _targets(child)


for _family in (
    CogVideoX(),
    Wan(),
    QwenImage(),
    QwenImage21(),
    ImageVae(),
    Flux2(),
    Hunyuan(),
    Hunyuan1(),
    LTXVideo(),
    LTX2(),
    MiniMaxH3(),
    SeedVR2(),
    Taesd(),
    Taehv(),
    Inflated(),
    InflatedFlux2(),
):
    register_family(_family)
