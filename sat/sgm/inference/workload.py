"""What is to be run, and the choices that a plan leaves open."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from sgm.inference.stripes import StripedRun, Stripes, striped_runs
from sgm.layers.attention import CausalAttention
from sgm.layers.conv import Conv, Delay
from sgm.layers.folded import Neighbours
from sgm.layers.network import Chain, Network, Stage, spill_size, total_zoom
from sgm.parallel.own_tiles import OwnTiles
from sgm.parallel.plan import Plan
from sgm.parallel.region import Framing, Scale
from sgm.parallel.windows import FRAME
from sgm.volumes.boxes import Shape, ceil_div


@dataclass(frozen=True)
class Schedule:
    """How a call or a stream runs. None of this changes the result."""

    chunk: int | None  # latents at a time, after `leading_latents`; None for the whole clip
    micro_batch: int
    slice_bytes: int
    checkpoint: bool = False
    keep_layouts: bool = False  # of the weights, from one chunk, micro-batch or tile to the next
    backward_by_chunks: bool = False  # whether that pass runs each chunk again, so that no graph is kept
    resident_history: int | None = None  # the bytes of history that stay on the device, if any is spilled
    min_stage_size: float = math.inf  # stages of this `spill_size` or more spill their activations
    stripes: Stripes | None = None

    @property
    def spills(self) -> bool:
        """Whether anything is kept off the device."""
        return self.resident_history is not None


class Features(NamedTuple):
    """An activation, in units of the latent."""

    channels: int
    scale: Scale
    spill_size: int = 0  # of the stage that makes it, and so decides where it is kept


class SizedStage(NamedTuple):
    """A stage with the shapes round it."""

    stage: Stage
    input: Features
    output: Features
    held: tuple[Features, ...]  # kept alive by the enclosing chains
    halos: tuple[Features, ...]  # each layer's history, as one frame with the channels of all
    is_shortcut: bool
    growing: Features  # one frame of any history that grows with the video
    convolutions: tuple[Shape, ...]  # each weight's [out, in, frames, rows, columns]
    work_scale: Scale  # at which they run
    place: int = 0  # of the network's own stage that it is, or is within
    part: int = 0  # the same within that stage


class Share(NamedTuple):
    """A stage, and the most that one run of it covers on a rank. Sizes are in latents."""

    step: SizedStage
    time_ranks: int
    rows: float
    columns: int
    mean_rows: float
    runs: float = 1  # for each chunk of the video: one for each stripe, and more for their warm-up
    is_striped: bool = False


@dataclass(frozen=True)
class Workload:
    """A video, and the networks that run on it in turn, such as an encoder and then a decoder."""

    networks: Sequence[Network]
    batch: int
    latents: int | None  # None for a stream, which has no known end and keeps no result
    rows: int  # in latents
    columns: int
    dtype: torch.dtype
    device: torch.device
    gradients: bool = False
    horizon: int = 1  # of a stream: the latents for which history that grows is counted
    framing: Framing = field(default_factory=Framing)
    striped: bool | None = None  # whether it must or must not take stripes, where it has no choice

    @functools.cached_property
    def steps(self) -> list[list[SizedStage]]:
        """Each network's stages, with chains opened."""
        return [*map(steps_of, self.networks)]

    @functools.cached_property
    def striped_runs(self) -> list[list[StripedRun]]:
        """Each network's choices of stages to run in stripes."""
        if self.gradients or self.tiles or self.striped is False or self.framing.excess[0]:
            return [[] for _ in self.networks]
        return [*map(striped_runs, self.networks)]

    @property
    def tiles(self) -> OwnTiles | None:
        """The last network's. If one has tiles of its own, all do, and a decoder's reach the farthest."""
        return self.networks[-1].tiles

    @functools.cached_property
    def tile(self) -> "Workload":
        """The largest of those tiles, as a clip."""
        assert self.tiles is not None
        rows, columns = (
            max(len(network.tiles.spans(axis, side)[0]) for network in self.networks if network.tiles)
            for axis, side in enumerate((self.rows, self.columns))
        )
        reach = self.tiles.reach
        latents = reach if self.tiles.looks_ahead else min(reach, self.latents or reach)
        return replace(self, latents=latents, rows=rows, columns=columns)

    @functools.cached_property
    def tiles_in_clip(self) -> int:
        """How many of them cover a frame."""
        return max(
            len(network.tiles.spans(0, self.rows)) * len(network.tiles.spans(1, self.columns))
            for network in self.networks
            if network.tiles
        )

    def layouts(self, stripes: Stripes | None) -> list[StripedRun | None]:
        """The stages that each network runs in these stripes, if any."""
        if stripes is None:
            return [None] * len(self.networks)
        return [
            runs[min(stripes.whole_levels, len(runs) - 1)] if runs else None for runs in self.striped_runs
        ]

    def segments(self, stripes: Stripes) -> float:
        """How many the video has."""
        if stripes.segment is None:
            return 1
        return (
            math.inf
            if self.latents is None
            else max(1, ceil_div(self.latents - self.leading, stripes.segment))
        )

    @functools.cached_property
    def memo(self) -> dict[Hashable, Any]:
        """For figures that many of its schedules share."""
        return {}

    @property
    def one_at_a_time(self) -> bool:
        """Whether each network has let go of its memory before the next begins."""
        return self.latents is not None and not self.gradients

    @functools.cached_property
    def grows(self) -> bool:
        """Whether the history grows with the video's length."""
        return any(step.growing.channels for steps in self.steps for step in steps)

    @functools.cached_property
    def leading(self) -> int:
        """The latents that the first chunk has more than the others."""
        return max(leading_latents(network, self.framing) for network in self.networks)

    @functools.cached_property
    def lag(self) -> int:
        """The latents by which the result is late."""
        return max(network.lag_latents for network in self.networks)

    @functools.cached_property
    def head_inputs(self) -> list[Features]:
        """What a backward pass by chunks keeps of each chunk, beside its history."""
        bodies = {net: net.body_and_head()[0] for net in self.networks if keeps_head_input(net)}
        return [
            Features(body[-1].out_channels, net.in_scale.zoomed(total_zoom(body)))
            for net, body in bodies.items()
        ]

    @functools.cached_property
    def weights(self) -> list[list[int]]:
        """The number of values in each weight of each network."""
        return [[weight.numel() for weight in network.parameters()] for network in self.networks]

    @functools.cached_property
    def video(self) -> Features:
        """The end of the networks that is not the latent."""
        return max((self.steps[0][0].input, self.steps[-1][-1].output), key=lambda x: x.scale.space)

    def values(self, x: Features, latents: int) -> int:
        """In whole frames of the whole batch."""
        frames = self.framing.frames(x.scale, latents)
        return self.batch * x.channels * frames * self.rows * self.columns * x.scale.space**2

    @functools.cached_property
    def weight_counts(self) -> list[int]:
        """The number of values in all the weights of each network."""
        return [*map(sum, self.weights)]

    @functools.cached_property
    def laid_out(self) -> list[list[int]]:
        """`weights`, without a transformer's, which no backend lays out."""
        if not self.tiles:
            return self.weights
        return [
            [each.numel() for each in network.parameters() if each.ndim == 5] for network in self.networks
        ]

    @functools.cached_property
    def largest_weight(self) -> int:
        return max(itertools.chain(*self.laid_out), default=0)

    @functools.cached_property
    def time_factor(self) -> int:
        """Video frames to a latent."""
        return max(self.networks[0].in_scale.time, self.networks[0].out_scale.time)


