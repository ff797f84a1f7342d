"""Which samples a step holds: a pure function of the seed and the step.

Only 64-bit integer arithmetic is used, never NumPy's generators, whose streams may change between the
versions that two hosts have installed.
"""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pscluster.common.splitmix import GOLDEN, MIX_1, MIX_2, mix

Words = NDArray[Any]  # uint64, which NumPy's type stubs lose in arithmetic with Python's integers

_MASK = 2**64 - 1
_GOLDEN, _MULTIPLIERS = int(GOLDEN), (int(MIX_1), int(MIX_2))

# Up to this size an epoch is shuffled whole, by sorting hashes. Above it, a Feistel network finds the
# sample at any position, with no table.
_SORT_LIMIT = 1 << 16
_ROUNDS = 8
_BLOCK = 1 << 13  # positions computed at once, to spread the cost of NumPy's calls


def derive(key: int, number: int) -> int:
    """The `number`th key under `key`: `mix` on Python's integers, which is quicker for one value."""
    value = (key + (number + 1) * _GOLDEN) & _MASK
    value = (value ^ (value >> 30)) * _MULTIPLIERS[0] & _MASK
    value = (value ^ (value >> 27)) * _MULTIPLIERS[1] & _MASK
    return value ^ (value >> 31)


def _feistel(values: Words, bits: int, key: int) -> Words:
    """A keyed permutation of the numbers below 2**bits."""
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> right_bits, values & ((1 << right_bits) - 1)
    for number in range(_ROUNDS):
        left, right = right, left ^ (mix(right ^ derive(key, number)) >> (64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    return (left << right_bits) | right


def _shuffled(start: int, stop: int, samples: int, key: int) -> NDArray[np.int64]:
    """The samples at positions start..stop of the permutation that `key` picks."""
    if samples <= _SORT_LIMIT:
        hashes = mix(np.arange(samples, dtype=np.uint64) * _GOLDEN + key)
        return hashes.argsort()[start:stop].astype(np.int64)
    bits = (samples - 1).bit_length()
    values = _feistel(np.arange(start, stop, dtype=np.uint64), bits, key)
    # Cycle walking: following the permutation until it is back in range keeps it one-to-one.
    outside = np.flatnonzero(values >= samples)
    while outside.size:
        values[outside] = _feistel(values[outside], bits, key)
        outside = outside[values[outside] >= samples]
    return values.astype(np.int64)


class BatchOrder:
    """Equivalent to a DataLoader's batches: each epoch holds every sample once, and its last batch is short.

    With `wrap`, that batch is filled up from the next epoch.
    Steps may be asked for in any order and from any thread.
    """

    def __init__(
        self, samples: int, batch: int, seed: int, shuffle: bool = True, *, wrap: bool = False
    ) -> None:
        if samples < 1 or batch < 1:
            raise ValueError(f"cannot make batches of {batch} from {samples} samples")
        self.samples = samples
        self.batch = batch
        self._wrap = wrap
        self.steps_per_epoch = -(-samples // batch)
        self._key = derive(seed, 0) if shuffle else None
        self._span = samples if samples <= _SORT_LIMIT else batch * max(_BLOCK // batch, 1)
        self._block: tuple[tuple[int, int], NDArray[np.int64]] = ((-1, 0), np.empty(0, np.int64))

    def count(self, step: int) -> int:
        """The samples in that step's batch."""
        return (
            self.batch
            if self._wrap
            else min(self.batch, self.samples - step % self.steps_per_epoch * self.batch)
        )

    def indices(self, step: int) -> NDArray[np.int64]:
        """The global batch of `step`, counted from 0, as a new array."""
        epoch, number = divmod(step, self.steps_per_epoch)
        place = step * self.batch if self._wrap else epoch * self.samples + number * self.batch
        end, runs = place + self.count(step), []
        while place < end:
            runs.append(self._run(*divmod(place, self.samples), end - place))
            place += len(runs[-1])
        return np.concatenate(runs)

    def _run(self, epoch: int, start: int, most: int) -> NDArray[np.int64]:
        if self._key is None:
            return np.arange(start, min(start + most, self.samples), dtype=np.int64)
        first = start - start % self._span
        place, block = self._block
        if place != (epoch, first):
            block = _shuffled(
                first, min(first + self._span, self.samples), self.samples, derive(self._key, epoch)
            )
            self._block = ((epoch, first), block)
        return block[start - first : start - first + most]


class Order(Protocol):
    """The batches of a script's loop, by their number in the whole job."""

    def count(self, batch: int) -> int:
        """Returns the number of the batch's samples, which is 0 after the loop's last."""

    def indices(self, batch: int) -> NDArray[np.int64]: ...


class Epochs:
    """An `Order` of `length` batches. It begins at the job's batch `first`, and in epoch `first_epoch`."""

    def __init__(
        self, order: BatchOrder, length: int, *, drop_last: bool = False, first: int = 0, first_epoch: int = 0
    ) -> None:
        self._order, self._length, self._first, self._first_epoch = order, length, first, first_epoch
        self.per_epoch = order.samples // order.batch if drop_last else order.steps_per_epoch

    def count(self, batch: int) -> int:
        number = batch - self._first
        return self._order.count(number % self.per_epoch) if number < self._length else 0

    def indices(self, batch: int) -> NDArray[np.int64]:
        epoch, number = divmod(batch - self._first, self.per_epoch)
        return self._order.indices((self._first_epoch + epoch) * self._order.steps_per_epoch + number)
