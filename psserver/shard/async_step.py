"""Async mode as one server sees it, within one view: each group's push is an update of its own.

A view change throws this object away. The batches that were under way are then handed out again.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from pscluster.common.model.tensors import Floats
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.accumulate import Collector, Mean, NotFinite
from pscluster.common.protocol.messages import COORDINATOR, Refused, Send
from pscluster.psserver.shard.async_order import Sequencer
from pscluster.psserver.shard.replication import Chain

if TYPE_CHECKING:
    from pscluster.psserver.shard.table_replication import Pushes, RowChain, RowMean


@dataclass
class _Group:
    members: list[str]
    collector: Collector
    gradient: dict[int, Floats]
    weights: dict[int, Floats] = field(default_factory=dict)
    """What the group computes on. Later updates go by, so this copy is what the socket borrows."""
    step: int = 0
    handout: m.Handout | None = None
    """None from when its push is applied until it gets a new version."""
    means: dict[int, Mean] = field(default_factory=dict)
    squares: list[float] = field(default_factory=list)
    waiting: set[str] = field(default_factory=set)
    """Its members that have pushed or pulled, and have had no answer."""
    touched: set[int] = field(default_factory=set)
    """The chunks that have had a gradient since it was last answered."""
    awaiting_rows: set[str] = field(default_factory=set)
    """As `waiting`. Every member pushes its own rows, also one whose team's lead pushes the rest."""
    row_pushes: "Pushes" = field(default_factory=dict)
    rows: "RowMean | None" = None


