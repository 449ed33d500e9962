"""A network as a list of stages, which is all that a runner needs to know of it."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sgm.parallel.region import History, Region, Scale
from sgm.parallel.windows import FRAME, NormWindow


class Stage(nn.Module):
    """One step of a network, and the unit of activation checkpointing.

    `forward(x, region)` takes this rank's [B, C, T, H, W] piece and returns its piece of the output, with
    `out_channels` channels. Without gradients a stage may overwrite its input, so a network's first stage
    must be one that does not, such as a convolution.
    """

    out_channels: int
    zoom: tuple[float, float] = (1, 1)
    """The output's resolution over the input's, in time and in space."""
    scratch: float = 1
    """The memory that it needs beside its input, as a multiple of its output's. Budgets rely on it."""
    conditioned: bool = False
    """Whether `forward` takes the network's input as a third argument."""


class Chain(Stage):
    """Stages run in order. A stage named `shortcut` bypasses them all and is added to their result."""

    def stages(self) -> list[Stage]:
        """The stages, in the order in which they run."""
        raise NotImplementedError

    @property
    def zoom(self) -> tuple[float, float]:  # type: ignore[override]
        time, space = zip(*(stage.zoom for stage in self.stages()), strict=True)
        return math.prod(time), math.prod(space)

    @property
    def bypass(self) -> Stage | None:
        """The `shortcut` stage, if there is one."""
        return getattr(self, "shortcut", None)

    def forward(self, x: Tensor, region: Region) -> Tensor:
        if self.bypass is None:
            return self._run_stages(x, region)
        y = self._run_stages(x if torch.is_grad_enabled() else x.clone(), region)
        return y + self.bypass(x, region) if torch.is_grad_enabled() else y.add_(self.bypass(x, region))

    def _run_stages(self, x: Tensor, region: Region) -> Tensor:
        origin = x
        for stage in self.stages():
            condition = (origin,) if stage.conditioned else ()
            if region.checkpoint and torch.is_grad_enabled() and not isinstance(stage, Chain):
                x = _checkpointed(stage, x, region, *condition)
            else:
                x = stage(x, region, *condition)
            region = region.zoomed(stage.zoom)
        return x


def _checkpointed(stage: Stage, x: Tensor, region: Region, *condition: Tensor) -> Tensor:
    # The graph keeps `run` alive. The new history refers to the graph, so `run` must not refer to that.
    past, last, bare = region.history.past, region.history.future is None, region.bare()

    def run(x: Tensor, *condition: Tensor) -> tuple[Tensor, dict[Hashable, Tensor] | None]:
        history = History(past, None if last else {})
        return stage(x, replace(bare, history=history), *condition), history.future

    # Stopping early could skip an exchange that another rank waits in.
    y, tails = checkpoint(run, x, *condition, use_reentrant=False, early_stop=False)
    if region.history.future is not None:
        region.history.future.update(tails)
    return y


class Series(Chain):
    """A chain of the given stages, like `nn.Sequential`.

    Example:
        >>> level = Series(Conv(3, 64, 3), Head(RMSNorm(64), Conv(64, 64, 3)))
    """

    def __init__(self, *stages: Stage) -> None:
        super().__init__()
        for index, stage in enumerate(stages):
            self.register_module(str(index), stage)
        self.out_channels = stages[-1].out_channels

    def stages(self) -> list[Stage]:
        return stages_in(*self.children())


def stages_in(*modules: nn.Module | None) -> list[Stage]:
    """The stages in `modules`, in order, looking inside containers and skipping None.

    A chain without a shortcut is flattened too: calling it would keep its input alive until it returns.
    """
    found = []
    for module in modules:
        if isinstance(module, Chain) and module.bypass is None:
            found += module.stages()
        elif module is not None:
            found += [module] if isinstance(module, Stage) else stages_in(*module.children())
    return found


class Network(Chain):
    """An encoder, decoder or discriminator: a chain that a `Runner` can run under any plan.

    A subclass sets the attributes below and `out_channels`, and defines `stages`. Its end with the lower
    resolution is the latent, in whose units regions are cut.
    """

    in_channels: int
    window: NormWindow = FRAME
    """The widest window of its norms. Chunks end only where a window does."""
    params: dict[str, Any]
    """The constructor's arguments, defaults included."""

    @property
    def in_scale(self) -> Scale:
        """The input's frames and pixels to a latent."""
        return Scale(*(max(1, round(1 / factor)) for factor in self.zoom))

    @property
    def out_scale(self) -> Scale:
        """The output's frames and pixels to a latent."""
        return self.in_scale.zoomed(self.zoom)
