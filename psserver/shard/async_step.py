"""Async mode as one server sees it, within one view: each group's push is an update of its own.

A view change throws this object away. The batches that were under way are then handed out again.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from pscluster.common.model.tensors import Floats
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.accumulate import Accumulator, Mean
from pscluster.common.protocol.messages import Refused, Send
from pscluster.psserver.shard.async_order import AsyncOrder
from pscluster.psserver.shard.replication import Replicator

if TYPE_CHECKING:
    from pscluster.psserver.shard.table_replication import RowMean, RowReplicator


@dataclass
class _Group:
    """The workers that share a batch, and how far their present push has come on this server."""

    accumulator: Accumulator
    gradient: dict[int, Floats]
    weights: dict[int, Floats] = field(default_factory=dict)
    """A copy of the weights that the group computes on. The store's own change with others' updates."""
    step: int = 0
    handout: m.Handout | None = None
    """The group's batch. It is None from when its push is applied until it gets a new version."""
    means: dict[int, Mean] = field(default_factory=dict)
    squares: list[float] = field(default_factory=list)
    waiting: set[str] = field(default_factory=set)
    """Its members that have pushed or pulled, and have had no answer."""
    touched: set[int] = field(default_factory=set)
    """The chunks that have had a gradient since it was last answered."""
    awaiting_rows: set[str] = field(default_factory=set)
    """The same as `waiting`, for tables. Each member pushes its own rows, even one that is in a team."""
    rows: "RowMean | None" = None


