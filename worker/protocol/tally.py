"""A worker's half of a pool's sum, as a state machine: no socket, thread or device inside.

The gradient's chunks are cut into one slice for each worker of the pool. A worker offers each chunk to the
owner of its slice once that is in its own block. With every offer in hand, the owner takes the mean.

- If the pool is the whole job, the owner writes the mean into every block, and then tells the others. The
  rest of the flat vector goes to the servers meanwhile. A step ends with their reply and every owner's word.
- Otherwise it pushes the mean with the whole pool's weight, and the others push that chunk with none.

Either way nobody touches a worker's block between the step's end and that worker's next offer.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pscluster.common.model.plan import LINE, Plan, stretches
from pscluster.worker.protocol.events import Computed

CHUNKS_IN_A_SUM = 32
"""A mean that goes to the servers is taken in parts, so that one is sent while the next is summed."""


class Offer(NamedTuple):
    """Tell the worker of that rank that these chunks are in this worker's block."""

    rank: int
    chunks: Sequence[int]
    weight: float


class Average(NamedTuple):
    """Sum a span of these ranks' blocks: into every block, or for the servers into this worker's outbox.

    If the sum is not finite, carry out no further effect.
    """

    span: slice
    ranks: list[int]
    scales: list[float]
    step: int


class Download(NamedTuple):
    """Copy a span of this worker's block to its outbox."""

    span: slice


class Written(NamedTuple):
    """Tell the other workers that the mean of this worker's slice is in their blocks."""


class Summed(NamedTuple):
    """This worker's block has the whole mean."""


PoolEffect = Offer | Average | Download | Computed | Written | Summed


class Tally:
    """Owns the offers for this worker's slice within one view. `Pool` carries out its effects in order."""

    def __init__(self, plan: Plan, rank: int, size: int) -> None:
        self._plan, self._rank, self._values = plan, rank, plan.gradient_values
        self._length = -(-self._values // (size * LINE)) * LINE if plan.is_tail else plan.values
        """A gradient that stays in the pool is offered all at once, so there each slice is one chunk."""
        # The gradient ends within a chunk. If that travels, each worker pushes it with its own weight.
        count = size if plan.is_tail else self._values // plan.values
        self._chunks = range(count)
        self._starts = [count * own // size for own in range(size + 1)]
        self._weights = np.full((count, size), np.nan)
        """For each chunk, the weight with which each worker has offered it."""
        self._pushed: Computed | None = None
        self._written = 0
        """How many slices of the present step's mean are in this worker's block."""

    def push(self, computed: Computed) -> list[PoolEffect]:
        """Takes this worker's push. If the pool is the whole job, a step has one, for the whole gradient."""
        self._pushed, plan = computed, self._plan
        if plan.is_tail:
            return self._offer(self._chunks, computed.weight)
        pooled = [chunk for chunk in computed.chunks if chunk in self._chunks]
        effects = self._offer(pooled, computed.weight)
        if others := [chunk for chunk in pooled if self._owner(chunk) != self._rank]:
            effects.append(computed._replace(chunks=others, weight=0))
        if rest := [chunk for chunk in computed.chunks if chunk not in self._chunks]:
            start = len(self._chunks) * plan.values
            if len(self._chunks) in rest and start < self._values:
                effects.append(Download(slice(start, self._values)))
            effects.append(computed._replace(chunks=rest))
        return effects

    def offered(self, rank: int, chunks: Sequence[int], weight: float) -> list[PoolEffect]:
        """Takes an offer from the worker of that rank, which may be this one."""
        some = np.array(chunks)
        self._weights[some, rank] = weight
        complete = some[~np.isnan(self._weights[some]).any(axis=1)]
        effects: list[PoolEffect] = []
        while len(complete):  # Nearly always, each worker gives all chunks of a step the same weight.
            weights = self._weights[complete[0]].copy()
            alike = (self._weights[complete] == weights).all(axis=1)
            self._weights[complete[alike]] = np.nan
            for run in stretches(complete[alike].tolist()):
                effects += self._sum(run, weights.tolist())
            complete = complete[~alike]
        return effects

    def written(self) -> list[PoolEffect]:
        """Takes the word of a slice's owner, which may be this worker."""
        self._written = (self._written + 1) % len(self._chunks)
        return [] if self._written else [Summed()]

    def _owner(self, chunk: int) -> int:
        return bisect.bisect_right(self._starts, chunk) - 1

    def _offer(self, chunks: Sequence[int], weight: float) -> list[PoolEffect]:
        """The others' offers go first, since this worker's own may start a sum."""
        owned: dict[int, list[int]] = defaultdict(list)
        for chunk in chunks:
            owned[self._owner(chunk)].append(chunk)
        own = owned.pop(self._rank, [])
        offers = [Offer(rank, some, weight) for rank, some in owned.items()]
        return [*offers, *(self.offered(self._rank, own, weight) if own else ())]

    def _sum(self, run: range, weights: list[float]) -> list[PoolEffect]:
        assert self._pushed is not None
        plan, total = self._plan, sum(weights)
        ranks = [rank for rank, weight in enumerate(weights) if weight]
        scales, length = [weights[rank] / total for rank in ranks], CHUNKS_IN_A_SUM
        effects: list[PoolEffect] = []
        for some in (run[at : at + length] for at in range(0, len(run), length)):
            span = slice(some.start * self._length, min(some.stop * self._length, self._values))
            if ranks and span.start < span.stop:
                effects.append(Average(span, ranks, scales, self._pushed.step))
            if plan.is_tail:
                effects += [Written(), *self.written()]
            else:
                effects.append(self._pushed._replace(chunks=some, weight=total, absent=()))
        return effects
