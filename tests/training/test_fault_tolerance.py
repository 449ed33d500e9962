"""The watchdog over a job's ranks."""

import subprocess
import sys

import pytest
import torch

from sgm.errors import UserError
from sgm.training import fault_tolerance


@pytest.mark.full
def test_the_watchdog_ends_a_process_that_stops_making_progress():
    program = """
import time
from sgm.training.fault_tolerance import Watchdog
with Watchdog(timeout=2) as watchdog:
    for _ in range(30):
        time.sleep(0.1)
        watchdog.heartbeat()
    print("stalling", flush=True)
    time.sleep(60)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "stalling\n")
    assert "No progress for 2 seconds" in result.stderr


def test_a_lost_connection_comes_with_advice(monkeypatch):
    with pytest.raises(UserError, match=r"stalled or died.*\nReset"), fault_tolerance.Watchdog(60):
        raise torch.distributed.DistNetworkError("Reset")
    monkeypatch.setattr(fault_tolerance, "world_size", lambda: 2)
    with pytest.raises(RuntimeError) as caught, fault_tolerance.Watchdog(60):
        raise RuntimeError("Connection closed by peer")
    assert "stalled or died" in caught.value.__notes__[0]
