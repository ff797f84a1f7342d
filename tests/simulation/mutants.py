"""The real code with one of the design's rules taken out. Where a rule has several guards, all go."""

import contextlib
import inspect
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from pscluster.common.protocol.accumulate import Accumulator
from pscluster.common.protocol.modes import shares_weights
from pscluster.common.protocol.snapshot import SnapshotQueue
from pscluster.common.tables.keeper import TableKeeper
from pscluster.common.tables.table import RowTable
from pscluster.psserver.coordinator import membership
from pscluster.psserver.coordinator.checkpointing import Checkpointing
from pscluster.psserver.coordinator.machine import Coordinator
from pscluster.psserver.coordinator.proposer import Proposer
from pscluster.psserver.coordinator.roster import Roster
from pscluster.psserver.coordinator.saves import Saves
from pscluster.psserver.coordinator.view_change import ViewChange
from pscluster.psserver.coordinator.views import Views
from pscluster.psserver.coordinator.worker_files import WorkerFiles
from pscluster.psserver.shard.async_order import AsyncOrder
from pscluster.psserver.shard.machine import Shard
from pscluster.psserver.shard.replication import Replicator
from pscluster.psserver.shard.store import Store
from pscluster.psserver.shard.table_replication import RowReplicator
from pscluster.worker.protocol.exchange import Exchange
from pscluster.worker.protocol.machine import Worker
from pscluster.worker.protocol.relay import Relay
from pscluster.worker.protocol.shelf import Shelf
from pscluster.worker.runtime.own_state import OwnState
from pscluster.worker.runtime.tables import ServedTables
from pscluster.worker.runtime.turns import Turns
from tests.simulation.schedule import Schedule

WRONG = {"weights", "copy", "checkpoint"}
STUCK = {"hang", "failure"}
STALLED = {"stall", *STUCK}


class Edit(NamedTuple):
    function: Callable
    old: str
    new: str


class Mutant(NamedTuple):
    shows: set[str]
    """The kinds of violation that count. A mere refusal never does."""
    edits: list[Edit]
    first_seed: int = 0
    """Where the search starts, for a race that few schedules hit. It only saves time."""
    tables: bool = False
    state: bool = False
    suits: Callable[[Schedule], bool] = lambda _: True
    """The search passes over the schedules in which the rule cannot matter."""
    overlap: bool = False


def has_team(schedule):
    return schedule.shared_memory and schedule.hosts == 2 and schedule.workers == 3


def is_alone(schedule):
    return not schedule.servers


def maps_weights(schedule):
    return schedule.shared_memory and schedule.servers > 0 and shares_weights(schedule.sync)


def maps_some_weights(schedule):
    return maps_weights(schedule) and schedule.hosts > 1 and schedule.servers > 1


def changes_often(schedule):
    return len(schedule.faults) > 2 and schedule.servers > 1 and schedule.sync.mode != "async"


def averages(schedule):
    return schedule.update == "workers" and schedule.servers > 0


def begins_with(schedule, *kinds):
    return schedule.faults[0].kind in kinds and schedule.faults[0].step > 0


def loses_chunks(schedule):
    one_copy = 1 in (schedule.servers, schedule.replicas)
    return one_copy and begins_with(schedule, "crash_server", "lose_host")


def has_one_copy_of_state(schedule):
    return schedule.workers == 1 and schedule.servers > 0 and not schedule.checkpoint_every


def stops_early(schedule):
    return bool(schedule.frozen) and schedule.faults[-1].kind == "interrupt" and schedule.faults[-1].step < 1


def has_other_frozen(schedule):
    return schedule.frozen == "other" and schedule.workers > 1


def of_state(shows, edits, first_seed=0, suits=lambda _: True):
    return Mutant(shows, edits, first_seed, state=True, suits=suits)


