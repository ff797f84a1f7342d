"""When the view has to change, and when it is worth changing."""

import dataclasses

from msgspec.structs import replace

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Model, TensorSpec
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.event_text import listing, view_note
from pscluster.psserver.coordinator.membership import Quorum, quorum, to_leave_out
from pscluster.psserver.coordinator.planner import held_by, table_of
from pscluster.psserver.coordinator.proposer import Proposer
from pscluster.psserver.coordinator.roster import Roster, RosterEntry
from pscluster.psserver.coordinator.sizing import further_servers, spares_servers
from pscluster.psserver.coordinator.view_change import ViewChange
from pscluster.psserver.coordinator.watchdog import MAX_FRUITLESS_VIEWS, Watchdog

SETTLE_SECONDS = 0.5
"""A view change that can wait, for a joiner, new shares or new copies, comes this long after the last."""
FIRST_STEP_SECONDS = 2.0
"""Where workers run the optimiser, it waits up to this long for the view's first step. No copies are missing
there, and a server that is restarted at once would otherwise cost that step a second time."""
STUCK_VIEWS = 3
"""After so many view changes without a finished step, a bad link is cured even at a checkpoint's cost."""


class Views:
    """Owns the job's newest view, and the reasons for replacing it. The `Coordinator` calls it.

    Every fault has the same cure. A worker that dies in mid-step, for one, turns up among the `lost` of
    `survey`. `reconsider` then publishes a view without it, and a `ViewChange` takes the servers back to the
    newest version that they all have. After `activate`, the remaining workers share the batch of that step.
    """

    def __init__(
        self, settings: e.CoordinatorSettings, roster: Roster, clock: Watchdog, last: View | None, now: float
    ) -> None:
        self._settings, self._roster, self._clock = settings, roster, clock
        self.proposer = Proposer(settings, last)
        self.view = last
        self.change: ViewChange | None = None
        """The change that leads, or has led, to `view`. A view of an earlier coordinator has none."""
        self.active = False
        """Whether workers have been told to take steps in `view`."""
        self.has_run = last is not None
        self._has_stepped = False
        """Whether a step has finished since the last view became active."""
        self.obstacle: str | None = None
        """In words, what the next view has to wait for."""
        self.proposed_at = self._paused_at = self._activated_at = now
        self._plan: Plan | None = None
        self._holders = table_of(last) if last else []
        """Who has each chunk. Until a view is restored, that is not what its placement says."""
        self.keepers = [seat.member.id for seat in last.workers] if last else []
        """The workers that have the workers' part of the newest version, as far as is known."""
        self._thawing: set[str] = set()
        # The last coordinator may have died half-way through a rollback. A new view makes that harmless.
        self._demands = ["a new coordinator took over"] if last else []
        self._resend = ""
        self._causes: list[str] = []
        """Why steps have been paused, for the note that is written when they go on."""

    @property
    def planned_servers(self) -> int:
        return self._settings.servers

    def demand(self, cause: str) -> None:
        """Makes `reconsider` replace the view, even if all of its members are still there."""
        self._demands.append(cause)

    def resend(self, worker: str) -> None:
        """Demands a view, which makes the servers forget the step's pushes."""
        self._resend = f"{worker} changed a gradient that had left during backward"

    def end_at(self, step: int, cause: str, *, final: bool = True) -> None:
        """Demands a view that ends the job at this step, in place of the model's last."""
        if self.proposer.end_at(step, final=final):
            self.demand(cause)

    def thaw(self, view: View, worker: str, tensors: tuple[TensorSpec, ...]) -> None:
        """The servers will drop their last mean, so the view waits until every worker has had that."""
        self.proposer.thaw(tensors)
        self._thawing.add(worker)
        if len(self._thawing) == len(view.workers) or view.overlaps:
            self.demand("the script has unfrozen some tensors")

    def stepped(self, worker: str) -> None:
        """Notes that a worker has finished a step of the active view, so all who took part have the state."""
        self._has_stepped = True
        if self.view and self.change and self.change.model.worker_state:
            everyone = [seat.member.id for seat in self.view.workers]
            self.keepers = (
                list(dict.fromkeys([*self.keepers, worker])) if self.change.view.overlaps else everyone
            )

    def link_broke(self, reporter: RosterEntry, peer: RosterEntry, view: int, now: float) -> None:
        """Demands a new view. If the link has broken before, one of its ends is kept out for a while."""
        if peer.dismissed:
            return
        self.demand(f"the link from {reporter.member.name} to {peer.member.name} broke")
        if self._roster.absence(peer.member.id, now) or peer.is_mute(now):
            return  # The link is not to blame. The view must change even so, should the peer come back.
        ends = self._roster.strike(reporter.member.id, peer.member.id, view, now)
        stuck = self._clock.fruitless >= STUCK_VIEWS
        if blamed := to_leave_out(ends, self._roster, [*self._holders, self.keepers], now, stuck=stuck):
            self._roster.bar(blamed, now)

    def survey(self, model: Model | None, now: float, *, winding_up: bool) -> Quorum:
        """Returns who could be in the next view, and updates `obstacle`."""
        waited = now - self._clock.blocked_at if self.obstacle else 0.0
        if model and not model.worker_state:
            self.keepers = []
        if model and self._settings.reserve and not spares_servers(self.view, self._roster.entries.values()):
            self._size_for(model)
        averaging = bool(model and model.updates_on_workers)
        found = quorum(
            self._settings,
            self._roster,
            self.view,
            [] if averaging else self._holders,
            now,
            waited=waited,
            need_worker=not winding_up,
            keepers=self.keepers,
            need_server=not (averaging and winding_up),
        )
        obstacle = found.obstacle or (None if model else "a worker to say what the model is")
        if not (obstacle or self.view) and self.proposer.tuner.probes.is_running(now):
            obstacle = "the link to be measured"
        if obstacle and not self.obstacle:
            self._clock.blocked(now)
        self.obstacle = obstacle
        return found

    def reconsider(
        self, found: Quorum, model: Model, step: int, now: float, stopping: bool
    ) -> list[e.Effect]:
        """Publishes a new view if one is needed, or if a better one is possible."""
        tuner = self.proposer.tuner
        if self.view is None:
            probes = tuner.probe_first(found, now) if model.sync.auto else []
            return probes or self._replace(found, model, [], now, stopping)
        left = [f"{self.view.members[i].name} left ({why})" for i, why in found.lost.items()]
        leaving = [entry.member.name for entry in self._roster.leavers()]
        if leaving and self.active:
            left.append(f"{listing(leaving)} asked to leave")
        if left or self._demands:
            return self._replace(found, model, left or self._demands, now, stopping)
        if self._resend:  # Rows of tables are not kept, and async mode hands out its batches anew.
            resends = MODES[self.view.sync.mode].is_lockstep and not model.tables
            same = replace(self.view, number=self.view.number + 1, resends=resends)
            return self._publish(same, model, [self._resend], now, paused_at=now)
        calm = FIRST_STEP_SECONDS if model.updates_on_workers and not self._has_stepped else SETTLE_SECONDS
        settled = self.active and now - self._activated_at > calm and step < self.view.last_step(model)
        if settled and (proposal := self.proposer.better(self.view, found, model, now)):
            view, cause = proposal
            return self._publish(view, model, [cause], now, paused_at=now)
        sync, probes = tuner.review(found, model, step, now) if settled else (None, [])
        if sync:
            view = replace(self.view, number=self.view.number + 1, sync=sync, resends=False)
            return self._publish(view, model, ["auto has chosen another setting"], now, paused_at=now)
        return probes

    def restored(self, change: ViewChange) -> None:
        """Records that every server now has the chunks that the view gives it."""
        self._holders = table_of(change.view)
        self.keepers = [] if change.source == "start" else change.keepers

    def activate(self, change: ViewChange, redone: int, now: float) -> list[e.Effect]:
        """Notes that steps go on from the restored version, for which `redone` steps were given up."""
        self.active = self.has_run = True
        self._activated_at, self._has_stepped = now, False
        if change.model.worker_state and not self.keepers:  # One may leave before it has reported its steps.
            self.keepers = [seat.member.id for seat in change.view.workers]
        self._clock.activated(now)
        self.proposer.balancer.restart(now)
        chosen = self.proposer.tuner.enter(change.view, change.model, change.stamp.step, now)
        return [view_note(change, self._causes, now - self._paused_at, redone), *chosen]

    def _size_for(self, model: Model) -> None:
        """The first view waits for the further servers, which the launcher finds in the job's status."""
        old, names = self._settings, further_servers(self._settings, model)
        self._settings = dataclasses.replace(
            old, servers=old.servers + len(names), expected=(*old.expected, *names), reserve=()
        )

    def _replace(
        self, found: Quorum, model: Model, causes: list[str], now: float, stopping: bool
    ) -> list[e.Effect]:
        excused = any(entry.is_mute(now) for entry in found.workers)  # A mute lead accepts no connection.
        if not excused and not self._clock.allows_another_view():
            return [e.End("failed", f"no step finished in {MAX_FRUITLESS_VIEWS} views; last, {causes[0]}")]
        if self.view and stopping and model.tables:  # Copies that were under way may not fit.
            self.view = held_by(self.view, self._holders)
        view = self.proposer.needed(self.view, found, model)
        return self._publish(
            view, model, causes, now, paused_at=self._clock.stepped_at if found.lost else now
        )

    def _publish(
        self, view: View, model: Model, causes: list[str], now: float, paused_at: float
    ) -> list[e.Effect]:
        if self.active or not self.change:
            self._causes, self._paused_at = [], paused_at
        self._causes += [cause for cause in causes if cause not in self._causes]
        notes = [
            e.Note("joined", f"{member.name} on {member.host} joined", {"member": member.name})
            for member in view.members.values()
            if self.view and not self.view.seat(member.id)
        ]
        self._plan = view.plan(model, self._plan)
        self.view, self.change, self.proposed_at = view, ViewChange(view, model, self._plan), now
        self.active, self._demands, self._resend, self._thawing = False, [], "", set()
        members = set(view.members)
        self._holders = [[holder for holder in row if holder in members] for row in self._holders]
        self.keepers = [keeper for keeper in self.keepers if keeper in members]
        self._roster.forget_departed(members)
        return [*notes, e.Publish(view)]
