"""Runs networks under a plan: a whole tensor in and a whole tensor out, on every rank."""

import importlib
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import asdict, replace

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.backward import run_with_backward_by_chunks
from sgm.inference.conditions import Noise, Timestep, checked_conditions, with_shared_noise
from sgm.inference.contract import check_foreign_stages, check_structure
from sgm.inference.eager import eager
from sgm.inference.memory import SLICES_AHEAD, estimate
from sgm.inference.schedule import OverBudgetError, choose_schedule, choose_schedules, is_one_chunk
from sgm.inference.streams import Stream, TiledStream, backend_for, in_micro_batches
from sgm.inference.workload import Schedule, Workload
from sgm.io.stores import open_store
from sgm.layers.network import Network
from sgm.parallel.agreement import check_agreement, shared_refusal
from sgm.parallel.boxes import ceil_div
from sgm.parallel.distributed import ranks_on_machine, ranks_per_gpu
from sgm.parallel.execution import Conditions
from sgm.parallel.grid import Grid
from sgm.parallel.plan import Plan, format_bytes
from sgm.parallel.spill import Spill

logger = logging.getLogger(__name__)

Options = Mapping[str, object]

_HORIZON = 8  # latents beyond the next chunk for which a stream budgets history that grows

# For each network whose structure has been checked, the ways of cutting that its stages have passed.
_checked: weakref.WeakKeyDictionary[Network, set[tuple[object, ...]]] = weakref.WeakKeyDictionary()