def shares_of(work: Workload, schedule: Schedule, plan: Plan) -> list[list[Share]]:
    """How each network's stages are cut, by the ranks or into stripes."""
    if (key := ("shares", schedule.stripes, plan.shape)) not in work.memo:
        work.memo[key] = _shares(work, schedule, plan)
    return work.memo[key]


def _shares(work: Workload, schedule: Schedule, plan: Plan) -> list[list[Share]]:
    rows, columns = ceil_div(work.rows, plan.height), ceil_div(work.columns, plan.width)

    def share(step: SizedStage, layout: StripedRun | None, lag: int) -> Share:
        link = layout.link_of(step.place, step.part) if layout else None
        if schedule.stripes is None or link is None:
            return Share(step, plan.time, rows, columns, rows)
        count = schedule.stripes.count
        segment = schedule.stripes.segment
        time, margin = map(float, link.margin)
        widest = ceil_div(work.rows, count) + min(2, count - 1) * margin
        mean = (work.rows + 2 * (count - 1) * margin) / count
        runs = count / plan.ranks
        if segment is not None:
            runs *= 1 + (1 - 1 / work.segments(schedule.stripes)) * (math.ceil(time) + lag) / segment
        return Share(
            step, 1, min(widest, work.rows), work.columns, min(mean, work.rows), runs, is_striped=True
        )

    networks = zip(work.steps, work.layouts(schedule.stripes), strict=True)
    return [[share(step, layout, work.lag) for step in steps] for steps, layout in networks]


