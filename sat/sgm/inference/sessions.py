"""One video on its way through a network, fed by its caller. Streams are sessions too."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.calls import check_continues, check_layout
from sgm.inference.recovery import RecoveringStream
from sgm.inference.runner import Runner
from sgm.inference.streams import differentiable, join_in_time
from sgm.kernels.deferred import working_dtype
from sgm.layers.network import Network
from sgm.parallel.eager import eager
from sgm.parallel.windows import CLIP
from sgm.volumes.boxes import ceil_div


class Session:
    """Takes a video's chunks as they come, and returns all that they determine. Its model holds no state.

    Joined in time, its results equal one call on the whole video. Under a plan of several ranks, each makes
    the same calls. Leaving it as a context drops what `close` would have returned.

    Args:
        settings: Those of `Runner.open`.
        finish: Turns the network's output, which starts at the given frame, into the session's.
        channels: Of that, if not the network's.

    Attributes:
        around: Gives a context for each of its runs.

    Example:
        >>> z = torch.zeros(1, 4, 3, 2, 3)
        >>> with vae.decode_session() as session:
        ...     first = session.push(z[:, :, :1])
        ...     branch = session.fork()
        ...     rest = session.push(z[:, :, 1:])
        >>> first.shape[2], rest.shape[2], branch.push(z[:, :, 1:2]).shape[2]
        (1, 8, 4)
    """

    def __init__(
        self,
        runner: Runner,
        network: Network,
        settings: dict[str, Any],
        finish: Callable[[Tensor, int], Tensor] = lambda y, start: y,
        channels: int | None = None,
    ) -> None:
        self.settings = settings
        self.around: Callable[[], AbstractContextManager[object]] = nullcontext
        self._runner = runner
        self._network = network
        self._finish = finish
        self._channels = channels or network.out_channels
        self._stream: RecoveringStream | None = None
        self._waiting: Tensor | None = None  # input that does not yet end a norm window
        self._given = 0  # frames of output
        self._ended: str | None = None  # how
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._end("is closed")

    @property
    def position(self) -> int:
        """The latents that have gone into the network."""
        return 0 if self._stream is None else self._stream.opened.position

    @eager
    def push(self, chunk: Tensor, *, at_once: bool = False) -> Tensor:
        """Add the next frames, `[B, C, T, H, W]` with any `T`, and return what is now determined.

        That has no frames while a norm window or a latent is incomplete, or a decoder is looking ahead.

        Args:
            at_once: Under `plan.tiles`, do not wait until a tile is full in time. The tiles are then not
                those of the whole call.
        """
        with self._running():
            if self._runner.effective_plan.tiles and self._network.window != CLIP and not at_once:
                parts = list(self._whole_chunks(chunk))
                return join_in_time(parts) if parts else self._no_frames()
            return self._whole_windows(chunk)

    @eager
    def close(self, chunk: Tensor | None = None) -> Tensor:
        """End the video, after a last `chunk` if there is one, and return what was still held back."""
        with self._running():
            if chunk is not None:
                self._waiting = self._joined(chunk)
            if (rest := self._rest()) is None:
                y = None
            elif self._network.window == CLIP and rest.shape[2]:
                y = self._finished(self._runner(self._network, rest, **self.settings))
            else:
                y = self._feed(rest, last=True)
            result = self._no_frames() if y is None else y
            self._end("is closed")
            return result

    def fork(self) -> Self:
        """An independent session in the same state. They share the history until one of them moves on."""
        with self._lock:
            self._check_open()
            twin = copy.copy(self)
            if self._stream is not None:
                twin._stream = self._stream.fork()
            # Those that share a store take turns.
            if self._stream is None or not self._stream.opened.has_store:
                twin._lock = threading.RLock()
            return twin

    def stream(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the output for the rest of the video. It waits for the plan's whole chunks, which is faster.

        The stream takes the session's state, and so closes it.
        """
        with self._lock:
            twin = self.fork()
            self._end("has become a stream")
        return twin._streamed(chunks)

    def _streamed(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        for chunk in chunks:
            yield from self._in_steps(self._whole_chunks(chunk))
        yield from self._in_steps(self._last_chunks())

    def _in_steps(self, outputs: Iterator[Tensor]) -> Iterator[Tensor]:
        """Each of `outputs` as a run of its own, so that the caller's code runs with no lock held."""

        def step() -> Any:
            with self._lock, self.around():
                return next(outputs, None)

        yield from iter(step, None)

    def _whole_windows(self, chunk: Tensor) -> Tensor:
        """The output up to the last norm window that `chunk` completes."""
        waiting = self._joined(chunk)
        ready = self._determined_frames(waiting.shape[2])
        if ready:
            y = self._feed(waiting[:, :, :ready], last=False)
        else:
            self._runner.skip(self._network, f"a push that leaves {list(waiting.shape)} waiting")
            y = None
        self._waiting = waiting[:, :, ready:].clone()  # the caller may reuse its buffer
        return self._no_frames() if y is None else y

    def _whole_chunks(self, chunk: Tensor) -> Iterator[Tensor]:
        """The output for those of the plan's chunks that `chunk` completes."""
        self._waiting = self._joined(chunk)
        stream = self._opened(chunk)
        while (frames := stream.opened.next_frames) and self._waiting.shape[2] >= frames:
            yield from map(self._finished, stream.outputs(self._waiting[:, :, :frames], last=False))
            self._waiting = self._waiting[:, :, frames:]
        self._waiting = self._waiting.clone()

    def _last_chunks(self) -> Iterator[Tensor]:
        if (rest := self._rest()) is not None:
            yield from map(self._finished, self._opened(rest).outputs(rest, last=True))
        self._end("is closed")

    def _rest(self) -> Tensor | None:
        """The input that ends the video, which may have no frames. None if there is nothing left to run."""
        is_owed = self._stream is not None and self._stream.opened.owes_frames
        if self._waiting is None or not (is_owed or self._waiting.shape[2]):
            self._runner.skip(self._network, "the end of a stream")
            return None
        return differentiable(self._waiting)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._lock, self.around():
            with self._runner.shared_refusal(self._network):
                self._check_open()
            position = self.position
            stream = self._stream
            waiting = self._waiting
            try:
                yield
            except BaseException as error:
                is_midway = self._stream is not None and self._stream.is_midway
                if isinstance(error, UserError) and not is_midway and self.position == position:
                    self._stream = stream  # a refusal that came before any layer ran changes nothing
                    self._waiting = waiting
                else:
                    self._end("failed in the middle of a chunk")
                raise

    def _check_open(self) -> None:
        if self._ended:
            raise UserError(f"This session {self._ended}. Open a new one, or go on from an earlier fork.")

    def _end(self, how: str) -> None:
        self._ended = self._ended or how
        self._stream = self._waiting = None

    def _joined(self, chunk: Tensor) -> Tensor:
        """The input that is waiting, and then `chunk`."""
        with self._runner.shared_refusal(self._network):
            check_layout(self._network, chunk)
            if self._waiting is not None:
                check_continues(self._waiting.shape, chunk)
        if self._waiting is None or not self._waiting.shape[2]:
            return chunk
        return torch.cat([self._waiting.to(chunk.device), chunk], dim=2)

    def _determined_frames(self, waiting: int) -> int:
        """How many of the waiting frames end a norm window."""
        if self._network.tiles:
            return waiting  # its stream waits for whole clips itself
        scale = self._network.in_scale
        done = scale.frames(self.position)
        stop = scale.complete_latents(done + waiting)
        while stop > self.position and not self._network.window.starts_at(stop):
            stop -= 1
        return scale.frames(stop) - done

    def _opened(self, x: Tensor) -> RecoveringStream:
        self._stream = self._stream or self._runner.open(self._network, x, **self.settings)
        return self._stream

    def _feed(self, x: Tensor, last: bool) -> Tensor | None:
        """The output for `x`, unless it has no frames."""
        y = self._opened(x).feed(x, last, self.settings.get("options"))
        return self._finished(y) if y.shape[2] else None

    def _finished(self, y: Tensor) -> Tensor:
        start = self._given
        self._given += y.shape[2]
        return self._finish(y, start)

    def _no_frames(self) -> Tensor:
        network = self._network
        batch, _, _, *sides = (0,) * 5 if self._waiting is None else self._waiting.shape
        size = (ceil_div(side, network.in_scale.space) * network.out_scale.space for side in sides)
        like = next(network.parameters())
        with network.safe_autocast():
            dtype = working_dtype(like)
        return network.rounded(like.new_empty((batch, self._channels, 0, *size), dtype=dtype))
