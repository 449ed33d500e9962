"""How to run a model. Nothing here changes the result, `tiles` aside."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sgm.errors import UserError
from sgm.io.files import user_path
from sgm.volumes.boxes import ceil_div

KERNELS = ("auto", "plain", "compiled", "triton")
DEFAULT_TILE = 256

_UNITS = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", start=1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", start=1)},
}


@dataclass(frozen=True)
class Plan:
    """How to run a model: over which ranks, in which chunks, and within how much memory.

    Attributes:
        time, height, width: Ranks along each axis. The job's remaining ranks are data-parallel replicas.
        chunk_frames: Video frames at a time, rounded up to whole norm windows.
        micro_batch: Clips at a time.
        memory: A rank's peak above the loaded weights, in bytes or as text such as "6GiB".
        tiles: True, or a tile's side in pixels, to run overlapping tiles separately. Approximate.
        kernels: "auto" for the fast paths, "plain" for none, "triton" to insist on the Triton kernels,
            "compiled" for norms made by `torch.compile` instead.
        offload: Where history and activations go when nothing else fits in `memory`. By default that is host
            memory on CUDA, and nowhere on the CPU. False forbids it, and a folder means a file there.

    Example:
        >>> vae = load_vae("model", plan=Plan(memory="6GiB"))
        >>> Plan(time=2, height=2).ranks  # for torchrun to start, or a multiple
        4
    """

    time: int = 1
    height: int = 1
    width: int = 1
    chunk_frames: int | None = None
    micro_batch: int | None = None
    memory: int | str | None = None
    tiles: bool | int | None = None
    kernels: str = "auto"
    offload: bool | str | Path | None = None

    def __post_init__(self) -> None:
        for name in ("time", "height", "width"):
            _check_count(name, getattr(self, name))
        for name in ("chunk_frames", "micro_batch"):
            if getattr(self, name) is not None:
                _check_count(name, getattr(self, name))
        if self.memory is not None:
            parse_bytes(self.memory)
        if not isinstance(self.tiles, bool | None):
            _check_count("tiles", self.tiles)
        if self.kernels not in KERNELS:
            raise UserError(f"plan.kernels is {self.kernels!r}. Choose one of: {', '.join(KERNELS)}.")
        if not isinstance(self.offload, bool | str | os.PathLike | None) or self.offload == "":
            raise UserError(f"plan.offload is {self.offload!r}. Give a folder to spill to, or false.")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The ranks along time, height and width."""
        return self.time, self.height, self.width

    @property
    def ranks(self) -> int:
        """How many ranks share a clip."""
        return self.time * self.height * self.width

    @property
    def memory_bytes(self) -> int | None:
        """`memory` in bytes, or None without a budget."""
        return None if self.memory is None else parse_bytes(self.memory)

    @property
    def offload_folder(self) -> Path | None:
        """The folder that `offload` names, if any."""
        return None if isinstance(self.offload, bool | None) else user_path(self.offload)

    def may_spill(self, device: torch.device) -> bool:
        """Whether a model on `device` has anywhere to spill to. Tiles never spill."""
        has_place = self.offload_folder is not None or device.type in ("cuda", "meta")
        return has_place and self.offload is not False and not self.tiles

    @property
    def tile_side(self) -> int | None:
        """A tile's side in pixels, or None without tiles."""
        return DEFAULT_TILE if self.tiles is True else self.tiles or None


def parse_bytes(amount: int | str) -> int:
    """The bytes in a size such as "6GiB", "8GB" or 4096."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?)\s*([a-z]*)", str(amount).strip().lower())
    size = int(float(match[1]) * _UNITS.get(match[2] or "b", 0)) if match else 0
    if size <= 0:
        raise UserError(f"plan.memory is {amount!r}. Give a positive size such as 6GiB, 500MiB or 8GB.")
    return size


def format_bytes(size: int) -> str:
    """The size as `parse_bytes` reads it, rounded up so that it still suffices as a budget."""
    unit = next((name for name in ("TiB", "GiB", "MiB", "KiB") if size >= _UNITS[name.lower()]), "B")
    return f"{ceil_div(size * 100, _UNITS[unit.lower()]) / 100:g}{unit}"


def _check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UserError(f"plan.{name} is {value!r}. Give a whole number of at least 1.")