def leading_latents(network: Network, framing: Framing) -> int:
    """What the first chunk has more than the others: as a rule latent 0, unless it is like any other."""
    is_apart = network.window != FRAME or max(network.in_scale.time, network.out_scale.time) != 1
    return framing.leading if is_apart and not network.tiles else 0


def keeps_head_input(network: Network) -> bool:
    """Whether the head's gradient alone may be asked for, as the adaptive GAN weight does twice a step."""
    body, head = network.body_and_head()
    return network.training and bool(body) and any(weight.requires_grad for weight in head[0].parameters())


def steps_of(network: Network) -> list[SizedStage]:
    """The network's stages, with chains opened."""
    return list(_steps(network, Features(network.in_channels, network.in_scale)))


def _steps(
    chain: Chain, x: Features, held: tuple[Features, ...] = (), may_spill: bool = True
) -> Iterator[SizedStage]:
    held = (*held, x) if chain.bypass is None else (*held, x, x)
    origin = x
    may_spill &= chain.is_plain

    def step_of(stage: Stage, x: Features, held: tuple[Features, ...]) -> SizedStage:
        size = spill_size(stage, x.channels, x.scale) if may_spill else 0
        y = Features(stage.out_channels, x.scale.zoomed(stage.zoom), size)
        # A resampler that holds a convolution runs it on its coarser side.
        frame = Scale(1, x.scale.space if isinstance(stage, Conv) else min(x.scale.space, y.scale.space))
        layers = list(stage.modules())
        halos = tuple(
            Features(layer.history_channels, frame)
            for layer in layers
            if isinstance(layer, Conv | Delay | Neighbours)
        )
        growing = sum(layer.growing_channels for layer in layers if isinstance(layer, CausalAttention))
        convolutions = tuple(
            (layer.out_channels, layer.in_channels, *(reach.size for reach in layer.reaches))
            for layer in layers
            if isinstance(layer, Conv)
        )
        return SizedStage(
            stage=stage,
            input=x,
            output=y,
            held=held,
            halos=halos,
            is_shortcut=stage is chain.bypass,
            growing=Features(growing, x.scale),
            convolutions=convolutions,
            work_scale=Scale(*map(min, x.scale, y.scale)),
        )

    for place, stage in enumerate(chain.stages()):
        steps = (
            [*_steps(stage, x, held, may_spill)] if isinstance(stage, Chain) else [step_of(stage, x, held)]
        )
        yield from (step._replace(place=place, part=step.place) for step in steps)
        x = steps[-1].output
    if chain.bypass is not None:
        yield step_of(chain.bypass, origin, (*held, x))._replace(place=len(chain.stages()))
