"""Every Triton kernel compiles for the GPUs that users have, with none of them here."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")

CAPABILITIES = ("80", "90", "120")
KERNELS = {
    *("prepare", "finish", "norm_backward"),
    *("strip_moments", "merge_moments", "interleave", "interleave_backward"),
}


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def compile_for(capability):
        command = [sys.executable, "-m", "tests.kernels.compile_for_gpus", capability]
        root = Path(__file__).parents[2]
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with ThreadPoolExecutor() as pool:
        return dict(zip(CAPABILITIES, pool.map(compile_for, CAPABILITIES), strict=True))


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_compiles_once_for_all_sizes(compiled, capability):
    kernels = compiled[capability]["kernels"]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert compiled[capability]["again"] == []
    for kernel in kernels:
        assert kernel["bytes"] > 0
        assert kernel["shared"] <= 48 * 1024  # what every GPU gives without being asked
        assert set(kernel["atomics"]) <= {"max", "min"}  # a sum would depend on the order
    assert {kernel["name"] for kernel in kernels if kernel["wide_loads"]} == KERNELS
