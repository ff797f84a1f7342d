"""Follows a job from its hosts' start to its end: logs, progress, signals, and what to do about crashes."""

import contextlib
import functools
import math
import queue
import shlex
import signal
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from pscluster.common.errors import EXIT_STATUS
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.common.stored.runfolder import RunFolder, append_line
from pscluster.deploy.hosts.supervisor_link import SupervisorLink
from pscluster.deploy.launch.outputs import Outputs
from pscluster.deploy.launch.transcript import Transcript
from pscluster.deploy.status.client import EventTail, fetch_status
from pscluster.deploy.status.progress import Display
from pscluster.deploy.supervise.orders import (
    Collected,
    Entered,
    Exited,
    FilePiece,
    Output,
    Report,
    Signal,
    Started,
    StartMembers,
)
from pscluster.worker.compat.hooks import Hooks
from pscluster.worker.tools.terminal import figure

POLL_SECONDS = 0.25
STOP_SECONDS = 7.0
"""A stopping job is killed when its coordinator has not said for so long that it is at work on that."""
STEADY_SECONDS = 30.0
"""A supervisor that has run so long has earned its restarts back."""
RETRY_SECONDS = 10.0
"""The longest pause between two attempts to reach a lost host."""
ECHO_SECONDS = 0.3
"""Signals so close together are one request: `timeout` and a closing terminal each send theirs twice."""
STANDSTILL_SECONDS = 1.0
"""A longer turn of the loop means that the launcher itself stood still: after Ctrl-Z, or on a full pipe."""

News = tuple[SupervisorLink, Report | str | None] | dict[str, Any] | int


