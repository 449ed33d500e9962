"""Every call to torch.distributed: starting it, making groups, and the collectives.

`group=None` is the whole job, as in PyTorch. The functions on objects also work in a lone process.
"""

import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DistError as DistError
from torch.distributed import ProcessGroup as ProcessGroup
from torch.distributed import Store as Store
from torch.distributed import Work as Work
from torch.distributed.distributed_c10d import _get_default_store

from sgm.errors import UserError
from sgm.recording import Handle

logger = logging.getLogger(__name__)

T = TypeVar("T")

Message = tuple[int, Tensor]
"""A peer's rank in the group, and the contiguous tensor to send or to receive into."""


@dataclass
class WorldState:
    """What we know about the running process group. It is forgotten when that group is destroyed."""

    group: ProcessGroup | None = None
    timeout: timedelta | None = None
    ranks_per_gpu: int | None = None
    context_group: ProcessGroup | None = None
    subgroups: dict[int, ProcessGroup] = field(default_factory=dict)  # by size
    subgroup_requests: int = 0  # for a size that had no group yet


_state = WorldState()


def world_state() -> WorldState:
    """The state of the default process group; an empty one if there is none."""
    global _state
    group = dist.group.WORLD if dist.is_initialized() else None
    if _state.group is not group:
        _state = WorldState(group)
    return _state


# Starting and stopping


def start_distributed(timeout: float | None = None) -> torch.device:
    """Start torch.distributed if this process has a launcher and nobody has started it yet.

    Args:
        timeout: Seconds after which a rank gives up on its peers. The default is PyTorch's.

    Returns:
        This rank's device: its GPU, which becomes the current one, or else the CPU.

    Example:
        >>> vae = load_vae("model", device=start_distributed(), plan=Plan(height=world_size()))
    """
    launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
    if launched and not dist.is_initialized():
        with _explain_connection_errors():
            _init_process_group(dist.default_pg_timeout if timeout is None else timedelta(seconds=timeout))
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def ensure_process_group(device: torch.device) -> None:
    """Give a lone process a group of its own, without opening a port. DeepSpeed needs one."""
    if not dist.is_initialized():
        # Windows builds have no HashStore.
        store = dist.HashStore() if hasattr(dist, "HashStore") else dist.FileStore(tempfile.mkstemp()[1], 1)
        with _explain_connection_errors():
            dist.init_process_group(_backend(device.type == "cuda"), store=store, rank=0, world_size=1)


def stop_distributed() -> None:
    """Destroy the process group, if there is one."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _init_process_group(timeout: timedelta) -> None:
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
        logger.warning(
            "Some ranks share a GPU, which NCCL refuses, so tensors travel through host memory (gloo). "
            "Give every rank a GPU of its own."
        )
    backend = _backend(all(gpus) and not is_shared)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    state = world_state()
    state.timeout = timeout
    state.ranks_per_gpu = gpus.count(own)


def _take_gpu() -> str:
    """Make this rank's GPU the current one, and return its UUID; without CUDA, an empty string."""
    if not torch.cuda.is_available():
        return ""
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return str(torch.cuda.get_device_properties(index).uuid)


def _backend(on_gpus: bool) -> str:
    """Host tensors travel by gloo, so that small messages never wait for a GPU. Windows has no NCCL."""
    return "cpu:gloo,cuda:nccl" if on_gpus and dist.is_nccl_available() else "gloo"


@contextmanager
def _explain_connection_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"The ranks cannot connect: {cause}\nCheck that all have started, and that MASTER_ADDR and "
            "MASTER_PORT reach the first. Across machines, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to "
            "the network interface that joins them, such as eth0."
        ) from error


# The job


def is_initialized() -> bool:
    """Whether there is a process group."""
    return dist.is_initialized()


def is_under_torchrun() -> bool:
    """Whether torchrun started this process."""
    return dist.is_torchelastic_launched()


def world_size() -> int:
    """The number of ranks; 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def world_rank() -> int:
    """This process's rank; 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def is_first_rank() -> bool:
    """Whether this is rank 0, which writes and reports."""
    return world_rank() == 0


def ranks_on_machine() -> int:
    """How many ranks the launcher started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def ranks_per_gpu() -> int:
    """How many ranks share this one's GPU: counted if we started them, else from the visible GPUs."""
    return world_state().ranks_per_gpu or math.ceil(ranks_on_machine() / max(1, torch.cuda.device_count()))


def torchrun_store(timeout: timedelta) -> Store | None:
    """A connection to torchrun's key-value store, if it has one. It needs no process group."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port, timeout=timeout, use_libuv=False)  # Windows builds have no libuv.
    return dist.PrefixStore(f"halo-vae/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)


# Groups


def has_backend(name: str, group: ProcessGroup | None = None) -> bool:
    """Whether `group` sends some of its tensors by `name`, which is "gloo" or "nccl"."""
    return name in dist.get_backend_config(group)


def global_ranks(group: ProcessGroup) -> list[int]:
    """The job's number for each rank of `group`."""
    return dist.get_process_group_ranks(group)


def new_host_group(timeout: timedelta) -> ProcessGroup | None:
    """A gloo group of all the ranks, with its own timeout; None for one rank. Every rank must call it."""
    return dist.new_group(backend="gloo", timeout=timeout) if world_size() > 1 else None


