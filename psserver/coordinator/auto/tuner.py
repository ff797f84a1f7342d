"""When a job under `sync.mode: auto` takes another setting."""

from collections.abc import Sequence
from typing import NamedTuple

from pscluster.common.model.tensors import ENDLESS, Floats, Model, Sync
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator.auto.costs import Costs, Link, duration
from pscluster.psserver.coordinator.auto.evidence import Evidence, Span, probed_link
from pscluster.psserver.coordinator.auto.ladder import (
    COMPUTING,
    EXACT,
    LADDER,
    Choice,
    Rung,
    Situation,
    choose,
    in_words,
    rung_of,
)
from pscluster.psserver.coordinator.auto.probes import Probes
from pscluster.psserver.coordinator.events import Effect, Note
from pscluster.psserver.coordinator.membership import Quorum

REVIEW_SECONDS = 0.5
DOWN_MARGIN, PERIOD_MARGIN, UP_MARGIN = 1.1, 1.25, 1.5
"""A less exact setting must be needed even on a link that is so much faster. A shorter period, and a more
exact rung, must hold even on one that is so much slower."""
PROBE_ERROR = 1.2
"""A probe is one sample, so a longer period must be needed even if it has erred by this factor."""
HOLD_SECONDS, HOLD_COSTS, SETTLED_STEPS = 3.0, 5, 8
"""The job becomes more exact only after so long, so many times what the change costs, and so many steps."""
REGRET_SECONDS = 600.0
"""If that has to be taken back within this time, the next attempt waits four times as long."""
SHIFT, SHIFT_SECONDS = 2.0, 0.01
"""Exchanges that have become so much longer or shorter, in both measures, call for a probe at once."""
TRIAL_STEPS = 4
"""A codec in sync mode is judged after so many steps."""
GUESSED_LENGTH = 1000


class _Before(NamedTuple):
    """How things stood when a codec was taken in sync mode."""

    sync: Sync
    step: float
    rate: float
    at: float


def _length(steps: int, done: int) -> int:
    """A script that has not said how long it trains is taken to be half-way, at most."""
    return max(2 * done, GUESSED_LENGTH) if steps == ENDLESS else steps


def _rank(sync: Sync) -> tuple[int, int]:
    return rung_of(sync), sync.stride


def _obstacle(model: Model, found: Quorum) -> str:
    """Returns in words why this job's exchange cannot overlap its steps, or nothing if it can."""
    if model.tables:
        return "it has embedding tables"
    return next((own.ready.lockstep for own in found.workers if own.ready and own.ready.lockstep), "")


