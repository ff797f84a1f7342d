"""How much of the time between two passes a GPU really stands idle."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from pscluster.common.protocol.messages import Use
from pscluster.worker.protocol.wall_clock import WallClock

SHORTEST_SECONDS = 1e-3
"""A shorter gap is not worth a second event."""
MAX_UNSETTLED = 64


class _Gap(NamedTuple):
    start: Any
    end: Any
    script: float
    loading: float


class GpuGaps:
    """Moves to computing what the script and its loader spend while the GPU is still at work on a step.

    A `loss.item()` after `job.step()` waits for the whole of backward, and would look like the script's own
    work. So an event marks each end of the gap, and the GPU's own time between the two is what the gap has
    cost. Nothing here waits for the GPU: the events are read once they are done.
    """

    def __init__(self, clock: WallClock, make_event: Callable[[], Any]) -> None:
        self._clock, self._make_event = clock, make_event
        self._start = make_event()
        self._before: list[float] | None = None
        self._unsettled: deque[_Gap] = deque(maxlen=MAX_UNSETTLED)

    def open(self) -> None:
        """Comes when a pass has ended, and all of its work has been queued."""
        self._start.record()
        self._before = self._clock.seconds()

    def close(self) -> None:
        """Comes when the next pass has its samples."""
        before, self._before = self._before, None
        if before is None:
            return
        now = self._clock.seconds()
        script, loading = now[Use.SCRIPT] - before[Use.SCRIPT], now[Use.LOADING] - before[Use.LOADING]
        if script + loading >= SHORTEST_SECONDS:
            end = self._make_event()
            end.record()
            self._unsettled.append(_Gap(self._start, end, script, loading))
            self._start = self._make_event()
        while self._unsettled and self._unsettled[0].end.query() and self._unsettled[0].start.query():
            self._settle(self._unsettled.popleft())

    def _settle(self, gap: _Gap) -> None:
        """The GPU was busy at the gap's start, and the script's work comes before the loading."""
        hidden = gap.script + gap.loading - gap.start.elapsed_time(gap.end) / 1000
        hidden -= self._clock.was_computing(Use.SCRIPT, min(hidden, gap.script))
        self._clock.was_computing(Use.LOADING, min(hidden, gap.loading))
