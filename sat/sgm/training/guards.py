"""What ends a job from outside its loop: a request to stop, or a lack of progress."""

import logging
import os
import signal
import threading
import time
from typing import Self

from sgm.errors import UserError
from sgm.parallel.distributed import DistError, is_under_torchrun

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_ADVICE = (
    "a rank has stalled or died. Run the same command to resume, and raise args.timeout if a step or a save "
    "can take longer than that."
)


class StopRequest:
    """Turns SIGTERM into a flag, so that the loop can finish its step and save."""

    def __enter__(self) -> Self:
        self.is_set = False
        self._previous = signal.signal(signal.SIGTERM, self._set)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._previous)

    def _set(self, *_: object) -> None:
        self.is_set = True


class Watchdog:
    """Ends this process if `beat` is not called for `timeout` seconds, or if its torchrun has gone.

    A process group's timeout misses a rank that hangs outside a collective. A rank whose launcher was killed
    would train on unseen, and hold the run's folder.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._launcher = os.getppid() if is_under_torchrun() else None
        self._finished = threading.Event()

    def __enter__(self) -> Self:
        self.beat()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._finished.set()
        # gloo reports a peer that has gone as a plain RuntimeError.
        if isinstance(error, DistError) or (isinstance(error, RuntimeError) and "/gloo/" in str(error)):
            cause = str(error).partition("\n")[0]
            raise UserError(f"The ranks have lost touch: {_ADVICE}\n{cause}") from error

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    def _watch(self) -> None:
        while not self._finished.wait(_POLL_SECONDS):
            if self._launcher not in (None, os.getppid()):
                os._exit(1)
            if time.monotonic() - self._last_beat > self._timeout:
                logger.error("No progress for %g seconds: %s", self._timeout, _ADVICE)
                os._exit(1)  # the main thread is stuck where no exception can reach it
