"""One training job: build its parts, check them against the run so far, and train."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from sgm.config import Config, instantiate_from_config
from sgm.data.tasks.job import video_channels
from sgm.errors import UserError, spelling_options
from sgm.io.files import user_path
from sgm.parallel import start_distributed
from sgm.parallel.distributed import on_first_rank
from sgm.runs.args import TrainArgs
from sgm.runs.checkpoint import Checkpoint
from sgm.runs.folder import find_checkpoint, is_run
from sgm.training.checkpoint_manager import CheckpointManager
from sgm.training.experiment import Change, StartingWeights, check_change
from sgm.training.losses import AutoencoderLoss
from sgm.training.optimizer import check_optimizer
from sgm.training.parts import check_groups_apply, check_parts
from sgm.training.precision import MixedPrecision
from sgm.training.progress import Progress
from sgm.training.repeatability import deterministic_cudnn, seed_global_generators
from sgm.training.resuming import check_unchanged, fixed_settings, load_discriminator
from sgm.training.run_data import DataRecord, RunData, open_data, open_synthetic_data, open_validation_data
from vae_modules.loading import describe_model
from vae_modules.settings import ModelSettings
from vae_modules.training.config import TrainSettings, read_train_settings
from vae_modules.training.idle_keys import NO_LOSS, refuse_idle_keys
from vae_modules.training.spelling import as_config_key
from vae_modules.training.starting_model import build_models
from vae_modules.weights.export import export_obstacle

logger = logging.getLogger(__name__)

_TRAINING_PACKAGES = ("deepspeed", "sat", "tensorboard")


@dataclass(frozen=True)
class TrainResult:
    """A run that has reached `args.train_iters`. Every rank gets the same.

    Attributes:
        folder: The run's folder, which `load_vae` opens.
        step: The step of its newest checkpoint.
        resumed_from: The step at which this job took the run up, or None if it began the run.
        best_step, best_psnr: Those of `folder / "best"`, or None if no step has been scored.
    """

    folder: Path
    step: int
    resumed_from: int | None
    best_step: int | None
    best_psnr: float | None


def train(config: Config) -> TrainResult:
    """Train, fine-tune or distil as the training command does, or resume the run in `args.save`.

    Under a launcher, every rank calls it. The ranks' process group is started if need be, and stays.

    Args:
        config: What `sgm.config.load_config` returns. It is not changed.

    Raises:
        UserError: The config has a mistake, the run diverged, or its folder could not be written.
        SystemExit: SIGTERM came. The step is finished and saved, and the status is 143.

    Example:
        >>> from sgm.config import load_config
        >>> data = ["args.train_data=clips", "data.params.num_frames=5", "data.params.size=16"]
        >>> steps = ["args.load=model", "args.save=run", "args.train_iters=1", "args.num_workers=0"]
        >>> result = train(load_config(["configs/*.yaml"], [*data, *steps]))
        >>> result.step, load_vae(result.folder).latent_channels
        (1, 4)
    """
    if not isinstance(config, Config):
        raise UserError(f"The config is a {type(config).__name__}. Make one with sgm.config.load_config.")
    with spelling_options(as_config_key), _only_errors_from("DeepSpeed", "sat"):
        settings = read_train_settings(config)
        args = settings.args
        _check_installation()
        device = start_distributed(args.timeout)
        if settings.deepspeed.fp16.enabled and device.type != "cuda":
            raise UserError("deepspeed.fp16.enabled needs a CUDA device. Use deepspeed.bf16.enabled instead.")
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.enable_grad(),
            deterministic_cudnn(),
            closing(CheckpointManager(args.run_folder)) as run,
        ):
            check_optimizer(settings.deepspeed, device)
            resume = _find_resume_point(run)
            resumed_from = resume.record()["progress"]["step"] if resume else None
            progress = _run(settings, run, resume, device)

    if progress.step < args.train_iters:
        sys.exit(128 + signal.SIGTERM)  # so that whatever follows does not take the run for done
    if resumed_from == progress.step:
        logger.info("Nothing was left to train: %s has finished. Raise args.train_iters to go on.", run.path)
    return TrainResult(
        folder=run.path,
        step=progress.step,
        resumed_from=resumed_from,
        best_step=progress.best_step,
        best_psnr=progress.best_psnr,
    )


def _run(
    settings: TrainSettings, run: CheckpointManager, resume: Checkpoint | None, device: torch.device
) -> Progress:
    """Build the job and check it against the run so far, and only then write to the run's folder."""
    args = settings.args
    refuse_idle_keys(settings.idle, settings.values, resume.record()["config"] if resume else None)
    if resume:
        start = StartingWeights.resumed(settings.values, args, settings.parts, resume)
    else:
        start = StartingWeights.of(settings.values, args, settings.parts)
    is_trained = start.weights is not None or args.teacher is not None
    if is_trained and not _has_trained_on_synthetic_clips(resume):
        _check_has_data(args)

    seed_global_generators(args.seed, device)
    vae, teacher = build_models(settings, resume, device)
    channels = video_channels(vae)
    with MixedPrecision(settings.deepspeed, device).autocast():
        logger.info("Model: %s", describe_model(vae))
    loss = _build_loss(settings.model)
    loss.build(vae)
    check_parts(vae, loss, args, settings.deepspeed)
    if obstacle := export_obstacle(vae):
        logger.warning("This model will not export to any format. %s", obstacle)

    change = Change()
    if resume:
        check_unchanged(fixed_settings(vae, loss, args, settings.deepspeed, teacher), resume)
        change = on_first_rank(partial(check_change, settings.values, args, resume))
    else:
        check_groups_apply(args)
        if args.load_discriminator:
            load_discriminator(loss, _loaded_checkpoint(args))
    data = _claim_with_data(run, resume, settings, is_trained, channels)

    # DeepSpeed and SAT take many seconds to import, which a mistake above should not wait for.
    from sgm.training.engine import process_group
    from sgm.training.trainer import Trainer

    with process_group(device):
        trainer = Trainer(
            vae,
            loss,
            data=data,
            args=args,
            deepspeed=settings.deepspeed,
            checkpoints=run,
            resume=resume,
            config=settings.values,
            start=start,
            change=change,
            teacher=teacher,
        )
        with closing(trainer):
            return trainer.train()


