"""Fake trainers around a real `Rounds`. In a view whose steps do not overlap, they are the usual ones."""

import contextlib
import functools
from collections import deque
from unittest.mock import patch

import numpy as np

from pscluster.common.model.tensors import ENDLESS
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.common.protocol.view import cut
from pscluster.common.spec.sync import Outer
from pscluster.psserver.coordinator import views
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.heartbeat import BeatNow
from pscluster.worker.runtime.rounds import rounds
from pscluster.worker.runtime.rounds.schedule import patience
from tests.simulation.oracle import BATCH, RATE, Violation
from tests.simulation.round_oracle import Ledger
from tests.simulation.script import ScriptTrainer
from tests.simulation.trainer import Trainer


@contextlib.contextmanager
def short_spans():
    """The simulated jobs are short, and must still have workers that lag, and views that can wait."""
    with patch.object(rounds, "LAG_STEPS", 3), patch.object(views, "SETTLE_SECONDS", 0.1):
        yield


class Job:
    def __init__(self, background, work):
        self._background, self.work = background, work

    def done(self):
        return self not in self._background.jobs

    def result(self):
        self._background.run_through(self)


class Background:
    """Stands in for the rounds' thread. A job runs a little later, or as soon as somebody waits for it."""

    def __init__(self, process, before_job):
        self._process, self._before_job = process, before_job
        self._seconds = process.rng.choice((0.0, 0.005, 0.1))
        self.jobs = deque()

    def submit(self, function, *arguments):
        self.jobs.append(job := Job(self, functools.partial(function, *arguments)))
        self._process.after(self._process.rng.random() * self._seconds, self.run_through, job)
        return job

    def run_through(self, job):
        while job in self.jobs:
            self._before_job()
            self.jobs.popleft().work()


class SimulatedReplica:
    """Changes its trainer's weights, and keeps the `Ledger` of its own steps."""

    weights = gradient = None

    def __init__(self, trainer, size):
        self._trainer = trainer
        self.ledger = Ledger(object(), np.zeros(size, np.float32), 0.0, 0)
        self.reads = []
        """Each run that was read, with the ledger of that time."""
        self.steps_alone = 0
        """How many steps it has taken since a round last touched it."""

    def step(self, hyper, absent):
        change, weight = self._trainer.step_taken
        self.steps_alone += 1
        if not np.isfinite(change).all():
            return False
        self._trainer.weights = self._trainer.weights + change
        self.ledger = self.ledger._replace(
            change=self.ledger.change + change, weight=self.ledger.weight + weight
        )
        return True

    def read(self, run, flat):
        own = self._trainer.weights[run]
        flat[run] = np.pad(own, (0, len(flat[run]) - len(own)))
        self.reads.append((run, self.ledger._replace(position=self._trainer.position)))
        self.steps_alone = 0

    def write(self, run, flat):
        weights = self._trainer.weights.copy()
        weights[run] = flat[run][: len(weights[run])]
        self._trainer.weights, self.steps_alone = weights, 0

    def add(self, run, flat):
        own = self._trainer.weights
        self.write(run, flat[: len(own)] + own)

    def coarsen(self, flat):
        """Does nothing, since all values are float32."""


class InRounds:
    """What both kinds of trainer do in a view whose steps overlap."""

    step_taken = _checked = None

    def _overlapping(self):
        momentum = self._world.schedule.outer_momentum
        options = (1 / (1 + momentum), momentum, 1.0, momentum) if momentum else (1.0,)
        self._background = Background(self._process, self._refresh)
        self._slowness = self._rng.choice((1, 1, 6))
        return rounds.Overlapping(
            self._new_replica, lambda *_: Outer("outer", options, None), self._background
        )

    def _new_replica(self):
        """A worker may give up its own steps only if the view does not go on from its last round."""
        own, start = self._turns.rounds, self._turns.own.held
        if own and start.view == own.view.number and start.step >= own.version:
            raise Violation("dropped", f"{self._process.id} gives up its steps since version {own.version}")
        return SimulatedReplica(self, len(self._oracle.initial))

    @property
    def position(self):
        return self._turns.rounds.position

    def _refresh(self):
        if self.memory:
            self.memory.refresh()

    def _post_from_turns(self, event):
        if isinstance(event, e.Computed) and event.reach:
            own, span = self._turns.rounds, self._turns.plan.span(event.chunks[0])
            ledger = next(at for run, at in reversed(own.replica.reads) if run.start <= span.start < run.stop)
            self._oracle.pushed(own.view, event.step, span, self._process.id, ledger)
        super()._post_from_turns(event)

    def _next_turn(self):
        self._refresh()
        super()._next_turn()

    def _map(self, task):
        self._refresh()
        super()._map(task)

    def _start(self, turn):
        if not turn.view.overlaps:
            return super()._start(turn)
        self._oracle.first_steps.setdefault((turn.view.number, self._process.id), turn.step)
        self._world.seen["team"] += len(turn.view.team(self._process.member)) > 1
        self._world.seen["step between views"] += not self._turns.rounds.is_in_view
        self._world.reached(turn.step, on_worker=False)
        return self._run_body(turn)

    def _check_agreed(self):
        """It does not wait for the background, since that would hide races."""
        own = self._turns.rounds
        if self._background.jobs or not own.is_in_view or self._checked == (own.view.number, own.version):
            return
        self._checked = own.view.number, own.version
        if self._world.is_newest(own.view):
            agreed = own.agreed()
            self._check_version(self.weights if agreed is None else agreed[: len(self.weights)])
        self._world.reached(own.version)

    def _check_version(self, weights):
        own = self._turns.rounds
        stamp = self._oracle.stamp(own.view.number, own.version)
        self._oracle.check_agreed(own.view, stamp, self._turns.plan, weights, self._process.id)

    def _check_settled(self, turn):
        own = self._turns.rounds
        if own.version != turn.step:
            raise Violation("result", f"{self._process.id} ends a loop at {turn.step} without its last round")
        if own.is_in_view and self._world.is_newest(own.view):
            self._check_version(self.weights)
            self._world.reached(own.version)

    def _check_patience_has_ended(self):
        own = self._turns.rounds
        if own.position < own.version + patience(own.view.sync, self._model.steps, None):
            raise Violation("idle", f"{self._process.id} waits at step {own.position}, though it need not")
        self._world.seen["patience ended"] += 1

    def _step(self, turn):
        self._check_agreed()
        settings = self._world.schedule.settings
        if self._turns.rounds.replica.steps_alone > max(
            2 * own.stride + patience(own, ENDLESS, 0) for own in settings
        ):
            raise Violation("staleness", f"{self._process.id} has taken too many steps on its own")
        seconds = self._rng.random() * self._world.schedule.step_seconds * self._slowness
        self._after(seconds, self._end_step, turn)

    def _end_step(self, turn):
        samples = cut(turn.view.workers, self._process.id, BATCH)
        change = np.zeros_like(self.weights)
        if samples:
            change -= RATE * self._oracle.gradient(self.weights, turn.step, samples, turn.view.number)
        if turn.step in self._world.schedule.bad_steps and turn.step % BATCH in samples:
            change[0] = np.nan
            self._world.seen["step left out"] += 1
        self.step_taken, self._pushed_in = (change, len(samples)), turn.view.number
        self._turns.finish(turn, len(samples), self._hyper)
        self._next_turn()

    def _evaluated(self, turn):
        self._post(BeatNow())
        self._post(e.Report([Send(COORDINATOR, m.Evaluated(turn.view.number, turn.step, {}))]))


