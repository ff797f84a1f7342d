"""The launcher's loop while its job runs. It decides what a signal, a crash or a silence means."""

import contextlib
import math
import queue
import shlex
import signal
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pscluster.common.errors import JobFailed
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.hosts.remote_process import end_all
from pscluster.deploy.hosts.supervisor_link import SupervisorLink
from pscluster.deploy.launch.follower import POLL_SECONDS, Follower, Transcript, append_event
from pscluster.deploy.launch.outputs import HostOutputs, store_outputs
from pscluster.deploy.launch.run_copy import Piece
from pscluster.deploy.launch.standby import Standby
from pscluster.deploy.status.client import Status
from pscluster.deploy.stop_signals import ECHO_SECONDS, on_stop_signals
from pscluster.deploy.supervise.orders import (
    Collected,
    Entered,
    Exited,
    FilePiece,
    Output,
    Report,
    Signal,
    Standing,
    Started,
    StartMembers,
)

STOP_SECONDS = 7.0
"""A stopping job is killed when its coordinator has not said for so long that it is at work on that."""
DOUBT_SECONDS = 3.0
"""At the job's end, a deputy that may have taken over gets so long to say that it has not."""
STANDSTILL_SECONDS = 1.0
"""A longer turn of the loop means that the launcher itself stood still: after Ctrl-Z, or on a full pipe."""

News = tuple[SupervisorLink, Report | str | None] | Status | int
"""What a supervisor's link has delivered, a status, or the number of a signal."""


class JobEnding(NamedTuple):
    """What the monitor knows of a job's end. The coordinator may not have seen it, or may have died."""

    seconds: float
    stopped: bool
    """Whether the monitor told the job to stop, for the user or because of a failure."""
    failure: str | None
    refusal: str | None
    """Why a member cannot run. The others may finish before they are stopped, and the job still fails."""


