"""What a worker draws its batches from."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import DataSpec
from pscluster.worker.data.arrays import expect_random_reads
from pscluster.worker.data.form import DATA, LABEL, TEST, TRAIN, Form
from pscluster.worker.data.holdout import Holdout
from pscluster.worker.data.inspect import DataInfo, TableInfo, describe
from pscluster.worker.data.sources import read_tables
from pscluster.worker.data.table import Table

Rows = Callable[[NDArray[np.int64]], NDArray[np.int64]]


class Testing(NamedTuple):
    """Where a test set departs from the usual: the samples of one test, of one pass, and the interval."""

    samples: int | None = None
    batch: int | None = None
    every: int | None = None


class Dataset:
    """Samples by number. Immutable, so any thread may take from it."""

    def __init__(
        self,
        table: Table,
        info: DataInfo,
        scale: float,
        classification: bool,
        samples: int,
        rows: Rows | None = None,
    ) -> None:
        self._table = table
        self._shape = info.input_shape
        self._scale = scale
        self._classification = classification
        self._samples = samples
        self._rows = rows
        per_channel = (-1,) + (1,) * (len(self._shape) - 1)
        self._mean = np.reshape(info.mean, per_channel)
        self._std = np.reshape(info.std, per_channel)
        expect_random_reads(table.inputs)
        self._raw = table.inputs.dtype == np.uint8 and not self._mean.size
        gain = np.array([scale], np.float32) if scale != 1 else None
        self.forms = {
            DATA: Form(self._shape, np.uint8, gain=gain) if self._raw else Form(self._shape),
            LABEL: Form((table.labels[0].size,), np.int64 if info.tables[0].whole_labels else np.float32),
        }
        self.testing = Testing()

    def __len__(self) -> int:
        return self._samples

    def read(self, indices: NDArray[np.int64], out: Mapping[str, NDArray[Any]]) -> None:
        """Writes the samples as `forms` describes them, for those inputs that `out` names."""
        rows = self._rows(indices) if self._rows else indices
        for name, target in out.items():
            if name == LABEL:
                target[...] = self._table.labels[rows].reshape(target.shape)
            else:
                target[...] = (
                    self._table.inputs[rows].reshape(target.shape) if self._raw else self.take(indices)[0]
                )

    def take(self, indices: ArrayLike) -> tuple[NDArray[np.float32], NDArray[Any]]:
        """Inputs as float32 [n, *input_shape], and classes as int64 [n] or targets as float32 [n, k].

        The arrays are new and C-contiguous. Only the rows asked for are read, and n may be 0.
        """
        rows = np.asarray(indices, np.int64)
        if rows.size and not (rows.min() >= 0 and rows.max() < self._samples):
            raise IndexError(f"samples {rows.min()} to {rows.max()} asked of a set of {self._samples}")
        if self._rows:
            rows = self._rows(rows)
        # Centring comes before the rounding to float32, which would lose a small spread around a large mean.
        precision = np.float64 if self._mean.size else np.float32
        x: NDArray[Any] = np.ascontiguousarray(self._table.inputs[rows], precision).reshape(
            len(rows), *self._shape
        )
        if self._scale != 1:
            x *= self._scale
        if self._mean.size:
            x = ((x - self._mean) / self._std).astype(np.float32)
        labels = self._table.labels
        if self._classification:
            return x, np.ascontiguousarray(labels[rows], np.int64).reshape(len(rows))
        return x, np.ascontiguousarray(labels[rows], np.float32).reshape(len(rows), labels[0].size)


def open_sets(data: DataSpec, info: DataInfo) -> dict[str, Dataset]:
    """By phase, as `info.inputs` has them."""
    train, test = open_data(data, info, False)
    return {TRAIN: train} | ({TEST: test} if test else {})


def open_data(data: DataSpec, info: DataInfo, classification: bool) -> tuple[Dataset, Dataset | None]:
    """The training set and the test set. Raises InputError if this host's files are not those of `info`."""
    tables = read_tables(data)
    for (part, table), expected in zip(tables.items(), info.tables, strict=True):
        if difference := _difference(table, expected, info):
            names = " or ".join(dict.fromkeys(map(str, (table.inputs_path, table.labels_path))))
            raise InputError(
                f"{names} is not the file that the job was started with: {difference}; "
                "every host needs the same copy",
                key=("data", part),
            )
    train, scale = tables["train"], data.train.scale
    if data.holdout:
        split = Holdout(len(train), info.test_samples)
        return (
            Dataset(train, info, scale, classification, info.train_samples, split.train_rows),
            Dataset(train, info, scale, classification, info.test_samples, split.test_rows),
        )
    test = (
        Dataset(tables["test"], info, data.test.scale, classification, info.test_samples)
        if data.test
        else None
    )
    return Dataset(train, info, scale, classification, info.train_samples), test


def _difference(table: Table, expected: TableInfo, info: DataInfo) -> str | None:
    found = describe(table)
    if found.rows != expected.rows:
        return f"it has {found.rows:,} samples and not {expected.rows:,}"
    if found.sample_shape != expected.sample_shape:
        return f"its samples have the shape {list(found.sample_shape)} and not {list(expected.sample_shape)}"
    if table.classes != info.class_names:
        return "its class names differ"
    return "its values differ" if found != expected else None
