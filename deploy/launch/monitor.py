"""The launcher's loop while its job runs. It decides what a signal, a crash or a silence means."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from pscluster.common.spec.cluster import ClusterSpec
from pscluster.deploy.hosts.remote_process import end_all
from pscluster.deploy.hosts.supervisor_link import SupervisorLink
from pscluster.deploy.launch.follower import POLL_SECONDS, Follower, Transcript, append_event
from pscluster.deploy.launch.members import Members
from pscluster.deploy.launch.run_copy import Piece
from pscluster.deploy.launch.standby import Standby
from pscluster.deploy.launch.stopping import Stopping
from pscluster.deploy.launch.wind_up import News, WindUp
from pscluster.deploy.stop_signals import on_stop_signals
from pscluster.deploy.supervise.orders import (
    Collected,
    Entered,
    Exited,
    FilePiece,
    Output,
    Report,
    Started,
)

STANDSTILL_SECONDS = 1.0
"""A longer turn of the loop means that the launcher itself stood still: after Ctrl-Z, or on a full pipe."""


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
        self._was_away = False
        """Whether the job has run without this launcher, so that any host may have output that is unsent."""
        self._events_before = b""
        """The run's events before the deputy's replace them."""
        self._awaits_lead = False
        """Whether the job has been taken back, and has yet to run under this machine's coordinator."""
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._members, self._stopping = Members(links), Stopping()
        self._wind_up = WindUp(self._news, follower, self._transcript, self._members, self._stopping, standby)
        self._wind_up.expect_outputs(links, script=script)
        self._began = self._answered = self._awake_at = time.monotonic()
        self._done = threading.Event()

    def run(self, *, stopping: bool = False) -> JobEnding:
        """Returns when the job has ended, and none of its processes is left.

        Raises JobFailed if the job may be going on without this launcher, which then leaves it alone.
        """
        if stopping:
            self._stopping.due_at = math.inf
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
                self._wind_up.settle(self._standby)
            self._wind_up.bring_outputs(self._deliver, was_away=self._was_away)
            self._folder.record.unlink(missing_ok=True)
        finally:
            self._done.set()
            links = [*self._links, self._standby.link] if self._standby else self._links
            end_all([link.process for link in links if link.process])
            self._wind_up.take_the_rest()
            self._follower.finish()
        seconds = time.monotonic() - self._began
        return JobEnding(seconds, self._stopping.under_way, self._stopping.failure, self._members.refusal)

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
        elif link in self._wind_up.outputs:
            self._wind_up.outputs[link].take(news)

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
                    self._awaits_lead = False
                    self._stopping.due_at = self._stopping.due_at and self._answered
                self._follower.show_status(news)
                self._members.add_servers(news["planned_servers"])
                if self._stopping.under_way and news["state"] == "stopping":
                    self._stopping.extend()  # The coordinator keeps the deadlines.
            case (_, Output(name, line)):
                self._transcript.from_member(name, line, is_worker=self._members.roles.get(name) == "worker")
            case (SupervisorLink() as link, Started(name)):
                if link.away:
                    append_event(
                        self._folder, "host", f"the supervisor on {link.name} is back", host=link.name
                    )
                link.note_member_started()
                if self._members.roles[name] == "coordinator":
                    self._answered = time.monotonic()
                    if self._stopping.under_way:
                        self._members.signal_coordinators(self._stopping.signal)
            case (link, Exited() as exited) if self._leads or link is not self._links[0]:
                self._on_exit(exited)
            case (SupervisorLink() as link, str(line)):
                self._transcript.from_host(link.name, line)
            case (SupervisorLink() as link, None):
                self._on_supervisor_lost(link)

    @property
    def _leads(self) -> bool:
        """Whether this machine may run a coordinator, since the standby is not known to be ahead of it."""
        return self._standby is None or self._standby.leads

    def _tend_standby(self, standby: Standby) -> None:
        """Keeps the deputy going, and takes the job back if the standby coordinator has led it."""
        first = self._links[0]
        if self._follower.has_begun and standby.link.start_if_due(self._deliver):
            standby.note_started()
        standby.tend()
        if self._leads:
            return
        self._was_away, self._answered = True, time.monotonic()
        self._stopping.put_off()  # Whatever has failed, it did so in a part of the job that was cut off.
        if standby.phase == "lost" or standby.has_finished_here():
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
                self._members.restart_coordinator("the launcher's return")
                self._awaits_lead = True
                if self._stopping.due_at:
                    self._stopping.due_at = self._answered + self._cluster.stall_timeout

    def _on_signal(self) -> None:
        if not self._stopping.is_new_signal():
            return
        if self._stopping.under_way or self._stopping.due_at:
            self._stopping.hurried = True
            self._done.set()
        else:
            self._follower.display.line(
                "stopping after a checkpoint; press Ctrl-C again to stop at once", error=True
            )
            if self._leads and not self._awaits_lead:
                self._stop(None)
            else:
                patience = self._cluster.stall_timeout if self._leads else math.inf
                self._stopping.due_at = time.monotonic() + patience

    def _stop(self, failure: str | None) -> None:
        """Tells the coordinators to save a checkpoint and end the job: as failed, or else as interrupted."""
        if not self._stopping.under_way:
            self._stopping.begin(failure)
            if failure:
                self._transcript.note_failure(failure)
            self._members.signal_coordinators(self._stopping.signal)

    def _on_exit(self, exited: Exited) -> None:
        name, role = exited.name, self._members.roles[exited.name]
        self._members.note_refusal(exited)
        if role == "coordinator" and exited.dismissed and self._folder.read_result():
            self._done.set()
        elif role == "coordinator" and self._stopping.under_way and not exited.restarting:
            self._members.living.discard(name)  # A standby has nothing to save, but the leader may have.
            if not self._members.count_living(role):
                self._done.set()
        elif role == "coordinator" and self._stopping.under_way and not self._folder.read_status_url():
            self._done.set()  # The signal came before there was anything to save.
        elif not exited.restarting:
            self._members.living.discard(name)
            if not exited.dismissed:
                self._give_up_on(name, exited)
            elif role == "coordinator":
                self._replace_coordinator(f"{name} left")

    def _give_up_on(self, name: str, exited: Exited) -> None:
        """Decides whether the job can do without a member that will not be restarted.

        It can only if a signal killed the member, which may be its machine's doing. An error of the job's own
        would strike the other members too, unless it is in the start of a script, which those have passed.
        """
        role = self._members.roles[name]
        verb = "cannot run" if exited.status == 2 else "kept failing" if exited.repeated else "failed"
        text = f"{name} {verb}: {exited.how}"
        is_jobs_fault = exited.status >= 0 and not exited.before_joining
        if role == "coordinator" and not self._members.count_living(role):
            self._stopping.failure = self._stopping.failure or text
            self._done.set()
        elif is_jobs_fault or not self._members.count_living(role) or not self._follower.has_begun:
            self._stop(text)
        else:
            append_event(self._folder, "abandoned", f"{text}; the job goes on without it", member=name)

    def _on_supervisor_lost(self, link: SupervisorLink) -> None:
        """Tries other hosts without end, unless all their members have left, but the first only so often."""
        losses, first = link.note_gone(), link is self._links[0]
        if first and not self._leads:
            return
        if self._leads and (self._folder.read_result() or self._stopping.under_way):
            if first:
                self._done.set()
        elif first and losses > self._cluster.max_restarts:
            self._stopping.failure = f"the supervisor on {link.name} kept failing (cluster.max_restarts)"
            self._done.set()
        elif first or any(config.name in self._members.living for config in link.members):
            if not link.away:
                text = f"the supervisor on {link.name} is gone; trying to start it again"
                append_event(self._folder, "host", text, host=link.name)
            link.restart_later(self._members.living)

    def _replace_coordinator(self, why: str) -> None:
        self._answered = time.monotonic()
        self._members.add_coordinator(why)

    def _keep_deadlines(self) -> None:
        now, stopping = time.monotonic(), self._stopping
        if now - self._awake_at > STANDSTILL_SECONDS:
            self._answered = min(now, self._answered + now - self._awake_at)
            stopping.kill_at = stopping.kill_at and stopping.kill_at + now - self._awake_at
        self._was_away |= bool(self._standby) and now - self._awake_at > self._cluster.session_timeout
        self._awake_at = now
        if stopping.due_at and now >= stopping.due_at:
            stopping.due_at = None
            self._stop(None)
        silent = now - self._answered
        coordinators = self._members.count_living("coordinator")
        if stopping.kill_at:
            if now > stopping.kill_at:
                self._done.set()
        elif self._follower.status and silent > 2 * self._cluster.session_timeout and coordinators < 2:
            self._replace_coordinator("the coordinator stopped answering")
        if silent > self._cluster.start_timeout + self._cluster.recovery_timeout:
            self._stopping.failure = f"the coordinator has not answered for {silent:.0f} s"
            self._done.set()