OF_SERVERS = {
    # It goes through the last view's change again, which servers would refuse by its number.
    # They then drop pushes that no worker sends again, and the job stands until the stall timeout.
    "a new coordinator keeps the view": Mutant(
        {"stall"},
        [
            Edit(
                Views._replace,
                "view = self.proposer.needed(self.view, found, model)",
                "keep = self.view and not self.change and not found.lost\n"
                "    view = self.view if keep else self.proposer.needed(self.view, found, model)",
            ),
            Edit(Shard._prepare, "view.number <= self.view.number", "view.number < self.view.number"),
        ],
    ),
    # A reconnection, a report and the stall timeout each cause one.
    "a broken link changes no view": Mutant(
        STUCK,
        [
            Edit(Coordinator._heard, "if entry and", "if False and"),
            Edit(Views.link_broke, "if peer.dismissed:", "if True:"),
            Edit(Coordinator._watch_deadlines, "views.demand(text)", "pass"),
        ],
    ),
    "a second stall evicts nobody": Mutant(STUCK, [Edit(Roster.strike, "if not repeated:", "if True:")]),
    "a non-finite step is not skipped": Mutant(
        STUCK, [Edit(Proposer._plan, "shares, self.skipped)", "shares, ())")]
    ),
    "a non-finite sum is written": Mutant(
        WRONG,
        [
            Edit(
                Accumulator.mean,
                "if not average(self._payloads, chunk, packed, parts",
                "if None is average(self._payloads, chunk, packed, parts",
            )
        ],
    ),
    # Parts are keyed by stamp, and a view change abandons those that have come.
    "checkpoint parts are keyed by step alone": Mutant(
        {"checkpoint"},
        [
            Edit(Checkpointing.leave_view, "saves.abandon()", "[]"),
            Edit(
                Coordinator._restored,
                "    if (self.saving.halting or",
                "    saves._parts = vars(self).setdefault('_parts', {})\n    if (self.saving.halting or",
            ),
            Edit(
                Saves.part,
                '    if has_come:\n        raise Refused("a part that came before")',
                "    stamp = next((s for s in self._parts if s.step == step), part.stamp)\n"
                "    part = m.Part(part.view, stamp, part.chunk, part.counts)",
            ),
        ],
    ),
    "a snapshot lends its buffer": Mutant(
        {"checkpoint"}, [Edit(SnapshotQueue.add, "self._copy(array)", "array")]
    ),
    "a forwarded sum shares its buffer": Mutant(
        WRONG, [Edit(Replicator.gradient_buffer, "if self.backups[chunk] else", "if False else")]
    ),
    "credit returns with the reply": Mutant(
        STUCK,
        [
            Edit(Replicator.credit, "if not arrays or", "if True or"),
            Edit(
                Exchange._receive,
                "    self._store(chunks[0], values, arrays)\n",
                "    self._store(chunks[0], values, arrays)\n"
                "    if (window := self._windows[sender])._flying and not self._relay:\n"
                "        return window.credit(arrays[0].nbytes if arrays else 0, self._clock())\n",
            ),
        ],
    ),
    "a new owner starts from the master weights": Mutant(
        {"weights"}, [Edit(Store.load, "len(arrays) > 1 + self.state_rows", "False")]
    ),
    "a version forgets the batches that were overtaken": Mutant(
        {"batches"}, [Edit(AsyncOrder._next, "tuple(sorted(self._pending))", "()")]
    ),
    "the staleness has no bound": Mutant(
        {"staleness"}, [Edit(AsyncOrder._hand_out, "if ahead or", "if")], first_seed=182
    ),
    "a rollback keeps the rows that its step made": Mutant(
        WRONG, [Edit(RowTable.undo, "undo.sizes[bucket]", "self.sizes[bucket]")], tables=True
    ),
    "a step overwrites rows that a snapshot has yet to send": Mutant(
        {"checkpoint"}, [Edit(TableKeeper.advance, "snapshot.keep(version.undo)", "pass")], tables=True
    ),
    "rows are answered before their backups have them": Mutant(
        {"redone"},
        [Edit(RowReplicator.settled, "self._unconfirmed != set()", "self._unconfirmed is None")],
        first_seed=235,
        tables=True,
    ),
    "a view is active once one server confirms": Mutant(
        WRONG,
        [Edit(ViewChange.restored, "self.unanswered.discard(sender)", "self.unanswered.clear()")],
    ),
    "a view is active once its primaries confirm": Mutant(
        {"stall"},
        [
            Edit(
                ViewChange.restored,
                "self.unanswered.discard(sender)",
                "self.unanswered &= {self.view.owners(chunk)[0] for chunk in self._chunks} - {sender}",
            )
        ],
        first_seed=627,
    ),
}

