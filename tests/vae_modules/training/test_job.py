"""`vae_modules.train` as a function in someone else's program."""

import gc
import logging
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import vae_modules
from sgm.config import load_config
from sgm.data import ClipDataset
from sgm.data.dataset import Sample
from sgm.errors import UserError, option
from tests.helpers.programs import TORCHRUN, python
from tests.helpers.training import LOSS, QUICK, TINY, curves, everything_saved, train

HERE = "tests.vae_modules.training.test_job"


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "sgm", "vae_modules", "DeepSpeed", "sat")]
    return {
        "logging": [(each.level, each.propagate, each.handlers[:], each.filters[:]) for each in loggers],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "cudnn": (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
        "threads": (
            torch.get_num_threads(),
            {each.name for each in threading.enumerate() if each.name.startswith(("watchdog", "checkpoint"))},
        ),
        "random": torch.get_rng_state().tolist(),
        "gradients": torch.is_grad_enabled(),
        "environment": dict(os.environ),
        "group": torch.distributed.is_initialized(),
        "spelling": option("frame_folders"),
    }


def test_the_result_describes_the_run(tmp_path, data):
    first = train(tmp_path, data, "args.train_iters=1")
    assert (first.folder, first.step, first.resumed_from, first.best_step) == (tmp_path, 1, None, 1)
    second = train(tmp_path, data, "args.train_iters=2")
    assert (second.step, second.resumed_from) == (2, 1)
    assert str(second.best_step) == (tmp_path / "best").read_text()
    assert second.best_psnr == pytest.approx(curves(tmp_path)["training_videos/psnr"][second.best_step])


@torch.no_grad()
def test_the_process_and_the_config_stay_as_they_were(tmp_path, data):
    train(tmp_path / "first", data, "args.train_iters=0")  # DeepSpeed and SAT set up their loggers on import
    config = load_config(QUICK, [*TINY, data, f"args.save={tmp_path / 'run'}", "args.train_iters=1"])
    config.merge({"args": {"mode": "finetune"}}, "a file")  # a key that reading removes
    values = config.to_dict()
    before = process_state()
    vae_modules.train(config)
    assert process_state() == before and config.to_dict() == values
    with pytest.raises(UserError, match="None of the videos"):
        train(tmp_path / "failed", data, "data.params.num_frames=61")
    assert process_state() == before


def test_any_thread_may_train(tmp_path, data):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train, tmp_path, data, "args.train_iters=1").result().step == 1


@pytest.mark.parametrize("zero", [0, 2])
def test_the_trained_model_is_freed(zero, tmp_path, data):
    weights = []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: weights.extend(map(weakref.ref, module.parameters(recurse=False)))
    ):
        train(tmp_path, data, "args.train_iters=1", f"deepspeed.zero_optimization.stage={zero}")
    gc.collect()
    assert weights and not [each for each in weights if each() is not None]


def terminating_l1():
    def loss(a, b):
        signal.raise_signal(signal.SIGTERM)
        return (a - b).abs().mean()

    return loss


def test_sigterm_saves_the_step_and_ends_the_program(tmp_path, data):
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, data, "args.train_iters=5", f"{LOSS}.pixel_config.target={HERE}.terminating_l1")
    assert (tmp_path / "latest").read_text() == "1"


def test_only_a_config_is_taken():
    with pytest.raises(UserError, match=r"is a dict.*load_config"):
        vae_modules.train({"args": {}})
    with pytest.raises(UserError, match="nearest valid key is plan"):
        vae_modules.train(load_config(QUICK, ["plna.time=2"]))


class StalledClips(ClipDataset):
    def sample(self, *_):
        return Sample(None, None, {Path("x.mp4"): f"Raise {option('timeout')}."})


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.full)])
def test_a_message_names_the_configs_key_even_from_a_spawned_worker(workers, tmp_path, data, monkeypatch):
    if workers:
        spawning = partial(DataLoader, multiprocessing_context="spawn")
        monkeypatch.setattr("sgm.data.clips.loader.DataLoader", spawning)
    shrink = [f"data.target={HERE}.StalledClips", *TINY]
    with pytest.raises(UserError, match=r"Raise data\.params\.timeout\."):
        train(tmp_path, data, f"args.num_workers={workers}", shrink=shrink)


def test_the_function_is_imported_without_deepspeed_or_sat():
    program = "import sys; from vae_modules import train; print({'deepspeed', 'sat'} & sys.modules.keys())"
    assert python("-c", program).stdout == "set()\n"


@pytest.mark.full
def test_ranks_train_twice_as_one_process_does(tmp_path, data):
    words = [*TINY, data, "args.lr_decay_iters=2", "deepspeed.optimizer.params.eps=1e-3"]
    (tmp_path / "program.py").write_text("""
import sys
from sgm.config import load_config
from vae_modules import train
for steps in (1, 2):
    result = train(load_config(["configs/*.yaml"], [*sys.argv[1:], f"args.train_iters={steps}"]))
assert (result.resumed_from, result.step) == (1, 2) and result.best_psnr is not None
""")
    launcher = [*TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=2", "program.py"]
    job = python(*launcher, *words, "args.save=ranks", "plan.time=2", cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    train(tmp_path / "alone", *words, "args.train_iters=2")
    torch.testing.assert_close(everything_saved(tmp_path / "ranks"), everything_saved(tmp_path / "alone"))
