"""How a chunk is computed: all that a layer is told beside the geometry."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from torch import Tensor

from sgm.io.stores import Store
from sgm.volumes.history import History


class Arithmetic(Protocol):
    """A `sgm.kernels.Backend`, as seen from below that package. Layers get it from `backend_of`."""

    rewrites: bool


@dataclass(frozen=True)
class Conditions:
    """What a network takes beside its input. It is the same for every chunk and on every rank.

    Attributes:
        timestep: [B], for a network with a `TimestepEmbedding`.
        noise: An [H, W] picture for each `NoiseInjection`. One that has none adds nothing.
    """

    timestep: Tensor | None = None
    noise: Mapping[Hashable, Tensor] = field(default_factory=dict)

    def of_clips(self, clips: range) -> Self:
        """Those of one micro-batch."""
        return (
            self if self.timestep is None else replace(self, timestep=self.timestep[clips.start : clips.stop])
        )


@dataclass(frozen=True)
class Execution:
    """How the layers compute their piece of a chunk.

    Attributes:
        slice_bytes: The most that one kernel call should read and write.
        backend: The backend that a stream chose, or outside a stream a name, as in `Plan.kernels`.
        history: What the last chunk left for this one, and where to leave the same for the next.
        conditions: The timestep and the noise.
        checkpoint: Whether stages recompute their activations in the backward pass.
        store: Where the stage that is running keeps its activations, if not on the device.
    """

    slice_bytes: int
    backend: Arithmetic | str = "auto"
    history: History = field(default_factory=History)
    conditions: Conditions = field(default_factory=Conditions)
    checkpoint: bool = False
    store: Store | None = None
