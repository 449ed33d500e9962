"""One replica's batches of a data set, decoded ahead in worker processes."""

import itertools
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from sgm.data.clips.dataset import MAX_ATTEMPTS, Bucket
from sgm.data.dataset import Sample, TrainingSet
from sgm.errors import Spelling, UserError, current_spelling, option, spelling_options

logger = logging.getLogger(__name__)


def load_batches(
    dataset: TrainingSet,
    start_sample: int,
    batch_size: int,
    replica: int = 0,
    replicas: int = 1,
    workers: int = 0,
    accumulation: int = 1,
    step_size: int | None = None,
) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Load one data-parallel replica's batches, without end.

    A step takes the next `batch_size * replicas * accumulation` samples, all of one shape, and is the
    same however that product is factored.

    Args:
        dataset: The clips to load.
        start_sample: The index of the first sample, which is the count of those already trained on.
        batch_size: The clips in a batch.
        replica, replicas: This replica's index, and the number of replicas.
        workers: The processes that decode ahead. With 0, this one decodes.
        accumulation: The batches that each replica takes in a step.
        step_size: The samples in a step, if fewer than that product. The step's last batches are then
            short, and one that would be empty repeats the step's first sample, for the caller to discount.

    Yields:
        Clips `[batch_size, C, T, H, W]` in [-1, 1], and their sample indices.
    """
    step_size = step_size or batch_size * replicas * accumulation
    loader = DataLoader(
        _Batches(
            dataset, start_sample, batch_size, replica, replicas, accumulation, step_size, current_spelling()
        ),
        batch_size=None,
        sampler=itertools.count(),
        num_workers=workers,
        worker_init_fn=_ignore_foreign_sigterm if hasattr(signal, "sigwaitinfo") else None,
        generator=torch.Generator(),  # leaves the global random state alone
    )
    failures = _FailureCount(len(dataset.paths), dataset.max_failure_share)
    for batch in loader:
        failures.add(batch)
        if batch.clips is None and batch.bucket and len(batch.failures) <= MAX_ATTEMPTS:
            raise UserError(
                f"Found no usable video that is long and large enough for the bucket {batch.bucket} "
                f"(frames x height x width). Remove it from {option('buckets')}, or add such videos."
            )
        if batch.clips is None:
            raise UserError(f"No file gives a clip. {failures.summary()}")
        yield batch.clips, batch.indices


def _ignore_foreign_sigterm(_worker: int) -> None:
    """Let only the trainer terminate this worker.

    torchrun and cluster schedulers signal every process of a job. A worker that died of it would raise an
    error in the trainer while that saves its last checkpoint.
    """
    trainer = os.getppid()

    def wait_for_trainer() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait_for_trainer, daemon=True).start()


@dataclass(frozen=True)
class _Batch:
    """A worker's result. Failures are values, since DataLoader would wrap an exception in a traceback."""

    clips: torch.Tensor | None
    indices: list[int]
    used: list[Path]
    failures: dict[Path, str]
    bucket: Bucket | None


@dataclass(frozen=True)
class _Batches(Dataset[_Batch]):
    dataset: TrainingSet
    start_sample: int
    batch_size: int
    replica: int
    replicas: int
    accumulation: int
    step_size: int
    spelling: Spelling  # a spawned worker does not inherit it

    def __getitem__(self, number: int) -> _Batch:
        steps, turn = divmod(number, self.accumulation)
        step = self.start_sample + steps * self.step_size
        image = self.dataset.is_image_step(step)
        bucket, draw = self._step_sampler(step)
        first = step + (turn * self.replicas + self.replica) * self.batch_size
        indices = list(range(first, min(first + self.batch_size, step + self.step_size))) or [step]
        clips: list[torch.Tensor] = []
        used: list[Path] = []
        failures: dict[Path, str] = {}
        for index in indices:
            with spelling_options(self.spelling):
                sample = draw(index, image)
            failures |= sample.failures
            if sample.clip is None or sample.path is None:
                return _Batch(None, indices, used, failures, bucket)
            clips.append(sample.clip)
            used.append(sample.path)
        return _Batch(torch.stack(clips), indices, used, failures, bucket)

    def _step_sampler(self, step: int) -> tuple[Bucket | None, Callable[[int, bool], Sample]]:
        """The step's bucket, and what draws its samples. A user's data set need not know of buckets."""
        dataset: Any = self.dataset
        if hasattr(dataset, "step_bucket") and (bucket := dataset.step_bucket(step)):
            return bucket, lambda index, image: dataset.sample(index, image, bucket)
        return None, dataset.sample


class _FailureCount:
    """Logs each unusable file once, and stops the run when there are too many."""

    def __init__(self, files: int, max_share: float) -> None:
        self._max_share = max_share
        self._min_tried = min(files, MAX_ATTEMPTS)  # so that a few early failures do not stop the run
        self._tried: set[Path] = set()
        self._reasons: dict[Path, str] = {}

    def add(self, batch: _Batch) -> None:
        self._tried.update(batch.used, batch.failures)
        for path, reason in batch.failures.items():
            if path not in self._reasons:
                self._reasons[path] = reason
                logger.warning("Skipping a file (%d so far): %s", len(self._reasons), reason)
        if len(self._reasons) > self._max_share * max(len(self._tried), self._min_tried):
            raise UserError(
                f"More than {self._max_share:.0%} of the data is unusable. {self.summary()} "
                f"Fix or remove those files, or raise {option('max_failure_share')}."
            )

    def summary(self) -> str:
        first = next(iter(self._reasons.values()))
        return f"{len(self._reasons)} of the {len(self._tried)} files tried have failed. The first: {first}"
