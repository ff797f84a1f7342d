"""Checks the labels and indexes of a set against the layers that read them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.worker.data.samples.form import LABEL
from pscluster.worker.data.samples.table import SampleTable


def check_targets(table: SampleTable, name: str) -> None:
    """Raises InputError if an input that a loss takes as numbers holds class names."""
    field, names = table.fields[name], table.known.classes
    if names and name == LABEL and field.dtype.kind in "iu":
        raise InputError(
            f"{field.place(0)}: the labels are class names, such as {names[0]!r}, and the loss needs "
            "numbers; use `loss: softmax_cross_entropy`, or other labels",
            key=field.key,
        )


def _runs(table: SampleTable, name: str) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yields runs of samples as [rows, values], prepared but not cropped."""
    form = table.forms[name]
    for start, run in table.fields[name].scan():
        if form.mean is not None or form.gain is not None:
            stored = run.shape[1:] if table.fields[name].unlike else form.stored
            run = replace(form, stored=stored, crop=None, mirror=False).apply(run.reshape(-1, *stored))
        yield start, run.reshape(len(run), -1).astype(np.float64 if run.dtype.kind == "f" else np.int64)


def _first(wrong: NDArray[np.bool_], run: NDArray[Any]) -> tuple[int, Any] | None:
    at = int(wrong.argmax())
    return (at // run.shape[1], run.flat[at]) if wrong.flat[at] else None


def _largest(table: SampleTable, name: str, ignore: int | None) -> int:
    return max(int(run[run != ignore].max(initial=0)) for _, run in _runs(table, name))


def check_classes(table: SampleTable, name: str, classes: int, ignore: int | None = None) -> None:
    """Raises InputError unless each value is one of `classes` classes, or is `ignore`."""
    field, names = table.fields[name], table.known.classes if name == LABEL else ()
    if len(names) > classes:
        raise InputError(
            f"there are {len(names)} class names, and the model has {classes} outputs; give the last layer "
            f"`units: {len(names)}`{_rarest(table)}",
            key=field.key,
        )
    for start, run in _runs(table, name):
        counted = run != ignore
        if found := _first(run != np.floor(run), run):
            fault = f"{found[1]:.10g} is not a whole number; to predict a quantity, use `loss: mse`"
        elif found := _first(((run < 0) | (run >= classes)) & counted, run):
            fault = (
                f"{int(found[1])} is out of range, since the model has {classes} "
                f"output{'s' * (classes != 1)}, "
                f"for classes 0 to {classes - 1}; number the classes from 0"
            )
            if found[1] > 0:
                fault += f", or give the last layer `units: {_largest(table, name, ignore) + 1}`"
        elif names and (found := _first((run >= len(names)) & counted, run)):
            fault = (
                f"{int(found[1])} has no name among the {len(names)} in data.train.classes; add the missing "
                "names"
            )
        else:
            continue
        raise InputError(f"{field.place(start + found[0])}: the label {fault}", key=field.key)


def _rarest(table: SampleTable) -> str:
    field = table.fields[LABEL]
    if field.size != 1:
        return ""
    labels = field.take(np.arange(field.rows))
    _, first_rows, counts = np.unique(labels, return_index=True, return_counts=True)
    return f", or look for a misspelt name. The rarest is at {field.place(first_rows[counts.argmin()])}"


def check_indexes(table: SampleTable, name: str, rows: int, *, trained: bool = False) -> None:
    """Raises InputError unless each value picks one of an embedding's `rows`, fixed once `trained`."""
    field = table.fields[name]
    for start, run in _runs(table, name):
        if found := _first(run != np.floor(run), run):
            fault = f"{found[1]:.10g} is not a whole number, and a layer looks it up; correct it"
        elif found := _first((run < 0) | (run >= rows), run):
            needed = _largest(table, name, None) + 1
            cure = "number the values from 0, or list a CSV file's column under `indexed`"
            if trained:
                cure = f"it was trained on 0 to {rows - 1}, so correct or remove the row"
            elif found[1] > 0 and needed < 2**31:
                cure = f"give that layer `vocabulary: {needed}`"
            fault = (
                f"{int(found[1])} is out of range for the layer that looks `{name}` up among {rows} rows; "
                f"{cure}"
            )
        else:
            continue
        raise InputError(f"{field.place(start + found[0])}: {fault}", key=field.key)
