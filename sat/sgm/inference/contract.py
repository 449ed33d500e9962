"""What a runner relies on in a network, checked before it runs: a network is exact, or it is refused."""

import copy
import itertools
import math
import weakref
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.inference.conditions import checked_conditions
from sgm.inference.streams import Stream, backend_for
from sgm.inference.workload import Features, Schedule
from sgm.kernels.deferred import wide_dtype
from sgm.layers.conv import Conv
from sgm.layers.network import Chain, Network, Stage, is_foreign
from sgm.layers.patches import FromPatches, ToPatches
from sgm.parallel.grid import Grid
from sgm.parallel.plan import Plan
from sgm.parallel.region import Scale
from sgm.parallel.windows import CLIP, FRAME, NormWindow
from sgm.volumes.volume import default_slice_bytes

_TOLERANCE = 0.01  # above TF32's rounding, and far below a missing halo on an input that is all edges

# For each network whose structure has been checked, the ways of cutting that its stages have passed.
_checked: weakref.WeakKeyDictionary[Network, set[tuple[object, ...]]] = weakref.WeakKeyDictionary()


def check_once(network: Network) -> None:
    """`check_structure`, unless this network has passed it."""
    if network not in _checked:
        check_structure(network)
        _checked.setdefault(network, set())


def check_cuts(network: Network, grid: Grid, in_chunks: bool) -> None:
    """`check_foreign_stages`, unless this network has passed it for such cuts. `check_once` comes first."""
    if (cuts := (grid.shape, in_chunks)) not in _checked[network]:
        check_foreign_stages(network, grid, in_chunks)
        _checked[network].add(cuts)


def check_structure(network: Network) -> None:
    """Raise `UserError` unless the network's attributes are there and agree with its stages."""
    name = type(network).__name__
    for attribute in ("in_channels", "out_channels"):
        if not isinstance(getattr(network, attribute, None), int):
            raise UserError(f"{name} has no `{attribute}`. Set it in the constructor.")
    if next(network.parameters(), None) is None:
        raise UserError(f"{name} has no parameters, from which its device and type would be taken.")
    _check_stages(network)
    if NormWindow.covering([network.window, network.layers_window()]) != network.window:
        raise UserError(f"{name}'s `window` cuts through that of a norm. Leave it unset, and it is derived.")
    if network.lag and network.window not in (FRAME, CLIP):
        raise UserError(f"{name} looks ahead, so its norms' window must be one frame or the whole clip.")


def _check_stages(chain: Chain) -> None:
    name = type(chain).__name__
    is_late = False
    for stage in (*chain.stages(), *filter(None, [chain.bypass])):
        if not isinstance(stage, Stage) or not isinstance(getattr(stage, "out_channels", None), int):
            raise UserError(f"{name} runs a {type(stage).__name__}, which is no `Stage` with `out_channels`.")
        if isinstance(stage, Chain):
            _check_stages(stage)
        if is_late and stage is not chain.bypass and (stage.conditioned or stage.zoom[0] < 1):
            raise UserError(
                f"In {name}, a {type(stage).__name__} follows a layer that looks ahead, and so can neither "
                "shorten time nor take the network's input."
            )
        is_late |= stage.lag > 0
    if (shortcut := chain.bypass) is not None and (shortcut.zoom, shortcut.lag) != (chain.zoom, chain.lag):
        raise UserError(
            f"The shortcut of {name} differs in `zoom` or `lag` from the stages that it bypasses."
        )


@torch.inference_mode(False)
@torch.no_grad()
def check_foreign_stages(network: Network, grid: Grid, in_chunks: bool) -> None:
    """Raise `UserError` on every rank if cutting a small input changes what a user's own stage gives.

    Each such stage runs alone, as a copy in at least float32: once whole, and once over `grid` and in chunks.
    """
    like = next(network.parameters())
    if like.is_meta or (grid.size == 1 and not in_chunks):
        return
    for stage, x in foreign_stages(network, Features(network.in_channels, network.in_scale)):
        with torch.autocast(like.device.type, enabled=False):
            probe = _Probe(network, copy.deepcopy(stage), x).to(like.device, wide_dtype(like.dtype)).eval()
            for cut, how in ((Grid(), "chunks"), (grid, "ranks")):
                if (in_chunks if how == "chunks" else grid.size > 1) and not probe.is_exact(cut, grid):
                    raise _inexact(stage, how)


