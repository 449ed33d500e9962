"""A stream whose largest stages run in stripes. `stripes.py` has the idea.

Nothing of a stripe outlives its segment: the next one computes the history again, from a few earlier latents.
So memory is flat in length with no store to spill to.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from sgm.inference.reach import Margin
from sgm.inference.streams import Stream, join_in_time
from sgm.inference.stripes import StripedRun, Stripes, widened
from sgm.inference.workload import Schedule, leading_latents
from sgm.kernels import Backend
from sgm.layers.network import Chain, Network, Stage, total_zoom
from sgm.parallel.execution import Execution
from sgm.parallel.grid import Grid
from sgm.parallel.region import Region, Scale
from sgm.parallel.sharding import join
from sgm.volumes.boxes import Box, ceil_div
from sgm.volumes.history import History
from sgm.volumes.spill import Spill
from sgm.volumes.volume import allocate

AnyStream = TypeVar("AnyStream", bound=Stream)


class Part(Network):
    """Consecutive stages of a network, or none, as a network."""

    def __init__(self, whole: Network, places: range) -> None:
        super().__init__()
        stages = whole.stages()
        channels = [whole.in_channels, *(stage.out_channels for stage in stages)]
        self.whole = whole
        self.in_channels = channels[places.start]
        self.out_channels = channels[places.stop]
        self.window = whole.window
        self._stages = stages[places.start : places.stop]
        self._in_scale = whole.in_scale.zoomed(total_zoom(stages[: places.start]))

    def stages(self) -> list[Stage]:
        return self._stages

    @property
    def in_scale(self) -> Scale:
        return self._in_scale


@dataclass(kw_only=True)
class _Stripe(Stream):
    """One band through one segment, on this rank alone. It is fed all the latents that its margin meets."""

    layout: StripedRun
    band: range
    rows: int  # of the whole frame, in latents
    first: int  # the segment's first latent. Those before it are the warm-up.

    def history(self, is_last: bool) -> History:
        return replace(super().history(is_last), starts_blank=True)

    def run_piece(self, piece: Tensor, region: Region) -> Tensor:
        if self._is_warm_up(region):  # these chunks differ in their stages, so none is replayed
            return self.through_layers(piece, region)
        return super().run_piece(piece, region)

    def through_layers(self, piece: Tensor, region: Region) -> Tensor:
        start, stop = widened(self.band, self.layout.links[0].margin, self.rows)
        x = piece
        region = region.with_rows(math.floor(start), math.ceil(stop))
        for stage, (_, group) in zip(
            self.network.stages(), groupby(self.layout.links, attrgetter("place")), strict=True
        ):
            first, *others = group
            x, region = self._trimmed(x, region, first.margin)
            if self._is_warm_up(region) and region.box.time.stop <= self._first_frame(
                first.margin, region.scale
            ):
                return x[:, :, :0]  # too early to matter to this stage or any later one
            if not others:
                x = stage(x, region)
                region = stage.output_region(region)
                continue
            assert isinstance(stage, Chain) and stage.bypass is not None
            *body, last = stage.stages()
            skipped = self._trimmed(x, region, others[-1].margin)[0].clone()  # the body may overwrite `x`
            for part, following in zip(body, others, strict=True):
                x, region = self._trimmed(part(x, region), region, following.margin)
            if last.adds_shortcut:
                x = last(x, region, shortcut=stage.bypass.addend(skipped, region))
            else:
                x = last(x, region).add_(stage.bypass(skipped, region))
            del skipped
            region = last.output_region(region)
        return self._trimmed(x, region, Margin())[0]

    def _is_warm_up(self, region: Region) -> bool:
        return bool(region.cuts[0][0] < self.first)

    def _trimmed(self, x: Tensor, region: Region, margin: Margin) -> tuple[Tensor, Region]:
        kept = region.with_rows(*widened(self.band, margin, self.rows))
        return kept.box.within(region.box).crop(x), kept

    def _first_frame(self, margin: Margin, scale: Scale) -> int:
        """The earliest frame of a stage's input on which the segment depends."""
        if margin.time > self.first - 1:
            return 0
        return self.framing.frames(scale, self.first) - int(margin.time * scale.time)


