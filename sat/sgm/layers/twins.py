"""A private copy of a module, for a call that needs it changed while other threads use the original."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn


class Twins:
    """A twin for a module and for each one within it. They share its tensors, hooks and other attributes.

    Args:
        stand_ins: Pairs of a tensor, and what the twins hold in its place.

    Example:
        >>> quiet = Twins(vae.regularizer).of(vae.regularizer)
        >>> quiet.sample = False
        >>> vae.regularizer.sample
        True
    """

    def __init__(self, root: nn.Module, stand_ins: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        modules = list(root.modules())
        self._twins: dict[int, Any] = {id(tensor): stand_in for tensor, stand_in in stand_ins}
        self._twins |= {id(module): object.__new__(type(module)) for module in modules}
        for module in modules:
            state = vars(self.of(module))
            state.update(self.of(vars(module)))
            state.pop("_compiled_call_impl", None)  # it would call the original

    def of(self, value: Any) -> Any:
        """`value`, with twins and stand-ins in place of their originals. Itself, if it holds none."""
        if id(value) in self._twins:
            return self._twins[id(value)]
        if isinstance(value, MethodType) and id(value.__self__) in self._twins:
            return MethodType(value.__func__, self.of(value.__self__))
        if type(value) is partial:
            parts = (value.func, value.args, value.keywords)
            function, args, keywords = twins = self.of(parts)
            return value if twins is parts else partial(function, *args, **keywords)
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, CellType):
            with suppress(ValueError):  # an empty cell
                twin = self.of(value.cell_contents)
                return value if twin is value.cell_contents else CellType(twin)
        if type(value) in (dict, OrderedDict):
            items = list(value.items())
            twins = self.of(items)
            return value if twins is items else type(value)(twins)
        if type(value) in (list, tuple):
            items = [self.of(item) for item in value]
            is_same = all(twin is item for twin, item in zip(items, value, strict=True))
            return value if is_same else type(value)(items)
        return value

    def _of_function(self, function: FunctionType) -> FunctionType:
        """A lambda in `__init__` holds the module in its closure."""
        self._twins[id(function)] = function  # its closure may hold the function itself
        parts = (function.__defaults__, function.__closure__, function.__kwdefaults__)
        defaults, closure, keyword_defaults = twins = self.of(parts)
        if twins is parts:
            return function
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, closure)
        twin.__kwdefaults__ = keyword_defaults
        self._twins[id(function)] = twin
        return twin
