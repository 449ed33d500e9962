"""How far a stage reads round a voxel, found by watching what it asks of its region."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from sgm.layers.network import Stage, runs_users_code
from sgm.layers.twins import Twins
from sgm.parallel.exchange import Routes
from sgm.parallel.execution import Conditions, Execution
from sgm.parallel.grid import Grid
from sgm.parallel.region import Region, Scale
from sgm.parallel.windows import NormWindow
from sgm.volumes.boxes import Box
from sgm.volumes.history import History
from sgm.volumes.volume import default_slice_bytes

_TOLERANCE = 1e-10
_JITTER = 0.02  # of a user's weights, so that a branch which starts at zero shows too
_LATE_START = 2  # the latent at which a stripe is tried


class Margin(NamedTuple):
    """The frames before a box and the rows on either side of it, in latents."""

    time: Fraction = Fraction(0)
    rows: Fraction = Fraction(0)


class Reach(NamedTuple):
    """What a stage's output depends on.

    Attributes:
        margin: Round each voxel.
        coarsest: The lowest resolution within the stage. Its input can be cut only between such voxels.
    """

    margin: Margin
    coarsest: Scale

    def needs(self, output: Margin) -> Margin:
        """The margin of input that gives this margin of output."""
        sums = zip(output, self.margin, self.coarsest, strict=True)
        return Margin(*(Fraction(math.ceil((a + b) * steps), steps) for a, b, steps in sums))


def reach_of(stage: Stage, channels: int, scale: Scale, device: torch.device) -> Reach | None:
    """None if the stage needs whole frames, as attention and group norms do.

    Args:
        channels, scale: Of its input.
        device: Where a user's stage is tried, to confirm its reach. Ours run only on meta tensors.
    """
    if stage.conditioned or any(
        isinstance(vars(layer).get("window"), NormWindow) for layer in stage.modules()
    ):
        return None
    is_own = not any(map(runs_users_code, stage.modules()))
    if stage.training and not is_own:  # it may draw, or take a batch's statistics, and a trial would not show
        return None
    # No budget or counter of the caller's should see these runs.
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        try:
            trial = _Trial(stage, channels, scale, torch.device("meta") if is_own else device)
            reach = trial.watched()
            return reach if is_own or device.type == "meta" or trial.confirms(reach) else None
        except _WholeFramesError:
            return None
        except (RuntimeError, TypeError):
            if is_own:
                raise
            return None  # a user's code need not run in float64, on meta tensors or at this size


class _WholeFramesError(Exception):
    """The stage asked for more than a neighbourhood."""


@dataclass(frozen=True)
class _WatchedRegion(Region):
    """Notes each halo that is asked of it, and each scale at which it is used."""

    halos: list[Margin] = field(default_factory=list)
    scales: list[Scale] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.scales.append(self.scale)

    def history_routes(self, wanted: Sequence[Box], kept: int | None, *padding: Any, **named: Any) -> Routes:
        if kept is None:
            raise _WholeFramesError
        own, (box,) = self.box.rows, wanted
        rows = max(0, own.start - box.rows.start, box.rows.stop - own.stop)
        self.halos.append(Margin(Fraction(kept, self.scale.time), Fraction(rows, self.scale.space)))
        return super().history_routes(wanted, kept, *padding, **named)

    def routes(self, wanted: Sequence[Sequence[Box]]) -> Routes:
        raise _WholeFramesError

    def whole_frames(self, x: Tensor) -> Tensor:
        raise _WholeFramesError


class _Trial:
    """A stage on its own, as a float64 copy without hooks."""

    def __init__(self, stage: Stage, channels: int, scale: Scale, device: torch.device) -> None:
        self._channels = channels
        self._scale = scale
        self._device = device
        self._generator = torch.Generator().manual_seed(0)  # the same verdict on every rank
        stand_ins: list[tuple[Tensor, Tensor]]
        stand_ins = [(weight, self._copy(weight, _JITTER)) for weight in stage.parameters()]
        stand_ins += [(buffer, self._copy(buffer)) for buffer in stage.buffers()]
        self._stage: Stage = Twins(stage, stand_ins).of(stage).eval()
        for layer in self._stage.modules():
            layer._forward_hooks = OrderedDict()
            layer._forward_pre_hooks = OrderedDict()

    def watched(self) -> Reach:
        """The sum of the halos that it asks for, which bounds any path through it."""
        region = self._region(latents=2, rows=2)
        self._run(self._noise(self._shape(region)), region)
        output = self._scale.zoomed(self._stage.zoom)
        coarsest = Scale(*map(min, zip(output, *region.scales, strict=True)))
        ends = zip(self._scale, output, coarsest, strict=True)
        # Going below both of its ends and up again rounds to a whole voxel once more.
        rounding = Margin(*(Fraction(1, low) if low < min(a, b) else Fraction(0) for a, b, low in ends))
        totals = (sum(parts, Fraction(0)) for parts in zip(rounding, *region.halos, strict=True))
        return Reach(Margin(*totals), coarsest)

    def confirms(self, reach: Reach) -> bool:
        """Whether a stripe with that margin gives the same values. PyTorch's layers ask no region."""
        margin = reach.needs(Margin())
        middle = math.ceil(margin.rows) + 1
        last = _LATE_START + math.ceil(margin.time)
        whole = self._region(latents=last + 1, rows=2 * middle + 2)
        band = _from_latent(_LATE_START, whole.with_rows(middle - margin.rows, middle + 1 + margin.rows))
        core = _from_latent(last, whole.with_rows(middle, middle + 1))
        x = self._noise(self._shape(whole))
        ours = self._run(band.box.within(whole.box).crop(x).clone(), band)
        expected = self._run(x, whole)
        inner, outer, of_band = map(self._stage.output_region, (core, whole, band))
        ours = inner.box.within(of_band.box).crop(ours)
        expected = inner.box.within(outer.box).crop(expected)
        return ours.shape == expected.shape and bool((ours - expected).norm() <= _TOLERANCE * expected.norm())

    def _region(self, latents: int, rows: int) -> _WatchedRegion:
        conditions = Conditions(torch.zeros(1, device=self._device))
        execution = Execution(default_slice_bytes(self._device), "plain", conditions=conditions)
        return _WatchedRegion.balanced(Grid(), Box.of((latents, rows, 2)), execution, scale=self._scale)

    def _run(self, x: Tensor, region: Region) -> Tensor:
        y: Tensor = self._stage(x, region)
        return y

    def _shape(self, region: Region) -> Sequence[int]:
        return 1, self._channels, *region.box.shape

    def _noise(self, shape: Sequence[int]) -> Tensor:
        if self._device.type == "meta":
            return torch.empty(shape, dtype=torch.float64, device="meta")
        return torch.randn(shape, dtype=torch.float64, device="cpu", generator=self._generator).to(
            self._device
        )

    def _copy(self, tensor: Tensor, jitter: float = 0) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.to(self._device)
        noise = self._noise(tensor.shape)
        return noise if noise.is_meta else noise.mul_(jitter).add_(tensor)


def _from_latent(start: int, region: Region) -> Region:
    """The region's later part, with a blank history."""
    (_, stop), *space = region.cuts
    return replace(region, cuts=((start, stop), *space)).with_execution(history=History(starts_blank=True))
