"""Reads a job's sets as tables, once in each process. A format's reader is loaded when it is needed."""

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from pscluster.common.errors import InputError, Key
from pscluster.common.spec.data import DataSpec, SourceSpec, set_key
from pscluster.worker.data.fetch.files import blame, locate, stamp
from pscluster.worker.data.formats.arrays import read_idx, read_npy
from pscluster.worker.data.formats.csv.table import read_csv
from pscluster.worker.data.prepare import data_form, plain_form, preparing_keys
from pscluster.worker.data.samples.classes import number_classes
from pscluster.worker.data.samples.form import DATA, LABEL, TEST, TRAIN
from pscluster.worker.data.samples.table import ArrayField, Field, Known, SampleTable


def read_tables(data: DataSpec, *, afresh: bool = False) -> dict[str, SampleTable]:
    """Returns each phase's table, all with the same columns and classes.

    A holdout has a table of its own only if it is of a text.
    """
    if afresh:  # A stamp does not show a change to the files in a folder or a list.
        _read_tables.cache_clear()
    files = tuple((key, path, stamp(path)) for key, path in locate(data).items())
    return _read_tables(data.model_dump_json(), files)


@functools.lru_cache(maxsize=1)
def _read_tables(spec: str, files: tuple[tuple[Key, Path, object], ...]) -> dict[str, SampleTable]:
    """Reads the tables. The files' stamps are among the arguments so that a changed file is read again."""
    data, paths = DataSpec.model_validate_json(spec), {key: path for key, path, _ in files}
    tables: dict[str, SampleTable] = {}
    for phase in data.sources:
        tables |= read_set(data, phase, paths, tables[TRAIN].known if tables else None)
    return tables


def read_set(
    data: DataSpec, phase: str, paths: Mapping[Key, Path], known: Known | None, *, glance: bool = False
) -> dict[str, SampleTable]:
    """Returns a phase's table, and for a text with a holdout the test's. `known` is the training set's."""
    source, key = data.sources[phase], set_key(phase)
    given, holdout = known or Known(tuple(source.classes or ())), data.holdout if phase == TRAIN else None
    with blame("data", *key):
        tables = _read_main(source, _within(paths, key), given, holdout, glance)
        tables = [prepared(t, source, _within(paths, key), ("data", *key), phase == TRAIN) for t in tables]
        if known is not None and tables[0].known.classes and not known.classes and LABEL in tables[0].fields:
            raise InputError(
                f"{tables[0].fields[LABEL].place(0)}: the labels are class names, and the training set's are "
                "numbers; use one kind in both"
            )
        for name, extra in (source.extra or {}).items():
            own_key = (*key, "extra", name)
            with blame("extra", name):
                own = _within(paths, own_key)
                table = read_source(extra, own, Known(), glance=glance)
                table = prepared(table, extra, own, ("data", *own_key), phase == TRAIN)
                tables[0] = _joined(tables[0], name, table, check=not glance)
    return dict(zip((phase, TEST), tables, strict=False))


def read_source(
    source: SourceSpec, paths: Mapping[str, Path], known: Known, *, glance: bool = False
) -> SampleTable:
    """Returns a source's own fields, with no forms yet. A `glance` finds only shapes and a length."""
    return _read_main(source, paths, known, None, glance)[0]


def _within(paths: Mapping[Key, Path], key: Key) -> dict[str, Path]:
    return {str(place[-1]): path for place, path in paths.items() if place[:-1] == key}


def _read_main(
    source: SourceSpec, paths: Mapping[str, Path], known: Known, holdout: float | None, glance: bool
) -> list[SampleTable]:
    kind, classes = source.kind, known.classes
    if kind in ("idx", "npy"):
        return [_read_arrays(source, paths, classes)]
    path = paths["path"]
    if kind == "csv":
        return [read_csv(path, source, known)]
    if kind == "text":
        from pscluster.worker.data.formats.text import read_text

        return read_text(path, paths.get("vocabulary"), source, classes, holdout)
    if kind == "images":
        from pscluster.worker.data.formats.images import read_images

        return [read_images(path, paths.get("root"), source, classes, glance=glance)]
    if kind == "hdf5":
        from pscluster.worker.data.formats.hdf5 import read_hdf5

        return [SampleTable(read_hdf5(path, paths.get("root"), source, glance=glance), Known(classes))]
    from pscluster.worker.data.formats.records import Records

    return [SampleTable(Records(path, source, glance=glance).with_labels(), Known(classes))]


