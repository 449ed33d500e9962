"""Tables that name videos, with their captions and spans: CSV, TSV, JSON Lines and parquet."""

import csv
import datetime
import itertools
import json
import os
import re
import reprlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from sgm.data.entries import CAPTION_KEYS, MAX_ROW, Entry, clean_caption
from sgm.data.video.discovery import MEDIA_SUFFIXES, locate, suffix_of
from sgm.data.video.spans import parse_span
from sgm.errors import UserError
from sgm.io.files import as_user_error, check_input, open_text

PATH_KEYS = ("path", "video", "video_path", "image_path", "file", "file_name")

_ROLES = {"path": PATH_KEYS, "caption": CAPTION_KEYS, "start": ("start",), "end": ("end",)}
_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_NESTED = (list, tuple)  # JSON's arrays and objects
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")

_Row = tuple[int, Sequence[Any]]  # its number, and a value or None for each of the roles


def read_manifest(path: Path) -> Iterator[Entry]:
    """Yield a manifest's rows, one at a time. No video is opened.

    Raises:
        UserError: If the table cannot be read or is ambiguous. The message names the line.
    """
    check_input(path)
    read, folder = _READERS[path.suffix.lower()], str(path.parent)
    with as_user_error(f"{path} is damaged, or is not a {path.suffix} file", "Save it again."):
        for number, values in read(path):
            try:
                yield _entry(folder, *values)
            except UserError as error:
                raise _at(path, number, error) from None


def _entry(folder: str, name: Any, caption: Any, start: Any, end: Any) -> Entry:
    if not isinstance(name, str) or not (name := name.strip()):
        raise UserError(f"The path is {reprlib.repr(name) if name else 'empty'}. Give a file's path as text.")
    if "://" in name:
        raise UserError(f"{reprlib.repr(name)} is an address. Download the videos, and list their paths.")
    if "\n" in name or "\0" in name:
        raise UserError(f"{reprlib.repr(name)} is not a path. Look for a quotation mark that is not closed.")
    if isinstance(caption, _NESTED):
        raise UserError(f"The caption is {reprlib.repr(caption)}. Give one piece of text.")
    file = locate(name, folder)
    if suffix_of(file) not in MEDIA_SUFFIXES and not os.path.lexists(file):  # such as a row of totals
        raise UserError(f"{reprlib.repr(name)} does not exist, and is not a video's name. Remove the row.")
    text = clean_caption(str(caption)) if caption is not None and caption == caption else ""
    return Entry(file, text, parse_span(_time(start), _time(end)))


def _time(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, datetime.time):
        return str(value)
    return value if value == value else None  # pandas writes NaN for what is missing


def _at(path: Path, number: int, problem: object) -> UserError:
    return UserError(f"{path}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {number}: {problem}")


def _role_of(heading: str) -> str | None:
    key = re.sub(r"[\s-]+", "_", heading.strip().casefold())
    return next((role for role, keys in _ROLES.items() if key in keys), None)


@lru_cache(maxsize=64)  # each row of JSON Lines has its own keys
def _find_columns(headings: tuple[str, ...]) -> tuple[int | None, ...]:
    """The column of each role, or None where there is none."""
    roles, columns = list(map(_role_of, headings)), []
    for role in _ROLES:
        found = [index for index, each in enumerate(roles) if each == role]
        if len(found) > 1:
            names = " and ".join(repr(headings[index]) for index in found)
            raise UserError(f"The columns {names} could each be the {role}. Rename or remove all but one.")
        columns.append(found[0] if found else None)
    if columns[0] is None:
        raise UserError(
            f"None of the columns {reprlib.repr(list(headings))} is the path. Start the table with a header, "
            f"and name that column one of: {', '.join(PATH_KEYS)}."
        )
    return tuple(columns)