# A guard whose loss no schedule can show, because another rule covers for it, has an event list
# instead. docs/design.md says where.
OF_WORKERS = {
    "workers take other views' replies": Mutant(
        WRONG, [Edit(Exchange.handle, " or message.view != self.view.number", "")], first_seed=201
    ),
    "a push of a replaced view counts in the new one": Mutant(
        STALLED,
        [Edit(Exchange._begin_push, " or self.view.number != view", "")],
        suits=changes_often,
        first_seed=286,
    ),
    "a view is entered on the mapping of an earlier one": Mutant(
        WRONG,
        [Edit(Worker._enter, " or self._entering.next.number != mapped.view", "")],
        suits=maps_some_weights,
        first_seed=2073,
    ),
    "a view is entered though a peer's memory could not be mapped": Mutant(
        WRONG, [Edit(Turns._map, "if unreachable:", "if False:")], suits=maps_weights
    ),
    "memory that cannot be mapped is not reported": Mutant(
        STALLED, [Edit(Worker.handle, "Send(COORDINATOR, m.Broken(view, peer.id))", "")], suits=maps_weights
    ),
    "a new view keeps the broken links": Mutant(STALLED, [Edit(Worker._activate, "e.Connect(view), ", "")]),
    "a new view leaves the turn that was due": Mutant(
        WRONG | STALLED,
        [Edit(Turns.do, "isinstance(task, e.NewView)", "False")],
        suits=is_alone,
        first_seed=1286,
    ),
    "a turn begins on a part of a version": Mutant(
        WRONG, [Edit(Turns._arrive, "if not complete:", "if False:")]
    ),
    "a worker keeps any copy of the right step": Mutant(
        WRONG,
        [Edit(Exchange.activate, "copies.get(chunk) != stamp", "copies.get(chunk, (-1,))[0] != stamp.step")],
        suits=changes_often,
        first_seed=2777,
    ),
    "a worker keeps a copy whose source has changed": Mutant(
        WRONG, [Edit(Exchange.activate, " and before[chunk] == fresh[chunk]", "")], suits=maps_some_weights
    ),
    "a device is not given the chunks that its worker kept": Mutant(
        WRONG, [Edit(Worker._enter, "stamp.step, present,", "stamp.step, [],")]
    ),
    "a lead drops what its team sends early": Mutant(
        STALLED, [Edit(Worker._from_team, "self._early.append(call)", "pass")], suits=has_team
    ),
    "a lead does not pass on the chunks that it kept": Mutant(
        STALLED, [Edit(Exchange._lead, "in chunks - self.missing:", "in ():")], suits=has_team
    ),
    "a lead keeps quiet about a non-finite sum": Mutant(
        STALLED,
        [Edit(Relay.push, " + self._accumulator.report(push.view, batch)", "")],
        suits=lambda schedule: has_team(schedule) and bool(schedule.bad_steps),
    ),
    "a lone worker's checkpoint stops when its window is full": Mutant(
        STALLED, [Edit(Worker._obey, "*self._saving.snapshots.stored()", "")], suits=is_alone
    ),
    "a lookup is not asked again in a new view": Mutant(
        STALLED,
        [Edit(Worker._activate, "*self._ask_again(view), ", "*self._ask_again(view)[:0], ")],
        tables=True,
    ),
    "a seeding worker goes on waiting for its rows": Mutant(
        STALLED,
        [Edit(Worker._obey, "*self._ask_again(None), e.MakeSeed", "e.MakeSeed")],
        tables=True,
        suits=lambda schedule: schedule.servers == 1 and not schedule.checkpoint_every,
    ),
    "a worker that sits out pushes no rows": Mutant(
        STALLED, [Edit(ServedTables.end_turn, "if not self._pushed:", "if False:")], tables=True
    ),
}

