"""Watches the dispatcher while a function runs, and makes a `Recording` of it.

A new operator needs nothing here. What cannot be replayed faithfully is refused, and the function runs on.
"""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily
from torch.utils.weak import WeakIdKeyDictionary

from sgm.recording.steps import Recording, Step
from sgm.recording.trees import ADDRESS, ITSELF, VIEW, VIEW_AS_TYPE, Leaf, Slot, leaves, template_of

CONSTANTS: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""The storages that nothing ever writes to, and which a recording may therefore keep."""
OPEN_OPERATORS: dict[Any, Callable[..., None]] = {}
"""The operators whose Python is recorded in their place."""

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ONLY_ALLOCATE = {torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default}


class NotRecordableError(Exception):
    """The function did something that a replay would not repeat."""


class _Buffer(NamedTuple):
    """A numbered storage, and the tensor as which a replay holds it. A handle has only its number."""

    number: int
    dtype: torch.dtype | None = None
    place: tuple[tuple[int, ...], tuple[int, ...], int] = ((), (), 0)  # shape, strides and offset
    nbytes: int = 0


class _Thread(threading.local):
    recorder: "Recorder | None" = None


this_thread = _Thread()


class Recorder(TorchDispatchMode):
    """Records what runs within `watching()`, which gradients must not track.

    Args:
        inputs: Every tensor and handle that the function reads, constants aside. None is kept alive.
        max_steps: A longer recording is refused.

    Example:
        >>> x, weight = torch.ones(1, 2), torch.eye(2)
        >>> recorder = Recorder([x, weight], max_steps=100)
        >>> with recorder.watching():
        ...     y = (x @ weight).relu()
        >>> recorder.finish(y).replay([3 * x, weight])
        tensor([[3., 3.]])
    """

    def __init__(self, inputs: Sequence[Leaf], max_steps: int) -> None:
        super().__init__()
        self._max_steps = max_steps
        self._refusal: str | None = None
        self._steps: list[tuple[Any, Any, Any, Any]] = []  # all but what each drops
        self._calls = 0  # of the steps, those that are no operators
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, _Buffer]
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

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or older PyTorch never compiles a function that another thread first calls meanwhile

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
        template = template_of([output], self._tensor)
        dropped = defaultdict(list)
        for number, step in self._last_step.items():
            dropped[step].append(number)
        if self._is_alive_beside({*dropped[len(self._steps)], *self._constants}):
            raise NotRecordableError("it keeps a tensor that it does not return")
        steps = [Step(*step, tuple(dropped[index])) for index, step in enumerate(self._steps)]
        return Recording(steps, [*map(self._constants.get, range(self._inputs, self._count))], template)

    def _is_alive_beside(self, expected: set[int]) -> bool:
        """Whether something holds another result, such as a cache that a replay would not fill."""

        def any_alive() -> bool:
            numbers = (buffer.number for buffer in self._by_storage.values())
            return any(number >= self._inputs and number not in expected for number in numbers)

        if any_alive():
            gc.collect()  # Triton's interpreter leaves its arguments in cycles
        return any_alive()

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
            steps = len(self._steps)
            calls = self._calls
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
        if operator in _ONLY_ALLOCATE and not kwargs.get("pin_memory"):  # a third of the steps
            allocate = partial(torch.empty_strided, dtype=result.dtype, device=result.device)
            return self._add_step(allocate, _place(result)[:2], {}, result, self._tensor)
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
        self, function: Any, args: Any, kwargs: Any, result: Any, slot_of: Callable[[Leaf], Slot]
    ) -> None:
        if len(self._steps) == self._max_steps:
            raise NotRecordableError(f"comes after {self._max_steps} steps")
        arguments = template_of(args, slot_of)
        keywords = template_of([kwargs], slot_of) if kwargs else None
        if keywords is not None and not keywords[2]:
            function = partial(function, **kwargs)
            keywords = None
        results = []
        for index, value in enumerate(result) if isinstance(result, (list, tuple)) else [(None, result)]:
            if isinstance(value, Leaf) and self._find(value) is None:
                number, dtype, (_, strides, offset), _ = self._new_buffer(value)
                if offset:
                    raise NotRecordableError("returns a part of a tensor")
                self._last_step[number] = len(self._steps)
                results.append((index, number, None if dtype is None else strides))
        self._steps.append((function, arguments, keywords, tuple(results)))

    def _new_buffer(self, leaf: Any) -> _Buffer:
        """Number a leaf's storage. Inputs that share one are all views of the first."""
        number = self._count
        self._count += 1
        if not _has_storage(leaf):
            return self._by_identity.setdefault(leaf, _Buffer(number))
        storage = leaf.untyped_storage()
        return self._by_storage.setdefault(
            storage, _Buffer(number, leaf.dtype, _place(leaf), storage.nbytes())
        )

    def _find(self, leaf: Any) -> _Buffer | None:
        return (
            self._by_storage.get(leaf.untyped_storage())
            if _has_storage(leaf)
            else self._by_identity.get(leaf)
        )

    def _use(self, leaf: Any) -> _Buffer:
        """The buffer of an argument of the next step."""
        if (buffer := self._find(leaf)) is None:
            if not _has_storage(leaf) or leaf.untyped_storage() not in CONSTANTS:
                raise NotRecordableError("reads what is no input, result or `cached_constant`")
            buffer = self._new_buffer(leaf)
            self._constants[buffer.number] = leaf
        self._last_step[buffer.number] = len(self._steps)
        return buffer

    def _tensor(self, leaf: Any) -> Slot:
        buffer = self._use(leaf)
        if buffer.dtype is None:
            return ITSELF, buffer.number, None
        place = _place(leaf)
        if leaf.dtype != buffer.dtype:
            return VIEW_AS_TYPE, buffer.number, (*place, leaf.dtype)
        return (ITSELF, buffer.number, None) if place == buffer.place else (VIEW, buffer.number, place)

    def _address(self, x: Any) -> Slot:
        number, dtype, (_, _, offset), _ = self._use(x)
        assert dtype is not None
        return ADDRESS, number, x.storage_offset() * x.itemsize - offset * dtype.itemsize


def _has_storage(leaf: Leaf) -> bool:
    """Whether it is an ordinary tensor, as a handle or a weight that oneDNN has packed is not."""
    return isinstance(leaf, Tensor) and leaf.layout is torch.strided


def _place(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(x.shape), x.stride(), int(x.storage_offset())


def _has_grown(pair: tuple[Any, _Buffer]) -> bool:
    x, buffer = pair
    return buffer.dtype is not None and x.untyped_storage().nbytes() != buffer.nbytes
