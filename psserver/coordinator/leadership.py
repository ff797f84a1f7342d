"""A coordinator while it leads: the loop that feeds its state machine and carries out the effects."""

import contextlib
import json
import logging
import time

from pscluster.common.errors import EXIT_STATUS, Ended
from pscluster.common.member_link import Reminder
from pscluster.common.model.tensors import ENDLESS
from pscluster.common.net.transport import Listener, wait
from pscluster.common.node import Charter, NodeConfig, OnProgress
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.view import View
from pscluster.common.registry.base import Deposed, Registry, Unavailable
from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.checkpoint import newest_manifest, newest_step, stored_frozen
from pscluster.common.stored.run_events import Failure
from pscluster.common.stored.runfolder import RunFolder, read_lines, write_atomically
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.causes import Causes
from pscluster.psserver.coordinator.checkpoint_io import CheckpointIO, DiskAnswer
from pscluster.psserver.coordinator.inbox import Inbox
from pscluster.psserver.coordinator.liveness import Liveness, runs_on
from pscluster.psserver.coordinator.machine import Coordinator
from pscluster.psserver.coordinator.status import describe, shown_step
from pscluster.psserver.monitor.history import History
from pscluster.psserver.monitor.status_file import StatusFile
from pscluster.psserver.monitor.tensorboard import TensorBoard
from pscluster.psserver.monitor.web.endpoint import StatusEndpoint

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
TELL_WAIT_SECONDS = 4.0
"""A wait is put in the log when it has lasted so long."""
FAREWELL_SECONDS = 2.0


def _broke_off(folder: RunFolder) -> tuple[int, int] | None:
    """Returns `CoordinatorSettings.broke_off`, as the ends of the run's earlier jobs tell it."""
    found = None
    for event in read_lines(folder.events):
        if event.get("kind") == "end":
            found = None if event.get("state") == "finished" else event.get("broke_off", found)
    return (found[0], found[1]) if found and found[0] == newest_step(folder.checkpoints) else None


