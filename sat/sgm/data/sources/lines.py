"""Reading the lines of a list or a table, without ever holding one that is endless."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from sgm.errors import UserError


class Lines:
    """A text file's lines. It raises once those since `start_row` hold more than `limit` characters.

    Attributes:
        number: That of the row's first line.
    """

    def __init__(self, file: TextIO, path: Path, limit: int) -> None:
        self._file = file
        self._path = path
        self._limit = limit
        self._read = 0
        self.start_row()

    def start_row(self) -> None:
        """Count the next line as the first of a row."""
        self.number = self._read + 1
        self._room = self._limit

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(self._room + 2):
            self._read += 1
            self._room -= len(line)
            line_end = 1 if line.endswith("\n") else 0  # which does not count
            if self._room + line_end < 0:
                problem = f"The row is above the limit of {self._limit:,} characters. Shorten it."
                raise at_row(self._path, self.number, problem)
            try:
                line.isascii() or line.encode()
            except UnicodeError:
                problem = "This is not UTF-8 text. Save the file as UTF-8."
                raise at_row(self._path, self._read, problem) from None
            yield line


def at_row(path: Path, number: int, problem: object) -> UserError:
    """An error that names a line, or a row in a format whose rows are not lines."""
    unit = "row" if path.suffix.lower() in (".parquet", ".json") else "line"
    return UserError(f"{path}, {unit} {number}: {problem}")
