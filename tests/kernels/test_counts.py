"""The full-size models on meta tensors, which take the GPU's path and hold no value to wait for."""

import pytest
import torch

from benchmarks.roofline import TARGETS, count
from benchmarks.setting import GPU_SIZES, Setting
from benchmarks.speed import our_run, peer_run
from tests.core.test_memory import Watch, least_budget
from vae_modules import Plan


def on_meta(family, task):
    return Setting(family, GPU_SIZES[family][task], "meta", torch.bfloat16, 1)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        pytest.param(family, task, marks=[pytest.mark.full] * ((family, task) != ("wan", "train")))
        for family in TARGETS
        for task in TARGETS[family]
    ],
)
def test_the_roofline_count_meets_its_target(family, task):
    counter = count(on_meta(family, task), task)
    assert {"prepare", "finish"} <= counter.operators.keys()
    assert counter.total.seconds <= TARGETS[family][task]


@pytest.mark.full
@pytest.mark.parametrize(("family", "share"), [("cogvideox", 0.5), ("wan", 1)])  # Wan's history alone is half
@torch.no_grad()
def test_a_decode_holds_less_than_diffusers_does_and_keeps_its_budgets(family, share):
    setting = on_meta(family, "decode")
    vae = setting.ours()

    def peak(run):
        with Watch() as watch:
            run()
        return watch.peak

    decode = our_run(setting, "decode", vae)
    assert peak(decode) < share * peak(peer_run(setting, "decode", setting.peer()))
    least = least_budget(vae, decode, offload=False)
    for budget in (least, int(1.3 * least)):
        vae.plan = Plan(memory=budget, offload=False)
        assert peak(decode) <= budget
