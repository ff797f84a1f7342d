"""The coordinator's decisions: when the view changes, and when the job ends."""

from collections.abc import Sequence

from pscluster.common.model.plan import Plan
from pscluster.common.model.tensors import Floats, Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.modes import MODES
from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.admission import Admission, dismiss
from pscluster.psserver.coordinator.event_text import busy_with, change_waits_for, listing, view_note
from pscluster.psserver.coordinator.membership import Quorum, last_holders_leave, quorum, to_leave_out
from pscluster.psserver.coordinator.planner import held_by, table_of
from pscluster.psserver.coordinator.proposer import Proposer
from pscluster.psserver.coordinator.results import Results
from pscluster.psserver.coordinator.roster import Roster, RosterEntry
from pscluster.psserver.coordinator.saves import Saves
from pscluster.psserver.coordinator.view_change import ViewChange
from pscluster.psserver.coordinator.watchdog import MAX_FRUITLESS_VIEWS, Wait, Watchdog

SETTLE_SECONDS = 0.5
"""Steps run for so long after a view change before one that can wait: a join, new shares, new copies."""
STUCK_VIEWS = 3
"""After so many view changes without a finished step, a bad link is cured even at a checkpoint's cost."""
REGISTRY_PATIENCE = 2.0
"""How long the job's last checkpoint waits for the registry to store its view."""