def prepared(
    table: SampleTable, source: SourceSpec, paths: Mapping[str, Path], key: Key, training: bool
) -> SampleTable:
    """Returns the table with its forms, and its fields with their keys in the job."""
    if DATA not in table.fields and (keys := preparing_keys(source)):
        has = ", ".join(table.fields)
        raise InputError(
            f"this prepares the input `data`, and the set has only {has}; remove it", key=(keys[0],)
        )
    forms = {}
    for name, field in table.fields.items():
        field.belongs_to(key)
        if name == DATA:
            forms[name] = data_form(field, source, paths, training=training)
        else:
            forms[name] = plain_form(field, None if source.kind == "hdf5" else (field.size,))
    return SampleTable(table.fields, table.known, forms)


def _check_lengths(one: Field, other: Field, unit: str = "") -> None:
    if one.rows != other.rows:
        problem = f"{one.path} has {one.rows:,} samples, and {other.path} has {other.rows:,}{unit}"
        raise InputError(f"{problem}; check that the two belong together")


def _joined(main: SampleTable, name: str, extra: SampleTable, *, check: bool) -> SampleTable:
    if check:
        _check_lengths(next(iter(extra.fields.values())), next(iter(main.fields.values())))
    names = {own: {DATA: name, LABEL: f"{name}_label"}.get(own, own) for own in extra.fields}
    if taken := (main.fields.keys() - {LABEL}) & set(names.values()):
        raise InputError(f"the set has an input named {min(taken)!r} already; choose another name")
    return SampleTable(
        main.fields | {names[own]: field for own, field in extra.fields.items()},
        replace(main.known, classes=()) if name == LABEL and LABEL in main.fields else main.known,
        main.forms | {names[own]: form for own, form in extra.forms.items()},
    )


def _read_array(source: SourceSpec, paths: Mapping[str, Path], key: str) -> ArrayField:
    with blame(key):
        if source.format_of(source.files[key]) == "npy":
            array = read_npy(paths[key])
        elif (array := read_idx(paths[key])).ndim == 3:
            array = array[:, None]  # IDX has no axis for the one channel of a grey image.
    return ArrayField(paths[key], array, key=(key,))


def _read_arrays(source: SourceSpec, paths: Mapping[str, Path], classes: tuple[str, ...]) -> SampleTable:
    inputs = _read_array(source, paths, "inputs")
    if inputs.dtype.kind in "US":
        raise InputError(f"{inputs.path} holds text; inputs must be numbers", key=inputs.key)
    if "labels" not in paths:
        return SampleTable({DATA: inputs}, Known(classes))
    labels = _read_array(source, paths, "labels")
    with blame("labels"):
        _check_lengths(inputs, labels, " labels")
        if labels.dtype.kind in "US":
            labels, classes = _numbered(labels, classes)
    return SampleTable({DATA: inputs, LABEL: labels}, Known(classes))


def _numbered(labels: ArrayField, classes: tuple[str, ...]) -> tuple[ArrayField, tuple[str, ...]]:
    if labels.size != 1:
        raise InputError(
            f"{labels.path} has the shape {list(labels.values.shape)}; give each sample one class name"
        )
    if labels.dtype.kind == "U":  # NumPy would make a string even of numbers that are no characters.
        points = (
            np.ascontiguousarray(labels.values).view(f"{labels.dtype.byteorder}u4").reshape(labels.rows, -1)
        )
        if (bad := ((points > 0x10FFFF) | (points >> 11 == 0xD800 >> 11)).any(axis=1)).any():
            raise InputError(
                f"{labels.place(int(bad.argmax()))}: the label is not text; write the file again"
            )
    names = labels.values.ravel().tolist()
    if labels.dtype.kind == "S":
        try:
            names = [name.decode() for name in names]
        except UnicodeDecodeError as error:
            raise InputError(
                f"{labels.place(names.index(error.object))}: the label is not UTF-8 text; save the labels as "
                "strings, such as numpy.char.decode(labels, 'cp1252')"
            ) from None
    numbers, classes = number_classes(names, classes, labels.place)
    return ArrayField(labels.path, numbers, key=labels.key), classes
