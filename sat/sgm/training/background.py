"""Run writes in order on another thread, so that training need not wait for the disk."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


class BackgroundWriter:
    """A queue of jobs. Once one fails, the rest are dropped: each may rely on those before it.

    Leaving the context waits for the queue to empty.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpoint")
        self._last: Future[None] | None = None
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise. It does not block."""
        return self._error is not None

    def submit(self, job: Callable[[], None]) -> None:
        """Run `job` after the earlier ones. Nothing that it reads may change meanwhile."""
        self._last = self._executor.submit(self._run, job)

    def wait(self) -> None:
        """Block until the queue is empty, and raise the error of the job that failed, if one did."""
        if self._last is not None:
            self._last.result()
        if self._error is not None:
            raise self._error

    def _run(self, job: Callable[[], None]) -> None:
        if self._error is None:
            try:
                job()
            except BaseException as error:
                self._error = error
