"""A record of finished work that outlives a killed job."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgm.io.files import write_errors

_VERSION = 1


@dataclass(frozen=True)
class Journal:
    """Rows of JSON in hidden files of `folder`: one file for each writer, so that none needs a lock."""

    folder: Path
    name: str

    def append(self, row: dict[str, Any], writer: int) -> None:
        """Add a row to the file of `writer`, such as a rank."""
        path = self.folder / self._file_name(writer)
        with write_errors(path), path.open("ab") as file:
            file.write(f"\n{json.dumps(row)}".encode())  # the line break first ends a row that was cut short

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield every whole row, writer by writer."""
        for path in self._files():
            with suppress(FileNotFoundError), path.open("rb") as file:  # the job may have just ended
                for line in file:
                    with suppress(ValueError):
                        yield json.loads(line)

    def clear(self) -> None:
        """Remove all the writers' files."""
        for path in self._files():
            with write_errors(path):
                path.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(self._file_name("*")))

    def _file_name(self, writer: int | str) -> str:
        return f".{self.name}.v{_VERSION}.{writer}.jsonl"
