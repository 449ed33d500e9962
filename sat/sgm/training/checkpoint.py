"""Checkpoints: their format, how to read a model from one, and the management of a run's folder.

A run's folder has a sub-folder for each checkpoint, named by its step:

    checkpoint.json              the format's version, the model's description, the progress, the config
    mp_rank_00_model_states.pt   the weights to sample with (the EMA, if there is one), under SAT's name
    raw_weights.safetensors      the trained values of the weights that have an EMA
    training.safetensors         the optimizers, the discriminator, and the loss's parameters and buffers
    SHA256SUMS                   a checksum of each, as `sha256sum --check` reads them

No tensor is sharded, so a checkpoint does not depend on the ranks or the plan that wrote it.
"""

import errno
import hashlib
import json
import logging
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import load_file

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import PARTIAL_PREFIX, PathLike, atomic_output
from sgm.io.tensor_files import write_safetensors, write_torch

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # in 1, a latent scale is never unknown and has no origin

RUN_MARKER = "run.json"
LATEST, BEST, _LAST_GOOD = "latest", "best", "last_good"  # files that each hold a checkpoint's name
VALIDATION_FOLDER = "validation"
CLIPS_FOLDER = "clips"  # the synthetic clips of a run without data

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
    """What a checkpoint holds of the model: enough to build it and to load its weights."""

    state_dict: Tensors
    architecture: dict[str, Any]
    latent_scale: dict[str, Any]
    source_config: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint, in `folder`."""

    folder: Path

    def write(
        self, record: dict[str, Any], weights: Tensors, raw_weights: Tensors, training: Tensors
    ) -> None:
        """Write the four files and their checksums. The folder appears only when all are on disk."""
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
        """Check the named files against their checksums. Returns the first problem, or None."""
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

    def has_record(self) -> bool:
        """Whether `record` is undamaged, whatever the state of the tensors."""
        return self.damage([_RECORD]) is None

    def delete(self) -> None:
        """Delete the files that `write` made, and the folder if nothing else is in it.

        A link to a folder elsewhere, or a folder without checksums, is the user's and stays whole.
        """
        checksums = self.folder / _CHECKSUMS
        if self.folder.is_symlink() or not checksums.is_file():
            return
        for name in _ALL_FILES:
            (self.folder / name).unlink(missing_ok=True)
        checksums.unlink()  # last, so that the next job finishes what a kill cut short
        with suppress(OSError):
            self.folder.rmdir()

    def record(self) -> dict[str, Any]:
        """The contents of `checkpoint.json`."""
        record = json.loads((self.folder / _RECORD).read_text(encoding="utf-8"))
        if record["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{self.folder} has checkpoint format {record['format_version']}, and this version reads "
                f"formats up to {FORMAT_VERSION}. Upgrade halo-vae."
            )
        if record["format_version"] == 1:
            record["latent_scale"] = _scale_of_format_1(record).to_record()
        _state_timestep(record.get("architecture", {}))
        _state_timestep(record.get("fixed_settings", {}).get("model", {}))
        return record

    def weights(self, ema: bool) -> Tensors:
        """The model's state dict, with the EMA weights or with the raw ones."""
        weights = torch.load(self.folder / _WEIGHTS, map_location="cpu", weights_only=True)["module"]
        return weights if ema else weights | load_file(self.folder / _RAW_WEIGHTS)

    def training_state(self) -> Tensors:
        """The state of the optimizers, the discriminator and the loss."""
        return load_file(self.folder / _TRAINING)


def _scale_of_format_1(record: dict[str, Any]) -> LatentScale:
    """A run of format 1 measured its scale, unless it was given a factor or left the encoder as it was."""
    args, model = (record.get("config", {}).get(section) or {} for section in ("args", "model"))
    has_factor = model.get("scale_factor") is not None
    scale = LatentScale.from_record(record["latent_scale"], has_factor or bool(record["source_config"]))
    frozen = [group["match"] for group in args.get("param_groups") or () if group.get("frozen")]
    patterns = [pattern for match in frozen for pattern in ([match] if isinstance(match, str) else match)]
    is_frozen = args.get("decoder_only") or any(fnmatchcase("encoder.", pattern) for pattern in patterns)
    was_kept = is_frozen or args.get("teacher") or has_factor
    return replace(scale, is_measured=not was_kept)


