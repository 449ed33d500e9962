"""The causal cache: the frames that layers carry from one chunk to the next."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from sgm.volumes.spill import Activation, Spill, Spilled, on_device
from sgm.volumes.volume import Volume


@dataclass(frozen=True)
class History:
    """One chunk's view of the cache, by each layer's key. The first rank in time keeps the frames.

    Every rank has every key, with an empty tensor if need be, so that all build the same graph.
    """

    past: dict[Hashable, Activation] = field(default_factory=dict)  # from the last chunk
    future: dict[Hashable, Activation] | None = None  # for the next chunk; None if there is none
    spill: Spill | None = None
    starts_blank: bool = False  # whether a layer may start in mid-video, with zeros for what came before

    def recall(self, key: Hashable) -> Tensor | None:
        """With gradients: what the last chunk left. It stays, since checkpointing runs a layer twice."""
        return on_device(self.past[key]) if key in self.past else None

    def keep(self, key: Hashable, frames: Tensor) -> None:
        """With gradients: leave `frames` for the next chunk."""
        if self.future is not None:
            self.future[key] = frames

    def store(self, key: Hashable, frames: Volume, slice_bytes: int) -> None:
        """Without gradients: compute `frames`, and leave them on the device if they may stay there."""
        if self.future is None:
            return
        if self.spill is None or self.has_room(frames.nbytes, (*self.past.values(), *self.future.values())):
            self.future[key] = frames.whole(slice_bytes)
        else:
            self.future[key] = Spilled.of(frames, self.spill.store, slice_bytes)

    def head_input(self, compute: Callable[[], Activation]) -> Activation:
        """What enters the network's head. A backward pass by chunks may have kept it."""
        return compute()

    def has_room(self, size: int, others: Iterable[Activation]) -> bool:
        """Whether `size` bytes may stay on the device beside those of `others` that are there."""
        resident = sum(each.nbytes for each in others if isinstance(each, Tensor))
        return self.spill is None or size == 0 or resident + size <= self.spill.resident_history
