"""Opens one of a job's sets without the others, for the tools that do not train."""

import os
from typing import NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.bundled import local_path
from pscluster.common.spec.data import DataSpec
from pscluster.worker.data.dataset import Dataset, datasets_of
from pscluster.worker.data.fetch.files import locate
from pscluster.worker.data.inspect import DataInfo, check_finite, inspect_data
from pscluster.worker.data.prepare import for_testing
from pscluster.worker.data.samples.form import TEST, TRAIN, Form
from pscluster.worker.data.samples.holdout import Holdout
from pscluster.worker.data.samples.table import Known, SampleTable
from pscluster.worker.data.sources import read_set


class Glance(NamedTuple):
    samples: int
    """For a kvfile, this is an estimate from its first record."""
    forms: dict[str, Form]


def _phase_with_files(data: DataSpec, phase: str) -> str:
    if phase == TEST and data.holdout:
        return TRAIN
    if phase not in data.sources:
        raise InputError(f"the job has no set named {phase}; it has {', '.join(data.sources)}", key=("data",))
    return phase


def glance(data: DataSpec, phase: str) -> Glance:
    """Describes a set from its headers and first records, with no download.

    CSV and text files are read whole. Raises InputError.
    """
    own = _phase_with_files(data, phase)
    tables = read_set(data, own, locate(data, own, download=False), None, glance=True)
    if phase in tables and not (data.holdout and phase == TRAIN and TEST not in tables):
        return Glance(len(tables[phase]), tables[phase].forms)
    train = tables[TRAIN]
    held = Holdout.of(len(train), data.holdout or 0).held
    if phase == TRAIN:
        return Glance(len(train) - held, train.forms)
    return Glance(held, {name: for_testing(form) for name, form in train.forms.items()})


def training_info(data: DataSpec, info: DataInfo | None) -> DataInfo | None:
    """Returns `info`.

    Without one, it inspects the training files if other samples cannot be read without them.
    """
    train = data.train
    if info or train.standardize or train.indexed or (train.kind == "text" and not train.vocabulary):
        return info or inspect_data(data.model_copy(update={"test": None, "tests": None}))
    # Without these files, columns go by their order and classes by their sorted names.
    names_things = train.kind in ("csv", "npy") or (train.kind == "images" and not train.classes)
    here = all(isinstance(f, str) and os.path.exists(local_path(f)) for f in train.files.values())
    if names_things and here and (train.kind != "images" or os.path.isdir(str(train.path))):
        return inspect_data(data.model_copy(update={"test": None, "tests": None}))
    return None


def class_names(data: DataSpec, info: DataInfo | None = None) -> tuple[str, ...]:
    """Returns the class names, or a text's vocabulary. There are none if the labels are plain numbers."""
    if info := training_info(data, info):
        return info.class_names
    if data.train.kind != "text":
        return tuple(data.train.classes or ())
    from pscluster.worker.data.formats.text import read_vocabulary

    only = data.model_copy(update={"train": data.train.model_copy(update={"path": None})})
    return read_vocabulary(locate(only, TRAIN)[TRAIN, "vocabulary"], data.train.encoding)


def open_alone(data: DataSpec, phase: str, info: DataInfo | None = None) -> tuple[Dataset, SampleTable]:
    """Returns one set, checked, and its table for `check_demands`. Its files need not be those of `info`.

    Given `info`, or if nothing depends on them, the training files are not needed. Raises InputError.
    """
    own, info = _phase_with_files(data, phase), training_info(data, info)
    known: Known | None = info.known if info else None
    tables = read_set(data, own, locate(data, own), known)
    check_finite(table := tables.get(phase, tables[own]))
    return datasets_of(data, tables, info)[phase], table
