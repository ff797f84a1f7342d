"""What has happened so far: events, the loss curve, test results and speeds.

Events and curve points are also appended to the run's folder, where the next coordinator finds them.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Any

from pscluster.common.figures import figure
from pscluster.common.protocol.messages import Beat, Logged
from pscluster.common.spec.cadence import Cadence
from pscluster.common.spec.job import DisplaySpec
from pscluster.common.stored.run_events import parts_of_run
from pscluster.common.stored.runfolder import RunFolder, append_line, json_safe, read_lines
from pscluster.psserver.monitor.curves import CLOCKS, Curves, LossMean, Record, is_point
from pscluster.psserver.monitor.pacing import Pacing

MAX_EVENTS = 1000
MAX_OPEN_STEPS = 100_000
POINT_SECONDS = 5.0
"""A point of the loss curve is the mean over a thousandth of the job, or over so long if that is less."""


class UserMetrics:
    """Holds the figures that scripts log for a step, until every worker has gone past it."""

    def __init__(self) -> None:
        self._open: dict[int, dict[str, dict[str, float]]] = {}

    def add(self, worker: str, logs: Sequence[Logged]) -> None:
        for logged in logs:
            if logged.step in self._open or len(self._open) < MAX_OPEN_STEPS:
                figures = self._open.setdefault(logged.step, defaultdict(dict))
                for name, value in logged.figures.items():
                    figures[name][worker] = value

    def roll_back(self, step: int) -> None:
        self._open = {earlier: figures for earlier, figures in self._open.items() if earlier <= step}

    def close(self, before: float) -> list[tuple[int, dict[str, float]]]:
        """Removes and returns the steps below `before` in order, with the workers' mean of each figure."""
        steps = sorted(step for step in self._open if step < before)
        return [
            (step, {name: sum(each.values()) / len(each) for name, each in self._open.pop(step).items()})
            for step in steps
        ]


def tested_metrics(totals: dict[str, float]) -> dict[str, float]:
    """Turns a test's sums into means.

    A key is NAME for the test set, or SET:NAME for another. Its sum is divided by the entry "KEY count", or
    else by the set's samples.
    """
    metrics = {}
    for key, total in sorted(totals.items()):
        prefix, colon, name = key.rpartition(":")
        count = totals.get(f"{key} count", totals.get(f"{prefix}{colon}samples", 0))
        if count and name != "samples" and not name.endswith(" count"):
            metrics[f"{prefix or 'test'}_{name}"] = total / count
    return metrics


