"""Stop a job in good order: on SIGTERM, and when a rank stalls or dies."""

import logging
import os
import signal
import threading
import time
from typing import Self

from sgm.errors import UserError
from sgm.parallel.distributed import DistError, is_under_torchrun, world_size

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_ADVICE = (
    "a rank has stalled or died. Run the same command to resume, and raise args.timeout if a step or a save "
    "can take longer than that."
)


class SigtermHandler:
    """Within this context SIGTERM only sets `received`, so that the loop can finish its step and save.

    Only the main thread gets signals. In any other this does nothing.
    """

    def __enter__(self) -> Self:
        self.received = False
        self._is_main = threading.current_thread() is threading.main_thread()
        if self._is_main:
            self._previous = signal.signal(signal.SIGTERM, self._set)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_main:
            signal.signal(signal.SIGTERM, self._previous)

    def _set(self, *_: object) -> None:
        self.received = True


class Watchdog:
    """A context that ends this process after `timeout` seconds without a `heartbeat`, or if torchrun dies.

    A process group's timeout does not catch a rank that hangs outside a collective. And a rank whose launcher
    was killed would keep training unnoticed, with the run's folder locked.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._launcher = os.getppid() if is_under_torchrun() else None
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        self.heartbeat()
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._finished.set()
        self._thread.join()
        if isinstance(error, DistError):
            cause = str(error).partition("\n")[0]
            raise UserError(f"The ranks have lost their connection: {_ADVICE}\n{cause}") from error
        if type(error) is RuntimeError and world_size() > 1:  # gloo's errors have no class of their own
            error.add_note(f"If this is a lost connection or a timeout, {_ADVICE}")

    def heartbeat(self) -> None:
        """Report progress, which restarts the timeout."""
        self._last_beat = time.monotonic()

    def _watch(self) -> None:
        while not self._finished.wait(_POLL_SECONDS):
            if self._launcher not in (None, os.getppid()):
                os._exit(1)
            if time.monotonic() - self._last_beat > self._timeout:
                logger.error("No progress for %g seconds: %s", self._timeout, _ADVICE)
                os._exit(1)  # the main thread is stuck where no exception can reach it