class RoundTrainer(InRounds, Trainer):
    """Is like the layer engine: the servers hold the weights, and it waits only for its next turn."""

    def __init__(self, process):
        super().__init__(process)
        self.weights, self._expected = np.zeros_like(self._oracle.initial), 0

    def _wait(self):
        own = self._turns.rounds
        if own and own.due and not own.is_at_end:
            self._check_patience_has_ended()
        super()._wait()

    def _run_body(self, turn):
        self._world.seen["jumped"] += turn.handover.how == "stepped" and turn.step > self._expected > 0
        self._expected = turn.step + 1
        if turn.step < self._model.steps:
            return self._step(turn)
        self._check_settled(turn)
        self._evaluated(turn)
        return self._next_turn()


class RoundScriptTrainer(InRounds, ScriptTrainer):
    """Is like `ScriptLoop`: it tends the rounds before each step, and settles at the end of each loop."""

    _waiting = last_own = None
    _was_local = _has_ended = False

    @property
    def weights(self):
        return self._state.values[0]

    @weights.setter
    def weights(self, weights):
        self._state = self._state.with_weights(weights)

    def snapshot(self, *, with_state, agreed=None):
        self._oracle.lent.add(self._state.values.tobytes())
        return super().snapshot(with_state=with_state, agreed=agreed)

    def _post_from_turns(self, event):
        if isinstance(event, e.Report) and getattr(event.sends[0].message, "is_apart", False):
            self.last_own = self._state
        super()._post_from_turns(event)

    def _stepped(self, turn):
        if not self._was_local:
            return super()._stepped(turn)
        return self._state._replace(batches=(*self._state.batches, len(self._state.batches)))

    def _start(self, turn):
        if not turn.view.overlaps:
            self._has_ended = False
        super()._start(turn)
        self._was_local = turn.view.overlaps

    def _run_body(self, turn):
        self._take_over(turn)
        if self._state.batches != tuple(range(turn.step)):
            raise Violation("weights", f"the script's state has {self._state.batches} at step {turn.step}")
        steps = self._oracle.model.steps
        self._has_ended &= turn.step == steps and turn.handover.how != "fetched"
        if self._has_ended:
            return self._conclude(turn)
        if turn.step in (steps, self._schedule.planned_steps or steps):
            return self._tend("settle", functools.partial(self._leave_loop, turn))
        return self._go_into_step(turn)

    def _leave_loop(self, turn):
        self._check_settled(turn)
        is_last = turn.step == self._oracle.model.steps
        self._tend("leave", functools.partial(self._conclude if is_last else self._go_into_step, turn))

    def _go_into_step(self, turn):
        if self._asks_for_view(turn):
            return self._next_turn()
        return self._tend("step", functools.partial(self._step, turn))

    def _conclude(self, turn):
        self._has_ended = True
        self._check_settled(turn)
        self._turns.own.lend()
        if not self._asks_for_view(turn):
            self._evaluated(turn)
        self._next_turn()

    def _tend(self, aim, go_on):
        self._refresh()
        while (goes_on := self._turns.tend(aim, has_news=bool(self._tasks))) is None:
            self._waiting = aim, go_on
            if not self._tasks:
                if aim == "step":
                    self._check_patience_has_ended()
                return self._wait()
            task = self._tasks.popleft()
            if isinstance(task, e.MapMemory):
                return self._after(self._rng.random() * self._map_seconds, self._map, task)
            self._turns.do(task)
        self._waiting = None
        self._show("computing")
        return go_on() if goes_on else self._next_turn()

    def _next_turn(self):
        return self._tend(*self._waiting) if self._waiting else super()._next_turn()
