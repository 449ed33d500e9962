"""The checkpoint format. A run's folder holds one sub-folder a checkpoint, named by its step:

    checkpoint.json              the format's version, the model's description, the progress, the config
    mp_rank_00_model_states.pt   the weights to use (averaged, if the run averages), where SAT looks for them
    raw_weights.safetensors      the optimizer's own values of the weights that are averaged
    training.safetensors         the optimizers, the discriminator, and the loss's parameters and buffers
    SHA256SUMS                   a checksum of each, as `sha256sum --check` reads them

Every tensor is whole, so a checkpoint does not depend on the ranks or the plan that wrote it.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from sgm.errors import UserError
from sgm.io.files import PathLike, atomic_output
from sgm.io.tensor_files import write_safetensors, write_torch

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

RUN_MARKER = "run.json"
LATEST, BEST = "latest", "best"

_RECORD = "checkpoint.json"
_WEIGHTS = "mp_rank_00_model_states.pt"
_RAW_WEIGHTS = "raw_weights.safetensors"
_TRAINING = "training.safetensors"
_CHECKSUMS = "SHA256SUMS"
_MODEL_FILES = (_RECORD, _WEIGHTS, _RAW_WEIGHTS)
_ALL_FILES = (*_MODEL_FILES, _TRAINING)

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class SavedModel:
    state_dict: Tensors
    architecture: dict[str, Any]
    latent_scale: dict[str, Any]
    source_config: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    def write(
        self, record: dict[str, Any], weights: Tensors, raw_weights: Tensors, training: Tensors
    ) -> None:
        with atomic_output(self.folder) as partial:
            partial.mkdir()
            text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2)
            (partial / _RECORD).write_text(text, encoding="utf-8")
            write_torch({"module": weights}, partial / _WEIGHTS)
            write_safetensors(raw_weights, partial / _RAW_WEIGHTS)
            write_safetensors(training, partial / _TRAINING)
            lines = (f"{_sha256(partial / name)}  {name}\n" for name in _ALL_FILES)
            (partial / _CHECKSUMS).write_text("".join(lines))

    def damage(self, names: Iterable[str] = _ALL_FILES) -> str | None:
        """What is wrong with the named files, if anything is."""
        try:
            listed = (self.folder / _CHECKSUMS).read_text(errors="replace").splitlines()
            for name in names:
                if f"{_sha256(self.folder / name)}  {name}" not in listed:
                    return f"{name} does not match its checksum"
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except OSError as error:
            raise UserError(f"Cannot read {self.folder}: {error.strerror}. Check the path.") from error
        return None

    def record(self) -> dict[str, Any]:
        record = json.loads((self.folder / _RECORD).read_text(encoding="utf-8"))
        if record["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"{self.folder} has checkpoint format {record['format_version']}, and this version reads "
                f"format {FORMAT_VERSION}. Upgrade halo-vae."
            )
        return record

    def weights(self, ema: bool) -> Tensors:
        weights = torch.load(self.folder / _WEIGHTS, map_location="cpu", weights_only=True)["module"]
        return weights if ema else weights | load_file(self.folder / _RAW_WEIGHTS)

    def training_state(self) -> Tensors:
        return load_file(self.folder / _TRAINING)


def parse_step(name: str) -> int | None:
    return int(name) if re.fullmatch(r"0|[1-9][0-9]{0,18}", name) else None


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a run's checkpoint, whole or not. A user's own `2024/` has none of the files."""
    return parse_step(path.name) is not None and any((path / name).exists() for name in _ALL_FILES)


def read_pointer(path: Path) -> int | None:
    """The step that a file such as `best` names, if it does."""
    return parse_step(path.read_text(errors="replace").strip()) if path.is_file() else None


def list_checkpoints(run: Path) -> list[Checkpoint]:
    """Newest first. A checkpoint gets its name only once it is written in full."""
    folders = [path for path in run.iterdir() if is_checkpoint(path)]
    return [Checkpoint(path) for path in sorted(folders, key=lambda path: int(path.name), reverse=True)]


def newest_whole(run: Path, names: Iterable[str] = _ALL_FILES) -> Checkpoint | None:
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
    return (path / RUN_MARKER).is_file() or (path / _RECORD).is_file()


def read_model(path: PathLike, ema: bool = True) -> SavedModel:
    """The model at a path that `is_run` accepts: averaged weights, or with `ema=False` the optimizer's."""
    checkpoint = _find_model(Path(path))
    record = checkpoint.record()
    return SavedModel(
        checkpoint.weights(ema), record["architecture"], record["latent_scale"], record["source_config"]
    )


def _find_model(path: Path) -> Checkpoint:
    if (path / RUN_MARKER).is_file():
        newest = newest_whole(path, _MODEL_FILES)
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
    if damage := checkpoint.damage(_MODEL_FILES):
        raise UserError(f"The checkpoint {checkpoint.folder} is damaged: {damage}. Choose another one.")
    return checkpoint


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
