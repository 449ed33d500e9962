"""The ranks that share a clip. Their leader reads, writes and decides; the others only compute.

So a task is one-process code, and a file that fails on the leader cannot leave the others waiting.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto

from torch import Tensor

from sgm.errors import UserError
from vae_modules.autoencoder import VideoAutoencoder

# Chunks in, chunks out. It is pickled, so it must be a module's function or a partial of one.
Computation = Callable[[VideoAutoencoder, Iterator[Tensor]], Iterator[Tensor]]


class _Next(Enum):
    CHUNK = auto()
    END = auto()
    ABORT = auto()


class _AbortedError(Exception):
    """Unwinds the computation at the same chunk on every rank."""


class Team:
    def __init__(self, vae: VideoAutoencoder) -> None:
        self.vae = vae
        self.grid = vae.grid

    @property
    def leads(self) -> bool:
        return self.grid.rank == 0

    @contextmanager
    def stream(self, computation: Computation, chunks: Iterable[Tensor]) -> Iterator[Iterator[Tensor]]:
        """On the leader: run `computation` over `chunks` with the whole team, and yield its results."""
        abandoned = False

        def feed() -> Iterator[Tensor]:
            try:
                for chunk in chunks:
                    self.grid.share(_Next.CHUNK)
                    yield self._share(chunk)
                    if abandoned:
                        raise _AbortedError
            except (UserError, OSError, _AbortedError):
                self.grid.share(_Next.ABORT)
                raise
            self.grid.share(_Next.END)

        self.grid.share(computation)
        results = computation(self.vae, feed())
        try:
            yield results
        except (UserError, OSError):
            abandoned = True
            _finish(results)
            raise
        _finish(results)

    def follow(self) -> None:
        """On the other ranks: take part in each of the leader's streams, until it calls `dismiss`."""
        while (computation := self.grid.share(None)) is not None:
            # The model refuses on all ranks alike, and the leader reports it.
            with suppress(UserError):
                _finish(computation(self.vae, self._receive()))

    def dismiss(self) -> None:
        self.grid.share(None)

    def _receive(self) -> Iterator[Tensor]:
        while (following := self.grid.share(None)) is _Next.CHUNK:
            yield self._share(None)
        if following is _Next.ABORT:
            raise _AbortedError

    def _share(self, chunk: Tensor | None) -> Tensor:
        shared = self.grid.share_tensor(chunk, self.vae.device)
        assert shared is not None
        return shared


def _finish(results: Iterator[Tensor]) -> None:
    """Keep in step with the other ranks' collectives until the stream ends or is aborted."""
    with suppress(_AbortedError):
        for _ in results:
            pass
