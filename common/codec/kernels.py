"""The CPU's codecs. Each makes one trip through memory, a run at a time. `runs` gives the format.

Every array is one chunk's, and must have its full length. A value that is not finite stays so when packed.
"""

from typing import Any

import numpy as np
from numba import njit, types

from pscluster.common.codec import lanes as v
from pscluster.common.codec.runs import (
    BF16,
    BYTES,
    COUNT,
    EXACT,
    KIND,
    NEGLIGIBLE,
    ONEBIT,
    RUN,
    START,
    TENSOR,
    WORD,
    Runs,
)
from pscluster.common.jit import jit
from pscluster.common.model.plan import LINE
from pscluster.common.model.tensors import Floats

_OUT = types.Array(types.float32, 1, "C")
_IN = types.Array(types.float32, 1, "C", readonly=True)
_RUNS = types.Array(types.int32, 2, "C")
_FLAGS = types.Array(types.uint8, 1, "C", readonly=True)

# Without reference counts, which would cost as much as the arithmetic.
_part = njit(nogil=True, error_model="numpy", forceinline=True, _nrt=False)


@_part
def _groups(count: int) -> int:
    return (count + LINE - 1) // LINE


@_part
def _mean(sums: Any, count: int) -> Any:
    mean = v.total(sums) / np.float32(max(count, 1))
    return np.float32(0) if abs(mean) < NEGLIGIBLE else mean


@_part
def _pack(kind: int, count: int, x: Floats, start: int, packed: Floats, word: int) -> None:
    if kind == ONEBIT:
        zero = above = below = v.spread(0)
        negative = 0
        packed[word + 1 + (_groups(count) + 1) // 2] = 0
        for group in range(_groups(count)):
            values = v.load(x, start, group)
            signs = v.not_negative(values)
            v.store_mask(signs, packed, word + 2, group)
            above = v.plus(above, v.choose(signs, values, zero))
            below = v.plus(below, v.choose(signs, zero, values))
            negative += v.clear_bits(signs)
        packed[word], packed[word + 1] = _mean(above, count - negative), _mean(below, negative)
    elif kind == BF16:
        for group in range(_groups(count)):
            v.store_halves(v.load(x, start, group), packed, word, group)
    elif kind == BYTES:
        for group in range(_groups(count)):
            v.store_bytes(v.load(x, start, group), packed, word, group)
    else:
        for group in range(_groups(count)):
            v.store(v.load(x, start, group), packed, word, group)


@_part
def _add(
    kind: int, count: int, packed: Floats, word: int, scale: Any, a: Floats, out: Floats, at: int
) -> None:
    """out = a + scale * the run's values. `out` may be `a`."""
    factor = v.spread(scale)
    if kind == ONEBIT:
        high, low = v.spread(scale * packed[word]), v.spread(scale * packed[word + 1])
        for group in range(_groups(count)):
            values = v.choose(v.load_mask(packed, word + 2, group), high, low)
            v.store(v.plus(v.load(a, at, group), values), out, at, group)
        for index in range(count, _groups(count) * LINE):
            out[at + index] = 0
    elif kind == BF16:
        for group in range(_groups(count)):
            values = v.times(v.load_halves(packed, word, group), factor)
            v.store(v.plus(v.load(a, at, group), values), out, at, group)
    else:
        for group in range(_groups(count)):
            values = v.times(v.load(packed, word, group), factor)
            v.store(v.plus(v.load(a, at, group), values), out, at, group)


@_part
def _unpack(kind: int, count: int, packed: Floats, word: int, out: Floats, at: int) -> None:
    for group in range(_groups(count)):
        values = v.load_bytes(packed, word, group) if kind == BYTES else v.load(packed, word, group)
        v.store(values, out, at, group)


@_part
def _follow(kind: int, count: int, packed: Floats, word: int, old: Floats, new: Floats, at: int) -> None:
    """What a packed reply does to a run, on the server that made it as on whoever gets it."""
    if kind in (EXACT, BYTES):
        _unpack(kind, count, packed, word, new, at)
    else:
        _add(kind, count, packed, word, np.float32(1), old, new, at)


@_part
def _run(runs: Runs, row: int) -> tuple[int, int, int, int]:
    return int(runs[row, KIND]), int(runs[row, COUNT]), int(runs[row, START]), int(runs[row, WORD])


@jit(types.void(_RUNS, _FLAGS, _IN, _OUT, _OUT))
def encode(runs: Runs, absent: Any, gradient: Floats, residual: Floats, packed: Floats) -> None:
    """Packs gradient + residual, and leaves what that misses in `residual`. Absent tensors keep theirs."""
    zeros = np.zeros(RUN, np.float32)
    for row in range(len(runs)):
        kind, count, start, word = _run(runs, row)
        if kind in (EXACT, BYTES):
            _pack(kind, count, gradient, start, packed, word)
        elif absent[runs[row, TENSOR]]:
            _pack(kind, count, zeros, 0, packed, word)
        else:
            for group in range(_groups(count)):
                due = v.plus(v.load(gradient, start, group), v.load(residual, start, group))
                v.store(due, residual, start, group)
            _pack(kind, count, residual, start, packed, word)
            _add(kind, count, packed, word, np.float32(-1), residual, residual, start)


@jit(types.void(_RUNS, _IN, types.float32, types.boolean, _OUT))
def accumulate(runs: Runs, packed: Floats, scale: float, first: bool, out: Floats) -> None:
    """Adds a push to a weighted mean. Bytes are not averaged: the first push's stand."""
    for row in range(len(runs)):
        kind, count, start, word = _run(runs, row)
        if kind != BYTES:
            for group in range(_groups(count) if first else 0):
                v.store(v.spread(0), out, start, group)
            _add(kind, count, packed, word, scale, out, out, start)
        elif first:
            _unpack(kind, count, packed, word, out, start)


@jit(types.void(_RUNS, _IN, _IN, _OUT))
def advance(runs: Runs, packed: Floats, old: Floats, new: Floats) -> None:
    """Applies a packed reply: a lossy run is a change, and any other the values. `new` may be `old`."""
    for row in range(len(runs)):
        kind, count, start, word = _run(runs, row)
        _follow(kind, count, packed, word, old, new, start)


@jit(types.void(_RUNS, _IN, _IN, _OUT, _OUT))
def publish(runs: Runs, master: Floats, old: Floats, new: Floats, packed: Floats) -> None:
    """Packs the way from `old` to `master`, and writes where that leads, as `advance` will."""
    change = np.empty(RUN, np.float32)
    for row in range(len(runs)):
        kind, count, start, word = _run(runs, row)
        if kind in (EXACT, BYTES):
            _pack(kind, count, master, start, packed, word)
        else:
            for group in range(_groups(count)):
                v.store(v.minus(v.load(master, start, group), v.load(old, start, group)), change, 0, group)
            _pack(kind, count, change, 0, packed, word)
        _follow(kind, count, packed, word, old, new, start)
