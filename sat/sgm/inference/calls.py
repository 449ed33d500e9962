"""One call of a network, as a value: what is asked, and the checks that it passes before anything runs."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.contract import check_once
from sgm.inference.workload import Workload
from sgm.layers.network import Network
from sgm.parallel.agreement import check_agreement, plan_facts, shared_refusal
from sgm.parallel.execution import Conditions
from sgm.parallel.grid import Grid
from sgm.parallel.plan import Plan
from sgm.parallel.region import Framing
from sgm.volumes.boxes import Shape, ceil_div

Options = Mapping[str, object]

HORIZON = 8
"""The latents beyond its next chunk for which a stream budgets history that grows."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """A network, asked for its output on a clip or a stream. Its schedule follows from this and a budget.

    Attributes:
        shape: The input's [B, C, T, H, W]. A stream's T is that of its first piece, and counts for nothing.
        is_stream: Whether the input comes in pieces, with no known end.
        gradients: Whether the budget covers a backward pass. A stream's is checked as its graph grows.
        checkpoint: Recompute each stage's activations in the backward pass.
        together: All the networks that the video passes through, so that one budget covers them.
        options: The caller's own settings, on which the ranks must agree.
        horizon: Of a stream: the latents for which history that grows is counted.
        framing: Of a whole clip: how it lies on its latents.
        striped: As in `Workload`.
    """

    network: Network
    plan: Plan
    grid: Grid
    shape: Shape
    conditions: Conditions = field(default_factory=Conditions)
    is_stream: bool = False
    gradients: bool = False
    checkpoint: bool = False
    together: Sequence[Network] = ()
    options: Options | None = None
    horizon: int = HORIZON
    framing: Framing = field(default_factory=Framing)
    striped: bool | None = None

    @functools.cached_property
    def work(self) -> Workload:
        """What its memory depends on."""
        like = next(self.network.parameters())
        scale = self.network.in_scale
        batch, _, frames, height, width = self.shape
        latents = self.framing.latents(scale, frames)
        if self.network.tiles and not self.network.tiles.looks_ahead:
            latents = self.network.timeline.latents(frames)
        return Workload(
            networks=self.together or [self.network],
            batch=batch,
            latents=None if self.is_stream else latents,
            rows=ceil_div(height, scale.space),
            columns=ceil_div(width, scale.space),
            dtype=like.dtype,
            device=like.device,
            gradients=self.gradients,
            horizon=self.horizon,
            framing=self.framing,
            striped=self.striped,
        )

    @functools.cached_property
    def own_work(self) -> Workload:
        """The same without the networks that are done before this one starts, or start after it is."""
        return replace(self.work, networks=[self.network]) if self.work.one_at_a_time else self.work

    @property
    def place(self) -> int:
        """How many of the networks `together` run before this one."""
        return self.work.networks.index(self.network)

    def shared_refusal(self) -> AbstractContextManager[None]:
        """Wrap checks that one rank may fail alone, so that all ranks raise."""
        return shared_refusal(self.grid, self.work.device)

    def check_agreement(self, step: str, x: Tensor, options: Options | None, *, is_first: bool) -> "Call":
        """Compare among the ranks all that decides which messages they send for `x`, and what those mean.

        Only a call's first step reads the weights' values.

        Returns:
            The call with the least `plan.memory` of any rank, so that all choose one schedule.
        """
        if self.grid.size == 1:
            return self
        network = self.network
        timestep = self.conditions.timestep
        weights = list(network.parameters())
        device = weights[0].device
        autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
        facts = {
            "the call": step,
            "the network": type(network).__name__,
            **(options or {}),
            **plan_facts(self.plan, device),
            "the weights' count": sum(map(torch.numel, weights)),
            "the norm window": network.window,
            "the network's own tiles": network.tiles,
            "the weights' type": weights[0].dtype,
            "the weights' device": device.type,
            "autocast": torch.get_autocast_dtype(device.type) if autocast else "off",
            "the input's shape": list(x.shape),
            "whether gradients are on": torch.is_grad_enabled(),
            "the timestep": None if timestep is None or timestep.is_meta else timestep.tolist(),
            "the pictures of noise": len(self.conditions.noise),
        }
        if torch.is_grad_enabled():
            facts |= {
                "the input's gradient": x.dtype if x.requires_grad else "not required",
                "the frozen weights": [index for index, p in enumerate(weights) if not p.requires_grad],
                "activation checkpointing": self.checkpoint,
            }
        own = self.plan.memory_bytes
        # A trainer skips a step whose loss is NaN, rather than ending the run.
        least = check_agreement(
            self.grid, device, facts, x, weights if is_first else (), allow_nan=network.training, budget=own
        )
        return self if least == own else replace(self, plan=replace(self.plan, memory=least))


def check_layout(network: Network, x: Tensor) -> None:
    """Raise `UserError` unless `x` is a floating-point [B, C, T, H, W] with the network's channels."""
    check_once(network)
    if not isinstance(x, Tensor) or x.ndim != 5 or x.shape[1] != network.in_channels:
        given = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise UserError(f"{type(network).__name__} takes [B, {network.in_channels}, T, H, W], not {given}.")
    if not x.is_floating_point():
        raise UserError(f"The input's type is {x.dtype}. Give floating-point values; videos are in [-1, 1].")


def check_input(network: Network, x: Tensor) -> None:
    """The same, or if it is empty."""
    check_layout(network, x)
    if x.numel() == 0:
        raise UserError(f"The input is empty: its shape is {list(x.shape)}.")


def check_continues(shape: Sequence[int], x: Tensor) -> None:
    """Raise `UserError` unless `x` differs in length alone from earlier pieces of that `shape`."""
    form, expected = ([*each[:2], *each[3:]] for each in (x.shape, shape))
    if form != expected:
        raise UserError(
            f"A chunk whose [B, C, H, W] is {form} follows one with {expected}. "
            "The chunks of a video may differ only in length."
        )


def tracks_gradients(network: Network, x: Tensor) -> bool:
    """A frozen network with a plain input takes the leaner path even outside `no_grad`."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *network.parameters()))
