"""The one way that activations move between ranks, with its adjoint.

Every rank holds some boxes of a video and wants others. Each overlap travels once, straight from
its holder, so corners, shards thinner than a halo and empty shards are not special cases.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sgm.parallel.boxes import Box
from sgm.parallel.grid import Grid
from sgm.parallel.volume import Stored, Volume, allocate

Fill = Literal["zeros", "first"]
"""What lies before frame 0: zeros, or frame 0 again. All other borders are zeros."""


class Overlap(NamedTuple):
    peer: int
    held: int  # index among the holder's boxes
    wanted: int  # index among the wanter's boxes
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

    def incoming(self) -> list[Overlap]:
        """What this rank wants, its own boxes included."""
        return [
            found for peer in range(self.grid.size) for found in self._between(peer, self.grid.rank, peer)
        ]

    def outgoing(self) -> list[Overlap]:
        """What the other ranks want of this one."""
        others = (peer for peer in range(self.grid.size) if peer != self.grid.rank)
        return [found for peer in others for found in self._between(self.grid.rank, peer, peer)]

    def _between(self, holder: int, wanter: int, peer: int) -> Iterator[Overlap]:
        for wanted, wanted_box in enumerate(self.wanted[wanter]):
            for held, held_box in enumerate(self.held[holder]):
                if not (box := held_box & wanted_box).is_empty:
                    yield Overlap(peer, held, wanted, box)


class Exchange:
    """Messages in flight. `volume(i)` is this rank's i-th wanted box, readable as its parts arrive."""

    def __init__(self, routes: Routes, sources: Sequence[Volume]) -> None:
        self.routes, self.sources = routes, sources
        grid, like = routes.grid, sources[0]
        self.held = routes.held[grid.rank]
        wire = grid.wire(like.device)
        self.incoming = routes.incoming()
        self.inbox = {
            overlap: allocate((*like.shape[:2], *overlap.box.shape), like.dtype, wire)
            for overlap in self.incoming
            if overlap.peer != grid.rank
        }
        self._outbox = [
            (peer, _packed(sources[held].read(box.within(self.held[held])).to(wire)))
            for peer, held, _, box in routes.outgoing()
        ]
        receives = [(overlap.peer, _packed(buffer)) for overlap, buffer in self.inbox.items()]
        self._requests = grid.post(self._outbox, receives, like.device)

    def wait(self) -> None:
        while self._requests:
            self._requests.pop().wait()
        self._outbox.clear()

    def volume(self, index: int) -> Volume:
        return _Patchwork(self, index)

    def tensor(self, index: int) -> Tensor:
        return self.volume(index).whole(self.routes.slice_bytes)


class _Patchwork(Volume):
    """A wanted box, pieced together from local sources, messages and padding."""

    def __init__(self, exchange: Exchange, index: int) -> None:
        self.exchange = exchange
        self.box = exchange.routes.wanted[exchange.routes.grid.rank][index]
        self.pieces = [overlap for overlap in exchange.incoming if overlap.wanted == index]
        like = exchange.sources[0]
        self.shape, self.dtype, self.device = (*like.shape[:2], *self.box.shape), like.dtype, like.device

    def is_ready(self, box: Box) -> bool:
        box = box.placed_in(self.box)
        return all((piece.box & box).is_empty for piece in self.pieces if piece in self.exchange.inbox)

    def write(self, box: Box, out: Tensor) -> None:
        routes = self.exchange.routes
        box = box.placed_in(self.box)
        if routes.fill == "first" and box.time.start < 0:
            early = -box.time.start
            self._write_pieces(box._replace(time=range(1)), out[:, :, :1])
            out[:, :, 1:early] = out[:, :, :1]
            box, out = box._replace(time=range(box.time.stop)), out[:, :, early:]
        self._write_pieces(box, out)

    def _write_pieces(self, box: Box, out: Tensor) -> None:
        exchange = self.exchange
        for dim, (span, bounds) in enumerate(zip(box, exchange.routes.bounds, strict=True), start=2):
            if (before := min(bounds.start - span.start, len(span))) > 0:
                out.narrow(dim, 0, before).zero_()
            if (after := min(span.stop - bounds.stop, len(span))) > 0:
                out.narrow(dim, -after, after).zero_()
        for piece in sorted(self.pieces, key=exchange.inbox.__contains__):
            if (part := piece.box & box).is_empty:
                continue
            target = part.within(box).crop(out)
            if piece in exchange.inbox:
                exchange.wait()
                target.copy_(part.within(piece.box).crop(exchange.inbox[piece]))
            else:
                exchange.sources[piece.held].write(part.within(exchange.held[piece.held]), target)


def fetch(routes: Routes, *held: Tensor) -> tuple[Tensor, ...]:
    """This rank's wanted boxes as tensors. Their gradients are added up at the ranks that hold them."""
    return _Fetch.apply(routes, *held)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routes: Routes, *held: Tensor) -> tuple[Tensor, ...]:
        ctx.routes = routes
        ctx.shapes = [tensor.shape for tensor in held]
        exchange = Exchange(routes, [Stored(tensor) for tensor in held])
        wanted = tuple(map(exchange.tensor, range(len(routes.wanted[routes.grid.rank]))))
        exchange.wait()
        return wanted

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        routes: Routes = ctx.routes
        grid, like = routes.grid, gradients[0]
        held, wanted, wire = routes.held[grid.rank], routes.wanted[grid.rank], grid.wire(like.device)

        def buffer(box: Box, device: torch.device) -> Tensor:
            return allocate((*like.shape[:2], *box.shape), like.dtype, device)

        def add_gradient(overlap: Overlap, out: Tensor) -> Tensor:
            gradient, part = gradients[overlap.wanted], overlap.box.within(wanted[overlap.wanted])
            out += part.crop(gradient)
            if routes.fill == "first" and overlap.box.time.start == 0 and part.time.start > 0:
                out[:, :, 0] += part._replace(time=range(part.time.start)).crop(gradient).sum(2)
            return out

        incoming = routes.incoming()
        outbox = [
            (overlap.peer, _packed(add_gradient(overlap, buffer(overlap.box, like.device).zero_()).to(wire)))
            for overlap in incoming
            if overlap.peer != grid.rank
        ]
        inbox = {overlap: buffer(overlap.box, wire) for overlap in routes.outgoing()}
        requests = grid.post(
            outbox, [(overlap.peer, _packed(part)) for overlap, part in inbox.items()], like.device
        )

        totals = [allocate(shape, like.dtype, like.device).zero_() for shape in ctx.shapes]

        def total_at(overlap: Overlap) -> Tensor:
            return overlap.box.within(held[overlap.held]).crop(totals[overlap.held])

        for overlap in incoming:
            if overlap.peer == grid.rank:
                add_gradient(overlap, total_at(overlap))
        for request in requests:
            request.wait()
        for overlap, part in inbox.items():
            total_at(overlap).add_(part.to(like.device))
        return None, *totals


def _packed(x: Tensor) -> Tensor:
    """The one layout on the wire. It shares the memory of a channels-last tensor."""
    return x.permute(0, 2, 3, 4, 1).contiguous()
