"""What a file of weights says of its model: the architecture, and the latent scale if it shows one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.tensor_files import Tensors
from vae_modules.weights.family import MODEL_KEY, MODEL_VERSION, SCALE_KEY, Family, Inference, Params
from vae_modules.weights.options import TRAINED_WITH
from vae_modules.weights.registry import FAMILIES, family_of_class, supported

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
    family, (encoder, decoder, scale) = _as_exported(vae, metadata)
    stated = family.read_header(metadata, decoder)
    doubt = None if stated or MODEL_KEY in metadata else family.assumptions(encoder, decoder)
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
        family, (_, decoder, _) = _as_exported(vae, metadata)
    except UserError:
        return None
    stated = family.read_header(metadata, decoder)
    return family.architecture(*stated) if stated else None


def exported_architecture(metadata: Mapping[str, str]) -> Params:
    """Return the part of the architecture that our export recorded in the header. Other files have none."""
    if MODEL_KEY not in metadata:
        return {}
    family, encoder, decoder = _read_model(metadata[MODEL_KEY])
    return family.architecture(encoder, decoder)


def _as_exported(tensors: Tensors, metadata: Mapping[str, str]) -> tuple[Family, Inference]:
    """What the shapes show, and for an export of ours, what they cannot."""
    family, (encoder, decoder, scale) = _from_shapes(tensors)
    if MODEL_KEY in metadata:
        family, encoder_settings, decoder_settings = _read_model(metadata[MODEL_KEY])
        encoder = encoder | encoder_settings
        decoder = decoder | decoder_settings
    return family, (encoder, decoder, scale)


def _read_model(text: str) -> tuple[Family, Params, Params]:
    try:
        record = json.loads(text)
        if record["version"] == MODEL_VERSION:
            encoder, decoder = (
                {key: value for key, value in record[name].items() if key in TRAINED_WITH}
                for name in ("encoder", "decoder")
            )
            return family_of_class(record["family"]), encoder, decoder
    except UserError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"the `{MODEL_KEY}` in its header is damaged.") from error
    raise UserError(f"its header has version {record['version']} of `{MODEL_KEY}`. Upgrade Halo VAE.")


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
