"""A device that runs out of memory, and a stream whose graph would."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from sgm.errors import UserError
from sgm.inference import Runner, runner
from sgm.inference.stripes import Stripes
from sgm.parallel.distributed import Transfer
from sgm.parallel.roll_call import SharedOutOfMemoryError, running_out_together
from tests.helpers.memory import Watch, least_budget, running_out
from tests.helpers.models import assert_same, model, noise, restore, saved, scheduled, weighted_sum
from tests.helpers.ranks import launch
from vae_modules import Plan

Z = noise(1, 4, 7, 6, 6)


@torch.no_grad()
@pytest.mark.parametrize("name", ["wan21", "cogvideox", "ltx091"])
def test_a_call_that_runs_out_plans_again_within_less(name):
    vae = model(name)
    torch.manual_seed(0)
    expected = vae.decode(Z)
    with running_out(vae.decoder, at=2) as peaks:
        torch.manual_seed(0)
        assert_same(vae.decode(Z), expected)
        vae.decode(Z)
    first, again, later = peaks
    assert again <= 0.75 * first
    assert later == first


@torch.no_grad()
@pytest.mark.parametrize("at", [1, 3])
def test_a_decoders_stream_starts_again_and_repeats_no_frame(at):
    vae = model("wan21")
    expected = vae.decode(Z)
    with running_out(vae.decoder, at) as peaks:
        assert_same(torch.cat(list(vae.decode_stream(Z.split(1, dim=2))), dim=2), expected)
    assert peaks[1] <= 0.75 * peaks[0]


@torch.no_grad()
def test_an_open_video_starts_again():
    vae = model("wan21")
    expected = vae.decode(Z)
    with running_out(vae.decoder, at=2) as peaks:
        first = vae.decode(Z[:, :, :3], clear_fake_cp_cache=False)
        assert_same(torch.cat([first, vae.decode(Z[:, :, 3:])], dim=2), expected)
    assert peaks[1] < peaks[0]


@torch.no_grad()
def test_an_open_stream_that_looks_ahead_may_give_no_frames():
    decoder = model("ltx2").decoder
    z = Z[:, :, :2, :2, :2]
    stream = Runner().open(decoder, z)
    first = stream.feed(z[:, :, :1], last=False)
    assert first.shape[2] == 0
    assert_same(stream.feed(z[:, :, 1:], last=True), Runner()(decoder, z))


@torch.no_grad()
def test_stripes_that_hold_back_frames_after_a_new_start_repeat_none():
    vae = model("wan21", Plan(chunk_frames=4))
    expected = vae.decode(Z)
    with running_out(vae.decoder, at=2), scheduled(chunk=1):
        stream = vae.decode_stream(Z.split(1, dim=2))
        first = next(stream)
        with scheduled(stripes=Stripes(2, 4, 3)):
            assert_same(torch.cat([first, *stream], dim=2), expected)


@torch.no_grad()
def test_the_least_budget_is_tried_even_if_it_is_little_less():
    vae = model("wan21")
    expected = vae.decode(Z)
    least = least_budget(vae, lambda: vae.decode(Z))
    vae.plan = Plan(memory=int(1.3 * least))
    with running_out(vae.decoder, at=1) as peaks:
        assert_same(vae.decode(Z), expected)
    assert 0.75 * peaks[0] < peaks[1] < peaks[0]


@torch.no_grad()
def test_where_nothing_needs_less_the_error_is_the_devices():
    vae = model("wan21")
    vae.plan = Plan(memory=least_budget(vae, lambda: vae.decode(Z)))
    with running_out(vae.decoder, at=1), pytest.raises(torch.OutOfMemoryError, match="also within less"):
        vae.decode(Z)


def failing_once(function):
    errors = [torch.OutOfMemoryError("CUDA out of memory.")]

    def run(*args):
        if errors:
            raise errors.pop()
        return function(*args)

    return run


@torch.no_grad()
def running_out_on_one_rank(state, plan):
    """Each way's video, and the estimates of its plans."""
    vae = restore(*state, Plan(**plan))
    rank = vae.grid.rank
    vae.plan = Plan(**plan, memory=int(1.5 * least_budget(vae, lambda: vae.decode(Z), **plan)))
    results = []
    with running_out(vae.decoder, at=int(rank == 0)) as peaks:
        results.append((vae.decode(Z), peaks))
    with running_out(vae.decoder, at=2 * rank) as peaks:
        results.append((torch.cat(list(vae.decode_stream(Z.split(1, dim=2))), dim=2), peaks))
    in_flight = failing_once(Transfer.wait) if rank else Transfer.wait
    with running_out(vae.decoder, at=0) as peaks, mock.patch.object(Transfer, "wait", in_flight):
        results.append((vae.decode(Z), peaks))
    return results


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "plan"),
    [("wan21", {"height": 2}), pytest.param("cogvideox", {"time": 2}, marks=pytest.mark.full)],
)
def test_if_one_rank_runs_out_all_start_again(name, plan):
    expected = model(name).decode(Z)
    for results in launch(running_out_on_one_rank, 2, saved(name), plan, timeout=60):
        for video, (first, again) in results:
            assert_same(video, expected)
            assert again < first


