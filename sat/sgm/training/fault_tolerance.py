"""Stopping and resuming a run: which config changes a resume allows, SIGTERM, and stalled ranks."""

import dataclasses
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from sgm.errors import UserError
from sgm.parallel.distributed import DistError, is_under_torchrun
from sgm.training.checkpoint import Checkpoint
from sgm.training.losses import AutoencoderLoss
from sgm.training.model import Autoencoder
from sgm.training.settings import BatchShape, DeepSpeedSettings, TrainArgs

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_ADVICE = (
    "a rank has stalled or died. Run the same command to resume, and raise args.timeout if a step or a save "
    "can take longer than that."
)


@dataclass
class Progress:
    """How far a run has come. Every checkpoint records it."""

    step: int = 0
    samples: int = 0  # clips taken so far; with the seed, it fixes the data order and all random state
    best_step: int | None = None
    best_psnr: float | None = None


def fixed_settings(
    model: Autoencoder, loss: AutoencoderLoss, args: TrainArgs, settings: DeepSpeedSettings
) -> dict[str, Any]:
    """The settings that decide which tensors a checkpoint holds, by config key. A resume must keep them."""
    fixed = {
        "model": model.architecture,
        "args.decoder_only": args.decoder_only,
        "deepspeed.optimizer.target": settings.optimizer["target"],
    }
    fixed |= {f"The shape of the loss's {name}": tensor.shape for name, tensor in loss.own_state().items()}
    if loss.adversarial is not None:
        key = "model.loss_config.params.adversarial_config.params.discriminator_config"
        fixed[key] = loss.adversarial.architecture
    return json.loads(json.dumps(fixed))  # as a checkpoint gives it back: lists for tuples


def check_unchanged(fixed: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Raise a `UserError` if `fixed` differs from the checkpoint's. Loss terms may be added or dropped."""
    saved = checkpoint.record()["fixed_settings"]
    changes = [line for key in fixed if key in saved for line in _differences(key, saved[key], fixed[key])]
    if changes:
        raise UserError(
            f"Cannot resume from {checkpoint.folder}, since the config changes the model:\n  "
            + "\n  ".join(changes)
            + "\nRestore these keys, or set args.save to a new folder."
        )


def warn_of_other_data(config: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Warn if `config` names other data than the checkpoint: a new run may have got an old run's folder."""
    before, now = _data_settings(checkpoint.record()["config"]), _data_settings(config)
    if changes := [line for key in now for line in _differences(key, before[key], now[key])]:
        logger.warning(
            "The run in %s goes on with other data: %s. To start a new run, set args.save to a new folder.",
            *(checkpoint.folder.parent, "; ".join(changes)),
        )


def _data_settings(config: dict[str, Any]) -> dict[str, Any]:
    sources = {f"args.{name}": config.get("args", {}).get(name) for name in ("train_data", "valid_data")}
    return sources | {"data": config.get("data")}


def batch_settings(settings: DeepSpeedSettings) -> list[int | None]:
    """The three keys that set the batch, as a checkpoint records them."""
    return [
        settings.train_batch_size,
        settings.train_micro_batch_size_per_gpu,
        settings.gradient_accumulation_steps,
    ]


def choose_batch(settings: DeepSpeedSettings, replicas: int, record: dict[str, Any] | None) -> BatchShape:
    """Divide a step's clips among `replicas`. `record` is that of the checkpoint to resume from, if any.

    A resumed run keeps its total batch size on another number of replicas, unless a batch key has changed.
    """
    if record and settings.train_batch_size is None and record["batch_settings"] == batch_settings(settings):
        settings = dataclasses.replace(
            settings,
            train_batch_size=record["batch_size"],
            train_micro_batch_size_per_gpu=settings.train_micro_batch_size_per_gpu or 1,
            gradient_accumulation_steps=1,
        )
    return settings.batch_shape(replicas)


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("target") != new.get("target"):
            yield from _differences(f"{key}.target", old.get("target"), new.get("target"))
        else:
            for name in old | new:
                yield from _differences(f"{key}.{name}", old.get(name), new.get(name))
    elif old != new:
        yield f"{key} was {old} and is now {new}"


class SigtermHandler:
    """Within this context SIGTERM only sets `received`, so that the loop can finish its step and save."""

    def __enter__(self) -> Self:
        self.received = False
        self._previous = signal.signal(signal.SIGTERM, self._set)
        return self

    def __exit__(self, *_: object) -> None:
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

    def __enter__(self) -> Self:
        self.heartbeat()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._finished.set()
        # gloo reports a peer that has gone as a plain RuntimeError.
        if isinstance(error, DistError) or (isinstance(error, RuntimeError) and "/gloo/" in str(error)):
            cause = str(error).partition("\n")[0]
            raise UserError(f"The ranks have lost their connection: {_ADVICE}\n{cause}") from error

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
