"""Watches the dispatcher while a function runs, and makes a `Recording` of it.

It knows no operator by name. What it cannot replay faithfully it refuses, and the function runs on unharmed.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils.weak import WeakIdKeyDictionary

from sgm.recording.steps import Buffer, Place, Recording, Step, has_storage
from sgm.recording.trees import Getter, Leaf, builder, leaves

CONSTANTS: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""The storages that nothing ever writes to, and which a recording may therefore keep."""
OPEN_OPERATORS: dict[Any, Callable[..., None]] = {}
"""The operators whose Python is recorded in their place."""

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotRecordableError(Exception):
    """The function did something that a replay would not repeat."""


class _Thread(threading.local):
    recorder: "Recorder | None" = None


this_thread = _Thread()


class Recorder(TorchDispatchMode):
    """Records what runs within `watching()`, which gradients must not track.

    Args:
        inputs: Every tensor and handle that the function reads, constants aside. None is kept alive.
        max_steps: A longer recording is refused.

    Example:
        >>> recorder = Recorder([x, weight], max_steps=100)
        >>> with recorder.watching():
        ...     y = (x @ weight).relu()
        >>> recorder.finish(y).replay([other_x, weight])
    """

    def __init__(self, inputs: Sequence[Leaf], max_steps: int) -> None:
        super().__init__()
        self._max_steps = max_steps
        self._refusal: str | None = None
        self._steps: list[Step] = []
        self._calls = 0  # of the steps, those that are no operators
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer]
        self._by_storage = weakref.WeakKeyDictionary()
        self._by_identity = WeakIdKeyDictionary()
        self._last_step: dict[int, int] = {}  # by buffer
        self._constants: dict[int, Tensor] = {}
        self._count = 0  # of the buffers
        for leaf in inputs:
            self._new_buffer(leaf)
        self._inputs = len(inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports Dynamo, which takes seconds

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record this thread's operators."""
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a weight's cached conversion would hide the weight
        this_thread.recorder = self
        try:
            with self:
                yield
        finally:
            this_thread.recorder = None
            torch.set_autocast_cache_enabled(was_caching)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within `watching`, look away."""
        this_thread.recorder = None
        try:
            with _pop_mode_temporarily():
                yield
        finally:
            this_thread.recorder = self

    def finish(self, output: Any) -> Recording:
        """The recording whose replay returns `output` anew, or `NotRecordableError`."""
        if self._refusal is not None:
            raise NotRecordableError(self._refusal)
        getter = builder(output, self._tensor)
        kept = {number for number, step in self._last_step.items() if step == len(self._steps)}
        alive = {buffer.number for buffer in self._by_storage.values() if buffer.number >= self._inputs}
        if alive - kept - self._constants.keys():
            raise NotRecordableError("it keeps a tensor that it does not return")
        for number, step in self._last_step.items():
            if step < len(self._steps):
                self._steps[step].dropped.append(number)
        return Recording(self._steps, [*map(self._constants.get, range(self._inputs, self._count))], getter)

    def add_call(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        by_address: bool = False,
    ) -> None:
        """Note a call that has run unwatched. With `by_address`, it takes its tensors' addresses."""
        self._calls += 1
        if self._refusal is None:
            try:
                self._add_step(function, args, kwargs, result, self._address if by_address else self._tensor)
            except NotRecordableError as error:
                self._refusal = f"{function} {error}"

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._refusal is not None:
            return operator(*args, **kwargs)
        if operator in OPEN_OPERATORS:
            steps, calls = len(self._steps), self._calls
            with self:
                result = OPEN_OPERATORS[operator](*args, **kwargs)
            if self._calls > calls:
                return result
            del self._steps[steps:]  # whatever it did, it did out of sight, so it stays an operator
        else:
            result = operator(*args, **kwargs)
        try:
            self._add_operator(operator, args, kwargs, result)
        except NotRecordableError as error:
            self._refusal = f"{operator} {error}"
        return result

    def _add_operator(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        if operator.is_view and isinstance(result, Tensor) and self._find(result) is not None:
            return  # by far the most common
        if operator is torch.ops.aten.lift_fresh.default:  # `torch.tensor`, whose values are Python's
            constant = result.clone()
            CONSTANTS.add(constant.untyped_storage())
            return self._add_step(Tensor.clone, [constant], {}, result, self._tensor)
        tensors = leaves(result)
        if not tensors and not leaves((args, kwargs)):
            return  # such as `promote_types`
        if _READS_VALUES.intersection(operator.tags) or isinstance(result, (int, float)):
            raise NotRecordableError("hands a tensor's values to the host")
        if any(isinstance(argument, torch.ScriptObject) for argument in args):
            raise NotRecordableError("takes an object with a state of its own")
        known = [(x, buffer) for x in tensors if (buffer := self._find(x)) is not None]
        if operator.overloadpacket is torch.ops.aten.set_ or any(map(_has_grown, known)):
            raise NotRecordableError("gives a tensor another storage")
        writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        if writes or not tensors or len(known) < len(tensors):
            self._add_step(operator, args, kwargs, result, self._tensor)

    def _add_step(
        self, function: Any, args: Any, kwargs: Any, result: Any, getter_of: Callable[[Leaf], Getter]
    ) -> None:
        if len(self._steps) == self._max_steps:
            raise NotRecordableError(f"comes after {self._max_steps} steps")
        arguments = builder(args, getter_of)
        keywords = builder(kwargs, getter_of) if kwargs else None
        results = []
        for index, value in enumerate(result) if isinstance(result, (list, tuple)) else [(None, result)]:
            if isinstance(value, Leaf) and self._find(value) is None:
                buffer = self._new_buffer(value)
                if buffer.place is not None and buffer.place.offset:
                    raise NotRecordableError("returns a part of a tensor")
                self._last_step[buffer.number] = len(self._steps)
                results.append((index, buffer))
        self._steps.append(Step(function, arguments, keywords, results or (), []))

    def _new_buffer(self, leaf: Leaf) -> Buffer:
        """Number a leaf's storage. Inputs that share one are all views of the first."""
        self._count += 1
        if not has_storage(leaf):
            return self._by_identity.setdefault(leaf, Buffer(self._count - 1))
        assert isinstance(leaf, Tensor)
        storage = leaf.untyped_storage()
        return self._by_storage.setdefault(storage, Buffer(self._count - 1, Place.of(leaf), storage.nbytes()))

    def _find(self, leaf: Any) -> Buffer | None:
        if has_storage(leaf):
            return self._by_storage.get(leaf.untyped_storage())
        return self._by_identity.get(leaf)

    def _use(self, leaf: Any) -> Buffer:
        """The buffer of an argument of the next step."""
        if (buffer := self._find(leaf)) is None:
            if not has_storage(leaf) or leaf.untyped_storage() not in CONSTANTS:
                raise NotRecordableError("reads what is no input, result or `cached_constant`")
            buffer = self._new_buffer(leaf)
            self._constants[buffer.number] = leaf
        self._last_step[buffer.number] = len(self._steps)
        return buffer

    def _tensor(self, leaf: Any) -> Getter:
        return self._use(leaf).tensor_at(Place.of(leaf) if has_storage(leaf) else None)

    def _address(self, leaf: Any) -> Getter:
        return self._use(leaf).address_at(Place.of(leaf))


def _has_grown(pair: tuple[Any, Buffer]) -> bool:
    x, buffer = pair
    return buffer.place is not None and x.untyped_storage().nbytes() != buffer.nbytes
