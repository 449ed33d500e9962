"""Check plain config values against signatures and type annotations."""

import dataclasses
import difflib
import inspect
import math
import re
import reprlib
import types
import typing
from collections import abc
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from sgm.errors import UserError

Key = tuple[str, ...]

_SEQUENCES = (list, tuple, abc.Sequence, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_HUGE_EXPONENT = re.compile(r"[eE][-+]?[0_]*[1-9][\d_]{3}")  # Fraction would write out all its digits
_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    Fraction: "a number",
    str: "text (in quotes if it looks like a number or a truth value)",
    Path: "a path",
    types.NoneType: "null",
}


class ConfigError(UserError):
    """A mistake at one key. A `Config` adds the file that set the key."""

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


class _WrongType(ConfigError):
    pass


def dotted(key: Key) -> str:
    return ".".join(key)


def nearest(name: str, valid: Iterable[str]) -> str | None:
    spellings = {each.lower(): each for each in valid}
    matches = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)
    return spellings[matches[0]] if matches else None


def check_keys(given: Iterable[Any], valid: Collection[str], key: Key) -> None:
    """Refuse the first of the `given` names under `key` that is not `valid`."""
    for name in map(str, given):
        if name not in valid:
            match = nearest(name, valid)
            fix = f"The nearest valid key is {match}." if match else "Remove it: no keys belong here."
            raise ConfigError(f"Unknown key {dotted((*key, name))}. {fix}", (*key, name))


def keyword_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter] | None:
    """What `function` takes by keyword, or None if it takes anything or does not say."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def check_complete(function: Callable[..., Any], given: Collection[str], key: Key) -> None:
    for name, parameter in (keyword_parameters(function) or {}).items():
        if parameter.default is parameter.empty and name not in given:
            raise ConfigError(f"{dotted((*key, name))} is required. Set it.", key)


def convert_arguments(function: Callable[..., Any], values: Mapping[str, Any], key: Key) -> dict[str, Any]:
    """`values` as the types that the class or function annotates them with."""
    is_plain_class = isinstance(function, type) and not dataclasses.is_dataclass(function)
    try:
        hints = typing.get_type_hints(function.__init__ if is_plain_class else function)
    except (NameError, TypeError):  # Annotations meant for type checkers only.
        hints = {}
    return {name: convert(value, hints.get(name, Any), (*key, name)) for name, value in values.items()}


def convert(value: Any, annotation: Any, key: Key) -> Any:
    """`value` as the annotated type. Only conversions that lose nothing are made."""
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, types.UnionType):
        # The value's own type goes first, and text, which takes the most, last.
        for option in sorted(arguments, key=lambda option: (option is not type(value), option is str)):
            try:
                return convert(value, option, key)
            except _WrongType as error:
                if error.key != key:  # The option fits, and the mistake is inside.
                    raise
    elif kind is Literal:
        with suppress(ValueError):
            return arguments[arguments.index(value)]
    elif kind is Any or not isinstance(kind, type):
        return value
    elif kind in _DESCRIPTIONS:
        with suppress(ValueError, ArithmeticError):
            return _convert_scalar(value, kind)
    elif kind in _SEQUENCES and isinstance(value, list | tuple | str):
        items = [value] if isinstance(value, str) else value
        hints = arguments if _is_fixed_tuple(annotation) else (arguments[:1] or (Any,)) * len(items)
        if len(hints) == len(items):
            converted = [convert(item, hint, key) for item, hint in zip(items, hints, strict=True)]
            return tuple(converted) if kind is tuple else converted
    elif kind in _MAPPINGS and isinstance(value, Mapping):
        hint = arguments[1] if arguments else Any
        return {name: convert(item, hint, (*key, str(name))) for name, item in value.items()}
    elif dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return _build(kind, value, key)
    elif isinstance(value, kind):
        return value
    raise _WrongType(f"{dotted(key)} must be {_describe(annotation)}, not {reprlib.repr(value)}.", key)


def _convert_scalar(value: Any, kind: type) -> Any:
    if isinstance(value, bool) != (kind is bool):
        if kind is bool and str(value).lower() in ("true", "false", "1", "0"):
            return str(value).lower() in ("true", "1")
    elif kind in (int, float, Fraction):
        if isinstance(value, str | int | float | Fraction):
            if isinstance(value, str) and _HUGE_EXPONENT.search(value):
                raise ValueError(value)
            number = value if not isinstance(value, str) else Fraction(value)
            if not math.isnan(number) and (kind is not int or number == int(number)):
                return kind(number)
    elif isinstance(value, kind):
        return value
    elif kind in (str, Path) and isinstance(value, str | int | Path):
        return kind(str(value))
    raise ValueError(value)


def _build(cls: type, values: Mapping[str, Any], key: Key) -> Any:
    check_keys(values, keyword_parameters(cls) or (), key)
    check_complete(cls, values, key)
    arguments = convert_arguments(cls, values, key)
    try:
        return cls(**arguments)
    except ConfigError:
        raise
    except UserError as error:
        raise ConfigError(str(error), key) from error


def _is_fixed_tuple(annotation: Any) -> bool:
    return typing.get_origin(annotation) is tuple and ... not in typing.get_args(annotation)


def _describe(annotation: Any) -> str:
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_describe, arguments)))
    if kind is Literal:
        return " or ".join(map(str, arguments))
    if kind in _SEQUENCES:
        return f"a list of {len(arguments)} values" if _is_fixed_tuple(annotation) else "a list"
    if kind in _MAPPINGS or dataclasses.is_dataclass(kind):
        return "a block of keys"
    return _DESCRIPTIONS.get(kind, f"a {kind.__name__}")
