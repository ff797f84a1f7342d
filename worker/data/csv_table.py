"""Reads a CSV file into memory. Every cell that is used is a number or a class name, or is reported."""

import contextlib
import functools
import gzip
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec
from pscluster.common.spec.text import decode
from pscluster.worker.data.categories import MAX_INDEXED, indexes_of, keys_of
from pscluster.worker.data.classes import MISSING, number_classes
from pscluster.worker.data.csv_columns import Columns, as_list
from pscluster.worker.data.csv_layout import Layout, Record, find_layout, header_names, is_comment, records
from pscluster.worker.data.csv_numbers import is_number, parse_number
from pscluster.worker.data.files import GZIP_MAGIC, reading
from pscluster.worker.data.form import DATA, LABEL
from pscluster.worker.data.table import Field, Known, ParsedField, Table

MAX_CSV_BYTES = 1 << 30  # unpacked

_RUN_CELLS = 1 << 16
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an .xlsx workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x93NUM": "an npy file; give it as `inputs`, with `labels`",
    b"PAR1": "a Parquet file; convert it to CSV or npy",
}


Adapt = Callable[[SourceSpec, Layout], SourceSpec]


def read_csv(path: Path, source: SourceSpec, known: Known, adapt: Adapt | None = None) -> Table:
    """`known` is what is settled already. `adapt` may choose other columns once it sees the file's."""
    return _Reader(path, source, known, adapt).table()


