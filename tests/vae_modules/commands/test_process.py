import os
from pathlib import Path

import pytest

from tests.helpers.programs import TORCHRUN, python

COMMAND = Path(__file__).with_name("faulty_command.py")


def fail_on_two_ranks(fault):
    result = python(*TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=2", COMMAND, fault)
    assert result.returncode != 0
    assert result.stderr.count("Error: A mistake.") == 1
    assert f'{COMMAND.name}", line' not in result.stderr
    return result.stderr


def test_what_every_rank_says_is_printed_once():
    output = fail_on_two_ranks("every_rank")
    for line in ("A notice.", "Warning: Shared.", "Warning: From rank 0.", "Warning: From rank 1."):
        assert output.count(line) == 1


@pytest.mark.parametrize("fault", ["one_rank", pytest.param("before_joining", marks=pytest.mark.full)])
def test_one_ranks_mistake_stops_all(fault):
    fail_on_two_ranks(fault)


@pytest.mark.parametrize(
    ("name", "status", "output"), [("SIGINT", 130, "Interrupted.\n"), ("SIGTERM", 143, "")]
)
def test_a_signal_leaves_no_traceback_and_no_file(tmp_path, name, status, output):
    result = python(COMMAND, "interrupted", tmp_path / "out.txt", name)
    assert (result.returncode, result.stderr) == (status, output)
    assert not list(tmp_path.iterdir())


def test_sampling_imports_nothing_that_windows_lacks():
    program = """
import os, signal, sys, zoneinfo, torch, av, psutil
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
del os.sched_getaffinity, signal.SIGKILL, signal.SIGALRM, signal.sigwaitinfo, torch.distributed.HashStore
from vae_modules.commands import environment, sample_tasks, train
from sgm.util import initialize_context_parallel
initialize_context_parallel(1)
assert environment.thread_count() >= 1
sys.platform = "win32"
train.main([])
"""
    result = python("-c", program, env=os.environ | {"OMP_NUM_THREADS": ""})
    assert "Error: Training does not run on Windows" in result.stderr, result.stderr
