"""Stopping and resuming a run: which config changes a resume allows, SIGTERM, and stalled ranks."""

import dataclasses
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.io.digests import weights_digest
from sgm.parallel.distributed import DistError, is_under_torchrun
from sgm.runs.args import TrainArgs
from sgm.runs.checkpoint import Checkpoint, under
from sgm.runs.folder import list_checkpoints
from sgm.training.losses import AutoencoderLoss
from sgm.training.parts import discriminator_settings
from sgm.training.places import without_paths
from sgm.training.settings import BatchShape, DeepSpeedSettings

logger = logging.getLogger(__name__)

_DISCRIMINATOR_KEY = "model.loss_config.params.adversarial_config.params.discriminator_config"
_OPTIMIZER_KEY = "The discriminator's optimizer"
_TEACHER_KEY = "The checksum of args.teacher"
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
    kept_steps: list[int] = dataclasses.field(default_factory=list)  # checkpoints that are never deleted

    def keep(self, step: int | None) -> None:
        """Exempt the checkpoint of `step` from `args.keep_checkpoints`, for good."""
        if step is not None and step not in self.kept_steps:
            self.kept_steps.append(step)

    def forget_best(self) -> None:
        """Let the next validation be the best, whatever its score."""
        self.best_step = None
        self.best_psnr = None


def read_progress(checkpoint: Checkpoint) -> Progress:
    """The progress that `checkpoint` records."""
    saved = checkpoint.record()["progress"]
    progress = Progress(**saved)
    if "kept_steps" not in saved:  # earlier releases did not note where a job had finished
        for each in list_checkpoints(checkpoint.folder.parent):
            if each.has_record() and _ended_its_job(each.record()):
                progress.keep(int(each.folder.name))
    return progress


def _ended_its_job(record: dict[str, Any]) -> bool:
    last = record["config"].get("args", {}).get("train_iters")
    return record["progress"]["step"] >= float(TrainArgs.train_iters if last is None else last)


def fixed_settings(
    model: Autoencoder,
    loss: AutoencoderLoss,
    args: TrainArgs,
    settings: DeepSpeedSettings,
    teacher: Autoencoder | None = None,
) -> dict[str, Any]:
    """The settings that decide which tensors a checkpoint holds, by config key. A resume must keep them."""
    fixed = {
        "model": model.architecture,
        "args.decoder_only": args.decoder_only,
        _TEACHER_KEY: None if teacher is None else weights_digest(teacher.state_dict()),
        "deepspeed.optimizer.target": settings.optimizer["target"],
    }
    fixed |= {f"The shape of the loss's {name}": tensor.shape for name, tensor in loss.own_state().items()}
    if loss.adversarial is not None:
        fixed[_DISCRIMINATOR_KEY] = loss.adversarial.architecture
        fixed[_OPTIMIZER_KEY] = discriminator_settings(loss, settings).optimizer["target"]
    return without_paths(fixed)  # as a checkpoint gives it back, also with lists for tuples


def check_unchanged(fixed: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Raise a `UserError` if `fixed` differs from the checkpoint's. Loss terms may be added or dropped."""
    saved = without_paths(checkpoint.record()["fixed_settings"])
    # Release 0.1.0 had no teacher, and one optimizer class for both networks.
    saved.setdefault(_TEACHER_KEY, None)
    if _DISCRIMINATOR_KEY in saved:
        saved.setdefault(_OPTIMIZER_KEY, saved["deepspeed.optimizer.target"])
    shared = [key for key in fixed if key in saved]
    refuse_changes([line for key in shared for line in differences(key, saved[key], fixed[key])], checkpoint)


def refuse_changes(changes: list[str], checkpoint: Checkpoint) -> None:
    """Raise a `UserError` with these `differences` from the checkpoint's model, if there are any."""
    if changes:
        raise UserError(
            f"Cannot resume from {checkpoint.folder}, since the config changes the model:\n  "
            + "\n  ".join(changes)
            + "\nRestore these keys, or set args.save to a new folder."
        )


def load_discriminator(loss: AutoencoderLoss, checkpoint: Checkpoint) -> None:
    """Give `loss` the discriminator and the LeCam means of another run's `checkpoint`, but no optimizer."""
    saved = without_paths(checkpoint.record()["fixed_settings"].get(_DISCRIMINATOR_KEY))
    if loss.adversarial is None or saved is None:
        lacking = checkpoint.folder if loss.adversarial else "this run's loss"
        raise UserError(
            f"args.load_discriminator is true, but {lacking} has no discriminator. Set it to false."
        )
    ours = without_paths(loss.adversarial.architecture)
    if changes := list(differences(_DISCRIMINATOR_KEY, saved, ours)):
        raise UserError(
            f"Cannot load the discriminator of {checkpoint.folder}, since the config changes it:\n  "
            + "\n  ".join(changes)
            + "\nRestore these keys, or set args.load_discriminator to false."
        )
    loss.adversarial.load_state_dict(under("adversarial", checkpoint.training_state()))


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
    if record is None or record["batch_settings"] != batch_settings(settings):
        return settings.batch_shape(replicas)
    if settings.train_batch_size is None:
        micro = settings.train_micro_batch_size_per_gpu or 1
        settings = dataclasses.replace(
            settings, train_micro_batch_size_per_gpu=micro, gradient_accumulation_steps=1
        )
    return dataclasses.replace(settings, train_batch_size=record["batch_size"]).batch_shape(replicas)


def differences(key: str, old: Any, new: Any) -> Iterator[str]:
    """A line for each value under the config's `key` that has changed."""
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("target") != new.get("target"):
            yield from differences(f"{key}.target", old.get("target"), new.get("target"))
        else:
            for name in old | new:
                yield from differences(f"{key}.{name}", old.get(name), new.get(name))
    elif old != new and (old, new) not in ((None, {}), ({}, None)):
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