class _Lines:
    """A text file's lines. It raises once those since `start_row` hold more than `MAX_ROW` characters."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._read = 0
        self.start_row()

    def start_row(self) -> None:
        self.number, self._room = self._read + 1, MAX_ROW

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(self._room + 2):
            self._read += 1
            self._room -= len(line)
            if self._room < -line.endswith("\n"):
                problem = f"The row is above the limit of {MAX_ROW:,} characters. Shorten it."
                raise _at(self._path, self.number, problem)
            try:
                line.isascii() or line.encode()
            except UnicodeError:
                raise _at(self._path, self._read, "This is not UTF-8 text. Save the file as UTF-8.") from None
            yield line


def _read_delimited(path: Path) -> Iterator[_Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    with open_text(path) as file:
        header_number, delimiter = _find_header(_Lines(file, path), path)
    with open_text(path) as file:
        rows = _split_rows(_Lines(file, path), header_number, delimiter, path)
        _, header = next(rows, (header_number, []))
        try:
            columns = _find_columns(tuple(header))
        except UserError as error:
            raise _at(path, header_number, error) from None
        width = max(index for index, heading in enumerate(header, start=1) if heading.strip())
        for number, cells in rows:
            # Tables that were joined repeat their header.
            if cells == header or (cells[0].startswith("#") and not _names_a_video(cells)):
                continue
            if len(cells) > width and "".join(cells[width:]).strip():
                problem = f"The row has more than the header's {width} cells."
                raise _at(path, number, f"{problem} Put quotes round text that holds {delimiter!r}.")
            values = [None if index is None or index >= len(cells) else cells[index] for index in columns]
            for index in (2, 3):
                if (time := values[index]) and "," in time and "." not in time:
                    if delimiter != ";" and _THOUSANDS.fullmatch(time.strip()):
                        raise _at(path, number, f"The time {time} is ambiguous. Write it without a comma.")
                    values[index] = time.replace(",", ".")
            yield number, values


def _find_header(lines: _Lines, path: Path) -> tuple[int, str]:
    """The line and the delimiter that give the most known columns. A title may stand above it."""
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    best, header = (False, 0), (1, delimiters[0])
    for line in itertools.islice(lines, _LINES_BEFORE_HEADER):
        splits = {
            each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in delimiters
        }
        if best[0] and any(map(_names_a_video, splits.values())):
            break  # the rows have begun
        for delimiter, cells in splits.items():
            roles = set(map(_role_of, cells[:1000])) - {None}
            if (score := ("path" in roles, len(roles))) > best:
                best, header = score, (lines.number, delimiter)
        lines.start_row()
    return header


def _split_rows(lines: _Lines, first: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows from line `first` on that are not empty, each with the number of its first line."""
    remaining = iter(lines)
    for _ in itertools.islice(remaining, first - 1):
        lines.start_row()
    try:
        for cells in csv.reader(remaining, delimiter=delimiter, skipinitialspace=True, strict=True):
            if any(map(str.strip, cells)):
                yield lines.number, cells
            lines.start_row()
    except csv.Error as error:
        fix = 'Put quotes round a whole cell, and write a quotation mark within it as "".'
        raise _at(path, lines.number, f"The row's quotation marks do not pair up ({error}). {fix}") from None


def _names_a_video(cells: list[str]) -> bool:
    return any(suffix_of(cell.strip()) in MEDIA_SUFFIXES for cell in cells)


def _read_json_lines(path: Path) -> Iterator[_Row]:
    with open_text(path) as file:
        lines = _Lines(file, path)
        for line in lines:
            if line.strip():
                try:
                    yield lines.number, _parse_object(line)
                except UserError as error:
                    raise _at(path, lines.number, error) from None
            lines.start_row()


def _parse_object(line: str) -> list[Any]:
    try:
        row = _JSON.decode(line)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"This is not JSON ({getattr(error, 'msg', error)}). Write one object a line."
        ) from None
    if not isinstance(row, tuple):
        raise UserError('This is not an object. Write one such as {"path": "a.mp4"} on each line.')
    keys, values = zip(*row, strict=True) if row else ((), ())
    return [None if index is None else values[index] for index in _find_columns(keys)]


def _read_parquet(path: Path) -> Iterator[_Row]:
    import pyarrow.parquet  # 50 MiB that the other formats can do without

    with path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file)
        schema = table.schema_arrow
        try:
            names = [None if i is None else schema.names[i] for i in _find_columns(tuple(schema.names))]
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        wanted, numbers = list(filter(None, names)), itertools.count(1)
        for name in wanted:  # before any is read: it may hold whole videos
            if (kind := schema.field(name).type).num_fields or "binary" in str(kind):
                raise UserError(f"{path}: The column {name!r} holds {kind}. It must hold text or numbers.")
        for batch in table.iter_batches(1024, columns=wanted, use_threads=False):
            columns = [batch[name].to_pylist() if name else [None] * len(batch) for name in names]
            for values, number in zip(zip(*columns, strict=True), numbers, strict=False):
                if any(value not in (None, "") for value in values):
                    yield number, values


_JSON = json.JSONDecoder(object_pairs_hook=tuple)  # pairs, so that a key given twice shows
_READERS = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
}
MANIFEST_SUFFIXES = frozenset(_READERS)
