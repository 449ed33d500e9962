"""What a command takes from its machine and its launcher: rank variables, threads and the allocator."""

import ctypes
import math
import os
import platform
from os import environ
from pathlib import Path

import psutil

from sgm.errors import UserError

# Each launcher's RANK, WORLD_SIZE and LOCAL_RANK. mpirun comes first, since it may run inside a Slurm step.
# SLURM_NTASKS would not do: a batch script that runs one process without srun has it too.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_DEFAULT_PORT = "29500"  # torchrun's
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def adopt_launcher() -> None:
    """Set torchrun's variables from those of `srun` or `mpirun`, if MASTER_ADDR says where the ranks meet."""
    if "LOCAL_SIZE" in environ:  # DeepSpeed's name
        environ.setdefault("LOCAL_WORLD_SIZE", environ["LOCAL_SIZE"])
    for rank, size, local_rank in _VARIABLES:
        if "RANK" not in environ and "MASTER_ADDR" in environ and int(environ.get(size, 1)) > 1:
            environ.update(RANK=environ[rank], WORLD_SIZE=environ[size], LOCAL_RANK=environ[local_rank])
            environ.setdefault("MASTER_PORT", _DEFAULT_PORT)

    launched = max(int(environ.get(size, 1)) for _, size, _ in _VARIABLES)
    if (tasks := int(environ.get("WORLD_SIZE", launched))) > 1 and "MASTER_ADDR" not in environ:
        raise UserError(
            f"This is one of {tasks} tasks, and each would run the whole job by itself. To join them, "
            "set MASTER_ADDR to the first task's machine, or start them with torchrun. If each has a job of "
            "its own, set WORLD_SIZE=1."
        )


def thread_count() -> int | None:
    """This rank's share of the machine's cores, or None where the user has set OMP_NUM_THREADS."""
    ranks = int(environ.get("LOCAL_WORLD_SIZE", 1))
    chosen = environ.get("OMP_NUM_THREADS")
    if chosen and not (chosen == "1" and ranks > 1 and _torchrun_chose_threads()):
        return None
    return max(1, _usable_cores() // ranks)


def _torchrun_chose_threads() -> bool:
    """torchrun sets OMP_NUM_THREADS=1 if the user has not. Its own initial environment tells who did."""
    if "TORCHELASTIC_RUN_ID" not in environ:
        return False
    try:
        return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
    except psutil.Error:  # torchrun is outside this container, or has gone
        return False


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        # A container sees all of its host's cores, but is throttled to its quota.
        quota, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # No such file, or a quota of "max".
        return cores
    return min(cores, math.ceil(quota / period))


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that each training step need not fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the maximum; the call above stops it from adapting