class Runner:
    """Runs networks under a plan. Every rank passes the whole input and gets the whole output.

    Making one is a collective call, and so is each method.

    Args:
        plan: With None, the context group splits time if there is one.

    Example:
        >>> runner = Runner(Plan(height=2))
        >>> video = runner(decoder, latent)
        >>> for frames in runner.stream(decoder, latent.split(2, dim=2)):
        ...     writer.write(frames[0])
    """

    def __init__(self, plan: Plan | None = None) -> None:
        if not isinstance(plan, Plan | None):
            raise UserError(f"plan is {plan!r}. Give a Plan, such as Plan(time=2).")
        self.plan = plan
        self._free_memory: dict[torch.device, int] = {}
        self._warned_of_gradients = False
        Grid.for_plan(plan)  # refuses a plan that does not fit the world, before any work
        if plan is not None and plan.memory is not None:
            # Checkpointing imports this on first use, which would take over 100 MiB of a call's budget.
            importlib.import_module("torch._dynamo")
        if plan is not None and plan.tiles:
            logger.warning("plan.tiles is on, so the result is approximate: tiles do not see each other.")

    @property
    def grid(self) -> Grid:
        """The ranks that share a clip."""
        return Grid.for_plan(self.plan)

    @property
    def effective_plan(self) -> Plan:
        """The plan, or the one that `plan=None` stands for."""
        return self.plan or Plan(time=self.grid.size)

    @eager
    def __call__(
        self,
        network: Network,
        x: Tensor,
        *,
        checkpoint: bool = False,
        together: Sequence[Network] = (),
        options: Options | None = None,
        timestep: Timestep = None,
        noise: Noise = True,
    ) -> Tensor:
        """Run `network` on a whole clip.

        Args:
            x: [B, C, T, H, W]. A size that is not a whole number of latents is padded by repeating the edge.
            checkpoint: Recompute each stage's activations in the backward pass.
            together: All the networks that the video passes through, so that one budget covers them.
            options: The caller's own settings, on which the ranks must agree.
            timestep, noise: For a network that takes them. Noise is drawn from rank 0's global generator.

        Returns:
            [B, C', T', H', W'], on the network's device.
        """
        with self.shared_refusal(network):
            _check_input(network, x)
            conditions = checked_conditions(network, x, timestep, noise)
        with torch.set_grad_enabled(_tracks_gradients(network, x)):
            self._agree("a whole clip", network, x, checkpoint, options, conditions)
            latents = network.in_scale.latents(x.shape[2])
            unused = self._new_stream(network, x, latents, checkpoint, together, conditions)

            def run(clips: range, part: Tensor) -> Tensor:
                # Micro-batches share a backend and a store.
                stream = replace(unused, conditions=unused.conditions.of_clips(clips))
                return (
                    run_with_backward_by_chunks(stream, part)
                    if stream.schedule.backward_by_chunks
                    else stream.feed(part, last=True)
                )

            with closing(unused.backend):
                return in_micro_batches(run, x, unused.schedule)

    @eager
    def open(
        self,
        network: Network,
        x: Tensor,
        *,
        checkpoint: bool = False,
        together: Sequence[Network] = (),
        options: Options | None = None,
        timestep: Timestep = None,
        noise: Noise = True,
    ) -> Stream:
        """A stream for chunks shaped like `x`, to be given to `feed`. The options are those of a call."""
        with self.shared_refusal(network):
            check_once(network)
            conditions = checked_conditions(network, x, timestep, noise)
        with torch.no_grad():  # frames and gradients are compared once the chunks are cut alike, in `feed`
            self._agree("the start of a stream", network, x[:, :, :0], checkpoint, options, conditions)
        unexpected = self.effective_plan.memory is not None or not (network.training or x.requires_grad)
        if unexpected and _tracks_gradients(network, x) and not self._warned_of_gradients:
            self._warned_of_gradients = True
            logger.warning(
                "Gradients are on, so this stream keeps all its activations, whatever plan.memory says. "
                "To sample, run it under torch.no_grad()."
            )
        return self._new_stream(network, x, None, checkpoint, together, conditions)

    @eager
    def feed(self, stream: Stream, x: Tensor, last: bool, options: Options | None = None) -> Tensor:
        """The output for the next chunk, `x`. Unless it is the `last`, it must end a norm window."""
        with self.shared_refusal(stream.network):
            _check_input(stream.network, x)
        with self._feeding(stream, x, last, options):
            y = stream.feed(x, last)
        if last:
            stream.backend.close()
        return y

    def stream(
        self,
        network: Network,
        chunks: Iterable[Tensor],
        *,
        checkpoint: bool = False,
        together: Sequence[Network] = (),
        options: Options | None = None,
        timestep: Timestep = None,
        noise: Noise = True,
    ) -> Iterator[Tensor]:
        """Yield the output for [B, C, T, H, W] `chunks` of any lengths. The options are those of a call.

        The output of a network that looks ahead is late by its `lag_latents`, and catches up at the end.
        """
        stream, waiting = None, None
        for x in chunks:
            with self.shared_refusal(network):
                check_layout(network, x)
            stream = stream or self.open(
                network,
                x,
                checkpoint=checkpoint,
                together=together,
                options=options,
                timestep=timestep,
                noise=noise,
            )
            with self.shared_refusal(network):
                stream.check_continues(x)
            waiting = x if waiting is None else torch.cat([waiting, x], dim=2)
            while (frames := stream.next_frames) and waiting.shape[2] >= frames:
                yield from self._outputs(stream, waiting[:, :, :frames], last=False)
                waiting = waiting[:, :, frames:]
            waiting = waiting.clone()  # the caller may reuse its buffer
        if (
            stream is not None
            and waiting is not None
            and (waiting.shape[2] or (stream.position and stream.lag))
        ):
            yield from self._outputs(stream, waiting, last=True)
        else:
            self._end(network)

    def _outputs(self, stream: Stream, x: Tensor, last: bool) -> Iterator[Tensor]:
        """As `feed`, but a chunk at a time, so that a stream that is late catches up within its budget."""
        outputs = self._start_outputs(stream, x, last)
        while (y := self._next_output(stream, outputs)) is not None:
            if y.shape[2]:
                yield y
        if last:
            stream.backend.close()

    @eager
    def _start_outputs(self, stream: Stream, x: Tensor, last: bool) -> Iterator[Tensor]:
        with self._feeding(stream, x, last, None):
            return stream.outputs(x, last)

    @eager
    def _next_output(self, stream: Stream, outputs: Iterator[Tensor]) -> Tensor | None:
        with torch.set_grad_enabled(torch.is_grad_enabled() and stream.tracks_gradients):
            return next(outputs, None)

    @contextmanager
    def _feeding(self, stream: Stream, x: Tensor, last: bool, options: Options | None) -> Iterator[None]:
        """Get a stream ready for the frames `x`."""
        with self.shared_refusal(stream.network):
            if x.shape[2]:  # the end of a late stream has no frames
                _check_input(stream.network, x)
            stream.check_continues(x)
        call = f"{'the last' if last else 'a'} chunk, after {stream.position} latents"
        stream.tracks_gradients |= _tracks_gradients(stream.network, x)
        with torch.set_grad_enabled(torch.is_grad_enabled() and stream.tracks_gradients):
            self._agree(call, stream.network, x, stream.schedule.checkpoint, options)
            self._make_room(stream, stream.position + stream.network.in_scale.latents(x.shape[2]))
            stream.backend.drop_stale(stream.network.parameters())  # the caller has run since the last chunk
            yield

    def shared_refusal(self, network: Network) -> AbstractContextManager[None]:
        """Wrap checks made before a call of `network`: if one rank fails them, all ranks raise."""
        return shared_refusal(self.grid, _device(network))

    @eager
    def _end(self, network: Network) -> None:
        """Another rank may have more chunks, and would wait for this one."""
        check_agreement(self.grid, _device(network), {"the call": "the end of a stream"})

    def _agree(
        self,
        call: str,
        network: Network,
        x: Tensor,
        checkpoint: bool,
        options: Options | None,
        conditions: Conditions | None = None,
    ) -> None:
        """Compare all that decides which messages the ranks send, and what they mean."""
        grid = self.grid
        if grid.size == 1:
            return
        weights, plan = list(network.parameters()), self.effective_plan
        device, gradients = weights[0].device, torch.is_grad_enabled()
        autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
        settings = asdict(plan) | {"memory": plan.memory_bytes, "tiles": plan.tile_side}
        settings["offload"] = plan.may_spill(device)  # each machine may name a folder of its own
        facts = {
            "the call": call,
            "the network": type(network).__name__,
            **(options or {}),
            **{f"plan.{name}": value for name, value in settings.items()},
            "the weights' count": sum(map(torch.numel, weights)),
            "the norm window": network.window,
            "the weights' type": weights[0].dtype,
            "the weights' device": device.type,
            "autocast": torch.get_autocast_dtype(device.type) if autocast else "off",
            "the input's shape": list(x.shape),
            "whether gradients are on": gradients,
        }
        if conditions is not None:
            timestep = conditions.timestep
            facts["the timestep"] = None if timestep is None or timestep.is_meta else timestep.tolist()
            facts["the pictures of noise"] = len(conditions.noise)
        if gradients:
            facts |= {
                "the input's gradient": x.dtype if x.requires_grad else "not required",
                "the frozen weights": [index for index, p in enumerate(weights) if not p.requires_grad],
                "activation checkpointing": checkpoint,
            }
        # A NaN spreads to every rank's loss, and a trainer skips that step rather than ending the run.
        check_agreement(grid, device, facts, x, weights, allow_nan=network.training)

    def _new_stream(
        self,
        network: Network,
        x: Tensor,
        latents: int | None,
        checkpoint: bool,
        together: Sequence[Network],
        conditions: Conditions,
    ) -> Stream:
        """A stream with the fastest schedule that fits. `latents` is the clip's length, if it is known."""
        plan, like, networks = self.effective_plan, next(network.parameters()), together or [network]
        rows, columns = (ceil_div(length, network.in_scale.space) for length in x.shape[3:])
        # A stream's graph grows for as long as the caller keeps it, so no budget can count it.
        gradients = latents is not None and torch.is_grad_enabled()
        work = Workload(
            networks, len(x), latents, rows, columns, like.dtype, like.device, gradients, _HORIZON
        )
        schedule = self._schedule(network, work, plan, checkpoint)
        self._check_cuts(network, in_chunks=not is_one_chunk(work, schedule.chunk))
        spill = self._open_spill(network, work, schedule) if schedule.spills else None
        kind, backend = TiledStream if plan.tiles else Stream, backend_for(network, plan, schedule)
        return kind(
            network, self.grid, plan, schedule, backend, spill, with_shared_noise(conditions, self.grid), work
        )

    def _schedule(self, network: Network, work: Workload, plan: Plan, checkpoint: bool) -> Schedule:
        place = work.networks.index(network)

        def within(budget: int | None) -> Schedule:
            if work.one_at_a_time:
                return choose_schedules(work, plan, budget)[place]
            return choose_schedule(work, plan, budget, checkpoint)

        if plan.memory is not None or work.device.type != "cuda":
            return within(plan.memory_bytes)
        # What is free between training calls varies with the graphs that the caller holds.
        return self._within_free_memory(within, work.device, measure=work.gradients and place == 0)

    def _make_room(self, stream: Stream, latents: int) -> None:
        """Choose a stream's schedule again, once its history would outgrow what that was chosen for."""
        if (work := stream.work) is None or not work.grows or latents <= work.horizon or stream.plan.tiles:
            return
        work, plan = (
            replace(work, horizon=latents + _HORIZON),
            replace(stream.plan, micro_batch=stream.schedule.micro_batch),
        )
        schedule = self._schedule(stream.network, work, plan, stream.schedule.checkpoint)
        if schedule.spills:
            store = (
                self._open_spill(stream.network, work, schedule).store
                if stream.spill is None
                else stream.spill.store
            )
            stream.spill = Spill(store, schedule.resident_history or 0, schedule.min_stage_size)
        if not schedule.keep_layouts:
            stream.backend.close()
        stream.work, stream.schedule = work, schedule

    def _check_cuts(self, network: Network, in_chunks: bool) -> None:
        grid = Grid() if self.effective_plan.tiles else self.grid
        if (cuts := (grid.shape, in_chunks)) not in _checked[network]:
            check_foreign_stages(network, grid, in_chunks)
            _checked[network].add(cuts)

    def _within_free_memory(
        self, within: Callable[[int], Schedule], device: torch.device, measure: bool
    ) -> Schedule:
        """The budget is the least that any rank has free. The last figure serves while it avoids spilling."""
        if device in self._free_memory and not measure:
            with suppress(OverBudgetError):
                if not (schedule := within(self._free_memory[device])).spills or torch.is_grad_enabled():
                    return schedule
        self.grid.connect(device)  # first, so that NCCL's buffers do not count as free
        self._free_memory[device] = min(self.grid.gather_counts(free_memory(device), device))
        return within(self._free_memory[device])

    def _open_spill(self, network: Network, work: Workload, schedule: Schedule) -> Spill:
        """Open the store. If any rank has too little room in its own, all refuse the call."""
        # The networks before this one have taken their share of the store.
        to_come = [network] if work.one_at_a_time else work.networks[work.networks.index(network) :]
        plan, work = self.effective_plan, replace(work, networks=to_come)
        usage, folder = estimate(work, schedule, plan), plan.offload_folder
        with shared_refusal(self.grid, work.device):
            store = open_store(work.device, folder, usage.block_bytes, SLICES_AHEAD * schedule.slice_bytes)
            if (needed := usage.stored * ranks_on_machine()) > (free := store.free_bytes()):
                place = "host memory" if folder is None else f"disk space in {folder}"
                raise UserError(
                    f"Spilling needs {format_bytes(needed)} of {place}, and {format_bytes(free)} is free. "
                    "Name a folder with more room as plan.offload, or raise plan.memory."
                )
        check_agreement(self.grid, work.device, {"the call": "a call that spills"})
        return Spill(store, schedule.resident_history or 0, schedule.min_stage_size)


