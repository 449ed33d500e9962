"""Agreement among all the ranks of a job."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sgm.errors import UserError

T = TypeVar("T")


def join_world(device: torch.device) -> None:
    """For what needs a process group, such as DeepSpeed: a lone process gets its own, without a port."""
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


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


def average(scalars: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """Each scalar's mean over the ranks, in one message. All get the same bits, and so decide alike."""
    total = torch.stack([scalar.detach().double() for scalar in scalars.values()])
    dist.all_reduce(total)
    return dict(zip(scalars, (total / dist.get_world_size()).tolist(), strict=True))
