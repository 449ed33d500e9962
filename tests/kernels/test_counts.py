"""The full-size models on meta tensors, which take the GPU's path and hold no value to wait for."""

import pytest
import torch

from benchmarks.roofline import TARGETS, count
from benchmarks.setting import GPU_SIZES, Setting
from benchmarks.speed import our_run, peer_run
from tests.helpers.memory import Watch, least_budget
from vae_modules import Plan

# The counts that are still above their targets, which must not grow. docs/kernels.md profiles them.
MISSES = {
    ("wan2_2", torch.bfloat16): {"decode": 1.305, "encode": 0.365},
    ("wan", torch.bfloat16): {"decode": 0.329, "encode": 0.208},
    ("wan", torch.float32): {"decode": 0.526},
    ("cogvideox", torch.bfloat16): {"decode": 0.364},
    ("flux2", torch.bfloat16): {"encode": 0.0113},
}


def on_meta(family, task, dtype=torch.bfloat16):
    return Setting(family, GPU_SIZES[family][task], "meta", dtype, 1)


@pytest.mark.parametrize(
    ("family", "dtype", "task"),
    [
        pytest.param(family, dtype, task, marks=[pytest.mark.full] * ((family, task) != ("wan", "train")))
        for family, dtype in TARGETS
        for task in TARGETS[family, dtype]
    ],
    ids=str,
)
def test_the_roofline_count_meets_its_target_or_its_known_miss(family, dtype, task):
    counter = count(on_meta(family, task, dtype), task)
    assert {"prepare", "finish"} <= counter.operators.keys()
    assert counter.total.seconds <= (TARGETS[family, dtype] | MISSES.get((family, dtype), {}))[task]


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
