"""The one way that activations move between ranks, with its adjoint.

Every rank holds some boxes of a video and wants others. Each overlap travels once, straight from
its holder, so corners, shards thinner than a halo and empty shards are not special cases.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sgm.parallel.distributed import Transfer
from sgm.parallel.grid import Grid
from sgm.recording import call
from sgm.volumes.boxes import Box
from sgm.volumes.volume import Parts, TensorVolume, Volume, allocate

Fill = Literal["zeros", "first"]
"""What lies before frame 0 and after the last frame: zeros, or that frame again."""
Border = Literal["zeros", "replicate", "reflect"]
"""What lies beyond the picture's edges, as in PyTorch's `padding_mode`."""


class Overlap(NamedTuple):
    """One message: where a box that one rank holds meets a box that another wants."""

    peer: int
    held: int  # index among the sender's boxes
    wanted: int  # index among the receiver's boxes
    box: Box


@dataclass(frozen=True)
class Routes:
    """Who holds and who wants what, in the whole video's coordinates. The same on every rank."""

    grid: Grid
    held: Sequence[Sequence[Box]]  # by rank
    wanted: Sequence[Sequence[Box]]  # by rank
    bounds: Box  # what lies outside is padding
    slice_bytes: int
    fill: Fill = "zeros"
    border: Border = "zeros"

    def copied_lines(self, axis: int, span: range) -> list[tuple[int, int]]:
        """The lines of `span` that pad the video with its own values, each with the line that it repeats."""
        mode = self.border if axis else self.fill
        inside = self.bounds[axis]
        if mode == "zeros":
            return []

        def source(line: int) -> int:
            if mode == "reflect":
                line = 2 * (inside[0] if line < inside[0] else inside[-1]) - line
            return min(max(line, inside[0]), inside[-1])

        outside = (
            *range(span.start, min(span.stop, inside.start)),
            *range(max(span.start, inside.stop), span.stop),
        )
        return [(line, source(line)) for line in outside]

    def incoming(self) -> list[Overlap]:
        """What this rank gets, from itself too."""
        return [
            found for peer in range(self.grid.size) for found in self._between(peer, self.grid.rank, peer)
        ]

    def outgoing(self) -> list[Overlap]:
        """What this rank sends to the others."""
        others = (peer for peer in range(self.grid.size) if peer != self.grid.rank)
        return [found for peer in others for found in self._between(self.grid.rank, peer, peer)]

    def _between(self, sender: int, receiver: int, peer: int) -> Iterator[Overlap]:
        for wanted, wanted_box in enumerate(self.wanted[receiver]):
            for held, held_box in enumerate(self.held[sender]):
                if not (box := held_box & wanted_box).is_empty:
                    yield Overlap(peer, held, wanted, box)


class Exchange:
    """Starts the messages of `routes`. `sources` has the values of the boxes that this rank holds."""

    def __init__(self, routes: Routes, sources: Sequence[Volume]) -> None:
        self.routes = routes
        self.sources = sources
        grid = routes.grid
        like = sources[0]
        held = routes.held[grid.rank]
        wire = grid.wire(like.device)
        self.inbox = {
            overlap: allocate((*like.shape[:2], *overlap.box.shape), like.dtype, wire)
            for overlap in routes.incoming()
            if overlap.peer != grid.rank
        }
        sends = [
            (peer, _packed(sources[index].read(box.within(held[index])).to(wire)))
            for peer, index, _, box in routes.outgoing()
        ]
        receives = [(overlap.peer, _packed(buffer)) for overlap, buffer in self.inbox.items()]
        self._transfer = None if grid.size == 1 else call(type(grid).post, grid, sends, receives, like.device)

    def wait(self) -> None:
        """Block until every message has been sent and received."""
        if self._transfer is not None:
            call(Transfer.wait, self._transfer)
            self._transfer = None

    def volume(self, index: int) -> Volume:
        """This rank's wanted box number `index`. Reading a part waits only if that part is remote."""
        return HaloVolume(self.routes, index, self.sources, self.inbox, self.wait)

    def tensor(self, index: int) -> Tensor:
        """The same box, as a tensor."""
        return self.volume(index).whole(self.routes.slice_bytes)