def foreign_stages(chain: Chain, x: Features) -> Iterator[tuple[Stage, Features]]:
    """The stages with code from outside this package, each with its input."""
    if not chain.is_plain:
        yield chain, x
        return
    inputs = itertools.accumulate(
        chain.stages(), lambda y, stage: Features(stage.out_channels, y.scale.zoomed(stage.zoom)), initial=x
    )
    for stage, given in (*zip(chain.stages(), inputs, strict=False), (chain.bypass, x)):
        if isinstance(stage, Chain):
            yield from foreign_stages(stage, given)
        elif stage is not None and any(map(is_foreign, stage.modules())):
            yield stage, given


def _inexact(stage: Stage, how: str) -> UserError:
    fix = ", or set the network's `window` to CLIP, which is never cut into chunks" if how == "chunks" else ""
    return UserError(
        f"{type(stage).__name__} gives another result when the video is cut into {how}: it reads beyond its "
        "piece without asking its region, or misstates its `zoom` or `lag`. Build it from the layers of "
        f"sgm.layers{fix}."
    )


class _Probe(Network):
    """One stage of a network, behind a linear map from the network's input to the stage's."""

    def __init__(self, network: Network, stage: Stage, x: Features) -> None:
        super().__init__()
        self.in_channels = network.in_channels
        self.out_channels = stage.out_channels
        self.window = network.window
        self._in_scale = network.in_scale
        pairs = list(zip(self._in_scale, x.scale, strict=True))
        # The same weights and input on every rank, with the global generator left to other threads.
        self._generator = torch.Generator().manual_seed(0)
        with torch.device("meta"):
            time, space = (max(1, ours // theirs) for ours, theirs in pairs)
            folded = ToPatches(self.in_channels, time, space)
            time, space = (max(1, theirs // ours) for ours, theirs in pairs)
            unfolded = FromPatches(x.channels, time, space)
            linear = Conv(folded.out_channels, unfolded.in_channels, 1)
        for weight in linear.to_empty(device="cpu").parameters():
            weight.normal_(std=folded.out_channels**-0.5, generator=self._generator)
        self.layers = nn.ModuleList([folded, linear, unfolded, stage])

    def stages(self) -> list[Stage]:
        return list(self.layers)  # type: ignore[arg-type]

    @property
    def in_scale(self) -> Scale:
        return self._in_scale

    def is_exact(self, cut: Grid, grid: Grid) -> bool:
        """Whether it gives the whole input's result over `cut`, or in chunks if that is one rank."""
        like = next(self.parameters())
        step = self.window.latents or 1
        latents = [max(1 + 2 * step, cut.shape[0]), *(max(2, ranks) for ranks in cut.shape[1:])]
        size = (self.in_scale.frames(latents[0]), *(side * self.in_scale.space for side in latents[1:]))
        x = torch.randn(1, self.in_channels, *size, device="cpu", generator=self._generator).to(like)
        whole = self._run(x, Grid(), None)
        parts = self._run(x, cut, step if cut.size == 1 else None)
        error = float((parts - whole).norm() / whole.norm()) if parts.shape == whole.shape else math.inf
        return not any(grid.gather_counts(int(error > _TOLERANCE), like.device))

    def _run(self, x: Tensor, grid: Grid, chunk: int | None) -> Tensor:
        plan = Plan(kernels="plain")
        schedule = Schedule(chunk, 1, default_slice_bytes(x.device))
        stream = Stream(self, grid, plan, schedule, backend_for(self, plan, schedule))
        return replace(stream, conditions=checked_conditions(self, x, None, False)).feed(x.clone(), last=True)
