"""Collects some workers' pushes chunk by chunk, and takes their weighted mean in a fixed order."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pscluster.common.model.tensors import Floats
from pscluster.common.optim import kernels
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.messages import COORDINATOR, NonFinite, Push, Reach, Refused, Send
from pscluster.common.protocol.payload import Payloads


class Mean(NamedTuple):
    """Describes the mean of one chunk. The values themselves are in the array that the caller gave."""

    step: int
    """The version on which the gradients were computed."""
    hyper: Hyper
    absent: tuple[int, ...]
    """The tensors for which no worker had a gradient."""
    weight: float
    parts: list[Floats]
    """The pushes as they came, and in `scales` what each was multiplied by."""
    scales: list[float]
    senders: list[str]
    reach: Reach | None = None


def average(
    payloads: Payloads,
    chunk: int,
    packed: bool,
    parts: Sequence[Floats],
    scales: Sequence[float],
    out: Floats,
) -> bool:
    """Writes the sum of the scaled `parts` into `out`, and returns whether it is finite.

    A backup that is given the same parts gets the same bits.
    """
    if not parts:
        out[:] = 0
        return True
    if packed and (codec := payloads.codec):
        for index, (part, scale) in enumerate(zip(parts, scales, strict=True)):
            codec.accumulate(chunk, part, scale, out, first=not index)
        return math.isfinite(kernels.squares(out))
    finite = kernels.combine(out, parts, scales)
    for tensor, start, stop, _ in payloads.plan.segments[chunk]:
        if payloads.plan.tensors[tensor].kind == "bytes":
            out[start:stop] = parts[0][start:stop]
    return finite


class Accumulator:
    """Sums the pushes of some workers within one view. Servers use it in every mode, and so does a relay.

    Its owner calls `add` for each push, `mean` for each chunk that this completes, and then `report`. After
    a gradient that is not finite it gives no more means, and the job stands until the view changes.
    """

    def __init__(self, payloads: Payloads, workers: Sequence[str]) -> None:
        """Sums are taken in the order of `workers`, so the result does not depend on who pushes first."""
        self._payloads, self.workers, self._all = payloads, workers, set(workers)
        self._pushes: dict[int, dict[str, tuple[Push, Floats | None]]] = defaultdict(dict)
        self._covered: dict[int, set[str]] = defaultdict(set)
        self._culprits: tuple[str, ...] | None = None
        """The workers whose gradient was not finite. It is empty if only their sum overflowed."""
        self._reported = False

    def add(self, sender: str, push: Push, arrays: Sequence[Floats]) -> list[int]:
        """Returns the chunks that this push completes. Raises `Refused` with nothing changed.

        A chunk is complete when it has each worker exactly once, alone or within another's push.
        """
        covers = {sender, *push.others}
        if len(covers) <= len(push.others) or not covers <= self._all:
            raise Refused("a push from outside the view")
        if len(set(push.chunks)) != len(push.chunks) or any(covers & self._covered[c] for c in push.chunks):
            raise Refused("a push out of turn")
        lengths = [self._payloads.length(chunk, push.step) for chunk in push.chunks] if push.weight else []
        if [len(array) for array in arrays] != lengths:
            raise Refused("a push that does not fit the model")
        for index, chunk in enumerate(push.chunks):
            self._pushes[chunk][sender] = push, arrays[index] if arrays else None
            self._covered[chunk] |= covers
        if self.halted:
            return []
        return [chunk for chunk in push.chunks if len(self._covered[chunk]) == len(self._all)]

    def mean(self, chunk: int, out: Floats) -> Mean | None:
        """Writes a complete chunk's mean into `out`. Returns None if this or an earlier one was not finite.

        The chunk takes no further push until `reopen`.
        """
        if self.halted:
            return None
        arrived = self._pushes.pop(chunk)
        senders = [worker for worker in self.workers if worker in arrived]
        weighty = {w: (arrived[w][0], part) for w in senders if (part := arrived[w][1]) is not None}
        absent = {segment.tensor for segment in self._payloads.plan.segments[chunk]}
        absent = absent.intersection(*(push.absent for push, _ in weighty.values()))
        first, total = arrived[senders[0]][0], sum(push.weight for push, _ in weighty.values())
        parts = [part for _, part in weighty.values()]
        scales = [push.weight / total for push, _ in weighty.values()]
        packed = self._payloads.packer(first.step) is not None
        if not average(self._payloads, chunk, packed, parts, scales, out):
            self.halt(
                worker
                for sender, (push, part) in weighty.items()
                if not average(self._payloads, chunk, packed, [part], [1.0], out)
                for worker in (sender, *push.others)
            )
            return None
        proposed = [version for push, _ in arrived.values() for version in push.reach or ()]
        reach = (min(proposed), max(proposed)) if proposed else None
        return Mean(first.step, first.hyper, tuple(sorted(absent)), total, parts, scales, senders, reach)

    def reopen(self, chunk: int) -> None:
        """Lets a chunk take the pushes of the next step."""
        del self._covered[chunk]

    @property
    def halted(self) -> bool:
        return self._culprits is not None

    def halt(self, culprits: Iterable[str]) -> None:
        """Records that these workers' gradients, of a chunk or of a table, were not finite."""
        self._culprits = tuple(culprits)

    def report(self, view: int, batch: int) -> list[Send]:
        """Returns, once, the message that tells the coordinator to skip a batch that was not finite."""
        if self._culprits is None or self._reported:
            return []
        self._reported = True
        return [Send(COORDINATOR, NonFinite(view, batch, self._culprits))]
