"""A box of a volume in the form that our kernels read it: in place, applying any norm on the way."""

from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from sgm.kernels.deferred import Deferred, LocalOp
from sgm.volumes.boxes import Box, Shape
from sgm.volumes.volume import Parts


class Source(NamedTuple):
    """`silu(x * scale + shift)`, at `corner` within a `border` and behind the `earlier` frames."""

    x: Tensor
    earlier: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    corner: Shape = (0, 0, 0)
    border: str = "zeros"
    cell: Shape = (1, 1)  # the pixels that one value of `scale` and `shift` serves
    leads: Shape = (0, 0)  # of the first cell, before `x` begins
    eps: float | None = None  # if set, each voxel is first scaled to unit length
    silu: bool = False


class FusableNorm(LocalOp):
    """A norm that a `Source` can hold. Its inputs are the activation, a scale and maybe a shift."""

    silu: bool

    @abstractmethod
    def source(self, box: Box, *parts: Tensor) -> Source:
        """The same as `compute`, not yet computed."""


def is_fusable(parts: Parts) -> bool:
    """Whether they are those of such a norm."""
    return isinstance(parts.source, Deferred) and isinstance(parts.source.op, FusableNorm)


def source_of(parts: Parts) -> Source:
    """Anything but a fusable norm is computed first."""
    volume = parts.source
    if isinstance(volume, Deferred) and isinstance(volume.op, FusableNorm):
        source = volume.op.source(parts.box, *volume.read_inputs(parts.box))
    else:
        source = Source(volume.read(parts.box))
    return source._replace(earlier=parts.earlier, corner=parts.corner, border=parts.border)
