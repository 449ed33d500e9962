"""The default budget on CUDA, with meta tensors for the model and a mock for the card."""

import functools
from unittest import mock

import pytest
import torch

from sgm.inference import calls, runner
from sgm.inference.memory import estimate
from sgm.inference.workload import Workload
from tests.helpers.models import model

GIB = 2**30


@pytest.fixture
def card(monkeypatch):
    """Its `free` is what the driver reports, and `planned` gets the estimate of each call's schedule."""
    card = mock.Mock(free=0, planned=[])

    def open_call(call, schedule, budget):
        card.planned.append(estimate(call.work, schedule, call.plan).device)
        card.free //= 2  # the graph or the history that this network leaves
        y = torch.empty(1, call.network.out_channels, 1, 1, 1, device="meta")
        return mock.Mock(whole=lambda x: y)

    def on_cuda(**work):
        return Workload(**work | {"device": torch.device("cuda", 0)})

    monkeypatch.setattr(runner, "OpenCall", open_call)
    monkeypatch.setattr(calls, "Workload", on_cuda)
    monkeypatch.setattr(torch.cuda, "mem_get_info", card.mem_get_info)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    card.mem_get_info.side_effect = lambda device: (card.free, 80 * GIB)
    return card


@torch.no_grad()
def test_each_call_plans_for_what_is_free_as_it_starts(card):
    vae, z = model("cogvideox").to("meta"), torch.empty(1, 4, 9, 128, 128, device="meta")
    for card.free in (22 * GIB, 5 * GIB, 22 * GIB):
        vae.decode(z)
    roomy, tight, roomy_again = card.planned
    assert tight <= 5 * GIB < roomy == roomy_again <= 22 * GIB


def test_networks_that_share_a_budget_share_one_reading(card):
    vae, x = model("cogvideox").to("meta"), torch.empty(1, 3, 9, 64, 64, device="meta")
    run = functools.partial(vae.runner, together=(vae.encoder, vae.decoder))
    for steps in (1, 2):
        card.free = 22 * GIB
        run(vae.encoder, x)
        run(vae.decoder, torch.empty(1, 4, 3, 8, 8, device="meta"))
        assert card.mem_get_info.call_count == steps
