"""What the workers' reports say of their computing, of their waits and of the link."""

import itertools
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pscluster.common.protocol.messages import Probed, StepRecord, Transfer
from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator.auto.costs import Costs, Link

FEWEST, WINDOW_SECONDS, MOST = 3, 2.0, 256
"""A verdict rests on the latest exchanges: at least so many, over at least so long."""
STEADY, ALIKE = 12, 1.6
"""Up to so many count while they are within this factor, so that a small change has to last for longer."""
STARK_SECONDS = 5.0
"""One exchange is enough if it takes so long although data keeps coming, as it would not in a stall."""
TELLING_SECONDS = 0.3
"""A shorter exchange may show the cores' speed, or a burst that the link lets through, and not its rate.
An overlapped one goes in several fragments, and has to be twice as long."""
KEPT_STEPS, RECENT_STEPS = 1000, 25
"""Computing is judged by the steps of those exchanges, but by no fewer than the recent ones."""
CROWDED, CROWDED_SECONDS = 0.1, 300.0
"""An exchange is left out if files of this part of its size travelled meanwhile; but not for ever."""
COPYING = 2.0
"""The launcher then copies a checkpoint to the standby's host, unseen. That gets so many times as long."""


class _Exchange(NamedTuple):
    at: float
    step: int
    seconds: float
    """What the whole model took, with one wait for round trips."""
    is_stark: bool


class Span(NamedTuple):
    """The seconds of the latest exchanges, apart from the outliers of a long list."""

    short: float
    typical: float
    long: float


