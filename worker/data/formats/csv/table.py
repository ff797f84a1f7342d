"""Reads a CSV file into memory. Every cell that is used is a number or a class name, or is reported."""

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

    `known` is the training set's, and `adapt` may choose other columns once it sees the file's.
    """
    try:
        text = CsvText(path, source.encoding)
        groups = [*(source.categorical or {}).values(), *(source.indexed or {}).values()]
        chosen = [*groups, source.columns]
        if not adapt:  # A file to make predictions for may lack the columns that are not inputs.
            chosen += [source.label, source.ignore]
        names = [column for given in chosen for column in as_list(given) if isinstance(column, str)]
        layout = find_layout(text, source, names, known.columns)
        columns = Columns(path, layout, adapt(source, layout) if adapt else source, known.columns)
        # A sample has a delimiter or a line's end after each cell, and at least one more character.
        most = min(text.line_count, text.length // (layout.positions[-1] + 2))
        _check_room(path, columns, most)
        return _fill(path, SampleRows(text, layout, columns, source), columns, most, known)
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


def _check_room(path: Path, columns: Columns, rows: int) -> None:
    """Refuses a table that leaves no room for a worker's copy or for the checks, before it is parsed."""
    width = len(columns.inputs) + len(columns.labels) + sum(map(len, columns.groups.values()))
    size = rows * (8 * width + 4)
    if size > _ALWAYS_FITS and 2 * size > (room := _room()):
        raise InputError(
            f"{path} has {rows:,} rows of {width:,} columns, which take {in_words(size)} of memory, and a "
            f"table may take half of the {in_words(room)} that this process has left; {_USE_NPY}"
        )


def _fill(path: Path, samples: SampleRows, columns: Columns, most: int, known: Known) -> SampleTable:
    """Fills arrays that are made once, for the `most` rows that the file could have."""
    lines, inputs = np.empty(most, np.int32), np.empty((most, len(columns.inputs)), np.float64)
    keys = {group: np.empty((most, len(own)), np.int64) for group, own in columns.groups.items()}
    labels = Labels(samples, columns.labels, known.classes, most)
    count = 0
    for run in samples.runs():
        part = slice(count, count := count + len(run.rows))
        if count > most:
            raise InputError(f"{path} grew while it was read; wait until it is complete")
        lines[part] = run.lines
        if columns.inputs:
            inputs[part] = samples.numbers(cells_of(run.rows, columns.inputs), run.lines, columns.inputs)
        for group, members in columns.groups.items():
            keys[group][part] = keys_of(run.rows, members, samples.decimal)
        if columns.labels:
            labels.add(run)
    if not count:
        raise InputError(f"{path} holds no samples")
    _refuse_summary(f"{path}, row {run.lines[-1]}", run.rows[-1], columns, labels)

    def field(values: NDArray[Any], own: Sequence[int], *key: str) -> Field:
        column = f", column {columns.title(own[0])}" if len(own) == 1 else ""
        return ParsedField(path, values, lambda row: f"{path}, row {lines[row]}{column}", key=key)

    fields = {DATA: field(inputs[:count], (), "path")} if columns.inputs else {}
    classes, indexes = known.classes, dict(known.indexes)
    for key, name in columns.groups:
        values = keys.pop((key, name))[:count]
        if key == "indexed":
            indexes[name] = indexes.get(name) or _distinct(name, values)
            values = indexes_of(values, indexes[name])
        fields[name] = field(values, columns.groups[key, name], key, name)
    if columns.labels:
        targets, classes = labels.finish()
        fields[LABEL] = field(targets, columns.labels, "label")
    return SampleTable(fields, Known(classes, columns.names, indexes, columns.count))


def _refuse_summary(place: str, cells: list[str], columns: Columns, labels: Labels) -> None:
    """Refuses a last row of totals, which passes for a sample if its caption is in a column of text."""
    categories = {column for group in columns.groups.values() for column in group}
    for column, cell in enumerate(cells):
        is_class = labels.counts[cell] > (column in columns.labels)
        if column not in categories and _SUMMARY.fullmatch(cell.strip()) and not is_class:
            raise InputError(f"{place}: {cell.strip()!r} marks a row of totals; remove the row")
