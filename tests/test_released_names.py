"""Code and configs written for the last release still find every name, and can call it as they did."""

import importlib
import inspect
from inspect import Parameter
from pathlib import Path

import pytest

VARIADIC = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}
POSITIONAL = {Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD}


def read_released():
    """For each module, the path and the arguments (or None) of each of its names and their members."""
    modules, path = {}, []
    for line in Path(__file__).with_name("released_names.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            name, bracket, arguments = line.strip().removesuffix(")").partition("(")
            path = [*path[: (len(line) - len(line.lstrip())) // 2], name]
            modules.setdefault(path[0], []).append((path[1:], arguments if bracket else None))
    return modules


RELEASED = read_released()


def parse_arguments(text):
    """The names that could be passed by position, all names, and the required ones."""
    positional, names, required, keyword_only = [], [], set(), False
    for argument in filter(None, text.split(", ")):
        keyword_only |= argument.startswith("*")
        if not argument.startswith("*"):
            names.append(argument.removesuffix("="))
            positional += [] if keyword_only else names[-1:]
            required |= set() if argument.endswith("=") else {argument}
    return positional, names, required


def call_faults(function, arguments):
    positional, names, required = parse_arguments(arguments)
    now = {name: p for name, p in inspect.signature(function).parameters.items() if name != "self"}
    if [name for name, p in now.items() if p.kind in POSITIONAL][: len(positional)] != positional:
        yield f"no longer starts with the arguments {positional}"
    if lost := [name for name in names if name not in now]:
        yield f"has lost the arguments {lost}"
    if lost := [a for a in arguments.split(", ") if a.strip("*") != a != "*" and a.strip("*") not in now]:
        yield f"has lost {lost}"
    if added := {n for n, p in now.items() if p.default is p.empty and p.kind not in VARIADIC} - required:
        yield f"now requires {sorted(added)}"


def faults(module, path, arguments):
    found = module
    for name in path:
        fields = [field for cls in getattr(found, "__mro__", ()) for field in inspect.get_annotations(cls)]
        if not hasattr(found, name):
            return [] if name in fields and arguments is None else ["is gone"]
        found = getattr(found, name)
    return [] if arguments is None else list(call_faults(found, arguments))


@pytest.mark.parametrize("name", RELEASED)
def test_every_released_name_is_still_there(name):
    module = importlib.import_module(name)
    found = [
        f"{'.'.join([name, *path])} {fault}"
        for path, arguments in RELEASED[name]
        for fault in faults(module, path, arguments)
    ]
    assert not found, "\n".join(found)
