"""Where a run has got to, and which changes to its config it can resume under."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sgm.errors import UserError
from sgm.training.checkpoint import Checkpoint
from sgm.training.losses import AutoencoderLoss
from sgm.training.protocol import Autoencoder
from sgm.training.settings import BatchShape, DeepSpeedSettings, TrainArgs

logger = logging.getLogger(__name__)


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
    fixed |= {f"The shape of the loss's {name}": tensor.shape for name, tensor in loss.own_state().items()}
    if loss.adversarial is not None:
        key = "model.loss_config.params.adversarial_config.params.discriminator_config"
        fixed[key] = loss.adversarial.architecture
    return json.loads(json.dumps(fixed))  # as a checkpoint gives it back: lists for tuples


def check_unchanged(fixed: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Refuse a config that the checkpoint does not fit. Parts of the loss may be added or dropped."""
    saved = checkpoint.record()["fixed_settings"]
    changes = [line for key in fixed if key in saved for line in _differences(key, saved[key], fixed[key])]
    if changes:
        raise UserError(
            f"Cannot resume from {checkpoint.folder}, since the config changes the model:\n  "
            + "\n  ".join(changes)
            + "\nRestore these keys, or set args.save to a new folder."
        )


def warn_of_other_data(config: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Other data may be meant, or may be a new job that was given an old run's folder."""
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
