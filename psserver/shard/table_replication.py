"""One server's buckets within one view: lookups, the sum of a group's pushes, and the step with its backups.

All buckets of one primary step together, so a step takes one message between any two members.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.accumulate import Accumulator
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.view import View
from pscluster.common.tables.frames import Frames, to_frames
from pscluster.common.tables.gradient import Gradient, mean_of
from pscluster.common.tables.keeper import TableKeeper
from pscluster.common.tables.terms import Keys


class RowMean(NamedTuple):
    """The mean gradient of the tables' rows, and the sum of its squares, which clipping needs."""

    gradient: Gradient
    squares: float


class RowReplicator:
    """Does for the tables' buckets what `Replicator` does for chunks. `SyncStep` or `AsyncStep` calls it."""

    def __init__(
        self, me: str, view: View, model: Model, keeper: TableKeeper, on_version: Callable[[int], list[Send]]
    ) -> None:
        """`on_version` is called with each step that the buckets whose primary this is have reached."""
        self._me, self._view, self._model = me, view.number, model
        self._keeper, self._on_version = keeper, on_version
        self._workers = {seat.member.id for seat in view.workers}
        self._by_primary: dict[str, list[int]] = defaultdict(list)
        backed = defaultdict(list)
        for bucket in sorted(keeper.owned):
            primary, *backups = view.owners(bucket)
            self._by_primary[primary].append(bucket)
            if primary == me:
                for backup in backups:
                    backed[backup].append(bucket)
        everything = np.arange(len(keeper.chunks))
        self._masks = {primary: np.isin(everything, own) for primary, own in self._by_primary.items()}
        self._backups = {backup: np.isin(everything, own) for backup, own in backed.items()}
        self._unconfirmed: set[str] | None = None
        self._pushes: dict[str, tuple[Gradient, float]] = {}
        """Each worker's gradient and its weight, until all of its group have pushed."""
        self.leads = bool(keeper.led)
        """Whether this server is the primary of any bucket."""
        self.first = keeper.chunks[min(keeper.led, default=0)]
        """The chunk that stands for all buckets led here, in pulls and replies."""

    @property
    def step(self) -> int:
        return self._keeper.newest.stamp.step

    @property
    def pending(self) -> tuple[int, ...]:
        return self._keeper.newest.pending

    def reply(self, step: int, handout: m.Handout | None = None) -> m.Values:
        """Tells a worker that it may look up rows of that version, or in async mode of a later one."""
        return m.Values(self._view, step, (self.first,), "unchanged", handout)

    def handle(self, sender: str, message: m.InView, arrays: list[Floats]) -> list[Send]:
        match message:
            case m.Lookup() if sender in self._workers:
                return [Send(sender, m.Rows(self._view, message.ticket), self._look_up(message, arrays))]
            case m.Scan(_, ticket, bucket, table, start) if sender in self._workers:
                if bucket not in self._keeper.led or table >= len(self._model.tables):
                    raise Refused("a scan of what is not here")
                records, following = self._keeper.scan(table, bucket, start, with_state=False)
                return [
                    Send(sender, m.Rows(self._view, ticket, len(records), following), to_frames([records]))
                ]
            case m.ForwardRows():
                return self._forward(sender, message, arrays)
            case m.ConfirmRows(_, step) if sender in (self._unconfirmed or ()) and step + 1 == self.step:
                self._unconfirmed = (self._unconfirmed or set()) - {sender}
                return []
        raise Refused(f"an unexpected {type(message).__name__}")

    def add(
        self, sender: str, push: m.PushRows, arrays: Sequence[Floats], accumulator: Accumulator
    ) -> RowMean | None:
        """Takes a worker's push, and returns the mean once all of the accumulator's workers have pushed.

        A mean that is not finite halts the accumulator, just as that of a chunk does.
        """
        workers = accumulator.workers
        if sender in self._pushes or sender not in workers:
            raise Refused("a push out of turn")
        gradient = Gradient.read(self._model.tables, push.counts, push.options, arrays)
        self._buckets(self._me, [rows.keys for rows in gradient.rows])
        self._pushes[sender] = gradient, push.weight
        if accumulator.halted or any(worker not in self._pushes for worker in workers):
            return None
        pushes = {worker: self._pushes.pop(worker) for worker in workers}
        mean = mean_of(self._model.tables, list(pushes.values()))
        if math.isfinite(squares := mean.squares()):
            return RowMean(mean, squares)
        accumulator.halt(
            w for w, (own, weight) in pushes.items() if weight and not math.isfinite(own.squares())
        )
        return None

    def apply(
        self, mean: RowMean, factor: float, pending: tuple[int, ...] = (), divisor: int = 1
    ) -> list[Send]:
        """Steps the buckets whose primary this is, and forwards the gradient to their backups.

        `divisor` lowers the rate of SGD's tables, for a gradient that others have overtaken.
        """
        gradient, step, sends = mean.gradient, self.step, []
        if divisor > 1:
            pairs = zip(self._model.tables, gradient.options, strict=True)
            slowed = ((o[0] / divisor, *o[1:]) if o and table.rule == "sgd" else o for table, o in pairs)
            gradient = gradient._replace(options=tuple(slowed))
        buckets = self._buckets(self._me, [rows.keys for rows in gradient.rows])
        for backup, mask in self._backups.items():
            part = gradient.take([np.flatnonzero(mask[own]) for own in buckets])
            forward = m.ForwardRows(self._view, step, part.counts, part.options, factor, pending)
            sends.append(Send(backup, forward, part.frames()))
        self._unconfirmed = set(self._backups)
        sends += self._keeper.advance(self._keeper.led, gradient, buckets, factor, pending)
        return sends + self._on_version(step + 1)

    def settled(self) -> bool:
        """Returns True once for each `apply`: when every copy has it, and there is memory for the next."""
        if self._unconfirmed != set() or not self._keeper.may_go_on:
            return False
        self._unconfirmed = None
        return True

    def _look_up(self, lookup: m.Lookup, arrays: Sequence[Floats]) -> list[Floats]:
        tables, frames = self._keeper.store.tables, Frames(arrays)
        if len(lookup.counts) != len(tables):
            raise Refused("a lookup that does not fit the tables")
        keys = [frames.keys(count) for count in lookup.counts]
        frames.end()
        triples = zip(tables, keys, self._buckets(self._me, keys), strict=True)
        return to_frames(table.read(own, buckets) for table, own, buckets in triples if len(own))

    def _forward(self, sender: str, forward: m.ForwardRows, arrays: Sequence[Floats]) -> list[Send]:
        own, keeper = self._by_primary.get(sender), self._keeper
        if not own or sender == self._me or keeper.store.versions[own[0]].stamp.step != forward.step:
            raise Refused("a forwarded sum out of turn")
        gradient = Gradient.read(self._model.tables, forward.counts, forward.options, arrays)
        buckets = self._buckets(sender, [rows.keys for rows in gradient.rows])
        sends = keeper.advance(own, gradient, buckets, forward.factor, forward.pending)
        return sends if keeper.full else [Send(sender, m.ConfirmRows(self._view, forward.step))]

    def _buckets(self, primary: str, keys: Sequence[Keys]) -> list[Keys]:
        """Returns each key's bucket. Raises `Refused` unless all of those are here and have that primary."""
        mask, table = self._masks.get(primary), self._keeper.store.tables[0]
        buckets = [table.buckets_of(own) if len(own) else own for own in keys]
        if mask is None or not all(mask[own].all() for own in buckets if len(own)):
            raise Refused("keys of another server")
        return buckets
