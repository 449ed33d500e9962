"""Runs networks under a plan: a whole tensor in and a whole tensor out, on every rank."""

import importlib
import logging
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.inference.budgets import budget_of
from sgm.inference.calls import Call, check_input, check_layout, tracks_gradients
from sgm.inference.conditions import Noise, Timestep, checked_conditions, with_shared_noise
from sgm.inference.contract import check_cuts
from sgm.inference.open_calls import OpenCall
from sgm.inference.recovery import RecoveringStream, plan_call, within_less_if_need_be
from sgm.inference.schedule import is_one_chunk
from sgm.inference.stripes import is_wrapped
from sgm.layers.network import Network
from sgm.parallel.agreement import check_agreement, shared_refusal
from sgm.parallel.eager import eager
from sgm.parallel.grid import Grid
from sgm.parallel.plan import Plan

logger = logging.getLogger(__name__)


class Runner:
    """Runs networks under a plan. Every rank passes the whole input and gets the whole output.

    Each method makes a `Call`, has the ranks compare it, and opens it with the schedule that fits.
    Making a runner is collective, and so is each method.

    Args:
        plan: With None, the context group splits time if there is one.

    Example:
        >>> runner = Runner(Plan(chunk_frames=4))
        >>> latent = torch.zeros(1, 4, 3, 2, 2)
        >>> runner(vae.decoder, latent).shape
        torch.Size([1, 3, 9, 16, 16])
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
    def __call__(self, network: Network, x: Tensor, **settings: Any) -> Tensor:
        """Run `network` on a whole clip.

        Args:
            x: [B, C, T, H, W]. A size that is not a whole number of latents is padded by repeating the edge.
            settings: `checkpoint`, `together`, `options` and `framing`, as in `Call`. If the network takes
                them, `timestep` and `noise`, which by default is drawn from rank 0's global generator.

        Returns:
            [B, C', T', H', W'], on the network's device.
        """
        with self.shared_refusal(network):
            check_input(network, x)
            call = self._call(network, x, gradients=tracks_gradients(network, x), **settings)
            claim = call.grid.claim_backward() if call.gradients else None
        with call.grid.turn(), torch.set_grad_enabled(call.gradients):
            call = call.check_agreement("a whole clip", x, call.options, is_first=True)
            call = self._with_shared_noise(call)
            if not call.gradients:
                return within_less_if_need_be(lambda: self._start(call).whole(x), call.grid)
            y = self._start(call).whole(x)
        return y if claim is None else claim.hold_in(y)

    @eager
    def open(self, network: Network, x: Tensor, **settings: Any) -> RecoveringStream:
        """Open a call for a stream of pieces shaped like `x`. The settings are those of a clip."""
        with self.shared_refusal(network):
            check_layout(network, x)
            has_graph = tracks_gradients(network, x)
            call = self._call(network, x, is_stream=True, striped=False if has_graph else None, **settings)
        is_meant = network.training or x.requires_grad
        if has_graph and not is_meant and not self._warned_of_gradients:
            self._warned_of_gradients = True
            logger.warning(
                "Gradients are on, so this stream keeps all its activations. "
                "To sample, run it under torch.no_grad()."
            )
        with call.grid.turn():
            with torch.no_grad():  # frames and gradients are compared later, once the pieces are cut alike
                call = call.check_agreement("the start of a stream", x[:, :, :0], call.options, is_first=True)
            return RecoveringStream(self._start(self._with_shared_noise(call)), self._start)

    @eager
    def skip(self, network: Network, step: str) -> None:
        """A stream's `step` with nothing to run. Another rank may have more, and would wait for this one."""
        check_agreement(self.grid, _device(network), {"the call": step})

    def shared_refusal(self, network: Network) -> AbstractContextManager[None]:
        """Wrap checks made before a call of `network`: if one rank fails them, all ranks raise."""
        return shared_refusal(self.grid, _device(network))

    def _call(
        self, network: Network, x: Tensor, timestep: Timestep = None, noise: Noise = True, **settings: Any
    ) -> Call:
        return Call(
            network=network,
            plan=self.effective_plan,
            grid=self.grid,
            shape=tuple(x.shape),
            conditions=checked_conditions(network, x, timestep, noise),
            **settings,
        )

    @staticmethod
    def _with_shared_noise(call: Call) -> Call:
        return (
            replace(call, conditions=with_shared_noise(call.conditions, call.grid))
            if call.conditions.noise
            else call
        )

    def _start(self, call: Call) -> OpenCall:
        budget = budget_of(call, self._free_memory)
        if budget is not None and not call.gradients and call.grid.size > 1:
            # One rank alone may have a hook, as for profiling, and all must choose one schedule.
            wrapped = sum(map(is_wrapped, call.work.networks))
            if any(call.grid.gather_counts(wrapped, torch.device("cpu"))):
                call = replace(call, striped=False)
        schedule, budget = plan_call(call, budget)
        if not call.network.tiles:
            in_chunks = not is_one_chunk(call.work, schedule.chunk)
            check_cuts(call.network, Grid() if call.plan.tiles else call.grid, in_chunks)
        return OpenCall(call, schedule, budget)


def _device(network: Network) -> torch.device:
    return next(network.parameters()).device
