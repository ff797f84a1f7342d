"""The one way to run a process on a host, whether through ssh, through srun or directly on this machine.

An sshd that is in the middle of 10 logins drops further connections at random (its `MaxStartups`), and all
hosts behind one gateway share that allowance. So only a few logins are under way at a time, and one that was
dropped all the same, because others use the gateway too, is tried again.
"""

import contextlib
import itertools
import math
import os
import queue
import random
import re
import selectors
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from pscluster.deploy.framing import READ_BYTES, FrameDecoder, frame, write_all
from pscluster.deploy.hosts.routes import SHELL, HostRoute

LOGINS_AT_ONCE = 8
TURN_SECONDS = 2.0
"""A slower login goes on, but lets the next one begin, so that dead hosts do not hold up the others."""
RETRY_SECONDS = 20.0
"""For so long, a dropped login is tried again."""
EXIT_SECONDS = 2.0
"""A process that has closed its output gets so long to exit before it is killed."""
_KEPT_LINES = 1000
_LOGGED_IN = "pscluster-logged-in"
_GREETING = f"echo; echo {_LOGGED_IN}; {SHELL[-1]}\n".encode()
_DROPPED = re.compile(r"Connection (closed|reset) by")
# Through a gateway, ssh reports a closed connection after each of these too. Another try would not help.
_LASTING = re.compile(
    r"denied|open failed|connect to host|Could not resolve|verification failed|authentication failures"
)

_turns = threading.Semaphore(LOGINS_AT_ONCE)


class ProcessEnd(NamedTuple):
    """The last news of a `RemoteProcess`."""

    status: int | None
    """The exit status, which is negative for a signal. It is None if no process was ever started."""
    error: OSError | ValueError | None
    """Why the process could not be started, or was given up. A silence is a TimeoutError."""


