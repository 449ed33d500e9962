"""Which encoder made a latent. The decoder is left out, so a decoder-only fine-tune still matches."""

import hashlib
from collections.abc import Sequence

import torch

from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sampling.context import Context

_PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)


def load_with_fingerprint(context: Context) -> tuple[VideoAutoencoder, list[str]]:
    """The model, and the fingerprint of its weights before `--dtype` has rounded them."""
    vae = context.load_on_all_ranks(torch.promote_types(context.dtype, torch.float32), "cpu")
    digests = context.world.once(lambda: fingerprint(vae))
    return vae.to(context.device, context.dtype), digests


def fingerprint(vae: VideoAutoencoder) -> list[str]:
    """Digests of the encoder's weights as they are, and as each half-precision copy would hold them."""
    digests = [hashlib.sha256() for _ in _PRECISIONS]
    for name, weight in sorted(vae.encoder.state_dict().items()):
        for digest, precision in zip(digests, _PRECISIONS, strict=True):
            digest.update(f"{name}{list(weight.shape)}".encode())
            digest.update(weight.to("cpu", precision).float().flatten().numpy().data)
    return [digest.hexdigest()[:16] for digest in digests]


def same_encoder(a: Sequence[str], b: Sequence[str]) -> bool:
    """Whether the weights are equal, or one set is a half-precision copy of the other."""
    return bool({*a[:1]} & {*b} or {*b[:1]} & {*a})
