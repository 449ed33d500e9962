"""The checkpoint's format. A checkpoint is a folder of five files:

    checkpoint.json              the format's version, the model's description, the progress, the config
    mp_rank_00_model_states.pt   the weights to sample with (the EMA, if there is one), under SAT's name
    raw_weights.safetensors      the trained values of the weights that have an EMA
    training.safetensors         the optimizers, the discriminator, and the loss's parameters and buffers
    SHA256SUMS                   a checksum of each, as `sha256sum --check` reads them

No tensor is sharded, so a checkpoint does not depend on the ranks or the plan that wrote it.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.digests import file_digest
from sgm.io.files import atomic_output
from sgm.io.tensor_files import Tensors, read_tensors, write_safetensors, write_torch

CHECKPOINT_VERSION = 2  # in 1, a latent scale is never unknown and has no origin

RECORD = "checkpoint.json"
_WEIGHTS = "mp_rank_00_model_states.pt"
_RAW_WEIGHTS = "raw_weights.safetensors"
_TRAINING = "training.safetensors"
_CHECKSUMS = "SHA256SUMS"
MODEL_FILES = (RECORD, _WEIGHTS, _RAW_WEIGHTS)
ALL_FILES = (*MODEL_FILES, _TRAINING)

UNRECORDED_PARAMS: dict[str, dict[str, Any]] = {}
"""By a network's target: what a run that does not record a param was trained with. Families fill it in."""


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
            text = json.dumps({"format_version": CHECKPOINT_VERSION, **record}, indent=2)
            (partial / RECORD).write_text(text, encoding="utf-8")
            write_torch({"module": weights}, partial / _WEIGHTS)
            write_safetensors(raw_weights, partial / _RAW_WEIGHTS)
            write_safetensors(training, partial / _TRAINING)
            lines = (f"{file_digest(partial / name)}  {name}\n" for name in ALL_FILES)
            (partial / _CHECKSUMS).write_text("".join(lines))

    def damage(self, names: Iterable[str] = ALL_FILES) -> str | None:
        """Check the named files against their checksums. Returns the first problem, or None."""
        try:
            listed = (self.folder / _CHECKSUMS).read_text(errors="replace").splitlines()
            for name in names:
                if f"{file_digest(self.folder / name)}  {name}" not in listed:
                    return f"{name} does not match its checksum"
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except OSError as error:
            raise UserError(f"Cannot read {self.folder}: {error.strerror}. Check the path.") from error
        return None

    def has_record(self) -> bool:
        """Whether `record` is undamaged, whatever the state of the tensors."""
        return self.damage([RECORD]) is None

    def delete(self) -> None:
        """Delete the files that `write` made, and the folder if nothing else is in it.

        A link to a folder elsewhere, or a folder without checksums, is the user's and stays whole.
        """
        checksums = self.folder / _CHECKSUMS
        if self.folder.is_symlink() or not checksums.is_file():
            return
        for name in ALL_FILES:
            (self.folder / name).unlink(missing_ok=True)
        checksums.unlink()  # last, so that the next job finishes what a kill cut short
        with suppress(OSError):
            self.folder.rmdir()

    def record(self) -> dict[str, Any]:
        """The contents of `checkpoint.json`."""
        record = json.loads((self.folder / RECORD).read_text(encoding="utf-8"))
        if record["format_version"] not in range(1, CHECKPOINT_VERSION + 1):
            raise UserError(
                f"{self.folder} has checkpoint format {record['format_version']}, and this version reads "
                f"formats up to {CHECKPOINT_VERSION}. Upgrade halo-vae."
            )
        if record["format_version"] == 1:
            record["latent_scale"] = _scale_of_format_1(record).to_record()
        _add_unrecorded_params(record.get("architecture", {}))
        _add_unrecorded_params(record.get("fixed_settings", {}).get("model", {}))
        return record

    def weights(self, ema: bool) -> Tensors:
        """The model's state dict, with the EMA weights or with the raw ones."""
        weights = read_tensors(self.folder / _WEIGHTS)
        return weights if ema else weights | read_tensors(self.folder / _RAW_WEIGHTS)

    def training_state(self) -> Tensors:
        """The state of the optimizers, the discriminator and the loss."""
        return read_tensors(self.folder / _TRAINING)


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


def _add_unrecorded_params(architecture: dict[str, Any]) -> None:
    for name in ("encoder_config", "decoder_config"):
        network = architecture.get("params", {}).get(name, {})
        for key, value in UNRECORDED_PARAMS.get(str(network.get("target")), {}).items():
            network["params"].setdefault(key, value)


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The part of a `training_state` whose names start with `prefix/`, without that start."""
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
