"""Check config values against dataclasses and function signatures.

pydantic validates the values, in strict mode. This module adds the few conversions that a config may rely on,
such as `1e4` for an integer, and words each error so that it names the key and the fix.
"""

import dataclasses
import difflib
import functools
import inspect
import math
import re
import reprlib
import types
import typing
from collections import abc
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from typing_extensions import TypedDict  # pydantic refuses Python 3.11's own

from sgm.errors import UserError

Key = tuple[str, ...]
"""A place in a config: `args.seed` is `("args", "seed")`."""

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
    """A mistake at one key. A `Config` adds the name of the file that set the key."""

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


class _TemplateError(ConfigError):
    """A message with `{key}` in it. A validator knows only the end of the key; `convert` adds the rest."""

    def __init__(self, template: str, key: Key = ()) -> None:
        super().__init__(template.replace("{key}", dotted(key), 1), key)
        self.template = template


def dotted(key: Key) -> str:
    """`key` as a user writes it."""
    return ".".join(key)


def nearest(name: str, valid: Iterable[str]) -> str | None:
    """The `valid` name that is spelled most like `name`, or None if there are none."""
    spellings = {each.lower(): each for each in valid}
    matches = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)
    return spellings[matches[0]] if matches else None


def keyword_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter] | None:
    """The parameters that `function` takes by keyword, or None if it takes `**kwargs` or has no signature."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations of a function's or a class's parameters, by name."""
    is_plain_class = isinstance(function, type) and not dataclasses.is_dataclass(function)
    try:
        return typing.get_type_hints(function.__init__ if is_plain_class else function)
    except (NameError, TypeError):  # annotations that only a type checker can resolve
        return {}


def check_keys(given: Iterable[Any], valid: Collection[str], key: Key = ()) -> None:
    """Raise a `ConfigError` for the first of the `given` names under `key` that is not `valid`."""
    for name in map(str, given):
        if name not in valid:
            match = nearest(name, valid)
            fix = f"The nearest valid key is {match}." if match else "Remove it: no keys belong here."
            raise _TemplateError("Unknown key {key}. " + fix, (*key, name))


def check_complete(function: Callable[..., Any], given: Collection[str], key: Key = ()) -> None:
    """Raise a `ConfigError` if `function` has a required parameter that is not `given` under `key`."""
    for name, parameter in (keyword_parameters(function) or {}).items():
        if parameter.default is parameter.empty and name not in given:
            raise _TemplateError("{key} is required. Set it.", (*key, name))


def convert(value: Any, annotation: Any, key: Key) -> Any:
    """Validate a value that was read from YAML or JSON. Only conversions that lose nothing are made.

    Args:
        value: A scalar, or lists and dicts of them.
        annotation: The type to return. A dataclass is built from a dict of its fields.
        key: Where the value is, for error messages.

    Raises:
        ConfigError: A key is unknown or missing, a value has the wrong type, or a dataclass refuses it.
    """
    try:
        return _adapter(annotation).validate_python(value, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = first["ctx"]["error"]
        key = (*key, *(name for name in first["loc"] if isinstance(name, str)))  # without list indices
        if isinstance(cause, _TemplateError):
            raise _TemplateError(cause.template, (*key, *cause.key)) from None
        raise ConfigError(str(cause), key) from cause


@functools.cache
def _adapter(annotation: Any) -> "pydantic.TypeAdapter[Any]":
    return pydantic.TypeAdapter(_lenient(annotation))


def _lenient(annotation: Any) -> Any:
    """A pydantic type that takes the first form of a value that fits `annotation`."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    expected = " or ".join(dict.fromkeys(map(_describe, options)))
    has_one_type = len({*options} - {types.NoneType}) == 1

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        for form in _equivalent_forms(value):
            try:
                return handler(form)
            except pydantic.ValidationError as error:
                if has_one_type and error.errors()[0]["type"] == "value_error":
                    raise  # The list or block is right, and the mistake is inside it.
        raise _TemplateError(f"{{key}} must be {expected}, not {reprlib.repr(value)}.")

    return Annotated[typing.Union[tuple(map(_exact, options))], pydantic.WrapValidator(validate)]  # noqa: UP007


def _exact(annotation: Any) -> Any:
    """A pydantic type that converts nothing itself, but whose items and fields are lenient."""
    kind = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if kind in (bool, int, str, types.NoneType, Literal):
        return annotation
    if kind is float:
        return Annotated[float, pydantic.Field(ge=-math.inf)]  # anything but NaN
    if kind in _SEQUENCES:
        items = tuple(each if each is ... else _lenient(each) for each in arguments)
        container = tuple if kind is tuple else list
        return types.GenericAlias(container, items) if items else container
    if kind in _MAPPINGS:
        return types.GenericAlias(dict, (Any, _lenient(arguments[1]) if arguments else Any))
    if kind is Any or not isinstance(kind, type):
        return Any
    return _section(kind) if dataclasses.is_dataclass(kind) else Annotated[kind, pydantic.InstanceOf()]


def _section(cls: type) -> Any:
    """A pydantic type that builds the dataclass `cls` from a block of keys."""
    hints = type_hints(cls)
    fields = {name: _lenient(hints.get(name, Any)) for name in keyword_parameters(cls) or ()}

    def build(value: Any, handler: Callable[[Any], Any]) -> Any:
        if isinstance(value, dict):
            check_keys(value, fields)
            check_complete(cls, value)
        return value if isinstance(value, cls) else cls(**handler(value))

    return Annotated[TypedDict("Block", fields, total=False), pydantic.WrapValidator(build)]  # type: ignore[operator]


def _equivalent_forms(value: Any) -> Iterator[Any]:
    """`value` itself, then what it may stand for: a truth value, a number, text, a path or a list."""
    yield value
    if isinstance(value, Mapping):
        yield dict(value)
    if isinstance(value, list | tuple):
        yield from (list(value), tuple(value))
    if isinstance(value, bool) or not isinstance(value, str | int | float | Fraction | Path):
        return
    text = str(value)
    if text.lower() in ("true", "false", "1", "0"):
        yield text.lower() in ("true", "1")
    if not isinstance(value, Path) and not _HUGE_EXPONENT.search(text):
        with suppress(ValueError, ArithmeticError):
            number = Fraction(value)
            yield from (int(number), number) if number.denominator == 1 else (number,)
            yield float(number)
    if isinstance(value, str | int | Path):  # not a float: 1.10 would lose its last digit
        yield from (text, Path(text))
    if isinstance(value, str):
        yield from ([value], (value,))


def _describe(annotation: Any) -> str:
    kind = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if kind is Literal:
        return " or ".join(map(str, arguments))
    if kind is tuple and arguments and ... not in arguments:
        return f"a list of {len(arguments)} values"
    if kind in _SEQUENCES:
        return "a list"
    if kind in _MAPPINGS or dataclasses.is_dataclass(kind):
        return "a block of keys"
    return _DESCRIPTIONS.get(kind, f"a {getattr(kind, '__name__', kind)}")


def plain(config: Any) -> Any:
    """Return a copy of `config` made of plain dicts and lists."""
    if isinstance(config, Mapping):
        return {key: plain(value) for key, value in config.items()}
    if isinstance(config, Sequence) and not isinstance(config, str):
        return [plain(item) for item in config]
    return config
