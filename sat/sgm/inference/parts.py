"""Building an autoencoder's networks, and fitting them to each other."""

from collections.abc import Mapping
from typing import Any

from sgm.config import instantiate_from_config
from sgm.errors import UserError
from sgm.inference.contract import check_once
from sgm.inference.regularizers import input_channels
from sgm.layers.network import Network
from sgm.layers.patches import FromPatches

UPSCALE = 2
"""A decoder with four times the channels of its encoder's RGB or RGBA upscales by this much."""


def build_network(config: Mapping[str, Any]) -> Network:
    network = instantiate_from_config(config)
    if not isinstance(network, Network):
        raise UserError("encoder_config and decoder_config must each name a subclass of sgm.layers.Network.")
    check_once(network)
    return network


def fit_together(encoder: Network, regularizer: Any, decoder: Network) -> None:
    """Raise `UserError` unless the parts agree, and end a decoder that upscales with its pixel shuffle."""
    _check_parts(encoder, regularizer, decoder)
    channels = encoder.in_channels
    if channels in (3, 4) and decoder.out_channels == channels * UPSCALE**2:
        decoder.end_with(FromPatches(channels, 1, UPSCALE, "cthw"))  # as in F.pixel_shuffle


def _check_parts(encoder: Network, regularizer: Any, decoder: Network) -> None:
    widths = input_channels(regularizer, decoder.in_channels)
    if encoder.out_channels not in widths or encoder.in_scale != decoder.out_scale:
        raise UserError(
            f"The encoder gives {encoder.out_channels} channels at {encoder.in_scale}, but the decoder takes "
            f"{decoder.in_channels} latent channels at {decoder.out_scale}, for which "
            f"{type(regularizer).__name__} needs {' or '.join(map(str, widths))}. Make their params agree."
        )
    if encoder.timeline != decoder.timeline:
        raise UserError(
            f"The encoder works {_clips_of(encoder)}, and the decoder {_clips_of(decoder)}. They need the "
            "same clips: take both from one family, with the same params for their clips."
        )


def _clips_of(network: Network) -> str:
    _, clip, tail = network.timeline
    return f"in clips of {clip} latents with a tail of {tail}" if clip else "without clips"
