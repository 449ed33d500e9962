"""What is to be run, and the choices that a plan leaves open."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sgm.layers.attention import CausalAttention
from sgm.layers.conv import Conv, Delay
from sgm.layers.network import Chain, Network, Stage, spill_size, total_zoom
from sgm.parallel.region import Framing, Scale
from sgm.parallel.windows import FRAME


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

    @functools.cached_property
    def steps(self) -> list[list[SizedStage]]:
        """Each network's stages, with chains opened."""
        return [*map(steps_of, self.networks)]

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
    def time_factor(self) -> int:
        """Video frames to a latent."""
        return max(self.networks[0].in_scale.time, self.networks[0].out_scale.time)


def leading_latents(network: Network, framing: Framing) -> int:
    """What the first chunk has more than the others: as a rule latent 0, unless it is like any other."""
    is_apart = network.window != FRAME or max(network.in_scale.time, network.out_scale.time) != 1
    return framing.leading if is_apart else 0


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
            Features(layer.history_channels, frame) for layer in layers if isinstance(layer, Conv | Delay)
        )
        growing = sum(layer.growing_channels for layer in layers if isinstance(layer, CausalAttention))
        return SizedStage(stage, x, y, held, halos, stage is chain.bypass, Features(growing, x.scale))

    for stage in chain.stages():
        steps = (
            [*_steps(stage, x, held, may_spill)] if isinstance(stage, Chain) else [step_of(stage, x, held)]
        )
        yield from steps
        x = steps[-1].output
    if chain.bypass is not None:
        yield step_of(chain.bypass, origin, (*held, x))
