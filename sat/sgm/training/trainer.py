"""The training loop: steps, validation and checkpoints."""

import dataclasses
import logging
import math
import reprlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from functools import partial
from itertools import repeat
from typing import Any, NoReturn

import torch

from sgm.data import load_batches
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.io.pinned import keeping_pinned
from sgm.io.transfers import upload
from sgm.io.write_queue import WriteQueue
from sgm.parallel.distributed import any_rank, is_first_rank, on_first_rank
from sgm.runs.args import TrainArgs
from sgm.runs.checkpoint import Checkpoint
from sgm.training.checkpoint_manager import CheckpointManager
from sgm.training.differences import setting
from sgm.training.experiment import Change, StartingWeights
from sgm.training.fault_tolerance import SigtermHandler, Watchdog
from sgm.training.loggers import Logger, TensorBoardLogger, WandbLogger
from sgm.training.losses import AutoencoderLoss
from sgm.training.monitoring import MetricsProcessor
from sgm.training.places import without_paths
from sgm.training.progress import Progress, read_progress
from sgm.training.resuming import batch_settings, choose_batch, fixed_settings
from sgm.training.run_data import DataRecord, RunData
from sgm.training.scale import ScalePolicy
from sgm.training.settings import DeepSpeedSettings
from sgm.training.state import MicroBatch, TrainState
from sgm.training.teacher import Lesson, Rounds
from sgm.training.validation import MAX_MAGNITUDE, ValidationResult, measure_latents, validate

logger = logging.getLogger(__name__)


