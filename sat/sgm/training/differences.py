"""Compare configs as checkpoints record them, which is as nested dicts."""

from collections.abc import Iterator
from dataclasses import MISSING, fields
from typing import Any

from sgm.runs.args import TrainArgs

_DEFAULTS = {f"args.{each.name}": each.default for each in fields(TrainArgs) if each.default is not MISSING}


def setting(config: dict[str, Any], key: str) -> Any:
    """The value at a dotted `key`, or its default."""
    value: Any = config
    for name in key.split("."):
        value = (value or {}).get(name)
    return _DEFAULTS.get(key) if value in (None, [], {}) else value


def differences(key: str, old: Any, new: Any) -> Iterator[str]:
    """A line for each value under the config's `key` that has changed."""
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("target") != new.get("target"):
            yield from differences(f"{key}.target", old.get("target"), new.get("target"))
        else:
            for name in old | new:
                yield from differences(f"{key}.{name}", old.get(name), new.get(name))
    elif old != new and (old, new) not in ((None, {}), ({}, None)):
        yield f"{key} was {old} and is now {new}"
