"""The real code with one of the rules of overlapped steps taken out."""

from pscluster.common.protocol.messages import HoldsState
from pscluster.psserver.coordinator import worker_files
from pscluster.psserver.coordinator.saves import Saves
from pscluster.psserver.coordinator.view_change import ViewChange
from pscluster.psserver.shard.machine import Shard
from pscluster.psserver.shard.replication import Replicator
from pscluster.worker.protocol.exchange import Exchange
from pscluster.worker.runtime.own_state import OwnState
from pscluster.worker.runtime.rounds.anchor import Anchor
from pscluster.worker.runtime.rounds.rounds import Rounds
from pscluster.worker.runtime.turns import Turns
from tests.simulation.mutants import STALLED, WRONG, Edit, Mutant


def of_rounds(shows, *edits, state=False, suits=lambda _: True, first_seed=0):
    return Mutant(shows, list(edits), first_seed, state=state, suits=suits, overlap=True)


def has_peers(schedule):
    return schedule.workers > 1 and schedule.sync.mode == "overlap"


OF_ROUNDS = {
    "a round leads to the highest version that is proposed": of_rounds(
        WRONG, Edit(Replicator.apply, "mean.reach[0]", "mean.reach[1]"), suits=has_peers
    ),
    "versions may be an even number apart": of_rounds(
        WRONG | STALLED,
        Edit(Rounds._begin_round, " - (self.position - self.version + 1) % 2", ""),
        Edit(Replicator._fits, " and slot(own) != slot(step)", ""),
        first_seed=5,
    ),
    "a push weighs as much as all of its worker's steps": of_rounds(
        WRONG, Edit(Rounds._push_next, " - self._counted[number]", ""), suits=has_peers
    ),
    "a round with nothing new repeats the last mean": of_rounds(
        WRONG, Edit(Exchange._store, "new[:] = 0", "new[:] = old"), state=True
    ),
    "a void round stays merged": of_rounds(
        WRONG, Edit(Rounds.enter, "self._anchor.take_back(fragment)", "pass")
    ),
    "a void round moves the outer momentum": of_rounds(
        WRONG,
        Edit(Anchor.prepare, "self._momentum[run], self._next_momentum[run]", "(self._momentum[run],) * 2"),
        Edit(Anchor.commit, "= self._next_momentum, self._momentum", "= self._momentum, self._next_momentum"),
        suits=lambda schedule: schedule.outer_momentum > 0,
        first_seed=8,
    ),
    "a round that has led to the view's version is void": of_rounds(
        WRONG | STALLED, Edit(Rounds.enter, 'handover.how == "stepped"', "False"), first_seed=8
    ),
    "a push leads only to the version that it proposed": of_rounds(
        {"dropped"},
        Edit(HoldsState.leads_to, "self.held and self.held.step <", "False and 0 <"),
        suits=has_peers,
        first_seed=123,
    ),
    "a worker waits for each view": of_rounds(
        {"idle"}, Edit(Rounds.tend, "return self.position <", "return self.is_in_view and self.position <")
    ),
    "a worker's patience has no end": of_rounds(
        {"staleness"},
        Edit(Rounds.tend, "return self.position <", "return True or self.position <"),
        first_seed=11,
    ),
    "a loop ends without its last round": of_rounds(
        {"result"}, Edit(Rounds._settle, "if self.version < self.position:", "if False:")
    ),
    "a worker ends its loop with its own weights": of_rounds(
        WRONG, Edit(Rounds._settle, "self._anchor.write_to_model()", "pass"), suits=has_peers
    ),
    "a worker that lags jumps to the job's end": of_rounds(
        {"result"},
        Edit(Rounds._catch_up, "(self._model) - 1", "(self._model)"),
        suits=has_peers,
        first_seed=67,
    ),
    "the final model is saved before the last round": of_rounds(
        {"result"}, Edit(OwnState._answered_by, " and not self.ahead.awaits_last_round", ""), state=True
    ),
    "servers save only the very step that was asked for": of_rounds(
        {"unsaved"}, Edit(Shard._snapshot, "if self.view.overlaps else", "if False else")
    ),
    "the coordinator takes only the very step that it asked for": of_rounds(
        {"unsaved"}, Edit(Saves._land, "if not self._overlaps:", "if True:")
    ),
    "a joiner gets the keeper's own weights": of_rounds(
        WRONG, Edit(OwnState.lend, "agreed=ahead.agreed()", "agreed=None"), state=True, first_seed=27
    ),
    "a joiner gets the agreed weights while they are being moved": of_rounds(
        WRONG,
        Edit(Rounds.agreed, "self._wait_for_jobs()", "pass"),
        Edit(Rounds.enter, "self._wait_for_jobs()", "pass"),
        state=True,
    ),
    "a joiner begins at the version's step": of_rounds(
        WRONG,
        Edit(worker_files._lacked, "[POSITION] if change.view.overlaps else ()", "()"),
        state=True,
        first_seed=10,
    ),
    "workers leave the mode with their own weights": of_rounds(
        WRONG,
        Edit(Turns._leave_rounds, "self.own.stand_apart()", "pass"),
        state=True,
        suits=lambda schedule: bool(schedule.switches),
        first_seed=6,
    ),
    "workers take the state of one that is behind": of_rounds(
        {"redone"},
        Edit(
            ViewChange._choose,
            "furthest = max(held, default=None)",
            "furthest = next((own.held for _, own in self._in_order() if own.is_apart), None)",
        ),
        state=True,
        first_seed=29,
    ),
}
