"""Writes that run in order on another thread, so that the model need not wait for the disk."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


class WriteQueue:
    """A queue of writes. Once one fails, the rest are dropped: each may rely on those before it.

    Leaving the context finishes what is queued, so that an interrupted job keeps all that it has computed.
    Unless an error is already on its way, that raises the error of a write.

    Args:
        name: The thread's.
        limit: How many writes may be pending before `submit` waits. It bounds the memory that they hold.

    Example:
        >>> with WriteQueue("notes") as queue:
        ...     queue.submit(lambda: print("written"))
        written
    """

    def __init__(self, name: str, limit: int | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._limit = limit
        self._pending: deque[Future[None]] = deque()
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close()
        if kind is None:
            self.wait()

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise. It does not block."""
        return self._error is not None

    def submit(self, write: Callable[[], None]) -> None:
        """Run `write` after the earlier ones. Nothing that it reads may change meanwhile.

        With a `limit`, this raises the error of an earlier write, as `wait` does.
        """
        self._pending.append(self._thread.submit(self._run, write))
        if self._limit is not None:
            self.wait(leave=self._limit)

    def wait(self, leave: int = 0) -> None:
        """Block until at most `leave` writes are pending, and raise the error of one that has failed."""
        while len(self._pending) > leave:
            self._pending.popleft().result()
        if self._error is not None:
            raise self._error

    def close(self, *, cancel: bool = False) -> None:
        """End the thread, after the pending writes or, with `cancel`, after the one that is running."""
        self._thread.shutdown(cancel_futures=cancel)

    def _run(self, write: Callable[[], None]) -> None:
        if self._error is None:
            try:
                write()
            except BaseException as error:
                self._error = error
