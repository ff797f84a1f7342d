"""The run's folder, and a coordinator's thread that works on it in order and may be slow."""

from collections import deque

import numpy as np

from pscluster.common.model.plan import Plan
from pscluster.common.protocol import download
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import FROZEN
from pscluster.common.tables.frames import to_frames
from pscluster.common.tables.terms import buckets_of, keys_of, width
from pscluster.psserver.coordinator import events as e
from tests.simulation.oracle import Violation
from tests.simulation.state import State, check_state, frozen_bytes


class Folder:
    def __init__(self):
        self.checkpoints = {}
        """For each step, its stamp and its parts."""
        self.model = self.model_parts = None
        """The stamp of the final model, and its parts."""
        self.full_until = 0.0
        self.frozen = {}
        """The frozen tensors, by their digest."""


def put(file, block):
    file[block.asked.offset : block.asked.offset + len(block.data)] = block.data


class Disk:
    def __init__(self, process):
        self.process, self.world, self.folder = process, process.world, process.world.folder
        self._queue = deque()
        self._writers = {}
        self._loaded, self._frozen = None, bytearray()

    def submit(self, effect):
        self._queue.append(effect)
        if len(self._queue) == 1:
            self._take_time()

    def _take_time(self):
        self.process.after(self.world.rng.random() * self.world.schedule.disk_seconds, self._work)

    def _work(self):
        effect = self._queue[0]
        final = isinstance(effect, e.Commit) and self._writers[effect.stamp][0].final
        final = final and effect.stamp.step == self.world.oracle.model.steps
        if final and self.world.faults.pending:  # The job cannot end before every fault has had its turn.
            self.world.reached(effect.stamp.step, on_worker=False)
            return self.process.after(0.1, self._work)
        outcome = self._do(self._queue.popleft())
        if self._queue:
            self._take_time()
        for answer in outcome if isinstance(outcome, list) else filter(None, [outcome]):
            if isinstance(answer, m.Send):
                self.process.reply(*answer)
            else:
                self.process.feed(answer)

    def _do(self, effect):
        match effect:
            case e.Write(sender, m.SaveRows() as part, arrays):
                parts = self._writers[part.stamp][1]
                parts.setdefault(("rows", part.table), []).append(arrays[0].reshape(part.count, -1))
                return m.Send(sender, m.Stored(part.view))
            case e.Write(sender, m.RowsSaved() as part):
                self._writers[part.stamp][1]["updates"] = part.updates
                return m.Send(sender, m.Stored(part.view))
            case e.LoadRows(to, fetch, buckets):
                records = self._records(self._loaded, fetch.table, True)
                own = records[buckets_of(keys_of(records), buckets) == fetch.bucket][fetch.start :]
                following = fetch.start + 4 if len(own) > 4 else None
                version = self._loaded["updates"], self._loaded[0][0].pending
                return m.Send(
                    to, m.RowPart(fetch.view, fetch, len(own[:4]), following, *version), to_frames([own[:4]])
                )
            case e.Write(sender, part, arrays):
                self._writers[part.stamp][1][part.chunk] = part, arrays
                return m.Send(sender, m.Stored(part.view))
            case e.WriteBlock(stamp, part, follows):
                if isinstance(part, m.Block):
                    put(self._writers[stamp][1].setdefault(part.asked.file, bytearray()), part)
                return list(follows)
            case e.WriteFrozen(digest, block, follows, last):
                if not block.asked.offset:
                    self._frozen = bytearray()
                if self._frozen is None or self.world.clock.now < self.folder.full_until:
                    self._frozen = None
                    return e.FrozenStored(block.view, digest, "No space left on device")
                put(self._frozen, block)
                if not last:
                    return list(follows)
                if self._frozen != frozen_bytes(digest):
                    raise Violation("checkpoint", f"the frozen tensors that were saved are not {digest}")
                self.folder.frozen[digest] = bytes(self._frozen)
                self.world.seen["frozen stored"] += 1
                return e.FrozenStored(block.view, digest)
            case e.LoadBlock(read, digest):
                files = {FROZEN: self.folder.frozen[digest]} if read.file == FROZEN else self._loaded or {}
                data = files.get(read.file, b"")
                block = bytes(data[read.offset : read.offset + download.BLOCK_BYTES])
                return m.Send(read.reader, m.Block(read.view, read, len(data), block))
            case e.Begin(stamp):
                if stamp in self._writers:
                    raise Violation("checkpoint", f"{stamp} is begun twice")
                self._writers[stamp] = effect, {}
            case e.Commit(stamp):
                return e.Committed(stamp, self._commit(*self._writers.pop(stamp)))
            case e.Abandon(stamp):
                del self._writers[stamp]
            case e.FindCheckpoint(view):
                step = max(self.folder.checkpoints, default=None)
                stamp, self._loaded = self.folder.checkpoints.get(step, (None, None))
                if stamp and self.world.schedule.overlaps and self.world.schedule.update:
                    self.world.oracle.adopt(view.number, State.read(self._loaded))
                else:
                    self.world.oracle.loaded(view.number, stamp)
                return e.Found(view.number, step)
            case e.Load(to, view, stamp, chunk):
                part, arrays = self._loaded[chunk]
                return m.Send(to, m.Part(view, stamp, chunk, part.counts, part.pending), arrays)
        return None

    def _records(self, parts, table, with_state):
        none = np.empty((0, width(self.world.oracle.model.tables[table], with_state=with_state)), np.float32)
        return np.concatenate([none, *parts.get(("rows", table), ())])

    def _commit(self, begin, parts):
        plan, oracle = Plan(begin.model.tensors, begin.view.chunk_values), self.world.oracle
        if begin.model.worker_state and begin.view.overlaps:
            oracle.check_saved(begin.stamp, State.read(parts))
        elif begin.model.worker_state:
            check_state(oracle, begin.stamp, State.read(parts), "checkpoint")
        for chunk in () if begin.model.updates_on_workers else plan.chunks:
            part, arrays = parts.get(chunk, (None, ()))
            whole = len(arrays) == 1 + begin.with_state
            if not whole or not oracle.has_chunk(begin.stamp, plan.span(chunk), part.counts, arrays):
                raise Violation("checkpoint", f"chunk {chunk} of what was saved is not {begin.stamp}")
        records = [self._records(parts, table, begin.with_state) for table in range(len(begin.model.tables))]
        if records and not oracle.has_rows(begin.stamp, parts["updates"], records):
            raise Violation("checkpoint", f"the rows that were saved are not those of {begin.stamp}")
        if self.world.clock.now < self.folder.full_until:
            return "No space left on device"
        if begin.view.frozen and begin.view.frozen not in self.folder.frozen:
            if not self.folder.full_until:
                raise Violation("checkpoint", f"{begin.stamp} is saved without its frozen tensors")
            if begin.final:
                return "No such file"
        if begin.final:
            self.folder.model, self.folder.model_parts = begin.stamp, parts
        if begin.with_state:
            self.folder.checkpoints[begin.stamp.step] = begin.stamp, parts
            self.world.seen["checkpoint"] += 1
        return None
