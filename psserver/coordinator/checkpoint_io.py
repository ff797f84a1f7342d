"""The coordinator's thread for checkpoints, so that neither steps nor view changes wait for the disk."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from pscluster.common.errors import InputError
from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import BLOCK_BYTES, FROZEN
from pscluster.common.protocol.messages import Send
from pscluster.common.protocol.view import Stamp, View
from pscluster.common.stored.checkpoint import Checkpoint, Corrupt, newest_sound
from pscluster.common.stored.checkpoint_format import MANIFEST, frozen_path
from pscluster.common.stored.checkpoint_writer import (
    CheckpointWriter,
    NotFinite,
    Written,
    remove_partial,
    write_frozen,
)
from pscluster.common.stored.runfolder import RunFolder
from pscluster.common.tables.frames import to_frames
from pscluster.common.tables.terms import Limits
from pscluster.psserver.coordinator import events as e

DiskAnswer = Send | e.Note | e.Found | e.Committed | e.FrozenStored | e.End | BaseException


def _in_words(error: OSError) -> str:
    place = error.filename2 or error.filename
    return f"{error.strerror or error} ({place})" if place else error.strerror or str(error)


class CheckpointIO:
    """Owns the open checkpoint files, and the thread that reads and writes them. `Leadership` gives it work.

    It carries out effects in order, and passes the answers to `report`, from its own thread.
    """

    def __init__(self, folder: RunFolder, keep: int, report: Callable[[DiskAnswer], None]) -> None:
        self._folder, self._keep, self._report = folder, keep, report
        self._queue: queue.SimpleQueue[e.DiskEffect | None] = queue.SimpleQueue()
        self._writers: dict[Stamp, tuple[e.Begin, CheckpointWriter]] = {}
        self._errors: dict[Stamp, str] = {}
        self._plan: Plan | None = None
        self._loaded: tuple[Checkpoint, Model, Plan] | None = None
        self._thread = threading.Thread(target=self._run, name="disk", daemon=True)
        self._thread.start()

    def submit(self, effect: e.DiskEffect) -> None:
        self._queue.put(effect)

    def close(self, seconds: float) -> None:
        self._queue.put(None)
        self._thread.join(seconds)

    def _run(self) -> None:
        with contextlib.suppress(OSError):  # Where cores are short, steps come first.
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), os.nice(0) + 10)
        try:
            remove_partial(self._folder.checkpoints)
            while (effect := self._queue.get()) is not None:
                self._do(effect)
            for _, writer in self._writers.values():
                writer.discard()
        except BaseException as error:
            self._report(error)

    def _do(self, effect: e.DiskEffect) -> None:
        match effect:
            case e.Begin(stamp, view, model, with_state):
                plan = self._plan_of(view, model)
                writer = CheckpointWriter(
                    self._folder.checkpoints, stamp, model, plan, with_state, view.frozen
                )
                self._writers[stamp] = effect, writer
            case e.Write(sender, part, arrays):
                self._write(part.stamp, part, arrays)
                self._report(Send(sender, m.Stored(part.view)))
            case e.WriteBlock(stamp, part, follows):
                self._write(stamp, part, ())
                for send in follows:
                    self._report(send)
            case e.WriteFrozen():
                self._write_frozen(effect)
            case e.LoadBlock(read, digest):
                self._report(Send(read.reader, self._block(read, digest)))
            case e.Commit(stamp):
                self._report(e.Committed(stamp, self._commit(stamp)))
            case e.Abandon(stamp):
                self._errors.pop(stamp, None)
                self._writers.pop(stamp)[1].discard()
            case e.FindCheckpoint(view, model):
                try:
                    self._report(e.Found(view.number, self._find(view, model)))
                except InputError as error:
                    self._report(e.End("failed", str(error), refused=True))
                except OSError as error:
                    self._report(e.End("failed", str(error)))
            case e.Load(to, number, stamp, chunk) if self._loaded:
                checkpoint, model, plan = self._loaded
                counts, arrays = checkpoint.read(model, plan, chunk)
                self._report(Send(to, m.Part(number, stamp, chunk, counts, checkpoint.pending), arrays))
            case e.LoadRows(to, fetch, buckets) if self._loaded:
                checkpoint, model, _ = self._loaded
                reader = checkpoint.table(model, fetch.table, buckets)
                records, following = reader.read(fetch.bucket, fetch.start, Limits().part_bytes)
                version = checkpoint.table_updates(model), checkpoint.pending
                rows = m.RowPart(fetch.view, fetch, len(records), following, *version)
                self._report(Send(to, rows, to_frames([records])))

    def _write(self, stamp: Stamp, part: Written, arrays: Sequence[Floats]) -> None:
        if stamp in self._errors:
            return
        writer = self._writers[stamp][1]
        try:
            writer.write(part, arrays)
        except OSError as error:
            self._errors[stamp] = _in_words(error)
            writer.discard()
        except NotFinite as tensor:
            why = self._errors[stamp] = f"{tensor} is not finite at step {stamp.step}; lower the rate"
            self._report(e.End("failed", why))

    def _write_frozen(self, write: e.WriteFrozen) -> None:
        view = write.block.view
        try:
            write_frozen(self._folder.checkpoints, write.digest, write.block, last=write.last)
        except OSError as error:
            self._report(e.Note("error", f"the frozen tensors could not be saved: {_in_words(error)}"))
            return self._report(e.FrozenStored(view, write.digest, _in_words(error)))
        for answer in [e.FrozenStored(view, write.digest)] if write.last else write.follows:
            self._report(answer)

    def _block(self, read: m.Read, digest: str) -> m.Block:
        """Reads a block of the frozen tensors, or of a file that the checkpoint's manifest vouches for."""
        checkpoint = self._loaded[0] if self._loaded else None
        if read.file == FROZEN:
            path = frozen_path(self._folder.checkpoints, digest)
        elif checkpoint and read.file in (MANIFEST, *checkpoint.manifest.sha256):
            path = checkpoint.path / read.file
        else:
            return m.Block(read.view, read, 0, b"")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = os.pread(file.fileno(), BLOCK_BYTES, min(read.offset, size))
            return m.Block(read.view, read, size, data)

    def _plan_of(self, view: View, model: Model) -> Plan:
        self._plan = self._plan or Plan(model.tensors, view.chunk_values)
        return self._plan

    def _commit(self, stamp: Stamp) -> str | None:
        """Returns what went wrong, if anything did. A final model counts even without its checkpoint."""
        begin, writer = self._writers.pop(stamp)
        exported = False
        try:
            if stamp in self._errors:
                return self._errors.pop(stamp)
            if begin.final:
                writer.export(self._folder.model)
                exported = True
            if begin.with_state:
                name = Path(*writer.commit(self._keep).parts[-2:])
                self._report(
                    e.Note("checkpoint", f"step {stamp.step} is saved in {name}", {"step": stamp.step})
                )
        except OSError as error:
            if not exported:
                return _in_words(error)
            self._report(e.Note("error", f"the model is saved, but not its checkpoint: {_in_words(error)}"))
        finally:
            writer.discard()
        return None

    def _find(self, view: View, model: Model) -> int | None:
        if self._loaded:
            self._loaded[0].close()
            self._loaded = None
        checkpoint = newest_sound(self._folder.checkpoints, self._set_aside)
        if checkpoint is None:
            return None
        self._loaded = checkpoint, model, self._plan_of(view, model)
        checkpoint.check_fits(model)
        for index in range(len(model.tables)):  # Here, since no server's wait for a part may be long.
            checkpoint.table(model, index, len(view.placement))
        return checkpoint.manifest.step

    def _set_aside(self, path: Path, fault: Corrupt) -> None:
        """Renames a corrupt checkpoint. If it counted among those kept, it would push out a sound one."""
        aside = path.rename(path.with_name(f"corrupt-{path.name}-{time.time_ns() // 10**6}"))
        self._report(
            e.Note("warning", f"checkpoint {path.name} is corrupt ({fault}); it is now {aside.name}")
        )
