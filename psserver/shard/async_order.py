"""Async mode's one decision: whose push comes next, and which batch its group gets then.

Every server applies the pushes in this order. So there are versions as in sync mode, and with them
consistent checkpoints, a global norm and the same view change.
"""

import math
from collections import defaultdict, deque

from pscluster.common.model.tensors import Model
from pscluster.common.optim.update import clip_factor
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Handout, Refused
from pscluster.common.protocol.view import View


class AsyncOrder:
    """Owns the queue of pushes, and the batches that have been handed out. `AsyncStep` calls it.

    Every server makes one, so that all agree on the view's first `handouts`, but only that of the first
    primary is used after that. Version t includes the batches below t + len(pending), except for those in
    `pending`, which later batches have overtaken.
    """

    def __init__(self, model: Model, view: View, step: int, pending: tuple[int, ...]) -> None:
        self._model, self._view, self._primaries = model, view.number, set(view.primaries)
        self._step, self._last, self._pending = step, view.last_step(model), set(pending)
        self._free, self._fresh = deque(sorted(pending)), step + len(pending)
        groups = sorted({seat.group for seat in view.workers})
        self._clocks = dict.fromkeys(groups, 0)
        """The pushes of each group that this view has applied."""
        self._idle = groups
        self._working: dict[int, int] = {}
        self._upcoming: dict[int, int] = {}
        self._offers: dict[int, dict[str, float]] = defaultdict(dict)
        self._queue: deque[int] = deque()
        self._applying: set[str] = set()
        self.handouts = self._hand_out()

    def offer(self, sender: str, offer: m.Offer) -> m.Apply | None:
        if sender not in self._primaries or offer.group not in self._working:
            raise Refused("an offer from outside the view")
        if sender in self._offers[offer.group]:
            raise Refused("an offer that came before")
        self._offers[offer.group][sender] = offer.squares
        if len(self._offers[offer.group]) == len(self._primaries):
            self._queue.append(offer.group)
        return self._next()

    def applied(self, sender: str, applied: m.Applied) -> m.Apply | None:
        if sender not in self._applying or applied.step + 1 != self._step:
            raise Refused("a report of an update that was not ordered")
        self._applying.remove(sender)
        return self._next()

    def _next(self) -> m.Apply | None:
        """Orders the next update, but only when every copy has had the last one.

        An update overwrites the version before last, to which a view change might otherwise have to go back.
        """
        if self._applying or not self._queue:
            return None
        group, step, limit = self._queue.popleft(), self._step, self._model.clip_norm
        squares = math.fsum(self._offers.pop(group).values())
        batch = self._working.pop(group)
        self._pending.update(range(step + len(self._pending), batch))
        self._pending.discard(batch)
        self._step, self._applying = step + 1, set(self._primaries)
        self._clocks[group] += 1
        self._idle.append(group)
        factor = 1.0 if limit is None else clip_factor(squares, limit)
        return m.Apply(self._view, step, group, factor, tuple(sorted(self._pending)), self._hand_out())

    def _hand_out(self) -> tuple[Handout, ...]:
        """Gives a batch to each idle group that is not too far ahead of the slowest."""
        if self._step >= self._last:
            handouts, self._idle = tuple(Handout(group, None) for group in self._idle), []
            return handouts
        bound, started = self._model.sync.staleness, []
        for group in sorted(self._idle, key=self._clocks.__getitem__):
            slowest = min(self._clocks[other] for other in (group, *self._working))
            ahead = bound is not None and self._clocks[group] - slowest > bound
            if ahead or self._step + len(self._working) >= self._last:
                continue
            # Near the end, a group that is free takes what a busy one was to read ahead.
            batch = self._upcoming.pop(group, None)
            batch = self._take() if batch is None else batch
            if batch is None and self._upcoming:
                batch = self._upcoming.popitem()[1]
            if batch is not None:
                self._working[group] = batch
                self._idle.remove(group)
                started.append(group)
        for group in started:
            if (batch := self._take()) is not None:
                self._upcoming[group] = batch
        return tuple(Handout(group, self._working[group], self._upcoming.get(group)) for group in started)

    def _take(self) -> int | None:
        if self._free:
            return self._free.popleft()
        if self._fresh >= self._model.steps:
            return None
        self._fresh += 1
        return self._fresh - 1