OF_STATE = {
    "a worker goes on in its old view after it has answered": of_state(
        WRONG | STALLED,
        [Edit(Worker._obey, "self._leave_view()\n            self._hear_of", "self._hear_of")],
        first_seed=82,
    ),
    "a view takes a version whose state no worker has": of_state(
        WRONG, [Edit(ViewChange._choose, " if self._keepers_of(stamp, halting)]", "]")], first_seed=33
    ),
    "the loss of the servers' mean takes the job back": of_state(
        {"redone"},
        [Edit(ViewChange._choose, "if self.model.updates_on_workers and held", "if False and held")],
        first_seed=3,
        suits=lambda schedule: averages(schedule) and schedule.one_at_a_time,
    ),
    "blank chunks get the stamp of the mean that was lost": of_state(
        WRONG,
        [Edit(ViewChange._choose, "Stamp(max(held).step, self.view.number)", "max(held)")],
        first_seed=983,
        suits=lambda schedule: averages(schedule) and loses_chunks(schedule) and len(schedule.faults) > 1,
    ),
    "a new owner gets blanks though a worker lacks the mean": of_state(
        WRONG,
        [Edit(ViewChange._restore, '(self.source != "servers" or not self.behind)', "True")],
        first_seed=80,
        suits=lambda schedule: averages(schedule) and schedule.servers > 1,
    ),
    "a lead pulls a mean only for itself": of_state(
        WRONG | STALLED,
        [Edit(Exchange.activate, "in view.team(self._me))", "in [self._me])")],
        first_seed=12682,
        suits=lambda schedule: averages(schedule) and has_team(schedule),
    ),
    "a worker that was left out keeps its state": of_state(
        WRONG,
        [Edit(OwnState.tell, "if seat.since != self._since:", "if False:")],
        first_seed=39387,
        suits=lambda schedule: (
            averages(schedule) and maps_weights(schedule) and begins_with(schedule, "freeze", "suspect")
        ),
    ),
    "a turn begins before the state has come": of_state(
        WRONG, [Edit(OwnState.enter, "None if order.fetch else {}", "{}")], first_seed=3
    ),
    "a read that comes before its version is dropped": of_state(
        STALLED, [Edit(Shelf.read, "self._early.append(read)", "pass")], first_seed=1
    ),
    "a worker puts its state away before all have had it": of_state(
        STALLED, [Edit(Shelf.passed, "step > max", "step >= max")], first_seed=1
    ),
    "a checkpoint is served before the view's first turn": of_state(
        {"checkpoint"},
        [Edit(OwnState.arm, "self._in_view or arm.at_once", "True")],
        first_seed=178,
        suits=lambda schedule: not averages(schedule) and loses_chunks(schedule),
    ),
    "a checkpoint does not wait for the worker's state": of_state(
        {"checkpoint"},
        [Edit(Saves.commit_whole, "len(parts) == self._part_count", "len(parts) >= self._part_count - 1")],
    ),
    "a stopping job saves a version that no worker has reached": of_state(
        {"result", *STALLED},
        [Edit(ViewChange._keepers_of, " and not halting", "")],
        first_seed=566,
        suits=lambda schedule: schedule.faults[-1].kind == "interrupt",
    ),
    "the last worker with the state leaves at once": of_state(
        {"redone"},
        [Edit(membership.last_keepers, "return present if", "return [] if")],
        first_seed=8596,
        suits=lambda schedule: has_one_copy_of_state(schedule) and begins_with(schedule, "leave"),
    ),
    "the last worker with the state is not waited for": of_state(
        {"redone"},
        [Edit(membership.quorum, "[*holders, keepers]", "holders")],
        first_seed=17136,
        suits=lambda schedule: has_one_copy_of_state(schedule) and begins_with(schedule, "suspect"),
    ),
    "new shares leave out every worker that has the state": of_state(
        {"redone"},
        [Edit(Proposer._plan, "if found.keepers and", "if False and")],
        first_seed=627015,
        suits=lambda schedule: (
            schedule.uneven and has_one_copy_of_state(schedule) and begins_with(schedule, "join")
        ),
    ),
    "a worker that has drifted keeps its copy": of_state(
        WRONG, [Edit(ViewChange.lacks_state, " or self._states[worker].drifted", "")], first_seed=1
    ),
    "a worker keeps its own frozen tensors": of_state(
        WRONG,
        [Edit(WorkerFiles.activations, "if worker in unlike", "if False")],
        first_seed=3,
        suits=has_other_frozen,
    ),
    "a checkpoint does not wait for the frozen tensors": of_state(
        {"checkpoint"},
        [Edit(Saves.commit_whole, "if self._awaits_frozen():", "if False:")],
        first_seed=13661,
        suits=stops_early,
    ),
    "a stopping job does not store its frozen tensors": of_state(
        {"checkpoint"},
        [Edit(Coordinator._restored, "*self._files.store_frozen(change), ", "")],
        first_seed=850,
        suits=stops_early,
    ),
    "frozen tensors that are lost before the first step stay the job's": of_state(
        {"failure"},
        [Edit(Proposer.forget_frozen, 'self._frozen = ""', "pass")],
        first_seed=58,
        suits=has_other_frozen,
    ),
    "views forget the tensors that were unfrozen": of_state(
        STUCK, [Edit(Proposer._plan, ", thawed=self._tensors", "")], first_seed=3
    ),
    "the job ends where the script's first loop does": of_state(
        STUCK, [Edit(Proposer.end_at, "(self._final or self._early_end == ENDLESS)", "True")]
    ),
}

MUTANTS = OF_SERVERS | OF_WORKERS | OF_STATE


@contextlib.contextmanager
def mutated(edits):
    """Recompiles each function with its edit. An edit whose text is gone from the source is an error."""
    originals = [(edit.function, edit.function.__code__) for edit in edits]
    try:
        for function, old, new in edits:
            source, scope = textwrap.dedent(inspect.getsource(function)), {}
            assert source.count(old) == 1, f"{function.__qualname__} no longer says {old!r} once"
            exec(source.replace(old, new), function.__globals__, scope)
            function.__code__ = scope[function.__name__].__code__
        yield
    finally:
        for function, code in originals:
            function.__code__ = code
