"""Shares of the batch that follow the workers' measured speed."""

import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pscluster.common.protocol.messages import StepRecord
from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator.cpu_trial import CpuTrial
from pscluster.psserver.coordinator.roster import RosterEntry

WINDOW_STEPS, WINDOW_SECONDS = 5, 0.5
STARK_STEPS, STARK_SECONDS, STARK_RATIO = 2, 5.0, 2.0
"""So few steps fill a window if they take so long, and one worker always takes so many times another's time.
Otherwise a job whose steps take seconds would stay uneven for minutes."""
CLEAR_RATIO, CLEAR_SECONDS = 1.5, 0.002
"""`auto` keeps equal shares unless the slowest takes so much longer than the fastest, in both measures."""
WORTHWHILE = 0.05
"""The least part of a step that new shares, or one more slow worker, must save."""
SURE, EVIDENCE_STEPS = 4.0, 500
"""A gain must exceed `WORTHWHILE` by `SURE` standard errors, over the latest `EVIDENCE_STEPS` at most."""
MUCH_SLOWER = 3.0
RETRY_SECONDS = 300.0
"""How long a worker that got no share is believed to be slow."""


class Cost(NamedTuple):
    """A worker's time for a step, in seconds, as a function of its samples."""

    fixed: float
    per_sample: float

    def of(self, samples: int) -> float:
        return self.fixed + self.per_sample * samples if samples else 0.0


def apportion(weights: Sequence[float], total: int) -> list[int]:
    """Returns whole numbers in proportion to `weights` that add up to `total`. Earlier ones win ties."""
    exact = [total * weight / sum(weights) for weight in weights]
    parts = [int(value) for value in exact]
    for index in sorted(range(len(parts)), key=lambda i: parts[i] - exact[i])[: total - sum(parts)]:
        parts[index] += 1
    return parts


def quickest(costs: Mapping[str, Cost], batch: int) -> dict[str, int]:
    """Returns the shares with which the last worker finishes soonest."""
    low, high = 0.0, min(cost.of(batch) for cost in costs.values())

    def within(seconds: float) -> dict[str, int]:
        return {name: max(0, int((seconds - c.fixed) / c.per_sample)) for name, c in costs.items()}

    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(within(middle).values()) <= batch else (low, middle)
    shares = within(low)
    queue = [(costs[name].of(share + 1), name) for name, share in shares.items()]
    heapq.heapify(queue)
    for _ in range(batch - sum(shares.values())):
        name = queue[0][1]
        shares[name] += 1
        heapq.heapreplace(queue, (costs[name].of(shares[name] + 1), name))
    return shares


def _finish(costs: Mapping[str, Cost], shares: Mapping[str, int]) -> float:
    return max(costs[name].of(share) for name, share in shares.items())


def _trial_cost(entry: RosterEntry) -> Cost | None:
    if not entry.ready or len(entry.ready.timings) < 2:
        return None
    (few, short), (many, long) = min(entry.ready.timings), max(entry.ready.timings)
    per_sample = max((long - short) / max(many - few, 1), 0.01 * long / max(many, 1), 1e-9)
    return Cost(max(0.0, long - per_sample * many), per_sample)


class _Measured(NamedTuple):
    cost: Cost
    error: float
    """The standard error of the worker's time for its share."""


def _measure(entry: RosterEntry, records: Sequence[StepRecord], rivals: bool) -> _Measured:
    samples = statistics.median_high(record.samples for record in records)
    times = sorted(r.compute - (r.queued if rivals else 0) for r in records if r.samples == samples)
    # One hiccup is left out; a worker that stops now and then is slower for it.
    times = times[:-1] or times
    seconds = max(statistics.fmean(times), 1e-6)
    error = math.sqrt(sum((time - seconds) ** 2 for time in times)) / len(times)
    trial = _trial_cost(entry)
    fixed = seconds * trial.fixed / trial.of(samples) if trial else 0.0
    return _Measured(Cost(fixed, (seconds - fixed) / samples), error)


def _for_one_step(record: StepRecord, period: int) -> StepRecord:
    samples = max(1, round(record.samples / period))
    part = samples / record.samples
    compute, queued = record.compute * part, record.queued * part
    return replace(record, samples=samples, compute=compute, queued=queued, wait=record.wait / period)


def _is_full(window: Sequence[Sequence[StepRecord]]) -> bool:
    """Returns whether each worker has reported enough steps to be judged by."""
    steps = min(map(len, window), default=WINDOW_STEPS)
    if not STARK_STEPS <= steps < WINDOW_STEPS:
        return steps >= WINDOW_STEPS
    slowest = max(min(record.compute for record in records) for records in window)
    fastest = min(max(record.compute for record in records) for records in window)
    return steps * slowest >= STARK_SECONDS and slowest >= STARK_RATIO * fastest


def _typical_step(steps: Mapping[str, Sequence[StepRecord]]) -> float:
    return statistics.median(record.compute + record.wait for records in steps.values() for record in records)


class _Verdict(NamedTuple):
    known: dict[str, Cost]
    worthwhile: bool
    sure: bool
    """Whether the gain is more than noise could account for."""


