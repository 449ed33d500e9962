"""Build objects from `target`/`params` blocks, and check such blocks without building anything."""

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf

from sgm.config.schema import (
    ConfigError,
    Key,
    check_complete,
    check_keys,
    convert,
    dotted,
    keyword_parameters,
    nearest,
    type_hints,
)
from sgm.errors import UserError

OWN_PACKAGES = ("sgm.", "vae_modules.")


def get_obj_from_str(string: str) -> Any:
    """The object that `package.module.Name` names. Importing it runs its module's code."""
    module_name, _, name = string.rpartition(".")
    if not module_name or not all(part.isidentifier() for part in string.split(".")):
        raise UserError(f"The target {string!r} should have the form package.module.Name.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"Cannot import the target {string}: there is no module {error.name}. "
            "Check the spelling, and that the module is installed or on PYTHONPATH."
        ) from error
    if not hasattr(module, name):
        match = nearest(name, (each for each, value in vars(module).items() if callable(value)))
        fix = f"The nearest name there is {match}." if match else "Check the spelling."
        raise UserError(f"Unknown target {string}: {module_name} has no {name}. {fix}")
    return getattr(module, name)


def target_of(instance: object) -> str:
    """Return the dotted name of the instance's class, as a config's `target` spells it."""
    return f"{type(instance).__module__}.{type(instance).__qualname__}"


def instantiate_from_config(config: Mapping[str, Any] | DictConfig, **extra: Any) -> Any:
    """Build the object that a block describes.

    Args:
        config: A block with a `target`, the import path of a class or function, and optionally its `params`.
        **extra: More keyword arguments for the target. They replace `params` of the same name.

    Returns:
        What the target returns.

    Example:
        >>> block = {"target": "torch.nn.Linear", "params": {"in_features": 2}}
        >>> instantiate_from_config(block, out_features=3)
        Linear(in_features=2, out_features=3, bias=True)
    """
    partial = functools.partial(load_partial_from_config(config), **extra)
    check_complete(partial.func, partial.keywords, (config["target"], "params"))
    return partial()


def load_partial_from_config(config: Mapping[str, Any] | DictConfig) -> functools.partial[Any]:
    """Like `instantiate_from_config`, but return the target with its `params` bound, and do not call it."""
    block = OmegaConf.to_container(config, resolve=True) if isinstance(config, DictConfig) else config
    name = block.get("target", "config") if isinstance(block, Mapping) else "config"
    target, params = _resolve(block, (str(name),))
    return functools.partial(target, **params)


def check_targets(block: Any, key: Key) -> None:
    """Raise a `ConfigError` for a mistake in the block at `key`, or in any block among its params."""
    _resolve(block, key)
    for inner_key, inner_block in _blocks(block.get("params"), (*key, "params")):
        # A loss term has its weight beside its target.
        _resolve(inner_block, inner_key, extra=("weight",) if inner_key[-2] == "terms" else ())


def _resolve(block: Any, key: Key, extra: tuple[str, ...] = ()) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The block's target, and its params checked against the target's signature. It may have `extra` keys."""
    if not isinstance(block, Mapping):
        raise ConfigError(f"{dotted(key)} must be a block with a target and, if needed, params.", key)
    check_keys(block, ("target", "params", *extra), key)
    name = block.get("target")
    params = block.get("params") or {}
    if not isinstance(name, str):
        raise ConfigError(f"{dotted(key)} needs a target, such as package.module.Name.", key)
    params_key = (*key, "params")
    if not isinstance(params, Mapping):
        raise ConfigError(f"{dotted(params_key)} must be a block of keys.", params_key)
    try:
        target = get_obj_from_str(name)
    except UserError as error:
        raise ConfigError(str(error), (*key, "target")) from error
    if not callable(target):
        raise ConfigError(f"The target {name} is not a class or a function.", (*key, "target"))

    parameters = keyword_parameters(target)
    if parameters is not None:
        check_keys(params, parameters, params_key)
    hints = type_hints(target)
    read = convert if name.startswith(OWN_PACKAGES) else _unquote
    return target, {p: read(value, hints.get(p, Any), (*params_key, p)) for p, value in params.items()}


def _unquote(value: Any, annotation: Any, key: Key) -> Any:
    """Convert a quoted number, and refuse nothing. Other libraries often accept more than they annotate."""
    if isinstance(value, str):
        with suppress(ConfigError, TypeError):  # TypeError: the annotation is not a type
            if isinstance(number := convert(value, annotation, key), int | float):
                return number
    return value


def _blocks(value: Any, key: Key) -> Iterator[tuple[Key, Mapping[str, Any]]]:
    """Every mapping in `value` that has a target or params, outermost first."""
    if isinstance(value, Mapping):
        if "target" in value or isinstance(value.get("params"), Mapping):
            yield key, value
        for name, item in value.items():
            yield from _blocks(item, (*key, str(name)))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _blocks(item, (*key, str(index)))
