"""How fast one member goes, and what a worker's time goes to, from its beats."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from pscluster.common.protocol.messages import Beat, Spent, StepRecord, Use

SPEED_SECONDS, CLOCK_SECONDS = 3.0, 15.0
"""Speeds and the clock's parts are of the whole steps that cover so long."""
PARTS = ("loading", "computing", "exchanging", "waiting", "script")

Parts = tuple[float, ...]
"""Seconds, in the order of `PARTS`."""


class Pace(NamedTuple):
    """How a member has spent the last few seconds."""

    samples_per_second: float = 0.0
    step: float = 0.0
    """The seconds by the clock of one step or period. The next two are its computing and its waiting."""
    compute: float = 0.0
    wait: float = 0.0
    queued: float = 0.0
    """The part of `compute` in which the worker waited for a free core."""
    load: float = 0.0
    """The part of its time in which a server was busy."""
    bytes_per_second: float = 0.0


class _Sums(NamedTuple):
    """What some steps or periods add up to."""

    steps: float = 0
    samples: float = 0
    seconds: float = 0.0
    compute: float = 0.0
    wait: float = 0.0
    queued: float = 0.0

    def minus(self, earlier: "_Sums") -> "_Sums":
        return _Sums(*(own - other for own, other in zip(self, earlier, strict=True)))


class _Mark(NamedTuple):
    """A worker's totals at one of its beats."""

    parts: Parts
    sums: _Sums
    local_samples: int

    @property
    def at(self) -> float:
        return sum(self.parts)


def _add(marks: deque[_Mark], mark: _Mark, seconds: float) -> None:
    """Keeps the fewest marks that span so long. The first step is slow, and goes as soon as it can."""
    marks.append(mark)
    while len(marks) > 2 and (
        mark.at - marks[1].at >= seconds or marks[0].sums.steps == 0 < marks[1].sums.steps
    ):
        marks.popleft()


class WorkerPace:
    """Owns one worker's recent totals. `Pacing` feeds it, and says how long it has waited for others.

    Figures are taken between the ends of two steps, so that they stand still during a long one. Once a step
    is overdue, the clock's parts follow the present.
    """

    def __init__(self, now: float) -> None:
        self.spent = Spent((0.0, 0.0, 0.0, 0.0), Use.COMPUTING, 0)
        self.heard_at = self._moved_at = now
        self.sums, self._step, self._gap = _Sums(), -1, 0.0
        self._last: StepRecord | None = None
        start = _Mark((0.0,) * len(PARTS), self.sums, 0)
        self._beats, self._ends, self._latest_ends = deque([start]), deque([start]), deque([start])
        """Marks of all beats, of those that ended a step, and of the last few of those."""

    def hear(self, beat: Beat, spent: Spent, now: float) -> None:
        self.spent, self.heard_at = spent, now
        if beat.records or beat.step != self._step:
            self._step, self._gap, self._moved_at = beat.step, now - self._moved_at, now
        if beat.records:
            self._count(beat.records)

    def _count(self, records: Sequence[StepRecord]) -> None:
        first, last, sums = records[0], records[-1], self.sums
        if self._last:
            ended, blocked = self._last.ended, self._last.blocked
        else:  # The worker may have taken earlier steps under another coordinator.
            ended, blocked = (
                max(0.0, first.ended - first.compute - first.wait),
                max(0.0, first.blocked - first.wait),
            )
        self._last = last
        self.sums = _Sums(
            sums.steps + len(records),
            sums.samples + sum(record.samples for record in records),
            sums.seconds + max(0.0, last.ended - ended),
            sums.compute + sum(record.compute for record in records),
            sums.wait + max(0.0, last.blocked - blocked),
            sums.queued + sum(record.queued for record in records),
        )

    def mark(self, waiting: float, *, ends_step: bool) -> None:
        """Notes the last beat. `waiting` is how much of all its blocked time was spent on other members."""
        loading, computing, blocked, script = self.spent.seconds
        waiting = min(waiting, blocked)
        mark = _Mark((loading, computing, blocked - waiting, waiting, script), self.sums, self.spent.samples)
        _add(self._beats, mark, CLOCK_SECONDS)
        if ends_step:
            _add(self._ends, mark, CLOCK_SECONDS)
            _add(self._latest_ends, mark, SPEED_SECONDS)

    def start_anew(self) -> None:
        """Forgets the recent past, in which the worker had another share or the job another mode."""
        self._beats, self._ends = deque([self._beats[-1]]), deque([self._beats[-1]])

    def is_overdue(self, now: float, period: int, slack: float, times: float) -> bool:
        """Whether the worker has shown no step for `slack` seconds plus so many `times` its usual pause."""
        sums, usual = self._recent_sums(), self._gap
        if sums.steps:
            usual = (sums.wait + (sums.seconds - sums.wait) / period) / sums.steps
        return now - self._moved_at > slack + times * usual

    @property
    def has_stepped(self) -> bool:
        return bool(self.sums.steps or self.spent.samples)

    def _recent_sums(self) -> _Sums:
        return self._latest_ends[-1].sums.minus(self._latest_ends[0].sums)

    def pace(self, *, whole: bool = False) -> Pace:
        """Returns the recent pace, or that of the `whole` run."""
        steps, samples, seconds, compute, wait, queued = self.sums if whole else self._recent_sums()
        if steps and seconds:
            return Pace(samples / seconds, seconds / steps, compute / steps, wait / steps, queued / steps)
        first, last = self._beats[0], self._beats[-1]  # Local mode's first period has yet to end.
        return Pace((last.local_samples - first.local_samples) / max(last.at - first.at, 1e-9))

    def clock(self, *, whole: bool, overdue: bool) -> dict[str, float] | None:
        """Returns the parts of the recent wall clock, or of the `whole` run's. They add up to 1."""
        marks = self._beats if overdue or len(self._ends) < 2 else self._ends
        seconds = list(self._beats[-1].parts)
        if not whole and len(marks) > 1:
            seconds = [max(0.0, b - a) for a, b in zip(marks[0].parts, marks[-1].parts, strict=True)]
        total = sum(seconds)
        return {name: part / total for name, part in zip(PARTS, seconds, strict=True)} if total else None


class ServerPace:
    """Owns one server's recent beats."""

    def __init__(self) -> None:
        self._beats: deque[tuple[float, Beat]] = deque()
        self._first: tuple[float, Beat] | None = None

    def hear(self, beat: Beat, now: float, step_seconds: float, *, has_begun: bool) -> None:
        """Beats are kept for at least a step, since a server works only during a part of each."""
        if not (has_begun and self._first):
            self._first = now, beat
            self._beats.clear()
        self._beats.append((now, beat))
        while len(self._beats) > 2 and now - self._beats[1][0] > max(SPEED_SECONDS, step_seconds):
            self._beats.popleft()

    def pace(self, *, whole: bool = False) -> Pace:
        if self._first is None:
            return Pace()
        (began, first), (ended, last) = self._first if whole else self._beats[0], self._beats[-1]
        seconds = max(ended - began, 1e-9)
        moved = last.bytes_received + last.bytes_sent - first.bytes_received - first.bytes_sent
        return Pace(load=min(1.0, (last.busy - first.busy) / seconds), bytes_per_second=moved / seconds)