class HaloVolume(Volume):
    """A wanted box, read from local `sources`, the messages in `inbox` (after `wait`) and padding."""

    def __init__(
        self,
        routes: Routes,
        index: int,
        sources: Sequence[Volume],
        inbox: Mapping[Overlap, Tensor],
        wait: Callable[[], None] = lambda: None,
    ) -> None:
        self.routes = routes
        self.sources = sources
        self.inbox = inbox
        self.wait = wait
        self.held = routes.held[routes.grid.rank]
        self.box = routes.wanted[routes.grid.rank][index]
        pieces = (overlap for overlap in routes.incoming() if overlap.wanted == index)
        self.pieces = sorted(pieces, key=inbox.__contains__)  # the local ones first
        like = sources[0]
        self.shape = (*like.shape[:2], *self.box.shape)
        self.dtype = like.dtype
        self.device = like.device

    def is_ready(self, box: Box) -> bool:
        box = box.placed_in(self.box)
        return all((piece.box & box).is_empty for piece in self.pieces if piece in self.inbox)

    @property
    def interior(self) -> Box:
        own = self.held[0]
        spans = list(self.box)
        for piece in filter(self.inbox.__contains__, self.pieces):
            apart = [axis for axis, shared in enumerate(piece.box & own) if not shared]
            if len(apart) == 1:  # a side, whose removal takes its corners too
                span = spans[apart[0]]
                side = piece.box[apart[0]]
                spans[apart[0]] = (
                    range(max(span.start, side.stop), span.stop)
                    if side.start < own[apart[0]].start
                    else range(span.start, min(span.stop, side.start))
                )
        return Box(*spans).within(self.box)

    def parts(self, box: Box) -> Parts:
        placed = box.placed_in(self.box)
        own = placed & self.held[0]
        unpadded = placed & self.routes.bounds
        if own.is_empty or own[1:] != unpadded[1:] or own.time.stop != unpadded.time.stop:
            return Parts(self, box)
        copied = [self.routes.copied_lines(axis, span) for axis, span in enumerate(placed)]
        if any(line > source for line, source in copied[0]) or any(
            source not in own[axis] for axis in (1, 2) for _, source in copied[axis]
        ):
            return Parts(self, box)
        before = own._replace(time=range(placed.time.start, own.time.start))
        earlier = None
        if before.time and (own != unpadded or self.routes.fill == "first"):
            earlier = self.read(before.within(self.box))
        corner = tuple(span.start for span in own.within(placed))
        return Parts(self.sources[0], own.within(self.held[0]), corner, earlier, self.routes.border)

    def read(self, box: Box, dtype: torch.dtype | None = None) -> Tensor:
        placed = box.placed_in(self.box)
        for piece in self.pieces:
            if piece.box.covers(placed):  # no copy is needed
                source, extent = self._source(piece)
                return source.read(placed.within(extent), dtype).to(self.device)
        return super().read(box, dtype)

    def write(self, box: Box, out: Tensor) -> None:
        if not box.is_empty:
            self._write_padded(box.placed_in(self.box), out, axis=0)

    def _write_padded(self, box: Box, out: Tensor, axis: int) -> None:
        """Write a box that may leave the video along `axis` and the later axes."""
        if axis == len(box):
            self._write_pieces(box, out)
            return
        span = box[axis]
        bounds = self.routes.bounds[axis]
        dim = axis + 2
        inside = range(max(span.start, bounds.start), min(span.stop, bounds.stop))

        def lines(start: int, count: int = 1) -> Tensor:
            return out.narrow(dim, start - span.start, count)

        if inside:
            self._write_padded(box.along(axis, inside), lines(inside.start, len(inside)), axis + 1)
        if copied := self.routes.copied_lines(axis, span):
            for line, source in copied:
                if source in inside:
                    lines(line).copy_(lines(source))
                else:
                    self._write_padded(box.along(axis, range(source, source + 1)), lines(line), axis + 1)
            return
        for zeros in (range(span.start, inside.start), range(inside.stop, span.stop)) if inside else (span,):
            if zeros:
                lines(zeros.start, len(zeros)).zero_()

    def _write_pieces(self, box: Box, out: Tensor) -> None:
        for piece in self.pieces:
            if not (part := piece.box & box).is_empty:
                source, extent = self._source(piece)
                source.write(part.within(extent), part.within(box).crop(out))

    def _source(self, piece: Overlap) -> tuple[Volume, Box]:
        """What holds the piece, and which box of the video that is."""
        if piece not in self.inbox:
            return self.sources[piece.held], self.held[piece.held]
        self.wait()
        return TensorVolume(self.inbox[piece]), piece.box


