"""How code tells a recorder what the dispatcher does not show. Outside a recording, each is a plain call."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from sgm.recording.recorder import CONSTANTS, OPEN_OPERATORS, this_thread
from sgm.recording.trees import leaves

P = ParamSpec("P")
R = TypeVar("R")


def is_recording() -> bool:
    """Whether this thread's operators are being recorded."""
    return this_thread.recorder is not None


def call(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """`function(*args, **kwargs)`, as one step: a replay calls it again, with its own tensors and handles.

    The recording keeps `function`, so that must not be a closure over a tensor, nor a method of a handle.
    """
    if (recorder := this_thread.recorder) is None:
        return function(*args, **kwargs)
    with recorder.paused():
        result = function(*args, **kwargs)
    recorder.add_call(function, args, kwargs, result)
    return result


def call_with_addresses(function: Callable[..., object], /, *args: Any) -> None:
    """Call compiled code, as one step. It gets each tensor in `args` or their tuples as its address."""
    function(*_with_addresses(args))
    if (recorder := this_thread.recorder) is not None:
        recorder.add_call(function, args, {}, None, by_address=True)


def _with_addresses(items: tuple[Any, ...]) -> tuple[Any, ...]:
    passed = list(items)
    for index, item in enumerate(items):
        if isinstance(item, tuple):
            passed[index] = _with_addresses(item)
        elif isinstance(item, Tensor):
            passed[index] = item.data_ptr()
    return tuple(passed)


def open_operator(operator: Any, implementation: Callable[..., None]) -> None:
    """Let recordings hold the steps that an operator's Python takes, so that a replay skips that Python.

    It must return nothing, and reach compiled code only through `call` and `call_with_addresses`.
    """
    OPEN_OPERATORS[operator] = implementation


def cached_constant(maxsize: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`functools.lru_cache` for a function of plain values that makes tensors, which nobody may write to."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def make(*args: P.args, **kwargs: P.kwargs) -> R:
            recorder = this_thread.recorder
            with nullcontext() if recorder is None else recorder.paused(), torch.inference_mode(False):
                result = function(*args, **kwargs)
            CONSTANTS.update(x.untyped_storage() for x in leaves(result) if isinstance(x, Tensor))
            return result

        return functools.lru_cache(maxsize)(make)  # type: ignore[return-value]

    return decorate
