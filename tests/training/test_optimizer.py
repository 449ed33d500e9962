"""The learning rate's schedule."""

import math

import pytest
import torch

from sgm.runs.args import TrainArgs
from sgm.training.optimizer import build_schedule


def rates(args, config, steps):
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
