"""A recording: a flat list of steps over numbered buffers.

A buffer is the storage of an input, a constant or a step's result. Views are no steps: each argument is a
place in a buffer, worked out when it was recorded. A replay allocates its buffers as the first run did, and
drops each after its last step. So it shares nothing with another replay, and its peak is no higher.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgm.recording.trees import Buffers, Leaf, Template, build

_ALIGNMENT = 16  # bytes. Triton compiles a kernel for whether each address is a multiple of this


class Step(NamedTuple):
    """One call.

    Attributes:
        results: For each buffer that it makes: its index if there are several, its number, and its strides.
        dropped: The buffers that no later step needs.
    """

    function: Callable[..., Any]
    arguments: Template
    keywords: Template | None
    results: tuple[tuple[int | None, int, tuple[int, ...] | None], ...]
    dropped: tuple[int, ...] = ()

    def run(self, buffers: Buffers) -> None:
        function, arguments, keywords, results, dropped = self
        if keywords is None:
            result = function(*build(arguments, buffers))
        else:
            result = function(*build(arguments, buffers), **build(keywords, buffers)[0])
        for index, number, strides in results:
            value = result if index is None else result[index]
            if strides is not None and value.stride() != strides:
                # A library may choose another layout than it did, as when it runs short of workspace.
                value = value.new_empty_strided(value.shape, strides).copy_(value)
            buffers[number] = value
        for number in dropped:
            buffers[number] = None


@dataclass(frozen=True)
class Recording:
    """What a function did with its inputs, which are the first buffers. It holds no tensors but constants."""

    steps: Sequence[Step]
    constants: Buffers  # the buffers after the inputs, with None for those that steps make
    output: Template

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
            return build(self.output, buffers)[0]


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
