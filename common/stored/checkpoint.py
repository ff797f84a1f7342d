"""Checkpoints on disk. They hold whole tensors by name, so they do not depend on the cluster's layout.

    checkpoints/step-00001000/model.safetensors      the weights and buffers
                              optimizer.safetensors  "fc1.weight/exp_avg", ..., and hidden tensors
                              manifest.json          the step, the settings and both files' SHA-256
                              tables/                embedding tables, if any; see `table_files`

A checkpoint is written under a hidden name and renamed when all of it is on the disk.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import numpy as np

from pscluster.common.errors import InputError, Key
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, LastBatch, Model, TensorSpec, tensor_difference
from pscluster.common.optim.rules import RULES
from pscluster.common.protocol.messages import Part, RowsSaved, SaveRows
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import Natural, Stamp
from pscluster.common.stored.runfolder import sync_folder, write_atomically
from pscluster.common.stored.table_files import TABLES, BucketReader, TableWriter, copy_export, put_in_place
from pscluster.common.stored.tensorfile import TensorFile, checksum
from pscluster.common.tables.frames import one_array
from pscluster.common.tables.terms import KEY_VALUES, width

FORMAT = 3
WEIGHTS, STATE, MANIFEST = "model.safetensors", "optimizer.safetensors", "manifest.json"
ANOTHER_ORDER = "and in another order some samples would be repeated and others left out"
_PARTIAL = ".partial-"
_ORDER_FIELDS: tuple[tuple[str, Key, str], ...] = (
    ("batch", ("train", "batch"), "batches of {}"),
    ("seed", ("train", "seed"), "the seed {}"),
    ("samples", ("data", "train"), "{} training samples"),
    ("shuffle", ("train", "shuffle"), "shuffle={}"),
    ("last_batch", ("train", "wrap"), "a {} batch at each epoch's end"),
)
"""What decides the samples of each step: the manifest's field, the job's key, and the value in words."""


class StoredTensor(msgspec.Struct, frozen=True):
    name: str
    shape: tuple[Natural, ...]
    updates: Natural
    kind: str
    dtype: str


class TableEntry(msgspec.Struct, frozen=True):
    name: str
    dim: Natural
    rule: str
    rows: Natural
    updates: Natural


class Manifest(msgspec.Struct, frozen=True):
    format: int
    step: Natural
    rule: str
    batch: int
    seed: int
    samples: int | None
    tensors: list[StoredTensor]
    sha256: dict[str, str]
    manifest_sha256: str = ""
    """Of this manifest's compact JSON, with this field empty."""
    pending: tuple[Natural, ...] | msgspec.UnsetType = msgspec.UNSET
    """In async mode, the batches that later ones had overtaken, if there were any."""
    tables: tuple[TableEntry, ...] | msgspec.UnsetType = msgspec.UNSET
    shuffle: bool | msgspec.UnsetType = msgspec.UNSET
    """This field and those below are the `Model`'s. They are there from format 3 on."""
    last_batch: LastBatch | msgspec.UnsetType = msgspec.UNSET
    classes: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET
    setup: str | msgspec.UnsetType = msgspec.UNSET
    script_seed: int | msgspec.UnsetType = msgspec.UNSET

    def sealed(self) -> "Manifest":
        blank = msgspec.json.encode(msgspec.structs.replace(self, manifest_sha256=""))
        return msgspec.structs.replace(self, manifest_sha256=hashlib.sha256(blank).hexdigest())


class _Versioned(msgspec.Struct):
    format: int


class Corrupt(Exception):
    """A checkpoint that is not as it was written."""


class NotFinite(Exception):
    """Weights that have diverged. They are not saved, or they would push out the checkpoints before them."""


def _check_finite(name: str, values: Floats) -> None:
    if not np.isfinite(values).all():
        raise NotFinite(name)


def _rows(model: Model, tensor: TensorSpec) -> list[tuple[str, TensorSpec]]:
    """The file and the entry of a tensor's values, and then of each row of its optimiser state."""
    state = RULES[model.rule].state if tensor.kind == "param" else ()
    return [
        (STATE if tensor.hidden else WEIGHTS, tensor),
        *((STATE, TensorSpec(f"{tensor.name}/{row}", tensor.shape)) for row in state),
    ]