class Coordinator:
    def __init__(self, settings: e.Settings, last: View | None, saved: int, now: float) -> None:
        """`last` is the view in the registry, and `saved` the step of the newest checkpoint."""
        self.settings = settings
        self.roster = Roster(settings.cluster)
        self.view, self.saved = last, saved
        self.change: ViewChange | None = None
        self.active = False
        self.has_run = last is not None
        self.step = 0
        self.obstacle: str | None = None
        self.stopping: e.Interrupt | None = None
        self.ended: e.End | None = None
        self._admission = Admission(settings, self.roster)
        self._proposer = Proposer(settings, last)
        self._results = Results()
        self._saves: Saves | None = None
        self._holders = table_of(last) if last else []
        """Who has each chunk. Until a view is restored, that is not what its placement says."""
        # The last coordinator may have died half-way through a rollback. A new view makes that harmless.
        self._urgent = ["a new coordinator took over"] if last else []
        self._causes: list[str] = []
        self._halting = False
        self._disk_jobs = self._earlier_commits = 0
        self._clock = Watchdog(settings.cluster, now)
        self._paused_at = self._activated_at = self._proposed_at = self._saved_at = now
        self._now = now
        self._out: list[e.Effect] = []
        for member in last.members.values() if last else ():
            self.roster.entries[member.id] = RosterEntry(member, now, awaited=True)

    def handle(self, event: e.Event, now: float) -> list[e.Effect]:
        """Raises `Refused` for a message that no correct member sends."""
        self._now, self._out = now, []
        if self.ended:
            if isinstance(event, e.Heard) and isinstance(event.message, m.Hello):
                self._out.append(Send(event.sender, m.Stop(self.ended.outcome)))
            return self._out
        match event:
            case e.Heard(sender, m.Beat() as beat) if sender in self.roster.entries:
                self._beat(self.roster.entries[sender], beat)
                return self._out
            case e.Heard(sender, message, arrays):
                self._heard(sender, message, arrays)
                if isinstance(message, m.Part | m.Fetch | m.SaveRows | m.FetchRows):
                    return self._out
            case e.Disconnected(member) if member in self.roster.entries:
                self.roster.entries[member].connected = False
            case e.Registered(members):
                self.roster.registered = members
            case e.Published(number) if self.change and number == self.change.view.number:
                self._emit(self.change.published())
            case e.Found(number, step):
                self._disk_jobs -= 1
                if self.change and number == self.change.view.number:
                    self._found(self.change, step)
            case e.Committed():
                self._committed(event)
            case e.Interrupt() if not self.stopping:
                self._interrupt(event)
            case e.Tick():
                self._watch_deadlines()
        if not self.ended:
            self._reconsider()
        return self._out

    @property
    def model(self) -> Model | None:
        return self._admission.model

    @property
    def steps(self) -> int:
        """The step at which the job ends; 0 until a worker has said."""
        return 0 if self.model is None else self.view.last_step(self.model) if self.view else self.model.steps

    @property
    def winding_up(self) -> bool:
        """Whether the job is about to lose its servers or its lone worker, and must save what they hold."""
        return bool(self.stopping) or last_holders_leave(self.roster, self.view, self._now)

    def _emit(self, effects: Sequence[e.Effect]) -> None:
        """For the effects of view changes and saves, which count as progress."""
        self._disk_jobs += sum(isinstance(effect, e.Commit | e.FindCheckpoint) for effect in effects)
        self._clock.moved_at = self._now if effects else self._clock.moved_at
        self._out += effects

    def _pass_on(self, effects: Sequence[e.Effect]) -> None:
        for effect in effects:
            if isinstance(effect, e.End):
                self._end(effect.outcome, effect.reason)
            else:
                self._out.append(effect)

    def _note(self, kind: str, text: str, **facts: object) -> None:
        self._out.append(e.Note(kind, text, facts))

    def _end(self, outcome: m.Outcome, reason: str = "") -> None:
        if not self.ended:
            self.ended = e.End(outcome, reason)
            self._out += [*(self._saves.abandon() if self._saves else ()), self.ended]

    def _stop(self, detail: str) -> None:
        failure = self.stopping.failure if self.stopping else None
        self._end("failed" if failure else "interrupted", f"{failure}; {detail}" if failure else detail)

    # What members say.

    def _heard(self, sender: str, message: m.Message, arrays: Sequence[Floats]) -> None:
        if isinstance(message, m.Hello) and message.member.id == sender:
            return self._hello(message)
        entry = self.roster.entries.get(sender)
        if entry is None:
            raise Refused("a message from a stranger")
        entry.heard = self._now
        if isinstance(message, m.Ready):
            self._pass_on(self._admission.ready(entry, message, self.view))
        elif isinstance(message, m.Leave):
            entry.leaving = True
        elif not isinstance(message, m.InView):
            raise Refused(f"an unexpected {type(message).__name__}")
        elif self.change and message.view == self.change.view.number and self.change.view.seat(sender):
            self._heard_in_view(self.change, entry, message, arrays)

    def _heard_in_view(
        self, change: ViewChange, entry: RosterEntry, message: m.InView, arrays: Sequence[Floats]
    ) -> None:
        sender = entry.member.id
        match message:
            case m.Holding():
                self._emit(change.holding(sender, message))
            case m.Fetch(view, stamp, chunk) if change.source == "checkpoint" and chunk in self._plan.chunks:
                self._emit([e.Load(sender, view, stamp, chunk)])
            case m.FetchRows() if change.source == "checkpoint" and self.model:
                if message.table >= len(self.model.tables):
                    raise Refused("a fetch of what is not here")
                self._emit([e.LoadRows(sender, message, len(change.view.placement))])
            case m.Restored():
                if change.restored(sender):
                    self._restored(change)
            case m.Part() if self._saves:
                self._emit(self._saves.part(sender, message, arrays))
            case m.SaveRows() | m.RowsSaved() if self._saves:
                self._emit(self._saves.rows(sender, message, arrays))
            case m.Full(_, reason):
                if not self.stopping:
                    self._interrupt(e.Interrupt(f"{entry.member.name} is out of memory: {reason}"))
            case m.Missed() if self._saves:
                self._emit(self._saves.missed(message))
            case m.Evaluated() if entry.member.role == "worker":
                self._pass_on(self._results.evaluated(change.view, sender, message, self.steps))
                self._finish_if_done()
            case m.Broken(view, peer) if peer in change.view.members:
                self._broken(entry, self.roster.entries[peer], view)
            case m.Quit(_, step):
                self._proposer.early_end = step
                self._urgent.append(
                    f"the script of {entry.member.name} ended at step {step}, so the job does"
                )
            case m.NonFinite(_, step):
                if self.model and step not in self._proposer.skipped:
                    self._urgent.append(f"step {step} is skipped")
                    self._pass_on(self._proposer.skip(change.view, message, self.model))
            case _:
                raise Refused(f"an unexpected {type(message).__name__}")

    def _hello(self, hello: m.Hello) -> None:
        member = hello.member
        known = self.roster.entries.get(member.id)
        if known and known.ready and self.view and self.view.seat(member.id):
            self._urgent.append(f"{member.name} connected again")  # Messages may have been lost meanwhile.
        self._pass_on(self._admission.hello(hello, self._now))

    def _beat(self, entry: RosterEntry, beat: m.Beat) -> None:
        # A lone worker answers a view change only between two steps, and has the only copy of the model.
        awaited = self.active or bool(self.change and entry.member.id in self.change.unanswered)
        if beat.moved != entry.beat.moved or (beat.state in m.BUSY and awaited):
            self._clock.moved_at = self._now
        if (beat.step, beat.state, beat.moved) != (entry.beat.step, entry.beat.state, entry.beat.moved):
            entry.at_step_since = self._now
        entry.beat, entry.heard = beat, self._now
        if self.view and self.active and (own := [r for r in beat.records if r.view == self.view.number]):
            self.step = max(self.step, own[-1].step)
            self._clock.stepped(self._now)
            sync = self.view.sync
            if not (MODES[sync.mode].hands_out_batches or self.view.solo or self.settings.local_data):
                self._proposer.balancer.observe(entry.member.id, own, self.view.number, sync.period)

    def _broken(self, reporter: RosterEntry, peer: RosterEntry, view: int) -> None:
        if peer.dismissed:
            return
        self._urgent.append(f"the link from {reporter.member.name} to {peer.member.name} broke")
        if self.roster.absence(peer.member.id, self._now):
            return  # The link is not to blame. The view must change even so, should the peer come back.
        ends = self.roster.strike(reporter.member.id, peer.member.id, view, self._now)
        stuck = self._clock.fruitless >= STUCK_VIEWS
        if blamed := to_leave_out(ends, self.roster, self._holders, self._now, stuck=stuck):
            self.roster.bar(blamed, self._now)

    # View changes.

    def _reconsider(self) -> None:
        roster, now = self.roster, self._now
        self._pass_on(self._admission.dismiss_leavers(self.view))
        roster.lift_bans(now)
        waited = now - self._clock.blocked_at if self.obstacle else 0.0
        if self.stopping and self.view and all(roster.is_dead(seat.member.id) for seat in self.view.servers):
            return None if self._disk_jobs else self._give_up_saving("nobody is left who holds the model")
        needed = not self.winding_up
        found = quorum(
            self.settings, roster, self.view, self._holders, now, waited=waited, need_worker=needed
        )
        self._pass_on(self._admission.report_losses(found.lost))
        obstacle = found.obstacle or (None if self.model else "a worker to say what the model is")
        if obstacle and not self.obstacle:
            self._clock.blocked_at = self._now
        self.obstacle = obstacle
        if obstacle or self.model is None:
            return
        if self.view is None:
            return self._change(found, self.model, [])
        left = [f"{self.view.members[i].name} left ({why})" for i, why in found.lost.items()]
        leaving = [entry.member.name for entry in roster.leavers()]
        if leaving and self.active:
            left.append(f"{listing(leaving)} asked to leave")
        if left or self._urgent:
            self._change(found, self.model, left or self._urgent)
        elif self.active and now - self._activated_at > SETTLE_SECONDS and self.step < self.steps:
            proposal = self._proposer.better(self.view, found, self.model, now)
            if proposal:
                self._publish(proposal[0], self.model, [proposal[1]])

    def _change(self, found: Quorum, model: Model, causes: list[str]) -> None:
        if not self._clock.allows_another_view():
            return self._end("failed", f"no step finished in {MAX_FRUITLESS_VIEWS} views; last, {causes[0]}")
        if self.view and self.stopping and model.tables:  # Copies that were under way may not fit.
            self.view = held_by(self.view, self._holders)
        view = self._proposer.needed(self.view, found, model)
        self._publish(view, model, causes, since=self._clock.stepped_at if found.lost else self._now)

    def _publish(self, view: View, model: Model, causes: list[str], since: float | None = None) -> None:
        if self.active or not self.change:
            self._causes, self._paused_at = [], self._now if since is None else since
        self._causes += [cause for cause in causes if cause not in self._causes]
        for member_id, member in view.members.items() if self.view else ():
            if self.view and not self.view.seat(member_id):
                self._note("joined", f"{member.name} on {member.host} joined", member=member.name)
        if self.change is None:
            self._plan: Plan = Plan(model.tensors, view.chunk_values)
        self._emit([*(self._saves.abandon() if self._saves else ()), e.Publish(view)])
        self._earlier_commits += len(self._saves.committing) if self._saves else 0
        self.view, self.change, self._proposed_at = view, ViewChange(view, model, self._plan), self._now
        self.active = self._halting = False
        self._saves, self._results, self._urgent = None, Results(), []
        members = set(view.members)
        self._holders = [[holder for holder in row if holder in members] for row in self._holders]
        self.roster.forget_departed(members)

    def _found(self, change: ViewChange, step: int | None) -> None:
        self.saved = step or 0
        if self.stopping:
            self.step = max(self.step, self.saved)  # A resumed job may stop before it has loaded.
            self._stop("there was nothing new to save")
        elif step is None and not change.view.workers:
            self._hand_back()
        else:
            self._emit(change.found(step))

    def _restored(self, change: ViewChange) -> None:
        assert self.model is not None
        view, step = change.view, change.stamp.step
        redone = max(self.step, change.newest_step, step) - step
        self.step, self._holders = step, table_of(view)
        self._saves = Saves(view, self.model, self._plan, self.settings.checkpoints)
        if self._halting or self.winding_up:
            self._halting = True
            return self._emit(self._saves.arm(step))
        if not view.workers:
            return self._urgent.append("the view has no worker")
        if view.end is not None and step > view.end:  # In async mode, other groups went on meanwhile.
            self._proposer.early_end = step
            return self._urgent.append(f"the job ends at step {step}")
        self.active, self._activated_at, self._clock.stepped_at = True, self._now, self._now
        self._saved_at = self._saved_at if self.has_run else self._now
        self.has_run = True
        self._proposer.balancer.restart(self._now)
        self._emit(self._saves.start(step, self.saved, timed=bool(self.settings.checkpoint_seconds)))
        self._emit([Send(member, m.Activate(view, change.stamp)) for member in view.members])
        self._out.append(view_note(change, self._causes, self._now - self._paused_at, redone))
        self._pass_on(self._admission.dismiss_relieved(view))

    # Saving and ending.

    def _committed(self, committed: e.Committed) -> None:
        self._disk_jobs, self._clock.moved_at = self._disk_jobs - 1, self._now
        step, self._saved_at = committed.stamp.step, self._now
        if committed.error and not self._results.final_error:
            self._note("error", f"step {step} could not be saved: {committed.error}", step=step)
        elif not committed.error:
            self.saved = step
        if self._earlier_commits:  # They come first, and may have this view's stamp but not its state.
            self._earlier_commits -= 1
            return
        if self._saves is None or committed.stamp not in self._saves.committing:
            return
        self._emit(self._saves.committed(committed.stamp))
        if self._halting and step == self.step:
            if self.stopping:
                self._stop(committed.error or f"a checkpoint holds step {step}")
            else:
                self._hand_back()
        elif step == self.steps and self.active:
            self._results.final_saved, self._results.final_error = not committed.error, committed.error or ""
            if committed.error:  # The servers keep the model while the user makes room.
                self._clock.unsaved_at = self._clock.unsaved_at or self._now
            self._finish_if_done()

    def _hand_back(self) -> None:
        """The last servers leave. Whoever comes next starts from the checkpoint."""
        self._halting = False
        self._urgent.append("the last server left")
        self._pass_on([dismiss(entry) for entry in self.roster.leavers()])

    def _finish_if_done(self) -> None:
        if self._results.complete:
            self._end("failed" if self._results.failure else "finished", self._results.failure)

    def _interrupt(self, interrupt: e.Interrupt) -> None:
        self.stopping, self._clock.moved_at = interrupt, self._now
        self._urgent.append("the job is stopping")
        if self.view is None:
            self._stop("no step had been taken")
        elif self._results.final_saved:
            self._stop("the model is saved")

    def _give_up_saving(self, why: str) -> None:
        if self.saved >= self.step:
            self.step = self.saved
            self._stop(f"a checkpoint holds step {self.saved}" if self.saved else "no step had been taken")
        else:
            self._stop(f"no checkpoint could be taken: {why}")

    def _wait(self) -> Wait:
        if self._disk_jobs:
            return "disk"
        if self.stopping:
            return "stop"
        if self.obstacle or self.change is None:
            return "members" if self.view else "start"
        if self._results.final_error and self._saves and not self._saves.is_armed(self.steps):
            return "room"
        return "registry" if self.change.phase == "publishing" else "messages"

    def _watch_deadlines(self) -> None:
        wait, change, now, unstored = self._wait(), self.change, self._now, self._now - self._proposed_at
        if overdue := self._clock.overdue(wait, now, bool(self.obstacle)):
            text = f"waited {overdue.after} for {self.waiting_for()}"
            if wait == "stop":
                self._give_up_saving(text)
            elif not overdue.fatal:
                self._urgent.append(text)
            elif wait in ("members", "registry", "messages") and self.step > self.saved:
                self._interrupt(e.Interrupt(text))
            else:
                self._end("failed", text)
        elif wait == "room" and self._saves and now - self._clock.moved_at > 1:
            self._emit(self._saves.arm(self.steps, with_state=False))
        elif self.active and self._saves and self.step > self.saved:
            if 0 < self.settings.checkpoint_seconds < now - self._saved_at:
                self._emit(self._saves.arm_soon(self.step))
        elif change and change.phase == "publishing" and self.winding_up and unstored > REGISTRY_PATIENCE:
            # No step is taken in this view, so it does no harm if another coordinator reuses its number.
            self._halting = True
            self._emit(change.published())
        if self.active or (self.view and self.view.solo):
            self._pass_on(self._admission.dismiss_stuck(self.view, now))

    def waiting_for(self) -> str | None:
        """What keeps steps from being finished right now, in words."""
        if self.ended:
            return None
        if self.obstacle or self.change is None:
            return self.obstacle
        busy = busy_with(self.roster.seated(self.view))
        if busy and self.change.phase == "asking" and self.change.view.solo:
            return f"{busy}, since only that worker has the model" + (" to save" if self.winding_up else "")
        if reason := change_waits_for(self.change):
            return reason
        if self._results.final_error:
            return f"the model to be saved, which failed: {self._results.final_error}"
        if self._halting or self._results.final_tested:
            return f"step {self.step} to be written to disk"
        if self._now - self._clock.stepped_at < 1:
            return None
        return busy or f"the servers' replies at step {self.step}"
