"""Finding the tensors in nested values, and building the same values round other tensors."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


class Handle:
    """An object that a recording passes from step to step like a tensor, such as messages in flight."""


class Composite:
    """An object whose attributes hold tensors. A replay makes copies of it, with tensors of its own."""


Leaf = Tensor | Handle
Buffers = list[Any]

# A recording has thousands of these. As plain tuples they are quick, and the garbage collector skips them.
Slot = tuple[int, int, Any]
"""Where a leaf comes from: one of the ways below, a buffer's number, and what that way needs."""
Template = tuple[Callable[[list[Any]], Any], tuple[Any, ...], tuple[tuple[int, int, int, Any], ...]]
"""A container without its leaves: what makes it from its items, those items, and an index with each slot."""

ADDRESS = 0  # so many bytes after the buffer's
ITSELF = 1
VIEW = 2  # with a shape, strides and an offset
VIEW_AS_TYPE = 3  # with a type too
_NESTED = 4  # a template

_LEAVES = (Tensor, Handle)
_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device})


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


def template_of(items: Iterable[Any], slot_of: Callable[[Any], Slot], kind: Any = tuple) -> Template:
    """What `build` needs to make `kind(items)` again, with other leaves. It keeps none of these alive."""
    fixed = list(items)
    slots = []
    for index, item in enumerate(fixed):
        if type(item) in _PLAIN:
            continue
        if isinstance(item, _LEAVES):
            slots.append((index, *slot_of(item)))
        elif (nested := _nested(item, slot_of)) is not None and nested[2]:
            slots.append((index, _NESTED, 0, nested))
        else:
            continue
        fixed[index] = None
    return kind, tuple(fixed), tuple(slots)


def _nested(value: Any, slot_of: Callable[[Any], Slot]) -> Template | None:
    if isinstance(value, (list, tuple)):
        return template_of(value, slot_of, getattr(type(value), "_make", type(value)))
    if isinstance(value, dict):
        return template_of(value.values(), slot_of, partial(_dict, tuple(value)))
    if isinstance(value, Composite):
        return template_of(
            vars(value).values(), slot_of, partial(_composite, type(value), tuple(vars(value)))
        )
    return None


def build(template: Template, buffers: Buffers) -> Any:
    """The container, with its leaves from `buffers`."""
    kind, fixed, slots = template
    items = [*fixed]
    for index, way, number, detail in slots:
        if way == ADDRESS:
            items[index] = buffers[number].data_ptr() + detail
        elif way == _NESTED:
            items[index] = build(detail, buffers)
        elif way == ITSELF:
            items[index] = buffers[number]
        elif way == VIEW:
            items[index] = buffers[number].as_strided(*detail)
        else:
            items[index] = _view_as_type(buffers[number], *detail)
    return kind(items)


def _view_as_type(
    base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: Any
) -> Tensor:
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)


def _dict(keys: Sequence[Any], values: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _composite(kind: type[Composite], names: Sequence[str], values: Sequence[Any]) -> Composite:
    value = object.__new__(kind)
    vars(value).update(_dict(names, values))
    return value
