"""Streaming a video through the ranks of a plan when only the first of them has the file."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgm.errors import UserError, option
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.conditions import takes_timestep
from sgm.inference.recovery import below, ceiling
from sgm.io.transfers import upload
from sgm.parallel.roll_call import SharedOutOfMemoryError
from sgm.parallel.windows import CLIP

logger = logging.getLogger(__name__)

Chunks = Iterator[Tensor]
"""A `[1, C, T, H, W]` tensor in pieces along time."""


class _Message(Enum):
    CHUNK = auto()
    END = auto()
    ABORT = auto()


class _AbortedError(Exception):
    """Stops the model at the same chunk on every rank."""


class Replica:
    """The ranks that share a video: one data-parallel copy of the model.

    The leader, the first of them, calls `encode`, `decode` or `reconstruct` as one process would, and
    broadcasts each chunk. The others wait in `follow` and only compute. So a file that fails on the leader
    cannot leave them waiting. The three methods are context managers that yield the result's chunks.

    Args:
        timestep: For a decoder that takes one, in place of its own.
    """

    def __init__(self, vae: Autoencoder, timestep: float | None = None) -> None:
        if timestep is not None and not takes_timestep(vae.decoder):
            raise UserError(f"This model's decoder takes no timestep. Leave out {option('timestep')}.")
        self.timestep = timestep
        self.vae = vae
        self.grid = vae.grid
        self.is_leader = self.grid.rank == 0

    def encode(self, video: Iterable[Tensor], seed: int | None = None) -> AbstractContextManager[Chunks]:
        """`[1, 3, T, H, W]` to moments `[1, 2C, t, h, w]`, or with `seed` to a sample `[1, C, t, h, w]`."""
        return self._stream(partial(_encode, seed=seed), video)

    def decode(self, latent: Iterable[Tensor]) -> AbstractContextManager[Chunks]:
        """An unscaled latent `[1, C, t, h, w]` to frames `[1, 3, T, H, W]`."""
        return self._stream(partial(_decode, timestep=self.timestep), latent)

    def reconstruct(
        self, video: Iterable[Tensor], on_latent: Callable[[Tensor], None] | None = None
    ) -> AbstractContextManager[Chunks]:
        """`[1, 3, T, H, W]` through its noiseless latent and back. `on_latent` sees it, and must pickle."""
        return self._stream(partial(_reconstruct, on_latent=on_latent, timestep=self.timestep), video)

    def follow(self) -> None:
        """On the other ranks: take part in each of the leader's calls, until it calls `release`."""
        while (order := self.grid.share(None)) is not None:
            function, too_much = order
            # The model raises these on all ranks. The leader reports them, or starts again.
            with suppress(UserError, SharedOutOfMemoryError), below(too_much):
                _drain(function(self.vae, self._receive()))

    def release(self) -> None:
        """On the leader: make `follow` return on the other ranks."""
        self.grid.share(None)

    @contextmanager
    def _stream(
        self, function: Callable[[Autoencoder, Chunks], Chunks], chunks: Iterable[Tensor]
    ) -> Iterator[Chunks]:
        caller_failed = False

        def send() -> Chunks:
            try:
                for chunk in chunks:
                    self.grid.share(_Message.CHUNK)
                    yield self._broadcast(upload(chunk, self.vae.device))
                    if caller_failed:
                        raise _AbortedError
            except (UserError, OSError, _AbortedError):
                self.grid.share(_Message.ABORT)
                raise
            self.grid.share(_Message.END)

        self.grid.share((function, ceiling()))
        results = function(self.vae, send())
        try:
            yield results
        except (UserError, OSError):
            caller_failed = True
            _drain(results)
            raise
        _drain(results)

    def _receive(self) -> Chunks:
        while (message := self.grid.share(None)) is _Message.CHUNK:
            yield self._broadcast(None)
        if message is _Message.ABORT:
            raise _AbortedError

    def _broadcast(self, chunk: Tensor | None) -> Tensor:
        shared = self.grid.share_tensor(chunk, self.vae.device)
        assert shared is not None
        return shared


def _drain(results: Chunks) -> None:
    """Keep taking part in the other ranks' collectives until the stream ends or is aborted."""
    with suppress(_AbortedError):
        for _ in results:
            pass


def _encode(vae: Autoencoder, chunks: Chunks, seed: int | None) -> Chunks:
    options: dict[str, Any] = {"unregularized": seed is None, "seeds": None if seed is None else [seed]}
    if not _streams(vae.encoder):
        yield vae.encode(_whole_clip(chunks), return_reg_log=True, **options)[0]
    else:
        yield from vae.encode_stream(chunks, **options)


def _decode(vae: Autoencoder, chunks: Chunks, timestep: float | None) -> Chunks:
    if not _streams(vae.decoder):
        yield vae.decode(_whole_clip(chunks), timestep=timestep)
    else:
        yield from vae.decode_stream(chunks, timestep=timestep)


def _reconstruct(
    vae: Autoencoder, chunks: Chunks, on_latent: Callable[[Tensor], None] | None, timestep: float | None
) -> Chunks:
    if not (_streams(vae.encoder) and _streams(vae.decoder)):
        video = _whole_clip(chunks)
        z = vae.encode(video, sample=False)
        if on_latent is not None:
            on_latent(z)
        yield vae.cropped(vae.decode(z, timestep=timestep), video.shape[2:])
    else:
        yield from vae.reconstruct_stream(chunks, on_latent, timestep=timestep)


def _streams(network: Any) -> bool:
    return bool(network.window != CLIP)


def _whole_clip(chunks: Chunks) -> Tensor:
    logger.info("The model's norm window is 'clip', which cannot stream: the whole video is held in memory.")
    return torch.cat(list(chunks), dim=2)
