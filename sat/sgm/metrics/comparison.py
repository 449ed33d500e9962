"""One table of several models, as text, Markdown, CSV or JSON."""

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from sgm.data.latents.names import private_name
from sgm.data.video.writer import VideoWriter
from sgm.io.files import PathLike, atomic_output
from sgm.io.privacy import short_names
from sgm.io.reports import write_report
from sgm.metrics.differences import PairedDifference, paired_difference
from sgm.metrics.latent_measures import LATENT_METRICS
from sgm.metrics.latent_plots import plot_latents, plot_path
from sgm.metrics.reconstruction import MAX_PSNR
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
    sign: str = ""  # "+" shows it on positive values too

    def cell(self, row: int) -> str:
        value = self.values[row]
        interval = self.intervals[row] if self.intervals else None
        if value is None:
            return "-"
        text = f"{value:{self.sign}.{self.places}f}"
        return text if interval is None else f"{text} ± {interval:.{self.places}f}"


class Comparison:
    """Evaluations side by side. Every row is over the same clips: those that all rows could score.

    Args:
        rows: Each model's or codec's name, and its evaluation. An absolute path is shown without its folders.
        perceptual: The heading of the perceptual distance, such as "LPIPS".

    Attributes:
        rows: The evaluations, restricted to those clips.
        differences: Each row after the first, minus the first, clip by clip.

    Example:
        >>> from sgm.metrics import evaluate_reconstructions, evaluate_videos
        >>> rows = {"ours": evaluate_videos(vae, "clips"), "copy": evaluate_reconstructions("clips", "clips")}
        >>> written = Comparison(rows).save("table.md")
        >>> print(Comparison(rows).table())
        Model  Clips           PSNR ...
        ours       2 ...
        copy       2  100.00 ± 0.00 ...
        <BLANKLINE>
        Difference from ours  Clips ...
    """

    def __init__(self, rows: Mapping[str, Evaluation], perceptual: str = "Perceptual") -> None:
        common = set.intersection(*(set(row.done) for row in rows.values()))
        self.rows = {name: row.restricted_to(common, "failed in another row") for name, row in rows.items()}
        self._perceptual = perceptual
        self._shown = dict(zip(short_names(list(rows)), self.rows.values(), strict=True))
        (_, first), *others = self.rows.items()
        self.differences = {name: paired_difference(row, first) for name, row in others}

    @property
    def left_out(self) -> dict[str, str]:
        """The name of each clip that is not in the table, and why."""
        reasons = {file: why for row in self.rows.values() for file, why in row.left_out.items()}
        for name, row in self._shown.items():
            reasons |= dict.fromkeys(row.failed, f"failed for {name}")
        return {private_name(file): why for file, why in reasons.items()}

    def table(self) -> str:
        """The means and the differences as aligned text, each with half the width of its 95% interval."""
        names = list(self._shown)
        parts = [align(_cells("Model", names, self._columns()))]
        if self.differences:
            parts += [align(self._difference_cells(names)), " ".join(self._difference_notes(names))]
        return "\n\n".join(parts)

    def save(
        self, path: PathLike, *, strips: bool = False, plots: bool = False, **details: Any
    ) -> list[Path]:
        """Write Markdown to a .md file, CSV to a .csv file, and otherwise JSON. Call it on one rank.

        Args:
            strips: Whether to `save_strips` too. Markdown then shows them.
            plots: Likewise for a PNG that plots the rows' `latent_measures`, if they have any.
            details: Further entries for the JSON, such as the options.

        Returns:
            The table's path, and those of any pictures.
        """
        measured = {
            name: each for name, row in self._shown.items() if plots and (each := row.latent_measures)
        }
        plot = plot_path(path) if measured else None
        suffix = Path(path).suffix.lower()
        if suffix in (".md", ".markdown"):
            pictures = f"\n![The latents' measures]({quote(os.fsencode(plot.name))})\n" if plot else ""
            pictures += self._markdown_strips(path) if strips else ""
            _write_text(path, self._markdown() + pictures)
        elif suffix == ".csv":
            _write_text(path, self._csv())
        else:
            self._save_json(path, details)
        if plot:
            plot_latents(measured, plot)
        return [Path(path), *(self.save_strips(path) if strips else ()), *([plot] if plot else ())]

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
        columns = [_Column("clips", "Clips", 0, [len(row.done) for row in rows]), *self._metric_columns(rows)]
        for name in dict.fromkeys(name for row in rows for name in row.distances):
            columns.append(_Column(name, name, 2, [row.distances.get(name) for row in rows]))
        latents = [measures.scores if (measures := row.latent_measures) else {} for row in rows]
        for key, (heading, places) in LATENT_METRICS.items():
            columns.append(_Column(key, heading, places, [each.get(key) for each in latents]))
        columns += [
            _Column("compression", "Compression", 1, [row.compression for row in rows]),
            _Column("bits_per_pixel", "Bits/pixel", 3, [row.bits_per_pixel for row in rows]),
            _Column("frames_per_second", "Frames/s", 1, [row.frames_per_second for row in rows]),
        ]
        return [column for column in columns if any(value is not None for value in column.values)]

    def _metric_columns(self, rows: Sequence[Evaluation | PairedDifference]) -> list[_Column]:
        means = [row.mean for row in rows]
        intervals = [row.intervals for row in rows]
        columns = []
        for key, (heading, places) in METRICS.items():
            heading = self._perceptual if key == "perceptual" else heading
            values = [each.get(key) for each in means]
            widths = [each.get(key) for each in intervals]
            if any(value is not None for value in values):
                columns.append(_Column(key, heading, places, values, widths))
        return columns

    def _difference_cells(self, names: list[str]) -> list[list[str]]:
        rows = list(self.differences.values())
        columns = [_Column("clips", "Clips", 0, [row.count for row in rows])]
        columns += [column._replace(sign="+") for column in self._metric_columns(rows)]
        return _cells(f"Difference from {names[0]}", names[1:], columns)

    def _difference_notes(self, names: list[str]) -> list[str]:
        rows = list(self.differences.values())
        if rows[0].count < 2:
            notes = ["An interval needs two clips."]
        else:
            notes = ["Differences are taken clip by clip, with the paired t-test's 95% confidence intervals."]
        for name, row in zip(names[1:], rows, strict=True):
            if row.exact:
                notes.append(
                    f"In {row.exact} of {row.count} clips either {name} or {names[0]} is exact, and its "
                    f"infinite PSNR counts as {MAX_PSNR:.0f} dB."
                )
        return notes

    def _markdown(self) -> str:
        names = [_escape(name) for name in self._shown]
        lines = _markdown_table(_cells("Model", names, self._columns()))
        lines += ["", "Means over the clips, with 95% confidence intervals."]
        if self.differences:
            lines += ["", *_markdown_table(self._difference_cells(names)), "", *self._difference_notes(names)]
        if left_out := self.left_out:
            lines += ["", f"Left out ({len(left_out)}):", ""]
            lines += [f"- Clip {_escape(name)}: {_escape(reason)}" for name, reason in left_out.items()]
        return "\n".join(lines) + "\n"

    def _markdown_strips(self, table: PathLike) -> str:
        pictures = []
        for path, (name, row) in zip(strip_paths(table, list(self.rows)), self._shown.items(), strict=True):
            if row.strip:
                caption = _escape(f"Frames of {row.strip.source} by {name}")
                pictures.append(f"{caption}:\n\n![{caption}]({quote(os.fsencode(path.name))})\n")
        legend = "Each picture has the input, above its reconstruction, above a map of the error."
        return "\n".join([f"\n{legend}\n", *pictures]) if pictures else ""

    def _save_json(self, path: PathLike, details: dict[str, Any]) -> None:
        (first_name, first), *others = self._shown.items()
        if not others:
            first.save(path, model=first_name, **details)
            return
        rows = [{"model": name, **row.to_dict()} for name, row in self._shown.items()]
        differences = [
            {"model": name, "baseline": first_name, **asdict(difference)}
            for (name, _), difference in zip(others, self.differences.values(), strict=True)
        ]
        write_report(path, COMPARISON_FORMAT, details | {"rows": rows, "differences": differences})

    def _csv(self) -> str:
        columns: dict[str, Sequence[object]] = {"model": [_as_text_cell(name) for name in self._shown]}
        for column in self._columns():
            columns[column.key] = column.values
            if column.intervals:
                columns[f"{column.key}_ci95"] = column.intervals
        for column in self._metric_columns(list(self.differences.values())):
            columns[f"{column.key}_diff"] = [None, *column.values]
            columns[f"{column.key}_diff_ci95"] = [None, *(column.intervals or ())]
        text = io.StringIO()
        csv.writer(text).writerows([list(columns), *zip(*columns.values(), strict=True)])
        return text.getvalue()


def strip_paths(table: PathLike, names: Sequence[str]) -> list[Path]:
    """Where the strips of rows with these names go: `scores.md` gets `scores.1-name.png` and so on."""
    path = Path(table)
    words = (re.sub(r"[^\w.]+", "-", name, flags=re.ASCII)[-40:].strip("-.") for name in short_names(names))
    return [path.with_name(f"{path.stem[:100]}.{row}-{word}.png") for row, word in enumerate(words, start=1)]


def _cells(corner: str, names: list[str], columns: list[_Column]) -> list[list[str]]:
    rows = [[name, *(column.cell(row) for column in columns)] for row, name in enumerate(names)]
    return [[corner, *(column.heading for column in columns)], *rows]


def _markdown_table(cells: list[list[str]]) -> list[str]:
    header, *rows = cells
    rule = [":--", *["--:"] * (len(header) - 1)]
    return [f"| {line} |" for line in align([header, rule, *rows], " | ").split("\n")]


def _write_text(path: PathLike, text: str) -> None:
    with atomic_output(path) as partial:
        partial.write_bytes(text.encode(errors="backslashreplace"))


def _as_text_cell(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(_FORMULA_START) else name


def _escape(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.splitlines()))
