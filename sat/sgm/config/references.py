"""Measure what a config's `${references}` expand to, before OmegaConf builds it without a limit."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from sgm.config.reading import MAX_BYTES, MAX_VALUES
from sgm.config.schema import ConfigError, Key, dotted

# `${a.b}`, `${..a[0]}` or `${oc.select:a,default}`: the leading dots, and the path.
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.select:\s*)?(\.*)([\w\[][\w.\[\]-]*)\s*[,}]")
_CHARACTERS_PER_VALUE = MAX_BYTES // MAX_VALUES  # so that long text counts towards the limit too


def check_references(config: dict[str, Any]) -> None:
    """Refuse references that go round in a circle, or that add more than a file may hold."""
    if key := next(islice(_copies(config, config, (), ()), MAX_VALUES, None), None):
        raise ConfigError(
            f"The references in {dotted(key)} expand past the limit of {MAX_VALUES:,} values. Nest fewer.",
            key,
        )


def _copies(config: dict[str, Any], value: Any, key: Key, followed: tuple[Key, ...]) -> Iterator[Key]:
    """For each value that references copy into `value`, the key of the outermost reference.

    `followed` holds the keys of the references that led here.
    """
    if key in followed:
        circle = " -> ".join(map(dotted, (*followed[followed.index(key) :], key)))
        raise ConfigError(f"References go round in a circle: {circle}. Write one of the values out.", key)
    text = value if isinstance(value, str) else ""
    if followed:
        yield from [followed[0]] * (1 + len(text) // _CHARACTERS_PER_VALUE)
    for name, item in _items(value).items():
        yield from _copies(config, item, (*key, name), followed)
    for reference in _REFERENCE.finditer(text):
        yield from _copies(config, *_look_up(config, _target(reference, key)), (*followed, key))


def _target(reference: re.Match[str], key: Key) -> Key:
    """The key that a reference written at `key` names."""
    dots, path = reference.groups()
    return *(key[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", path)


def _look_up(config: dict[str, Any], key: Key) -> tuple[Any, Key]:
    """The value at `key`, or None, and where it is written: a block on the way may be a reference."""
    value: Any = config
    for depth, name in enumerate(key):
        if isinstance(value, str) and (reference := _REFERENCE.fullmatch(value)):
            return _look_up(config, (*_target(reference, key[:depth]), *key[depth:]))
        value = _items(value).get(name)
    return value, key


def _items(value: Any) -> dict[str, Any]:
    pairs = value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())
    return {str(name): item for name, item in pairs}
