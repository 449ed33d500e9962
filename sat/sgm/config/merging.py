"""Files and overrides merged into one config that knows where each key came from."""

import copy
import os
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sgm.config.deepspeed_json import read_deepspeed_json
from sgm.config.reading import check_references, find_configs, read_file, read_override
from sgm.config.schema import ConfigError, Key, check_keys, convert
from sgm.config.targets import check_targets
from sgm.errors import UserError, option
from sgm.io.files import PathLike

T = TypeVar("T")

COMMAND_LINE = "the command line"

# When keys are set on a block that is a `${reference}`, the reference waits under this key to be resolved.
_INHERITED = "<<"


class Config:
    """Nested settings, addressed by dotted keys. Every error names the file that set the key.

    `load_config` makes one.
    """

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._origins: dict[Key, str] = {}

    def merge(self, values: Mapping[str, Any], origin: str) -> None:
        """Merge the nested `values` into this config. `origin` is their source, as errors will name it.

        Blocks merge key by key. Lists and other values replace the earlier ones. In place of the
        `deepspeed` section, `values` may name a DeepSpeed JSON file.
        """
        if file := _deepspeed_file(values):
            self._merge(self._values, read_deepspeed_json(file), (), file)
            values = {name: value for name, value in values.items() if name != "deepspeed"}
        self._merge(self._values, values, (), origin)

    def get(self, key: str) -> Any:
        """A copy of the value at `key`, or None."""
        return copy.deepcopy(self._find(_split(key)))

    def remove(self, key: str) -> bool:
        """Remove `key`, and return whether it was there."""
        *parents, name = _split(key)
        block = self._find(tuple(parents))
        if not isinstance(block, dict) or name not in block:
            return False
        del block[name]
        return True

    def section(self, key: str, cls: type[T], tolerate: Collection[str] = ()) -> T:
        """Validate the block at `key`, and return it as an instance of `cls`.

        Args:
            key: A dotted key, such as "args". A missing block gives the defaults.
            cls: A dataclass with a field for each valid key. Its fields may be dataclasses too.
            tolerate: Keys of the block to ignore.

        Raises:
            UserError: A key is unknown or a value has the wrong type. The message names the file and the key.
        """
        values = self.get(key)
        if isinstance(values, dict | None):
            values = {name: value for name, value in (values or {}).items() if name not in tolerate}
        with self.naming_files():
            return convert(values, cls, _split(key))

    def target(self, key: str, tolerate: Collection[str] = ()) -> dict[str, Any] | None:
        """The `target`/`params` block at `key`, checked at every depth, or None if there is none.

        The keys in `tolerate` are left out of it.
        """
        block = self.get(key)
        if isinstance(block, dict):
            block = {name: value for name, value in block.items() if name not in tolerate}
        if block is None or block == {}:
            return None
        with self.naming_files():
            check_targets(block, _split(key))
        return block

    def check_sections(self, valid: Collection[str]) -> None:
        """Raise a `UserError` if a top-level key is not one of `valid`."""
        with self.naming_files():
            check_keys(self._values, valid)

    def _check_section(self, name: str) -> None:
        if not isinstance(value := self._values.get(name), dict | None):
            raise UserError(
                f"In {self.origin(name)}: {name} must be a block of keys, not {reprlib.repr(value)}. Put the "
                f"keys under `{name}:` in a file given to {option('files')}, "
                f"or set each as {name}.key=value."
            )

    def origin(self, key: str) -> str | None:
        """The file that last set `key` or, failing that, a block above it. None if no file did."""
        return self._origin(_split(key))

    def to_dict(self) -> dict[str, Any]:
        """A copy of the whole config, as nested dicts."""
        return copy.deepcopy(self._values)

    @contextmanager
    def naming_files(self) -> Iterator[None]:
        """Re-raise a `ConfigError` as a `UserError` that also names the file that set its key."""
        try:
            yield
        except ConfigError as error:
            origin = self._origin(error.key)
            raise UserError(f"In {origin}: {error}" if origin else str(error)) from error

    def _resolve_references(self) -> None:
        try:
            with self.naming_files():
                check_references(self._values)
            resolved = OmegaConf.to_container(OmegaConf.create(self._values), resolve=True)
        except OmegaConfBaseException as error:
            key = str(error.full_key).partition("[")[0]
            cause = str(error).splitlines()[0]
            raise UserError(f"In {self.origin(key) or 'the config'}: cannot read {key}: {cause}.") from error
        except RecursionError:
            raise UserError(
                "The config's ${references} go round in a circle, or nest too deeply. Write some values out."
            ) from None
        self._values = _inherit(resolved)

    def _merge(self, block: dict[str, Any], values: Mapping[str, Any], key: Key, origin: str) -> None:
        if "target" in block and values.get("target", block["target"]) != block["target"]:
            block.pop("params", None)  # They were meant for the earlier target.
        for name, value in values.items():
            inner = (*key, str(name))
            if value is None and (not key or name == "params"):
                value = {}  # A heading whose lines are all commented out.
            earlier = block.get(name)
            is_reference = isinstance(earlier, str) and earlier.startswith("${")
            if not key and isinstance(value, Mapping) and not is_reference:
                self._check_section(str(name))  # or these keys would silently replace a bad value
            self._origins[inner] = origin
            if isinstance(value, Mapping):
                if not isinstance(earlier, dict):
                    block[name] = {_INHERITED: earlier} if is_reference else {}
                self._merge(block[name], value, inner, origin)
            else:
                block[name] = copy.deepcopy(value)

    def _find(self, key: Key) -> Any:
        value: Any = self._values
        for name in key:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def _origin(self, key: Key) -> str | None:
        while key and key not in self._origins:
            key = key[:-1]
        return self._origins.get(key)


def load_config(files: PathLike | Iterable[PathLike] = (), overrides: Iterable[str] = ()) -> Config:
    """Merge YAML files and overrides, then resolve their `${references}`.

    Args:
        files: A path or a glob pattern, or several, merged left to right. One under `configs/` that matches
            no local file means the configs shipped with the package.
        overrides: `dotted.key=value` strings, which win over the files.

    Returns:
        The merged config. Its keys are checked when a part is read with `section` or `target`.

    Example:
        >>> load_config(["configs/*.yaml"], ["args.train_iters=1000"]).get("data.params.num_frames")
        9
    """
    config = Config()
    for name in [files] if isinstance(files, str | os.PathLike) else files:
        for file in find_configs(name):
            config.merge(read_file(file), str(file))
    # The overrides merge as one file would, so that a new target keeps the params typed before it.
    typed = Config()
    for values in map(read_override, overrides):
        (config if _deepspeed_file(values) else typed).merge(values, COMMAND_LINE)
    config.merge(typed.to_dict(), COMMAND_LINE)
    config._resolve_references()
    return config


def _deepspeed_file(values: Mapping[str, Any]) -> str | None:
    section = values.get("deepspeed")
    return section if isinstance(section, str) and "${" not in section else None


def _inherit(value: Any) -> Any:
    """`value`, with the keys set on each referring block merged into the block that it refers to."""
    if not isinstance(value, dict):
        return value
    block = {name: _inherit(item) for name, item in value.items()}
    inherited = block.pop(_INHERITED, None)
    if not isinstance(inherited, dict):
        return block
    Config()._merge(inherited, block, (_INHERITED,), origin="")
    return inherited


def _split(key: str) -> Key:
    return tuple(key.split("."))
