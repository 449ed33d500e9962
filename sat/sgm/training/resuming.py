"""What a job takes over from a checkpoint: the settings that must stay, the batch, and a discriminator."""

import dataclasses
from typing import Any

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.io.digests import weights_digest
from sgm.runs.args import TrainArgs
from sgm.runs.checkpoint import Checkpoint, under
from sgm.training.differences import differences
from sgm.training.losses import AutoencoderLoss
from sgm.training.parts import discriminator_settings
from sgm.training.places import without_paths
from sgm.training.settings import BatchShape, DeepSpeedSettings

_DISCRIMINATOR_KEY = "model.loss_config.params.adversarial_config.params.discriminator_config"
_OPTIMIZER_KEY = "The discriminator's optimizer"
_TEACHER_KEY = "The checksum of args.teacher"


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
        "args": args.conversions,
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
    # Format 1 may lack these: such a run has no teacher, no conversion, and one class of optimizer.
    saved.setdefault(_TEACHER_KEY, None)
    saved.setdefault("args", {})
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
