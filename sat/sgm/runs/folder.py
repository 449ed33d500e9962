"""A run's folder: the names in it, and the checkpoint that a path stands for.

Each checkpoint is a sub-folder that is named by its step.
"""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgm.errors import UserError
from sgm.io.files import PathLike
from sgm.io.tensor_files import Tensors
from sgm.runs.checkpoint import ALL_FILES, MODEL_FILES, RECORD, Checkpoint

logger = logging.getLogger(__name__)

RUN_MARKER = "run.json"
LATEST, BEST, LAST_GOOD = "latest", "best", "last_good"  # files that each hold a checkpoint's name
VALIDATION_FOLDER = "validation"
CLIPS_FOLDER = "clips"  # the synthetic clips of a run without data


@dataclass(frozen=True)
class SavedModel:
    """What a checkpoint holds of the model: enough to build it and to load its weights."""

    state_dict: Tensors
    architecture: dict[str, Any]
    latent_scale: dict[str, Any]
    source_config: dict[str, Any]
    may_have_guessed_scale: bool  # format 1 gave a scale even to a file of weights that states none
    has_stated_factor: bool  # as `model.scale_factor`


def parse_step(name: str) -> int | None:
    """The step of a checkpoint of this name, or None if none can have it."""
    return int(name) if re.fullmatch(r"0|[1-9][0-9]{0,18}", name) else None


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint, even a damaged one, and not a user's folder such as `2024/`."""
    return parse_step(path.name) is not None and any((path / name).exists() for name in ALL_FILES)


def read_pointer(path: Path) -> int | None:
    """The step that a file such as `best` holds, or None."""
    return parse_step(path.read_text(errors="replace").strip()) if path.is_file() else None


def list_checkpoints(run: Path) -> list[Checkpoint]:
    """The checkpoints in a run's folder, newest first."""
    folders = [path for path in run.iterdir() if is_checkpoint(path)]
    return [Checkpoint(path) for path in sorted(folders, key=lambda path: int(path.name), reverse=True)]


def newest_whole(run: Path, names: Iterable[str] = ALL_FILES) -> Checkpoint | None:
    """The newest checkpoint whose named files are undamaged; None if the run has saved nothing."""
    problems: list[str] = []
    for checkpoint in list_checkpoints(run):
        damage = checkpoint.damage(names)
        if damage is None:
            for problem in problems:
                logger.warning("%s. Falling back to %s.", problem, checkpoint.folder)
            return checkpoint
        problems.append(f"The checkpoint {checkpoint.folder} is damaged: {damage}")
    if problems:
        raise UserError(f"{'. '.join(problems)}. No whole checkpoint is left: restore one from a copy.")
    return None


def is_run(path: PathLike) -> bool:
    """Whether `path` is a run's folder, a checkpoint, or a run's `latest` or `best` file."""
    path = Path(path)
    if path.name in (LATEST, BEST) and path.is_file():
        path = path.parent
    return (path / RUN_MARKER).is_file() or (path / RECORD).is_file()


def read_model(path: PathLike, ema: bool = True) -> SavedModel:
    """Read a model, after verifying its checksums.

    Args:
        path: A checkpoint, a run's `latest` or `best` file, or a run's folder, which stands for its newest
            undamaged checkpoint.
        ema: Whether to take the EMA weights rather than the raw ones.
    """
    checkpoint = find_checkpoint(Path(path))
    record = checkpoint.record()
    return SavedModel(
        state_dict=checkpoint.weights(ema),
        architecture=record["architecture"],
        latent_scale=record["latent_scale"],
        source_config=record["source_config"],
        may_have_guessed_scale=record["format_version"] == 1 and not _has_source_of_scale(record),
        has_stated_factor=bool(_model_section(record).get("scale_factor")),
    )


def _model_section(record: dict[str, Any]) -> dict[str, Any]:
    return record.get("config", {}).get("model") or {}


def _has_source_of_scale(record: dict[str, Any]) -> bool:
    """Whether the run measured its scale, or took it from a diffusers config or from its own."""
    model = _model_section(record)
    params = (model.get("first_stage_config") or model).get("params") or {}
    is_measured = record["latent_scale"].get("origin") == "measured"
    return bool(is_measured or record["source_config"] or params.get("latent_scale"))


def find_checkpoint(path: Path, for_training: bool = False) -> Checkpoint:
    """The undamaged checkpoint that `path` stands for, as in `read_model`.

    The state of the optimizers and of the discriminator is verified only `for_training`.
    """
    names = ALL_FILES if for_training else MODEL_FILES
    if (path / RUN_MARKER).is_file():
        newest = newest_whole(path, names)
        if newest is None:
            raise UserError(f"The run {path} has no checkpoint yet. Train until it saves one.")
        return newest
    if path.is_file():
        if (step := read_pointer(path)) is None:
            raise UserError(
                f"{path} does not hold a checkpoint's name. Give the run's or a checkpoint's folder."
            )
        path = path.with_name(str(step))
    checkpoint = Checkpoint(path)
    if damage := checkpoint.damage(names):
        raise UserError(f"The checkpoint {checkpoint.folder} is damaged: {damage}. Choose another one.")
    return checkpoint