class History:
    """Owns the job's events, curves and recent timings. The coordinator's thread feeds it and reads it."""

    def __init__(self, folder: RunFolder, display: DisplaySpec | None = None) -> None:
        self._folder = folder
        self._shown = Cadence(display.first, display.every) if display and display.every else None
        self._losses: deque[tuple[int, float]] = deque(maxlen=display.average if display else 1)
        self.events: deque[Record] = deque(maxlen=MAX_EVENTS)
        self.choices: list[Record] = []
        """What `sync.mode: auto` has chosen in this run, each with its first step and its reason."""
        self.fresh = [*filter(is_point, read_lines(folder.metrics))]
        """The points and tests that the TensorBoard writer has not taken yet; at first, all earlier ones."""
        self.curves = Curves(self.fresh)
        self.train, self.tests = self.curves.train, self.curves.tests
        self.pacing = Pacing()
        self.refused = 0
        """How many messages all members have refused, including members that have gone."""
        self._refused: dict[str, int] = {}
        parts = parts_of_run(folder)
        self._started = parts[-1][0] if parts else time.time()
        self._lengths = [ended - began for began, ended in parts]
        """The seconds of the run's jobs. The last is the present one, unless another starts."""
        for event in read_lines(folder.events):
            if event.get("kind") != "display":
                self._remember(event)
        self._open_steps: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._mean = LossMean()
        self._user_metrics = UserMetrics()
        self._reached: dict[str, int] = {}
        self._closed = self.train[-1]["step"] if self.train else 0
        self._point_at, self._clocks_at = time.monotonic(), -math.inf

    def note(self, kind: str, text: str, **facts: Any) -> None:
        event = json_safe({"time": round(time.time(), 3), "kind": kind, "text": text, **facts})
        self._remember(event)
        append_line(self._folder.events, event)
        if kind == "start":
            self._started, self._lengths = event["time"], [*self._lengths, 0.0]

    @property
    def seconds(self) -> float:
        """How long the run has taken so far, with the earlier parts of one that was resumed."""
        return sum(self._lengths[:-1]) + max(0.0, time.time() - self._started)

    def _remember(self, event: Record) -> None:
        self.events.append(event)
        if event.get("kind") == "choice":
            self.choices.append({key: event[key] for key in event if key not in ("time", "kind", "text")})

    def tested(self, step: int, totals: dict[str, float]) -> None:
        metrics = tested_metrics(totals)
        # A rollback has removed later tests, so this is a repeat, or a slow async group's.
        if metrics and not (self.tests and self.tests[-1]["step"] >= step):
            self._add({"step": step, "time": round(time.time(), 3), **metrics})
            words = ", ".join(f"{name.replace('_', ' ')} {figure(value)}" for name, value in metrics.items())
            self.note("test", f"step {step}: {words}", step=step, **metrics)

    def close_logs(self, before: float = math.inf) -> None:
        """Adds the figures of the steps below `before`, or at the job's end all of them.

        Then it also adds the losses since the last training point, which may tell why the job has failed.
        """
        if before == math.inf and self._mean.weight:
            self._add_mean(self._speed([*self._reached]), {}, self._closed)
        for step, figures in self._user_metrics.close(before):
            self._add({**figures, "step": step, "time": round(time.time(), 3)})

    def close_last_steps(self, steps: int, workers: Sequence[str]) -> None:
        """Ends the curve without waiting for a worker that joined at the very end and took no step."""
        self._close_steps(steps, steps, workers)

    def roll_back(self, step: int) -> None:
        self._user_metrics.roll_back(step)
        if step < self._closed:
            self._mean = LossMean()
        self._closed = min(self._closed, step)
        while self._losses and self._losses[-1][0] > step:
            self._losses.pop()
        self._reached = {worker: min(reached, step) for worker, reached in self._reached.items()}
        for later in [open_step for open_step in self._open_steps if open_step > step]:
            del self._open_steps[later]
        self.curves.roll_back(step)

    def beat(self, member: str, beat: Beat, workers: Sequence[str], steps: int) -> None:
        """Takes a member's report. A step's loss is known once all `workers` of the view have reported it."""
        self.pacing.hear(member, beat, time.monotonic())
        self.refused += max(0, beat.refused - self._refused.get(member, 0))
        self._refused[member] = beat.refused
        self._user_metrics.add(member, beat.logs)
        for record in beat.records:
            self._reached[member] = record.step
            if record.loss is not None and record.step > self._closed:
                weight = record.samples if record.weight is None else record.weight
                self._open_steps[record.step][0] += record.loss * weight
                self._open_steps[record.step][1] += weight
        if (
            beat.records
            and all(self._reached.get(worker, 0) > self._closed for worker in workers)
            and workers
        ):
            self._close_steps(min(self._reached[worker] for worker in workers), steps, workers)
            self.close_logs(self._closed)

    def forget(self, keep: Collection[str]) -> None:
        self.pacing.forget(keep)
        for member in [member for member in self._refused if member not in keep]:
            self._reached.pop(member, None)
            del self._refused[member]

    @property
    def metrics(self) -> Record:
        return self.curves.newest

    @property
    def percentages(self) -> list[str]:
        return self.curves.percentages

    def _close_steps(self, through: int, steps: int, workers: Sequence[str]) -> None:
        self._closed, speed = through, 0.0
        for step in sorted(step for step in self._open_steps if step <= through):
            loss, samples = self._open_steps.pop(step)
            if self._shown and samples:
                self._display(self._shown, step, loss / samples, workers)
            self._mean.add(loss, samples)
            stretch, before = max(1, steps // 1000), self.train[-1]["step"] if self.train else 0
            due = step // stretch > before // stretch or step == steps
            if self._mean.weight and (due or time.monotonic() - self._point_at > POINT_SECONDS):
                speed = speed or self._speed(workers)
                self._add_mean(speed, self._clocks_if_due(is_last=step == steps), step)

    def _add_mean(self, speed: float, clocks: Record, step: int) -> None:
        point = {"step": step, "time": round(time.time(), 3), **self._mean.values()}
        self._add(point | {"samples_per_second": speed} | clocks)
        self._mean, self._point_at = LossMean(), time.monotonic()

    def _clocks_if_due(self, *, is_last: bool) -> Record:
        """Only a point now and then has the workers' clocks, which change slowly and take much room."""
        if (now := time.monotonic()) - self._clocks_at < POINT_SECONDS and not is_last:
            return {}
        self._clocks_at = now
        return {CLOCKS: self.pacing.clocks(now)}

    def _speed(self, workers: Sequence[str]) -> float:
        return round(sum(self.pacing.pace(own, time.monotonic()).samples_per_second for own in workers), 3)

    def _display(self, shown: Cadence, version: int, loss: float, workers: Sequence[str]) -> None:
        """Writes the event of `train.display`, which numbers steps from 0.

        It goes only to the file, since such events would crowd out the others on the dashboard.
        """
        step, before = version - 1, self._losses[-1][0] - 1 if self._losses else version - 2
        self._losses.append((version, loss))
        if shown.falls(before, step):
            mean = sum(own for _, own in self._losses) / len(self._losses)
            pace = self.pacing.pace(workers[0], time.monotonic())
            event = {"time": round(time.time(), 3), "kind": "display", "text": f"step {step}: loss {mean:g}"}
            facts = {"step": step, "loss": mean, "last_loss": loss, "step_seconds": pace.compute + pace.wait}
            append_line(self._folder.events, event | facts)

    def _add(self, point: Record) -> None:
        point = json_safe(point)
        append_line(self._folder.metrics, point)
        self.fresh.append(point)
        self.curves.add(point)
