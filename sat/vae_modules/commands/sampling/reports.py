"""The JSON files that tasks end with."""

import json
from pathlib import Path
from typing import Any

from sgm.files import atomic_output

FORMAT_VERSION = 1


def write_report(path: Path, format_name: str, content: dict[str, Any]) -> None:
    with atomic_output(path) as partial, partial.open("w") as file:
        json.dump({"format": format_name, "version": FORMAT_VERSION, **content}, file, indent=2)
        file.write("\n")


def is_report(path: Path, format_name: str) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and content.get("format") == format_name