def list_checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """(step, path), the newest first."""
    paths = folder.iterdir() if folder.is_dir() else ()
    named = [(re.fullmatch(r"step-(\d+)", path.name), path) for path in paths]
    return sorted(((int(match[1]), path) for match, path in named if match), reverse=True)


def newest_step(folder: Path) -> int:
    """0 if there is no checkpoint."""
    return max((step for step, _ in list_checkpoints(folder)), default=0)


def stored_script_seed(folder: Path) -> int | None:
    """All checkpoints of a run have the same, so none needs to be verified."""
    for _, path in list_checkpoints(folder):
        with contextlib.suppress(OSError, ValueError):
            return msgspec.json.decode((path / MANIFEST).read_bytes(), type=Manifest).script_seed or None
    return None


def remove_partial(folder: Path) -> None:
    for path in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(path, ignore_errors=True)


def _remove(path: Path) -> None:
    """By way of a hidden name, so that a crash leaves no part of a checkpoint under its own."""
    hidden = path.with_name(f"{_PARTIAL}old-{path.name}-{os.getpid()}")
    shutil.rmtree(path.rename(hidden), ignore_errors=True)


class CheckpointWriter:
    """Takes a version's chunks in any order. After OSError or `NotFinite`, `discard` removes every trace."""

    def __init__(self, folder: Path, stamp: Stamp, model: Model, plan: Plan, with_state: bool) -> None:
        self._folder, self._step, self._model, self._plan = folder, stamp.step, model, plan
        self._partial = folder / f"{_PARTIAL}{stamp.step}-{stamp.view}-{os.getpid()}"
        self._rows = [_rows(model, tensor) for tensor in model.tensors]
        self._names = (WEIGHTS, STATE) if with_state else (WEIGHTS,)
        self._files: dict[str, TensorFile] = {}
        self._updates = [0] * len(model.tensors)
        self._pending: tuple[int, ...] = ()
        self._tables: list[TableWriter] = []
        self._table_updates: tuple[int, ...] = ()

    def write(self, part: Part | SaveRows | RowsSaved, arrays: Sequence[Floats]) -> None:
        if not self._files:
            self._create()
        if isinstance(part, SaveRows):
            table = self._model.tables[part.table]
            records = one_array(arrays, part.count, width(table, with_state=STATE in self._names))
            _check_finite(table.name, records[:, KEY_VALUES : KEY_VALUES + table.dim])
            self._tables[part.table].write(records)
        elif isinstance(part, RowsSaved):
            self._table_updates = part.updates
        else:
            self._write_chunk(part, arrays)

    def _create(self) -> None:
        self._partial.mkdir(parents=True)
        for name in self._names:
            entries = [entry for rows in self._rows for file, entry in rows if file == name]
            self._files[name] = TensorFile.create(self._partial / name, entries)
        self._tables = [
            TableWriter(self._partial / TABLES, table, self._model.seed, STATE in self._names)
            for table in self._model.tables
        ]

    def _write_chunk(self, part: Part, arrays: Sequence[Floats]) -> None:
        self._pending = part.pending
        for segment, count in zip(self._plan.segments[part.chunk], part.counts, strict=True):
            self._updates[segment.tensor] = count
            _check_finite(self._model.tensors[segment.tensor].name, arrays[0][segment.start : segment.stop])
            for (file, entry), row in zip(self._rows[segment.tensor], arrays, strict=False):
                if file in self._files:
                    self._files[file].write(entry, segment.offset, row[segment.start : segment.stop])

    def export(self, path: Path) -> None:
        """Makes the weights a model file of their own. Call it before `commit`."""
        if self._tables:
            self._export_tables(path.parent / TABLES)
        source = self._partial / WEIGHTS
        if STATE in self._files:
            source = Path(shutil.copyfile(source, self._partial / "export"))
        with source.open("rb") as file:
            os.fsync(file.fileno())
        shutil.move(source, path)
        sync_folder(path.parent)

    def _export_tables(self, target: Path) -> None:
        source = self._partial / TABLES
        for table in self._tables:
            table.finish()
        if STATE in self._files:
            source = self._partial / "exported-tables"
            copy_export(self._partial / TABLES, source)
        put_in_place(source, target)

    def commit(self, keep: int) -> Path:
        """Older checkpoints beyond `keep` go only when this one is durable."""
        for file in self._files.values():
            file.sync()
        model = self._model
        tensors = [
            StoredTensor(t.name, t.shape, n, t.kind, t.dtype)
            for t, n in zip(model.tensors, self._updates, strict=True)
        ]
        sums = {name: checksum(self._partial / name) for name in self._files}
        for file_path in (own for table in self._tables for own in table.finish()):
            sums[str(file_path.relative_to(self._partial))] = checksum(file_path)
        triples = zip(model.tables, self._tables, self._table_updates, strict=True)
        tables = tuple(TableEntry(t.name, t.dim, t.rule, writer.rows, n) for t, writer, n in triples)
        manifest = Manifest(
            FORMAT,
            *(self._step, model.rule, model.batch, model.seed, model.samples, tensors, sums),
            pending=self._pending or msgspec.UNSET,
            tables=tables or msgspec.UNSET,
            shuffle=model.shuffle,
            last_batch=model.last_batch,
            classes=model.classes,
            setup=model.setup,
            script_seed=model.script_seed,
        )
        write_atomically(
            self._partial / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest.sealed())).decode()
        )
        sync_folder(self._partial)
        path = self._folder / f"step-{self._step:08d}"
        if not path.exists():  # Otherwise that step was saved in an earlier view, and is as good.
            self._partial.rename(path)
            sync_folder(self._folder)
        for _, old in list_checkpoints(self._folder)[keep:]:
            _remove(old)
        return path

    def discard(self) -> None:
        for file in self._files.values():
            file.close()
        shutil.rmtree(self._partial, ignore_errors=True)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        """Verifies every byte. Raises `Corrupt`, or InputError for a format of a later release."""
        self.path = path
        try:
            text = (path / MANIFEST).read_bytes()
            version = msgspec.json.decode(text, type=_Versioned).format
            if version > FORMAT:
                raise InputError(
                    f"{path} has format {version}; this pscluster reads up to {FORMAT}. Upgrade it"
                )
            self.manifest = msgspec.json.decode(text, type=Manifest)
            if self.manifest != self.manifest.sealed() or self.manifest.rule not in RULES:
                raise Corrupt(f"{MANIFEST} does not match its checksum")
            for name in dict.fromkeys((WEIGHTS, STATE, *self.manifest.sha256)):
                if checksum(path / name) != self.manifest.sha256.get(name):
                    raise Corrupt(f"{name} does not match its checksum")
            self._files = {name: TensorFile.open(path / name) for name in (WEIGHTS, STATE)}
        except FileNotFoundError as error:
            raise Corrupt(f"{os.path.relpath(error.filename, path)} is missing") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Corrupt(f"{MANIFEST} cannot be read: {error}") from None
        self._updates = {tensor.name: tensor.updates for tensor in self.manifest.tensors}
        self._tables = {table.name: table for table in self.manifest.tables or ()}
        self._readers: dict[int, BucketReader] = {}

    def check_fits(self, model: Model) -> None:
        """Raises InputError unless the job can go on from here."""
        manifest = self.manifest
        stored = [TensorSpec(tensor.name, tensor.shape) for tensor in manifest.tensors]
        fault = tensor_difference(model.tensors, stored) or self._type_difference(model)
        fault = self._table_difference(model) or fault
        was_local = manifest.rule.startswith("outer")
        if not fault and was_local != MODES[model.sync.mode].has_periods:
            fault = f"it was {'' if was_local else 'not '}taken in local mode, whose optimiser is another"
        if not fault and RULES[manifest.rule].state != RULES[model.rule].state:
            other = f"its optimiser is {manifest.rule}, not {model.rule}"
            fault = "only one of the two has a sync.outer with momentum" if was_local else other
        if fault:
            anew = "start a new run" if model.tables else "start a new run with model.weights"
            raise InputError(
                f"{self.path} is not of this job's model: {fault}. Resume with the job that wrote it, "
                f"or {anew}"
            )
        if manifest.step > model.steps:
            raise InputError(f"{self.path} is past the job's {model.steps} steps; raise train.steps")
        if manifest.step == model.steps and manifest.setup not in (msgspec.UNSET, model.setup):
            raise InputError(
                f"the script's optimiser or schedule has changed, and {self.path} leaves no step in which "
                "that could take effect; raise the number of steps, or undo the change"
            )
        for field, key, words in _ORDER_FIELDS if manifest.step else ():
            if (was := getattr(manifest, field)) not in (msgspec.UNSET, now := getattr(model, field)):
                problem = f"the run had {words.format(was)}, not {words.format(now)}, {ANOTHER_ORDER}"
                raise self.refusal(problem, model, key)
        if manifest.pending and (
            not MODES[model.sync.mode].hands_out_batches
            or manifest.step + len(manifest.pending) > model.steps
        ):
            raise InputError(
                f"at {self.path}, later batches had overtaken {len(manifest.pending)} that only async mode "
                f"can make up for; resume in that mode, to step {manifest.step + len(manifest.pending)} "
                "at least. Once that job has finished, it can be resumed in any mode"
            )

    def refusal(self, problem: str, model: Model, key: Key) -> InputError:
        """For a setting that cannot change within a run."""
        start = (
            f"load {self.path / WEIGHTS} in the script" if model.setup else f"--weights {self.path / WEIGHTS}"
        )
        cure = f"undo the change, or start a new run from these weights: {start}"
        if key == ("train", "batch"):
            cure += ". If memory is short, set train.micro_batch"
        return InputError(f"{problem}; {cure}", key=key)

    @property
    def pending(self) -> tuple[int, ...]:
        return self.manifest.pending or ()

    def _type_difference(self, model: Model) -> str | None:
        stored = {tensor.name: tensor for tensor in self.manifest.tensors}
        for tensor in model.tensors:
            found = stored[tensor.name]
            if found.dtype != tensor.dtype:
                return f"its tensor {tensor.name} is {found.dtype}, not {tensor.dtype}"
            if found.kind != tensor.kind:
                return (
                    f"its tensor {tensor.name} is {'' if found.kind == 'param' else 'not '}in the optimiser"
                )
        return None

    def _table_difference(self, model: Model) -> str | None:
        for table in model.tables:
            if (found := self._tables.get(table.name)) is None:
                return f"it has no table {table.name}"
            if found.dim != table.dim:
                return f"its table {table.name} has rows of {found.dim} values, not {table.dim}"
            if found.rule != table.rule:
                return f"the optimiser of its table {table.name} is {found.rule}, not {table.rule}"
        extra = self._tables.keys() - {table.name for table in model.tables}
        return f"it has an extra table {min(extra)}" if extra else None

    def table_updates(self, model: Model) -> tuple[int, ...]:
        return tuple(self._tables[table.name].updates for table in model.tables)

    def table(self, model: Model, index: int, buckets: int) -> BucketReader:
        if index not in self._readers:
            self._readers[index] = BucketReader(self.path / TABLES, model.tables[index], buckets)
        return self._readers[index]

    def read(self, model: Model, plan: Plan, chunk: int) -> tuple[tuple[int, ...], list[Floats]]:
        """A chunk's update counts, and its weights followed by its state."""
        arrays = np.zeros((1 + len(RULES[model.rule].state), plan.length(chunk)), np.float32)
        for index, start, stop, offset in plan.segments[chunk]:
            for row, (file, entry) in enumerate(_rows(model, model.tensors[index])):
                arrays[row, start:stop] = self._files[file].read(entry, offset, stop - start)
        return tuple(self._updates[model.tensors[s.tensor].name] for s in plan.segments[chunk]), list(arrays)

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def newest_sound(folder: Path, on_corrupt: Callable[[Path, Corrupt], None]) -> Checkpoint | None:
    for _, path in list_checkpoints(folder):
        try:
            return Checkpoint(path)
        except Corrupt as fault:
            on_corrupt(path, fault)
    return None