def free_memory(device: torch.device) -> int:
    """The bytes that a CUDA device can still give this process, counting the allocator's idle blocks."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] // ranks_per_gpu() + idle


def check_once(network: Network) -> None:
    """`check_structure`, unless this network has passed it."""
    if network not in _checked:
        check_structure(network)
        _checked[network] = set()


def check_layout(network: Network, x: Tensor) -> None:
    """Raise `UserError` unless `x` is a floating-point [B, C, T, H, W] with the network's channels."""
    check_once(network)
    if not isinstance(x, Tensor) or x.ndim != 5 or x.shape[1] != network.in_channels:
        given = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise UserError(f"{type(network).__name__} takes [B, {network.in_channels}, T, H, W], not {given}.")
    if not x.is_floating_point():
        raise UserError(f"The input's type is {x.dtype}. Give floating-point values; videos are in [-1, 1].")


def _check_input(network: Network, x: Tensor) -> None:
    check_layout(network, x)
    if x.numel() == 0:
        raise UserError(f"The input is empty: its shape is {list(x.shape)}.")


def _device(network: Network) -> torch.device:
    return next(network.parameters()).device


def _tracks_gradients(network: Network, x: Tensor) -> bool:
    """A frozen network with a plain input takes the leaner path even outside `no_grad`."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *network.parameters()))
