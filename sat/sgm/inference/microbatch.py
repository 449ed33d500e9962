"""Cut a batch into micro-batches and join the results.

The names, results and exception types are those of `torch.distributed.pipeline.sync.microbatch`, which
PyTorch has removed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class NoChunk:
    """A tensor that `scatter` hands whole to every micro-batch."""

    tensor: Tensor

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, Tensor):
            raise TypeError(f"NoChunk wraps a tensor, not {type(self.tensor).__name__}.")


class Batch:
    """One micro-batch: a tensor (`atomic`), or a sequence of values with a tensor among them."""

    def __init__(self, values: Tensor | Sequence[Any]) -> None:
        self.atomic = isinstance(values, Tensor)
        self._items = (values,) if self.atomic else tuple(values)
        self.find_tensor_idx()

    @property
    def tensor(self) -> Tensor:
        """The tensor of an atomic batch."""
        if not self.atomic:
            raise AttributeError("This batch holds a sequence. Read `.values`.")
        return self._items[0]

    @property
    def values(self) -> Tensor | tuple[Any, ...]:
        """The tensor of an atomic batch, or else the tuple of values."""
        return self._items[0] if self.atomic else self._items

    def find_tensor_idx(self) -> int:
        """The position of the first tensor."""
        for index, item in enumerate(self._items):
            if isinstance(item, Tensor):
                return index
        raise TypeError("A batch needs at least one tensor.")

    def get_device(self) -> torch.device:
        """The device of the first tensor."""
        return self._items[self.find_tensor_idx()].device

    def call(self, function: Callable[..., Tensor | Sequence[Any]]) -> "Batch":
        """The batch that `function` makes of these values."""
        return Batch(function(*self._items))

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __getitem__(self, index: int | slice) -> Any:
        return self._items[index]

    def __setitem__(self, index: int | slice, value: Any) -> None:
        items = list(self._items)
        items[index] = value
        if self.atomic and len(items) != 1:
            raise IndexError("An atomic batch holds exactly one tensor.")
        self._items = tuple(items)

    def __repr__(self) -> str:
        return f"Batch({self.values!r})"


def check(device: torch.device | str, *inputs: Any) -> None:
    """Require a tensor among `inputs`, and every tensor on `device`."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if not tensors:
        raise TypeError("The inputs need at least one tensor.")
    device = torch.empty(0, device=device).device  # "cuda" gains its index.
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"An input is on {tensor.device}. Move every input to {device}.")


def scatter(*inputs: Any, chunks: int) -> list[Batch]:
    """Up to `chunks` micro-batches: tensors are cut as by `Tensor.chunk`, and other values repeated."""
    if chunks < 1:
        raise ValueError(f"chunks must be at least 1, not {chunks}.")
    if len(inputs) == 1 and isinstance(inputs[0], Tensor):
        return [Batch(piece) for piece in inputs[0].chunk(chunks)]

    pieces = {index: value.chunk(chunks) for index, value in enumerate(inputs) if isinstance(value, Tensor)}
    counts = {len(cut) for cut in pieces.values()} or {chunks}
    if len(counts) > 1:
        raise RuntimeError(
            f"The tensors cut into different numbers of micro-batches: {sorted(counts)}. "
            "Give them one length on axis 0, or wrap some in NoChunk."
        )
    whole = [value.tensor if isinstance(value, NoChunk) else value for value in inputs]
    return [
        Batch([pieces[index][number] if index in pieces else value for index, value in enumerate(whole)])
        for number in range(counts.pop())
    ]


def gather(batches: Sequence[Batch]) -> Any:
    """A tensor from atomic batches. Otherwise a tuple, with tensors joined and other values listed."""
    columns = tuple(_join(column) for column in zip(*batches, strict=True))
    return columns[0] if batches[0].atomic else columns


def _join(column: tuple[Any, ...]) -> Tensor | list[Any]:
    if all(isinstance(value, Tensor) for value in column):
        return torch.cat(column)
    if len(kinds := {type(value).__name__ for value in column}) > 1:
        raise TypeError(f"The micro-batches disagree on a value's type: {', '.join(sorted(kinds))}.")
    return list(column)
