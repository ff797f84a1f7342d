"""Opens one of a job's sets without the others, for the tools that do not train."""

import os
from typing import NamedTuple

from pscluster.common.errors import InputError
from pscluster.common.spec.bundled import local_path
from pscluster.common.spec.data import DataSpec
from pscluster.worker.data.dataset import Dataset, datasets_of
from pscluster.worker.data.fetch.files import locate
from pscluster.worker.data.inspect import DataInfo, check_finite, inspect_data
from pscluster.worker.data.samples.form import TEST, TRAIN, Form
from pscluster.worker.data.samples.table import SampleTable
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
    found = datasets_of(data, tables, None)[phase]
    return Glance(len(found), found.forms)


def training_info(data: DataSpec, info: DataInfo | None) -> DataInfo | None:
    """Returns `info` or, if other samples cannot be read without them, that of the training files."""
    if info:
        return info
    train = data.train
    needed = train.standardize or train.indexed or (train.kind == "text" and not train.vocabulary)
    # Without these files, columns go by their order and classes by their sorted names.
    class_folders = train.kind == "images" and not train.classes and os.path.isdir(str(train.path))
    here = all(isinstance(f, str) and os.path.exists(local_path(f)) for f in train.files.values())
    if needed or (here and (train.kind in ("csv", "npy") or class_folders)):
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
    tables = read_set(data, own, locate(data, own), info.known if info else None)
    check_finite(table := tables.get(phase, tables[own]))
    return datasets_of(data, tables, info)[phase], table
