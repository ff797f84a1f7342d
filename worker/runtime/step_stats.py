"""Times a worker's steps, and posts each one's record once the step is known to count."""

import os
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from pscluster.common.node import OnProgress
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import View
from pscluster.worker.protocol.events import Post
from pscluster.worker.protocol.heartbeat import BeatNow, Quiet
from pscluster.worker.protocol.wall_clock import WallClock


class Pending(Protocol):
    """A number that a device has yet to compute."""

    def done(self) -> bool: ...

    def result(self) -> float:
        """Waits for it."""


Loss = float | Pending | None


class _Pushed(NamedTuple):
    record: m.StepRecord
    pending: Pending | None
    skipped: bool
    at: float


class StepStats:
    """Owns the step's clock, and the records that wait for their version or their loss.

    `Session` calls it on the computing thread, which must also be the thread that makes it.
    """

    def __init__(self, post: Post, on_progress: OnProgress, clock: WallClock) -> None:
        self._post, self._on_progress, self._clock = post, on_progress, clock
        self._quiet = False
        self._pushed: _Pushed | None = None
        self._unreported: deque[tuple[m.StepRecord, Pending | None]] = deque()
        self._began = self._queued = self._waited = 0.0
        self._in_period = 0.0, 0.0
        """The seconds of computing in the period's earlier steps, and of waiting for a core in them."""
        try:
            self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY | os.O_CLOEXEC)
        except OSError:
            self._schedstat = -1

    def start_clock(self) -> None:
        self._began, self._queued = time.perf_counter(), self._seconds_queued()

    def stepped_locally(self, samples: int) -> None:
        """Notes a step within a period. A script's next one restarts the clock, so its time is set aside."""
        now, queued = time.perf_counter(), self._seconds_queued()
        self._in_period = self._in_period[0] + now - self._began, self._in_period[1] + queued - self._queued
        self._began, self._queued = now, queued
        self._clock.local_samples += samples

    def waited(self, seconds: float) -> None:
        """Notes a wait between two turns. It counts towards the next step."""
        self._waited += seconds

    def pushed(
        self, view: View, step: int, samples: int, loss: Loss, weight: float | None, *, skipped: bool
    ) -> None:
        """Notes that this worker has done its part of the step that leads to version `step`."""
        now = time.perf_counter()
        compute = now - self._began + self._in_period[0]
        queued = min(compute, max(0.0, self._seconds_queued() - self._queued + self._in_period[1]))
        known, pending = (loss, None) if loss is None or isinstance(loss, float | int) else (None, loss)
        if (quiet := pending is not None and view.solo) != self._quiet:
            self._quiet = quiet
            self._post(Quiet(quiet))
        record = m.StepRecord(view.number, step, samples, known, compute, 0.0, queued, weight)
        self._pushed = _Pushed(record, pending, skipped, now)

    def reached(self, view: View, step: int) -> None:
        """Notes that version `step` has come, so the last push counts if it has led to that version.

        In async mode a push may lead to any version, and counts if its view is still the present one.
        """
        pushed, self._pushed, self._in_period = self._pushed, None, (0.0, 0.0)
        asynchronous = MODES[view.sync.mode].hands_out_batches
        if not pushed or (pushed.record.view != view.number if asynchronous else pushed.record.step != step):
            return
        wait, seconds = time.perf_counter() - pushed.at + self._waited, self._clock.seconds()
        record = replace(
            pushed.record, step=step, wait=wait, ended=sum(seconds), blocked=seconds[m.Use.BLOCKED]
        )
        self._waited = 0.0
        self._unreported.append((record, pushed.pending))
        self.report(wait=False)
        if pushed.skipped:
            # The next step may end this view too, and a view without a reported step counts as fruitless.
            self._post(BeatNow())
        self._on_progress(step)

    def burst(self, view: View, first: int, steps: Sequence[tuple[int, float]]) -> None:
        """A lone worker has applied these steps to version `first`, each with its samples and loss."""
        compute = (time.perf_counter() - self._began) / max(1, len(steps))
        seconds = self._clock.seconds()
        now, blocked = sum(seconds), seconds[m.Use.BLOCKED]
        for step, (samples, loss) in enumerate(steps, first + 1):
            ended = max(0.0, now - compute * (first + len(steps) - step))
            self._post(
                m.StepRecord(view.number, step, samples, loss, compute, 0.0, 0.0, None, ended, blocked)
            )
        if steps:
            self._on_progress(first + len(steps))

    def report(self, *, wait: bool) -> None:
        """Passes on the finished steps whose loss is known; with `wait`, all of them."""
        while self._unreported:
            record, pending = self._unreported[0]
            if pending and not wait and not pending.done():
                return
            self._post(replace(record, loss=pending.result()) if pending else record)
            self._unreported.popleft()

    def close(self) -> None:
        if self._schedstat >= 0:
            os.close(self._schedstat)

    def _seconds_queued(self) -> float:
        """Returns how long this thread has waited for a free core so far."""
        return int(os.pread(self._schedstat, 80, 0).split()[1]) / 1e9 if self._schedstat >= 0 else 0.0
