"""Checks a job's data before any process starts, and sums up what workers must agree on."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from pscluster.common.errors import InputError, Key
from pscluster.common.spec.data import DataSpec, SourceSpec
from pscluster.worker.data.form import DATA, LABEL, TEST, TRAIN, Input
from pscluster.worker.data.holdout import Holdout
from pscluster.worker.data.sources import read_tables
from pscluster.worker.data.table import Table, scan

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class TableInfo(msgspec.Struct, frozen=True):
    """Enough to tell whether another host's file is the same one."""

    rows: int
    sample_shape: tuple[int, ...]
    label_size: int
    fingerprint: int
    whole_labels: bool = False


class DataInfo(msgspec.Struct, frozen=True):
    input_shape: tuple[int, ...]
    train_samples: int
    test_samples: int
    class_names: tuple[str, ...] = ()
    """Empty if the labels are plain numbers."""
    columns: tuple[str, ...] = ()
    """The names of the inputs, for a CSV file with a header."""
    mean: tuple[float, ...] = ()
    """With `std`, of the scaled training inputs, along a sample's first axis. Empty unless standardising."""
    std: tuple[float, ...] = ()
    tables: tuple[TableInfo, ...] = ()
    """The training file's, then the test file's if there is one."""

    @property
    def inputs(self) -> dict[str, dict[str, Input]]:
        """The net's, for each set."""
        own = {
            DATA: Input(self.input_shape),
            LABEL: Input((self.tables[0].label_size,), self.tables[0].whole_labels),
        }
        return dict.fromkeys((TRAIN, TEST) if self.test_samples else (TRAIN,), own)


def describe(table: Table) -> TableInfo:
    return TableInfo(
        len(table),
        table.inputs.shape[1:],
        table.labels[0].size,
        table.fingerprint(),
        table.labels.dtype.kind in "iub",
    )


def inspect_data(data: DataSpec) -> DataInfo:
    """Fetch and check the files, or raise InputError with a key. Mapped files are read a piece at a time."""
    tables = read_tables(data)
    train, test = tables["train"], tables.get("test")
    shape = _input_shape(train, data.train, "train")
    if test is not None and data.test is not None:
        _check_alike(train, shape, test, _input_shape(test, data.test, "test"))
    for part, source in data.sources.items():
        _check_finite(tables[part], source, part)
    holdout = _holdout(train, data.holdout) if data.holdout else None
    held = holdout.held if holdout else 0
    mean, std = (
        _statistics(train, shape[0], data.train.scale, holdout) if data.train.standardize else ((), ())
    )
    return DataInfo(
        input_shape=shape,
        train_samples=len(train) - held,
        test_samples=held if test is None else len(test),
        class_names=train.classes,
        columns=train.columns,
        mean=mean,
        std=std,
        tables=tuple(describe(table) for table in tables.values()),
    )


def check_labels(data: DataSpec, info: DataInfo, classes: int | None, output_shape: Sequence[int]) -> None:
    """Raise InputError unless each label is one of `classes` classes or, with None, fits the output."""
    for part, table in read_tables(data).items():
        key = _label_key(data.sources[part], part)
        size = table.labels[0].size
        if classes is not None:
            _check_classes(table, classes, key)
        elif info.class_names:
            raise InputError(
                f"{table.label_place(0)}: the labels are class names, such as {info.class_names[0]!r}, and "
                "the loss needs numbers; use `loss: softmax_cross_entropy`, or other labels",
                key=key,
            )
        elif size != math.prod(output_shape):
            raise InputError(
                f"{table.labels_path} gives each sample {size} target{'s' * (size != 1)}, and the model's "
                f"output has the shape {list(output_shape)}; give the last layer `units: {size}`",
                key=key,
            )


def _check_classes(table: Table, classes: int, key: Key) -> None:
    if (size := table.labels[0].size) != 1:
        raise InputError(
            f"{table.labels_path} gives each sample {size} labels, and a classifier takes one class number; "
            "turn one-hot rows into numbers with argmax, or use `loss: mse`",
            key=key,
        )
    if len(table.classes) > classes:
        _, first_rows, counts = np.unique(table.labels, return_index=True, return_counts=True)
        raise InputError(
            f"there are {len(table.classes)} class names, and the model has {classes} outputs; "
            f"give the last layer `units: {len(table.classes)}`, or look for a misspelt name. "
            f"The rarest is at {table.label_place(first_rows[counts.argmin()])}",
            key=key,
        )
    for start, run in scan(table.labels):
        labels = run.ravel().astype(np.float64)
        if (rows := np.flatnonzero(labels != np.floor(labels))).size:
            raise InputError(
                f"{table.label_place(start + rows[0])}: the label {labels[rows[0]]:.10g} is not a whole "
                "number; to predict a quantity, use `loss: mse`",
                key=key,
            )
        if (rows := np.flatnonzero((labels < 0) | (labels >= classes))).size:
            label = int(labels[rows[0]])
            cure = "number the classes from 0"
            if label > 0:
                cure += f", or give the last layer `units: {int(table.labels.max()) + 1}`"
            raise InputError(
                f"{table.label_place(start + rows[0])}: the label {label} is out of range, since the model "
                f"has {classes} output{'s' * (classes != 1)}, for classes 0 to {classes - 1}; {cure}",
                key=key,
            )
        if table.classes and (rows := np.flatnonzero(labels >= len(table.classes))).size:
            raise InputError(
                f"{table.label_place(start + rows[0])}: the label {int(labels[rows[0]])} has no name among "
                f"the {len(table.classes)} in data.train.classes; add the missing names",
                key=key,
            )


