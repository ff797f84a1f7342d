"""The gradient of the rows that a batch used, and how several of those are summed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pscluster.common.model.tensors import Floats, TableSpec
from pscluster.common.optim.kernels import squares
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.messages import Refused
from pscluster.common.tables import kernels
from pscluster.common.tables.frames import Frames, to_frames
from pscluster.common.tables.terms import Keys, TableOptions


class KeyedRows(NamedTuple):
    """Distinct keys, and a row for each."""

    keys: Keys
    values: Floats

    def take(self, places: Keys) -> "KeyedRows":
        if len(places) == len(self.keys):
            return self
        return KeyedRows(self.keys.take(places), self.values.take(places, axis=0))


def no_rows(table: TableSpec) -> KeyedRows:
    return KeyedRows(np.empty(0, np.int64), np.empty((0, table.dim), np.float32))


def distinct(keys: Keys) -> tuple[Keys, Keys]:
    """Returns the distinct keys of a vector, and each key's place among them."""
    found, places = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
    return found[: kernels.unique(keys, found, places)], places


def weighted_sum(table: TableSpec, parts: Sequence[tuple[KeyedRows, float]]) -> KeyedRows:
    """Returns the weighted sum of some rows, taken in the order of the parts."""
    parts = [(rows, scale) for rows, scale in parts if len(rows.keys)]
    if len(parts) < 2:
        (keys, values), scale = parts[0] if parts else (no_rows(table), 1)
        return KeyedRows(keys, values if scale == 1 else values * np.float32(scale))
    keys, places = distinct(np.concatenate([rows.keys for rows, _ in parts]))
    total, start = np.zeros((len(keys), table.dim), np.float32), 0
    for rows, scale in parts:
        kernels.add_rows(total, places[start : start + len(rows.keys)], rows.values, scale)
        start += len(rows.keys)
    return KeyedRows(keys, total)


class Gradient(NamedTuple):
    """The rows and the options of each of the model's tables. A table without options had no gradient."""

    rows: Sequence[KeyedRows]
    options: Hyper

    @classmethod
    def absent(cls, tables: Sequence[TableSpec]) -> "Gradient":
        return cls([no_rows(table) for table in tables], ((),) * len(tables))

    @classmethod
    def read(
        cls, tables: Sequence[TableSpec], counts: Sequence[int], options: Hyper, arrays: Sequence[Floats]
    ) -> "Gradient":
        if not len(tables) == len(counts) == len(options) or any(
            len(own) != len(TableOptions._fields) and (own or count)
            for own, count in zip(options, counts, strict=True)
        ):
            raise Refused("a gradient that does not fit the tables")
        frames = Frames(arrays)
        rows = [KeyedRows(frames.keys(n), frames.rows(n, t.dim)) for t, n in zip(tables, counts, strict=True)]
        frames.end()
        return cls(rows, options)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(rows.keys) for rows in self.rows)

    def frames(self) -> list[Floats]:
        return to_frames(array for rows in self.rows for array in rows)

    def squares(self) -> float:
        return float(sum(squares(rows.values.reshape(-1)) for rows in self.rows))

    def take(self, places: Sequence[Keys]) -> "Gradient":
        """Returns only some rows of each table. `places` must be in rising order."""
        return Gradient([rows.take(own) for rows, own in zip(self.rows, places, strict=True)], self.options)


def mean_of(tables: Sequence[TableSpec], parts: Sequence[tuple[Gradient, float]]) -> Gradient:
    """Returns the weighted mean. Each table gets its options from the first part that has any for it."""
    parts = [(gradient, weight) for gradient, weight in parts if weight]
    total = sum(weight for _, weight in parts)
    rows = [
        weighted_sum(table, [(gradient.rows[index], weight / total) for gradient, weight in parts])
        for index, table in enumerate(tables)
    ]
    options = (next((g.options[i] for g, _ in parts if g.options[i]), ()) for i in range(len(tables)))
    return Gradient(rows, tuple(options))