@dataclass(kw_only=True)
class StripedStream(Stream):
    """Runs the first stages whole, the stripes on a segment of their output, and the last stages whole."""

    layout: StripedRun
    _kept: list[tuple[Box, Tensor]] = field(default_factory=list, init=False)  # the stripes' input
    _received: Box = field(default=Box.of((0, 0, 0)), init=False)  # all of that so far
    _done: int = field(default=0, init=False)  # latents that the stripes have given

    def __post_init__(self) -> None:
        places = self.layout.places
        self._before = self._stream(Stream, Part(self.network, range(places.start)), self.grid)
        self._striped = Part(self.network, places)
        self._after = self._stream(
            Stream, Part(self.network, range(places.stop, len(self.network.stages()))), self.grid
        )
        self._parts: dict[range, Part] = {}  # one for each band, to hold its recordings

    @property
    def owes_frames(self) -> bool:
        return self.position > self._done or self._after.owes_frames

    def fork(self, backend: Backend) -> Self:
        twin = super().fork(backend)
        twin._before = self._before.fork(backend)
        twin._after = self._after.fork(backend)
        twin._kept = list(self._kept)
        return twin

    def reschedule(self, schedule: Schedule, spill: Spill | None) -> None:
        super().reschedule(schedule, spill)
        self._before.reschedule(schedule, spill)
        self._after.reschedule(schedule, spill)

    def feed(self, x: Tensor, last: bool) -> Tensor:
        if last and self.layout.places.start == 0 and self.grid.size == 1:
            # The caller holds the clip throughout, so the stripes can read it where it is.
            self._before.cut(x.shape[2], last)
            self._keep(x)
            x = x[:, :, :0]
        *parts, nothing = self._outputs(x, last, at_once=True, in_chunks=False)
        return join_in_time(parts or [nothing])

    def outputs(self, x: Tensor, last: bool, at_once: bool = False) -> Iterator[Tensor]:
        return self._outputs(x, last, at_once, in_chunks=True)

    def _outputs(self, x: Tensor, last: bool, at_once: bool, in_chunks: bool) -> Iterator[Tensor]:
        pieces = self._before.outputs(x, last)
        self.position = self._before.position

        def results() -> Iterator[Tensor]:
            for piece in pieces:
                self._keep(piece.clone(memory_format=torch.channels_last_3d))
                del piece
                while self._segment_stop() < self._determined():
                    yield from self._segment(self._segment_stop(), in_chunks)
            self.end = self._before.end
            while (last or at_once) and self._done < self._determined():
                yield from self._segment(min(self._segment_stop(), self._determined()), in_chunks)
            if last and self._after.end is None and self._after.owes_frames:
                yield from self._after.outputs(self._no_frames(self._striped, len(x)), last=True)
            yield self._no_frames(self.network, len(x))  # so that all micro-batches run to here

        return results()

    @property
    def _stripes(self) -> Stripes:
        assert self.schedule.stripes is not None
        return self.schedule.stripes

    @property
    def _rows(self) -> int:
        return ceil_div(len(self._received.rows), self._striped.in_scale.space)

    def _segment_stop(self) -> int:
        if self._stripes.segment is None:
            return self.position
        return (self._done or leading_latents(self.network, self.framing)) + self._stripes.segment

    def _determined(self) -> int:
        """The latents for which the stripes have all that they read."""
        if self.end is not None:
            return self.end
        complete = self.framing.latents(self._striped.in_scale, len(self._received.time) + 1) - 1
        return complete - self._striped.lag_latents

    def _keep(self, piece: Tensor) -> None:
        start = len(self._received.time)
        self._received = Box.of((start + piece.shape[2], *piece.shape[3:]))
        box = self._received._replace(time=self._received.time[start:])
        self._kept.append((box, piece))

    def _segment(self, stop: int, in_chunks: bool) -> Iterator[Tensor]:
        """The network's output for the next latents, up to `stop`."""
        latents = range(self._done, stop)
        whole = self._output_region(latents)
        own = self._run_stripes(latents, whole.box)
        self._done = stop
        needed = self.framing.frames(self._striped.in_scale, max(0, stop - self.layout.warm_up))
        self._kept = [] if stop == self.end else [kept for kept in self._kept if kept[0].time.stop > needed]
        has_rest = bool(self._after.network.stages())
        if not (in_chunks or has_rest or self.grid.size > 1):
            yield own
            return
        for chunk in self._chunks(latents):
            region = self._output_region(chunk)
            y = join(region.box.within(whole.box).crop(own), region)
            if has_rest:
                yield from self._after.outputs(y, last=chunk.stop == self.end)
            else:
                yield y.clone(memory_format=torch.contiguous_format)  # a view would keep the segment alive

    def _run_stripes(self, latents: range, own: Box) -> Tensor:
        """This rank's box of the stripes' output for a segment."""
        each = self._stripes.count // self.grid.size
        result = None
        for band in self._stripes.bands(self._rows)[self.grid.rank * each :][:each]:
            for box, y in self._run_stripe(band, latents):
                result = y.new_empty((*y.shape[:2], *own.shape)) if result is None else result
                _copy_overlap(y, box, result, own)
        assert result is not None
        return result

    def _run_stripe(self, band: range, latents: range) -> Iterator[tuple[Box, Tensor]]:
        """One band's output, a chunk at a time. Looking ahead gives frames round the segment too."""
        start = max(0, latents.start - self.layout.warm_up)
        part = self._parts.setdefault(band, Part(self.network, self.layout.places))
        stripe = self._stream(
            _Stripe,
            part,
            Grid(),
            position=start,
            layout=self.layout,
            band=band,
            rows=self._rows,
            first=latents.start,
        )
        for chunk in self._chunks(range(start, latents.start)):
            stripe.feed(self._input(band, chunk), last=False)
        stop = min(latents.stop + stripe.lag, self.end or self.position)
        rows = range(band.start * part.out_scale.space, band.stop * part.out_scale.space)
        frame = max(0, self.framing.frames(part.out_scale, latents.start) - part.lag)
        for chunk in self._chunks(range(latents.start, stop)):
            is_last = chunk.stop == (self.end if stripe.lag else stop)
            for y in stripe.outputs(self._input(band, chunk), is_last):
                yield Box(range(frame, frame + y.shape[2]), rows, range(y.shape[4])), y
                frame += y.shape[2]

    def _input(self, band: range, latents: range) -> Tensor:
        """A stripe's input, as a copy that its stages may overwrite."""
        scale = self._striped.in_scale
        start, stop = widened(band, self.layout.links[0].margin, self._rows)
        frames = range(self.framing.frames(scale, latents.start), self.framing.frames(scale, latents.stop))
        rows = range(math.floor(start) * scale.space, math.ceil(stop) * scale.space)
        wanted = Box(frames, rows, self._received.columns) & self._received
        like = next(self.network.parameters())
        x = allocate((*self._kept[0][1].shape[:2], *wanted.shape), like.dtype, like.device)
        for box, piece in self._kept:
            _copy_overlap(piece, box, x, wanted)
        return x

    def _output_region(self, latents: range) -> Region:
        """How the ranks share the stripes' output: in height, whatever the plan's split."""
        bands = self._stripes.bands(self._rows)
        rows = (*(band.start for band in bands[:: len(bands) // self.grid.size]), self._rows)
        scale = self._striped.in_scale
        columns = ceil_div(len(self._received.columns) - self.framing.excess_pixels(scale)[1], scale.space)
        return Region(
            Grid((1, self.grid.size, 1), self.grid.group),
            ((latents.start, latents.stop), rows, (0, columns)),
            Execution(self.schedule.slice_bytes),
            self._striped.out_scale,
            framing=self.framing,
        )

    def _chunks(self, latents: range) -> Iterator[range]:
        start = latents.start
        while start < latents.stop:
            stop = min(latents.stop, self.chunk_stop(start) or latents.stop)
            yield range(start, stop)
            start = stop

    def _no_frames(self, network: Network, batch: int) -> Tensor:
        """An output of `network` with no frames."""
        region = replace(self._output_region(range(0)), scale=network.out_scale)
        return next(network.parameters()).new_empty((batch, network.out_channels, *region.chunk.shape))

    def _stream(self, kind: type[AnyStream], part: Part, grid: Grid, **more: Any) -> AnyStream:
        return kind(
            part, grid, self.plan, self.schedule, self.backend, None, self.conditions, self.framing, **more
        )


def _copy_overlap(source: Tensor, source_box: Box, target: Tensor, target_box: Box) -> None:
    if not (shared := source_box & target_box).is_empty:
        shared.within(target_box).crop(target).copy_(shared.within(source_box).crop(source))
