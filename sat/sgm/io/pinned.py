"""Pinned host memory: how much there is, getting it, and giving it back."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from sgm.errors import UserError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# Of all the machine's memory. Pinned pages cannot be swapped, so the system must keep some of its own.
_SHARE = 0.9
_WINDOWS_SHARE = 0.45  # its driver refuses at about half, under WSL too

_keepers: list[object] = []  # one for each `keeping_pinned` that is open


def pinnable_bytes() -> int:
    """How much more this machine can pin."""
    # PyTorch cannot say how much of what it has pinned is idle: before 2.13, its `active_bytes` never falls.
    release_pinned()
    held = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    memory = psutil.virtual_memory()
    is_windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
    cap = int(memory.total * (_WINDOWS_SHARE if is_windows else _SHARE))
    free = min(memory.available, cap - held)
    with suppress(OSError, ValueError):  # no container, or a limit of "max"
        free = min(free, int(_CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return max(0, free + held if _keepers else free)  # what is kept is the last step's, and serves this one


def pinned_bytes(size: int) -> Tensor:
    """A flat uint8 tensor in pinned memory, or a `UserError` if the system has no more."""
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if "memory" not in cause.lower():
            raise  # an earlier kernel's fault, which any CUDA call may report
        raise UserError(
            f"Cannot pin more host memory to spill to ({cause}). Name a folder to spill to as plan.offload, "
            "raise plan.memory, or close other programs."
        ) from error


def release_pinned() -> None:
    """Return to the system the pinned blocks that no tensor and no queued copy uses."""
    if _keepers:
        return
    if hasattr(torch._C, "_host_emptyCache"):  # older releases have no public name for it
        torch._C._host_emptyCache()
    elif torch.cuda.is_initialized():
        torch.accelerator.empty_host_cache()


@contextmanager
def keeping_pinned() -> Iterator[None]:
    """Put off `release_pinned` until the end, for a loop whose every step would pin the same again."""
    _keepers.append(object())
    try:
        yield
    finally:
        _keepers.pop()
        if torch.cuda.is_initialized():
            release_pinned()