def _state_timestep(architecture: dict[str, Any]) -> None:
    """An LTX decoder that was stored without its `timestep` was trained at 0, which is not the default."""
    decoder = architecture.get("params", {}).get("decoder_config", {})
    if decoder.get("target") == "vae_modules.ltx.LTXDecoder":
        decoder["params"].setdefault("timestep", 0.0)


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The part of a `training_state` whose names start with `prefix/`, without that start."""
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def _parse_step(name: str) -> int | None:
    return int(name) if re.fullmatch(r"0|[1-9][0-9]{0,18}", name) else None


def _is_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint, even a damaged one, and not a user's folder such as `2024/`."""
    return _parse_step(path.name) is not None and any((path / name).exists() for name in _ALL_FILES)


def _read_pointer(path: Path) -> int | None:
    """The step that a file such as `best` holds, or None."""
    return _parse_step(path.read_text(errors="replace").strip()) if path.is_file() else None


def list_checkpoints(run: Path) -> list[Checkpoint]:
    """The checkpoints in a run's folder, newest first."""
    folders = [path for path in run.iterdir() if _is_checkpoint(path)]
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
    """Read a model, after verifying its checksums.

    Args:
        path: A checkpoint, a run's `latest` or `best` file, or a run's folder, which stands for its newest
            undamaged checkpoint.
        ema: Whether to take the EMA weights rather than the raw ones.
    """
    checkpoint = find_checkpoint(Path(path))
    record = checkpoint.record()
    return SavedModel(
        checkpoint.weights(ema), record["architecture"], record["latent_scale"], record["source_config"]
    )


