"""Keeps one member running, passes signals on to it, and turns its end into an exit status."""

import signal
import time
from collections import deque
from collections.abc import Callable

from pscluster.common.member_link import LEAVE_SECONDS, STILL_WAITING
from pscluster.common.node import NodeConfig
from pscluster.deploy.status.progress import Display
from pscluster.deploy.stop_signals import INTERRUPTED, on_stop_signals
from pscluster.deploy.supervise.orders import Exited, Output, Report, Started
from pscluster.deploy.supervise.supervisor import Supervisor

POLL_SECONDS = 0.25


class MemberKeeper:
    """Owns the supervisor of a `ps-node`'s one member, and the node's stop signals.

    `join` runs it for a server or a worker, for which any stop signal is a clean leave.
    """

    def __init__(self, config: NodeConfig, has_ended: Callable[[], bool], display: Display) -> None:
        """`has_ended` is asked before a restart, lest the member wait for a job that is over."""
        self.config, self._has_ended = config, has_ended
        self.display = display
        self.pid = 0
        self.asked: int | None = None
        """The signal that stops this node."""
        self._supervisor = Supervisor(self._on_report, insist=config.role == "coordinator")
        self._signals: deque[int] = deque()
        self._deadline = float("inf")
        self._status = 0

    def run(self, leave_status: int) -> int:
        """Returns the exit status. The member is gone by then."""
        supervisor = self._supervisor
        on_stop_signals(self._signals.append)
        try:
            supervisor.start(self.config)
            while supervisor.running:
                while self._signals:
                    self._on_signal(self._signals.popleft())
                if time.monotonic() >= self._deadline:
                    self.display.line(f"{self.config.name} did not stop in time, and is killed", error=True)
                    self._status = 1
                    break
                supervisor.step(POLL_SECONDS)
                self.poll()
        finally:
            supervisor.kill_all()
            self.display.close()
        if self.asked == signal.SIGINT:
            return INTERRUPTED
        return leave_status if self.asked and not self._status else self._status

    def poll(self) -> None:
        """Does nothing here. `run` calls it a few times a second, for a subclass that follows the job."""

    def output(self, line: str) -> None:
        level, _, text = line.partition(" ")
        self.display.line(text if level == "INFO" else line, error=level in ("WARNING", "ERROR"))

    def stop_order(self, number: int) -> tuple[int, float, str]:
        """Returns the signal for the member, the seconds that it has to obey, and what to tell the user."""
        return signal.SIGTERM, LEAVE_SECONDS + 2, "leaving the job"

    def _on_signal(self, number: int) -> None:
        if self.asked == number == signal.SIGINT:
            self._deadline = 0
        elif self.asked is None or number == signal.SIGINT:
            order, seconds, text = self.stop_order(number)
            again = "; press Ctrl-C again to stop at once" if number == signal.SIGINT else ""
            self.display.line(text + again, error=True)
            self.asked, self._deadline = number, time.monotonic() + seconds
            self._supervisor.stop_restarting()
            self._supervisor.signal(self.config.name, order)

    def _on_report(self, report: Report) -> None:
        match report:
            case Started(_, pid):
                self.pid = pid
            case Output(_, line):
                if self.asked and self._deadline and line.startswith(f"INFO {STILL_WAITING}"):
                    self._deadline = time.monotonic() + LEAVE_SECONDS + 2
                self.output(line)
            case Exited():
                self._on_exit(report)

    def _on_exit(self, exited: Exited) -> None:
        name = exited.name
        if exited.restarting and self._has_ended():
            self._supervisor.stop_restarting()
            self.display.line("the job has ended")
        elif exited.restarting:
            self.display.line(f"{name} is started again after {exited.how}", error=True)
        elif exited.dismissed:
            self._status = max(exited.status, 0)
        else:
            self._status = 2 if exited.status == 2 else 1
            verb = "cannot run" if exited.status == 2 else "has failed"
            self.display.line(f"ps-node: {name} {verb}: {exited.how}", error=True)
