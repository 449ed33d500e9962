"""Find and read YAML files and overrides, within limits of size and depth.

Aliases and `${references}` can make a small file expand without bound, so both are measured before they are
expanded. OmegaConf limits aliases only within its own YAML loader, which reads `010` as 8 and `1:30` as 90.
"""

import glob
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from sgm.config.schema import ConfigError, Key, dotted
from sgm.errors import UserError
from sgm.io.files import PathLike, decode_text

MAX_BYTES = 2**20
MAX_NESTING = 32
MAX_VALUES = 20_000

# The folders that may hold the shipped `configs/`: the installed package, and a checkout's root.
_SHIPPED_ROOTS = (Path(__file__).parents[2] / "vae_modules", Path(__file__).parents[3])

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)$")
_FLOAT = re.compile(
    r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.(inf|Inf|INF))$"
)
# `${a.b}`, `${..a[0]}` or `${oc.select:a,default}`: the leading dots, and the path.
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.select:\s*)?(\.*)([\w\[][\w.\[\]-]*)\s*[,}]")
_CHARACTERS_PER_VALUE = MAX_BYTES // MAX_VALUES  # so that long text counts towards the limit too


class _Loader(yaml.SafeLoader):
    """Reads numbers as they look, and refuses a key given twice.

    In PyYAML's YAML 1.1, `1e-4` is text, `010` is 8, `1:30` is 90 and `2024-05-01` is a date.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [entry for entry in entries if entry[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _problem(f"the key {key.value} is given twice; keep one", key.start_mark)
                seen.add(key.value)
        return node


_Loader.add_implicit_resolver(f"{_TAG}int", _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))


def find_configs(name: PathLike) -> list[Path]:
    """The files that a path or a glob pattern stands for, sorted.

    A name under `configs/` that matches no local file is looked up among the shipped configs. One that
    matches nothing at all is returned as it is, so that reading it reports the cause.
    """
    is_shipped_name = Path(name).parts[:1] == ("configs",)
    for root in (Path(), *(_SHIPPED_ROOTS if is_shipped_name else ())):
        if os.path.exists(root / name):  # noqa: PTH110 (Path.exists raises on a name that is too long)
            return [root / name]
        if matches := glob.glob(str(name), root_dir=root):  # noqa: PTH207 (Path.glob refuses absolute ones)
            return [root / match for match in sorted(matches)]
    return [Path(name)]


def read_text(path: PathLike) -> str:
    """The text of a config file, which may have at most `MAX_BYTES`."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a config. Check the path.")
    return decode_text(data, path)


def read_file(path: PathLike) -> dict[str, Any]:
    """The sections of a YAML file, as nested dicts. An empty file has none."""
    document = _parse(read_text(path), str(path))
    if not isinstance(document, dict | None):
        raise UserError(f"{path} is not a config. It should hold sections, such as `args:` and `model:`.")
    return document or {}


def read_override(override: str) -> dict[str, Any]:
    """An override as nested dicts: `a.b=1` gives `{"a": {"b": 1}}`."""
    key, equals, text = override.partition("=")
    names = key.split(".")
    if not equals or not all(names) or len(names) > MAX_NESTING:
        raise UserError(f"Cannot read the override {override}. Write it as section.key=value.")
    value: Any = text
    # Plain text is not parsed as YAML, since a file name may contain `#` or `: `.
    is_plain_text = _Loader("").resolve(yaml.ScalarNode, text, (True, False)) == f"{_TAG}str"
    if not is_plain_text or text.startswith(("[", "{", '"', "'")):
        value = _parse(text, f"The override {override}")
    for name in reversed(names):
        value = {name: value}
    return value


def _parse(text: str, source: str) -> Any:
    try:
        _check_limits(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in cause:
            cause = "YAML does not allow a tab here; use spaces"
        elif "\N{NO-BREAK SPACE}" in text:
            cause += (
                "; the text has no-break spaces, as if pasted from a web page, so retype them as plain ones"
            )
        elif text.lstrip().startswith("```"):
            cause = "``` is Markdown; remove the fence"
        raise UserError(f"{source}{place}: {cause}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source} is not valid YAML: {str(error).splitlines()[0]}.") from error


def _check_limits(text: str) -> None:
    """Measure the document as it would be with its aliases expanded, without building it."""
    total = 0
    anchors: dict[str, tuple[int, int]] = {}  # name -> (values, depth)
    open_collections: list[tuple[str | None, int]] = []  # (anchor, total before it)
    deepest_child = [0]
    for event in yaml.parse(text, _Loader):
        anchor = None
        values = 0
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            deepest_child.append(0)
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            values = total - before
            depth = deepest_child.pop() + 1
        elif isinstance(event, yaml.ScalarEvent):
            anchor = event.anchor
            values = 1
            total += 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _problem(f"*{event.anchor} names no anchor that ends above it", event.start_mark)
            values, depth = anchors[event.anchor]
            total += values
        if anchor:
            anchors[anchor] = values, depth
        deepest_child[-1] = max(deepest_child[-1], depth)

        if len(open_collections) + depth > MAX_NESTING:
            raise _problem(f"nested deeper than the limit of {MAX_NESTING} levels", event.start_mark)
        if total > MAX_VALUES:
            raise _problem(
                f"over the limit of {MAX_VALUES:,} keys and values, aliases expanded; "
                "put long lists of videos in a list file",
                event.start_mark,
            )


def _problem(text: str, mark: Any) -> Exception:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def check_references(config: dict[str, Any]) -> None:
    """Raise a `ConfigError` if the `${references}` form a circle, or add more values than a file may hold."""
    if key := next(islice(_copies(config, config, (), ()), MAX_VALUES, None), None):
        raise ConfigError(
            f"The references in {dotted(key)} expand past the limit of {MAX_VALUES:,} values. Nest fewer.",
            key,
        )


def _copies(config: dict[str, Any], value: Any, key: Key, followed: tuple[Key, ...]) -> Iterator[Key]:
    """Yield once for each value that references would copy into `value`: the outermost reference's key.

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
