"""The synchronous step as one server sees it, within one view: sum, update, replicate, reply.

A view change throws this object away, and with it every partial sum.
"""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import clip_factor
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.accumulate import Accumulator, Mean
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.modes import shares_weights
from pscluster.psserver.shard.replication import Replicator, as_it_is

if TYPE_CHECKING:
    from pscluster.psserver.shard.table_replication import RowMean, RowReplicator


class SyncStep:
    """Owns the partial sums of one step, in every mode but async. `Shard` passes it the step's messages."""

    def __init__(self, replicator: Replicator, rows: "RowReplicator | None" = None) -> None:
        self.replicator, self._view, self._model = (
            replicator,
            replicator.view.number,
            replicator.payloads.model,
        )
        self._clip_norm = None if replicator.view.overlaps else self._model.clip_norm
        """Workers that step by themselves clip by themselves."""
        self._furthest = 0
        self._workers = [seat.member.id for seat in replicator.view.workers]
        self._accumulator = Accumulator(replicator.payloads, self._workers)
        self._other_primaries = [server for server in replicator.view.primaries if server != replicator.me.id]
        self._senders: dict[int, list[str]] = {}
        """For each chunk that has been updated, the workers that wait for the reply."""
        self._held_for_norm: dict[int, tuple[Mean, float]] = {}
        """With clipping, each chunk's mean and its sum of squares, until the whole norm is known."""
        self._norms: dict[str, float] = {}
        self._rows = rows
        self._held_rows: RowMean | None = None

    def handle(self, sender: str, message: m.InView, arrays: list[Floats]) -> list[Send]:
        match message:
            case m.Push():
                return self._push(sender, message, arrays) + self._reply()
            case m.Forward():
                return self.replicator.forward(sender, message, arrays)
            case m.Confirm():
                self.replicator.confirm(sender, message)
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
        replicator = self.replicator
        replicator.check(push)
        if push.step >= self._model.step_limit or any(
            replicator.steps[chunk] != push.step for chunk in push.chunks
        ):
            raise Refused("a push out of turn")
        complete, sends = self._accumulator.add(sender, push, arrays), replicator.credit(sender, push, arrays)
        for chunk in complete:
            sends += self._sum(chunk, push.step)
        return sends + self._accumulator.report(self._view, push.step)

    def _push_rows(
        self, rows: "RowReplicator", sender: str, push: m.PushRows, arrays: list[Floats]
    ) -> list[Send]:
        if push.step != rows.step or push.step >= self._model.step_limit or self._held_rows:
            raise Refused("a push out of turn")
        if (mean := rows.add(sender, push, arrays, self._accumulator)) is None:
            return self._accumulator.report(self._view, push.step)
        if self._clip_norm is None:
            return rows.apply(mean, 1.0)
        self._held_rows = mean
        return self._share_norm(push.step)

    def _norm(self, sender: str, norm: m.Norm) -> list[Send]:
        replicator = self.replicator
        if sender not in self._other_primaries or any(
            replicator.steps[c] != norm.step for c in replicator.backups
        ):
            raise Refused("a norm out of turn")
        self._norms[sender] = norm.squares
        return self._clip()

    def _pull(self, sender: str, pull: m.Pull) -> list[Send]:
        replicator, step = self.replicator, pull.step
        if sender not in self._workers or any(
            chunk not in replicator.backups or not replicator.store.stamp(chunk, step)
            for chunk in pull.chunks
        ):
            raise Refused("a pull of what is not here")
        replies = {chunk: as_it_is(replicator.store.version(chunk, step)) for chunk in pull.chunks}
        return [
            Send(sender, m.Values(self._view, step, (chunk,), form), arrays)
            for chunk, (form, arrays) in replies.items()
        ]

    def _sum(self, chunk: int, step: int) -> list[Send]:
        replicator = self.replicator
        if self._clip_norm is None:
            gradient = replicator.gradient_buffer(chunk)
            mean = self._accumulator.mean(chunk, gradient)
            return self._apply(chunk, gradient, mean, 1.0) if mean else []
        # The sum has to wait for the norm. The next version's buffer is free until then.
        gradient = replicator.store.claim(chunk, self._model.after(step)).weights
        if (mean := self._accumulator.mean(chunk, gradient)) is None:
            return []
        self._held_for_norm[chunk] = mean, replicator.squares(chunk, gradient)
        return self._share_norm(step)

    def _has_every_sum(self) -> bool:
        awaits_rows = self._rows and self._rows.leads and not self._held_rows
        return len(self._held_for_norm) == len(self.replicator.backups) and not awaits_rows

    def _share_norm(self, step: int) -> list[Send]:
        if not self._has_every_sum():
            return []
        norm = m.Norm(self._view, step, self._own_squares())
        return [Send(peer, norm) for peer in self._other_primaries] + self._clip()

    def _own_squares(self) -> float:
        dense = (squares for _, squares in self._held_for_norm.values())
        return math.fsum([*dense, self._held_rows.squares if self._held_rows else 0.0])

    def _clip(self) -> list[Send]:
        """Applies the means that were held back, once every primary's part of the norm is here."""
        replicator, limit = self.replicator, self._clip_norm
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
            gradient = replicator.gradient_buffer(chunk)
            gradient[:] = replicator.store.version(chunk, self._model.after(mean.step)).weights
            sends += self._apply(chunk, gradient, mean, factor)
        return sends

    def _apply(self, chunk: int, gradient: Floats, mean: Mean, factor: float) -> list[Send]:
        self._accumulator.reopen(chunk)
        self._senders[chunk], self._furthest = mean.senders, mean.reach[1] if mean.reach else 0
        return self.replicator.apply(chunk, gradient, mean, factor)

    def _reply(self) -> list[Send]:
        """Sends each chunk that all copies have to those who pushed it. A team's lead passes it on."""
        replicator, sends, notices = self.replicator, [], defaultdict(list)
        for chunk, reply in replicator.settled().items():
            step = replicator.steps[chunk]
            for worker in self._senders.pop(chunk):
                if shares_weights(self._model.sync) and replicator.shares_memory(worker):
                    notices[worker, step].append(chunk)
                else:
                    values = m.Values(self._view, step, (chunk,), reply.form, furthest=self._furthest)
                    sends.append(Send(worker, values, reply.arrays))
        near = [Send(to, m.Values(self._view, step, tuple(own))) for (to, step), own in notices.items()]
        if self._rows and self._rows.settled():
            near += [Send(worker, self._rows.reply(self._rows.step)) for worker in self._workers]
        return near + sends
