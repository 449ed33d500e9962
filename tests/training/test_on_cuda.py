"""What training does differently on a GPU. Tests that are not marked `gpu` have stand-ins for one."""

from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.speed import our_run
from sgm.training.settings import BatchShape, DeepSpeedSettings
from tests.helpers.models import cogvideox, noise
from tests.helpers.training import (
    ADVERSARIAL,
    GAN,
    LOSS,
    everything_saved,
    train,
)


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


@pytest.mark.gpu
@pytest.mark.parametrize("zero", [0, 2])
@pytest.mark.parametrize("half", ["fp16", "bf16"])
def test_half_precision_on_cuda_learns_as_float32_does_and_resumes(half, zero, tmp_path, data, resnet_folder):
    recipe = [data, *GAN, f"{ADVERSARIAL}.start_step=30", "args.lr_decay_iters=40", "args.num_workers=1"]
    recipe += [f"{LOSS}.perceptual_config.target=sgm.training.losses.PerceptualLoss"]
    recipe += [
        f"{LOSS}.perceptual_config.params={{backbone: resnet18, weight: 0.1, weights: {resnet_folder}}}"
    ]
    recipe += [f"deepspeed.zero_optimization.stage={zero}", "args.checkpoint_activations=true"]
    train(tmp_path / "full", *recipe, "args.train_iters=40")
    for steps in (35, 40):
        train(tmp_path / "half", *recipe, f"deepspeed.{half}.enabled=true", f"args.train_iters={steps}")

    full, halved = (
        EventAccumulator(str(tmp_path / name / "tensorboard")).Reload().Scalars("training_videos/psnr")
        for name in ("full", "half")
    )
    assert [event.step for event in halved] == [0, 35, 40]
    assert halved[-1].value > halved[0].value + 1 and abs(halved[-1].value - full[-1].value) < 1
    state = everything_saved(tmp_path / "half")
    assert all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in state.values())
    assert state["discriminator_optimizer/conv_out.bias/step"] > 5
