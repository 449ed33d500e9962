"""Process groups: starting torch.distributed, and the ranks that share a clip."""

import logging
import math
import os
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import _get_default_store

from sgm.errors import UserError
from sgm.parallel.world import backend, connecting, join_world

log = logging.getLogger(__name__)


@dataclass
class _Groups:
    world: ProcessGroup | None = None
    timeout: timedelta | None = None
    ranks_per_gpu: int | None = None
    context: ProcessGroup | None = None
    requests: int = 0  # for a group that did not exist yet
    by_size: dict[int, ProcessGroup] = field(default_factory=dict)


_groups = _Groups()


def _current() -> _Groups:
    """The groups of the running world: those of a destroyed one are forgotten."""
    global _groups
    world = dist.group.WORLD if dist.is_initialized() else None
    if _groups.world is not world:
        _groups = _Groups(world)
    return _groups


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def world_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def start_distributed(timeout: float | None = None) -> torch.device:
    """Start torch.distributed under torchrun if nobody has, and return this rank's device.

    A rank gives up on its peers after `timeout` seconds.
    """
    launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
    if launched and not dist.is_initialized():
        with connecting():
            _start_world(dist.default_pg_timeout if timeout is None else timedelta(seconds=timeout))
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def ranks_per_card() -> int:
    """How many ranks share this one's GPU: counted if we started them, else from how many are visible."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return _current().ranks_per_gpu or math.ceil(local_ranks / max(1, torch.cuda.device_count()))


def _start_world(timeout: timedelta) -> None:
    own = _take_gpu()
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    except ValueError as error:  # a variable is missing
        raise UserError(f"{error}. Set it, or start the job with torchrun.") from error
    # A scheduler may show each rank only its own GPU, so the ranks compare which they have. torchrun's store
    # outlives a restart.
    store = dist.PrefixStore(f"halo-vae/world/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    store.set(f"gpu/{rank}", own)
    gpus = [gpu.decode() for gpu in store.multi_get([f"gpu/{other}" for other in range(size)])]
    is_shared = len(set(gpus)) < size
    if own and is_shared and dist.is_nccl_available():
        log.warning(
            "Some ranks share a GPU, which NCCL refuses, so tensors travel through host memory (gloo). "
            "Give every rank a GPU of its own."
        )
    chosen = backend(all(gpus) and not is_shared)
    dist.init_process_group(chosen, store=store, rank=rank, world_size=size, timeout=timeout)
    groups = _current()
    groups.timeout, groups.ranks_per_gpu = timeout, gpus.count(own)


def _take_gpu() -> str:
    """Make this rank's GPU the current one, and return its UUID; without CUDA, an empty string."""
    if not torch.cuda.is_available():
        return ""
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return str(torch.cuda.get_device_properties(index).uuid)


def group_of_size(size: int) -> ProcessGroup:
    """This rank's group of `size` ranks: the context group if it matches, else consecutive ranks."""
    context = _current().context
    return context if context is not None and context.size() == size else _consecutive_group(size)


def _consecutive_group(size: int) -> ProcessGroup:
    groups = _current()
    if size in groups.by_size:
        return groups.by_size[size]
    if size < 1 or world_size() % size:
        raise UserError(
            f"{size} ranks are to share each clip, which does not divide the {world_size()} running. "
            f"Start a multiple of {size} (torchrun --nproc_per_node {size}), or change plan.time, "
            "plan.height and plan.width."
        )
    with connecting():
        _check_same_size(size)
        groups.by_size[size], _ = dist.new_subgroups(size, timeout=groups.timeout)
    return groups.by_size[size]


def _check_same_size(size: int) -> None:
    """Compare with the new group's other ranks, for which gloo would wait anyway. NCCL waits for none."""
    if "gloo" not in dist.get_backend_config():
        return
    groups, rank = _current(), dist.get_rank()
    groups.requests += 1
    store = dist.PrefixStore(f"halo-vae/group/{groups.requests}", _get_default_store())
    store.set(str(rank), str(size))
    first = rank - rank % size
    for peer in range(first, first + size):
        if (theirs := int(store.get(str(peer)))) != size:
            raise UserError(
                f"The ranks disagree on how many share a clip: {size} on rank {rank}, but {theirs} on rank "
                f"{peer}. Give every rank the same plan."
            )


def group_index(group: ProcessGroup) -> int:
    """The group's place among its equals, whether their ranks are consecutive or evenly spaced."""
    ranks = dist.get_process_group_ranks(group)
    spacing = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    return ranks[0] // (spacing * len(ranks)) * spacing + ranks[0] % spacing


def initialize_context_parallel(context_parallel_size: int) -> None:
    """Make context groups of that many consecutive ranks. Every rank must call it."""
    device = start_distributed()
    if context_parallel_size == 1:
        join_world(device)
    _current().context = _consecutive_group(context_parallel_size)


def set_context_parallel_group(size: int, group: ProcessGroup) -> None:
    """Adopt a host job's group, such as SAT's model-parallel group."""
    if group.size() != size:
        raise UserError(f"The context group has {group.size()} ranks, not the {size} stated.")
    _current().context = group


def is_context_parallel_initialized() -> bool:
    return _current().context is not None


def get_context_parallel_group() -> ProcessGroup:
    group = _current().context
    if group is None:
        raise UserError("There is no context group. Call initialize_context_parallel(size) first.")
    return group


def get_context_parallel_world_size() -> int:
    return get_context_parallel_group().size()


def get_context_parallel_rank() -> int:
    return get_context_parallel_group().rank()


def get_context_parallel_group_rank() -> int:
    return group_index(get_context_parallel_group())
