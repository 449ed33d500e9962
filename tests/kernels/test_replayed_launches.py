"""Triton kernels in recordings: run where they can be, and launched on a stub of the driver."""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import stub_cuda
from benchmarks.measure import in_fresh_processes
from benchmarks.setting import GPU_SIZES, Setting
from benchmarks.speed import our_run
from sgm.inference import Runner
from sgm.layers import Conv, GroupNorm, Head, Network
from tests.helpers.devices import DEVICE
from tests.helpers.replay import assert_replays_exactly, counting
from vae_modules import Plan

pytestmark = pytest.mark.triton


class Small(Network):
    __module__ = "sgm.layers"  # a user's own network is never recorded

    def __init__(self):
        super().__init__()
        self.in_channels = self.out_channels = 4
        self.conv, self.head = Conv(4, 4, 1), Head(GroupNorm(2, 4), Conv(4, 4, 3))

    def stages(self):
        return [self.conv, self.head]


@torch.no_grad()
def test_kernels_are_replayed_bit_for_bit():
    network, runner = Small().to(DEVICE), Runner(Plan(kernels="triton", chunk_frames=2))
    assert_replays_exactly(lambda x: runner(network, x), (1, 4, 4, 3, 2))


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("family", ["cogvideox", "wan2_2", "flux2"])
@torch.no_grad()
def test_the_routes_of_full_size_models_can_be_recorded(family, dtype):
    """A table that is cached without `cached_constant` would quietly make every chunk run directly."""
    frames, *sides = GPU_SIZES[family]["decode"]
    setting = Setting(family, (min(frames, 9), *sides), "meta", dtype, repeats=1)
    vae = setting.ours()
    for task in ("decode", "encode"):
        run = our_run(setting, task, vae)
        run()
        run()
        with mock.patch.object(Conv, "forward", side_effect=AssertionError("ran directly")):
            run()


def as_addresses(value):
    if isinstance(value, tuple):
        return [*map(as_addresses, value)]
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


@torch.no_grad()
def launches_of_three_calls():
    """Each launch's kernel, grid and arguments. A meta tensor's address is its offset."""
    network, x = Small().to("meta"), torch.empty(1, 4, 4, 3, 2, device="meta")
    with tempfile.TemporaryDirectory() as folder, counting() as replays:
        reached_driver = stub_cuda.install(Path(folder))
        from triton.backends.nvidia.driver import CudaLauncher

        calls, launch = [], CudaLauncher.__call__

        def log(launcher, *args):
            calls[-1].append(repr((id(launcher), args[:3], as_addresses(args[9:]))))
            launch(launcher, *args)

        CudaLauncher.__call__ = log
        for _ in range(3):
            calls.append([])
            Runner(Plan(chunk_frames=2))(network, x)
        return calls, len(replays), reached_driver()


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a shared library")
def test_a_replay_launches_the_same_variants_with_the_same_arguments(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (direct, recorded, replayed), replays, reached_driver = in_fresh_processes(launches_of_three_calls)[0]
    assert replays == 2
    assert direct == recorded == replayed
    assert reached_driver == 3 * len(direct) > 0
