"""Objects from `target`/`params` blocks."""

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
    convert_arguments,
    dotted,
    keyword_parameters,
    nearest,
)
from sgm.errors import UserError

_OWN_PACKAGES = ("sgm.", "vae_modules.")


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


def instantiate_from_config(config: Mapping[str, Any] | DictConfig, **extra: Any) -> Any:
    """Call `config["target"]` with `config["params"]` and `extra`, which wins where both have a name."""
    partial = functools.partial(load_partial_from_config(config), **extra)
    check_complete(partial.func, partial.keywords, (config["target"], "params"))
    return partial()


def load_partial_from_config(config: Mapping[str, Any] | DictConfig) -> functools.partial[Any]:
    """`config["target"]` with `config["params"]` bound."""
    block = OmegaConf.to_container(config, resolve=True) if isinstance(config, DictConfig) else config
    name = block.get("target", "config") if isinstance(block, Mapping) else "config"
    target, params = _resolve(block, (str(name),))
    return functools.partial(target, **params)


def check_targets(block: Any, key: Key) -> None:
    """Find the mistakes in a block and in the blocks among its params, without building anything."""
    _resolve(block, key)
    for inner_key, inner_block in _blocks(block.get("params"), (*key, "params")):
        _resolve(inner_block, inner_key)


def _resolve(block: Any, key: Key) -> tuple[Callable[..., Any], dict[str, Any]]:
    if not isinstance(block, Mapping):
        raise ConfigError(f"{dotted(key)} must be a block with a target and, if needed, params.", key)
    check_keys(block, ("target", "params"), key)
    name, params = block.get("target"), block.get("params") or {}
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
    if name.startswith(_OWN_PACKAGES):
        return target, convert_arguments(target, params, params_key)
    return target, {name: _unquote(target, name, value) for name, value in params.items()}


def _unquote(target: Callable[..., Any], name: str, value: Any) -> Any:
    """Other people's annotations are often stricter than their code, so they only reveal quoted numbers."""
    if isinstance(value, str):
        with suppress(ConfigError):
            if isinstance(number := convert_arguments(target, {name: value}, ())[name], int | float):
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
