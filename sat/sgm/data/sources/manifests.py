"""Tables that name videos, with their captions and spans: CSV, TSV, JSON, JSON Lines and parquet."""

import csv
import datetime
import itertools
import json
import os
import re
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sgm.data.sources.columns import Columns, Places
from sgm.data.sources.entries import MAX_ROW, Entry, clean_caption
from sgm.data.sources.lines import Lines, at_row
from sgm.data.video.discovery import MEDIA_SUFFIXES, resolve_listed_path, suffix_of
from sgm.data.video.spans import parse_span
from sgm.errors import UserError
from sgm.io.files import as_user_error, check_readable, decode_text, open_text

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_JSON_CONTAINERS = (list, tuple)  # JSON's arrays and objects
_SPACE = re.compile(r"\s*")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")

_Row = tuple[int, Sequence[Any]]  # its number, and a value or None for each of the roles


def read_manifest(path: Path, columns: Columns) -> Iterator[Entry]:
    """Yield a manifest's rows, one at a time. No video is opened.

    Raises:
        UserError: If the table cannot be read or is ambiguous. The message names the line.
    """
    check_readable(path)
    read = _READERS[path.suffix.lower()]
    folder = str(path.parent)
    table = str(path)
    with as_user_error(f"{path} is damaged, or is not a {path.suffix} file", "Save it again."):
        for number, values in read(path, columns):
            try:
                yield _entry(table, folder, *values)
            except UserError as error:
                raise at_row(path, number, error) from None
    try:
        columns.check_caption_found()
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _entry(table: str, folder: str, name: Any, caption: Any, start: Any, end: Any) -> Entry:
    if not isinstance(name, str) or not (name := name.strip()):
        raise UserError(f"The path is {reprlib.repr(name) if name else 'empty'}. Give a file's path as text.")
    if "://" in name:
        raise UserError(f"{reprlib.repr(name)} is an address. Download the videos, and list their paths.")
    if "\n" in name or "\0" in name:
        raise UserError(f"{reprlib.repr(name)} is not a path. Look for a quotation mark that is not closed.")
    if isinstance(caption, _JSON_CONTAINERS):
        raise UserError(f"The caption is {reprlib.repr(caption)}. Give one piece of text.")
    file = resolve_listed_path(name, folder)
    if suffix_of(file) not in MEDIA_SUFFIXES and not os.path.lexists(file):  # such as a row of totals
        raise UserError(f"{reprlib.repr(name)} does not exist, and is not a video's name. Remove the row.")
    text = clean_caption(str(caption)) if caption is not None and caption == caption else ""
    return Entry(file, text, parse_span(_time(start), _time(end)), table=table)


def _time(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, datetime.time):
        return str(value)
    return value if value == value else None  # pandas writes NaN for what is missing


