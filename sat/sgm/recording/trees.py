"""Finding the tensors in nested values, and building the same values round other tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor


class Handle:
    """An object that a recording passes from step to step like a tensor, such as messages in flight."""


class Composite:
    """An object whose attributes hold tensors. A replay makes copies of it, with tensors of its own."""


Leaf = Tensor | Handle
Getter = Callable[[Any], Any]
"""Makes a value from the buffers of a replay."""

_LEAVES = (Tensor, Handle)
_PLAIN = frozenset({int, float, bool, str, type(None)})


def leaves(value: Any) -> list[Leaf]:
    """The tensors and handles in lists, tuples, dicts and composites, in order."""
    found: list[Leaf] = []
    _collect([value], found)
    return found


def _collect(items: Any, found: list[Leaf]) -> None:
    for item in items:
        if type(item) in _PLAIN:
            continue
        if isinstance(item, _LEAVES):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            _collect(item, found)
        elif isinstance(item, dict):
            _collect(item.values(), found)
        elif isinstance(item, Composite):
            _collect(vars(item).values(), found)


def builder(value: Any, getter_of: Callable[[Leaf], Getter]) -> Getter:
    """What builds `value` again, with each leaf from its getter. It keeps no leaf alive."""
    return _builder(value, getter_of) or (lambda _: value)


def _builder(value: Any, getter_of: Callable[[Leaf], Getter]) -> Getter | None:
    """None for a value without leaves, which serves as it is."""
    if isinstance(value, _LEAVES):
        return getter_of(value)
    if isinstance(value, Composite):
        attributes = _builder(vars(value), getter_of)
        return attributes and partial(_composite, type(value), attributes)
    if not isinstance(value, (list, tuple, dict)):
        return None

    is_dict = isinstance(value, dict)
    template: Any = dict(value) if is_dict else list(value)
    slots = []
    for place, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) not in _PLAIN and (getter := _builder(item, getter_of)) is not None:
            slots.append((place, getter))
            template[place] = None
    if not slots:
        return None
    return partial(_filled, getattr(type(value), "_make", dict if is_dict else type(value)), template, slots)


def _filled(kind: Callable[[Any], Any], template: Any, slots: list[tuple[Any, Getter]], buffers: Any) -> Any:
    items = template.copy()
    for place, getter in slots:
        items[place] = getter(buffers)
    return kind(items)


def _composite(kind: type[Composite], attributes: Getter, buffers: Any) -> Composite:
    value = object.__new__(kind)
    vars(value).update(attributes(buffers))
    return value
