"""What training does differently on a GPU, with stand-ins for one."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.speed import our_run
from sgm.training.settings import BatchShape, DeepSpeedSettings
from tests.helpers.models import cogvideox, noise
from tests.helpers.training import train


def test_a_pass_seeds_the_cpus_generator_and_its_own_gpus(monkeypatch):
    from sgm.training.repeatability import seed_global_generators

    gpus = (torch.Generator().manual_seed(1), torch.Generator().manual_seed(1))
    monkeypatch.setattr(torch.cuda, "default_generators", gpus)
    with torch.random.fork_rng(devices=[]):
        seed_global_generators(7, torch.device("cuda", 1))
        assert [each.initial_seed() for each in (torch.default_generator, *gpus)] == [7, 1, 7]


@pytest.mark.parametrize(("device", "expected"), [("cpu", {"deepspeed_shm_comm": False}), ("cuda:1", {})])
def test_deepspeeds_operators_are_probed_on_the_cpu_only(device, expected, monkeypatch):
    from sgm.training import engine

    table = {}
    deepspeed = SimpleNamespace(
        ops=SimpleNamespace(__compatible_ops__=table), initialize=lambda *_, **__: [None]
    )
    monkeypatch.setattr(engine, "deepspeed", deepspeed)
    module = SimpleNamespace(parameters=lambda: iter([SimpleNamespace(device=torch.device(device))]))
    engine._initialize(module, None, DeepSpeedSettings(), BatchShape(1, 1, 1))
    assert table == expected


def test_the_benchmark_and_the_command_choose_cudnns_algorithms_alike(tmp_path, data):
    seen = {}

    def watch(name, run):
        flags = seen[name] = set()
        with torch.nn.modules.module.register_module_forward_pre_hook(
            lambda *_: flags.add(torch.backends.cudnn.deterministic)
        ):
            run()
        assert not torch.backends.cudnn.deterministic

    setting = SimpleNamespace(video=lambda: noise(1, 3, 1, 4, 4))
    watch("benchmark", our_run(setting, "train", cogvideox()))
    watch("command", lambda: train(tmp_path, data, "args.train_iters=1"))
    assert seen == {"benchmark": {True}, "command": {True}}
