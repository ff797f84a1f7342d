"""Starts one host's members as forks of itself, restarts those that crash, and never outlives them.

It has one thread and touches neither ZeroMQ nor CUDA, so forking is safe; and a member starts, or starts
again, in milliseconds.
"""

import contextlib
import functools
import json
import mmap
import os
import selectors
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pscluster.common.node import NodeConfig
from pscluster.deploy.framing import LONGEST_LINE, READ_BYTES
from pscluster.deploy.supervise import member
from pscluster.deploy.supervise.orders import Exited, Output, Report, Started


class _LineSplitter:
    """Cuts a member's output into lines, whatever the pieces that it comes in."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the lines that `data` completes. Empty `data` is the end of the stream."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        if self._rest and (not data or len(self._rest) > LONGEST_LINE):
            lines.append(self._rest)
            self._rest = b""
        return lines


class _FurthestStep:
    """How far a member has come. It lies in memory that the member shares, so it outlasts any kill."""

    _NONE, _WITHOUT_STEPS = -1, -2

    def __init__(self) -> None:
        self._cell = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._cell[0] = self.furthest = self._NONE

    def note(self, step: int | None) -> None:
        self._cell[0] = self._WITHOUT_STEPS if step is None else step

    def take(self) -> bool:
        """Returns whether a member that has ended came further than all its earlier incarnations."""
        step, before = self._cell[0], self.furthest
        self._cell[0], self.furthest = self._NONE, max(step, before)
        return step > before or step == self._WITHOUT_STEPS


@dataclass
class _Child:
    config: NodeConfig
    pid: int = 0
    pipes: dict[int, Callable[[], bool]] = field(default_factory=dict)
    verdict: dict[str, Any] = field(default_factory=dict)
    errors: int = 0
    """How often it has exited through an error of its own. Errors tend to recur, so this is never reset."""
    deaths: int = 0
    """How often in a row it has ended without reaching a later step than before."""
    progress: _FurthestStep = field(default_factory=_FurthestStep)
    mistake: str = ""
    """The signature of the exception that last ended it."""
    restart_at: float | None = None
    note: str = ""


class Supervisor:
    """Owns the members' processes on one host, with their pipes, and decides which are restarted.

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

    def watch(self, descriptor: int, on_readable: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def start(self, config: NodeConfig) -> None:
        if config.name not in self._children:
            member.preload(config.role)
            self._children[config.name] = child = _Child(config, note=config.note)
            self._fork(child)

    def signal(self, name: str, number: int) -> None:
        child = self._children.get(name)
        if child and child.pid:
            os.kill(child.pid, number)

    def step(self, seconds: float = 1.0) -> None:
        """Waits for something to happen, and deals with it."""
        due = [child.restart_at - time.monotonic() for child in self._children.values() if child.restart_at]
        for key, _ in self._selector.select(max(0.0, min([seconds, *due]))):
            key.data()
        for child in list(self._children.values()):
            if child.pid:
                self._reap(child)
            elif not self.restarts_allowed:
                del self._children[child.config.name]
            elif child.restart_at and time.monotonic() >= child.restart_at:
                self._fork(child)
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
        self._children.clear()

    def _fork(self, child: _Child) -> None:
        child.config, child.verdict, child.restart_at = child.config.incarnate(child.note), {}, None
        (output, output_end), (verdict, verdict_end), parent = os.pipe(), os.pipe(), os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, member.STOP_SIGNALS)
        try:
            child.pid = os.fork()
            if not child.pid:
                member.live(child.config, parent, output_end, verdict_end, child.progress.note)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, member.STOP_SIGNALS)
        name = child.config.name
        listeners: list[tuple[int, int, Callable[[bytes], None]]] = [
            (output, output_end, lambda line: self._report(Output(name, line.decode(errors="replace")))),
            (verdict, verdict_end, lambda line: child.verdict.update(json.loads(line))),
        ]
        for descriptor, far_end, on_line in listeners:
            os.close(far_end)
            os.set_blocking(descriptor, False)
            read = functools.partial(self._read, child, descriptor, _LineSplitter(), on_line)
            child.pipes[descriptor] = read
            self.watch(descriptor, read)
        self._report(Started(name, child.pid))

    def _read(
        self, child: _Child, descriptor: int, lines: _LineSplitter, on_line: Callable[[bytes], None]
    ) -> bool:
        """Returns whether there may be more."""
        try:
            data = os.read(descriptor, READ_BYTES)
        except BlockingIOError:
            return False
        for line in lines.feed(data):
            with contextlib.suppress(json.JSONDecodeError):
                on_line(line)
        if not data:
            self._close(child, descriptor)
        return bool(data)

    def _close(self, child: _Child, descriptor: int) -> None:
        del child.pipes[descriptor]
        self._selector.unregister(descriptor)
        os.close(descriptor)

    def _reap(self, child: _Child) -> None:
        if os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            return
        _kill_group(child.pid)  # Whatever it started; until it is reaped, its number cannot be reused.
        status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        child.pid = 0
        for read in list(child.pipes.values()):
            while read():
                pass
        for descriptor in list(child.pipes):
            self._close(child, descriptor)
        self._judge(child, status)

    def _judge(self, child: _Child, status: int) -> None:
        """Decides whether a member that has ended is started again, and reports its exit."""
        verdict, config, further = child.verdict, child.config, child.progress.take()
        dismissed = bool(verdict.get("dismissed")) or status == -signal.SIGTERM
        how = verdict.get("how") or _in_words(status)
        child.deaths = 1 if further else child.deaths + 1
        child.errors += status >= 0
        earlier, child.mistake = child.mistake, verdict.get("mistake", "")
        failures = max(child.errors, child.deaths)
        repeated = failures > config.max_restarts or bool(
            earlier and earlier == child.mistake and not further
        )
        hopeless = status == 2 or verdict.get("hopeless") or (verdict.get("gave_up") and not self._insist)
        restarting = self.restarts_allowed and not (dismissed or hopeless or repeated)
        if restarting:
            child.restart_at, child.note = time.monotonic() + min(0.05 * 4 ** (failures - 1), 5), how
        else:
            del self._children[config.name]
        if status < 0 and child.deaths > config.max_restarts > 0 and child.progress.furthest >= 0:
            how += f", without ever passing step {child.progress.furthest}"
        self._report(Exited(config.name, status, how, restarting, dismissed, repeated))


def _in_words(status: int) -> str:
    names = {known.value: known.name for known in signal.Signals}  # Real-time signals have none.
    return names.get(-status, f"signal {-status}") if status < 0 else f"exit status {status}"


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)  # It may not have made its group yet.
