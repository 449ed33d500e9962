"""What a team computes: the model's streams, or one whole clip where its norms span the clip."""

import logging
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from vae_modules.autoencoder import VideoAutoencoder

logger = logging.getLogger(__name__)


def encode(
    vae: VideoAutoencoder, chunks: Iterator[Tensor], seeds: Sequence[int] | None = None
) -> Iterator[Tensor]:
    """The posterior's moments, or with `seeds` a sample of it."""
    if vae.norm_window != "clip":
        yield from vae.encode_stream(chunks, unregularized=seeds is None, seeds=seeds)
    else:
        yield vae.encode(_join(chunks), return_reg_log=True, unregularized=seeds is None, seeds=seeds)[0]


def decode(vae: VideoAutoencoder, chunks: Iterator[Tensor]) -> Iterator[Tensor]:
    if vae.norm_window != "clip":
        yield from vae.decode_stream(chunks)
    else:
        yield vae.decode(_join(chunks))


def reconstruct(
    vae: VideoAutoencoder, chunks: Iterator[Tensor], on_latent: Callable[[Tensor], None] | None = None
) -> Iterator[Tensor]:
    if vae.norm_window != "clip":
        yield from vae.reconstruct_stream(chunks, on_latent)
    else:
        video = _join(chunks)
        frames, height, width = video.shape[2:]
        z = vae.encode(video, sample=False)
        if on_latent is not None:
            on_latent(z)
        yield vae.decode(z)[:, :, :frames, :height, :width]


def _join(chunks: Iterator[Tensor]) -> Tensor:
    logger.info("The model's norm_window is 'clip', which cannot stream: the whole video is held in memory.")
    return torch.cat(list(chunks), dim=2)
