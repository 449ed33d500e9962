"""Threads that share a model get what each would get alone.

A hook starts the second thread in the middle of the first one's call, so nothing depends on timing.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from sgm.errors import UserError
from sgm.inference import Runner
from sgm.layers import Conv, Network, Stage
from tests.helpers.models import (
    BY_CHUNKS,
    assert_same,
    assert_same_gradients,
    cogvideox,
    gradients,
    noise,
    scheduled,
    weighted_sum,
)
from vae_modules import Plan

Z, X = noise(1, 2, 5, 2, 2), noise(1, 3, 5, 8, 8)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(timeout=60)


@contextmanager
def interrupted(layer, function):
    """When `layer` next runs, another thread calls `function`. Yields a list that gets its result."""
    results = []

    def hook(*_):
        handle.remove()
        results.append(on_another_thread(function))

    handle = layer.register_forward_pre_hook(hook)
    yield results
    assert results


def chunked():
    vae = cogvideox()
    vae.plan = Plan(chunk_frames=8)
    return vae


def test_backward_passes_by_chunks_add_up_and_leave_the_weights_in_place():
    def step(z):
        weighted_sum(vae.decode(z)).backward()

    vae = chunked()
    step(Z)
    step(-Z)
    expected, weights = gradients(vae.decoder), list(vae.parameters())
    vae.zero_grad()
    with scheduled(**BY_CHUNKS):
        loss = weighted_sum(vae.decode(Z))
        with interrupted(vae.decoder.conv_in, lambda: step(-Z)):
            loss.backward()
    assert all(now is before for now, before in zip(vae.parameters(), weights, strict=True))
    assert_same_gradients(gradients(vae.decoder), expected)


def test_one_threads_mean_is_not_anothers_sample():
    vae = cogvideox()
    mean, sample = vae.encode(X, sample=False), vae.encode(X, seeds=[1])
    with interrupted(vae.regularizer, lambda: vae.encode(X, seeds=[1])) as others:
        assert torch.equal(vae.encode(X, sample=False), mean)
    assert torch.equal(others[0], sample)
    assert not torch.equal(sample, mean)


@pytest.mark.parametrize("schedule", [{"checkpoint": True}, BY_CHUNKS], ids=["checkpoints", "by chunks"])
def test_running_a_stage_again_does_not_rewind_another_threads_seeds(schedule):
    vae = chunked()
    with scheduled(**schedule):
        loss = weighted_sum(vae.decode(Z))
    with interrupted(vae.decoder.conv_in, lambda: vae.encode(X)) as others:
        loss.backward()
    assert not torch.equal(others[0], vae.encode(X))


@torch.no_grad()
def test_an_open_video_is_its_own_threads():
    vae = cogvideox()
    expected = vae.decode(Z)
    first = vae.decode(Z[:, :, :3], clear_fake_cp_cache=False)
    with pytest.raises(UserError, match=r"Another thread has left a video open.*decode_stream"):
        on_another_thread(lambda: vae.decode(Z))
    assert_same(torch.cat([first, vae.decode(Z[:, :, 3:])], dim=2), expected)
    assert_same(on_another_thread(lambda: vae.decode(Z)), expected)


class Dropping(Stage):
    """A user's stage that draws, and reaches its weight through a function that it keeps."""

    def __init__(self, kind):
        super().__init__()
        self.out_channels = 2
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.dropout = nn.Dropout(0.5)
        self.scaled = {
            "method": self.times_gain,
            "partial": functools.partial(torch.mul, other=self.gain),
            "lambda": lambda x: self.gain * x,
        }[kind]

    def times_gain(self, x):
        return self.gain * x

    def forward(self, x, region):
        return self.dropout(self.scaled(x))


class Listed(Network):
    """Keeps its stages in a plain list too."""

    def __init__(self, kind):
        super().__init__()
        self.in_channels = self.out_channels = 2
        self.layers = nn.ModuleList([Conv(2, 2, 3), Dropping(kind), Conv(2, 2, 3)])
        self.order = list(self.layers)

    def stages(self):
        return self.order


@pytest.mark.parametrize("kind", ["method", "partial", "lambda"])
def test_a_users_network_runs_again_on_the_stand_ins_and_draws_the_same(kind):
    def step():
        torch.manual_seed(0)
        loss = weighted_sum(Runner(Plan(chunk_frames=2))(network, Z))
        return dict(zip(names, torch.autograd.grad(loss, weights), strict=True))

    network = Listed(kind).double()
    names, weights = zip(*network.named_parameters(), strict=True)
    expected = step()
    with scheduled(**BY_CHUNKS):
        assert_same_gradients(step(), expected)
    assert all(weight.grad is None for weight in weights)
