"""When the fragments of one round leave, and when their replies are merged."""

import itertools
from dataclasses import dataclass, field

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Sync
from pscluster.common.protocol.modes import FEWEST_ROUNDS, FRAGMENTS

LATE_PERIODS, LATE_PART_OF_JOB = 16, 1 / 10
"""In a hitch a reply may be so many periods late, but at most this part of the job, before a worker waits."""


def fragments_of(plan: Plan) -> list[range]:
    """Neighbouring chunks lie on different servers, so each fragment is spread over all of them.

    The chunks behind the last parameter go with the last fragment.
    """
    ends = (
        chunks.stop for chunks, own in zip(plan.chunks_of, plan.tensors, strict=True) if own.kind == "param"
    )
    trained = max((1, *ends))
    count = min(FRAGMENTS, trained)
    starts = [trained * number // count for number in range(count)]
    return [range(*pair) for pair in itertools.pairwise([*starts, plan.chunks.stop])]


def patience(sync: Sync, steps: int, last_length: int | None) -> int:
    """Returns how many steps late a reply may be, in a job that ends after `steps`.

    `last_length` is the number of steps that the last round took. If that was long too, the link is too slow.
    """
    if sync.staleness is not None:
        return sync.staleness
    most = LATE_PERIODS * sync.stride
    lasting = max(sync.stride, min(most, steps // FEWEST_ROUNDS - sync.stride))
    if last_length is None or last_length >= sync.stride + lasting:
        return lasting
    return max(lasting, min(most, int(steps * LATE_PART_OF_JOB)))


@dataclass
class Round:
    """One worker's record of the exchange that leads from one version to the next."""

    fragments: list[range]
    start: int
    """The step at which the first fragment leaves."""
    stride: int
    until: int
    """The version that this worker proposes. The round leads to the least that any worker does."""
    weights: list[float] = field(default_factory=list)
    """For each fragment that has left, the weight of all this worker's steps until then."""
    merged: int = 0
    arrived: set[int] = field(default_factory=set)
    version: int = 0
    furthest: int = 0
    reply: Floats | None = None
    """The first reply sets these three. `furthest` is the highest version that a worker has proposed."""

    @property
    def has_all_left(self) -> bool:
        return len(self.weights) == len(self.fragments)

    @property
    def has_all_come(self) -> bool:
        return len(self.arrived) == sum(map(len, self.fragments))

    @property
    def can_merge(self) -> bool:
        return self.merged < len(self.weights) and self.arrived.issuperset(self.fragments[self.merged])

    @property
    def next_leaves_at(self) -> int:
        return self._step_of(len(self.weights))

    @property
    def next_merges_at(self) -> int:
        """A reply is merged when the next fragment leaves, and never in the step in which it has left."""
        return max(self._step_of(self.merged + 1), self._step_of(self.merged) + 1)

    def _step_of(self, fragment: int) -> int:
        return self.start + fragment * self.stride // len(self.fragments)
