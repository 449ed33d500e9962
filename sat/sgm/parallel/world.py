"""Agreement among all the ranks of a job."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sgm.errors import UserError

T = TypeVar("T")


def backend(on_gpus: bool) -> str:
    """Host tensors travel by gloo, so that small messages never wait for a GPU. Windows has no NCCL."""
    return "cpu:gloo,cuda:nccl" if on_gpus and dist.is_nccl_available() else "gloo"


@contextmanager
def connecting() -> Iterator[None]:
    """While making a process group, add the usual fix to a failure."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"The ranks cannot connect: {cause}\nCheck that all have started, and that MASTER_ADDR and "
            "MASTER_PORT reach the first. Across machines, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to "
            "the network interface that joins them, such as eth0."
        ) from error


def join_world(device: torch.device) -> None:
    """For what needs a process group, such as DeepSpeed: a lone process gets its own, without a port."""
    if not dist.is_initialized():
        # Windows builds have no HashStore.
        store = dist.HashStore() if hasattr(dist, "HashStore") else dist.FileStore(tempfile.mkstemp()[1], 1)
        with connecting():
            dist.init_process_group(backend(device.type == "cuda"), store=store, rank=0, world_size=1)


def is_first_rank() -> bool:
    return dist.get_rank() == 0


def on_first_rank(function: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Call `function` on rank 0 alone. Every rank gets its result, or its `UserError`."""
    if not dist.is_initialized():
        return function()
    outcome: list[Any] = [None]
    if is_first_rank():
        try:
            outcome[0] = function()
        except UserError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, src=0, group=group)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def any_rank(flag: bool) -> bool:
    """Whether any rank's `flag` is set. With gloo at hand, asking does not wait for the GPU."""
    count = torch.tensor(int(flag), device="cpu" if "gloo" in dist.get_backend_config() else "cuda")
    dist.all_reduce(count)
    return bool(count)


def average(scalars: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """Each scalar's mean over the ranks, in one message. All get the same bits, and so decide alike."""
    total = torch.stack([scalar.detach().double() for scalar in scalars.values()])
    dist.all_reduce(total)
    return dict(zip(scalars, (total / dist.get_world_size()).tolist(), strict=True))
