"""The ranks that share a clip, arranged along time, height and width."""

import math
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.parallel import distributed, groups
from sgm.parallel.distributed import Message, ProcessGroup, Transfer
from sgm.parallel.plan import Plan
from sgm.recording import Handle, call

Shared = TypeVar("Shared")

_connected: weakref.WeakKeyDictionary[ProcessGroup, set[torch.device]] = weakref.WeakKeyDictionary()
_turns: weakref.WeakKeyDictionary[ProcessGroup, AbstractContextManager[object]] = weakref.WeakKeyDictionary()
_claims: weakref.WeakValueDictionary[ProcessGroup, "BackwardClaim"] = weakref.WeakValueDictionary()


class BackwardClaim:
    """One thread's right to run backward passes on a group. It lasts while any graph holds it."""

    def __init__(self) -> None:
        self.thread = threading.current_thread()

    def hold_in(self, y: Tensor) -> Tensor:
        """Keep the claim for as long as the graph of `y`, and return `y`."""
        if y.grad_fn is not None:
            y.grad_fn.metadata["claim"] = self  # type: ignore[index]
        return y


@dataclass(frozen=True)
class Grid(Handle):
    """The ranks that share a clip, as a [time, height, width] mesh. `Grid()` is this process alone.

    Width varies fastest among the ranks, and time slowest. The methods that communicate are collective: every
    rank of the grid must call them.

    Example:
        >>> grid = Grid.for_plan(vae.plan)
        >>> grid.sum(torch.ones(())) == grid.size  # each rank holds a share of it
        tensor(True)
    """

    shape: tuple[int, int, int] = (1, 1, 1)
    group: ProcessGroup | None = None

    @classmethod
    def for_plan(cls, plan: Plan | None) -> Self:
        """The plan's grid; without a plan, the context group along time. Every rank must call it."""
        if plan is None:
            shared = groups.is_context_parallel_initialized()
            return cls.along(0, groups.get_context_parallel_group()) if shared else cls()
        distributed.start_distributed()
        return cls() if plan.ranks == 1 else cls(plan.shape, groups.group_of_size(plan.ranks))

    @classmethod
    def along(cls, axis: int, group: ProcessGroup | None = None) -> Self:
        """A line of ranks along `axis` (0 is time): `group`, else the context group, else the world."""
        if group is None:
            world = distributed.world_state()
            group = world.group if world.context_group is None else world.context_group
        if group is None or group.size() == 1:
            return cls()
        time, height, width = (group.size() if other == axis else 1 for other in range(3))
        return cls((time, height, width), group)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        """This process's rank in the grid."""
        return 0 if self.group is None else self.group.rank()

    @property
    def replicas(self) -> int:
        """How many grids like this the job has: its data-parallel size."""
        return distributed.world_size() // self.size

    @property
    def replica(self) -> int:
        """Which of those this is: the data-parallel rank."""
        return distributed.world_rank() if self.group is None else groups.group_index(self.group)

    def global_rank(self, rank: int) -> int:
        """The world's number for a rank of this grid."""
        return distributed.world_rank() if self.group is None else distributed.global_ranks(self.group)[rank]

    def wire(self, device: torch.device) -> torch.device:
        """Where a tensor on `device` must be to be sent: NCCL takes CUDA tensors, and gloo host ones."""
        if self.group is None:
            return device
        if not distributed.has_backend("nccl", self.group):
            return torch.device("cpu")
        if device.type == "cpu" and not distributed.has_backend("gloo", self.group):
            return torch.device("cuda", torch.cuda.current_device())
        return device

    def turn(self) -> AbstractContextManager[object]:
        """Keeps this process's other threads off the group, whose messages are matched by their order alone.

        A turn starts with `check_agreement`, so ranks whose threads come in different orders refuse.
        """
        return nullcontext() if self.group is None else _turns.setdefault(self.group, threading.RLock())

    def claim_backward(self) -> BackwardClaim:
        """Raise `UserError` if another thread has a graph on this group: backward passes take no turns."""
        claim = BackwardClaim()
        if self.group is not None:
            with self.turn():
                claim = _claims.setdefault(self.group, claim)
        if claim.thread is not threading.current_thread():
            raise UserError(
                "Another thread holds results with gradients from these ranks, and two backward passes would "
                "mix their messages. With several ranks, make calls with gradients from one thread."
            )
        return claim

    def share(self, value: Shared) -> Shared:
        """Broadcast rank 0's picklable `value`, and return it."""
        return value if self.group is None else distributed.broadcast_object(value, self.group)

    def share_tensor(self, tensor: Tensor | None, device: torch.device | str) -> Tensor | None:
        """Broadcast rank 0's `tensor` (or None), and return it on `device`."""
        form = self.share(None if tensor is None else (tensor.shape, tensor.dtype))
        if form is None:
            return None
        if tensor is None or self.rank > 0:
            tensor = torch.empty(form[0], dtype=form[1], device=self.wire(torch.device(device)))
        return self.broadcast(tensor, device)

    def broadcast(self, tensor: Tensor, device: torch.device | str) -> Tensor:
        """Rank 0's `tensor` on `device`. The others pass one of its shape and type, which stays as it is."""
        if self.group is None:
            return tensor.to(device)
        wire = self.wire(torch.device(device))
        if self.rank == 0:
            message = tensor.to(wire).contiguous()
        else:
            message = torch.empty(tensor.shape, dtype=tensor.dtype, device=wire)
        distributed.start_broadcast(message, 0, self.group).wait()
        return message.to(device)

    def gather_counts(self, count: int, device: torch.device) -> list[int]:
        """Every rank's count, in rank order."""
        counts = torch.zeros(self.size, dtype=torch.int64, device=self.wire(device))
        counts[self.rank] = count
        return self.sum(counts).tolist()

    def gather_message(self, message: Tensor, device: torch.device) -> Tensor:
        """Every rank's small host tensor, stacked. It goes through `device` if the group lacks gloo."""
        assert self.group is not None
        if not distributed.has_backend("gloo", self.group):
            message = message.to(self.wire(device))
        return distributed.all_gather(message, self.group).cpu()

    def sum(self, x: Tensor) -> Tensor:
        """The sum of `x` over the ranks, on every rank. It is differentiable."""
        return x if self.size == 1 else _Sum.apply(x, self)

    def sum_in_place(self, x: Tensor) -> None:
        """The same without gradients, for a contiguous tensor on the `wire`."""
        distributed.all_reduce(x, self.group)

    def post(self, sends: Sequence[Message], receives: Sequence[Message], device: torch.device) -> Transfer:
        """Start point-to-point messages. A rank with none calls it too."""
        if self.group is None:
            return Transfer()
        self.connect(device)
        return distributed.start_send_receive(sends, receives, self.group)

    def connect(self, device: torch.device) -> None:
        """Start the backend that carries `device`'s tensors, if this is its first use. Every rank calls it.

        NCCL needs all ranks in its first point-to-point call, which an exchange cannot promise. It also
        allocates its buffers for a peer, outside PyTorch's allocator, only when it first talks to that peer.
        """
        wire = self.wire(device)
        if self.group is None or wire in _connected.setdefault(self.group, set()):
            return
        if wire.type == "cuda":
            self._check_own_gpus(wire)
        tokens = torch.zeros(2, self.size, 1, device=wire)
        distributed.all_reduce(tokens, self.group)
        peers = [peer for peer in range(self.size) if peer != self.rank]
        sends, receives = ([(peer, row[peer]) for peer in peers] for row in tokens)
        distributed.start_send_receive(sends, receives, self.group).wait()
        _connected[self.group].add(wire)

    def _check_own_gpus(self, device: torch.device) -> None:
        uuid = str(torch.cuda.get_device_properties(device).uuid).encode()
        gpus = self.gather_message(torch.tensor(list(uuid), device="cpu"), device).tolist()
        for rank, gpu in enumerate(gpus):
            if (first := gpus.index(gpu)) != rank:
                raise UserError(
                    f"Ranks {self.global_rank(first)} and {self.global_rank(rank)} are on the same GPU, "
                    "which NCCL refuses. Move each rank's model to the device that "
                    "sgm.parallel.start_distributed() returns."
                )


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Grid) -> Tensor:
        ctx.grid = grid
        total = x.to(grid.wire(x.device), memory_format=torch.contiguous_format, copy=True)
        call(type(grid).sum_in_place, grid, total)
        return total.to(x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.grid.sum(gradient), None
