"""The examples of docs/extending.md, and of examples/train.sbatch."""

import os
import re
import subprocess

import numpy as np
import pytest

from tests.helpers.paths import ROOT
from tests.helpers.training import QUICK, TINY, assert_identical, curves, everything_saved, train


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)


def test_the_four_examples_train_together_and_resume(tmp_path, monkeypatch):
    (tmp_path / "my_parts.py").write_text("\n\n".join(blocks("python")))
    monkeypatch.syspath_prepend(tmp_path)
    files = [tmp_path / f"{index}.yaml" for index in range(4)]
    for file, text in zip(files, blocks("yaml"), strict=True):
        file.write_text(text)
    for seed in range(2):
        np.save(
            tmp_path / f"{seed}.npy",
            np.random.default_rng(seed).integers(256, size=(8, 16, 16, 3), dtype="u1"),
        )

    shrink = [word for word in TINY if not word.startswith("data.")]
    for name, steps in (("unbroken", 3), ("resumed", 1), ("resumed", 3)):
        words = f"args.train_data={tmp_path}", "args.lr_decay_iters=3", f"args.train_iters={steps}"
        train(tmp_path / name, *words, files=[*QUICK, *files], shrink=shrink)
        if steps == 1:
            first = everything_saved(tmp_path / name)
    state = everything_saved(tmp_path / "resumed")
    assert_identical(state, everything_saved(tmp_path / "unbroken"))
    for name in ("loss/terms.preview.term.to_rgb.weight", "adversarial/discriminator.2.weight"):
        assert not state[name].equal(first[name])
    last = {tag: values[3] for tag, values in curves(tmp_path / "unbroken").items()}
    assert last["train/preview"] > 0 and last["train/regularizer/commitment"] > 0 and last["train/hinge"] > 0


@pytest.mark.parametrize(("status", "requeues"), [(0, False), (1, False), (143, True)])
def test_the_slurm_script_starts_the_tasks_and_requeues_a_job_that_ran_out_of_time(
    status, requeues, tmp_path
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
    assert (result.returncode, result.stdout) == (status, started + "scontrol requeue 31234\n" * requeues)