def _read_text(path: Path, encoding: str | None) -> str:
    blocks, size = [], 0
    with reading(path), open(path, "rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == GZIP_MAGIC else raw
        while block := file.read(1 << 20):
            size += len(block)
            if size > MAX_CSV_BYTES:
                raise InputError(
                    f"{path} holds more than {MAX_CSV_BYTES >> 20} MiB, the limit for CSV, which every "
                    "worker keeps in memory; convert it to npy, which is memory-mapped"
                )
            blocks.append(block)
    data = b"".join(blocks)
    blocks.clear()
    if other := _OTHER_FORMATS.get(data[:4]):
        raise InputError(f"{path} is {other}")
    try:
        return decode(data, encoding)
    except ValueError as error:
        raise InputError(f"{path} {error}") from None


def _distinct(name: str, keys: NDArray[np.int64]) -> bytes:
    found = np.unique(keys)
    if len(found) > MAX_INDEXED:
        problem = f"there are {len(found):,} different values, and the limit is {MAX_INDEXED:,}"
        raise InputError(f"{problem}; use `categorical` and a sharded embedding", key=("indexed", name))
    return found.astype("<i8").tobytes()


class _Reader:
    def __init__(self, path: Path, source: SourceSpec, known: Known, adapt: Adapt | None) -> None:
        self._path, self._known = path, known
        self._text = _read_text(path, source.encoding)
        groups = [*(source.categorical or {}).values(), *(source.indexed or {}).values()]
        named = [column for given in groups for column in as_list(given)] + as_list(
            None if adapt else source.label
        )
        self._layout = find_layout(
            path, self._text, source, [name for name in named if isinstance(name, str)]
        )
        self._columns = Columns(
            path, self._layout, adapt(source, self._layout) if adapt else source, known.columns
        )
        self._decimal = source.decimal or self._find_decimal()

    def table(self) -> Table:
        columns, rows = self._columns, self._rows()
        lines: list[int] = []
        inputs: list[NDArray[np.float64]] = []
        labels: list[list[str]] = []
        keys: dict[tuple[str, str], list[NDArray[np.int64]]] = {group: [] for group in columns.groups}
        while run := list(itertools.islice(rows, _RUN_CELLS // len(self._layout.positions) + 1)):
            numbers, cells = [line for line, _ in run], [row for _, row in run]
            if columns.inputs:
                own = [[row[i] for i in columns.inputs] for row in cells]
                inputs.append(self._numbers(own, numbers, columns.inputs))
            for group, members in columns.groups.items():
                keys[group].append(keys_of(cells, members, self._decimal))
            labels += ([row[i] for i in columns.labels] for row in cells)
            lines += numbers
            last = run[-1]
        if not lines:
            raise InputError(f"{self._path} holds no samples")
        self._refuse_summary(last, labels)
        field = functools.partial(self._field, np.array(lines))
        fields = {DATA: field(np.concatenate(inputs), (), "path")} if inputs else {}
        classes, indexes = self._known.classes, dict(self._known.indexes)
        for (key, name), parts in keys.items():
            values = np.concatenate(parts)
            if key == "indexed":
                values = indexes_of(
                    values, indexes.get(name) or indexes.setdefault(name, _distinct(name, values))
                )
            fields[name] = field(values, columns.groups[key, name], key, name)
        if columns.labels:
            targets, classes = self._labels(labels, lines, classes)
            fields[LABEL] = field(targets, columns.labels, "label")
        return Table(fields, Known(classes, columns.names, indexes, len(self._layout.positions)))

    def _field(
        self, lines: NDArray[np.int64], values: NDArray[Any], columns: Sequence[int], *key: str
    ) -> Field:
        # The field must not keep the reader, and so the file's text, alive.
        path, column = self._path, f", column {self._columns.title(columns[0])}" if len(columns) == 1 else ""
        field = ParsedField(path, values, lambda row: f"{path}, row {lines[row]}{column}")
        field.key = key
        return field

    def _place(self, line: int, column: int) -> str:
        return f"{self._path}, row {line}, column {self._columns.title(column)}"

    def _rows(self) -> Iterator[Record]:
        """The samples, each with exactly the layout's columns."""
        layout = self._layout
        positions, count = layout.positions, len(layout.positions)
        width, used = positions[-1] + 1, set(positions)
        for line, cells in records(self._path, self._text, layout.delimiter, layout.first_line):
            if is_comment(cells):
                continue
            if len(cells) < width:
                raise InputError(
                    f"{self._path}, row {line}: expected {width} cells, and found {len(cells)}; "
                    "complete the row, or remove it if it is not a sample"
                )
            if len(cells) != count:
                if stray := [cell for i, cell in enumerate(cells) if i not in used and cell.strip()]:
                    raise InputError(
                        f"{self._path}, row {line}: {stray[0][:40]!r} lies outside the table's {count} "
                        "columns; remove it, or put quotes around a cell that holds the delimiter"
                    )
                cells = [cells[i] for i in positions]
            # Files that were joined repeat their header.
            if (
                layout.header
                and cells[-1].strip() == layout.header[-1]
                and header_names(cells) == layout.header
            ):
                continue
            yield line, cells

    def _find_decimal(self) -> str:
        """The mark of the first number that can be read in one way only."""
        delimiter = self._layout.delimiter
        commas = '"' in self._text if delimiter == "," else "," in self._text
        if not commas and (delimiter != ";" or "." not in self._text):
            return "."
        doubt = None
        used = self._columns.inputs + self._columns.labels
        for line, cells in self._rows():
            for column in used:
                cell = cells[column]
                if "." not in cell and "," not in cell:
                    continue
                point, comma = parse_number(cell, "."), parse_number(cell, ",")
                if (point is None) != (comma is None):
                    return "." if comma is None else ","
                # Without commas or semicolons, nothing suggests that 1.234 could mean 1234.
                if doubt is None and point != comma and ("," in cell or delimiter == ";"):
                    doubt = InputError(
                        f'{self._place(line, column)}: {cell.strip()!r} is {point:g} with `decimal: "."` and '
                        f'{comma:g} with `decimal: ","`, and no other cell tells which; add one of them'
                    )
        if doubt:
            raise doubt
        return "."

    def _numbers(self, rows: list[list[str]], lines: list[int], columns: list[int]) -> NDArray[np.float64]:
        # float() is several times quicker than a pattern. These tests rule out what it is too lenient about.
        joined = "\0".join(itertools.chain.from_iterable(rows))
        if "_" not in joined and joined.isascii() and (self._decimal == "." or "." not in joined):
            cells = (joined.replace(",", ".") if self._decimal == "," else joined).split("\0")
            with contextlib.suppress(ValueError):
                values = np.fromiter(map(float, cells), np.float64, len(cells))
                if np.isfinite(values).all():
                    return values.reshape(len(rows), -1)
        return np.array(
            [
                [self._number(cell, line, column) for cell, column in zip(row, columns, strict=True)]
                for row, line in zip(rows, lines, strict=True)
            ]
        )

    def _number(self, cell: str, line: int, column: int) -> float:
        value = parse_number(cell, self._decimal)
        if value is not None and math.isfinite(value):
            return value
        cell = cell.strip()
        cure = "correct it or remove the row"
        if column in self._columns.inputs:
            cure += ", or list the column under `ignore` or `categorical`"
        if not cell:
            fault = "the cell is empty"
        elif value is not None:
            fault = f"{cell[:40]!r} is too large"
        elif is_number(cell):
            fault = f"{cell[:40]!r} is not a number where the decimal mark is {self._decimal!r}"
            cure = "use one mark throughout the file, or set `decimal`"
        else:
            fault = f"{cell[:40]!r} is not a number"
            if line == self._layout.first_line and not self._layout.header:
                cure += (
                    ". If this row is the header, set `header: true`; if it is above the table, set `skip`"
                )
            elif column in self._columns.labels and cell.lower() not in MISSING:
                cure += ". If the labels are class names, list them in data.train.classes"
        raise InputError(f"{self._place(line, column)}: {fault}; {cure}")

    def _labels(
        self, rows: list[list[str]], lines: list[int], classes: Sequence[str]
    ) -> tuple[NDArray[Any], tuple[str, ...]]:
        """A column of mostly words holds class names. In one of mostly numbers, a word is a fault."""
        columns = self._columns.labels
        if len(columns) > 1:
            return self._numbers(rows, lines, columns), ()
        cells = [row[0] for row in rows]
        counts = Counter(cells)
        numeric = sum(count for cell, count in counts.items() if is_number(cell))
        words = sum(count for cell, count in counts.items() if cell.strip().lower() not in MISSING) - numeric
        # Numbers beside `classes` are positions in that list, unless the list names numbers itself.
        if numeric >= words and not any(map(is_number, classes)):
            return self._numbers(rows, lines, columns), tuple(classes)
        for cell, line in zip(cells, lines, strict=True):
            if "\n" in cell.strip():
                raise InputError(
                    f"{self._place(line, columns[0])}: the label spans lines; look for a stray quote"
                )
        return number_classes(cells, classes, lambda row: self._place(lines[row], columns[0]))

    def _refuse_summary(self, last: Record, labels: list[list[str]]) -> None:
        """A spreadsheet's row of totals passes for a sample if its caption is in a column of text."""
        line, cells = last
        categories = {column for group in self._columns.groups.values() for column in group}
        for cell in (cell for column, cell in enumerate(cells) if column not in categories):
            if _SUMMARY.fullmatch(cell.strip()) and not any(cell in row for row in labels[:-1]):
                raise InputError(
                    f"{self._path}, row {line}: {cell.strip()!r} marks a row of totals; remove the row"
                )
