"""The simulated model's embedding tables, as dictionaries and in float64."""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pscluster.common.model.tensors import TableSpec
from pscluster.common.tables.gradient import Gradient, KeyedRows
from pscluster.common.tables.terms import STATE, TableOptions, buckets_of, initial_rows, keys_of

TABLES = (TableSpec("a", 3, "adagrad", 0.5), TableSpec("b", 2, "adam", 0.5), TableSpec("c", 1, "sgd", 0.5))
OPTIONS = TableOptions(0.1, eps=0.05, lr_decay=0.1, initial_accumulator_value=0.1)
_POOL = [*range(-20, 20), 2**63 - 1, -(2**63)]


class TableTruth(NamedTuple):
    records: dict
    """By key, the row followed by its state."""
    updates: int = 0


@functools.cache
def keys_of_sample(batch, sample):
    """For each table. Some batches leave the second one out."""
    random = np.random.default_rng([batch, sample])
    counts = 4, 2 * (batch % 3 != 1), 1
    return [[_POOL[i] for i in random.integers(len(_POOL), size=count)] for count in counts]


def keys_of_samples(batch, samples):
    used = [[key for s in samples for key in keys_of_sample(batch, s)[i]] for i in range(len(TABLES))]
    return [np.unique(np.array(keys, np.int64), return_counts=True) for keys in used]


def gradient_of(batch, samples, rows, view):
    """The mean over `samples`, given their keys' `rows`."""
    parts = [
        KeyedRows(keys, ((own + 1 + 0.3 * (view % 16)) * uses[:, None] / len(samples)).astype(np.float32))
        for (keys, uses), own in zip(keys_of_samples(batch, samples), rows, strict=True)
    ]
    return Gradient(parts, tuple(tuple(OPTIONS) if len(keys) else () for keys, _ in parts))


@functools.cache
def _first(index, key):
    table = TABLES[index]
    start = OPTIONS.initial_accumulator_value if table.rule == "adagrad" else 0
    state = np.full(table.dim * len(STATE[table.rule]), start)
    return np.concatenate([initial_rows(table, 0, np.array([key]))[0], state])


def record(truths, index, key):
    return truths[index].records.get(key, _first(index, key))


def mean(pushes):
    """From (gradient, weight) pairs, a dictionary for each table."""
    total, sums = sum(weight for _, weight in pushes), [defaultdict(float) for _ in TABLES]
    for gradient, weight in pushes:
        for own, (keys, values) in zip(sums, gradient.rows, strict=True):
            for key, value in zip(keys.tolist(), values.astype(float), strict=True):
                own[key] += value * weight / total
    return sums


def step(truths, sums, factor, divisor):
    new, o = [], OPTIONS
    for index, (table, own) in enumerate(zip(TABLES, sums, strict=True)):
        records, count = dict(truths[index].records), truths[index].updates + bool(own)
        for key, g in ((key, value * factor) for key, value in own.items()):
            w, *state = record(truths, index, key).reshape(-1, table.dim)
            if table.rule == "sgd":
                change = g / divisor
            elif table.rule == "adagrad":
                state = [state[0] + g * g]
                change = g / (state[0] ** 0.5 + o.eps) / (1 + (count - 1) * o.lr_decay)
            else:
                state = [o.beta1 * state[0] + (1 - o.beta1) * g, o.beta2 * state[1] + (1 - o.beta2) * g * g]
                change = (
                    state[0] / (state[1] ** 0.5 + o.eps) * (1 - o.beta2**count) ** 0.5 / (1 - o.beta1**count)
                )
            records[key] = np.concatenate([w - o.lr * change, *state])
        new.append(TableTruth(records, count))
    return tuple(new)


def in_buckets(keys, own, buckets):
    keys = np.array(list(keys), np.int64)
    return keys[np.isin(buckets_of(keys, buckets), list(own))].tolist()


def holds(truth, records, keys, tolerance):
    """Whether `records` are those of exactly these keys, with or without their state."""
    found = keys_of(records).tolist()
    expected = np.array([truth.records[key][: records.shape[1] - 2] for key in found if key in truth.records])
    return sorted(found) == sorted(keys) and (
        not found or np.allclose(records[:, 2:], expected, tolerance, tolerance)
    )
