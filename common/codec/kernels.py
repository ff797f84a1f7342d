"""What all codecs share on the CPU. Each kernel makes one trip through a chunk, a run at a time.

Every array is one chunk's, and must have its full length. `pack` and `add` are the addresses of a codec's
two functions, so these kernels are compiled once for all codecs.
"""

from typing import Any

import numpy as np
from numba import types

from pscluster.common.codec import lanes as v
from pscluster.common.codec.runs import BYTES, COUNT, KIND, LOSSY, RUN, START, TENSOR, WORD, Runs
from pscluster.common.jit import jit
from pscluster.common.model.tensors import Floats

_OUT = types.Array(types.float32, 1, "C")
_IN = types.Array(types.float32, 1, "C", readonly=True)
_RUNS = types.Array(types.int32, 2, "C")
_FLAGS = types.Array(types.uint8, 1, "C", readonly=True)
_ADDRESS = types.intp


@v.inlined
def _pack(pack: int, kind: int, count: int, x: Floats, start: int, packed: Floats, word: int) -> None:
    if kind == LOSSY:
        v.call(pack, (v.pointer(x, start), np.intp(count), v.pointer(packed, word)))
    elif kind == BYTES:
        for group in range(v.groups(count)):
            v.store_bytes(v.load(x, start, group), packed, word, group)
    else:
        for group in range(v.groups(count)):
            v.store(v.load(x, start, group), packed, word, group)


@v.inlined
def _add(
    add: int, count: int, packed: Floats, word: int, scale: Any, a: Floats, out: Floats, at: int
) -> None:
    """Sets out = a + scale * the values of a lossy run. `out` may be `a`."""
    run = v.pointer(packed, word)
    v.call(add, (run, np.intp(count), np.float32(scale), v.pointer(a, at), v.pointer(out, at)))


@v.inlined
def _unpack(kind: int, count: int, packed: Floats, word: int, out: Floats, at: int) -> None:
    """Copies out the values of a run that is not lossy."""
    for group in range(v.groups(count)):
        values = v.load_bytes(packed, word, group) if kind == BYTES else v.load(packed, word, group)
        v.store(values, out, at, group)


@v.inlined
def _run(runs: Runs, row: int) -> tuple[int, int, int, int]:
    return int(runs[row, KIND]), int(runs[row, COUNT]), int(runs[row, START]), int(runs[row, WORD])


@jit(types.void(_ADDRESS, _ADDRESS, _RUNS, _FLAGS, _IN, _IN, _OUT, _OUT))
def encode(
    pack: int, add: int, runs: Runs, absent: Any, values: Floats, residual: Floats, left: Floats, out: Floats
) -> None:
    """Packs values + residual, and writes what that misses to `left`, which may be `residual`.

    An absent tensor goes as zeros, and keeps its residual.
    """
    zeros = np.zeros(RUN, np.float32)
    for row in range(len(runs)):
        kind, count, start, word = _run(runs, row)
        if kind != LOSSY:
            _pack(pack, kind, count, values, start, out, word)
        elif absent[runs[row, TENSOR]]:
            _pack(pack, kind, count, zeros, 0, out, word)
            for group in range(v.groups(count)):
                v.store(v.load(residual, start, group), left, start, group)
        else:
            for group in range(v.groups(count)):
                due = v.plus(v.load(values, start, group), v.load(residual, start, group))
                v.store(due, left, start, group)
            _pack(pack, kind, count, left, start, out, word)
            _add(add, count, out, word, -1, left, left, start)


@jit(types.void(_ADDRESS, _RUNS, _IN, types.float32, types.boolean, _OUT))
def accumulate(add: int, runs: Runs, packed: Floats, scale: float, first: bool, out: Floats) -> None:
    """Adds a push to a weighted mean. Bytes are not averaged: those of the first push are kept."""
    for row in range(len(runs)):
        kind, count, start, word = _run(runs, row)
        if kind == BYTES:
            if first:
                _unpack(kind, count, packed, word, out, start)
            continue
        if first:
            for group in range(v.groups(count)):
                v.store(v.spread(0), out, start, group)
        if kind == LOSSY:
            _add(add, count, packed, word, scale, out, out, start)
        else:
            for group in range(v.groups(count)):
                values = v.times(v.load(packed, word, group), v.spread(scale))
                v.store(v.plus(v.load(out, start, group), values), out, start, group)


@jit(types.void(_ADDRESS, _RUNS, _IN, _IN, _OUT))
def advance(add: int, runs: Runs, packed: Floats, old: Floats, new: Floats) -> None:
    """Applies a packed reply. A lossy run holds a change, and any other the values. `new` may be `old`."""
    for row in range(len(runs)):
        kind, count, start, word = _run(runs, row)
        if kind == LOSSY:
            _add(add, count, packed, word, 1, old, new, start)
        else:
            _unpack(kind, count, packed, word, new, start)


@jit(types.void(_ADDRESS, _ADDRESS, _RUNS, _IN, _IN, _OUT, _OUT))
def publish(
    pack: int, add: int, runs: Runs, master: Floats, old: Floats, new: Floats, packed: Floats
) -> None:
    """Packs the change from `old` to `master`, and writes to `new` what `advance` will make of it."""
    change = np.empty(RUN, np.float32)
    for row in range(len(runs)):
        kind, count, start, word = _run(runs, row)
        if kind == LOSSY:
            for group in range(v.groups(count)):
                v.store(v.minus(v.load(master, start, group), v.load(old, start, group)), change, 0, group)
            _pack(pack, kind, count, change, 0, packed, word)
            _add(add, count, packed, word, 1, old, new, start)
        else:
            _pack(pack, kind, count, master, start, packed, word)
            _unpack(kind, count, packed, word, new, start)
