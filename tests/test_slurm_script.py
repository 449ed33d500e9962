"""examples/train.sbatch, against stand-ins for Slurm's programs."""

import os
import subprocess

import pytest

from tests.helpers.paths import ROOT


@pytest.mark.parametrize(("status", "afterwards"), [(0, ""), (1, ""), (143, "scontrol requeue 31234\n")])
def test_the_slurm_script_starts_the_tasks_and_requeues_a_job_that_ran_out_of_time(
    status, afterwards, tmp_path
):
    programs = {
        "scontrol": 'if [ "$1" = show ]; then printf "first\\nsecond\\n"; else echo "scontrol $*"; fi',
        "srun": f'printf "%s|" "$MASTER_ADDR:$MASTER_PORT" "$@"; exit {status}',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"SLURM_JOB_ID": "31234", "SLURM_JOB_NODELIST": "nodes", "SLURM_CPUS_PER_TASK": "4"}
    result = subprocess.run(
        ["bash", ROOT / "examples/train.sbatch", "args.save=my run"],
        env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", **variables},
        capture_output=True,
        text=True,
        timeout=60,
    )
    started = "first:21234|--cpus-per-task=4|python|train_video_vae.py|args.save=my run|"
    assert (result.returncode, result.stdout) == (status, started + afterwards)
