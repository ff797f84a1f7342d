"""Picks the samples out of a CSV file's rows, and reads their cells as numbers."""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec
from pscluster.worker.data.formats.csv.columns import Columns
from pscluster.worker.data.formats.csv.header import (
    filled,
    header_names,
    header_or_sample,
    looks_like_comment,
)
from pscluster.worker.data.formats.csv.layout import CsvLayout
from pscluster.worker.data.formats.csv.numbers import is_number, parse_number
from pscluster.worker.data.formats.csv.text import CsvText, Run
from pscluster.worker.data.samples.classes import MISSING

# Longer runs are slower, since the garbage collector then looks at their rows again and again.
_RUN_ROWS = 512
_RUN_CELLS = 1 << 16


def cells_of(rows: list[list[str]], columns: Sequence[int]) -> list[str]:
    """Returns the cells of those columns, row after row."""
    picked = map(operator.itemgetter(*columns), rows)
    return list(picked if len(columns) == 1 else itertools.chain.from_iterable(picked))


class SampleRows:
    """The rows of a file that are samples, for `read_csv` to store. All methods raise InputError."""

    def __init__(self, text: CsvText, layout: CsvLayout, columns: Columns, source: SourceSpec) -> None:
        self._path, self._text, self._layout, self._columns = text.path, text, layout, columns
        self._comments = source.comments
        # Any word will do in a column that is left out or holds categories, so there it shows no header.
        strict = {layout.positions[column] for column in (*columns.inputs, *columns.labels)}
        if layout.signs is not None and not layout.signs & strict:
            raise header_or_sample(self._path, layout.header_line)
        self.decimal = source.decimal or self._find_decimal()

    def place(self, line: int, column: int) -> str:
        return f"{self._path}, row {line}, column {self._columns.title(column)}"

    def runs(self) -> Iterator[Run]:
        """Yields the samples, each with exactly the layout's columns. No run is empty."""
        layout = self._layout
        size = min(_RUN_ROWS, _RUN_CELLS // (layout.positions[-1] + 1) + 1)
        for run in self._text.runs(layout.delimiter, layout.first_line, size):
            if self._is_regular(run.rows):
                yield run
            elif kept := {
                line: row for line, cells in zip(*run, strict=True) if (row := self._sample(line, cells))
            }:
                yield Run(list(kept), list(kept.values()))

    def _is_regular(self, rows: list[list[str]]) -> bool:
        """Tells, without a loop in Python, that `_sample` would return each of the rows as it is."""
        layout = self._layout
        if set(map(len, rows)) != {len(layout.positions)} or layout.positions[-1] >= len(layout.positions):
            return False
        firsts = set(map(str.strip, cells_of(rows, [0])))
        if "" in firsts or "#" in "".join(firsts):
            return False
        return not layout.header or layout.header[-1] not in map(str.strip, cells_of(rows, [-1]))

    def _sample(self, line: int, cells: list[str]) -> list[str] | None:
        """Returns the row's cells in the layout's columns, or None if the row is not a sample."""
        positions, header = self._layout.positions, self._layout.header
        if not any(map(str.strip, cells)) or self._is_comment(line, cells):
            return None
        if len(cells) <= positions[-1]:
            raise InputError(
                f"{self._path}, row {line}: expected {positions[-1] + 1} cells, and found {len(cells)}; "
                f"complete the row, or remove it if it is not a sample{self._other_cure(line, cells[0])}"
            )
        if len(cells) > len(positions):
            if stray := set(filled(cells)).difference(positions):
                raise InputError(
                    f"{self._path}, row {line}: {cells[min(stray)][:40]!r} lies outside the table's "
                    f"{len(positions)} columns; remove it, or put quotes around a cell that holds the "
                    f"delimiter{self._other_cure(line, cells[0])}"
                )
            cells = [cells[i] for i in positions]
        # Files that were joined repeat their header.
        if header and cells[-1].strip() == header[-1] and header_names(cells) == header:
            return None
        return cells

    def _is_comment(self, line: int, cells: list[str]) -> bool:
        if not looks_like_comment(cells, self._comments):
            return False
        if any("\n" in cell for cell in cells):
            raise InputError(f'{self._path}, row {line}: a quote (") runs on into the next line; remove it')
        positions, first = self._layout.positions, cells[0].strip()
        fits = len(cells) > positions[-1] and set(filled(cells)) <= set(positions)
        if self._comments or not fits:
            return True
        if 0 in self._columns.inputs:
            # A spreadsheet writes ### for a number that is too wide for its column.
            return not (first.startswith("##") and not first.strip("#"))
        if first.startswith("# ") and self._columns.inputs:
            return True
        raise InputError(
            f"{self._path}, row {line}: {first[:40]!r} could begin a comment or a sample; "
            "say which with `comments: true` or `comments: false`"
        )

    def _other_cure(self, line: int, cell: str) -> str:
        """Returns a sentence to end a message with, if a key would leave the faulty row out."""
        if cell.lstrip().startswith("#") and cell.strip().lower() not in MISSING:
            return ". If rows that begin with # are comments, set `comments: true`"
        if line != self._layout.first_line:
            return ""
        if self._layout.header:
            return f". If this row is the header, set `skip: {line - 1}`"
        return (
            f". If this row is the header, set `header: true`; if it is above the table, set `skip: {line}`"
        )

    def _find_decimal(self) -> str:
        """Returns the mark of the first number that can be read in one way only."""
        delimiter, marks = self._layout.delimiter, self._text.marks
        commas = '"' in marks if delimiter == "," else "," in marks
        used = self._columns.inputs + self._columns.labels
        if not used or (not commas and (delimiter != ";" or "." not in marks)):
            return "."
        doubt = None
        for lines, rows in self.runs():
            cells = cells_of(rows, used)
            if "." not in (joined := "".join(cells)) and "," not in joined:
                continue
            for at, cell in enumerate(cells):
                if "." not in cell and "," not in cell:
                    continue
                point, comma = parse_number(cell, "."), parse_number(cell, ",")
                if (point is None) != (comma is None):
                    return "." if comma is None else ","
                # Without commas or semicolons, nothing suggests that 1.234 could mean 1234.
                if doubt is None and point != comma and ("," in cell or delimiter == ";"):
                    doubt = InputError(
                        f"{self.place(lines[at // len(used)], used[at % len(used)])}: {cell.strip()!r} is "
                        f'{point:g} with `decimal: "."` and {comma:g} with `decimal: ","`, and no other cell '
                        "tells which; add one of them"
                    )
        if doubt:
            raise doubt
        return "."

    def numbers(self, cells: list[str], lines: Sequence[int], columns: Sequence[int]) -> NDArray[np.float64]:
        """Returns what `cells_of` gave for those columns as an array with a row for each of `lines`."""
        # float() is several times quicker than a pattern. These tests rule out what it is too lenient about.
        joined = "\0".join(cells)
        if "_" not in joined and joined.isascii() and (self.decimal == "." or "." not in joined):
            plain = joined.replace(",", ".").split("\0") if self.decimal == "," else cells
            with contextlib.suppress(ValueError):
                values = np.fromiter(map(float, plain), np.float64, len(plain))
                if np.isfinite(values).all():
                    return values.reshape(-1, len(columns))
        places = itertools.product(lines, columns)
        numbers = [self._number(cell, *place) for cell, place in zip(cells, places, strict=True)]
        return np.array(numbers).reshape(-1, len(columns))

    def _number(self, cell: str, line: int, column: int) -> float:
        value = parse_number(cell, self.decimal)
        if value is not None and math.isfinite(value):
            return value
        cell = cell.strip()
        cure = "correct it or remove the row"
        if column in self._columns.inputs:
            cure += ", or list the column under `ignore` or `categorical`"
        if not cell:
            fault = "the cell is empty"
            cure += "" if self._layout.header else self._other_cure(line, cell)
        elif value is not None:
            fault = f"{cell[:40]!r} is too large"
        elif is_number(cell):
            fault = f"{cell[:40]!r} is not a number where the decimal mark is {self.decimal!r}"
            cure = "use one mark throughout the file, or set `decimal`"
        else:
            fault = f"{cell[:40]!r} is not a number"
            cure += self._other_cure(line, cell if column == 0 else "")
            if column in self._columns.labels and cell.lower() not in MISSING:
                cure += ". If the labels are class names, list them in data.train.classes"
        raise InputError(f"{self.place(line, column)}: {fault}; {cure}")
