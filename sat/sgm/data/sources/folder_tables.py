"""The `metadata` tables that Hugging Face's data sets, and many trainers', keep among their videos."""

import os
from collections.abc import Callable
from pathlib import Path

from sgm.data.sources.columns import Columns
from sgm.data.sources.entries import Entry
from sgm.data.sources.manifests import read_manifest
from sgm.data.video.spans import WHOLE
from sgm.errors import UserError

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_WAY_OUT = "If this table does not describe the videos in its folder, rename it."


class FolderTables:
    """Finds each file's rows in the tables of the folders between `root` and that file.

    Args:
        new_columns: Makes the `Columns` for a table.
        captions: Whether captions are wanted. If not, only a table with spans has to be readable.
    """

    def __init__(self, root: Path, new_columns: Callable[[], Columns], captions: bool) -> None:
        self._root = root
        self._new_columns = new_columns
        self._captions = captions
        self._searched: set[str] = set()
        self._rows: dict[str, list[Entry]] = {}
        self._captioned_folders: set[str] = set()
        self._unmatched: dict[str | None, str] = {}  # a path from each table that has yet to name a file

    def rows_of(self, file: str) -> list[Entry]:
        """The rows that name `file`."""
        self._search(file.rpartition(os.sep)[0] if file != str(self._root) else file)
        rows = self._rows.get(_key(file), []) if self._rows else []
        for row in rows:
            self._unmatched.pop(row.table, None)
        return [row._replace(file=file) for row in rows]

    def has_captions_in(self, folder: str) -> bool:
        """Whether a row gives a caption to a file directly in `folder`."""
        self._search(folder)
        return bool(self._captioned_folders) and _key(folder) in self._captioned_folders

    def check_used(self) -> None:
        """Refuse a table whose captions or spans went to no file. One may well list more than is here."""
        for table, file in self._unmatched.items():
            raise UserError(
                f"{table} names none of the videos in {self._root}, but such as {file}. "
                f"Make its paths relative to its folder. {_WAY_OUT}"
            )

    def _search(self, folder: str) -> None:
        if folder in self._searched:
            return
        self._searched.add(folder)
        if (path := Path(folder)) != self._root:
            self._search(str(path.parent))
        elif not folder:  # the working directory, which is searched as "."
            return self._search(str(path))
        for name in _NAMES:
            if os.path.lexists(path / name):
                self._read(path / name)

    def _read(self, table: Path) -> None:
        columns = self._new_columns()
        try:
            rows = list(read_manifest(table, columns))
        except UserError as error:
            if self._captions or columns.has_spans:
                raise UserError(f"{error} {_WAY_OUT}") from None
            return
        for row in rows:
            self._rows.setdefault(key := _key(row.file), []).append(row)
            if row.caption:
                self._captioned_folders.add(key.rpartition(os.sep)[0])
            if row.span != WHOLE or (row.caption and self._captions):
                self._unmatched.setdefault(row.table, row.file)


def _key(file: str) -> str:
    return os.path.normcase(os.path.abspath(file))  # noqa: PTH100
