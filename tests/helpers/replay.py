"""Comparing replayed chunks with direct ones."""

from contextlib import contextmanager
from unittest import mock

import torch

from sgm.inference import recordings
from sgm.layers import Conv
from sgm.recording.steps import Recording
from tests.helpers.models import (
    noise,
)


@contextmanager
def counting():
    """Yields a list that gets an item for each replay."""
    replays, replay = [], Recording.replay
    with mock.patch.object(Recording, "replay", lambda *args: replays.append(None) or replay(*args)):
        yield replays


def directly(function, *args, **kwargs):
    with mock.patch.object(recordings, "_may_replay", return_value=False):
        return function(*args, **kwargs)


def assert_replays_exactly(run, shape, dtype=torch.float32):
    """The third call is replayed whole, on values that the first two did not have."""
    inputs = [noise(*shape, seed=seed).to(dtype) for seed in range(3)]
    results = [run(x) for x in inputs[:2]]
    with (
        counting() as replays,
        mock.patch.object(Conv, "forward", side_effect=AssertionError("ran directly")),
    ):
        results.append(run(inputs[2]))
    assert replays
    for x, result in zip(inputs[1:], results[1:], strict=True):
        assert torch.equal(result, directly(run, x))
