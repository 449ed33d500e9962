"""Ranks that disagree all refuse, name the difference, and stay in step for the next call."""

import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sgm.errors import UserError
from sgm.inference import TileProcessor
from sgm.parallel import DePatchify, Grid, Patchify, Plan
from sgm.parallel.agreement import check_agreement
from tests.helpers.models import assert_same, cogvideox, noise, weighted_sum
from tests.helpers.ranks import launch

Z, X = noise(1, 2, 5, 4, 6), noise(1, 3, 9, 8, 8)


def changed(z, index, value):
    z = z.clone()
    z[index] = value
    return z


def planned(vae, **plan):
    vae.plan = Plan(**plan)
    return vae


def retrained(vae):
    for parameter in vae.parameters():
        parameter.mul_(1.01)
    return vae


def with_one_value_changed(vae):
    vae.decoder.last_layer.view(-1)[-1] += 1
    return vae


def tiled(x, side):
    return TileProcessor(torch.clone, torch.clone, side, side, spatial_downsample_factor=1).tiled_encode(x)


# What the error says, and a call in which `odd` is true on one rank only.
DISAGREEMENTS = {
    "seed": ("values of the input.*same seed", lambda vae, odd: vae.decode(noise(*Z.shape, seed=int(odd)))),
    "one frame": (
        "values",
        lambda vae, odd: vae.decode(changed(Z, (..., 4, slice(None), 0), 0) if odd else Z),
    ),
    "mirrored": ("values", lambda vae, odd: vae.decode(Z.flip(-1) if odd else Z)),
    "nan": ("values", lambda vae, odd: vae.decode(Z * (torch.nan if odd else 1))),
    "transposed": (
        r"shape: \[1, 2, 5, 4, 6\] on rank 0, but \[1, 2, 5, 6, 4\] on rank 2",
        lambda vae, odd: vae.decode(Z.mT if odd else Z),
    ),
    "channels": (r"takes \[B, 2, T, H, W\]", lambda vae, odd: vae.decode(Z[:, :1] if odd else Z)),
    "no tensor": ("not NoneType", lambda vae, odd: vae.decode(None if odd else Z)),
    "network": ("the network", lambda vae, odd: vae.encode(X) if odd else vae.decode(Z)),
    "method": ("the method", lambda vae, odd: vae(X) if odd else vae.encode(X)),
    "seeds": ("seeds", lambda vae, odd: vae.encode(X, seeds=[1] if odd else None)),
    "moments": ("unregularized", lambda vae, odd: vae.encode(X, unregularized=odd)),
    "axis": ("plan.time", lambda vae, odd: planned(vae, **{"height" if odd else "time": 3}).decode(Z)),
    "least budget": (
        "fit in 1B",
        lambda vae, odd: planned(vae, time=3, memory=1 if odd else 2**40).decode(Z),
    ),
    "budget": ("plan.memory", lambda vae, odd: planned(vae, time=3, memory=1 if odd else None).decode(Z)),
    "weights": ("values of the weights", lambda vae, odd: (retrained(vae) if odd else vae).decode(Z)),
    "one weight": (
        "values of the weights",
        lambda vae, odd: (with_one_value_changed(vae) if odd else vae).decode(Z),
    ),
    "type": ("weights' type", lambda vae, odd: (vae.float() if odd else vae).decode(Z)),
    "autocast": ("autocast", lambda vae, odd: torch.autocast("cpu", enabled=odd)(vae.decode)(Z)),
    "gradients": ("gradients are on", lambda vae, odd: torch.set_grad_enabled(odd)(vae.decode)(Z)),
    "input gradient": (
        "input's gradient",
        lambda vae, odd: torch.enable_grad()(vae.decode)(Z.clone().requires_grad_(odd)),
    ),
    "shards": ("input_cp", lambda vae, odd: vae.decode(Z, input_cp=odd)),
    "shard shapes": ("shape", lambda vae, odd: vae.decode(Z.mT if odd else Z, input_cp=True)),
    "carried": ("the call", lambda vae, odd: vae.decode(Z, clear_fake_cp_cache=odd)),
    "cut window": (
        "norm window",
        lambda vae, odd: vae.decode(Z[:, :, int(odd) :], clear_fake_cp_cache=False),
    ),
    "later chunk": ("values", lambda vae, odd: list(vae.decode_stream([Z[:, :, :3], Z[:, :, 3:] + odd]))),
    "longer stream": ("end of a stream", lambda vae, odd: list(vae.decode_stream([Z, Z[:, :, : 2 * odd]]))),
    "empty stream": ("end of a stream", lambda vae, odd: list(vae.decode_stream([Z] * odd))),
    "bad chunk": ("only in length", lambda vae, odd: list(vae.decode_stream([Z, Z.mT if odd else Z]))),
    "round trip": ("the call", lambda vae, odd: list(vae.reconstruct_stream([X, X[:, :, :odd]]))),
    "bands": ("values", lambda vae, odd: Patchify()(Z + odd)),
    "joined bands": ("shape", lambda vae, odd: DePatchify()(Z[..., odd:])),
    "tiles": ("the tiles", lambda vae, odd: tiled(X, 4 + odd)),
    "tiled values": ("values", lambda vae, odd: tiled(X + odd, 4)),
}


def refusal(call):
    vae = planned(cogvideox(), time=3, chunk_frames=8)
    with pytest.raises(UserError) as caught:
        call(vae, dist.get_rank() == 2)
    return str(caught.value)


