"""The job's speed: each member's pace, who has waited for whom, and how long the rest will take."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Sequence

from pscluster.common.protocol.messages import Beat, StepRecord, Use
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import View
from pscluster.psserver.monitor.pace import SPEED_SECONDS, Pace, ServerPace, WorkerPace

MAX_OPEN_STEPS = 10_000
SILENT_SECONDS = 1.0
"""A worker that was blocked at its last beat is taken to have stayed so for at most this long."""
FORECAST_SECONDS, SHORTEST_FORECAST = 60.0, 0.5
LATE, STALLED = (1.0, 2.0), (SPEED_SECONDS, 3.0)
"""A step is late, or has stalled, after so many seconds plus so many times what it usually takes."""


class Forecast:
    """Measures by the clock how fast the job's steps have gone in the last minute, with all their pauses."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()

    def note(self, step: int, now: float) -> None:
        marks = self._marks
        if marks and step < marks[-1][1]:
            marks.clear()
        if not marks or step > marks[-1][1]:
            marks.append((now, step))
        while len(marks) > 3 and marks[-1][0] - marks[1][0] > FORECAST_SECONDS:
            marks.popleft()

    def seconds_for(self, steps: int, now: float) -> float | None:
        """Returns None until that can be told, and in a stall. It grows while a step is overdue."""
        marks = list(self._marks)[1:]  # What follows the first mark is often a slow start.
        if len(marks) < 2 or marks[-1][0] - marks[0][0] < SHORTEST_FORECAST:
            return None
        (began, first), (ended, last) = marks[0], marks[-1]
        longest = max(later[0] - earlier[0] for earlier, later in itertools.pairwise(marks))
        silence, usual = now - ended, (ended - began) / (last - first)
        if silence > STALLED[0] + STALLED[1] * longest:
            return None
        step_seconds = usual + max(0.0, silence - longest) / (last - first)
        return max(0.0, steps * step_seconds - min(silence, usual))


class _Account:
    """One worker's blocked time, as far as it has been told apart."""

    def __init__(self, now: float) -> None:
        self.pace = WorkerPace(now)
        self.settled = self.waiting = self.settled_steps = 0.0
        """The blocked seconds that have been judged, those of them spent on others, and the steps then."""

    def unsettled(self, now: float) -> float:
        spent = self.pace.spent
        since = min(now - self.pace.heard_at, SILENT_SECONDS) if spent.now is Use.BLOCKED else 0.0
        return max(0.0, spent.seconds[Use.BLOCKED] + since - self.settled)

    def settle(self, seconds: float, waiting: float) -> None:
        self.settled, self.waiting = self.settled + seconds, self.waiting + waiting
        self.settled_steps = self.pace.sums.steps