@contextmanager
def _only_errors_from(*libraries: str) -> Iterator[None]:
    """Quieten their loggers by a filter, since each library sets its logger's level on import."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    with ExitStack() as undo:
        for theirs in map(logging.getLogger, libraries):
            theirs.addFilter(is_error)
            undo.callback(theirs.removeFilter, is_error)
        yield


def _check_installation() -> None:
    if sys.platform == "win32":
        raise UserError("Training does not run on Windows. Use WSL; sampling works as it is.")
    if missing := [name for name in _TRAINING_PACKAGES if find_spec(name) is None]:
        raise UserError(
            f"Training needs {', '.join(missing)}. Install halo-vae with its extra: halo-vae[train]."
        )


def _find_resume_point(run: CheckpointManager) -> Checkpoint | None:
    resume = on_first_rank(run.find_resume_point)
    if resume and not resume.folder.is_dir():
        raise UserError(
            f"This machine cannot see {resume.folder}. args.save must be a folder that all share."
        )
    return resume


def _has_trained_on_synthetic_clips(resume: Checkpoint | None) -> bool:
    """A stored fine-tune that began on them goes on with them."""
    return (
        resume is not None and resume.record()["progress"]["step"] > 0 and not DataRecord.read(resume).train
    )


def _check_has_data(args: TrainArgs) -> None:
    """Refuse to train or to measure a trained model without the videos for it."""
    if args.train_iters > 0 and not args.train_data:
        raise UserError(
            "There is no args.train_data, and synthetic clips would spoil a trained model. Set "
            "args.train_data to your videos."
        )
    if args.refit_scale and not (args.train_data or args.valid_data):
        raise UserError("args.refit_scale needs videos to measure on. Set args.valid_data.")


def _loaded_checkpoint(args: TrainArgs) -> Checkpoint:
    if not (args.load and is_run(user_path(args.load))):
        raise UserError("args.load_discriminator needs args.load to name a run: only a run keeps one.")
    return find_checkpoint(user_path(args.load), for_training=True)


def _build_loss(model: ModelSettings) -> AutoencoderLoss:
    config = model.loss_config or model.params.get("loss_config")
    if not config or config.get("target") == NO_LOSS:
        return AutoencoderLoss()
    loss = instantiate_from_config(config)
    if not isinstance(loss, AutoencoderLoss):
        raise UserError(
            f"The loss {config['target']} is not an sgm.training.losses.AutoencoderLoss. Use that class or a "
            "subclass as model.loss_config.target; a pixel loss goes in its pixel_config."
        )
    return loss


def _claim_with_data(
    run: CheckpointManager,
    resume: Checkpoint | None,
    settings: TrainSettings,
    is_trained: bool,
    channels: int,
) -> RunData | None:
    """Mistakes in the data show before the run's folder is made. Drawn clips need that folder first."""
    args = settings.args
    section = settings.values["data"]
    data: RunData | None
    if args.train_data:
        data = open_data(section, args, DataRecord.continued(resume) if resume else None, channels)
    elif is_trained and args.train_iters == 0:
        data = open_validation_data(section, args, channels)
    else:
        on_first_rank(partial(run.claim, resume))
        return open_synthetic_data(section, args, channels)
    on_first_rank(partial(run.claim, resume))
    return data
