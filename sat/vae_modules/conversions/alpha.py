"""Give a trained model of RGB a fourth channel."""

import torch

from sgm.data.video.alpha import RGB, RGBA
from sgm.errors import UserError
from sgm.layers import Network
from sgm.parallel import Grid, Region
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.conversions.channels import PixelEnd, config_with_channels, pixel_ends, weights_with_channels
from vae_modules.conversions.rebuilding import empty_like, fill


@torch.no_grad()
def add_alpha(vae: VideoAutoencoder) -> VideoAutoencoder:
    """Return a copy that takes and gives RGBA. Untrained, it has the old latents and colours, and is opaque.

    The encoder's weights for alpha start at zero. No bias could cancel any others, since the zeros that pad
    a picture are not opaque.

    Example:
        >>> rgba = add_alpha(vae)
        >>> rgba.decode(rgba.encode(torch.ones(1, 4, 1, 8, 8)))[:, 3].unique().tolist()
        [1.0]
    """
    channels = (vae.encoder.in_channels, vae.decoder.out_channels)
    if channels != (RGB, RGB):
        found = (
            "alpha already" if channels == (RGBA, RGBA) else f"{channels[0]} channels in, {channels[1]} out"
        )
        raise UserError(f"Alpha is added to a model of RGB, and this one has {found}.")
    if vae.student_encoder is not None:
        raise UserError(
            "This student has a second, tiny encoder, which would stay without alpha. Export the student and "
            "add alpha to that model, or add it to the teacher first."
        )
    subpixels = vae.upscale**2
    model = empty_like(
        vae,
        encoder_config=config_with_channels(vae.encoder, RGBA, is_decoder=False),
        decoder_config=config_with_channels(vae.decoder, RGBA * subpixels, is_decoder=True),
    )
    read = [*range(RGB), None]
    written = [*range(RGB * subpixels), *[None] * subpixels]
    encoder = weights_with_channels(vae.encoder, model.encoder, read, is_decoder=False)
    decoder = weights_with_channels(vae.decoder, model.decoder, written, is_decoder=True)
    fill(model, vae, encoder=encoder, decoder=decoder)
    _make_opaque(model.decoder, subpixels)
    return model


def _make_opaque(decoder: Network, subpixels: int) -> None:
    """Set the bias of alpha, whose weights are zero, to what the stages after it turn into 1."""
    end = next(pixel_ends(decoder, is_decoder=True))
    bias = end.conv.bias
    if bias is None:
        raise UserError(f"The last convolution of {type(decoder).__name__} has no bias to make alpha opaque.")
    colours = RGB * subpixels
    is_alpha = end.picked(torch.ones_like(bias), 0, colours + subpixels, [None] * colours + [0] * subpixels)
    low, high = (_as_output(level, end) for level in (0.0, 1.0))
    bias.add_(is_alpha * (1 - low) / (high - low))


def _as_output(level: float, end: PixelEnd) -> float:
    """What the stages after the convolution make of a value. Some families' pictures run from 0 to 1."""
    for stage in end.outside:
        if stage.zoom == (1, 1):  # the others only move values
            x = end.conv.weight.new_full((1, stage.out_channels, 1, 1, 1), level)
            level = float(stage(x, Region.of_shards(x, Grid())).flatten()[-1])
    return level
