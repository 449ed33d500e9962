"""Other launchers' environment variables, under torchrun's names, which the rest of the code reads."""

import logging
from os import environ

logger = logging.getLogger(__name__)

# Each launcher's RANK, WORLD_SIZE and LOCAL_RANK. mpirun comes first, since it may run inside a Slurm step.
# SLURM_NTASKS would not do: a batch script that runs one process without srun has it too.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_DEFAULT_PORT = "29500"  # torchrun's


def adopt_launcher() -> None:
    """Make the tasks of `srun` or `mpirun` the ranks of one job, if MASTER_ADDR says where they meet."""
    if "LOCAL_SIZE" in environ:  # DeepSpeed's name
        environ.setdefault("LOCAL_WORLD_SIZE", environ["LOCAL_SIZE"])
    for rank, size, local_rank in _VARIABLES:
        if "RANK" not in environ and "MASTER_ADDR" in environ and int(environ.get(size, 1)) > 1:
            environ.update(RANK=environ[rank], WORLD_SIZE=environ[size], LOCAL_RANK=environ[local_rank])
            environ.setdefault("MASTER_PORT", _DEFAULT_PORT)

    tasks = max(int(environ.get(size, 1)) for size in ("WORLD_SIZE", *(names[1] for names in _VARIABLES)))
    if tasks > 1 and "MASTER_ADDR" not in environ:
        logger.warning(
            "This is one of %d tasks, and each will run the whole job by itself. To make them one job, set "
            "MASTER_ADDR to the first task's machine, or start them with torchrun.",
            tasks,
        )