class Arrivals:
    def __init__(self, chain: Chain, rows: "RowChain | None" = None) -> None:
        self.chain, view = chain, chain.view
        self._rows, self._led = rows, rows if rows and rows.leads else None
        self._view, self._model, self._plan = view.number, chain.payloads.model, chain.payloads.plan
        self._head = view.primaries[0]
        self._groups: dict[int, _Group] = {}
        self._of: dict[str, int] = {}
        self._order: m.Apply | None = None
        self._unsettled = 0
        self._poisoned = False
        if not chain.backups and not self._led:
            return
        self._of = {seat.member.id: seat.group for seat in view.workers}
        for number in set(self._of.values()):
            members = [worker for worker, group in self._of.items() if group == number]
            buffers = {chunk: np.empty(self._plan.length(chunk), np.float32) for chunk in chain.backups}
            self._groups[number] = _Group(members, Collector(chain.payloads, members), buffers)
        if self._led:
            self._step, pending = self._led.step, self._led.pending
        else:
            first = min(chain.backups)
            self._step = chain.steps[first]
            pending = chain.store.version(first, self._step).pending
        self._sequencer = Sequencer(self._model, view, self._step, pending)
        for handout in self._sequencer.handouts:
            self._give(handout)

    def handle(self, sender: str, message: m.InView, arrays: list[Floats]) -> list[Send]:
        return self._deliver_own(self._handle(sender, message, arrays))

    def resume(self) -> list[Send]:
        """Ends an update that has waited for a checkpoint to catch up."""
        return self._deliver_own(self._conclude())

    def _deliver_own(self, sends: list[Send]) -> list[Send]:
        """What a primary says to itself is dealt with at once."""
        me = self.chain.me.id
        for send in sends:
            if send.to == me and isinstance(send.message, m.InView):
                sends += self._handle(me, send.message, [])
        return [send for send in sends if send.to != me]

    def _handle(self, sender: str, message: m.InView, arrays: list[Floats]) -> list[Send]:
        is_head = self.chain.me.id == self._head
        match message:
            case m.Push() if sender in self._of:
                return self._push(sender, message, arrays)
            case m.Pull() if sender in self._of:
                return self._pull(sender, self._groups[self._of[sender]], message)
            case m.PushRows() if sender in self._of and self._led:
                return self._push_rows(self._led, sender, message, arrays)
            case m.Forward():
                return self.chain.forward(sender, message, arrays)
            case m.Confirm():
                self.chain.confirm(sender, message)
                return self._conclude()
            case m.Offer() if is_head:
                return self._announce(self._sequencer.offer(sender, message))
            case m.Applied() if is_head:
                return self._announce(self._sequencer.applied(sender, message))
            case m.Apply() if sender == self._head and self._groups:
                return self._apply(message)
            case _ if self._rows:
                return self._rows.handle(sender, message, arrays) + self._conclude()
        raise Refused(f"an unexpected {type(message).__name__}")

    def _announce(self, order: m.Apply | None) -> list[Send]:
        return [Send(primary, order) for primary in self.chain.view.primaries] if order else []

    def _pull(self, sender: str, group: _Group, pull: m.Pull) -> list[Send]:
        """A worker's first message in a view, which stands for all of this server's chunks, or buckets."""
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
        chain, group = self.chain, self._groups[self._of[sender]]
        chain.check(push)
        if group.handout is None or group.handout.batch is None or push.step != group.step:
            raise Refused("a push out of turn")
        complete, sends = group.collector.add(sender, push, arrays), chain.credit(sender, push, arrays)
        group.waiting.add(sender)
        if self._poisoned or not complete:
            return sends
        try:
            for chunk in complete:
                group.means[chunk] = group.collector.mean(chunk, group.gradient[chunk])
                if self._model.clip_norm is not None:
                    group.squares.append(chain.squares(chunk, group.gradient[chunk]))
        except NotFinite as fault:
            self._poisoned = True
            return [*sends, Send(COORDINATOR, m.NonFinite(self._view, group.handout.batch, fault.workers))]
        return sends + self._offer(group, group.handout)

    def _push_rows(self, rows: "RowChain", sender: str, push: m.PushRows, arrays: list[Floats]) -> list[Send]:
        group = self._groups[self._of[sender]]
        if group.handout is None or group.handout.batch is None or push.step != group.step:
            raise Refused("a push out of turn")
        rows.collect(group.row_pushes, sender, push, arrays)
        group.awaiting_rows.add(sender)
        if self._poisoned or len(group.row_pushes) < len(group.members):
            return []
        try:
            group.rows = rows.mean(group.row_pushes, group.members)
        except NotFinite as fault:
            self._poisoned = True
            return [Send(COORDINATOR, m.NonFinite(self._view, group.handout.batch, fault.workers))]
        group.squares.append(group.rows.squares)
        return self._offer(group, group.handout)

    def _is_whole(self, group: _Group) -> bool:
        return len(group.means) == len(self.chain.backups) and bool(group.rows or not self._led)

    def _offer(self, group: _Group, handout: m.Handout) -> list[Send]:
        if not self._is_whole(group):
            return []
        return [Send(self._head, m.Offer(self._view, handout.group, math.fsum(group.squares)))]

    def _apply(self, order: m.Apply) -> list[Send]:
        chain, group = self.chain, self._groups.get(order.group)
        if not group or self._order or order.step != self._step or not self._is_whole(group):
            raise Refused("an update out of turn")
        if any(handout.group not in self._groups for handout in order.handouts):
            raise Refused("a batch for a group outside the view")
        means, group.means, group.squares, group.handout = group.means, {}, [], None
        self._order, self._unsettled, sends = order, len(means), []
        divisor = 1 + order.step - group.step if self._model.sync.scale_rate else 1
        for chunk, mean in means.items():
            group.collector.reopen(chunk)
            scaled = mean._replace(hyper=tuple((rate / divisor, *rest) for rate, *rest in mean.hyper))
            sends += chain.apply(chunk, group.gradient[chunk], scaled, order.factor, order.pending)
        if self._led and group.rows:
            sends += self._led.apply(group.rows, order.factor, order.pending, divisor)
            group.rows, group.row_pushes, self._unsettled = None, {}, self._unsettled + 1
        return sends + self._conclude()

    def _conclude(self) -> list[Send]:
        settled = self.chain.settled()
        self._unsettled -= len(settled) + bool(self._led and self._led.settled())
        for group in self._groups.values():
            group.touched.update(chunk for chunk, reply in settled.items() if reply.form != "unchanged")
        if self._order is None or self._unsettled:
            return []
        order, self._order, self._step = self._order, None, self._step + 1
        sends = [Send(self._head, m.Applied(self._view, order.step))]
        return sends + [send for handout in order.handouts for send in self._give(handout)]

    def _give(self, handout: m.Handout) -> list[Send]:
        """With a codec, each group's weights trail the master by what its own replies have missed."""
        group, codec, sends = self._groups[handout.group], self.chain.payloads.codec, []
        group.step, group.handout = self._step, handout
        for chunk in self.chain.backups:
            master = self.chain.store.version(chunk, self._step).weights
            form: m.Form = "whole"
            if (own := group.weights.get(chunk)) is None:
                own = group.weights[chunk] = master.copy()
                arrays = [own]
            elif chunk not in group.touched and (not codec or np.array_equal(own, master)):
                form, arrays = "unchanged", []
            elif codec and self._model.packs_reply(self._step):
                form, arrays = "packed", [codec.publish(chunk, master, own, own)]
            else:
                own[:], arrays = master, [own]
            values = m.Values(self._view, self._step, (chunk,), form, handout)
            sends += [Send(worker, values, arrays) for worker in sorted(group.waiting)]
        if self._led:
            sends += [Send(w, self._led.reply(self._step, handout)) for w in sorted(group.awaiting_rows)]
        group.waiting, group.touched, group.awaiting_rows = set(), set(), set()
        return sends
