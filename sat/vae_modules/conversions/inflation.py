"""Turn an image VAE into a causal video VAE that starts from its weights."""

from collections.abc import Sequence

from sgm.config.targets import target_of
from sgm.errors import UserError
from sgm.io.tensor_files import Tensors
from sgm.layers import Network
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.conversions.rebuilding import empty_like, fill
from vae_modules.image_vae import Flux2Encoder, ImageDecoder, ImageEncoder
from vae_modules.inflated import InflatedDecoder, InflatedEncoder, InflatedFlux2Encoder

_INFLATED: dict[type[Network], type[Network]] = {
    ImageEncoder: InflatedEncoder,
    Flux2Encoder: InflatedFlux2Encoder,
    ImageDecoder: InflatedDecoder,
}


def inflate(vae: VideoAutoencoder, time: int | Sequence[int] = 4) -> VideoAutoencoder:
    """Return an image VAE as a causal video VAE, to be trained.

    Until then it gives the image VAE's result for a still, and for any video if `time` is 1.

    Args:
        vae: Stable Diffusion's, SDXL's, Flux's or Flux.2's. It is not changed. The result has a copy of its
            weights, and its device, type, plan and latent scale.
        time: The compression in time: 1, 2 or 4. Time is then halved with the first halvings of the picture,
            which is cheapest. Or the compression at each halving of the picture, finest first.

    Raises:
        UserError: If the model is no image VAE, or `time` does not fit it.
    """
    if isinstance(vae.encoder, InflatedEncoder):
        raise UserError("This model is inflated already. To train it further, set args.inflate_time=null.")
    networks = {"encoder_config": vae.encoder, "decoder_config": vae.decoder}
    for network in networks.values():
        if type(network) not in _INFLATED:
            raise UserError(
                f"Only an image VAE can be inflated: Stable Diffusion's, SDXL's, Flux's or Flux.2's. "
                f"This model has {target_of(network)}."
            )
    steps = len(vae.encoder.params["block_out_channels"]) - 1
    strides = _finest_strides(time, steps) if isinstance(time, int) else list(time)
    blocks = {}
    for name, network in networks.items():
        kind = _INFLATED[type(network)]
        params = {"time_strides": strides, **network.params}
        blocks[name] = {"target": f"{kind.__module__}.{kind.__qualname__}", "params": params}
    model = empty_like(vae, **blocks)
    fill(
        model, vae, encoder=_weights(vae.encoder, model.encoder), decoder=_weights(vae.decoder, model.decoder)
    )
    return model


def _weights(network: Network, inflated: Network) -> Tensors:
    """Those of the image VAE's `network`, and zeros for the layers that `inflated` adds."""
    like = next(network.parameters())
    added = inflated.get_submodule("temporal").state_dict(prefix="temporal.")
    return network.state_dict() | {key: like.new_zeros(each.shape) for key, each in added.items()}


def _finest_strides(time: int, steps: int) -> list[int]:
    if time not in (1, 2, 4):
        raise UserError(f"The compression in time is {time}. Choose 1, 2 or 4.")
    halvings = time.bit_length() - 1
    if halvings > steps:
        raise UserError(
            f"Time is halved only where the picture is, and this model halves that {steps} times. "
            f"Choose a compression of at most {2**steps}."
        )
    return [2] * halvings + [1] * (steps - halvings)
