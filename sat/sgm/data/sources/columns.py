"""Which of a table's columns hold the path, the caption and the span."""

import re
import reprlib
from typing import NamedTuple

from sgm.data.sources.entries import CAPTION_KEYS
from sgm.errors import UserError, option

PATH_KEYS = ("path", "video", "video_path", "image_path", "file", "file_name")

_USUAL = {"path": PATH_KEYS, "caption": CAPTION_KEYS, "start": ("start",), "end": ("end",)}

# These match a heading's letters and digits, and count only in a table that has none of the usual names.
_SECONDS = "(clip|scene|segment|time|t)?(%s)(time|timestamp|timecode|t)?(seconds?|secs?|s)?"
_ALSO = {"path": "mediapath|image", "start": _SECONDS % "start|begin", "end": _SECONDS % "end|stop"}
_UNIT = (
    "(clip|scene|segment|shot|video|cut|trim|time|timestamp|timecode|tc|ts|pts|point|pos|position|at"
    "|frames?|idx|index|number|num|no|offset|(milli)?seconds?|m?secs?|ms|us|ns|minutes?|mins?){0,3}"
)
_SPAN_LIKE = re.compile(
    f"{_UNIT}(start(ing)?|begin(ning)?|end(ing)?|stop|finish|startend){_UNIT}"
    f"|{_UNIT}(from|to|until|in|out|offset|range|span|interval){_UNIT}"
    "|(first|last)frame(idx|index|number)?|timestamps?|segments?|t[01]|cut|trim"
)
_LENGTH = re.compile(f"{_UNIT}(duration|length){_UNIT}s?")
_MAX_LAYOUTS = 64  # each row of JSON has its own keys


class Places(NamedTuple):
    """The index of each role's column, or None where there is none."""

    path: int
    caption: int | None
    start: int | None
    end: int | None


class Columns:
    """Finds the columns of one table.

    Args:
        path, caption: The headings that the user has named, in place of the usual ones.

    Attributes:
        has_spans: Whether any heading so far has looked like a span's.
    """

    def __init__(self, path: str | None = None, caption: str | None = None) -> None:
        self.has_spans = False
        self._named = {role: name for role, name in (("path", path), ("caption", caption)) if name}
        self._has_captions = False
        self._found: dict[tuple[str, ...], Places] = {}

    def role_of(self, heading: str) -> str | None:
        """What a column with this heading could hold."""
        return next((role for role in _USUAL if self._candidates(role, (heading,))), None)

    def find(self, headings: tuple[str, ...]) -> Places:
        """The place of each role among `headings`. Whatever is ambiguous raises `UserError`."""
        if headings not in self._found:
            if len(self._found) == _MAX_LAYOUTS:
                self._found.clear()
            self._found[headings] = self._find(headings)
        return self._found[headings]

    def check_caption_found(self) -> None:
        """Raise if the user has named a caption column that no row has had."""
        if "caption" in self._named and not self._has_captions:
            raise UserError(
                f"There is no column {self._named['caption']!r}. Check {option('caption_column')}."
            )

    def _find(self, headings: tuple[str, ...]) -> Places:
        found = {role: self._candidates(role, headings) for role in _USUAL}
        known = {index for indices in found.values() for index in indices}
        others = [heading for index, heading in enumerate(headings) if index not in known]
        unclear = _unclear_spans(others, bool(found["start"]), bool(found["end"]))
        self.has_spans |= bool(unclear or found["start"] or found["end"])
        self._has_captions |= bool(found["caption"])

        if not found["path"]:
            raise self._no_path(headings)
        for role, indices in found.items():
            if len(indices) > 1:
                names = " and ".join(repr(headings[index]) for index in indices)
                choice = (
                    f", or choose it with {option(f'{role}_column')}" if role in ("path", "caption") else ""
                )
                raise UserError(f"The columns {names} could each be the {role}. Keep only one{choice}.")
        if unclear:
            raise UserError(
                f"The column {unclear[0]!r} looks like part of a span, but only seconds are read, under "
                "`start` and `end`. Give those two columns, or rename this one if it means something else."
            )
        caption, start, end = (next(iter(found[role]), None) for role in ("caption", "start", "end"))
        return Places(found["path"][0], caption, start, end)

    def _candidates(self, role: str, headings: tuple[str, ...]) -> list[int]:
        if name := self._named.get(role):
            exact = [index for index, heading in enumerate(headings) if heading == name]
            return exact or [index for index, each in enumerate(headings) if _key(each) == _key(name)]
        free = {index: each for index, each in enumerate(headings) if each not in self._named.values()}
        usual = [index for index, each in free.items() if _snake_case(each) in _USUAL[role]]
        if usual or role not in _ALSO:
            return usual
        return [index for index, each in free.items() if re.fullmatch(_ALSO[role], _key(each))]

    def _no_path(self, headings: tuple[str, ...]) -> UserError:
        listed = reprlib.repr(list(headings))
        if name := self._named.get("path"):
            return UserError(f"None of the columns {listed} is {name!r}. Check {option('path_column')}.")
        return UserError(
            f"None of the columns {listed} is the path. Start the table with a header, and name that column "
            f"with {option('path_column')}, or call it one of: {', '.join(PATH_KEYS)}."
        )


def _snake_case(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().casefold())


def _key(heading: str) -> str:
    """`Start Time (s)` becomes `starttimes`."""
    return re.sub(r"[\W_]+", "", heading.casefold())


def _unclear_spans(headings: list[str], has_start: bool, has_end: bool) -> list[str]:
    """The headings that may bound a clip, in a unit or a form that is not read."""
    if has_start and has_end:  # the others can only say the same
        return []
    # A length by itself is the file's. Beside one bound it may be the clip's.
    patterns = [_SPAN_LIKE, _LENGTH] if has_start or has_end else [_SPAN_LIKE]
    return [heading for heading in headings if any(each.fullmatch(_key(heading)) for each in patterns)]
