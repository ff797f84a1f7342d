"""Whether a job can go on from a run: each change either takes effect from the checkpoint on, or is refused.

`Checkpoint.check_fits` covers what a checkpoint records. This module adds what only the run's job.yaml and
data.json can tell.
"""

import itertools
import os
import shlex
from collections.abc import Iterator
from typing import Any

import msgspec

from pscluster.common.errors import InputError, Key
from pscluster.common.model.tensors import Model
from pscluster.common.spec.job import JobSpec
from pscluster.common.spec.load import load_job
from pscluster.common.stored.checkpoint import ANOTHER_ORDER, Checkpoint, newest_sound
from pscluster.common.stored.runfolder import RunFolder
from pscluster.worker.data.inspect import DataInfo, stored_data
from pscluster.worker.data.samples.form import TRAIN

_ORDER_KEYS: list[Key] = [
    *(("train", key) for key in ("batch", "seed", "shuffle", "wrap")),
    *(("data", "train", key) for key in ("start", "stride", "streams", "window")),
    ("data", "local"),
]
_START_KEYS = {"weights", "init", "bias_init", "initial_accumulator_value", "test_at_start"}
"""Keys of these names act only at step 0."""
_TRAINING_KEYS: list[Key] = [
    *(("model", key) for key in ("layers", "loss")),
    *(("data", "train", key) for key in ("scale", "standardize", "mean", "std", "crop", "resize", "color")),
    ("optimizer",),
    ("sync",),
]
"""A change of these keys takes effect only if there are steps left."""


def check_resumable(
    folder: RunFolder, spec: JobSpec, model: Model | None, data: DataInfo | None
) -> tuple[DataInfo | None, list[str]]:
    """Raises InputError, or returns the data as the run knows it, and notices.

    A script declares its model only once it runs, so its `model` and `data` are None here.
    """
    corrupt: list[str] = []
    checkpoint = newest_sound(folder.checkpoints, lambda path, fault: corrupt.append(f"{path}: {fault}"))
    if checkpoint is None:
        if corrupt:
            raise InputError(
                f"no checkpoint is sound: {'; '.join(corrupt)}. Remove them to start from step 0"
            )
        if folder.model.exists():
            raise InputError(
                f"{folder.path} has a model but no checkpoint, and starting again would replace it; "
                f"start a new run with --set model.weights={folder.model}"
            )
        return data, [f"{folder.path} has no checkpoint, so the job starts from step 0"]
    checkpoint.close()
    checkpoint.check_frozen()
    if model is None:
        return data, _check_arguments(folder, spec)
    checkpoint.check_fits(model)
    stored, earlier = stored_data(folder), _earlier_job(folder)
    _check_classes(checkpoint, stored, spec, model)
    if earlier:
        _check_keys(checkpoint, earlier, spec, model)
    if data and stored:
        _check_data(checkpoint, stored, data, spec)
        # The weights suit the run's statistics, even if some values have been corrected since.
        same_scale = (
            earlier and earlier.data and spec.data and earlier.data.train.scale == spec.data.train.scale
        )
        if same_scale and len(stored.mean) == len(data.mean):
            data = msgspec.structs.replace(data, mean=stored.mean, std=stored.std)
    return data, []


def _check_arguments(folder: RunFolder, spec: JobSpec) -> list[str]:
    """Returns a notice if the script's arguments change. Leaving all of them out is taken for a slip."""
    earlier = _earlier_job(folder)
    if earlier is None or earlier.args == spec.args:
        return []
    old, new = shlex.join(earlier.args), shlex.join(spec.args)
    if "args" not in spec.model_fields_set:
        raise InputError(
            f"the run's script had arguments, and now has none. Add `-- {old}` to keep them, "
            "or --set 'args=[]' to go on without"
        )
    return [f"the script's arguments are now: {new or 'none'}; the run had: {old or 'none'}"]


def _earlier_job(folder: RunFolder) -> JobSpec | None:
    """Returns the job that the run had, or None if its file is lost or broken."""
    try:
        return load_job(str(folder.job)).spec
    except InputError:
        return None


def _changes(old: Any, new: Any, key: Key = ()) -> Iterator[tuple[Key, Any, Any]]:
    """Yields the key, the old value and the new value of each difference between two jobs."""
    if isinstance(old, list) and isinstance(new, list) and key == ("model", "layers"):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from _changes(old.get(name), new.get(name), (*key, name))
    elif old != new:
        yield key, old, new


def _among(key: Key, sections: list[Key]) -> bool:
    return any(key[: len(section)] == section for section in sections)


def _has_moved(files: Any) -> bool:
    return bool(files) and not any(map(os.path.exists, [files] if isinstance(files, str) else files))


def _check_keys(checkpoint: Checkpoint, earlier: JobSpec, spec: JobSpec, model: Model) -> None:
    step = checkpoint.manifest.step
    for key, old, new in _changes(earlier.model_dump(mode="json"), spec.model_dump(mode="json")):
        was = f"the run had {msgspec.json.encode(old).decode()[:200]}"
        if _among(key, _ORDER_KEYS) and step:
            raise checkpoint.refusal(f"{was}, {ANOTHER_ORDER}", model, key)
        if key == ("optimizer", "style"):
            raise checkpoint.refusal(f"{was}, whose optimiser keeps its state in another form", model, key)
        if key[-1] in _START_KEYS and new and not (key == ("model", "weights") and _has_moved(old)):
            raise InputError(
                f"this acts only at step 0, and the run goes on from step {step}; "
                "set it to null, or drop --resume to start a new run",
                key=key,
            )
        if _among(key, _TRAINING_KEYS) and step == model.steps:
            raise InputError(
                f"{was}, and has no step left in which to change that; raise train.steps", key=key
            )


def _check_classes(checkpoint: Checkpoint, stored: DataInfo | None, spec: JobSpec, model: Model) -> None:
    """Refuses a change in the class that an output stands for. Only a list in the job can rename a class."""
    before = checkpoint.manifest.classes or (stored.class_names if stored else ())
    numbers = {name: number for number, name in enumerate(model.classes)}
    listed = bool(spec.data and spec.data.train.classes)
    for number, (old, new) in enumerate(zip(before, model.classes, strict=False)):
        if old != new and (old in numbers or new in before or not listed):
            names = ", ".join(before[:20]) + (", ..." if len(before) > 20 else "")
            raise InputError(
                f"output {number} of the run stands for {old!r}, and would come to stand for {new!r}. If a "
                f"class was only renamed, list the classes here in the run's order, which is [{names}]; "
                "otherwise drop --resume to start a new run",
                key=("data", "train", "classes"),
            )


def _check_data(checkpoint: Checkpoint, stored: DataInfo, data: DataInfo, spec: JobSpec) -> None:
    old, new, fault = stored.known, data.known, ""
    held_out = spec.data and spec.data.holdout and checkpoint.manifest.step
    if old.columns and new.columns and old.columns != new.columns:
        before, now = next((a, b) for a, b in itertools.zip_longest(old.columns, new.columns) if a != b)
        fault = f"the column {now!r} is where the run had {before!r}"
    elif changed := [name for name, keys in old.indexes.items() if new.indexes.get(name, keys) != keys]:
        fault = f"the input `{changed[0]}` has other keys than the run had, so they would get other rows"
    elif held_out and TRAIN in stored.tables and stored.tables[TRAIN] != data.tables[TRAIN]:
        fault = "the data has changed, so data.holdout might test on samples that the run has trained on"
    if fault:
        raise InputError(
            f"{fault}; restore the run's data, or drop --resume to start a new run", key=("data", "train")
        )
