"""A holder's tables through view changes and checkpoints. Servers and a worker that trains alone have one."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Refused, Send
from pscluster.common.protocol.view import Stamp, View
from pscluster.common.tables.frames import one_array, to_frames
from pscluster.common.tables.gradient import Gradient
from pscluster.common.tables.snapshot import RowSnapshot
from pscluster.common.tables.store import RowStore, RowVersion
from pscluster.common.tables.terms import Keys, Limits, bucket_chunks, keys_of, width

FETCHES = 8
"""How many buckets a new owner loads at once, each a part at a time."""


class TableKeeper:
    """Owns one member's `RowStore`, the fetches that fill it, and the snapshots that are read from it.

    A server's `Shard` calls it, and so does a worker that trains alone.
    """

    def __init__(self, member_id: str, model: Model, view: View, limits: Limits) -> None:
        self._id, self._limits, self._steps = member_id, limits, model.steps
        self.chunks = bucket_chunks(model, view)
        self.store = RowStore(model, len(self.chunks))

        # The fields below belong to one view, and `enter` resets them.
        self._view = view.number
        self.owned: set[int] = set()
        self.led: list[int] = []
        """The buckets whose primary this is."""
        self.full = False
        """Whether the tables have outgrown their memory, so that nothing more may be added."""
        self._target: Stamp | None = None
        self._asked: dict[int, m.FetchRows] = {}
        self._fetches: deque[tuple[str, m.FetchRows]] = deque()
        self._snapshots: list[RowSnapshot] = []
        self.enter(view)

    def enter(self, view: View) -> None:
        self._view = view.number
        owners = [view.owners(chunk) for chunk in self.chunks]
        self.owned = {bucket for bucket, ids in enumerate(owners) if self._id in ids}
        self.led = [bucket for bucket, ids in enumerate(owners) if ids[0] == self._id]
        self.full, self._target = False, None
        self._asked, self._fetches, self._snapshots = {}, deque(), []

    def holdings(self) -> tuple[tuple[Stamp, tuple[int, ...]], ...]:
        held = self.store.holdings().items()
        return tuple((stamp, tuple(self.chunks[bucket] for bucket in own)) for stamp, own in held)

    def figures(self) -> tuple[tuple[int, int], ...]:
        """Returns for each table the rows whose primary this is, and the bytes of all rows that are here."""
        return tuple((int(table.sizes[self.led].sum()), table.nbytes) for table in self.store.tables)

    # A view change.

    @property
    def restoring(self) -> bool:
        return bool(self._asked or self._fetches)

    def restore(self, restore: m.Restore) -> list[Send]:
        """Goes back to a version, and fetches the buckets that are lacking.

        One without a source is that of version 0, which has no rows.
        """
        store, self._target = self.store, restore.stamp
        store.roll_back(restore.stamp)
        lacking = sorted(bucket for bucket in self.owned if not store.has(bucket, restore.stamp))
        store.clear(lacking)
        for bucket in lacking:
            if source := restore.sources.get(self.chunks[bucket]):
                self._fetches.append((source, m.FetchRows(self._view, restore.stamp, bucket, 0, 0)))
            else:
                store.versions[bucket] = RowVersion(restore.stamp, (0,) * len(store.tables))
        return self._fetch(FETCHES)

    def serve(self, sender: str, fetch: m.FetchRows) -> list[Send]:
        if self._target is None and fetch.bucket in self.store.holdings().get(fetch.stamp, ()):
            self.store.roll_back(fetch.stamp)  # The fetch has overtaken this server's `Restore`.
        if not self.store.has(fetch.bucket, fetch.stamp) or fetch.table >= len(self.store.tables):
            raise Refused("a fetch of what is not here")
        records, following = self.scan(fetch.table, fetch.bucket, fetch.start, with_state=True)
        version = self.store.versions[fetch.bucket]
        part = m.RowPart(self._view, fetch, len(records), following, version.updates, version.pending)
        return [Send(sender, part, to_frames([records]))]

    def scan(self, table: int, bucket: int, start: int, *, with_state: bool) -> tuple[Floats, int | None]:
        """Returns a copy of some of a bucket's records, and where the next ones start."""
        own = self.store.tables[table]
        stop = start + max(1, self._limits.part_bytes // (4 * own.width))
        records = own.records(bucket)[start:stop, : width(own.spec, with_state=with_state)].copy()
        return records, stop if stop < own.sizes[bucket] else None

    def receive(self, sender: str, part: m.RowPart, arrays: Sequence[Floats]) -> list[Send]:
        asked, tables = part.asked, self.store.tables
        if self._asked.get(asked.bucket) != asked or len(part.updates) != len(tables):
            raise Refused("rows that were not asked for")
        table = tables[asked.table]
        records = one_array(arrays, part.count, table.width)
        if np.any(table.buckets_of(keys_of(records)) != asked.bucket):
            raise Refused("rows of another bucket")
        table.append(asked.bucket, records)
        if (sends := self._check_memory()) or self.full:
            return sends
        del self._asked[asked.bucket]
        following = (asked.table + 1, 0) if part.following is None else (asked.table, part.following)
        if following[0] < len(tables):
            self._fetches.appendleft((sender, m.FetchRows(self._view, asked.stamp, asked.bucket, *following)))
        else:
            self.store.versions[asked.bucket] = RowVersion(asked.stamp, part.updates, part.pending)
        return self._fetch(1)

    def _fetch(self, count: int) -> list[Send]:
        due = [self._fetches.popleft() for _ in range(min(count, len(self._fetches)))]
        self._asked.update((fetch.bucket, fetch) for _, fetch in due)
        return [Send(*pair) for pair in due]

    # Steps and checkpoints.

    def advance(
        self,
        own: Sequence[int],
        gradient: Gradient,
        buckets: Sequence[Keys],
        factor: float = 1.0,
        pending: tuple[int, ...] = (),
    ) -> list[Send]:
        """Steps all of the buckets that this member leads, or all that it keeps for one primary."""
        stamp = Stamp(self.store.versions[own[0]].stamp.step + 1, self._view)
        version = self.store.advance(own, stamp, gradient, buckets, factor, pending)
        for snapshot in self._snapshots:
            snapshot.keep(version.undo)
        return self._check_memory() if stamp.step < self._steps else []

    @property
    def newest(self) -> RowVersion:
        """The newest version of the buckets whose primary this member is."""
        return self.store.versions[self.led[0]]

    def can_save(self, step: int) -> bool:
        """Returns whether that version is here, or is yet to come."""
        versions = (self.newest, self.newest.before) if self.led else ()
        return not versions or any(version and version.stamp.step <= step for version in versions)

    def save(self, step: int, with_state: bool) -> None:
        """Begins a snapshot, if that version has been reached. `next_part` gives it out."""
        if self.led and self.newest.stamp.step >= step:
            chunks, size = [self.chunks[bucket] for bucket in self.led], self._limits.part_bytes
            self._snapshots.append(
                RowSnapshot(self._view, self.store.tables, chunks, self.newest, step, with_state, size)
            )

    def next_part(self) -> Send | None:
        if not self._snapshots:
            return None
        snapshot = max(self._snapshots, key=lambda s: s.kept_bytes) if self._crowded else self._snapshots[0]
        send = snapshot.next_part()
        if snapshot.done:
            self._snapshots.remove(snapshot)
        return send

    @property
    def may_go_on(self) -> bool:
        """Whether the step may be answered. If not, the disk has to catch up first, or memory is full."""
        return not self.full and not self._crowded

    @property
    def _crowded(self) -> bool:
        kept = sum(snapshot.kept_bytes for snapshot in self._snapshots)
        return kept > self._limits.least_spare_bytes and kept > self._limits.spare * self.store.nbytes

    def _check_memory(self) -> list[Send]:
        if self.full or not (reason := self._limits.excess(self.store.nbytes)):
            return []
        self.full = True
        return [Send(COORDINATOR, m.Full(self._view, reason))]
