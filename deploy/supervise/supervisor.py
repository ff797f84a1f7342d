"""Starts one host's members as forks of itself, restarts those that crash, and never outlives them.

It has one thread and touches neither ZeroMQ nor CUDA, so forking is safe; and a member starts, or starts
again, in milliseconds.
"""

import contextlib
import os
import selectors
import signal
import time
from collections.abc import Callable

from pscluster.common.node import NodeConfig
from pscluster.deploy.framing import LONGEST_LINE, READ_BYTES
from pscluster.deploy.stop_signals import STOP_SIGNALS
from pscluster.deploy.supervise import member
from pscluster.deploy.supervise.orders import Exited, Output, Report, Started


class _Child:
    """One member in all its incarnations. It owns the process and its output, and counts the failures."""

    def __init__(
        self, config: NodeConfig, selector: selectors.BaseSelector, report: Callable[[Report], None]
    ) -> None:
        self._config, self._selector, self._report = config, selector, report
        self.pid = 0
        self.restart_at: float | None = None
        self._note = config.note
        self._output: int | None = None
        self._unfinished_line = b""
        self._logbook = member.Logbook()
        self._furthest = member.NO_STEP
        self._errors = 0
        """How often it has exited with an error of its own. Errors tend to recur, so this is never reset."""
        self._deaths = 0
        """How often in a row it has ended without reaching a later step than before."""
        self._mistake = ""
        """The signature of the exception that last ended it."""

    def fork(self) -> None:
        self._config, self.restart_at = self._config.incarnate(self._note), None
        (self._output, far_end), parent = os.pipe(), os.getpid()
        # These are held back, or the child might spend one on its parent's handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.pid = os.fork()
            if not self.pid:
                member.live(self._config, parent, far_end, self._logbook)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.close(far_end)
        os.set_blocking(self._output, False)
        self._selector.register(self._output, selectors.EVENT_READ, self._read)
        self._report(Started(self._config.name, self.pid))

    def _read(self) -> None:
        """Reports the lines that have come. After the member's end, a pause is the end of its output too."""
        assert self._output is not None
        try:
            data = os.read(self._output, READ_BYTES)
        except BlockingIOError:
            if self.pid:
                return
            data = b""
        *lines, rest = (self._unfinished_line + data).split(b"\n")
        if rest and (not data or len(rest) > LONGEST_LINE):
            lines, rest = [*lines, rest], b""
        self._unfinished_line = rest
        for line in lines:
            self._report(Output(self._config.name, line.decode(errors="replace")))
        if not data:
            self.close_output()

    def close_output(self) -> None:
        if self._output is not None:
            self._selector.unregister(self._output)
            os.close(self._output)
            self._output = None

    def reap(self, *, may_restart: bool, insist: bool) -> Exited | None:
        """Returns None while the member runs. When it has ended, this decides whether it is started again."""
        if os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            if self._logbook.vigil.is_overdue():
                self._logbook.note_end(TimeoutError("its Python stood still for over cluster.step_timeout"))
                _kill_group(self.pid)
            return None
        _kill_group(self.pid)  # Whatever it started; until it is reaped, its number cannot be reused.
        status, self.pid = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]), 0
        while self._output is not None:
            self._read()
        (step, verdict), self._logbook = self._logbook.read(), member.Logbook()
        further = step > self._furthest or step == member.WITHOUT_STEPS
        self._furthest = max(step, self._furthest)
        if not verdict.get("planned"):
            self._deaths = 1 if further else self._deaths + 1
            self._errors += status >= 0
        earlier, self._mistake = self._mistake, verdict.get("mistake", "")
        failures, allowed = max(self._errors, self._deaths), self._config.max_restarts
        repeated = failures > allowed or bool(earlier and earlier == self._mistake and not further)
        dismissed = bool(verdict.get("dismissed")) or status == -signal.SIGTERM
        hopeless = status == 2 or verdict.get("hopeless") or (verdict.get("gave_up") and not insist)
        restarting = may_restart and not (dismissed or hopeless or repeated)
        how = verdict.get("how") or _in_words(status)
        if restarting:
            self.restart_at, self._note = time.monotonic() + min(0.05 * 4 ** (failures - 1), 5), how
        if status < 0 and self._deaths > allowed > 0 and self._furthest >= 0:
            how += f", without ever passing step {self._furthest}"
        return Exited(
            self._config.name, status, how, restarting, dismissed, repeated, bool(verdict.get("early"))
        )


class Supervisor:
    """Owns the members' processes on one host, and starts again those that crash.

    The agent, or a `ps-node`'s keeper, calls `step` in a loop, and hears of all that happens through
    `report`.
    """

    def __init__(self, report: Callable[[Report], None], *, insist: bool = True) -> None:
        """Unless it should `insist`, a member that gave up waiting for the job is not started again."""
        self._report, self._insist = report, insist
        self._children: dict[str, _Child] = {}
        self._selector = selectors.PollSelector()
        self.restarts_allowed = True
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.watch(reader, lambda: os.read(reader, 4096))

    @property
    def running(self) -> list[str]:
        return list(self._children)

    def stop_restarting(self) -> None:
        self.restarts_allowed = False

    def watch(
        self, descriptor: int, on_ready: Callable[[], object], event: int = selectors.EVENT_READ
    ) -> None:
        self._selector.register(descriptor, event, on_ready)

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def start(self, config: NodeConfig) -> None:
        if config.name not in self._children:
            member.preload(config.role)
            self._children[config.name] = child = _Child(config, self._selector, self._report)
            child.fork()

    def signal(self, name: str, number: int) -> None:
        child = self._children.get(name)
        if child and child.pid:
            os.kill(child.pid, number)

    def step(self, seconds: float = 1.0) -> None:
        """Waits for something to happen, and deals with it."""
        due = [child.restart_at - time.monotonic() for child in self._children.values() if child.restart_at]
        for key, _ in self._selector.select(max(0.0, min([seconds, *due]))):
            if key.fd in self._selector.get_map():  # An earlier call may have unwatched it.
                key.data()
        for name, child in list(self._children.items()):
            if child.pid:
                if exited := child.reap(may_restart=self.restarts_allowed, insist=self._insist):
                    if not exited.restarting:
                        del self._children[name]
                    self._report(exited)
            elif not self.restarts_allowed:
                del self._children[name]
            elif child.restart_at and time.monotonic() >= child.restart_at:
                child.fork()
        if os.getpid() == 1:
            self._reap_orphans()

    def _reap_orphans(self) -> None:
        """Reaps what members have left behind, which a container's first process inherits."""
        own = {child.pid for child in self._children.values()}
        with contextlib.suppress(ChildProcessError):
            while (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
                if dead.si_pid in own:
                    return
                os.waitpid(dead.si_pid, 0)

    def kill_all(self) -> None:
        living = [child.pid for child in self._children.values() if child.pid]
        for pid in living:
            _kill_group(pid)
        for pid in living:
            os.waitpid(pid, 0)
        for child in self._children.values():
            child.close_output()
        self._children.clear()


def _in_words(status: int) -> str:
    names = {known.value: known.name for known in signal.Signals}  # Real-time signals have none.
    return names.get(-status, f"signal {-status}") if status < 0 else f"exit status {status}"


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)  # It may not have made its group yet.
