"""Reads a CSV file into memory. Every cell that is used is a number or a class name, or is reported."""

import functools
import re
import resource
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import SourceSpec
from pscluster.common.tables.memory import free_memory, in_words
from pscluster.worker.data.formats.csv.columns import Columns, as_list
from pscluster.worker.data.formats.csv.labels import Labels
from pscluster.worker.data.formats.csv.layout import CsvLayout, find_layout
from pscluster.worker.data.formats.csv.samples import SampleRows, cells_of
from pscluster.worker.data.formats.csv.text import CsvText
from pscluster.worker.data.samples.categories import MAX_INDEXED, indexes_of, keys_of
from pscluster.worker.data.samples.form import DATA, LABEL
from pscluster.worker.data.samples.table import Field, Known, ParsedField, SampleTable

_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_ALWAYS_FITS = 16 << 20
_USE_NPY = "convert it to npy, which is memory-mapped, or use fewer rows or `columns`"

Adapt = Callable[[SourceSpec, CsvLayout], SourceSpec]


def read_csv(path: Path, source: SourceSpec, known: Known, adapt: Adapt | None = None) -> SampleTable:
    """Reads a file as a table.

    `known` is what the training set has settled, and `adapt` may choose other columns once it sees the
    file's.
    """
    try:
        return _Reader(path, source, known, adapt).table()
    except MemoryError:
        raise InputError(f"{path} does not fit in the memory that this process may use; {_USE_NPY}") from None


def _room() -> int:
    """Returns the bytes that this process can still take: on its host, and under `ulimit -v` and `-d`."""
    import psutil

    used, room = psutil.Process().memory_info(), [free_memory()[0]]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room.append(max(limit - taken, 0))
    return min(room)


def _distinct(name: str, keys: NDArray[np.int64]) -> bytes:
    found = np.unique(keys)
    if len(found) > MAX_INDEXED:
        problem = f"there are {len(found):,} different values, and the limit is {MAX_INDEXED:,}"
        raise InputError(f"{problem}; use `categorical` and a sharded embedding", key=("indexed", name))
    return found.astype("<i8").tobytes()


class _Reader:
    """Fills arrays that are made once, for as many rows as the file could have."""

    def __init__(self, path: Path, source: SourceSpec, known: Known, adapt: Adapt | None) -> None:
        self._path, self._known = path, known
        text = CsvText(path, source.encoding)
        groups = [*(source.categorical or {}).values(), *(source.indexed or {}).values()]
        # A file to make predictions for may lack the columns that are not inputs.
        chosen = (
            [*groups, source.columns] if adapt else [*groups, source.columns, source.label, source.ignore]
        )
        names = [column for given in chosen for column in as_list(given) if isinstance(column, str)]
        self._layout = layout = find_layout(text, source, names, known.columns)
        self._columns = Columns(path, layout, adapt(source, layout) if adapt else source, known.columns)
        # A sample has a delimiter or a line's end after each cell, and at least one more character.
        self._most_rows = min(text.line_count, text.length // (layout.positions[-1] + 2))
        self._check_room()
        self._samples = SampleRows(text, layout, self._columns, source)

    def _check_room(self) -> None:
        """Refuses a table that leaves no room for a worker's copy or for the checks, before it is parsed."""
        columns = self._columns
        width = len(columns.inputs) + len(columns.labels) + sum(map(len, columns.groups.values()))
        size = self._most_rows * (8 * width + 4)
        if size > _ALWAYS_FITS and 2 * size > (room := _room()):
            raise InputError(
                f"{self._path} has {self._most_rows:,} rows of {width:,} columns, which take "
                f"{in_words(size)} of memory, and a table may take half of the {in_words(room)} that this "
                f"process has left; {_USE_NPY}"
            )

    def table(self) -> SampleTable:
        columns, samples, most = self._columns, self._samples, self._most_rows
        lines, inputs = np.empty(most, np.int32), np.empty((most, len(columns.inputs)), np.float64)
        keys = {group: np.empty((most, len(own)), np.int64) for group, own in columns.groups.items()}
        labels = Labels(samples, columns.labels, self._known.classes, most)
        count = 0
        for run in samples.runs():
            part = slice(count, count := count + len(run.rows))
            if count > most:
                raise InputError(f"{self._path} grew while it was read; wait until it is complete")
            lines[part] = run.lines
            if columns.inputs:
                inputs[part] = samples.numbers(cells_of(run.rows, columns.inputs), run.lines, columns.inputs)
            for group, members in columns.groups.items():
                keys[group][part] = keys_of(run.rows, members, samples.decimal)
            if columns.labels:
                labels.add(run)
        if not count:
            raise InputError(f"{self._path} holds no samples")
        self._refuse_summary(run.lines[-1], run.rows[-1], labels)
        field = functools.partial(self._field, lines)
        fields = {DATA: field(inputs[:count], (), "path")} if columns.inputs else {}
        classes, indexes = self._known.classes, dict(self._known.indexes)
        for key, name in columns.groups:
            values = keys.pop((key, name))[:count]
            if key == "indexed":
                values = indexes_of(
                    values, indexes.get(name) or indexes.setdefault(name, _distinct(name, values))
                )
            fields[name] = field(values, columns.groups[key, name], key, name)
        if columns.labels:
            targets, classes = labels.finish()
            fields[LABEL] = field(targets, columns.labels, "label")
        return SampleTable(fields, Known(classes, columns.names, indexes, len(self._layout.positions)))

    def _field(
        self, lines: NDArray[np.int32], values: NDArray[Any], columns: Sequence[int], *key: str
    ) -> Field:
        path, column = self._path, f", column {self._columns.title(columns[0])}" if len(columns) == 1 else ""
        return ParsedField(path, values, lambda row: f"{path}, row {lines[row]}{column}", key=key)

    def _refuse_summary(self, line: int, cells: list[str], labels: Labels) -> None:
        """Refuses a last row of totals, which passes for a sample if its caption is in a column of text."""
        categories = {column for group in self._columns.groups.values() for column in group}
        for column, cell in enumerate(cells):
            is_class = labels.counts[cell] > (column in self._columns.labels)
            if column not in categories and _SUMMARY.fullmatch(cell.strip()) and not is_class:
                raise InputError(
                    f"{self._path}, row {line}: {cell.strip()!r} marks a row of totals; remove the row"
                )
