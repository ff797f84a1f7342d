"""Collects some workers' pushes chunk by chunk, and takes their weighted mean in a fixed order."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pscluster.common.model.tensors import Floats
from pscluster.common.optim import kernels
from pscluster.common.optim.update import Hyper
from pscluster.common.protocol.messages import Push, Refused
from pscluster.common.protocol.payload import Payloads


class Mean(NamedTuple):
    """How a chunk's mean came about."""

    step: int
    """The version on which it was computed."""
    hyper: Hyper
    absent: tuple[int, ...]
    weight: float
    parts: list[Floats]
    scales: list[float]
    senders: list[str]


class NotFinite(Exception):
    def __init__(self, workers: Sequence[str]) -> None:
        self.workers = tuple(workers)


def average(
    payloads: Payloads,
    chunk: int,
    packed: bool,
    parts: Sequence[Floats],
    scales: Sequence[float],
    out: Floats,
) -> bool:
    """Returns whether the mean is finite. A backup that is given the same parts gets the same bits."""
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


class Collector:
    """A chunk is complete when it has each of `workers` exactly once, alone or within another's push."""

    def __init__(self, payloads: Payloads, workers: Sequence[str]) -> None:
        self._payloads, self._workers, self._all = payloads, workers, set(workers)
        self._pushes: dict[int, dict[str, tuple[Push, Floats | None]]] = defaultdict(dict)
        self._covered: dict[int, set[str]] = defaultdict(set)

    def add(self, sender: str, push: Push, arrays: Sequence[Floats]) -> list[int]:
        """Returns the chunks that this completes. Raises `Refused` with nothing changed."""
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
        return [chunk for chunk in push.chunks if len(self._covered[chunk]) == len(self._all)]

    def mean(self, chunk: int, out: Floats) -> Mean:
        """Writes a complete chunk's mean, or raises `NotFinite`. The chunk stays complete until `reopen`."""
        arrived = self._pushes.pop(chunk)
        senders = [worker for worker in self._workers if worker in arrived]
        weighty = {w: (arrived[w][0], part) for w in senders if (part := arrived[w][1]) is not None}
        absent = {segment.tensor for segment in self._payloads.plan.segments[chunk]}
        absent = absent.intersection(*(push.absent for push, _ in weighty.values()))
        first, total = arrived[senders[0]][0], sum(push.weight for push, _ in weighty.values())
        parts = [part for _, part in weighty.values()]
        scales = [push.weight / total for push, _ in weighty.values()]
        packed = self._payloads.model.packs_push(first.step)
        if not average(self._payloads, chunk, packed, parts, scales, out):
            raise NotFinite(
                [
                    worker
                    for sender, (push, part) in weighty.items()
                    if not average(self._payloads, chunk, packed, [part], [1.0], out)
                    for worker in (sender, *push.others)
                ]
            )
        return Mean(first.step, first.hyper, tuple(sorted(absent)), total, parts, scales, senders)

    def reopen(self, chunk: int) -> None:
        del self._covered[chunk]