@torch.no_grad()
def starting_again_in_order(state):
    vae = restore(*state, Plan(height=2))
    grid = vae.grid
    vae.plan = Plan(height=2, memory=int(1.5 * least_budget(vae, lambda: vae.decode(Z), height=2)))
    activations = []
    starts = []
    start = Runner._start

    def noting(self, call):
        starts.append((grid.turn()._is_owned(), any(each() is not None for each in activations)))
        return start(self, call)

    def run_out(*_):
        if grid.rank and not activations:
            activation = torch.zeros(1)
            activations.append(weakref.ref(activation))
            error = torch.OutOfMemoryError("CUDA out of memory.")  # in a cycle with this frame
            raise error

    gc.disable()
    with vae.decoder.conv_out.register_forward_pre_hook(run_out), mock.patch.object(Runner, "_start", noting):
        list(vae.decode_stream([Z[:, :, :2]]))
    assert starts == [(True, False)] * 2  # each in its turn, and with nothing left of the one before

    refusal = UserError("Rank 1 never gets this far.")
    with pytest.raises(SharedOutOfMemoryError), running_out_together(grid, Z.device):
        raise torch.OutOfMemoryError if grid.rank else refusal
    with pytest.raises(UserError), running_out_together(grid, Z.device):
        raise refusal


def test_ranks_start_again_in_their_turn_with_memory_freed_and_past_a_refusal():
    launch(starting_again_in_order, 2, saved("wan21"), timeout=40)


def test_a_call_with_gradients_is_not_run_twice():
    vae = model("wan21")
    with running_out(vae.decoder, at=1) as peaks, pytest.raises(torch.OutOfMemoryError):
        vae.decode(Z)
    assert len(peaks) == 1


def test_a_stream_with_gradients_keeps_to_its_budget_or_is_refused():
    vae = model("wan21", Plan(chunk_frames=4)).float()
    z = noise(1, 4, 3, 4, 4).float().requires_grad_()
    (expected,) = torch.autograd.grad(weighted_sum(vae.decode(z)), z)
    vae.plan = Plan(chunk_frames=4, memory="40MiB")
    video = torch.cat(list(vae.decode_stream(z.split(1, dim=2))), dim=2)
    assert_same(torch.autograd.grad(weighted_sum(video), z)[0], expected, 1e-5)
    with Watch() as watch, pytest.raises(UserError, match=r"keeps all its activations.*no_grad"):
        list(vae.decode_stream(z[:, :, :1] for _ in range(500)))
    assert watch.peak <= vae.plan.memory_bytes


def test_the_free_memory_is_a_budget_for_a_stream_with_gradients_too():
    vae = model("wan21", Plan(chunk_frames=4)).float()
    z = noise(1, 4, 1, 4, 4).float().requires_grad_()
    free = mock.patch.object(runner, "budget_of", return_value=40 * 2**20)
    with free, pytest.raises(UserError, match=r"keeps all its activations.*the free memory is 40"):
        list(vae.decode_stream(z for _ in range(500)))


def test_a_stream_in_stripes_cannot_begin_to_need_gradients():
    vae = model("wan21").requires_grad_(False)
    pieces = [Z[:, :, :3], Z[:, :, 3:].clone().requires_grad_()]
    with scheduled(stripes=Stripes(2, 4, 3)), pytest.raises(UserError, match="runs in stripes"):
        list(vae.decode_stream(pieces))