def first_messages():
    """The peers of the first two batches of messages, when the first exchange leaves rank 2 out."""
    grid, rank, cpu = Grid((3, 1, 1), dist.new_group()), dist.get_rank(), torch.device("cpu")
    message = [(1 - rank, torch.zeros(1))]
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batch:
        for _ in range(2):
            grid.post(message * (rank == 0), message * (rank == 1), cpu).wait()
    return [sorted({operation.peer for operation in call.args[0]}) for call in batch.call_args_list]


def nearly_equal_inputs(vae, rank):
    scaled = Z * (1 + 0.01 * rank)
    with torch.enable_grad():
        z = scaled.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(weighted_sum(vae.decode(z)), z)
    return {
        "2% apart": vae.decode(scaled),
        "their gradient": gradient,
        "their stream": torch.cat(list(vae.decode_stream(scaled.split(2, dim=2))), dim=2),
        "their bands": DePatchify()(Patchify()(scaled)),
        "their tiles": tiled(scaled, 4),
        "one pixel apart": vae.encode(changed(X, (0, 0, 8, 7, 7), 0.5) if rank else X, sample=False),
    }


def on_threads(vae):
    """Two threads' decodes, or their refusals. Which thread comes first is up to each rank."""

    @torch.no_grad()
    def decode(z):
        try:
            return vae.decode(z)
        except UserError as error:
            return str(error)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(decode, [Z, -Z]))


@torch.enable_grad()
def gradients_on_two_threads(vae):
    """What a second thread gets while the first holds a graph, and after it has let go."""

    def decode():
        try:
            return vae.decode(Z).detach()
        except UserError as error:
            return str(error)

    with ThreadPoolExecutor(1) as pool:
        loss = vae.decode(Z).sum()
        meanwhile = pool.submit(decode).result()
        del loss
        return meanwhile, pool.submit(decode).result()


@torch.no_grad()
def on_three_ranks():
    rank = dist.get_rank()
    results = {name: refusal(call) for name, (_, call) in DISAGREEMENTS.items()}
    vae = planned(cogvideox(), time=3, chunk_frames=8)
    results["rounded"] = vae.decode([Z, Z.float(), Z.bfloat16()][rank])
    results |= nearly_equal_inputs(vae, rank)
    results["threads"] = on_threads(vae)
    results["two graphs"] = gradients_on_two_threads(vae)
    results["own chunks"] = torch.cat(list(vae.decode_stream(Z.split(rank + 1, dim=2))), dim=2)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        vae.decode(Z.mT.contiguous().mT if rank else Z)
    results["bytes"] = [call.args[1].nbytes for call in gather.call_args_list]
    results["nan in training"] = vae.train().decode(Z * (torch.nan if rank == 0 else 1))
    meta = Z.to("meta")
    check_agreement(vae.grid, meta.device, {}, meta, [meta])
    return results | {"first messages": first_messages()}


@pytest.fixture(scope="module")
def ranks():
    return launch(on_three_ranks, 3, timeout=90)


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_every_rank_names_the_difference(ranks, name):
    for results in ranks:
        assert re.search(DISAGREEMENTS[name][0], results[name])


@torch.no_grad()
def test_rounding_and_chunk_lengths_may_differ(ranks):
    expected = cogvideox().decode(Z)
    for results in ranks:
        assert_same(results["rounded"], expected)
        assert_same(results["own chunks"], expected)


def test_inputs_that_nearly_agree_give_the_first_ranks_answer(ranks):
    vae, z = cogvideox(), Z.clone().requires_grad_()
    video = vae.decode(z)
    (gradient,) = torch.autograd.grad(weighted_sum(video), z)
    for results in ranks:
        assert_same(results["2% apart"], video)
        assert_same(results["their gradient"], gradient)
        assert_same(results["their stream"], video)
        assert_same(results["their bands"], Z)
        assert_same(results["their tiles"], Z)
        assert_same(results["one pixel apart"], vae.encode(X, sample=False))


@torch.no_grad()
def test_threads_that_share_ranks_get_their_own_result_or_a_refusal(ranks):
    expected = [cogvideox().decode(z) for z in (Z, -Z)]
    for results in ranks:
        for result, video in zip(results["threads"], expected, strict=True):
            if isinstance(result, str):
                assert "The ranks disagree on the values of the input" in result
            else:
                assert_same(result, video)


def test_only_one_thread_at_a_time_has_a_graph_on_several_ranks(ranks):
    for meanwhile, afterwards in (results["two graphs"] for results in ranks):
        assert "calls with gradients from one thread" in meanwhile
        assert_same(afterwards, cogvideox().decode(Z))


def test_in_training_the_first_ranks_nan_reaches_all_so_that_they_skip_the_step(ranks):
    assert all(results["nan in training"].isnan().any() for results in ranks)


def test_a_call_costs_one_small_message(ranks):
    (size,) = ranks[0]["bytes"]
    assert size < 8192


def test_all_ranks_are_in_the_first_point_to_point_call(ranks):
    batches = [results["first messages"] for results in ranks]
    assert batches == [[[1, 2], [1], [1]], [[0, 2], [0], [0]], [[0, 1]]]


@torch.no_grad()
def test_one_rank_reads_no_value():
    """Meta tensors have none, so whatever would wait for a GPU fails on them."""
    vae, x = cogvideox().to("meta"), X.to("meta")
    assert vae.decode(vae.encode(x, sample=False)).shape == x.shape
    assert torch.cat(list(vae.reconstruct_stream([x])), dim=2).shape == x.shape
