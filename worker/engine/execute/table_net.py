"""A net with sharded embeddings: before a pass it fetches the rows of its keys, and afterwards sums their
gradients. Both happen on the host, so the device's recorded work stays the same from step to step."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pscluster.common.errors import InputError
from pscluster.common.model.tensors import Floats
from pscluster.common.optim.update import Hyper
from pscluster.common.stored.table_files import TABLES, StoredTable
from pscluster.common.tables import kernels
from pscluster.common.tables.gradient import Gradient, KeyedRows, distinct, weighted_sum
from pscluster.common.tables.terms import Keys, initial_rows
from pscluster.worker.engine.base.device import Device
from pscluster.worker.engine.base.shapes import Array
from pscluster.worker.engine.execute.feed import Samples
from pscluster.worker.engine.execute.net import Net, Pass, Position
from pscluster.worker.engine.execute.program import OpGroup
from pscluster.worker.engine.graph.build import Graph
from pscluster.worker.engine.graph.sharded import table_name, tables_of
from pscluster.worker.engine.graph.stages import Precision


class _Use(NamedTuple):
    """One layer's use of a table in one pass."""

    keys: Keys
    room: Array
    learns: bool


class TableNet(Net):
    """A net that owns the rows of one pass and their gradients.

    Until it is told where to read them, every row has its first value.
    """

    def __init__(self, graph: Graph, device: Device, seed: int, precision: Precision = "fp32") -> None:
        super().__init__(graph, device, seed, precision)
        self.tables = tables_of(graph)
        self._specs = [table.spec for table in self.tables]
        self.read_with(lambda keys: list(map(initial_rows, self._specs, itertools.repeat(seed), keys)))
        self._fetched: list[tuple[Keys, list[tuple[_Use, Keys]]]] = []
        self._gradients: list[list[KeyedRows]] = [[] for _ in self._specs]

    def read_with(self, read: Callable[[Sequence[Keys]], list[Floats]]) -> None:
        """Takes the rows from `read`, which gets each table's keys."""
        self._read = read

    def read_stored(self) -> None:
        """Takes the rows from the folder `tables` beside the graph's last file of weights."""
        folder = Path(self.graph.weights[-1]).parent / TABLES
        stored = [StoredTable(folder / spec.name) for spec in self._specs]
        for spec, found in zip(self._specs, stored, strict=True):
            if found.spec.dim != spec.dim:
                raise InputError(f"{folder / spec.name} has rows of {found.spec.dim} values, not {spec.dim}")
        self.read_with(lambda keys: list(map(StoredTable.lookup, stored, keys)))

    def begin(self, *arguments: Any, accumulate: bool = False, **options: Any) -> Pass:
        own = super().begin(*arguments, accumulate=accumulate, **options)
        if not accumulate:
            self._gradients = [[] for _ in self._specs]
        own.when_finished(self._collect)
        return own

    def gradient(self, options: Hyper) -> Gradient:
        """Returns the tables' gradient, summed over the passes since the last one that did not accumulate."""
        pairs = zip(self._specs, self._gradients, strict=True)
        rows = [weighted_sum(spec, [(part, 1.0) for part in parts]) for spec, parts in pairs]
        used = (own if parts else () for own, parts in zip(options, self._gradients, strict=True))
        return Gradient(rows, tuple(used))

    def _pass(self, segments: list[OpGroup], samples: Samples, at: Position, more: tuple[Any, ...]) -> Pass:
        program = segments[0].program
        device, uses = self.device, {spec.name: list[_Use]() for spec in self._specs}
        device.follow(samples.arrival)
        numbers = device.from_host(samples.rows)
        for stage, call in zip(program.schedule.stages, program.calls, strict=True):
            if name := table_name(stage.layer):
                keys = device.to_host(samples.feed.tables[stage.inputs[0].partition("\n")[0]][numbers])
                uses[name].append(_Use(keys.astype(np.int64).reshape(-1), call.rooms["rows"], stage.learns))
        self._fetched = [_merge(own) for own in uses.values()]
        found = self._read([keys for keys, _ in self._fetched])
        for rows, (_, own) in zip(found, self._fetched, strict=True):
            for use, places in own:
                device.upload(rows.take(places, axis=0).reshape(use.room.shape), use.room)
        return super()._pass(segments, samples, at, more)

    def _collect(self) -> None:
        for spec, parts, (keys, own) in zip(self._specs, self._gradients, self._fetched, strict=True):
            if learning := [(use, places) for use, places in own if use.learns]:
                total = np.zeros((len(keys), spec.dim), np.float32)
                for use, places in learning:
                    kernels.add_rows(total, places, self.device.to_host(use.room).reshape(-1, spec.dim), 1)
                parts.append(KeyedRows(keys, total))


def _merge(uses: Sequence[_Use]) -> tuple[Keys, list[tuple[_Use, Keys]]]:
    """Returns a table's distinct keys, and each use's places among them."""
    keys, places = distinct(np.concatenate([np.empty(0, np.int64), *(use.keys for use in uses)]))
    ends = np.cumsum([len(use.keys) for use in uses], dtype=int)
    return keys, list(zip(uses, np.split(places, ends), strict=False))
