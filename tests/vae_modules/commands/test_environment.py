"""What a command takes from its launcher and its machine."""

import os
import sys

import pytest

from sgm.errors import UserError
from tests.helpers.programs import python
from vae_modules.commands import environment


@pytest.mark.parametrize(
    ("chosen", "ranks", "expected"), [("", 1, 8), ("", 3, 2), ("", 16, 1), ("3", 2, None)]
)
def test_ranks_share_the_cores_unless_told(monkeypatch, chosen, ranks, expected):
    monkeypatch.setattr(environment, "_usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert environment.thread_count() == expected


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux is known to keep a process's first environment"
)
@pytest.mark.parametrize(("by_user", "expected"), [({}, "4"), ({"OMP_NUM_THREADS": "1"}, "None")])
def test_torchruns_thread_count_is_told_from_the_users(by_user, expected):
    rank = f"exec(open({environment.__file__!r}).read()); _usable_cores = lambda: 8; print(thread_count())"
    launcher = (
        "import os, subprocess, sys;"
        "os.environ.update(OMP_NUM_THREADS='1', LOCAL_WORLD_SIZE='2', TORCHELASTIC_RUN_ID='test');"
        f"subprocess.run([sys.executable, '-c', {rank!r}])"
    )
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    assert python("-c", launcher, env=variables | by_user).stdout.strip() == expected


@pytest.mark.parametrize(("quota", "expected"), [("max 100000", 64), ("250000 100000", 3)])
def test_a_containers_quota_caps_the_cores(write, monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(environment, "_CPU_QUOTA", write(quota, "cpu.max"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert environment.thread_count() == expected


SRUN = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
MASTER = {"MASTER_ADDR": "first"}
JOINED = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("given", "added"),
    [
        (SRUN | MASTER, JOINED),
        (MPIRUN | MASTER | SRUN | {"SLURM_PROCID": "0"}, JOINED),
        (SRUN | {"WORLD_SIZE": "1"}, {}),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"} | MASTER, {}),
        (SRUN | MASTER | {"RANK": "9", "WORLD_SIZE": "16"}, {}),
        (JOINED | MASTER | {"LOCAL_SIZE": "2"}, {"LOCAL_WORLD_SIZE": "2"}),
    ],
    ids=["srun", "mpirun", "separate jobs", "batch script", "torchrun under srun", "deepspeed"],
)
def test_other_launchers_tasks_join_up(given, added, monkeypatch):
    monkeypatch.setattr(environment, "environ", dict(given))
    environment.adopt_launcher()
    assert environment.environ == given | added


@pytest.mark.parametrize("given", [SRUN, MPIRUN, {"RANK": "1", "WORLD_SIZE": "4"}])
def test_tasks_that_cannot_meet_are_refused(given, monkeypatch):
    monkeypatch.setattr(environment, "environ", dict(given))
    with pytest.raises(UserError, match=r"one of 4 tasks.*MASTER_ADDR.*WORLD_SIZE=1"):
        environment.adopt_launcher()
