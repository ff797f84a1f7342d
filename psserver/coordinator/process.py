"""A coordinator process: the election, sockets, clock and files around the state machine."""

import contextlib
import json
import logging
import math
import signal
import time
from collections import deque
from urllib.parse import urlsplit

from pscluster.common.errors import EXIT_STATUS, Ended, JobFailed
from pscluster.common.member_link import Reminder
from pscluster.common.net.keys import Keys
from pscluster.common.net.transport import Listener, Network, Waker, wait
from pscluster.common.node import NodeConfig, OnProgress
from pscluster.common.protocol import messages as m
from pscluster.common.protocol.messages import Refused, Send
from pscluster.common.protocol.view import View
from pscluster.common.registry import address_towards, open_registry
from pscluster.common.registry.base import Deposed, Leader, Terms, Unavailable
from pscluster.common.spec.job import JobSpec
from pscluster.common.stored.checkpoint import newest_step, stored_script_seed
from pscluster.common.stored.runfolder import RunFolder, write_atomically
from pscluster.psserver.coordinator import events as e
from pscluster.psserver.coordinator.checkpoint_io import Disk, Outcome
from pscluster.psserver.coordinator.machine import Coordinator
from pscluster.psserver.coordinator.status import describe
from pscluster.psserver.monitor.history import History
from pscluster.psserver.monitor.tensorboard import TensorBoard
from pscluster.psserver.monitor.web.endpoint import StatusEndpoint

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
TELL_WAIT_SECONDS = 4.0
"""A wait is put in the log when it has lasted so long."""
FAREWELL_SECONDS = 2.0
LINGER_SECONDS = 2.0
"""After SIGTERM, it leads for so long yet. If all members have had that signal, it is needed to save."""