class Monitor:
    """Runs a started job's supervisors until the job ends, and stops the job when it must.

    It owns the queue in which the links' threads, the status thread and the signal handlers put their news.
    All decisions are taken in the thread that calls `run`.
    """

    def __init__(
        self,
        links: Sequence[SupervisorLink],
        follower: Follower,
        cluster: ClusterSpec,
        *,
        script: bool = False,
        standby: Standby | None = None,
    ) -> None:
        """The first link's supervisor runs the coordinator, on this machine.

        A `script` may write files on its hosts, which are brought back at the end.
        """
        self._follower, self._folder, self._cluster = follower, follower.folder, cluster
        self._links, self._standby = links, standby
        self._transcript = Transcript(self._folder, follower.display)
        self._writing = [link for link in links if script and any(c.role == "worker" for c in link.members)]
        self._outputs = {link: HostOutputs(link, self._folder) for link in (*self._writing, *links[1:])}
        self._was_away = False
        """Whether the job has run without this launcher, so that any host may have output that is unsent."""
        self._events_before = b""
        """The run's events before the deputy's replace them."""
        self._awaits_lead = False
        """Whether the job has been taken back, and has yet to run under this machine's coordinator."""
        self._stop_later: float | None = None
        """If the user's stop has to wait for the job to be led from here again, until when at most."""
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._roles = {config.name: config.role for link in links for config in link.members}
        self._living = set(self._roles)
        """The members that run, or will be started again."""
        self._began = self._answered = self._awake_at = time.monotonic()
        self._signalled_at = -math.inf
        self._hurried = False
        """Whether the user has asked twice to stop."""
        self._stop_by: float | None = None
        """Once the job has been told to stop, the time at which it is killed."""
        self._stop_signal = signal.SIGINT
        self._failure: str | None = None
        self._refusal: str | None = None
        self._done = threading.Event()

    def run(self, *, stopping: bool = False) -> JobEnding:
        """Returns when the job has ended, and none of its processes is left.

        Raises JobFailed if the job may be going on without this launcher, which then leaves it alone.
        """
        if stopping:
            self._stop_later = math.inf
        on_stop_signals(self._news.put)
        threading.Thread(target=self._poll, name="status", daemon=True).start()
        try:
            while not self._done.is_set():
                if self._standby:
                    self._tend_standby(self._standby)
                for link in self._links if self._leads and not self._done.is_set() else ():
                    link.start_if_due(self._deliver)
                with contextlib.suppress(queue.Empty):
                    self._take(self._news.get(timeout=0.1))
                if self._leads:
                    self._follower.show_events()
                self._keep_deadlines()
            if self._standby:
                self._settle(self._standby)
            self._bring_outputs()
            self._folder.record.unlink(missing_ok=True)
        finally:
            self._done.set()
            links = [*self._links, self._standby.link] if self._standby else self._links
            end_all([link.process for link in links if link.process])
            while not self._news.empty():
                self._take_late(self._news.get())
            self._follower.finish()
        return JobEnding(time.monotonic() - self._began, bool(self._stop_by), self._failure, self._refusal)

    def _poll(self) -> None:
        while not self._done.wait(POLL_SECONDS):
            if status := self._follower.fetch_status(1.0):
                self._news.put(status)

    def _deliver(self, link: SupervisorLink, news: Report | str | None) -> None:
        """Runs in the link's thread. Files are written there, so that a slow disk holds their sender back."""
        if isinstance(news, Piece) and self._standby:
            self._standby.receiver.take(news)
        elif not isinstance(news, Entered | FilePiece | Collected):
            self._news.put((link, news))
        elif link in self._outputs:
            self._outputs[link].take(news)

    def _take(self, news: News) -> None:
        match news:
            case int():
                self._on_signal()
            case (link, report) if (
                self._standby and link is self._standby.link and not isinstance(report, str)
            ):
                self._standby.take(report)
            case dict() if self._leads:
                self._answered = time.monotonic()
                if self._standby:
                    self._standby.note_step(news["step"])
                if news["state"] == "running":
                    self._awaits_lead, self._stop_later = False, self._stop_later and self._answered
                self._follower.show_status(news)
                self._add_servers(news["planned_servers"])
                if self._stop_by and news["state"] == "stopping":  # The coordinator keeps the deadlines.
                    self._stop_by = self._answered + STOP_SECONDS
            case (_, Output(name, line)):
                self._on_output(name, line)
            case (SupervisorLink() as link, Started(name)):
                if link.away:
                    append_event(
                        self._folder, "host", f"the supervisor on {link.name} is back", host=link.name
                    )
                link.note_member_started()
                if self._roles[name] == "coordinator":
                    self._answered = time.monotonic()
                    if self._stop_by:
                        self._signal_coordinators()
            case (link, Exited() as exited) if self._leads or link is not self._links[0]:
                self._on_exit(exited)
            case (SupervisorLink() as link, str(line)):
                self._transcript.from_host(link.name, line)
            case (SupervisorLink() as link, None):
                self._on_supervisor_lost(link)

    def _take_late(self, news: News) -> None:
        """Takes news that comes after the job's end, when nothing is restarted any more."""
        match news:
            case int():
                self._hurried |= time.monotonic() - self._signalled_at >= ECHO_SECONDS
            case (link, Standing() as standing) if self._standby:
                self._standby.take(standing)
            case (_, Output(name, line)):
                self._on_output(name, line)
            case (_, Exited() as exited):
                self._note_refusal(exited)
            case (SupervisorLink() as link, None):
                link.note_gone()
                if link in self._outputs:
                    self._outputs[link].give_up()

    def _bring_outputs(self) -> None:
        """Waits for the files that a script wrote on its hosts, unless the user asks again to stop."""
        while not self._news.empty():
            self._take_late(self._news.get())
        self._follower.show_events()
        self._outputs = {k: own for k, own in self._outputs.items() if k in self._writing or self._was_away}
        if not self._hurried:
            for outputs in self._outputs.values():
                outputs.ask(self._deliver, unseen=self._was_away)
        display, tell_at = self._follower.display, time.monotonic() + 2
        while not self._hurried and (late := [k.name for k, own in self._outputs.items() if own.under_way]):
            if time.monotonic() > tell_at:
                tell_at = math.inf
                display.line(f"waiting for the script's files from {', '.join(late)}", error=True)
            with contextlib.suppress(queue.Empty):
                self._take_late(self._news.get(timeout=0.02))
        for notice in store_outputs(self._outputs, self._folder, self._follower.job_id, self._follower.chief):
            display.line(notice, error=True)

    @property
    def _leads(self) -> bool:
        """Whether this machine may run a coordinator, since the standby is not known to be ahead of it."""
        return self._standby is None or self._standby.phase == "copying"

    def _tend_standby(self, standby: Standby) -> None:
        """Keeps the deputy going, and takes the job back if the standby coordinator has led it."""
        first = self._links[0]
        if self._follower.has_begun and standby.link.start_if_due(self._deliver):
            standby.note_started()
        standby.tend()
        if self._leads:
            return
        self._was_away, self._answered = True, time.monotonic()
        if self._stop_by:  # Whatever has failed, it did so in a part of the job that was cut off.
            self._stop_later = None if self._failure else math.inf
            self._stop_by = self._failure = None
        if standby.phase == "lost" or self._has_finished():
            self._done.set()
        elif standby.phase == "overtaken" and first.connected:
            first.pause()
        elif standby.phase == "overtaken":
            self._follower.display.line(f"the job has gone on at {standby.link.name}; fetching the run")
            with contextlib.suppress(OSError):
                self._events_before = self._folder.events.read_bytes()
            standby.fetch()
        if standby.phase == "fetched":
            if self._events_before:
                self._follower.note_replaced_events(self._events_before)
            standby.resume_copying()
            if self._folder.read_result():
                self._done.set()
            else:
                self._living -= {name for name, role in self._roles.items() if role == "coordinator"}
                self._living.add(first.members[0].name)
                first.restart_later(self._living, "the launcher's return")
                first.away, self._awaits_lead = False, True
                self._stop_later = self._stop_later and self._answered + self._cluster.stall_timeout

    def _has_finished(self) -> bool:
        """Returns whether this machine's own coordinator has finished the job, which nothing can undo."""
        fetching = self._standby and self._standby.phase == "fetching"
        return not fetching and (self._folder.read_result() or {}).get("state") == "finished"

    def _settle(self, standby: Standby) -> None:
        """Ends the job on its hosts too, unless the standby may know better. Then it raises JobFailed."""
        deadline = time.monotonic() + DOUBT_SECONDS
        while standby.in_doubt and self._leads and not self._hurried and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                self._take_late(self._news.get(timeout=0.1))
        is_ours = standby.is_sure or self._has_finished()
        if is_ours or self._hurried:
            standby.dismiss()
        if not is_ours:
            if standby.phase != "fetching":
                self._folder.result.unlink(missing_ok=True)
            path, why = shlex.quote(str(self._folder.path)), standby.problem or "this launcher lost touch"
            raise JobFailed(
                f"{why}, and the job may have gone on at {standby.link.name}; `ps-launch --attach {path}` "
                f"follows it and fetches its results, and `ps-launch --stop {path}` ends it"
            )
        if standby.armed and standby.place and not standby.in_touch:
            text = f"{standby.link.name} does not answer; a copy of the run may stay there in {standby.place}"
            self._follower.display.line(text, error=True)

    def _on_output(self, name: str, line: str) -> None:
        self._transcript.from_member(name, line, is_worker=self._roles.get(name) == "worker")

    def _add_servers(self, planned: int) -> None:
        """Starts the further servers that the coordinator wants, now that it knows the model."""
        names = {f"server-{number}" for number in range(planned)}
        for config in [config for link in self._links for config in link.call_up(names)]:
            self._roles[config.name] = config.role
            self._living.add(config.name)

    def _count_living(self, role: str) -> int:
        return sum(self._roles[name] == role for name in self._living)

    def _on_signal(self) -> None:
        now = time.monotonic()
        if now - self._signalled_at < ECHO_SECONDS:
            return
        self._signalled_at = now
        if self._stop_by or self._stop_later:
            self._hurried = True
            self._done.set()
        else:
            self._follower.display.line(
                "stopping after a checkpoint; press Ctrl-C again to stop at once", error=True
            )
            if self._leads and not self._awaits_lead:
                self._stop(None)
            else:
                self._stop_later = now + self._cluster.stall_timeout if self._leads else math.inf

    def _stop(self, failure: str | None) -> None:
        """Tells the coordinators to save a checkpoint and end the job: as failed, or else as interrupted."""
        if self._stop_by is None:
            self._failure, self._stop_by = failure, time.monotonic() + STOP_SECONDS
            self._stop_signal = signal.SIGUSR1 if failure else signal.SIGINT
            self._signal_coordinators()

    def _signal_coordinators(self) -> None:
        for name in self._living:
            if self._roles[name] == "coordinator":
                self._links[0].order(Signal(name, self._stop_signal))

    def _on_exit(self, exited: Exited) -> None:
        name, role = exited.name, self._roles[exited.name]
        self._note_refusal(exited)
        if role == "coordinator" and exited.dismissed and self._folder.read_result():
            self._done.set()
        elif role == "coordinator" and self._stop_by and not exited.restarting:
            self._living.discard(name)  # A standby has nothing to save, but the leader may have.
            if not self._count_living(role):
                self._done.set()
        elif role == "coordinator" and self._stop_by and not self._folder.read_status_url():
            self._done.set()  # The signal came before there was anything to save.
        elif not exited.restarting:
            self._living.discard(name)
            if not exited.dismissed:
                self._give_up_on(name, exited)
            elif role == "coordinator":
                self._replace_coordinator(f"{name} left")

    def _note_refusal(self, exited: Exited) -> None:
        if exited.status == 2 and not exited.dismissed:
            self._refusal = self._refusal or f"{exited.name} cannot run: {exited.how}"

    def _give_up_on(self, name: str, exited: Exited) -> None:
        """Decides whether the job can do without a member that will not be restarted.

        It can only if a signal killed the member, which may be its machine's doing. An error of the job's own
        would strike the other members too, unless it is in the start of a script, which those have passed.
        """
        role = self._roles[name]
        verb = "cannot run" if exited.status == 2 else "kept failing" if exited.repeated else "failed"
        text = f"{name} {verb}: {exited.how}"
        is_jobs_fault = exited.status >= 0 and not exited.before_joining
        if role == "coordinator" and not self._count_living(role):
            self._failure = self._failure or text
            self._done.set()
        elif is_jobs_fault or not self._count_living(role) or not self._follower.has_begun:
            self._stop(text)
        else:
            append_event(self._folder, "abandoned", f"{text}; the job goes on without it", member=name)

    def _on_supervisor_lost(self, link: SupervisorLink) -> None:
        """Tries other hosts without end, unless all their members have left, but the first only so often."""
        losses, first = link.note_gone(), link is self._links[0]
        if first and not self._leads:
            return
        if self._leads and (self._folder.read_result() or self._stop_by):
            if first:
                self._done.set()
        elif first and losses > self._cluster.max_restarts:
            self._failure = f"the supervisor on {link.name} kept failing (cluster.max_restarts)"
            self._done.set()
        elif first or any(config.name in self._living for config in link.members):
            if not link.away:
                text = f"the supervisor on {link.name} is gone; trying to start it again"
                append_event(self._folder, "host", text, host=link.name)
            link.restart_later(self._living)

    def _replace_coordinator(self, why: str) -> None:
        """Starts a second coordinator, which leads as soon as the first one's session has ended."""
        first = self._links[0].members[0]
        name = f"coordinator-{sum(role == 'coordinator' for role in self._roles.values())}"
        self._roles[name], self._answered = "coordinator", time.monotonic()
        self._living.add(name)
        self._links[0].order(StartMembers([replace(first, name=name, note=why)]))

    def _keep_deadlines(self) -> None:
        now = time.monotonic()
        if now - self._awake_at > STANDSTILL_SECONDS:
            self._answered = min(now, self._answered + now - self._awake_at)
            self._stop_by = self._stop_by and self._stop_by + now - self._awake_at
        self._was_away |= bool(self._standby) and now - self._awake_at > self._cluster.session_timeout
        self._awake_at = now
        if self._stop_later and now >= self._stop_later:
            self._stop_later = None
            self._stop(None)
        silent = now - self._answered
        coordinators = self._count_living("coordinator")
        if self._stop_by:
            if now > self._stop_by:
                self._done.set()
        elif self._follower.status and silent > 2 * self._cluster.session_timeout and coordinators < 2:
            self._replace_coordinator("the coordinator stopped answering")
        if silent > self._cluster.start_timeout + self._cluster.recovery_timeout:
            self._failure = f"the coordinator has not answered for {silent:.0f} s"
            self._done.set()
