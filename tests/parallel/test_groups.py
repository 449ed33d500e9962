"""Context groups, shards in and out, and plans that cannot work."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from sgm.errors import UserError
from sgm.parallel import Grid, Plan, distributed, groups
from tests.helpers.models import assert_same, noise, restore, saved, weighted_sum
from tests.helpers.ranks import launch
from vae_modules.cp_enc_dec import ContextParallelCausalConv3d


def sum_of_ranks(group):
    total = torch.tensor(float(dist.get_rank()))
    dist.all_reduce(total, group=group)
    return total.item()


def check_groups():
    rank = dist.get_rank()
    with pytest.raises(UserError, match="3 ranks are to share each clip, which does not divide the 4"):
        Grid.for_plan(Plan(time=3))
    with pytest.raises(UserError, match=f"disagree on how many share a clip: .* on rank {rank}, but"):
        Grid.for_plan(Plan(time=[2, 4][rank % 2]))
    assert not groups.is_context_parallel_initialized()
    assert Grid.for_plan(None) == Grid()

    groups.initialize_context_parallel(2)
    assert groups.get_context_parallel_world_size() == 2
    assert (groups.get_context_parallel_group_rank(), groups.get_context_parallel_rank()) == divmod(rank, 2)
    assert sum_of_ranks(groups.get_context_parallel_group()) == [1, 5][rank // 2]
    assert Grid.for_plan(Plan(height=2)).group is groups.get_context_parallel_group()

    later = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    assert sum_of_ranks(later) == [2, 4][rank % 2]
    groups.set_context_parallel_group(2, later)
    grid = Grid.for_plan(None)
    assert (grid.shape, grid.rank, grid.replica, grid.replicas) == ((2, 1, 1), rank // 2, rank % 2, 2)
    assert grid.share(rank) == rank % 2
    assert (
        grid.share_tensor(torch.full((2, 3), rank).T if grid.rank == 0 else None, "cpu").tolist()
        == [[rank % 2] * 2] * 3
    )


def check_shards(weights):
    whole = restore(*weights, Plan())
    vae = restore(*weights)  # no plan: the context group splits time
    rank, x = vae.grid.rank, noise(1, 3, 17, 8, 8, seed=vae.grid.replica).requires_grad_()
    moments, _ = whole.encode(x, unregularized=True)
    decoded = whole.decode(moments[:, :4])
    (decoded**2).sum().backward()

    part = x.detach().split([9, 8], dim=2)[rank].requires_grad_()
    moments_part, _ = vae.encode(part, unregularized=True, input_cp=True, output_cp=True)
    decoded_part = vae.decode(moments_part[:, :4], input_cp=True, output_cp=True)
    (decoded_part**2).sum().backward()
    assert_same(moments_part, moments.split([3, 2], dim=2)[rank])
    assert_same(decoded_part, decoded.split([9, 8], dim=2)[rank])
    assert_same(part.grad, x.grad.split([9, 8], dim=2)[rank])


def check_shards_of_a_grid(weights):
    vae, x = restore(*weights, Plan(time=2, height=2)), noise(1, 3, 9, 24, 8)
    moments_part, _ = vae.encode(x, unregularized=True, output_cp=True)
    whole = restore(*weights, Plan())
    expected = whole.decode(whole.encode(x, unregularized=True)[0][:, :4])
    assert_same(vae.decode(moments_part[:, :4], input_cp=True, use_cp=False), expected)


def check_cp_size(weights):
    architecture, state = weights
    vae = restore({**architecture, "params": {**architecture["params"], "cp_size": 4}}, state)
    z = noise(1, 4, 3, 1, 1)
    assert vae.grid.shape == (4, 1, 1)
    assert_same(vae.decode(z), restore(*weights, Plan()).decode(z))


def check_lone_convolution():
    groups.initialize_context_parallel(4)
    rank, lengths = dist.get_rank(), [1, 1, 0, 5]
    for stride in (1, 2):
        torch.manual_seed(0)
        layer, x = (
            ContextParallelCausalConv3d(2, 3, 3, stride).double(),
            noise(1, 2, 7, 4, 5).requires_grad_(),
        )
        expected = F.conv3d(
            F.pad(x, (0, 0, 0, 0, 2, 0), "replicate"), layer.conv.weight, layer.conv.bias, stride, (0, 1, 1)
        )
        pieces = expected.split(lengths if stride == 1 else [1, 0, 0, 3], dim=2)
        (x_gradient,) = torch.autograd.grad(weighted_sum(*pieces), x)

        part = x.detach().split(lengths, dim=2)[rank].requires_grad_()
        y = layer(part)
        weighted_sum(y).backward()
        assert_same(y, pieces[rank])
        assert_same(part.grad, x_gradient.split(lengths, dim=2)[rank])


def check_backends():
    """Each rank sees one GPU, as under Slurm. Only their UUIDs tell whether they share it."""
    rank = dist.get_rank()
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if rank == 0 else None
    port = Grid.along(0, dist.group.WORLD).share(server and server.port)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_WORLD_SIZE="4")
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    start = dist.init_process_group
    for restart, (gpus, expected) in enumerate([("abcd", "cpu:gloo,cuda:nccl"), ("abcc", "gloo")]):
        dist.barrier()
        dist.destroy_process_group()
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restart)
        with (
            patch.object(distributed, "_take_gpu", return_value=gpus[rank]),
            patch.object(dist, "is_nccl_available", return_value=True),
            patch.object(
                dist, "init_process_group", side_effect=lambda _, **given: start("gloo", **given)
            ) as started,
        ):
            distributed.start_distributed(timeout=60)
        assert started.call_args.args == (expected,)
        assert distributed.ranks_per_gpu() == gpus.count(gpus[rank])
        assert sum_of_ranks(None) == 6
    dist.barrier()  # the store must outlive the others' use of it


def on_four_ranks(weights):
    check_groups()
    check_shards(weights)
    check_shards_of_a_grid(weights)
    check_cp_size(weights)
    check_lone_convolution()
    check_backends()
    return dist.get_rank()


def test_groups_and_shards_on_four_ranks():
    assert launch(on_four_ranks, 4, saved("cogvideox")) == [0, 1, 2, 3]


def start_by_a_plan():
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    Grid.for_plan(None)
    started_without = dist.is_initialized()
    with (
        patch.dict(os.environ, GLOO_SOCKET_IFNAME="absent0"),
        pytest.raises(UserError, match="GLOO_SOCKET_IFNAME"),
    ):
        distributed.start_distributed()
    Grid.for_plan(Plan(chunk_frames=8))
    return started_without, dist.is_initialized()


def test_a_plan_of_replicas_starts_the_world():
    assert launch(start_by_a_plan, 1) == [(False, True)]


def test_one_process_cannot_run_a_plan_for_two():
    with pytest.raises(UserError, match="torchrun --nproc_per_node 2"):
        restore(*saved("cogvideox"), Plan(time=2))


@pytest.mark.parametrize(
    "settings",
    [
        {"time": 0},
        {"height": 1.5},
        {"chunk_frames": -8},
        {"memory": "lots"},
        {"memory": "6 parsecs"},
        {"kernels": "fast"},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(UserError, match=f"plan.{next(iter(settings))} is"):
        Plan(**settings)


def test_memory_is_read_as_people_write_it():
    sizes = [Plan(memory=memory).memory_bytes for memory in ("6GiB", "1.5 mib", "8GB", 4096)]
    assert sizes == [6 * 2**30, 3 * 2**19, 8 * 10**9, 4096]
