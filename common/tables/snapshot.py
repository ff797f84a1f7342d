"""One version of some buckets on its way to the coordinator, read from the tables while steps change them.

A step that overwrites a row which has yet to go hands over the old record. So only those are ever copied.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from pscluster.common.model.tensors import Floats
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.common.tables.frames import to_frames
from pscluster.common.tables.store import RowVersion
from pscluster.common.tables.table import RowTable, Undo
from pscluster.common.tables.terms import Keys, width


class _TableProgress:
    """Knows which rows of one table are yet to be sent, and keeps those that steps have overwritten."""

    def __init__(self, table: RowTable, sizes: Keys, with_state: bool, part_bytes: int) -> None:
        self._table, self._sizes = table, sizes
        self._width = width(table.spec, with_state=with_state)
        self._starts = np.cumsum(sizes) - sizes
        self.left = int(sizes.sum())
        """Rows that have not been sent."""
        self._taken = np.zeros(self.left, bool)
        self._kept: deque[Floats] = deque()
        self.kept_bytes = 0
        self._part_rows = max(1, part_bytes // (4 * self._width))
        self._unread = self._read()

    def keep(self, undo: Undo) -> None:
        old = np.flatnonzero((undo.rows >= 0) & (undo.rows < self._sizes[undo.buckets]))
        places = self._starts[undo.buckets[old]] + undo.rows[old]
        old = old[~self._taken[places]]
        self._taken[places] = True
        for start in range(0, len(old), self._part_rows):
            self._kept.append(undo.records[old[start : start + self._part_rows], : self._width])
            self.kept_bytes += self._kept[-1].nbytes

    def next_part(self) -> Floats:
        """Returns the next records to send. Kept rows go first, which frees their memory."""
        pieces, count = [], 0
        while count < min(self.left, -(-self._part_rows // 2)):
            if self._kept:
                pieces.append(self._kept.popleft())
                self.kept_bytes -= pieces[-1].nbytes
            else:
                pieces.append(next(self._unread))
            count += len(pieces[-1])
        self.left -= count
        return np.ascontiguousarray(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))

    def _read(self) -> Iterator[Floats]:
        for bucket, (first, size) in enumerate(zip(self._starts.tolist(), self._sizes.tolist(), strict=True)):
            for start in range(0, size, self._part_rows):
                taken = self._taken[first + start : first + min(start + self._part_rows, size)]
                rows = start + np.flatnonzero(~taken)
                taken[:] = True
                yield self._table.records(bucket)[rows, : self._width]


class RowSnapshot:
    """Gives out one version of the tables part by part, while steps go on. The keeper calls it."""

    def __init__(
        self,
        view: int,
        tables: Sequence[RowTable],
        chunks: Sequence[int],
        newest: RowVersion,
        step: int,
        with_state: bool,
        part_bytes: int,
    ) -> None:
        """`step` is that of the buckets' `newest` version, or of the one before it."""
        late = newest.stamp.step != step
        version = newest.before if late and newest.before else newest
        self._view, self._stamp, self._updates = view, version.stamp, version.updates
        self._chunks, self._sent = tuple(chunks), 0
        own = np.zeros(len(tables[0].sizes), bool)
        own[np.array(chunks) % len(own)] = True
        undos = newest.undo if late else [None] * len(tables)
        self._tables = [
            _TableProgress(table, (undo or table).sizes * own, with_state, part_bytes)
            for table, undo in zip(tables, undos, strict=True)
        ]
        self.keep(undos)
        self.done = False

    @property
    def kept_bytes(self) -> int:
        return sum(table.kept_bytes for table in self._tables)

    def keep(self, undos: Sequence[Undo | None]) -> None:
        for table, undo in zip(self._tables, undos, strict=True):
            if undo and table.left:
                table.keep(undo)

    def next_part(self) -> Send:
        """Returns the next message. The last one has no rows, and says how many there were."""
        unsent = [index for index, table in enumerate(self._tables) if table.left]
        if not unsent:
            self.done = True
            end = m.RowsSaved(self._view, self._stamp, self._chunks, self._sent, self._updates)
            return Send(COORDINATOR, end)
        index = max(unsent, key=lambda index: self._tables[index].kept_bytes)
        records = self._tables[index].next_part()
        self._sent += len(records)
        return Send(
            COORDINATOR, m.SaveRows(self._view, self._stamp, index, len(records)), to_frames([records])
        )
