"""Writing a checkpoint and the final model, so that a crash never leaves a part of one under its name."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol.download import FROZEN
from pscluster.common.protocol.messages import Block, Offered, Part, RowsSaved, SaveRows
from pscluster.common.protocol.view import Stamp
from pscluster.common.stored.checkpoint_format import (
    FORMAT,
    MANIFEST,
    PARTIAL,
    STATE,
    WEIGHTS,
    Manifest,
    StoredTensor,
    Summary,
    TableEntry,
    entries_of,
    frozen_path,
    list_checkpoints,
)
from pscluster.common.stored.runfolder import sync_folder, write_atomically
from pscluster.common.stored.table_files import TABLES, TableWriter, copy_export, put_in_place
from pscluster.common.stored.tensorfile import TensorFile, checksum, merge, seal
from pscluster.common.tables.frames import one_array
from pscluster.common.tables.terms import KEY_VALUES, width

Written = Part | SaveRows | RowsSaved | Offered | Block


class NotFinite(Exception):
    """The weights have diverged. They are not saved, or they would push out the checkpoints before them."""


def _check_finite(name: str, values: Floats) -> None:
    if not np.isfinite(values).all():
        raise NotFinite(name)


def remove_partial(folder: Path) -> None:
    for path in folder.glob(f"{PARTIAL}*"):
        shutil.rmtree(path, ignore_errors=True)


def sync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_block(path: Path, block: Block) -> None:
    with path.open("r+b" if block.asked.offset else "wb") as file:
        file.seek(block.asked.offset)
        file.write(block.data)


def write_frozen(folder: Path, digest: str, block: Block, *, last: bool) -> None:
    """Writes a block of the frozen tensors. The `last` gives the file its name, and an OSError removes it."""
    partial = folder / f"{PARTIAL}frozen-{os.getpid()}" / FROZEN  # A member chose the digest.
    try:
        if not block.size:
            raise OSError("the script has changed the frozen tensors since its loop")
        partial.parent.mkdir(parents=True, exist_ok=True)
        write_block(partial, block)
        if last:
            seal(partial)
            sync_file(partial)
            partial.rename(frozen_path(folder, digest))
            partial.parent.rmdir()
            sync_folder(folder)
    except OSError:
        shutil.rmtree(partial.parent, ignore_errors=True)
        raise


def _remove(path: Path) -> None:
    """Hides a checkpoint before deleting it, so that a crash leaves no part of it under its own name."""
    hidden = path.with_name(f"{PARTIAL}old-{path.name}-{os.getpid()}")
    shutil.rmtree(path.rename(hidden), ignore_errors=True)


class CheckpointWriter:
    """Owns one checkpoint's files until `commit`. The coordinator gives it a version's chunks, in any order.

    After OSError or `NotFinite`, `discard` removes every trace.
    """

    def __init__(
        self, folder: Path, stamp: Stamp, model: Model, plan: Plan, with_state: bool, frozen: str = ""
    ) -> None:
        """`frozen` is the digest of the frozen tensors."""
        self._folder, self._step, self._model, self._plan = folder, stamp.step, model, plan
        self._frozen, self._with_state = frozen, with_state
        self._summary: Summary | None = None
        self._partial = folder / f"{PARTIAL}{stamp.step}-{stamp.view}-{os.getpid()}"
        self._rows = [entries_of(model, tensor) for tensor in model.tensors]
        self._files: dict[str, TensorFile] = {}
        self._updates = [0] * len(model.tensors)
        self._pending: tuple[int, ...] = ()
        self._tables: list[TableWriter] = []
        self._table_updates: tuple[int, ...] = ()

    def write(self, part: Written, arrays: Sequence[Floats]) -> None:
        if not self._partial.exists():
            self._create()
        if isinstance(part, Offered):
            self._summary = msgspec.json.decode(part.summary, type=Summary)
            if self._summary.not_finite:
                raise NotFinite(self._summary.not_finite)
        elif isinstance(part, Block):
            write_block(self._partial / part.asked.file, part)
        elif isinstance(part, SaveRows):
            table = self._model.tables[part.table]
            records = one_array(arrays, part.count, width(table, with_state=self._with_state))
            _check_finite(table.name, records[:, KEY_VALUES : KEY_VALUES + table.dim])
            self._tables[part.table].write(records)
        elif isinstance(part, RowsSaved):
            self._table_updates = part.updates
        else:
            self._write_chunk(part, arrays)

    def _create(self) -> None:
        self._partial.mkdir(parents=True)
        if self._model.updates_on_workers:  # A worker gives whole files.
            return
        for name in (WEIGHTS, STATE) if self._with_state else (WEIGHTS,):
            entries = [entry for rows in self._rows for file, entry in rows if file == name]
            self._files[name] = TensorFile.create(self._partial / name, entries)
        self._tables = [
            TableWriter(self._partial / TABLES, table, self._model.seed, self._with_state)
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
        source = self._partial / "export"
        if self._frozen and self._model.stores_frozen:
            merge([frozen_path(self._folder, self._frozen), self._partial / WEIGHTS], source)
        elif self._with_state:
            shutil.copyfile(self._partial / WEIGHTS, source)
        else:
            source = self._partial / WEIGHTS
        sync_file(source)
        shutil.move(source, path)
        sync_folder(path.parent)

    def _export_tables(self, target: Path) -> None:
        source = self._partial / TABLES
        for table in self._tables:
            table.finish()
        if self._with_state:
            source = self._partial / "exported-tables"
            copy_export(self._partial / TABLES, source)
        put_in_place(source, target)

    def commit(self, keep: int) -> Path:
        """Gives the checkpoint its name. Once it is durable, all but the newest `keep` are removed."""
        model, summary, sums = self._model, self._summary, {}
        for file_path in sorted(self._partial.glob("*.safetensors")):
            sync_file(file_path)
            sums[file_path.name] = checksum(file_path)
        rule = model.rule
        tensors = [
            StoredTensor(t.name, t.shape, n, t.kind, t.dtype)
            for t, n in zip(model.tensors, self._updates, strict=True)
        ]
        if summary and model.updates_on_workers:
            rule, tensors = summary.rule, summary.tensors
        for file_path in (own for table in self._tables for own in table.finish()):
            sums[str(file_path.relative_to(self._partial))] = checksum(file_path)
        triples = zip(model.tables, self._tables, self._table_updates, strict=True)
        tables = tuple(TableEntry(t.name, t.dim, t.rule, writer.rows, n) for t, writer, n in triples)
        manifest = Manifest(
            FORMAT,
            *(self._step, rule, model.batch, model.seed, model.samples, tensors, sums),
            pending=self._pending or msgspec.UNSET,
            tables=tables or msgspec.UNSET,
            shuffle=model.shuffle,
            last_batch=model.last_batch,
            classes=model.classes,
            setup=model.setup,
            script_seed=model.script_seed,
            subset=model.subset or msgspec.UNSET,
            frozen=self._frozen or msgspec.UNSET,
            open_ended=bool(summary and summary.open_ended) or msgspec.UNSET,
            pieces=model.pieces,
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
