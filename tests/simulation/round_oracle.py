"""What rounds of overlapped steps must make of the workers' steps, in plain NumPy."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pscluster.common.protocol.view import Stamp
from tests.simulation.oracle import TOLERANCE, Oracle, Truth, Violation, model_of
from tests.simulation.state import State

WITH_CODECS = 0.02


class Ledger(NamedTuple):
    """The steps of one replica so far. Merges leave no trace here."""

    replica: object
    change: np.ndarray
    weight: float
    position: int


class RoundOracle(Oracle):
    """A round's version is the last one plus the mean of the steps that no version has had yet.

    So a step that is counted twice or never, or a round that is applied twice or in part, gives other
    weights. All that this takes from the run is which steps a worker had taken when it read each chunk.
    """

    def __init__(self, schedule):
        super().__init__(model_of(schedule), set())
        self._schedule = schedule
        self._tolerance = WITH_CODECS if any(own.codec != "none" for own in schedule.settings) else TOLERANCE
        self._views, self._agreed, self._rounds = {}, {}, defaultdict(lambda: defaultdict(dict))
        self._counted = defaultdict(dict)
        """For each version, replica and chunk: the change and weight that it has had, and the momentum."""
        self.saving = {}
        """For each view, its `Saves`, and the newest checkpoint when it became active."""
        self.lent = set()
        """The states that workers have had when they lent them."""
        self.first_steps = {}
        """For each view and worker, the step of its first turn."""

    def gradient(self, weights, step, samples, view):
        """It depends on the weights only a little, so that a codec's errors do not grow over many steps."""
        return super().gradient(weights / 10, step, samples, view)

    def pushed(self, view, step, span, worker, ledger):
        self._views[view.number] = view
        if self._rounds[view.number][step].setdefault((span.start, span.stop), {}).get(worker):
            raise Violation("weights", f"{worker} pushes a chunk twice from version {step}")
        self._rounds[view.number][step][span.start, span.stop][worker] = ledger

    def loaded(self, view, checkpoint):
        super().loaded(view, checkpoint)
        if checkpoint:
            self._counted[Stamp(checkpoint.step, view)] = self._counted[checkpoint]

    def adopt(self, view, state):
        """The view goes on from one worker's own state."""
        steps = len(state.batches)
        self._versions[Stamp(steps, view)] = Truth(*state.values, steps, state.batches)

    def version(self, stamp):
        if stamp not in self._versions and stamp.view in self._views:
            self._versions[stamp] = self._after_round(stamp)
        return super().version(stamp)

    def _after_round(self, stamp):
        rounds, workers = self._rounds[stamp.view], self._views[stamp.view].workers
        step = max(step for step in rounds if step < stamp.step)
        base = self.stamp(stamp.view, step)
        old, momentum = self.version(base), self._schedule.outer_momentum
        weights, counted = old.weights.copy(), self._counted[stamp]
        counted.update(self._counted[base])
        for (start, stop), ledgers in rounds[step].items():
            if len(ledgers) != len(workers) or any(own.position < stamp.step for own in ledgers.values()):
                raise Violation("weights", f"{stamp} lacks some of a worker's steps before it")
            total, weighed = 0.0, 0.0
            for own in ledgers.values():
                change, weight, velocity = counted.get((own.replica, start), (0.0, 0.0, 0.0))
                if fresh := own.weight - weight:
                    news = own.change[start:stop] - change
                    velocity = momentum * velocity + news
                    total += fresh
                    weighed += fresh * (news + momentum * velocity) / (1 + momentum)
                counted[own.replica, start] = own.change[start:stop], own.weight, velocity
            weights[start:stop] += weighed / (total or 1)
        if self.model.updates_on_workers:
            return old._replace(weights=weights, updates=stamp.step, batches=tuple(range(stamp.step)))
        return old._replace(weights=weights)

    def check_published(self, view, stamp, chunk, values):
        """The weights that servers publish start anew with each view that has no codec."""
        exact = max((number for number in self.exact_views if number <= view.number), default=0)
        key = stamp, chunk, 0 if self.model.updates_on_workers else exact
        if self._published.setdefault(key, values.tobytes()) != values.tobytes():
            raise Violation("weights", f"the agreed weights of {stamp} differ")

    def check_agreed(self, view, stamp, plan, weights, worker):
        if not self.has_weights(stamp, weights):
            raise Violation("weights", f"the agreed weights of {worker} are not those of {stamp}")
        self._agreed[stamp] = weights.tobytes()
        for chunk in plan.chunks:
            self.check_published(view, stamp, chunk, weights[plan.span(chunk)])

    def check_saved(self, stamp, state):
        if state.batches != tuple(range(stamp.step)) or state.values.tobytes() not in self.lent:
            raise Violation("checkpoint", f"what was saved is no worker's state at step {stamp.step}")

    def check_end(self, machine, folder, seen):
        view = machine.view
        if not view.overlaps:
            return
        if self.model.updates_on_workers:
            weights = State.read(folder.model_parts).values[0]
            if weights.tobytes() != self._agreed.get(self.stamp(view.number, self.model.steps)):
                raise Violation("result", "the final model is not the one that the workers agreed on")
        saves, _ = self.saving[view.number]
        if stuck := saves._parts.keys() - saves._downloads.keys() if not seen["message lost"] else ():
            raise Violation("unsaved", f"the checkpoints {stuck} wait for parts that will never come")
        excused = folder.full_until or seen["message lost"] or seen["request came too late"]
        if self._schedule.checkpoint_every and not excused:
            self._check_cadence(machine, folder)

    def _check_cadence(self, machine, folder):
        """The last view has asked for all its checkpoints before its first step, so it must have each."""
        view, change, last = machine.view.number, machine.views.change, self.model.steps
        if self.model.updates_on_workers:
            first = self.first_steps[view, change.saver]
            versions = range(first + 1, last + 1)
        else:
            first = change.stamp.step
            versions = [*(step for step in self._rounds[view] if step > first), last]
        saves, saved = self.saving[view]
        under_way = {stamp.step for stamp in (*saves.committing, *saves._downloads)}
        every, after = self._schedule.checkpoint_every, max(first, saved)
        for step in range(every * (after // every + 1), last, every):
            if min(own for own in versions if own >= step) not in {*folder.checkpoints, *under_way}:
                raise Violation("unsaved", f"the checkpoint that was due at step {step} was never written")
