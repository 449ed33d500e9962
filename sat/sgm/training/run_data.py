"""Which data a run has trained and validated on, and what a resume on other data means."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgm.data.catalog import without_weight
from sgm.data.sources import expand_pattern
from sgm.errors import UserError
from sgm.io.files import real_path, user_path
from sgm.training.checkpoint import Checkpoint
from sgm.training.fault_tolerance import differences
from sgm.training.settings import TrainArgs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataChange:
    """Whether a resumed job trains, and whether it validates, on other clips than its checkpoint did."""

    training: bool
    validation: bool


def locate_sources(args: TrainArgs, run: Path) -> dict[str, str]:
    """The way from the run's folder to each source with a relative path, as a checkpoint records it.

    The path alone names other videos in another working directory. The way stays true when the run and its
    videos move together.
    """
    relative = [name for name in (*args.train_data, *args.valid_data) if not user_path(name).is_absolute()]
    return {name: os.path.relpath(without_weight(name), real_path(run)) for name in relative}


def compare_data(args: TrainArgs, config: dict[str, Any], checkpoint: Checkpoint) -> DataChange:
    """Compare this job's data with the checkpoint's. Other weights, or respelt paths, are no change."""
    record = checkpoint.record()
    before = record["config"]
    places = record.get("source_places", {})
    trained = _names(before, "train_data")
    validated = _names(before, "valid_data") or trained

    def differ(old: list[str], new: list[str]) -> bool:
        found = {_find(name, places.get(name), checkpoint.folder.parent) for name in old}
        return found != set(map(_resolve, new))

    return DataChange(
        training=differ(trained, args.train_data),
        validation=differ(validated, args.valid_data or args.train_data)
        or before.get("data") != config.get("data")
        or _argument(before, "eval_iters") != _argument(config, "eval_iters"),
    )


def check_data(args: TrainArgs, config: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Refuse other training data unless `args.allow_new_data` is set, and warn of any other change.

    A new job that was left with an old run's `args.save` would otherwise train on top of that run's model.
    """
    run = checkpoint.folder.parent
    before = checkpoint.record()["config"]
    change = compare_data(args, config, checkpoint)
    lines = list(differences("data", before.get("data"), config.get("data")))
    if change.validation:
        lines += differences("args.valid_data", _names(before, "valid_data"), args.valid_data)
    if change.training:
        old = _names(before, "train_data")
        line = f"args.train_data was {old or 'not set'} and is now {args.train_data or 'not set'}"
        if old == args.train_data:
            line += ", in another working directory"
        if not args.allow_new_data:
            raise UserError(
                f"{run} holds a run on other data: {line}. To train a new model, set args.save to a new "
                "folder. To go on with this one, on the new or moved data, set args.allow_new_data=true."
            )
        lines.insert(0, line)
    if lines:
        logger.warning("The run in %s goes on with other data: %s.", run, "; ".join(lines))


def _find(name: str, place: str | None, run: Path) -> Path:
    """Where a checkpoint's source is today. If the run has moved away from it, only its name is left."""
    if place is not None and any(map(os.path.lexists, expand_pattern(run / place))):
        return real_path(run / place)
    return _resolve(name)


def _resolve(name: str) -> Path:
    return real_path(user_path(without_weight(name)))


def _argument(config: dict[str, Any], key: str) -> Any:
    return config.get("args", {}).get(key)


def _names(config: dict[str, Any], key: str) -> list[str]:
    """A config may give one source in place of a list."""
    value = _argument(config, key)
    if value is None:
        return []
    return [str(name) for name in (value if isinstance(value, list) else [value])]
