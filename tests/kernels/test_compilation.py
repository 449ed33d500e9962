"""Every Triton kernel compiles for the GPUs that users have, with none of them here."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers.paths import ROOT

pytest.importorskip("triton")

CAPABILITIES = ("80", "90", "120")
KERNELS = {
    "prepare",
    "spread",
    "collect",
    "finish",
    "average",
    "interleave_backward",
    "run_moments",
    "merge_moments",
    "group_affine",
    "norm_backward",
}
BY_WORDS = {
    "spread",
    "collect",
    "merge_moments",
}  # a thread holds so many values that it loads 4 bytes of each


def without_interpreter():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def compile_in_a_process(*arguments, environment):
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpus", *arguments]
    root = ROOT
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def compiled():
    def compile_for(capability):
        return json.loads(compile_in_a_process(capability, environment=without_interpreter()).stdout)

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
    assert {kernel["name"] for kernel in kernels if kernel["wide_loads"]} == KERNELS - BY_WORDS
    assert not any(kernel["narrow_loads"] for kernel in kernels if kernel["name"] in BY_WORDS)


def test_only_the_rms_norm_and_the_average_compile_again_for_another_width(compiled):
    assert sorted(compiled["90"]["wider"]) == ["average", "norm_backward", "prepare", "prepare"]


@pytest.mark.full
def test_a_process_says_once_that_it_compiles_and_only_if_it_does(tmp_path):
    environment = without_interpreter() | {"TRITON_CACHE_DIR": str(tmp_path)}
    logs = [compile_in_a_process("80", environment=environment).stderr for _ in range(2)]
    assert [log.count("Compiling GPU kernels") for log in logs] == [1, 0]