def _label_key(source: SourceSpec, part: str) -> Key:
    return ("data", part, "labels" if source.path is None else "label")


def _input_shape(table: Table, source: SourceSpec, part: str) -> tuple[int, ...]:
    stored = table.inputs.shape[1:] or (1,)
    if source.shape and math.prod(source.shape) != math.prod(stored):
        raise InputError(
            f"the shape {source.shape} holds {math.prod(source.shape)} values, and a sample of "
            f"{table.inputs_path} has {math.prod(stored)}; give the shape of one sample",
            key=("data", part, "shape"),
        )
    return tuple(source.shape or stored)


def _check_alike(
    train: Table, train_shape: tuple[int, ...], test: Table, test_shape: tuple[int, ...]
) -> None:
    if test_shape != train_shape:
        raise InputError(
            f"the samples of {test.inputs_path} have the shape {list(test_shape)}, and those of "
            f"{train.inputs_path} have {list(train_shape)}; the two sets must be alike",
            key=("data", "test"),
        )
    if test.labels[0].size != train.labels[0].size:
        raise InputError(
            f"{test.labels_path} gives each sample {test.labels[0].size} labels, and {train.labels_path} "
            f"gives {train.labels[0].size}; the two sets must be alike",
            key=("data", "test"),
        )


def _check_finite(table: Table, source: SourceSpec, part: str) -> None:
    inputs_key = ("data", part, "inputs" if source.path is None else "path")
    for array, scale, place, key in (
        (table.inputs, source.scale, table.input_place, inputs_key),
        (table.labels, 1.0, table.label_place, _label_key(source, part)),
    ):
        limit = np.float64(_FLOAT32_MAX / max(abs(scale), 1.0))
        if array.dtype.kind != "f" and limit > 2.0**64:
            continue
        for start, run in scan(array):
            if not (-limit <= run.min() and run.max() <= limit):
                index = int((np.abs(run.astype(np.float64)) <= limit).argmin())
                row, position = divmod(index, run[0].size)
                value = float(run.flat[index])
                fault = "is too large for float32" if math.isfinite(value) else "is not a finite number"
                scaled = f" times {scale:g}" if scale != 1 and math.isfinite(value) else ""
                raise InputError(
                    f"{place(start + row)}, value {position}: {value:g}{scaled} {fault}; "
                    "correct or remove the row",
                    key=key,
                )


def _holdout(table: Table, fraction: float) -> Holdout:
    held = round(len(table) * fraction)
    if not 0 < held < len(table):
        raise InputError(
            f"{fraction:g} of the {len(table):,} samples leaves nothing to {'train' if held else 'test'} on; "
            f"choose a {'smaller' if held else 'larger'} part",
            key=("data", "holdout"),
        )
    if held * len(table) >= 2**63:
        raise InputError("too many samples to split; hold out a smaller part", key=("data", "holdout"))
    return Holdout(len(table), held)


def _statistics(
    table: Table, channels: int, scale: float, holdout: Holdout | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Mean and population deviation of the training rows, merged run by run in float64."""
    count, mean, squares = 0, np.zeros(channels), np.zeros(channels)
    for start, run in scan(table.inputs):
        if holdout:
            run = run[~holdout.is_held(np.arange(start, start + len(run)))]
        if len(run):
            values = run.reshape(len(run), channels, -1).astype(np.float64)
            added = values.size // channels
            centre = values.mean(axis=(0, 2))
            values -= centre[:, None]
            shift = centre - mean
            squares += np.square(values, out=values).sum(axis=(0, 2)) + shift**2 * (
                count * added / (count + added)
            )
            count += added
            mean += shift * (added / count)
    std = np.sqrt(squares / count)
    # A constant input has only rounding error for a deviation. It is centred and left at that.
    std = np.where(std <= 1e-12 * np.abs(mean), 1.0, std * abs(scale))
    return tuple((mean * scale).tolist()), tuple(std.tolist())