def zero_padded(x: Tensor, margins: Sequence[int], slice_bytes: int) -> Volume:
    """`x` with `margins` zeros at both ends of time, height and width. Nothing is copied."""
    box = Box.of(x.shape)
    padded = Box(*(range(-margin, len(span) + margin) for margin, span in zip(margins, box, strict=True)))
    return HaloVolume(Routes(Grid(), [[box]], [[padded]], box, slice_bytes), 0, [TensorVolume(x)], {})


def fetch(routes: Routes, *held: Tensor) -> tuple[Tensor, ...]:
    """Exchange the boxes that this rank holds for those that it wants, with gradients."""
    return _Fetch.apply(routes, *held)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routes: Routes, *held: Tensor) -> tuple[Tensor, ...]:
        ctx.routes = routes
        ctx.shapes = [tensor.shape for tensor in held]
        exchange = Exchange(routes, [TensorVolume(tensor) for tensor in held])
        wanted = tuple(map(exchange.tensor, range(len(routes.wanted[routes.grid.rank]))))
        exchange.wait()
        return wanted

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *return_gradients(ctx.routes, gradients, ctx.shapes)


def return_gradients(
    routes: Routes, gradients: Sequence[Tensor], shapes: Sequence[Sequence[int]], in_place: bool = False
) -> list[Tensor]:
    """The adjoint of an exchange: adds each wanted box's gradient into the boxes that it came from.

    Args:
        gradients: One for each box that this rank wanted.
        shapes: Of the tensors that it holds.
        in_place: Allow the first result to be a view of the first gradient, which is then overwritten.

    Returns:
        A gradient for each of `shapes`.
    """
    gradients = [_fold_padding(routes, gradients[0], in_place), *gradients[1:]]
    grid = routes.grid
    like = gradients[0]
    held = routes.held[grid.rank]
    wanted = routes.wanted[grid.rank]
    wire = grid.wire(like.device)
    kept = Overlap(grid.rank, 0, 0, held[0]) if in_place and wanted[0].covers(held[0]) else None

    def buffer(box: Box, device: torch.device) -> Tensor:
        return allocate((*like.shape[:2], *box.shape), like.dtype, device)

    def add_gradient(overlap: Overlap, out: Tensor) -> Tensor:
        if overlap != kept:
            out += overlap.box.within(wanted[overlap.wanted]).crop(gradients[overlap.wanted])
        return out

    incoming = routes.incoming()
    outbox = [
        (overlap.peer, _packed(add_gradient(overlap, buffer(overlap.box, like.device).zero_()).to(wire)))
        for overlap in incoming
        if overlap.peer != grid.rank
    ]
    inbox = {overlap: buffer(overlap.box, wire) for overlap in routes.outgoing()}
    transfer = grid.post(
        outbox, [(overlap.peer, _packed(part)) for overlap, part in inbox.items()], like.device
    )

    totals = [] if kept is None else [held[0].within(wanted[0]).crop(like)]
    totals += [allocate(shape, like.dtype, like.device).zero_() for shape in shapes[len(totals) :]]

    def total_at(overlap: Overlap) -> Tensor:
        return overlap.box.within(held[overlap.held]).crop(totals[overlap.held])

    for overlap in incoming:
        if overlap.peer == grid.rank:
            add_gradient(overlap, total_at(overlap))
    transfer.wait()
    for overlap, part in inbox.items():
        total_at(overlap).add_(part.to(like.device))
    return totals


def _fold_padding(routes: Routes, gradient: Tensor, in_place: bool) -> Tensor:
    """Add the gradient of each copied line of the first wanted box to that of the line that it repeats.

    A kernel that reads a copy also reads its source, so both are in the box.
    """
    box = routes.wanted[routes.grid.rank][0]
    for axis, span in enumerate(() if box.is_empty else box):
        for line, source in routes.copied_lines(axis, span):
            gradient = gradient if in_place else gradient.clone()
            in_place = True
            gradient.select(axis + 2, source - span.start).add_(gradient.select(axis + 2, line - span.start))
    return gradient


def _packed(x: Tensor) -> Tensor:
    """The layout in which all ranks send. For a channels-last tensor it is a view."""
    return x.permute(0, 2, 3, 4, 1).contiguous()