class Launcher:
    """The coordinator runs on the first of `hosts`, and writes to `folder`."""

    def __init__(
        self,
        job_id: str,
        hosts: Sequence[SupervisorLink],
        folder: RunFolder,
        cluster: ClusterSpec,
        display: Display,
        escort: Hooks,
        again: Sequence[str] = (),
        *,
        script: bool = False,
    ) -> None:
        """`again` holds the options that a resumed job would need too. A `script` may write files."""
        self._job_id, self._escort, self._again = job_id, escort, again
        self._hosts, self._folder, self._cluster, self._display = hosts, folder, cluster, display
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._events = EventTail(folder)
        self._roles = {config.name: config.role for host in hosts for config in host.members}
        self._living = set(self._roles)
        self._transcript = Transcript(folder, display)
        working = [host for host in hosts if script and any(own.role == "worker" for own in host.members)]
        self._outputs = {host: Outputs(host, folder) for host in working}
        self._host_of = {config.name: host for host in hosts for config in host.members}
        self._chief = ""
        self._members = {host: list(host.members) for host in hosts}
        self._connected: set[SupervisorLink] = set()
        self._hurried = False
        """The user has asked twice to stop."""
        self._status: dict[str, Any] = {}
        self._began = self._answered = self._awake_at = time.monotonic()
        self._signalled_at = -math.inf
        self._host_began: dict[SupervisorLink, float] = {}
        self._host_deaths: Counter[SupervisorLink] = Counter()
        self._hosts_away: set[SupervisorLink] = set()
        self._host_due: dict[SupervisorLink, float] = dict.fromkeys(hosts, 0.0)
        self._stop_by: float | None = None
        self._stop_signal = signal.SIGINT
        self._failure: str | None = None
        self._refusal: str | None = None
        """Why a member cannot run. The others may finish before they are stopped, and the job still fails."""
        self.refused = False
        """Whether the job has ended because a member or the checkpoint has refused its input."""
        self._done = threading.Event()

    def run(self) -> int:
        """Returns the exit status. No process of the job is left by then."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda number, _: self._news.put(number))
        threading.Thread(target=self._poll, name="status", daemon=True).start()
        try:
            while not self._done.is_set():
                self._start_due_hosts()
                with contextlib.suppress(queue.Empty):
                    self._take(self._news.get(timeout=0.1))
                self._show_events()
                self._keep_deadlines()
            self._bring_outputs()
        finally:
            self._done.set()
            for host in self._hosts:
                host.release()
            deadline = time.monotonic() + 2
            for host in self._hosts:
                host.wait(max(0.0, deadline - time.monotonic()))
            while not self._news.empty():
                self._take_late(self._news.get())
            self._escort.finish()
            self._show_events()
            self._display.close()
        return self._conclude()

    def _poll(self) -> None:
        while not self._done.wait(POLL_SECONDS):
            if url := self._folder.read_status_url():
                with contextlib.suppress(OSError):
                    status = fetch_status(url, 1.0)
                    if status["job_id"] == self._job_id:  # Another job may have a dead coordinator's port.
                        self._news.put(status)

    def _start_due_hosts(self) -> None:
        for host, due in list(self._host_due.items()):
            if time.monotonic() >= due:
                del self._host_due[host]
                self._start(host)

    def _start(self, host: SupervisorLink) -> None:
        self._host_began[host] = time.monotonic()
        self._connected.add(host)
        host.start(self._members[host], self._deliver)

    def _deliver(self, host: SupervisorLink, news: Report | str | None) -> None:
        """Called from the host's thread."""
        if not isinstance(news, Entered | FilePiece | Collected):
            self._news.put((host, news))
        elif host in self._outputs:
            self._outputs[host].take(news)
            if isinstance(news, Entered):
                self._transcript.log(f"host-{host.name}", f"the script's working folder is {news.folder}")

    def _take_late(self, news: News) -> None:
        """Once the job is over, nothing is restarted any more."""
        match news:
            case int():
                self._hurried |= time.monotonic() - self._signalled_at >= ECHO_SECONDS
            case (_, Output(name, line)):
                self._on_output(name, line)
            case (_, Exited() as exited):
                self._note_refusal(exited)
            case (SupervisorLink() as host, None):
                self._connected.discard(host)
                if host in self._outputs:
                    self._outputs[host].give_up()

    def _bring_outputs(self) -> None:
        while not self._news.empty():
            self._take_late(self._news.get())
        self._show_events()
        for host, outputs in self._outputs.items() if not self._hurried else ():
            self._members[host] = []
            outputs.ask(None if host in self._connected else functools.partial(self._start, host))
        began, told = time.monotonic(), False
        while not self._hurried and (late := [o.host.name for o in self._outputs.values() if o.under_way]):
            if not told and time.monotonic() - began > 2:
                told = True
                self._display.line(f"waiting for the script's files from {', '.join(late)}", error=True)
            with contextlib.suppress(queue.Empty):
                self._take_late(self._news.get(timeout=0.02))
        top = self._folder.outputs
        if top.exists() and (self._folder.read_result() or {"state": "failed"})["state"] == "failed":
            top /= f"failed-{self._job_id}"  # The files of the run before this resume stay as they are.
        for host, outputs in self._outputs.items():
            chief = host is self._host_of.get(self._chief, next(iter(self._outputs)))
            for notice in outputs.store(top, chief=chief):
                self._display.line(notice, error=True)

    def _take(self, news: News) -> None:
        match news:
            case int():
                self._on_signal()
            case dict():
                self._status, self._answered = news, time.monotonic()
                self._display.progress(news)
                if self._stop_by and news["state"] == "stopping":  # The coordinator keeps the deadlines.
                    self._stop_by = self._answered + STOP_SECONDS
            case (_, Output(name, line)):
                self._on_output(name, line)
            case (SupervisorLink() as host, Started(name)):
                if host in self._hosts_away:
                    self._hosts_away.remove(host)
                    self._note("host", f"the supervisor on {host.name} is back", host=host.name)
                if self._roles[name] == "coordinator":
                    self._answered = time.monotonic()
                    if self._stop_by:
                        self._signal_coordinators()
            case (_, Exited() as exited):
                self._on_exit(exited)
            case (SupervisorLink() as host, str(line)):
                self._transcript.from_host(host.name, line)
            case (SupervisorLink() as host, None):
                self._on_host_lost(host)

    def _on_output(self, name: str, line: str) -> None:
        self._transcript.from_member(name, line, is_worker=self._roles.get(name) == "worker")

    def _show_events(self) -> None:
        for event in self._events.read():
            lines = self._escort.lines(event)
            self._chief = event.get("chief", self._chief)
            self.refused |= event.get("refused") is True
            if event.get("kind") != "end":
                self._display.line("\n".join(lines))

    def _note(self, kind: str, text: str, **facts: object) -> None:
        append_line(self._folder.events, {"time": round(time.time(), 3), "kind": kind, "text": text, **facts})

    def _on_signal(self) -> None:
        now = time.monotonic()
        if now - self._signalled_at < ECHO_SECONDS:
            return
        self._signalled_at = now
        if self._stop_by:
            self._hurried = True
            self._done.set()
        else:
            self._display.line("stopping after a checkpoint; press Ctrl-C again to stop at once", error=True)
            self._stop(None)

    def _stop(self, failure: str | None) -> None:
        if self._stop_by is None:
            self._failure, self._stop_by = failure, time.monotonic() + STOP_SECONDS
            self._stop_signal = signal.SIGUSR1 if failure else signal.SIGINT
            self._signal_coordinators()

    def _signal_coordinators(self) -> None:
        for name in self._living:
            if self._roles[name] == "coordinator":
                self._hosts[0].order(Signal(name, self._stop_signal))

    def _on_exit(self, exited: Exited) -> None:
        name, role = exited.name, self._roles[exited.name]
        self._note_refusal(exited)
        if role == "coordinator" and exited.dismissed and self._folder.read_result():
            self._done.set()
        elif role == "coordinator" and self._stop_by and not exited.restarting:
            self._living.discard(name)  # A standby has nothing to save, but the leader may have.
            if role not in map(self._roles.get, self._living):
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
            self.refused = True

    def _give_up_on(self, name: str, exited: Exited) -> None:
        """An error of the job's own would strike any replacement too. A kill may be the machine's doing."""
        role = self._roles[name]
        verb = "cannot run" if exited.status == 2 else "kept failing" if exited.repeated else "failed"
        text = f"{name} {verb}: {exited.how}"
        if role == "coordinator" and role not in map(self._roles.get, self._living):
            self._failure = self._failure or text
            self._done.set()
        elif (
            exited.status >= 0
            or role not in map(self._roles.get, self._living)
            or not self._status.get("view")
        ):
            self._stop(text)
        else:
            self._note("abandoned", f"{text}; the job goes on without it", member=name)

    def _on_host_lost(self, host: SupervisorLink) -> None:
        self._connected.discard(host)
        if self._folder.read_result() or self._stop_by:
            if host is self._hosts[0]:
                self._done.set()
            return
        steady = host not in self._hosts_away and time.monotonic() - self._host_began[host] > STEADY_SECONDS
        deaths = self._host_deaths[host] = 1 if steady else self._host_deaths[host] + 1
        if host is self._hosts[0] and deaths > self._cluster.max_restarts:
            self._failure = f"the supervisor on {host.name} kept failing (cluster.max_restarts)"
            return self._done.set()
        self._members[host] = [
            replace(c, note="the loss of its supervisor") for c in host.members if c.name in self._living
        ]
        if not self._members[host] and host is not self._hosts[0]:
            return  # They have all left, as when the host shuts down in good order.
        if host not in self._hosts_away:
            self._hosts_away.add(host)
            self._note(
                "host", f"the supervisor on {host.name} is gone; trying to start it again", host=host.name
            )
        self._host_due[host] = time.monotonic() + min(0.1 * 4 ** min(deaths - 1, 4), RETRY_SECONDS)

    def _replace_coordinator(self, why: str) -> None:
        """A second one stands for election; it leads as soon as the first one's session has ended."""
        first = self._hosts[0].members[0]
        name = f"coordinator-{sum(role == 'coordinator' for role in self._roles.values())}"
        self._roles[name], self._answered = "coordinator", time.monotonic()
        self._living.add(name)
        self._hosts[0].order(StartMembers([replace(first, name=name, note=why)]))

    def _keep_deadlines(self) -> None:
        now = time.monotonic()
        if now - self._awake_at > STANDSTILL_SECONDS:
            self._answered = min(now, self._answered + now - self._awake_at)
            self._stop_by = self._stop_by and self._stop_by + now - self._awake_at
        self._awake_at = now
        silent = now - self._answered
        coordinators = sum(self._roles[name] == "coordinator" for name in self._living)
        if self._stop_by:
            if now > self._stop_by:
                self._done.set()
        elif self._status and silent > 2 * self._cluster.session_timeout and coordinators < 2:
            self._replace_coordinator("the coordinator stopped answering")
        if silent > self._cluster.start_timeout + self._cluster.recovery_timeout:
            self._failure = f"the coordinator has not answered for {silent:.0f} s"
            self._done.set()

    def _conclude(self) -> int:
        folder, result = self._folder, self._folder.read_result()
        if outrun := bool(self._refusal and result and result["state"] == "finished"):
            self._failure = self._refusal
        if result is None or outrun or (self._failure and result["state"] == "failed"):
            state = "interrupted" if self._stop_by and not self._failure else "failed"
            known = result or {
                "steps": self._status.get("step", 0),
                "metrics": self._status.get("metrics", {}),
            }
            reason = self._failure or "it was stopped before a checkpoint could be taken"
            result = {"seconds": time.monotonic() - self._began, **known, "state": state, "reason": reason}
            with contextlib.suppress(OSError):
                folder.write_result(state, result["steps"], result["seconds"], result["metrics"], reason)
        state = result["state"]
        text = f"{state} at step {result['steps']} after {result['seconds']:.1f} s"
        if state == "finished":
            figures = [
                f"{k.replace('_', ' ')} {figure(v)}" for k, v in result["metrics"].items() if v is not None
            ]
            self._display.line(
                f"{text}{': ' if figures else ''}{', '.join(figures)}\nthe model is {folder.model}"
            )
        else:
            self._display.line(f"{text}: {result['reason']}\nthe logs are in {folder.logs}", error=True)
            if any(folder.checkpoints.glob("step-*")):
                self._display.line(
                    f"to go on: ps-launch {shlex.join([str(folder.path), '--resume', *self._again])}",
                    error=True,
                )
        return EXIT_STATUS[state]
