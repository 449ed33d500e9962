"""Runs networks under a plan: a whole tensor in and a whole tensor out, on every rank."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.footprint import Schedule, Work
from sgm.inference.schedule import OverBudgetError, choose_schedule
from sgm.inference.streams import Stream, TiledStream, in_micro_batches
from sgm.layers.network import Network
from sgm.parallel.grid import Grid
from sgm.parallel.groups import ranks_per_card
from sgm.parallel.plan import Plan

log = logging.getLogger(__name__)


class Runner:
    """Making one is a collective call. With `plan=None`, a context group splits time if there is one.

    `together` names all the networks that a video is passing through, so that one budget covers them.
    """

    def __init__(self, plan: Plan | None = None) -> None:
        if not isinstance(plan, Plan | None):
            raise UserError(f"plan is {plan!r}. Give a Plan, such as Plan(time=2).")
        self.plan = plan
        self._free_memory: dict[torch.device, int] = {}
        self._warned_of_gradients = False
        Grid.for_plan(plan)  # refuses a plan that does not fit the world, before any work
        if plan is not None and plan.tiles:
            log.warning("plan.tiles is on, so the result is approximate: tiles do not see each other.")

    @property
    def grid(self) -> Grid:
        return Grid.for_plan(self.plan)

    @property
    def effective_plan(self) -> Plan:
        return self.plan or Plan(time=self.grid.size)

    def __call__(
        self, network: Network, x: Tensor, *, checkpoint: bool = False, together: Sequence[Network] = ()
    ) -> Tensor:
        _check_input(network, x)
        with torch.set_grad_enabled(_tracks_gradients(network, x)):
            latents = network.in_scale.latents(x.shape[2])
            schedule = self._schedule(
                network, x, latents, checkpoint, together if torch.is_grad_enabled() else ()
            )
            return in_micro_batches(
                lambda _, clips: self._stream(network, schedule).feed(clips, last=True), x, schedule
            )

    def open(
        self, network: Network, x: Tensor, *, checkpoint: bool = False, together: Sequence[Network] = ()
    ) -> Stream:
        """A stream for chunks like `x`."""
        unexpected = self.effective_plan.memory is not None or not (network.training or x.requires_grad)
        if unexpected and _tracks_gradients(network, x) and not self._warned_of_gradients:
            self._warned_of_gradients = True
            log.warning(
                "Gradients are on, so this stream keeps all its activations, whatever plan.memory says. "
                "To sample, run it under torch.no_grad()."
            )
        return self._stream(network, self._schedule(network, x, None, checkpoint, together))

    def feed(self, stream: Stream, x: Tensor, last: bool) -> Tensor:
        _check_input(stream.network, x)
        stream.check_continues(x)
        stream.tracks_gradients |= _tracks_gradients(stream.network, x)
        with torch.set_grad_enabled(torch.is_grad_enabled() and stream.tracks_gradients):
            return stream.feed(x, last)

    def stream(
        self,
        network: Network,
        chunks: Iterable[Tensor],
        *,
        checkpoint: bool = False,
        together: Sequence[Network] = (),
    ) -> Iterator[Tensor]:
        """The output for chunks of any length."""
        stream, waiting = None, None
        for x in chunks:
            check_layout(network, x)
            stream = stream or self.open(network, x, checkpoint=checkpoint, together=together)
            stream.check_continues(x)
            waiting = x if waiting is None else torch.cat([waiting, x], dim=2)
            while (frames := stream.next_frames) and waiting.shape[2] >= frames:
                yield self.feed(stream, waiting[:, :, :frames], last=False)
                waiting = waiting[:, :, frames:]
            waiting = waiting.clone()  # the caller may reuse its buffer
        if stream is not None and waiting is not None and waiting.shape[2]:
            yield self.feed(stream, waiting, last=True)

    def _stream(self, network: Network, schedule: Schedule) -> Stream:
        plan = self.effective_plan
        return (TiledStream if plan.tiles else Stream)(network, self.grid, plan, schedule)

    def _schedule(
        self, network: Network, x: Tensor, latents: int | None, checkpoint: bool, together: Sequence[Network]
    ) -> Schedule:
        plan, like = self.effective_plan, next(network.parameters())
        rows, columns = (-(-length // network.in_scale.space) for length in x.shape[3:])
        # What a stream's consumer keeps of the graph is the consumer's to count.
        gradients = latents is not None and torch.is_grad_enabled()
        work = Work(together or [network], len(x), latents, rows, columns, like.dtype, like.device, gradients)
        if plan.memory is not None or gradients or not like.is_cuda:
            return choose_schedule(work, plan, plan.memory_bytes, checkpoint)
        if like.device in self._free_memory:
            try:
                return choose_schedule(work, plan, self._free_memory[like.device], checkpoint)
            except OverBudgetError:
                pass  # memory may have been freed since the ranks agreed
        self._free_memory[like.device] = min(self.grid.gather_counts(free_memory(like.device), like.device))
        return choose_schedule(work, plan, self._free_memory[like.device], checkpoint)


def free_memory(device: torch.device) -> int:
    """What a CUDA device can still give this process, counting the allocator's idle blocks."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] // ranks_per_card() + idle


def check_layout(network: Network, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.ndim != 5 or x.shape[1] != network.in_channels:
        given = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise UserError(f"{type(network).__name__} takes [B, {network.in_channels}, T, H, W], not {given}.")
    if not x.is_floating_point():
        raise UserError(f"The input's type is {x.dtype}. Give floating-point values; videos are in [-1, 1].")


def _check_input(network: Network, x: Tensor) -> None:
    check_layout(network, x)
    if x.numel() == 0:
        raise UserError(f"The input is empty: its shape is {list(x.shape)}.")


def _tracks_gradients(network: Network, x: Tensor) -> bool:
    """A frozen network with a plain input takes the leaner path even outside `no_grad`."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *network.parameters()))
