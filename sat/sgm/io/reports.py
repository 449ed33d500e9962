"""Manifests and evaluations: JSON that begins with its format's name and version."""

import json
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from sgm.io.files import PathLike, atomic_output

_HEAD_BYTES = 256


def write_report(path: PathLike, format_name: str, content: dict[str, Any], version: int = 1) -> None:
    """Write a report, whole or not at all.

    A list has an item on each line, which suits `grep`, and is many times faster to write than indented text.
    """
    with atomic_output(path) as partial, partial.open("w", newline="\n") as file:
        file.write(f'{{\n  "format": "{format_name}",\n  "version": {version}')
        for key, value in content.items():
            file.write(f",\n  {json.dumps(key)}: ")
            if isinstance(value, list) and value:
                file.writelines(
                    f"{',' if i else '['}\n    {json.dumps(item)}" for i, item in enumerate(value)
                )
                file.write("\n  ]")
            else:
                file.write(json.dumps(value))
        file.write("\n}\n")


def read_report(path: Path, format_name: str) -> dict[str, Any] | None:
    """The content of a report of that format, or None if the file is not one."""
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.get("format") == format_name:
            return content
    return None


def is_report(path: Path, format_names: Container[str]) -> bool:
    """Whether a file begins as a report of one of these formats, or a crash has left too little to tell."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES).rstrip(b"\0")
        first_entry = head.partition(b",")[0]
        start = from_json(first_entry or b"{", allow_partial=True)
    except (OSError, ValueError):
        return False
    if start == {}:
        # It may end before its first value does.
        return head == first_entry and len(head) < _HEAD_BYTES and b"}" not in head
    return isinstance(start, dict) and str(start.get("format")) in format_names
