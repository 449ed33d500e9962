"""Where a run has got to, and which changes to its config it can resume under."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sgm.errors import UserError
from sgm.training.checkpoint import Checkpoint
from sgm.training.losses import AutoencoderLoss
from sgm.training.protocol import Autoencoder
from sgm.training.settings import BatchShape, DeepSpeedSettings, TrainArgs


@dataclass
class Progress:
    step: int = 0
    samples: int = 0  # clips taken so far: with the seed, the position in the data and all random state
    best_step: int | None = None
    best_psnr: float | None = None


def fixed_settings(
    model: Autoencoder, loss: AutoencoderLoss, args: TrainArgs, settings: DeepSpeedSettings
) -> dict[str, Any]:
    """What decides which tensors a checkpoint holds, by config key."""
    fixed = {
        "model": model.architecture,
        "args.decoder_only": args.decoder_only,
        "deepspeed.optimizer.target": settings.optimizer["target"],
    }
    if loss.adversarial is not None:
        key = "model.loss_config.params.adversarial_config.params.discriminator_config"
        fixed[key] = loss.adversarial.architecture
    return json.loads(json.dumps(fixed))  # as a checkpoint gives it back: lists for tuples


def check_unchanged(fixed: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Refuse a config that the checkpoint does not fit. A discriminator may be added or dropped."""
    saved = checkpoint.record()["fixed_settings"]
    changes = [line for key in fixed if key in saved for line in _differences(key, saved[key], fixed[key])]
    if changes:
        raise UserError(
            f"Cannot resume from {checkpoint.folder}, since the config changes the model:\n  "
            + "\n  ".join(changes)
            + "\nRestore these keys, or set args.save to a new folder."
        )


def batch_settings(settings: DeepSpeedSettings) -> list[int | None]:
    return [
        settings.train_batch_size,
        settings.train_micro_batch_size_per_gpu,
        settings.gradient_accumulation_steps,
    ]


def choose_batch(settings: DeepSpeedSettings, replicas: int, record: dict[str, Any] | None) -> BatchShape:
    """A batch that is set for each replica keeps its total when a run resumes on more or fewer of them."""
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
