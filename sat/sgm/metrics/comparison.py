"""One table of several models, as text, Markdown, CSV or JSON."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sgm.data.latents.names import private_name
from sgm.data.video.writer import VideoWriter
from sgm.io.files import PathLike, atomic_output
from sgm.io.privacy import short_names
from sgm.io.reports import write_report
from sgm.metrics.scores import METRICS, Evaluation, align

COMPARISON_FORMAT = "halo-vae-comparison"

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_~\[\]<>|&$]")
_FORMULA_START = ("=", "+", "-", "@")


class _Column(NamedTuple):
    key: str  # in CSV
    heading: str
    places: int
    values: list[float | None]  # of each row
    intervals: list[float | None] | None = None


class Comparison:
    """Evaluations side by side. Every row is over the same clips: those that all rows could score.

    Args:
        rows: Each model's or codec's name, and its evaluation. An absolute path is shown without its folders.
        perceptual: The heading of the perceptual distance, such as "LPIPS".

    Attributes:
        rows: The evaluations, restricted to those clips.

    Example:
        >>> from sgm.metrics import evaluate_reconstructions, evaluate_videos
        >>> rows = {"ours": evaluate_videos(vae, "clips"), "copy": evaluate_reconstructions("clips", "clips")}
        >>> Comparison(rows).save("table.md")
        >>> print(Comparison(rows).table())
        Model  Clips           PSNR ...
        ours       2 ...
        copy       2  100.00 ± 0.00 ...
    """

    def __init__(self, rows: Mapping[str, Evaluation], perceptual: str = "Perceptual") -> None:
        common = set.intersection(*(set(row.done) for row in rows.values()))
        self.rows = {name: row.restricted_to(common, "failed in another row") for name, row in rows.items()}
        self._perceptual = perceptual
        self._shown = dict(zip(short_names(list(rows)), self.rows.values(), strict=True))

    @property
    def left_out(self) -> dict[str, str]:
        """The name of each clip that is not in the table, and why."""
        reasons = {file: why for row in self.rows.values() for file, why in row.left_out.items()}
        for name, row in self._shown.items():
            reasons |= dict.fromkeys(row.failed, f"failed for {name}")
        return {private_name(file): why for file, why in reasons.items()}

    def table(self) -> str:
        """The table as aligned text. A mean is followed by half the width of its 95% interval."""
        return align(self._cells(list(self._shown)))

    def save(self, path: PathLike, **details: Any) -> None:
        """Write Markdown to a .md file, CSV to a .csv file, and otherwise JSON. Call it on one rank.

        Args:
            details: Further entries for the JSON, such as the options.
        """
        render = {".md": self._markdown, ".markdown": self._markdown, ".csv": self._csv}.get(
            Path(path).suffix.lower()
        )
        if render:
            with atomic_output(path) as partial:
                partial.write_bytes(render().encode(errors="backslashreplace"))
        elif len(self.rows) == 1:
            ((name, row),) = self._shown.items()
            row.save(path, model=name, **details)
        else:
            rows = [{"model": name, **row.to_dict()} for name, row in self._shown.items()]
            write_report(path, COMPARISON_FORMAT, details | {"rows": rows})

    def save_strips(self, table: PathLike) -> list[Path]:
        """Write each row's strip of frames beside the file `table`, and return their paths."""
        strips = dict(zip(strip_paths(table, list(self.rows)), self.rows.values(), strict=True))
        for path, row in strips.items():
            if row.strip:
                with VideoWriter(path, fps=1, literal_name=True) as writer:  # the table's name may hold a %d
                    writer.write(row.strip.picture())
        return [path for path, row in strips.items() if row.strip]

    def _columns(self) -> list[_Column]:
        """Those in which some row has a value."""
        rows = list(self.rows.values())
        means = [row.mean for row in rows]
        intervals = [row.intervals for row in rows]
        columns = [_Column("clips", "Clips", 0, [len(row.done) for row in rows])]
        for key, (heading, places) in METRICS.items():
            heading = self._perceptual if key == "perceptual" else heading
            values = [each.get(key) for each in means]
            widths = [each.get(key) for each in intervals]
            columns.append(_Column(key, heading, places, values, widths))
        for name in dict.fromkeys(name for row in rows for name in row.distances):
            columns.append(_Column(name, name, 2, [row.distances.get(name) for row in rows]))
        columns += [
            _Column("compression", "Compression", 1, [row.compression for row in rows]),
            _Column("bits_per_pixel", "Bits/pixel", 3, [row.bits_per_pixel for row in rows]),
            _Column("frames_per_second", "Frames/s", 1, [row.frames_per_second for row in rows]),
        ]
        return [column for column in columns if any(value is not None for value in column.values)]

    def _cells(self, names: list[str]) -> list[list[str]]:
        def cell(column: _Column, row: int) -> str:
            figures = column.values[row], column.intervals[row] if column.intervals else None
            return " ± ".join(f"{each:.{column.places}f}" for each in figures if each is not None) or "-"

        columns = self._columns()
        rows = [[name, *(cell(column, row) for column in columns)] for row, name in enumerate(names)]
        return [["Model", *(column.heading for column in columns)], *rows]

    def _markdown(self) -> str:
        header, *rows = self._cells([_escape(name) for name in self._shown])
        rule = [":--", *["--:"] * (len(header) - 1)]
        lines = [f"| {line} |" for line in align([header, rule, *rows], " | ").split("\n")]
        lines += ["", "Means over the clips, with 95% confidence intervals."]
        if left_out := self.left_out:
            lines += ["", f"Left out ({len(left_out)}):", ""]
            lines += [f"- Clip {_escape(name)}: {_escape(reason)}" for name, reason in left_out.items()]
        return "\n".join(lines) + "\n"

    def _csv(self) -> str:
        columns: dict[str, Sequence[object]] = {"model": [_as_text_cell(name) for name in self._shown]}
        for column in self._columns():
            columns[column.key] = column.values
            if column.intervals:
                columns[f"{column.key}_ci95"] = column.intervals
        text = io.StringIO()
        csv.writer(text).writerows([list(columns), *zip(*columns.values(), strict=True)])
        return text.getvalue()


def strip_paths(table: PathLike, names: Sequence[str]) -> list[Path]:
    """Where the strips of rows with these names go: `scores.md` gets `scores.1-name.png` and so on."""
    path = Path(table)
    words = (re.sub(r"[^\w.]+", "-", name, flags=re.ASCII)[-40:].strip("-.") for name in short_names(names))
    return [path.with_name(f"{path.stem[:100]}.{row}-{word}.png") for row, word in enumerate(words, start=1)]


def _as_text_cell(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(_FORMULA_START) else name


def _escape(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.splitlines()))
