"""The JSON files that tasks end with."""

import json
from pathlib import Path
from typing import Any

from sgm.io.files import atomic_output, matches_signature

FORMAT_VERSION = 1


def write_report(path: Path, format_name: str, content: dict[str, Any]) -> None:
    with atomic_output(path) as partial, partial.open("w", newline="\n") as file:
        json.dump({"format": format_name, "version": FORMAT_VERSION, **content}, file, indent=2)
        file.write("\n")


def is_own_report(path: Path, format_name: str = "halo-vae-") -> bool:
    """Whether `write_report` wrote this file, even if it has been cut short or emptied since."""
    return matches_signature(path, f'{{\n  "format": "{format_name}'.encode())


def read_report(path: Path, format_name: str) -> dict[str, Any] | None:
    """The file's content, if it is such a report."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) and content.get("format") == format_name else None
