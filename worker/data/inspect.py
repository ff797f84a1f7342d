"""Checks a job's data before any process starts, and sums up what workers must agree on."""

import math

import msgspec
import numpy as np

from pscluster.common.errors import InputError
from pscluster.common.spec.data import DataSpec, set_key
from pscluster.common.stored.decoding import decode_json
from pscluster.common.stored.runfolder import DATA_FORMAT, RunFolder
from pscluster.worker.data.samples.form import DATA, LABEL, TEST, TRAIN, Input
from pscluster.worker.data.samples.holdout import Holdout
from pscluster.worker.data.samples.table import Field, Known, SampleTable
from pscluster.worker.data.sources import read_tables

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SIZING_KEYS = ("crop", "resize", "window")


class TableInfo(msgspec.Struct, frozen=True):
    """What is needed to tell whether another host's file is the same one."""

    rows: int
    sample_shape: tuple[int, ...]
    """The shape of the first input, before any crop."""
    fingerprint: int
    varied: bool = False
    """Whether the samples differ in size."""


class DataInfo(msgspec.Struct, frozen=True):
    """What the launcher learns of a job's data, and workers check their own files against."""

    inputs: dict[str, dict[str, Input]]
    """The net's inputs, for each set."""
    train_samples: int
    test_samples: int
    known: Known = msgspec.field(default_factory=Known)
    mean: tuple[float, ...] = ()
    """`mean` and `std` standardise the scaled inputs along a sample's first axis, if the job asks."""
    std: tuple[float, ...] = ()
    tables: dict[str, TableInfo] = {}
    """Describes each set that has a table of its own."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Returns the shape of `data` or, without that, of the first input."""
        inputs = self.inputs[TRAIN]
        return inputs.get(DATA, next(iter(inputs.values()))).shape

    @property
    def class_names(self) -> tuple[str, ...]:
        """Returns the class names, or a text's characters. There are none if the labels are plain numbers."""
        return self.known.classes

    @property
    def columns(self) -> tuple[str, ...]:
        return self.known.columns


class _StoredData(msgspec.Struct):
    format: int
    data: msgspec.Raw


def stored_data(run: RunFolder) -> DataInfo | None:
    """Returns what a run learned of its data, if it has kept that. Raises InputError."""
    try:
        stored = decode_json(run.data.read_bytes(), _StoredData)
        if stored.format != DATA_FORMAT:
            raise InputError(f"{run.data} is from a newer pscluster; upgrade this one")
        info = decode_json(stored.data, DataInfo)
        shapes = [own.shape for inputs in info.inputs.values() for own in inputs.values()]
        if not (TRAIN in info.inputs and all(info.inputs.values()) and all(n > 0 for s in shapes for n in s)):
            raise msgspec.DecodeError("a set lacks its inputs")
        return info
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        problem = f"cannot read {run.data} ({error}); remove it, and the training data is read again"
        raise InputError(problem) from None


def describe(table: SampleTable) -> TableInfo:
    first = next(iter(table.fields.values()))
    return TableInfo(len(table), first.shape, table.fingerprint(), bool(first.unlike))


def inspect_data(data: DataSpec) -> DataInfo:
    """Fetches and checks the files, a piece at a time. Raises InputError with the key of the faulty one."""
    tables = read_tables(data, afresh=True)
    train = tables[TRAIN]
    for phase, source in data.sources.items():
        if all(getattr(source, key) == getattr(data.train, key) for key in _SIZING_KEYS):
            _check_alike(train, tables[phase], phase)
        check_finite(tables[phase])
    holdout = Holdout.of(len(train), data.holdout) if data.holdout and TEST not in tables else None
    held = holdout.held if holdout else 0
    mean, std = _statistics(train, data.train.scale, holdout) if data.train.standardize else ((), ())
    inputs = {phase: {name: form.input for name, form in t.forms.items()} for phase, t in tables.items()}
    return DataInfo(
        inputs=dict.fromkeys((TRAIN, TEST), inputs[TRAIN]) | inputs if held else inputs,
        train_samples=len(train) - held,
        test_samples=len(tables[TEST]) if TEST in tables else held,
        known=train.known,
        mean=mean,
        std=std,
        tables={phase: describe(table) for phase, table in tables.items()},
    )


def _check_alike(train: SampleTable, test: SampleTable, phase: str) -> None:
    for name in (name for name in train.fields if name in test.fields):
        own, due = test.forms[name].input.shape, train.forms[name].input.shape
        if own != due:
            what = {DATA: "samples", LABEL: "labels"}.get(name, f"values for `{name}`")
            raise InputError(
                f"the {what} of {test.fields[name].path} have the shape {list(own)}, and those of "
                f"{train.fields[name].path} have {list(due)}; the two sets must be alike",
                key=("data", *set_key(phase)),
            )


def check_finite(table: SampleTable) -> None:
    for name, field in table.fields.items():
        gain = table.forms[name].gain
        if not field.checked:
            _check_field(field, 1.0 if gain is None else float(np.abs(gain).max()))


def _check_field(field: Field, scale: float) -> None:
    limit = np.float64(_FLOAT32_MAX / max(scale, 1.0))
    if field.dtype.kind != "f" and limit > 2.0**64:
        return
    for start, run in field.scan():
        if not (-limit <= run.min() and run.max() <= limit):
            index = int((np.abs(run.astype(np.float64)) <= limit).argmin())
            row, position = divmod(index, run[0].size)
            value = float(run.flat[index])
            fault = "is too large for float32" if math.isfinite(value) else "is not a finite number"
            scaled = f" times {scale:g}" if scale != 1 and math.isfinite(value) else ""
            raise InputError(
                f"{field.place(start + row)}, value {position}: {value:g}{scaled} {fault}; "
                "correct or remove the row",
                key=field.key,
            )


def _statistics(
    table: SampleTable, scale: float, holdout: Holdout | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns mean and population deviation of the training rows, merged run by run in float64."""
    field, channels = table.fields[DATA], table.forms[DATA].stored[0]
    count, mean, squares = 0, np.zeros(channels), np.zeros(channels)
    for start, run in field.scan():
        if holdout:
            run = run[~holdout.is_held(np.arange(start, start + len(run)))]
        if len(run):
            values = run.reshape(len(run), channels, -1).astype(np.float64)
            added = values.size // channels
            centre = values.mean(axis=(0, 2))
            values -= centre[:, None]
            shift = centre - mean
            between = shift**2 * (count * added / (count + added))
            squares += np.square(values, out=values).sum(axis=(0, 2)) + between
            count += added
            mean += shift * (added / count)
    std = np.sqrt(squares / count)
    # A constant input has only rounding error for a deviation. It is centred and left at that.
    std = np.where(std <= 1e-12 * np.abs(mean), 1.0, std * abs(scale))
    return tuple((mean * scale).tolist()), tuple(std.tolist())
