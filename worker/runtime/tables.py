"""Where a worker's rows come from and its gradients go: the servers, or tables of its own."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol.messages import Send
from pscluster.common.protocol.view import View
from pscluster.common.tables.gradient import Gradient
from pscluster.common.tables.keeper import Keeper
from pscluster.common.tables.terms import Keys, Limits
from pscluster.worker.protocol.lookups import Answer, Lookups, Question, Scan, Spread
from pscluster.worker.runtime.network import Channel


class Tables(Protocol):
    def read(self, keys: Sequence[Keys]) -> list[Floats]:
        """For each table, the rows of distinct keys. It makes none."""

    def push(self, view: View, step: int, weight: float, gradient: Gradient) -> None:
        """The turn's mean gradient, before it is finished. The arrays must not be changed afterwards."""

    def scan(self, table: int) -> Iterator[Floats]:
        """All of a table's records, without the optimiser's state."""


class OwnTables:
    """Those of a worker that trains alone. Its holder decides whether a gradient applies, and how clipped."""

    def __init__(self, member_id: str, model: Model, view: View, limits: Limits) -> None:
        self.keeper = Keeper(member_id, model, view, limits)
        self._absent = self._gradient = Gradient.absent(model.tables)
        self.squares = 0.0
        self.factor: float | None = None
        """What the step's gradient is multiplied by. With None it is left out."""

    def read(self, keys: Sequence[Keys]) -> list[Floats]:
        pairs = zip(self.keeper.store.tables, keys, strict=True)
        return [table.read(own, table.buckets_of(own)) for table, own in pairs]

    def push(self, view: View, step: int, weight: float, gradient: Gradient) -> None:
        self._gradient = gradient if weight else self._absent
        self.squares = self._gradient.squares()

    def scan(self, table: int) -> Iterator[Floats]:
        for bucket in self.keeper.led:
            start: int | None = 0
            while start is not None:
                records, start = self.keeper.scan(table, bucket, start, with_state=False)
                yield records

    def end_step(self, applied: bool) -> list[Send]:
        gradient, factor = (self._absent, 1.0) if self.factor is None else (self._gradient, self.factor)
        self._gradient, self.squares, self.factor = self._absent, 0.0, None
        buckets = [self.keeper.store.tables[0].buckets_of(rows.keys) for rows in gradient.rows]
        return self.keeper.advance(self.keeper.led, gradient, buckets, factor) if applied else []


class ServedTables:
    """A wait ends as a session's does. A view change does not end it: the question is asked again."""

    def __init__(self, model: Model, channel: Channel) -> None:
        self._channel, self._absent = channel, Gradient.absent(model.tables)
        self._lookups = channel.lookups = Lookups(model)
        self._spread: Spread | None = None
        self._pushed = False
        self._asking = threading.Lock()  # A script's threads would get each other's answers.
        self.buckets = 0

    def read(self, keys: Sequence[Keys]) -> list[Floats]:
        return self._ask(keys).rows

    def push(self, view: View, step: int, weight: float, gradient: Gradient) -> None:
        if self._spread is None or self._spread.view is not view:
            self._spread = Spread(view)
        pushes, self._pushed = self._spread.push(step, weight, gradient if weight else self._absent), True
        if exchange := self._channel.exchange:
            self._channel.post(functools.partial(exchange.push_rows, view.number, step, pushes))

    def end_turn(self, view: View, step: int) -> None:
        """The servers wait for every worker, also for one that has sat out."""
        if not self._pushed:
            self.push(view, step, 0, self._absent)
        self._pushed = False

    def scan(self, table: int) -> Iterator[Floats]:
        for bucket in range(self.buckets):
            start: int | None = 0
            while start is not None:
                (records,), start = self._ask(Scan(table, bucket, start))
                yield records

    def _ask(self, question: Question) -> Answer:
        channel = self._channel
        with self._asking:
            state, channel.state = channel.state, "waiting"  # So that a lost reply shows as a stall.
            channel.post(functools.partial(self._lookups.ask, question))
            answer = channel.answers.get()
            channel.state = state
        if isinstance(answer, BaseException):
            channel.answers.put(answer)
            raise answer
        return answer