class Pacing:
    """Owns the members' paces. The coordinator's thread feeds it and reads it.

    A worker knows only that it is blocked. The one that is blocked shortest has waited for nobody, so that
    time is the exchange, and whatever the others have beyond it is waiting. So is all time between two views.
    """

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._servers: dict[str, ServerPace] = defaultdict(ServerPace)
        self._view: View | None = None
        """The view in which steps are being taken, if any."""
        self._layout: object = None
        self._open: dict[int, dict[str, StepRecord]] = {}
        self._settled_at = 0.0
        self.forecast = Forecast()
        self._samples, self._first_step_at, self._last_step_at = 0, math.inf, 0.0
        """These include the steps of workers that have gone."""

    @property
    def whole_speed(self) -> float:
        """The samples per second of all steps so far, by the clock."""
        return self._samples / max(self._last_step_at - self._first_step_at, 1e-9)

    def follow(self, view: View | None, now: float) -> None:
        """Takes the active view, or None while there is none."""
        if view is self._view:
            return
        self._settle_all(now)
        self._view, self._open = view, {}
        if view and (layout := (view.sync, [seat.share for seat in view.workers])) != self._layout:
            self._layout, self.forecast = layout, Forecast()
            for account in self._accounts.values():
                account.pace.start_anew()

    def hear(self, member: str, beat: Beat, now: float) -> None:
        if beat.spent is None:
            step_seconds = max((own.pace.pace().step for own in self._accounts.values()), default=0.0)
            return self._servers[member].hear(beat, now, step_seconds, has_begun=self._layout is not None)
        account = self._accounts.get(member) or self._accounts.setdefault(member, _Account(now))
        account.pace.hear(beat, beat.spent, now)
        if beat.records:
            self._samples, self._last_step_at = self._samples + sum(own.samples for own in beat.records), now
            self._first_step_at = min(self._first_step_at, now - account.pace.sums.seconds)
        mode = self._view and MODES[self._view.sync.mode]
        if self._view and mode and not (mode.overlaps or mode.hands_out_batches):
            self._match(self._view, member, beat.records)
        elif now - self._settled_at > SPEED_SECONDS:  # These workers are not blocked in the same steps.
            self._settle_all(now)
        account.pace.mark(
            account.waiting + self._unsettled_waiting(member, now), ends_step=bool(beat.records)
        )

    def forget(self, keep: Collection[str]) -> None:
        for members in (self._accounts, self._servers):
            for member in [member for member in members if member not in keep]:
                del members[member]

    def pace(self, member: str, now: float, *, whole: bool = False) -> Pace:
        """Returns a member's recent pace, which is zero in a stall; or its pace over the `whole` run."""
        if account := self._accounts.get(member):
            return Pace() if not whole and self._is(STALLED, account, now) else account.pace.pace(whole=whole)
        return self._servers[member].pace(whole=whole) if member in self._servers else Pace()

    def clock(self, worker: str, now: float, *, whole: bool = False) -> dict[str, float] | None:
        account = self._accounts.get(worker)
        return account.pace.clock(whole=whole, overdue=self._is(LATE, account, now)) if account else None

    def clocks(self, now: float) -> dict[str, dict[str, float]]:
        """Returns the recent clock of each worker that takes steps, by its name."""
        members = [seat.member for seat in self._view.workers] if self._view else []
        clocks = {member.name: self.clock(member.id, now) or {} for member in members}
        return {name: {part: round(size, 3) for part, size in own.items()} for name, own in clocks.items()}

    def is_on_time(self, now: float) -> bool:
        """Whether any worker's present step has taken no longer than its steps usually do."""
        accounts = self._seated().values()
        return any(own.pace.has_stepped and not self._is(LATE, own, now) for own in accounts)

    def _is(self, overdue: tuple[float, float], account: _Account, now: float) -> bool:
        return account.pace.is_overdue(now, self._view.sync.period if self._view else 1, *overdue)

    def _seated(self) -> dict[str, _Account]:
        ids = [seat.member.id for seat in self._view.workers] if self._view else []
        return {worker: self._accounts[worker] for worker in ids if worker in self._accounts}

    def _match(self, view: View, worker: str, records: Sequence[StepRecord]) -> None:
        """Judges each step that all workers have reported, since the slowest may be another in each."""
        for record in records:
            if record.view != view.number or not view.seat(worker):
                continue
            reports = self._open.setdefault(record.step, {})
            reports[worker] = record
            if len(reports) == len(view.workers):
                del self._open[record.step]
                accounts = [(self._accounts[name], own.blocked) for name, own in reports.items()]
                blocked = [max(0.0, total - account.settled) for account, total in accounts]
                exchange = min(blocked)
                for (account, _), seconds in zip(accounts, blocked, strict=True):
                    account.settle(seconds, seconds - exchange)
            elif len(self._open) > MAX_OPEN_STEPS:
                self._open.clear()

    def _unsettled_waiting(self, worker: str, now: float) -> float:
        """Returns how much of the worker's latest blocked time it has spent on others."""
        view, own, seated = self._view, self._accounts[worker], self._seated()
        if view is None or worker not in seated:
            return own.unsettled(now)
        if not MODES[view.sync.mode].hands_out_batches:
            return own.unsettled(now) - min(other.unsettled(now) for other in seated.values())
        if view.sync.staleness is None:  # Then only the workers of one group wait for each other.
            group = {seat.member.id for seat in view.group(worker)}
            seated = {name: other for name, other in seated.items() if name in group}
        steps = {name: max(1, other.pace.sums.steps - other.settled_steps) for name, other in seated.items()}
        exchange = min(other.unsettled(now) / steps[name] for name, other in seated.items())
        return max(0.0, own.unsettled(now) - exchange * steps[worker])

    def _settle_all(self, now: float) -> None:
        self._settled_at = now
        waiting = {worker: self._unsettled_waiting(worker, now) for worker in self._accounts}
        for worker, account in self._accounts.items():
            account.settle(account.unsettled(now), waiting[worker])
