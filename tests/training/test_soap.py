"""The SOAP optimizer."""

import pytest
import torch

from sgm.training.soap import SOAP
from tests.helpers.models import assert_same, noise


def optimised(optimizer, start, gradient, steps, **options):
    weight = torch.nn.Parameter(start.clone())
    optimizer = optimizer([weight], **{"lr": 0.02, "betas": (0.9, 0.99), "eps": 1e-12, **options})
    for step in range(steps):
        weight.grad = gradient(weight.detach(), step)
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize(("shape", "longest"), [((), 9), ((7,), 9), ((7, 1, 1, 1), 9), ((4, 5, 3, 3), 3)])
def test_where_no_axis_is_rotated_it_is_adamw(shape, longest):
    start = noise(1, *shape)[0]
    common = start, lambda weight, step: noise(1, *shape, seed=step)[0], 10
    ours = optimised(SOAP, *common, weight_decay=0.1, max_precondition_dim=longest)
    assert_same(ours, optimised(torch.optim.AdamW, *common, weight_decay=0.1))


def test_rotating_a_problem_rotates_its_result():
    left, right = (torch.linalg.qr(noise(5, 5, seed=seed)).Q for seed in (20, 21))
    common = SOAP, torch.zeros(5, 5, dtype=torch.float64)
    plain = optimised(*common, lambda _, step: noise(5, 5, seed=step), 12, precondition_frequency=5)
    turned = optimised(
        *common, lambda _, step: left @ noise(5, 5, seed=step) @ right, 12, precondition_frequency=5
    )
    assert_same(turned, left @ plain @ right, 1e-8)


def test_it_fits_correlated_inputs_far_sooner_than_adam():
    mixing, target = torch.linalg.qr(noise(24, 24)).Q * torch.logspace(0, -2, 24), noise(6, 24, seed=1)

    def gradient(weight, step):
        inputs = mixing @ noise(24, 64, seed=step)
        return (weight - target) @ inputs @ inputs.T

    soap, adam = (
        optimised(each, 0 * target, gradient, 300, lr=0.05) - target for each in (SOAP, torch.optim.Adam)
    )
    assert soap.square().mean() < adam.square().mean() / 4