def consecutive_group(size: int) -> ProcessGroup:
    """This rank's group of `size` consecutive ranks, made on first use. Every rank must call it."""
    state = world_state()
    if size in state.subgroups:
        return state.subgroups[size]
    if size < 1 or world_size() % size:
        raise UserError(
            f"{size} ranks are to share each clip, which does not divide the {world_size()} running. "
            f"Start a multiple of {size} (torchrun --nproc_per_node {size}), or change plan.time, "
            "plan.height and plan.width."
        )
    with _explain_connection_errors():
        _check_same_size(size)
        state.subgroups[size], _ = dist.new_subgroups(size, timeout=state.timeout)
    return state.subgroups[size]


def _check_same_size(size: int) -> None:
    """Compare with the new group's other ranks, for which gloo would wait anyway. NCCL waits for none."""
    if not has_backend("gloo"):
        return
    state = world_state()
    rank = world_rank()
    state.subgroup_requests += 1
    store = dist.PrefixStore(f"halo-vae/group/{state.subgroup_requests}", _get_default_store())
    store.set(str(rank), str(size))
    first = rank - rank % size
    for peer in range(first, first + size):
        if (theirs := int(store.get(str(peer)))) != size:
            raise UserError(
                f"The ranks disagree on how many share a clip: {size} on rank {rank}, but {theirs} on rank "
                f"{peer}. Give every rank the same plan."
            )


# Messages in flight


class Transfer(Handle):
    """Point-to-point messages in flight, whose tensors it keeps alive."""

    def __init__(self, requests: Sequence[Work] = (), tensors: Sequence[Tensor] = ()) -> None:
        self._requests = list(requests)
        self._tensors = tensors

    def wait(self) -> None:
        """Block until all have arrived. It may be called again, which gloo's own requests do not allow."""
        while self._requests:
            self._requests.pop().wait()
        self._tensors = ()


@dataclass
class Watcher:
    """Runs `before` ahead of each message on `group`, and keeps the transfers that were started."""

    group: ProcessGroup
    before: Callable[[], None]
    transfers: list[Transfer] = field(default_factory=list)

    def wait(self) -> None:
        """Finish the transfers."""
        for transfer in self.transfers:
            transfer.wait()


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    """Show this thread's messages to `watcher`."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def _announce(group: ProcessGroup | None) -> Watcher | None:
    watcher = _watcher.get()
    if watcher is None or watcher.group is not group:
        return None
    watcher.before()
    return watcher


# Tensors. They must be contiguous: gloo silently sends the wrong elements of a strided one.


def all_reduce(tensor: Tensor, group: ProcessGroup | None = None) -> None:
    """Replace `tensor` by its sum over the ranks."""
    _announce(group)
    dist.all_reduce(tensor, group=group)


def all_gather(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank's `tensor`, all of one shape, stacked in rank order."""
    tensors = [torch.empty_like(tensor) for _ in range(group.size())]
    _announce(group)
    dist.all_gather(tensors, tensor, group=group)
    return torch.stack(tensors)


def start_broadcast(tensor: Tensor, source: int, group: ProcessGroup | None) -> Work:
    """Start filling `tensor` with that of the group's rank `source`. Returns what to wait on."""
    _announce(group)
    return dist.broadcast(tensor, group=group, group_src=source, async_op=True)


def start_send_receive(
    sends: Sequence[Message], receives: Sequence[Message], group: ProcessGroup
) -> Transfer:
    """Start point-to-point messages in one batch, as NCCL needs."""
    operations = [
        dist.P2POp(operation, tensor, dist.get_global_rank(group, peer), group)
        for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
        for peer, tensor in messages
    ]
    watcher = _announce(group)
    requests = dist.batch_isend_irecv(operations) if operations else []
    transfer = Transfer(requests, [operation.tensor for operation in operations])
    if watcher is not None:
        watcher.transfers.append(transfer)
    return transfer


def any_rank(flag: bool) -> bool:
    """Whether any rank's `flag` is set. With gloo at hand, asking does not wait for the GPU."""
    count = torch.tensor(int(flag), device="cpu" if has_backend("gloo") else "cuda")
    dist.all_reduce(count)
    return bool(count)


def average(scalars: Mapping[str, Tensor]) -> dict[str, float]:
    """Each scalar's mean over the ranks, in one message. All get the same bits, and so decide alike."""
    total = torch.stack([scalar.detach().double() for scalar in scalars.values()])
    dist.all_reduce(total)
    return dict(zip(scalars, (total / world_size()).tolist(), strict=True))


# Python objects, which are pickled


def broadcast_object(value: T, group: ProcessGroup | None = None) -> T:
    """The `value` of the group's first rank."""
    values = [value]
    if dist.is_initialized():
        _announce(group)
        dist.broadcast_object_list(values, group=group, group_src=0)
    return values[0]


def all_gather_object(value: T, group: ProcessGroup | None = None) -> list[T]:
    """Every rank's `value`, in rank order."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    _announce(group)
    dist.all_gather_object(values, value, group)
    return values


def gather_object(value: T, group: ProcessGroup | None = None) -> list[T]:
    """Every rank's `value` on rank 0, in rank order, and an empty list on the others."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] | None = [None] * dist.get_world_size(group) if is_first_rank() else None
    dist.gather_object(value, values, dst=0, group=group)
    return values or []


def on_first_rank(function: Callable[[], T], group: ProcessGroup | None = None) -> T:
    """Call `function` on rank 0 alone. Every rank gets its result, or its `UserError`."""
    outcome: Any = None
    if is_first_rank():
        try:
            outcome = function()
        except UserError as error:
            outcome = error
    if world_size() > 1:
        outcome = broadcast_object(outcome, group)
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