class Evidence:
    """Owns the measurements of one view. The `Tuner` feeds it and reads it.

    Every worker but the last to push also waits for that one. So an exchange takes as long as the shortest
    that any worker reports of it, and a straggler or a script's pause does not look like a slow link.
    """

    def __init__(self, view: View, costs: Costs, now: float) -> None:
        self.view, self.costs = view, costs
        self._steps: dict[str, deque[StepRecord]] = {
            seat.member.id: deque(maxlen=KEPT_STEPS) for seat in view.workers
        }
        self._open: dict[int, dict[str, Transfer]] = defaultdict(dict)
        self._exchanges: deque[_Exchange] = deque(maxlen=MOST)
        self._versions: deque[int] = deque(maxlen=STEADY)
        """The versions from which the latest exchanges began, those among files included."""
        self._round_trips: dict[str, float] = {}
        self.file_bytes = 0
        """The bytes of checkpoints and of joiners' state that have crossed the network in this view."""
        self._file_marks, self._clear_at = (0, 0), now
        self._closed_at = self._files_since = now
        self._copied_at = float("-inf")
        """When the last files should have reached the standby's host too."""
        self._is_crowded = False

    def steps(self, worker: str, records: Sequence[StepRecord]) -> None:
        if worker in self._steps:
            self._steps[worker].extend(record for record in records if record.view == self.view.number)

    def transfer(self, worker: str, transfer: Transfer, now: float) -> None:
        if transfer.view != self.view.number or worker not in self.costs.far:
            return
        self._round_trips[worker] = transfer.round_trip
        reports = self._open[transfer.step]
        reports[worker] = transfer
        is_whole = len(reports) == len(self.costs.far)
        if is_whole or len(self._open) > MOST:  # A worker without samples pushes nothing, and leaves a gap.
            last = transfer.step if is_whole else min(self._open)
            self._open = defaultdict(dict, {step: own for step, own in self._open.items() if step > last})
        if is_whole:
            self._versions.append(transfer.step)
            self._close(reports, now)

    def _close(self, reports: Mapping[str, Transfer], now: float) -> None:
        # A file's block is counted when it has arrived, so it may have slowed the exchange after this too.
        (before, last), codec = self._file_marks, self.view.sync.codec
        self._file_marks = last, self.file_bytes
        if self.file_bytes - before > CROWDED * self.costs.card_bytes[codec]:
            if last == before or not self._is_crowded:  # These files are not the last ones going on.
                self._files_since = self._closed_at
            self._copied_at = now + COPYING * (now - self._files_since)
        self._closed_at = now
        if now > self._copied_at:
            self._clear_at = now
        elif now - self._clear_at < CROWDED_SECONDS:
            self._is_crowded = True
            return
        self._is_crowded = False
        quickest = min(reports.values(), key=lambda transfer: transfer.seconds)
        further = (quickest.bursts - 1) * self.costs.round_trips * self.round_trip
        seconds = max(quickest.seconds - further, quickest.seconds / max(quickest.bursts, 1))
        is_stark = quickest.seconds >= max(STARK_SECONDS, 3 * quickest.silence)
        self._exchanges.append(_Exchange(now, quickest.step, seconds, is_stark))

    @property
    def round_trip(self) -> float:
        return max(self._round_trips.values(), default=0.0)

    @property
    def round_steps(self) -> int | None:
        """The usual steps from one exchange to the next. A view's first rounds do not tell."""
        lengths = [later - earlier for earlier, later in itertools.pairwise(self._versions)][1:]
        return round(statistics.fmean(lengths[-FEWEST - 1 :])) if lengths else None

    @property
    def timed_steps(self) -> int:
        return min(map(len, self._steps.values()), default=0)

    def compute(self) -> float:
        """Returns the usual seconds of the slowest worker's part in a step. All must have reported one."""
        latest = self._latest(max(RECENT_STEPS, len(self._window()) * self.view.sync.stride))
        usual = (statistics.median_low(record.compute for record in records) for records in latest)
        return max(*usual, 1e-6)

    def wait(self) -> float:
        """Returns how long even the last worker to push has usually waited for the latest exchanges."""
        waits: dict[int, list[float]] = {exchange.step + 1: [] for exchange in self._window()}
        for records in self._latest(len(waits) + RECENT_STEPS):
            for record in records:
                waits.get(record.step, []).append(record.wait)
        return statistics.median_high([min(own) for own in waits.values() if own] or [0.0])

    def _latest(self, steps: int) -> list[list[StepRecord]]:
        return [list(itertools.islice(reversed(records), steps)) for records in self._steps.values()]

    def span(self) -> Span | None:
        """Returns None until there are enough exchanges and steps to judge by, and while files travel."""
        if self._is_crowded:
            return None
        if not self.timed_steps or not (times := sorted(own.seconds for own in self._window())):
            return None
        outliers = len(times) // 5
        return Span(times[outliers], statistics.median(times), times[-1 - outliers])

    def _window(self) -> list[_Exchange]:
        """Returns the exchanges to judge by, the newest first."""
        newest = list(reversed(self._exchanges))
        if (
            newest
            and newest[0].is_stark
            and (len(newest) < FEWEST or newest[0].seconds > 4 * newest[1].seconds)
        ):
            return newest[:1]
        ends = (
            n for n in range(FEWEST, len(newest) + 1) if newest[0].at - newest[n - 1].at >= WINDOW_SECONDS
        )
        if not (count := next(ends, MOST if len(newest) == MOST else 0)):
            return []
        usual = statistics.median(own.seconds for own in newest[:count])
        alike = itertools.takewhile(
            lambda own: usual / ALIKE < own.seconds < usual * ALIKE, newest[count:STEADY]
        )
        return [*newest[:count], *alike]

    def tells_rate(self, seconds: float) -> bool:
        """Returns whether an exchange of this length was limited by the link's rate, and so shows it."""
        fixed = self.costs.on_cores(self.view.sync.codec), self.costs.round_trips * self.round_trip
        least = TELLING_SECONDS * (2 if self.view.overlaps else 1)
        return seconds >= max(least, 1.5 * max(fixed))

    def link(self, seconds: float) -> Link:
        """Returns the link on which this view's exchange would take so long."""
        moving = max(seconds - self.costs.round_trips * self.round_trip, seconds / 10, 1e-6)
        return Link(self.costs.card_bytes[self.view.sync.codec] / moving, self.round_trip)


def probed_link(costs: Costs, codec: str, results: Mapping[str, Probed]) -> Link | None:
    """Returns the link that the slowest worker found. Pushes and replies of that time count too."""
    per_push = costs.card_bytes[codec] / costs.sizes[codec]
    rates = [
        (own.filler * costs.push_load + own.pushed * per_push) / costs.far[worker] / own.seconds
        for worker, own in results.items()
        if worker in costs.far and own.seconds and own.filler
    ]
    return Link(min(rates), max(own.round_trip for own in results.values())) if rates else None
