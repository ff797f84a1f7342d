"""The tables' compiled loops. As in `optim/kernels.py`, nothing is fused or reordered in an update.

A table's `directory` has a line for each bucket: where its index and its records lie, the index's mask, and
the number of rows. So one call serves all buckets. An index is probed linearly; an entry holds a row's
number plus one under the mask, and bits of the key's hash above it.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from pscluster.common.jit import jit
from pscluster.common.splitmix import GOLDEN, mix
from pscluster.common.tables.terms import DRAW_MEAN, KEY_VALUES

INDEX, MASK, RECORDS, SIZE = range(4)
SGD, ADAGRAD, ADAM = range(3)
_AHEAD = 12
"""How many keys ahead memory is prefetched. In a large table, every row is a cache miss."""

_I, _U, _F = types.int64, np.uint64, types.float32
_KEYS = types.Array(_I, 1, "C", readonly=True)
_INTS = types.Array(_I, 1, "C")
_DIRECTORY = types.Array(_I, 2, "C")
_ROWS_IN = types.Array(_F, 2, "C", readonly=True)
_ROWS = types.Array(_F, 2, "C")
_VALUES = types.Array(_F, 1, "C")
_START = types.Tuple((_I, _F, _F))
"""How a table's rows start: its seed, what a draw is multiplied by, and the mean."""
_inline = njit(forceinline=True, _nrt=False)
_mix = _inline(mix)
_loop = functools.partial(jit, error_model="numpy", _nrt=False)
"""Compiles a kernel that allocates nothing, and so need not count references to each row."""


def _pointers_to(item: Any) -> Any:
    def cast(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(item)(address), emit

    return intrinsic(cast)


_floats, _words = _pointers_to(_F), _pointers_to(types.uint32)


@intrinsic
def _prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), word(0), word(3), word(1)])

    return types.void(address), emit


@intrinsic
def _load_key(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), align=4)

    return _I(address), emit


@_inline
def _hash(key: Any) -> Any:
    return np.int64(_mix(_U(key) + GOLDEN) & _U(0xFFFFFFFF))


@_inline
def _address(directory: Any, width: Any, bucket: Any, row: Any) -> Any:
    return directory[bucket, RECORDS] + 4 * width * row


@_inline
def _enter(directory: Any, bucket: Any, key: Any, row: Any) -> None:
    index, mask, code = _words(directory[bucket, INDEX]), directory[bucket, MASK], _hash(key)
    slot = code & mask
    while index[slot]:
        slot = (slot + 1) & mask
    index[slot] = (code & ~mask) | (row + 1)


@_inline
def _prefetch_record(directory: Any, width: Any, bucket: Any, row: Any, values: Any) -> None:
    start = _address(directory, width, bucket, row)
    for offset in range(0, 4 * values + 60, 64):
        _prefetch(start + offset)


@_inline
def _first_values(out: Any, dim: Any, key: Any, initial: Any) -> None:
    seed, scale, mean = initial
    base = _mix(_U(key) + _U(seed))
    for j in range(dim):
        bits = _mix(base + _U(j + 1) * GOLDEN)
        pairs = (bits & _U(0x0000FFFF0000FFFF)) + ((bits >> _U(16)) & _U(0x0000FFFF0000FFFF))
        draw = np.int32((pairs & _U(0xFFFFFFFF)) + (pairs >> _U(32))) - np.int32(DRAW_MEAN)
        out[j] = np.float32(draw) * scale + mean


@jit(_INTS(_KEYS, _I))
def buckets_of(keys: Any, buckets: int) -> Any:
    out = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        out[i] = (_mix(_U(keys[i]) + GOLDEN) >> _U(32)) * _U(buckets) >> _U(32)
    return out


@jit(_I(_KEYS, _INTS, _INTS))
def unique(keys: Any, distinct: Any, places: Any) -> int:
    """Writes the distinct keys in the order of their first use, and each key's place among them."""
    shift, count = 60, 0
    while 1 << (64 - shift) < 2 * len(keys):
        shift -= 1
    seen = np.zeros(1 << (64 - shift), np.uint32)
    for i in range(len(keys)):
        key = keys[i]
        slot = np.int64(_mix(_U(key)) >> _U(shift))
        while seen[slot] and distinct[seen[slot] - 1] != key:
            slot = (slot + 1) & (len(seen) - 1)
        if not seen[slot]:
            distinct[count] = key
            count += 1
            seen[slot] = count
        places[i] = seen[slot] - 1
    return count


@_loop(types.void(_ROWS, _KEYS, _ROWS_IN, _F))
def add_rows(out: Any, places: Any, rows: Any, scale: float) -> None:
    for i in range(len(places)):
        target, row = out[places[i]], rows[i]
        for j in range(len(row)):
            target[j] += row[j] * scale


@_loop(types.void(_ROWS, _KEYS, _ROWS_IN))
def take_rows(out: Any, places: Any, rows: Any) -> None:
    for i in range(len(places)):
        target, row = out[i], rows[places[i]]
        for j in range(len(row)):
            target[j] = row[j]


@_loop(types.void(_ROWS, _KEYS, _ROWS_IN))
def put_rows(out: Any, places: Any, rows: Any) -> None:
    for i in range(len(places)):
        target, row = out[places[i]], rows[i]
        for j in range(len(row)):
            target[j] = row[j]


