"""One table's rows in one process: for each bucket, records in the order of their making, and an index."""

import contextlib
import math
import mmap
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from pscluster.common.model.tensors import Floats, TableSpec
from pscluster.common.tables import kernels
from pscluster.common.tables.kernels import INDEX, MASK, RECORDS, SIZE
from pscluster.common.tables.terms import DRAW_STD, STATE, Keys, TableOptions, table_seed, width

MAX_LOAD = 0.7
PAGE, HUGE_BYTES = 2 << 20, 32 << 20
"""Huge pages halve the time of a step. A bucket of this size gets them at once, since the waste in its last
one is little by then. A smaller one has its pages merged as they fill."""
_MADV_COLLAPSE = 25


class Undo(NamedTuple):
    """What one update overwrote."""

    sizes: Keys
    buckets: Keys
    rows: Keys
    """The row of each key, or -1 for a row that the update made."""
    records: Floats


def _coefficients(rule: str, options: TableOptions, count: int, factor: float) -> Floats:
    """Returns the coefficients with which PyTorch's SGD, Adagrad and SparseAdam treat a sparse gradient."""
    rate, start = options.lr, 0.0
    if rule == "adagrad":
        rate, start = rate / (1 + (count - 1) * options.lr_decay), options.initial_accumulator_value
    elif rule == "adam":
        rate *= math.sqrt(1 - options.beta2**count) / (1 - options.beta1**count)
    takes = 1 - options.beta1, 1 - options.beta2
    return np.array([factor, options.weight_decay, rate, options.eps, *takes, start], np.float32)


def _advise(memory: mmap.mmap, *advice: int) -> None:
    with contextlib.suppress(OSError):  # An older kernel, or no huge page is free.
        memory.madvise(*advice)


class RowTable:
    """Owns the rows of one embedding table, and their hash index. `RowStore` calls it.

    Each bucket's records lie in a mapping of their own, which the kernel extends without copying.
    Pages cost nothing until they are written, so growing never needs a second copy of anything large.
    """

    def __init__(self, spec: TableSpec, seed: int, buckets: int) -> None:
        self.spec, self.width = spec, width(spec)
        self._first = table_seed(spec, seed), np.float32(spec.std / DRAW_STD), np.float32(spec.mean)
        self._directory = np.zeros((buckets, 4), np.int64)
        self.sizes: Keys = self._directory[:, SIZE]
        self._room = np.zeros(buckets, np.int64)
        self._merged = np.zeros(buckets, np.int64)
        self._memory: dict[int, mmap.mmap] = {}
        self._indexes: dict[int, Any] = {}
        self._index_bytes = 0

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum()) * 4 * self.width + self._index_bytes

    def buckets_of(self, keys: Keys) -> Keys:
        buckets: Keys = kernels.buckets_of(keys, len(self.sizes))
        return buckets

    def read(self, keys: Keys, buckets: Keys) -> Floats:
        """Returns the keys' rows. A key without one gives its initial value, and no row is made for it."""
        out = np.empty((len(keys), self.spec.dim), np.float32)
        rows = self._guess(keys, buckets)
        kernels.read(self._directory, self.width, keys, buckets, rows, self._first, out)
        return out

    def update(
        self, keys: Keys, buckets: Keys, gradients: Floats, options: TableOptions, count: int, factor: float
    ) -> Undo:
        """Applies update number `count`, from 1, to distinct keys. `factor` multiplies the gradients."""
        rows = self._guess(keys, buckets)
        needed = self.sizes + np.bincount(buckets, minlength=len(self.sizes))  # Any guess may be wrong.
        for bucket in np.flatnonzero(needed > self._room).tolist():
            self._grow(bucket, int(needed[bucket]))
        undo = Undo(self.sizes.copy(), buckets, rows, np.empty((len(keys), self.width), np.float32))
        rule = list(STATE).index(self.spec.rule), _coefficients(self.spec.rule, options, count, factor)
        kernels.update(self._directory, keys, buckets, rows, self._first, rule, gradients, undo.records)
        self._merge_pages()
        return undo

    def undo(self, undo: Undo, buckets: Collection[int]) -> None:
        for bucket in self._memory.keys() & buckets:
            own = (undo.buckets == bucket) & (undo.rows >= 0)
            self.records(bucket)[undo.rows[own]] = undo.records[own]
            kernels.truncate(self._directory, self.width, bucket, undo.sizes[bucket])

    def records(self, bucket: int) -> Floats:
        """Returns a bucket's records without a copy. The array must be let go before the next update."""
        count = int(self.sizes[bucket]) * self.width
        return np.frombuffer(self._memory.get(bucket, b""), np.float32, count).reshape(-1, self.width)

    def append(self, bucket: int, records: Floats) -> None:
        """Adds records whose keys belong to the bucket, and are not in it yet."""
        if len(records):
            first = int(self.sizes[bucket])
            if first + len(records) > self._room[bucket]:
                self._grow(bucket, first + len(records))
            self.sizes[bucket] += len(records)
            self.records(bucket)[first:] = records
            kernels.enter_rows(self._directory, self.width, bucket, first)
            self._merge_pages()

    def clear(self, bucket: int) -> None:
        if self._memory.pop(bucket, None) is not None:
            self._index_bytes -= self._indexes.pop(bucket).nbytes
            self._directory[bucket] = self._room[bucket] = self._merged[bucket] = 0

    def _guess(self, keys: Keys, buckets: Keys) -> Keys:
        rows = np.empty(len(keys), np.int64)
        kernels.guess(self._directory, keys, buckets, rows)
        return rows

    def _merge_pages(self) -> None:
        full = self.sizes * (4 * self.width) // PAGE * PAGE
        for bucket in np.flatnonzero(full > self._merged).tolist():
            start, self._merged[bucket] = int(self._merged[bucket]), full[bucket]
            _advise(self._memory[bucket], _MADV_COLLAPSE, start, int(full[bucket]) - start)

    def _grow(self, bucket: int, rows: int) -> None:
        slots = max(16, 1 << math.ceil(rows / MAX_LOAD).bit_length())
        room = int(slots * MAX_LOAD)
        size = room * 4 * self.width
        size = size if size < PAGE else -(-size // PAGE) * PAGE  # The kernel then aligns it to huge pages.
        memory = self._memory.get(bucket)
        if memory is None:
            memory = self._memory[bucket] = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        else:
            memory.resize(size)
        if size >= HUGE_BYTES:
            _advise(memory, mmap.MADV_HUGEPAGE)
        self._index_bytes += 4 * slots - (self._indexes[bucket].nbytes if bucket in self._indexes else 0)
        entries = mmap.mmap(-1, 4 * slots, mmap.MAP_PRIVATE)
        if len(entries) >= PAGE:
            _advise(entries, mmap.MADV_HUGEPAGE)
        index = self._indexes[bucket] = np.frombuffer(entries, np.uint32)
        line, self._room[bucket] = self._directory[bucket], room
        line[INDEX], line[MASK] = index.ctypes.data, slots - 1
        line[RECORDS] = np.frombuffer(memory, np.uint8).ctypes.data
        kernels.enter_rows(self._directory, self.width, bucket, 0)
