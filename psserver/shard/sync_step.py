"""The synchronous step as one server sees it, within one view: sum, update, replicate, reply.

A view change throws this object away, and with it every partial sum.
"""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import clip_factor
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.accumulate import Collector, Mean, NotFinite
from pscluster.common.protocol.messages import COORDINATOR, Refused, Send
from pscluster.common.protocol.modes import shares_weights
from pscluster.psserver.shard.replication import Chain, visible

if TYPE_CHECKING:
    from pscluster.psserver.shard.table_replication import Pushes, RowChain, RowMean


class Rounds:
    def __init__(self, chain: Chain, rows: "RowChain | None" = None) -> None:
        self.chain, self._view, self._model = chain, chain.view.number, chain.payloads.model
        self._workers = [seat.member.id for seat in chain.view.workers]
        self._collector = Collector(chain.payloads, self._workers)
        self._other_primaries = [server for server in chain.view.primaries if server != chain.me.id]
        self._senders: dict[int, list[str]] = {}
        self._held_for_norm: dict[int, tuple[Mean, float]] = {}
        self._norms: dict[str, float] = {}
        self._poisoned = False
        self._rows = rows
        self._row_pushes: Pushes = {}
        self._held_rows: RowMean | None = None

    def handle(self, sender: str, message: m.InView, arrays: list[Floats]) -> list[Send]:
        match message:
            case m.Push():
                return self._push(sender, message, arrays) + self._reply()
            case m.Forward():
                return self.chain.forward(sender, message, arrays)
            case m.Confirm():
                self.chain.confirm(sender, message)
                return self._reply()
            case m.Norm():
                return self._norm(sender, message) + self._reply()
            case m.Pull():
                return self._pull(sender, message)
            case m.PushRows() if self._rows and self._rows.leads:
                return self._push_rows(self._rows, sender, message, arrays) + self._reply()
            case _ if self._rows:
                return self._rows.handle(sender, message, arrays) + self._reply()
        raise Refused(f"an unexpected {type(message).__name__}")

    def resume(self) -> list[Send]:
        """Sends a reply that has waited for a checkpoint to catch up."""
        return self._reply()

    def _push(self, sender: str, push: m.Push, arrays: list[Floats]) -> list[Send]:
        chain = self.chain
        chain.check(push)
        if push.step >= self._model.steps or any(chain.steps[chunk] != push.step for chunk in push.chunks):
            raise Refused("a push out of turn")
        complete, sends = self._collector.add(sender, push, arrays), chain.credit(sender, push, arrays)
        try:
            for chunk in complete if not self._poisoned else ():
                sends += self._sum(chunk, push.step)
        except NotFinite as fault:
            self._poisoned = True
            sends.append(Send(COORDINATOR, m.NonFinite(self._view, push.step, fault.workers)))
        return sends

    def _push_rows(self, rows: "RowChain", sender: str, push: m.PushRows, arrays: list[Floats]) -> list[Send]:
        if push.step != rows.step or push.step >= self._model.steps or self._held_rows:
            raise Refused("a push out of turn")
        rows.collect(self._row_pushes, sender, push, arrays)
        if len(self._row_pushes) < len(self._workers) or self._poisoned:
            return []
        try:
            mean = rows.mean(self._row_pushes, self._workers)
        except NotFinite as fault:
            self._poisoned = True
            return [Send(COORDINATOR, m.NonFinite(self._view, push.step, fault.workers))]
        self._row_pushes = {}
        if self._model.clip_norm is None:
            return rows.apply(mean, 1.0)
        self._held_rows = mean
        return self._share_norm(push.step)

    def _norm(self, sender: str, norm: m.Norm) -> list[Send]:
        chain = self.chain
        if sender not in self._other_primaries or any(chain.steps[c] != norm.step for c in chain.backups):
            raise Refused("a norm out of turn")
        self._norms[sender] = norm.squares
        return self._clip()

    def _pull(self, sender: str, pull: m.Pull) -> list[Send]:
        chain, step = self.chain, pull.step
        if sender not in self._workers or any(
            chunk not in chain.backups or not chain.store.stamp(chunk, step) for chunk in pull.chunks
        ):
            raise Refused("a pull of what is not here")
        return [
            Send(sender, m.Values(self._view, step, (chunk,)), [visible(chain.store.version(chunk, step))])
            for chunk in pull.chunks
        ]

    def _sum(self, chunk: int, step: int) -> list[Send]:
        chain = self.chain
        if self._model.clip_norm is None:
            gradient = chain.gradient_buffer(chunk)
            return self._apply(chunk, gradient, self._collector.mean(chunk, gradient), 1.0)
        # The sum has to wait for the norm. The next version's buffer is free until then.
        gradient = chain.store.claim(chunk, self._model.after(step)).weights
        mean = self._collector.mean(chunk, gradient)
        self._held_for_norm[chunk] = mean, chain.squares(chunk, gradient)
        return self._share_norm(step)

    def _has_every_sum(self) -> bool:
        awaits_rows = self._rows and self._rows.leads and not self._held_rows
        return len(self._held_for_norm) == len(self.chain.backups) and not awaits_rows

    def _share_norm(self, step: int) -> list[Send]:
        if not self._has_every_sum():
            return []
        norm = m.Norm(self._view, step, self._own_squares())
        return [Send(peer, norm) for peer in self._other_primaries] + self._clip()

    def _own_squares(self) -> float:
        dense = (squares for _, squares in self._held_for_norm.values())
        return math.fsum([*dense, self._held_rows.squares if self._held_rows else 0.0])

    def _clip(self) -> list[Send]:
        chain, limit = self.chain, self._model.clip_norm
        if limit is None or not self._has_every_sum():
            return []
        if len(self._norms) < len(self._other_primaries):
            return []
        # An exact sum does not depend on the order, so every primary finds the same factor.
        factor = clip_factor(math.fsum([self._own_squares(), *self._norms.values()]), limit)
        held, self._held_for_norm, self._norms = self._held_for_norm, {}, {}
        rows, self._held_rows = self._held_rows, None
        sends = self._rows.apply(rows, factor) if self._rows and rows else []
        for chunk, (mean, _) in held.items():
            gradient = chain.gradient_buffer(chunk)
            gradient[:] = chain.store.version(chunk, self._model.after(mean.step)).weights
            sends += self._apply(chunk, gradient, mean, factor)
        return sends

    def _apply(self, chunk: int, gradient: Floats, mean: Mean, factor: float) -> list[Send]:
        self._collector.reopen(chunk)
        self._senders[chunk] = mean.senders
        return self.chain.apply(chunk, gradient, mean, factor)

    def _reply(self) -> list[Send]:
        """To those who pushed. A team's lead passes it on to the others."""
        chain, sends, notices = self.chain, [], defaultdict(list)
        for chunk, reply in chain.settled().items():
            step = chain.steps[chunk]
            for worker in self._senders.pop(chunk):
                if shares_weights(chain.view.sync) and chain.shares_memory(worker):
                    notices[worker, step].append(chunk)
                else:
                    sends.append(Send(worker, m.Values(self._view, step, (chunk,), reply.form), reply.arrays))
        near = [Send(to, m.Values(self._view, step, tuple(own))) for (to, step), own in notices.items()]
        if self._rows and self._rows.settled():
            near += [Send(worker, self._rows.reply(self._rows.step)) for worker in self._workers]
        return near + sends
