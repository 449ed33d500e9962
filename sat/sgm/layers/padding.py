"""The padding modes that copy a tensor's own values, over bands of rows and in slices."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.kernels.deferred import Deferred, LocalOp
from sgm.parallel.boxes import Box, ReceptiveField
from sgm.parallel.exchange import fetch
from sgm.parallel.region import Region


@dataclass(frozen=True)
class _Select(LocalOp):
    sources: Sequence[Sequence[int]]  # along each axis, the input position of each output position

    def locate(self, box: Box) -> Sequence[Box]:
        return [Box(*(range(min(axis), max(axis) + 1) for axis in self._sources_of(box)))]

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        (x,) = parts
        time, rows, columns = (
            torch.tensor(axis, device=x.device) - min(axis) for axis in self._sources_of(box)
        )
        return x[:, :, time[:, None, None], rows[:, None], columns]

    def _sources_of(self, box: Box) -> list[Sequence[int]]:
        return [axis[span.start : span.stop] for axis, span in zip(self.sources, box, strict=True)]


def padded_inputs(x: Tensor, region: Region, reaches: Sequence[ReceptiveField], mode: str) -> Deferred:
    """What this rank's outputs of a kernel read of the whole tensor, padded as by `F.pad`."""

    def sources(box: Box) -> list[list[int]]:
        axes = zip(reaches, region.output_box(reaches, box), region.chunk.shape, strict=True)
        return [_sources(reach, outputs, length, mode) for reach, outputs, length in axes]

    time, rows, columns = sources(region.box)
    if region.grid.size > 1:
        needed = [sorted(set(sources(box)[1])) for box in region.boxes]
        wanted = [[region.chunk._replace(rows=run) for run in _runs(each)] for each in needed]
        x = torch.cat(fetch(region.routes(wanted), x), dim=3)
        places = {row: place for place, row in enumerate(needed[region.grid.rank])}
        rows = [places[row] for row in rows]
    return Deferred(_Select((time, rows, columns)), (*x.shape[:2], len(time), len(rows), len(columns)), x)


def _sources(reach: ReceptiveField, outputs: range, length: int, mode: str) -> list[int]:
    positions = torch.arange(length, dtype=torch.float64, device="cpu")[None]
    padded = F.pad(positions, (reach.before, reach.after), mode)[0].long().tolist()
    return [padded[position + reach.before] for position in reach.inputs_of(outputs)]


def _runs(numbers: list[int]) -> list[range]:
    """Sorted numbers as ranges. There is always one, so that an empty band joins the exchange too."""
    runs = (list(run) for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [range(run[0][1], run[-1][1] + 1) for run in runs] or [range(0)]
