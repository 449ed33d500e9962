"""Recording plain PyTorch, and replaying it on other tensors."""

import ctypes
import weakref

import pytest
import torch

from sgm.recording import cached_constant, call_with_addresses, open_operator
from sgm.recording.recorder import NotRecordableError, Recorder
from sgm.recording.steps import signature
from sgm.testing import LiveBytes
from sgm.volumes.volume import allocate
from tests.helpers.models import noise

_LIBRARY = torch.library.Library("halo_tests", "DEF")


def record(function, *inputs, max_steps=100):
    recorder = Recorder(inputs, max_steps)
    with torch.no_grad(), recorder.watching():
        output = function(*inputs)
    return recorder.finish(output)


def operator(function):
    _LIBRARY.define(f"{function.__name__}(Tensor x, Tensor(a!) out) -> ()")
    _LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")
    registered = getattr(torch.ops.halo_tests, function.__name__).default
    open_operator(registered, function)
    return registered


@operator
def bound_copy(x, out):
    call_with_addresses(ctypes.memmove, out, x.neg()[1:], out.nbytes)


@operator
def hidden_copy(x, out):
    negated = x.neg()
    ctypes.memmove(out.data_ptr(), negated[1:].data_ptr(), out.nbytes)


@cached_constant(maxsize=1)
def odd_places(length):
    return (torch.arange(length) % 2).nonzero()[:, 0]


def views_and_writes(x, w):
    y = x.new_zeros(4, 8)
    torch.mm(x[1:].T[:4], w.T.reshape(6, 6)[:5], out=y[:, 1:7])
    y[0].add_(y[1], alpha=2)
    return y.t_()[2:], y.view(torch.int64) >> 52


def through(copy):
    def function(x, w):
        out = torch.empty_like(w)
        copy(x, out[2:5])
        return [out[2:5]]

    return function


def in_mapped_pages(x, w):
    large = allocate((1, 6, 1, 6, 2**16), x.dtype, x.device)
    return [large[0, :, 0, :, -6].copy_(x) * w]


FUNCTIONS = {
    "views and writes": views_and_writes,
    "several results": lambda x, w: [*torch.var_mean(x, 0), torch.cat([x, w, x[:2]]).max(1).indices],
    "constants": lambda x, w: [torch.tensor([1.0, 2.0, 3.0]).add_(x[0].index_select(0, odd_places(6)))],
    "a bound operator": through(bound_copy),
    "an operator that uses addresses unseen": through(hidden_copy),
    "mapped pages": in_mapped_pages,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_replay_computes_what_the_function_would(function, mode):
    with mode():
        recording = record(function, noise(6, 6), noise(6, 6, seed=1))
        inputs = [[noise(6, 6, seed=seed), noise(6, 6, seed=seed + 1)] for seed in (2, 4)]
        replays = [recording.replay([*each]) for each in inputs]  # the second must not overwrite the first
        for replayed, each in zip(replays, inputs, strict=True):
            for ours, expected in zip(replayed, function(*each), strict=True):
                assert torch.equal(ours, expected)
                assert ours.stride() == expected.stride()


def test_views_are_no_steps_and_a_bound_operator_is_its_calls():
    assert len(record(lambda x: x.T[1:].unsqueeze(0).sin().flatten(), noise(3, 1)).steps) == 1
    steps = record(through(bound_copy), noise(6, 6), noise(6, 6)).steps
    assert [step.function for step in steps[1:]] == [torch.ops.aten.neg.default, ctypes.memmove]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "values to the host"),
        (lambda x: x if x.sum() else -x, "values to the host"),
        (lambda x: x[x > 0], "values to the host"),
        (lambda x, other=noise(4): x + other, "no input"),  # noqa: B008
        (lambda x: torch.add(x, 1, out=x.new_empty(0)), "another storage"),
        (lambda x, cache=[]: cache.append(x + 1) or -x, "does not return"),
        (lambda x: sum([x] * 200), "after 100 steps"),
    ],
)
def test_what_a_replay_would_not_repeat_is_refused(function, reason):
    with pytest.raises(NotRecordableError, match=reason):
        record(function, noise(4))


def test_a_replay_frees_each_buffer_after_its_last_use_and_a_recording_keeps_none():
    def chain(x):
        kept = [x.sin()]
        for _ in range(5):
            kept.append(kept[-1].sin())
        return kept[-1]

    x = noise(1000)
    recording, storage = record(chain, x), weakref.ref(x.untyped_storage())
    del x
    assert storage() is None
    inputs = [noise(1000)]
    with LiveBytes() as live:
        recording.replay(inputs)
    assert live.peak == 2 * 8000
    assert not live.alive


def test_a_result_in_another_layout_is_moved_to_the_recorded_one():
    def function(x, w):
        return torch.conv2d(x, w)[:, 1:, 2].clone()

    x, w = noise(1, 4, 5, 5), noise(4, 4, 3, 3)
    recording = record(function, x, w)
    other = x.contiguous(memory_format=torch.channels_last)
    assert torch.equal(recording.replay([other, w]), function(other, w))


def test_a_signature_tells_layouts_and_sharing_apart_but_not_values():
    x, y = noise(4, 4), noise(4, 4, seed=1)
    assert signature([x, y]) == signature([y, x])
    others = [[x, x], [x, y.T], [x, y.float()], [x, noise(5, 4)[1:]], [x, y.to("meta")]]
    assert all(signature(inputs) != signature([x, y]) for inputs in others)
