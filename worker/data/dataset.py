"""What a worker draws its batches from."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pscluster.common.errors import InputError
from pscluster.common.spec.data import DataSpec, SourceSpec, set_key
from pscluster.common.splitmix import mix
from pscluster.worker.data.fetch.gather import in_parts
from pscluster.worker.data.fetch.pages import expect_random_reads
from pscluster.worker.data.inspect import DataInfo, TableInfo, describe
from pscluster.worker.data.prepare import for_testing, with_arithmetic
from pscluster.worker.data.samples.form import DATA, TEST, TRAIN, Form
from pscluster.worker.data.samples.holdout import Holdout
from pscluster.worker.data.samples.table import ArrayField, Field, Numbers, SampleTable
from pscluster.worker.data.sources import read_tables

Side = tuple[int, Callable[[Numbers], Numbers]]
"""One side of a holdout: its length, and what turns its numbers into the table's rows."""


class Dataset:
    """One set's samples, by number. It never changes, so any thread may read from it."""

    def __init__(
        self, table: SampleTable, source: SourceSpec, info: DataInfo | None, part: Side | None = None
    ) -> None:
        """`info` has the statistics, if any."""
        self._fields, self._start = table.fields, source.start or 0
        self._samples, self._rows = part[0] if part else len(table), part[1] if part else None
        self.source, self.forms = source, dict(table.forms)
        self.varies = any(
            f.unlike and self.forms[name].corner == "random" for name, f in table.fields.items()
        )
        """Whether `read` depends on its `draw`, so that its samples cannot be read once and kept."""
        self._standard: tuple[NDArray[Any], NDArray[Any]] | None = None
        if info and info.mean:
            self._standardise(np.array(info.mean) / source.scale, source.scale / np.array(info.std))
        for field in table.fields.values():
            if isinstance(field, ArrayField):
                expect_random_reads(field.values)

    def _standardise(self, mean: NDArray[Any], gain: NDArray[Any]) -> None:
        form = self.forms[DATA]
        if form.dtype is np.uint8:
            self.forms[DATA] = with_arithmetic(form, mean, gain)
        else:
            per_channel = (-1,) + (1,) * (len(form.stored) - 1)
            self._standard = mean.reshape(per_channel), gain.reshape(per_channel)
            self.forms[DATA] = replace(form, gain=None)

    def __len__(self) -> int:
        return self._samples

    def read(self, indices: Numbers, out: Mapping[str, NDArray[Any]], draw: int = 0) -> None:
        """Writes the samples as `forms` describes them, for those inputs that `out` names.

        Images that differ in size are cropped here. The 64 bits of `draw` and its row place a random crop.
        """
        rows = (indices + self._start) % self._samples if self._start else indices
        rows = self._rows(rows) if self._rows else rows
        for name, target in out.items():
            field = self._fields[name]
            if field.unlike:
                _read_crops(field, self.forms[name], rows, draw, target)
            elif name == DATA and self._standard:
                # Centring comes before the rounding to float32, which would lose a small spread around a
                # large mean.
                target[...] = (field.take(rows).reshape(target.shape) - self._standard[0]) * self._standard[1]
            else:
                field.read(rows, target)


def _read_crops(field: Field, form: Form, rows: Numbers, draw: int, out: NDArray[Any]) -> None:
    _, height, width = form.stored
    bits = mix(mix(rows.astype(np.uint64) + np.uint64(1)) ^ np.uint64(draw)).tolist()

    def work(part: range) -> None:
        for at in part:
            sample = field.sample(int(rows[at]))
            slack = sample.shape[1] - height, sample.shape[2] - width
            top, left = (0, 0) if form.corner == "top_left" else (slack[0] // 2, slack[1] // 2)
            if form.corner == "random":
                top, left = (bits[at] >> 32) % (slack[0] + 1), (bits[at] & 0xFFFFFFFF) % (slack[1] + 1)
            out[at] = sample[:, top : top + height, left : left + width]

    in_parts(len(rows), work)


def open_sets(data: DataSpec, info: DataInfo) -> dict[str, Dataset]:
    """Returns each phase's set. Raises InputError unless this host has the files that `info` describes."""
    tables = read_tables(data)
    for phase, table in tables.items():
        if difference := _difference(table, info.tables[phase], info):
            names = " or ".join(dict.fromkeys(str(field.path) for field in table.fields.values()))
            raise InputError(
                f"{names} is not the file that the job was started with: {difference}; "
                "every host needs the same copy",
                key=("data", *set_key(phase if phase in data.sources else TRAIN)),
            )
    sets = datasets_of(data, tables, info)
    return {phase: sets[phase] for phase in info.inputs}


def datasets_of(
    data: DataSpec, tables: Mapping[str, SampleTable], info: DataInfo | None
) -> dict[str, Dataset]:
    """Returns a set for each of these tables, and for the holdout if the training table is among them."""
    sources = {TEST: data.train.model_copy(update={"start": None})} | data.sources
    tables, parts = dict(tables), dict[str, Side]()
    if data.holdout and TRAIN in tables and TEST not in tables:
        train = tables[TRAIN]
        split = Holdout.of(len(train), data.holdout)
        parts = {TRAIN: (len(train) - split.held, split.train_rows), TEST: (split.held, split.test_rows)}
        tables[TEST] = replace(train, forms={name: for_testing(form) for name, form in train.forms.items()})
    return {phase: Dataset(table, sources[phase], info, parts.get(phase)) for phase, table in tables.items()}


def _difference(table: SampleTable, expected: TableInfo, info: DataInfo) -> str | None:
    found = describe(table)
    if found.rows != expected.rows:
        return f"it has {found.rows:,} samples and not {expected.rows:,}"
    if found.sample_shape != expected.sample_shape:
        return f"its samples have the shape {list(found.sample_shape)} and not {list(expected.sample_shape)}"
    if table.known.classes != info.class_names:
        return "its class names differ"
    return "its values differ" if found != expected else None
