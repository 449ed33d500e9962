"""Reading off the caller's thread, so that it can run ahead, and a file that hangs can be given up."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Worker:
    """Runs calls in the background, in order, and waits `timeout` seconds for each, or without end if None.

    A blocked read cannot be stopped. Its thread lives on, and unlike an executor's, lets the process exit.
    """

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._last: threading.Thread | None = None
        self._is_stopped = False
        self._hangs = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Start `work` once the earlier calls have ended."""
        outcome: Future[T] = Future()
        previous = self._last

        def run() -> None:
            if previous:
                previous.join()
            if self._is_stopped:
                outcome.cancel()
                return
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, name="video-reader", daemon=self.timeout is not None)
        thread.start()
        self._last = thread
        return outcome

    def result(self, outcome: Future[T]) -> T:
        """Return what a submitted call returns, or raise `TimeoutError`."""
        try:
            return outcome.result(self.timeout)
        except TimeoutError:
            self._hangs = True
            raise

    def run(self, work: Callable[[], T]) -> T:
        """Return `work()`, or raise `TimeoutError`."""
        return self.result(self.submit(work))

    def stop(self) -> bool:
        """Cancel the calls that have not begun, and wait for the one that has. Return whether it ended."""
        self._is_stopped = True
        if self._last and not self._hangs:
            self._last.join(self.timeout)
        return not (self._last and self._last.is_alive())