def find_checkpoint(path: Path, for_training: bool = False) -> Checkpoint:
    """The undamaged checkpoint that `path` stands for, as in `read_model`.

    The state of the optimizers and of the discriminator is verified only `for_training`.
    """
    names = _ALL_FILES if for_training else _MODEL_FILES
    if (path / RUN_MARKER).is_file():
        newest = newest_whole(path, names)
        if newest is None:
            raise UserError(f"The run {path} has no checkpoint yet. Train until it saves one.")
        return newest
    if path.is_file():
        if (step := _read_pointer(path)) is None:
            raise UserError(
                f"{path} does not hold a checkpoint's name. Give the run's or a checkpoint's folder."
            )
        path = path.with_name(str(step))
    checkpoint = Checkpoint(path)
    if damage := checkpoint.damage(names):
        raise UserError(f"The checkpoint {checkpoint.folder} is damaged: {damage}. Choose another one.")
    return checkpoint


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class CheckpointManager:
    """Manages the run's folder `path`: its lock, where to resume, and which checkpoints to keep.

    Only rank 0 calls the methods that read or write: first `find_resume_point`, then `claim`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: IO[str] | None = None

    def checkpoint(self, step: int) -> Checkpoint:
        """The checkpoint of `step`, which need not exist yet."""
        return Checkpoint(self.path / str(step))

    def find_resume_point(self) -> Checkpoint | None:
        """The checkpoint to resume from, or None for a new run. Locks an existing run; changes nothing."""
        if (self.path / RUN_MARKER).is_file():
            self._take_lock()  # first, or a checkpoint that another job then saves would seem damaged
            return newest_whole(self.path)
        if self.path.is_file() or any(not _is_partial(entry) for entry in self.path.glob("*")):
            raise UserError(
                f"{self.path} exists and is not a training run. Set args.save to a new or empty folder."
            )
        return None

    def claim(self, resume: Checkpoint | None) -> None:
        """Create and lock the folder, delete partial files, and set aside checkpoints after `resume`."""
        is_new = not (self.path / RUN_MARKER).exists()
        if is_new:
            self._write(RUN_MARKER, json.dumps({"format_version": FORMAT_VERSION}))
        if self._lock is None:
            self._take_lock()
            if list_checkpoints(self.path):
                raise UserError(f"Another job has trained in {self.path} meanwhile. Run again to resume it.")
        self._delete_partial_files(is_new)
        if resume is None:
            return
        for checkpoint in list_checkpoints(self.path):
            if checkpoint == resume:
                break
            _set_aside(checkpoint, "damaged")

    def check_free(self, will_save: Callable[[int], bool]) -> None:
        """Raise a `UserError` if a user's file or folder has the name of a step that will be saved."""
        for path in self.path.iterdir():
            step = _parse_step(path.name)
            if step is None or not will_save(step) or _is_checkpoint(path):
                continue
            if path.is_file() or any(path.iterdir()):
                raise UserError(f"{path} is in the way of that step's checkpoint. Move it and run again.")

    def close(self) -> None:
        """Release the lock."""
        if self._lock is not None:
            self._lock.close()

    def publish(self, latest: int | None, best: int | None) -> None:
        """Write the steps to the `latest` and `best` files. None removes the file."""
        for name, step in ((LATEST, latest), (BEST, best)):
            if step is None:
                (self.path / name).unlink(missing_ok=True)
            else:
                self._write(name, str(step))

    def last_good(self) -> int | None:
        """The step that `mark_good` last recorded, or None."""
        return _read_pointer(self.path / _LAST_GOOD)

    def mark_good(self, step: int, newest: int, kept: Collection[int | None]) -> None:
        """Record that checkpoint `step` has not diverged, and delete all but the `newest` few and `kept`."""
        self._write(_LAST_GOOD, str(step))
        for checkpoint in list_checkpoints(self.path)[newest:]:
            if int(checkpoint.folder.name) not in kept:
                checkpoint.delete()

    def roll_back(self, first_bad: int) -> None:
        """Set aside the checkpoints from step `first_bad` on, and point `latest` and `best` before them."""
        for checkpoint in list_checkpoints(self.path):
            if int(checkpoint.folder.name) >= first_bad:
                _set_aside(checkpoint, "diverged")
        good = newest_whole(self.path)
        progress = good.record()["progress"] if good else {}
        self.publish(progress.get("step"), progress.get("best_step"))

    def _delete_partial_files(self, is_new: bool) -> None:
        """Delete what a killed job was writing. Other commands may be writing in the run's folder too."""
        for path in list(self.path.glob(f"{PARTIAL_PREFIX}*")):
            if (path / _RECORD).is_file():  # a checkpoint's first file
                shutil.rmtree(path)
            elif path.is_file() and path.suffix == (".json" if is_new else ""):  # the marker, or a pointer
                path.unlink(missing_ok=True)
        for folder in (VALIDATION_FOLDER, f"{CLIPS_FOLDER}/*"):
            for video in list(self.path.glob(f"{folder}/{PARTIAL_PREFIX}*.mp4")):
                video.unlink(missing_ok=True)

    def _write(self, name: str, text: str) -> None:
        with atomic_output(self.path / name) as partial:
            partial.write_text(text)

    def _take_lock(self) -> None:
        import fcntl  # Windows has none, and sampling imports this module there

        # A POSIX lock dies with its process, and loader workers do not inherit it.
        try:
            self._lock = (self.path / ".lock").open("a")
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if self._lock is None:
                raise UserError(f"Cannot write in {self.path}: {error.strerror}. Check args.save.") from error
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"Another job is training in {self.path}. Stop it, or set args.save to another folder."
                ) from error
            # Anything else is a cluster's file system that has no locks, which is no reason to stop.


def _set_aside(checkpoint: Checkpoint, reason: str) -> None:
    folder = checkpoint.folder
    folder.rename(folder.with_name(f"{folder.name}.{reason}-{uuid.uuid4().hex[:6]}"))


def _is_partial(path: Path) -> bool:
    return path.name.startswith(PARTIAL_PREFIX)
