"""Reading a checkpoint, and checking that a job can go on from it."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from pscluster.common.errors import InputError, Key
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import LOOP_STATE, MEAN, Floats, Model, TensorSpec, tensor_difference
from pscluster.common.optim.rules import RULES
from pscluster.common.protocol.modes import MODES
from pscluster.common.stored.checkpoint_format import (
    FORMAT,
    MANIFEST,
    STATE,
    WEIGHTS,
    Manifest,
    entries_of,
    frozen_path,
    list_checkpoints,
)
from pscluster.common.stored.decoding import decode_json
from pscluster.common.stored.table_files import TABLES, BucketReader
from pscluster.common.stored.tensorfile import Damaged, TensorFile, check_sealed, checksum

ANOTHER_ORDER = "and in another order some samples would be repeated and others left out"
_ORDER_FIELDS: tuple[tuple[str, Key, str], ...] = (
    ("batch", ("train", "batch"), "batches of {}"),
    ("seed", ("train", "seed"), "the seed {}"),
    ("samples", ("data", "train"), "{} training samples"),
    ("shuffle", ("train", "shuffle"), "shuffle={}"),
    ("last_batch", ("train", "wrap"), "a {} batch at each epoch's end"),
    ("subset", ("data", "train"), "the split of its data with the checksum {!r}"),
)
"""What decides the samples of each step: the manifest's field, the job's key, and the value in words."""


class _Versioned(msgspec.Struct):
    format: int


class Corrupt(Exception):
    """A checkpoint that is not as it was written."""


def newest_step(folder: Path) -> int:
    """Returns the step of the newest checkpoint, or 0 if there is none."""
    return max((step for step, _ in list_checkpoints(folder)), default=0)


def newest_manifest(folder: Path) -> Manifest | None:
    """Returns it without verifying it, for what all checkpoints of a run have in common."""
    for _, path in list_checkpoints(folder):
        with contextlib.suppress(OSError, ValueError):
            return decode_json((path / MANIFEST).read_bytes(), Manifest)
    return None


def stored_frozen(folder: Path) -> frozenset[str]:
    """Returns the digests of the frozen tensors that are stored."""
    return frozenset(path.stem.removeprefix("frozen-") for path in folder.glob(frozen_path(folder, "*").name))


class Checkpoint:
    """Owns the open files of one verified checkpoint. The coordinator reads it a chunk at a time."""

    def __init__(self, path: Path) -> None:
        """Verifies every byte. Raises `Corrupt`, or InputError for a format of a later release."""
        self.path = path
        self._files: dict[str, TensorFile] = {}
        try:
            text = (path / MANIFEST).read_bytes()
            version = decode_json(text, _Versioned).format
            if version > FORMAT:
                raise InputError(
                    f"{path} has format {version}; this pscluster reads up to {FORMAT}. Upgrade it"
                )
            self.manifest = decode_json(text, Manifest)
            if self.manifest != self.manifest.sealed() or self.manifest.rule not in RULES:
                raise Corrupt(f"{MANIFEST} does not match its checksum")
            # A manifest must not lead to a device, or to any file outside its folder.
            present = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}
            for name in dict.fromkeys((WEIGHTS, STATE, *self.manifest.sha256)):
                if name not in present:
                    raise Corrupt(f"{name[:200]} is missing")
                if checksum(path / name) != self.manifest.sha256.get(name):
                    raise Corrupt(f"{name} does not match its checksum")
            for name in (WEIGHTS, STATE):
                self._files[name] = TensorFile.open(path / name)
        except Damaged as why:
            self.close()
            raise Corrupt(f"{name} {why}") from None
        except FileNotFoundError as error:
            raise Corrupt(f"{os.path.relpath(error.filename, path)} is missing") from None
        except msgspec.DecodeError as error:
            raise Corrupt(f"{MANIFEST} cannot be read: {error}") from None
        self._updates = {tensor.name: tensor.updates for tensor in self.manifest.tensors}
        self._tables = {table.name: table for table in self.manifest.tables or ()}
        self._readers: dict[int, BucketReader] = {}

    def check_fits(self, model: Model) -> None:
        """Raises InputError unless the job can go on from here."""
        manifest = self.manifest
        fault = self._tensor_difference(model)
        fault = self._table_difference(model) or fault
        was_local = manifest.rule.startswith("outer")
        if not fault and was_local != MODES[model.sync.mode].has_periods:
            fault = f"it was {'' if was_local else 'not '}taken in local mode, whose optimiser is another"
        # A worker compares its optimiser itself, since a script may have had another in an earlier loop.
        if not (fault or model.updates_on_workers) and RULES[manifest.rule].state != RULES[model.rule].state:
            other = f"its optimiser is {manifest.rule}, not {model.rule}"
            fault = "only one of the two has a sync.outer with momentum" if was_local else other
        if not fault and manifest.rule == MEAN and not model.updates_on_workers:
            fault = "its optimiser is one that only workers can run, with cluster.update: workers"
        if not fault and manifest.open_ended and not model.worker_state:
            fault = "it was taken after the script's first loop"
        if not (fault or model.updates_on_workers):
            fault = self._absent_entry(model)
        if fault:
            anew = "start a new run" if model.tables else f"start a new run with {self._as_start(model)}"
            raise InputError(
                f"{self.path} is not of this job's model: {fault}. Resume with the job that wrote it, "
                f"or {anew}"
            )
        if manifest.step > model.steps and not manifest.open_ended:
            raise InputError(f"{self.path} is past the job's {model.steps} steps; raise train.steps")
        no_step_left = manifest.step == model.steps and not manifest.open_ended
        if no_step_left and manifest.setup not in (msgspec.UNSET, model.setup):
            raise InputError(
                f"the script's optimiser or schedule has changed, and {self.path} leaves no step in which "
                "that could take effect; raise the number of steps, or undo the change"
            )
        for field, key, words in _ORDER_FIELDS:
            was, now = getattr(manifest, field), getattr(model, field)
            if manifest.step and was not in (msgspec.UNSET, now):
                problem = f"the run had {words.format(was)}, not {words.format(now)}, {ANOTHER_ORDER}"
                raise self.refusal(problem, model, key)
        makes_up = MODES[model.sync.mode].hands_out_batches
        if manifest.pending and (not makes_up or manifest.step + len(manifest.pending) > model.steps):
            raise InputError(
                f"at {self.path}, later batches had overtaken {len(manifest.pending)} that only async mode "
                f"can make up for; resume in that mode, to step {manifest.step + len(manifest.pending)} "
                "at least. Once that job has finished, it can be resumed in any mode"
            )

    def refusal(self, problem: str, model: Model, key: Key) -> InputError:
        """Returns the error for a setting that cannot change within a run."""
        cure = f"undo the change, or start a new run with {self._as_start(model)}"
        if key == ("train", "batch"):
            cure += ". If memory is short, set train.micro_batch"
        return InputError(f"{problem}; {cure}", key=key)

    @property
    def pending(self) -> tuple[int, ...]:
        return self.manifest.pending or ()

    def _as_start(self, model: Model) -> str:
        """Says how a new run starts from these weights. Only a script has a `setup`."""
        path = self.path / WEIGHTS
        loosely = " with strict=False" if self.manifest.frozen else ""
        return f"a script that loads {path}{loosely}" if model.setup else f"--set model.weights={path}"

    def _tensor_difference(self, model: Model) -> str | None:
        """A frozen tensor is in the checkpoint only if the script has trained or edited it."""
        stored = {tensor.name: tensor for tensor in self.manifest.tensors}
        expected = [*(model.contents or model.tensors), *(own for own in model.frozen if own.name in stored)]
        if model.updates_on_workers:  # A worker also takes what it trains now from the frozen tensors.
            stored.pop(LOOP_STATE, None)
            expected = [own for own in expected if own.name in stored or not self.manifest.frozen]
        found = [TensorSpec(name, tensor.shape) for name, tensor in stored.items()]
        if fault := tensor_difference(expected, found):
            regrouped = "its optimiser had other parameters, or had them in other groups"
            return regrouped if LOOP_STATE in fault else fault
        for tensor in expected:
            dtype, kind = stored[tensor.name].dtype, stored[tensor.name].kind
            if dtype != tensor.dtype:
                return f"its tensor {tensor.name} is {dtype}, not {tensor.dtype}"
            if (kind == "param") != (tensor.kind == "param") and not model.updates_on_workers:
                return f"its tensor {tensor.name} is {'' if kind == 'param' else 'not '}in the optimiser"
        return None

    def _absent_entry(self, model: Model) -> str | None:
        """Names what `read` would not find, though the manifest lists it."""
        for tensor in model.tensors:
            entries = entries_of(model, tensor)
            for file, entry in entries if self._updates.get(tensor.name) else entries[:1]:
                if not self._files[file].has(entry):
                    return f"its {file} has no {entry.name} of that size"
        return None

    def check_frozen(self) -> None:
        """Raises InputError if the frozen tensors lie beside it, and are not as they were written."""
        path = frozen_path(self.path.parent, self.manifest.frozen or "")
        try:
            if os.path.isfile(path):
                check_sealed(path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except Damaged as why:
            raise InputError(
                f"{path} {why}; copy it again, or remove it and resume with the same base model, "
                "which is then stored anew"
            ) from None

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
        """Returns a chunk's update counts, and its weights followed by its optimiser's state."""
        arrays = np.zeros((1 + len(RULES[model.rule].state), plan.length(chunk)), np.float32)
        for index, start, stop, offset in plan.segments[chunk]:
            for row, (file, entry) in enumerate(entries_of(model, model.tensors[index])):
                if not row or self._updates[model.tensors[index].name]:  # All state starts at zero.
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
