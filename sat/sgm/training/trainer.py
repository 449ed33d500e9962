"""The training loop: steps, validation and checkpoints."""

import dataclasses
import logging
import math
import reprlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from typing import Any, NoReturn

import torch

from sgm.data import ClipDataset
from sgm.errors import UserError
from sgm.metrics import LatentMeter
from sgm.parallel.distributed import any_rank, is_first_rank, on_first_rank
from sgm.training.checkpoint import Checkpoint, CheckpointManager
from sgm.training.fault_tolerance import Progress, batch_settings, choose_batch, fixed_settings
from sgm.training.feed import Batch, train_batches, validation_clips
from sgm.training.guards import StopRequest, Watchdog
from sgm.training.learner import Learner
from sgm.training.losses import AutoencoderLoss
from sgm.training.protocol import Autoencoder
from sgm.training.report import Report
from sgm.training.settings import DeepSpeedSettings, TrainArgs
from sgm.training.validation import MAX_MAGNITUDE, Validation, measure_latents, validate

logger = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        model: Autoencoder,
        loss: AutoencoderLoss,
        train_data: ClipDataset,
        valid_data: ClipDataset,
        args: TrainArgs,
        deepspeed: DeepSpeedSettings,
        checkpoints: CheckpointManager,
        resume: Checkpoint | None,
        config: dict[str, Any],
        fit_latent_scale: Callable[[LatentMeter], None] | None,
    ) -> None:
        self._model, self._loss = model, loss
        self._train_data, self._valid_data = train_data, valid_data
        self._args, self._deepspeed, self._config = args, deepspeed, config
        self._checkpoints, self._fit_latent_scale = checkpoints, fit_latent_scale
        record = resume.record() if resume else None
        self._batch = choose_batch(deepspeed, model.grid.replicas, record)
        self._learner = Learner(model, loss, args, deepspeed, self._batch, resume)
        self._progress = Progress(**record["progress"]) if record else Progress()
        self._is_resumed = resume is not None
        best = self._progress.best_step
        if best is not None and not checkpoints.checkpoint(best).folder.is_dir():
            self._progress.best_step = self._progress.best_psnr = None  # deleted since, or damaged
        self._watchdog = Watchdog(args.timeout)
        self._report: Report | None = None
        self._frames = self._bad_in_a_row = 0
        # The checkpoints that no good step has followed yet. Their weights may have diverged.
        self._untried: list[int] = []
        if resume and on_first_rank(checkpoints.last_good) != self._progress.step:
            self._untried.append(self._progress.step)

    def train(self) -> bool:
        """Train to `args.train_iters`, or until SIGTERM. Either way save, and return whether it finished."""
        args, progress = self._args, self._progress
        on_first_rank(lambda: self._checkpoints.check_free(self._may_save))
        self._announce()
        if is_first_rank():
            self._report = Report(self._checkpoints.path, progress.step, args.train_iters, self._model.device)
        with (
            self._watchdog,
            StopRequest() as stop,
            closing(self._report) if self._report else nullcontext(),
            closing(self._train_batches()) as batches,
        ):
            if self._is_resumed:
                on_first_rank(self._publish)  # a killed job may have saved, but not said so
            else:
                validation = self._validate()
                if args.train_iters == 0:
                    self._finish(validation)
            while progress.step < args.train_iters:
                self._step(batches)
                is_last = progress.step == args.train_iters
                if self._report and (is_last or _is_due(progress.step, args.log_interval)):
                    self._report.log_steps(progress.step)
                if not is_last and any_rank(stop.is_set):
                    self._save()  # at once: the kill may be seconds away
                    logger.info(
                        "Stopped by SIGTERM and saved step %d. Run the same command to resume.", progress.step
                    )
                    return False
                if is_last:
                    self._finish(self._validate())
                elif not self._untried:  # or else every step since the last checkpoint was bad
                    self._validate_and_save()
        return True

    def _announce(self) -> None:
        batch, model = self._batch, self._model
        if self._is_resumed:
            logger.info("Resuming from step %d", self._progress.step)
        logger.info(
            "Training %.2f M parameters on %s. Replicas: %d, shards: %d, batch: %d, accumulation: %d.",
            sum(p.numel() for _, p in model.named_parameters() if p.requires_grad) / 1e6,
            *(model.device.type, batch.replicas, model.grid.size, batch.total, batch.accumulation),
        )
        if own := [name for name, tensor in self._loss.own_state().items() if tensor.requires_grad]:
            logger.info("The loss's parameters learn too: %s.", reprlib.repr(own))

    def _step(self, batches: Iterator[Batch]) -> None:
        progress = self._progress
        self._frames = 0
        figures, finite = self._learner.step(batches, progress.step)
        progress.step += 1
        progress.samples += self._batch.total
        if self._report:
            self._report.add_step(figures if finite else {}, self._frames)

        if finite and figures["magnitude"] <= MAX_MAGNITUDE:
            self._bad_in_a_row = 0
            self._mark_good()
            return
        self._bad_in_a_row += 1
        culprits = ", ".join(name for name, value in figures.items() if not math.isfinite(value))
        symptom = (
            f"out of range (pixels of {figures['magnitude']:.3g})" if finite else f"not finite ({culprits})"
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
        elif should_save and self._fit_latent_scale:
            with self._learner.evaluating():
                latents = measure_latents(self._model, self._valid_clips(), self._learner.precision)
            self._fit_latent_scale(latents)
        if should_save:
            self._save()

    def _finish(self, validation: Validation) -> None:
        """Save the last checkpoint. No step follows it, so its validation decides whether it is good."""
        self._save()
        if validation.has_diverged:
            self._stop_diverged("The model's reconstructions are not finite or out of range")
        self._mark_good()

    def _mark_good(self) -> None:
        if self._untried:
            step, best, keep = self._untried[-1], self._progress.best_step, self._args.keep_checkpoints
            on_first_rank(lambda: self._checkpoints.mark_good(step, best, keep))
            self._untried.clear()

    def _stop_diverged(self, symptom: str) -> NoReturn:
        message = f"{symptom}, so training stopped at step {self._progress.step}."
        if self._untried:
            on_first_rank(lambda: self._checkpoints.roll_back(self._untried[0]))
            message += f" The checkpoints from step {self._untried[0]} on are set aside as N.diverged-*."
        raise UserError(
            f"{message} Lower deepspeed.optimizer.params.lr and run again, to resume from the last good "
            "checkpoint if there is one."
        )

    def _validate(self) -> Validation:
        progress = self._progress
        distance = getattr(self._loss.perceptual, "distance", None)
        with self._learner.evaluating():
            validation = validate(self._model, self._valid_clips(), self._learner.precision, distance)
        if self._fit_latent_scale:
            self._fit_latent_scale(validation.latents)
        if self._report:
            self._report.log_validation(validation, progress.step)
        psnr = validation.scores["psnr"]
        is_candidate = progress.step > 0 and math.isfinite(psnr) and not validation.has_diverged
        if is_candidate and (progress.best_psnr is None or psnr > progress.best_psnr):
            progress.best_step, progress.best_psnr = progress.step, psnr
        return validation

    def _save(self) -> None:
        step = self._progress.step
        on_first_rank(lambda: self._checkpoints.check_free(lambda other: other == step))
        self._watchdog.beat()
        record, *tensors = self._learner.snapshot()
        record |= {
            "progress": dataclasses.asdict(self._progress),
            "batch_size": self._batch.total,
            "batch_settings": batch_settings(self._deepspeed),
            "fixed_settings": fixed_settings(self._model, self._loss, self._args, self._deepspeed),
            "config": self._config,
        }
        on_first_rank(lambda: self._checkpoints.checkpoint(step).write(record, *tensors))
        on_first_rank(self._publish)
        self._untried.append(step)
        self._watchdog.beat()

    def _publish(self) -> None:
        self._checkpoints.publish(self._progress.step, self._progress.best_step)

    def _train_batches(self) -> Generator[Batch, None, None]:
        model = self._model
        batches = train_batches(
            self._train_data,
            self._progress.samples,
            self._batch,
            self._args.num_workers,
            model.grid,
            model.device,
        )
        with closing(batches):
            for clips, samples in batches:
                self._watchdog.beat()
                self._frames += clips.shape[0] * clips.shape[2] * self._batch.replicas
                yield clips, samples

    def _valid_clips(self) -> Iterator[torch.Tensor]:
        for clip in validation_clips(
            self._valid_data, self._args.eval_iters, self._model.grid, self._model.device
        ):
            self._watchdog.beat()
            yield clip

    def _may_save(self, step: int) -> bool:
        args = self._args
        is_due = _is_due(step, args.save_interval) or _is_due(step, args.eval_interval)
        return self._progress.step < step <= args.train_iters and (is_due or step == args.train_iters)


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
