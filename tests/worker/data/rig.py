"""Reads a data set's samples on the host, as the net would get them."""

import numpy as np

from pscluster.worker.data.dataset import open_sets


def prepared(data, indices, name="data"):
    """Returns one input in a new array. A crop that is left to the device is taken at the centre."""
    rows, form = np.asarray(indices, np.int64), data.forms[name]
    stored = np.empty((len(rows), *form.stored), form.dtype)
    data.read(rows, {name: stored})
    return form.apply(stored)


class Pairs:
    """A set's inputs as float32, and its classes as int64 [n] or its targets as float32 [n, k]."""

    def __init__(self, data, classification):
        self._data, self._classification = data, classification

    def __len__(self):
        return len(self._data)

    def take(self, indices):
        x, y = prepared(self._data, indices).astype(np.float32), prepared(self._data, indices, "label")
        return x, y.astype(np.int64).reshape(len(y)) if self._classification else y.astype(np.float32)


def open_data(spec, info, classification):
    """Returns the training set and the test set, or None in its place."""
    sets = open_sets(spec, info)
    return tuple(Pairs(sets[name], classification) if name in sets else None for name in ("train", "test"))