class Tuner:
    """Owns the measurements of the link, and the choice that follows from them. The `Proposer` calls it.

    Exchanges that take long show the link's rate by themselves. Short ones do not, so then a probe decides.
    Every job is measured, so that the status can say what `auto` would gain; only `auto` probes and changes.
    """

    def __init__(self) -> None:
        self.probes = Probes()
        self._evidence: Evidence | None = None
        self._steps = 0
        """The job's length. It never falls, so that the rung in use stays open."""
        self.link: Link | None = None
        """The link as `auto` has last judged it."""
        self._untold: Choice | None = None
        """A choice whose view has yet to become active."""
        self._is_guess = False
        """Whether the present setting was chosen before any step was timed, by the first probe."""
        self._probed_span: float | None = None
        """How long exchanges took when the link was last judged."""
        self._files_at_probe = 0
        self._reviewed_at = self._changed_at = float("-inf")
        self._raised_at: float | None = None
        """When the job last became more exact, unless that has been taken back."""
        self._patience = 1
        self._before_codec: _Before | None = None
        self._useless: dict[str, _Before] = {}
        """The codecs that made steps no shorter. They get another try later, or on a much slower link."""
        self._obstacle = ""

    # Before the first view.

    def probe_first(self, found: Quorum, now: float) -> list[Effect]:
        """Begins the probe that the first view waits for. A job on one host has none."""
        if self.probes.has_begun:
            return []
        workers, servers = ([own.member for own in side] for side in (found.workers, found.servers))
        return [*self.probes.begin(workers, servers, now)]

    def first(self, draft: View, found: Quorum, model: Model) -> Sync:
        """Returns the setting for the first view, which will have the members of `draft`."""
        costs, self._obstacle = Costs(draft, model), _obstacle(model, found)
        self.link = link = probed_link(costs, "none", self.probes.take(float("inf")))
        if link is None:
            why = "the link could not be measured" if costs.far else "no gradient crosses a network"
            self._untold = Choice(EXACT, why)
        else:
            self._steps = _length(model.steps, 0)
            self._untold = self._choose(Situation(costs, link, None, self._steps))
            self._is_guess = True
        return self._untold.sync

    # Measuring.

    def enter(self, view: View, model: Model, step: int, now: float) -> list[Effect]:
        """Starts the measurements of a view that has become active. Returns the note on a new choice."""
        self.probes.cancel()
        self._evidence, self._probed_span = Evidence(view, Costs(view, model), now), None
        self._steps = max(self._steps, _length(view.last_step(model), step))
        choice, self._untold = self._untold, None
        if choice is None or choice.sync != view.sync:
            return []
        self._changed_at, sync = now, view.sync
        overlaps = MODES[sync.mode].overlaps
        facts = {"step": step, "mode": "local" if overlaps else sync.mode, "overlap": overlaps}
        facts |= {"codec": sync.codec, "period": sync.stride, "reason": choice.reason}
        return [Note("choice", f"from step {step}, auto takes {in_words(sync)}: {choice.reason}", facts)]

    def hear(self, worker: str, beat: m.Beat, now: float) -> None:
        if self._evidence and self._evidence.costs.far:
            self._evidence.steps(worker, beat.records)
            for transfer in beat.transfers:
                self._evidence.transfer(worker, transfer, now)

    def files_moved(self, message: m.Message, arrays: Sequence[Floats]) -> None:
        """Notes that a part of a checkpoint, or of a joiner's state, has taken the link from the steps."""
        if self._evidence:
            self._evidence.file_bytes += sum(array.nbytes for array in arrays)
            self._evidence.file_bytes += len(message.data) if isinstance(message, m.Block) else 0

    @property
    def round_steps(self) -> int | None:
        return self._evidence.round_steps if self._evidence else None

    def advice(self) -> tuple[str, float] | None:
        """Returns what `auto` would take in place of sync mode, and how many times as fast that is."""
        evidence = self._evidence
        if not (evidence and MODES[evidence.view.sync.mode].is_lockstep and (span := evidence.span())):
            return None
        compute = evidence.compute()
        choice = self._choose(Situation(evidence.costs, evidence.link(span.typical), compute, self._steps))
        return in_words(choice.sync), (choice.computing or 0) * (compute + evidence.wait()) / compute

    # Deciding.

    def review(self, found: Quorum, model: Model, step: int, now: float) -> tuple[Sync | None, list[Effect]]:
        """Returns another setting if one is due, and the orders for a probe if one is needed."""
        evidence, self._obstacle = self._evidence, _obstacle(model, found)
        if not (evidence and model.sync.auto) or now - self._reviewed_at < REVIEW_SECONDS:
            return None, []
        self._reviewed_at, sync = now, evidence.view.sync
        if not evidence.costs.far:
            return self._take(sync, Choice(EXACT, "no gradient crosses a network any longer"), now), []
        self._steps = max(self._steps, _length(evidence.view.last_step(model), step))
        if (span := evidence.span()) is None:
            return None, []
        if self._before_codec:
            choice = self._judge_codec(evidence, self._before_codec)
            return self._take(sync, choice, now) if choice else None, []
        if evidence.tells_rate(span.short):
            self._probed_span = span.typical
            fast, usual, slow = map(evidence.link, span)
        elif link := self._probed(evidence, span, now):
            fast, usual, slow = link.slowed(1 / PROBE_ERROR) if evidence.view.overlaps else link, link, link
        else:
            return None, self._probe(evidence, span, now)
        self.link = usual
        self._useless = {
            codec: then
            for codec, then in self._useless.items()
            if usual.rate > then.rate / SHIFT and now - then.at < REGRET_SECONDS
        }
        situation = Situation(evidence.costs, usual, evidence.compute(), self._steps)
        if MODES[sync.mode].overlaps and self._obstacle:
            return self._take(sync, self._choose(situation), now), []
        choice = self._less_exact(evidence, span, situation, fast)
        if choice is None and evidence.timed_steps >= SETTLED_STEPS:
            choice = self._more_exact(sync, situation, slow, self._steps - step, now)
            self._is_guess = False
        return self._take(sync, choice, now) if choice else None, []

    def _choose(self, situation: Situation, most_exact: int = 0) -> Choice:
        def is_open(rung: Rung) -> bool:
            return not self._obstacle if MODES[rung.mode].overlaps else rung.codec not in self._useless

        choice = choose(situation._replace(ladder=tuple(filter(is_open, LADDER[most_exact:]))))
        if self._obstacle and (choice.computing or 1) < COMPUTING:
            return choice._replace(reason=f"{choice.reason}; it cannot overlap, since {self._obstacle}")
        return choice

    def _probed(self, evidence: Evidence, span: Span, now: float) -> Link | None:
        """Returns what a probe has just found, unless files crossed the link meanwhile."""
        results = self.probes.take(now)
        if self._probed_span is None or results:
            self._probed_span = span.typical
        if self._is_guess:
            return self.link
        filler = sum(result.filler for result in results.values())
        if evidence.file_bytes - self._files_at_probe > filler / 10:
            return None
        return probed_link(evidence.costs, evidence.view.sync.codec, results)

    def _probe(self, evidence: Evidence, span: Span, now: float) -> list[Effect]:
        view = evidence.view
        could_rise = view.sync != EXACT and evidence.timed_steps >= SETTLED_STEPS and self._has_held(0, now)
        if not (could_rise or self._is_held_up(evidence, span)):
            return []
        low, high = sorted((span.typical, self._probed_span or 0.0))
        if not self.probes.is_due(now, urgent=high > max(SHIFT * low, low + SHIFT_SECONDS)):
            return []
        self._files_at_probe = evidence.file_bytes
        return [*self.probes.begin([seat.member for seat in view.workers], evidence.costs.servers, now)]

    @staticmethod
    def _is_held_up(evidence: Evidence, span: Span) -> bool:
        """Returns whether the present setting is seen to fail. Backward may hide more than was foreseen."""
        sync, compute = evidence.view.sync, evidence.compute()
        if MODES[sync.mode].overlaps:
            return span.short > sync.stride * compute
        return compute < COMPUTING * (compute + evidence.wait())

    def _less_exact(self, evidence: Evidence, span: Span, situation: Situation, fast: Link) -> Choice | None:
        sync = evidence.view.sync
        at_best = self._choose(situation._replace(link=fast.slowed(1 / DOWN_MARGIN)))
        if not self._is_held_up(evidence, span) or _rank(at_best.sync) <= _rank(sync):
            return None
        choice = self._choose(situation)
        if _rank(choice.sync) <= _rank(sync):
            return None
        self._before_codec = None
        if not MODES[choice.sync.mode].overlaps:
            self._before_codec = _Before(
                sync, evidence.compute() + evidence.wait(), situation.link.rate, self._reviewed_at
            )
        return choice

    def _more_exact(
        self, sync: Sync, situation: Situation, slow: Link, left: int, now: float
    ) -> Choice | None:
        """Another rung may make every worker fetch the model; another period voids only one round."""
        rung = rung_of(self._choose(situation._replace(link=slow.slowed(UP_MARGIN))).sync)
        if rung < rung_of(sync):
            cost = situation.costs.exchange("none", situation.link)
        else:
            rung, cost = min(rung_of(sync), len(LADDER) - 1), situation.costs.exchange(sync.codec, slow)
            at_worst = self._choose(situation._replace(link=slow.slowed(PERIOD_MARGIN)), rung)
            if _rank(at_worst.sync) >= _rank(sync):
                return None
        choice = self._choose(situation, rung)
        is_worth = left * (situation.compute or 0) > HOLD_COSTS * cost
        if _rank(choice.sync) < _rank(sync) and is_worth and (self._is_guess or self._has_held(cost, now)):
            self._raised_at = None if self._is_guess else now
            return choice
        return None

    def _has_held(self, cost: float, now: float) -> bool:
        return now - self._changed_at >= self._patience * max(HOLD_SECONDS, HOLD_COSTS * cost)

    def _judge_codec(self, evidence: Evidence, before: _Before) -> Choice | None:
        """Gives up a codec that has made steps no shorter, as happens where the cores limit the exchange."""
        codec = evidence.view.sync.codec
        if evidence.timed_steps < TRIAL_STEPS:
            return None
        self._before_codec = None
        if (seconds := evidence.compute() + evidence.wait()) < before.step:
            return None
        self._useless[codec] = before
        return Choice(
            before.sync, f"a step took {duration(seconds)} with {codec}, and {duration(before.step)} before"
        )

    def _take(self, present: Sync, choice: Choice, now: float) -> Sync | None:
        if choice.sync == present:
            return None
        if _rank(choice.sync) > _rank(present) and self._raised_at is not None:
            self._patience = 4 * self._patience if now - self._raised_at < REGRET_SECONDS else 1
            self._raised_at = None
        self._untold, self._is_guess = choice, False
        self.probes.hurry()
        return choice.sync