class AsyncStep:
    """Owns each group's partial sums, and applies them when told to. `Shard` passes it the messages.

    A primary that has its whole part of a push sends an `Offer` to the first primary, the head. The head's
    `AsyncOrder` answers all primaries with `Apply`, and each reports `Applied` when its backups have too.
    """

    def __init__(self, replicator: Replicator, rows: "RowReplicator | None" = None) -> None:
        self.replicator, view = replicator, replicator.view
        self._rows, self._led = rows, rows if rows and rows.leads else None
        self._view, self._model, self._plan = view.number, replicator.payloads.model, replicator.payloads.plan
        self._head = view.primaries[0]
        self._groups: dict[int, _Group] = {}
        self._of: dict[str, int] = {}
        """The number of each worker's group. It stays empty on a server that is only a backup."""
        self._update: m.Apply | None = None
        """The update that is under way."""
        self._unsettled = 0
        """How many of its chunks, with the tables as one more, some copy still lacks."""
        self._step, pending = self._first_version()
        self._order = AsyncOrder(self._model, view, self._step, pending)
        if not replicator.backups and not self._led:
            return
        self._of = {seat.member.id: seat.group for seat in view.workers}
        for number in set(self._of.values()):
            members = [worker for worker, group in self._of.items() if group == number]
            buffers = {chunk: np.empty(self._plan.length(chunk), np.float32) for chunk in replicator.backups}
            self._groups[number] = _Group(Accumulator(replicator.payloads, members), buffers)
        for handout in self._order.handouts:
            self._give(handout)

    def _first_version(self) -> tuple[int, tuple[int, ...]]:
        """Returns the step that the view starts from, and the batches that had been overtaken by then."""
        if self._led:
            return self._led.step, self._led.pending
        for chunk in self.replicator.backups:
            step = self.replicator.steps[chunk]
            return step, self.replicator.store.version(chunk, step).pending
        return 0, ()

    def handle(self, sender: str, message: m.InView, arrays: list[Floats]) -> list[Send]:
        return self._deliver_own(self._handle(sender, message, arrays))

    def resume(self) -> list[Send]:
        """Ends an update that has waited for a checkpoint to catch up."""
        return self._deliver_own(self._conclude())

    def _deliver_own(self, sends: list[Send]) -> list[Send]:
        """Handles at once the messages that this server sends to itself, and returns the others."""
        me = self.replicator.me.id
        for send in sends:
            if send.to == me and isinstance(send.message, m.InView):
                sends += self._handle(me, send.message, [])
        return [send for send in sends if send.to != me]

    def _handle(self, sender: str, message: m.InView, arrays: list[Floats]) -> list[Send]:
        is_head = self.replicator.me.id == self._head
        match message:
            case m.Push() if sender in self._of:
                return self._push(sender, message, arrays)
            case m.Pull() if sender in self._of:
                return self._pull(sender, self._groups[self._of[sender]], message)
            case m.PushRows() if sender in self._of and self._led:
                return self._push_rows(self._led, sender, message, arrays)
            case m.Forward():
                return self.replicator.forward(sender, message, arrays)
            case m.Confirm():
                self.replicator.confirm(sender, message)
                return self._conclude()
            case m.Offer() if is_head:
                return self._announce(self._order.offer(sender, message))
            case m.Applied() if is_head:
                return self._announce(self._order.applied(sender, message))
            case m.Apply() if sender == self._head and self._groups:
                return self._apply(message)
            case _ if self._rows:
                return self._rows.handle(sender, message, arrays) + self._conclude()
        raise Refused(f"an unexpected {type(message).__name__}")

    def _announce(self, order: m.Apply | None) -> list[Send]:
        return [Send(primary, order) for primary in self.replicator.view.primaries] if order else []

    def _pull(self, sender: str, group: _Group, pull: m.Pull) -> list[Send]:
        """Answers a worker's first message in a view, which asks for all chunks or all buckets here."""
        for_rows = self._led and pull.chunks == (self._led.first,)
        if group.handout is None:
            (group.awaiting_rows if for_rows else group.waiting).add(sender)
            return []
        if self._led and for_rows:
            return [Send(sender, self._led.reply(group.step, group.handout))]
        return [
            Send(sender, m.Values(self._view, group.step, (chunk,), "whole", group.handout), [weights])
            for chunk, weights in group.weights.items()
        ]

    def _push(self, sender: str, push: m.Push, arrays: list[Floats]) -> list[Send]:
        replicator, group = self.replicator, self._groups[self._of[sender]]
        replicator.check(push)
        if group.handout is None or group.handout.batch is None or push.step != group.step:
            raise Refused("a push out of turn")
        complete, sends = group.accumulator.add(sender, push, arrays), replicator.credit(sender, push, arrays)
        group.waiting.add(sender)
        for chunk in complete:
            if (mean := group.accumulator.mean(chunk, group.gradient[chunk])) is None:
                return sends + group.accumulator.report(self._view, group.handout.batch)
            group.means[chunk] = mean
            if self._model.clip_norm is not None:
                group.squares.append(replicator.squares(chunk, group.gradient[chunk]))
        return sends + self._offer(group, group.handout) if complete else sends

    def _push_rows(
        self, rows: "RowReplicator", sender: str, push: m.PushRows, arrays: list[Floats]
    ) -> list[Send]:
        group = self._groups[self._of[sender]]
        if group.handout is None or group.handout.batch is None or push.step != group.step or group.rows:
            raise Refused("a push out of turn")
        group.rows = rows.add(sender, push, arrays, group.accumulator)
        group.awaiting_rows.add(sender)
        if group.rows is None:
            return group.accumulator.report(self._view, group.handout.batch)
        group.squares.append(group.rows.squares)
        return self._offer(group, group.handout)

    def _is_whole(self, group: _Group) -> bool:
        return len(group.means) == len(self.replicator.backups) and bool(group.rows or not self._led)

    def _offer(self, group: _Group, handout: m.Handout) -> list[Send]:
        if not self._is_whole(group):
            return []
        return [Send(self._head, m.Offer(self._view, handout.group, math.fsum(group.squares)))]

    def _apply(self, order: m.Apply) -> list[Send]:
        replicator, group = self.replicator, self._groups.get(order.group)
        if not group or self._update or order.step != self._step or not self._is_whole(group):
            raise Refused("an update out of turn")
        if any(handout.group not in self._groups for handout in order.handouts):
            raise Refused("a batch for a group outside the view")
        means, group.means, group.squares, group.handout = group.means, {}, [], None
        self._update, self._unsettled, sends = order, len(means), []
        divisor = 1 + order.step - group.step if self._model.sync.scale_rate else 1
        for chunk, mean in means.items():
            group.accumulator.reopen(chunk)
            scaled = mean._replace(hyper=tuple((rate / divisor, *rest) for rate, *rest in mean.hyper))
            sends += replicator.apply(chunk, group.gradient[chunk], scaled, order.factor, order.pending)
        if self._led and group.rows:
            sends += self._led.apply(group.rows, order.factor, order.pending, divisor)
            group.rows, self._unsettled = None, self._unsettled + 1
        return sends + self._conclude()

    def _conclude(self) -> list[Send]:
        """Ends the update that is under way, if every copy has it by now."""
        settled = self.replicator.settled()
        self._unsettled -= len(settled) + bool(self._led and self._led.settled())
        for group in self._groups.values():
            group.touched.update(chunk for chunk, reply in settled.items() if reply.form != "unchanged")
        if self._update is None or self._unsettled:
            return []
        order, self._update, self._step = self._update, None, self._step + 1
        sends = [Send(self._head, m.Applied(self._view, order.step))]
        return sends + [send for handout in order.handouts for send in self._give(handout)]

    def _give(self, handout: m.Handout) -> list[Send]:
        """Sends a group the newest version and its next batch.

        With a codec, the group's weights differ from the store's by what its own replies have missed.
        """
        group, codec, sends = self._groups[handout.group], self.replicator.payloads.codec, []
        group.step, group.handout = self._step, handout
        for chunk in self.replicator.backups:
            master = self.replicator.store.version(chunk, self._step).weights
            form: m.Form = "whole"
            if (own := group.weights.get(chunk)) is None:
                own = group.weights[chunk] = master.copy()
                arrays = [own]
            elif chunk not in group.touched and (not codec or np.array_equal(own, master)):
                form, arrays = "unchanged", []
            elif codec and self.replicator.payloads.packs_reply(self._step):
                form, arrays = "packed", [codec.publish(chunk, master, own, own)]
            else:
                own[:], arrays = master, [own]
            values = m.Values(self._view, self._step, (chunk,), form, handout)
            sends += [Send(worker, values, arrays) for worker in sorted(group.waiting)]
        if self._led:
            sends += [Send(w, self._led.reply(self._step, handout)) for w in sorted(group.awaiting_rows)]
        group.waiting, group.touched, group.awaiting_rows = set(), set(), set()
        return sends
