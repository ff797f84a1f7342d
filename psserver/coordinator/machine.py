"""The coordinator as a state machine: events in, effects out, and no socket, clock or thread inside."""

from collections.abc import Sequence

from pscluster.common.model.tensors import ENDLESS, Floats, Model
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.download import FROZEN
from pscluster.common.protocol.messages import COORDINATOR, Refused, Send
from pscluster.common.protocol.view import View
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.admission import Admission
from pscluster.psserver.coordinator.checkpointing import Checkpointing
from pscluster.psserver.coordinator.evaluations import Evaluations
from pscluster.psserver.coordinator.event_text import listing
from pscluster.psserver.coordinator.membership import last_holders_leave, last_keepers
from pscluster.psserver.coordinator.results import Results
from pscluster.psserver.coordinator.roster import Roster, RosterEntry
from pscluster.psserver.coordinator.view_change import ViewChange
from pscluster.psserver.coordinator.views import Views
from pscluster.psserver.coordinator.waits import kind_of_wait, wait_in_words
from pscluster.psserver.coordinator.watchdog import Watchdog
from pscluster.psserver.coordinator.worker_files import WorkerFiles

REGISTRY_PATIENCE = 2.0
"""How long the job's last checkpoint waits for the registry to store its view."""


class Coordinator:
    """Passes each event to the part that it concerns, and decides when the job ends. `Leadership` calls it.

    `Admission` lets members into the `Roster`, `Views` decides when the view changes, `Checkpointing` follows
    the disk, and the `Watchdog` has the deadlines.
    """

    def __init__(
        self, settings: e.CoordinatorSettings, last: View | None, saved: int, now: float, step: int = 0
    ) -> None:
        """`last` is the view in the registry, and `saved` the step of the newest checkpoint."""
        self.settings = settings
        self.step = step
        """The newest step that the job is known to have finished."""
        self.stopping: e.Interrupt | None = None
        self.ended: e.End | None = None
        self.roster = Roster(settings.cluster, last, now)
        self._admission = Admission(settings, self.roster)
        self._clock = Watchdog(settings.cluster, now)
        self.views = Views(settings, self.roster, self._clock, last, now)
        self.saving = Checkpointing(settings, saved, now)
        self._files, self._evaluations = WorkerFiles(settings, self.roster), Evaluations()
        self._results = Results()
        self._now = now
        self._out: list[e.Effect] = []
        """The effects of the event that is being handled."""

    def handle(self, event: e.Event, now: float) -> list[e.Effect]:
        """Raises `Refused` for a message that no correct member sends."""
        self._now, self._out, change = now, [], self.views.change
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
                if isinstance(message, m.Part | m.Fetch | m.SaveRows | m.FetchRows | m.Read | m.Block):
                    self.views.proposer.tuner.files_moved(message, arrays)
                    return self._out  # These come by the thousand, and cannot make a new view necessary.
            case e.Disconnected(member):
                self.roster.disconnect(member)
            case e.Registered(members):
                self.roster.register(members)
            case e.Published(number) if change and number == change.view.number:
                self._advance(change.published())
            case e.Found():
                self._found(event)
            case e.Committed():
                self._committed(event)
            case e.FrozenStored() if change:
                self._advance(self._files.frozen_stored(change, event))
                self._advance(self.saving.saves.commit_whole() if self.saving.saves else [])
            case e.Interrupt():
                self._interrupt(event)
            case e.End():
                self.ended = event
            case e.Tick(arriving, pulses):
                self.roster.feel(pulses)
                mute = [entry for entry in self.roster.seated(self.view) if entry.is_mute(now)]
                if arriving or any(self._is_waited_for(entry) for entry in mute):
                    self._clock.moved(now)
                self._watch_deadlines()
        if not self.ended:
            self._reconsider()
        return self._out

    @property
    def view(self) -> View | None:
        return self.views.view

    @property
    def model(self) -> Model | None:
        return self._admission.model

    @property
    def steps(self) -> int:
        """The step at which the job ends, or 0 until a worker has declared the model."""
        if self.model is None:
            return 0
        return self.view.last_step(self.model) if self.view else self.model.steps

    @property
    def planned_steps(self) -> int | None:
        """The number of steps to show the user, or None if only the script knows when it will end."""
        if self.model is None or self.steps == ENDLESS:
            return None
        return self.steps if self.model.steps == ENDLESS else max(self.steps, self.model.steps)

    @property
    def winding_up(self) -> bool:
        """Whether the job is about to lose the last holders of a part of it, and must save what they hold."""
        if self.stopping or last_keepers(self.roster, self.views.keepers, self._now):
            return True
        return last_holders_leave(self.roster, self.view, self._now)

    def waiting_for(self) -> str | None:
        """Returns in words what keeps steps from being finished right now."""
        if self.ended:
            return None
        slow = self._now - self._clock.stepped_at >= 1
        mute = [entry.member.name for entry in self.roster.seated(self.view) if entry.is_mute(self._now)]
        if mute and slow and not self.views.obstacle:
            return f"{listing(mute)} to return from a call that holds Python's GIL"
        return wait_in_words(
            self.views, self.saving, self._results, self.roster, self.step, slow=slow, last=self.winding_up
        )

    def _advance(self, effects: Sequence[e.Effect]) -> None:
        """Emits the effects of a view change or a checkpoint, which show that the job is not stuck."""
        self.saving.count_jobs(effects)
        if effects:
            self._clock.moved(self._now)
        self._out += effects

    def _emit(self, effects: Sequence[e.Effect]) -> None:
        for effect in effects:
            if isinstance(effect, e.End):
                self._end(effect.outcome, effect.reason, refused=effect.refused)
            else:
                self._out.append(effect)

    # What members say.

    def _heard(self, sender: str, message: m.Message, arrays: Sequence[Floats]) -> None:
        entry, change = self.roster.entries.get(sender), self.views.change
        if isinstance(message, m.Hello) and message.member.id == sender:
            if entry and entry.ready and self.view and self.view.seat(sender):
                self.views.demand(f"{message.member.name} connected again")  # It may have missed messages.
            return self._emit(self._admission.hello(message, self.view, self._now))
        if entry is None:
            raise Refused("a message from a stranger")
        entry.hear(message, self._now)
        if isinstance(message, m.Ready):
            self._emit(self._admission.ready(entry, message, self.view))
        elif isinstance(message, m.Evaluate):
            self._out.append(Send(sender, self._evaluations.answer(message)))
        elif isinstance(message, m.Failed):
            self._interrupt(e.Interrupt(f"{entry.member.name} cannot run: {message.reason}"))
        elif isinstance(message, m.Probed):
            self.views.proposer.tuner.probes.answered(sender, message)
        elif isinstance(message, m.Shrink):
            self._emit(self._admission.shrink(entry.member, message.micro_batch))
        elif not isinstance(message, m.InView | m.Leave):
            raise Refused(f"an unexpected {type(message).__name__}")
        elif isinstance(message, m.InView) and change and change.concerns(sender, message):
            self._heard_in_view(change, entry, message, arrays)

    def _heard_in_view(
        self, change: ViewChange, entry: RosterEntry, message: m.InView, arrays: Sequence[Floats]
    ) -> None:
        sender, views, saves = entry.member.id, self.views, self.saving.saves
        match message:
            case m.Holding() | m.HoldsState():
                self._advance(change.holding(sender, message, halting=self.winding_up))
            case m.Read():
                self._advance([self._files.read(change, sender, message)])
            case m.Block(_, asked) if asked.reader != COORDINATOR or asked.file == FROZEN:
                self._advance(self._files.block(change, sender, message))
            case m.Offered() | m.Block() if saves:
                self._advance(saves.state(sender, message))
            case m.Fetch() | m.FetchRows() if change.source == "checkpoint":
                self._advance([change.load(sender, message)])
            case m.Restored():
                if change.restored(sender):
                    self._restored(change)
            case m.Part() if saves:
                self._advance(saves.part(sender, message, arrays))
            case m.SaveRows() | m.RowsSaved() if saves:
                self._advance(saves.rows(sender, message, arrays))
            case m.Missed() if saves:
                self._advance(saves.missed(message))
            case m.Full(_, reason):
                self._interrupt(e.Interrupt(f"{entry.member.name} is out of memory: {reason}"))
            case m.Evaluated() if entry.member.role == "worker":
                entry.has_ended |= message.step == self.steps
                self._emit(self._results.evaluated(change.view, sender, message, self.steps))
                self._finish_if_done()
            case m.Broken(view, peer) if peer in change.view.members:
                views.link_broke(entry, self.roster.entries[peer], view, self._now)
            case m.Quit(_, step, final):
                entry.has_ended |= final
                how = "has ended" if final else "has left its loop"
                views.end_at(step, f"the script of {entry.member.name} {how}", final=final)
            case m.Extend() if change.model.worker_state:
                views.end_at(ENDLESS, "the script has begun another loop", final=False)
            case m.Thaw(_, tensors) if change.model.updates_on_workers:
                views.thaw(change.view, sender, tensors)
            case m.Drifted(lags=True):
                views.demand(f"{entry.member.name} has fallen behind, so it leaves out some steps")
            case m.Drifted():
                views.demand(f"the weights of {entry.member.name} have drifted, so it takes the chief's")
            case m.Resend():
                views.resend(entry.member.name)
            case m.CannotPool(_, reason):
                views.demand(f"{entry.member.name} cannot sum on the GPU")
                self._emit(views.proposer.end_pool(entry.member, reason))
            case m.NonFinite(_, step) if change.view.overlaps:
                text = f"the gradient of {entry.member.name} was not finite at step {step}, and is left out"
                self._out.append(e.Note("skipped", text, {"workers": [entry.member.name], "step": step}))
            case m.NonFinite(_, step):
                if step not in views.proposer.skipped:
                    views.demand(f"step {step} is skipped")
                    self._emit(views.proposer.skip(change.view, message, change.model))
            case _:
                raise Refused(f"an unexpected {type(message).__name__}")

    def _is_waited_for(self, worker: RosterEntry) -> bool:
        """A lone worker answers a view change only between two steps, and has the only copy of the model."""
        change = self.views.change
        unanswered = change.unanswered | change.unanswered_workers if change else ()
        return self.views.active or worker.member.id in unanswered

    def _beat(self, entry: RosterEntry, beat: m.Beat) -> None:
        view, awaited = self.view, self._is_waited_for(entry) or beat.state == "saving"
        if beat.moved != entry.beat.moved or (beat.state in m.BUSY and awaited):
            self._clock.moved(self._now)
        downloads = beat.state in (m.DOWNLOADING, m.AWAITING_DOWNLOAD) and not self.stopping
        if downloads and not (view and self.roster.present("worker", self._now)):
            self._clock.blocked(self._now)  # The wait for workers counts from a download's last progress.
        entry.hear(beat, self._now)
        self.views.proposer.tuner.hear(entry.member.id, beat, self._now)
        if view and self.views.active and (own := [r for r in beat.records if r.view == view.number]):
            self.step = max(self.step, own[-1].step)
            self._clock.stepped(self._now)
            self.views.stepped(entry.member.id)
            self.views.proposer.observe(view, entry.member.id, own)

    # View changes.

    def _reconsider(self) -> None:
        """Runs after nearly every event, and publishes a new view if that is called for."""
        roster, views, now = self.roster, self.views, self._now
        self._emit(self._admission.dismiss_leavers(self.view, last_keepers(roster, views.keepers, now)))
        roster.lift_bans(now)
        if self.stopping and self.view and self._model_is_lost(self.view):
            if not self.saving.disk_jobs:
                self._give_up_saving("nobody is left who holds the model")
            return
        found, before = views.survey(self.model, now, winding_up=self.winding_up), views.change
        self._emit(self._admission.report_losses(found.lost))
        if views.obstacle or self.model is None:
            return
        self._emit(views.reconsider(found, self.model, self.step, now, bool(self.stopping)))
        if views.change is not before:
            self._clock.moved(now)
            self._out += self.saving.leave_view()
            self._files.leave_view()
            self._results = Results()

    def _model_is_lost(self, view: View) -> bool:
        averaging = self.model and self.model.updates_on_workers
        holders = view.workers if averaging else view.servers
        return all(self.roster.is_dead(seat.member.id) for seat in holders)

    def _found(self, found: e.Found) -> None:
        """The servers had no complete version, and the disk has now looked for a checkpoint."""
        change = self.views.change
        if change is None or found.view != change.view.number:
            return self.saving.found(found.step, current=False)
        self.saving.found(found.step, current=True)
        if self.stopping:
            self.step = max(self.step, self.saving.saved)  # A resumed job may stop before it has loaded.
            self._stop("there was nothing new to save")
        elif (found.step is None and not change.view.workers) or (
            self.winding_up and change.model.worker_state
        ):
            self._release_last_servers()
        else:
            self._advance(change.found(found.step))

    def _restored(self, change: ViewChange) -> None:
        """Every server has the chosen version. Steps go on from it, unless it is only to be saved."""
        views, view, step = self.views, change.view, change.stamp.step
        redone = 0 if change.is_seamless else max(self.step, change.newest_step, step) - step
        self.step = max(self.step, step) if change.is_seamless else step
        if redone:  # The next attempt at those steps may give another model.
            self._evaluations = Evaluations()
        views.restored(change)
        saves, last = self.saving.enter_view(change, self._files.awaits_frozen), view.last_step(change.model)
        if (self.saving.halting or self.winding_up) and not change.can_save_at_once:
            views.demand("the job must be saved")
        elif self.saving.halting or self.winding_up:
            self.saving.set_halting(True)
            self._advance([*self._files.store_frozen(change), *saves.arm(step, at_once=True)])
        elif not view.workers:
            views.demand("the view has no worker")
        elif not step and self._files.frozen_are_lost(change):  # Nothing has been trained with them.
            views.proposer.forget_frozen()
            views.demand("the worker whose frozen tensors were to be the job's is gone")
        elif step > last and change.model.worker_state and not view.final:
            views.end_at(ENDLESS, "the run was in a later loop of the script", final=False)
        elif step > last:  # In async mode, other groups went on meanwhile.
            views.end_at(step, f"the job ends at step {step}")
        else:
            self._advance(self.saving.start(step, self._now, first=not views.has_run))
            self._emit(self._files.activations(change))
            self._advance(views.activate(change, redone, self._now))
            self._emit(self._admission.dismiss_relieved(view))

    # Saving and ending.

    def _committed(self, committed: e.Committed) -> None:
        step, error = committed.stamp.step, committed.error
        self._clock.moved(self._now)
        if error and not self._results.final_error:
            self._out.append(e.Note("error", f"step {step} could not be saved: {error}", {"step": step}))
        if (effects := self.saving.committed(committed, self._now)) is None:
            return
        self._advance(effects)
        if self.saving.halting and self.views.change and step >= self.views.change.stamp.step:
            self.step = step  # Where the exchange overlaps, the workers have gone on since that version.
            if self.stopping:
                self._stop(error or f"a checkpoint holds step {step}")
            else:
                self._release_last_servers()
        elif step == self.steps and self.views.active:
            self._results.final_written(error)
            if error:  # The servers keep the model while the user makes room.
                self._clock.could_not_save(self._now)
            self._finish_if_done()
        elif not error and self.views.change and self.views.active:  # The disk may have been full before.
            self._advance(self._files.store_frozen(self.views.change))

    def _release_last_servers(self) -> None:
        """Lets the last holders leave. Whoever comes next starts from the checkpoint."""
        self.saving.set_halting(False)
        self.views.demand("the last holder of the model left")
        self._emit([entry.dismiss() for entry in self.roster.leavers()])

    def _finish_if_done(self) -> None:
        if self._results.complete:
            self._end("failed" if self._results.failure else "finished", self._results.failure)

    def _interrupt(self, interrupt: e.Interrupt) -> None:
        """Begins to stop the job, by way of a last view in which the model is saved."""
        if self.stopping:
            return
        self.stopping = interrupt
        self._clock.moved(self._now)
        self.views.demand("the job is stopping")
        if self.view is None:
            self._stop("no step had been taken")
        elif self._results.final_saved:
            self._stop("the model is saved")

    def _give_up_saving(self, why: str) -> None:
        if (saved := self.saving.saved) >= self.step:
            self.step = saved
            self._stop(f"a checkpoint holds step {saved}" if saved else "no step had been taken")
        else:
            self._stop(f"no checkpoint could be taken: {why}")

    def _stop(self, detail: str) -> None:
        failure = self.stopping.failure if self.stopping else None
        self._end("failed" if failure else "interrupted", f"{failure}; {detail}" if failure else detail)

    def _end(self, outcome: m.Outcome, reason: str = "", *, refused: bool = False) -> None:
        if not self.ended:
            self.ended = e.End(outcome, reason, refused)
            self._out += [*self.saving.leave_view(), self.ended]

    def _watch_deadlines(self) -> None:
        views, saving, change, now = self.views, self.saving, self.views.change, self._now
        wait = kind_of_wait(views, saving, self._results, self.steps, stopping=bool(self.stopping))
        unstored = now - views.proposed_at > REGISTRY_PATIENCE
        if overdue := self._clock.overdue(wait, now, bool(views.obstacle)):
            text = f"waited {overdue.after} for {self.waiting_for()}"
            if wait == "stop":
                self._give_up_saving(text)
            elif not overdue.fatal:
                views.demand(text)
            elif wait in ("members", "registry", "messages") and self.step > saving.saved:
                self._interrupt(e.Interrupt(text))
            else:
                self._end("failed", text)
        elif wait == "room" and saving.saves and now - self._clock.moved_at > 1:
            self._advance(self._files.store_frozen(change) if change else [])
            self._advance(saving.saves.arm(self.steps, with_state=False))
        elif views.active and self.step > saving.saved:
            self._advance(saving.arm_if_due(self.step, now))
        elif change and change.phase == "publishing" and self.winding_up and unstored:
            # No step is taken in this view, so it does no harm if another coordinator reuses its number.
            saving.set_halting(True)
            self._advance(change.published())
        if views.active or (self.view and self.view.solo) or (change and change.unanswered_workers):
            self._emit(self._admission.dismiss_stuck(self.view, now))
