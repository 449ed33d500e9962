"""Holds a network of your own to one process, in one process: threads stand in for the ranks."""

import copy
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sgm.errors import UserError
from sgm.inference.calls import Call
from sgm.inference.conditions import checked_conditions, takes_timestep
from sgm.inference.contract import check_structure, foreign_stages
from sgm.inference.open_calls import OpenCall
from sgm.inference.workload import Features, Schedule
from sgm.layers.network import Chain, Network, Stage
from sgm.parallel.distributed import Message, Transfer
from sgm.parallel.execution import Conditions, Execution
from sgm.parallel.grid import Grid
from sgm.parallel.plan import Plan
from sgm.parallel.region import Region
from sgm.volumes.boxes import Box
from sgm.volumes.volume import default_slice_bytes

__all__ = ["check_network"]

_TIMEOUT = 120  # seconds that a rank waits for a message
_SHARED = "the gradient of "  # a weight, of which each rank has a share


def check_network(network: Network, latents: Sequence[int] | None = None, tolerance: float = 1e-10) -> None:
    """Raise unless chunks and splits give one process's outputs and gradients.

    It runs a float64 copy on the CPU, in eval mode, with its weights perturbed so that none is zero. So give
    it a narrow version of a large network.

    Args:
        network: An encoder, a decoder or a discriminator. It is not changed.
        latents: The input's length, height and width, in latents. By default three chunks of 3 x 2.
        tolerance: Of the relative L2 error.

    Raises:
        UserError: If its attributes contradict its stages.
        AssertionError: Naming the first way to run, and the first tensor, that differs. Or a stage whose
            `scratch` is too low.

    Example:
        >>> from vae_modules.compact import CompactDecoder
        >>> check_network(CompactDecoder(ch=4, num_res_blocks=1, z_channels=2, patch_size=(2, 2)))
    """
    check_structure(network)
    if network.tiles:
        raise UserError(
            f"{type(network).__name__} has tiles of its own, which no plan cuts: nothing to check."
        )
    with torch.random.fork_rng([]), torch.device("cpu"), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        network = copy.deepcopy(network).to("cpu", torch.float64).eval().requires_grad_()
        for weight in network.parameters():
            weight.data += 0.02 * torch.randn_like(weight)
        chunk = None if network.window.latents is None else network.window.latents or 1
        scale = network.in_scale
        frames, *sides = latents or (2 + 2 * (chunk or 1), 3, 2)
        size = (scale.frames(frames), *(side * scale.space for side in sides))
        x = torch.randn(2, network.in_channels, *size, dtype=torch.float64)
        conditions = checked_conditions(network, x, [0.02, 0.05] if takes_timestep(network) else None, True)

    whole = Schedule(None, len(x), default_slice_bytes(x.device))
    expected = _run(network, x, conditions, whole, Grid())
    out = network.out_scale
    shape = (len(x), network.out_channels, out.frames(frames), *(side * out.space for side in sides))
    if (found := tuple(expected["the output"].shape)) != shape:
        raise AssertionError(f"The output is {found}, but `out_channels` and each `zoom` make it {shape}.")
    ways = {
        "in chunks": ((1, 1, 1), replace(whole, chunk=chunk, micro_batch=1)),
        "split in time": ((2, 1, 1), whole),
        "split in height and width": ((1, 2, 2), whole),
        "in chunks that run again, split in time": (
            (2, 1, 1),
            replace(whole, chunk=chunk, checkpoint=True, backward_by_chunks=True),
        ),
    }
    for way, (ranks, schedule) in ways.items():
        try:
            shares = _on_threads(ranks, partial(_run, network, x, conditions, schedule))
        except Exception as error:
            raise AssertionError(f"{type(network).__name__} fails {way}: {error!r}") from error
        _compare(shares, expected, tolerance, f"{type(network).__name__} {way}")
    for stage, given in foreign_stages(network, Features(network.in_channels, scale)):
        if not isinstance(stage, Chain):
            _check_scratch(network, stage, given)