@_inline
def _find(directory: Any, width: Any, bucket: Any, key: Any, exact: Any) -> Any:
    index, mask, code = _words(directory[bucket, INDEX]), directory[bucket, MASK], _hash(key)
    slot = code & mask
    while mask and index[slot]:
        entry = np.int64(index[slot])
        row = (entry & mask) - 1
        if not (entry ^ code) & ~mask and (
            not exact or _load_key(_address(directory, width, bucket, row)) == key
        ):
            return row
        slot = (slot + 1) & mask
    return -1


@_inline
def _confirm(directory: Any, width: Any, bucket: Any, key: Any, guess: Any) -> Any:
    if guess < 0 or _load_key(_address(directory, width, bucket, guess)) == key:
        return guess
    return _find(directory, width, bucket, key, np.bool_(True))


@_loop(types.void(_DIRECTORY, _KEYS, _KEYS, _INTS))
def guess(directory: Any, keys: Any, buckets: Any, rows: Any) -> None:
    """Finds each key's row from the index alone: -1 if it has none, and otherwise nearly always right."""
    for i in range(len(keys)):
        ahead = i + 2 * _AHEAD
        if ahead < len(keys):
            slot = _hash(keys[ahead]) & directory[buckets[ahead], MASK]
            _prefetch(directory[buckets[ahead], INDEX] + 4 * slot)
        rows[i] = _find(directory, 0, buckets[i], keys[i], np.bool_(False))


@_loop(types.void(_DIRECTORY, _I, _KEYS, _KEYS, _KEYS, _START, _ROWS))
def read(directory: Any, width: int, keys: Any, buckets: Any, rows: Any, initial: Any, out: Any) -> None:
    dim = out.shape[1]
    for i in range(len(keys)):
        ahead = i + _AHEAD
        if ahead < len(keys) and rows[ahead] >= 0:
            _prefetch_record(directory, width, buckets[ahead], rows[ahead], KEY_VALUES + dim)
        target, found = out[i], _confirm(directory, width, buckets[i], keys[i], rows[i])
        if found < 0:
            _first_values(target, dim, keys[i], initial)
        else:
            row = _floats(_address(directory, width, buckets[i], found) + 4 * KEY_VALUES)
            for j in range(dim):
                target[j] = row[j]


@_loop(types.void(_DIRECTORY, _KEYS, _KEYS, _INTS, _START, types.Tuple((_I, _VALUES)), _ROWS_IN, _ROWS))
def update(
    directory: Any, keys: Any, buckets: Any, rows: Any, initial: Any, step: Any, gradients: Any, old: Any
) -> None:
    """Updates the keys' rows, saves in `old` the records that were there, and appends the new ones.

    It corrects the `rows` that `guess` got wrong.
    """
    rule, coefficients = step
    dim, width = gradients.shape[1], old.shape[1]
    factor, decay, lr, eps, take1, take2, start = coefficients
    for i in range(len(keys)):
        ahead = i + _AHEAD
        if ahead < len(keys) and rows[ahead] >= 0:
            _prefetch_record(directory, width, buckets[ahead], rows[ahead], width)
        bucket = buckets[i]
        row = rows[i] = _confirm(directory, width, bucket, keys[i], rows[i])
        address = _address(directory, width, bucket, row if row >= 0 else directory[bucket, SIZE])
        record, w = _floats(address), _floats(address + 4 * KEY_VALUES)
        if row >= 0:
            kept = old[i]
            for j in range(width):
                kept[j] = record[j]
        else:
            halves = _words(address)
            halves[0], halves[1] = keys[i] & 0xFFFFFFFF, (keys[i] >> 32) & 0xFFFFFFFF
            _first_values(w, dim, keys[i], initial)
            for j in range(KEY_VALUES + dim, width):
                record[j] = start
            _enter(directory, bucket, keys[i], directory[bucket, SIZE])
            directory[bucket, SIZE] += 1
        gradient, m = gradients[i], _floats(address + 4 * (KEY_VALUES + dim))
        if rule == SGD:
            for j in range(dim):
                w[j] -= lr * (gradient[j] * factor + decay * w[j])
        elif rule == ADAGRAD:
            for j in range(dim):
                g = gradient[j] * factor + decay * w[j]
                total = m[j] + g * g
                m[j] = total
                w[j] -= lr * (g / (np.sqrt(total) + eps))
        else:
            v = _floats(address + 4 * (KEY_VALUES + 2 * dim))
            for j in range(dim):
                g = gradient[j] * factor + decay * w[j]
                first_moment, second = m[j] + (g - m[j]) * take1, v[j] + (g * g - v[j]) * take2
                m[j], v[j] = first_moment, second
                w[j] -= lr * (first_moment / (np.sqrt(second) + eps))


@_loop(types.void(_DIRECTORY, _I, _I, _I))
def enter_rows(directory: Any, width: int, bucket: int, first: int) -> None:
    """Puts a bucket's rows from `first` on into its index."""
    for row in range(first, directory[bucket, SIZE]):
        _prefetch(_address(directory, width, bucket, row + 2 * _AHEAD))
        _enter(directory, bucket, _load_key(_address(directory, width, bucket, row)), row)


@_loop(types.void(_DIRECTORY, _I, _I, _I))
def truncate(directory: Any, width: int, bucket: int, size: int) -> None:
    """Takes a bucket's newest rows out of its index.

    That is safe because rows enter an index in their order, so the probe for an older row never passes over a
    newer one.
    """
    index, mask = _words(directory[bucket, INDEX]), directory[bucket, MASK]
    for row in range(directory[bucket, SIZE] - 1, size - 1, -1):
        slot = _hash(_load_key(_address(directory, width, bucket, row))) & mask
        while index[slot] & mask != row + 1:
            slot = (slot + 1) & mask
        index[slot] = 0
    directory[bucket, SIZE] = size
