import math

import pytest
import torch

from sgm.runs.args import TrainArgs
from sgm.training.precision import MixedPrecision
from sgm.training.settings import DeepSpeedSettings, Float16


@pytest.mark.parametrize(
    ("total", "micro", "accumulation", "replicas", "expected"),
    [
        (None, None, 1, 3, (1, 1)),
        (None, 2, 3, 2, (2, 3)),
        (8, None, 1, 2, (4, 1)),
        (8, None, 2, 2, (2, 2)),
        (8, None, 16, 2, (1, 4)),
        (8, 1, 1, 2, (1, 4)),
        (12, 4, 1, 2, (3, 2)),
        (8, 4, 1, 8, (1, 1)),
        (4, None, 1, 3, (2, 1)),
    ],
)
def test_a_batch_is_shared_among_the_replicas(total, micro, accumulation, replicas, expected):
    shape = DeepSpeedSettings(total, micro, accumulation).batch_shape(replicas)
    assert (shape.micro, shape.accumulation, shape.replicas) == (*expected, replicas)
    assert shape.total == (total or math.prod(expected) * replicas)


def rates(args, config, steps):
    from sgm.training.optimizer import build_schedule

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    set_step = build_schedule(optimizer, args, config)
    return [set_step(step) or optimizer.param_groups[0]["lr"] for step in steps]


def test_sats_schedule_warms_up_and_falls_along_a_cosine_to_its_floor():
    args = TrainArgs(train_iters=200, lr_decay_iters=100, warmup=0.1, lr_decay_ratio=0.2)
    rise = [0.01 * step for step in range(1, 11)]
    fall = [0.02 + 0.04 * (1 + math.cos(math.pi * step / 90)) for step in range(1, 91)]
    assert rates(args, None, range(110)) == pytest.approx(rise + fall + [0.02] * 10)
    assert rates(args, None, [54]) == pytest.approx([0.06])


def test_a_pytorch_scheduler_catches_up_on_a_resume():
    config = {"target": "torch.optim.lr_scheduler.ExponentialLR", "params": {"gamma": 0.5}}
    assert rates(TrainArgs(), config, [3, 4]) == pytest.approx([0.1 / 8, 0.1 / 16])


def test_the_float16_scale_halves_on_overflow_and_doubles_after_a_window():
    settings = DeepSpeedSettings(fp16=Float16(True, initial_scale_power=3, loss_scale_window=2))
    precision, scales = MixedPrecision(settings, torch.device("cuda")), []
    for finite in (True, False, True, True, True):
        precision.update(finite)
        scales.append(precision.loss_scale.value)
    assert scales == [8, 4, 4, 8, 8]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"hysteresis": 2, "min_loss_scale": 3}, [8, 4, 3, 3, 6, 6]), ({"loss_scale": 5}, [5] * 6)],
)
def test_the_float16_scale_takes_deepspeeds_other_options(options, expected):
    settings = DeepSpeedSettings(fp16=Float16(True, initial_scale_power=3, loss_scale_window=2, **options))
    precision = MixedPrecision(settings, torch.device("cuda"))
    steps = (False, False, False, True, True, False)
    assert [precision.update(finite) or precision.loss_scale.value for finite in steps] == expected