def _settings(spec: JobSpec, charter: Charter, folder: RunFolder, first_view: int) -> e.CoordinatorSettings:
    share = -(-spec.train.batch // spec.sync.workers_per_batch(charter.workers))
    manifest = newest_manifest(folder.checkpoints) if spec.script else None
    seed = (manifest and manifest.script_seed) or charter.script_seed
    stored = tuple(tensor.name for tensor in manifest.tensors) if manifest else ()
    ends = [event.get("state") for event in read_lines(folder.events) if event.get("kind") == "end"]
    finished = manifest.step if manifest and ends[-1:] == ["finished"] else None
    return e.CoordinatorSettings(
        spec.cluster,
        charter.workers,
        charter.servers,
        m.Welcome(
            charter.job,
            charter.data,
            share,
            charter.trial,
            seed,
            not charter.servers,
            charter.workers,
            stored,
            finished,
        ),
        charter.expected,
        spec.checkpoint.cadence,
        charter.alone_if_faster,
        bool(spec.data and spec.data.local),
        first_view,
        checkpoint_seconds=60 * spec.checkpoint.minutes,
        script=bool(spec.script),
        reserve=charter.reserve,
        tied=charter.tied,
        broke_off=_broke_off(folder) if spec.script else None,
        frozen=(manifest and manifest.frozen) or "",
        stored_frozen=stored_frozen(folder.checkpoints),
    )


class Leadership:
    """Owns the `Coordinator`, the run's folder and the status page. It is made after the election."""

    def __init__(
        self,
        config: NodeConfig,
        spec: JobSpec,
        listener: Listener,
        registry: Registry,
        inbox: Inbox,
        on_progress: OnProgress,
        last: View | None,
        *,
        successor: bool,
    ) -> None:
        """`last` is the view in the registry. A `successor` knows that another has led this run before it."""
        charter, cluster = config.charter, spec.cluster
        assert charter is not None
        self._config, self._spec, self._on_progress = config, spec, on_progress
        self._listener, self._network, self._registry, self._inbox = (
            listener,
            listener.network,
            registry,
            inbox,
        )
        self._folder = folder = RunFolder(charter.out, charter.out_link)
        settings = _settings(spec, charter, folder, last.number + 1 if last else 1)
        if last and not successor and not registry.members & last.members.keys():
            last = None  # It was left by an earlier run of the same name.
        self._takes_over = bool(last) or successor
        self._earlier_result = folder.read_result() if successor else None
        """There is one if the last coordinator died between recording the end and announcing it."""
        self._history, self._tensorboard = History(folder, spec.train.display), TensorBoard(folder)
        step = self._history.train[-1]["step"] if self._takes_over and self._history.train else 0
        self._machine = Coordinator(settings, last, newest_step(folder.checkpoints), time.monotonic(), step)
        self._liveness = Liveness(cluster.session_timeout, self._runs_here, time.monotonic())
        self._disk = CheckpointIO(folder, spec.checkpoint.keep, inbox.post)
        self._status_file, former_port = StatusFile(folder), folder.former_port()
        self._endpoint = StatusEndpoint(
            cluster.status_address, cluster.status_port, former_port, listener.address, cluster.port_range
        )
        self._unpublished: View | None = None
        self._waiting: tuple[str | None, float, bool] = (None, 0.0, False)
        """What the job waits for, since when, and whether the log has said so."""
        self._causes = Causes(folder)
        self._failure: Failure | None = None

    def run(self) -> None:
        """Leads the job to its end and raises `Ended`, or raises `Deposed` if another takes over."""
        self._announce()
        self._finish(self._lead())

    def _announce(self) -> None:
        config, history = self._config, self._history
        if self._takes_over:
            cause = f" after {config.note}" if config.note else ""
            text = f"{config.name} on {config.host} took over{cause}"
            history.note("coordinator", text, member=config.name, job_id=config.job_id)
        else:
            text = f"{self._spec.name} starts; its status is at {self._endpoint.url}"
            history.note("start", text, job_id=config.job_id)
        if self._registry.notice:
            history.note("warning", self._registry.notice)
        self._endpoint.run = {"id": str(next(read_lines(self._folder.events), {}).get("time"))}
        self._show()
        self._endpoint.start()
        with contextlib.suppress(OSError):
            write_atomically(self._folder.status_url, self._endpoint.url + "\n")

    def _lead(self) -> e.End:
        machine, registry, listener = self._machine, self._registry, self._listener
        if self._earlier_result:
            self._feed(e.End(self._earlier_result["state"], self._earlier_result.get("reason") or ""))
        next_tick, members, reminder, arrivals = 0.0, None, Reminder(), 0
        while not machine.ended:
            if machine.winding_up and (machine.stopping or self._inbox.leaving):
                reminder.tell("the job's last checkpoint")
            elif time.monotonic() > self._inbox.leave_at:
                raise Ended(0, "it was asked to leave")
            if not registry.leader or registry.leader.id != self._config.id:
                raise Deposed
            if registry.members is not members:
                members = registry.members
                self._feed(e.Registered(members))
            self._hear()
            while self._inbox.items and not machine.ended:
                self._take(self._inbox.items.popleft())
            if time.monotonic() >= next_tick:
                pulses = self._liveness.judge(listener.pulses(), machine.step, time.monotonic())
                before, arrivals = arrivals, self._network.paths.arrivals
                self._feed(e.Tick(arriving=arrivals > before, pulses=pulses))
                self._show()
                next_tick = time.monotonic() + TICK_SECONDS
            self._publish()
            if not machine.ended:
                wait([listener], self._inbox.waker, next_tick - time.monotonic())
        return machine.ended

    def _hear(self) -> None:
        machine = self._machine
        for sender, message, arrays in self._listener.receive():
            if isinstance(message, m.Raised) and (entry := machine.roster.entries.get(sender)):
                self._causes.raised(entry.member.name, message, machine.step)
                continue
            self._feed(e.Heard(sender, message, arrays))
            if isinstance(message, m.Beat) and sender in machine.roster.entries:
                workers = [seat.member.id for seat in machine.view.workers] if machine.view else []
                self._history.beat(sender, message, workers, machine.planned_steps or machine.step)
        for member in self._listener.lost():
            self._feed(e.Disconnected(member))

    def _runs_here(self, member_id: str) -> bool:
        entry = self._machine.roster.entries.get(member_id)
        return entry is not None and runs_on(self._config.host, entry.member)

    def _take(self, item: DiskAnswer | e.Interrupt) -> None:
        if isinstance(item, BaseException):
            raise item
        if isinstance(item, Send | e.Note):
            self._do(item)
        else:
            self._feed(item)

    def _feed(self, event: e.Event) -> None:
        try:
            effects = self._machine.handle(event, time.monotonic())
        except Refused as why:
            return self._network.refuse(why)
        for effect in effects:
            self._do(effect)
        self._history.pacing.follow(
            self._machine.view if self._machine.views.active else None, time.monotonic()
        )

    def _do(self, effect: e.Effect) -> None:
        match effect:
            case Send(to, message, arrays):
                self._listener.send(to, message, arrays)
            case e.Publish(view):
                self._unpublished = view
            case e.Note(kind, text, facts):
                self._history.note(kind, text, **facts)
                if kind == "view":
                    if not facts["seamless"]:  # Otherwise the workers are ahead of that step, and stay so.
                        self._history.roll_back(facts["step"])
                    self._history.forget(self._machine.roster.entries)
                    self._on_progress(facts["step"])
            case e.Tested(step, totals):
                self._history.tested(step, totals)
            case e.End():
                pass
            case _:
                self._disk.submit(effect)

    def _publish(self) -> None:
        view = self._unpublished
        if view:
            with contextlib.suppress(Unavailable):
                self._registry.publish_view(view)
                self._unpublished = None
                self._feed(e.Published(view.number))

    def _show(self) -> None:
        """Updates the status, and logs a wait that has lasted for long."""
        machine, history, now = self._machine, self._history, time.monotonic()
        at_end = self._spec.script and machine.step == machine.steps
        waiting_for = (
            machine.waiting_for() if not machine.views.active or machine.views.obstacle or at_end else None
        )
        reason, since, told = self._waiting
        if waiting_for != reason:
            self._waiting = waiting_for, since if reason and not told else now, False
        elif reason and not told and now - since > TELL_WAIT_SECONDS:
            self._waiting = reason, since, True
            history.note("waiting", f"waiting for {reason}")
        history.pacing.forecast.note(shown_step(machine), now)
        self._endpoint.show(
            describe(self._spec, self._config, machine, history, self._network.refused, self._failure),
            {"train": [*history.train], "test": [*history.tests], "events": [*history.events]},
        )
        if not (machine.ended or self._earlier_result):
            self._status_file.refresh(self._endpoint.status)
        self._tensorboard.add(history.fresh)
        history.fresh.clear()

    def _finish(self, end: e.End) -> None:
        """Writes the result to the disk, and only then tells the members that they may go."""
        machine, history, folder = self._machine, self._history, self._folder
        self._disk.close(FAREWELL_SECONDS)
        if self._earlier_result:
            self._failure = Failure(end.reason, self._earlier_result.get("traceback"))
        else:
            self._failure = Failure(end.reason)
            if end.outcome == "failed":
                self._failure = self._causes.explain(end.reason, machine.step)
            reason, traceback = self._failure
            if machine.view and machine.step == machine.steps:
                history.close_last_steps(machine.step, [seat.member.id for seat in machine.view.workers])
            history.close_logs()
            seconds = history.seconds
            text = f"{end.outcome} at step {machine.step} after {seconds:.1f} s"
            facts: dict[str, object] = {"state": end.outcome} | ({"refused": True} if end.refused else {})
            if machine.view and machine.model and machine.view.end not in (None, ENDLESS):
                facts["broke_off"] = machine.view.end, machine.model.steps
            history.note("end", f"{text}: {reason}" if reason else text, **facts)
            self._show()
            try:
                folder.write_result(
                    end.outcome, machine.step, seconds, history.metrics, reason, history.choices, traceback
                )
                write_atomically(folder.last_status, json.dumps(self._endpoint.status) + "\n")
            except OSError as error:
                log.warning("cannot write the result to %s: %s", folder.path, error.strerror)
        for member in machine.roster.entries:
            self._listener.send(member, m.Stop(end.outcome))
        if self._earlier_result:
            self._show()
        self._endpoint.run = self._endpoint.run | {"report": str(folder.report)}
        self._endpoint.finish(FAREWELL_SECONDS)
        self._tensorboard.close()
        deadline = time.monotonic() + FAREWELL_SECONDS
        staying = {member for member, entry in machine.roster.entries.items() if entry.connected}
        while staying and time.monotonic() < deadline:
            wait([self._listener], self._inbox.waker, TICK_SECONDS)
            for received in self._listener.receive():
                self._feed(e.Heard(*received))
            staying.difference_update(self._listener.lost())
        try:
            self._registry.remove_job()
        except Unavailable as why:
            log.warning("the job's entries stay in the registry: %s", why)
        raise Ended(EXIT_STATUS[end.outcome], end.reason or end.outcome)
