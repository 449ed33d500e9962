"""Give a trained model a decoder whose pictures are twice as high and wide."""

from sgm.errors import UserError
from sgm.inference.parts import UPSCALE
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.conversions.channels import config_with_channels, weights_with_channels
from vae_modules.conversions.rebuilding import empty_like, fill


def upscale_decoder(vae: VideoAutoencoder) -> VideoAutoencoder:
    """Return a copy with the same latents, whose decoder upscales 2 times. Untrained, it repeats each pixel.

    The last convolution gets four copies of each channel, which a pixel shuffle spreads over a square.

    Example:
        >>> upscale_decoder(vae).decode(torch.zeros(1, 4, 3, 2, 3)).shape
        torch.Size([1, 3, 9, 32, 48])
    """
    if vae.upscale > 1:
        raise UserError("This model's decoder upscales already.")
    channels = vae.decoder.out_channels
    sources = [channel for channel in range(channels) for _ in range(UPSCALE**2)]
    model = empty_like(vae, decoder_config=config_with_channels(vae.decoder, len(sources), is_decoder=True))
    if model.upscale != UPSCALE:
        raise UserError(
            f"Only a model of RGB or RGBA can upscale, and this one has {vae.encoder.in_channels} channels "
            f"in and {channels} out."
        )
    fill(model, vae, decoder=weights_with_channels(vae.decoder, model.decoder, sources, is_decoder=True))
    return model