class Balancer:
    """Owns the workers' measured speeds, from which the `Proposer` gets their shares.

    It keeps equal shares until it is `engaged`, and then changes them only for a gain that has lasted.
    """

    def __init__(self, mode: str, engaged: bool = False) -> None:
        self._mode = mode
        self.engaged = mode == "on" or (engaged and mode == "auto")
        self._adopted: dict[str, Cost] = {}
        self._measured_at: dict[str, float] = {}
        self._window: dict[str, list[StepRecord]] = defaultdict(list)
        self._evidence: dict[str, list[StepRecord]] = {}
        """The steps of the latest windows that all showed a gain."""
        self._window_began = 0.0
        self._streak = 0
        self._changes: list[float] = []
        self._trial = CpuTrial()

    def shares(self, workers: Sequence[RosterEntry], batch: int) -> dict[str, int]:
        ids = [entry.member.id for entry in workers]
        if self._mode == "auto" and len({entry.member.device == "cpu" for entry in workers}) > 1:
            self.engaged = True
        costs = self._costs(self._trial.eligible(workers), self._adopted) if self.engaged else None
        if costs:
            return dict.fromkeys(ids, 0) | self._choose(costs, batch)
        return dict(zip(ids, apportion([1] * len(ids), batch), strict=True))

    def observe(self, worker: str, records: Sequence[StepRecord], view: int, period: int = 1) -> None:
        """Takes a worker's times. Those of a whole `period` are scaled down to one step."""
        if self._mode != "off":
            own = [record for record in records if record.view == view and record.samples]
            self._window[worker] += [_for_one_step(record, period) for record in own] if period > 1 else own

    def restart(self, now: float) -> None:
        """Forgets the times of the last view, whose shares may have been others."""
        self._window.clear()
        self._window_began, self._evidence, self._streak = now, {}, 0

    def review(self, view: View, workers: Sequence[RosterEntry], batch: int, now: float) -> bool:
        """Looks at the steps since the last review. Returns whether `shares` now has a better answer."""
        seated = [seat.member.id for seat in view.workers]
        if self._mode == "off" or now - self._window_began < WINDOW_SECONDS:
            return False
        if not _is_full([self._window[worker] for worker in seated]):
            return False
        window, self._window, self._window_began = self._window, defaultdict(list), now
        self._measured_at = {w: at for w, at in self._measured_at.items() if now - at < RETRY_SECONDS}
        self._measured_at.update(dict.fromkeys(seated, now))
        if self._trial.window(view, _typical_step(window), now):
            return True
        workers = self._trial.eligible(workers)
        if not self._judge(view, workers, batch, window).worthwhile:
            self._evidence, self._streak = {}, 0
            return False
        self._evidence = {w: [*self._evidence.get(w, ()), *window[w]][-EVIDENCE_STEPS:] for w in seated}
        self._streak += 1
        # Each recent change makes the next one wait longer.
        self._changes = [at for at in self._changes if now - at < 120]
        if self._streak < (2 if self.engaged else 3) * 2 ** max(0, len(self._changes) - 1):
            return False
        # Noise shows a gain in many a window, but each time for another worker. Together they show none.
        verdict = self._judge(view, workers, batch, self._evidence)
        if not verdict.worthwhile or not verdict.sure:
            return False
        self.engaged, self._adopted, self._evidence, self._streak = True, verdict.known, {}, 0
        self._changes.append(now)
        return True

    def _judge(
        self,
        view: View,
        workers: Sequence[RosterEntry],
        batch: int,
        steps: Mapping[str, Sequence[StepRecord]],
    ) -> _Verdict:
        seated = {seat.member.id: seat.share for seat in view.workers}
        # Workers on one host wait for each other's cores. That is no difference in speed.
        rivals = self._mode == "auto" and len({seat.member.host for seat in view.workers}) == 1
        measured = {
            e.member.id: _measure(e, steps[e.member.id], rivals) for e in workers if e.member.id in seated
        }
        known = {worker: cost for worker, cost in self._adopted.items() if worker in self._measured_at}
        known |= {worker: found.cost for worker, found in measured.items()}
        costs = self._costs(workers, known)
        if not costs or measured.keys() != seated.keys():
            return _Verdict(known, False, False)
        times = {worker: costs[worker].of(share) for worker, share in seated.items()}
        slowest, shortest = max(times, key=times.__getitem__), min(times.values())
        clear = times[slowest] >= max(CLEAR_RATIO * shortest, shortest + CLEAR_SECONDS)
        better = self._choose(costs, batch)
        dropped = any(not better[worker] for worker in seated)
        margin = times[slowest] - _finish(costs, better) - WORTHWHILE * _typical_step(steps)
        worthwhile = (self.engaged or clear) and (dropped or margin > 0)
        return _Verdict(known, worthwhile, dropped or margin > SURE * measured[slowest].error)

    @staticmethod
    def _costs(workers: Sequence[RosterEntry], known: Mapping[str, Cost]) -> dict[str, Cost] | None:
        """Returns each worker's cost: measured, or else from trial passes, or else a middling worker's."""
        found = {entry.member.id: known.get(entry.member.id) or _trial_cost(entry) for entry in workers}
        some = sorted(filter(None, found.values()), key=lambda cost: cost.per_sample)
        return {worker: cost or some[len(some) // 2] for worker, cost in found.items()} if some else None

    @staticmethod
    def _choose(costs: Mapping[str, Cost], batch: int) -> dict[str, int]:
        """Leaves out slow workers that would save next to nothing: each adds a push and a risk of delay."""
        helpers = dict(sorted(costs.items(), key=lambda item: item[1].of(batch)))
        fastest = next(iter(helpers.values())).of(batch)
        shares = quickest(helpers, batch)
        limit = (1 + WORTHWHILE) * _finish(helpers, shares)
        while helpers.popitem()[1].of(batch) > MUCH_SLOWER * fastest:
            fewer = quickest(helpers, batch)
            if _finish(helpers, fewer) > limit:
                break
            shares = fewer
        return {worker: shares.get(worker, 0) for worker in costs}
