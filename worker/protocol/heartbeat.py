"""Gathers what the computing thread says about its progress, and makes the worker's beats from that."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from pscluster.common.protocol import messages as m
from pscluster.worker.protocol.wall_clock import WallClock

REPORT_SECONDS = 0.05
"""Finished steps are reported at most so often."""
QUIET_SECONDS = 0.25
MAX_UNREPORTED, MAX_IN_A_BEAT = 100_000, 5000


class Doing(NamedTuple):
    """The worker's state, such as "computing" or "waiting", and the step that it is at."""

    state: str
    step: int


class TableSizes(NamedTuple):
    """The rows and bytes of each table, from a worker that holds the tables itself."""

    figures: tuple[tuple[int, int], ...]


class Quiet(NamedTuple):
    """Asks the network thread to wake less often, since it takes the GIL from the thread that feeds a GPU."""

    wanted: bool


class BeatNow(NamedTuple):
    """Asks for a beat ahead of whatever is posted next."""

    when_sent: Callable[[], None] = lambda: None


Progress = Doing | m.StepRecord | m.Logged | m.Horizon | TableSizes | Quiet | WallClock
"""These can wait for the next beat, so posting one wakes no thread."""


class Heartbeat:
    """Owns the steps and figures that are not reported yet. The network thread calls it."""

    def __init__(self) -> None:
        self._doing = Doing("starting", 0)
        self._tables = TableSizes(())
        self._horizon: m.Horizon | None = None
        self._quiet = False
        self._clock = WallClock()
        self._records: deque[m.StepRecord] = deque(maxlen=MAX_UNREPORTED)
        self._logs: deque[m.Logged] = deque(maxlen=MAX_UNREPORTED)

    def note(self, progress: Progress) -> None:
        if isinstance(progress, Doing):
            self._doing = progress
        elif isinstance(progress, m.StepRecord):
            self._records.append(progress)
        elif isinstance(progress, m.Logged):
            self._logs.append(progress)
        elif isinstance(progress, m.Horizon):
            self._horizon = progress
        elif isinstance(progress, TableSizes):
            self._tables = progress
        elif isinstance(progress, WallClock):
            self._clock = progress
        else:
            self._quiet = progress.wanted

    @property
    def busy(self) -> bool:
        """Whether the computing thread is at work, and so does not listen."""
        return self._doing.state in m.BUSY

    @property
    def has_reports(self) -> bool:
        return bool(self._records or self._logs)

    @property
    def sleep_seconds(self) -> float:
        """How long the network thread may wait before it looks for progress again."""
        return QUIET_SECONDS if self._quiet else REPORT_SECONDS

    def beat(self, moved: int, refused: int) -> m.Beat:
        """Returns the next beat. The steps and figures that it carries count as reported."""
        records = tuple(self._records.popleft() for _ in range(min(len(self._records), MAX_IN_A_BEAT)))
        logs = tuple(self._logs.popleft() for _ in range(min(len(self._logs), MAX_IN_A_BEAT)))
        state, step = self._doing
        tables, spent = self._tables.figures, self._clock.read()
        return m.Beat(
            state,
            step,
            records,
            moved,
            refused=refused,
            logs=logs,
            tables=tables,
            spent=spent,
            horizon=self._horizon,
        )
