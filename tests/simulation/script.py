"""A fake trainer whose worker has state: it may run the optimiser, unfreeze tensors and loop again."""

import numpy as np
from msgspec.structs import replace

from pscluster.common.model.plan import GRAIN
from pscluster.common.model.tensors import TensorSpec
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import FROZEN
from pscluster.common.protocol.messages import COORDINATOR, Send
from pscluster.common.stored.checkpoint_format import MANIFEST, SCRIPT_STATE, WEIGHTS
from pscluster.worker.protocol import events as e
from pscluster.worker.protocol.heartbeat import BeatNow
from pscluster.worker.runtime.local_shard import Holder, host_holder
from pscluster.worker.runtime.own_state import Snapshot
from tests.simulation.oracle import DAMPENING, MOMENTUM, RATE, Violation
from tests.simulation.state import GLIMPSED, SUMMARY, BytesFile, State, check_state, frozen_bytes
from tests.simulation.trainer import Trainer


class MeanHolder(Holder):
    """For a lone worker that runs the optimiser: the "mean" is its own gradient."""

    def __init__(self, member_id, model, plan):
        super().__init__(member_id, plan)
        self.weights = self.gradient = np.zeros(plan.size, np.float32)

    def _apply(self, hyper, absent):
        return bool(absent or np.isfinite(self.gradient).all())

    def _load(self, chunk, counts, arrays):
        raise Violation("copy", "a worker that runs the optimiser was given chunks")

    def _export(self, with_state):
        raise Violation("copy", "a worker that runs the optimiser was asked for chunks")


class ScriptTrainer(Trainer):
    def __init__(self, process):
        schedule, model = process.world.schedule, process.world.oracle.model
        self._schedule, self._averages = schedule, model.updates_on_workers
        self._digest = {"": "", "same": "base", "other": process.id}[schedule.frozen]
        self._frozen = BytesFile(frozen_bytes(self._digest)) if self._digest else None
        self._state = None
        self._has_drifted, self._view = False, 0
        declared = replace(model, steps=schedule.planned_steps or model.steps)
        super().__init__(process, declared, MeanHolder if self._averages else host_holder, self)
        if self._averages:
            self._hyper, self._mirror = ((),), None

    def joined(self, ready):
        return e.Joined(replace(ready, frozen=self._digest), bool(self._mirror), self._frozen)

    def is_in(self, view):
        return self._turn is not None and self._turn.view.number == view.number

    def snapshot(self, *, with_state, agreed=None):
        state = self._state
        if agreed is not None:
            state = state.with_weights(agreed)
        return Snapshot(state.files(), SUMMARY)

    def digest(self):
        """Some scripts claim to begin with other weights."""
        return "" if not self._averages else self._process.id if self._schedule.chunks == 2 else "initial"

    def _report(self, message):
        self._post(BeatNow())
        self._post(e.Report([Send(COORDINATOR, message)]))

    def _begin(self, turn):
        """What a script does between its last step and its next pass."""
        self._take_over(turn)
        if self._world.is_newest(turn.view):
            stamp = self._oracle.stamp(turn.view.number, turn.step)
            check_state(self._oracle, stamp, self._state, "weights")
            if turn.view.number != self._view:
                self._oracle.check_drift(turn.view.number, self._state.drift)
        self._view = turn.view.number
        self._turns.own.lend()

    def _take_over(self, turn):
        (how, files), oracle = turn.handover, self._oracle
        self._world.seen[f"state {how}"] += 1
        if FROZEN in files:
            if files[FROZEN] != frozen_bytes(turn.view.frozen):
                raise Violation("weights", f"{self._process.id} was given other frozen tensors")
            self._digest = turn.view.frozen
            self._frozen.__init__(bytes(files[FROZEN]))
            self._post(e.Redeclared(self._digest))
            self._world.seen["frozen fetched"] += 1
        if self._digest != turn.view.frozen:
            raise Violation("weights", f"{self._process.id} computes with other frozen tensors")
        if how == "stepped":
            self._state = self._stepped(turn)
        initial = np.stack([oracle.initial, 0 * oracle.initial]) if self._averages else None
        if SCRIPT_STATE in files:
            own, self._state = self._state.values if self._state else initial, State.read(files)
            if self._averages and WEIGHTS not in files:
                self._state = self._state._replace(values=own)
                self._world.seen["place from a peer" if turn.step else "own initial weights"] += 1
            self._world.seen["state from the disk" if MANIFEST in files else "state from a peer"] += 1
        elif how == "initial":
            self._state = State((), initial)

    def _stepped(self, turn):
        step, (batches, values, glimpse, drift) = turn.step - 1, self._state
        arrived = turn.weights if turn.view.solo else self.memory.read(turn.step)
        if not self._averages:
            glimpse = tuple(arrived[: len(self._oracle.initial)][GLIMPSED].tolist())
        elif step not in turn.view.skipped:
            mean, first = arrived[: values.shape[1]], set(batches) <= set(turn.view.skipped)
            if self._world.is_newest(turn.view):
                self._oracle.check_mean(self._oracle.stamp(turn.view.number, turn.step), mean)
            self._world.seen["packed mean"] += turn.view.sync.codec != "none"
            momentum = mean if first else MOMENTUM * values[1] + (1 - DAMPENING) * mean
            values = np.stack([values[0] - RATE * momentum, momentum])
        return State((*batches, step), values, glimpse, drift)

    def _read_weights(self, turn):
        return self._state.values[0] if self._averages else super()._read_weights(turn)

    def _asks_for_view(self, turn):
        """Returns whether the script cannot go on in this view, and has said so."""
        view, step, schedule = turn.view, turn.step, self._schedule
        number, last = view.number, view.last_step(self._model)
        if step == self._oracle.model.steps and step != last:
            self._report(m.Quit(number, step))
        elif step == last < self._oracle.model.steps:
            self._report(m.Extend(number))
            self._world.seen["extended"] += 1
        elif schedule.thaw_step and schedule.thaw_step <= step < last and not (view.tensors or view.solo):
            self._report(m.Thaw(number, (*self._model.tensors, TensorSpec("thawed", (GRAIN,)))))
            self._world.seen["thawed"] += 1
        else:
            return False
        return True

    def _compute(self, turn):
        if self._asks_for_view(turn):
            return self._next_turn()
        is_chief = turn.view.workers[0].member.id == self._process.id
        if turn.step == self._schedule.drift_step > 0 and not (self._has_drifted or is_chief):
            self._has_drifted = self._turns.own.drifted = True
            self._state = self._state._replace(drift=self._process.id)
            self._report(m.Drifted(turn.view.number))
            self._world.seen["drifted"] += 1
        return super()._compute(turn)

    def _push(self, turn, gradient, weight, chunks):
        if weight:
            gradient = np.pad(gradient, (0, self._turns.plan.size - len(gradient)))
        super()._push(turn, gradient, weight, chunks)
