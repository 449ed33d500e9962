"""Which stages run in stripes, and the margins that let a stripe do without its neighbours.

A history at full width outweighs everything else. So the loops are turned round: one band of rows goes
through all the frames of a segment, with that band's history alone, and then the next. It starts wider and
earlier by the reach of the stages to come, and each stage trims what it has used up.

    whole frames           a stripe                     the band that it gives
    [ attention ... ]  ->  |  margin  band  margin  |
                             | margin band margin |
                                    | band |        ->  | band |
"""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import torch

from sgm.inference.reach import Margin, Reach, reach_of
from sgm.layers.network import Chain, Network, Stage, runs_users_code
from sgm.parallel.region import Scale
from sgm.volumes.boxes import balanced_cuts


@dataclass(frozen=True)
class Stripes:
    """A schedule's stripes.

    Attributes:
        count: Over all the ranks, which take equal numbers of them.
        segment: The latents that a stripe runs before the next begins. None for the whole clip.
        whole_levels: How many more resolutions than need be, from the latent's up, run whole.
    """

    count: int
    segment: int | None = None
    whole_levels: int = 0

    def bands(self, rows: int) -> list[range]:
        """The rows that each stripe gives, in latents."""
        return [range(*edges) for edges in itertools.pairwise(balanced_cuts(0, rows, self.count))]


class Link(NamedTuple):
    """A stage before which a stripe is trimmed.

    Attributes:
        place: Among the network's stages.
        part: If that stage is a chain with a shortcut, which of its own this is. None for all of it.
        margin: What its input needs round a band.
    """

    place: int
    part: int | None
    margin: Margin


@dataclass(frozen=True)
class StripedRun:
    """The stages of one network that run in stripes."""

    links: tuple[Link, ...]

    @property
    def places(self) -> range:
        """Among the network's stages."""
        return range(self.links[0].place, self.links[-1].place + 1)

    @property
    def warm_up(self) -> int:
        """The latents before a segment from which its history is computed again."""
        return math.ceil(self.links[0].margin.time)

    def is_opened(self, place: int) -> bool:
        """Whether that stage is a chain whose own stages are links."""
        return any(link.place == place and link.part is not None for link in self.links)

    def link_of(self, place: int, part: int) -> Link | None:
        """The link that runs this part of a stage, if any. A shortcut counts as a part after the last."""
        links = [link for link in self.links if link.place == place]
        return links[min(part, len(links) - 1)] if links else None


def widened(band: range, margin: Margin, rows: int) -> tuple[Fraction, Fraction]:
    """Where a band with its margin starts and stops, in a frame of so many `rows`. All are in latents."""
    return max(band.start - margin.rows, Fraction(0)), min(band.stop + margin.rows, Fraction(rows))


class _Survey(NamedTuple):
    facts: list[object]  # what it rests on
    runs: list[StripedRun]


def striped_runs(network: Network) -> list[StripedRun]:
    """The choices, by `Stripes.whole_levels`. There are none if the largest stage needs whole frames."""
    if is_wrapped(network) or not network.is_plain or network.bypass is not None or network.overflows_float16:
        return []
    facts = _facts(network)
    last: _Survey | None = getattr(network, "stripes_survey", None)
    if last is None or len(facts) != len(last.facts) or not all(map(operator.is_, facts, last.facts)):
        last = network.stripes_survey = _Survey(facts, _survey(network))
    return last.runs


def is_wrapped(network: Network) -> bool:
    """Whether it or a chain in it has a hook or a new `forward`, which stripes would pass by."""
    chains = (stage for stage in (network, *network.stages()) if isinstance(stage, Chain))
    return any("forward" in vars(each) or each._forward_hooks or each._forward_pre_hooks for each in chains)


def _facts(network: Network) -> list[object]:
    """Its layers, and the attributes of a user's, any of which may change how far one reads."""
    _, *layers = network.modules()
    attributes = (value for layer in layers if runs_users_code(layer) for value in vars(layer).values())
    return [next(network.parameters()).is_meta, *network.stages(), *layers, *attributes]


def _survey(network: Network) -> list[StripedRun]:
    stages = network.stages()
    if any(stage.conditioned for stage in stages):
        return []
    device = next(network.parameters()).device
    channels = network.in_channels
    scale = network.in_scale
    reaches = []
    sizes = []
    for stage in stages:
        reaches.append(_reaches_of_parts(stage, channels, scale, device))
        channels = stage.out_channels
        scale = scale.zoomed(stage.zoom)
        sizes.append(channels * scale.voxels)
    largest = sizes.index(max(sizes))
    whole = [place for place, parts in enumerate(reaches) if not parts]
    if largest in whole:
        return []
    start = max((place + 1 for place in whole if place < largest), default=0)
    stop = min((place for place in whole if place > largest), default=len(stages))

    # Margins are dearest where rows are fewest, so such levels may be better run whole.
    choices = [range(start, stop)]
    choices += [range(place, stop) for place in range(start + 1, largest + 1) if stages[place].zoom[1] > 1]
    choices += [
        range(start, place + 1) for place in range(stop - 2, largest - 1, -1) if stages[place].zoom[1] < 1
    ]
    return [_with_margins({place: reaches[place] for place in places}) for places in choices]


def _reaches_of_parts(stage: Stage, channels: int, scale: Scale, device: torch.device) -> list[Reach]:
    """The stage's reach, or that of each of a chain's stages. Empty if it needs whole frames."""
    parts = [stage]
    if isinstance(stage, Chain) and stage.bypass is not None and stage.is_plain:
        # Its shortcut can then take the rows that its last stage takes.
        shortcut = reach_of(stage.bypass, channels, scale, device)
        is_level = all(part.zoom == (1, 1) and not part.conditioned for part in stage.stages()[:-1])
        if is_level and not stage.lag and shortcut is not None and shortcut.margin == Margin():
            parts = stage.stages()
    reaches = []
    for part in parts:
        if (reach := reach_of(part, channels, scale, device)) is None:
            return []
        reaches.append(reach)
        channels = part.out_channels
    return reaches


def _with_margins(reaches: Mapping[int, Sequence[Reach]]) -> StripedRun:
    links: list[Link] = []
    margin = Margin()
    for place, parts in reversed(list(reaches.items())):
        for part, reach in reversed(list(enumerate(parts))):
            margin = reach.needs(margin)
            links.insert(0, Link(place, part if len(parts) > 1 else None, margin))
    return StripedRun(tuple(links))