def _read_delimited(path: Path, columns: Columns) -> Iterator[_Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    with open_text(path) as file:
        header_number, delimiter = _find_header(Lines(file, path, MAX_ROW), path, columns)
    with open_text(path) as file:
        rows = _split_rows(Lines(file, path, MAX_ROW), header_number, delimiter, path)
        _, header = next(rows, (header_number, []))
        try:
            places = columns.find(tuple(header))
        except UserError as error:
            raise at_row(path, header_number, error) from None
        width = max(index for index, heading in enumerate(header, start=1) if heading.strip())
        for number, cells in rows:
            # Tables that were joined repeat their header.
            if cells == header or (cells[0].startswith("#") and _is_comment(cells, places, path.parent)):
                continue
            if len(cells) > width and "".join(cells[width:]).strip():
                problem = f"The row has more than the header's {width} cells."
                raise at_row(path, number, f"{problem} Put quotes round text that holds {delimiter!r}.")
            values = [None if index is None or index >= len(cells) else cells[index] for index in places]
            for index in (2, 3):
                if (time := values[index]) and "," in time and "." not in time:
                    if delimiter != ";" and _THOUSANDS.fullmatch(time.strip()):
                        raise at_row(path, number, f"The time {time} is ambiguous. Write it without a comma.")
                    values[index] = time.replace(",", ".")
            yield number, values


def _is_comment(cells: list[str], places: Places, folder: Path) -> bool:
    """Whether a row that starts with # is a remark, rather than a hashtag or a name."""
    name = cells[places.path].strip() if places.path < len(cells) else ""
    if name and os.path.lexists(resolve_listed_path(name, str(folder))):
        return False
    if name.startswith("# "):  # even if a video's name follows, as in a row that was commented out
        return True
    return not _names_a_video(cells) and (not name or places.path == 0 or cells[0].startswith("# "))


def _find_header(lines: Lines, path: Path, columns: Columns) -> tuple[int, str]:
    """The line and the delimiter that give the most known columns. A title may stand above it."""
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    best = (False, 0)
    header = (1, delimiters[0])
    for line in itertools.islice(lines, _LINES_BEFORE_HEADER):
        splits = {
            each: next(csv.reader([line], delimiter=each, skipinitialspace=True)) for each in delimiters
        }
        if best[0] and any(map(_names_a_video, splits.values())):
            break  # the rows have begun
        for delimiter, cells in splits.items():
            roles = set(map(columns.role_of, cells[:1000])) - {None}
            if (score := ("path" in roles, len(roles))) > best:
                best, header = score, (lines.number, delimiter)
        lines.start_row()
    return header


def _split_rows(lines: Lines, first: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows from line `first` on that are not empty, each with the number of its first line."""
    remaining = iter(lines)
    for _ in itertools.islice(remaining, first - 1):
        lines.start_row()
    # The lenient reader takes space after a closing quote, as pandas does. But it would also join the rows
    # after a quote that is not closed, so a strict one checks the lines, without that space.
    to_check, to_split = itertools.tee(remaining)
    padded_quote = re.compile(rf'"[^\S\n{delimiter}]+(?=[{delimiter}]|$)')
    trimmed = (padded_quote.sub('"', line) for line in to_check)
    checked = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    split = csv.reader(to_split, delimiter=delimiter, skipinitialspace=True)
    try:
        for _, cells in zip(checked, split, strict=True):
            if any(map(str.strip, cells)):
                yield lines.number, cells
            lines.start_row()
    except csv.Error as error:
        fix = 'Put quotes round a whole cell, and write a quotation mark within it as "".'
        raise at_row(
            path, lines.number, f"The row's quotation marks do not pair up ({error}). {fix}"
        ) from None


def _names_a_video(cells: list[str]) -> bool:
    return any(suffix_of(cell.strip()) in MEDIA_SUFFIXES for cell in cells)


def _read_json_lines(path: Path, columns: Columns) -> Iterator[_Row]:
    with open_text(path) as file:
        lines = Lines(file, path, MAX_ROW)
        for line in lines:
            if line.strip():
                try:
                    row = _JSON.decode(line)
                except (ValueError, RecursionError) as error:
                    problem = f"This is not JSON ({getattr(error, 'msg', error)}). Write one object a line."
                    raise at_row(path, lines.number, problem) from None
                yield _object_row(path, lines.number, row, columns)
            lines.start_row()


def _read_json(path: Path, columns: Columns) -> Iterator[_Row]:
    """A list of objects, or objects one after another, as the `datasets` library writes them."""
    text = decode_text(path.read_bytes(), path).rstrip()
    numbers = itertools.count(1)
    position = 0
    while position < len(text):
        space = _SPACE.match(text, position)
        value, position = _JSON.raw_decode(text, space.end() if space else position)
        for row in value if isinstance(value, list) else [value]:
            yield _object_row(path, next(numbers), row, columns)


def _object_row(path: Path, number: int, row: Any, columns: Columns) -> _Row:
    if not isinstance(row, tuple):
        raise at_row(
            path, number, 'This is not an object. Write one such as {"path": "a.mp4"} for each clip.'
        )
    keys, values = zip(*row, strict=True) if row else ((), ())
    try:
        return number, [None if index is None else values[index] for index in columns.find(keys)]
    except UserError as error:
        raise at_row(path, number, error) from None


def _read_parquet(path: Path, columns: Columns) -> Iterator[_Row]:
    import pyarrow.parquet  # 50 MiB that the other formats can do without

    with path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file)
        schema = table.schema_arrow
        try:
            names = [None if i is None else schema.names[i] for i in columns.find(tuple(schema.names))]
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        wanted = list(dict.fromkeys(filter(None, names)))
        numbers = itertools.count(1)
        for name in wanted:  # before any is read: it may hold whole videos
            if (kind := schema.field(name).type).num_fields or "binary" in str(kind):
                raise UserError(f"{path}: The column {name!r} holds {kind}. It must hold text or numbers.")
        for batch in table.iter_batches(1024, columns=wanted, use_threads=False):
            cells = [batch[name].to_pylist() if name else [None] * len(batch) for name in names]
            for values, number in zip(zip(*cells, strict=True), numbers, strict=False):
                if any(value not in (None, "") for value in values):
                    yield number, values


_JSON = json.JSONDecoder(object_pairs_hook=tuple)  # pairs, so that a key given twice shows
_READERS = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
}
MANIFEST_SUFFIXES = frozenset(_READERS)
