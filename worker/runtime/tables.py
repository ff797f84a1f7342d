"""Where a worker's rows come from and its gradients go: the servers, or tables of its own."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol.messages import Send
from pscluster.common.protocol.view import View
from pscluster.common.tables.gradient import Gradient
from pscluster.common.tables.keeper import TableKeeper
from pscluster.common.tables.terms import Keys, Limits
from pscluster.worker.protocol.events import Answered, ComputedRows, Post, Question, Scan
from pscluster.worker.protocol.lookups import Spread


class Tables(Protocol):
    """A model's embedding tables, as a training loop uses them."""

    def read(self, keys: Sequence[Keys]) -> list[Floats]:
        """Returns each table's rows for distinct keys. Reading a new key stores no row for it."""

    def push(self, view: View, step: int, weight: float, gradient: Gradient) -> None:
        """Takes the turn's mean gradient, before the turn is finished. Its arrays must not change later."""

    def scan(self, table: int) -> Iterator[Floats]:
        """Yields all of a table's records, without the optimiser's state."""


class OwnTables:
    """Owns the rows of a worker that trains alone. Its holder ends each step, and decides the clipping."""

    def __init__(self, member_id: str, model: Model, view: View, limits: Limits) -> None:
        self.keeper = TableKeeper(member_id, model, view, limits)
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
    """Stands for the tables that the servers hold. `ask` waits for rows, also through a view change."""

    def __init__(self, model: Model, post: Post, ask: Callable[[Question], Answered]) -> None:
        self._post, self._ask, self._absent = post, ask, Gradient.absent(model.tables)
        self._spread: Spread | None = None
        self._pushed = False
        self._buckets = 0

    def enter(self, view: View) -> None:
        self._spread, self._buckets = Spread(view), len(view.placement)

    def read(self, keys: Sequence[Keys]) -> list[Floats]:
        return self._ask(keys).rows

    def push(self, view: View, step: int, weight: float, gradient: Gradient) -> None:
        assert self._spread is not None
        pushes, self._pushed = self._spread.push(step, weight, gradient if weight else self._absent), True
        self._post(ComputedRows(view.number, step, pushes))

    def end_turn(self, view: View, step: int) -> None:
        """Pushes an empty gradient if the turn had none, because the servers wait for every worker."""
        if not self._pushed:
            self.push(view, step, 0, self._absent)
        self._pushed = False

    def scan(self, table: int) -> Iterator[Floats]:
        for bucket in range(self._buckets):
            start: int | None = 0
            while start is not None:
                (records,), start = self._ask(Scan(table, bucket, start))
                yield records