class LiveBytes(TorchDispatchMode):
    """Within this, `peak` is the most that has been alive at once of the storage that operators return."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given, made = (
            [x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, Tensor)]
            for tree in ((args, kwargs), result)
        )
        adopts = operator.overloadpacket is torch.ops.aten.set_  # how `allocate` takes pages of its own
        old = set() if adopts else set(map(id, given))
        for storage in made:
            if id(storage) not in old and id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
                self.peak = max(self.peak, sum(self.alive.values()))
        return result


@torch.no_grad()
def _check_scratch(network: Network, stage: Stage, x: Features) -> None:
    """In slices so small that their workspace is under one output."""
    region = Region.balanced(
        Grid(),
        Box.of((2, 16, 16)),
        Execution(slice_bytes=0, conditions=Conditions(torch.zeros(1, device="cpu"))),
        scale=x.scale,
    )
    size = 8 * stage.out_channels * math.prod(stage.output_region(region).box.shape)
    shapes = [(x.channels, region)]
    if stage.conditioned:
        shapes.append((network.in_channels, replace(region, scale=network.in_scale)))
    piece, *condition = (
        torch.randn(1, channels, *at.box.shape, dtype=torch.float64, device="cpu") for channels, at in shapes
    )
    with LiveBytes() as live:
        stage(piece, region.with_execution(slice_bytes=size // 8), *condition)
    needed = (live.peak - 3 * sum(weight.nbytes for weight in stage.parameters())) / size
    if needed > stage.scratch + 1:
        raise AssertionError(
            f"{type(stage).__name__} needs {needed:.1f} times its output, but its `scratch` is "
            f"{stage.scratch}, so a budget would not hold."
        )


def _run(
    network: Network, x: Tensor, conditions: Conditions, schedule: Schedule, grid: Grid
) -> dict[str, Tensor]:
    """One rank's output with and without gradients, and the gradients."""
    if grid.size > 1:  # a backward pass by chunks swaps the weights, so threads cannot share them
        network, conditions = copy.deepcopy((network, conditions))
    call = Call(network=network, plan=Plan(), grid=grid, shape=tuple(x.shape), conditions=conditions)
    with torch.no_grad():
        results = {"the output": OpenCall(call, replace(schedule, backward_by_chunks=False)).whole(x.clone())}
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        y = OpenCall(call, schedule).whole(x)
    weights = dict(network.named_parameters())
    direction = torch.randn(y.shape, dtype=y.dtype, device="cpu", generator=torch.Generator().manual_seed(1))
    x_gradient, *shares = torch.autograd.grad(y, [x, *weights.values()], direction, materialize_grads=True)
    results |= {"the output with gradients": y.detach(), "the input's gradient": x_gradient}
    return results | {f"{_SHARED}{name}": share for name, share in zip(weights, shares, strict=True)}


def _compare(
    shares: list[dict[str, Tensor]], expected: dict[str, Tensor], tolerance: float, run: str
) -> None:
    # A bias that a norm cancels has a gradient of rounding errors alone.
    floor = 1e-4 * max(float(value.norm()) for name, value in expected.items() if name.startswith(_SHARED))
    for name, value in expected.items():
        is_shared = name.startswith(_SHARED)
        found = [share[name] for share in shares]
        for each in [torch.stack(found).sum(0)] if is_shared else found:
            if each.shape != value.shape:
                raise AssertionError(f"{run}: {name} is {list(each.shape)}, not {list(value.shape)}.")
            error = float((each - value).norm()) / max(float(value.norm()), floor if is_shared else 0, 1e-300)
            if not error <= tolerance:
                raise AssertionError(f"{run}: {name} is {error:.2g} away from one process's.")


@dataclass(frozen=True)
class _ThreadGrid(Grid):
    """One of several threads, whose messages go through queues: `mail[sender, receiver]`."""

    index: int = 0
    mail: dict[tuple[int, int], SimpleQueue[Tensor | None]] = field(default_factory=dict, compare=False)

    @property
    def rank(self) -> int:
        return self.index

    def post(self, sends: Sequence[Message], receives: Sequence[Message], device: torch.device) -> Transfer:
        for peer, tensor in sends:
            self.mail[self.index, peer].put(tensor.clone())
        for peer, out in receives:
            if (message := self.mail[peer, self.index].get(timeout=_TIMEOUT)) is None:
                raise threading.BrokenBarrierError
            out.copy_(message)
        return Transfer()

    def sum_in_place(self, x: Tensor) -> None:
        parts = x.new_empty(self.size, *x.shape)
        self.post([(peer, x) for peer in range(self.size)], list(enumerate(parts)), x.device)
        x.copy_(parts.sum(0))


def _on_threads(shape: tuple[int, int, int], run: Callable[[Grid], Any]) -> list[Any]:
    ranks = range(Grid(shape).size)
    mail: dict[tuple[int, int], SimpleQueue[Tensor | None]]
    mail = {pair: SimpleQueue() for pair in itertools.product(ranks, ranks)}

    def as_rank(index: int) -> Any:
        try:
            return run(_ThreadGrid(shape, None, index, mail))
        finally:
            for peer in ranks:  # so that none waits for a rank that has failed
                mail[index, peer].put(None)

    with ThreadPoolExecutor(len(ranks)) as pool:
        futures = [pool.submit(as_rank, index) for index in ranks]
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    return [future.result() for future in futures]
