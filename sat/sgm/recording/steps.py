"""A recording: a flat list of steps over numbered buffers.

A buffer is the storage of an input, a constant or a step's result. Views are no steps: each argument is a
place in a buffer, worked out when it was recorded. A replay allocates its buffers as the first run did, and
drops each after its last step. So it shares nothing with another replay, and its peak is no higher.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sgm.recording.trees import Getter, Leaf

Buffers = list[Any]

_ALIGNMENT = 16  # bytes. Triton compiles a kernel for whether each address is a multiple of this


class Place(NamedTuple):
    """Where a tensor's values lie in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(x.dtype, x.shape, x.stride(), int(x.storage_offset()))


class Buffer(NamedTuple):
    """A numbered buffer. A replay holds it as a tensor at `place`, or as it is if it has no storage."""

    number: int
    place: Place | None = None
    nbytes: int = 0

    def tensor_at(self, place: Place | None) -> Getter:
        """What gets a view of it."""
        if place == self.place:
            return itemgetter(self.number)
        assert place is not None
        assert self.place is not None
        return partial(_view if place.dtype == self.place.dtype else _view_as_type, self.number, place)

    def address_at(self, place: Place) -> Getter:
        """What gets the address of such a view, without making it."""
        assert self.place is not None
        start = self.place.offset * self.place.dtype.itemsize
        return partial(_address, self.number, place.offset * place.dtype.itemsize - start)


def _view(number: int, place: Place, buffers: Buffers) -> Tensor:
    return buffers[number].as_strided(place.shape, place.strides, place.offset)


def _view_as_type(number: int, place: Place, buffers: Buffers) -> Tensor:
    base = buffers[number]
    empty = base.new_empty(0, dtype=place.dtype)
    return empty.set_(base.untyped_storage(), place.offset, place.shape, place.strides)


def _address(number: int, distance: int, buffers: Buffers) -> int:
    return buffers[number].data_ptr() + distance


class Step(NamedTuple):
    """One call."""

    function: Callable[..., Any]
    arguments: Getter
    keywords: Getter | None
    results: Sequence[tuple[int | None, Buffer]]  # each new buffer, with its index if there are several
    dropped: list[int]  # the buffers that no later step needs

    def run(self, buffers: Buffers) -> None:
        function, arguments, keywords, results, dropped = self
        if keywords is None:
            result = function(*arguments(buffers))
        else:
            result = function(*arguments(buffers), **keywords(buffers))
        for index, (number, place, _) in results:
            value = result if index is None else result[index]
            if place is not None and (value.stride() != place.strides or value.storage_offset()):
                value = _moved(value, place)
            buffers[number] = value
        for number in dropped:
            buffers[number] = None


def _moved(x: Tensor, place: Place) -> Tensor:
    """A library may choose another layout than it did, as when it runs short of workspace."""
    return x.new_empty_strided(place.shape, place.strides).copy_(x)


@dataclass(frozen=True)
class Recording:
    """What a function did with its inputs, which are the first buffers. It holds no tensors but constants."""

    steps: Sequence[Step]
    constants: Buffers  # the buffers after the inputs, with None for those that steps make
    output: Getter

    def replay(self, inputs: list[Leaf]) -> Any:
        """What the function would return for these inputs, which must have the `signature` of the first.

        It empties `inputs`, so that one which the caller has let go of is freed after its last use.
        """
        buffers = [*inputs, *self.constants]
        inputs.clear()
        # Autocast's conversions are among the steps, and autograd has nothing to track.
        with (
            torch._C._DisableAutocast(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C.DisableTorchFunction(),
        ):
            for step in self.steps:
                step.run(buffers)
            return self.output(buffers)


def has_storage(leaf: Leaf) -> bool:
    """Whether it is an ordinary tensor, as a handle or a weight that oneDNN has packed is not."""
    return isinstance(leaf, Tensor) and leaf.layout is torch.strided


def signature(inputs: Sequence[Leaf]) -> Hashable:
    """All that a recording assumes of its inputs: types, layouts, and which of them share a storage."""
    facts: list[object] = []
    storages: dict[torch.UntypedStorage, int] = {}
    for x in inputs:
        if isinstance(x, Tensor) and x.layout is torch.strided:
            shared = storages.setdefault(x.untyped_storage(), len(storages))
            alignment = x.data_ptr() % _ALIGNMENT
            facts.append((x.device, x.dtype, x.shape, x.stride(), x.storage_offset(), alignment, shared))
        else:
            facts.append(type(x))
    return tuple(facts)
