"""The training command under real launchers, with real signals."""

import base64
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from sgm.runs.folder import list_checkpoints, newest_whole
from tests.helpers.paths import ROOT
from tests.helpers.training import GAN, QUICK, TINY, assert_identical, everything_saved, train

RUN = [*GAN, "args.lr_decay_iters=100", "args.save_interval=2", "args.eval_interval=0"]
ENDLESS = "args.train_iters=100000"
TORCHRUN = ["-m", "torch.distributed.run"]
TWO_RANKS = [*TORCHRUN, "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"]


class Launch:
    def __init__(self, log, launcher, arguments):
        self._log = log
        with log.open("w") as output:
            self.process = psutil.Popen(
                [sys.executable, *launcher, ROOT / "train_video_vae.py", "--base", *QUICK, *TINY, *arguments],
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            )
        self._descendants = []

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.002)
        self._descendants = self.process.children(recursive=True)

    def finish(self, timeout=300):
        return self.process.wait(timeout)

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self._descendants += self.process.children(recursive=True)
        for process in (self.process, *self._descendants):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


@pytest.fixture
def launch(tmp_path, data):
    launches = []

    def start(name, *overrides, launcher=TWO_RANKS):
        arguments = [data, *RUN, f"args.save={tmp_path / name}", *overrides]
        launches.append(Launch(tmp_path / f"{len(launches)}.log", launcher, arguments))
        return launches[-1]

    yield start
    for each in launches:
        each.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def newest_step(run):
    return int(list_checkpoints(run)[0].folder.name)


@pytest.mark.full
def test_sigterm_to_torchrun_saves_and_the_run_goes_on_from_there(launch, tmp_path, data):
    job = launch(
        "run", ENDLESS, "plan.time=2", "args.num_workers=1", "args.save_interval=0", "args.log_interval=2"
    )
    job.wait_for(lambda: "Step 2:" in job.output)
    job.process.terminate()
    job.finish()
    assert job.output.count("Stopped by SIGTERM and saved") == 1, job.output

    stopped = int((tmp_path / "run/latest").read_text())
    train(tmp_path / "run", data, *RUN, f"args.train_iters={stopped + 1}")
    state = everything_saved(tmp_path / "run")
    assert stopped >= 2 and state["discriminator_optimizer/conv_out.bias/step"] == stopped  # it began at 1


@pytest.mark.full
def test_sigkill_during_a_save_and_between_saves_changes_nothing(launch, tmp_path):
    run, common = (
        tmp_path / "run",
        ["args.train_iters=60", "plan.time=2", "deepspeed.zero_optimization.stage=2"],
    )
    for moment in (lambda: (run / "4").exists() and any(run.glob(".partial*")), (run / "20").exists):
        job = launch("run", *common)
        job.wait_for(moment)
        job.kill()
    step, job = newest_step(run), launch("run", *common)
    assert job.finish() == 0 and job.output.count(f"Resuming from step {step}\n") == 1, job.output
    assert launch("unbroken", *common).finish() == 0
    assert_identical(everything_saved(run), everything_saved(tmp_path / "unbroken"))


@pytest.mark.full
@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL], ids=["stalled", "dead"])
def test_a_lost_rank_ends_the_job(fate, launch, tmp_path):
    job = launch("run", ENDLESS, "plan.time=2", "args.timeout=20")
    job.wait_for((tmp_path / "run/latest").exists)
    job.process.children()[-1].send_signal(fate)
    assert job.finish(timeout=20 + 30 + 15) != 0  # torchrun gives a rank 30 s to heed SIGTERM
    assert "a rank has stalled or died" in job.output, job.output
    assert newest_whole(tmp_path / "run") is not None


@pytest.mark.full
def test_a_second_job_is_refused_until_the_first_ones_launcher_is_killed(launch, tmp_path, data):
    first = launch("run", ENDLESS)
    first.wait_for((tmp_path / "run/latest").exists)
    second = launch("run", ENDLESS, launcher=[])
    assert second.finish() == 1 and "Another job is training" in second.output
    assert "Traceback" not in second.output
    first.process.kill()
    time.sleep(3)
    step = newest_step(tmp_path / "run")
    assert train(tmp_path / "run", data, *RUN, f"args.train_iters={step + 1}").resumed_from == step


@pytest.mark.full
def test_two_launchers_train_as_one_process_does(launch, tmp_path, data):
    cluster = [
        *TORCHRUN,
        "--nnodes=2",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    common = ["args.train_iters=3", "deepspeed.optimizer.params.eps=1e-3"]
    nodes = [launch("run", *common, "plan.time=2", launcher=[*cluster, f"--node_rank={n}"]) for n in (0, 1)]
    assert [node.finish() for node in nodes] == [0, 0], nodes[0].output + nodes[1].output
    train(tmp_path / "alone", data, *RUN, *common)
    torch.testing.assert_close(everything_saved(tmp_path / "run"), everything_saved(tmp_path / "alone"))


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepspeed", "srun"])
def test_other_launchers_train_as_one_process_does(name, launch, tmp_path, data, monkeypatch):
    port, common = free_port(), ["args.train_iters=3", "deepspeed.optimizer.params.eps=1e-3"]
    with monkeypatch.context() as patch:
        if name == "deepspeed":
            ranks = base64.urlsafe_b64encode(b'{"localhost": [0, 1]}').decode()
            options = [f"--world_info={ranks}", "--master_addr=127.0.0.1", f"--master_port={port}"]
            jobs = [
                launch("run", *common, "plan.time=2", launcher=["-m", "deepspeed.launcher.launch", *options])
            ]
        else:
            jobs, shared = [], {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "SLURM_STEP_NUM_TASKS": 2}
            for task in (0, 1):
                for variable, value in (shared | {"SLURM_PROCID": task, "SLURM_LOCALID": task}).items():
                    patch.setenv(variable, str(value))
                jobs.append(launch("run", *common, "plan.time=2", launcher=[]))
    assert not any(job.finish() for job in jobs), [job.output for job in jobs]
    train(tmp_path / "alone", data, *RUN, *common)
    torch.testing.assert_close(everything_saved(tmp_path / "run"), everything_saved(tmp_path / "alone"))