class CoordinatorProcess:
    """Signals: INT saves a checkpoint and ends the job, USR1 does so as a failure, and TERM only leaves."""

    def __init__(self, config: NodeConfig, on_progress: OnProgress) -> None:
        assert config.charter is not None
        self._config, self._charter, self._on_progress = config, config.charter, on_progress
        self._spec = JobSpec.model_validate_json(config.charter.job)
        self._folder = RunFolder(config.charter.out, config.charter.out_link)
        self._waker = Waker()
        self._inbox: deque[Outcome | e.Interrupt] = deque()
        self._leave_at = math.inf
        signal.signal(signal.SIGINT, lambda *_: self._post(e.Interrupt()))
        signal.signal(
            signal.SIGUSR1, lambda *_: self._post(e.Interrupt("a member could not be kept running"))
        )
        signal.signal(signal.SIGTERM, self._leave)
        cluster, keys = self._spec.cluster, Keys(config.secret, config.job_id)
        self._network = Network(
            config.id, keys, encrypt=self._charter.encrypt, link_timeout=cluster.link_timeout
        )
        self._address = config.address or address_towards(config.registry)
        self._listener = Listener(self._network, self._address, config.port, bind=config.bind)
        self._registry = open_registry(
            config.registry, config.job_id, keys, cluster.session_timeout, self._waker.wake
        )
        self._unpublished: View | None = None
        self._waiting: tuple[str | None, float, bool] = (None, 0.0, False)

    def run(self) -> None:
        """Ends by raising `Ended` or `JobFailed`."""
        try:
            self._take_office(self._campaign())
            self._finish(self._lead())
        except Deposed:
            raise JobFailed("another coordinator has taken over, or this one's session expired") from None
        finally:
            self._registry.close()
            self._network.close()

    def _post(self, item: Outcome | e.Interrupt) -> None:
        self._inbox.append(item)
        self._waker.wake()

    def _leave(self, *_: object) -> None:
        self._leave_at = min(self._leave_at, time.monotonic() + LINGER_SECONDS)
        self._waker.wake()

    def _campaign(self) -> bool:
        """Waits to be elected. Returns whether another coordinator was seen to lead."""
        cluster, registry, config = self._spec.cluster, self._registry, self._config
        timeouts = cluster.session_timeout, cluster.link_timeout, cluster.recovery_timeout
        terms = Terms(self._charter.encrypt, cluster.transport == "auto", *timeouts)
        registry.campaign(Leader(config.id, self._listener.endpoint, terms), config.replaces)
        fine_at, standby, told = time.monotonic(), False, False
        while not (registry.leader and registry.leader.id == config.id):
            now = time.monotonic()
            if registry.ended or self._leave_at < math.inf:
                raise Ended(0, "the job has ended" if registry.ended else "it was asked to leave")
            if self._inbox and not config.replaces:
                raise Ended(130, "it was interrupted before it led")
            if registry.leader and registry.leader.id != config.replaces and not standby:
                standby = True
                self._on_progress(None)
                log.info("standing by while %s leads", registry.leader.id)
            if not registry.problem or standby:
                fine_at = now
            elif now - fine_at > cluster.start_timeout:
                raise Ended(1, f"gave up after {cluster.start_timeout:g} s: {registry.problem}")
            elif now - fine_at > TELL_WAIT_SECONDS and not told:
                told = True
                log.warning("waiting: %s", registry.problem)
            wait([], self._waker, TICK_SECONDS)
        return standby

    def _read_view(self) -> View | None:
        deadline = time.monotonic() + self._spec.cluster.recovery_timeout
        while True:
            try:
                return self._registry.read_view()
            except Unavailable as why:
                if time.monotonic() > deadline:
                    raise JobFailed(str(why)) from None
                time.sleep(TICK_SECONDS)

    def _take_office(self, was_standby: bool) -> None:
        spec, charter, config, folder = self._spec, self._charter, self._config, self._folder
        last = self._read_view()
        first_view = last.number + 1 if last else 1
        successor = was_standby or bool(config.note)
        if last and not successor and not self._registry.members & last.members.keys():
            last = None  # It was left by an earlier run of the same name.
        self._earlier_result = folder.read_result() if successor else None
        sharing = spec.sync.workers_per_batch(charter.workers)
        share, seed = -(-spec.train.batch // sharing), stored_script_seed(folder.checkpoints)
        welcome = m.Welcome(
            charter.job, charter.data, share, charter.trial, seed or charter.script_seed, not charter.servers
        )
        settings = e.Settings(
            spec.cluster,
            charter.workers,
            charter.servers,
            welcome,
            charter.expected,
            spec.checkpoint.cadence,
            charter.alone_if_faster,
            bool(spec.data and spec.data.local),
            first_view,
            checkpoint_seconds=60 * spec.checkpoint.minutes,
            script=bool(spec.script),
        )
        self._machine = Coordinator(settings, last, newest_step(folder.checkpoints), time.monotonic())
        self._history, self._tensorboard = (
            History(folder, spec.train.display),
            TensorBoard(folder),
        )
        self._disk = Disk(folder, spec.checkpoint.keep, self._post)
        former_port = urlsplit(folder.read_status_url() or "").port or 0
        cluster = spec.cluster
        self._endpoint = StatusEndpoint(
            cluster.status_address, cluster.status_port, former_port, self._address
        )
        if last or successor:
            cause = f" after {config.note}" if config.note else ""
            self._history.note(
                "coordinator",
                f"{config.name} on {config.host} took over{cause}",
                member=config.name,
                job_id=config.job_id,
            )
            self._machine.step = self._history.train[-1]["step"] if self._history.train else 0
        else:
            self._history.note(
                "start", f"{spec.name} starts; its status is at {self._endpoint.url}", job_id=config.job_id
            )
        if self._registry.notice:
            self._history.note("warning", self._registry.notice)
        self._show()
        self._endpoint.start()
        with contextlib.suppress(OSError):
            write_atomically(folder.status_url, self._endpoint.url + "\n")

    def _lead(self) -> e.End:
        machine, registry, listener = self._machine, self._registry, self._listener
        if self._earlier_result:  # The last coordinator died between recording the end and announcing it.
            machine.ended = e.End(self._earlier_result["state"], self._earlier_result.get("reason") or "")
        next_tick, members, reminder = 0.0, None, Reminder()
        while not machine.ended:
            if machine.winding_up and (machine.stopping or self._leave_at < math.inf):
                reminder.tell("the job's last checkpoint")
            elif time.monotonic() > self._leave_at:
                raise Ended(0, "it was asked to leave")
            if not registry.leader or registry.leader.id != self._config.id:
                raise Deposed
            if registry.members is not members:
                members = registry.members
                self._feed(e.Registered(members))
            self._hear()
            while self._inbox and not machine.ended:
                self._take(self._inbox.popleft())
            if time.monotonic() >= next_tick:
                self._feed(e.Tick())
                self._show()
                next_tick = time.monotonic() + TICK_SECONDS
            self._publish()
            if not machine.ended:
                wait([listener], self._waker, next_tick - time.monotonic())
        return machine.ended

    def _hear(self) -> None:
        machine = self._machine
        for sender, message, arrays in self._listener.receive():
            self._feed(e.Heard(sender, message, arrays))
            if isinstance(message, m.Beat) and sender in machine.roster.entries:
                workers = [seat.member.id for seat in machine.view.workers] if machine.view else []
                self._history.beat(sender, message, workers, machine.model.steps if machine.model else 0)
        for member in self._listener.lost():
            self._feed(e.Disconnected(member))

    def _take(self, item: Outcome | e.Interrupt) -> None:
        if isinstance(item, BaseException):
            raise item
        if isinstance(item, e.End):
            self._machine.ended = item
        elif isinstance(item, Send | e.Note):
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

    def _do(self, effect: e.Effect) -> None:
        match effect:
            case Send(to, message, arrays):
                self._listener.send(to, message, arrays)
            case e.Publish(view):
                self._unpublished = view
            case e.Note(kind, text, facts):
                self._history.note(kind, text, **facts)
                if kind == "view":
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
        machine, history, now = self._machine, self._history, time.monotonic()
        at_end = self._spec.script and machine.step == machine.steps
        waiting_for = machine.waiting_for() if not machine.active or machine.obstacle or at_end else None
        reason, since, told = self._waiting
        if waiting_for != reason:
            self._waiting = waiting_for, since if reason and not told else now, False
        elif reason and not told and now - since > TELL_WAIT_SECONDS:
            self._waiting = reason, since, True
            history.note("waiting", f"waiting for {reason}")
        self._endpoint.show(
            describe(self._spec.name, self._config, machine, history, self._network.refused),
            {"train": [*history.train], "test": [*history.tests], "events": [*history.events]},
        )
        self._tensorboard.add(history.fresh)
        history.fresh.clear()

    def _finish(self, end: e.End) -> None:
        """The result is on the disk before any member hears that it may go."""
        machine, history, folder = self._machine, self._history, self._folder
        self._disk.close(FAREWELL_SECONDS)
        if not self._earlier_result:
            if machine.view and machine.step == machine.steps:
                history.close_last_steps(machine.step, [seat.member.id for seat in machine.view.workers])
            history.close_logs()
            seconds = time.time() - history.started
            text = f"{end.outcome} at step {machine.step} after {seconds:.1f} s"
            facts = {"state": end.outcome} | ({"refused": True} if end.refused else {})
            history.note("end", f"{text}: {end.reason}" if end.reason else text, **facts)
            self._show()
            try:
                folder.write_result(end.outcome, machine.step, seconds, history.metrics, end.reason)
                write_atomically(folder.last_status, json.dumps(self._endpoint.status) + "\n")
            except OSError as error:
                log.warning("cannot write the result to %s: %s", folder.path, error.strerror)
        for member in machine.roster.entries:
            self._listener.send(member, m.Stop(end.outcome))
        if self._earlier_result:
            self._show()
        self._endpoint.finish(FAREWELL_SECONDS)
        self._tensorboard.close()
        deadline = time.monotonic() + FAREWELL_SECONDS
        staying = {member for member, entry in machine.roster.entries.items() if entry.connected}
        while staying and time.monotonic() < deadline:
            wait([self._listener], self._waker, TICK_SECONDS)
            for received in self._listener.receive():
                self._feed(e.Heard(*received))
            staying.difference_update(self._listener.lost())
        try:
            self._registry.remove_job()
        except Unavailable as why:
            log.warning("the job's entries stay in the registry: %s", why)
        raise Ended(EXIT_STATUS[end.outcome], end.reason or end.outcome)