class Trainer:
    """Trains a model: steps, with logs, validations and checkpoints at the intervals that `args` sets.

    Every rank makes one, after the process group has started.

    Args:
        model: The autoencoder, on its device and with its plan.
        loss: The loss, which holds the discriminator if there is one.
        data: The clips to train on and to score. None only if `args.train_iters` is 0.
        args: The `args` section.
        deepspeed: The `deepspeed` section.
        checkpoints: The run's folder, which rank 0 has claimed.
        resume: The checkpoint to continue from, or None for a new run.
        config: The merged config. Each checkpoint records it, without its paths.
        start: The weights that the run started from.
        change: How this job differs from the one that wrote `resume`.
        teacher: A model with the same encoder, whose pictures the model learns to match.
    """

    def __init__(
        self,
        model: Autoencoder,
        loss: AutoencoderLoss,
        *,
        data: RunData | None,
        args: TrainArgs,
        deepspeed: DeepSpeedSettings,
        checkpoints: CheckpointManager,
        resume: Checkpoint | None,
        config: dict[str, Any],
        start: StartingWeights,
        change: Change,
        teacher: Autoencoder | None = None,
    ) -> None:
        self._model = model
        self._loss = loss
        self._data = data
        self._start = start
        self._args = args
        self._deepspeed = deepspeed
        self._config = config
        self._checkpoints = checkpoints
        self._writer = WriteQueue("checkpoint")
        self._fixed_settings = fixed_settings(model, loss, args, deepspeed, teacher)
        record = resume.record() if resume else None
        self._batch = choose_batch(deepspeed, model.grid.replicas, record)
        self._state = TrainState(model, loss, args, deepspeed, self._batch, resume, teacher)
        self._scale = ScalePolicy(
            model,
            is_asked=args.refit_scale,
            is_stated=setting(config, "model.scale_factor") is not None,
            is_random=start.weights is None and teacher is None,
            trains_latents=self._state.trained.changes_latents and args.train_iters > 0,
        )
        self._progress = Progress()
        if resume:
            self._progress = on_first_rank(partial(self._resumed_progress, resume, change))
        self._is_resumed = resume is not None
        self._watchdog = Watchdog(args.timeout)
        self._metrics: MetricsProcessor | None = None
        self._frames = 0
        self._bad_in_a_row = 0
        # The steps of the checkpoints that no good step has followed yet. Their weights may have diverged.
        self._unverified: list[int] = []
        if resume and on_first_rank(checkpoints.last_good) != self._progress.step:
            self._unverified.append(self._progress.step)

    def train(self) -> Progress:
        """Train until step `args.train_iters` or until SIGTERM, and save a checkpoint either way.

        Returns:
            How far the run has come. After SIGTERM that is short of the last step.

        Raises:
            UserError: The run diverged, a rank was lost, or the run's folder could not be written.
        """
        args = self._args
        progress = self._progress
        on_first_rank(lambda: self._checkpoints.check_free(self._may_save))
        self._log_start()
        on_first_rank(self._start_metrics)
        with (
            closing(self._metrics) if self._metrics else nullcontext(),  # an upload may outlast the timeout
            keeping_pinned(),
            self._watchdog,
            SigtermHandler() as sigterm,
            self._writer,
            closing(self._micro_batches()) as batches,
        ):
            if self._is_resumed:
                # A job may have been killed just after a save.
                on_first_rank(partial(self._checkpoints.publish, progress.step, progress.best_step))
            else:
                validation = self._validate() if self._data else None
                if args.train_iters == 0:
                    self._finish(validation)
            while progress.step < args.train_iters:
                self._step(batches)
                is_last = progress.step == args.train_iters
                if is_last or _is_due(progress.step, args.log_interval):
                    self._log_steps()
                if not is_last and any_rank(sigterm.received or self._writer.has_failed):
                    self._save()  # at once: the kill may be seconds away. It raises the writer's error.
                    self._wait_for_writes()
                    logger.info(
                        "Stopped by SIGTERM and saved step %d. Run the same command to resume.", progress.step
                    )
                    return progress
                if is_last:
                    self._finish(self._validate())
                elif not self._unverified:  # otherwise every step since the last checkpoint was bad
                    self._validate_and_save()
        return progress

    def close(self) -> None:
        """Free the memory that training held."""
        self._state.close()

    @property
    def _opened_data(self) -> RunData:
        assert self._data is not None
        return self._data

    def _resumed_progress(self, resume: Checkpoint, change: Change) -> Progress:
        progress = read_progress(resume)
        best = progress.best_step
        if best is not None and not self._checkpoints.checkpoint(best).has_record():
            progress.forget_best()  # deleted since, or damaged
        if change.training:
            progress.keep(progress.step)
            progress.keep(progress.best_step)
        if change.validation and progress.best_step is not None:
            logger.info("Other clips are scored, so `best` starts again. Step %d is kept.", best)
            progress.keep(best)
            progress.forget_best()
        return progress

    def _start_metrics(self) -> None:
        args = self._args
        run = self._checkpoints.path
        step = self._progress.step
        loggers: list[Logger] = [TensorBoardLogger(run / "tensorboard", first_step=step + 1 if step else 0)]
        if args.wandb:
            loggers.append(WandbLogger(run, args.experiment_name, self._config))
        self._metrics = MetricsProcessor(run, step, args.train_iters, self._model.device, loggers)

    def _log_steps(self) -> None:
        totals = self._state.codes.collect()
        if self._metrics:
            self._metrics.log_steps(self._progress.step, totals)

    def _log_start(self) -> None:
        batch = self._batch
        model = self._model
        if self._is_resumed:
            logger.info("Resuming from step %d", self._progress.step)
        logger.info(
            "Training %.2f M parameters on %s. Replicas: %d, shards: %d, batch: %d, accumulation: %d.",
            sum(p.numel() for _, p in model.named_parameters() if p.requires_grad) / 1e6,
            model.device.type,
            batch.replicas,
            model.grid.size,
            batch.total,
            batch.accumulation,
        )
        if batch.spare:
            logger.info(
                "Some replicas wait for the others. deepspeed.train_batch_size=%d would take no longer.",
                batch.total + batch.spare,
            )
        if own := [name for name, tensor in self._loss.own_state().items() if tensor.requires_grad]:
            logger.info("The loss's parameters learn too: %s.", reprlib.repr(own))

    def _step(self, batches: Iterator[MicroBatch | Lesson]) -> None:
        progress = self._progress
        metrics, finite = self._state.step(batches, progress.step)
        progress.step += 1
        progress.samples += self._batch.total
        if self._metrics:
            self._metrics.add_step(metrics if finite else {}, self._frames)

        if finite and metrics["magnitude"] <= MAX_MAGNITUDE:
            self._bad_in_a_row = 0
            self._mark_good()
            return
        self._bad_in_a_row += 1
        not_finite = ", ".join(name for name, value in metrics.items() if not math.isfinite(value))
        symptom = (
            f"out of range (pixels of {metrics['magnitude']:.3g})" if finite else f"not finite ({not_finite})"
        )
        if self._bad_in_a_row >= self._args.max_skipped_steps:
            self._stop_diverged(f"{self._bad_in_a_row} steps in a row were {symptom}")
        logger.warning("%s step %d, which is %s.", "Taking" if finite else "Skipping", progress.step, symptom)

    def _validate_and_save(self) -> None:
        progress = self._progress
        should_save = _is_due(progress.step, self._args.save_interval)
        if _is_due(progress.step, self._args.eval_interval):
            self._validate()
            should_save |= progress.best_step == progress.step
        elif should_save and self._scale.is_fitted:
            with self._state.evaluating():
                latents = measure_latents(self._model, self._valid_clips(), self._state.precision)
            self._scale.observe(latents)
        if should_save:
            self._save()

    def _finish(self, validation: ValidationResult | None) -> None:
        """Save the last checkpoint. No step follows it, so its validation decides whether it is good."""
        self._progress.keep(self._progress.step)
        self._save()
        if validation and validation.has_diverged:
            self._stop_diverged("The model's reconstructions are not finite or out of range")
        self._mark_good()
        self._wait_for_writes()

    def _mark_good(self) -> None:
        if self._unverified:
            kept = {self._progress.best_step, *self._progress.kept_steps}
            newest = self._args.keep_checkpoints
            self._write(partial(self._checkpoints.mark_good, self._unverified[-1], newest, kept))
            self._unverified.clear()

    def _stop_diverged(self, symptom: str) -> NoReturn:
        message = f"{symptom}, so training stopped at step {self._progress.step}."
        self._wait_for_writes()
        if self._unverified:
            on_first_rank(lambda: self._checkpoints.roll_back(self._unverified[0]))
            message += f" The checkpoints from step {self._unverified[0]} on are set aside as N.diverged-*."
        raise UserError(
            f"{message} Lower deepspeed.optimizer.params.lr and run again, to resume from the last good "
            "checkpoint if there is one."
        )

    def _validate(self) -> ValidationResult:
        progress = self._progress
        state = self._state
        distance = getattr(self._loss.perceptual, "distance", None)
        with self._state.evaluating():
            validation = validate(self._model, self._valid_clips(), state.precision, distance, state.teacher)
        if self._metrics:
            self._metrics.log_validation(validation, progress.step, self._opened_data.is_validation)
        self._scale.observe(validation.latents)
        psnr = validation.scores["psnr"]
        is_candidate = progress.step > 0 and math.isfinite(psnr) and not validation.has_diverged
        if is_candidate and (progress.best_psnr is None or psnr > progress.best_psnr):
            progress.best_step = progress.step
            progress.best_psnr = psnr
        return validation

    def _save(self) -> None:
        """Copy the state to host memory, and leave the writing to the background."""
        step = self._progress.step
        self._wait_for_writes()  # so that only one copy is ever held
        on_first_rank(lambda: self._checkpoints.check_free(lambda other: other == step))
        self._watchdog.heartbeat()
        record, *tensors = self._state.snapshot()
        record |= {
            "progress": dataclasses.asdict(self._progress),
            "batch_size": self._batch.total,
            "batch_settings": batch_settings(self._deepspeed),
            "fixed_settings": self._fixed_settings,
            "config": self._config,
            "origin": dataclasses.asdict(self._start),
            "data": dataclasses.asdict(self._data.record if self._data else DataRecord.of(self._args)),
        }
        self._write(partial(self._checkpoints.checkpoint(step).write, without_paths(record), *tensors))
        self._write(partial(self._checkpoints.publish, step, self._progress.best_step))
        self._unverified.append(step)
        self._watchdog.heartbeat()

    def _write(self, job: Callable[[], None]) -> None:
        if is_first_rank():
            self._writer.submit(job)

    def _wait_for_writes(self) -> None:
        self._watchdog.heartbeat()
        on_first_rank(self._writer.wait)

    def _micro_batches(self) -> Generator[MicroBatch | Lesson, None, None]:
        """This replica's micro-batches, without end. Closing the generator stops the loader's workers."""
        if self._state.teacher is None:
            yield from self._train_batches(self._progress.samples)
            return
        rounds = Rounds(self._args, self._batch.total, self._progress.samples)
        with closing(self._train_batches(rounds.first_sample)) as batches:
            taught = map(self._state.teach, batches)
            for lesson in rounds.lessons(taught, self._batch.accumulation, self._model.device):
                self._watchdog.heartbeat()
                self._frames = self._batch.total * lesson.pictures.shape[2]  # not those last read
                yield lesson

    def _train_batches(self, first_sample: int) -> Generator[MicroBatch, None, None]:
        """This replica's clips, from that sample of the data set on.

        Only the replica's first rank reads videos, so that all its ranks agree on what replaces a broken one.
        """
        grid = self._model.grid
        device = self._model.device
        shape = self._batch
        batches: Iterator[tuple[torch.Tensor | None, Sequence[int]]] = repeat((None, []))
        if grid.rank == 0:
            batches = load_batches(
                self._opened_data.train,
                start_sample=first_sample,
                batch_size=shape.micro,
                replica=grid.replica,
                replicas=grid.replicas,
                workers=self._args.num_workers,
                accumulation=shape.accumulation,
                step_size=shape.total,
            )
        for own_clips, samples in batches:
            if own_clips is not None:
                own_clips = upload(own_clips, grid.wire(device))  # a plain copy would wait for the GPU
            clips = grid.share_tensor(own_clips, device)
            assert clips is not None
            self._watchdog.heartbeat()
            self._frames = shape.total * clips.shape[2]  # a step's clips have one shape
            yield clips, grid.share(samples)

    def _valid_clips(self) -> Iterator[torch.Tensor]:
        """This replica's share of the validation clips, each `[1, C, T, H, W]`."""
        grid = self._model.grid
        clips: Iterator[torch.Tensor] = iter(())
        if grid.rank == 0:
            clips = iter(
                self._opened_data.valid.validation_clips(self._args.eval_iters, grid.replica, grid.replicas)
            )
        while (clip := grid.share_tensor(next(clips, None), self._model.device)) is not None:
            self._watchdog.heartbeat()
            yield clip[None]

    def _may_save(self, step: int) -> bool:
        args = self._args
        is_due = _is_due(step, args.save_interval) or _is_due(step, args.eval_interval)
        return self._progress.step < step <= args.train_iters and (is_due or step == args.train_iters)


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