class RemoteProcess:
    """Runs a shell script on a host, and exchanges messages with the program that the script starts.

    It owns the local process that leads there, and a thread for each direction, so no method waits for the
    network. Errands, supervisor links and the scorer pool use it. The reading thread calls `deliver` with
    each message of `report_type`, with each line of text from either output, and last with a `ProcessEnd`.
    """

    def __init__(
        self,
        route: HostRoute,
        report_type: Any,
        deliver: Callable[[Any], None],
        *,
        login_seconds: float = math.inf,
        patience: float = math.inf,
        heartbeat: Struct | None = None,
        heartbeat_seconds: float = 1.0,
    ) -> None:
        """The process is given up if its login takes `login_seconds`, or a silence lasts `patience` seconds.

        `heartbeat` is sent whenever nothing else has been for `heartbeat_seconds`.
        """
        self._route, self._report_type, self._deliver = route, report_type, deliver
        self._login_seconds, self._patience = login_seconds, patience
        self._heartbeat, self._heartbeat_seconds = heartbeat, heartbeat_seconds
        self._outbox: queue.SimpleQueue[Struct | Iterator[Struct] | None] = queue.SimpleQueue()
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._child: _LocalProcess | None = None
        self._threads: list[threading.Thread] = []
        self.began_at: float | None = None
        """The monotonic time at which the login was over. It is None until then."""

    def start(self, script: str, first: Iterable[Struct | bytes] = ()) -> None:
        """Runs `script` and sends it `first`, which is read only as it is sent. Bytes are sent unframed."""
        self._spawn(self._run, itertools.chain([self._route.opening(script)], first))

    def send(self, message: Struct | Iterator[Struct]) -> None:
        """An iterator is read only as it is sent, in another thread. Later messages wait for its end."""
        self._outbox.put(message)

    def set_patience(self, seconds: float) -> None:
        self._patience = seconds

    def release(self) -> None:
        """Closes the program's input after what is queued. Each of our programs exits on that."""
        self._outbox.put(None)

    def close(self, seconds: float = 0.0) -> int | None:
        """Gives the process `seconds` to end, then kills it. Returns its exit status, if it ever started."""
        with self._lock:
            self._closed.set()
        self.release()
        return self._child.end(seconds) if self._child else None

    def join(self) -> None:
        """Waits for the threads of a closed process, so that the caller may fork."""
        for thread in self._threads:
            thread.join(EXIT_SECONDS)

    def _spawn(self, target: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(target=target, args=arguments, name="remote process", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _run(self, first: Iterable[Struct | bytes]) -> None:
        try:
            child = self._log_in() if self._route.via == "ssh" else self._start_child()
            self.began_at = time.monotonic()
            self._spawn(self._write, child, first)
            with contextlib.closing(child):
                self._read(child)
        except (OSError, ValueError) as error:
            self._deliver(ProcessEnd(self.close(), error))
        else:
            self._deliver(ProcessEnd(self.close(EXIT_SECONDS), None))

    def _read(self, child: "_LocalProcess") -> None:
        heard_at = time.monotonic()
        while not child.finished:
            if (found := child.read()) is not None:
                for news in found:
                    self._deliver(news)
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > self._patience:
                raise TimeoutError(f"no word for {self._patience:g} s")

    def _write(self, child: "_LocalProcess", first: Iterable[Struct | bytes]) -> None:
        with child.input:
            try:
                for item in itertools.chain(first, self._messages()):
                    write_all(child.input.fileno(), item if isinstance(item, bytes) else frame(item))
            except (BrokenPipeError, ConnectionResetError):
                pass  # The reading thread reports the end.
            except OSError as error:
                self._deliver(f"cannot send the job's files: {error}")

    def _messages(self) -> Iterator[Struct]:
        while (item := self._next_message()) is not None:
            yield from [item] if isinstance(item, Struct) else item

    def _next_message(self) -> Struct | Iterator[Struct] | None:
        try:
            return self._outbox.get(timeout=self._heartbeat_seconds if self._heartbeat else None)
        except queue.Empty:
            return self._heartbeat

    def _start_child(self) -> "_LocalProcess":
        with self._lock:
            if self._closed.is_set():
                raise ConnectionAbortedError("the connection is no longer wanted")
            self._child = _LocalProcess(self._route, self._report_type)
            return self._child

    def _log_in(self) -> "_LocalProcess":
        """Returns an ssh whose remote shell waits for the script, or one that has failed for good."""
        give_up, pause = None, 0.2
        while True:
            said: deque[str] = deque(maxlen=_KEPT_LINES)
            with _turns:
                child, deadline = self._start_child(), time.monotonic() + self._login_seconds
                with contextlib.suppress(BrokenPipeError):
                    child.input.write(_GREETING)
                over = _await_login(child, said, min(deadline, time.monotonic() + TURN_SECONDS))
            if not over and not _await_login(child, said, deadline):
                child.discard()
                raise TimeoutError(f"no login within {self._login_seconds:g} s")
            give_up = give_up or time.monotonic() + min(self._login_seconds, RETRY_SECONDS)
            text = "\n".join(said)
            dropped = _LOGGED_IN not in said and _DROPPED.search(text) and not _LASTING.search(text)
            if not dropped or time.monotonic() > give_up:
                for line in said:
                    if line != _LOGGED_IN:
                        self._deliver(line)
                return child
            child.discard()
            self._closed.wait(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, TURN_SECONDS)


def end_all(processes: Collection[RemoteProcess]) -> None:
    """Closes each program's input, and kills those that have not exited `EXIT_SECONDS` later."""
    for process in processes:
        process.release()
    deadline = time.monotonic() + EXIT_SECONDS
    for process in processes:
        process.close(max(0.0, deadline - time.monotonic()))


def _await_login(child: "_LocalProcess", said: deque[str], deadline: float) -> bool:
    """Adds the output to `said`. Returns whether the shell answered, or ssh ended, before the deadline."""
    while _LOGGED_IN not in said and not child.finished:
        if time.monotonic() > deadline:
            return False
        said += map(str, child.read() or ())
    return True


class _LocalProcess:
    """One run of a route's command, with its pipes. Errors have their own pipe, lest they split a frame."""

    def __init__(self, route: HostRoute, report_type: Any) -> None:
        # In a session of its own, the process does not hear the Ctrl-C that is meant for the launcher.
        self.process = subprocess.Popen(
            route.command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=route.env,
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self.input, self._outputs = self.process.stdin, (self.process.stderr, self.process.stdout)
        self._selector = selectors.PollSelector()
        for pipe in self._outputs:
            self._selector.register(pipe, selectors.EVENT_READ, FrameDecoder(report_type))

    @property
    def finished(self) -> bool:
        """Whether all of the output has been read."""
        return not self._selector.get_map()

    def read(self) -> list[Any] | None:
        """Returns the messages and lines that new output completes, or None if none comes in a moment."""
        exited = self.process.poll() is not None
        ready = [key for key, _ in self._selector.select(0.1)]
        if not ready and not exited:
            return None
        found = []
        # After the exit, silence is the end: a process that ssh left behind may hold the pipes open.
        for key in ready or list(self._selector.get_map().values()):
            data = os.read(key.fd, READ_BYTES) if ready else b""
            found += key.data.feed(data)
            if not data:
                self._selector.unregister(key.fd)
        return found

    def end(self, seconds: float) -> int:
        """After `seconds`, kills the process with its group, which holds ssh's ProxyCommand."""
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            return self.process.wait()

    def close(self) -> None:
        """Closes the outputs. The input belongs to the writing thread."""
        for pipe in self._outputs:
            pipe.close()

    def discard(self) -> None:
        self.end(0)
        self.input.close()
        self.close()
