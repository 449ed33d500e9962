"""Spilling: the stores, the planner's choice, and its estimates against what is really used."""

import gc
import multiprocessing
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.least_budgets import CASES, HISTORY_ONLY, Case
from benchmarks.least_budgets import least_budget as least_on_cuda
from benchmarks.measure import in_fresh_processes, peak_bytes
from sgm.errors import UserError
from sgm.io.stores import open_store
from sgm.volumes.boxes import Box
from sgm.volumes.spill import Spilled, on_device
from sgm.volumes.volume import TensorVolume
from tests.helpers.marks import full
from tests.helpers.memory import Watch, full_size, least_budget
from tests.helpers.models import (
    BY_CHUNKS,
    SPILL_ALL,
    assert_same,
    assert_same_gradients,
    gradients,
    model,
    noise,
    scheduled,
    weighted_sum,
)
from tests.helpers.spilling import file_bytes, stated, wide
from vae_modules import Plan

CPU = torch.device("cpu")


def spans(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2).map(lambda ends: range(*sorted(ends)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_store_returns_any_box_of_what_it_was_given(device, tmp_path):
    x = noise(2, 3, 4, 5, 7).to(device, torch.bfloat16)
    folders = [tmp_path] if device == "cpu" else [tmp_path, None]
    stores = [open_store(x.device, folder, 64, 256) for folder in folders]

    @given(st.tuples(*map(spans, x.shape[2:])), st.integers(1, 2**13))
    def check(box, slice_bytes):
        for store in stores:
            assert torch.equal(
                Spilled.of(TensorVolume(x), store, slice_bytes).read(Box(*box)), Box(*box).crop(x)
            )

    check()
    assert file_bytes(stores[:1]) < 3 * x.nbytes  # freed blocks are used again


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cogvideox", "wan22"])
def test_pinned_memory_gives_the_result_and_gradients_of_the_device(name):
    def step():
        vae, x = model(name, Plan(chunk_frames=8)).cuda(), noise(1, 3, 21, 32, 32).cuda()
        vae.checkpoint_activations = True
        y = vae.train()(x, seeds=[0])[1]
        weighted_sum(y).backward()
        return y, gradients(vae)

    expected, expected_gradients = step()
    with scheduled(**BY_CHUNKS, **SPILL_ALL):
        y, ours = step()
    assert_same(y, expected)
    assert_same_gradients(ours, expected_gradients)


@pytest.mark.parametrize("task", ["encode", *full("decode")])
@torch.no_grad()
def test_a_budget_that_only_spilling_meets_holds_on_the_device_and_on_disk(task, tmp_path, files):
    vae, x = wide(), noise(1, 3, 9, 192, 192).float()
    z = noise(1, 2, 5, 96, 96).float()
    run = (lambda: vae.decode(z)) if task == "decode" else (lambda: vae.encode(x, seeds=[0]))
    expected, on_device_alone = run(), least_budget(vae, run)
    least = least_budget(vae, run, offload=tmp_path)
    assert least < on_device_alone

    vae.plan = Plan(memory=least, offload=tmp_path)
    with Watch() as watch:
        assert_same(run(), expected, 1e-5)
    assert watch.peak <= least
    estimated = stated(vae.describe_plan(task, 9, 192, 192), "Disk")
    assert 0.4 * estimated <= file_bytes(files) <= estimated
    assert not list(tmp_path.iterdir())


def resident_peak(with_gradients, folder):
    vae, z = wide(), noise(1, 2, 9, 128, 128).float().requires_grad_()

    @torch.set_grad_enabled(with_gradients)
    def run():
        y = vae.decode(z)
        if with_gradients:
            y.mean().backward()

    on_device_alone = least_budget(vae, run)
    vae.plan = Plan(memory=max(least_budget(vae, run, offload=folder), 150 * 2**20), offload=folder)
    return peak_bytes(run, "cpu"), vae.plan.memory, on_device_alone


@pytest.mark.full
@pytest.mark.parametrize("with_gradients", [False, True])
def test_the_process_itself_stays_within_a_budget_that_spills(with_gradients, tmp_path):
    ((peak, budget, on_device_alone),) = in_fresh_processes(resident_peak, with_gradients, str(tmp_path))
    assert peak <= budget < on_device_alone


@pytest.mark.parametrize("case", CASES, ids=str)
def test_large_decodes_are_accepted_within_small_budgets(case):
    assert least_on_cuda(case) <= case.gibibytes * 2**30


@pytest.mark.full
@pytest.mark.parametrize("case", [*CASES, HISTORY_ONLY], ids=str)
def test_large_decodes_keep_their_budgets_on_meta_tensors(case):
    vae, decode = case.build("meta")
    vae.plan = Plan(memory=case.gibibytes * 2**30)
    with Watch() as watch:
        decode()
    assert 0.3 * vae.plan.memory < watch.peak <= vae.plan.memory


@pytest.mark.parametrize("name", ["wan2_1", *full("wan2_2", "cogvideox", "flux")])
def test_a_store_is_asked_for_whole_rows(name, monkeypatch):
    """Each part of a cut row would be a copy of its own: millions, for a video."""
    cut, runs = [], Spilled._runs

    def watched(spilled, box):
        cut.append(len(box.columns) < spilled.shape[-1])
        return runs(spilled, box)

    monkeypatch.setattr(Spilled, "_runs", watched)
    _, decode = Case(name, (1 if name == "flux" else 9, 704, 1280), False, 0).build("meta")
    with scheduled(**SPILL_ALL | {"slice_bytes": 2**27}):
        decode()
    assert cut and not any(cut)


def test_the_planner_spills_no_more_than_it_must_and_says_what():
    vae = full_size("cogvideox")

    def described(memory, **options):
        return vae.describe_plan("decode", *HISTORY_ONLY.size, plan=Plan(memory=memory), **options)

    assert described("1TiB").splitlines()[:-1] == described(None).splitlines()[:-1]
    assert "Spilled" not in described("30GiB")
    history, activations = described(f"{HISTORY_ONLY.gibibytes}GiB"), described("3GiB")
    assert re.search(r"Spilled: +history\n", history)
    assert re.search(r"Spilled: +history and the larger activations\n", activations)
    for row in ("Host memory", "Extra traffic"):
        assert 0 < stated(history, row) < stated(activations, row)
    assert "from the whole graph" in described("9TiB", gradients=True)
    assert "each chunk" in described("160GiB", gradients=True)


@torch.no_grad()
def test_the_cpu_spills_only_to_a_folder_and_the_refusal_says_so():
    vae = wide()
    vae.plan = Plan(memory="40MiB")
    with pytest.raises(UserError, match=r"With a folder to spill to \(plan.offload\), \S+ would do"):
        vae.decode(noise(1, 2, 5, 96, 96))


@torch.no_grad()
def test_too_little_disk_is_refused_before_any_work_but_can_be_described(tmp_path, monkeypatch):
    vae, z = wide(), noise(1, 2, 5, 96, 96).float()
    vae.plan = Plan(memory=least_budget(vae, lambda: vae.decode(z), offload=tmp_path), offload=tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with (
        pytest.raises(UserError, match=r"needs \S+MiB of disk space in .*, and 1MiB is free"),
        Watch() as watch,
    ):
        vae.decode(z)
    assert watch.peak == 0
    assert stated(vae.describe_plan("decode", 9, 192, 192), "Disk") > usage.free


@torch.no_grad()
def test_a_file_in_the_folders_place_is_named(tmp_path):
    (tmp_path / "taken").write_text("mine")
    vae = model("wan21", Plan(offload=tmp_path / "taken"))
    with scheduled(**SPILL_ALL), pytest.raises(UserError, match=r"Cannot spill to .*taken"):
        vae.decode(noise(1, 4, 1, 2, 2))
    assert (tmp_path / "taken").read_text() == "mine"


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@torch.no_grad()
def test_a_full_disk_gives_the_error_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: Path("/dev/full").open("r+b"))  # noqa: SIM115
    vae = model("wan21", Plan(offload=tmp_path))
    with scheduled(**SPILL_ALL), pytest.raises(UserError, match=r"Cannot spill to .*No space left"):
        vae.decode(noise(1, 4, 1, 2, 2))
    gc.collect()


def spill_and_die(folder):
    x = noise(1, 4, 4, 32, 32)
    spilled = Spilled.of(TensorVolume(x), open_store(CPU, Path(folder), 2**12, 0), 2**20)
    assert torch.equal(on_device(spilled), x)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_process_leaves_no_file(tmp_path):
    process = multiprocessing.get_context("fork").Process(target=spill_and_die, args=(tmp_path / "new",))
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    assert not list((tmp_path / "new").iterdir())
