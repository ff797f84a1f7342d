"""The buckets that a member holds: the newest version of each, and what leads back to the one before."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pscluster.common.model.tensors import Model
from pscluster.common.protocol.view import Stamp
from pscluster.common.tables.gradient import Gradient
from pscluster.common.tables.table import RowTable, Undo
from pscluster.common.tables.terms import Keys, TableOptions


@dataclass(eq=False)
class RowVersion:
    """The version of some buckets. Buckets that have stepped together share one of these."""

    stamp: Stamp
    updates: tuple[int, ...]
    """How many updates each table has had. A table without a gradient misses one."""
    pending: tuple[int, ...] = ()
    before: "RowVersion | None" = None
    undo: Sequence[Undo | None] = ()


class RowStore:
    """Owns a member's tables, and each bucket's version. A bucket without one is empty, or being loaded."""

    def __init__(self, model: Model, buckets: int) -> None:
        self.tables = [RowTable(spec, model.seed, buckets) for spec in model.tables]
        self.versions: dict[int, RowVersion] = {}
        self._all = range(buckets)

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables)

    def holdings(self) -> dict[Stamp, list[int]]:
        held = defaultdict(list)
        for bucket, version in self.versions.items():
            for own in filter(None, (version, version.before)):
                held[own.stamp].append(bucket)
        return held

    def has(self, bucket: int, stamp: Stamp) -> bool:
        """Returns whether that is the bucket's newest version."""
        return bucket in self.versions and self.versions[bucket].stamp == stamp

    def advance(
        self,
        own: Sequence[int],
        stamp: Stamp,
        gradient: Gradient,
        buckets: Sequence[Keys],
        factor: float,
        pending: tuple[int, ...],
    ) -> RowVersion:
        """Steps the buckets in `own`, which are at one version. `buckets` has that of each key."""
        old = self.versions[own[0]]
        updates = tuple(n + bool(options) for n, options in zip(old.updates, gradient.options, strict=True))
        new = RowVersion(stamp, updates, pending, RowVersion(old.stamp, old.updates, old.pending))
        self.versions.update(dict.fromkeys(own, new))
        del old  # Its memory then serves the new one.
        new.undo = [
            table.update(keys, places, values, TableOptions(*options), count, factor) if len(keys) else None
            for table, (keys, values), places, options, count in zip(
                self.tables, gradient.rows, buckets, gradient.options, updates, strict=True
            )
        ]
        return new

    def roll_back(self, to: Stamp) -> None:
        """Forgets newer versions and other attempts at this one, as `Store.roll_back` does."""
        sharing = defaultdict(set)
        for bucket, version in self.versions.items():
            if version.stamp != to and version.stamp.step >= to.step:
                sharing[version].add(bucket)
        for version, buckets in sharing.items():
            before = version.before
            if before and (before.stamp == to or before.stamp.step < to.step):
                for table, undo in zip(self.tables, version.undo, strict=True):
                    if undo:
                        table.undo(undo, buckets)
                self.versions.update(dict.fromkeys(buckets, before))
            else:
                self.clear(buckets)

    def clear(self, buckets: Collection[int]) -> None:
        for bucket in buckets:
            self.versions.pop(bucket, None)
            for table in self.tables:
                table.clear(bucket)

    def keep_only(self, buckets: Collection[int]) -> None:
        self.clear([bucket for bucket in self._all if bucket not in buckets])
