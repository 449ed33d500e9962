"""How many threads a command computes with."""

import math
import os
from pathlib import Path

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def thread_count() -> int | None:
    """This rank's share of the machine's cores, or None where the user has set OMP_NUM_THREADS."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    chosen = os.environ.get("OMP_NUM_THREADS")
    if chosen and not (chosen == "1" and ranks > 1 and _torchrun_chose_threads()):
        return None
    return max(1, _usable_cores() // ranks)


def _torchrun_chose_threads() -> bool:
    """torchrun sets OMP_NUM_THREADS=1 if the user has not. Only the environment it began with tells which."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    try:
        variables = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    except OSError:
        return False
    return not any(variable.startswith(b"OMP_NUM_THREADS=") for variable in variables)


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        # A container sees all of its host's cores, but is throttled to its quota.
        quota, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # No such file, or a quota of "max".
        return cores
    return min(cores, math.ceil(quota / period))
