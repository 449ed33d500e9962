"""What a file of weights says of its model: the architecture, and the latent scale if it shows one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.tensor_files import Tensors
from vae_modules.weights.family import SCALE_KEY, Family, Inference, Params
from vae_modules.weights.registry import FAMILIES, supported

# Under which a whole checkpoint, or a wrapper of PyTorch's, keeps the VAE.
_VAE_PREFIXES = ("first_stage_model.", "vae.", "module.", "_orig_mod.")


@dataclass(frozen=True)
class Inferred:
    """A model as its file shows it.

    Attributes:
        encoder, decoder: The networks' params.
        doubt: What these params take for granted that the file does not show, to follow "that".
    """

    family: Family
    encoder: Params
    decoder: Params
    scale: LatentScale
    doubt: str | None


def split_checkpoint(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """Return a file's VAE without its prefix, and the tensors of any other models."""
    for prefix in _VAE_PREFIXES:
        if any(key.startswith(f"{prefix}decoder.") for key in tensors):
            vae = {
                key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)
            }
            return vae, {key: value for key, value in tensors.items() if not key.startswith(prefix)}
    return tensors, {}


def infer_model(vae: Tensors, others: Tensors, metadata: Mapping[str, str]) -> Inferred:
    """Describe the parts that `split_checkpoint` gave, with the `metadata` in their file's header.

    Raises:
        UserError: With the end of a sentence about the file, if it is of no known family.
    """
    family, (encoder, decoder, scale) = _from_shapes(vae)
    stated = family.read_header(metadata, decoder)
    doubt = None if stated else family.assumptions(encoder, decoder)
    if SCALE_KEY in metadata:
        scale = _read_record(metadata[SCALE_KEY])
    else:
        scale = family.recognise_scale(vae, others, metadata) or scale
    if stated:
        encoder |= stated[0]
        decoder |= stated[1]
    return Inferred(family, encoder, decoder, scale, doubt)


def header_architecture(vae: Tensors, metadata: Mapping[str, str]) -> Params | None:
    """Return the part of the architecture that the file's header settles, if its family has headers."""
    try:
        family, (_, decoder, _) = _from_shapes(vae)
    except UserError:
        return None
    stated = family.read_header(metadata, decoder)
    return family.architecture(*stated) if stated else None


def _from_shapes(tensors: Tensors) -> tuple[Family, Inference]:
    for family in FAMILIES:
        if inferred := family.infer(tensors):
            return family, inferred
    for family in FAMILIES:
        if inferred := family.infer_from_diffusers(tensors):
            return family, inferred
    raise UserError(
        f"its weights have no names that a publisher or diffusers uses. Supported: {supported()}."
    )


def _read_record(text: str) -> LatentScale:
    try:
        return LatentScale.from_record(json.loads(text))
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"the `{SCALE_KEY}` in its header is damaged.") from error
