import importlib.util
import os

import pytest
import torch

pytest_plugins = ["tests.helpers.fixtures"]

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers share the cores, where threads that spin while they wait slow each other many times over.
    os.environ["OMP_WAIT_POLICY"] = "passive"  # for the processes that tests start
    torch.set_num_threads(1)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

if importlib.util.find_spec("hypothesis"):  # `make gpu-check` runs without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
    settings.load_profile("seeded")


@pytest.fixture
def without_cpu_kernels(monkeypatch):
    """As after an install without a compiler."""
    monkeypatch.setattr("sgm.kernels.choice.has_cpu_kernels", lambda: False)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log file names that are not UTF-8, which workers cannot send."""
    report = yield
    report.sections = [(name, text.encode(errors="replace").decode()) for name, text in report.sections]
    return report
