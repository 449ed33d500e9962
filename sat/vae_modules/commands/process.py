"""How a command starts, logs and ends. Each message appears once a machine, however many ranks have it."""

import hashlib
import logging
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

import torch
from tqdm import tqdm

from sgm.errors import UserError
from sgm.parallel import distributed
from sgm.parallel.distributed import DistError
from vae_modules.commands.environment import adopt_launcher, thread_count

_STORE_TIMEOUT = timedelta(seconds=10)
_FAILURE = "failure"


def run_command(command: Callable[[], object]) -> None:
    """Run `command` as this process's program. A user's mistake or Ctrl-C ends it in a few lines."""
    console = Console()
    console.start_logging()
    try:
        _prepare_process()
        command()
    except KeyboardInterrupt:
        _stop(console, "Interrupted.", 128 + signal.SIGINT)
    except UserError as error:
        _stop(console, f"Error: {error}", 1)
    except torch.OutOfMemoryError:
        fix = "Set plan.memory when sampling; use smaller clips or more ranks when training."
        _stop(console, f"Error: The device ran out of memory. {fix}", 1)
    except Exception:
        # A rank that stops breaks its peers' collectives. They report its cause, not that symptom.
        if cause := console.failure_elsewhere():
            _stop(console, cause, 1)
        raise
    distributed.stop_distributed()


def _prepare_process() -> None:
    adopt_launcher()
    if threads := thread_count():
        torch.set_num_threads(threads)
    if not distributed.is_under_torchrun() and os.environ.get("WORLD_SIZE", "1") == "1":
        # Exit by an exception, so that half-written outputs are removed. With several ranks the default
        # action stays, since a Python handler cannot run during a collective.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _stop(console: "Console", message: str, status: int) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    console.report_failure(message)
    if distributed.is_initialized():
        # An orderly exit tears the process group down, which can wait for peers that will never come.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


class Console(logging.Handler):
    """Prints the log and the reason for stopping.

    Ranks agree on who prints through torchrun's key-value store. Unlike a collective, that needs no process
    group and no other rank to take part, so it works when only one of them has something to say.
    """

    def __init__(self) -> None:
        super().__init__()
        self._store = distributed.torchrun_store(_STORE_TIMEOUT)
        self._process = os.getpid()
        self._machine = os.environ.get("GROUP_RANK", "0")
        self._warnings: Counter[str] = Counter()

    def start_logging(self) -> None:
        """Show rank 0's notices and every rank's warnings."""
        for package in ("sgm", "vae_modules"):
            logger = logging.getLogger(package)
            logger.setLevel(logging.INFO)
            logger.handlers = [self]
            logger.propagate = False  # Some libraries add a handler to the root logger on import.

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        if record.levelno < logging.WARNING:
            if os.environ.get("RANK", "0") == "0":
                _print(message)
            return
        digest = hashlib.sha256(message.encode(errors="replace")).hexdigest()
        self._warnings[digest] += 1
        if self._is_first_with(f"{digest}/{self._warnings[digest]}"):
            _print(f"Warning: {message}")

    def report_failure(self, message: str) -> None:
        """Print why the job stops, unless another rank on this machine does."""
        prints = self._is_first_with(_FAILURE)
        if prints:
            _print(message)
        if self._store is None:
            return
        printed = f"{self._machine}/printed"
        with suppress(DistError):
            if prints:
                self._store.set(_FAILURE, message.encode(errors="replace").decode())
                self._store.set(printed, "")
            # torchrun kills the other ranks when one exits, so none may leave before the message is out.
            self._store.wait([printed], _STORE_TIMEOUT)

    def failure_elsewhere(self) -> str | None:
        """What another rank gave as its reason for stopping, if one has."""
        if self._store is None:
            return None
        try:
            return self._store.get(_FAILURE).decode() if self._store.check([_FAILURE]) else None
        except DistError:
            return "Error: The job has ended on the first machine. See its output for the cause."

    def _is_first_with(self, key: str) -> bool:
        # A forked loader worker must not talk over its parent's connection.
        if self._store is not None and os.getpid() == self._process:
            with suppress(DistError):
                return self._store.add(f"{self._machine}/{key}", 1) == 1
        return True


def _print(message: str) -> None:
    tqdm.write(message, file=sys.stderr)  # Above any progress bar.
    sys.stderr.flush()
